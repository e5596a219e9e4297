"""Maxima of a formula over pairs of rows, without the matrix.

In each function, `a` is ``(..., N, K)``, the *rows* of the matrix, and `b` is ``(..., M, L)``, its
*columns*. `a` should be the large set, with neighbors in space near each other in order, as
anchors are. Either may come from `defer_map`. With a `lookup`, the formula takes its entry after
the two rows.
"""

import math
from collections.abc import Sequence
from typing import Any

from anchorcore_backends.arrays import Array
from anchorcore_backends.compiler.formula import Formula
from anchorcore_backends.compiler.graphs import unbind_formula
from anchorcore_backends.dispatch import select_engine, untraceable
from anchorcore_backends.engines.array.map import get_loop_shape
from anchorcore_backends.engines.protocol import Engine
from anchorcore_backends.primitives.batching import Batch, prepare_batch
from anchorcore_backends.primitives.map import map_rows
from anchorcore_backends.results import (
    BestColumns,
    BestPairs,
    Lookup,
    MappedRows,
    Marking,
    Pairs,
    TopK,
)

type _Operands = tuple[Array, Array, Array | None, Array | None]  # both sets, and a lookup

_NO_LOOKUP = (None, None)
_RANKS = (2, 2, 2, 1, 2)


def defer_map(formula: Formula, *rows: Array, values: Sequence[Any] = ()) -> Array | MappedRows:
    """Do `map_rows` for a result that only searches read. The formula returns a row of floats.

    `values` are arrays, numbers and a `Range` of the last axis.

    An engine that pays for each launch evaluates the formula inside the search. The others
    evaluate it now, so that several searches share the result.
    """
    engine, operands, _ = select_engine((*rows, *values))
    if engine.fuses_maps and len(shape := get_loop_shape(rows, values)) <= 2:
        return MappedRows(formula, len(rows), tuple(operands), shape)
    return map_rows(formula, *rows, values=values)


def count_rows(x: Array | MappedRows) -> int:
    """Return the number of rows in each image of an array or of a result of `defer_map`."""
    return x.shape[-1] if type(x) is MappedRows else x.shape[-2]


def find_best_columns(
    formula: Formula, a: Array, b: Array, *params: float, lookup: Lookup | None = None
) -> BestColumns:
    """Find the best column of each row."""
    formula, values = unbind_formula(formula, params)
    engine, operands, _, batch = prepare_search(a, b, lookup)
    value, index = engine.find_best_columns(*operands, formula, values)
    return BestColumns(batch.restore(value), batch.restore(index))


def find_best_pairs(
    formula: Formula,
    a: Array,
    b: Array,
    *params: float,
    lookup: Lookup | None = None,
    mark: Marking = None,
    min_marked: float = -math.inf,
) -> BestPairs:
    """Find the best column of each row, and the best row of each column.

    With `mark`, each column whose maximum is at least `min_marked` marks ``"all"`` rows that attain
    it, or the ``"first"``. See `BestPairs.marked_column`.
    """
    formula, values = unbind_formula(formula, params)
    engine, operands, _, batch = prepare_search(a, b, lookup)
    best = engine.find_best_pairs(*operands, formula, values, mark, min_marked)
    return BestPairs(*map(batch.restore, best))


def find_top_k(
    formula: Formula,
    a: Array,
    b: Array,
    *params: float,
    k: int,
    lookup: Lookup | None = None,
    dynamic_k: bool = False,
) -> TopK:
    """Find the `k` best rows of each column.

    With `dynamic_k`, the last entry of each row of `b` is a second limit on its number of results.
    """
    formula, values = unbind_formula(formula, params)
    engine, operands, _, batch = prepare_search(a, b, lookup)
    top = engine.find_top_k(*operands, formula, values, k, dynamic_k)
    return TopK(batch.restore(top.values), batch.restore(top.index))


@untraceable
def find_pairs_above(
    formula: Formula, a: Array, b: Array, *params: float, threshold: float
) -> Pairs:
    """List the pairs of ``(N, K)`` and ``(M, K)`` above `threshold`. Synchronizes the device."""
    formula, values = unbind_formula(formula, params)
    engine, (a, b), restore = select_engine((a, b))
    pairs = engine.find_pairs_above(formula, a, b, values, threshold)
    return Pairs(*(pairs if restore is None else map(restore, pairs)))


def prepare_search(
    a: Array, b: Array, lookup: Lookup | None, lists: Array | None = None
) -> tuple[Engine, _Operands, Array, Batch]:
    """Do `prepare_batch` for both sets, the lookup's two arrays and any ``(..., M, k)`` lists."""
    operands = [a, b, *(lookup or _NO_LOOKUP), lists]
    if type(a) is MappedRows or type(b) is MappedRows:
        arrays, batch_rank = [], 0
        for x, rank in zip(operands, _RANKS, strict=True):
            if type(x) is MappedRows:
                arrays.append(x.operands[0])
                batch_rank = max(batch_rank, len(x.shape) - 1)
            elif x is not None:
                arrays.append(x)
                batch_rank = max(batch_rank, x.ndim - rank)
        engine = select_engine(arrays)[0]
        if engine.fuses_maps and batch_rank <= 1:
            return engine, (a, b, *(lookup or _NO_LOOKUP)), lists, Batch((-1,) * batch_rank, None)
        operands[:2] = map(_evaluate_map, (a, b))
    engine, (a, b, table, keys, lists), batch = prepare_batch(operands, _RANKS)
    return engine, (a, b, table, keys), lists, batch


def _evaluate_map(x: Array | MappedRows) -> Array:
    if type(x) is not MappedRows:
        return x
    return map_rows(x.formula, *x.operands[: x.row_count], values=x.operands[x.row_count :])
