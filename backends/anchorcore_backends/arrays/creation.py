"""New arrays on the device of an existing one."""

from collections.abc import Sequence

from anchorcore_backends.arrays.inspection import (
    Array,
    DType,
    get_device,
    get_index_dtype,
    get_namespace,
)


def copy_constant(values: object, like: Array, dtype: DType = None) -> Array:
    """Copy host values to the library and device of `like`, by default in its dtype."""
    dtype = like.dtype if dtype is None else dtype
    return get_namespace(like).asarray(values, dtype=dtype, device=get_device(like), copy=True)


def full(shape: Sequence[int], value: float, like: Array, dtype: DType = None) -> Array:
    """Fill a new array on the device of `like`, by default in its dtype, with no host copy."""
    dtype = like.dtype if dtype is None else dtype
    return get_namespace(like).full(tuple(shape), value, dtype=dtype, device=get_device(like))


def arange(count: int, like: Array, dtype: DType = None) -> Array:
    """Count from 0 on the device of `like`, by default in the dtype of indices."""
    dtype = get_index_dtype(like) if dtype is None else dtype
    return get_namespace(like).arange(count, dtype=dtype, device=get_device(like))
