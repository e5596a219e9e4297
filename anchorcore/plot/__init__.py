"""Plots of boxes, anchors and assignments, from any library's arrays. Needs matplotlib."""

from anchorcore.plot.evaluation import draw_confusion_matrix, draw_precision_recall
from anchorcore.plot.overlays import anchors_at, assignment, boxes
from anchorcore.plot.yolo import yolo_anchors, yolo_levels

__all__ = [
    "anchors_at",
    "assignment",
    "boxes",
    "draw_confusion_matrix",
    "draw_precision_recall",
    "yolo_anchors",
    "yolo_levels",
]
