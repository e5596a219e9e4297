"""Conflicts between the columns' candidate lists. Only the listed rows are staged and searched."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from anchorcore_backends.arrays import Array
from anchorcore_backends.compiler.bounds import get_support
from anchorcore_backends.compiler.formula import Formula
from anchorcore_backends.engines.array.runtime import get_batch_size
from anchorcore_backends.engines.numba.codegen import LANES
from anchorcore_backends.engines.numba.index import take_rows
from anchorcore_backends.engines.numba.lanes import (
    ALL_LANES,
    compare_greater,
    load_masked,
    load_vector,
    store_masked,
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
    Table,
    ValuesOut,
    jit_helper,
    jit_inline,
)
from anchorcore_backends.engines.numba.search import Lists, evaluate_column, pack_operands
from anchorcore_backends.engines.numba.staging import (
    FIRST,
    SECOND,
    as_params,
    compile_sparse,
    stage_rows,
)
from anchorcore_backends.engines.numba.threads import run_parallel
from anchorcore_backends.engines.numba.tree import build_tree, evaluate_leaves
from anchorcore_backends.results import Assignment, Resolution

_CONTESTED = -2


def resolve_conflicts(
    a: Array,
    b: Array,
    table: Array | None,
    keys: Array | None,
    candidates: Array,
    priority: Formula,
    score: Formula,
    params: Sequence[float],
    listed_only: bool,
    limit: int | None,
) -> Resolution:
    """See `primitives.resolve_conflicts`."""
    image_count = get_batch_size(a, b, table, keys, candidates)
    signature = a.dtype, a.shape[2], b.shape[2], len(params), table is not None
    programs = compile_sparse(priority, *signature), compile_sparse(score, *signature)
    result = Resolution(
        np.full((image_count, a.shape[1]), -1, np.int64),
        np.zeros((image_count, a.shape[1]), a.dtype),
        np.zeros((image_count, b.shape[1], 2), a.dtype),
    )
    run_parallel(
        _resolve_lists[a.dtype],
        image_count,
        image_count * math.prod(candidates.shape[1:]) * (64 + b.shape[1]),
        programs[0].code,
        programs[1].code,
        *pack_operands(a, b, table, keys),
        np.ascontiguousarray(candidates),
        as_params(params),
        get_support(priority).outside,
        listed_only,
        -1 if limit is None else limit,
        *result,
    )
    return result


@Loop
def _resolve_lists(
    start: int,
    stop: int,
    priority_code: Code,
    score_code: Code,
    a: Rows,
    b: Rows,
    table: Table,
    keys: Keys,
    candidates: Lists,
    params: Params,
    outside: Real,
    listed_only: bool,
    limit: int,
    row_index: IndexOut,
    row_score: ValuesOut,
    column_maxima: RowsOut,
) -> None:
    for image in range(start, stop):
        lists, columns = candidates[image % len(candidates)], b[image % len(b)]
        data = a[image % len(a)], columns, table, keys, image, params
        # Each listed row gets a slot. Until the end, `row_index` maps rows to slots.
        rows, owners = _assign_slots(lists, row_index[image])
        if listed_only:
            _select_among_listers(priority_code, data, lists, row_index[image], outside, owners)
        else:
            _select_among_all(priority_code, data, rows, outside, owners)
        order = _order_by_owner(owners, len(columns))
        for row in rows:
            row_index[image, row] = -1
        rows, owners = _take_values(rows, order), _take_values(owners, order)
        priorities = _evaluate_pairs(priority_code, data, rows, owners)
        scores = _evaluate_pairs(score_code, data, rows, owners)
        for slot in range(len(rows)):
            scores[slot] = scores[slot] if scores[slot] > 0 else 0
        if limit >= 0:
            owners = _keep_best_slots(owners, scores, rows, len(columns), limit)
        for slot in range(len(rows)):
            owner = row_index[image, rows[slot]] = owners[slot]
            if owner >= 0:
                row_score[image, rows[slot]], maxima = scores[slot], column_maxima[image, owner]
                maxima[0] = priorities[slot] if priorities[slot] > maxima[0] else maxima[0]
                maxima[1] = max(maxima[1], scores[slot])


@jit_helper
def _assign_slots(lists: Array, slot_of_row: Array) -> tuple[Array, Array]:
    """Number the distinct listed rows. Return them, and for each its one column or `_CONTESTED`."""
    rows, listers, count = np.empty(lists.size, np.int64), np.empty(lists.size, np.int64), 0
    for column in range(len(lists)):
        for row in lists[column]:
            if not 0 <= row < len(slot_of_row):
                continue
            if slot_of_row[row] < 0:
                slot_of_row[row], rows[count], listers[count] = count, row, column
                count += 1
            else:
                listers[slot_of_row[row]] = _CONTESTED
    return rows[:count], listers[:count]


@jit_helper
def _select_among_all(code: Array, data: Any, rows: Array, outside: float, owners: Array) -> None:
    """Give each contested slot the column of highest priority, or -1."""
    a, columns, table, keys, image, params = data
    slots, count = np.empty_like(rows), 0
    for slot in range(len(rows)):
        slots[count], count = slot, count + (owners[slot] == _CONTESTED)
    if count == 0:
        return
    contested = _take_values(rows, slots[:count])
    tree = build_tree(stage_rows(code, FIRST, take_rows(a, contested), params), count)
    queries = stage_rows(code, SECOND, columns, params)
    best_values, best_columns = np.empty(count, a.dtype), np.empty(count, np.int64)
    for n in range(count):
        best_values[n], best_columns[n] = outside, -1
    for column in range(len(columns)):
        leaf_count = evaluate_column(
            code, tree, queries, column, table, keys, image, contested, params
        )
        for n in range(leaf_count):
            first, live = tree.leaves[n] * LANES, tree.live[tree.leaves[n]]
            values = load_vector(tree.values, n * LANES)
            is_better = compare_greater(values, load_masked(best_values, first, live)) & live
            store_masked(best_values, first, is_better, values)
            store_masked(best_columns, first, is_better, column)
    for n in range(count):
        owners[slots[n]] = best_columns[n]


@jit_helper
def _select_among_listers(
    code: Array, data: Any, lists: Array, slot_of_row: Array, outside: float, owners: Array
) -> None:
    """Give each slot the column of highest priority among those that list its row, or -1."""
    rows, listers, count = np.empty(lists.size, np.int64), np.empty(lists.size, np.int64), 0
    for column in range(len(lists)):
        for row in lists[column]:
            rows[count], listers[count] = row, column
            count += 0 <= row < len(slot_of_row)
    values = _evaluate_pairs(code, data, rows[:count], listers[:count])
    best_values = np.empty(len(owners), values.dtype)
    for slot in range(len(owners)):
        owners[slot], best_values[slot] = -1, outside
    for n in range(count):
        slot = slot_of_row[rows[n]]
        if values[n] > best_values[slot]:
            owners[slot], best_values[slot] = listers[n], values[n]


@jit_helper
def _evaluate_pairs(code: Array, data: Any, rows: Array, owners: Array) -> Array:
    """Evaluate each row with its owner, giving NaN for an unusable pair. Owners come in runs."""
    a, columns, table, keys, image, params = data
    tree = build_tree(stage_rows(code, FIRST, take_rows(a, rows), params), len(rows))
    queries, result = stage_rows(code, SECOND, columns, params), np.empty(len(rows), a.dtype)
    start = 0
    while start < len(rows):
        column, stop, first_leaf = owners[start], start, start // LANES
        while stop < len(rows) and owners[stop] == column:
            stop += 1
        key = keys[image % len(keys), column] if len(table) else 0
        is_usable = queries[0, column] == queries[0, column] and 0 <= key < max(table.shape[2], 1)
        leaf_count = (stop - 1) // LANES + 1 - first_leaf
        for n in range(leaf_count):
            tree.leaves[n] = first_leaf + n
            store_masked(tree.entries, n * LANES, ALL_LANES, 1)
        for n in range(start, stop if len(table) and is_usable else 0):
            tree.entries[n - first_leaf * LANES] = table[image % len(table), rows[n], key]
        evaluate_leaves(code, tree, leaf_count, queries, column, params)
        for n in range(start, stop):
            is_finite = is_usable and tree.table[0, n] == tree.table[0, n]
            result[n] = tree.values[n - first_leaf * LANES] if is_finite else np.nan
        start = stop
    return result


@jit_helper
def _order_by_owner(owners: Array, column_count: int) -> Array:
    """List the slots that have an owner, by a counting sort."""
    starts = np.empty(column_count + 1, np.int64)
    for column in range(column_count + 1):
        starts[column] = 0
    for owner in owners:
        starts[owner + 1] += owner >= 0
    for column in range(column_count):
        starts[column + 1] += starts[column]
    order = np.empty(starts[column_count], np.int64)
    for slot in range(len(owners)):
        if owners[slot] >= 0:
            order[starts[owners[slot]]] = slot
            starts[owners[slot]] += 1
    return order


@jit_helper
def _take_values(values: Array, index: Array) -> Array:
    result = np.empty_like(index)
    for n in range(len(index)):
        result[n] = values[index[n]]
    return result


@jit_helper
def _keep_best_slots(
    owners: Array, scores: Array, rows: Array, column_count: int, limit: int
) -> Array:
    """Return `owners` with -1 past each column's `limit` best. A round keeps one slot of each."""
    kept, best = np.empty_like(owners), np.empty(column_count, np.int64)
    for slot in range(len(kept)):
        kept[slot] = -1
    for _ in range(limit):
        for column in range(column_count):
            best[column] = -1
        is_done = True
        for slot in range(len(kept)):
            if owners[slot] >= 0 and kept[slot] < 0:
                other, is_done = best[owners[slot]], False
                if other < 0 or _is_ranked_before(
                    scores[slot], rows[slot], scores[other], rows[other]
                ):
                    best[owners[slot]] = slot
        if is_done:
            break
        for column in range(column_count):
            if best[column] >= 0:
                kept[best[column]] = column
    return kept


