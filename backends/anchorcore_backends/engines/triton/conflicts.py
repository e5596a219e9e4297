"""Conflicts between the columns' candidate lists.

`resolve_conflicts` is two launches. The first finds the owner of each list entry and clears the
dense results. In the second, each column collects the entries that it owns and writes their rows.
"""

from collections.abc import Sequence

import triton.language as tl

from anchorcore_backends.arrays import Array
from anchorcore_backends.compiler.formula import Formula
from anchorcore_backends.engines.triton.runtime import (
    Kernel,
    allocate_array,
    count_blocks,
    create_view,
    planned,
)
from anchorcore_backends.engines.triton.search_operands import (
    SearchOperands,
    create_batched_view,
    evaluate_pairs,
    get_outside,
)
from anchorcore_backends.results import Assignment, Resolution

#: `_find_owners` compares this many entries of one list with this many columns at once.
ENTRY_BLOCK, COLUMN_BLOCK = 16, 32
BLOCK = 512
_FILL_BLOCK = 2048


@planned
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
    operands = SearchOperands(a, b, table, keys, params)
    like, row_count, (*batch, column_count, k) = operands.like, operands.row_count, candidates.shape
    image_count = batch[0] if batch and batch[0] != 1 else operands.image_count
    result = Resolution(
        allocate_array((image_count, row_count), like, "int64"),
        allocate_array((image_count, row_count), like),
        allocate_array((image_count, column_count, 2), like),
    )
    list_count = image_count * column_count
    entry_shape = (max(list_count * k, 1), 2)  # row and owner; priority and score
    entries = allocate_array(entry_shape, like, "int64"), allocate_array(entry_shape, like)
    list_programs, row_total = list_count * count_blocks(k, ENTRY_BLOCK), image_count * row_count
    score_functions = operands.get_functions(score)._asdict()
    _find_owners(
        max(list_programs, count_blocks(row_total, _FILL_BLOCK)),
        result.row_index,
        result.row_score,
        row_total,
        *entries,
        create_batched_view(candidates, 3),
        k,
        list_programs,
        get_outside(priority),
        *operands.args,
        **operands.get_functions(priority)._asdict(),
        **{f"score_{name}": function for name, function in score_functions.items()},
        listed_only=listed_only,
        entry_block=ENTRY_BLOCK,
        column_block=COLUMN_BLOCK,
        fill_block=_FILL_BLOCK,
    )
    sizes = row_count, column_count, column_count * k, -1 if limit is None else limit
    _collect_rows(list_count, *result, *entries, *sizes, block=BLOCK)
    return result


