"""Draw the figures of the YOLO tutorial: python examples/yolo_anchors.py [DIRECTORY]."""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import anchorcore as ac

WH = [
    [27, 183],
    [87, 31],
    [51, 62],
    [139, 95],
    [53, 50],
    [60, 54.5],
    [87, 55],
    [161, 41],
    [49.5, 44],
]
OBJECTS = np.array([[42, 74, 113, 289], [228, 236, 306, 308]])
STRIDES = [32, 16, 8]


def main(output_directory):
    output_directory.mkdir(parents=True, exist_ok=True)
    anchors = ac.yolo.AnchorSet(WH, strides=STRIDES)
    default_masks = ac.yolo.AnchorSet(WH, strides=STRIDES, masks=[[6, 7, 8], [3, 4, 5], [0, 1, 2]])

    figure, axes = plt.subplots(1, 2, figsize=(10, 5.2), layout="constrained")
    for ax, anchor_set, title in zip(
        axes, [default_masks, anchors], ["the usual masks", "by area"], strict=True
    ):
        ac.plot.yolo_anchors(None, anchor_set, OBJECTS, image_size=512, ax=ax).set_title(title)
    figure.savefig(output_directory / "yolo_anchors.png", dpi=90)

    # The head's output is random, except at the positive anchors, which hold their targets.
    head, rng = {"version": "v3", "anchors": anchors}, np.random.default_rng(0)
    levels = [rng.normal(0, 0.3, (1, 3 * 7, 512 // t, 512 // t)) for t in STRIDES]
    targets = ac.yolo.assign_v3(anchors, OBJECTS, image_size=512).targets([0, 1])
    raw = ac.yolo.encode(targets.boxes, index=targets.index, image_size=512, **head)
    for (level, anchor, row, column), values in zip(targets.cell, raw, strict=True):
        levels[level][0, 7 * anchor : 7 * anchor + 4, row, column] = values
    boxes, _ = ac.yolo.decode(levels, **head)
    axes = ac.plot.yolo_levels(None, anchors, OBJECTS, boxes[0], version="v3", image_size=512)
    axes[0, 0].figure.savefig(output_directory / "yolo_levels.png", dpi=100)


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "docs/images"))
