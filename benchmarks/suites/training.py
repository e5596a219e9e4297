"""RetinaNet's training targets and post-processing, against torchvision's."""

from functools import partial

import numpy as np
import torch
from torchvision import ops
from torchvision.models.detection._utils import BoxCoder, Matcher

import anchorcore as ac
from benchmarks import inputs
from benchmarks.harness import Case, Peer, assert_close

IMAGE_SIZE = (800, 1344)
MATCHER, PEER_CODER = Matcher(0.5, 0.4, allow_low_quality_matches=True), BoxCoder((1, 1, 1, 1))
CODER = ac.coders.Delta(weights=(1, 1, 1, 1))
assign_anchors = partial(ac.assign.max_iou, rescue="anchor")
generate_objects = partial(inputs.generate_objects, image_size=IMAGE_SIZE)


def create_matching_case(anchors, boxes, floor, engine="numba", suffix=""):
    pair = torch.from_numpy(boxes), torch.from_numpy(anchors)
    peer = Peer(
        lambda: MATCHER(ops.box_iou(*pair)),
        lambda ours, theirs: assert_close(np.where(ours.ignored, -2, ours.index), theirs),
    )
    name = f"`max_iou`, {len(anchors):,} anchors x {len(boxes)}{suffix}"
    return Case(name, assign_anchors, (anchors, boxes), {"torchvision": peer}, floor, engine)


def generate_worst_cases(anchors, boxes):
    huge = np.float32([[0, 0, *IMAGE_SIZE[::-1]]])
    tiny = np.hstack([boxes[:, :2], boxes[:, :2] + 6])
    shuffled = np.random.default_rng(0).permutation(anchors)
    yield create_matching_case(
        anchors, np.tile(huge, (len(boxes), 1)), 2, suffix=", all huge and identical"
    )
    yield create_matching_case(
        anchors, np.vstack([tiny[1:], huge]), 2, suffix=", tiny and one huge"
    )
    yield create_matching_case(shuffled, boxes, 2, suffix=", anchors shuffled")


def create_targets_case(anchors, image_count=8, count=20):
    boxes = generate_objects(image_count, count)
    labels = np.arange(image_count * count).reshape(image_count, count) % 80

    def run_ours(anchors, boxes, labels):
        return assign_anchors(anchors, boxes).targets(boxes, labels, coder=CODER, background=-1)

    def run_peer(anchors, boxes, labels):
        index = MATCHER(ops.box_iou(boxes, anchors))
        positive = index >= 0  # as RetinaNet does, encode the positive anchors only
        codes = PEER_CODER.encode_single(boxes[index[positive]], anchors[positive])
        return torch.where(positive, labels[index.clamp(min=0)], -1), codes

    def check_targets(ours, theirs):
        for i, (classes, codes) in enumerate(theirs):
            assert_close((ours.labels[i], ours.boxes[i][ours.box_mask[i]]), (classes, codes))

    anchor_tensor, *per_image = map(torch.from_numpy, (anchors, boxes, labels))
    peer = Peer(
        lambda: [run_peer(anchor_tensor, *image) for image in zip(*per_image, strict=True)],
        check_targets,
    )
    name = f"`max_iou` and `targets`, {image_count} images x {count}"
    return Case(name, run_ours, (anchors, boxes, labels), {"torchvision": peer}, 10)


def create_detection_case(image_count, n=8732, classes=80):
    rng = np.random.default_rng(0)
    boxes = np.stack([inputs.generate_clustered_boxes(n, seed=i)[0] for i in range(image_count)])
    scores = rng.random((image_count, n, classes), np.float32) ** 3000

    def run_peer(boxes, scores):
        best, labels = scores.max(1)
        index = torch.nonzero(best > 0.25)[:, 0]
        return index[ops.batched_nms(boxes[index], best[index], labels[index], 0.45)[:300]]

    tensors = torch.from_numpy(boxes), torch.from_numpy(scores)
    peer = Peer(
        lambda: [run_peer(*image) for image in zip(*tensors, strict=True)],
        lambda ours, theirs: assert_close([image.index for image in ours], theirs),
    )
    name = f"`detect`, {image_count} x {n:,} boxes x {classes} classes"
    return Case(name, ac.detect, (boxes, scores), {"torchvision": peer}, 2)


def cases(_):
    anchors = ac.anchors.retinanet(IMAGE_SIZE, convention="torchvision").boxes
    for count, floor in ((7, 15), (50, 50), (300, 50)):
        yield create_matching_case(anchors, generate_objects(count), floor)
    for count in (7, 50, 300):
        yield create_matching_case(anchors, generate_objects(count), 8, "array", ", without Numba")
    yield create_matching_case(anchors[::2000], generate_objects(2), 2)
    yield from generate_worst_cases(anchors, generate_objects(50))
    yield create_targets_case(anchors)
    yield from map(create_detection_case, (1, 16))
