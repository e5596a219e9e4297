"""The loss of YOLOv8 to YOLO26, upright and oriented: assignment and all terms in one call."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from anchorcore import _checks as check
from anchorcore import assign, formulas, rotated
from anchorcore.anchors.grid import Anchors, Level
from anchorcore.assign.inputs import (
    as_object_sets,
    pad_image_list,
    require_levels,
    validate_list_lengths,
)
from anchorcore.coders.distance import compute_distribution, decode_distances, encode_distances
from anchorcore.losses.class_loss import BCE_LOSS, compute_anchor_targets, sum_class_loss
from anchorcore.losses.distributions import (
    MAX_LOSS_BINS,
    SIDE_COUNT,
    attach_gradient,
    compute_side_entropy,
    split_sides,
    sum_columns,
)
from anchorcore.losses.inputs import compute_scale, prepare_constant
from anchorcore.rotated.distance import decode_rotated_distances, encode_rotated_distances
from anchorcore_backends import primitives
from anchorcore_backends.arrays import (
    Array,
    as_float_operands,
    as_floats_like,
    as_integers,
    as_mask,
    full,
    get_namespace,
    stop_gradient,
)
from anchorcore_backends.compiler.formula import Column, Namespace, Range, Row, Table
from anchorcore_backends.dispatch import planned_composite

#: Added to a Gaussian's variances in ProbIoU, in squared strides. It bounds thin boxes' gradients.
_VARIANCE_FLOOR = 0.01
#: The angle loss falls to 1/e where the logarithm of an object's aspect ratio is this.
_ASPECT_SCALE = 3.0


class YoloLoss(NamedTuple):
    """The terms of the YOLO loss, before gains, over the sum of the soft targets or at least 1."""

    box: Array
    """``()``: 1 - CIoU, or 1 - ProbIoU if oriented, weighted by the soft target."""
    classification: Array
    """``()``: the binary cross-entropy of all class logits."""
    distribution: Array
    """``()``: the DFL; with one bin, the L1 error of the distances as fractions of the image."""
    angle: Array | None = None
    """``()`` if oriented: ``sin(2 * error) ** 2``, weighted toward square objects."""


def compute_yolo_loss(
    box_logits: Array,
    class_logits: Array,
    points: Anchors,
    boxes: Array | Sequence[Array],
    labels: Array | Sequence[Array],
    *,
    angles: Array | None = None,
    valid: Array | None = None,
    ignore: Array | Sequence[Array] | None = None,
    top_k: int = 10,
    max_positives: int | None = None,
    alpha: float = 0.5,
    beta: float = 6.0,
    min_size: float | None = None,
    class_weights: Array | None = None,
) -> YoloLoss:
    """Assign objects to points with `assign.task_aligned`, and return each term with gradients.

    With no objects the box terms are 0, with zero gradients. A prediction that is not finite gives
    a NaN loss and gradient. With more than one bin, the terms have first derivatives only.

    Args:
        box_logits: ``(B, P, 4 * bins)``, in any memory layout, with each side's bins adjacent.
            With one bin, as in YOLO26, these are the distances in strides. At most 64 bins.
        class_logits: ``(B, P, C)``, in any memory layout.
        points: The P points, from `anchors.points`. The first level's grid gives the image size.
        boxes: ``(B, G, 4)`` corners in pixels, or a list with each image's; rotated with `angles`.
        labels: ``(B, G)``, or a list. Negative labels are padding.
        angles: ``(B, P)`` predicted angles in radians, for an oriented model.
        valid: ``(B, G)``: false for padding.
        ignore: Crowd regions, as in `assign.max_iou`.
        top_k: As in `assign.task_aligned`. YOLO26's one-to-one head has 7.
        max_positives: The same. YOLO26's one-to-one head has 1.
        alpha: The same.
        beta: The same.
        min_size: The same.
        class_weights: ``(C,)``: multiplies each class's loss, negatives included.

    Examples:
        >>> points = ac.anchors.points((32, 32), [16])
        >>> distances, logits = np.ones((1, 4, 4)), np.zeros((1, 4, 3))
        >>> loss = ac.losses.compute_yolo_loss(distances, logits, points, [[[0, 0, 24, 24]]], [[2]])
        >>> [round(float(term), 2) for term in loss[:3]]
        [0.26, 8.32, 0.07]
    """
    require_levels("points", points)
    heads = {"box_logits": box_logits, "class_logits": class_logits}
    heads |= {} if angles is None else {"angles": angles}
    box_logits, class_logits, *angle_operand = as_float_operands(points.centers, **heads)
    _validate_heads(len(points), box_logits, class_logits, *angle_operand)
    xp = get_namespace(box_logits)
    dtype = xp.float64 if box_logits.dtype == xp.float64 else xp.float32
    like = full((0,), 0, box_logits, dtype) if points.centers.dtype != dtype else points.centers
    point_arrays = points.boxes, points.centers, points.strides
    cells, centers, strides = (as_floats_like("points", x, like) for x in point_arrays)
    validate_list_lengths(boxes, labels=labels, valid=valid)
    width = 4 if angles is None else 5
    boxes = _prepare_boxes("boxes", boxes, width, like)
    expected_shape = box_logits.shape[0], boxes.shape[-2], width
    check.validate_shape("boxes", boxes, expected_shape, "for the images of box_logits")
    labels = as_integers("labels", pad_image_list("labels", labels, -1), like)
    if valid is not None:
        valid = as_mask("valid", pad_image_list("valid", valid, False, convert=as_mask), like)
    if ignore is not None:
        ignore = _prepare_boxes("ignore", ignore, width, like)
    if class_weights is not None:
        shape = class_logits.shape[-1:]
        class_weights = prepare_constant(
            "class_weights", class_weights, like, shape, "one per class"
        )

    assignment = _assign_points(
        box_logits,
        class_logits,
        None if angles is None else angle_operand[0],
        cells,
        centers,
        strides,
        boxes,
        labels,
        valid,
        ignore,
        levels=points.levels,
        top_k=check.validate_count("top_k", top_k, 1),
        max_positives=check.validate_limit("max_positives", max_positives),
        alpha=check.validate_non_negative("alpha", alpha),
        beta=check.validate_non_negative("beta", beta),
        min_size=None if min_size is None else check.validate_non_negative("min_size", min_size),
    )
    index, quality, normalizer = (assignment[key] for key in ("index", "quality", "normalizer"))
    classification = sum_class_loss(BCE_LOSS, class_logits, assignment, class_weights, normalizer)
    if box_logits.shape[-1] == SIDE_COUNT:
        level = points.levels[0]
        image_size = [float(a * b) for a, b in zip(level.grid, level.stride, strict=True)]
        values = [index, quality, Table(boxes, 2), normalizer, *image_size, *angle_operand]
        terms = primitives.map_reduce(
            _compute_distance_terms, box_logits, centers, strides, values=values
        )
    else:
        rows = [x[..., None, :] for x in (assignment["distances"], centers, strides)]
        index, quality, *angle_operand = (x[..., None] for x in (index, quality, *angle_operand))
        values = [index, quality, Table(boxes, 2, loop_axes=2), normalizer, Range(SIDE_COUNT)]
        terms = primitives.map_reduce(
            _compute_side_terms, split_sides(box_logits), *rows, values=[*values, *angle_operand]
        )
    return YoloLoss(classification=classification, **terms)


def _prepare_boxes(name: str, boxes: Array | Sequence[Array], width: int, like: Array) -> Array:
    padded = as_floats_like(name, pad_image_list(name, boxes, math.nan, width), like)
    return as_object_sets(name, stop_gradient(padded), width)


@planned_composite
def _assign_points(
    box_logits: Array,
    class_logits: Array,
    angles: Array | None,
    cells: Array,
    centers: Array,
    strides: Array,
    boxes: Array,
    labels: Array,
    valid: Array | None,
    ignore: Array | None,
    *,
    levels: tuple[Level, ...],
    **options: Any,
) -> dict[str, Array]:
    """Do all that has no gradient: decode, assign, and find the class targets and normalizer."""
    angle_operand = [] if angles is None else [angles]
    decoded = primitives.map_rows(
        _decode_prediction, box_logits, centers, strides, values=angle_operand
    )
    match = (assign if angles is None else rotated).task_aligned(
        Anchors(cells, centers, strides, levels),
        boxes,
        labels,
        decoded.pop("boxes"),
        class_logits,
        from_logits=True,
        valid=valid,
        ignore=ignore,
        **options,
    )
    return {
        "index": match.index,
        "quality": match.quality,
        "normalizer": primitives.map_reduce(_get_value, values=[match.quality]),
        **compute_anchor_targets(
            match, match.quality, labels, match.quality, class_logits.shape[-1]
        ),
        **decoded,
    }


def _validate_heads(
    point_count: int, box_logits: Array, class_logits: Array, angles: Array | None = None
) -> None:
    shape = tuple(box_logits.shape)
    if len(shape) != 3 or shape[1] != point_count or shape[2] % 4 or shape[2] == 0:
        raise ValueError(
            f"box_logits must have shape (B, {point_count}, 4 * bins), a row per point, got {shape}"
        )
    if shape[2] > 4 * MAX_LOSS_BINS:
        raise ValueError(f"box_logits must have at most {MAX_LOSS_BINS} bins, got {shape[2] // 4}")
    if tuple(class_logits.shape[:-1]) != shape[:2] or class_logits.shape[-1] == 0:
        raise ValueError(
            f"class_logits must have shape ({shape[0]}, {point_count}, C) with C >= 1, "
            f"got {tuple(class_logits.shape)}"
        )
    if angles is not None:
        check.validate_shape("angles", angles, shape[:2], "one per point")


def _get_value(_: Namespace, value: Column) -> Column:
    return value


def _decode_box(xp: Namespace, distances: Row, frame: Row, angle: Row) -> Row:
    if not angle:
        return decode_distances(xp, distances, frame)
    # Raw distances can give negative sides. As a Gaussian, such a box equals its mirror image.
    x, y, width, height, _ = decode_rotated_distances(xp, (*distances, *angle), frame)
    return x, y, xp.abs(width), xp.abs(height), *angle


def _decode_prediction(
    xp: Namespace, logits: Row, center: Row, stride: Row, *angle: Column
) -> dict[str, Row]:
    if (bins := len(logits) // SIDE_COUNT) == 1:
        return {"boxes": _decode_box(xp, logits, (*center, *stride), angle)}
    sides = (logits[start : start + bins] for start in range(0, len(logits), bins))
    distances = tuple(compute_distribution(xp, side).mean for side in sides)
    return {"boxes": _decode_box(xp, distances, (*center, *stride), angle), "distances": distances}


def _compute_distance_terms(
    xp: Namespace, distances: Row, center: Row, stride: Row, *values: Any
) -> dict[str, Column]:
    """Return the box terms of one point that predicts its distances directly."""
    index, quality, objects, normalizer, image_height, image_width, *angle = values
    box = _subtract_center(objects.get_row(index), center)
    targets = _encode_box(xp, box, stride, -math.inf, math.inf)
    units = (stride[0] / image_width, stride[1] / image_height) * 2
    errors = [xp.abs(a - b) * unit for a, b, unit in zip(distances, targets, units, strict=False)]
    l1 = sum_columns(errors) / SIDE_COUNT
    scale = compute_scale(xp, quality, normalizer)
    return _compute_terms(xp, l1, distances, tuple(angle), box, stride, scale)


def _compute_side_terms(
    xp: Namespace, logits: Row, distances: Row, center: Row, stride: Row, *values: Any
) -> dict[str, Column]:
    """Return one side's share of the box terms of a point that predicts distributions."""
    index, quality, objects, normalizer, side, *angle = values
    box = _subtract_center(objects.get_row(index), center)
    targets = _encode_box(xp, box, stride, 0.0, len(logits) - 1.01)
    distribution = compute_distribution(xp, logits)
    entropy = compute_side_entropy(xp, logits, distribution, side, targets)
    distances = attach_gradient(xp, distances, side, distribution.mean)
    scale = compute_scale(xp, quality / SIDE_COUNT, normalizer)
    scale = xp.where(xp.isfinite(entropy), scale, math.nan)  # a logit of -inf decodes as usual
    return _compute_terms(xp, entropy, distances, tuple(angle), box, stride, scale)


