"""Converts the arguments of `Evaluator.update` to validated tables on the host."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from anchorcore import _checks as check
from anchorcore.assign.validation import validate_flags
from anchorcore.boxes import convert
from anchorcore.detection import Detections
from anchorcore.metrics.instances import DetectionTable, ObjectTable, take_rows, validate_finite
from anchorcore.metrics.overlaps import compute_area
from anchorcore_backends.arrays import Array, is_array
from anchorcore_backends.arrays.transfer import copy_to_host
from anchorcore_backends.primitives import map_rows

_DETECTION_FIELDS = ("boxes", "scores", "labels", "index")


class HostBatch(NamedTuple):
    """One batch without padding. Its tables are sorted by the image's index in the batch."""

    objects: ObjectTable
    detections: DetectionTable
    image_count: int
    image_ids: list[int | str] | None


class _Ragged(NamedTuple):
    """The concatenated entries of all images, and the number in each image."""

    values: Array
    counts: list[int]


def load_batch(
    detections: Detections | Sequence[Detections],
    object_fields: Mapping[str, Any],
    image_ids: Any,
    class_count: int,
) -> HostBatch:
    """Copy a batch to the host in one transfer. `object_fields` may have values of None."""
    arguments = {**object_fields, "image_ids": image_ids}
    arguments = {k: x for k, x in arguments.items() if x is not None or k in ("boxes", "labels")}
    arguments = _copy_arguments(_get_detection_fields(detections) | arguments)
    width = _infer_box_width(arguments["detections.boxes"], arguments["boxes"])
    image_ids = arguments.pop("image_ids", None)
    fields = {
        name: _concatenate_images(name, x, (width,) if name.endswith("boxes") else ())
        for name, x in arguments.items()
    }
    image_count = len(fields["detections.boxes"].counts)
    for name, field in fields.items():
        _validate_counts(name, field, image_count, fields)
    return HostBatch(
        _create_objects(fields, class_count),
        _create_detections(fields, class_count),
        image_count,
        None if image_ids is None else _validate_image_ids(image_ids, image_count),
    )


def _get_detection_fields(detections: Any) -> dict[str, Any]:
    if isinstance(detections, Detections):
        return {f"detections.{name}": getattr(detections, name) for name in _DETECTION_FIELDS}
    if isinstance(detections, list | tuple) and all(isinstance(x, Detections) for x in detections):
        return {
            f"detections.{name}": [getattr(x, name) for x in detections]
            for name in _DETECTION_FIELDS
        }
    raise TypeError(
        "detections must be a Detections, or a list with one Detections per image, got "
        f"{detections!r:.60}"
    )


