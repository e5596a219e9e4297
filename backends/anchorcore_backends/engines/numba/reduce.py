"""Log-sum-exp, as a maximum and a compiled sum."""

from anchorcore_backends.arrays import Array
from anchorcore_backends.engines.array.reduce import compute_log_sum_exp
from anchorcore_backends.engines.numba.map import map_reduce, map_rows


def log_sum_exp(x: Array) -> Array:
    """See `primitives.log_sum_exp`."""
    return compute_log_sum_exp(x, map_rows, map_reduce)
