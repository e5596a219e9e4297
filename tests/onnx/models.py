"""The models that `export_models` writes and `test_exports` runs."""

from typing import NamedTuple

import numpy as np

import anchorcore as ac

INPUT_SIZE = (96, 128)
#: The gain is exactly 0.5, where ultralytics' two rounded gains equal the letterbox's one.
IMAGE_SIZE = (160, 256)
STRIDES, CLASS_COUNT = (8, 16, 32), 80
SCORE_THRESHOLD, IOU_THRESHOLD = 0.25, 0.45


class Model(NamedTuple):
    config: str
    version: str
    task: str = "detect"
    nms: bool | None = None  # False: the one-to-one head; True: suppression inside the graph

    @property
    def name(self):
        return f"{self.config}-nms_{self.nms}".lower()

    @property
    def is_end_to_end(self):
        return self.nms is not None

    @property
    def extra_count(self):
        return {"segment": 32, "pose": 51}.get(self.task, 0)


MODELS = [
    Model("yolov8n", "v8", nms=True),
    Model("yolov8n-obb", "v8", "obb"),
    Model("yolov9t", "v9"),
    Model("yolov10n", "v10", nms=False),
    Model("yolo11n-seg", "v11", "segment"),
    Model("yolo11n-pose", "v11", "pose"),
    Model("yolo12n", "v12"),
    Model("yolo26n", "v26"),
    Model("yolo26n", "v26", nms=False),
    Model("yolo26n-seg", "v26", "segment", nms=False),
    Model("yolo26n-pose", "v26", "pose", nms=False),
    Model("yolo26n-obb", "v26", "obb", nms=False),
]


def run_postprocessor(name, boxes, scores):
    """Make one of the calls that are exported inside a module, on any array library."""
    limits = {"max_candidates": 100, "max_detections": 40}
    if name == "select_top_k":
        detections = ac.select_top_k(boxes, scores, count=20)
    elif name == "detect":
        detections = ac.detect(boxes, scores, **limits)
    else:
        detections = ac.detect(boxes, scores, multi_label=True, min_size=8, **limits)
    return detections.boxes, detections.scores, detections.labels, detections.index


def create_candidates(seed):
    """Return boxes and scores with ties. Odd seeds leave the second image without detections."""
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, 60, (2, 150, 2))
    boxes = np.concatenate([corners, corners + rng.uniform(2, 40, corners.shape)], -1)
    scores = rng.integers(32, size=(2, 150, 3)) / 32
    scores[1] *= 0.2 if seed % 2 else 1
    return np.float32(boxes), np.float32(scores)


POSTPROCESSORS = ["detect", "detect_multi_label", "select_top_k"]
