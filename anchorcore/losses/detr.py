"""DETR's set prediction loss, for all decoder layers in one call."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from anchorcore import _checks as check
from anchorcore import formulas
from anchorcore.assign.hungarian_assigner import MatchingCost, match_queries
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
from anchorcore.boxes import Format
from anchorcore.losses.class_loss import compute_class_loss
from anchorcore.losses.inputs import compute_scale, is_broadcastable
from anchorcore_backends import primitives
from anchorcore_backends.arrays import (
    Array,
    as_float_operands,
    as_floats_like,
    as_integers,
    cache_constant_result,
    full,
    get_cached_constant,
    get_namespace,
    is_array,
    is_half,
    stop_gradient,
    to_numpy,
)
from anchorcore_backends.compiler.formula import Column, Namespace, Row, Table
from anchorcore_backends.dispatch import can_read_values

type DetrClassLoss = Literal["softmax", "focal", "varifocal"]

#: The matching costs of DETR, Deformable DETR and RT-DETR.
_DEFAULT_COSTS = {
    "softmax": MatchingCost("softmax"),
    "focal": MatchingCost("focal", class_weight=2.0),
    "varifocal": MatchingCost("focal", class_weight=2.0),
}


class DetrLoss(NamedTuple):
    """The terms of each decoder layer: normalized, and not weighted."""

    classification: Array
    """``(L,)``."""
    l1: Array
    """``(L,)``: the L1 distance between matched ``(cx, cy, w, h)``."""
    giou: Array
    """``(L,)``: 1 less the GIoU of matched boxes."""
    match: Match
    """``(L, B, Q)``: each query's object, for further terms such as masks."""


def compute_detr_loss(
    pred_boxes: Array,
    pred_logits: Array,
    boxes: Array | Sequence[Array],
    labels: Array | Sequence[Array],
    *,
    class_loss: DetrClassLoss,
    valid: Array | None = None,
    normalizer: Array | float | None = None,
    box_format: Format = "xyxy",
    alpha: float | None = None,
    gamma: float | None = None,
    background_weight: float | None = None,
    matching_cost: MatchingCost | None = None,
    matched_index: Array | None = None,
    keep_empty: bool = False,
) -> DetrLoss:
    """Match each layer's queries with the objects, and return each layer's terms, with gradients.

    - ``"softmax"`` (DETR): cross-entropy whose last class is the background, as a weighted mean
      over the queries.
    - ``"focal"`` (Deformable and Conditional DETR): the sigmoid focal loss.
    - ``"varifocal"`` (RT-DETR): the target is the matched box's IoU. Neither it nor the weight of
      the negatives has a gradient.

    The other terms are sums over the batch divided by `normalizer`. With no objects the box terms
    are 0, with zero gradients. A prediction that is not finite makes its layer's loss NaN.

    Args:
        pred_boxes: ``(L, B, Q, 4)``, normalized. Any axes before B, or none, are the result's.
        pred_logits: ``(L, B, Q, C)``, in any memory layout.
        boxes: ``(B, G, 4)`` normalized objects, or a list with the ``(G, 4)`` of each image.
        labels: ``(B, G)``, or a list. Negative labels mark padding.
        class_loss: One of the three above.
        valid: ``(B, G)``: false for padding.
        normalizer: One number, by default the count of objects; below 1 it counts as 1. In
            distributed training, pass the mean count of all processes.
        box_format: The format of `pred_boxes` and `boxes`. DETR's own is ``"cxcywh"``. Inverted
            corners in `boxes` are an error, since they usually mean that this is wrong.
        alpha: By default 0.25 for ``"focal"`` and 0.75 for ``"varifocal"``.
        gamma: For those two, by default 2.
        background_weight: For ``"softmax"``: the weight of unmatched queries, by default 0.1.
        matching_cost: By default, that of the detector named for `class_loss`.
        matched_index: ``(B, Q)`` or ``(Q,)``: each query's object or -1, in place of matching, as
            for denoising queries. A query whose object is padding is unmatched.
        keep_empty: Treat boxes of zero width or height as objects, as transformers does.

    Examples:
        >>> pred_boxes = [[[[0.5, 0.5, 0.2, 0.4], [0.1, 0.1, 0.1, 0.1]]]]
        >>> loss = ac.losses.compute_detr_loss(
        ...     pred_boxes, np.zeros((1, 1, 2, 3)), [[[0.5, 0.5, 0.2, 0.2]]], [[1]],
        ...     class_loss="focal", box_format="cxcywh",
        ... )
        >>> loss.l1, loss.giou
        (array([0.2]), array([0.5]))
    """
    default_cost = check.get_option("class_loss", class_loss, _DEFAULT_COSTS)
    is_softmax = class_loss == "softmax"
    if background_weight is not None and not is_softmax:
        raise ValueError(f"background_weight requires class_loss 'softmax', got {class_loss!r}")
    if is_softmax and (alpha is not None or gamma is not None):
        raise ValueError("alpha and gamma require class_loss 'focal' or 'varifocal', got 'softmax'")
    if not isinstance(matching_cost, MatchingCost | None):
        raise TypeError(f"matching_cost must be a MatchingCost, got {matching_cost!r:.60}")
    pred_boxes, pred_logits = as_float_operands(pred_boxes=pred_boxes, pred_logits=pred_logits)
    xp = get_namespace(pred_boxes)
    like = full((0,), 0, pred_boxes, xp.float32) if is_half(pred_boxes) else pred_boxes
    inputs = prepare_query_inputs(
        pred_boxes,
        pred_logits,
        boxes,
        labels,
        valid,
        ObjectRules(box_format, keep_empty, is_normalized=True),
        reserved_class_count=int(is_softmax),
        like=like,
    )
    if inputs.boxes.ndim != 3:
        raise ValueError(f"boxes must have shape (B, G, 4), got {tuple(inputs.boxes.shape)}")
    if matched_index is None:
        match = match_queries(inputs, matching_cost or default_cost)
    else:
        validate_query_values(inputs)
        index = _prepare_matched_index(matched_index, inputs)
        match = create_query_match(inputs, compute_match_fields(inputs, index, 0.0))
    normalizer = _prepare_normalizer(normalizer, inputs, like)

    background_weight = check.validate_non_negative(
        "background_weight", 0.1 if background_weight is None else background_weight
    )
    values = [match.index, match.quality, Table(inputs.boxes, 2), normalizer, background_weight]
    sums = primitives.map_reduce(_BoxTerms(inputs.rules), pred_boxes, values=values, axis_count=2)
    if is_softmax:
        background = pred_logits.shape[-1] - 1
        weights = get_cached_constant(_create_class_weights(background, background_weight), like)
        options: dict[str, Any] = {"background": background, "class_weights": weights}
    else:
        options = {"alpha": alpha, "gamma": gamma, "normalizer": normalizer}
        if class_loss == "varifocal":
            options |= {"quality": match.quality, "detach_modulation": True}
    image_losses = compute_class_loss(
        pred_logits, match, inputs.labels, kind=class_loss, reduction="image", **options
    )
    classification = xp.sum(image_losses, axis=-1)
    if is_softmax:
        classification = primitives.map_rows(
            _divide_by_weight, values=[classification, sums["weight"]]
        )
    return DetrLoss(classification, sums["l1"], sums["giou"], match)


