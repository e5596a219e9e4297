"""Plans an engine function once for each pattern of arguments, and replays the plan.

A plan is the function's allocations and launches, with every array replaced by its position. A
replay allocates, fills in the addresses and calls Triton's launchers, which takes a fraction of the
time of the function's own Python.
"""

import dataclasses
import functools
import importlib
import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from anchorcore_backends.arrays import Array

#: Called as ``launcher(programs, stream, arguments)``.
type Launcher = Callable[[int, int, Sequence[Any]], None]
#: Builds a structure of tuples from a list of arrays or of their addresses.
type _Builder = Callable[[list[Any]], Any]

_MAX_PLANS = 2048  # for each function

_frameworks: dict[type, Any] = {}


class Variable:
    """A number that a planned function only passes to kernels, so a plan serves all its values."""

    __slots__ = ("value",)

    def __init__(self, value: float) -> None:
        self.value = value


def get_framework(x: object) -> Any:
    """Return the module of `frameworks` that serves an array, or None for anything else."""
    kind = type(x)
    if kind not in _frameworks:
        name = kind.__module__.partition(".")[0] if hasattr(x, "ndim") else None
        is_known = name in ("torch", "cupy")
        module_name = f"anchorcore_backends.frameworks.{name}"
        _frameworks[kind] = importlib.import_module(module_name) if is_known else None
    return _frameworks[kind]


class _Launch(NamedTuple):
    launcher: Launcher
    programs: int
    build_arguments: _Builder
    takes_arrays: bool  # the interpreter takes arrays, and a compiled kernel their addresses


@dataclasses.dataclass
class _Recording:
    arrays: list[Array]  # the arguments, then allocations and views
    creators: list[_Builder] = dataclasses.field(default_factory=list)  # of the later `arrays`
    launches: list[_Launch] = dataclasses.field(default_factory=list)
    views: set[int] = dataclasses.field(default_factory=set)  # positions in `arrays`
    is_replayable: bool = True

    def register_entry(self, x: Any) -> Any:
        """Make sure that a replay can recreate `x`, and return what the plan holds for it."""
        if any(x is other for other in self.arrays):
            return x
        if type(x) is Variable:  # of a nested planned function, so it depends on the pattern alone
            return x.value
        entries = enumerate(self.arrays)
        bases = {n: base for n, base in entries if get_framework(base) and n not in self.views}
        self.views.add(len(self.arrays))
        create_view = get_framework(x).find_view(x, bases)
        if create_view is None:  # the result of an array operation, which a replay would skip
            self.is_replayable = False
        else:
            self.creators.append(create_view)
        self.arrays.append(x)
        return x


_recording: ContextVar[_Recording | None] = ContextVar("recording", default=None)


def allocate(allocator: Callable[[], Array]) -> Array:
    """Allocate an array, as a step of the plan that is being recorded."""
    array = allocator()
    if recording := _recording.get():
        recording.arrays.append(array)
        recording.creators.append(lambda _: allocator())
    return array


def launch(
    launcher: Launcher, programs: int, args: tuple[Any, ...], like: Array, *, takes_arrays: bool
) -> None:
    """Launch a kernel on the device of `like`, as a step of the plan that is being recorded."""
    if recording := _recording.get():
        builder = _create_builder(map_entries(recording.register_entry, args), recording.arrays)
        recording.launches.append(_Launch(launcher, programs, builder, takes_arrays))
    if takes_arrays:
        launcher(programs, 0, args)
        return
    framework = get_framework(like)
    device_index, addresses = framework.get_device_index(like), map_entries(_get_address, args)
    with framework.select_device(device_index):
        launcher(programs, framework.get_stream(device_index), addresses)


