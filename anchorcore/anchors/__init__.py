"""Anchors: the boxes and points that a detector's predictions start from."""

from anchorcore.anchors.fcos_generator import fcos
from anchorcore.anchors.grid import Anchors, Level
from anchorcore.anchors.masks import valid_mask
from anchorcore.anchors.per_pixel_generator import per_pixel
from anchorcore.anchors.point_generator import points
from anchorcore.anchors.pyramid_generator import faster_rcnn, pyramid, retinanet
from anchorcore.anchors.ssd_generator import ssd

__all__ = [
    "Anchors",
    "Level",
    "faster_rcnn",
    "fcos",
    "per_pixel",
    "points",
    "pyramid",
    "retinanet",
    "ssd",
    "valid_mask",
]
