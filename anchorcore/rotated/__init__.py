"""Rotated boxes: ``(..., 5)`` rows of ``cx, cy, w, h, angle``.

The angle is in radians and turns +x towards +y, which is clockwise in an image. `convert` reads and
writes other libraries' angles. A box with a side that is not positive is empty.
"""

from anchorcore.rotated import formulas
from anchorcore.rotated.angles import convert
from anchorcore.rotated.assignment import anchors, max_iou, task_aligned
from anchorcore.rotated.boxes import (
    area,
    crop_boxes,
    enclosing_boxes,
    flip,
    from_corners,
    from_xyxy,
    is_valid,
    to_corners,
    transform_boxes,
)
from anchorcore.rotated.delta import Delta
from anchorcore.rotated.distance import DFL, Distance
from anchorcore.rotated.overlap import aligned_iou, iou, iou_loss, overlapping_pairs
from anchorcore.rotated.suppression import detect, nms

__all__ = [
    "DFL",
    "Delta",
    "Distance",
    "aligned_iou",
    "anchors",
    "area",
    "convert",
    "crop_boxes",
    "detect",
    "enclosing_boxes",
    "flip",
    "formulas",
    "from_corners",
    "from_xyxy",
    "iou",
    "iou_loss",
    "is_valid",
    "max_iou",
    "nms",
    "overlapping_pairs",
    "task_aligned",
    "to_corners",
    "transform_boxes",
]
