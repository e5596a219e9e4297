"""Searches over pairs.

Consecutive rows form *leaves*. A *row program* takes one leaf through the columns whose bounds
intersect it. A *column program* starts from the column's maximum in each leaf, and evaluates only
the leaves that hold its results. It computes those maxima itself if there are few leaves, and
otherwise takes them from row programs of an earlier launch.
"""

from collections.abc import Sequence
from typing import Any

import triton.language as tl

from anchorcore_backends.arrays import Array
from anchorcore_backends.compiler.formula import Formula
from anchorcore_backends.engines.triton.runtime import (
    Kernel,
    allocate_array,
    count_blocks,
    jit_helper,
    planned,
)
from anchorcore_backends.engines.triton.search_operands import (
    SearchOperands,
    evaluate_pairs,
    get_outside,
)
from anchorcore_backends.results import BestColumns, BestPairs, Marking, TopK

LEAF = 512
#: The most leaves that a column program scans by itself, one after another.
MAX_SERIAL_LEAVES = 128


@planned
def find_best_columns(
    a: Array,
    b: Array,
    table: Array | None,
    keys: Array | None,
    formula: Formula,
    params: Sequence[float],
) -> BestColumns:
    """See `primitives.find_best_columns`."""
    operands = SearchOperands(a, b, table, keys, params)
    best = BestColumns(*_allocate_results(operands, operands.row_count))
    _launch_search(operands, formula, row_results=best, top=None)
    return best


@planned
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
    operands = SearchOperands(a, b, table, keys, params)
    rows = _allocate_results(operands, operands.row_count)
    columns = _allocate_results(operands, operands.column_count)
    marks = allocate_array(rows[1].shape, rows[1]) if mark else None
    _launch_search(
        operands,
        formula,
        row_results=rows,
        top=columns,
        marks=marks,
        marks_all=mark == "all",
        min_marked=min_marked,
    )
    return BestPairs(*rows, *columns, marks)


@planned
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
    operands = SearchOperands(a, b, table, keys, params)
    top = TopK(*_allocate_results(operands, operands.column_count, k))
    if k:
        _launch_search(operands, formula, row_results=None, top=top, k=k, dynamic_k=dynamic_k)
    return top


def _allocate_results(operands: SearchOperands, *sizes: int) -> tuple[Array, Array]:
    shape = (operands.image_count, *sizes)
    return allocate_array(shape, operands.like), allocate_array(shape, operands.like, "int64")


def _launch_search(
    operands: SearchOperands,
    formula: Formula,
    *,
    row_results: Any,
    top: Any,
    k: int = 1,
    dynamic_k: bool = False,
    marks: Array | None = None,
    marks_all: bool = False,
    min_marked: float = 0.0,
) -> None:
    leaf_count, like = count_blocks(operands.row_count, LEAF), operands.like
    leaf_total, column_total = (
        operands.image_count * n for n in (leaf_count, operands.column_count)
    )
    maxima = None if top is None else allocate_array((max(column_total * leaf_count, 1),), like)
    is_staged = top is not None and (marks is not None or leaf_count > MAX_SERIAL_LEAVES)
    row_results = row_results or (None, None)

    def launch_programs(*, runs_rows: bool, runs_columns: bool) -> None:
        row_programs = leaf_total * runs_rows
        _search_pairs(
            row_programs + column_total * runs_columns,
            like,
            *row_results,
            *(top or (None, None)),
            marks,
            maxima,
            row_programs,
            k,
            float(min_marked),
            get_outside(formula),
            *operands.args,
            **operands.get_functions(formula)._asdict(),
            runs_rows=runs_rows,
            runs_columns=runs_columns,
            is_staged=is_staged,
            marks_all=marks_all,
            dynamic_k=dynamic_k,
            leaf_size=LEAF,
        )

    if is_staged:
        launch_programs(runs_rows=True, runs_columns=False)
        launch_programs(runs_rows=False, runs_columns=True)
    else:
        launch_programs(runs_rows=row_results[0] is not None, runs_columns=top is not None)


