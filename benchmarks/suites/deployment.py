"""Masks from prototypes, and the geometry of augmentation."""

import numpy as np
import torch
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional
from ultralytics.utils import ops

import anchorcore as ac
from benchmarks import inputs
from benchmarks.harness import Case, Peer, assert_close

INPUT_SIZE = (640, 640)


def create_mask_case(count):
    rng, boxes = np.random.default_rng(count), inputs.generate_objects(count)
    coefficients = rng.standard_normal((count, 32), np.float32)
    prototypes = rng.standard_normal((32, 160, 160), np.float32)
    tensors = [torch.from_numpy(x) for x in (prototypes, coefficients, boxes)]

    def decode_masks(coefficients, prototypes, boxes, index):
        detections = ac.Detections(boxes, boxes[:, 0], index, index)
        return ac.yolo.decode_masks(coefficients, prototypes, detections, input_size=INPUT_SIZE)

    def compare_masks(masks, peer_masks):
        assert np.mean(masks != peer_masks.numpy()) < 1e-5

    peer = Peer(lambda: ops.process_mask(*tensors, INPUT_SIZE, upsample=True), compare_masks)
    arrays = coefficients, prototypes, boxes, np.arange(count)
    return Case(f"`yolo.decode_masks`, {count} at 640", decode_masks, arrays, {"ultralytics": peer})


def create_transform_cases(count):
    boxes, cos, sin = inputs.generate_objects(count), np.cos(0.5), np.sin(0.5)
    wrapped = tv_tensors.BoundingBoxes(
        boxes, format="XYXY", canvas_size=INPUT_SIZE, clamping_mode=None
    )
    options = {"translate": [0, 0], "scale": 1.0, "shear": [0, 0], "center": [0, 0]}
    peer = Peer(
        lambda: functional.affine(wrapped, float(np.degrees(0.5)), **options), compare_boxes
    )
    arrays = boxes, np.float32([[cos, -sin, 0], [sin, cos, 0]])
    yield Case(f"`transform_boxes`, {count:,}", ac.transform_boxes, arrays, {"torchvision": peer})

    clamped = tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=INPUT_SIZE)
    peer = Peer(
        lambda: functional.sanitize_bounding_boxes(functional.crop(clamped, 50, 100, 300, 400)),
        lambda result, peer_result: assert_close(result.boxes[result.valid], peer_result[0]),
    )
    yield Case(
        f"`crop_boxes`, {count:,}",
        lambda x, region: ac.crop_boxes(x, region, min_size=1),
        (boxes, np.float32([100, 50, 500, 350])),
        {"torchvision": peer},
    )


def compare_boxes(boxes, peer_boxes):
    np.testing.assert_allclose(boxes, peer_boxes, atol=1e-3)


def cases(data):
    yield from map(create_mask_case, [5, 50])
    for count in 20, 20_000:
        yield from create_transform_cases(count)
