"""Losses, forward and backward. Both columns time tensors, since NumPy has no gradients."""

import functools
import itertools

import numpy as np
import torch
import torchvision

import anchorcore as ac
from benchmarks import inputs, training_workloads
from benchmarks.harness import Case, Peer

PEERS = {
    "giou": torchvision.ops.generalized_box_iou_loss,
    "diou": torchvision.ops.distance_box_iou_loss,
    "ciou": torchvision.ops.complete_box_iou_loss,
}


def compute_with_gradient(loss_function, pred, target):
    pred = torch.as_tensor(pred).detach().requires_grad_()
    loss = loss_function(pred, torch.as_tensor(target), reduction="sum")
    loss.backward()
    return loss.detach(), pred.grad


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-5)


def assert_equal_results(ours, theirs):
    assert training_workloads.have_equal_results(ours, theirs)


def generate_overlap_cases():
    for box_count in (100, 10_000, 200_000):
        target = inputs.generate_boxes(box_count)
        jitter = np.random.default_rng(0).uniform(-0.4, 0.4, (box_count, 4))
        pred = (target + jitter * np.tile(target[:, 2:] - target[:, :2], 2)).astype(np.float32)
        tensors = torch.from_numpy(pred), torch.from_numpy(target)
        for kind, theirs in PEERS.items():
            ours = functools.partial(
                compute_with_gradient, functools.partial(ac.iou_loss, kind=kind)
            )
            peer = Peer(functools.partial(compute_with_gradient, theirs, *tensors), assert_close)
            name = f"{kind} loss and its gradient, {box_count:,} boxes"
            yield Case(name, ours, (pred, target), {"torchvision": peer}, floor=2)


def cases(_):
    yield from generate_overlap_cases()
    for workload in itertools.chain(
        training_workloads.generate_retinanet_workloads(
            "cpu", image_count=2, step_image_count=2, step_size=256
        ),
        training_workloads.generate_yolo_workloads("cpu", step_image_count=4, step_size=320),
    ):
        peers = {workload.peer_name: Peer(workload.peer, assert_equal_results)}
        yield Case(workload.name, workload.ours, (), peers, workload.floor)
