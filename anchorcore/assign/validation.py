"""Checks of the values of an assigner's objects.

Where values can be read, a mistake raises `ValueError`. On a GPU and under a tracer, the same check
gives each image a *status*, which `finish_anchor` turns into NaN `quality`.
"""

import math
from typing import NamedTuple, NoReturn

import numpy as np

from anchorcore.anchors.grid import Anchors
from anchorcore.assign.regions import has_area
from anchorcore_backends import primitives
from anchorcore_backends.arrays import Array, get_namespace, is_array, to_numpy
from anchorcore_backends.compiler.formula import Column, Namespace, Row
from anchorcore_backends.dispatch import can_read_values

#: Normalized coordinates stay below the first, and an image in pixels is at least the second.
_MAX_NORMALIZED, _MIN_PIXEL_EXTENT = 1.05, 16.0
#: An image's status is the sum of its objects', and is correct if it is at most 0. An error is NaN,
#: an object that seems to be in another unit is 1, and one other object outweighs all of those.
_PLAUSIBLE = -1e12


class Objects(NamedTuple):
    """An assigner's objects as the caller gave them. Formulas tell padding by `is_object`."""

    boxes: Array  # (..., G, 4), or 5 if rotated
    valid: Array = 1  # (..., G), in any dtype; a number if the caller gave none
    labels: Array = 0  # (..., G), or likewise

    @property
    def values(self) -> tuple[Array, Array]:
        """The values that `is_object` takes after a box."""
        return self.valid, self.labels


def is_object(xp: Namespace, box: Row, valid: Column, label: Column) -> Column:
    """Tell whether a row is an object and not padding."""
    return has_area(xp, box) & (xp.astype(valid, box[0].dtype) != 0) & (label >= 0)


def get_extent(grid: Anchors | None) -> float | None:
    """Return about the longer side of the image that `grid` covers, or None without a grid."""
    if grid is None:
        return None
    (rows, columns), (stride_y, stride_x) = grid.levels[0].grid, grid.levels[0].stride
    return max(rows * stride_y, columns * stride_x)


