"""Rotated IoU and NMS, against powerboxes, torchvision and OpenCV."""

from functools import partial

import cv2
import numpy as np
import torch
import torchvision

import anchorcore as ac
from benchmarks.harness import Case, Peer
from benchmarks.peers import import_peer

powerboxes = import_peer("powerboxes")


def generate_rotated_boxes(n, extent, seed=0):
    """Scatter float32 boxes with sides of 10 to 100 evenly over a square."""
    low, high = [0, 0, 10, 10, -np.pi / 2], [extent, extent, 100, 100, np.pi / 2]
    return np.random.default_rng([seed, n]).uniform(low, high, (n, 5)).astype(np.float32)


def generate_candidates(objects, n):
    """Simulate a detector: jittered copies of the objects, with distinct scores."""
    rng = np.random.default_rng(n)
    boxes = objects[rng.integers(len(objects), size=n)]
    scale = np.column_stack([*[boxes[:, 2:4].min(1)] * 2, boxes[:, 2:4], np.ones(n)])
    boxes = boxes + rng.normal(0, 0.08, (n, 5)) * scale
    return boxes.astype(np.float32), ((rng.permutation(n) + 1) / n).astype(np.float32)


def convert_to_degrees(boxes):
    return boxes * [1, 1, 1, 1, 180 / np.pi]


def convert_for_opencv(boxes):
    return [((x, y), (w, h), angle) for x, y, w, h, angle in convert_to_degrees(boxes).tolist()]


def convert_for_torchvision(boxes):
    return torch.from_numpy(ac.rotated.convert(boxes, "anchorcore", "torchvision"))


def check_overlaps(ours, theirs):
    """The peers are wrong on a few pairs whose edges nearly coincide."""
    assert np.mean(~(abs(ours - np.asarray(theirs)) < 1e-3)) < 1e-3


def check_kept_indices(ours, theirs):
    """Allow for a few overlaps that lie within rounding of the threshold."""
    assert len(set(ours.tolist()) ^ set(np.asarray(theirs).tolist())) <= len(ours) // 200


def create_iou_case(name, a, b, floor=None, engine="numba"):
    degrees, tensors = (
        (convert_to_degrees(a), convert_to_degrees(b)),
        (convert_for_torchvision(a), convert_for_torchvision(b)),
    )

    def check_distance(ours, theirs):
        check_overlaps(ours, 1 - theirs)

    peers = {
        "torchvision": Peer(
            lambda: torchvision.ops.box_iou(*tensors, fmt="cxcywhr"), check_overlaps
        ),
    }
    if powerboxes:
        for peer_name, function in {
            "powerboxes": powerboxes.rotated_iou_distance,
            "powerboxes, parallel": powerboxes.parallel_rotated_iou_distance,
        }.items():
            peers[peer_name] = Peer(partial(function, *degrees), check_distance)
    name = f"rotated IoU, {len(a):,} x {len(b):,}, {name}"
    return Case(name, ac.rotated.iou, (a, b), peers, floor, engine)


def create_nms_case(name, boxes, scores, floor=None, engine="numba"):
    peers, arguments = {}, (convert_to_degrees(boxes), scores.astype(np.float64), 0.5, 0.0)
    if powerboxes:
        for peer_name, function in {
            "powerboxes": powerboxes.rotated_nms,
            "powerboxes, R-tree": powerboxes.rtree_rotated_nms,
        }.items():
            peers[peer_name] = Peer(partial(function, *arguments), check_kept_indices)
    if len(boxes) <= 2000:  # beyond that it takes seconds
        lists = convert_for_opencv(boxes), scores.tolist()
        peers["OpenCV"] = Peer(lambda: cv2.dnn.NMSBoxesRotated(*lists, 0.0, 0.5), lambda *_: None)
    name = f"rotated NMS, {len(boxes):,} boxes, {name}"
    return Case(name, ac.rotated.nms, (boxes, scores, 0.5), peers, floor, engine)


def cases(data):
    for engine, suffix in (("numba", ""), ("array", ", without Numba")):
        has_numba = engine == "numba"
        for n in (10, 100, 500) if has_numba else (500,):
            a, b = generate_rotated_boxes(n, 150), generate_rotated_boxes(n, 150, seed=1)
            yield create_iou_case(f"crowded{suffix}", a, b, 5 if has_numba else None, engine)
        for n in (100, 500, 2000) if has_numba else (500,):
            a, b = generate_rotated_boxes(n, 4000), generate_rotated_boxes(n, 4000, seed=1)
            yield create_iou_case(f"sparse{suffix}", a, b, 2 if has_numba else None, engine)
        for n in (200, 2000, 20_000) if has_numba else (2000,):
            boxes, scores = generate_candidates(generate_rotated_boxes(n // 20, 1000), n)
            floor = 3 if has_numba and n >= 2000 else None
            yield create_nms_case(f"clustered{suffix}", boxes, scores, floor, engine)
    yield create_nms_case(
        "sparse",
        generate_rotated_boxes(5000, 8000),
        generate_candidates(generate_rotated_boxes(1, 1), 5000)[1],
        3,
    )
    if data:
        labels = np.load(data / "gt" / "dota_rotated.npz")
        objects = ac.rotated.from_corners(labels["quads"][labels["image_index"] == 0])
        boxes, scores = generate_candidates(objects, 5000)
        yield create_iou_case("DOTA", boxes[:2000], objects, 2)
        yield create_nms_case("DOTA", boxes, scores, 3)
