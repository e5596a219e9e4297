"""Patch torchvision's RetinaNet and SSD, and compare them with the unpatched models.

Both versions must give the same losses, gradients and detections. The weights are random, so
nothing is downloaded. The network runs once, and only the work after it is timed.
"""

import argparse
import timeit
from unittest import mock

import torch
from torchvision.models import detection

import anchorcore as ac
from anchorcore.integrations.torchvision import patch_model, restore_model


def create_batch(image_count, size, object_count=12):
    """Return random images, and targets with random boxes and labels."""
    targets = []
    for _ in range(image_count):
        sides = size * (0.08 + 0.4 * torch.rand(object_count, 2))
        corners = torch.rand(object_count, 2) * (size - sides)
        boxes = ac.convert(torch.cat([corners, sides], 1), "xywh", "xyxy")
        targets.append({"boxes": boxes, "labels": torch.randint(1, 91, (object_count,))})
    return list(torch.rand(image_count, 3, size, size)), targets


def compare_with_patch(model, images, targets, repeat_count):
    with torch.no_grad():
        transformed = model.transform(images, targets)
        features = model.backbone(transformed[0].tensors)
        outputs = model.head(list(features.values()))
        # Untrained outputs are nearly constant. Rescale them, so that NMS has candidates.
        for key, mean, deviation in (("cls_logits", -7, 1.3), ("bbox_regression", 0, 0.3)):
            x = outputs[key]
            outputs[key] = ((x - x.mean()) / x.std() * deviation + mean).requires_grad_()

    def compute_gradients():
        losses = model.train()(images, targets)
        return losses, torch.autograd.grad(sum(losses.values()), list(outputs.values()))

    @torch.no_grad()
    def detect_objects():
        return model.eval()(images)

    def run_and_time(function):
        result = function()
        return result, 1000 * min(timeit.repeat(function, number=1, repeat=repeat_count))

    with (
        mock.patch.object(model.transform, "forward", return_value=transformed),
        mock.patch.object(model.backbone, "forward", return_value=features),
        mock.patch.object(model.head, "forward", return_value=outputs),
    ):
        patch_model(model)
        training, training_ms = run_and_time(compute_gradients)
        detections, detection_ms = run_and_time(detect_objects)
        restore_model(model)
        original_training, original_training_ms = run_and_time(compute_gradients)
        original_detections, original_detection_ms = run_and_time(detect_objects)

    torch.testing.assert_close(training, original_training, rtol=1e-4, atol=1e-7)
    for pair in zip(detections, original_detections, strict=True):
        torch.testing.assert_close(*map(sort_detections, pair), rtol=1e-5, atol=1e-4)
    losses = ", ".join(f"{key} {x.item():.4f}" for key, x in training[0].items())
    count = sum(len(image["boxes"]) for image in detections)
    print(
        f"{type(model).__name__}: equal losses ({losses}) and gradients, {count} equal detections"
    )
    print(f"  loss and gradient: {original_training_ms:.1f} ms, patched {training_ms:.1f} ms")
    print(f"  detections: {original_detection_ms:.1f} ms, patched {detection_ms:.1f} ms")


def sort_detections(detections):
    """Sort by label and position, since torchvision gives equal scores no fixed order."""
    order = (detections["labels"].double() * 1e6 + detections["boxes"].sum(-1)).argsort()
    return {key: x[order] for key, x in detections.items()}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=640, help="the side of RetinaNet's input")
    parser.add_argument("--batch", type=int, default=2, help="the number of images")
    parser.add_argument("--repeats", type=int, default=5, help="time the best of this many runs")
    args = parser.parse_args(arguments)
    torch.manual_seed(0)
    images, targets = create_batch(args.batch, args.size)
    retinanet = detection.retinanet_resnet50_fpn(weights_backbone=None, min_size=args.size)
    compare_with_patch(retinanet, images, targets, args.repeats)
    compare_with_patch(detection.ssd300_vgg16(weights_backbone=None), images, targets, args.repeats)


if __name__ == "__main__":
    main()
