"""Greedy non-maximum suppression."""

import math
from typing import Literal

from anchorcore import _checks as check
from anchorcore import formulas
from anchorcore._scores import validate_threshold_scale
from anchorcore_backends import primitives
from anchorcore_backends.arrays import Array, as_floats, as_integers
from anchorcore_backends.compiler.bounds import bounded
from anchorcore_backends.compiler.formula import Column, Formula, Namespace, Row
from anchorcore_backends.compiler.graphs import bind_formula
from anchorcore_backends.dispatch import untraceable

type Kind = Literal["iou", "diou", "ios"]


@bounded(formulas.corners, formulas.corners)
def _compute_positive_diou(xp: Namespace, a: Row, b: Row) -> Column:
    """Return DIoU, or 0 where it is below every threshold. In this form it has bounds."""
    return xp.maximum(formulas.diou(xp, a, b), 0.0)


OVERLAPS: dict[Kind, Formula] = {
    "iou": formulas.iou,
    "diou": _compute_positive_diou,
    "ios": formulas.ios,
}


@untraceable
def nms(
    boxes: Array,
    scores: Array,
    iou_threshold: float,
    *,
    labels: Array | None = None,
    score_threshold: float | None = None,
    max_output: int | None = None,
    kind: Kind | Formula = "iou",
) -> Array:
    """Visit boxes by descending score, and suppress each one that a kept box overlaps.

    Ties go to the lower index. A box or score that is not finite is never kept and suppresses
    nothing. The result's length depends on the data, so this synchronizes a GPU and breaks the
    graph of ``torch.compile``; `detect` has fixed shapes.

    Args:
        boxes: ``(N, 4)`` corners.
        scores: ``(N,)``, on any scale.
        iou_threshold: A box is suppressed when its overlap with a kept one is strictly above this.
        labels: ``(N,)`` integers. Boxes then suppress only boxes with the same label.
        score_threshold: Only scores strictly above this take part.
        max_output: Stop when this many are kept.
        kind: The overlap: ``"iou"``; ``"diou"``, which is lower for boxes with distant centers;
            ``"ios"``, intersection over the smaller area; or a formula of a box and a kept box.

    Returns:
        ``(K,)`` indices of the kept boxes, best first.

    Examples:
        >>> ac.nms([[0, 0, 10, 10], [1, 0, 11, 10], [50, 50, 60, 60]], [0.8, 0.9, 0.7], 0.5)
        array([1, 2])
    """
    boxes, scores, labels = prepare_scored_boxes(boxes, scores, labels)
    overlap = (
        bind_formula(kind, (4, 4)) if callable(kind) else check.get_option("kind", kind, OVERLAPS)
    )
    return suppress_boxes(
        overlap, boxes, scores, labels, iou_threshold, score_threshold, max_output
    )


def prepare_scored_boxes(
    boxes: Array, scores: Array, labels: Array | None, width: int = 4
) -> tuple[Array, Array, Array | None]:
    """Convert and validate one image's ``(N, width)`` boxes with their scores and labels."""
    boxes, scores = as_floats(labels, boxes=boxes, scores=scores)
    boxes = check.validate_unbatched_rows("boxes", boxes, width)
    check.validate_shape("scores", scores, boxes.shape[:1], "one per box")
    if labels is not None:
        labels = as_integers("labels", labels, boxes)
        check.validate_shape("labels", labels, boxes.shape[:1], "one per box")
    return boxes, scores, labels


def suppress_boxes(
    overlap: Formula,
    boxes: Array,
    scores: Array,
    labels: Array | None,
    iou_threshold: float,
    score_threshold: float | None,
    max_output: int | None,
) -> Array:
    """Run `nms` with any overlap, on the results of `prepare_scored_boxes`."""
    min_score = -math.inf
    if score_threshold is not None:
        min_score = check.validate_number("score_threshold", score_threshold)
        validate_threshold_scale(min_score, scores)
    return primitives.suppress_rows(
        overlap,
        boxes,
        scores,
        threshold=check.validate_number("iou_threshold", iou_threshold, 0, 1),
        labels=labels,
        min_score=min_score,
        limit=check.validate_limit("max_output", max_output),
    )
