"""How loops are declared, compiled and loaded."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Annotated, Any, cast

import llvmlite.binding as llvm
import numba
import numpy as np
from numba.core.compiler_lock import global_compiler_lock

from anchorcore_backends.arrays import Array, DType
from anchorcore_backends.engines.locks import COMPILER_LOCK, FORK_LOCKS
from anchorcore_backends.engines.numba import background, cache
from anchorcore_backends.engines.numba.fingerprint import compute_fingerprint
from anchorcore_backends.engines.numba.interrupts import defer_interrupts

FORK_LOCKS.extend([global_compiler_lock, llvm.ffi.lib._lock])
numba.typeof(np.empty(0))  # its first call imports modules, which must not overlap a fork


@dataclasses.dataclass(frozen=True)
class Spec:
    """The Numba type of a loop's array argument. No `dtype` means the loop's working dtype."""

    ndim: int
    dtype: type | None = None
    written: bool = False
    layout: str = "C"


type Real = Annotated[float, Spec(0)]
type Rows = Annotated[Array, Spec(3)]
type Table = Annotated[Array, Spec(3, layout="A")]
type Values = Annotated[Array, Spec(2)]
type Keys = Annotated[Array, Spec(2, np.int64)]
type Code = Annotated[Array, Spec(1, np.int64)]
type Params = Annotated[Array, Spec(1, np.float64)]
type RowsOut = Annotated[Array, Spec(3, written=True)]
type ValuesOut = Annotated[Array, Spec(2, written=True)]
type IndexOut = Annotated[Array, Spec(2, np.int64, written=True)]
type ListsOut = Annotated[Array, Spec(3, np.int64, written=True)]

_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}


def jit_helper[F: Callable[..., Any]](function: F) -> F:
    """Mark a function that loops call."""
    return cast(F, numba.njit(function, no_cpython_wrapper=True, **_OPTIONS))


def jit_inline[F: Callable[..., Any]](function: F) -> F:
    """Mark a small function to inline. It counts no references, so it cannot allocate arrays."""
    options = {"_nrt": False, "forceinline": True, "no_cpython_wrapper": True}
    return cast(F, numba.njit(function, **options, **_OPTIONS))


class Loop(dict[DType, Callable[..., Any]]):
    """Marks a function that Python calls as ``function[dtype](...)``. It runs without the GIL.

    The annotations give its one signature, so read-only and oddly shaped arrays compile nothing.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.name = f"{function.__module__.rpartition('.')[2]}.{function.__name__.lstrip('_')}"
        self._function = function
        self._entries: dict[DType, cache.CacheEntry] = {}

    def __missing__(self, dtype: DType) -> Callable[..., Any]:
        """Load the function for `dtype` from the disk cache, or compile it."""
        with COMPILER_LOCK:
            if dtype not in self:
                self[dtype] = self._load_or_compile(dtype)
        return self[dtype]

    def store_in_cache(self, dtype: DType, directory: Path) -> None:
        """Write the function for `dtype` to `directory`. It is compiled unless a cache has it."""
        with COMPILER_LOCK:
            entry = self._get_entry(dtype)
            payload = entry.read_payload() or cache.serialize_overload(
                self._create_dispatcher(dtype)
            )
            entry.write_payload(payload, directory)

    def _load_or_compile(self, dtype: DType) -> Any:
        entry = self._get_entry(dtype)
        if payload := entry.read_payload():
            return self._create_dispatcher(dtype, payload)
        if background.request_compilation(self._function, dtype):
            raise background.LoopPendingError
        dispatcher = self._create_dispatcher(dtype)
        if directory := cache.find_output_directory():
            with contextlib.suppress(OSError):  # such as a full disk
                entry.write_payload(cache.serialize_overload(dispatcher), directory)
        return dispatcher

    def _create_dispatcher(self, dtype: DType, payload: bytes | None = None) -> Any:
        """Return a dispatcher with one overload, which is restored from `payload` if given."""
        function = FunctionType(self._function.__code__, self._function.__globals__)
        # Symbols derive from this name, and those of loops from different processes must differ.
        function.__qualname__ = Path(self._get_entry(dtype).file_name).stem
        with global_compiler_lock, defer_interrupts():
            dispatcher = numba.njit(function, nogil=True, **_OPTIONS)
            if payload is None:
                dispatcher.compile(self._get_signature(dtype))
            else:
                cache.restore_overload(dispatcher, payload)
            dispatcher.disable_compile()
        return dispatcher

    def _get_entry(self, dtype: DType) -> cache.CacheEntry:
        if dtype not in self._entries:
            signature = [str(x) for x in self._get_signature(dtype)]
            key = compute_fingerprint(
                self._function, self._function.__module__, signature, _OPTIONS
            )
            self._entries[dtype] = cache.CacheEntry(f"{self.name.replace('.', '_')}_{key}.loop")
        return self._entries[dtype]

    def _get_signature(self, dtype: DType) -> tuple[Any, ...]:
        parameters = inspect.signature(self._function).parameters.values()
        return tuple(_get_numba_type(parameter.annotation, dtype) for parameter in parameters)


def _get_numba_type(annotation: Any, working_dtype: DType) -> Any:
    if annotation in (int, bool):
        return numba.typeof(annotation())
    (spec,) = getattr(annotation, "__value__", annotation).__metadata__
    element = numba.from_dtype(np.dtype(spec.dtype or working_dtype))
    if spec.ndim == 0:
        return element
    return numba.types.Array(element, spec.ndim, spec.layout, readonly=not spec.written)
