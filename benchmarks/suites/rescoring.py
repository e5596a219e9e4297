"""Soft-NMS, Matrix NMS, weighted boxes fusion and merging."""

import functools

import cv2
import ensemble_boxes
import numpy as np
import supervision as sv
import torch
import torchvision

import anchorcore as ac
from benchmarks import inputs
from benchmarks.harness import Case, Peer, assert_close

OPENCV_METHODS = {
    "linear": cv2.dnn.SOFT_NMSMETHOD_SOFTNMS_LINEAR,
    "gaussian": cv2.dnn.SOFT_NMSMETHOD_SOFTNMS_GAUSSIAN,
}


def scatter_scores(index, scores, count):
    result = np.zeros(count + 1)  # the last entry takes the padding
    result[np.asarray(index)] = scores
    return result[:count]


def assert_mostly_close(ours, theirs):
    """Allow for the few boxes that a near-tie, decided by rounding, resolves differently."""
    assert np.isclose(ours, theirs, rtol=1e-3, atol=1e-5).mean() > 0.99


def create_soft_nms_case(name, boxes, scores, method, engine="numba"):
    boxes = np.round(boxes)  # OpenCV takes whole pixels only
    boxes[:, 2:] = np.maximum(boxes[:, 2:], boxes[:, :2] + 1)
    rects = ac.convert(boxes, "xyxy", "xywh").astype(np.int32)

    def run_opencv():
        return cv2.dnn.softNMSBoxes(rects, scores, 0.001, 0.3, 0, 0.5, OPENCV_METHODS[method])

    def check(ours, theirs):
        assert_mostly_close(
            scatter_scores(*ours, len(boxes)), scatter_scores(*theirs[::-1], len(boxes))
        )

    run_anchorcore, floor = (
        functools.partial(ac.soft_nms, method=method),
        2 if engine == "numba" else None,
    )
    peers = {"OpenCV": Peer(run_opencv, check)}
    return Case(
        f"Soft-NMS, {method}, {name}", run_anchorcore, (boxes, scores), peers, floor, engine
    )


def run_dense_matrix_nms(boxes, scores, labels):
    order = scores.argsort(descending=True, stable=True)
    boxes, labels = boxes[order], labels[order]
    squares = (torchvision.ops.box_iou(boxes, boxes) * (labels[:, None] == labels)).triu(1) ** 2
    exponents = (squares.amax(0)[:, None] - squares).amin(0)
    new_scores, positions = (scores[order] * torch.exp(2 * exponents)).sort(descending=True)
    return order[positions], new_scores


def create_matrix_nms_case(name, boxes, scores, labels):
    def run_anchorcore(boxes, scores, labels):
        return ac.matrix_nms(boxes, scores, method="gaussian", labels=labels)

    def check(ours, theirs):
        assert_close(scatter_scores(*ours, len(boxes)), scatter_scores(*theirs, len(boxes)))

    dense = functools.partial(run_dense_matrix_nms, *map(torch.from_numpy, (boxes, scores, labels)))
    peers = {"dense torch": Peer(dense, check)}
    return Case(f"Matrix NMS, {name}", run_anchorcore, (boxes, scores, labels), peers, 2)


def create_fusion_case(name, boxes, scores, labels, engine="numba"):
    boxes = (boxes - boxes.min()) / (boxes.max() - boxes.min())  # the peer clips to 0..1
    models = tuple(np.array_split(x, 3) for x in (boxes, scores, labels))

    def run_anchorcore(boxes, scores, labels):
        return ac.fuse_boxes(boxes, scores, labels=labels)

    def check(ours, theirs):
        assert_close(ours.scores, theirs[1])
        assert_mostly_close(
            *(np.sort(x, axis=0) for x in (ours.boxes, theirs[0]))
        )  # scores may tie

    peers = {"ensemble-boxes": Peer(lambda: ensemble_boxes.weighted_boxes_fusion(*models), check)}
    floor = None if engine != "numba" else 10 if len(boxes) >= 1000 else 2
    return Case(f"Fusion of 3 models, {name}", run_anchorcore, models, peers, floor, engine)


def create_merging_case(objects):
    """Cut each object of a lattice in two, as the edge of a tile does."""
    rng = np.random.default_rng(0)
    low = np.stack(np.divmod(rng.permutation(objects), round(objects**0.5)), 1) * 60
    boxes = np.concatenate([np.tile(low, 2) + part for part in ([0, 0, 40, 30], [25, 0, 48, 30])])
    boxes, scores = boxes.astype(np.float32), rng.random(2 * objects, np.float32)
    found = sv.Detections(boxes, confidence=scores)

    def run_supervision():
        return found.with_nmm(0.5, class_agnostic=True, overlap_metric=sv.OverlapMetric.IOS)

    def check(ours, theirs):
        assert_close(np.unique(ours.boxes, axis=0), np.unique(theirs.xyxy, axis=0))

    peers = {"supervision": Peer(run_supervision, check)}
    return Case(f"Merging, {len(boxes):,} boxes", ac.merge_boxes, (boxes, scores), peers, 2)


def cases(data):
    for n in (100, 1000, 10_000):
        for method in OPENCV_METHODS:
            yield create_soft_nms_case(f"{n:,} boxes", *inputs.generate_clustered_boxes(n), method)
    yield create_soft_nms_case(
        "1,000 boxes on 2 objects", *inputs.generate_clustered_boxes(1000, 500), "gaussian"
    )
    yield create_soft_nms_case(
        "1,000 boxes, without Numba", *inputs.generate_clustered_boxes(1000), "gaussian", "array"
    )
    for n in (100, 500, 3000):
        yield create_matrix_nms_case(
            f"{n:,} boxes", *inputs.generate_clustered_boxes(n), np.arange(n) % 5
        )
    for n in (100, 1000, 10_000):
        yield create_fusion_case(
            f"{n:,} boxes", *inputs.generate_clustered_boxes(n, 3), np.zeros(n, np.int64)
        )
    labeled_boxes = *inputs.generate_clustered_boxes(1000), np.arange(1000) % 5
    yield create_fusion_case("1,000 boxes in 5 classes", *labeled_boxes)
    yield create_fusion_case("1,000 boxes in 5 classes, without Numba", *labeled_boxes, "array")
    for objects in (50, 1000):
        yield create_merging_case(objects)
    if data:
        coco = np.load(data / "nms" / "coco_yolo_fastestv2.npz")
        boxes, scores, labels = (coco[f"{name}_2"] for name in ("boxes", "scores", "labels"))
        name = f"{len(boxes):,} real candidates"
        yield create_soft_nms_case(name, boxes, scores, "gaussian")
        yield create_matrix_nms_case(name, boxes, scores, labels.astype(np.int64))
        yield create_fusion_case(name, boxes, scores, labels.astype(np.int64))
