"""Searches that visit only the rows whose bounds intersect a column's."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from anchorcore_backends.arrays import Array
from anchorcore_backends.compiler.bounds import get_support
from anchorcore_backends.compiler.formula import Formula
from anchorcore_backends.engines.array import search as array_search
from anchorcore_backends.engines.array.runtime import call_formula, get_batch_size, get_image
from anchorcore_backends.engines.numpy.select import find_largest
from anchorcore_backends.engines.numpy.tree import (
    Tree,
    as_query_limits,
    compute_block_limits,
    compute_limits,
    split_into_blocks,
)
from anchorcore_backends.results import BestPairs, Marking, Pairs, TopK

_BLOCK_SIZE = 64
_MAX_GROUP_BLOCKS = 256  # a call of this size takes much longer than its overhead
_MAX_DENSE_ROWS = 512  # up to this, one dense evaluation is faster than a search per column


def _evaluate_blocks(
    a: Array,
    b: Array,
    table: Array | None,
    keys: Array | None,
    formula: Formula,
    params: Sequence[float],
) -> Iterator[tuple[int, int, Array, Array]]:
    """Yield ``(image, column, blocks, values)`` for the blocks of rows that a column intersects.

    Values are ``(blocks, _BLOCK_SIZE)``, and NaN for rows that cannot be selected.
    """
    for i in range(get_batch_size(a, b, table, keys) if a.shape[1] else 0):
        if i == 0 or len(a) > 1:
            rows = split_into_blocks(get_image(a, i).T, _BLOCK_SIZE)
            unusable = ~np.isfinite(rows).all(axis=0)
            has_unusable = np.zeros(len(unusable), bool)
            block, offset = np.divmod(np.flatnonzero(unusable), _BLOCK_SIZE)
            rows[:, block, offset], has_unusable[block] = np.nan, True
            hulls = compute_block_limits(formula, rows)
        columns, image_keys = get_image(b, i).T, None if keys is None else get_image(keys, i)
        queries = as_query_limits(compute_limits(formula, 1, columns))
        if table is not None and image_keys is not None:
            queries[:, (image_keys < 0) | (image_keys >= table.shape[2])] = np.nan
        for group in _group_columns(hulls, queries):
            indices, block_lists = zip(*group, strict=True)
            blocks, counts = np.concatenate(block_lists), [len(x) for x in block_lists]
            # A single column's entries are scalars, on which NumPy is faster.
            index = indices[0] if len(group) == 1 else np.repeat(indices, counts)[:, None]
            values = list(params)
            if table is not None and image_keys is not None:
                offsets = blocks[:, None] * _BLOCK_SIZE + np.arange(_BLOCK_SIZE)
                offsets = np.minimum(offsets, a.shape[1] - 1)
                values.insert(0, get_image(table, i)[offsets, image_keys[index]])
            pair = [tuple(rows.take(blocks, axis=1)), tuple(columns[:, index])]
            tile = call_formula(formula, pair, values)
            if has_unusable[blocks].any():
                tile = np.where(unusable[blocks], np.nan, tile)
            for (j, column_blocks), stop in zip(group, itertools.accumulate(counts), strict=True):
                yield i, j, column_blocks, tile[stop - len(column_blocks) : stop]


def _group_columns(hulls: Array, queries: Array) -> Iterator[list[tuple[int, Array]]]:
    """Yield consecutive columns with their blocks, as many as share one call of the formula."""
    group: list[tuple[int, Array]] = []
    block_count = 0
    for j, query in enumerate(queries.T):
        blocks = np.flatnonzero((hulls <= query[:, None]).all(axis=0))
        if group and block_count + len(blocks) > _MAX_GROUP_BLOCKS:
            yield group
            group, block_count = [], 0
        if len(blocks):
            group.append((j, blocks))
            block_count += len(blocks)
    if group:
        yield group


def _get_row_index(blocks: Array, offsets: Array) -> Array:
    return blocks[offsets // _BLOCK_SIZE] * _BLOCK_SIZE + offsets % _BLOCK_SIZE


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
    if a.shape[1] <= _MAX_DENSE_ROWS:
        return array_search.find_best_pairs(a, b, table, keys, formula, params, mark, min_marked)
    count, n, m = get_batch_size(a, b, table, keys), a.shape[1], b.shape[1]
    outside, shape = get_support(formula).outside, (count, -(-n // _BLOCK_SIZE), _BLOCK_SIZE)
    row_value, row_index = np.full(shape, outside, a.dtype), np.full(shape, -1)
    column_value, column_index = np.full((count, m), outside, a.dtype), np.full((count, m), -1)
    marked_column = np.full((count, n), -1) if mark else None
    for i, j, blocks, tile in _evaluate_blocks(a, b, table, keys, formula, params):
        peak = np.fmax.reduce(tile, axis=None)
        if not peak > outside:
            continue
        best_values, best_columns = (
            row_value[i].take(blocks, axis=0),
            row_index[i].take(blocks, axis=0),
        )
        np.putmask(best_columns, tile > best_values, j)
        row_value[i, blocks], row_index[i, blocks] = np.fmax(best_values, tile), best_columns
        peak_rows = _get_row_index(blocks, np.flatnonzero(tile == peak))
        column_value[i, j], column_index[i, j] = peak, peak_rows[0]
        if marked_column is not None and peak >= min_marked:
            marked_column[i, peak_rows if mark == "all" else peak_rows[0]] = j
    flat = (x.reshape(count, shape[1] * _BLOCK_SIZE)[:, :n] for x in (row_value, row_index))
    return BestPairs(next(flat), next(flat), column_value, column_index, marked_column)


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
    if a.shape[1] <= _MAX_DENSE_ROWS:
        return array_search.find_top_k(a, b, table, keys, formula, params, k, dynamic_k)
    shape, outside = (
        (get_batch_size(a, b, table, keys), b.shape[1], k),
        get_support(formula).outside,
    )
    top = TopK(np.full(shape, outside, a.dtype), np.full(shape, -1))
    for i, j, blocks, tile in _evaluate_blocks(a, b, table, keys, formula, params):
        offsets = np.flatnonzero(tile > outside)
        values = tile.take(offsets)
        order = find_largest(values, k)
        top.values[i, j, : len(order)] = values[order]
        top.index[i, j, : len(order)] = _get_row_index(blocks, offsets[order])
    return array_search.truncate_lists(top, b, outside) if dynamic_k else top


def find_pairs_above(
    formula: Formula, a: Array, b: Array, params: Sequence[float], threshold: float
) -> Pairs:
    """See `primitives.find_pairs_above`."""
    tree, none = Tree(formula, params, a.T.copy()), np.empty(0, np.int64)
    hits = tree.find_pairs(b.T.copy(), max(threshold, get_support(formula).outside))
    parts = zip((none, none, np.empty(0, a.dtype)), *hits, strict=True)
    first, second, values = map(np.concatenate, parts)
    order = np.argsort(first * len(b) + second)
    return Pairs(first[order], second[order], values[order])
