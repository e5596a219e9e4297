"""Finds the rows whose bounds intersect a query's, through nested hulls of consecutive rows."""

from collections.abc import Iterator, Sequence

import numpy as np

from anchorcore_backends.arrays import Array
from anchorcore_backends.compiler.bounds import get_support
from anchorcore_backends.compiler.formula import Formula
from anchorcore_backends.engines.array.runtime import call_formula, get_tile_size, split_range
from anchorcore_backends.engines.array.sorting import compute_strip_order

_FANOUT = 16


def compute_limits(
    formula: Formula, side: int, columns: Array, groups: Array | None = None
) -> Array:
    """Return the bounds of ``(K, n)`` columns as ``(2 * D, n)``: lows, then negated highs.

    In this form a hull is a minimum. Rows that are not finite get NaN, which intersects nothing.
    `groups` become one more dimension.
    """
    bounds, finite = get_support(formula).bounds, np.isfinite(columns).all(axis=0)
    edges = call_formula(bounds[side], [tuple(columns)]) if bounds else (0, 0, 0, 0)
    extra = [] if groups is None else [groups]
    result = np.empty((4 + 2 * len(extra), columns.shape[1]), columns.dtype)
    for row, edge in zip(result, [*edges[:2], *extra, *edges[2:], *extra], strict=True):
        row[:] = edge
    result[len(result) // 2 :] *= -1
    if not finite.all():
        result[:, ~finite] = np.nan
    return result


def compute_block_limits(formula: Formula, blocks: Array) -> Array:
    """Return the hulls of the first operand's ``(K, blocks, size)`` rows, as `compute_limits` does.

    NaN rows stay out of them. No row's own limits are stored, which would take as long as the rest.
    """
    bounds, (width, count, size) = get_support(formula).bounds, blocks.shape
    if bounds is None:
        return np.zeros((4, count), blocks.dtype)
    edges = np.broadcast_arrays(*call_formula(bounds[0], [tuple(blocks.reshape(width, -1))]))
    starts = np.arange(0, count * size, size)
    lows = [np.fmin.reduceat(edge, starts) for edge in edges[:2]]
    return np.stack([*lows, *(-np.fmax.reduceat(edge, starts) for edge in edges[2:])])


def as_query_limits(limits: Array) -> Array:
    """Return highs, then negated lows: a hull intersects the query if no entry exceeds these."""
    half = len(limits) // 2
    return -np.concatenate([limits[half:], limits[:half]])


def split_into_blocks(columns: Array, size: int) -> Array:
    """Copy ``(K, n)`` to ``(K, blocks, size)``, padding with NaN."""
    width, n = columns.shape
    result = np.empty((width, -(-n // size) * size), columns.dtype)
    result[:, :n], result[:, n:] = columns, np.nan
    return result.reshape(width, -1, size)


class Tree:
    """The first operand's rows, sorted so that neighbors in space share a leaf."""

    def __init__(
        self, formula: Formula, params: Sequence[float], columns: Array, groups: Array | None = None
    ) -> None:
        self._formula, self._params = formula, params
        row_limits = compute_limits(formula, 0, columns, groups)
        self._order, self._columns = _order_spatially(row_limits), columns
        self._levels = [split_into_blocks(row_limits.take(self._order, axis=1), _FANOUT)]
        while self._levels[0].shape[1] > 1:
            self._levels.insert(
                0, split_into_blocks(np.fmin.reduce(self._levels[0], axis=2), _FANOUT)
            )

    def find_pairs(
        self,
        columns: Array,
        threshold: float,
        groups: Array | None = None,
        row_mask: Array | None = None,
    ) -> Iterator[tuple[Array, Array, Array]]:
        """Yield ``(row, query, value)`` for the pairs of rows in `row_mask` above `threshold`."""
        if not len(self._order):
            return
        query_limits = as_query_limits(compute_limits(self._formula, 1, columns, groups))
        queries = np.arange(columns.shape[1])
        for query, position in self._search_level(query_limits, queries, np.zeros_like(queries), 0):
            row = self._order[position]
            if row_mask is not None:
                keep = np.flatnonzero(row_mask[row])
                row, query = row[keep], query[keep]
            pair = [tuple(self._columns.take(row, axis=1)), tuple(columns.take(query, axis=1))]
            values = call_formula(self._formula, pair, self._params)
            keep = np.flatnonzero(values > threshold)
            yield row[keep], query[keep], values[keep]

    def _search_level(
        self, query_limits: Array, query: Array, node: Array, depth: int
    ) -> Iterator[tuple[Array, Array]]:
        for span in split_range(len(query), get_tile_size(query_limits) // _FANOUT):
            children = self._levels[depth].take(node[span], axis=1)
            intersects = (children <= query_limits.take(query[span], axis=1)[..., None]).all(axis=0)
            found = np.flatnonzero(intersects)
            pair = found // _FANOUT
            next_pairs = query[span][pair], (node[span][pair] - pair) * _FANOUT + found
            if depth + 1 == len(self._levels):
                yield next_pairs
            else:
                yield from self._search_level(query_limits, *next_pairs, depth + 1)


def _order_spatially(limits: Array) -> Array:
    """Order rows by group, then in strips of equal count along x, then along y."""
    half, n = len(limits) // 2, limits.shape[1]
    with np.errstate(all="ignore"):
        x, y = limits[:2] - limits[half : half + 2]
    strip_size = _FANOUT * max(1, round((n / _FANOUT) ** 0.5))
    return compute_strip_order(x, y, strip_size, limits[2] if half == 3 else None)