@Kernel
def _find_owners(
    row_index: tl.tensor,
    row_score: tl.tensor,
    row_total: tl.tensor,
    entry_indices: tl.tensor,
    entry_values: tl.tensor,
    candidates: tl.tuple,
    k: tl.tensor,
    list_programs: tl.tensor,
    outside_value: tl.tensor,
    a: tl.tuple,
    b: tl.tuple,
    table: tl.tuple,
    keys: tl.tuple,
    class_count: tl.tensor,
    params: tl.tuple,
    row_count: tl.tensor,
    column_count: tl.tensor,
    load_rows: tl.constexpr,
    load_columns: tl.constexpr,
    combine: tl.constexpr,
    score_load_rows: tl.constexpr,
    score_load_columns: tl.constexpr,
    score_combine: tl.constexpr,
    listed_only: tl.constexpr,
    entry_block: tl.constexpr,
    column_block: tl.constexpr,
    fill_block: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    cleared = program * fill_block + tl.arange(0, fill_block)
    tl.store(row_index + cleared, -1, cleared < row_total)
    tl.store(row_score + cleared, 0, cleared < row_total)
    if program < list_programs:
        outside = tl.full((), outside_value, row_score.dtype.element_ty)
        zero, block_count = tl.full((), 0, outside.dtype), tl.cdiv(k, entry_block)
        list_index = program // block_count
        image, lister = list_index // column_count, list_index % column_count
        ranks = program % block_count * entry_block + tl.arange(0, entry_block)[:, None]
        lists = candidates[0] + image * candidates[1]
        rows = tl.load(lists + lister * candidates[2] + ranks * candidates[3], ranks < k, -1)
        is_listed = (rows >= 0) & (rows < row_count)
        row_data = load_rows(a, image, rows, is_listed, params)

        list_counts = tl.zeros((entry_block, column_block), tl.int32)
        best_values = tl.full((entry_block, column_block), outside, outside.dtype)
        best_columns = tl.full((entry_block, column_block), -1, tl.int64)
        scanned_count = tl.where(tl.max(is_listed.to(tl.int32)) > 0, column_count, 0)
        for start in range(0, scanned_count, column_block):
            columns = start + tl.arange(0, column_block)[None, :]
            in_range = columns < column_count
            matches = tl.zeros((entry_block, column_block), tl.int32)
            for rank in range(k):
                listed = tl.load(
                    lists + columns * candidates[2] + rank * candidates[3], in_range, -1
                )
                matches += (listed == rows).to(tl.int32)
            column_data = load_columns(b, image, columns, in_range, params)
            values = evaluate_pairs(
                row_data, column_data, image, rows, columns,
                table, keys, class_count, params, outside, combine,
            )  # fmt: skip
            if listed_only:
                values = tl.where(matches > 0, values, outside)
            list_counts += matches
            best_columns = tl.where(values > best_values, columns, best_columns)
            best_values = tl.maximum(values, best_values)
        attains = best_values == tl.max(best_values, 1)[:, None]
        best_column = tl.min(tl.where(attains, best_columns, column_count), 1)[:, None]
        if not listed_only:
            best_column = tl.where(tl.sum(list_counts, 1)[:, None] > 1, best_column, lister)
        owners = tl.where(is_listed, best_column, -1)

        priorities = evaluate_pairs(
            row_data, load_columns(b, image, owners, owners >= 0, params), image, rows, owners,
            table, keys, class_count, params, zero, combine,
        )  # fmt: skip
        scores = evaluate_pairs(
            score_load_rows(a, image, rows, is_listed, params),
            score_load_columns(b, image, owners, owners >= 0, params), image, rows, owners,
            table, keys, class_count, params, zero, score_combine,
        )  # fmt: skip
        offsets = (list_index * k + ranks) * 2
        tl.store(entry_indices + offsets, rows, ranks < k)
        tl.store(entry_indices + offsets + 1, owners, ranks < k)
        tl.store(entry_values + offsets, priorities, ranks < k)
        tl.store(entry_values + offsets + 1, scores, ranks < k)


@Kernel
def _collect_rows(
    row_index: tl.tensor,
    row_score: tl.tensor,
    column_maxima: tl.tensor,
    entry_indices: tl.tensor,
    entry_values: tl.tensor,
    row_count: tl.tensor,
    column_count: tl.tensor,
    entry_count: tl.tensor,
    limit: tl.tensor,
    block: tl.constexpr,
) -> None:
    program, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, block)
    image, column = program // column_count, program % column_count
    indices, values = (
        entry_indices + image * entry_count * 2,
        entry_values + image * entry_count * 2,
    )
    no_score = tl.full((), -1, row_score.dtype.element_ty)

    # Find the last row that the column keeps. A row that several columns list counts once.
    last_score = tl.where(limit < 0, no_score, tl.full((), float("inf"), no_score.dtype))
    last_row, remaining = tl.full((), -1, tl.int64), tl.full((), limit, tl.int64)
    while remaining > 0:
        next_score, next_row = no_score, last_row
        for start in range(0, entry_count, block):
            offsets = (start + lanes) * 2
            is_owned = tl.load(indices + offsets + 1, start + lanes < entry_count, -1) == column
            rows, scores = (
                tl.load(indices + offsets, is_owned, 0),
                tl.load(values + offsets + 1, is_owned, -1),
            )
            is_left = (scores < last_score) | ((scores == last_score) & (rows > last_row))
            scores = tl.where(is_left, scores, no_score)
            score = tl.max(scores, 0)
            row = tl.min(tl.where(scores == score, rows, row_count), 0)
            is_better = (score > next_score) | ((score == next_score) & (row < next_row))
            next_score, next_row = tl.maximum(score, next_score), tl.where(is_better, row, next_row)
        last_score, last_row = next_score, next_row
        remaining = tl.where(next_score > no_score, remaining - 1, 0)

    max_priorities, max_scores = (
        tl.zeros((block,), no_score.dtype),
        tl.zeros((block,), no_score.dtype),
    )
    for start in range(0, entry_count, block):
        entries = (start + lanes) * 2
        is_kept = tl.load(indices + entries + 1, start + lanes < entry_count, -1) == column
        kept_rows = tl.load(indices + entries, is_kept, 0)
        kept_scores = tl.load(values + entries + 1, is_kept, 0)
        is_kept &= (kept_scores > last_score) | (
            (kept_scores == last_score) & (kept_rows <= last_row)
        )
        tl.store(row_index + image * row_count + kept_rows, column, is_kept)
        tl.store(row_score + image * row_count + kept_rows, kept_scores, is_kept)
        max_priorities = tl.maximum(max_priorities, tl.load(values + entries, is_kept, 0))
        max_scores = tl.maximum(max_scores, tl.where(is_kept, kept_scores, 0))
    tl.store(column_maxima + program * 2, tl.max(max_priorities, 0))
    tl.store(column_maxima + program * 2 + 1, tl.max(max_scores, 0))


