"""The operations that the array API lacks, in each library's own terms."""

import sys
from collections.abc import Callable
from typing import Any

import array_api_compat as compat
import numpy as np

from anchorcore_backends.arrays.conversion import unwrap_array
from anchorcore_backends.arrays.inspection import (
    Array,
    Reduction,
    get_device,
    get_namespace,
    get_torch_framework,
    is_compiling,
    is_jax,
    is_torch,
)


def stop_gradient(x: Array) -> Array:
    """Return `x` as a constant for automatic differentiation."""
    if is_torch(x):
        return x.detach()
    if is_jax(x):
        return sys.modules["jax"].lax.stop_gradient(x)
    return x


def to_numpy(x: Array) -> Array:
    """Return `x` as a NumPy array without gradients, waiting for its device if need be."""
    x = unwrap_array("the array", x)
    if is_torch(x):
        return get_torch_framework().to_numpy(x)
    if compat.is_cupy_array(x):
        return x.get()
    if compat.is_array_api_obj(x) and not (compat.is_numpy_array(x) or is_jax(x)):
        return np.from_dlpack(x, device="cpu")
    return np.asarray(x)


def reduce_buffer_size() -> None:
    """Speed up NumPy's broadcasting, until the enclosing ``np.errstate`` ends.

    NumPy first copies broadcast operands whose rows are shorter than its buffer.
    """
    np.setbufsize(256)


def unstack_axis(x: Array, axis: int) -> tuple[Array, ...]:
    """Split an axis into views. torch's own way has one backward step, and works in ``vmap``."""
    return tuple(x.unbind(axis) if is_torch(x) else get_namespace(x).unstack(x, axis=axis))


def take_along(x: Array, index: Array, axis: int) -> Array:
    """Do ``take_along_axis``, with an index that is in range. The other axes broadcast."""
    if not is_torch(x):
        return get_namespace(x).take_along_axis(x, index, axis=axis)
    # torch's own function for this would make torch.compile fix every size.
    shape = [theirs if own == 1 else own for own, theirs in zip(x.shape, index.shape, strict=True)]
    shape[axis] = -1
    return x.expand(shape).gather(axis, index.expand(shape))


def scatter_into(target: Array, index: Array, values: Array, reduction: Reduction) -> Array:
    """Reduce `values` into the 1-D `target` at `index`, repeats included. `target` is used up."""
    if is_torch(target):
        name = {"add": "sum", "max": "amax", "min": "amin"}[reduction]
        return target.scatter_reduce(0, index, values, name)
    if is_jax(target):
        return getattr(target.at[index], reduction)(values)
    name = {"add": "add", "max": "maximum", "min": "minimum"}[reduction]
    if compat.is_cupy_array(target) and target.dtype == np.float64 and reduction != "add":
        # CuPy's atomic maximum and minimum round float64 to float32. Integer keys are exact.
        keys = (_flip_negative_bits(x.view(np.int64)) for x in (target, values.copy()))
        result = scatter_into(next(keys), index, next(keys), reduction)
        return _flip_negative_bits(result).view(np.float64)
    if isinstance(target, np.ndarray) or compat.is_cupy_array(target):
        getattr(get_namespace(target), name).at(target, index, values)
        return target
    result = scatter_into(to_numpy(target).copy(), to_numpy(index), to_numpy(values), reduction)
    return get_namespace(target).asarray(result, device=get_device(target))


def _flip_negative_bits(bits: Array) -> Array:
    """Map the bits of float64 values to integers in the same order, and back."""
    return bits ^ ((bits >> 63) & 0x7FFF_FFFF_FFFF_FFFF)


def repeat_step(
    count: int, step: Callable[..., tuple[Array, ...]], *state: Array
) -> tuple[Array, ...]:
    """Apply `step` to its own result `count` times, as one loop where the library traces loops.

    `step` returns new arrays, never its arguments or views of them.
    """
    if is_jax(state[0]):
        return tuple(sys.modules["jax"].lax.fori_loop(0, count, lambda _, s: step(*s), state))
    if is_compiling(state[0]):
        torch = sys.modules["torch"]

        def body(left: Array, *state: Array) -> tuple[Any, ...]:
            return left - 1, *step(*state)

        left = torch.full((), count, device="cpu")  # so that testing it does not wait for a GPU
        return tuple(torch.while_loop(lambda left, *_: left > 0, body, (left, *state))[1:])
    for _ in range(count):
        state = step(*state)
    return state
