"""Functions of single boxes, at tiny, usual and ten times usual sizes."""

from functools import partial

import numpy as np
import supervision
import torch
from torchvision import ops
from torchvision.models.detection._utils import BoxCoder
from torchvision.transforms.v2.functional import horizontal_flip_bounding_boxes
from torchvision.tv_tensors import BoundingBoxFormat

import anchorcore as ac
from benchmarks import inputs
from benchmarks.harness import Case, Peer, assert_close
from benchmarks.peers import import_peer

powerboxes = import_peer("powerboxes")

IMAGE_SIZE = (800, 1000)
CODER, PEER_CODER = ac.coders.Delta(weights=(10, 10, 5, 5)), BoxCoder((10, 10, 5, 5))


def generate_box_cases(n):
    a, b = inputs.generate_boxes(n), inputs.generate_boxes(n, seed=1)
    deltas = np.random.default_rng(0).normal(size=a.shape).astype(np.float32)
    tensor_a, tensor_b, tensor_deltas = map(torch.from_numpy, (a, b, deltas))

    def create_case(name, ours, arrays, **peers):
        peers = {key: p if isinstance(p, Peer) else Peer(p) for key, p in peers.items() if p}
        return Case(f"`{name}`, {n:,}", ours, arrays, peers)

    def decode(deltas, anchors):
        return CODER.decode(deltas, anchors=anchors)

    def encode(boxes, anchors):
        return CODER.encode(boxes, anchors=anchors)

    scale = np.float32([1000, 800, 1000, 800])
    yield create_case(
        "convert",
        partial(ac.convert, src="xyxy", dst="cxcywh"),
        (a,),
        torchvision=partial(ops.box_convert, tensor_a, "xyxy", "cxcywh"),
        powerboxes=powerboxes and partial(powerboxes.box_convert, a, "xyxy", "cxcywh"),
    )
    yield create_case(
        "area",
        ac.area,
        (a,),
        torchvision=partial(ops.box_area, tensor_a),
        powerboxes=powerboxes and partial(powerboxes.boxes_areas, a),
    )
    yield create_case(
        "is_valid",
        partial(ac.is_valid, min_size=20),
        (a,),
        torchvision=Peer(
            partial(ops.remove_small_boxes, tensor_a, 20),
            lambda ours, theirs: assert_close(np.flatnonzero(ours), theirs),
        ),
    )
    yield create_case(
        "clip",
        partial(ac.clip, image_size=IMAGE_SIZE),
        (a,),
        torchvision=partial(ops.clip_boxes_to_image, tensor_a, IMAGE_SIZE),
        supervision=partial(supervision.clip_boxes, a, IMAGE_SIZE[::-1]),
    )
    flip = partial(horizontal_flip_bounding_boxes, tensor_a, BoundingBoxFormat.XYXY, IMAGE_SIZE)
    yield create_case("flip", partial(ac.flip, image_size=IMAGE_SIZE), (a,), torchvision=flip)
    yield create_case(
        "normalize", partial(ac.normalize, image_size=IMAGE_SIZE), (a,), NumPy=lambda: a / scale
    )
    yield create_case(
        "denormalize", partial(ac.denormalize, image_size=IMAGE_SIZE), (a,), NumPy=lambda: a * scale
    )
    yield create_case(
        "aligned_iou, giou",
        partial(ac.aligned_iou, kind="giou"),
        (a, b),
        torchvision=Peer(
            partial(ops.generalized_box_iou_loss, tensor_a, tensor_b),
            lambda ours, theirs: assert_close(1 - ours, theirs),
        ),
    )
    yield create_case(
        "Delta.encode",
        encode,
        (a, b),
        torchvision=partial(PEER_CODER.encode_single, tensor_a, tensor_b),
    )
    yield create_case(
        "Delta.decode",
        decode,
        (deltas, b),
        torchvision=partial(PEER_CODER.decode_single, tensor_deltas, tensor_b),
    )


def create_mask_case(count, side):
    boxes = inputs.generate_objects(count, image_size=(side, side))[:, :, None, None]
    y, x = np.ogrid[:side, :side]
    masks = (x >= boxes[:, 0]) & (y >= boxes[:, 1]) & (x <= boxes[:, 2]) & (y <= boxes[:, 3])

    def check_inclusive_corners(ours, theirs):
        assert_close(ours - [0, 0, 1, 1], np.asarray(theirs, float))

    peers = {
        "torchvision": Peer(
            partial(ops.masks_to_boxes, torch.from_numpy(masks)), check_inclusive_corners
        ),
        "supervision": Peer(partial(supervision.mask_to_xyxy, masks), check_inclusive_corners),
    }
    if powerboxes:
        peers["powerboxes"] = Peer(
            partial(powerboxes.masks_to_boxes, masks), check_inclusive_corners
        )
    return Case(
        f"`boxes_from_masks`, {count} of {side} x {side}", ac.boxes_from_masks, (masks,), peers
    )


def cases(_):
    for n in (10, 20_000, 200_000):
        yield from generate_box_cases(n)
    yield create_mask_case(20, 640)
    yield create_mask_case(200, 640)
