"""Frameworks' losses with their backward pass, and whole training steps, with and without us.

The CPU and GPU suites share these. Each call returns the total loss and a list of gradients.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable

import torch
from torchvision.models import detection

import anchorcore as ac
from anchorcore.integrations.torchvision import patch_model
from benchmarks import inputs

CLASS_COUNT = 80
LOSS_FLOOR = 5


@dataclasses.dataclass
class Workload:
    name: str
    ours: Callable
    peer_name: str
    peer: Callable
    floor: float | None = None


def have_equal_results(ours, theirs):
    """Tell whether the losses agree to 1e-3, and each gradient to 1% of its norm."""
    pairs = zip(ours[1], theirs[1], strict=True)
    return bool(
        torch.isclose(ours[0], theirs[0], rtol=1e-3)
        and all((a - b).norm() <= 1e-2 * b.norm() for a, b in pairs)
    )


def run_loss(compute_total, leaves):
    total = compute_total()
    return total.detach(), torch.autograd.grad(total, leaves)


def create_step(model, compute_total):
    """Return one training step. The learning rate is 0, so that every step does the same work."""
    optimizer = torch.optim.SGD(model.train().parameters(), lr=0, momentum=0.9)

    def run_step():
        optimizer.zero_grad()
        total = compute_total(model)
        total.backward()
        optimizer.step()
        return total.detach(), []

    return run_step


def create_logits(*shape, mean, device):
    return (torch.randn(shape, device=device) + mean).requires_grad_()


def create_yolo_batch(image_count, object_count, size, device):
    boxes = inputs.generate_objects(image_count * object_count, image_size=(size, size))
    batch = {
        "batch_idx": torch.arange(image_count).repeat_interleave(object_count).float(),
        "cls": torch.randint(CLASS_COUNT, (len(boxes), 1)).float(),
        "bboxes": torch.from_numpy(ac.convert(boxes, "xyxy", "cxcywh")) / size,
    }
    # The trainer moves every tensor to the device, and ours adds the count.
    return {key: x.to(device) for key, x in batch.items()} | {"max_object_count": object_count}


def create_yolo_head(image_count, bins, device):
    """Return the outputs of a head at 640 pixels, whose boxes are some strides wide."""
    box_mean = 3.0 if bins == 1 else -0.4 * (torch.arange(4 * bins, device=device) % bins)[:, None]
    return {
        "boxes": create_logits(image_count, 4 * bins, 8400, mean=box_mean, device=device),
        "scores": create_logits(image_count, CLASS_COUNT, 8400, mean=-5, device=device),
        "feats": [torch.empty(image_count, 0, side, side, device=device) for side in (80, 40, 20)],
    }


def generate_yolo_workloads(device, step_image_count, step_size):
    from ultralytics.cfg import get_cfg
    from ultralytics.nn.tasks import DetectionModel

    from anchorcore.integrations.ultralytics import create_criterion

    def compute_total(criterion, outputs, batch):
        return criterion(outputs, batch)[0].sum()

    torch.manual_seed(0)
    for name, bins in (("YOLO11", 16), ("YOLO26", 1)):
        original = DetectionModel(f"{name.lower()}n.yaml", verbose=False).to(device)
        original.args = get_cfg()
        patched = copy.deepcopy(original)
        original.criterion, patched.criterion = original.init_criterion(), create_criterion(patched)
        for image_count, object_count in ((16, 20), (8, 200)):
            heads = [create_yolo_head(image_count, bins, device) for _ in range(1 + (bins == 1))]
            outputs = heads[0] if bins > 1 else {"one2many": heads[0], "one2one": heads[1]}
            leaves = [head[key] for head in heads for key in ("boxes", "scores")]
            batch = create_yolo_batch(image_count, object_count, 640, device)
            ours, theirs = (
                functools.partial(
                    run_loss, functools.partial(compute_total, x.criterion, outputs, batch), leaves
                )
                for x in (patched, original)
            )
            title = f"{name} loss and gradient, {image_count} x {object_count} objects"
            yield Workload(title, ours, "ultralytics", theirs, LOSS_FLOOR)

        batch = create_yolo_batch(step_image_count, 20, step_size, device)
        batch["img"] = torch.rand(step_image_count, 3, step_size, step_size, device=device)
        ours, theirs = (
            create_step(x, lambda model, batch=batch: model(batch)[0].sum())
            for x in (patched, original)
        )
        title = f"{name}n training step, {step_image_count} images at {step_size}"
        yield Workload(title, ours, "ultralytics", theirs)


def create_targets(image_count, size, device):
    return [
        {
            "boxes": torch.from_numpy(boxes).to(device),
            "labels": torch.randint(CLASS_COUNT, (len(boxes),), device=device),
        }
        for boxes in inputs.generate_objects(image_count, 20, image_size=(size, size))
    ]


def generate_retinanet_workloads(device, image_count, step_image_count, step_size):
    torch.manual_seed(0)
    with torch.device(device):
        original = detection.retinanet_resnet50_fpn(weights_backbone=None, min_size=step_size)
    patched, targets = (
        patch_model(copy.deepcopy(original)),
        create_targets(image_count, 800, device),
    )
    like = targets[0]["boxes"]
    anchors = ac.anchors.retinanet(800, convention="torchvision", like=like).boxes
    outputs = {
        "cls_logits": create_logits(image_count, len(anchors), 91, mean=-5, device=device),
        "bbox_regression": create_logits(image_count, len(anchors), 4, mean=0, device=device),
    }

    def compute_total(model):
        return sum(model.compute_loss(targets, outputs, [anchors] * image_count).values())

    ours, theirs = (
        functools.partial(run_loss, functools.partial(compute_total, x), list(outputs.values()))
        for x in (patched, original)
    )
    title = f"RetinaNet loss and gradient, {image_count} x 20 objects at 800"
    yield Workload(title, ours, "torchvision", theirs, LOSS_FLOOR)

    images = list(torch.rand(step_image_count, 3, step_size, step_size, device=device))
    batch = images, create_targets(step_image_count, step_size, device)
    ours, theirs = (
        create_step(x, lambda model: sum(model(*batch).values())) for x in (patched, original)
    )
    title = f"RetinaNet training step, {step_image_count} images at {step_size}"
    yield Workload(title, ours, "torchvision", theirs)
