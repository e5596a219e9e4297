"""Gathering rows by index."""

import numpy as np

from anchorcore_backends.arrays import Array
from anchorcore_backends.engines.array import index as array_index
from anchorcore_backends.engines.array.runtime import get_batch_size
from anchorcore_backends.engines.numba.codegen import LANES
from anchorcore_backends.engines.numba.lanes import (
    create_prefix_mask,
    load_masked,
    store_masked,
)
from anchorcore_backends.engines.numba.runtime import (
    Keys,
    Loop,
    Real,
    Rows,
    RowsOut,
    jit_helper,
    jit_inline,
)
from anchorcore_backends.engines.numba.threads import run_parallel


def gather_rows(table: Array, index: Array, fill: float) -> Array:
    """See `primitives.gather_rows`."""
    if table.dtype.char not in "fdlq":
        return array_index.gather_rows(table, index, fill)
    result = np.empty((get_batch_size(table, index), index.shape[1], table.shape[2]), table.dtype)
    arrays = np.ascontiguousarray(table), np.ascontiguousarray(index)
    run_parallel(
        _gather[table.dtype], len(result), result.size, *arrays, table.dtype.type(fill), result
    )
    return result


@Loop
def _gather(start: int, stop: int, table: Rows, index: Keys, fill: Real, result: RowsOut) -> None:
    for i in range(start, stop):
        own, places, rows = table[i % len(table)], index[i % len(index)], result[i]
        flat = rows.reshape(-1)  # most places are often empty, and filling all is fastest
        for n in range(len(flat)):
            flat[n] = fill
        for n in range(len(places)):
            if 0 <= places[n] < len(own):
                copy_row(own, places[n], rows, n)


@jit_helper
def take_rows(rows: Array, index: Array) -> Array:
    """Return ``rows[index]``. For narrow rows, scalar copies are faster than masked vectors."""
    result = np.empty((len(index), rows.shape[1]), rows.dtype)
    for column in range(rows.shape[1]):
        for position in range(len(index)):
            result[position, column] = rows[np.uint64(index[position]), column]
    return result


@jit_inline
def copy_row(source: Array, row: int, target: Array, place: int) -> None:
    """Do ``target[place] = source[row]`` for contiguous arrays."""
    column = 0
    while column < source.shape[1]:
        some = create_prefix_mask(source.shape[1] - column)
        store_masked(target, (place, column), some, load_masked(source, (row, column), some))
        column += LANES
