"""Greedy clustering: a cluster's mean replaces its seed row in the tree of all rows."""

from collections.abc import Sequence

import numpy as np

from anchorcore_backends.arrays import Array
from anchorcore_backends.compiler.bounds import get_support
from anchorcore_backends.compiler.formula import Formula
from anchorcore_backends.engines.numba.codegen import LANES
from anchorcore_backends.engines.numba.lanes import find_first_lane, get_address
from anchorcore_backends.engines.numba.rescore import gather_members, prepare_image
from anchorcore_backends.engines.numba.runtime import (
    Code,
    IndexOut,
    Keys,
    Loop,
    Params,
    Real,
    Values,
    ValuesOut,
    jit_helper,
    jit_inline,
)
from anchorcore_backends.engines.numba.sorting import group_by_label, rank_scores
from anchorcore_backends.engines.numba.staging import (
    FIRST,
    SECOND,
    allocate_table,
    as_params,
    compile_sparse,
    stage_into,
    stage_rows,
)
from anchorcore_backends.engines.numba.tree import (
    Tree,
    build_sorted_tree,
    find_lanes_above,
    query_tree,
)


def cluster_rows(
    rows: Array,
    weights: Array,
    labels: Array | None,
    formula: Formula,
    params: Sequence[float],
    threshold: float,
) -> tuple[Array, Array]:
    """See `primitives.cluster_rows`."""
    program = compile_sparse(formula, rows.dtype, rows.shape[1], rows.shape[1], len(params), False)
    seed_indices, means = np.full((1, len(rows)), -1, np.int64), rows.copy()
    settings = as_params(params), max(threshold, get_support(formula).outside)
    _cluster_rows[rows.dtype](
        program.code, *prepare_image(rows, weights, labels), *settings, seed_indices, means
    )
    return seed_indices[0], means


@Loop
def _cluster_rows(
    code: Code,
    rows: Values,
    weights: Values,
    labels: Keys,
    params: Params,
    threshold: Real,
    seed_indices: IndexOut,
    means: ValuesOut,
) -> None:
    order = rank_scores(weights[0], 0.0)
    ranks, ends = group_by_label(order, labels, 0)
    first = 0
    for end in ends:
        members, member_rows = gather_members(rows, order, ranks[first:end])
        _cluster_group(
            code, member_rows, members, weights[0], params, threshold, seed_indices[0], means
        )
        first = end


@jit_helper
def _cluster_group(
    code: Array,
    rows: Array,
    members: Array,
    weights: Array,
    params: Array,
    threshold: float,
    seed_indices: Array,
    means: Array,
) -> None:
    """Set the `seed_indices` and `means` of one label's rows, which come in visiting order."""
    tree, order = build_sorted_tree(code, rows, params)
    queries, positions = stage_rows(code, SECOND, rows, params), np.empty_like(order)
    for position in range(len(rows)):
        positions[np.uint64(order[position])] = position
    for leaf in range(len(tree.live)):
        tree.live[leaf] = 0  # only seed rows become live
    exact_means, total_weights = np.empty(rows.shape, np.float64), np.empty(len(rows), np.float64)
    staged_mean = allocate_table(code, FIRST, 1, rows)
    for j in range(len(rows)):
        if np.isnan(queries[0, j]):
            continue
        seed_index = _find_best_cluster(code, tree, order, queries, j, params, threshold)
        weight, row = weights[members[j]], members[seed_index]
        seed_indices[members[j]] = row
        if seed_index == j:
            tree.live[positions[j] // LANES] |= 1 << positions[j] % LANES
            total_weights[j] = weight
            for column in range(rows.shape[1]):
                exact_means[j, column] = rows[j, column]
        else:
            total_weights[seed_index] += weight
            fraction = weight / total_weights[seed_index]
            for column in range(rows.shape[1]):
                exact_means[seed_index, column] += (
                    rows[j, column] - exact_means[seed_index, column]
                ) * fraction
                means[row, column] = exact_means[seed_index, column]
            stage_into(code, FIRST, get_address(means, (row, 0)), 1, params, staged_mean)
            _replace_row(tree, positions[seed_index], staged_mean)


@jit_inline
def _find_best_cluster(
    code: Array, tree: Tree, order: Array, queries: Array, j: int, params: Array, threshold: float
) -> int:
    """Return the seed row of the best cluster for query `j`, or else `j`."""
    seed_index, best_value = j, threshold
    for n in range(query_tree(code, tree, queries, j, params)):
        lanes = find_lanes_above(tree, n, threshold)
        while lanes:
            lane, lanes = find_first_lane(lanes), lanes & (lanes - 1)
            value, other = tree.values[n * LANES + lane], order[tree.leaves[n] * LANES + lane]
            if value > best_value or (value == best_value and other < seed_index):
                seed_index, best_value = other, value
    return seed_index


@jit_inline
def _replace_row(tree: Tree, position: int, table: Array) -> None:
    """Put the first row of `table` at a position in the tree, and widen the hulls above it."""
    for line in range(len(table)):
        tree.table[line, position] = table[line, 0]
    for level in range(len(tree.levels)):
        position //= LANES
        node = tree.levels[level] + position
        for axis in range(2):
            tree.hulls[axis, node] = min(tree.hulls[axis, node], table[axis, 0])
            tree.hulls[axis + 2, node] = max(tree.hulls[axis + 2, node], table[axis + 2, 0])
