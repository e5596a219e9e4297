"""Assigners, against torchvision, ultralytics and the method of "Dive into Deep Learning"."""

import numpy as np
import torch
from torchvision import ops
from torchvision.models.detection._utils import Matcher

import anchorcore as ac
from benchmarks import inputs
from benchmarks.gpu_harness import Case
from benchmarks.peers import import_peer


def create_max_iou_case(device, image_count=16, size=(800, 1344), object_count=50):
    boxes = torch.from_numpy(
        inputs.generate_objects(image_count, object_count, image_size=size)
    ).to(device)
    anchors = ac.anchors.retinanet(size, convention="torchvision", like=boxes).boxes
    matcher = Matcher(0.5, 0.4, allow_low_quality_matches=True)
    return Case(
        f"`max_iou`, {image_count} x {len(anchors):,} anchors x {object_count}",
        lambda: ac.assign.max_iou(anchors, boxes, rescue="anchor"),
        "torchvision, per image",
        lambda: [matcher(ops.box_iou(objects, anchors)) for objects in boxes],
        lambda ours, theirs: torch.equal(
            ours.index.masked_fill(ours.ignored, -2), torch.stack(theirs)
        ),
        10,
    )


def create_task_aligned_case(
    tal, device, image_count, object_count, floor, size=640, class_count=80
):
    torch.manual_seed(0)
    boxes = inputs.generate_objects(image_count, object_count, image_size=(size, size))
    boxes = torch.from_numpy(boxes).to(device)
    points = ac.anchors.points(size, (8, 16, 32), like=boxes)
    labels = torch.randint(class_count, (image_count, object_count), device=device)
    distances = (
        0.5 + 5 * torch.rand(2, image_count, len(points), 2, device=device)
    ) * points.strides
    pred = torch.cat([points.centers - distances[0], points.centers + distances[1]], -1)
    probs = torch.rand(image_count, len(points), class_count, device=device)
    assigner = tal.TaskAlignedAssigner(10, class_count, 0.5, 6.0)
    peer_inputs = (
        probs,
        pred,
        points.centers,
        labels[..., None],
        boxes,
        torch.ones_like(boxes[..., :1]),
    )

    def agree(ours, theirs):  # except for near-ties
        *_, soft_targets, _, index = theirs
        quality = soft_targets.sum(-1)
        differs = ((ours.index != index) & (quality > 0)) | ((ours.quality - quality).abs() > 1e-3)
        return differs.sum() <= 0.01 * ours.positive.sum()

    return Case(
        f"`task_aligned`, {image_count} x {len(points):,} points x {object_count}",
        lambda: ac.assign.task_aligned(points, boxes, labels, pred, probs),
        "ultralytics",
        lambda: assigner(*peer_inputs),
        agree,
        floor,
    )


def compute_book_targets(anchors, labels):
    """Follow the book: a threshold, then one argmax of the IoU matrix per object, per image."""
    results = []
    for rows in labels:
        iou = ops.box_iou(anchors, rows[:, 1:])
        best_iou, best_object = iou.max(1)
        index = torch.full_like(best_object, -1)
        index[best_iou >= 0.5] = best_object[best_iou >= 0.5]
        for _ in rows:
            position = iou.argmax()
            anchor, column = position // len(rows), position % len(rows)
            index[anchor], iou[:, column], iou[anchor] = column, -1, -1
        positives = torch.nonzero(index >= 0)[:, 0]
        classes, boxes = torch.zeros_like(index), torch.zeros_like(anchors)
        classes[positives] = rows[index[positives], 0].long() + 1
        boxes[positives] = rows[index[positives], 1:]
        target, prior = (ops.box_convert(x, "xyxy", "cxcywh") for x in (boxes, anchors))
        shift = 10 * (target[:, :2] - prior[:, :2]) / prior[:, 2:]
        offsets = torch.cat([shift, 5 * torch.log(1e-6 + target[:, 2:] / prior[:, 2:])], 1)
        mask = (index >= 0).float()[:, None].repeat(1, 4)
        results.append(((offsets * mask).flatten(), mask.flatten(), classes))
    return [torch.stack(parts) for parts in zip(*results, strict=True)]


def create_multibox_case(device, image_size, image_count, object_count):
    image = torch.empty(image_size, device=device)
    anchors = ac.d2l.multibox_prior(image, [0.75, 0.5, 0.25], [1, 2, 0.5])
    boxes = inputs.generate_objects(image_count, object_count, image_size=(1, 1))
    classes = np.random.default_rng(0).integers(0, 5, (image_count, object_count, 1))
    labels = torch.from_numpy(np.concatenate([classes, boxes], -1, dtype=np.float32)).to(device)
    return Case(
        f"`d2l.multibox_target`, {image_count} x {anchors.shape[1]:,} anchors x {object_count}",
        lambda: ac.d2l.multibox_target(anchors, labels),
        "the book's method",
        lambda: compute_book_targets(anchors[0], labels),
        lambda ours, theirs: all(
            torch.allclose(x, y, atol=1e-3) for x, y in zip(ours, theirs, strict=True)
        ),
        4,
    )


def cases(device):
    yield create_max_iou_case(device)
    if tal := import_peer("ultralytics.utils.tal"):
        yield create_task_aligned_case(tal, device, 16, 20, floor=4)
        yield create_task_aligned_case(tal, device, 64, 100, floor=4)
    yield create_multibox_case(device, (561, 728), 1, 2)
    yield create_multibox_case(device, (32, 32), 32, 3)
