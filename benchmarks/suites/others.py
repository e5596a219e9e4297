"""The functions that no other suite times. Those without a peer are compared with memory speed."""

from functools import partial

import numpy as np
import torch
from ultralytics.utils import metrics, ops, tal

import anchorcore as ac
from benchmarks import inputs
from benchmarks.harness import Case, Peer, as_tensors, assert_close
from benchmarks.suites.rotated import generate_rotated_boxes
from benchmarks.suites.yolo import COCO, SIZE, STRIDES

ANCHOR_SET = ac.yolo.AnchorSet(COCO, strides=STRIDES)
TYPICAL_BOX_COUNT = 20_000


def bind_anchors(method):
    return lambda x, anchors: method(x, anchors=anchors)


def generate_upright_cases(n):
    boxes, letterbox = (
        inputs.generate_objects(n),
        ac.Letterbox(image_size=(960, 1280), input_size=640),
    )
    tensor, coder = torch.from_numpy(boxes), ac.coders.DFL(16)
    peer = Peer(lambda: ops.scale_boxes(SIZE, tensor.clone(), (960, 1280)))
    to_original, floor = (
        partial(letterbox.to_original, clip=True),
        2 if n >= TYPICAL_BOX_COUNT else None,
    )
    yield Case(
        f"`Letterbox.to_original`, {n:,}", to_original, (boxes,), {"ultralytics": peer}, floor
    )
    for name, call, arrays in [
        ("Letterbox.to_input", letterbox.to_input, [boxes]),
        ("DFL.bin_targets", coder.bin_targets, [boxes / 50]),
        ("AnchorSet.cells", partial(ANCHOR_SET.cells, image_size=SIZE), [boxes]),
    ]:
        yield Case(f"`{name}`, {n:,}", call, tuple(arrays))


def generate_rotated_cases(n):
    a = generate_rotated_boxes(n, 1000)
    b = a + np.random.default_rng(0).normal(0, [5, 5, 2, 2, 0.1], a.shape).astype(np.float32)
    tensor_a, tensor_b, floor = *as_tensors((a, b)), 2 if n >= TYPICAL_BOX_COUNT else None

    def check_corners(ours, theirs):
        np.testing.assert_allclose(np.sort(ours, -2), np.sort(theirs, -2), atol=1e-3)

    def check_areas(ours, theirs):
        np.testing.assert_allclose(ours[:, 2:4].prod(1), theirs[:, 2:4].prod(1), rtol=1e-3)

    def check_probiou(ours, theirs):  # the peer adds an epsilon
        np.testing.assert_allclose(ours, theirs[:, 0], atol=1e-2)

    quads = ac.rotated.to_corners(a)
    for name, call, arrays, peer in [
        (
            "to_corners",
            ac.rotated.to_corners,
            (a,),
            Peer(partial(ops.xywhr2xyxyxyxy, tensor_a), check_corners),
        ),
        (
            "from_corners",
            ac.rotated.from_corners,
            (quads,),
            Peer(partial(ops.xyxyxyxy2xywhr, quads), check_areas),
        ),
        (
            "aligned_iou, probiou",
            partial(ac.rotated.aligned_iou, kind="probiou"),
            (a, b),
            Peer(partial(metrics.probiou, tensor_a, tensor_b), check_probiou),
        ),
    ]:
        yield Case(f"`rotated.{name}`, {n:,}", call, arrays, {"ultralytics": peer}, floor)

    coder = ac.rotated.Delta(frame="anchor", weights=(1, 1, 1, 1, 1))
    for name, call, arrays in [
        ("convert", partial(ac.rotated.convert, src="anchorcore", dst="opencv"), [a]),
        ("enclosing_boxes", ac.rotated.enclosing_boxes, [a]),
        ("from_xyxy", ac.rotated.from_xyxy, [inputs.generate_boxes(n)]),
        ("aligned_iou", ac.rotated.aligned_iou, [a, b]),
        ("Delta.encode", bind_anchors(coder.encode), [b, a]),
        ("Delta.decode", bind_anchors(coder.decode), [coder.encode(b, anchors=a), a]),
    ]:
        yield Case(f"`rotated.{name}`, {n:,}", call, tuple(arrays))