@jit_inline
def _is_ranked_before(value: float, row: int, other_value: float, other_row: int) -> bool:
    return value > other_value or (value == other_value and row < other_row)


def match_one_to_one(values: Array, index: Array, row_count: int) -> Assignment:
    """See `primitives.match_one_to_one`."""
    result = Assignment(np.full((len(index), row_count), -1), np.full(index.shape[:2], -1))
    arrays = np.ascontiguousarray(values), np.ascontiguousarray(index)
    run_parallel(
        _match_lists[values.dtype], len(index), len(index) * index.shape[1] ** 2, *arrays, *result
    )
    return result


@Loop
def _match_lists(
    start: int,
    stop: int,
    values: Rows,
    index: Lists,
    column_of_row: IndexOut,
    row_of_column: IndexOut,
) -> None:
    column_count, k = index.shape[1:]
    cursors = np.empty(column_count, np.int64)  # each list's first entry that may be unmatched
    for image in range(start, stop):
        for column in range(column_count):
            cursors[column] = 0
        for _ in range(column_count):
            best_column, best_row, best_value = -1, -1, 0.0
            for column in range(column_count):
                while cursors[column] < k:
                    row = index[image, column, cursors[column]]
                    if row >= 0 and column_of_row[image, row] < 0:
                        value = values[image, column, cursors[column]]
                        if best_column < 0 or _is_ranked_before(value, row, best_value, best_row):
                            best_column, best_row, best_value = column, row, value
                        break
                    cursors[column] += 1
            if best_column < 0:
                break
            column_of_row[image, best_row], row_of_column[image, best_column] = (
                best_column,
                best_row,
            )
            cursors[best_column] = k
