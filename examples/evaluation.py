"""Evaluate an imprecise detector on generated labels, and plot the curves and the confusion matrix.

Usage: python examples/evaluation.py [OUTPUT_DIRECTORY]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import anchorcore as ac

output_directory = Path(sys.argv[1] if len(sys.argv) > 1 else ".")
output_directory.mkdir(parents=True, exist_ok=True)

with tempfile.TemporaryDirectory() as directory:
    labels_path, results_path = Path(directory, "harbor.json"), Path(directory, "results.json")
    ac.files.write_sample(labels_path)
    truth, rng = ac.read_labels(labels_path), np.random.default_rng(0)
    generated = ac.Labels(
        boxes=truth.boxes + rng.normal(0, 2, truth.boxes.shape),
        labels=np.where(rng.random(len(truth.labels)) < 0.1, 0, truth.labels),
        scores=rng.random(len(truth.labels)),
        image_index=truth.image_index,
        image_sizes=truth.image_sizes,
    )
    ac.write_detections(results_path, generated, ground_truth=truth)
    detections = ac.read_detections(results_path, ground_truth=truth)

result = ac.metrics.evaluate_detections(detections, truth, protocol="coco")
print(result)

figure = Figure(figsize=(11, 4), layout="constrained")
curves_axes, matrix_axes = figure.subplots(1, 2)
ac.plot.draw_precision_recall(result, iou_threshold=0.5, ax=curves_axes)
ac.plot.draw_confusion_matrix(result, ax=matrix_axes)
figure.savefig(output_directory / "evaluation.png", dpi=90)
