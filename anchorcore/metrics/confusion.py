"""The confusion matrix of detections and objects."""

import dataclasses

import numpy as np

from anchorcore.metrics import matching
from anchorcore.metrics.instances import Dataset, take_rows
from anchorcore.metrics.protocols import Protocol
from anchorcore_backends import primitives
from anchorcore_backends.arrays import Array


def compute_confusion_matrix(
    dataset: Dataset, protocol: Protocol, score_threshold: float, iou_threshold: float
) -> Array:
    """See `EvaluationResult.compute_confusion_matrix`."""
    protocol = dataclasses.replace(
        protocol, iou_thresholds=(iou_threshold,), area_ranges=protocol.area_ranges[:1]
    )
    ranking = matching.rank_detections(dataset)
    is_kept = dataset.detections.scores >= score_threshold
    is_kept[ranking.index[ranking.ranks >= protocol.detection_limits[-1]]] = False
    dataset = dataset._replace(detections=take_rows(dataset.detections, np.flatnonzero(is_kept)))
    background = len(dataset.class_names)
    matrix = np.zeros((background + 1, background + 1), np.int64)

    ranking, pairs = matching.rank_detections(dataset), matching.find_candidates(dataset, protocol)
    outcomes = matching.match_detections(dataset, protocol, ranking, pairs)
    labels = dataset.detections.labels[ranking.index[outcomes.true_positives != 0]]
    np.add.at(matrix, (labels, labels), 1)

    is_missed = matching.mark_counted_objects(dataset.objects, protocol)[0]
    is_missed[pairs.target[outcomes.assigned_pairs != 0]] = False
    false_positives = np.sort(ranking.index[outcomes.counted != outcomes.true_positives])
    objects = take_rows(dataset.objects, np.flatnonzero(is_missed))
    detections = take_rows(dataset.detections, false_positives)
    errors = dataset._replace(objects=objects, detections=detections)
    object_index, detection_index = _match_across_classes(errors, protocol)
    np.add.at(matrix, (objects.labels[object_index], detections.labels[detection_index]), 1)
    np.add.at(matrix[:, background], np.delete(objects.labels, object_index), 1)
    np.add.at(matrix[background], np.delete(detections.labels, detection_index), 1)
    return matrix


def _match_across_classes(dataset: Dataset, protocol: Protocol) -> tuple[Array, Array]:
    """Match objects and detections of different classes, and return the rows of both."""
    objects, detections = dataset.objects, dataset.detections
    pairs = matching.find_candidates(dataset, protocol, across_classes=True)
    detection_index = np.repeat(np.arange(len(detections.labels)), np.diff(pairs.offsets))
    allowed = (objects.labels[pairs.target] != detections.labels[detection_index]).astype(np.uint64)
    order = primitives.sort_segments(detections.image_index, dataset.image_count, detections.scores)
    preferred, reusable = np.ones_like(objects.labels, np.uint64), np.zeros_like(objects.crowd)
    is_assigned = (
        primitives.match_greedy(pairs, order.index, allowed, preferred, reusable).assigned != 0
    )
    return pairs.target[is_assigned], detection_index[is_assigned]
