"""Linear assignment by shortest augmenting paths, in NumPy on the host.

1. A problem with more usable rows than columns is transposed.
2. In index order, each row takes its cheapest column if that column is unassigned.
3. Each remaining row runs Dijkstra's search over the columns, on costs reduced by the column
   potentials, until it reaches an unassigned column. The assignments along the path shift by one.
4. If no unassigned column is reachable, the row replaces the visited row whose removal lowers the
   total most, or stays unassigned.

Every step of a search visits a new column, so no input takes more than G * Q steps.
"""

import math
import sys

import numpy as np

from anchorcore_backends.arrays import (
    Array,
    copy_constant,
    get_index_dtype,
    is_jax,
    is_torch,
    is_traced,
    to_numpy,
)
from anchorcore_backends.results import Assignment


def solve_assignment(cost: Array, valid: Array | None) -> Assignment:
    """See `primitives.solve_assignment`. The number of steps depends on the values."""
    if isinstance(cost, np.ndarray):
        return solve_on_host(cost, valid)
    if is_torch(cost) and (is_traced(cost) or is_traced(valid)):
        from anchorcore_backends.engines.array import assignment_operator

        return Assignment(*assignment_operator.solve_assignment(cost, valid))
    dtype = get_index_dtype(cost)
    if is_jax(cost) and (is_traced(cost) or is_traced(valid)):
        jax = sys.modules["jax"]
        shapes = [jax.ShapeDtypeStruct((len(cost), size), dtype) for size in cost.shape[1:]]
        return Assignment(
            *jax.pure_callback(
                lambda *arrays: [x.astype(dtype) for x in solve_on_host(*arrays)],
                shapes,
                cost,
                valid,
                vmap_method="sequential",
            )
        )
    return Assignment(*[copy_constant(x, cost, dtype) for x in solve_on_host(cost, valid)])


def solve_on_host(cost: Array, valid: Array | None) -> Assignment:
    """Solve a batch of any library's arrays, and return NumPy arrays."""
    cost = to_numpy(cost)
    problem_count, row_count, column_count = cost.shape
    valid = np.broadcast_to(True if valid is None else to_numpy(valid), cost.shape[:2])
    result = Assignment(*[np.full((problem_count, size), -1) for size in cost.shape[1:]])
    for problem in range(problem_count if row_count and column_count else 0):
        allowed = np.isfinite(cost[problem])
        rows = np.flatnonzero(allowed.any(axis=1) & valid[problem])
        matrix = cost[problem] if len(rows) == row_count else cost[problem, rows]
        if not (allowed := allowed[rows]).all():
            matrix = np.where(allowed, matrix, math.inf)
        if len(rows) > column_count:
            columns, positions = _find_pairs(np.ascontiguousarray(matrix.T))
        else:
            positions, columns = _find_pairs(matrix)
        result.column_of_row[problem, rows[positions]] = columns
        result.row_of_column[problem, columns] = rows[positions]
    return result


def _find_pairs(cost: Array) -> tuple[Array, Array]:
    """Return the rows and the columns of the pairs. Forbidden pairs have the cost +inf."""
    row_of_column, pending_rows = np.full(cost.shape[1], -1), []
    for row, column in enumerate(cost.argmin(axis=1).tolist()):
        if row_of_column[column] < 0 and cost[row, column] < math.inf:
            row_of_column[column] = row
        else:
            pending_rows.append(row)
    potentials = np.zeros(cost.shape[1])
    with np.errstate(all="ignore"):  # a sum that overflows float64 counts as a forbidden pair
        for row in pending_rows:
            _insert_row(cost, row, row_of_column, potentials)
    columns = np.flatnonzero(row_of_column >= 0)
    return row_of_column[columns], columns


def _insert_row(cost: Array, new_row: int, row_of_column: Array, potentials: Array) -> None:
    """Add `new_row` to an optimal assignment, updating `row_of_column` and `potentials`."""
    distances = np.full(len(potentials), math.inf)
    predecessors = np.empty(len(potentials), np.int64)
    visited: list[tuple[int, float, float]] = []  # column, potential, distance
    row, column, path_cost, radius = new_row, -1, 0.0, 0.0
    last_column, best_path_cost = -1, 0.0
    while True:
        candidates = cost[row] - potentials
        candidates += path_cost
        is_shorter = (candidates < distances) & (candidates > -math.inf)
        np.copyto(distances, candidates, where=is_shorter)
        np.copyto(predecessors, column, where=is_shorter)
        column = int(distances.argmin())
        if distances[column] == math.inf:
            break
        radius = distances[column]
        if row_of_column[column] >= 0:  # among equally near columns, an unassigned one is first
            ties = (distances == radius).nonzero()[0]
            if len(ties) > 1 and (unassigned := ties[row_of_column[ties] < 0]).size:
                column = unassigned[0]
        if (row := row_of_column[column]) < 0:
            last_column = column
            break
        path_cost = radius - (cost[row, column] - potentials[column])
        if path_cost < best_path_cost:
            last_column, best_path_cost = column, path_cost
        visited.append((column, potentials[column], radius))
        potentials[column], distances[column] = math.nan, math.inf  # never visited again
    for column, potential, distance in visited:
        potentials[column] = potential + (distance - radius)
    while last_column >= 0:
        previous = predecessors[last_column]
        row_of_column[last_column] = row_of_column[previous] if previous >= 0 else new_row
        last_column = previous
