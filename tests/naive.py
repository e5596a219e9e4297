"""Dense reference implementations of the core operations, which share no code with the library."""

import numpy as np


def finite(rows):
    return np.isfinite(rows).all(-1)


@np.errstate(all="ignore")
def intersection(a, b):
    sides = np.minimum(a[:, None, 2:], b[:, 2:]) - np.maximum(a[:, None, :2], b[:, :2])
    return np.maximum(sides, 0).prod(-1)


@np.errstate(all="ignore")
def area(boxes):
    return np.maximum(boxes[..., 2:] - boxes[..., :2], 0).prod(-1)


@np.errstate(all="ignore")
def iou(a, b):
    """Return the (N, M) matrix, with 0 for rows that are not finite."""
    overlap_area = intersection(a, b)
    is_valid = finite(a)[:, None] & finite(b) & (overlap_area > 0)
    return np.where(is_valid, overlap_area / (area(a)[:, None] + area(b) - overlap_area), 0)


def nms(boxes, scores, threshold, labels=None, overlap=iou):
    suppresses = overlap(boxes, boxes) > boxes.dtype.type(threshold)
    if labels is not None:
        suppresses &= labels[:, None] == labels
    kept = []
    for i in np.argsort(-scores, kind="stable"):
        if finite(boxes[i]) and np.isfinite(scores[i]) and not suppresses[i, kept].any():
            kept.append(i)
    return np.array(kept, np.int64)
