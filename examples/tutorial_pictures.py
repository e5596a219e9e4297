"""Draw the figures of the README and of the pages on boxes, anchors and d2l.

python examples/tutorial_pictures.py [output directory]
"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import quickstart

import anchorcore as ac
from anchorcore import d2l

CAT = plt.imread(Path(__file__).parent / "photos" / "chelsea.jpg")
PARTS = np.float32([[135, 85, 210, 146], [295, 108, 343, 163], [230, 222, 294, 266]])
NAMES = ["eye", "eye", "nose"]


def create_panels(*titles):
    size = (4.2 * len(titles), 3.15)
    figure, axes = plt.subplots(1, len(titles), figsize=size, dpi=100, layout="constrained")
    for ax, title in zip(axes, titles, strict=True):
        ax.set_title(title, loc="left")
    return figure, axes


def draw_boxes():
    figure, axes = create_panels("x runs right, y runs down", "The image mirrored, and ac.flip")
    ac.plot.boxes(CAT, PARTS, labels=NAMES, ax=axes[0])
    ac.plot.boxes(CAT[:, ::-1], ac.flip(PARTS, CAT.shape[:2]), labels=NAMES, ax=axes[1])
    return figure


def draw_overlaps():
    target = [2, 1.5, 6, 4.5]
    others = {"Shifted": [3, 2, 7, 5], "Inside": [3.5, 2, 4.5, 4], "Apart": [7, 3, 9.5, 5.5]}
    figure, axes = create_panels(*others)
    for ax, other in zip(axes, others.values(), strict=True):
        ac.plot.boxes(None, [other, target], labels=["a", "b"], ax=ax)
        kinds = {kind: ac.aligned_iou(other, target, kind=kind) for kind in ac.formulas.OVERLAPS}
        values = [f"{kind} {value:.2f}" for kind, value in kinds.items()]
        ax.set(xlim=(1, 10), ylim=(6, 1), xticks=[], yticks=[])
        ax.set_xlabel("    ".join(values[:3]) + "\n" + "    ".join(values[3:]), fontsize=12)
    return figure


def draw_anchors():
    anchors = ac.anchors.retinanet(CAT.shape[:2], convention="mmdet")
    figure, axes = create_panels("Stride 8", "Stride 16", "Stride 32")
    for level, ax in enumerate(axes):
        ac.plot.anchors_at(CAT, anchors, x=224, y=160, level=level, captions=False, ax=ax)
        ax.set_axis_off()
    return figure


def draw_assignment():
    anchors = ac.anchors.faster_rcnn(CAT.shape[:2], convention="mmdet")
    settings = {
        "positive=0.5": {"positive": 0.5},
        "positive=0.7, rescue=None": {"positive": 0.7, "rescue": None},
        "positive=0.7": {"positive": 0.7},
    }
    figure, axes = create_panels(*settings)
    for ax, options in zip(axes, settings.values(), strict=True):
        ac.plot.assignment(CAT, ac.assign.max_iou(anchors, PARTS, **options), PARTS, ax=ax)
        ax.set_axis_off()
    return figure


def draw_d2l():
    figure, axes = create_panels("The five anchors of one pixel", "Two boxes survive suppression")
    for ax in axes:
        ax.imshow(CAT)
        ax.set_axis_off()
    height, width = CAT.shape[:2]
    priors = d2l.multibox_prior(CAT[..., 0], sizes=[0.75, 0.5, 0.25], ratios=[1, 2, 0.5])
    scale = np.array([width, height, width, height])
    captions = ["s=0.75, r=1", "s=0.5, r=1", "s=0.25, r=1", "s=0.75, r=2", "s=0.75, r=0.5"]
    d2l.show_bboxes(axes[0], priors.reshape(height, width, 5, 4)[170, 225] * scale, captions)

    predictions = (
        np.array([[[135, 85, 210, 146], [128, 92, 205, 155], [230, 222, 294, 266]]]) / scale
    )
    probs = [[[0.1, 0.2, 0.1], [0.9, 0.7, 0.1], [0.0, 0.1, 0.8]]]
    for label, score, *box in d2l.multibox_detection(probs, np.zeros((1, 12)), predictions)[0]:
        text = f"{['eye', 'nose'][int(label)]}={score}" if label >= 0 else None
        d2l.show_bboxes(axes[1], box * scale, text, "b" if text else "w")
    return figure


if __name__ == "__main__":
    output_directory = Path(sys.argv[1] if len(sys.argv) > 1 else "docs/images")
    output_directory.mkdir(parents=True, exist_ok=True)
    figures = {
        "quickstart.jpg": quickstart.draw_steps(*quickstart.detect_objects()),
        "boxes.jpg": draw_boxes(),
        "overlaps.png": draw_overlaps(),
        "anchors.jpg": draw_anchors(),
        "max-iou.jpg": draw_assignment(),
        "d2l.jpg": draw_d2l(),
    }
    for name, figure in figures.items():
        figure.savefig(
            output_directory / name, pil_kwargs={"quality": 78, "subsampling": 0, "optimize": True}
        )
