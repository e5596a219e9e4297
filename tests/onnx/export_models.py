"""Export models with random weights: python -m tests.onnx.export_models OUTPUT_DIRECTORY.

Beside each model, an ``.npz`` file holds its input, its raw heads and ultralytics' own results.
"""

import os
import sys
from pathlib import Path

import numpy as np

from tests.onnx.models import (
    IMAGE_SIZE,
    INPUT_SIZE,
    IOU_THRESHOLD,
    MODELS,
    POSTPROCESSORS,
    SCORE_THRESHOLD,
    create_candidates,
    run_postprocessor,
)


def list_branches(head, spec):
    """Return each level's last layers: box, classes, and any angle, mask or keypoint channels."""
    prefix = "one2one_" if spec.nms is False else ""
    names = ["cv2", "cv3", "cv4_kpts" if hasattr(head, "cv4_kpts") else "cv4"]
    return list(zip(*(getattr(head, prefix + x) for x in names if hasattr(head, x)), strict=True))


def create_model(spec, batch):
    """Return a model whose scores vary, and pass the threshold in a fifth of the rows."""
    import torch
    from ultralytics import YOLO

    torch.manual_seed(0)
    model = YOLO(f"{spec.config}.yaml", task=spec.task)
    network = model.model.train()
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            # At the default scale, a deep random network amplifies rounding errors.
            torch.nn.init.constant_(module.weight, 0.3)
    with torch.no_grad():
        network(torch.cat([batch, torch.rand(7, *batch.shape[1:])]))  # sets the statistics
        branches = list_branches(network.eval().model[-1], spec)
        for level in branches:
            for convolution in map(get_last_convolution, level):
                convolution.weight *= 10
        levels = compute_logits(network, branches, batch)[0]
        best_logits = torch.cat([classes.amax(1).flatten() for _, classes, *_ in levels])
        for _, class_branch, *_ in branches:
            class_branch[-1].bias += torch.tensor(SCORE_THRESHOLD).logit() - best_logits.quantile(
                0.8
            )
    return model


def get_last_convolution(branch):
    return branch if hasattr(branch, "weight") else branch[-1]


def compute_logits(network, branches, batch):
    """Return the output of each of `branches`, and the head's raw predictions."""
    outputs = {}
    hooks = [
        branch.register_forward_hook(lambda module, _, output: outputs.update({module: output}))
        for level in branches
        for branch in level
    ]
    predictions = network(batch)[1]
    for hook in hooks:
        hook.remove()
    return [[outputs[branch] for branch in level] for level in branches], predictions


def record_raw_heads(network, spec, batch):
    """Return each level's logits, and the centers, sizes and scores that ultralytics decodes."""
    import torch

    head = network.model[-1]
    with torch.no_grad():
        levels, predictions = compute_logits(network, list_branches(head, spec), batch)
        if "one2one" in predictions:
            predictions = predictions["one2one" if spec.nms is False else "one2many"]
        decoded = head._inference(predictions)
    return {"decoded": decoded, **{f"level_{i}": torch.cat(x, 1) for i, x in enumerate(levels)}}


def record_predictions(model, spec, image):
    options = {"imgsz": INPUT_SIZE, "conf": SCORE_THRESHOLD, "iou": IOU_THRESHOLD, "rect": False}
    options |= {"nms": False} if spec.nms is False else {}
    (result,) = model.predict(image, verbose=False, **options)
    expected = {"rows": (result.obb if spec.task == "obb" else result.boxes).data}
    if spec.task == "pose":
        expected["keypoints"] = result.keypoints.data
    if spec.task == "segment":
        (native,) = model.predict(image, verbose=False, retina_masks=True, **options)
        expected |= {"masks": result.masks.data, "native_masks": native.masks.data}
        expected["native_rows"] = native.boxes.data
    return expected


def export_yolo(spec, output_directory):
    import torch
    from ultralytics.data.augment import LetterBox

    image = np.random.default_rng(0).integers(256, size=(*IMAGE_SIZE, 3), dtype=np.uint8)
    padded = LetterBox(INPUT_SIZE)(image=image)[..., ::-1].transpose(2, 0, 1)
    batch = torch.from_numpy(padded[None] / np.float32(255))
    model = create_model(spec, batch)
    arrays = {"input": batch, **record_raw_heads(model.model, spec, batch)}
    options = {"conf": SCORE_THRESHOLD, "iou": IOU_THRESHOLD} if spec.nms else {}
    path = model.export(format="onnx", imgsz=INPUT_SIZE, simplify=False, nms=spec.nms, **options)
    Path(path).rename(output_directory / f"{spec.name}.onnx")
    arrays |= record_predictions(model, spec, image)
    np.savez(output_directory / spec.name, **{name: x.numpy() for name, x in arrays.items()})


def export_postprocessor(name, output_directory):
    import torch

    class Postprocessor(torch.nn.Module):
        def forward(self, boxes, scores):
            return run_postprocessor(name, boxes, scores)

    inputs = tuple(map(torch.from_numpy, create_candidates(0)))
    program = torch.export.export(Postprocessor().eval(), inputs)
    torch.onnx.export(program, f=output_directory / f"{name}.onnx", verbose=False)


def main():
    output_directory = Path(sys.argv[1]).resolve()
    output_directory.mkdir(parents=True, exist_ok=True)
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false")
    os.environ["YOLO_CONFIG_DIR"] = str(output_directory)
    os.chdir(output_directory)  # ultralytics exports to the working directory
    for spec in MODELS:
        export_yolo(spec, output_directory)
    for name in POSTPROCESSORS:
        export_postprocessor(name, output_directory)


if __name__ == "__main__":
    main()