@planned
def match_one_to_one(values: Array, index: Array, row_count: int) -> Assignment:
    """See `primitives.match_one_to_one`."""
    image_count, column_count, k = index.shape
    result = Assignment(
        allocate_array((image_count, row_count), index),
        allocate_array((image_count, column_count), index),
    )
    cursors, row_total = allocate_array((image_count, column_count), index), image_count * row_count
    _clear_indices(count_blocks(row_total, _FILL_BLOCK), result[0], row_total, block=_FILL_BLOCK)
    views = create_view(values), create_view(index)
    programs = image_count if column_count else 0
    _match_lists(programs, *result, cursors, *views, row_count, column_count, k, block=128)
    return result


@Kernel
def _clear_indices(indices: tl.tensor, total: tl.tensor, block: tl.constexpr) -> None:
    offsets = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    tl.store(indices + offsets, -1, offsets < total)


@Kernel
def _match_lists(
    column_of_row: tl.tensor,
    row_of_column: tl.tensor,
    cursors: tl.tensor,
    values: tl.tuple,
    index: tl.tuple,
    row_count: tl.tensor,
    column_count: tl.tensor,
    k: tl.tensor,
    block: tl.constexpr,
) -> None:
    """Match one pair per step. A cursor is a list's first entry whose row may be unmatched."""
    image, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, block)
    owners, base = column_of_row + image * row_count, image * column_count
    no_value = tl.full((), -float("inf"), values[0].dtype.element_ty)
    for start in range(0, column_count, block):
        tl.store(cursors + base + start + lanes, 0, start + lanes < column_count)
        tl.store(row_of_column + base + start + lanes, -1, start + lanes < column_count)
    is_pending = column_count > tl.full((), 0, tl.int64)
    while is_pending:
        tl.debug_barrier()
        best_values = tl.full((block,), no_value, no_value.dtype)
        best_rows, best_columns = tl.full((block,), -1, tl.int64), tl.full((block,), -1, tl.int64)
        for start in range(0, column_count, block):
            columns = start + lanes
            lists = index[0] + image * index[1] + columns * index[2]
            cursor = tl.load(cursors + base + columns, columns < column_count, k)
            rows = tl.load(lists + cursor * index[3], cursor < k, -1)
            is_matched = (tl.load(owners + rows, rows >= 0, -1) >= 0).to(tl.int64)
            while tl.max(is_matched, 0) > 0:
                cursor += is_matched
                rows = tl.load(lists + cursor * index[3], cursor < k, -1)
                is_matched = (tl.load(owners + rows, rows >= 0, -1) >= 0).to(tl.int64)
            tl.store(cursors + base + columns, cursor, columns < column_count)
            pointers = values[0] + image * values[1] + columns * values[2] + cursor * values[3]
            heads = tl.load(pointers, rows >= 0, no_value)
            is_better = (heads > best_values) | ((heads == best_values) & (rows < best_rows))
            best_values, best_rows = (
                tl.maximum(heads, best_values),
                tl.where(is_better, rows, best_rows),
            )
            best_columns = tl.where(is_better, columns, best_columns)
        peak = tl.max(best_values, 0)
        row = tl.min(tl.where(best_values == peak, best_rows, row_count), 0)
        is_best = (best_values == peak) & (best_rows == row)
        column, is_pending = (
            tl.min(tl.where(is_best, best_columns, column_count), 0),
            peak > no_value,
        )
        tl.debug_barrier()
        if is_pending:
            tl.store(owners + row, column)
            tl.store(row_of_column + base + column, row)
            tl.store(cursors + base + column, k)
