"""One prediction for each object, at the minimum total cost: DETR and its descendants."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from anchorcore import _checks as check
from anchorcore.assign.inputs import as_object_sets, find_crowd_anchors, pad_image_list
from anchorcore.assign.match import Match
from anchorcore.assign.queries import (
    ObjectRules,
    QueryInputs,
    compute_box_distances,
    compute_match_fields,
    create_query_match,
    prepare_query_inputs,
    validate_query_values,
)
from anchorcore.boxes import Format, ImageSize, as_image_sizes, convert, is_single_size
from anchorcore_backends import primitives
from anchorcore_backends.arrays import (
    Array,
    as_floats_like,
    stop_gradient,
    widen_half,
)
from anchorcore_backends.compiler.formula import Column, Namespace, Range, Row, Table
from anchorcore_backends.dispatch import planned_composite

type ClassCost = Literal["softmax", "focal"]

#: Gives query 0 to an invalid object, where `compute_match_fields` finds it with no reduction.
_INVALID_OBJECT_COST = -1e30
#: The exponential of a logit up to this is finite in float32.
_MAX_LOGIT = 80.0
#: Adds the axis of the queries after that of the objects, or before it.
_OBJECTS_FIRST, _OBJECTS_LAST = (..., None), (..., None, slice(None))


class MatchingCost(NamedTuple):
    """The terms of the cost of pairing a query with an object. See `ac.assign.hungarian`.

    Examples:
        >>> ac.assign.MatchingCost("focal", class_weight=2).l1_weight
        5.0
    """

    class_cost: ClassCost
    class_weight: float = 1.0
    l1_weight: float = 5.0
    giou_weight: float = 2.0
    focal_alpha: float = 0.25
    focal_gamma: float = 2.0
    focal_epsilon: float = 1e-12
    """Added to the probabilities in the focal cost's logarithms."""


def hungarian(
    boxes: Array | Sequence[Array],
    labels: Array | Sequence[Array],
    pred_boxes: Array,
    pred_logits: Array,
    *,
    image_size: ImageSize,
    class_cost: ClassCost,
    valid: Array | None = None,
    ignore: Array | Sequence[Array] | None = None,
    class_weight: float = 1.0,
    l1_weight: float = 5.0,
    giou_weight: float = 2.0,
    focal_alpha: float = 0.25,
    focal_gamma: float = 2.0,
    box_format: Format = "xyxy",
    extra_cost: Array | None = None,
) -> Match:
    """Pair objects and predictions one to one, at the minimum total cost.

    The predictions may have more leading axes than the objects, such as decoder layers and query
    groups. Each set of Q predictions is matched separately by `solve_linear_assignment`, all in one
    call. If the objects outnumber the predictions, some stay unmatched.

    The predictions, as corners, are the match's anchors. ``Match.quality`` is a matched one's IoU,
    else 0. A prediction whose box or class cost is not finite is never matched, and has NaN there.

    Args:
        boxes: ``(..., G, 4)`` objects, or a list with the ``(G, 4)`` objects of each image.
        labels: ``(..., G)`` integers below C, or a list. Negative labels mark padding.
        pred_boxes: ``(..., Q, 4)``, in the unit of `boxes`.
        pred_logits: ``(..., Q, C)``. With ``"softmax"``, C includes the background class.
        image_size: ``(height, width)``, or a row for each image; 1 for normalized boxes.
        class_cost: ``"softmax"``: minus the class's probability (DETR). ``"focal"``: the focal loss
            of its sigmoid for target 1, less that for target 0 (Deformable DETR and later).
        valid: ``(..., G)``: false for padding.
        ignore: Crowd regions, as in `max_iou`. Unmatched predictions mostly inside one are ignored.
        class_weight: The weight of the class cost.
        l1_weight: The weight of the L1 distance between normalized ``(cx, cy, w, h)``.
        giou_weight: The weight of minus the GIoU.
        focal_alpha: The focal cost's weight of target 1.
        focal_gamma: The focal cost's exponent.
        box_format: The format of `boxes`, `pred_boxes` and `ignore`.
        extra_cost: ``(..., G, Q)``, added to the cost, as for masks. Infinity forbids a pair.

    Examples:
        >>> predicted, logits = [[5, 5, 9, 9], [0, 0, 4, 5], [0, 0, 9, 9]], np.zeros((3, 2))
        >>> ac.assign.hungarian(
        ...     [[0, 0, 4, 4], [6, 6, 9, 9]], [0, 1], predicted, logits,
        ...     image_size=10, class_cost="focal",
        ... ).index
        array([ 1,  0, -1])
    """
    rules = ObjectRules(box_format)
    inputs = prepare_query_inputs(pred_boxes, pred_logits, boxes, labels, valid, rules)
    cost = MatchingCost(class_cost, class_weight, l1_weight, giou_weight, focal_alpha, focal_gamma)
    size = _prepare_image_size(image_size, inputs)
    if extra_cost is not None:
        extra_cost = _prepare_extra_cost(extra_cost, inputs)
    match = match_queries(inputs, cost, size, extra_cost)
    if ignore is None:
        return match
    regions = as_floats_like("ignore", pad_image_list("ignore", ignore, math.nan, 4), match.anchors)
    regions = as_object_sets("ignore", regions, 4)
    if box_format != "xyxy":
        regions = convert(regions, box_format, "xyxy")
    crowd = find_crowd_anchors(match.anchors, regions, widen_half(inputs.boxes))
    return match if crowd is None else dataclasses.replace(match, ignored=crowd & ~match.positive)


