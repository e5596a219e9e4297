"""Selection by rank within each row, without sorting the whole row."""

from anchorcore_backends.arrays import Array
from anchorcore_backends.dispatch import select_engine
from anchorcore_backends.primitives.batching import prepare_batch
from anchorcore_backends.results import Candidates


def mark_largest(values: Array, counts: Array | int) -> Array:
    """Mark the `counts` largest finite values of each row, or all if there are fewer.

    Args:
        values: ``(..., N)`` floats.
        counts: ``(...)`` integers, or one for all rows. None is negative.

    Returns:
        A ``(..., N)`` mask, so the shape does not depend on `counts`.
    """
    count, per_row = (counts, None) if isinstance(counts, int) else (0, counts[..., None])
    engine, (values, per_row), batch = prepare_batch((values, per_row), (1, 1))
    return batch.restore(engine.mark_largest(values, per_row, count))


def mark_nth_true(mask: Array, ranks: Array) -> Array:
    """Keep only those true entries of each ``(..., N)`` row that have these ``(..., L)`` ranks.

    Rank 0 is a row's first true entry. A rank is below their number, or -1 for none.
    """
    engine, (mask, ranks), batch = prepare_batch((mask, ranks), (1, 1))
    return batch.restore(engine.mark_nth_true(mask, ranks))


def select_candidates(
    rows: Array,
    scores: Array,
    threshold: Array | float,
    *,
    weights: Array | None = None,
    every_label: bool = False,
    limit: int | None = None,
    padded: bool = False,
) -> Candidates:
    """Select the rows whose best score, or each of whose scores, is above its threshold.

    Args:
        rows: ``(B, N, K)``, or ``(B, N, C, K)`` with one row for each label. Any memory layout.
        scores: ``(B, N, C)``, in any memory layout. A score that is not finite is not selected,
            and a NaN makes its row's best score NaN.
        threshold: A number, or ``(C,)``.
        weights: ``(B, N)``. They multiply the scores, and must pass the threshold themselves.
        every_label: Select each ``(row, label)`` that passes, not only the row's best label.
        limit: Select at most this many of the best.
        padded: Pad the result to `limit`. Otherwise the engine chooses a sufficient length.

    Returns:
        The candidates by descending score. No engine synchronizes a device for them.
    """
    per_label = not isinstance(threshold, float | int)
    engine, (rows, scores, weights, thresholds), restore = select_engine(
        (rows, scores, weights, threshold if per_label else None)
    )
    if rows.ndim == 3:
        rows = rows[:, :, None, :]
    number = 0.0 if per_label else float(threshold)
    candidates = engine.select_candidates(
        rows, scores, weights, thresholds, number, every_label, limit, padded
    )
    return candidates if restore is None else Candidates(*map(restore, candidates))
