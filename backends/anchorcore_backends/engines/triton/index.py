"""Gather and scatter along the second axis, where index -1 means none."""

import math

import triton.language as tl

from anchorcore_backends.arrays import Array, Reduction, full
from anchorcore_backends.engines.array import index as array_index
from anchorcore_backends.engines.array.runtime import get_batch_size
from anchorcore_backends.engines.triton.map import BLOCK
from anchorcore_backends.engines.triton.runtime import (
    Kernel,
    allocate_array,
    count_blocks,
    create_view,
    get_dtype_name,
    planned,
)


@planned
def gather_rows(table: Array, index: Array, fill: float) -> Array:
    """See `primitives.gather_rows`."""
    _, size, width = table.shape
    shape = (get_batch_size(table, index), index.shape[1], width)
    result, total = allocate_array(shape, table), math.prod(shape)
    numbers = fill + 0, size, shape[1], width, total  # adding 0 makes a bool an int
    _gather(
        count_blocks(total, BLOCK),
        result,
        create_view(table),
        create_view(index),
        *numbers,
        block=BLOCK,
    )
    return result


@Kernel
def _gather(
    result: tl.tensor,
    table: tl.tuple,
    index: tl.tuple,
    fill: tl.tensor,
    size: tl.tensor,
    length: tl.tensor,
    width: tl.tensor,
    total: tl.tensor,
    block: tl.constexpr,
) -> None:
    offsets = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    image, mask = offsets // width // length, offsets < total
    row = tl.load(index[0] + image * index[1] + offsets // width % length * index[2], mask, 0)
    found = mask & (row >= 0) & (row < size)
    values = tl.load(
        table[0] + image * table[1] + row * table[2] + offsets % width * table[3], found
    )
    tl.store(result + offsets, tl.where(found, values, tl.full((), fill, values.dtype)), mask)


def scatter_reduce(
    values: Array, index: Array, size: int, reduction: Reduction, start: float
) -> Array:
    """See `primitives.scatter_reduce`.

    Floats are left to the array engine: Triton's atomics lose NaN.
    """
    if get_dtype_name(values.dtype) != "int64":
        return array_index.scatter_reduce(values, index, size, reduction, start)
    count, length = get_batch_size(values, index), index.shape[1]
    result, total = full((count, size), start, values), count * length
    args = result, create_view(values), create_view(index), size, length, total
    _scatter(count_blocks(total, BLOCK), *args, reduction=reduction, block=BLOCK)
    return result


@Kernel
def _scatter(
    result: tl.tensor,
    values: tl.tuple,
    index: tl.tuple,
    size: tl.tensor,
    length: tl.tensor,
    total: tl.tensor,
    reduction: tl.constexpr,
    block: tl.constexpr,
) -> None:
    offsets = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    image, place = offsets // length, offsets % length
    target = tl.load(index[0] + image * index[1] + place * index[2], offsets < total, -1)
    found = (target >= 0) & (target < size)
    value = tl.load(values[0] + image * values[1] + place * values[2], found)
    if reduction == "add":
        tl.atomic_add(result + image * size + target, value, found, "relaxed")
    elif reduction == "max":
        tl.atomic_max(result + image * size + target, value, found, "relaxed")
    else:
        tl.atomic_min(result + image * size + target, value, found, "relaxed")