def match_queries(
    inputs: QueryInputs,
    cost: MatchingCost,
    image_size: Sequence[Any] = (1.0, 1.0),
    extra_cost: Array | None = None,
) -> Match:
    """Do `hungarian` on prepared inputs, in four launches. `image_size` is two operands."""
    *arrays, label_limit, rules = inputs
    arrays += [*image_size, extra_cost]
    fields = _match_arrays(*arrays, label_limit=label_limit, rules=rules, cost=_validate_cost(cost))
    return create_query_match(inputs, fields)


@planned_composite
def _match_arrays(
    *arrays: Any, label_limit: int, rules: ObjectRules, cost: MatchingCost
) -> dict[str, Array]:
    """Take the arrays of `QueryInputs`, then the height, the width and the extra cost."""
    pred_boxes, pred_logits, boxes, labels, valid, height, width, extra_cost = arrays
    inputs = QueryInputs(pred_boxes, pred_logits, boxes, labels, valid, label_limit, rules)
    validate_query_values(inputs)
    logits = Table(pred_logits, 2, loop_axes=2)
    query_count = pred_boxes.shape[-2]
    # Each query's `signal` is not finite if a logit that its class costs read is not.
    if cost.class_cost == "softmax":
        signal = primitives.log_sum_exp(pred_logits)
    else:
        box, *values = inputs.expand_objects(_OBJECTS_LAST)
        values += [logits, Range(query_count, axis=-2)]
        signal = primitives.map_reduce(_FlagLogits(inputs.rules), box, values=values, axis_count=1)
    box, *values = inputs.expand_objects(_OBJECTS_FIRST)
    values += [logits, Range(query_count), signal[..., None, :], height, width]
    values += [0.0 if extra_cost is None else extra_cost, *cost[1:]]
    formula = _PairCost(inputs.rules, cost.class_cost, cost.focal_gamma == 2)
    matrix = primitives.map_rows(formula, box, pred_boxes[..., None, :, :], values=values)
    return compute_match_fields(inputs, primitives.solve_assignment(matrix).row_of_column, signal)


