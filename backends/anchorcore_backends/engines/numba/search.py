"""Searches over pairs: each column visits the leaves that its bounds intersect."""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np

from anchorcore_backends.arrays import Array
from anchorcore_backends.compiler.bounds import get_support
from anchorcore_backends.compiler.formula import Formula
from anchorcore_backends.engines.array.runtime import get_batch_size
from anchorcore_backends.engines.array.search import truncate_lists
from anchorcore_backends.engines.numba.codegen import LANES
from anchorcore_backends.engines.numba.lanes import (
    ALL_LANES,
    blend_lanes,
    compare_greater,
    compare_greater_equal,
    find_first_lane,
    load_masked,
    load_vector,
    reduce_max,
    store_masked,
)
from anchorcore_backends.engines.numba.runtime import (
    Code,
    IndexOut,
    Keys,
    ListsOut,
    Loop,
    Params,
    Real,
    Rows,
    RowsOut,
    Spec,
    Table,
    Values,
    ValuesOut,
    jit_inline,
)
from anchorcore_backends.engines.numba.sorting import (
    compute_curve_order,
    create_range,
    grow_array,
    sort_by_key,
)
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
    find_intersecting_lanes,
    find_lanes_above,
    query_tree,
    search_leaves,
)
from anchorcore_backends.engines.numpy import search as numpy_search
from anchorcore_backends.results import BestPairs, Marking, Pairs, TopK

type Lists = Annotated[Array, Spec(3, np.int64)]

NO_KEYS = np.empty((0, 0), np.int64)

#: An insertion costs O(k), so longer lists are faster by NumPy's partition.
_MAX_INSERTION_K = 128


def find_best_pairs(
    a: Array,
    b: Array,
    table: Array | None,
    keys: Array | None,
    formula: Formula,
    params: Sequence[float],
    mark: Marking,
    min_marked: float,
) -> BestPairs:
    """See `primitives.find_best_pairs`."""
    count, n, m = get_batch_size(a, b, table, keys), a.shape[1], b.shape[1]
    rows = np.empty((count, n), a.dtype), np.empty((count, n), np.int64)
    columns = np.empty((count, m), a.dtype), np.empty((count, m), np.int64)
    marked_column = np.empty((count, n if mark else 0), np.int64)
    results = *rows, *columns, marked_column, mark == "all", min_marked
    _run_per_image(_find_best, a, b, table, keys, formula, params, *results)
    return BestPairs(*rows, *columns, marked_column if mark else None)


def find_top_k(
    a: Array,
    b: Array,
    table: Array | None,
    keys: Array | None,
    formula: Formula,
    params: Sequence[float],
    k: int,
    dynamic_k: bool,
) -> TopK:
    """See `primitives.find_top_k`."""
    if k > _MAX_INSERTION_K:
        return numpy_search.find_top_k(a, b, table, keys, formula, params, k, dynamic_k)
    shape, outside = (
        (get_batch_size(a, b, table, keys), b.shape[1], k),
        get_support(formula).outside,
    )
    top = TopK(np.full(shape, outside, a.dtype), np.full(shape, -1, np.int64))
    if k:
        _run_per_image(_find_top_k, a, b, table, keys, formula, params, *top)
    return truncate_lists(top, b, outside) if dynamic_k else top


def find_pairs_above(
    formula: Formula, a: Array, b: Array, params: Sequence[float], threshold: float
) -> Pairs:
    """See `primitives.find_pairs_above`."""
    program = compile_sparse(formula, a.dtype, a.shape[1], b.shape[1], len(params), False)
    threshold, sides = (
        max(threshold, get_support(formula).outside),
        map(np.ascontiguousarray, (a, b)),
    )
    return Pairs(*_find_pairs[a.dtype](program.code, *sides, as_params(params), threshold))


