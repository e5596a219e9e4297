"""Store a sample of each public class in a directory, with the results of using it."""

import pickle
import sys
from pathlib import Path

import numpy as np
from usage import BOXES, DELTA, LABELS, POINTS, compute_results, load_objects

import anchorcore as ac


def create_objects():
    """Create the objects that ``objects.pickle`` lacks."""
    anchors = ac.anchors.retinanet(32, convention="mmdet")
    anchor_set = ac.yolo.AnchorSet([[10, 14], [23, 27]], strides=[8, 16])
    v5_assignment = ac.yolo.assign_v5(anchor_set, BOXES, image_size=32)
    scores = np.float32([0.9, 0.6])
    labels = ac.Labels(
        boxes=BOXES, labels=LABELS, image_index=[0, 1], image_sizes=[[32, 32], [32, 48]]
    )
    coverage = ac.coverage(labels, anchors, assigner="max_iou", input_size=32)
    return {
        "level": anchors.levels[1],
        "delta_stds": ac.coders.Delta(means=(0.1, 0, 0, 0), stds=(0.1, 0.1, 0.2, 0.2)),
        "distance_pixels": ac.coders.Distance(unit="pixels", max_distance=12),
        "distance_anchors": ac.coders.Distance(unit="anchors"),
        "dfl_pixels": ac.coders.DFL(8, unit="pixels"),
        "rotated_delta": ac.rotated.Delta(frame="anchor", weights=(10, 10, 5, 5, 1)),
        "rotated_delta_image": ac.rotated.Delta(frame="image", stds=[0.5] * 5, swap_sides=False),
        "bin_targets": ac.coders.DFL(16).bin_targets(BOXES / 4),
        "fcos_match": ac.assign.fcos(POINTS, BOXES),
        "targets": ac.assign.fcos(POINTS, BOXES).targets(BOXES, LABELS, coder=DELTA, background=2),
        "v3_assignment": ac.yolo.assign_v3(anchor_set, BOXES, image_size=32, ignore=BOXES[:1]),
        "v5_assignment": v5_assignment,
        "yolo_targets": v5_assignment.targets(LABELS),
        "rescored": ac.soft_nms(BOXES, scores, method="gaussian"),
        "merged": ac.merge_boxes(BOXES, scores),
        "pairs": ac.overlapping_pairs(BOXES, BOXES),
        "two_image_labels": labels,
        "batch": labels.batch([0, 1]),
        "coverage": coverage,
        "yolo_coverage": ac.coverage(labels, anchor_set, assigner="yolov5", input_size=32),
        "coverage_group": coverage.summary(),
        "coverage_level": coverage.by_level()[0],
        "coverage_shape": coverage.by_shape()[0],
        "coverage_image": coverage.worst_images()[0],
        "pyramid_fit": ac.fit_pyramid(anchors.boxes[:, 2:] - anchors.boxes[:, :2], strides=[8]),
        "input_error": ac.files.InputError("no image size", "image_size"),
    }


def main():
    directory = Path(sys.argv[1])
    directory.mkdir(exist_ok=True)
    if not (path := directory / "more_objects.pickle").exists():
        path.write_bytes(pickle.dumps(create_objects()))
    results = {
        f"{name}.{index}": result
        for name, stored in load_objects(directory).items()
        for index, result in enumerate(compute_results(stored))
    }
    np.savez_compressed(directory / "results.npz", **results)


if __name__ == "__main__":
    main()
