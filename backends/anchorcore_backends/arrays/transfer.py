"""Copies several device arrays to the host in one transfer."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from anchorcore_backends.arrays.conversion import is_array
from anchorcore_backends.arrays.inspection import Array, get_device, get_namespace, is_host_readable
from anchorcore_backends.arrays.operations import stop_gradient, to_numpy


def copy_to_host(values: Sequence[Any]) -> list[Any]:
    """Convert the arrays among `values` to NumPy, with one transfer from each device.

    Arrays that are on the host already may become views. Other values are returned unchanged.
    """
    results = list(values)
    device_indices = defaultdict(list)
    for index, x in enumerate(values):
        if not is_array(x):
            continue
        if is_host_readable(x):
            results[index] = to_numpy(x)
        else:
            device_indices[str(get_device(x))].append(index)
    for indices in device_indices.values():
        for index, x in zip(indices, _copy_packed([values[i] for i in indices]), strict=True):
            results[index] = x
    return results


def _copy_packed(arrays: Sequence[Array]) -> list[Array]:
    """Concatenate the bytes of arrays on one device, copy them, and split them again."""
    xp = get_namespace(arrays[0])
    dtype_indices = defaultdict(list)
    for index, x in enumerate(arrays):
        dtype_indices[str(x.dtype).rpartition(".")[2]].append(index)
    buffers = []
    for name, indices in dtype_indices.items():
        flat = xp.concat([xp.reshape(stop_gradient(arrays[i]), (-1,)) for i in indices])
        buffers.append((xp.astype(flat, xp.float32) if name == "bfloat16" else flat).view(xp.uint8))
    buffer, offset = to_numpy(xp.concat(buffers)), 0
    results = list(arrays)
    for name, indices in dtype_indices.items():
        dtype = np.dtype(np.float32 if name == "bfloat16" else name)
        for index in indices:
            results[index] = x = np.empty(tuple(arrays[index].shape), dtype)
            x.reshape(-1).view(np.uint8)[:] = buffer[offset : offset + x.nbytes]
            offset += x.nbytes
    return results
