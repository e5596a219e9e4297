"""Expands a tiling with one addition for each block."""

from anchorcore_backends.arrays import Array, get_cached_constant, get_namespace
from anchorcore_backends.results import Tiling


def expand_tiling(tiling: Tiling, like: Array) -> list[Array]:
    """See `primitives.expand_tiling`."""
    xp, table, start, results = get_namespace(like), upload_table(tiling, like), 0, []
    for blocks in tiling.results:
        parts = []
        for block in blocks:
            (row_count, period, _), middle = block.shifts.shape, start + len(block.pattern)
            pattern = xp.reshape(table[start:middle, :], (-1, period, 2))
            start = middle + row_count * period
            shifts = xp.reshape(table[middle:start, :], (row_count, 1, period, 2))
            parts.append(xp.reshape(pattern + shifts, (-1, 2)))
        results.append(xp.concat(parts) if len(parts) > 1 else parts[0])
    return results


def upload_table(tiling: Tiling, like: Array) -> Array:
    """Return a tiling's table in the library and on the device of `like`."""
    dtype = getattr(get_namespace(like), tiling.table.dtype.name)
    return get_cached_constant(tiling.table, like, dtype)
