"""Selection by a stable sort."""

import math

from anchorcore_backends.arrays import (
    Array,
    full,
    get_index_dtype,
    get_namespace,
    is_compiling,
    take_along,
)
from anchorcore_backends.engines.array.index import (
    fit_length,
    gather_rows,
    gather_values,
    scatter_reduce,
)
from anchorcore_backends.results import Candidates


def mark_largest(values: Array, counts: Array | None, count: int) -> Array:
    """See `primitives.mark_largest`."""
    xp, size, dtype = get_namespace(values), values.shape[1], get_index_dtype(values)
    counts = full((1, 1), count, values, dtype) if counts is None else counts
    values = xp.where(xp.isfinite(values), values, -math.inf)
    position = xp.where(counts < size, size - counts, 0)
    cutoff = gather_values(xp.sort(values, axis=1, stable=False), position, math.inf)
    above, tied = values > cutoff, (values == cutoff) & (values > -math.inf)
    tie_quota = counts - xp.sum(xp.astype(above, dtype), axis=1, keepdims=True)
    return above | (tied & (xp.cumulative_sum(xp.astype(tied, dtype), axis=1) <= tie_quota))


def mark_nth_true(mask: Array, ranks: Array) -> Array:
    """See `primitives.mark_nth_true`."""
    xp, requested = get_namespace(mask), scatter_reduce(ranks, ranks, mask.shape[1], "max", -1)
    entry_ranks = xp.cumulative_sum(xp.astype(mask, ranks.dtype), axis=1) - 1
    return mask & (gather_values(requested, entry_ranks, -1) >= 0)


def select_candidates(
    rows: Array,
    scores: Array,
    weights: Array | None,
    thresholds: Array | None,
    threshold: float,
    every_label: bool,
    limit: int | None,
    padded: bool,
) -> Candidates:
    """See `primitives.select_candidates`. The length suffices for every possible candidate."""
    xp, (image_count, row_count, class_count) = get_namespace(scores), scores.shape
    bounds = full((class_count,), threshold, scores) if thresholds is None else thresholds
    passing, rows_per_index = xp.all(xp.isfinite(rows), axis=3), rows.shape[2]
    if not every_label:
        best_labels = xp.argmax(scores, axis=2)
        bounds = gather_values(bounds[None, :], best_labels, 0)[..., None]
        if rows_per_index > 1:
            passing = take_along(passing, best_labels[..., None], 2)
        # The maximum of an ONNX graph may skip NaN.
        passing = passing & ~xp.any(xp.isnan(scores), axis=2, keepdims=True)
        scores = xp.max(scores, axis=2, keepdims=True)
    if weights is not None:
        scores, passing = scores * weights[..., None], passing & (weights[..., None] > bounds)
    scores = xp.where(passing & (scores > bounds) & (scores < math.inf), scores, -math.inf)

    scores_per_index = scores.shape[2]
    scores = xp.reshape(scores, (image_count, row_count * scores_per_index))
    order = sort_descending(scores)
    if limit is not None and (padded or limit < order.shape[1]):  # `min` breaks torch.while_loop
        order = fit_length(order, limit, -1)
    selected = gather_values(scores, order, -math.inf) > -math.inf
    order = xp.where(selected, order, -1)
    index = xp.where(selected, order // scores_per_index, -1)
    if every_label:
        labels = xp.where(selected, order % scores_per_index, -1)
    else:
        labels = gather_values(best_labels, index, -1)
    rows = xp.reshape(rows, (image_count, row_count * rows_per_index, rows.shape[3]))
    row_index = index * rows_per_index + labels if rows_per_index > 1 else index
    return Candidates(
        gather_rows(rows, row_index, 0), gather_values(scores, order, 0), labels, index
    )


def sort_descending(values: Array) -> Array:
    """Return the indices that sort ``(B, N)`` values, none NaN, with ties in index order."""
    xp = get_namespace(values)
    if not is_compiling(values):
        return xp.argsort(-values, axis=1, stable=True)
    # torch cannot export a stable sort to ONNX, so a second sort on distinct keys orders the ties.
    ordered, order = values.sort(dim=1, descending=True)
    changes = ordered != xp.concat([ordered[:, :1], ordered[:, :-1]], axis=1)
    tie_group = xp.cumulative_sum(xp.astype(changes, order.dtype), axis=1)
    return take_along(order, (tie_group * values.shape[1] + order).sort(dim=1).indices, 1)
