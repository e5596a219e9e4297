"""Label files, detection files and anchor files."""

from anchorcore.files.anchors import format_anchors, read_anchor_sizes, read_anchors, write_anchors
from anchorcore.files.datasets import read_labels
from anchorcore.files.detections import read_detections, write_detections
from anchorcore.files.errors import InputError, SkippedWarning
from anchorcore.files.labels import Batch, Labels
from anchorcore.files.sample import write_sample
from anchorcore.files.writing import check_output, write_text

__all__ = [
    "Batch",
    "InputError",
    "Labels",
    "SkippedWarning",
    "check_output",
    "format_anchors",
    "read_anchor_sizes",
    "read_anchors",
    "read_detections",
    "read_labels",
    "write_anchors",
    "write_detections",
    "write_sample",
    "write_text",
]
