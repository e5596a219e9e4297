"""Anchor-free assigners, sampling and distance coders.

Where no package has an assigner, the peer is the tests' dense version, run on torch.
"""

import types
from functools import partial

import numpy as np
import torch
from torchvision.models.detection._utils import BalancedPositiveNegativeSampler, BoxLinearCoder
from torchvision.models.detection.fcos import FCOS
from ultralytics.nn.modules import DFL
from ultralytics.utils.tal import TaskAlignedAssigner, dist2bbox

import anchorcore as ac
from benchmarks import inputs
from benchmarks.harness import Case, Peer, as_tensors, assert_close
from tests.assign import dense

CLASSES, LARGE = 80, (800, 1344)
YOLO = ac.anchors.points(640, [8, 16, 32])
STRIDES = [8, 16, 32, 64, 128]
FCOS_POINTS = ac.anchors.points(LARGE, STRIDES)
ATSS_ANCHORS = ac.anchors.pyramid(
    LARGE, sizes=[8 * t for t in STRIDES], ratios=[1], strides=STRIDES, convention="mmdet"
)


def create_head_inputs(points, images, count):
    """Return an assigner's arguments. The predicted boxes are a few strides wide."""
    rng, shape = np.random.default_rng([images, count]), (images, len(points))
    distances = rng.uniform(0.5, 6, (*shape, 4)).astype(np.float32)
    pred = ac.coders.Distance(unit="strides").decode(distances, anchors=points)
    probs = rng.random((*shape, CLASSES), np.float32) ** 4 * 0.98 + 0.01
    labels = rng.integers(CLASSES, size=(images, count))
    return points, inputs.generate_objects(images, count), labels, pred, probs


def assert_nearly_equal(ours, theirs):
    """Require equal assignments, but for a near-tie in a thousand positives."""
    theirs = np.asarray(theirs)
    assert (ours != theirs).sum() <= (theirs >= 0).sum() // 1000, (ours != theirs).sum()
    return ours == theirs


def create_dense_peer(assigner, arrays, **options):
    grid, *batches = as_tensors(arrays)
    call, images = partial(assigner, grid, **options), list(zip(*batches, strict=True))

    def check_result(ours, theirs):
        index, quality = (torch.stack(x).numpy() for x in zip(*theirs, strict=True))
        agree = assert_nearly_equal(ours.index, index)
        assert_close(ours.quality[agree], quality[agree])

    return {"dense torch": Peer(lambda: [call(*image) for image in images], check_result)}


def create_task_aligned_cases(images, count, floor):
    arrays, ours = create_head_inputs(YOLO, images, count), ac.assign.task_aligned
    points, boxes, labels, pred, probs = as_tensors(arrays)
    assigner, mask = TaskAlignedAssigner(10, CLASSES, 0.5, 6.0), torch.ones(images, count, 1)
    theirs = partial(assigner, probs, pred, points.centers, labels[..., None], boxes, mask)

    def check_result(match, theirs):
        *_, soft, positive, index = theirs
        assert_nearly_equal(match.index, torch.where(positive & (soft.sum(-1) > 0), index, -1))
        assert_close(match.quality, soft.sum(-1))

    def assign_with_targets(points, boxes, labels, *predictions):
        match = ours(points, boxes, labels, *predictions)
        targets = match.targets(boxes, labels, coder=None, background=CLASSES)
        return targets, match.soft_targets(labels, num_classes=CLASSES)

    name = f"`task_aligned`, 8,400 points, {images} x {count} objects"
    yield Case(name, ours, arrays, {"ultralytics": Peer(theirs, check_result)}, floor)
    peer = Peer(theirs, lambda ours, theirs: assert_close(ours[1], theirs[2]))
    yield Case(f"{name}, with dense targets", assign_with_targets, arrays, {"ultralytics": peer})


def create_center_cases(images, count):
    objects, size = (
        inputs.generate_objects(images, count, image_size=LARGE),
        f"{images} x {count} objects",
    )
    arrays = ATSS_ANCHORS, objects
    peers = create_dense_peer(dense.atss, arrays)
    yield Case(f"`atss`, 22,400 anchors, {size}", ac.assign.atss, arrays, peers, 5)

    # Given a head whose loss is its last argument, torchvision's model returns its matches.
    model = types.SimpleNamespace(
        center_sampling_radius=1.5, head=types.SimpleNamespace(compute_loss=lambda *args: args[-1])
    )
    targets = [{"boxes": boxes} for boxes in as_tensors(objects)]
    anchors = [torch.from_numpy(FCOS_POINTS.boxes)] * images
    counts = [level.span.stop - level.start for level in FCOS_POINTS.levels]
    arrays = FCOS_POINTS, objects
    peers = create_dense_peer(dense.fcos, arrays, rescue=False)
    peers["torchvision"] = Peer(
        partial(FCOS.compute_loss, model, targets, None, anchors, counts),
        lambda ours, theirs: assert_close(
            ours.positive, torch.stack(theirs) >= 0
        ),  # it rounds areas
    )
    ours = partial(ac.assign.fcos, rescue=False)
    yield Case(f"`fcos`, 22,400 points, {size}", ours, arrays, peers, 5)


