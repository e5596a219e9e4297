"""Draw the manual's figure of rotated boxes: python examples/rotated.py [directory]."""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import anchorcore as ac

output_directory = Path(sys.argv[1] if len(sys.argv) > 1 else ".")
figure, axes = plt.subplots(1, 3, figsize=(10.5, 3.8), layout="constrained")
background = np.full((200, 200, 3), 245, np.uint8)

# Moored ships: neighbors that share nothing, though the upright boxes around them overlap.
ships = np.array([[55 + 15 * k, 145 - 15 * k, 100, 17, 0.75] for k in range(7)])
upright = ac.rotated.enclosing_boxes(ships)
ac.plot.boxes(background, upright, color="silver", linewidth=1, ax=axes[0])
ac.plot.boxes(None, ships, color="tab:blue", rotated=True, ax=axes[0])
rotated_iou, upright_iou = ac.rotated.aligned_iou(*ships[:2]), ac.aligned_iou(*upright[:2])
axes[0].set_title(f"IoU of neighbors: {rotated_iou:.2f}, upright {upright_iou:.2f}")

grid = ac.anchors.pyramid(200, sizes=[45], ratios=[0.2], strides=[16], convention="mmdet")
anchors = ac.rotated.anchors(grid, np.radians([-45, 0, 45, 90]))
objects = np.array([[65, 70, 110, 24, 0.7], [130, 145, 95, 22, -0.1], [160, 60, 85, 18, -1.5]])
match = ac.rotated.max_iou(anchors, objects)
ac.plot.boxes(
    background,
    anchors.boxes[match.positive],
    color="tab:orange",
    linewidth=1,
    rotated=True,
    ax=axes[1],
)
ac.plot.boxes(None, objects, color="tab:blue", rotated=True, ax=axes[1])
axes[1].set_title(f"max_iou: {match.positive.sum()} of {len(anchors)} anchors")

rng = np.random.default_rng(0)
noise = rng.normal(0, 1, (12, 7, 5)) * [1.2, 1.2, 4, 1, 0.03]
candidates, scores = (ships + noise).reshape(-1, 5), -abs(noise).sum(-1).ravel()
kept = ac.rotated.nms(candidates, scores, 0.3)
ac.plot.boxes(background, candidates, color="silver", linewidth=0.6, rotated=True, ax=axes[2])
ac.plot.boxes(None, candidates[kept], color="tab:green", rotated=True, ax=axes[2])
axes[2].set_title(f"nms: {len(kept)} of {len(candidates)} candidates")

figure.savefig(output_directory / "rotated.png", dpi=80)
