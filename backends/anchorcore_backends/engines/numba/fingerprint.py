"""Computes a loop's cache key from the code that it is built from, and from the target.

The key covers the bytecode of the loop and, recursively, every function, class and constant of this
package that it names. Paths, modification times, comments and unrelated code do not affect it.
An ``@overload`` is not named by its callers, so the engine uses intrinsics instead.
"""

import functools
import hashlib
import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import llvmlite
import numba
import numpy as np

from anchorcore_backends.engines.numba.kernel import get_processor

_PACKAGE = __name__.partition(".")[0]
_NUMBA_SETTINGS = ("OPT", "BOUNDSCHECK", "LOOP_VECTORIZE", "SLP_VECTORIZE", "DEBUGINFO_DEFAULT")


def compute_fingerprint(function: Any, *settings: Any) -> str:
    """Return a hexadecimal key for `function`, compiled with `settings` on this processor."""
    tokens = [_describe_target(), repr(settings), *_describe_function(function, set())]
    return hashlib.sha256("\0".join(tokens).encode()).hexdigest()[:32]


@functools.cache
def _describe_target() -> str:
    versions = sys.implementation.cache_tag, numba.__version__, llvmlite.__version__, np.__version__
    settings = [getattr(numba.config, name) for name in _NUMBA_SETTINGS]
    return repr((versions, getattr(sys, "abiflags", ""), settings, get_processor()))


def _describe_value(value: Any, visited: set[int]) -> Iterator[str]:
    if isinstance(value, tuple | list):
        yield f"{type(value).__name__} of {len(value)}"
        for item in value:
            yield from _describe_value(item, visited)
    elif isinstance(value, dict):
        yield from _describe_value(list(value.items()), visited)
    elif isinstance(value, set | frozenset):
        yield repr(sorted(map(repr, value)))
    elif isinstance(value, np.ndarray):
        yield f"{value.dtype} {value.tolist()}"
    elif isinstance(value, ModuleType):
        yield value.__name__
    elif isinstance(value, property):
        yield from _describe_value(value.fget, visited)
    elif hasattr(value, "__wrapped__"):  # a compiled function, an intrinsic or a static method
        yield repr(sorted(getattr(value, "targetoptions", {}).items()))
        yield from _describe_value(value.__wrapped__, visited)
    elif isinstance(value, FunctionType | type):
        yield f"{value.__module__}.{value.__qualname__}"
        if _is_in_package(value.__module__) and id(value) not in visited:
            visited.add(id(value))
            describe = _describe_class if isinstance(value, type) else _describe_function
            yield from describe(value, visited)
    else:
        yield str(value) if type(value).__module__.startswith("llvmlite") else repr(value)


def _describe_function(function: Any, visited: set[int]) -> Iterator[str]:
    names: list[str] = []
    for code in _list_code_objects(function.__code__):
        # Attributes and globals share `co_names`. A name too many only makes the key stricter.
        names += code.co_names
        constants = [x for x in code.co_consts if not isinstance(x, CodeType)]
        yield repr((code.co_code, code.co_names, code.co_argcount))
        yield from _describe_value(
            [x for x in constants if x != function.__doc__ or not x], visited
        )
    names = list(dict.fromkeys(names))
    values = [function.__globals__[name] for name in names if name in function.__globals__]
    for module in [x for x in values if isinstance(x, ModuleType) and _is_in_package(x.__name__)]:
        values += [vars(module)[name] for name in names if name in vars(module)]
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    yield from _describe_value([values, cells, function.__defaults__], visited)


def _describe_class(cls: Any, visited: set[int]) -> Iterator[str]:
    members = [x for x in vars(cls).values() if isinstance(x, FunctionType | property)]
    yield from _describe_value([getattr(cls, "_fields", ()), members], visited)
    if issubclass(cls, numba.types.Type):  # its data model is registered beside it, and never named
        siblings = inspect.getmembers(sys.modules[cls.__module__], inspect.isclass)
        yield from _describe_value([x for _, x in siblings], visited)


def _list_code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _list_code_objects(constant)


def _is_in_package(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] == _PACKAGE
