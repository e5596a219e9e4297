"""Statistics of the exact precision-recall curve of each class, at one IoU threshold."""

import itertools
from typing import NamedTuple

import numpy as np

from anchorcore.metrics.matching import Outcomes, Ranking
from anchorcore_backends.arrays import Array


class Curves(NamedTuple):
    """The detections that are true or false positives, by class and descending score."""

    index: Array  # (N,): rows of the detection table
    offsets: Array  # (C + 1,)
    hit_positions: Array  # (H,): the true positives, as indices into `index`
    hit_offsets: Array  # (C + 1,)


class OperatingPoints(NamedTuple):
    """Each class at the score threshold of its highest F1."""

    precision: Array
    recall: Array
    f1: Array
    score_threshold: Array


def extract_curves(ranking: Ranking, outcomes: Outcomes, selected: Array, bit: int) -> Curves:
    """Return the curves of the `selected` detections in one `bit` of the `outcomes`."""
    positions = np.flatnonzero(selected & (outcomes.counted & 1 << bit != 0))
    offsets = np.searchsorted(positions, ranking.class_offsets)
    hit_positions = np.flatnonzero((outcomes.true_positives & 1 << bit != 0)[positions])
    hit_offsets = np.searchsorted(hit_positions, offsets)
    return Curves(ranking.index[positions], offsets, hit_positions, hit_offsets)


def integrate_curves(curves: Curves, object_counts: Array) -> Array:
    """Return the ``(C,)`` areas under the precision envelopes; NaN for a class without objects."""
    sums = np.zeros(len(object_counts))
    for label, (start, stop) in enumerate(itertools.pairwise(curves.hit_offsets.tolist())):
        counts = curves.hit_positions[start:stop] - curves.offsets[label] + 1
        precision = np.arange(1, stop - start + 1) / counts
        sums[label] = np.maximum.accumulate(precision[::-1]).sum()
    return divide_counts(sums, object_counts)


def find_operating_points(curves: Curves, scores: Array, object_counts: Array) -> OperatingPoints:
    """Find each class's highest score threshold that maximizes F1. It keeps all tied scores."""
    scores = scores.take(curves.index)
    is_run_end = np.ones(len(scores), bool)
    is_run_end[:-1] = scores[:-1] != scores[1:]
    is_run_end[curves.offsets[curves.offsets > 0] - 1] = True
    run_ends = np.flatnonzero(is_run_end)

    # F1 rises only at a true positive, so only the ends of their runs are candidates.
    ends = run_ends[np.searchsorted(run_ends, curves.hit_positions)]
    labels = np.repeat(np.arange(len(object_counts)), np.diff(curves.hit_offsets))
    hit_counts = np.searchsorted(curves.hit_positions, ends, "right") - curves.hit_offsets[labels]
    counts = ends + 1 - curves.offsets[labels]
    f1 = 2 * hit_counts / (counts + object_counts[labels])

    points = OperatingPoints(*np.tile(np.where(object_counts > 0, 0.0, np.nan), (4, 1)))
    points.score_threshold[:] = np.nan
    np.maximum.at(points.f1, labels, f1)
    maxima = np.flatnonzero(f1 == points.f1[labels])
    found_labels, first_maxima = np.unique(labels[maxima], return_index=True)
    best = maxima[first_maxima]
    points.precision[found_labels] = hit_counts[best] / counts[best]
    points.recall[found_labels] = hit_counts[best] / object_counts[found_labels]
    points.score_threshold[found_labels] = scores[ends[best]]
    return points


def divide_counts(numerators: Array, counts: Array) -> Array:
    """Divide by `counts`, with NaN where they are 0."""
    return numerators / np.where(counts > 0, counts, np.nan)