@dataclasses.dataclass(frozen=True)
class _PairCost:
    """The cost of an object and a query, which is not finite if the pair is forbidden."""

    rules: ObjectRules
    class_cost: ClassCost
    is_squared: bool  # the focal exponent is 2

    def __call__(self, xp: Namespace, box: Row, pred: Row, *values: Any) -> Column:
        label, valid, label_limit, logits, query, signal, height, width, *rest = values
        extra_cost, class_weight, l1_weight, giou_weight, *focal = rest
        if self.class_cost == "softmax":
            class_cost = -xp.exp(logits[query, label] - signal)
        else:
            logit = logits[query, label]
            class_cost = _compute_focal_cost(xp, logit, *focal, is_squared=self.is_squared)
        l1_x, l1_y, giou = compute_box_distances(xp, self.rules, box, pred)
        l1_cost = l1_x * (l1_weight / width) + l1_y * (l1_weight / height)
        cost = class_weight * class_cost + l1_cost - giou_weight * giou + extra_cost
        status = self.rules.classify_object(xp, box, label, valid, label_limit)
        cost = xp.where(status["is_usable"], cost + 0 * signal, math.inf)
        return xp.where(status["is_invalid"] & (query == 0), _INVALID_OBJECT_COST, cost)


def _compute_focal_cost(
    xp: Namespace, logit: Column, alpha: Column, gamma: Column, epsilon: Column, *, is_squared: bool
) -> Column:
    odds = xp.exp(xp.minimum(logit, _MAX_LOGIT))
    negative = 1 / (1 + odds)
    positive = odds * negative
    log_positive, log_negative = xp.log(positive + epsilon), xp.log(negative + epsilon)
    if is_squared:
        positive, negative = positive * positive, negative * negative
    else:
        positive, negative = xp.exp(gamma * log_positive), xp.exp(gamma * log_negative)
    return (1 - alpha) * positive * log_negative - alpha * negative * log_positive


@dataclasses.dataclass(frozen=True)
class _FlagLogits:
    """NaN where a query's logit at an object's label is not finite, and 0 elsewhere."""

    rules: ObjectRules

    def __call__(self, xp: Namespace, box: Row, *values: Any) -> Column:
        label, valid, label_limit, logits, query = values
        is_usable = self.rules.classify_object(xp, box, label, valid, label_limit)["is_usable"]
        return 0 * logits[query, xp.where(is_usable, label, -1)]


def _validate_cost(cost: MatchingCost) -> MatchingCost:
    """Return `cost` with Python floats."""
    check.get_option("class_cost", cost.class_cost, {"softmax": None, "focal": None})
    numbers = [
        check.validate_number(name, value, 0, 1 if name == "focal_alpha" else 1e30)
        for name, value in zip(MatchingCost._fields[1:], cost[1:], strict=True)
    ]
    return MatchingCost(cost.class_cost, *numbers)


def _prepare_image_size(image_size: ImageSize, inputs: QueryInputs) -> Sequence[Any]:
    """Return the height and the width, as numbers or as ``(..., 1, 1)`` arrays."""
    if is_single_size(image_size):
        return check.validate_size("image_size", image_size)
    sizes = as_image_sizes(image_size, widen_half(inputs.boxes))
    if sizes.ndim > 1:
        check.validate_shape(
            "image_size", sizes, (*inputs.boxes.shape[:-2], 2), "a row for each image"
        )
    return sizes[..., 0, None, None], sizes[..., 1, None, None]


def _prepare_extra_cost(extra_cost: Array, inputs: QueryInputs) -> Array:
    extra_cost = stop_gradient(as_floats_like("extra_cost", extra_cost, widen_half(inputs.boxes)))
    *batch_shape, query_count, _ = inputs.pred_boxes.shape
    expected = *batch_shape, inputs.boxes.shape[-2], query_count
    if tuple(extra_cost.shape) != expected[-max(extra_cost.ndim, 2) :]:
        check.validate_shape("extra_cost", extra_cost, expected, "objects by predictions")
    return extra_cost