def planned[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Mark a function that only allocates arrays, takes views and launches kernels.

    It may not read values or write to an array in any other way. If it uses the result of another
    array operation, it is run each time. Arguments are arrays, variables, hashable values, and
    tuples or lists of those.
    """
    plans: dict[Any, Any] = {}

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if _recording.get():
            return function(*args, **kwargs)
        arrays: list[Array] = []
        addresses: list[Any] = []
        key: list[Any] = [*kwargs]
        _describe_arguments((*args, *kwargs.values()) if kwargs else args, arrays, addresses, key)
        plan = plans.get(pattern := tuple(key))
        if plan is None:
            if len(plans) >= _MAX_PLANS:
                plans.clear()
            result, plans[pattern] = _record_plan(function, args, kwargs)
            return result
        if not plan:
            return function(*args, **kwargs)
        framework, device_index, creators, launches, build_result = plan
        if device_index >= 0 and framework.get_current_device() != device_index:
            with framework.select_device(device_index):
                return call(*args, **kwargs)
        for create_array in creators:
            arrays.append(array := create_array(arrays))
            addresses.append(framework.get_address(array))
        stream = framework.get_stream(device_index) if device_index >= 0 else 0
        for launcher, programs, build_arguments, takes_arrays in launches:
            launcher(programs, stream, build_arguments(arrays if takes_arrays else addresses))
        return build_result(arrays)

    return call


def _describe_arguments(
    args: Sequence[Any], arrays: list[Array], addresses: list[int], key: list[Any]
) -> None:
    """List the arrays in `args`, their addresses, and all that a plan may depend on."""
    for x in args:
        kind = type(x)
        if kind is Variable:
            arrays.append(x)
            addresses.append(x.value)
            key += kind, type(x.value)
        elif framework := _frameworks[kind] if kind in _frameworks else get_framework(x):
            arrays.append(x)
            addresses.append(address := framework.get_address(x))
            key += framework.get_layout(x), address & 15  # also fixes the alignment of views
        elif isinstance(x, (tuple, list)):
            key += kind, len(x)
            _describe_arguments(x, arrays, addresses, key)
        else:
            key += kind, x


def _record_plan(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    arrays: list[Array] = []

    def register_array(x: Array) -> Array:
        # An array that is passed twice may be two different ones in a later call.
        arrays.append(x[...] if any(x is other for other in arrays) else x)
        return arrays[-1]

    args = map_entries(register_array, args)
    kwargs = map_entries(register_array, kwargs)
    recording = _Recording(arrays)
    token = _recording.set(recording)
    try:
        result = function(*args, **kwargs)
    finally:
        _recording.reset(token)
    map_entries(recording.register_entry, result)
    if not recording.is_replayable:
        return result, ()
    like = next(filter(get_framework, arrays))
    framework, build_result = get_framework(like), _create_builder(result, arrays)
    device_index = framework.get_device_index(like)
    return result, (framework, device_index, recording.creators, recording.launches, build_result)


def _get_address(x: Array) -> Any:
    return x.value if type(x) is Variable else get_framework(x).get_address(x)


def _is_entry(x: Any) -> bool:
    """Tell whether a replay replaces `x`."""
    return type(x) is Variable or get_framework(x) is not None


def map_entries(convert: Callable[[Array], Any], x: Any) -> Any:
    """Apply `convert` to the arrays and variables in nested tuples, lists and dicts."""
    if isinstance(x, dict):
        return {name: map_entries(convert, item) for name, item in x.items()}
    if isinstance(x, (tuple, list)):
        items = [map_entries(convert, item) for item in x]
        return type(x)(*items) if hasattr(x, "_fields") else type(x)(items)
    return convert(x) if _is_entry(x) else x


def _find_array(x: Array, arrays: list[Array]) -> int:
    return next(position for position, other in enumerate(arrays) if other is x)


def _has_entries(x: Any) -> bool:
    if isinstance(x, dict):
        return any(map(_has_entries, x.values()))
    return any(map(_has_entries, x)) if isinstance(x, (tuple, list)) else _is_entry(x)


def _create_builder(template: Any, arrays: list[Array]) -> _Builder:
    """Return a function that rebuilds `template` with other entries for its `arrays`."""
    if _is_entry(template):
        return operator.itemgetter(_find_array(template, arrays))
    if isinstance(template, dict):
        names, build_values = list(template), _create_builder(tuple(template.values()), arrays)
        return lambda entries: dict(zip(names, build_values(entries), strict=True))
    if not _has_entries(template):
        return lambda _: template
    if type(template) is tuple and len(template) > 1 and all(map(_is_entry, template)):
        return operator.itemgetter(*(_find_array(x, arrays) for x in template))
    if type(template) is tuple and _is_entry(template[0]) and not _has_entries(template[1:]):
        position, strides = _find_array(template[0], arrays), template[1:]
        return lambda entries: (entries[position], *strides)
    builders = [(n, _create_builder(x, arrays)) for n, x in enumerate(template) if _has_entries(x)]
    constants = [None if _has_entries(x) else x for x in template]
    create = getattr(type(template), "_make", type(template))

    def build_sequence(entries: list[Any]) -> Any:
        items = constants.copy()
        for position, build_item in builders:
            items[position] = build_item(entries)
        return create(items)

    return build_sequence
