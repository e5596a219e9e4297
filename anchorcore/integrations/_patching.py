"""Reversible replacement of attributes on one model instance, and checks that precede it.

An integration validates everything and builds all its replacements first, then calls `apply_patch`,
which cannot fail halfway.
"""

import re
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any, NamedTuple

#: The attribute of a patched model that records how to undo the patch.
_RECORD_NAME = "_anchorcore_patch"


class Replacement(NamedTuple):
    """An instance attribute to set on a model or on one of its submodules."""

    owner: object
    name: str
    value: Any


def apply_patch(model: object, replacements: Iterable[Replacement]) -> None:
    """Set every replacement, undoing an earlier patch of `model` first.

    Values go straight into each owner's ``__dict__``, so that none is registered as a submodule or
    reaches ``state_dict``. To bind a function to its owner, pass ``functools.partial(function,
    owner)``: a deep copy or a pickle of the model then binds it to the copy.
    """
    replacements = list(replacements)
    remove_patch(model)
    vars(model)[_RECORD_NAME] = [
        (owner, name, {name: vars(owner)[name]} if name in vars(owner) else {})
        for owner, name, _ in replacements
    ]
    for owner, name, value in replacements:
        vars(owner)[name] = value


def remove_patch(model: object) -> None:
    """Undo `apply_patch`. A model without a patch is left unchanged."""
    for owner, name, original in vars(model).pop(_RECORD_NAME, ()):
        vars(owner).pop(name, None)
        vars(owner).update(original)


def is_patched(model: object) -> bool:
    """Tell whether `model` has a patch."""
    return _RECORD_NAME in vars(model)


def get_version(package: ModuleType) -> tuple[int, ...]:
    """Return the major and minor version of an imported package."""
    return tuple(map(int, re.findall(r"\d+", package.__version__)[:2]))


def validate_version(
    package: ModuleType, *, minimum: tuple[int, ...], below: tuple[int, int]
) -> None:
    """Require a version from `minimum` up to, but excluding, `below`."""
    version = tuple(map(int, re.findall(r"\d+", package.__version__)[:3]))
    if not minimum <= version < below:
        name = package.__name__
        lower, upper = (".".join(map(str, limit)) for limit in (minimum, below))
        raise RuntimeError(
            f"anchorcore supports {name}>={lower},<{upper}, got {name} {package.__version__}"
        )


def select_by_model_type[T](model: object, supported: Mapping[type, T]) -> T:
    """Return the entry for the nearest class of `model` in `supported`."""
    for model_type in type(model).__mro__:
        if model_type in supported:
            return supported[model_type]
    names = ", ".join(model_type.__name__ for model_type in supported)
    raise TypeError(
        f"model must be one of {names}, got {type(model).__name__}. "
        "Patch a model before wrapping it in DistributedDataParallel or torch.compile"
    )
