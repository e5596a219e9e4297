"""Linear assignment, with vector loops over the columns. See `engines.array.assignment`."""

import math
from typing import Annotated

import numpy as np

from anchorcore_backends.arrays import Array
from anchorcore_backends.engines.numba.codegen import LANES
from anchorcore_backends.engines.numba.lanes import (
    blend_lanes,
    compare_greater,
    compare_greater_equal,
    create_prefix_mask,
    find_first_lane,
    load_masked,
    load_vector,
    reduce_min,
)
from anchorcore_backends.engines.numba.runtime import (
    IndexOut,
    Loop,
    Rows,
    Spec,
    jit_helper,
    jit_inline,
)
from anchorcore_backends.engines.numba.threads import run_parallel
from anchorcore_backends.results import Assignment

type Mask = Annotated[Array, Spec(2, np.bool)]


def solve_assignment(cost: Array, valid: Array | None) -> Assignment:
    """See `primitives.solve_assignment`."""
    problem_count, row_count, column_count = cost.shape
    valid = np.ones((1, row_count), bool) if valid is None else np.ascontiguousarray(valid)
    result = Assignment(
        np.empty((problem_count, row_count), np.int64),
        np.empty((problem_count, column_count), np.int64),
    )
    arrays = np.ascontiguousarray(cost), valid, *result
    run_parallel(_solve_problems[cost.dtype], problem_count, cost.size, *arrays)
    return result


@Loop
def _solve_problems(
    start: int, stop: int, cost: Rows, valid: Mask, column_of_row: IndexOut, row_of_column: IndexOut
) -> None:
    _, row_count, column_count = cost.shape
    size = max(row_count, column_count)
    floats, integers = np.empty((4, size)), np.empty((3, size), np.int64)
    for problem in range(start, stop):
        is_valid = valid[problem % len(valid)]
        columns, rows, usable_count = column_of_row[problem], row_of_column[problem], 0
        for row in range(row_count if row_count > column_count else 0):
            usable_count += is_valid[row] and _find_minimum(cost[problem, row]) >= 0
        if usable_count > column_count:
            transposed = np.empty((column_count, row_count), cost.dtype)
            for row in range(row_count):
                for column in range(column_count):
                    value = cost[problem, row, column]
                    transposed[column, row] = value if is_valid[row] else math.nan
            _solve_problem(transposed, is_valid[:0], rows, columns, floats, integers)
        else:
            _solve_problem(cost[problem], is_valid, columns, rows, floats, integers)


@jit_helper
def _solve_problem(
    cost: Array,
    valid: Array,
    column_of_row: Array,
    row_of_column: Array,
    floats: Array,
    integers: Array,
) -> None:
    """Fill both results. An empty `valid` selects every row; the last two arrays are buffers."""
    row_count, column_count = cost.shape
    potentials, pending_rows, pending_count = floats[0, :column_count], integers[0], 0
    for column in range(column_count):
        potentials[column], row_of_column[column] = 0.0, -1
    for row in range(row_count):
        column_of_row[row] = -1
        column = _find_minimum(cost[row]) if len(valid) == 0 or valid[row] else -1
        if column >= 0:
            if row_of_column[column] < 0:
                row_of_column[column] = row
            else:
                pending_rows[pending_count] = row
                pending_count += 1
    for position in range(pending_count):
        _insert_row(cost, pending_rows[position], row_of_column, potentials, floats, integers)
    for column in range(column_count):
        if row_of_column[column] >= 0:
            column_of_row[row_of_column[column]] = column


@jit_inline
def _insert_row(
    cost: Array,
    new_row: int,
    row_of_column: Array,
    potentials: Array,
    floats: Array,
    integers: Array,
) -> None:
    """Add `new_row` to an optimal assignment, updating `row_of_column` and `potentials`."""
    column_count = len(potentials)
    distances, predecessors = floats[1, :column_count], integers[1, :column_count]
    visited_potentials, visited_distances, visited_columns = floats[2], floats[3], integers[2]
    for column in range(column_count):
        distances[column] = math.inf
    row, column, path_cost, radius, visited_count = new_row, -1, 0.0, 0.0, 0
    last_column, best_path_cost = -1, 0.0
    while True:
        _relax_distances(cost[row], potentials, path_cost, column, distances, predecessors)
        column = _find_minimum(distances)
        if column < 0:
            break
        radius = distances[column]
        if row_of_column[column] >= 0:
            column = _prefer_unassigned(distances, row_of_column, column)
        row = row_of_column[column]
        if row < 0:
            last_column = column
            break
        path_cost = radius - (cost[row, column] - potentials[column])
        if path_cost < best_path_cost:
            last_column, best_path_cost = column, path_cost
        visited_columns[visited_count] = column
        visited_potentials[visited_count] = potentials[column]
        visited_distances[visited_count] = radius
        visited_count += 1
        potentials[column], distances[column] = math.nan, math.inf  # never visited again
    for position in range(visited_count):
        change = visited_distances[position] - radius
        potentials[visited_columns[position]] = visited_potentials[position] + change
    while last_column >= 0:
        previous = predecessors[last_column]
        row_of_column[last_column] = row_of_column[previous] if previous >= 0 else new_row
        last_column = previous


@jit_inline
def _relax_distances(
    row_cost: Array,
    potentials: Array,
    path_cost: float,
    predecessor: int,
    distances: Array,
    predecessors: Array,
) -> None:
    """Shorten the `distances` through one row. LLVM vectorizes this branch-free loop."""
    for column in range(len(distances)):
        candidate = row_cost[column] - potentials[column] + path_cost
        distance, previous = distances[column], predecessors[column]
        is_shorter = (candidate < distance) & (candidate > -math.inf)
        distances[column] = candidate if is_shorter else distance
        predecessors[column] = predecessor if is_shorter else previous


@jit_inline
def _find_minimum(values: Array) -> int:
    """Return the first index of the smallest finite value, or -1."""
    tail_start = len(values) // LANES * LANES
    tail_lanes = create_prefix_mask(len(values) - tail_start)
    tail = load_masked(values, tail_start, tail_lanes)
    is_finite = compare_greater(tail, -math.inf) & compare_greater(math.inf, tail) & tail_lanes
    minima = blend_lanes(is_finite, tail, math.inf)
    for start in range(0, tail_start, LANES):
        vector = load_vector(values, start)
        vector = blend_lanes(compare_greater(vector, -math.inf), vector, math.inf)
        minima = blend_lanes(compare_greater(minima, vector), vector, minima)
    minimum = reduce_min(minima)
    if minimum == math.inf:
        return -1
    for start in range(0, tail_start, LANES):
        lanes = _compare_equal(load_vector(values, start), minimum)
        if lanes != 0:
            return int(start + find_first_lane(lanes))
    return int(tail_start + find_first_lane(_compare_equal(tail, minimum)))


@jit_inline
def _prefer_unassigned(distances: Array, row_of_column: Array, first: int) -> int:
    """Return the first unassigned column that is as near as column `first`, or else `first`."""
    for start in range(first, len(distances), LANES):
        in_range = create_prefix_mask(len(distances) - start)
        lanes = _compare_equal(load_masked(distances, start, in_range), distances[first]) & in_range
        while lanes != 0:
            column = start + find_first_lane(lanes)
            if row_of_column[column] < 0:
                return int(column)
            lanes &= lanes - 1
    return first


@jit_inline
def _compare_equal(vector: Array, value: float) -> int:
    return int(compare_greater_equal(vector, value) & compare_greater_equal(value, vector))
