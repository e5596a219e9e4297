"""Inputs for set prediction, and its cost matrix in plain float64 NumPy."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.special import expit, softmax


class Batch(NamedTuple):
    """Normalized ``(cx, cy, w, h)`` boxes, in the order of `hungarian`'s parameters."""

    boxes: np.ndarray
    labels: np.ndarray
    pred_boxes: np.ndarray
    pred_logits: np.ndarray


def create_batch(*layer_shape, counts=(3, 0, 5), query_count=9, class_count=4, dtype=np.float32):
    """Return objects padded with label -1. The last class has no objects."""
    rng, image_count = np.random.default_rng(0), len(counts)

    def create_boxes(*shape):
        return rng.uniform([0.2, 0.2, 0.05, 0.05], [0.8, 0.8, 0.4, 0.4], (*shape, 4)).astype(dtype)

    labels = rng.integers(class_count - 1, size=(image_count, max(counts)))
    labels[np.arange(max(counts)) >= np.array(counts)[:, None]] = -1
    query_shape = *layer_shape, image_count, query_count
    logits = rng.normal(-1, 2, (*query_shape, class_count)).astype(dtype)
    return Batch(create_boxes(*labels.shape), labels, create_boxes(*query_shape), logits)


def compute_overlaps(a, b):
    """Return the IoU and GIoU of broadcast ``(cx, cy, w, h)`` boxes."""
    (a_low, a_high), (b_low, b_high) = (
        (x[..., :2] - x[..., 2:] / 2, x[..., :2] + x[..., 2:] / 2) for x in (a, b)
    )
    intersection = (np.minimum(a_high, b_high) - np.maximum(a_low, b_low)).clip(0).prod(-1)
    union = a[..., 2:].prod(-1) + b[..., 2:].prod(-1) - intersection
    enclosure = (np.maximum(a_high, b_high) - np.minimum(a_low, b_low)).prod(-1)
    return intersection / union, intersection / union - 1 + union / enclosure


def match_with_scipy(
    batch, class_cost, *, weights=(1, 5, 2), focal_alpha=0.25, focal_gamma=2, extra_cost=0
):
    """Return each query's object, and its IoU."""
    index, quality = (np.full(batch.pred_boxes.shape[:-1], fill) for fill in (-1, 0.0))
    for problem in np.ndindex(index.shape[:-1]):
        rows = np.flatnonzero(batch.labels[problem[-1]] >= 0)
        boxes, labels = batch.boxes[problem[-1], rows, None], batch.labels[problem[-1], rows]
        pred, logits = (x[problem].astype(float) for x in (batch.pred_boxes, batch.pred_logits))
        if class_cost == "softmax":
            classes = -softmax(logits, -1).T[labels]
        else:
            p = expit(logits).T[labels]
            classes = -focal_alpha * (1 - p) ** focal_gamma * np.log(p)
            classes += (1 - focal_alpha) * p**focal_gamma * np.log(1 - p)
        iou, giou = compute_overlaps(boxes, pred)
        cost = weights[0] * classes + weights[1] * abs(boxes - pred).sum(-1) - weights[2] * giou
        cost += extra_cost[problem][rows] if np.ndim(extra_cost) else 0
        positions, queries = linear_sum_assignment(cost)
        index[problem][queries] = rows[positions]
        quality[problem][queries] = iou[positions, queries]
    return index, quality
