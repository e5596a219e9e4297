"""The primitives in which every step depends on the one before.

A device gains nothing here, so these take one image in NumPy, inside a `host_composite`. They
follow the four rules of the `primitives` package.
"""

from anchorcore_backends.arrays import Array
from anchorcore_backends.compiler.formula import Formula
from anchorcore_backends.dispatch import get_host_engine


def rescore_rows(
    formula: Formula,
    rows: Array,
    scores: Array,
    *params: float,
    labels: Array | None = None,
    min_score: float = 0.0,
    limit: int | None = None,
) -> tuple[Array, Array]:
    """Select the row with the best current score, lower the others of its label, and repeat.

    A score is multiplied by ``formula(xp, row, selected, *params)``, which is from 0 to 1, and 1
    outside its bounds. A row is removed once its score is not above `min_score` (0 or more).

    Returns:
        The ``(L,)`` indices of at most `limit` rows, in the order of selection, and their scores.
    """
    limit = len(rows) if limit is None else min(limit, len(rows))
    return get_host_engine().rescore_rows(rows, scores, labels, formula, params, min_score, limit)


def cluster_rows(
    formula: Formula,
    rows: Array,
    weights: Array,
    *params: float,
    threshold: float,
    labels: Array | None = None,
) -> tuple[Array, Array]:
    """Visit rows by descending weight, and add each to the best cluster of its label.

    That cluster has the highest ``formula(xp, mean, row, *params)``, where `mean` is the weighted
    mean of its rows so far; the oldest wins a tie. If none is above `threshold`, the row is the
    seed of a new one. Only weights above 0 take part.

    Returns:
        The ``(N,)`` index of the seed of each row's cluster, or -1, and the ``(N, K)`` rows
        with each seed replaced by its cluster's mean.
    """
    return get_host_engine().cluster_rows(rows, weights, labels, formula, params, threshold)
