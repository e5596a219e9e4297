"""YOLO: its anchors, training targets, raw heads and exported outputs."""

from anchorcore.yolo.anchor_set import AnchorSet
from anchorcore.yolo.assignment import Assignment, Targets
from anchorcore.yolo.decoding import decode, decode_boxes, encode
from anchorcore.yolo.exported import detect, parse_detections
from anchorcore.yolo.heads import flatten
from anchorcore.yolo.instances import decode_keypoints, decode_masks
from anchorcore.yolo.rules import assign_mmdet, assign_v3, assign_v5

__all__ = [
    "AnchorSet",
    "Assignment",
    "Targets",
    "assign_mmdet",
    "assign_v3",
    "assign_v5",
    "decode",
    "decode_boxes",
    "decode_keypoints",
    "decode_masks",
    "detect",
    "encode",
    "flatten",
    "parse_detections",
]