@Kernel
def _search_pairs(
    _like: tl.tensor,
    row_value: tl.tensor,
    row_index: tl.tensor,
    top_values: tl.tensor,
    top_index: tl.tensor,
    marks: tl.tensor,
    maxima: tl.tensor,
    row_programs: tl.tensor,
    k: tl.tensor,
    min_marked: tl.tensor,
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
    runs_rows: tl.constexpr,
    runs_columns: tl.constexpr,
    is_staged: tl.constexpr,
    marks_all: tl.constexpr,
    dynamic_k: tl.constexpr,
    leaf_size: tl.constexpr,
) -> None:
    program, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, leaf_size)
    outside = tl.full((), outside_value, _like.dtype.element_ty)
    leaf_count = tl.cdiv(row_count, leaf_size)

    if runs_rows:  # noqa: SIM102  (the outer test is made at compile time)
        if program < row_programs:
            row_image, leaf_index = program // leaf_count, program % leaf_count
            leaf_rows = leaf_index * leaf_size + lanes
            in_range = leaf_rows < row_count
            leaf_data = load_rows(a, row_image, leaf_rows, in_range, params)
            hull = _compute_hull(leaf_data[1], leaf_data[2])
            best_values = tl.full((leaf_size,), outside, outside.dtype)
            best_columns = tl.full((leaf_size,), -1, tl.int64)
            for j in range(column_count):
                other, maximum = load_columns(b, row_image, j, j < column_count, params), outside
                if tl.where(other[2], _test_intersection(hull, other[1]), False):
                    pair_values = evaluate_pairs(
                        leaf_data, other, row_image, leaf_rows, j,
                        table, keys, class_count, params, outside, combine,
                    )  # fmt: skip
                    best_columns = tl.where(pair_values > best_values, j, best_columns)
                    best_values = tl.maximum(pair_values, best_values)
                    if is_staged:
                        maximum = tl.max(pair_values, 0)
                if is_staged:
                    tl.store(
                        maxima + (row_image * column_count + j) * leaf_count + leaf_index, maximum
                    )
            offsets = row_image * row_count + leaf_rows
            if row_value is not None:
                tl.store(row_value + offsets, best_values, in_range)
                tl.store(row_index + offsets, best_columns, in_range)
            if marks is not None:
                tl.store(marks + offsets, -1, in_range)

    if runs_columns:  # noqa: SIM102
        if program >= row_programs:
            slot = program - row_programs
            image, column = slot // column_count, slot % column_count
            column_data = load_columns(b, image, column, column < column_count, params)
            leaf_maxima = maxima + slot * leaf_count
            scanned_count = tl.where(column_data[2], leaf_count, 0)
            if not is_staged:
                for scanned in range(scanned_count):
                    scan_rows, scan_maximum = scanned * leaf_size + lanes, outside
                    bounds = load_rows(a, image, scan_rows, scan_rows < row_count, params)[1]
                    intersects = _test_intersection(bounds, column_data[1])
                    if (
                        tl.max(tl.where(intersects, scan_rows < row_count, False).to(tl.int32), 0)
                        > 0
                    ):
                        scan_data = load_rows(a, image, scan_rows, scan_rows < row_count, params)
                        scan_values = evaluate_pairs(
                            scan_data, column_data, image, scan_rows, column,
                            table, keys, class_count, params, outside, combine,
                        )  # fmt: skip
                        scan_maximum = tl.max(scan_values, 0)
                    tl.store(leaf_maxima + scanned, scan_maximum)
                tl.debug_barrier()

            limit = tl.full((), k, tl.int64)
            if dynamic_k:
                limit = tl.minimum(column_data[3], limit.to(outside.dtype)).to(tl.int64)
            # Results come in order, so the last one tells which rows have been taken.
            count, last_row = tl.full((), 0, tl.int64), tl.full((), -1, tl.int64)
            last_value = tl.full((), float("inf"), outside.dtype)
            peak, leaf = _find_best_leaf(leaf_maxima, scanned_count, last_row, outside, leaf_size)
            threshold = tl.maximum(peak, tl.full((), min_marked, outside.dtype))
            is_pending = (peak > outside) & (count < limit)
            while is_pending:
                rows = leaf * leaf_size + lanes
                row_data = load_rows(a, image, rows, rows < row_count, params)
                values = evaluate_pairs(
                    row_data, column_data, image, rows, column,
                    table, keys, class_count, params, outside, combine,
                )  # fmt: skip
                if marks_all:
                    is_marked = (values >= threshold) & (values > outside)
                    tl.atomic_max(marks + image * row_count + rows, column, is_marked, "relaxed")
                is_left = (values < last_value) | ((values == last_value) & (rows > last_row))
                values = tl.where(is_left, values, outside)
                peak, next_leaf = _find_best_leaf(
                    leaf_maxima, scanned_count, leaf, outside, leaf_size
                )
                value, lane = tl.max(values, 0, return_indices=True)
                while (
                    (count < limit)
                    & (value > outside)
                    & _is_ranked_before(value, leaf, peak, next_leaf)
                ):
                    last_value, last_row = value, leaf * leaf_size + lane
                    tl.store(top_values + slot * k + count, last_value)
                    tl.store(top_index + slot * k + count, last_row)
                    values, count = tl.where(lanes == lane, outside, values), count + 1
                    value, lane = tl.max(values, 0, return_indices=True)
                is_pending = (peak > outside) & (count < limit)
                if marks_all:  # the other leaves that attain the maximum are visited too
                    value, is_pending = outside, (peak > outside) & (peak >= threshold)
                tl.debug_barrier()
                tl.store(leaf_maxima + leaf, value)
                tl.debug_barrier()
                leaf = next_leaf

            if marks is not None:  # noqa: SIM102
                if (last_row >= 0) & (last_value >= threshold):
                    tl.atomic_max(marks + image * row_count + last_row, column, None, "relaxed")
            for start in range(count, k, leaf_size):
                tl.store(top_values + slot * k + start + lanes, outside, start + lanes < k)
                tl.store(top_index + slot * k + start + lanes, -1, start + lanes < k)


