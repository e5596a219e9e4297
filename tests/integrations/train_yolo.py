"""Train tiny YOLO models with and without the fused loss, and write their loss curves as JSON."""

import csv
import json
import shutil
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from tests.integrations.yolo_models import CLASS_COUNT, create_config, ultralytics


def write_dataset(directory, is_oriented):
    """Write eight images with a colored rectangle in all but one. Return the YAML file."""
    rng = np.random.default_rng(0)
    for name in ("images", "labels"):
        (directory / name).mkdir(parents=True)
    for index in range(8):
        (x, y), (width, height) = rng.integers(0, 20, 2), rng.integers(24, 44, 2)
        pixels = rng.integers(0, 60, (64, 64, 3), np.uint8)
        pixels[y : y + height, x : x + width, index % CLASS_COUNT] = 255 * (index > 0)
        Image.fromarray(pixels).save(directory / f"images/{index}.png")
        box = [x + width / 2, y + height / 2, width, height]
        corners = [x, y, x + width, y, x + width, y + height, x, y + height]
        row = [index % CLASS_COUNT, *(np.array(corners if is_oriented else box) / 64)]
        (directory / f"labels/{index}.txt").write_text(" ".join(map(str, row)) * (index > 0))
    config = {"path": str(directory), "train": "images", "val": "images", "nc": CLASS_COUNT}
    (path := directory / "data.yaml").write_text(json.dumps(config))
    return path


def train_model(source, task, trainer, **arguments):
    model, criterion_modules = ultralytics.YOLO(source, task=task), []

    def record_criteria(trainer):
        models = trainer.model, trainer.ema.ema
        criterion_modules.extend(type(x.criterion).__module__ for x in models)

    model.add_callback("on_model_save", record_criteria)
    model.train(trainer=trainer, **arguments)
    with model.trainer.csv.open() as file:
        rows = list(csv.DictReader(file))
    return {
        "losses": {key: [float(row[key]) for row in rows] for key in rows[0] if "loss" in key},
        "criterion_modules": criterion_modules,
        "weights": str(model.trainer.wdir),
    }


def main(directory):
    from anchorcore.integrations.ultralytics import DetectionTrainer, OBBTrainer

    ultralytics.utils.torch_utils.NUM_THREADS = 1
    options = {"imgsz": 64, "batch": 4, "nbs": 4, "epochs": 3, "save_period": 1, "cls_pw": 0.5}
    options |= {"optimizer": "SGD", "workers": 0, "device": "cpu", "plots": False, "amp": False}
    results = {}
    for name, task, fused in (
        ("yolo26", "detect", DetectionTrainer),
        ("yolo11-obb", "obb", OBBTrainer),
    ):
        data = write_dataset(directory / f"{task}-data", task == "obb")
        (config := directory / f"tiny-{task}.yaml").write_text(json.dumps(create_config(name)))
        for variant, trainer in (("original", None), ("fused", fused)):
            run = f"{name}-{variant}"
            paths = {"data": str(data), "project": str(directory), "name": run}
            results[run] = train_model(str(config), task, trainer, **paths, **options)
            if task == "detect":
                checkpoint = shutil.copy(
                    directory / run / "weights/epoch0.pt", directory / "resume.pt"
                )
                resumed = train_model(str(checkpoint), task, trainer, resume=True)
                results[f"{name}-resumed-{variant}"] = resumed
    (directory / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
