"""What an assigner returns, and the training targets that follow from it."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from anchorcore import _checks as check
from anchorcore.anchors.grid import Anchors
from anchorcore.assign.inputs import as_objects, is_in_crowd, pad_image_list
from anchorcore.assign.regions import has_area
from anchorcore.coders.base import Coder
from anchorcore_backends import primitives
from anchorcore_backends.arrays import (
    Array,
    Pytree,
    as_integers,
    get_namespace,
    stop_gradient,
)
from anchorcore_backends.compiler.formula import Column, Formula, Namespace, Range, Table
from anchorcore_backends.dispatch import can_read_values


class Targets(NamedTuple):
    """What a detector should predict at each anchor, and where that counts."""

    labels: Array
    """``(..., N)``: the object's label at positive anchors, and the background's elsewhere."""
    boxes: Array
    """``(..., N, 4)``: the object's encoded box at positive anchors, and zeros elsewhere."""
    label_mask: Array
    """``(..., N)``: the anchors that the class loss covers, which is all but the ignored."""
    box_mask: Array
    """``(..., N)``: the anchors that the box loss covers, which is the positive."""


@dataclasses.dataclass(frozen=True, eq=False)
class Match(Pytree):
    """Which object each anchor learns from. Every anchor is positive, negative or ignored.

    Attributes:
        index: ``(..., N)``: the object of a positive anchor, and -1 for the others.
        ignored: ``(..., N)``: true for anchors that take no part in training.
        quality: ``(..., N)``: the assigner's own measure of each anchor, such as its best IoU,
            its centerness or its soft target. Each assigner says which. It is NaN for a
            predicted box that is not finite. On a GPU or under a tracer it is also NaN throughout
            an image whose arguments would raise `ValueError` on a CPU.
        anchors: ``(..., N, 4)``: the anchors' boxes, which are not copied.
        num_objects: G, the number of objects in each image, padding included.
        grid: The `Anchors` that the assigner got, or None for an array. Coders find strides there.
        rotated: Whether the objects are rotated boxes. Their points keep upright `anchors`.
    """

    index: Array
    ignored: Array
    quality: Array
    anchors: Array
    num_objects: int
    grid: Anchors | None = None
    rotated: bool = False

    @property
    def positive(self) -> Array:
        """``(..., N)``: true for anchors that have an object."""
        return self.index >= 0

    @property
    def negative(self) -> Array:
        """``(..., N)``: true for anchors that learn the background."""
        return (self.index < 0) & ~self.ignored

    @property
    def counts(self) -> Array:
        """``(..., G)``: the number of anchors that each object has."""
        ones = get_namespace(self.index).ones_like(self.index)
        return primitives.scatter_reduce(ones, self.index, self.num_objects, "add", 0)

    def targets(
        self,
        boxes: Array | Sequence[Array],
        labels: Array | Sequence[Array],
        *,
        coder: Coder | None,
        background: int,
    ) -> Targets:
        """Return the class and box targets of every anchor, with their masks.

        Box targets are NaN wherever `quality` is, so that a loss shows it.

        Args:
            boxes: The objects, as the assigner got them.
            labels: ``(..., G)`` integers, or a list with those of each image.
            coder: Encodes the boxes. None leaves them as they are, for an IoU loss.
            background: The label of anchors without an object, such as -1, the class count,
                or 0 if labels start at 1. An object with this label is an error.

        Examples:
            >>> boxes = [[2, 0, 12, 10]]
            >>> match = ac.assign.max_iou([[0, 0, 10, 10], [20, 0, 30, 10]], boxes)
            >>> coder = ac.coders.Delta(weights=(10, 10, 5, 5))
            >>> targets = match.targets(boxes, [7], coder=coder, background=0)
            >>> targets.labels, targets.boxes[0]
            (array([7, 0]), array([2., 0., 0., 0.]))
        """
        if not (coder is None or isinstance(coder, Coder)):
            raise TypeError(
                "coder must be None or a Coder, such as ac.coders.Delta(weights=(1, 1, 1, 1)), "
                f"got {coder!r:.60}"
            )
        width = 5 if self.rotated else self.anchors.shape[-1]
        (boxes, _, labels), (anchors,) = as_objects(
            boxes, None, labels, width, anchors=self.anchors
        )
        expected = (*self._get_objects_shape(boxes.shape[:-2]), width)
        check.validate_shape("boxes", boxes, expected, "as the assigner got them")
        boxes, background = (
            stop_gradient(boxes),
            check.validate_count("background", background, -(2**31)),
        )
        if can_read_values(labels):
            self._validate_background(boxes, labels, background)

        rows: Sequence[Array] = ()
        params: Sequence[float] = ()
        encode, anchors = None, anchors if self.grid is None else self.grid
        if coder is not None and type(coder).encode is Coder.encode:
            boxes, *rows = coder.promote_with_anchors("boxes", boxes, anchors)
            check.validate_rows("boxes", boxes, coder.box_width)
            encode, _, params = coder.get_formulas()
        tables = Table(boxes, 2), Table(labels, 1, background)
        values = *tables, self.index, self.ignored, self.quality, background, *params
        formula = cast(Formula, _TargetFormula(encode, len(rows)))
        fields = primitives.map_rows(formula, *rows, values=values)
        if coder is not None and encode is None:  # a subclass's own method cannot be fused
            matched, mask = fields["boxes"], fields["box_mask"][..., None]
            codes = coder.encode(matched, anchors=anchors)
            fields["boxes"] = get_namespace(codes).where(mask, codes, matched[..., :1])
        return Targets(**fields)

    def soft_targets(self, labels: Array | Sequence[Array], *, num_classes: int) -> Array:
        """Return ``(..., N, C)``: a positive anchor's `quality` at its object's class, else 0.

        An anchor whose `quality` is NaN has NaN for every class.

        Args:
            labels: ``(..., G)`` integers, or a list with those of each image.
            num_classes: C, without a background class. Labels must be below it.

        Examples:
            >>> match = ac.assign.max_iou([[0, 0, 10, 10], [20, 0, 30, 10]], [[0, 0, 10, 8]])
            >>> match.soft_targets([2], num_classes=3)
            array([[0. , 0. , 0.8],
                   [0. , 0. , 0. ]])
        """
        labels = as_integers("labels", pad_image_list("labels", labels, -1), self.index)
        check.validate_shape(
            "labels", labels, self._get_objects_shape(labels.shape[:-1]), "one per object"
        )
        class_count = check.validate_count("num_classes", num_classes, 1)
        if can_read_values(labels):
            self._validate_labels(labels, class_count)
        values = self.quality, Table(labels, 1, -1), self.index, class_count
        quality, label = primitives.map_rows(_get_soft_label, values=values).values()
        by_class = quality[..., None], label[..., None], Range(class_count)
        return primitives.map_rows(_spread_soft_label, values=by_class)

    def _validate_background(self, boxes: Array, labels: Array, background: int) -> None:
        """Reject a matched object with this label. The tests run in order of cost."""
        xp, is_wrong = get_namespace(labels), labels == background
        if (
            xp.any(is_wrong)
            and xp.any(is_wrong := is_wrong & primitives.map_rows(has_area, boxes))
            and xp.any(is_wrong & (self.counts > 0))
        ):
            raise ValueError(
                f"background must differ from the objects' labels, got {background} for both: "
                "pass the class count or -1, or add 1 to labels"
            )

    def _validate_labels(self, labels: Array, class_count: int) -> None:
        """Reject a matched object whose label is not below `class_count`."""
        xp = get_namespace(labels)
        if xp.any(labels >= class_count):
            label = int(xp.max(xp.where(self.counts > 0, labels, -1)))
            if label >= class_count:
                raise ValueError(f"labels must be below num_classes, {class_count}, got {label}")

    def _get_objects_shape(self, batch_shape: Sequence[int]) -> tuple[int, ...]:
        """Return ``(..., G)`` for objects with these batch axes, which images may share."""
        pairs = zip(batch_shape[::-1], self.index.shape[:-1][::-1], strict=False)
        return *[1 if size == 1 else images for size, images in pairs][::-1], self.num_objects


