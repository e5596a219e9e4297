"""Overlap matrices, and losses and decoding with their gradients."""

import torch
from torchvision import ops

import anchorcore as ac
from benchmarks import inputs
from benchmarks.gpu_harness import Case
from benchmarks.peers import import_peer


def are_close(ours, theirs):
    return torch.allclose(ours, theirs.float(), rtol=1e-3, atol=1e-3)


def create_boxes(device, count, seed=0):
    return torch.from_numpy(inputs.generate_boxes(count, seed=seed)).to(device)


def create_rotated_boxes(device, count, seed=0):
    boxes = ac.rotated.from_xyxy(create_boxes(device, count, seed))
    boxes[:, 4] = torch.linspace(-1.5, 1.5, count)
    return boxes


def compare_iou(device, count, floor):
    a, b = create_boxes(device, count), create_boxes(device, count, 1)
    name = f"`iou`, {count:,} x {count:,}"
    return Case(
        name, lambda: ac.iou(a, b), "torchvision", lambda: ops.box_iou(a, b), are_close, floor
    )


def differentiate(function, x):
    """Return a call that gives the gradient of `function` at `x`, for a fixed incoming gradient."""
    x = x.clone().requires_grad_()
    incoming = torch.ones_like(function(x))
    return lambda: torch.autograd.grad(function(x), x, incoming)[0]


def compare_ciou_loss(device, count=10_000):
    target = create_boxes(device, count)
    pred = target + torch.randn_like(target)
    return Case(
        f"CIoU loss and gradient, {count:,} boxes",
        differentiate(lambda x: ac.iou_loss(x, target, kind="ciou", reduction="sum"), pred),
        "torchvision",
        differentiate(lambda x: ops.complete_box_iou_loss(x, target, "sum"), pred),
        are_close,
        2,
    )


def compare_dfl(device, images=16):
    points, coder = (
        ac.anchors.points(640, (8, 16, 32), like=torch.empty(0, device=device)),
        ac.coders.DFL(16),
    )
    head = torch.randn(images, 64, len(points), device=device)
    bins = torch.arange(16.0, device=device)

    def decode_densely(x):
        logits = x.mT.contiguous().view(images, -1, 4, 16)
        before, after = (logits.softmax(3) @ bins).chunk(2, -1)
        corners = points.centers - before * points.strides, points.centers + after * points.strides
        return torch.cat(corners, -1)

    return Case(
        f"`DFL.decode` and gradient, {images} x {len(points):,} points",
        differentiate(lambda x: coder.decode(x.mT, anchors=points), head),
        "torch softmax",
        differentiate(decode_densely, head),
        are_close,
        2,
    )


def compare_probiou(device, metrics):
    a, b = create_rotated_boxes(device, 2000), create_rotated_boxes(device, 2000, 1)
    yield Case(
        "`rotated.iou`, ProbIoU, 2,000 x 2,000",
        lambda: ac.rotated.iou(a, b, kind="probiou"),
        "ultralytics",
        lambda: metrics.batch_probiou(a, b),
        are_close,
        2,
    )
    pred = a + torch.rand_like(a) + 0.2
    yield Case(
        "Rotated ProbIoU loss and gradient, 2,000 boxes",
        differentiate(lambda x: ac.rotated.iou_loss(x, a, kind="probiou"), pred),
        "ultralytics",
        differentiate(lambda x: 1 - metrics.probiou(x, a)[:, 0], pred),
        are_close,
        2,
    )


def cases(device):
    torch.manual_seed(0)
    yield compare_iou(device, 1000, 2)
    yield compare_iou(device, 10_000, 10)
    yield compare_ciou_loss(device)
    yield compare_dfl(device)
    if metrics := import_peer("ultralytics.utils.metrics"):
        yield from compare_probiou(device, metrics)
