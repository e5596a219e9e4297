"""Train a small SSD-style and a small YOLO-style detector on the CPU, and evaluate them.

anchorcore does everything after the network. The data are generated shapes, or any labels that
`anchorcore.read_labels` reads. Every fifth image is held out, and evaluated by COCO's protocol.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from training import data, detectors

import anchorcore as ac

DETECTORS = {"ssd": detectors.SSD, "yolo": detectors.YOLO}


def train_model(model, dataset, indices, step_count, batch_size=16):
    rng = np.random.default_rng(0)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, step_count, pct_start=0.15)
    for _ in range(step_count):
        batch = dataset.load_batch(rng.choice(indices, batch_size))
        pixels, objects = data.shift_batch(*batch, rng)
        optimizer.zero_grad()
        model.compute_loss(*model(pixels), objects).backward()
        optimizer.step()
        schedule.step()


@torch.no_grad()
def evaluate_model(model, dataset, indices, batch_size=64):
    """Return the `EvaluationResult` of these images, in their original pixels."""
    model.eval()
    labels = dataset.labels
    evaluator = ac.metrics.Evaluator(len(labels.class_names))
    for start in range(0, len(indices), batch_size):
        batch_indices = indices[start : start + batch_size]
        pixels, _ = dataset.load_batch(batch_indices)
        boxes, scores = model.decode_outputs(*model(pixels))
        detections = ac.detect(
            boxes, scores, score_threshold=0.01, max_detections=100, multi_label=True
        )
        letterbox = ac.Letterbox(
            image_size=labels.image_sizes[batch_indices], input_size=dataset.size
        )
        masks = [labels.image_index == index for index in batch_indices]
        evaluator.update(
            letterbox.to_original(detections, clip=True),
            [labels.boxes[mask] for mask in masks],
            [labels.labels[mask] for mask in masks],
            crowd=[labels.crowd[mask] for mask in masks],
        )
    return evaluator.compute()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--labels", type=Path, help="a dataset's labels; by default, shapes")
    parser.add_argument("--images", type=Path, help="its images, if they are not beside the labels")
    parser.add_argument("--models", nargs="+", choices=DETECTORS, default=list(DETECTORS))
    parser.add_argument("--size", type=int, default=64, help="the input's side, a multiple of 16")
    parser.add_argument("--steps", type=int, default=1200, help="batches of 16 images to train on")
    args = parser.parse_args(arguments)
    if args.size < 32 or args.size % 16 or args.steps < 10:
        parser.error("--size must be a multiple of 16 from 32 on, and --steps at least 10")
    try:
        dataset = (
            data.read_dataset(args.labels, args.images, args.size)
            if args.labels
            else data.generate_shapes(args.size)
        )
    except (OSError, ValueError) as error:
        parser.error(str(error))

    torch.set_num_threads(1)  # networks this small gain nothing from more
    indices = np.arange(dataset.labels.num_images)
    test_indices, train_indices = indices[::5], indices[indices % 5 > 0]
    objects = dataset.resized.batch(train_indices)
    object_sizes = ac.convert(objects.boxes[objects.valid], "xyxy", "xywh")[:, 2:]
    results = {}
    for name in args.models:
        torch.manual_seed(0)
        model = DETECTORS[name](args.size, len(dataset.labels.class_names), object_sizes)
        train_model(model, dataset, train_indices, args.steps)
        ap, ap50, *_ = evaluate_model(model, dataset, test_indices).stats
        print(f"{name}: AP50 {ap50:.3f}, AP {ap:.3f} on {len(test_indices)} held-out images")
        results[name] = ap50
    return results


if __name__ == "__main__":
    main()
