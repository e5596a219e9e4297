"""Evaluation in a validation loop, one batch at a time."""

import zlib
from collections.abc import Sequence
from typing import Self

import numpy as np

from anchorcore import _checks as check
from anchorcore.detection import Detections
from anchorcore.files.text import MAX_CLASSES
from anchorcore.metrics.batches import HostBatch, load_batch
from anchorcore.metrics.evaluation import evaluate_dataset
from anchorcore.metrics.instances import (
    DetectionTable,
    ObjectTable,
    compute_image_offsets,
    concatenate_tables,
    create_dataset,
    take_rows,
)
from anchorcore.metrics.protocols import ProtocolName, create_protocol
from anchorcore.metrics.result import EvaluationResult
from anchorcore_backends.arrays import Array
from anchorcore_backends.dispatch import untraceable


class Evaluator:
    """Collects batches of detections and objects on the host, and evaluates them together.

    It can be pickled and merged. The result does not depend on how the images were split into
    batches or evaluators, nor on their order: tied scores are ordered by image id or, without ids,
    by a checksum of each image's detections and objects.

    Args:
        num_classes: Labels are from 0 to ``num_classes - 1``.
        protocol: As in `evaluate_detections`.
        max_detections: As in `evaluate_detections`.
        iou_thresholds: As in `evaluate_detections`.
        class_names: One name per class, for summaries and plots.

    Examples:
        >>> evaluator = ac.metrics.Evaluator(num_classes=2)
        >>> found = ac.detect([[[0, 0, 20, 20], [40, 40, 60, 60]]], [[[0.9, 0.0], [0.0, 0.8]]])
        >>> evaluator.update(found, [[[0, 0, 20, 20], [70, 70, 90, 90]]], [[0, 1]], image_ids=[17])
        >>> evaluator.compute().class_ap
        array([1., 0.])
    """

    def __init__(
        self,
        num_classes: int,
        *,
        protocol: ProtocolName = "coco",
        max_detections: int | None = None,
        iou_thresholds: float | Sequence[float] | Array | None = None,
        class_names: Sequence[str] | None = None,
    ) -> None:
        class_count = check.validate_count("num_classes", num_classes, 1)
        if class_count > MAX_CLASSES:
            raise ValueError(f"num_classes must be at most {MAX_CLASSES:,}, got {class_count:,}")
        if class_names is not None and (
            not isinstance(class_names, Sequence | np.ndarray)
            or isinstance(class_names, str)
            or len(class_names) != class_count
        ):
            raise ValueError(
                f"class_names must be a list of {class_count} names, got {class_names!r:.60}"
            )
        self._protocol = create_protocol(protocol, max_detections, iou_thresholds)
        self._class_names = tuple(
            map(str, range(class_count) if class_names is None else class_names)
        )
        self._batches: list[HostBatch] = []

    @untraceable
    def update(
        self,
        detections: Detections | Sequence[Detections],
        boxes: Array | Sequence[Array],
        labels: Array | Sequence[Array],
        *,
        valid: Array | Sequence[Array] | None = None,
        crowd: Array | Sequence[Array] | None = None,
        difficult: Array | Sequence[Array] | None = None,
        areas: Array | Sequence[Array] | None = None,
        image_ids: Array | Sequence[int | str] | None = None,
    ) -> None:
        """Add B images. All arrays on a GPU are copied to the host in one transfer.

        The object arguments are padded arrays, or lists with one array per image. Each may be of
        any library and device. Negative labels, ``valid=False`` and empty objects are padding.

        Args:
            detections: The batch's `Detections`, or a list with those of each image.
            boxes: ``(B, G, 4)`` corners or ``(B, G, 5)`` rotated boxes, in the same format and
                coordinates as the detections. COCO's size ranges assume the original pixels.
            labels: ``(B, G)``.
            valid: ``(B, G)``: false for padding.
            crowd: ``(B, G)``: true for a region that holds many objects.
            difficult: ``(B, G)``: the objects that VOC and DOTA ignore.
            areas: ``(B, G)``: the areas that decide COCO's size ranges. By default, the boxes'.
            image_ids: B integers or strings that are unique in the dataset. Only the first image
                with an id counts. Give them in every call or in none.
        """
        object_fields = {"boxes": boxes, "labels": labels, "valid": valid, "crowd": crowd}
        object_fields |= {"difficult": difficult, "areas": areas}
        batch = load_batch(detections, object_fields, image_ids, len(self._class_names))
        if batch.image_count:
            self._add_batches([batch])

    def merge(self, other: "Evaluator") -> Self:
        """Add the images of `other`, which must have the same settings, and return ``self``."""
        if not isinstance(other, Evaluator):
            raise TypeError(f"other must be an Evaluator, got {other!r:.60}")
        expected = self._get_settings()
        for name, value in other._get_settings().items():
            if value != expected[name]:
                raise ValueError(
                    f"other must have {name}={expected[name]!r:.60} like this evaluator, "
                    f"got {value!r:.60}"
                )
        self._add_batches(other._batches)
        return self

    def reset(self) -> None:
        """Remove all images, as before a new epoch."""
        self._batches = []

    def compute(self) -> EvaluationResult:
        """Evaluate the images so far. More can be added afterward."""
        is_rotated = any(_get_box_width(batch) == 5 for batch in self._batches)
        boxes, integers = np.empty((0, 5 if is_rotated else 4)), np.empty(0, np.int64)
        floats, flags = np.empty(0), np.empty(0, bool)
        objects = [ObjectTable(boxes, integers, integers, floats, flags, flags)]
        detections = [DetectionTable(boxes, integers, integers, floats)]
        image_ids: list[int | str] = []
        seen_ids: set[int | str] = set()
        for batch in self._batches:
            # Each image's index in the dataset, or -1 for a repeat.
            image_index = np.full(batch.image_count, -1)
            for index, image_id in enumerate(batch.image_ids or _compute_checksums(batch)):
                if batch.image_ids is None or image_id not in seen_ids:
                    image_index[index] = len(image_ids)
                    image_ids.append(image_id)
                    seen_ids.add(image_id)
            if len(batch.objects.labels):
                objects.append(_renumber_images(batch.objects, image_index))
            if len(batch.detections.labels):
                detections.append(_renumber_images(batch.detections, image_index))
        dataset = create_dataset(
            concatenate_tables(objects),
            concatenate_tables(detections),
            image_ids,
            self._class_names,
        )
        repeat_count = sum(batch.image_count for batch in self._batches) - len(image_ids)
        return evaluate_dataset(dataset, self._protocol, repeated_image_count=repeat_count)

    def __repr__(self) -> str:
        image_count = sum(batch.image_count for batch in self._batches)
        settings = f"num_classes={len(self._class_names)}, protocol={self._protocol.name!r}"
        return f"Evaluator({settings}, images={image_count})"

    def _get_settings(self) -> dict[str, object]:
        return {
            "num_classes": len(self._class_names),
            "class_names": self._class_names,
            "protocol": self._protocol.name,
            "max_detections": self._protocol.detection_limits[-1],
            "iou_thresholds": self._protocol.iou_thresholds,
        }

    def _add_batches(self, batches: list[HostBatch]) -> None:
        """Append batches that are consistent among themselves, if they are with the others."""
        if batches and self._batches:
            if (batches[0].image_ids is None) != (self._batches[0].image_ids is None):
                raise ValueError("image_ids must be given for all batches or for none, got a mix")
            expected, width = (
                next(filter(None, map(_get_box_width, x)), None) for x in (self._batches, batches)
            )
            if expected and width and width != expected:
                raise ValueError(
                    f"boxes must have {expected} columns like those of earlier batches, got {width}"
                )
        self._batches.extend(batches)


def _get_box_width(batch: HostBatch) -> int | None:
    """Return 4 or 5, or None for a batch without boxes, which suits both."""
    has_boxes = len(batch.objects.labels) or len(batch.detections.labels)
    return batch.objects.boxes.shape[1] if has_boxes else None


def _compute_checksums(batch: HostBatch) -> list[int]:
    """Return a number for each image that depends only on its objects and detections."""
    checksums = [0] * batch.image_count
    for table in (batch.objects, batch.detections):
        offsets = compute_image_offsets(table, batch.image_count).tolist()
        columns = [column for column in table if column is not table.image_index]
        for index in range(batch.image_count):
            checksum = 0
            for column in columns:
                checksum = zlib.crc32(column[offsets[index] : offsets[index + 1]], checksum)
            checksums[index] = checksums[index] << 32 | checksum
    return checksums


def _renumber_images[T: (ObjectTable, DetectionTable)](table: T, image_index: Array) -> T:
    """Map the images of `table` through `image_index`, and drop the rows that map to -1."""
    table = table._replace(image_index=image_index[table.image_index])
    if image_index.min() >= 0:
        return table
    return take_rows(table, np.flatnonzero(table.image_index >= 0))
