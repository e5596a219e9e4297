"""Spatial sorting, which lets the pair searches skip most pairs of scattered rows."""

import math

from anchorcore_backends.arrays import Array, arange
from anchorcore_backends.compiler.formula import Formula
from anchorcore_backends.engines.array.sorting import compute_strip_order
from anchorcore_backends.primitives.map import map_rows

_MAX_UNSORTED = 256  # up to this many rows, comparing all pairs costs less than sorting


def sort_spatially(formula: Formula, rows: Array) -> Array:
    """Order ``(N, K)`` rows so that those with close ``x, y = formula(xp, row)`` are close."""
    if (count := rows.shape[0]) <= _MAX_UNSORTED:
        return arange(count, rows)
    points = map_rows(formula, rows)
    return compute_strip_order(points[:, 0], points[:, 1], 4 * math.isqrt(count) + 1)
