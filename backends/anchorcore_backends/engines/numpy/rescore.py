"""Greedy rescoring: resolve a block of the best rows, then lower all their neighbors."""

import functools
from collections.abc import Sequence

import numpy as np

from anchorcore_backends.arrays import Array
from anchorcore_backends.compiler.formula import Column, Formula, Namespace, Row
from anchorcore_backends.engines.array.runtime import call_formula
from anchorcore_backends.engines.numpy.select import find_largest
from anchorcore_backends.engines.numpy.tree import Tree

_BLOCK_SIZE = 96


def rescore_rows(
    rows: Array,
    scores: Array,
    labels: Array | None,
    formula: Formula,
    params: Sequence[float],
    min_score: float,
    limit: int,
) -> tuple[Array, Array]:
    """See `primitives.rescore_rows`."""
    index = np.flatnonzero(np.isfinite(rows).all(axis=1) & (scores > min_score) & (scores < np.inf))
    columns, scores, order = rows[index].T.copy(), scores[index], list[int]()
    groups = None if labels is None else labels[index]
    tree, pending = (
        Tree(_negate_formula(formula), params, columns, groups),
        np.ones(len(index), bool),
    )
    while len(order) < limit and len(positions := np.flatnonzero(pending)):
        best_rows = positions[find_largest(scores[positions], _BLOCK_SIZE + 1)]
        block = np.sort(best_rows[:_BLOCK_SIZE])
        block_columns = columns.take(block, axis=1)
        decays = call_formula(
            formula, [tuple(block_columns[:, None]), tuple(block_columns[..., None])], params
        )
        if groups is not None:
            decays = np.where(groups[block] == groups[block, None], decays, 1)
        cutoff = (
            (scores[best_rows[-1]], -best_rows[-1])
            if len(best_rows) > _BLOCK_SIZE
            else (min_score, 1)
        )
        selected = _select_from_block(block, scores, decays, cutoff)
        order += selected
        pending[selected] = False
        query_groups = None if groups is None else groups[selected]
        for row, query, negated in tree.find_pairs(
            columns[:, selected], -1.0, query_groups, pending
        ):
            same_group = ... if groups is None else groups[row] == groups[selected][query]
            np.multiply.at(scores, row[same_group], -negated[same_group])
        pending &= scores > min_score
    return index[order[:limit]], scores[order[:limit]]


def _select_from_block(
    block: Array, scores: Array, decays: Array, cutoff: tuple[float, int]
) -> list[int]:
    """Select rows of `block` and set their `scores`, while ``(score, -row)`` is above `cutoff`."""
    current, rows, selected = scores[block], block.tolist(), list[int]()
    while True:
        best = current.argmax()
        if not (current[best], -rows[best]) > cutoff:
            return selected
        selected.append(rows[best])
        scores[rows[best]], current[best] = current[best], 0
        current *= decays[best]


@functools.lru_cache(256)
def _negate_formula(formula: Formula) -> Formula:
    """Turn a decay into a formula that is above -1 for the pairs that matter."""

    @functools.wraps(formula)  # and with it the bounds
    def negate_decay(xp: Namespace, row: Row, selected: Row, *params: Column) -> Column:
        return -formula(xp, row, selected, *params)

    return negate_decay
