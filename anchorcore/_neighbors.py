"""Prepares scattered, labeled boxes for a pair search that visits only neighbors."""

from typing import NamedTuple

from anchorcore import formulas
from anchorcore_backends import primitives
from anchorcore_backends.arrays import Array, full, get_namespace
from anchorcore_backends.compiler.formula import Column, Namespace, Row

#: float32 represents every integer up to this, so that a column can number boxes and labels.
MAX_BOXES = 2**24


class LabeledRow(NamedTuple):
    """The columns of a row of `create_labeled_rows`."""

    box: Row
    label: Column
    x_offset: Column  # equal within a label; it separates the bounds of different labels
    extra: Row  # the columns that the caller appended


def unpack_row(row: Row) -> LabeledRow:
    """Name the columns of a labeled row."""
    x1, y1, x2, y2, label, x_offset, *extra = row
    return LabeledRow((x1, y1, x2, y2), label, x_offset, tuple(extra))


def compute_bounds(_: Namespace, row: Row) -> Row:
    """Return bounds that are disjoint between labels. They skip work; formulas compare labels."""
    (x1, y1, x2, y2), _label, x_offset, _extra = unpack_row(row)
    return x1 + x_offset, y1, x2 + x_offset, y2


def create_labeled_rows(boxes: Array, labels: Array | None) -> Array:
    """Return ``(N, 6)`` labeled rows. Labels are renumbered, since floats would round them."""
    xp, count = get_namespace(boxes), boxes.shape[0]
    if count > MAX_BOXES:
        raise ValueError(f"boxes must have at most {MAX_BOXES:,} rows, got {count:,}")
    if labels is None or count == 0:
        return primitives.join_rows(boxes, full((2,), 0.0, boxes))
    ordered = xp.sort(labels, stable=False)
    changes = ordered != xp.concat([ordered[:1], ordered[:-1]])
    numbers = xp.cumulative_sum(xp.astype(changes, labels.dtype))
    numbers = xp.take(numbers, xp.searchsorted(ordered, labels))
    extent = xp.max(xp.where(xp.isfinite(boxes), xp.abs(boxes), 0.0))
    return primitives.map_rows(_append_label, boxes, values=(numbers, extent))


def sort_labeled_rows(rows: Array) -> Array:
    """Return an order of labeled rows in which neighbors are mostly adjacent."""
    return primitives.sort_spatially(_compute_center, rows)


def _append_label(xp: Namespace, box: Row, number: Column, extent: Column) -> Row:
    label = xp.astype(number, extent.dtype)
    x_offset = 2 * extent * label
    return *box, label, xp.where(xp.isfinite(x_offset), x_offset, 0.0)


def _compute_center(xp: Namespace, row: Row) -> Row:
    return formulas.center(compute_bounds(xp, row))
