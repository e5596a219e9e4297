"""Maxima over pairs, one dense tile at a time."""

import math
from collections.abc import Sequence

from anchorcore_backends.arrays import (
    Array,
    arange,
    full,
    get_index_dtype,
    get_namespace,
    take_along,
)
from anchorcore_backends.compiler.bounds import get_support
from anchorcore_backends.compiler.formula import Formula
from anchorcore_backends.engines.array.index import fit_length, scatter_reduce
from anchorcore_backends.engines.array.runtime import (
    call_formula,
    copy_columns,
    get_batch_size,
    get_pair_tile_size,
    split_range,
)
from anchorcore_backends.engines.protocol import Engine
from anchorcore_backends.results import BestColumns, BestPairs, Marking, Pairs, TopK


def find_finite_rows(rows: Array) -> Array:
    """Tell which rows may be selected."""
    xp = get_namespace(rows)
    return xp.all(xp.isfinite(rows), axis=-1)


class Tiles:
    """Evaluates parts of the ``(B, M, N)`` matrix, with the outside value for unusable pairs.

    The long axis is innermost, which suits reductions and vector units alike.
    """

    def __init__(
        self,
        formula: Formula,
        params: Sequence[float],
        a: Array,
        b: Array,
        table: Array | None = None,
        keys: Array | None = None,
    ) -> None:
        self.xp = xp = get_namespace(a)
        self.shape = (get_batch_size(a, b, table, keys), b.shape[1], a.shape[1])
        self.outside = get_support(formula).outside
        self.size = get_pair_tile_size(formula, a, b, len(params) + (table is not None))
        self._formula, self._params, self._table = formula, params, table
        self._a, self._b = copy_columns(a), copy_columns(b)
        self._a_usable, self._b_usable = find_finite_rows(a), find_finite_rows(b)
        if table is not None and keys is not None:
            in_range = (keys >= 0) & (keys < table.shape[2])
            self._keys, self._b_usable = xp.where(in_range, keys, 0), self._b_usable & in_range

    def __call__(self, rows: slice, columns: slice) -> Array:
        """Return ``(B, columns, rows)``."""
        xp, values = self.xp, list(self._params)
        if self._table is not None:
            table = xp.matrix_transpose(self._table[:, rows, :])
            entries = take_along(table, self._keys[:, columns, None], 1)
            values.insert(0, xp.astype(entries, self._a[0].dtype, copy=False))
        a = tuple(x[:, None, rows] for x in self._a)
        b = tuple(x[:, columns, None] for x in self._b)
        tile = call_formula(self._formula, [a, b], values)
        usable = self._a_usable[:, None, rows] & self._b_usable[:, columns, None]
        return xp.where(usable & (tile > self.outside), tile, self.outside)


def find_best_columns(
    engine: Engine,
    a: Array,
    b: Array,
    table: Array | None,
    keys: Array | None,
    formula: Formula,
    params: Sequence[float],
) -> BestColumns:
    """See `primitives.find_best_columns`. Without launches to save, both sides cost as one."""
    best = engine.find_best_pairs(a, b, table, keys, formula, params, None, 0.0)
    return BestColumns(best.row_value, best.row_index)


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
    tiles = Tiles(formula, params, a, b, table, keys)
    xp, outside, (count, m, n), all_columns = tiles.xp, tiles.outside, tiles.shape, slice(None)
    column_value, column_index = _create_empty_result((count, m), outside, a)
    if 0 in tiles.shape:
        row_value, row_index = _create_empty_result((count, n), outside, a)
        return BestPairs(
            row_value, row_index, column_value, column_index, row_index if mark else None
        )

    parts, row_values, row_indices = split_range(n, tiles.size // (count * m)), [], []
    for span in parts:
        tile = tiles(span, all_columns)
        row_values.append(xp.max(tile, axis=1))
        row_indices.append(xp.where(row_values[-1] > outside, xp.argmax(tile, axis=1), -1))
        peak = xp.max(tile, axis=2)
        better = peak > column_value
        column_index = xp.where(better, xp.argmax(tile, axis=2) + span.start, column_index)
        column_value = xp.where(better, peak, column_value)

    def find_marks(span: slice) -> Array:
        attained = (tile if len(parts) == 1 else tiles(span, all_columns)) == marked_values
        last = xp.argmax(xp.flip(xp.astype(attained, xp.uint8), axis=1), axis=1)
        return xp.where(xp.any(attained, axis=1), m - 1 - last, -1)

    is_marking, marked_column = (column_index >= 0) & (column_value >= min_marked), None
    if mark == "all":
        marked_values = xp.where(is_marking, column_value, math.nan)[..., None]
        marked_column = xp.concat([find_marks(span) for span in parts], axis=1)
    elif mark == "first":
        marked_rows = xp.where(is_marking, column_index, -1)
        marked_column = scatter_reduce(arange(m, a)[None, :], marked_rows, n, "max", -1)
    row_value, row_index = xp.concat(row_values, axis=1), xp.concat(row_indices, axis=1)
    return BestPairs(row_value, row_index, column_value, column_index, marked_column)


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
    """See `primitives.find_top_k`.

    A stable sort decides, since a native top-k leaves the order of ties unspecified.
    """
    tiles = Tiles(formula, params, a, b, table, keys)
    xp, outside, (count, m, n) = tiles.xp, tiles.outside, tiles.shape
    if 0 in tiles.shape:
        return TopK(*_create_empty_result((count, m, k), outside, a))
    values, indices = [], []
    step = tiles.size // (2 * count * n)  # half a tile, since the sort allocates too
    for span in split_range(m, step):
        tile = tiles(slice(None), span)
        order = xp.argsort(-tile, axis=2, stable=True)[..., : min(k, n)]
        values.append(take_along(tile, order, 2))
        indices.append(xp.where(values[-1] > outside, order, -1))
    value, index = xp.concat(values, axis=1), xp.concat(indices, axis=1)
    top = TopK(fit_length(value, k, outside), fit_length(index, k, -1))
    return truncate_lists(top, b, outside) if dynamic_k else top


def truncate_lists(top: TopK, b: Array, outside: float) -> TopK:
    """Limit each list's length to the last entry of its row of `b`."""
    xp = get_namespace(b)
    is_kept = arange(top.index.shape[2], b, b.dtype) + 1 <= b[..., -1:]
    return TopK(xp.where(is_kept, top.values, outside), xp.where(is_kept, top.index, -1))


def find_pairs_above(
    formula: Formula, a: Array, b: Array, params: Sequence[float], threshold: float
) -> Pairs:
    """See `primitives.find_pairs_above`."""
    tiles = Tiles(formula, params, a[None, ...], b[None, ...])
    xp, (_, m, n), parts_by_span = tiles.xp, tiles.shape, []
    for span in split_range(n, tiles.size // max(m, 1)):
        tile = xp.matrix_transpose(tiles(span, slice(None))[0, ...])
        first, second = xp.nonzero(tile > max(threshold, tiles.outside))
        parts_by_span.append((first + span.start, second, tile[first, second]))
    return Pairs(*(xp.concat(parts) for parts in zip(*parts_by_span, strict=True)))


def _create_empty_result(shape: Sequence[int], outside: float, like: Array) -> tuple[Array, Array]:
    return full(shape, outside, like), full(shape, -1, like, get_index_dtype(like))