def _compute_terms(
    xp: Namespace,
    distribution_loss: Column,
    distances: Row,
    angle: Row,
    box: Row,
    stride: Row,
    scale: Column,
) -> dict[str, Column]:
    """Add the overlap and angle terms, and multiply all by `scale`.

    Every term is finite for the empty box that a negative point reads, and its `scale` is 0.
    """
    pred_box = _decode_box(xp, distances, (0.0, 0.0, *stride), angle)
    terms = {"distribution": distribution_loss}
    if angle:
        widened = (_apply_variance_floor(xp, x, stride) for x in (pred_box, box))
        terms["box"] = 1 - rotated.formulas.probiou(xp, *widened)
        terms["angle"] = _compute_angle_loss(xp, angle[0], box)
    else:
        terms["box"] = 1 - formulas.ciou(xp, pred_box, box)
    return {name: term * scale for name, term in terms.items()}


def _encode_box(xp: Namespace, box: Row, stride: Row, low: float, high: float) -> Row:
    encode = encode_rotated_distances if len(box) == 5 else encode_distances
    return encode(xp, box, (0.0, 0.0, *stride), low, high)


def _subtract_center(box: Row, center: Row) -> Row:
    """Make a box relative to its point, so that float32 loses no digits far from the origin."""
    x, y = center
    if len(box) == 5:
        return box[0] - x, box[1] - y, *box[2:]
    x1, y1, x2, y2 = box
    return x1 - x, y1 - y, x2 - x, y2 - y


def _apply_variance_floor(xp: Namespace, box: Row, stride: Row) -> Row:
    """Lengthen the sides, whose variance is their square over 12, by `_VARIANCE_FLOOR`."""
    x, y, width, height, angle = box
    addend = 12 * _VARIANCE_FLOOR * stride[0] * stride[1]
    return x, y, xp.sqrt(width * width + addend), xp.sqrt(height * height + addend), angle


def _compute_angle_loss(xp: Namespace, pred_angle: Column, box: Row) -> Column:
    """Penalize the angle where ProbIoU cannot: a square's Gaussian is the same at every angle."""
    _, _, width, height, angle = box
    log_aspect = xp.log(formulas.divisor(xp, width) / formulas.divisor(xp, height))
    return xp.sin(2 * (pred_angle - angle)) ** 2 * xp.exp(-((log_aspect / _ASPECT_SCALE) ** 2))
