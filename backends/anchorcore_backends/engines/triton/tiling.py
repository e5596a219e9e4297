"""Expands a tiling in one launch: a map in which each point finds its block."""

import functools
import itertools

from anchorcore_backends.arrays import Array
from anchorcore_backends.compiler.formula import Column, Namespace, Range, Row, Table
from anchorcore_backends.engines.array.tiling import upload_table
from anchorcore_backends.engines.triton.map import map_rows
from anchorcore_backends.results import Tiling

_FIELD_COUNT = 4


def expand_tiling(tiling: Tiling, like: Array) -> list[Array]:
    """See `primitives.expand_tiling`. The results are slices of one array."""
    values = Range(sum(tiling.sizes)), Table(upload_table(tiling, like), 2), *_list_blocks(tiling)
    points, ends = (
        map_rows(_compute_point, (), values),
        itertools.accumulate(tiling.sizes, initial=0),
    )
    return [points[start:stop] for start, stop in itertools.pairwise(ends)]


@functools.lru_cache(64)
def _list_blocks(tiling: Tiling) -> list[int]:
    """Return each block's first point, first table row, pattern length and period."""
    fields, first_point, first_row = list[int](), 0, 0
    for pattern, shifts in itertools.chain(*tiling.results):
        row_count, period, _ = shifts.shape
        fields += first_point, first_row, len(pattern), period
        first_point += row_count * len(pattern)
        first_row += row_count * period + len(pattern)
    return fields


def _compute_point(xp: Namespace, index: Column, table: Column, *fields: Column) -> Row:
    block, *later_blocks = itertools.batched(fields, _FIELD_COUNT)
    for later in later_blocks:
        pairs = zip(later, block, strict=True)
        block = tuple(xp.where(index >= later[0], new, old) for new, old in pairs)
    first_point, first_row, length, period = block
    row, column = (index - first_point) // length, (index - first_point) % length
    point = table.get_row(first_row + column)
    shift = table.get_row(first_row + length + row * period + column % period)
    return point[0] + shift[0], point[1] + shift[1]
