"""The number of GPU operations of each assigner, at a training batch's size."""

import numpy as np
import pytest

import anchorcore as ac
from tests.backends import KERNEL_BACKENDS
from tests.strategies import random_boxes

if not KERNEL_BACKENDS:
    pytest.skip("needs torch and Triton", allow_module_level=True)

import torch

from tests.engines.launches import count_launches

BACKEND = KERNEL_BACKENDS[0]
YOLO_ANCHORS = ac.yolo.AnchorSet([[10, 13], [30, 61], [116, 90]], strides=[8, 16, 32])


def create_calls(image_count, object_count, size):
    """Return each call with its budget."""
    rng = np.random.default_rng(0)
    boxes = BACKEND(random_boxes(rng, image_count, object_count, extent=size))
    labels = BACKEND(rng.integers(3, size=(image_count, object_count)))
    points, options = ac.anchors.points(size, [8, 16, 32], like=boxes), {"valid": labels > 0}
    pred = points.boxes.expand(image_count, -1, -1)
    probs = torch.full_like(pred, 0.5)
    half = probs.half()
    rotated = [ac.rotated.from_xyxy(x) for x in (boxes, pred)]
    rows = torch.cat([labels[..., None], boxes], -1)
    match, coder = ac.assign.max_iou(points, boxes), ac.coders.Delta(weights=(1, 1, 1, 1))
    inputs, yolo = (boxes, labels, pred, probs), {"image_size": size, **options}
    return {
        "task_aligned": (5, lambda: ac.assign.task_aligned(points, *inputs, **options)),
        "task_aligned of logits": (
            5,
            lambda: ac.assign.task_aligned(
                points, *inputs[:3], half, from_logits=True, max_positives=1
            ),
        ),
        "task_aligned of plain points": (
            8,
            lambda: ac.assign.task_aligned(points.centers, *inputs),
        ),
        "rotated.task_aligned": (
            5,
            lambda: ac.rotated.task_aligned(points, rotated[0], labels, rotated[1], probs),
        ),
        "simota": (8, lambda: ac.assign.simota(points, *inputs, **options)),
        "atss": (8, lambda: ac.assign.atss(points, boxes, **options)),
        "fcos": (3, lambda: ac.assign.fcos(points, boxes, **options)),
        "max_iou": (4, lambda: ac.assign.max_iou(points, boxes, min_iou=0.3, **options)),
        "max_iou of SSD": (4, lambda: ac.assign.max_iou(points, boxes, rescue="first")),
        "greedy": (6, lambda: ac.assign.greedy(points, boxes, **options)),
        "targets": (1, lambda: match.targets(boxes, labels, coder=coder, background=-1)),
        "soft_targets": (2, lambda: match.soft_targets(labels, num_classes=3)),
        "multibox_target": (5, lambda: ac.d2l.multibox_target(points.boxes, rows)),
        "yolo.assign_v3": (7, lambda: ac.yolo.assign_v3(YOLO_ANCHORS, boxes, **yolo)),
        "yolo.assign_v5": (3, lambda: ac.yolo.assign_v5(YOLO_ANCHORS, boxes, **yolo)),
        "yolo.assign_mmdet": (7, lambda: ac.yolo.assign_mmdet(YOLO_ANCHORS, boxes, **yolo)),
    }


@pytest.mark.parametrize("shape", [(1, 2, 64), (64, 100, 640)], ids=str)
def test_assigners_stay_within_their_launch_budgets(shape):
    excess = {}
    for name, (budget, call) in create_calls(*shape).items():
        with ac.engine("triton"):
            count = count_launches(call, stub=True)
        # A CPU tensor gets a new copy of each constant table, which a GPU caches.
        uploads = count.torch_operations["_to_copy"] + count.torch_operations["clone"]
        if count.total - uploads * (BACKEND.library == "torch") > budget or count.synchronizations:
            excess[name] = count
    assert not excess
