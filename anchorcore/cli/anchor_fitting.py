"""Fitting of a detector's anchors, and comparison with its current anchors."""

import dataclasses
import math
from types import SimpleNamespace
from typing import Any

import numpy as np

from anchorcore.analysis import Coverage, fit_anchors, fit_pyramid
from anchorcore.analysis.pyramid import MAX_PER_AXIS
from anchorcore.analysis.shapes import Metric
from anchorcore.cli.detectors import (
    RETINANET_PYRAMID,
    Detector,
    Pyramid,
    check_anchor_set_count,
    distribute_anchors,
)
from anchorcore.files import InputError
from anchorcore.yolo.anchor_set import AnchorSet
from anchorcore_backends.arrays import Array

#: With this weight, fitted anchors miss no more than YOLOv5's own on VOC, COCO, WIDER FACE and
#: BCCD, for at most 0.006 of fitness. With weight 0, they miss twice as many on VOC.
_RECALL_WEIGHT = 10.0
#: The cost of an object without any anchor, relative to one that is matched only by rescue.
_MISSED_COST = 4


def validate_fit_options(detector: Detector, args: SimpleNamespace) -> None:
    """Reject a detector or an option that `fit` does not support, before reading the labels."""
    if isinstance(detector.anchors, AnchorSet):
        return
    if detector.counts_candidates:
        raise InputError(
            f"{detector.name} is anchor-free, so it has no anchor shapes to fit: run check with "
            "another --size or --strides instead"
        )
    if detector.pyramid is None or detector.assigner != "max_iou":
        raise InputError(
            "fit makes YOLO anchors, and pyramids for max_iou as in retinanet and faster-rcnn; "
            f"{detector.name} with the assigner {detector.assigner} can only be checked"
        )
    for option in ("metric", "recall-weight", "output"):
        if getattr(args, option.replace("-", "_")) is not None:
            raise InputError(f"--{option} is for YOLO anchors, and {detector.name} has a pyramid")


def fit_detector(detector: Detector, wh: Array, args: SimpleNamespace) -> Detector:
    """Return `detector` with anchors fitted to `wh`, rounded as they will be printed."""
    if isinstance(current := detector.anchors, AnchorSet):
        fitted = fit_anchors(
            wh,
            args.count or len(current.wh),
            metric=_get_metric(detector, args),
            max_ratio=detector.options.get("max_ratio", 4.0),
            recall_weight=_RECALL_WEIGHT if args.recall_weight is None else args.recall_weight,
            seed=args.seed,
        ).astype(float)
        fitted = np.where(fitted < 50, np.maximum(fitted.round(1), 0.1), fitted.round())
        order = np.argsort(fitted.prod(axis=1), kind="stable")
        anchors = distribute_anchors(fitted[order], current.strides)
        check_anchor_set_count(detector.size, anchors)
        return dataclasses.replace(detector, anchors=anchors)

    assert detector.pyramid is not None
    strides, scales, ratios = detector.pyramid
    size_count, ratio_count = (
        _factor_count(args.count) if args.count else (len(scales), len(ratios))
    )
    fit = fit_pyramid(
        wh,
        strides=strides,
        num_sizes=size_count,
        num_ratios=ratio_count,
        positive=detector.options["positive"],
        seed=args.seed,
    )
    pyramid = Pyramid(strides, _round_values(fit.scales), _round_values(fit.ratios))
    return detector.replace_pyramid(pyramid)


def is_improvement(
    before: Coverage, after: Coverage, detector: Detector, args: SimpleNamespace
) -> bool:
    """Return whether `after` matches more objects, or as many with a better metric."""
    old, new = before.summary(), after.summary()
    extra_missed, extra_rescued = new.missed - old.missed, new.rescued - old.rescued
    if (extra_missed or extra_rescued) and args.recall_weight != 0:
        return max(extra_missed, _MISSED_COST * extra_missed) + extra_rescued <= 0
    if _get_metric(detector, args) == "ratio":
        return after.fitness >= before.fitness
    return new.mean_best_iou >= old.mean_best_iou


def get_anchor_values(detector: Detector) -> dict[str, Any]:
    """Return the anchors of a detector that `fit` supports as JSON values."""
    if isinstance(anchors := detector.anchors, AnchorSet):
        return {"wh": anchors.wh.tolist(), "strides": anchors.strides, "masks": anchors.masks}
    assert detector.pyramid is not None
    strides, scales, ratios = detector.pyramid
    sizes = np.outer(strides, scales)
    if detector.pyramid == RETINANET_PYRAMID and detector.convention == "torchvision":
        sizes = np.trunc(sizes)
    return {
        "strides": _round_values(strides),
        "scales": _round_values(scales),
        "sizes": [_round_values(row) for row in sizes],
        "ratios": _round_values(ratios),
    }


def _get_metric(detector: Detector, args: SimpleNamespace) -> Metric:
    return args.metric or ("ratio" if detector.assigner == "yolov5" else "iou")


def _factor_count(count: int) -> tuple[int, int]:
    """Factor the anchors per cell into a size count and the closest ratio count not below it."""
    size_count = max(n for n in range(1, math.isqrt(count) + 1) if count % n == 0)
    if count // size_count > MAX_PER_AXIS:
        raise InputError(f"-n must be sizes times ratios, each at most {MAX_PER_AXIS}, got {count}")
    return size_count, count // size_count


def _round_values(values: Array) -> list[float]:
    rounded = (round(float(value), 3) for value in values)
    return [int(value) if value.is_integer() else value for value in rounded]
