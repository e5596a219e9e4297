"""The pairwise loop: dense tiles, a map if columns are few, or only the leaves that meet."""

import functools
from collections.abc import Sequence

import numpy as np

from anchorcore_backends.arrays import Array
from anchorcore_backends.compiler.bounds import bounded, get_support
from anchorcore_backends.compiler.formula import Formula
from anchorcore_backends.engines.numba.codegen import LANES
from anchorcore_backends.engines.numba.lanes import call_kernel, find_first_lane, get_address
from anchorcore_backends.engines.numba.map import map_rows
from anchorcore_backends.engines.numba.runtime import (
    Code,
    Loop,
    Params,
    Real,
    Rows,
    RowsOut,
    jit_inline,
)
from anchorcore_backends.engines.numba.staging import (
    FIRST,
    PAIR,
    SECOND,
    allocate_table,
    as_params,
    compile_dense,
    compile_sparse,
    stage_into,
    stage_rows,
)
from anchorcore_backends.engines.numba.threads import STEPS_PER_THREAD, run_parallel
from anchorcore_backends.engines.numba.tree import (
    Tree,
    build_sorted_tree,
    evaluate_leaves,
    find_intersecting_lanes,
    search_leaves,
)

_HEIGHT, _WIDTH = 128, 2048  # a tile; its staged columns stay in cache
_TALL = 1 << 15  # rows that repay a kernel of their own for each small number of columns
_CHEAP = 20  # operations per pair that take about as long as writing the result


def map_pairs(formula: Formula, a: Array, b: Array, params: Sequence[float]) -> Array:
    """See `primitives.map_pairs`."""
    (count, n, width_a), (other, m, width_b), dtype = a.shape, b.shape, a.dtype
    program = compile_dense(formula, dtype, width_a, width_b, len(params))
    if n >= _TALL and 0 < m <= LANES // 2 and program.cost <= 3 * _CHEAP:
        return map_rows(
            _against_each(formula, width_b), (a, b.reshape(other, 1, m * width_b)), params
        )
    result = np.empty((other if count == 1 else count, n, m), dtype)
    arrays = np.ascontiguousarray(a), np.ascontiguousarray(b), as_params(params), result
    steps = len(result) * n * (m + -m % LANES) * (1 + program.cost // _CHEAP) // 2
    if program.cost > 3 * _CHEAP and n >= 2 * LANES and get_support(formula).bounds:
        program = compile_sparse(_swapped(formula), dtype, width_b, width_a, len(params), False)
        outside = get_support(formula).outside
        run_parallel(_sparse[dtype], len(result) * n, steps // 16, program.code, *arrays, outside)
        return result
    tiles = len(result) * -(-n // _HEIGHT) * -(-m // _WIDTH)
    if steps < STEPS_PER_THREAD:
        _dense[dtype](0, tiles, program.code, *arrays)
    else:
        run_parallel(_dense[dtype], tiles, steps, program.code, *arrays)
    return result


@functools.lru_cache(256)
def _against_each(formula: Formula, width: int) -> Formula:
    """Take all second rows as one, so that the lanes run down a matrix too narrow to fill them."""
    return lambda xp, a, b, *rest: tuple(
        formula(xp, a, b[start : start + width], *rest) for start in range(0, len(b), width)
    )


@functools.lru_cache(256)
def _swapped(formula: Formula) -> Formula:
    """Exchange a bounded formula's rows, so that a query fills one row of the result."""
    bounds, outside = get_support(formula)
    assert bounds is not None
    return bounded(*bounds[::-1], outside=outside)(lambda xp, b, a, *rest: formula(xp, a, b, *rest))


@Loop
def _dense(
    start: int, stop: int, code: Code, a: Rows, b: Rows, params: Params, result: RowsOut
) -> None:
    _, n, m = result.shape
    first = allocate_table(code, FIRST, min(n, _HEIGHT), a)
    second = allocate_table(code, SECOND, min(m, _WIDTH), b)
    down, across = -(-n // _HEIGHT), -(-m // _WIDTH)
    for tile in range(start, stop):
        i = tile // (down * across)
        row, column = tile // across % down * _HEIGHT, tile % across * _WIDTH
        height, width = min(_HEIGHT, n - row), min(_WIDTH, m - column)
        stage_into(code, FIRST, get_address(a, (i % len(a), row, 0)), height, params, first)
        if tile == start or across > 1 or row == 0:
            stage_into(code, SECOND, get_address(b, (i % len(b), column, 0)), width, params, second)
        tables = (
            get_address(first, (0, 0)),
            first.shape[1],
            get_address(second, (0, 0)),
            second.shape[1],
        )
        rest = get_address(params, 0), get_address(result, (i, row, column)), m
        call_kernel(code[PAIR], (height, width) + tables + rest)  # noqa: RUF005


@Loop
def _sparse(
    start: int,
    stop: int,
    code: Code,
    a: Rows,
    b: Rows,
    params: Params,
    result: RowsOut,
    outside: Real,
) -> None:
    """Fill rows `start` to `stop` of all images. A row that is not finite gives NaN."""
    _, n, m = result.shape
    for i in range(start // n, -(-stop // n)):
        tree, order = build_sorted_tree(code, b[i % len(b)], params)
        low, high = max(start - i * n, 0), min(stop - i * n, n)
        queries, blank = (
            stage_rows(code, SECOND, a[i % len(a), low:high], params),
            np.empty(m, a.dtype),
        )
        for place in range(m):
            blank[order[place]] = np.nan if np.isnan(tree.table[0, place]) else outside
        for row in range(high - low):
            _fill(code, tree, order, blank, queries, row, params, result[i, low + row])


@jit_inline
def _fill(
    code: Array,
    tree: Tree,
    order: Array,
    blank: Array,
    queries: Array,
    row: int,
    params: Array,
    target: Array,
) -> None:
    broken, count = np.isnan(queries[0, row]), 0
    for column in range(len(target)):
        target[column] = np.nan if broken else blank[column]
    for listed in range(
        search_leaves(tree, queries, row)
    ):  # a hull may meet where none of its rows does
        tree.leaves[np.uint64(count)] = leaf = tree.leaves[listed]
        count += find_intersecting_lanes(tree.table, leaf * LANES, queries, row) != 0
    if count:
        evaluate_leaves(code, tree, count, queries, row, params)
    for listed in range(count):
        first = tree.leaves[listed] * LANES
        found = find_intersecting_lanes(tree.table, first, queries, row)
        while found:
            lane = find_first_lane(found)
            place = np.uint64(order[np.uint64(first + lane)])
            target[place] = tree.values[np.uint64(listed * LANES + lane)]
            found &= found - 1
