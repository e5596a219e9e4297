"""Linear assignment, Hungarian matching and the DETR loss."""

from functools import partial

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torchvision import ops

import anchorcore as ac
from benchmarks import detr_inputs
from benchmarks.harness import Case, Peer, assert_close
from benchmarks.peers import import_peer


def create_solver_case(shape, floor=None):
    cost = np.random.default_rng(0).random(shape, np.float32)
    peers = {"SciPy": Peer(lambda: np.stack([linear_sum_assignment(x)[1] for x in cost]))}
    if laprust := import_peer("laprust"):
        peers["laprust"] = Peer(
            lambda: laprust.lapjv_batch(cost, extend_cost=True, return_cost=False)[1],
            lambda ours, theirs: assert_close(ours, np.stack(theirs)),
        )
    name = f"`solve_linear_assignment`, {' x '.join(map(str, shape))}"
    return Case(name, ac.assign.solve_linear_assignment, (cost,), peers, floor)


def create_per_image_case(image_count, query_count, object_count):
    """The peer computes only each image's own costs, as mmdet does."""
    boxes, labels = detr_inputs.create_objects("cpu", image_count, object_count)
    pred_boxes, logits = detr_inputs.create_predictions("cpu", image_count, query_count)
    boxes, pred_boxes = (ac.convert(x, "cxcywh", "xyxy") for x in (boxes, pred_boxes))

    def match_image(boxes, labels, pred_boxes, logits):
        p = logits[:, labels].sigmoid()
        focal = 0.75 * p**2 * (1 - p + 1e-12).log() - 0.25 * (1 - p) ** 2 * (p + 1e-12).log()
        l1 = torch.cdist(*(ops.box_convert(x, "xyxy", "cxcywh") for x in (pred_boxes, boxes)), p=1)
        giou = ops.generalized_box_iou(pred_boxes, boxes)
        return linear_sum_assignment(focal + 5 * l1 - 2 * giou)

    tensors = boxes, labels, pred_boxes, logits
    images = list(zip(*tensors, strict=True))
    peer = Peer(
        lambda: [match_image(*image) for image in images],
        lambda ours, theirs: assert_close(
            [(np.flatnonzero(x >= 0), x[x >= 0]) for x in ours.index], theirs
        ),
    )
    ours = partial(ac.assign.hungarian, image_size=1, class_cost="focal")
    name = f"`hungarian`, {query_count} queries, {image_count} x {object_count} objects"
    return Case(name, ours, tuple(x.numpy() for x in tensors), {"torchvision and SciPy": peer}, 2)


def require_true(condition):
    assert condition


def create_layers_case():
    tensors = (
        *detr_inputs.create_objects("cpu", 16, 20),
        *detr_inputs.create_predictions("cpu", 7, 16, 300),
    )
    peer = Peer(
        detr_inputs.create_matcher_call(*tensors),
        lambda ours, theirs: require_true(detr_inputs.have_same_pairs(ours, theirs)),
    )
    name = "`hungarian`, 7 layers x 16 images x 300 queries, 20 objects"
    arrays = tuple(x.numpy() for x in tensors)
    return Case(name, detr_inputs.match_like_rt_detr, arrays, {"transformers": peer}, 5)


def create_training_cases():
    models = detr_inputs.create_model_pair("cpu")
    arguments = detr_inputs.create_rt_detr_arguments("cpu", 16, 20)
    ours, theirs = (partial(detr_inputs.run_loss, x.loss_function, arguments) for x in models)
    peer = Peer(theirs, lambda *results: require_true(detr_inputs.are_close(*results)))
    yield Case("RT-DETR loss and gradient, 16 x 20 objects", ours, (), {"transformers": peer}, 5)
    ours, theirs = (detr_inputs.create_training_step(x, 2, 256, 20) for x in models)
    name = "RT-DETR R50 training step, 2 images of 256 x 256"
    yield Case(name, ours, (), {"transformers": Peer(theirs)})


def cases(_data):
    yield create_solver_case((100, 40, 300), 1)
    yield create_solver_case((10, 300, 300))
    for sizes in (2, 100, 7), (16, 300, 20), (4, 900, 200):
        yield create_per_image_case(*sizes)
    yield create_layers_case()
    yield from create_training_cases()
