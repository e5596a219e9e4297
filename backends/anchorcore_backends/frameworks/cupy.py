"""CuPy's memory, devices and streams, under the same names as in `frameworks.torch`."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import cupy

select_device = cupy.cuda.Device
get_current_device = cupy.cuda.runtime.getDevice


def get_address(x: Any) -> int:
    """Return the address of the first element."""
    return int(x.data.ptr)


def get_layout(x: Any) -> Hashable:
    """Return all that describes an array besides its address."""
    return x.shape, x.strides, x.dtype, x.data.device_id


def find_view(x: Any, bases: dict[int, Any]) -> None:
    """Return None: a function that takes views of CuPy arrays is not replayed."""


def get_device_index(x: Any) -> int:
    """Return the index of an array's device."""
    return int(x.device.id)


def get_capability(x: Any) -> int:
    """Return the compute capability of an array's device, as 90 for 9.0."""
    return int(x.device.compute_capability)


def get_stream(device_index: int) -> int:
    """Return the handle of a device's current stream."""
    return int(cupy.cuda.get_current_stream(device_index).ptr)


def synchronize_device(device_index: int) -> None:
    """Wait for every stream of a device."""
    cupy.cuda.Device(device_index).synchronize()


def upload_array(table: Any, like: Any, dtype: Any) -> Any:
    """Copy a NumPy array to the device of `like`."""
    with like.device:
        return cupy.asarray(table, dtype, blocking=True)


def create_allocator(
    like: Any, shape: Sequence[int], dtype: str, strides: Sequence[int] | None
) -> Callable[[], Any]:
    """Return a function that allocates on the current device. Only gradients have `strides`."""
    return functools.partial(cupy.empty, tuple(shape), cupy.dtype(dtype))
