"""Expands a tiling at memory speed.

A point is viewed as the complex number x + iy, so a whole pattern moves by adding one number.
Broadcasting over a last axis of 2 is several times slower.
"""

import numpy as np

from anchorcore_backends.arrays import Array, reduce_buffer_size
from anchorcore_backends.results import Tiling


@np.errstate()
def expand_tiling(tiling: Tiling, like: Array) -> list[Array]:
    """See `primitives.expand_tiling`."""
    reduce_buffer_size()
    dtype, results = tiling.table.dtype, []
    point = np.complex64 if dtype == np.float32 else np.complex128
    for blocks, size in zip(tiling.results, tiling.sizes, strict=True):
        points, start = np.empty(size, point), 0
        for pattern, shifts in blocks:
            row_count, period, _ = shifts.shape
            target = points[start : (start := start + row_count * len(pattern))]
            np.add(
                pattern.view(point).reshape(-1, period),
                shifts.view(point).reshape(row_count, 1, period),
                out=target.reshape(row_count, -1, period),
            )
        results.append(points.view(dtype).reshape(size, 2))
    return results
