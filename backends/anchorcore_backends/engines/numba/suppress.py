"""Greedy suppression: each kept row is compared with the leaves that its bounds intersect."""

from collections.abc import Sequence

import numpy as np

from anchorcore_backends.arrays import Array
from anchorcore_backends.compiler.formula import Formula
from anchorcore_backends.engines.array.runtime import get_batch_size
from anchorcore_backends.engines.numba.codegen import LANES
from anchorcore_backends.engines.numba.index import take_rows
from anchorcore_backends.engines.numba.lanes import (
    ALL_LANES,
    compare_greater_equal,
    count_lanes,
    create_prefix_mask,
    find_first_lane,
    load_vector,
)
from anchorcore_backends.engines.numba.runtime import (
    Code,
    IndexOut,
    Keys,
    Loop,
    Params,
    Real,
    Rows,
    RowsOut,
    Values,
    ValuesOut,
    jit_helper,
    jit_inline,
)
from anchorcore_backends.engines.numba.search import NO_KEYS
from anchorcore_backends.engines.numba.sorting import create_range, group_by_label, rank_scores
from anchorcore_backends.engines.numba.staging import (
    FIRST,
    SECOND,
    as_params,
    compile_sparse,
    stage_rows,
)
from anchorcore_backends.engines.numba.threads import run_parallel
from anchorcore_backends.engines.numba.tree import (
    Tree,
    build_sorted_tree,
    build_tree,
    evaluate_leaves,
    find_lanes_above,
    query_tree,
)
from anchorcore_backends.results import Candidates

# The costs of querying a tree and of inserting a row, in tests of one leaf's bounds.
_QUERY_COST, _INSERTION_COST = 75, 7
_OPERATIONS_PER_TEST = 6
_STEPS_PER_ROW = 200


def suppress_rows(
    rows: Array,
    scores: Array,
    labels: Array | None,
    formula: Formula,
    params: Sequence[float],
    threshold: float,
    min_score: float,
    limit: int,
    padded: bool,
) -> Array:
    """See `primitives.suppress_rows`."""
    image_count, (_, row_count, width) = get_batch_size(rows, scores, labels), rows.shape
    program = compile_sparse(formula, rows.dtype, width, width, len(params), False)
    groups = NO_KEYS if labels is None else np.ascontiguousarray(labels)
    arrays = np.ascontiguousarray(rows), np.ascontiguousarray(scores), groups, NO_KEYS
    kept = np.empty((image_count, limit if padded else min(limit, row_count)), np.int64)
    arguments = program.code, *arrays, as_params(params), threshold, min_score, program.cost, kept
    loop = _suppress_rows[rows.dtype]
    if image_count == 1:
        length = loop(0, 1, *arguments)
    else:
        step_count = _STEPS_PER_ROW * image_count * row_count
        length = max(run_parallel(loop, image_count, step_count, *arguments))
    return kept if padded else kept[:, :length]


def suppress_candidates(
    rows: Array,
    scores: Array,
    labels: Array,
    index: Array,
    formula: Formula,
    threshold: float,
    by_label: bool,
    limit: int,
) -> Candidates:
    """See `primitives.suppress_candidates`."""
    (image_count, _, width), dtype = rows.shape, rows.dtype
    program, shape = compile_sparse(formula, dtype, width, width, 0, False), (image_count, limit)
    rows, scores, labels, index = map(np.ascontiguousarray, (rows, scores, labels, index))
    kept = np.empty(shape, np.int64)
    arrays = rows, scores, labels if by_label else NO_KEYS, index, as_params(())
    arguments = program.code, *arrays, threshold, 0.0, program.cost, kept
    run_parallel(_suppress_rows[dtype], image_count, _STEPS_PER_ROW * index.size, *arguments)
    floats = np.zeros((image_count, limit, width), dtype), np.zeros(shape, dtype)
    result = Candidates(*floats, np.empty(shape, np.int64), kept)
    _gather_candidates[dtype](rows, scores, labels, index, *result)
    return result


@Loop
def _suppress_rows(
    start: int,
    stop: int,
    code: Code,
    rows: Rows,
    scores: Values,
    labels: Keys,
    index: Keys,
    params: Params,
    threshold: Real,
    min_score: Real,
    operation_count: int,
    kept: IndexOut,
) -> int:
    """Fill `kept` for these images, and return the largest number that one of them keeps.

    If `index` is not empty, the rows are sorted candidates, and it marks their padding.
    """
    limit, max_count = kept.shape[1], 0
    for image in range(start, stop):
        if len(index):
            count = 0
            for position in range(index.shape[1]):
                count += index[image, position] >= 0
            order = create_range(count)
        else:
            order = rank_scores(scores[image % len(scores)], min_score)
        groups, image_rows = group_by_label(order, labels, image), rows[image % len(rows)]
        count = _suppress_in_order(
            code, image_rows, order, groups, params, threshold, operation_count, limit
        )
        for position in range(limit):
            kept[image, position] = order[position] if position < count else -1
        max_count = max(max_count, count)
    return max_count


@Loop
def _gather_candidates(
    rows: Rows,
    scores: Values,
    labels: Keys,
    index: Keys,
    kept_rows: RowsOut,
    kept_scores: ValuesOut,
    kept_labels: IndexOut,
    kept: IndexOut,
) -> None:
    """Gather the candidates at the positions `kept`, which become their `index` in place."""
    for image in range(len(kept)):
        for position in range(kept.shape[1]):
            source, kept_labels[image, position] = kept[image, position], -1
            if source >= 0:
                for column in range(rows.shape[2]):
                    kept_rows[image, position, column] = rows[image, source, column]
                kept_scores[image, position] = scores[image, source]
                kept_labels[image, position] = labels[image, source]
                kept[image, position] = index[image, source]


