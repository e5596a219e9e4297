"""An array's library, device, layout and tracing state. No library is imported here."""

import sys
from typing import Any, Literal

import array_api_compat as compat
import numpy as np

#: An array of NumPy, torch, CuPy or any other array API library.
type Array = Any
type DType = Any
type Namespace = Any
type Reduction = Literal["add", "max", "min"]

NUMPY_TYPES = (np.ndarray, np.generic)


def is_torch(x: object) -> bool:
    """Tell whether `x` is a torch tensor."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.Tensor)


def get_torch_framework() -> Any:
    """Return `frameworks.torch`. An import statement alone takes a microsecond each time."""
    if (module := sys.modules.get("anchorcore_backends.frameworks.torch")) is not None:
        return module
    import anchorcore_backends.frameworks.torch as framework

    return framework


def is_jax(x: object) -> bool:
    """Tell whether `x` is a JAX array or tracer."""
    jax = sys.modules.get("jax")
    # torch.compile refuses to test a tensor against JAX's classes.
    return jax is not None and not is_torch(x) and isinstance(x, (jax.Array, jax.core.Tracer))


def get_namespace(x: Array) -> Namespace:
    """Return the array API namespace of `x`. NumPy's own is complete, and the fastest."""
    if type(x) is np.ndarray or isinstance(x, NUMPY_TYPES):
        return np
    if is_torch(x):
        import array_api_compat.torch as xp  # torch.compile warns about compat's cached look-up

        return xp
    return compat.array_namespace(x)


def get_device(x: Array) -> Any:
    """Return the device of `x`, or None for a JAX tracer, which has none."""
    return getattr(x, "device", None)


def get_index_dtype(like: Array) -> DType:
    """Return the dtype of indices: int64 wherever the library has it."""
    if type(like) is not np.ndarray and is_jax(like):
        return sys.modules["jax"].dtypes.canonicalize_dtype(np.int64)
    return get_namespace(like).int64


def has_float64(like: Array) -> bool:
    """Tell whether the device of `like` computes in float64."""
    if isinstance(like, NUMPY_TYPES):
        return True
    if is_torch(like):
        return not like.is_mps
    info = get_namespace(like).__array_namespace_info__()
    return "float64" in info.dtypes(device=get_device(like), kind="real floating")


def is_half(x: Any) -> bool:
    """Tell whether `x` is a tensor of float16 or bfloat16, as autocast produces."""
    torch = sys.modules.get("torch")
    return torch is not None and is_torch(x) and x.dtype in (torch.float16, torch.bfloat16)


def is_on_cpu(x: Array) -> bool:
    """Tell whether the memory of `x` is the host's."""
    if is_torch(x):
        return bool(x.is_cpu)
    if is_jax(x):
        return bool(sys.modules["jax"].default_backend() == "cpu")
    return not compat.is_cupy_array(x)


def needs_gradient(x: Array) -> bool:
    """Tell whether torch is recording operations on `x`."""
    return is_torch(x) and x.requires_grad and sys.modules["torch"].is_grad_enabled()


def is_compiling(x: Array) -> bool:
    """Tell whether `x` is a tensor under ``torch.compile``."""
    return is_torch(x) and sys.modules["torch"].compiler.is_compiling()


def is_host_readable(x: Array) -> bool:
    """Tell whether reading the values of `x` neither synchronizes a device nor breaks a trace."""
    if isinstance(x, NUMPY_TYPES):
        return True
    if is_torch(x):
        return bool(x.is_cpu and get_torch_framework().is_readable(x))
    return is_on_cpu(x) and not is_traced(x)


def is_traced(x: Array) -> bool:
    """Tell whether operations on `x` are being recorded, so that its values cannot be read."""
    if is_torch(x):
        return bool(get_torch_framework().is_traced(x))
    if compat.is_cupy_array(x):
        return bool(sys.modules["cupy"].cuda.get_current_stream().is_capturing())
    return is_jax(x) and isinstance(x, sys.modules["jax"].core.Tracer)


def is_last_axis_packed(x: Array) -> bool:
    """Tell whether the entries along the last axis are adjacent, or the library hides that."""
    if is_torch(x):
        return bool(x.stride(-1) == 1)
    return not hasattr(x, "strides") or bool(x.strides[-1] == x.itemsize)
