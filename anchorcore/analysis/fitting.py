"""Fitting of unconstrained anchor shapes, as YOLO detectors use them."""

from collections.abc import Callable

import numpy as np

from anchorcore import _checks as check
from anchorcore.analysis.search import optimize_by_swaps
from anchorcore.analysis.shapes import (
    METRICS,
    Histogram,
    Metric,
    compute_histogram,
    validate_max_ratio,
)
from anchorcore_backends.arrays import Array, copy_constant

#: Scores ``(A, 2)`` anchors against ``(P, 2)`` shapes, as ``(A, P)``.
type Score = Callable[[Array, Array], Array]

MAX_ANCHOR_COUNT = 128

#: Histogram cells for the search among candidates, and for refinement. Twice as many cells or
#: restarts gain less than 0.001 on VOC, COCO, WIDER FACE and BCCD.
_COARSE_CELL_COUNT, _FINE_CELL_COUNT, _RESTART_COUNT = 800, 8000, 12
_MOVES = np.array([(x, y) for x in (0, -1, 1) for y in (0, -1, 1)])  # the null move is first
_STEPS = 0.08 / 2 ** np.arange(7)  # in log size


def fit_anchors(
    wh: Array,
    count: int,
    *,
    metric: Metric = "ratio",
    max_ratio: float = 4.0,
    recall_weight: float = 0.0,
    seed: int = 0,
) -> Array:
    """Find the anchor shapes that best match a dataset's boxes.

    This maximizes the metric itself, which k-means does not: it swaps anchors among the cells of
    a histogram of log sizes, from several starts, then refines each locally. It runs on
    the host, and the result depends on the seed but not on the order of the rows.

    Args:
        wh: ``(N, 2)`` widths and heights as the network sees them, such as `Labels.box_wh` gives.
            Rows that are empty or not finite fit no anchor, and are ignored.
        count: How many anchors, at most 128. Fewer distinct shapes than this are an error.
        metric: What to maximize: the mean, over boxes, of the best anchor's score. ``"ratio"`` is
            YOLOv5's fitness, 1 over the worse of the two side ratios. ``"iou"`` is the IoU of
            shapes that share a center, as YOLOv2 to v4 match them.
        max_ratio: YOLOv5's ``anchor_t``: from this side ratio up, ``"ratio"`` scores 0.
        recall_weight: Maximize the metric plus this many times the share of boxes that score
            above 0, which for ``"ratio"`` is the best possible recall. That keeps rare shapes
            matched, which the mean alone trades for a closer fit to common ones.
        seed: The random seed of the initial anchors.

    Returns:
        ``(count, 2)`` widths and heights, ascending by area.

    Examples:
        >>> ac.fit_anchors([[60, 40], [10, 20], [30, 30]] * 50, 3)
        array([[10., 20.],
               [30., 30.],
               [60., 40.]])
    """
    if (count := check.validate_count("count", count, 1)) > MAX_ANCHOR_COUNT:
        raise ValueError(f"count must be at most {MAX_ANCHOR_COUNT}, got {count}")
    formula, max_ratio = (
        check.get_option("metric", metric, METRICS),
        validate_max_ratio("max_ratio", max_ratio),
    )
    recall_bonus = check.validate_number("recall_weight", recall_weight, 0, 1000)
    rng = np.random.default_rng(check.validate_count("seed", seed))
    shapes, like = compute_histogram(wh)
    if len(shapes.wh) < count:
        raise ValueError(
            f"count must be at most the number of distinct box sizes, {len(shapes.wh)}, got {count}"
        )

    def compute_scores(anchors: Array, wh: Array) -> Array:
        fits = formula(
            np, tuple(anchors.T[..., None]), tuple(np.ascontiguousarray(wh.T)), max_ratio
        )
        return fits + recall_bonus * (fits > 0) if recall_bonus else fits

    fine = shapes.downsample(_FINE_CELL_COUNT)
    coarse = fine.downsample(_COARSE_CELL_COUNT)
    table = compute_scores(coarse.wh, coarse.wh).astype(np.float32)
    starts = (rng.choice(len(table), count, False, coarse.weights) for _ in range(_RESTART_COUNT))
    results = [
        optimize_by_swaps(table, coarse.weights.astype(np.float32), start) for start in starts
    ]
    anchors = _refine_anchors(
        coarse.wh[max(results, key=lambda result: result[0])[1]], fine, compute_scores
    )
    return copy_constant(anchors[np.argsort(anchors.prod(axis=1), kind="stable")], like)


def _refine_anchors(anchors: Array, shapes: Histogram, compute_scores: Score) -> Array:
    """Move each anchor in turn to its best neighbor, with decreasing step sizes."""
    table = compute_scores(anchors, shapes.wh)
    for step in _STEPS:
        moved = True
        while moved:
            moved = False
            for slot in range(len(anchors)):
                other_scores = np.delete(table, slot, axis=0).max(axis=0, initial=0)
                # One step changes a score by less than this factor, or raises it from 0.
                affected = np.flatnonzero(table[slot] * np.exp(4 * step) >= other_scores)
                candidates = anchors[slot] * np.exp(step * _MOVES)
                best_scores = np.maximum(
                    compute_scores(candidates, shapes.wh[affected]), other_scores[affected]
                )
                values = np.einsum("tp,p->t", best_scores, shapes.weights[affected])
                if values.max() > values[0] + 1e-7:
                    anchors[slot], moved = candidates[values.argmax()], True
                    table[slot] = compute_scores(anchors[slot, None], shapes.wh)[0]
    return anchors
