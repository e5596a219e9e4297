"""What YOLO's anchor rules return, and the training targets that follow from it."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from anchorcore import formulas
from anchorcore.assign.inputs import prepare_labels, validate_object_counts
from anchorcore.assign.validation import validate_status
from anchorcore.yolo.anchor_set import AnchorSet, Grids, compute_center_cell
from anchorcore.yolo.rows import Rows, SlotGeometry, describe_rows
from anchorcore_backends import primitives
from anchorcore_backends.arrays import Array, Pytree, arange, get_cached_constant, get_namespace
from anchorcore_backends.compiler.formula import Column, Namespace, Row
from anchorcore_backends.dispatch import composite


class Targets(NamedTuple):
    """One entry for each of the M pairs of an object and a row that learns it."""

    image: Array
    """``(M,)``: the image, counted through all leading axes."""
    index: Array
    """``(M,)``: the row of `decode` and `flatten`."""
    object: Array
    """``(M,)``: the object, within its image."""
    labels: Array
    """``(M,)``: its label."""
    boxes: Array
    """``(M, 4)``: its corners in pixels."""
    cell: Array
    """``(M, 4)``: the row's level, anchor within it, row and column in the raw heads."""
    offsets: Array
    """``(M, 4)``: the object's center from the cell's corner, and its size, all in cells."""
    anchor_wh: Array
    """``(M, 2)``: the anchor's size in cells."""


@dataclasses.dataclass(frozen=True, eq=False)
class Assignment(Pytree):
    """Which rows of a YOLO head learn each object. Several objects may share a row.

    A *slot* is one anchor on one level: the S entries of ``anchors.masks``, one after another. The
    N rows are those of `decode` for the same version.

    Attributes:
        index: ``(..., G, S, K)``: the rows that learn an object in each slot, or -1. The first is
            the cell of its center; v5 adds the neighbor to the side and the one above or below.
        boxes: ``(..., G, 4)``: the objects, with NaN for padding.
        anchors: The `AnchorSet`.
        grids: The ``(rows, columns)`` of each level.
    """

    index: Array
    boxes: Array
    anchors: AnchorSet
    grids: Grids
    _anchor_first: bool = dataclasses.field(repr=False)
    # Released pickles name this field.
    _excused: Array | None = dataclasses.field(repr=False)  # (..., N): ignored unless positive
    _lengths: tuple[int | None, ...] = dataclasses.field(repr=False)  # of listed objects
    _status: Array | None = dataclasses.field(default=None, repr=False)  # of `validate_objects`

    @property
    def _rows(self) -> Rows:
        return describe_rows(self.anchors, self.grids, self._anchor_first)

    @property
    def counts(self) -> Array:
        """``(..., G)``: the number of rows that learn each object. 0 means it is never trained."""
        return get_namespace(self.index).sum(self.slot_counts, axis=-1)

    @property
    def slot_counts(self) -> Array:
        """``(..., G, S)``: the number of rows that learn each object, for each slot."""
        return primitives.map_rows(_count_rows, self.index)

    @property
    def owner(self) -> Array:
        """``(..., N)``: the object that each row learns, the first if there are several, or -1."""
        xp, count = get_namespace(self.index), self.index.shape[-3]
        objects = xp.broadcast_to(arange(count, self.index)[:, None, None], self.index.shape[-3:])
        first = primitives.scatter_reduce(
            merge_axes(objects), merge_axes(self.index), self._rows.total, "min", count
        )
        return xp.where(first < count, first, -1)

    @property
    def positive(self) -> Array:
        """``(..., N)``: true for rows that learn an object."""
        return self.owner >= 0

    @property
    def negative(self) -> Array:
        """``(..., N)``: true for rows that learn the background."""
        return self.owner < 0 if self._excused is None else (self.owner < 0) & ~self._excused

    @property
    def ignored(self) -> Array:
        """``(..., N)``: true for rows that the objectness loss leaves out."""
        is_unassigned = self.owner < 0
        return (
            get_namespace(is_unassigned).zeros_like(is_unassigned)
            if self._excused is None
            else is_unassigned & self._excused
        )

    def targets(self, labels: Array | Sequence[Array]) -> Targets:
        """List the pairs of an object and a row, by slot, image, object, then cell.

        The result's length depends on the data, so this synchronizes a GPU. It also raises the
        errors about values that the rule could not raise there.

        Args:
            labels: ``(..., G)`` integers, or a list with those of each image.

        Examples:
            >>> anchors = ac.yolo.AnchorSet([[30, 30]], strides=[32])
            >>> assignment = ac.yolo.assign_v3(anchors, [[40, 8, 72, 24]], image_size=96)
            >>> targets = assignment.targets([7])
            >>> targets.index, targets.labels, targets.offsets
            (array([1]), array([7]), array([[0.75, 0.5 , 1.  , 0.5 ]]))
        """
        validate_object_counts("labels", labels, self._lengths)
        validate_status(self._status)
        labels = prepare_labels(labels, self.boxes)
        return _list_targets(self.index, self.boxes, labels, geometry=self._rows.geometry)


@composite
def _list_targets(index: Array, boxes: Array, labels: Array, *, geometry: Array) -> Targets:
    xp, rank, (object_count, _, cell_count) = get_namespace(index), index.ndim, index.shape[-3:]
    index = merge_axes(xp.permute_dims(index, (rank - 2, *range(rank - 2), rank - 1)), 0)
    labels = merge_axes(labels, 0)
    (entries,) = xp.nonzero(index >= 0)
    pair, cell = _divide_with_remainder(entries, cell_count)
    slot, flat_object = _divide_with_remainder(pair, max(labels.shape[0], 1))
    image, object_index = _divide_with_remainder(flat_object, max(object_count, 1))
    boxes = xp.take(xp.reshape(boxes, (labels.shape[0], 4)), flat_object, axis=0)
    geometry = xp.take(get_cached_constant(geometry, boxes), slot, axis=0)
    fields = primitives.map_rows(_describe_in_cell, boxes, geometry, values=[cell])
    rows, labels = xp.take(index, entries), xp.take(labels, flat_object)
    return Targets(image, rows, object_index, labels, boxes, **fields)


def merge_axes(x: Array, start: int = -3) -> Array:
    """Merge the axes from `start` on into one."""
    return get_namespace(x).reshape(x, (*x.shape[:start], math.prod(x.shape[start:])))


def _count_rows(xp: Namespace, rows: Row) -> Column:
    return sum(xp.astype(row >= 0, xp.int64) for row in rows)


def _divide_with_remainder(x: Array, divisor: int) -> tuple[Array, Array]:
    quotient = x // divisor
    return quotient, x - quotient * divisor  # NumPy's remainder is many times slower


def _describe_in_cell(xp: Namespace, box: Row, geometry: Row, cell: Column) -> dict[str, Row]:
    """Describe an object from the first, second or third of its cells."""
    slot = SlotGeometry(*geometry)
    (x, y, column, row), (width, height) = (
        compute_center_cell(xp, box, geometry),
        formulas.size(xp, box),
    )
    column = xp.where(cell == 1, xp.where(x - column < 0.5, column - 1, column + 1), column)
    row = xp.where(cell == 2, xp.where(y - row < 0.5, row - 1, row + 1), row)
    return {
        "cell": tuple(
            xp.astype(part, xp.int64) for part in (slot.level, slot.anchor_in_level, row, column)
        ),
        "offsets": (x - column, y - row, width / slot.stride_x, height / slot.stride_y),
        "anchor_wh": (slot.anchor_width / slot.stride_x, slot.anchor_height / slot.stride_y),
    }
