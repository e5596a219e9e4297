"""Tables that are computed on the host, and used on a device call after call."""

import dataclasses
import functools
import importlib
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, cast

import array_api_compat as compat

from anchorcore_backends.arrays.creation import copy_constant
from anchorcore_backends.arrays.inspection import (
    Array,
    DType,
    get_torch_framework,
    is_on_cpu,
    is_torch,
    is_traced,
)

#: A table of up to this many bytes is identified by its values, and a larger one by its identity.
_MAX_HASHED_BYTES = 1 << 14
_MAX_ENTRIES = 128


@dataclasses.dataclass
class _Entry:
    table: Array  # held, so that its identity is not reused
    copy: Array
    streams: set[int]  # that have read the copy; the first one allocated and filled it
    synchronize: Callable[[], None]


_entries: OrderedDict[Hashable, _Entry] = OrderedDict()
# A captured CUDA graph holds bare addresses, so its tables are never evicted.
_captured: dict[Hashable, _Entry] = {}
_lock = threading.Lock()


def get_cached_constant(table: Array, like: Array, dtype: DType = None) -> Array:
    """Do `copy_constant`, but copy a NumPy table to a GPU only once.

    Neither the table nor the result may be changed. The caller should cache a large table.
    """
    if not _is_cacheable(like):
        return copy_constant(table, like, dtype)
    name, dtype = "torch" if is_torch(like) else "cupy", like.dtype if dtype is None else dtype
    framework = importlib.import_module(f"anchorcore_backends.frameworks.{name}")
    device_index, has_streams = framework.get_device_index(like), name == "cupy" or like.is_cuda
    stream = framework.get_stream(device_index) if has_streams else 0
    identity = table.tobytes() if table.nbytes <= _MAX_HASHED_BYTES else id(table)
    key = identity, table.shape, table.dtype, name, str(like.device), str(dtype)
    is_capturing = has_streams and is_traced(like)
    with _lock:
        entry = _entries.pop(key, None) or _captured.get(key)
        if entry is None:
            synchronize = functools.partial(framework.synchronize_device, device_index)
            entry = _Entry(table, framework.upload_array(table, like, dtype), {stream}, synchronize)
        _entries[key] = entry
        if is_capturing:
            _captured[key] = entry
        elif stream not in entry.streams:
            entry.synchronize()  # the upload may be pending on the first stream
            entry.streams.add(stream)
        while len(_entries) > _MAX_ENTRIES and not is_capturing:
            _, evicted = _entries.popitem(last=False)
            if len(evicted.streams) > 1:  # the allocator orders reuse only on the first stream
                evicted.synchronize()
    return entry.copy


def cache_constant_result[F: Callable[..., Any]](function: F) -> F:
    """Cache a function of plain numbers and tuples, which ``torch.compile`` then does not trace."""
    cached = functools.lru_cache(64)(function)

    def call(*args: Hashable) -> Any:
        return cached(*args)

    vars(call)["_dynamo_marked_constant"] = True  # as torch.compiler.assume_constant_result does
    return cast(F, call)


def _is_cacheable(x: Array) -> bool:
    if not is_torch(x):
        return bool(compat.is_cupy_array(x))
    torch = sys.modules["torch"]
    if get_torch_framework().is_intercepted():
        return False
    return type(x) in (torch.Tensor, torch.nn.Parameter) and not is_on_cpu(x)