def estimate_extent(anchors: Array) -> float | None:
    """Do `get_extent` from a sample of ``(N, 2)`` points or ``(N, 4)`` boxes, if it can be read."""
    if not (can_read_values(anchors) and anchors.shape[0]):
        return None
    sample = to_numpy(anchors)[:: -1 - anchors.shape[0] // 32]
    extent = float((sample[:, :2] + sample[:, -2:]).max()) / 2
    return extent if extent > 0 else None


def validate_objects(
    objects: Objects,
    *,
    extent: float | None = None,
    class_count: int | None = None,
    ranking: tuple[Array, Array] | None = None,
    name: str = "boxes",
) -> Array | float:
    """Check `valid`, the labels and the objects' unit, in one launch at most.

    Args:
        objects: The objects.
        extent: The image's longer side in the anchors' unit, if it is known.
        class_count: Labels must be below this.
        ranking: ``pred_probs``, and the ``(..., G, k)`` values of a search that ranked an entry of
            it outside ``[0, 1]`` as infinity.
        name: The parameter that holds the boxes, for the error message.

    Returns:
        The status to pass to `finish_anchor`: ``(..., 1)``, or 0.0 if no mistake is possible.
    """
    boxes, valid, _ = objects
    is_mask = type(valid) is int or valid.dtype == get_namespace(boxes).bool
    if is_mask and class_count is None and extent is None:
        return 0.0
    low, high = -math.inf, math.inf  # an object's largest coordinate is plausible between these
    if extent is not None and extent >= _MIN_PIXEL_EXTENT:
        low = _MAX_NORMALIZED
    elif extent is not None and extent <= _MAX_NORMALIZED:
        high = 4 * _MAX_NORMALIZED
    is_readable = can_read_values(boxes)
    if is_readable and is_mask and class_count is None and not _has_outlier(boxes, low, high):
        return 0.0
    values = *objects.values, class_count or 2**31 - 1, low, high
    if ranking is None:
        status = primitives.map_reduce(_compute_status, boxes, values=values, axis_count=1)
    else:
        rows = boxes, ranking[1]
        status = primitives.map_reduce(_compute_ranked_status, *rows, values=values, axis_count=1)
    if not is_readable:
        return status[..., None]
    if not (is_correct := to_numpy(status) <= 0).all():
        image = tuple(np.argwhere(~is_correct)[0].tolist())
        # Scores may be logits, so they are the cause only if the search has marked one.
        probs = ranking[0] if ranking and np.isposinf(to_numpy(ranking[1])[image]).any() else None
        _raise_error(name, objects, image, extent, class_count, probs)
    return 0.0


def _has_outlier(boxes: Array, low: float, high: float) -> bool:
    """Screen one coordinate, which takes a small call a tenth of the time of the whole check."""
    x = to_numpy(boxes)[..., 2]
    return bool(np.count_nonzero(x > high if high < math.inf else x[x <= low]))


def validate_status(status: Array | None) -> None:
    """Raise the error that a status array of `validate_objects` stands for. Synchronizes a GPU."""
    if status is not None and not (is_correct := to_numpy(status) <= 0).all():
        image = np.flatnonzero(~is_correct)[0]
        raise ValueError(
            "boxes must be in the unit of the anchors and valid a mask of booleans, "
            f"but one of them is not in image {image}"
        )


def _compute_status(
    xp: Namespace,
    box: Row,
    valid: Column,
    label: Column,
    class_count: Column,
    low: Column,
    high: Column,
) -> Column:
    is_real, flag = is_object(xp, box, valid, label), xp.astype(valid, box[0].dtype)
    is_error = ((flag != 0) & (flag != 1)) | (is_real & (label >= class_count))
    a, b, c, d = map(xp.abs, box[:4])  # a rotated box's angle has no unit
    largest = xp.maximum(xp.maximum(a, b), xp.maximum(c, d))
    count = xp.astype(is_real, flag.dtype)
    status = xp.where((low < largest) & (largest <= high), count * _PLAUSIBLE, count)
    return xp.where(is_error, math.nan, status)


def _compute_ranked_status(xp: Namespace, box: Row, ranked: Row, *values: Column) -> Column:
    return xp.where(ranked[0] == math.inf, math.nan, _compute_status(xp, box, *values))


def _raise_error(
    name: str,
    objects: Objects,
    image: tuple[int, ...],
    extent: float | None,
    class_count: int | None,
    probs: Array | None,
) -> NoReturn:
    boxes, valid, labels = (to_numpy(x)[image] if is_array(x) else np.asarray(x) for x in objects)
    validate_flags(valid)
    is_real = primitives.map_rows(is_object, boxes, values=[valid, labels])
    if class_count is not None and len(wrong := labels[is_real & (labels >= class_count)]):
        raise ValueError(
            f"labels must be from 0 to {class_count - 1} for predictions of {class_count} "
            f"classes, or negative for padding, got {wrong[0]}"
        )
    if probs is not None:
        validate_probabilities(probs)
    where = f" of image {', '.join(map(str, image))}" if image else ""
    raise ValueError(
        f"{name} must be in the unit of the anchors, which extend to about {extent:.3g}, "
        f"but the largest coordinate{where} is {abs(boxes[is_real, :4]).max():g}: "
        "convert with ac.denormalize or ac.normalize"
    )


def validate_flags(valid: Array) -> None:
    """Require that the NumPy array `valid` holds only 0 and 1."""
    if len(wrong := valid[(valid != 0) & (valid != 1)]):
        raise ValueError(f"valid must be a mask of booleans, one per object, got {wrong[0]}")


def validate_probabilities(probs: Array) -> None:
    """Require finite ``pred_probs`` to be from 0 to 1. This reads all of them."""
    values = to_numpy(probs)
    if len(wrong := values[np.isfinite(values) & ((values < 0) | (values > 1))]):
        raise ValueError(
            f"pred_probs must be probabilities from 0 to 1, got {wrong[0]:g}: "
            "apply the sigmoid to logits"
        )
