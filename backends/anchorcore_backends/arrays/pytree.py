"""Dataclasses of arrays that ``jax.jit`` can take and return."""

import dataclasses
import sys
from typing import Any, cast, get_args

from anchorcore_backends.arrays.inspection import (
    Array,
    is_jax,
)


class Pytree:
    """A base for dataclasses of arrays, which lets ``jax.jit`` take and return them.

    Fields annotated as `Array` or as a `Pytree`, optional or not, are data. The rest are static.
    """

    def __post_init__(self) -> None:
        if type(self) not in _pytrees and "jax" in sys.modules:
            fields = dataclasses.fields(cast(Any, self))
            if is_jax(getattr(self, fields[0].name)):
                _pytrees.add(type(self))
                arrays = [field.name for field in fields if _is_data(field.type)]
                static = [field.name for field in fields if field.name not in arrays]
                sys.modules["jax"].tree_util.register_dataclass(type(self), arrays, static)


_pytrees: set[type] = set()


def _is_data(annotation: Any) -> bool:
    kinds = get_args(annotation) or [annotation]
    return any(x is Array or (isinstance(x, type) and issubclass(x, Pytree)) for x in kinds)