def _run_per_image(
    loop: Loop,
    a: Array,
    b: Array,
    table: Array | None,
    keys: Array | None,
    formula: Formula,
    params: Sequence[float],
    *results: Any,
) -> None:
    dtype, count, lookup = a.dtype, len(results[0]), table is not None
    program = compile_sparse(formula, dtype, a.shape[2], b.shape[2], len(params), lookup)
    arrays = pack_operands(a, b, table, keys)
    steps = count * a.shape[1] * (8 + b.shape[1] // 2)
    settings = as_params(params), get_support(formula).outside
    run_parallel(loop[dtype], count, steps, program.code, *arrays, *settings, *results)


def pack_operands(a: Array, b: Array, table: Array | None, keys: Array | None) -> tuple[Array, ...]:
    """Return a search's arrays as loops take them. Empty arrays stand for no lookup."""
    if table is None or keys is None:
        table, keys = np.empty((0, 0, 0), a.dtype), NO_KEYS
    table = table.astype(a.dtype, copy=False)
    return np.ascontiguousarray(a), np.ascontiguousarray(b), table, np.ascontiguousarray(keys)


@jit_inline
def evaluate_column(
    code: Array,
    tree: Tree,
    queries: Array,
    j: int,
    table: Array,
    keys: Array,
    i: int,
    table_rows: Array,
    params: Array,
) -> int:
    """Evaluate column `j` of image `i` on the leaves that it intersects, and count them.

    `table_rows` maps the tree's rows to the lookup table's. If it is empty, they are the same.
    """
    count = search_leaves(tree, queries, j)
    if len(table):
        key, image = keys[i % len(keys), j], i % len(table)
        count = count if 0 <= key < table.shape[2] else 0
        for n in range(count):
            start = tree.leaves[n] * LANES
            lanes = find_intersecting_lanes(tree.table, start, queries, j)
            store_masked(tree.entries, n * LANES, ALL_LANES, 1)
            while lanes:
                lane = find_first_lane(lanes)
                row = table_rows[start + lane] if len(table_rows) else start + lane
                tree.entries[n * LANES + lane] = table[image, row, key]
                lanes &= lanes - 1
    evaluate_leaves(code, tree, count, queries, j, params)
    return count


@jit_inline
def _compute_lane_maxima(tree: Tree, count: int, outside: float) -> Any:
    """Return the largest value that each lane holds in the listed leaves."""
    peaks = blend_lanes(0, outside, outside)
    for n in range(count):
        values = blend_lanes(
            tree.live[tree.leaves[n]], load_vector(tree.values, n * LANES), outside
        )
        peaks = blend_lanes(compare_greater(values, peaks), values, peaks)
    return peaks


@jit_inline
def _fill_row(array: Array, i: int, value: float) -> None:
    for position in range(array.shape[1]):
        array[i, position] = value


@Loop
def _find_best(
    start: int,
    stop: int,
    code: Code,
    a: Rows,
    b: Rows,
    table: Table,
    keys: Keys,
    params: Params,
    outside: Real,
    row_value: ValuesOut,
    row_index: IndexOut,
    column_value: ValuesOut,
    column_index: IndexOut,
    marked_column: IndexOut,
    marks_all: bool,
    min_marked: Real,
) -> None:
    no_mapping = np.empty(0, np.int64)
    for i in range(start, stop):
        if i == start or len(a) > 1:
            tree = build_tree(stage_rows(code, FIRST, a[i % len(a)], params), a.shape[1])
        queries = stage_rows(code, SECOND, b[i % len(b)], params)
        _fill_row(row_value, i, outside)
        _fill_row(row_index, i, -1)
        _fill_row(marked_column, i, -1)
        for j in range(b.shape[1]):
            count = evaluate_column(code, tree, queries, j, table, keys, i, no_mapping, params)
            peak, first = reduce_max(_compute_lane_maxima(tree, count, outside)), -1
            for n in range(count if peak > outside else 0):
                row, values = tree.leaves[n] * LANES, load_vector(tree.values, n * LANES)
                live = tree.live[tree.leaves[n]]
                better = compare_greater(values, load_masked(row_value, (i, row), live)) & live
                store_masked(row_value, (i, row), better, values)
                store_masked(row_index, (i, row), better, j)
                peak_lanes = compare_greater_equal(values, peak) & live
                if peak_lanes:
                    if first < 0:
                        first = row + find_first_lane(peak_lanes)
                    if marks_all and peak >= min_marked:
                        store_masked(marked_column, (i, row), peak_lanes, j)
            if marked_column.shape[1] and first >= 0 and peak >= min_marked:
                marked_column[i, first] = j
            column_value[i, j], column_index[i, j] = peak, first


@Loop
def _find_top_k(
    start: int,
    stop: int,
    code: Code,
    a: Rows,
    b: Rows,
    table: Table,
    keys: Keys,
    params: Params,
    outside: Real,
    values: RowsOut,
    index: ListsOut,
) -> None:
    k = values.shape[2]
    no_mapping = np.empty(0, np.int64)
    for i in range(start, stop):
        if i == start or len(a) > 1:
            tree = build_tree(stage_rows(code, FIRST, a[i % len(a)], params), a.shape[1])
        queries = stage_rows(code, SECOND, b[i % len(b)], params)
        for j in range(b.shape[1]):
            count = evaluate_column(code, tree, queries, j, table, keys, i, no_mapping, params)
            # The lanes' peaks are different rows, so the k-th largest of them is a lower bound.
            peaks = _compute_lane_maxima(tree, count, outside)
            for _ in range(min(k - 1, LANES)):
                peaks = blend_lanes(
                    1 << find_first_lane(compare_greater_equal(peaks, reduce_max(peaks))),
                    outside,
                    peaks,
                )
            lower_bound = reduce_max(peaks)
            for n in range(count):
                lanes = find_lanes_above(tree, n, values[i, j, k - 1])
                lanes &= compare_greater_equal(load_vector(tree.values, n * LANES), lower_bound)
                while lanes:
                    lane = find_first_lane(lanes)
                    row, lanes = tree.leaves[n] * LANES + lane, lanes & (lanes - 1)
                    _insert_sorted(values, index, i, j, tree.values[n * LANES + lane], row)


@jit_inline
def _insert_sorted(values: Array, index: Array, i: int, j: int, value: float, row: int) -> None:
    position = values.shape[2] - 1
    if value > values[i, j, position]:
        while position and value > values[i, j, position - 1]:
            values[i, j, position], index[i, j, position] = (
                values[i, j, position - 1],
                index[i, j, position - 1],
            )
            position -= 1
        values[i, j, position], index[i, j, position] = value, row


@Loop
def _find_pairs(
    code: Code, a: Values, b: Values, params: Params, threshold: Real
) -> tuple[Array, Array, Array]:
    tree, order = build_sorted_tree(code, a, params)
    queries = stage_rows(code, SECOND, b, params)
    keys, values, total = np.empty(len(b), np.uint64), np.empty(len(b), a.dtype), 0
    for j in compute_curve_order(queries, len(b)):  # consecutive queries then share cached leaves
        count = query_tree(code, tree, queries, j, params)
        if total + count * LANES > len(keys):
            capacity = 2 * total + count * LANES
            keys, values = grow_array(keys, total, capacity), grow_array(values, total, capacity)
        for n in range(count):
            lanes = find_lanes_above(tree, n, threshold)
            while lanes:
                lane = find_first_lane(lanes)
                keys[total] = order[tree.leaves[n] * LANES + lane] * len(b) + j
                values[total] = tree.values[n * LANES + lane]
                total, lanes = total + 1, lanes & (lanes - 1)
    permutation = create_range(total)
    sort_by_key(keys[:total], permutation)
    first, second, sorted_values = (
        np.empty_like(permutation),
        np.empty_like(permutation),
        np.empty(total, a.dtype),
    )
    for n in range(total):
        first[n], second[n] = divmod(np.int64(keys[n]), len(b))
        sorted_values[n] = values[permutation[n]]
    return first, second, sorted_values
