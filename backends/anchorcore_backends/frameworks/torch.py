"""torch's tracers, function transforms, memory and streams, partly through private API."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch._C import _functorch
from torch._C import _TorchDispatchModeKey as ModeKey
from torch.autograd import forward_ad

_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch
_HALF_DTYPES = frozenset({torch.float16, torch.bfloat16})
_TRACING_MODES = (ModeKey.PROXY, ModeKey.FUNCTIONAL, ModeKey.FAKE)


def is_recording() -> bool:
    """Tell whether a tracer is recording operations. It would not see a compiled kernel."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
        or (
            torch._C._len_torch_dispatch_stack()
            and any(torch._C._get_dispatch_mode(key) for key in _TRACING_MODES)
        )
    )


def is_transformed() -> bool:
    """Tell whether ``torch.func`` or forward-mode differentiation is active."""
    return bool(torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0)


def is_intercepted() -> bool:
    """Tell whether `is_recording` or `is_transformed` holds, quickly where neither does."""
    if torch.compiler.is_compiling() or forward_ad._current_level >= 0:
        return True
    if torch._C._are_functorch_transforms_active() or torch._C._is_tracing():
        return True
    has_modes = torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack()
    return bool(has_modes) and is_recording()


def view_as_numpy(values: Sequence[Any]) -> list[Any]:
    """Replace CPU tensors by NumPy views. Those of half precision are copied to float32."""
    return [
        (x.float() if x.dtype in _HALF_DTYPES else x).numpy() if hasattr(x, "numpy") else x
        for x in values
    ]


def can_call_operators() -> bool:
    """Tell whether ``torch.compile`` is tracing a graph that will run in this process."""
    return torch.compiler.is_dynamo_compiling() and not (
        torch.compiler.is_exporting() or is_transformed()
    )


def is_traced(x: torch.Tensor) -> bool:
    """Tell whether the values of `x` cannot be read."""
    return bool(
        (is_intercepted() and (is_recording() or _functorch.is_batchedtensor(x)))
        or x.is_meta
        or isinstance(x, torch._subclasses.FakeTensor)
        or (x.is_cuda and torch.cuda.is_current_stream_capturing())
    )


def is_readable(x: torch.Tensor) -> bool:
    """Tell whether a CPU tensor's values can be read, with no tracer or transform in the way."""
    return not (is_intercepted() or isinstance(x, torch._subclasses.FakeTensor))


def to_numpy(x: torch.Tensor) -> Any:
    """Return `x` as a NumPy array. Under ``torch.func``, a wrapper's own memory is not valid."""
    if not is_intercepted():
        return _copy_to_numpy(x)
    while _functorch.is_functorch_wrapped_tensor(x) and not _functorch.is_batchedtensor(x):
        if torch._is_functional_tensor(x):
            torch._functionalize_sync(x)
        x = _functorch.get_unwrapped(x)
    with torch._C._DisableFuncTorch():
        return _copy_to_numpy(x)


def _copy_to_numpy(x: torch.Tensor) -> Any:
    return (x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True)


select_device = torch.cuda.device
get_address = torch.Tensor.data_ptr
get_device_index = torch.Tensor.get_device  # -1 on the CPU


def get_layout(x: torch.Tensor) -> Hashable:
    """Return all that describes a tensor besides its address."""
    return x.shape, x.stride(), x.dtype, x.get_device()


def find_view(x: torch.Tensor, bases: dict[int, Any]) -> Callable[[Any], torch.Tensor] | None:
    """If `x` views exactly one of `bases`, return a function that views its replacement alike.

    That function takes a list, in which the keys of `bases` are positions.
    """
    storage = x.untyped_storage()
    owners = [position for position, base in bases.items() if base.untyped_storage() is storage]
    if len(owners) != 1 or bases[owners[0]].dtype != x.dtype:
        return None
    owner, shape, strides = owners[0], x.shape, x.stride()
    offset = x.storage_offset() - bases[owner].storage_offset()
    return lambda new: new[owner].as_strided(shape, strides, new[owner].storage_offset() + offset)


def get_capability(x: torch.Tensor) -> int:
    """Return the compute capability of a tensor's device, as 90 for 9.0."""
    major, minor = torch.cuda.get_device_capability(x.device)
    return 10 * major + minor


def get_current_device() -> int:
    """Return the index of the current CUDA device."""
    return torch._C._cuda_getDevice()


def get_stream(device_index: int) -> int:
    """Return the handle of a device's current stream, without creating a `Stream` object."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def synchronize_device(device_index: int) -> None:
    """Wait for every stream of a device."""
    torch.cuda.synchronize(device_index)


def upload_array(table: Any, like: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Copy a NumPy array to the device of `like`. On CUDA, its stream is not synchronized."""
    with torch.inference_mode(False):  # a later call may need gradients
        on_host = torch.asarray(table, dtype=dtype, device="cpu", copy=True)
        return on_host.to(like.device, non_blocking=like.is_cuda)


def create_allocator(
    like: torch.Tensor, shape: Sequence[int], dtype: str, strides: Sequence[int] | None
) -> Callable[[], torch.Tensor]:
    """Return a function that allocates a tensor on the device of `like`."""
    options = {"dtype": getattr(torch, dtype), "device": like.device}
    if strides is None:
        return functools.partial(torch.empty, tuple(shape), **options)
    return functools.partial(torch.empty_strided, tuple(shape), tuple(strides), **options)
