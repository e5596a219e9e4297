"""Tiny ultralytics models and random batches. Importing this keeps ultralytics offline."""

import os
import tempfile
from pathlib import Path

import numpy as np
import pytest

torch = pytest.importorskip("torch")

_CONFIG_DIRECTORY = tempfile.TemporaryDirectory()
os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false")
os.environ["YOLO_CONFIG_DIR"] = _CONFIG_DIRECTORY.name
with np.printoptions():  # the import changes them, and doctests depend on them
    ultralytics = pytest.importorskip("ultralytics")
Path(ultralytics.utils.USER_CONFIG_DIR, "Arial.ttf").touch()  # or training downloads it

CLASS_COUNT = 3
#: The head's class, its arguments after the class count, and the model's options.
HEADS = {
    "yolo11": ("Detect", [], {}),
    "yolo26": ("Detect", [], {"end2end": True, "reg_max": 1}),
    "yolo11-obb": ("OBB", [1], {}),
    "yolo26-obb": ("OBB26", [1], {"end2end": True, "reg_max": 1}),
}


def create_config(name):
    """Return five convolutions under the real head of a model."""
    head, arguments, options = HEADS[name]
    return {
        "nc": CLASS_COUNT,
        "backbone": [[-1, 1, "Conv", [8, 3, 2]] for _ in range(5)],
        "head": [[[2, 3, 4], 1, head, ["nc", *arguments]]],
        **options,
    }


def create_model(name):
    from ultralytics.cfg import get_cfg
    from ultralytics.nn.tasks import DetectionModel, OBBModel

    torch.manual_seed(0)
    model = (OBBModel if "obb" in name else DetectionModel)(create_config(name), verbose=False)
    model.args = get_cfg()
    return model


def create_batch(name, object_counts, image_size=(96, 160)):
    """Return images, and objects from a pixel to half of the image in size."""
    generator = torch.Generator().manual_seed(1)
    image_index = torch.arange(len(object_counts)).repeat_interleave(torch.tensor(object_counts))
    uniform = torch.rand(len(image_index), 6, generator=generator)
    boxes = [0.2 + 0.6 * uniform[:, :2], 0.005 + 0.5 * uniform[:, 2:4] ** 1.5]
    boxes += [uniform[:, 4:5] * torch.pi / 2] if "obb" in name else []
    return {
        "img": torch.rand(len(object_counts), 3, *image_size, generator=generator),
        "batch_idx": image_index.float(),
        "cls": (uniform[:, 5:] * CLASS_COUNT).floor(),
        "bboxes": torch.cat(boxes, 1),
    }


def create_predictions(model, images):
    """Return the model's outputs as leaf tensors with noise added, and a list of those."""
    with torch.no_grad():
        outputs = model.train()(images)
    torch.manual_seed(2)
    leaves = []
    for head in [outputs] if "scores" in outputs else outputs.values():
        for key in ("boxes", "scores", "angle"):
            if key in head:
                x = head[key]
                if key == "boxes" and x.shape[1] > 4:  # favor the low bins, as training does
                    x = x - 0.6 * (torch.arange(x.shape[1], device=x.device) % 16)[:, None]
                head[key] = (x + torch.randn(x.shape).to(x)).requires_grad_()
                leaves.append(head[key])
    return outputs, leaves
