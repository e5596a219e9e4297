"""Greedy rescoring: each selected row lowers the scores in the leaves that its bounds intersect.

A heap holds each leaf's best row. Scores only decrease, so a stale entry is too high, and is
updated lazily when it reaches the root.
"""

import functools
from collections.abc import Sequence

import numpy as np

from anchorcore_backends.arrays import Array
from anchorcore_backends.compiler.formula import Column, Formula, Namespace, Row
from anchorcore_backends.engines.numba.codegen import LANES
from anchorcore_backends.engines.numba.lanes import (
    ALL_LANES,
    blend_lanes,
    compare_greater,
    compare_greater_equal,
    find_first_lane,
    load_vector,
    reduce_max,
    store_masked,
)
from anchorcore_backends.engines.numba.runtime import (
    Code,
    Keys,
    Loop,
    Params,
    Real,
    Values,
    jit_helper,
    jit_inline,
)
from anchorcore_backends.engines.numba.search import NO_KEYS
from anchorcore_backends.engines.numba.sorting import group_by_label, sort_by_score
from anchorcore_backends.engines.numba.staging import SECOND, as_params, compile_sparse, stage_rows
from anchorcore_backends.engines.numba.tree import (
    Tree,
    build_sorted_tree,
    evaluate_leaves,
    search_leaves,
)


def rescore_rows(
    rows: Array,
    scores: Array,
    labels: Array | None,
    formula: Formula,
    params: Sequence[float],
    min_score: float,
    limit: int,
) -> tuple[Array, Array]:
    """See `primitives.rescore_rows`."""
    width = rows.shape[1]
    program = compile_sparse(_apply_to_score(formula), rows.dtype, width, width, len(params), True)
    arrays = prepare_image(rows, scores, labels)
    index, final_scores = _rescore_rows[rows.dtype](
        program.code, *arrays, as_params(params), min_score, limit
    )
    return index, final_scores


def prepare_image(rows: Array, scores: Array, labels: Array | None) -> tuple[Array, Array, Array]:
    """Lay one image's arrays out as a loop's `Values`, `Values` and `Keys`."""
    groups = NO_KEYS if labels is None else np.ascontiguousarray(labels[None], np.int64)
    return np.ascontiguousarray(rows), np.ascontiguousarray(scores[None]), groups


@functools.lru_cache(256)
def _apply_to_score(formula: Formula) -> Formula:
    """Turn a decay into a formula whose entry is the old score, and whose value the new."""

    @functools.wraps(formula)  # and with it the bounds
    def decay_score(
        xp: Namespace, row: Row, selected: Row, score: Column, *params: Column
    ) -> Column:
        return score * formula(xp, row, selected, *params)

    return decay_score


@Loop
def _rescore_rows(
    code: Code,
    rows: Values,
    scores: Values,
    labels: Keys,
    params: Params,
    min_score: Real,
    limit: int,
) -> tuple[Array, Array]:
    final_scores, index, count = np.zeros(len(rows), rows.dtype), np.empty(len(rows), np.int64), 0
    for row in range(len(rows)):
        index[count] = row
        count += (scores[0, row] > min_score) & (scores[0, row] < np.inf)
    positions, ends = group_by_label(index[:count], labels, 0)
    first = 0
    for end in ends:
        members, member_rows = gather_members(rows, index, positions[first:end])
        _rescore_group(
            code, member_rows, members, scores[0], params, min_score, limit, final_scores
        )
        first = end
    count = 0
    for row in range(len(rows)):
        index[count] = row
        count += final_scores[row] > 0
    sort_by_score(final_scores, index[:count])  # the order of selection, since scores only decrease
    count = min(count, limit)
    selected = np.empty(count, rows.dtype)
    for position in range(count):
        selected[position] = final_scores[index[position]]
    return index[:count], selected


