"""Linear assignment as one program per problem. See `engines.array.assignment`.

The state of every column stays in registers, so a step of a search is one load of a row and a few
reductions. Programs share no memory.
"""

import math

import triton.language as tl

from anchorcore_backends.arrays import Array
from anchorcore_backends.engines.array import assignment as array_assignment
from anchorcore_backends.engines.triton.runtime import (
    Kernel,
    allocate_array,
    create_view,
    jit_helper,
    planned,
    round_to_power_of_two,
)
from anchorcore_backends.results import Assignment

#: The most rows or columns whose state fits one program. Larger problems are solved on the host.
MAX_SIZE = 1 << 14

_INFINITY = tl.constexpr(math.inf)
#: A search key holds, from the top: "is assigned", the column, and its row plus 1.
_INDEX_BITS = tl.constexpr(15)
_INDEX_MASK = tl.constexpr((1 << 15) - 1)
_NO_KEY = tl.constexpr((1 << 31) - 1)


def solve_assignment(cost: Array, valid: Array | None) -> Assignment:
    """See `primitives.solve_assignment`."""
    if max(cost.shape[1:]) > MAX_SIZE:
        return array_assignment.solve_assignment(cost, valid)
    return Assignment(*_launch_solver(cost, valid))


@planned
def _launch_solver(cost: Array, valid: Array | None) -> tuple[Array, Array]:
    problem_count, row_count, column_count = cost.shape
    column_of_row = allocate_array((problem_count, row_count), cost, "int64")
    row_of_column = allocate_array((problem_count, column_count), cost, "int64")
    block = round_to_power_of_two(max(row_count, column_count), 128)
    _solve_problems(
        problem_count,
        column_of_row,
        row_of_column,
        create_view(cost),
        create_view(valid),
        row_count,
        column_count,
        warps=min(block // 128, 16),
        block=block,
    )
    return column_of_row, row_of_column


@Kernel
def _solve_problems(
    column_of_row: tl.tensor,
    row_of_column: tl.tensor,
    cost: tl.tuple,
    valid: tl.tuple,
    row_count: tl.tensor,
    column_count: tl.tensor,
    block: tl.constexpr,
) -> None:
    problem, offsets = tl.program_id(0).to(tl.int64), tl.arange(0, block)
    matrix = cost[0] + problem * cost[1]
    row_mask, column_mask = offsets < row_count, offsets < column_count
    if valid is not None:
        row_mask &= tl.load(valid[0] + problem * valid[1] + offsets * valid[2], row_mask, 0) != 0
    row_stride, column_stride = tl.full((), cost[2], tl.int64), tl.full((), cost[3], tl.int64)

    usable_count = tl.full((), 0, tl.int32)
    if row_count > column_count:
        has_pair = offsets < 0
        for column in range(column_count):
            values = _load_costs(matrix + column * column_stride + offsets * row_stride, row_mask)
            has_pair |= values < _INFINITY
        usable_count = tl.sum(has_pair.to(tl.int32), 0)
    is_tall = usable_count > column_count
    by_column, by_row = _find_pairs(
        matrix + offsets * tl.where(is_tall, row_stride, column_stride),
        tl.where(is_tall, column_stride, row_stride),
        tl.where(is_tall, column_mask, row_mask),
        tl.where(is_tall, row_mask, column_mask),
        offsets,
    )
    columns, rows = tl.where(is_tall, by_column, by_row), tl.where(is_tall, by_row, by_column)
    tl.store(column_of_row + problem * row_count + offsets, columns, offsets < row_count)
    tl.store(row_of_column + problem * column_count + offsets, rows, offsets < column_count)


@jit_helper
def _find_pairs(
    first_row: tl.tensor,
    row_stride: tl.tensor,
    row_mask: tl.tensor,
    column_mask: tl.tensor,
    offsets: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the row of each column, and the column of each row."""
    row_of_column = tl.full(offsets.shape, -1, tl.int32)
    column_of_row = tl.full(offsets.shape, -1, tl.int32)
    is_pending = offsets < 0
    row = _find_first(row_mask, offsets)
    while row < _NO_KEY:
        values = _load_costs(first_row + row * row_stride, column_mask)
        minimum = tl.min(values, 0)
        if minimum < _INFINITY:
            key = tl.min(tl.where(values == minimum, _pack_key(offsets, row_of_column), _NO_KEY), 0)
            column, is_free = key >> _INDEX_BITS, (key & _INDEX_MASK) == 0
            row_of_column = tl.where((offsets == column) & is_free, row, row_of_column)
            column_of_row = tl.where((offsets == row) & is_free, column, column_of_row)
            is_pending |= (offsets == row) & ~is_free
        row = _find_first(row_mask & (offsets > row), offsets)

    potentials = tl.zeros(offsets.shape, tl.float64)
    row = _find_first(is_pending, offsets)
    while row < _NO_KEY:
        potentials, predecessors, column = _search_path(
            first_row, row_stride, column_mask, offsets, row, row_of_column, potentials
        )
        column_of_row = tl.where(column_of_row == column, -1, column_of_row)
        while column >= 0:
            previous = tl.max(tl.where(offsets == column, predecessors, -1), 0)
            moved_row = tl.max(tl.where(offsets == previous, row_of_column, -1), 0)
            moved_row = tl.where(previous >= 0, moved_row, row)
            row_of_column = tl.where(offsets == column, moved_row, row_of_column)
            column_of_row = tl.where(offsets == moved_row, column, column_of_row)
            column = previous
        row = _find_first(is_pending & (offsets > row), offsets)
    return row_of_column, column_of_row


@jit_helper
def _search_path(
    first_row: tl.tensor,
    row_stride: tl.tensor,
    column_mask: tl.tensor,
    offsets: tl.tensor,
    row: tl.tensor,
    row_of_column: tl.tensor,
    potentials: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the new potentials, each column's predecessor, and the path's last column or -1."""
    distances = tl.full(offsets.shape, _INFINITY, tl.float64)
    predecessors = tl.full(offsets.shape, -1, tl.int32)
    keys = _pack_key(offsets, row_of_column) | tl.where(row_of_column >= 0, 1 << 30, 0)
    is_visited = offsets < 0
    column, last_column = tl.full((), -1, tl.int32), tl.full((), -1, tl.int32)
    radius, best_path_cost = tl.zeros((), tl.float64), tl.zeros((), tl.float64)
    while row >= 0:
        reduced = _load_costs(first_row + row * row_stride, column_mask).to(tl.float64) - potentials
        path_cost = radius - tl.sum(tl.where(offsets == column, reduced, 0.0), 0)
        last_column = tl.where(path_cost < best_path_cost, column, last_column)
        best_path_cost = tl.where(path_cost < best_path_cost, path_cost, best_path_cost)
        candidates = reduced + path_cost
        is_shorter = (candidates < distances) & (candidates > -_INFINITY) & ~is_visited
        distances = tl.where(is_shorter, candidates, distances)
        predecessors = tl.where(is_shorter, column, predecessors)
        open_distances = tl.where(is_visited, _INFINITY, distances)
        minimum = tl.min(open_distances, 0)
        row = tl.full((), -1, tl.int32)
        if minimum < _INFINITY:
            key = tl.min(tl.where(open_distances == minimum, keys, _NO_KEY), 0)
            radius = minimum
            column, row = (key >> _INDEX_BITS) & _INDEX_MASK, (key & _INDEX_MASK) - 1
            last_column = tl.where(row < 0, column, last_column)
            is_visited |= offsets == column
    potentials = tl.where(is_visited, potentials + (distances - radius), potentials)
    return potentials, predecessors, last_column


@jit_helper
def _load_costs(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load costs, with +inf for the forbidden pairs."""
    values = tl.load(pointers, mask, _INFINITY)
    return tl.where(values > -_INFINITY, values, _INFINITY)


@jit_helper
def _pack_key(columns: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return (columns << _INDEX_BITS) | (rows + 1)


@jit_helper
def _find_first(mask: tl.tensor, offsets: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(mask, offsets, _NO_KEY), 0)
