"""Combines overlapping boxes into new ones: across the models of an ensemble, or across tiles."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from anchorcore import _checks as check
from anchorcore import formulas
from anchorcore._neighbors import compute_bounds, create_labeled_rows, sort_labeled_rows, unpack_row
from anchorcore._scores import validate_probabilities
from anchorcore.suppression import OVERLAPS, Kind, prepare_scored_boxes, suppress_boxes
from anchorcore_backends import primitives
from anchorcore_backends.arrays import (
    Array,
    arange,
    as_floats,
    as_integers,
    get_namespace,
    is_array,
)
from anchorcore_backends.compiler.bounds import bounded
from anchorcore_backends.compiler.formula import Column, Formula, Namespace, Row
from anchorcore_backends.dispatch import composite, host_composite, untraceable


class Merged(NamedTuple):
    """Combined boxes, best first.

    Attributes:
        boxes: ``(K, 4)``.
        scores: ``(K,)``.
        labels: ``(K,)``, or None if none were given.
        group: ``(N,)``: for each input box the result that it went into, or -1. Masks and
            keypoints can be combined by it.
    """

    boxes: Array
    scores: Array
    labels: Array | None
    group: Array


@untraceable
def fuse_boxes(
    boxes: Sequence[Array],
    scores: Sequence[Array],
    iou_threshold: float = 0.55,
    *,
    labels: Sequence[Array] | None = None,
    weights: Sequence[float] | None = None,
    score_threshold: float = 0.0,
    score: Literal["avg", "max"] = "avg",
) -> Merged:
    """Average the boxes that several models found in one image: weighted boxes fusion.

    A box weighs its score times its model's weight. By descending weight, each joins the fused
    box with which it has the highest IoU, or starts a new one. A fused box is the weighted mean of
    its members. Ties go to the lower index, counting through all models, as `Merged.group` does.
    A box or score that is not finite is left out, and an empty box stays alone.

    The method is sequential, so it runs on the host and synchronizes a GPU; the result is on
    the device of `boxes`, and has no gradients.

    Args:
        boxes: For each model ``(N, 4)`` corners, in any unit. N may differ, and may be 0.
        scores: For each model ``(N,)`` probabilities.
        iou_threshold: A box joins a fused box only if their IoU is strictly above this.
        labels: For each model ``(N,)`` integers. Only boxes with the same label are then fused.
        weights: One positive number per model. None means 1 for each.
        score_threshold: Only scores strictly above this, before weighting, take part. 0 to 1.
        score: ``"avg"`` is the members' mean weight, times their number up to the number of
            models, over the sum of `weights`: a box that few models found loses score.
            ``"max"`` is their largest weight over the largest of `weights`.

    Examples:
        >>> first, second = [[0, 0, 8, 8]], [[0, 0, 8, 12], [20, 0, 30, 9]]
        >>> fused = ac.fuse_boxes([first, second], [[0.9], [0.3, 0.8]])
        >>> fused.boxes[0], fused.scores, fused.group
        (array([0., 0., 8., 9.]), array([0.6, 0.4]), array([0, 0, 1]))
    """
    threshold = check.validate_number("iou_threshold", iou_threshold, 0, 1)
    min_score = check.validate_number("score_threshold", score_threshold, 0, 1)
    combine = check.get_option("score", score, {"avg": _average_scores, "max": _take_max_scores})
    model_boxes = _split_models("boxes", boxes)
    model_weights = [1.0] * len(model_boxes)
    if weights is not None:
        listed = _split_models("weights", weights, len(model_boxes))
        model_weights = [check.validate_positive("weights", x) for x in listed]
    return _fuse_models(
        *_prepare_models(model_boxes, scores, labels),
        model_weights=model_weights,
        threshold=threshold,
        min_score=min_score,
        combine=combine,
    )


@untraceable
def merge_boxes(
    boxes: Array,
    scores: Array,
    threshold: float = 0.5,
    *,
    labels: Array | None = None,
    score_threshold: float | None = None,
    kind: Kind = "ios",
) -> Merged:
    """Join the parts of objects. For tiles, `tiles.merge_detections` keeps crowded objects apart.

    This is `nms`, in which each kept box then grows to enclose the boxes that it suppressed, and
    keeps its score. Overlaps are those of the boxes as given, not as grown. Ties go to the lower
    index. A box or score that is not finite is left out. The result's length depends on the data,
    so this synchronizes a GPU. It has no gradients.

    Args:
        boxes: ``(N, 4)`` corners in one coordinate frame; at most 16,777,216.
        scores: ``(N,)``.
        threshold: A box joins a kept one if their overlap is strictly above this.
        labels: ``(N,)`` integers. Only boxes with the same label are then merged.
        score_threshold: Only scores strictly above this take part.
        kind: ``"ios"``, intersection over the smaller area, is 1 for a part inside its whole.
            ``"iou"`` and ``"diou"`` are as in `nms`.

    Examples:
        >>> merged = ac.merge_boxes([[0, 0, 6, 4], [3, 0, 7, 4], [9, 0, 12, 4]], [0.6, 0.9, 0.7])
        >>> merged.boxes[0], merged.scores, merged.group
        (array([0., 0., 7., 4.]), array([0.9, 0.7]), array([0, 0, 1]))
    """
    return _merge_boxes(
        *prepare_scored_boxes(boxes, scores, labels),
        check.get_option("kind", kind, OVERLAPS),
        check.validate_number("threshold", threshold, 0, 1),
        None
        if score_threshold is None
        else check.validate_number("score_threshold", score_threshold),
    )


@host_composite
def _fuse_models(
    *arrays: Array,
    model_weights: list[float],
    threshold: float,
    min_score: float,
    combine: Callable[[Array, Array, Array, list[float]], Array],
) -> Merged:
    """Run `fuse_boxes` on the results of `_prepare_models`."""
    count = len(model_weights)
    boxes, scores, model_labels = (
        np.concatenate(arrays[:count]),
        arrays[count : 2 * count],
        arrays[2 * count :],
    )
    labels = np.concatenate(model_labels) if model_labels else None
    for model, model_scores in enumerate(scores):
        validate_probabilities(f"scores[{model}]", model_scores)
    weighted = zip(scores, model_weights, strict=True)
    box_weights = np.concatenate([np.where(x > min_score, x, 0) * weight for x, weight in weighted])
    seed_indices, means = primitives.cluster_rows(
        formulas.iou, boxes, box_weights, threshold=threshold, labels=labels
    )
    kept = np.flatnonzero(seed_indices == np.arange(len(boxes)))
    fused_scores = combine(box_weights, seed_indices, kept, model_weights).astype(boxes.dtype)
    order = np.argsort(-fused_scores, kind="stable")
    kept = kept[order]
    group = primitives.gather_values(_invert_index(kept, len(boxes)), seed_indices, -1)
    return Merged(means[kept], fused_scores[order], None if labels is None else labels[kept], group)


@composite
def _merge_boxes(
    boxes: Array,
    scores: Array,
    labels: Array | None,
    overlap: Formula,
    threshold: float,
    score_threshold: float | None,
) -> Merged:
    xp, rows, count = get_namespace(boxes), create_labeled_rows(boxes, labels), boxes.shape[0]
    kept = suppress_boxes(overlap, boxes, scores, labels, threshold, score_threshold, None)

    order = sort_labeled_rows(rows)
    pair = primitives.gather_rows(rows, order), primitives.gather_rows(rows, kept)
    first = primitives.find_best_columns(_create_conflict_formula(overlap), *pair, threshold)
    group = primitives.scatter_reduce(first.index, order, count, "max", -1)
    min_score = -math.inf if score_threshold is None else score_threshold
    group = xp.where((scores > min_score) & (scores < math.inf), group, -1)
    kept_position = _invert_index(kept, count)
    group = xp.where(kept_position >= 0, kept_position, group)

    columns, size = xp.matrix_transpose(xp.where(group[:, None] >= 0, boxes, 0.0)), kept.shape[0]
    low = primitives.scatter_reduce(columns[:2, :], group, size, "min", math.inf)
    high = primitives.scatter_reduce(columns[2:, :], group, size, "max", -math.inf)
    merged = primitives.join_rows(xp.matrix_transpose(low), xp.matrix_transpose(high))
    kept_labels = None if labels is None else primitives.gather_values(labels, kept)
    return Merged(merged, primitives.gather_values(scores, kept), kept_labels, group)


@functools.cache
def _create_conflict_formula(overlap: Formula) -> Formula:
    """Return a formula that is 1 where a kept box suppresses a row, so that the first one wins."""

    @bounded(compute_bounds, compute_bounds)
    def is_conflict(xp: Namespace, row: Row, kept_row: Row, threshold: Column) -> Column:
        later, kept = unpack_row(row), unpack_row(kept_row)
        overlapping = overlap(xp, later.box, kept.box) > threshold
        return xp.astype(overlapping & (later.label == kept.label), threshold.dtype)

    return is_conflict


def _invert_index(index: Array, count: int) -> Array:
    """Return the position in `index` of each of `count` boxes, or -1."""
    return primitives.scatter_reduce(arange(index.shape[0], index), index, count, "max", -1)


def _average_scores(
    box_weights: Array, seed_indices: Array, kept: Array, model_weights: list[float]
) -> Array:
    member_counts = np.bincount(seed_indices + 1)[kept + 1]
    means = np.bincount(seed_indices + 1, box_weights)[kept + 1] / member_counts
    return means * np.minimum(member_counts, len(model_weights)) / sum(model_weights)


def _take_max_scores(
    box_weights: Array, _seed_indices: Array, kept: Array, model_weights: list[float]
) -> Array:
    return box_weights[kept] / max(model_weights)  # a seed has its cluster's largest weight


def _split_models(name: str, x: Array, count: int | None = None) -> list[Array]:
    """Return the entries of a list, or of an array's first axis."""
    if is_array(x) and x.ndim:
        x = [x[model, ...] for model in range(x.shape[0])]
    if not isinstance(x, list | tuple):
        raise TypeError(f"{name} must be a list with one entry per model, got {x!r:.60}")
    if not x or count not in (None, len(x)):
        expected = "at least 1" if count is None else f"{count} as in boxes"
        raise ValueError(f"{name} must have one entry per model, {expected}, got {len(x)}")
    return list(x)


def _prepare_models(
    boxes: list[Array], scores: Sequence[Array], labels: Sequence[Array] | None
) -> list[Array]:
    """Convert and validate each model's arrays. Return all boxes, then scores, then labels."""
    count = len(boxes)
    listed = {"boxes": boxes, "scores": _split_models("scores", scores, count)}
    named = {f"{name}[{model}]": x for name in listed for model, x in enumerate(listed[name])}
    label_arrays = [] if labels is None else _split_models("labels", labels, count)
    floats = list(as_floats(*label_arrays, **named))
    for model in range(count):
        rows = floats[model] = check.validate_unbatched_rows(
            f"boxes[{model}], one model's boxes,", floats[model]
        )
        check.validate_shape(
            f"scores[{model}]", floats[count + model], rows.shape[:1], "one per box"
        )
        if label_arrays:
            label_arrays[model] = as_integers(f"labels[{model}]", label_arrays[model], rows)
            check.validate_shape(
                f"labels[{model}]", label_arrays[model], rows.shape[:1], "one per box"
            )
    return floats + label_arrays
