"""The objects and detections of an evaluation, as flat NumPy arrays.

Boxes are float64: ``(N, 4)`` ``x, y, width, height``, or ``(N, 5)`` rotated boxes. With sides
instead of corners, an area is the same product that pycocotools computes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from anchorcore_backends import primitives
from anchorcore_backends.arrays import Array

#: Normalized boxes have an extent below the first, and boxes in pixels one above the second.
_MAX_NORMALIZED, _MIN_PIXEL_EXTENT = 1.0, 16.0
_UNIT_SAMPLE_SIZE = 1024


class ObjectTable(NamedTuple):
    """The ground truth."""

    boxes: Array
    labels: Array
    image_index: Array
    areas: Array
    crowd: Array
    difficult: Array


class DetectionTable(NamedTuple):
    """The detections."""

    boxes: Array
    labels: Array
    image_index: Array
    scores: Array


class Dataset(NamedTuple):
    """Both tables, sorted by image. Tied scores are visited in the order of their rows."""

    objects: ObjectTable
    detections: DetectionTable
    image_count: int
    class_names: tuple[str, ...]

    @property
    def is_rotated(self) -> bool:
        """Whether the boxes are rotated."""
        return bool(self.objects.boxes.shape[1] == 5)


def create_dataset(
    objects: ObjectTable,
    detections: DetectionTable,
    image_ids: Sequence[int | str],
    class_names: tuple[str, ...],
) -> Dataset:
    """Number the images in the order of their ids, integers first, and sort both tables by them."""
    _validate_units(objects.boxes, detections.boxes)
    image_count = len(image_ids)
    keys = [(isinstance(image_id, str), image_id) for image_id in image_ids]
    image_ranks = np.empty(image_count, np.int64)
    image_ranks[sorted(range(image_count), key=keys.__getitem__)] = np.arange(image_count)
    tables = _sort_by_image(objects, image_ranks), _sort_by_image(detections, image_ranks)
    return Dataset(*tables, image_count, class_names)


def _validate_units(object_boxes: Array, detection_boxes: Array) -> None:
    """Reject normalized objects with detections in pixels, and the reverse, whose AP would be 0."""
    if not (len(object_boxes) and len(detection_boxes)):
        return
    extents = _estimate_extent(object_boxes), _estimate_extent(detection_boxes)
    if 0 < min(extents) < _MAX_NORMALIZED and max(extents) > _MIN_PIXEL_EXTENT:
        raise ValueError(
            "the objects and the detections must have the same unit, either pixels or normalized, "
            f"got coordinates of about {extents[0]:.3g} in the objects and {extents[1]:.3g} in the "
            "detections: convert with ac.denormalize"
        )


def _estimate_extent(boxes: Array) -> float:
    """Return the median, over a sample of `boxes`, of the largest coordinate or side."""
    sample = boxes[:: 1 + len(boxes) // _UNIT_SAMPLE_SIZE, :4]
    return float(np.median(np.abs(sample).max(axis=1)))


def _sort_by_image[T: (ObjectTable, DetectionTable)](table: T, image_ranks: Array) -> T:
    image_index = image_ranks.take(table.image_index)
    table = table._replace(image_index=image_index)
    if (image_index[1:] >= image_index[:-1]).all():
        return table
    return take_rows(table, primitives.sort_segments(image_index, len(image_ranks)).index)


def take_rows[T: (ObjectTable, DetectionTable)](table: T, index: Array) -> T:
    """Return the rows of `table` at `index`."""
    return type(table)(*(column.take(index, axis=0) for column in table))


def concatenate_tables[T: (ObjectTable, DetectionTable)](tables: Sequence[T]) -> T:
    """Return the rows of one or more tables in one table."""
    return type(tables[0])(*map(np.concatenate, zip(*tables, strict=True)))


def compute_image_offsets(table: ObjectTable | DetectionTable, image_count: int) -> Array:
    """Return the segment offsets of a table that is sorted by image."""
    return np.searchsorted(table.image_index, np.arange(image_count + 1))


def validate_finite(name: str, values: Array) -> None:
    """Raise an error that shows the first row of `values` that is not finite."""
    if not (is_finite := np.isfinite(values)).all():
        row = np.argwhere(~is_finite)[0, 0]
        raise ValueError(f"{name} must be finite, got {values[row].tolist()}")
