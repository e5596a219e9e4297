"""Write the manual's table and chart of speeds, from ``python -m benchmarks --wide --json``."""

import argparse
import csv
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.results import MEMORY_PEER, SUITE_NAMES, read_results

DOCS_DIRECTORY = Path(__file__).parent.parent / "docs"
#: The chart's labels, in order. Any other suite follows, labeled with its name.
TITLES = {
    "overlap": "Overlaps",
    "losses": "Losses",
    "boxes": "Single boxes and coding",
    "anchors": "Anchors",
    "training": "RetinaNet's targets and detections",
    "assigners": "Other assigners",
    "hungarian": "Hungarian matching",
    "nms": "NMS",
    "detection": "Detection",
    "rescoring": "Soft-NMS and fusion",
    "yolo": "YOLO",
    "tiles": "Tiles",
    "deployment": "Masks and augmentation",
    "rotated": "Rotated boxes",
    "metrics": "Evaluation",
    "d2l": "Dive into Deep Learning",
    "fitting": "Fitting",
    "files": "Label files",
    "others": "Other functions",
}


def create_row(suite, result):
    """Return one case's cells of the CSV table, by column name."""

    def to_milliseconds(seconds):
        return float(f"{1e3 * seconds:.3g}")

    return {
        "suite": suite,
        "case": result.name.replace("`", ""),
        "numpy_ms": to_milliseconds(result.numpy),
        "torch_ms": to_milliseconds(result.torch),
        "fastest_peer": result.fastest_peer,
        "peer_ms": to_milliseconds(result.peers[result.fastest_peer]),
        "ratio": float(f"{result.ratio:.3g}"),
        "target_ratio": result.floor,
        "target_met": None if result.floor is None else not result.is_target_missed,
        **{
            f"{name.lower().replace(' ', '_')}_ms": to_milliseconds(seconds)
            for name, seconds in result.variants.items()
        },
    }


def write_table(path, results_by_suite):
    rows = [create_row(suite, x) for suite, results in results_by_suite.items() for x in results]
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(max(rows, key=len)), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def plot_ratios(results_by_suite):
    """Return a figure with one marker for each case that has another library as its peer."""
    figure = Figure(figsize=(9, 1.2 + 0.31 * len(results_by_suite)), dpi=110, layout="constrained")
    ax, rng = figure.subplots(), np.random.default_rng(0)
    for label, is_without_numba, style in [
        ("with Numba", False, {"color": "#1f6fb4", "alpha": 0.75, "linewidths": 0}),
        ("without", True, {"facecolors": "none", "edgecolors": "#d9730d"}),
    ]:
        points = [
            (result.ratio, suite_index + rng.uniform(-0.22, 0.22))
            for suite_index, results in enumerate(results_by_suite.values())
            for result in results
            if MEMORY_PEER not in result.peers
            and ("without Numba" in result.name) == is_without_numba
        ]
        ax.scatter(*np.reshape(points, (-1, 2)).T, s=30, label=label, **style)
    ticks = [0.1, 1, 2, 10, 100, 1000]
    ax.set_xscale("log")
    ax.set_xticks(ticks, [f"{tick:,g}x" for tick in ticks])
    ax.set_yticks(range(len(results_by_suite)), [TITLES.get(x, x) for x in results_by_suite])
    ax.set_xlabel("Times as fast as the fastest peer; one dot for each case that has a peer")
    ax.axvline(1, color="black", linewidth=1)
    ax.grid(axis="x", color="0.88")
    ax.set_axisbelow(True)
    ax.invert_yaxis()
    ax.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    return figure


def main(argv=None):
    parser = argparse.ArgumentParser("python -m benchmarks.publish", description=__doc__)
    parser.add_argument(
        "files", nargs="+", type=Path, help="a later file's suites replace an earlier file's"
    )
    parser.add_argument("--docs", type=Path, default=DOCS_DIRECTORY, help="the manual's directory")
    args = parser.parse_args(argv)
    saved = {suite: rows for path in args.files for suite, rows in read_results(path).items()}
    if missing := [suite for suite in SUITE_NAMES if not saved.get(suite)]:
        parser.error(f"the files have no results of these suites: {', '.join(missing)}")
    ordered = {suite: saved[suite] for suite in [*TITLES, *SUITE_NAMES] if suite in SUITE_NAMES}
    for directory in "data", "images":
        (args.docs / directory).mkdir(parents=True, exist_ok=True)
    write_table(args.docs / "data" / "speed.csv", ordered)
    plot_ratios(ordered).savefig(args.docs / "images" / "speed.png")


if __name__ == "__main__":
    main()
