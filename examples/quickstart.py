"""From anchors to detections on an image: python examples/quickstart.py [output directory]."""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import anchorcore as ac

IMAGE = plt.imread(Path(__file__).parent / "photos" / "coffee.jpg")
NAMES = ["cup", "saucer", "spoon"]
OBJECTS = np.float32([[171, 17, 411, 310], [76, 75, 481, 390], [324, 65, 425, 326]])


def detect_objects(asarray=np.asarray):
    """Run every step. With `torch.asarray` or `cupy.asarray`, all of them run in that library."""
    objects, labels = asarray(OBJECTS), asarray([0, 1, 2])

    # Training: choose the anchors that learn each object, and what they should predict.
    anchors = ac.anchors.retinanet(IMAGE.shape[:2], convention="torchvision", like=objects)
    match = ac.assign.max_iou(anchors, objects, positive=0.5, negative=0.4)
    coder = ac.coders.Delta(weights=(1, 1, 1, 1))
    targets = match.targets(objects, labels, coder=coder, background=-1)

    # Inference. In place of a network's output: the targets with some noise, scored by their fit.
    noise = np.random.default_rng(0).normal(0, 0.03, (len(anchors), 4)).astype(np.float32)
    boxes = coder.decode(targets.boxes + asarray(noise), anchors=anchors)
    scores = ac.iou(boxes, objects) * (targets.labels[:, None] == labels)
    detections = ac.detect(boxes[None], scores[None], score_threshold=0.25, iou_threshold=0.45)
    return match, targets, boxes, detections[0]


def draw_steps(match, targets, boxes, detections):
    figure, axes = plt.subplots(1, 3, figsize=(12, 3.1), dpi=130, layout="constrained")
    positive, dimmed = match.positive, IMAGE // 2
    ac.plot.assignment(dimmed, match, OBJECTS, labels=NAMES, ax=axes[0])
    ac.plot.boxes(
        dimmed,
        boxes[positive],
        labels=targets.labels[positive],
        captions=False,
        linewidth=0.5,
        ax=axes[1],
    )
    ac.plot.boxes(
        IMAGE,
        detections.boxes,
        labels=detections.labels,
        scores=detections.scores,
        class_names=NAMES,
        ax=axes[2],
    )
    titles = [
        f"Assign: {int(positive.sum())} of {len(positive):,} anchors learn an object",
        "Decode: each predicts a box",
        f"Suppress: {len(detections)} detections remain",
    ]
    for ax, title in zip(axes, titles, strict=True):
        ax.set_title(title, loc="left")
        ax.set_axis_off()
    return figure


if __name__ == "__main__":
    match, targets, boxes, detections = detect_objects()
    for box, score, label in zip(
        detections.boxes, detections.scores, detections.labels, strict=True
    ):
        print(f"{NAMES[label]:7} {score:.2f} {box.round()}  from {match.counts[label]} anchors")
    path = Path(sys.argv[1] if len(sys.argv) > 1 else ".") / "quickstart.png"
    path.parent.mkdir(parents=True, exist_ok=True)
    draw_steps(match, targets, boxes, detections).savefig(path)
    print(f"Saved {path}")
