"""Matches detections to objects, for all area ranges and several IoU thresholds in one pass.

With T thresholds, bit ``a * T + t`` of a bit mask belongs to area range a and threshold t.
"""

from typing import NamedTuple

import numpy as np

from anchorcore.metrics.instances import Dataset, ObjectTable, compute_image_offsets
from anchorcore.metrics.overlaps import compute_area, create_overlap_formula
from anchorcore.metrics.protocols import Protocol
from anchorcore_backends import primitives
from anchorcore_backends.arrays import Array
from anchorcore_backends.results import SegmentPairs


class Ranking(NamedTuple):
    """The detections in evaluation order: by class, then by descending score."""

    index: Array  # (N,): rows of the detection table
    class_offsets: Array  # (C + 1,)
    ranks: Array  # (N,): the number of better detections of the same image and class


class Outcomes(NamedTuple):
    """The result of matching, as bit masks. A counted detection is a true or a false positive."""

    true_positives: Array  # (N,), in the order of the ranking
    counted: Array  # (N,), in the order of the ranking
    assigned_pairs: Array  # (P,)


def rank_detections(dataset: Dataset) -> Ranking:
    """Sort the detections into evaluation order."""
    detections = dataset.detections
    segments = primitives.sort_segments(
        detections.labels, len(dataset.class_names), detections.scores
    )
    ranks = primitives.rank_duplicates(detections.image_index, dataset.image_count, segments)
    return Ranking(*segments, ranks)


def find_candidates(
    dataset: Dataset, protocol: Protocol, *, across_classes: bool = False
) -> SegmentPairs:
    """List each detection's objects at the lowest IoU threshold, in the order of preference."""
    objects, detections = dataset.objects, dataset.detections
    threshold = float(protocol.exclusive_thresholds.min())
    offsets = compute_image_offsets(objects, dataset.image_count)
    index = np.arange(len(objects.labels))
    if protocol.uses_coco_matching:  # reverse each image, so that its last object wins a tie
        index = (offsets[:-1] + offsets[1:] - 1)[objects.image_index] - index
    pairs = primitives.find_segment_pairs(
        create_overlap_formula(is_rotated=dataset.is_rotated, includes_disjoint=threshold < 0),
        detections.boxes,
        compute_image_offsets(detections, dataset.image_count),
        np.column_stack([objects.boxes, objects.crowd & protocol.uses_coco_matching])[index],
        offsets,
        threshold=threshold,
        labels=None if across_classes else (detections.labels, objects.labels[index]),
    )
    return pairs._replace(target=index[pairs.target])


def mark_counted_objects(objects: ObjectTable, protocol: Protocol) -> Array:
    """Return ``(A, G)`` booleans: the objects that recall counts in each area range."""
    is_ignored = objects.crowd if protocol.uses_coco_matching else objects.crowd | objects.difficult
    return _mark_area_ranges(objects.areas, protocol) & ~is_ignored


def match_detections(
    dataset: Dataset, protocol: Protocol, ranking: Ranking, pairs: SegmentPairs
) -> Outcomes:
    """Match at the thresholds of `protocol`, which must fit in a bit mask."""
    objects, thresholds = dataset.objects, protocol.exclusive_thresholds
    allowed = _compute_allowed_masks(pairs.values, thresholds, len(protocol.area_ranges))
    has_pairs = pairs.offsets[1:] > pairs.offsets[:-1]
    is_counted = mark_counted_objects(objects, protocol)
    if protocol.uses_coco_matching:
        reusable = objects.crowd
    else:
        reusable, is_best = ~is_counted[0], np.zeros(len(allowed), bool)
        is_best[pairs.offsets[:-1][has_pairs]] = True
        allowed *= is_best
    positions = np.flatnonzero(has_pairs.take(ranking.index))
    preferred = _tabulate_range_masks(protocol).take(_pack_rows(is_counted))
    matches = primitives.match_greedy(pairs, ranking.index[positions], allowed, preferred, reusable)

    # A detection without a match counts in the ranges of its own area.
    areas = primitives.map_rows(compute_area, dataset.detections.boxes)
    range_codes = _pack_rows(_mark_area_ranges(areas, protocol)).take(ranking.index)
    counted = _tabulate_range_masks(protocol).take(range_codes)
    counted[positions] = counted[positions] & ~matches.matched | matches.preferred
    true_positives = np.zeros(len(counted), np.uint64)
    true_positives[positions] = matches.preferred
    return Outcomes(true_positives, counted, matches.assigned)


def _mark_area_ranges(areas: Array, protocol: Protocol) -> Array:
    low, high = np.array(protocol.area_ranges, np.float64).T[..., None]
    return (areas >= low) & (areas <= high)


def _pack_rows(flags: Array) -> Array:
    """Pack ``(A, N)`` booleans into ``(N,)`` codes, with row a in bit a."""
    return sum(row.view(np.uint8) * np.uint8(1 << bit) for bit, row in enumerate(flags))


def _tabulate_range_masks(protocol: Protocol) -> Array:
    """Return, for each code of `_pack_rows`, the mask of all thresholds in its area ranges."""
    width, range_count = len(protocol.iou_thresholds), len(protocol.area_ranges)
    masks = [0]
    for area_range in range(range_count):
        masks += [mask | ((1 << width) - 1) << area_range * width for mask in masks]
    return np.array(masks, np.uint64)


def _compute_allowed_masks(overlaps: Array, thresholds: Array, range_count: int) -> Array:
    """Return, for each overlap, the mask of the thresholds that it exceeds, in all area ranges."""
    order = np.argsort(thresholds)
    first_threshold = sum(1 << area_range * len(thresholds) for area_range in range(range_count))
    masks = np.array([0, *(first_threshold << bit for bit in order.tolist())], np.uint64)
    return masks.cumsum().take(np.searchsorted(thresholds[order], overlaps))