@jit_helper
def _compute_hull(bounds: tl.tuple, usable: tl.tensor) -> tl.tuple:
    return (
        tl.min(tl.where(usable, bounds[0], float("inf")), 0),
        tl.min(tl.where(usable, bounds[1], float("inf")), 0),
        tl.max(tl.where(usable, bounds[2], -float("inf")), 0),
        tl.max(tl.where(usable, bounds[3], -float("inf")), 0),
    )


@jit_helper
def _test_intersection(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    return (a[0] <= b[2]) & (b[0] <= a[2]) & (a[1] <= b[3]) & (b[1] <= a[3])


@jit_helper
def _is_ranked_before(
    value: tl.tensor, index: tl.tensor, other: tl.tensor, other_index: tl.tensor
) -> tl.tensor:
    return (value > other) | ((value == other) & (index < other_index))


@jit_helper
def _find_best_leaf(
    maxima: tl.tensor,
    count: tl.tensor,
    excluded: tl.tensor,
    outside: tl.tensor,
    block: tl.constexpr,
) -> tl.tuple:
    """Return the largest of `count` maxima other than the `excluded` one, and its first index."""
    peak, leaf = outside, tl.full((), -1, tl.int64)
    for start in range(0, count, block):
        leaves = start + tl.arange(0, block)
        values = tl.load(maxima + leaves, (leaves < count) & (leaves != excluded), outside)
        value, lane = tl.max(values, 0, return_indices=True)
        peak, leaf = (
            tl.maximum(value, peak),
            tl.where(value > peak, start + lane, leaf).to(tl.int64),
        )
    return peak, leaf