def generate_rotated_batch_cases(image_count):
    grid = ac.anchors.retinanet(SIZE, convention="mmdet")
    anchors, rng = ac.rotated.anchors(grid, [0]).boxes, np.random.default_rng(0)
    objects = np.stack([generate_rotated_boxes(20, 640, seed) for seed in range(image_count)])
    name = f"`rotated.max_iou`, {len(anchors):,} anchors, {image_count} x 20 objects"
    yield Case(name, ac.rotated.max_iou, (anchors, objects))
    boxes = np.stack([generate_rotated_boxes(8400, 640, seed) for seed in range(image_count)])
    scores = rng.random((image_count, 8400, 15), np.float32) ** 600
    yield Case(f"`rotated.detect`, {image_count} x 8,400", ac.rotated.detect, (boxes, scores))


def generate_grid_cases(side):
    like, size = np.empty(0, np.float32), (side, side)
    feature_maps = [torch.empty(1, 0, side // stride, side // stride) for stride in STRIDES]

    def check_points(ours, theirs):
        assert_close(ours.centers, theirs[0] * theirs[1])

    def bind_arguments(function, *arguments):
        return lambda like: function(*arguments, like=like)

    peer = Peer(partial(tal.make_anchors, feature_maps, STRIDES), check_points)
    points = bind_arguments(ac.anchors.points, size, STRIDES)
    yield Case(f"`anchors.points`, {side} pixels", points, (like,), {"ultralytics": peer})
    yield Case(
        f"`AnchorSet.on_image`, {side} pixels", bind_arguments(ANCHOR_SET.on_image, size), (like,)
    )
    grid = ac.anchors.retinanet(size, convention="mmdet")
    for name, call in {
        "anchors.valid_mask": partial(ac.anchors.valid_mask, image_size=(side / 2, side)),
        "rotated.anchors": partial(ac.rotated.anchors, angles=[-1, 0, 1]),
    }.items():
        yield Case(f"`{name}`, {len(grid):,} anchors", call, (grid,))


def generate_yolo_cases(image_count):
    rng, objects = np.random.default_rng(image_count), inputs.generate_objects(image_count, 20)
    levels = [
        rng.standard_normal((image_count, 255, 640 // t, 640 // t), np.float32) for t in STRIDES
    ]
    head = {"version": "v5", "anchors": ANCHOR_SET}
    boxes = ac.yolo.decode_boxes(levels, **head)
    for name, call, arrays in [
        ("decode", partial(ac.yolo.decode, **head), [levels]),
        ("flatten", partial(ac.yolo.flatten, **head), [levels]),
        ("encode", partial(ac.yolo.encode, image_size=SIZE, **head), [boxes]),
    ]:
        yield Case(f"`yolo.{name}`, v5, {image_count} x 25,200 rows", call, tuple(arrays))

    def assign_v3(objects, boxes):
        assignment = ac.yolo.assign_v3(ANCHOR_SET, objects, image_size=SIZE, pred_boxes=boxes)
        return assignment.owner, assignment.ignored

    assign_mmdet, size = (
        partial(ac.yolo.assign_mmdet, ANCHOR_SET, image_size=SIZE),
        f"{image_count} x 20 objects",
    )
    yield Case(f"`yolo.assign_v3`, {size}", assign_v3, (objects, boxes))
    yield Case(f"`yolo.assign_mmdet`, {size}", assign_mmdet, (objects,))


def cases(_):
    for n in (10, TYPICAL_BOX_COUNT, 10 * TYPICAL_BOX_COUNT):
        yield from generate_upright_cases(n)
        yield from generate_rotated_cases(n)
    for side in (640, 2048):
        yield from generate_grid_cases(side)
    for image_count in (1, 16):
        yield from generate_yolo_cases(image_count)
        yield from generate_rotated_batch_cases(image_count)
