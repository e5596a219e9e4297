"""Selection by partitioning, which reads only the rows that pass."""

import math
from collections.abc import Sequence

import numpy as np

from anchorcore_backends.arrays import Array
from anchorcore_backends.engines.array.runtime import get_batch_size, get_image
from anchorcore_backends.results import CANDIDATE_PADDING, Candidates


def find_largest(values: Array, k: int | None) -> Array:
    """Return the indices of the `k` largest values: largest first, lower index first on a tie."""
    if k is None or not 0 < k < len(values):
        return np.argsort(-values, kind="stable")[:k]
    index = np.flatnonzero(values >= np.partition(values, -k)[-k])
    return index[np.argsort(-values[index], kind="stable")[:k]]


def mark_largest(values: Array, counts: Array | None, count: int) -> Array:
    """See `primitives.mark_largest`."""
    marked = np.zeros((get_batch_size(values, counts), values.shape[1]), bool)
    for image, mask in enumerate(marked):
        row = get_image(values, image)
        finite = np.isfinite(row)
        quota = count if counts is None else int(get_image(counts, image)[0])
        if quota >= np.count_nonzero(finite):
            mask[:] = finite
        elif quota > 0:
            ordered = row[finite]
            ordered.partition(-quota)
            np.logical_and(row > ordered[-quota], finite, out=mask)
            mask[np.flatnonzero(row == ordered[-quota])[: quota - np.count_nonzero(mask)]] = True
    return marked


def mark_nth_true(mask: Array, ranks: Array) -> Array:
    """See `primitives.mark_nth_true`."""
    marked = np.zeros((get_batch_size(mask, ranks), mask.shape[1]), bool)
    for image, row in enumerate(marked):
        image_ranks = get_image(ranks, image)
        row[np.flatnonzero(get_image(mask, image))[image_ranks[image_ranks >= 0]]] = True
    return marked


@np.errstate(all="ignore")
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
    """See `primitives.select_candidates`."""
    if thresholds is None:
        thresholds = np.full(scores.shape[2], threshold, scores.dtype)
    lowest, per_label, images = np.fmin.reduce(thresholds), rows.shape[2] > 1, []
    for image, (table, image_rows) in enumerate(zip(scores, rows, strict=True)):
        if weights is None:
            index = np.flatnonzero((table > lowest).any(axis=1))
            values = table[index]
        else:
            index = np.flatnonzero(weights[image] > lowest)
            values, weight = table[index], weights[image, index, None]
        finite, bounds = np.isfinite(image_rows[index]).all(axis=2), thresholds
        if not every_label:
            best = values.argmax(axis=1, keepdims=True)
            values, bounds = np.take_along_axis(values, best, 1), thresholds[best]
            finite = np.take_along_axis(finite, best, 1) if per_label else finite
        if weights is not None:
            values, finite = values * weight, finite & (weight > bounds)
        passing = np.flatnonzero((values > bounds) & (values < math.inf) & finite)
        position, column = np.divmod(
            passing[find_largest(values.take(passing), limit)], values.shape[1]
        )
        labels, index = column if every_label else best[position, 0], index[position]
        selected_rows = image_rows[index, labels if per_label else 0]
        images.append((selected_rows, values[position, column], labels, index))
    return stack_candidates(images, rows, limit if padded else None)


def stack_candidates(
    images: Sequence[Sequence[Array]], rows: Array, length: int | None
) -> Candidates:
    """Stack each image's ``(rows, scores, labels, index)``, padded to `length` or the longest."""
    if len(images) == 1 and length in (None, len(images[0][0])):
        return Candidates(*[x[None] for x in images[0]])
    if length is None:
        length = max((len(fields[0]) for fields in images), default=0)
    shape = (len(images), length)
    result = Candidates(
        np.zeros((*shape, rows.shape[-1]), rows.dtype),
        np.zeros(shape, rows.dtype),
        np.full(shape, CANDIDATE_PADDING.labels),
        np.full(shape, CANDIDATE_PADDING.index),
    )
    for image, fields in enumerate(images):
        for target, field in zip(result, fields, strict=True):
            target[image, : len(field)] = field
    return result