def create_simota_case(images, count):
    arrays = create_head_inputs(YOLO, images, count)
    name, peers = (
        f"`simota`, 8,400 points, {images} x {count} objects",
        create_dense_peer(dense.simota, arrays),
    )
    return Case(name, ac.assign.simota, arrays, peers, 5)


def prepare_sampler(sampler, anchors, images, image_size):
    """Return a call of `sampler` on a match's arrays, those arrays, and torchvision's labels."""
    match = ac.assign.max_iou(anchors, inputs.generate_objects(images, 10, image_size=image_size))
    labels = torch.from_numpy(np.where(match.ignored, -1, match.positive))

    def ours(index, ignored, quality, *others):
        return sampler(ac.assign.Match(index, ignored, quality, None, 10), *others)

    return ours, (match.index, match.ignored, match.quality), labels


def create_mining_case(images):
    anchors = inputs.generate_objects(8732, image_size=(300, 300), seed=1)
    ours, arrays, labels = prepare_sampler(ac.assign.hard_negatives, anchors, images, (300, 300))
    loss = np.random.default_rng(0).permutation(images * 8732).reshape(images, -1).astype("f4")
    tensor = torch.from_numpy(loss)

    def theirs():  # SSD's way: a loss's rank is the order of the order
        order = tensor.masked_fill(labels != 0, -torch.inf).argsort(1, descending=True)
        return (order.argsort(1) < 3 * (labels > 0).sum(1, keepdim=True)) & (labels == 0)

    peer = Peer(theirs, lambda ours, theirs: assert_close(ours.negative, theirs))
    name = f"`hard_negatives`, 8,732 anchors, {images} images"
    return Case(name, ours, (*arrays, loss), {"two sorts in torch": peer}, 2)


def create_sampling_case(images):
    anchors = ac.anchors.retinanet(LARGE, convention="torchvision")
    ours, arrays, labels = prepare_sampler(
        partial(ac.assign.sample, seed=0), anchors, images, LARGE
    )

    def check_result(ours, theirs):
        assert_close(
            [ours.positive.sum(1), ours.negative.sum(1)], [torch.stack(x).sum(1) for x in theirs]
        )

    peer = Peer(partial(BalancedPositiveNegativeSampler(256, 0.5), list(labels)), check_result)
    name = f"`sample`, {len(anchors):,} anchors, {images} images"
    return Case(name, ours, arrays, {"torchvision": peer}, 2)


def create_distance_cases(count):
    boxes, anchors = inputs.generate_boxes(count), inputs.generate_boxes(count, seed=1)
    coder, theirs = ac.coders.Distance(unit="anchors"), BoxLinearCoder()
    codes = coder.encode(boxes, anchors=anchors)
    for name, x in (("encode", boxes), ("decode", codes)):
        pair = as_tensors((anchors, x) if name == "encode" else (x, anchors))
        yield Case(
            f"`Distance.{name}`, {count:,} boxes",
            lambda x, anchors, name=name: getattr(coder, name)(x, anchors=anchors),
            (x, anchors),
            {"torchvision": Peer(partial(getattr(theirs, name), *pair))},
            2,
        )


def create_dfl_case(images):
    logits = np.random.default_rng(0).normal(0, 2, (images, 64, len(YOLO))).astype(np.float32)
    tensor, cells, strides = as_tensors(
        (logits, (YOLO.centers / YOLO.strides).T, YOLO.strides[:, 0])
    )
    coder, layer = ac.coders.DFL(16), DFL(16)
    peer = Peer(
        lambda: dist2bbox(layer(tensor), cells[None], xywh=False, dim=1) * strides,
        lambda ours, theirs: np.testing.assert_allclose(ours, theirs.mT, atol=1e-3),
    )

    def ours(logits, points):
        return coder.decode(logits.mT, anchors=points)

    return Case(
        f"`DFL.decode`, ({images}, 64, 8400)", ours, (logits, YOLO), {"ultralytics": peer}, 2
    )


def create_expectation_case(images):
    logits = np.random.default_rng(0).normal(0, 2, (images, len(YOLO), 64)).astype(np.float32)
    sides, bins = torch.from_numpy(logits).view(images, -1, 4, 16), torch.arange(16.0)
    peers = {"torch softmax": Peer(lambda: sides.softmax(3) @ bins)}
    name = f"`DFL.distances`, ({images}, 8400, 64)"
    return Case(name, ac.coders.DFL(16).distances, (logits,), peers, 2)


def cases(_):
    for size in ((1, 7, None), (16, 20, 5), (8, 200, 10)):
        yield from create_task_aligned_cases(*size)
    for size in ((2, 7), (8, 20), (2, 300)):
        yield from create_center_cases(*size)
    yield from (create_simota_case(*size) for size in ((2, 7), (16, 20), (8, 200)))
    yield from (create_mining_case(32), create_sampling_case(2))
    for count in (100, 22_400):
        yield from create_distance_cases(count)
    yield from map(create_dfl_case, (1, 16))
    yield create_expectation_case(16)