class _TargetFormula(NamedTuple):
    """Computes the fields of `Targets`, from an anchor of `row_count` rows if there is a coder."""

    encode: Formula | None
    row_count: int

    def __call__(self, xp: Namespace, *args: Any) -> dict[str, Any]:
        anchor_rows, values = args[: self.row_count], args[self.row_count :]
        boxes, labels, index, ignored, quality, background, *params = values
        box, label, is_positive = boxes.get_row(index), labels[index], index >= 0
        code = box if self.encode is None else self.encode(xp, box, *anchor_rows, *params)
        is_wrong = (quality != quality) | (is_positive & (label == background))
        code = tuple(xp.where(is_wrong, math.nan, xp.where(is_positive, x, 0.0)) for x in code)
        return {"labels": label, "boxes": code, "label_mask": ~ignored, "box_mask": is_positive}


def _get_soft_label(
    xp: Namespace, quality: Column, labels: Any, index: Column, class_count: Column
) -> dict[str, Column]:
    label = labels[index]
    return {"quality": xp.where(label < class_count, quality, math.nan), "label": label}


def _spread_soft_label(xp: Namespace, quality: Column, label: Column, column: Column) -> Column:
    return xp.where(label == column, quality, 0 * quality)


def finish_anchor(
    xp: Namespace,
    index: Column,
    quality: Column,
    crowd: Column,
    status: Column | None,
    is_excluded: Column | None = None,
) -> dict[str, Column]:
    """Return an anchor's fields of `Match`: the end of every assigner's last formula.

    An anchor without an object is ignored if it `is_excluded` or in a crowd. `crowd` is from
    `compute_crowd_share`, and `status` from `validate_objects`. Without it, `quality` is left out.
    """
    is_excluded = is_in_crowd(crowd) if is_excluded is None else is_excluded | is_in_crowd(crowd)
    fields = {"index": index, "ignored": is_excluded & (index < 0)}
    if status is not None:
        fields["quality"] = xp.where(status <= 0, quality, math.nan)
    return fields


def create_match(
    fields: dict[str, Array], anchors: Array, boxes: Array, grid: Anchors | None = None
) -> Match:
    """Return the `Match` of the `fields` of `finish_anchor`, for the objects `boxes`."""
    object_count, width = boxes.shape[-2:]
    return Match(**fields, anchors=anchors, num_objects=object_count, grid=grid, rotated=width == 5)
