"""Similarity metrics and histograms of box shapes, as ``(width, height)`` rows."""

from typing import Literal, NamedTuple

import numpy as np

from anchorcore import _checks as check
from anchorcore import formulas
from anchorcore_backends.arrays import Array, as_floats, to_numpy
from anchorcore_backends.compiler.formula import Column, Formula, Namespace, Row

type Metric = Literal["ratio", "iou"]

#: The finest histogram has cells of this width in log size: sides that differ by 0.4%.
_MIN_CELL_WIDTH = 1 / 256


def compute_ratio_fit(xp: Namespace, a: Row, b: Row, max_ratio: Column) -> Column:
    """Return YOLOv5's shape similarity: 1 over the worse side ratio, or 0 from `max_ratio` up."""
    width_ratio, height_ratio = a[0] / b[0], a[1] / b[1]
    similarity = xp.minimum(
        xp.minimum(width_ratio, height_ratio), 1 / xp.maximum(width_ratio, height_ratio)
    )
    return xp.where(similarity > 1 / max_ratio, similarity, 0.0)


def compute_iou_fit(xp: Namespace, a: Row, b: Row, _: Column) -> Column:
    """Return the IoU of two shapes that share a center."""
    return formulas.shape_iou(xp, a, b)


METRICS: dict[str, Formula] = {"ratio": compute_ratio_fit, "iou": compute_iou_fit}


class Histogram(NamedTuple):
    """Shapes, each weighted by its fraction of a dataset's boxes."""

    wh: Array  # (P, 2)
    weights: Array  # (P,), sum to 1

    def downsample(self, max_count: int) -> "Histogram":
        """Merge similar shapes until at most `max_count` remain, and at least a quarter of that."""
        result, width = self, _MIN_CELL_WIDTH
        while len(result.wh) > max_count:
            merged = result._merge_cells(width)
            if len(merged.wh) < max_count // 4:  # the shapes are nearly equal: subsample
                keep = np.linspace(0, len(result.wh) - 1, max_count).astype(np.int64)
                return Histogram(result.wh[keep], result.weights[keep] / result.weights[keep].sum())
            result, width = merged, width * 2**0.5
        return result

    def _merge_cells(self, width: float) -> "Histogram":
        logs = np.log(self.wh)
        cells = np.floor(logs / width).astype(np.int64)
        cell = np.unique(cells[:, 0] * 2**32 + cells[:, 1], return_inverse=True)[1]
        weights = np.bincount(cell, self.weights)
        sums = np.stack([np.bincount(cell, side * self.weights) for side in logs.T], axis=1)
        return Histogram(np.exp(sums / weights[:, None]), weights)


def compute_histogram(wh: Array) -> tuple[Histogram, Array]:
    """Return the distinct shapes that are finite and not empty, and `wh` as a float array."""
    like = check.validate_unbatched_rows("wh", as_floats(wh=wh)[0], 2)
    sides = np.asarray(to_numpy(like), np.float64)
    sides = sides[((sides > 0) & (sides < np.inf)).all(axis=1)]
    if not len(sides):
        raise ValueError(
            f"wh must have a box of positive, finite size, got none among {like.shape[0]} rows"
        )
    # One complex number per row sorts many times faster than rows do.
    distinct, counts = np.unique(sides[:, 0] + 1j * sides[:, 1], return_counts=True)
    return Histogram(np.stack([distinct.real, distinct.imag], axis=1), counts / len(sides)), like


def validate_max_ratio(name: str, value: float) -> float:
    """Return YOLOv5's limit on side ratios, which must be above 1."""
    if (max_ratio := check.validate_positive(name, value)) <= 1:
        raise ValueError(f"{name} must be above 1, got {value}")
    return max_ratio


@np.errstate(divide="ignore", invalid="ignore")  # an empty shape fits nothing
def compute_ratio_metrics(
    wh: Array, anchors: Array, max_ratio: float
) -> tuple[float, float, float]:
    """Return YOLOv5's best possible recall, anchors above threshold and fitness; 0 for no boxes."""
    sides, best, above_threshold_count = tuple(np.ascontiguousarray(wh.T)), np.zeros(len(wh)), 0
    for anchor in anchors:
        fit = compute_ratio_fit(np, tuple(anchor), sides, max_ratio)
        best, above_threshold_count = (
            np.maximum(best, fit),
            above_threshold_count + int(np.count_nonzero(fit)),
        )
    count = max(len(wh), 1)
    return (
        int(np.count_nonzero(best)) / count,
        above_threshold_count / count,
        float(best.sum()) / count,
    )


@np.errstate(invalid="ignore")
def compute_best_shape_iou(wh: Array, anchors: Array) -> Array:
    """Return each box's largest IoU with an anchor that shares its center."""
    sides, best = tuple(np.ascontiguousarray(wh.T)), np.zeros(len(wh), wh.dtype)
    for anchor in anchors:
        best = np.fmax(best, compute_iou_fit(np, tuple(anchor), sides, None))
    return best
