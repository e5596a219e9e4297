"""Greedy suppression."""

import math

from anchorcore_backends.arrays import Array
from anchorcore_backends.compiler.formula import Formula
from anchorcore_backends.compiler.graphs import unbind_formula
from anchorcore_backends.dispatch import select_engine
from anchorcore_backends.primitives.batching import prepare_batch
from anchorcore_backends.results import Candidates


def suppress_rows(
    formula: Formula,
    rows: Array,
    scores: Array,
    *params: float,
    threshold: float,
    labels: Array | None = None,
    min_score: float = -math.inf,
    limit: int | None = None,
    padded: bool = False,
) -> Array:
    """Visit rows by descending score, suppressing those that a kept row of their label overlaps.

    A row is suppressed if ``formula(xp, row, kept, *params) > threshold``. Only scores above
    `min_score` take part, and the visit ends when `limit` rows are kept.

    Returns:
        ``(..., L)`` indices in visiting order, then -1. L is `limit` if `padded`, which tracing
        needs, and otherwise the largest number kept in one image.
    """
    formula, numbers = unbind_formula(formula, params)
    engine, (rows, scores, labels), batch = prepare_batch((rows, scores, labels), (2, 1, 1))
    limit = rows.shape[1] if limit is None else limit
    return batch.restore(
        engine.suppress_rows(
            rows, scores, labels, formula, numbers, threshold, min_score, limit, padded
        )
    )


def suppress_candidates(
    formula: Formula, candidates: Candidates, *, threshold: float, by_label: bool, limit: int
) -> Candidates:
    """Run `suppress_rows` on ``(B, L)`` candidates, which are already in visiting order.

    Returns:
        The candidates that are kept, padded to `limit`.
    """
    engine, (rows, scores, labels, index), restore = select_engine(candidates)
    kept = engine.suppress_candidates(
        rows, scores, labels, index, formula, threshold, by_label, limit
    )
    return kept if restore is None else Candidates(*map(restore, kept))