def _copy_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Convert arrays, and lists of arrays, to NumPy."""
    groups = {name: x if isinstance(x, list | tuple) else [x] for name, x in arguments.items()}
    copies = iter(copy_to_host([x for group in groups.values() for x in group]))
    return {
        name: list(itertools.islice(copies, len(x))) if groups[name] is x else next(copies)
        for name, x in arguments.items()
    }


def _infer_box_width(*batches: Any) -> int:
    """Return 5 if the first image with a box axis has rotated boxes, and otherwise 4."""
    for batch in batches:
        for boxes in batch if check.get_length(batch) else ():
            if is_array(boxes) and boxes.ndim == 2:
                return 5 if boxes.shape[1] == 5 else 4
            if check.get_length(boxes):
                return 5 if check.get_length(boxes[0]) == 5 else 4
    return 4


def _concatenate_images(name: str, batch: Any, row_shape: tuple[int, ...]) -> _Ragged:
    """Flatten a padded array, or a list with one array per image."""
    expected = f"{name} must be a (B, {', '.join(map(str, ('N', *row_shape)))}) array of numbers"
    expected += ", or a list with one array per image"
    if isinstance(batch, list):
        try:
            images = [np.asarray(x) for x in batch]
        except ValueError as error:
            raise ValueError(f"{expected}, got a list that is not: {error}") from None
        images = [x.reshape(0, *row_shape) if x.shape == (0,) else x for x in images]
        for index, x in enumerate(images):
            if x.ndim != 1 + len(row_shape) or x.shape[1:] != row_shape:
                raise ValueError(f"{expected}, got shape {x.shape} for image {index}")
        values = np.concatenate(images) if images else np.empty((0, *row_shape))
        counts = [len(x) for x in images]
    else:
        batch = np.asarray(batch)
        if batch.ndim != 2 + len(row_shape) or batch.shape[2:] != row_shape:
            raise ValueError(f"{expected}, got shape {batch.shape}")
        values, counts = batch.reshape(-1, *row_shape), [batch.shape[1]] * len(batch)
    if values.dtype.kind in "USOc":
        raise TypeError(f"{expected}, got dtype {values.dtype}")
    return _Ragged(values, counts)


def _validate_counts(
    name: str, field: _Ragged, image_count: int, fields: Mapping[str, _Ragged]
) -> None:
    if len(field.counts) != image_count:
        raise ValueError(
            f"{name} must have {image_count} images like detections, got {len(field.counts)}"
        )
    boxes_name = "detections.boxes" if name.startswith("detections.") else "boxes"
    for index, (count, expected) in enumerate(
        zip(field.counts, fields[boxes_name].counts, strict=True)
    ):
        if count != expected:
            raise ValueError(
                f"{name} must have one entry per box, got {count} for the {expected} boxes of "
                f"image {index}"
            )


def _create_detections(fields: Mapping[str, _Ragged], class_count: int) -> DetectionTable:
    boxes, scores, labels, index = (fields[f"detections.{name}"] for name in _DETECTION_FIELDS)
    table = DetectionTable(boxes.values, labels.values, _get_image_index(boxes), scores.values)
    table = take_rows(table, np.flatnonzero((index.values >= 0) & ~(labels.values < 0)))
    validate_finite("detections.scores", table.scores)
    return table._replace(
        boxes=_convert_boxes("detections.boxes", table.boxes),
        labels=_convert_labels("detections.labels", table.labels, class_count),
        scores=table.scores.astype(np.float64),
    )


def _create_objects(fields: Mapping[str, _Ragged], class_count: int) -> ObjectTable:
    def get_values(name: str, default: bool | float) -> Array:
        if name in fields:
            return fields[name].values.astype(type(default))
        return np.full(len(fields["boxes"].values), default)

    if "valid" in fields:
        validate_flags(fields["valid"].values)
    table = ObjectTable(
        fields["boxes"].values,
        fields["labels"].values,
        _get_image_index(fields["boxes"]),
        get_values("areas", np.nan),
        get_values("crowd", False),
        get_values("difficult", False),
    )
    table = take_rows(table, np.flatnonzero(get_values("valid", True) & ~(table.labels < 0)))
    boxes = _convert_boxes("boxes", table.boxes)
    box_areas = map_rows(compute_area, boxes)
    table = table._replace(boxes=boxes, areas=table.areas if "areas" in fields else box_areas)
    table = take_rows(table, np.flatnonzero(box_areas > 0))
    if len(invalid := table.areas[~((table.areas >= 0) & (table.areas < np.inf))]):
        raise ValueError(f"areas must be finite and not negative, got {invalid[0]}")
    return table._replace(labels=_convert_labels("labels", table.labels, class_count))


def _get_image_index(field: _Ragged) -> Array:
    return np.repeat(np.arange(len(field.counts)), np.array(field.counts, np.int64))


def _convert_boxes(name: str, boxes: Array) -> Array:
    boxes = boxes.astype(np.float64)
    validate_finite(name, boxes)
    return convert(boxes, "xyxy", "xywh") if boxes.shape[1] == 4 else boxes


def _convert_labels(name: str, labels: Array, class_count: int) -> Array:
    values = labels.astype(np.float64)
    if len(invalid := labels[(values >= class_count) | (values != np.floor(values))]):
        raise ValueError(
            f"{name} must be integers below num_classes={class_count}, got {invalid[0]}"
        )
    return labels.astype(np.int64)


def _validate_image_ids(image_ids: Any, image_count: int) -> list[int | str]:
    if isinstance(image_ids, str) or check.get_length(image_ids) != image_count:
        raise ValueError(
            f"image_ids must have {image_count} entries, one per image, got {image_ids!r:.60}"
        )
    # torchvision's datasets give each image's id as a tensor of one element.
    ids = [x.item() if getattr(x, "size", None) == 1 else x for x in image_ids]
    for image_id in ids:
        if not isinstance(image_id, int | str):
            raise TypeError(f"image_ids must be integers or strings, got {image_id!r:.60}")
    return ids