def _prepare_matched_index(matched_index: Array, inputs: QueryInputs) -> Array:
    index, shape = (
        as_integers("matched_index", matched_index, inputs.boxes),
        inputs.pred_boxes.shape,
    )
    if not is_broadcastable(index.shape, shape[:-1]) or index.shape[-1:] != shape[-2:-1]:
        check.validate_shape("matched_index", index, shape[-3:-1], "one per query")
    if can_read_values(index):
        object_count = inputs.boxes.shape[-2]
        if (largest := to_numpy(index).max(initial=-1)) >= object_count:
            raise ValueError(
                f"matched_index must be below the object count, {object_count}, got {largest}"
            )
    return index


def _prepare_normalizer(normalizer: Array | float | None, inputs: QueryInputs, like: Array) -> Any:
    if normalizer is None:
        formula = _CountObjects(inputs.rules)
        return primitives.map_reduce(formula, inputs.boxes, values=inputs.object_values)
    if not is_array(normalizer):
        return check.validate_non_negative("normalizer", normalizer)
    count = stop_gradient(as_floats_like("normalizer", normalizer, like))
    if math.prod(count.shape) != 1:
        raise ValueError(f"normalizer must be one number, got shape {tuple(count.shape)}")
    return get_namespace(like).reshape(count, ())


@cache_constant_result
def _create_class_weights(background: int, background_weight: float) -> Array:
    return np.array([*[1.0] * background, background_weight])


@dataclasses.dataclass(frozen=True)
class _CountObjects:
    rules: ObjectRules

    def __call__(self, xp: Namespace, box: Row, *values: Column) -> Column:
        return xp.astype(self.rules.classify_object(xp, box, *values)["is_usable"], box[0].dtype)


@dataclasses.dataclass(frozen=True)
class _BoxTerms:
    """One query's normalized box terms, and its weight in the softmax loss."""

    rules: ObjectRules

    def __call__(self, xp: Namespace, pred: Row, *values: Any) -> dict[str, Column]:
        index, quality, boxes, normalizer, background_weight = values
        is_matched = xp.astype(index >= 0, quality.dtype)
        l1_x, l1_y, giou = compute_box_distances(xp, self.rules, boxes.get_row(index), pred)
        # A NaN factor reaches the gradient too, which is what a gradient scaler tests.
        scale = compute_scale(xp, xp.where(xp.isfinite(quality), is_matched, math.nan), normalizer)
        weight = is_matched + (1 - is_matched) * background_weight
        return {"l1": (l1_x + l1_y) * scale, "giou": (1 - giou) * scale, "weight": weight}


def _divide_by_weight(xp: Namespace, total: Column, weight: Column) -> Column:
    return total / formulas.divisor(xp, weight)