@jit_helper
def _suppress_in_order(
    code: Array,
    rows: Array,
    order: Array,
    groups: tuple[Array, Array],
    params: Array,
    threshold: float,
    operation_count: int,
    limit: int,
) -> int:
    """Move the indices of up to `limit` kept rows to the front of `order`, and return how many."""
    (ranks, ends), sources = groups, np.empty_like(order)
    for position in range(len(order)):
        sources[position] = order[np.uint64(ranks[position])]
    ordered, leaf_cost = take_rows(rows, sources), max(operation_count // _OPERATIONS_PER_TEST, 1)
    queries = stage_rows(code, SECOND, ordered, params)
    tree = build_tree(stage_rows(code, FIRST, ordered, params), len(order))
    is_kept, start = np.zeros(len(order), np.bool_), 0
    for end in ends:
        state = queries, params, threshold, ranks, is_kept
        remaining = _suppress_densely(code, tree, start, end, limit, leaf_cost, *state)
        if remaining > 0:
            _suppress_sparsely(code, ordered, _list_live_rows(tree, start, end), remaining, *state)
        start = end
    count = 0
    for rank in range(len(order)):
        order[np.uint64(count)] = order[rank]
        count += is_kept[rank]
    return min(count, limit)


@jit_inline
def _suppress_densely(
    code: Array,
    tree: Tree,
    start: int,
    end: int,
    remaining: int,
    leaf_cost: int,
    queries: Array,
    params: Array,
    threshold: float,
    ranks: Array,
    is_kept: Array,
) -> int:
    """Keep up to `remaining` of the rows from `start` to `end`, comparing each with all later rows.

    That is cheaper than a spatial sort while the rows are few or many are suppressed. Once it is
    not, return how many more may be kept. Return 0 if the rows are finished.
    """
    last_leaf, budget = (end - 1) // LANES, end - start
    last_lanes = create_prefix_mask(end - last_leaf * LANES)  # the others have the next label
    for leaf in range(start // LANES, last_leaf + 1):
        lanes = last_lanes if leaf == last_leaf else ALL_LANES
        lanes &= ~create_prefix_mask(max(start - leaf * LANES, 0))
        while tree.live[leaf] & lanes:
            if remaining == 0 or budget < 0:
                return remaining
            lane = find_first_lane(tree.live[leaf] & lanes)
            tree.live[leaf] ^= 1 << lane
            row = leaf * LANES + lane
            is_kept[ranks[row]], remaining = True, remaining - 1
            next_label_lanes = tree.live[last_leaf] & ~last_lanes
            leaf_count = _list_intersecting_leaves(tree, leaf, last_leaf + 1, queries, row)
            evaluate_leaves(code, tree, leaf_count, queries, row, params)
            suppressed_count = _clear_lanes_above(tree, leaf_count, threshold)
            budget += _QUERY_COST + _INSERTION_COST * suppressed_count
            budget -= last_leaf - leaf + leaf_count * leaf_cost
            tree.live[last_leaf] |= next_label_lanes
    return 0


@jit_inline
def _list_intersecting_leaves(tree: Tree, start: int, end: int, queries: Array, row: int) -> int:
    """List the leaves in which a live row's bounds intersect those of a query, and count them."""
    table, count = tree.table, 0
    x1, y1, x2, y2 = queries[0, row], queries[1, row], queries[2, row], queries[3, row]
    for leaf in range(start, end):
        first = leaf * LANES
        lanes = (
            compare_greater_equal(x2, load_vector(table, (0, first)))
            & compare_greater_equal(y2, load_vector(table, (1, first)))
            & compare_greater_equal(load_vector(table, (2, first)), x1)
            & compare_greater_equal(load_vector(table, (3, first)), y1)
        )
        tree.leaves[np.uint64(count)] = leaf
        count += tree.live[np.uint64(leaf)] & lanes != 0
    return count


@jit_helper
def _list_live_rows(tree: Tree, start: int, end: int) -> Array:
    rows, count = np.empty(end - start, np.int64), 0
    for row in range(start, end):
        rows[np.uint64(count)] = row
        count += tree.live[np.uint64(row // LANES)] >> row % LANES & 1
    return rows[:count]


@jit_helper
def _suppress_sparsely(
    code: Array,
    rows: Array,
    pending: Array,
    remaining: int,
    queries: Array,
    params: Array,
    threshold: float,
    ranks: Array,
    is_kept: Array,
) -> None:
    """Keep up to `remaining` of the `pending` rows, comparing each with its neighbors only."""
    tree, order = build_sorted_tree(code, take_rows(rows, pending), params)
    positions = np.empty_like(order)
    for position in range(len(order)):
        positions[np.uint64(order[position])] = position
    for row in range(len(pending)):
        leaf, lane = divmod(positions[row], LANES)
        if remaining and tree.live[leaf] >> lane & 1:
            tree.live[leaf] ^= 1 << lane
            is_kept[ranks[pending[row]]], remaining = True, remaining - 1
            leaf_count = query_tree(code, tree, queries, pending[row], params)
            _clear_lanes_above(tree, leaf_count, threshold)


@jit_inline
def _clear_lanes_above(tree: Tree, leaf_count: int, threshold: float) -> int:
    """Suppress the rows of the listed leaves that are above `threshold`, and return how many."""
    suppressed_count = 0
    for position in range(leaf_count):
        lanes = find_lanes_above(tree, position, threshold)
        tree.live[np.uint64(tree.leaves[position])] ^= lanes
        suppressed_count += count_lanes(lanes)
    return suppressed_count
