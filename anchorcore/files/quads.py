"""Conversions for oriented objects, whose corners are ``(N, 4, 2)`` quads."""

import numpy as np

from anchorcore import rotated
from anchorcore.boxes import convert
from anchorcore_backends.arrays import Array
from anchorcore_backends.dispatch import engine


def rotate_boxes(boxes: Array, angles: Array) -> Array:
    """Rotate ``(N, 4)`` corners about their centers by `angles`, in radians from +x to +y."""
    with engine("array"):  # compiling would take longer than the computation
        centered = convert(np.asarray(boxes, np.float64), "xyxy", "cxcywh")
        return rotated.to_corners(np.column_stack([centered, angles]))


def enclose_quads(quads: Array) -> Array:
    """Return the ``(N, 4)`` upright boxes that enclose `quads`."""
    return np.concatenate([quads.min(axis=1), quads.max(axis=1)], axis=1)


@np.errstate(invalid="ignore")
def compute_quad_areas(quads: Array) -> Array:
    """Return the float64 areas of `quads`: half the cross product of their diagonals."""
    (x1, x2), (y1, y2) = (quads[:, 2:].astype(np.float64) - quads[:, :2]).T
    return np.abs(x1 * y2 - x2 * y1) / 2
