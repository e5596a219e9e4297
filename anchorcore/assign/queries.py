"""The inputs of set prediction, shared by `hungarian` and the DETR loss, and their `Match`.

Padding, box formats and invalid objects are handled inside formulas, so they cost no GPU launch.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from anchorcore import _checks as check
from anchorcore import formulas
from anchorcore.assign.inputs import (
    as_flags,
    as_object_sets,
    pad_image_list,
    prepare_labels,
    validate_list_lengths,
)
from anchorcore.assign.match import Match
from anchorcore.assign.validation import validate_flags
from anchorcore.boxes import CONVERSIONS, FORMATS, Format
from anchorcore_backends import primitives
from anchorcore_backends.arrays import (
    Array,
    as_float_operands,
    as_floats_like,
    is_half,
    stop_gradient,
    to_numpy,
    unwrap_boxes,
    widen_half,
)
from anchorcore_backends.compiler.formula import Column, Namespace, Row, Table, all_finite
from anchorcore_backends.dispatch import can_read_values

#: A normalized coordinate is never this large, and boxes in pixels almost always have one that is.
MAX_NORMALIZED = 4.0
#: Boxes count as normalized, or as pixels, if their largest coordinate is beyond these bounds.
_MAX_NORMALIZED_EXTENT, _MIN_PIXEL_EXTENT = 1.5, 32.0


@dataclasses.dataclass(frozen=True)
class ObjectRules:
    """How formulas read boxes, and which objects are padding or invalid."""

    box_format: Format
    keep_empty: bool = False  # boxes without area are objects, and malformed boxes are invalid
    is_normalized: bool = False  # inverted corners and values above `MAX_NORMALIZED` are invalid

    def convert(self, xp: Namespace, box: Row, box_format: Format) -> Row:
        """Return the columns of `box` in `box_format`."""
        return tuple(CONVERSIONS[self.box_format, box_format](xp, box))

    def classify_object(
        self, xp: Namespace, box: Row, label: Column, valid: Column, label_limit: Column
    ) -> dict[str, Column]:
        """Tell whether an object ``is_usable`` or ``is_invalid``. Padding is neither."""
        *_, width, height = self.convert(xp, box, "xywh")
        valid, is_finite = xp.astype(valid, box[0].dtype), all_finite(xp, box)
        is_object, is_invalid = (valid != 0) & (label >= 0), label >= label_limit
        if self.keep_empty:
            is_invalid = is_invalid | ~(is_finite & (width >= 0) & (height >= 0))
        elif self.is_normalized and self.box_format in ("xyxy", "yxyx"):
            # DETR's (cx, cy, w, h), read as corners, are mostly inverted.
            is_inverted = (width < 0) | (height < 0)
            is_object = is_object & is_finite & (((width > 0) & (height > 0)) | is_inverted)
            is_invalid = is_invalid | is_inverted
        else:
            is_object = is_object & is_finite & (width > 0) & (height > 0)
        for coordinate in box if self.is_normalized else ():
            is_invalid = is_invalid | (coordinate > MAX_NORMALIZED)
        is_invalid = (is_object & is_invalid) | ((valid != 0) & (valid != 1))
        return {"is_usable": is_object & ~is_invalid, "is_invalid": is_invalid}


@dataclasses.dataclass(frozen=True)
class ClassifyObjects:
    """`ObjectRules.classify_object` as a formula that equal rules share."""

    rules: ObjectRules

    def __call__(self, xp: Namespace, box: Row, *values: Column) -> dict[str, Column]:
        """Take the `QueryInputs.object_values`."""
        return self.rules.classify_object(xp, box, *values)


class QueryInputs(NamedTuple):
    """Predictions and padded objects in one library, without gradients."""

    pred_boxes: Array  # (..., Q, 4), perhaps with more leading axes than the objects
    pred_logits: Array  # (..., Q, C)
    boxes: Array  # (..., G, 4)
    labels: Array  # (..., G)
    valid: Array | None  # (..., G), booleans or floats
    label_limit: int
    rules: ObjectRules

    @property
    def object_values(self) -> list[Any]:
        """The operands that follow the box in `ObjectRules.classify_object`."""
        return [self.labels, 1 if self.valid is None else self.valid, self.label_limit]

    def expand_objects(self, index: tuple[Any, ...]) -> list[Any]:
        """Return the boxes and the `object_values`, with `index` adding an axis beside G."""
        values = [x if type(x) is int else x[index] for x in self.object_values]
        return [self.boxes[(*index, slice(None))], *values]


def prepare_query_inputs(
    pred_boxes: Array,
    pred_logits: Array,
    boxes: Array | Sequence[Array],
    labels: Array | Sequence[Array],
    valid: Array | None,
    rules: ObjectRules,
    *,
    reserved_class_count: int = 0,
    like: Array | None = None,
) -> QueryInputs:
    """Convert the arguments, and validate their shapes.

    No object may have one of the last `reserved_class_count` labels. With `like`, the objects take
    its dtype, and so do not widen the predictions.
    """
    check.get_option("box_format", rules.box_format, FORMATS)
    validate_list_lengths(boxes, labels=labels, valid=valid)
    if isinstance(boxes, list | tuple):
        boxes = [unwrap_boxes(f"boxes[{i}]", x, rules.box_format) for i, x in enumerate(boxes)]
    boxes = pad_image_list("boxes", unwrap_boxes("boxes", boxes, rules.box_format), math.nan, 4)
    if like is not None:
        boxes = as_floats_like("boxes", boxes, like)
    arrays = as_float_operands(valid, pred_boxes=pred_boxes, pred_logits=pred_logits, boxes=boxes)
    pred_boxes, pred_logits, boxes = map(stop_gradient, arrays)
    boxes = as_object_sets("boxes", boxes, 4)
    query_shape = tuple(check.validate_row_set("pred_boxes", pred_boxes).shape[:-1])
    expected = *query_shape[: max(pred_boxes.ndim - boxes.ndim, 0)], *boxes.shape[:-2]
    check.validate_shape(
        "pred_boxes", pred_boxes, (*expected, query_shape[-1], 4), "for the images of boxes"
    )
    if tuple(pred_logits.shape[:-1]) != query_shape or pred_logits.shape[-1] == 0:
        raise ValueError(
            f"pred_logits must have shape ({', '.join(map(str, query_shape))}, C) with at least "
            f"one class, got {tuple(pred_logits.shape)}"
        )
    if valid is not None:
        valid = as_flags("valid", pad_image_list("valid", valid, False, convert=as_flags), boxes)
        check.validate_shape("valid", valid, boxes.shape[:-1], "one per object")
    label_limit = pred_logits.shape[-1] - reserved_class_count
    labels = prepare_labels(labels, boxes)
    return QueryInputs(pred_boxes, pred_logits, boxes, labels, valid, label_limit, rules)


def validate_query_values(inputs: QueryInputs) -> None:
    """Raise for invalid objects and for mixed units, where the values can be read."""
    arrays = [x for x in inputs[:5] if x is not None]
    if all(map(can_read_values, arrays)):
        _validate_objects(inputs)
        _validate_units(inputs)


def _validate_objects(inputs: QueryInputs) -> None:
    if inputs.valid is not None:
        validate_flags(to_numpy(inputs.valid))
    checks_boxes = inputs.rules.keep_empty or inputs.rules.is_normalized
    if not checks_boxes and to_numpy(inputs.labels).max(initial=-1) < inputs.label_limit:
        return
    status = primitives.map_rows(
        ClassifyObjects(inputs.rules), inputs.boxes, values=inputs.object_values
    )
    if not (is_invalid := to_numpy(status["is_invalid"])).any():
        return
    position = tuple(np.argwhere(is_invalid)[0].tolist())
    if (label := int(inputs.labels[position])) >= inputs.label_limit:
        raise ValueError(
            f"labels must be below {inputs.label_limit}, the number of object classes in "
            f"pred_logits, got {label} at index {position}"
        )
    box = [float(inputs.boxes[(*position, column)]) for column in range(4)]
    raise ValueError(
        f"boxes must be finite, normalized to the range 0 to 1 and not inverted, got {box} "
        f"at index {position} with box_format={inputs.rules.box_format!r}"
    )


def _validate_units(inputs: QueryInputs) -> None:
    """Reject normalized objects with predictions in pixels, and the reverse."""
    boxes, pred_boxes = (to_numpy(widen_half(x)) for x in (inputs.boxes, inputs.pred_boxes))
    is_object = to_numpy(inputs.labels) >= 0
    if inputs.valid is not None:
        is_object &= to_numpy(inputs.valid) != 0
    largest = [float(np.fmax.reduce(boxes[is_object], None, initial=0)), pred_boxes.max(initial=0)]
    if 0 < min(largest) <= _MAX_NORMALIZED_EXTENT and _MIN_PIXEL_EXTENT < max(largest) < math.inf:
        raise ValueError(
            "boxes and pred_boxes must have the same unit, either normalized or pixels, got "
            f"coordinates up to {largest[0]:g} in boxes and {largest[1]:g} in pred_boxes"
        )


def create_query_match(inputs: QueryInputs, fields: dict[str, Array]) -> Match:
    """Return the `Match` with the result of `compute_match_fields`."""
    anchors = fields["anchors"] if "anchors" in fields else widen_half(inputs.pred_boxes)
    object_count = inputs.boxes.shape[-2]
    return Match(fields["index"], fields["ignored"], fields["quality"], anchors, object_count)


def compute_match_fields(
    inputs: QueryInputs, index: Array, signal: Array | float
) -> dict[str, Array]:
    """Return the arrays of a `Match` for ``(..., Q)`` object indices. Padding is not matched.

    The ``quality`` is NaN where `signal` or the predicted box is not finite, and in a whole
    image if the object of its query 0 is invalid.
    """
    pred_boxes = inputs.pred_boxes
    is_converted = inputs.rules.box_format != "xyxy" or is_half(pred_boxes)
    compares_units = not can_read_values(pred_boxes)
    tables = Table(index, 1, -1), Table(inputs.boxes, 2), Table(inputs.labels, 1, -1)
    valid = 1 if inputs.valid is None else Table(inputs.valid, 1)
    fields: dict[str, Array] = primitives.map_rows(
        _MatchFields(inputs.rules, inputs.valid is not None, is_converted, compares_units),
        pred_boxes,
        values=[index, signal, *tables, valid, inputs.label_limit],
    )
    return fields


@dataclasses.dataclass(frozen=True)
class _MatchFields:
    rules: ObjectRules
    has_valid: bool
    returns_anchors: bool
    compares_units: bool  # in place of `_validate_units`

    def __call__(self, xp: Namespace, pred: Row, *values: Any) -> dict[str, Any]:
        index, signal, indices, boxes, labels, valid, label_limit = values

        def read_object(row: Column) -> tuple[Row, dict[str, Column]]:
            box, flag = boxes.get_row(row), valid[row] if self.has_valid else valid
            return box, self.rules.classify_object(xp, box, labels[row], flag, label_limit)

        (box, status), (_, first_status) = read_object(index), read_object(indices[0])
        corners = self.rules.convert(xp, pred, "xyxy")
        iou = formulas.iou(xp, corners, self.rules.convert(xp, box, "xyxy"))
        is_invalid = status["is_invalid"] | first_status["is_invalid"]
        if self.compares_units:
            is_invalid = is_invalid | (
                status["is_usable"] & _is_normalized_for_pixels(xp, pred, box)
            )
        is_finite = all_finite(xp, (*pred, signal)) & ~is_invalid
        fields = {
            "index": xp.where(status["is_usable"], index, -1),
            "ignored": index != index,
            "quality": xp.where(is_finite, xp.where(status["is_usable"], iou, 0.0), math.nan),
        }
        return {**fields, "anchors": corners} if self.returns_anchors else fields


def _is_normalized_for_pixels(xp: Namespace, pred: Row, box: Row) -> Column:
    """Tell whether a normalized prediction is matched to an object in pixels.

    The reverse cannot be told from one pair, which may have a tiny object in the top left corner.
    """
    pred_extent, box_extent = (functools.reduce(xp.maximum, row) for row in (pred, box))
    is_normalized = (pred_extent > 0) & (pred_extent <= _MAX_NORMALIZED_EXTENT)
    return is_normalized & (box_extent > _MIN_PIXEL_EXTENT)


def compute_box_distances(
    xp: Namespace, rules: ObjectRules, box: Row, pred: Row
) -> tuple[Column, Column, Column]:
    """Return the L1 distances in ``(cx, w)`` and in ``(cy, h)``, and the GIoU."""
    pairs = zip(rules.convert(xp, box, "cxcywh"), rules.convert(xp, pred, "cxcywh"), strict=True)
    dx, dy, dw, dh = (xp.abs(a - b) for a, b in pairs)
    giou = formulas.giou(xp, rules.convert(xp, box, "xyxy"), rules.convert(xp, pred, "xyxy"))
    return dx + dw, dy + dh, giou
