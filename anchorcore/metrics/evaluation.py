"""The evaluation of a whole dataset."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from anchorcore.files.labels import Labels
from anchorcore.metrics import curves, matching
from anchorcore.metrics.instances import (
    Dataset,
    DetectionTable,
    ObjectTable,
    create_dataset,
    validate_finite,
)
from anchorcore.metrics.protocols import Protocol, ProtocolName, create_protocol
from anchorcore.metrics.result import EvaluationResult, average_defined
from anchorcore.rotated import from_corners
from anchorcore_backends import primitives
from anchorcore_backends.arrays import Array
from anchorcore_backends.primitives.segments import MASK_BITS


def evaluate_detections(
    detections: Labels,
    ground_truth: Labels,
    *,
    protocol: ProtocolName = "coco",
    max_detections: int | None = None,
    iou_thresholds: float | Sequence[float] | Array | None = None,
    rotated: bool | None = None,
    progress: Callable[[int, int], object] | None = None,
) -> EvaluationResult:
    """Compute the average precision of `detections`, and what else `EvaluationResult` holds.

    Among tied scores, the image with the lower id comes first, and within an image the earlier
    detection, as in pycocotools.

    Args:
        detections: `Labels` with scores, numbered like `ground_truth`, as `read_detections` gives.
        ground_truth: The objects of every image, including images without detections.
        protocol: ``"coco"``, ``"voc07"``, ``"voc12"`` or ``"dota"``.
        max_detections: Only this many of the best detections of each image and class count.
            By default 100 for ``"coco"``, and all for the other protocols.
        iou_thresholds: From 0 to 1. By default 0.5 to 0.95 in steps of 0.05 for ``"coco"``, and
            0.5 for the other protocols.
        rotated: Compare the rotated boxes around the ``quads``, or else the upright ``boxes``.
            By default rotated if both arguments have ``quads``.
        progress: Called with the completed and total counts of steps.

    Raises:
        ValueError: The two `Labels` are numbered differently, or a box or score is not finite.

    Examples:
        >>> shared = {"labels": [0, 0], "image_index": [0, 0], "image_sizes": [[99, 99]]}
        >>> truth = ac.Labels(boxes=[[0, 0, 20, 20], [50, 50, 70, 70]], **shared)
        >>> found = ac.Labels(boxes=[[0, 0, 20, 20], [0, 50, 9, 70]], scores=[0.9, 0.8], **shared)
        >>> ac.metrics.evaluate_detections(found, truth, protocol="voc12").ap
        0.5
    """
    rules = create_protocol(protocol, max_detections, iou_thresholds)
    _validate_labels(detections, ground_truth)
    if rotated is None:
        rotated = ground_truth.quads is not None and (
            detections.quads is not None or len(detections.boxes) == 0
        )
    objects = ObjectTable(
        _get_boxes("ground_truth", ground_truth, rotated),
        ground_truth.labels,
        ground_truth.image_index,
        ground_truth.areas,
        ground_truth.crowd,
        ground_truth.difficult,
    )
    scores = np.empty(0) if detections.scores is None else detections.exact_scores
    validate_finite("detections.scores", scores)
    validate_finite("ground_truth.areas", objects.areas)
    boxes = _get_boxes("detections", detections, rotated)
    table = DetectionTable(boxes, detections.labels, detections.image_index, scores)
    class_names = ground_truth.class_names
    class_names = (*class_names, *detections.class_names[len(class_names) :])
    dataset = create_dataset(objects, table, ground_truth.image_ids, class_names)
    return evaluate_dataset(dataset, rules, progress)


def _validate_labels(detections: Labels, ground_truth: Labels) -> None:
    for name, value in {"detections": detections, "ground_truth": ground_truth}.items():
        if not isinstance(value, Labels):
            raise TypeError(
                f"{name} must be a Labels, got a {type(value).__name__}: read files with "
                "read_labels and read_detections, or pass batches to an Evaluator"
            )
    if detections.scores is None and len(detections.boxes):
        hint = "" if ground_truth.scores is None else ": ground_truth is the second argument"
        raise ValueError(f"detections must have scores, got scores=None{hint}")
    id_pairs = zip(detections.category_ids, ground_truth.category_ids, strict=False)
    has_other_ids = detections.sources and ground_truth.sources and any(a != b for a, b in id_pairs)
    if has_other_ids or not detections.has_same_numbering(ground_truth):
        raise ValueError(
            "detections and ground_truth number their images or classes differently, got "
            f"{detections!r} and {ground_truth!r}: read the detections with "
            "read_detections(path, ground_truth=ground_truth)"
        )


def _get_boxes(name: str, data: Labels, rotated: bool) -> Array:
    if not rotated:
        validate_finite(f"{name}.boxes", data.boxes)
        return data.exact_boxes
    if len(data.boxes) == 0:
        return np.empty((0, 5))
    if data.quads is None:
        raise ValueError(f"rotated=True requires {name}.quads, got None")
    validate_finite(f"{name}.quads", data.quads)
    return from_corners(data.quads.astype(np.float64))


def evaluate_dataset(
    dataset: Dataset,
    protocol: Protocol,
    progress: Callable[[int, int], object] | None = None,
    repeated_image_count: int = 0,
) -> EvaluationResult:
    """Run `protocol` on validated tables."""
    objects, class_count = dataset.objects, len(dataset.class_names)
    thresholds, limits = protocol.iou_thresholds, protocol.detection_limits
    object_counts = np.stack(
        [
            np.bincount(objects.labels[is_counted], minlength=class_count)
            for is_counted in matching.mark_counted_objects(objects, protocol)
        ],
        axis=1,
    )
    part_size = MASK_BITS // len(protocol.area_ranges)
    part_starts = range(0, len(thresholds), part_size)
    steps, step_count = itertools.count(1), 2 + len(part_starts) * len(limits)

    def report_step() -> None:
        if progress is not None:
            progress(next(steps), step_count)

    ranking = matching.rank_detections(dataset)
    report_step()
    pairs = matching.find_candidates(dataset, protocol)
    report_step()
    selections = [ranking.ranks < limit for limit in limits]

    shape = len(limits), *object_counts.shape, len(thresholds)
    precision, hit_counts = np.empty((*shape, protocol.recall_count)), np.empty(shape)
    curve_areas = []
    for start in part_starts:
        span = slice(start, start + part_size)
        part = dataclasses.replace(protocol, iou_thresholds=thresholds[span])
        outcomes = matching.match_detections(dataset, part, ranking, pairs)
        for limit, selected in enumerate(selections):
            precision[limit, :, :, span], hit_counts[limit, :, :, span] = _sample_curves(
                part, ranking, outcomes, selected, object_counts
            )
            report_step()
        for bit in range(len(part.iou_thresholds) if protocol.integrates_curve else 0):
            exact_curves = curves.extract_curves(ranking, outcomes, selections[-1], bit)
            curve_areas.append(curves.integrate_curves(exact_curves, object_counts[:, 0]))
        if start == 0:
            points = curves.find_operating_points(
                curves.extract_curves(ranking, outcomes, selections[-1], 0),
                dataset.detections.scores,
                object_counts[:, 0],
            )
    precision[:, object_counts == 0] = np.nan
    recall = curves.divide_counts(hit_counts, object_counts[..., None])

    # (C, A, T): AP at the largest detection limit.
    ap = np.stack(curve_areas, axis=1)[:, None] if curve_areas else precision[-1].mean(axis=-1)
    return EvaluationResult(
        protocol=protocol.name,
        ap=average_defined(ap[:, 0]),
        stats=_compute_stats(protocol, ap, recall),
        class_names=dataset.class_names,
        class_ap=ap[:, 0].mean(axis=1),
        threshold_ap=ap[:, 0].T,
        class_precision=points.precision,
        class_recall=points.recall,
        class_f1=points.f1,
        class_score_threshold=points.score_threshold,
        precision=precision.transpose(3, 4, 1, 2, 0),
        recall=recall.transpose(3, 1, 2, 0),
        object_counts=object_counts[:, 0],
        detection_counts=np.diff(ranking.class_offsets),
        truncated_count=len(ranking.ranks) - int(np.count_nonzero(selections[-1])),
        repeated_image_count=repeated_image_count,
        _dataset=dataset,
        _rules=protocol,
    )


def _sample_curves(
    protocol: Protocol,
    ranking: matching.Ranking,
    outcomes: matching.Outcomes,
    selected: Array,
    object_counts: Array,
) -> tuple[Array, Array]:
    """Return the ``(C, A, T, R)`` interpolated precision and the ``(C, A, T)`` true positives."""
    shape = *object_counts.shape, len(protocol.iou_thresholds)
    precision, hit_counts = primitives.scan_hit_rates(
        outcomes.true_positives,
        outcomes.counted,
        selected,
        ranking.class_offsets,
        np.repeat(object_counts, shape[-1], axis=1),
        protocol.recall_thresholds,
    )
    return precision.reshape(*shape, protocol.recall_count), hit_counts.reshape(shape)


def _compute_stats(protocol: Protocol, ap: Array, recall: Array) -> Array:
    """Return COCO's 12 numbers from ``(C, A, T)`` AP and ``(M, C, A, T)`` recall.

    A slice for an area range or a limit that the protocol lacks is empty, which gives NaN.
    """
    thresholds = np.array(protocol.iou_thresholds)
    size_ranges = [slice(index, index + 1) for index in (1, 2, 3)]
    selections = [
        ap[:, 0],
        *(ap[:, 0, np.isclose(thresholds, threshold)] for threshold in (0.5, 0.75)),
        *(ap[:, size_range] for size_range in size_ranges),
        *(recall[limit, :, 0] for limit in (slice(-3, -2), slice(-2, -1), -1)),
        *(recall[-1, :, size_range] for size_range in size_ranges),
    ]
    return np.array([average_defined(values) for values in selections])