@jit_helper
def gather_members(rows: Array, index: Array, positions: Array) -> tuple[Array, Array]:
    """Return ``index[positions]``, and a copy of those rows."""
    members = np.empty(len(positions), np.int64)
    member_rows = np.empty((len(positions), rows.shape[1]), rows.dtype)
    for n in range(len(positions)):
        members[n] = index[positions[n]]
        for column in range(rows.shape[1]):
            member_rows[n, column] = rows[np.uint64(members[n]), column]
    return members, member_rows


@jit_helper
def _rescore_group(
    code: Array,
    rows: Array,
    members: Array,
    scores: Array,
    params: Array,
    min_score: float,
    limit: int,
    final_scores: Array,
) -> None:
    """Set the `final_scores` of the first `limit` rows that are selected within one label."""
    tree, order = build_sorted_tree(code, rows, params)
    queries, leaf_count = stage_rows(code, SECOND, rows, params), len(tree.live)
    current = np.zeros(leaf_count * LANES, rows.dtype)
    for position in range(len(rows)):
        current[position] = scores[members[order[position]]]
    heap_scores, positions = np.empty(leaf_count, rows.dtype), np.empty(leaf_count, np.int64)
    for leaf in range(leaf_count - 1, -1, -1):
        score, position = _find_best_row(tree, current, order, leaf)
        _sift_down(heap_scores, positions, order, leaf, score, position)
    while leaf_count and limit and heap_scores[0] > min_score:
        leaf = positions[0] // LANES
        score, position = _find_best_row(tree, current, order, leaf)
        if score == heap_scores[0] and position == positions[0]:
            final_scores[members[order[position]]], limit = score, limit - 1
            tree.live[leaf] ^= 1 << position % LANES
            _apply_decay(code, tree, queries, order[position], params, current, min_score)
            score, position = _find_best_row(tree, current, order, leaf)
        _sift_down(heap_scores, positions, order, 0, score, position)


@jit_inline
def _apply_decay(
    code: Array, tree: Tree, queries: Array, j: int, params: Array, current: Array, min_score: float
) -> None:
    """Apply the decay that query `j` causes, and remove the rows that are not above `min_score`."""
    count = search_leaves(tree, queries, j)
    for n in range(count):
        store_masked(
            tree.entries, n * LANES, ALL_LANES, load_vector(current, tree.leaves[n] * LANES)
        )
    evaluate_leaves(code, tree, count, queries, j, params)
    for n in range(count):
        leaf, lowered = np.uint64(tree.leaves[n]), load_vector(tree.values, n * LANES)
        store_masked(current, tree.leaves[n] * LANES, ALL_LANES, lowered)
        tree.live[leaf] &= compare_greater(lowered, min_score)


@jit_inline
def _find_best_row(tree: Tree, current: Array, order: Array, leaf: int) -> tuple[float, int]:
    """Return a leaf's best score, or 0, and the position of the first row that has it."""
    live, position = tree.live[np.uint64(leaf)], leaf * LANES
    values = blend_lanes(live, load_vector(current, position), 0)
    score = reduce_max(values)
    tied, first = compare_greater_equal(values, score) & live, len(order)
    while tied:
        other = leaf * LANES + find_first_lane(tied)
        if order[np.uint64(other)] < first:
            position, first = other, order[np.uint64(other)]
        tied &= tied - 1
    return score, position


@jit_inline
def _sift_down(
    heap_scores: Array, positions: Array, order: Array, node: int, score: float, position: int
) -> None:
    """Insert an entry into the heap at `node`, and restore the heap order below it."""
    while 2 * node + 1 < len(heap_scores):
        left, right = 2 * node + 1, min(2 * node + 2, len(heap_scores) - 1)
        second = _has_priority(
            order, heap_scores[right], positions[right], heap_scores[left], positions[left]
        )
        child = right if second else left
        if not _has_priority(order, heap_scores[child], positions[child], score, position):
            break
        heap_scores[node], positions[node], node = heap_scores[child], positions[child], child
    heap_scores[node], positions[node] = score, position


@jit_inline
def _has_priority(
    order: Array, score: float, position: int, other_score: float, other_position: int
) -> bool:
    if score == other_score:
        return bool(order[np.uint64(position)] < order[np.uint64(other_position)])
    return score > other_score
