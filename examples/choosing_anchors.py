"""Draw which objects of the harbor sample get no anchor, before and after fitting.

Usage: python examples/choosing_anchors.py [output directory]
"""

import sys
import tempfile
from pathlib import Path

from matplotlib import pyplot

import anchorcore as ac
from anchorcore.files import write_sample

EXAMPLES_DIRECTORY = Path(__file__).parent
DEFAULT_ANCHORS = [
    [(10, 13), (16, 30), (33, 23)],
    [(30, 61), (62, 45), (59, 119)],
    [(116, 90), (156, 198), (373, 326)],
]


def main(output_directory):
    with tempfile.TemporaryDirectory() as temporary_directory:
        write_sample(sample := Path(temporary_directory) / "harbor.json")
        data = ac.read_labels(sample)
    fitted = ac.fit_anchors(data.box_wh(input_size=640), 9, recall_weight=10)
    figure, axes = pyplot.subplots(1, 2, figsize=(8, 4), sharey=True, layout="constrained")
    for ax, title, wh in zip(
        axes, ("YOLOv5's anchors", "Fitted"), (DEFAULT_ANCHORS, fitted), strict=True
    ):
        anchors = ac.yolo.AnchorSet(wh, strides=(8, 16, 32))
        coverage = ac.coverage(data, anchors, assigner="yolov5", input_size=640)
        ax.scatter(*coverage.wh[~coverage.missed].T, s=9, color="#4c8fd6", label="has anchors")
        ax.scatter(
            *coverage.wh[coverage.missed].T, s=14, color="#dc2f3c", marker="x", label="no anchor"
        )
        ax.scatter(*anchors.wh.T, s=50, color="black", edgecolors="white", label="anchor")
        ax.set(title=f"{title}: {coverage.missed.sum()} of {len(coverage.wh)} missed")
        ax.set(xscale="log", yscale="log", xlim=(1, 500), ylim=(1, 500), xlabel="width, pixels")
        ax.xaxis.set_major_formatter("{x:g}")
        ax.yaxis.set_major_formatter("{x:g}")
    axes[0].set_ylabel("height, pixels")
    axes[1].legend(loc="lower right")
    output_directory.mkdir(parents=True, exist_ok=True)
    figure.savefig(output_directory / "harbor-sizes.png", dpi=100)


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else EXAMPLES_DIRECTORY.parent / "docs" / "images")
