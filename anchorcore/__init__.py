"""Box and anchor math for object detection, on NumPy, torch and CuPy arrays.

Boxes are ``(..., 4)`` corners ``x1, y1, x2, y2``, and image sizes are ``(height, width)``.
Results have the library and device of the arguments.
"""

import importlib
from typing import TYPE_CHECKING

from anchorcore import anchors, assign, coders, formulas, losses, rotated, tiles, yolo
from anchorcore.boxes import (
    area,
    clip,
    convert,
    denormalize,
    flip,
    is_valid,
    normalize,
)
from anchorcore.detection import Detections, detect, select_top_k
from anchorcore.fusion import Merged, fuse_boxes, merge_boxes
from anchorcore.letterbox import Letterbox, Stretch
from anchorcore.masks import boxes_from_masks
from anchorcore.overlap import aligned_iou, iou, iou_loss, overlapping_pairs
from anchorcore.rescoring import Rescored, matrix_nms, soft_nms
from anchorcore.suppression import nms
from anchorcore.transforms import CroppedBoxes, crop_boxes, transform_boxes
from anchorcore_backends.compiler.bounds import bounded
from anchorcore_backends.dispatch import engine

__version__ = "0.2.0"

# What sits above the math is loaded on first use: each such module, with the names that it lends.
_ABOVE = {
    "analysis": ("Coverage", "PyramidFit", "coverage", "fit_anchors", "fit_pyramid"),
    "d2l": (),
    "files": (
        "Labels",
        "read_anchors",
        "read_detections",
        "read_labels",
        "write_anchors",
        "write_detections",
    ),
    "metrics": (),
    "plot": (),
}

if TYPE_CHECKING:
    from anchorcore import d2l, files, metrics, plot
    from anchorcore.analysis import Coverage, PyramidFit, coverage, fit_anchors, fit_pyramid
    from anchorcore.files import (
        Labels,
        read_anchors,
        read_detections,
        read_labels,
        write_anchors,
        write_detections,
    )
else:

    def __getattr__(name: str) -> object:
        for home, names in _ABOVE.items():
            if name == home or name in names:
                module = importlib.import_module(f"anchorcore.{home}")
                return module if name == home else getattr(module, name)
        raise AttributeError(f"module 'anchorcore' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "Coverage",
    "CroppedBoxes",
    "Detections",
    "Labels",
    "Letterbox",
    "Merged",
    "PyramidFit",
    "Rescored",
    "Stretch",
    "aligned_iou",
    "anchors",
    "area",
    "assign",
    "bounded",
    "boxes_from_masks",
    "clip",
    "coders",
    "convert",
    "coverage",
    "crop_boxes",
    "d2l",
    "denormalize",
    "detect",
    "engine",
    "files",
    "fit_anchors",
    "fit_pyramid",
    "flip",
    "formulas",
    "fuse_boxes",
    "iou",
    "iou_loss",
    "is_valid",
    "losses",
    "matrix_nms",
    "merge_boxes",
    "metrics",
    "nms",
    "normalize",
    "overlapping_pairs",
    "plot",
    "read_anchors",
    "read_detections",
    "read_labels",
    "rotated",
    "select_top_k",
    "soft_nms",
    "tiles",
    "transform_boxes",
    "write_anchors",
    "write_detections",
    "yolo",
]
