"""Rotated anchors, and their assignment to rotated objects."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Literal

from anchorcore import _checks as check
from anchorcore.anchors.grid import Anchors, get_anchor_grid
from anchorcore.assign.inputs import compute_crowd_share, prepare_anchors
from anchorcore.assign.match import Match
from anchorcore.assign.max_iou_assigner import Rescue, assign_by_overlap
from anchorcore.assign.regions import get_point_bounds
from anchorcore.assign.task_aligned_assigner import assign_by_alignment, create_formulas
from anchorcore.formulas import center_and_size, corners
from anchorcore.rotated import formulas
from anchorcore.rotated.boxes import from_xyxy
from anchorcore.rotated.overlap import Kind, get_overlap_formula
from anchorcore_backends import primitives
from anchorcore_backends.arrays import Array, copy_constant, get_namespace
from anchorcore_backends.compiler.bounds import bounded
from anchorcore_backends.compiler.formula import Column, Formula, Namespace, Row
from anchorcore_backends.dispatch import composite

_FULL_TURN = 6.2832  # 2 pi, rounded up as float32 may be


def anchors(upright: Anchors, angles: Sequence[float]) -> Anchors:
    """Turn each axis-aligned anchor about its center by each of the `angles`.

    Args:
        upright: The result of any function in `anchorcore.anchors`.
        angles: In radians, from -2 pi to 2 pi. ``[0]`` keeps the anchors as they are.

    Returns:
        `Anchors` with ``(N * len(angles), 5)`` boxes, in the library and on the device of
        `upright`. They are ordered by level, row, column, shape, then angle.

    Examples:
        >>> ac.rotated.anchors(ac.anchors.points((8, 16), [8]), [0, 0.5]).boxes
        array([[ 4. ,  4. ,  8. ,  8. ,  0. ],
               [ 4. ,  4. ,  8. ,  8. ,  0.5],
               [12. ,  4. ,  8. ,  8. ,  0. ],
               [12. ,  4. ,  8. ,  8. ,  0.5]], dtype=float32)
    """
    if not isinstance(upright, Anchors):
        raise TypeError(f"upright must be Anchors, got {type(upright).__name__}")
    if not (count := check.get_length(angles)):
        raise ValueError(f"angles must be a list of at least one angle, got {angles!r:.60}")
    angle_rows = [
        [check.validate_number("angles (radians)", x, -_FULL_TURN, _FULL_TURN)] for x in angles
    ]
    boxes = from_xyxy(check.validate_unbatched_rows("upright", upright.boxes))
    return Anchors(
        *_repeat_by_angle(boxes, upright.centers, upright.strides, angles=angle_rows),
        tuple(
            dataclasses.replace(level, start=level.start * count, per_cell=level.per_cell * count)
            for level in upright.levels
        ),
    )


@composite
def _repeat_by_angle(
    boxes: Array, centers: Array, strides: Array, *, angles: list[list[float]]
) -> tuple[Array, Array, Array]:
    xp, count = get_namespace(boxes), len(angles)
    rotated = primitives.join_rows(boxes[:, None, :4], copy_constant(angles, boxes))
    rotated = xp.reshape(rotated, (boxes.shape[0] * count, 5))
    return rotated, xp.repeat(centers, count, axis=0), xp.repeat(strides, count, axis=0)


def max_iou(
    anchors: Anchors | Array,
    boxes: Array | Sequence[Array],
    *,
    valid: Array | None = None,
    ignore: Array | Sequence[Array] | None = None,
    positive: float = 0.5,
    negative: float = 0.4,
    rescue: Rescue = "object",
    min_iou: float = 0.0,
    kind: Kind = "iou",
) -> Match:
    """Run `anchorcore.assign.max_iou` on rotated boxes, with the overlap that `kind` names.

    Anchors, objects and the crowd regions of `ignore` all have five columns. Nothing matches at
    overlap 0, and ties go to the lower index.

    Examples:
        >>> anchors = [[0, 0, 40, 8, -0.8], [0, 0, 40, 8, 0], [0, 0, 40, 8, 0.8]]
        >>> ac.rotated.max_iou(anchors, [[1, 0, 36, 9, 0.7]]).index
        array([-1, -1,  0])
    """
    overlap, (objects, rows) = get_overlap_formula(kind), prepare_anchors(anchors, boxes, valid, 5)
    crowd = compute_crowd_share(rows, ignore, objects.boxes, formulas.iof)
    options = positive, negative, rescue, min_iou
    return assign_by_overlap(overlap, rows, get_anchor_grid(anchors), objects, crowd, *options)


def task_aligned(
    points: Anchors | Array,
    boxes: Array | Sequence[Array],
    labels: Array | Sequence[Array],
    pred_boxes: Array,
    pred_probs: Array,
    *,
    kind: Literal["probiou", "iou"] = "probiou",
    valid: Array | None = None,
    ignore: Array | Sequence[Array] | None = None,
    top_k: int = 10,
    alpha: float = 0.5,
    beta: float = 6.0,
    min_size: float | None = None,
    max_positives: int | None = None,
    from_logits: bool = False,
) -> Match:
    """Run `anchorcore.assign.task_aligned` on rotated boxes, as YOLO's oriented models do.

    Objects, predictions and the crowd regions of `ignore` have five columns, and the points are
    the usual upright ones. The overlap that `kind` names replaces the CIoU. A point on an
    object's edge counts as inside.

    Examples:
        >>> points, probs = [[4, 4], [12, 12], [12, 4]], [[0.9], [0.4], [0.9]]
        >>> boxes = [[8, 8, 16, 4, np.pi / 4]]
        >>> match = ac.rotated.task_aligned(points, boxes, [0], boxes * 3, probs, min_size=0)
        >>> match.index, match.quality.round(2)
        (array([ 0,  0, -1]), array([1.  , 0.67, 0.  ]))
    """
    return assign_by_alignment(
        check.get_option("kind", kind, _ALIGNMENT_FORMULAS)[bool(from_logits)],
        points,
        boxes,
        labels,
        pred_boxes,
        pred_probs,
        valid=valid,
        ignore=ignore,
        top_k=top_k,
        alpha=alpha,
        beta=beta,
        min_size=min_size,
        max_positives=max_positives,
        width=5,
        share=_compute_cell_share if isinstance(points, Anchors) else _compute_point_share,
    )


def _contains_point(xp: Namespace, box: Row, point: Row) -> Column:
    x, y, width, height, _ = box
    along, across = formulas.into_frame((point[0] - x, point[1] - y), formulas.heading(xp, box))
    return (2 * xp.abs(along) <= width) & (2 * xp.abs(across) <= height) & (width * height > 0)


def _get_bounds(xp: Namespace, box: Row) -> Row:
    """Return the enclosure, widened by more than `_contains_point` can be off through rounding."""
    x, y, width, height, angle = box
    margin = (xp.abs(width) + xp.abs(height)) * 1e-5
    return formulas.enclosure(xp, (x, y, width + margin, height + margin, angle))


def _describe_object(xp: Namespace, box: Row, min_size: Column) -> Row:
    """Return the bounds and the sides of the box grown to `min_size`, and then the box."""
    x, y, width, height, angle = box
    sides = xp.maximum(width, min_size), xp.maximum(height, min_size)
    return *_get_bounds(xp, (x, y, *sides, angle)), *sides, *box


def _is_in_grown_box(xp: Namespace, point: Row, column: Row) -> Column:
    *_, grown_width, grown_height, x, y, _width, _height, angle = column
    return _contains_point(xp, (x, y, grown_width, grown_height, angle), point)


def _compute_overlap(overlap: Formula, xp: Namespace, pred: Row, column: Row) -> Column:
    return overlap(xp, pred, column[-len(pred) :])


_ALIGNMENT_FORMULAS = {
    name: create_formulas(
        _describe_object,
        functools.partial(_compute_overlap, formulas.OVERLAPS[name]),
        _is_in_grown_box,
    )
    for name in ("probiou", "iou")
}


@bounded(get_point_bounds, _get_bounds)
def _compute_point_share(xp: Namespace, row: Row, region: Row) -> Column:
    return xp.astype(_contains_point(xp, region, row), row[0].dtype)


@bounded(corners, _get_bounds)
def _compute_cell_share(xp: Namespace, cell: Row, region: Row) -> Column:
    return formulas.iof(xp, (*center_and_size(cell), 0 * cell[0]), region)
