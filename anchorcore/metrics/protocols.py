"""The rules in which the evaluation protocols differ."""

import dataclasses
import math
import sys
from collections.abc import Sequence
from typing import Literal

import numpy as np

from anchorcore import _checks as check
from anchorcore_backends.arrays import Array

type ProtocolName = Literal["coco", "voc07", "voc12", "dota"]

MAX_IOU_THRESHOLDS = 1001
UNLIMITED = sys.maxsize

# These are the floats of the reference implementations, such as 0.30000000000000004.
_COCO_IOU_THRESHOLDS = tuple(np.linspace(0.5, 0.95, 10).tolist())
_COCO_AREA_RANGES = ((0, math.inf), (0, 32**2), (32**2, 96**2), (96**2, math.inf))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Protocol:
    """The rules of one evaluation.

    Attributes:
        name: The name that selects it.
        iou_thresholds: One matching is made for each.
        is_strict: A match needs an IoU above the threshold, not merely equal to it.
        uses_coco_matching: A detection takes the best available object, the last on a tie, and
            its overlap with a crowd is over its own area. Otherwise it has one candidate, the
            first object of highest IoU, and difficult objects are ignored.
        recall_count: The number of evenly spaced recalls at which precision is sampled.
        integrates_curve: AP is the area under the whole curve, not the mean of the samples.
        area_ranges: Inclusive ``(low, high)`` limits. The first range has every object.
        detection_limits: Ascending limits on the detections of each image and class.
    """

    name: str
    iou_thresholds: tuple[float, ...] = (0.5,)
    is_strict: bool = False
    uses_coco_matching: bool = False
    recall_count: int = 101
    integrates_curve: bool = False
    area_ranges: tuple[tuple[float, float], ...] = _COCO_AREA_RANGES[:1]
    detection_limits: tuple[int, ...] = (UNLIMITED,)

    @property
    def recall_thresholds(self) -> Array:
        """``(R,)``: the recalls at which precision is sampled."""
        return np.linspace(0, 1, self.recall_count)

    @property
    def exclusive_thresholds(self) -> Array:
        """``(T,)``: the values that an IoU must exceed."""
        if self.is_strict:
            return np.array(self.iou_thresholds)
        # As in pycocotools, identical boxes reach a threshold of 1 despite rounding.
        return np.nextafter(np.minimum(self.iou_thresholds, 1 - 1e-10), -np.inf)


_PROTOCOLS = {
    protocol.name: protocol
    for protocol in (
        Protocol(
            name="coco",
            iou_thresholds=_COCO_IOU_THRESHOLDS,
            uses_coco_matching=True,
            area_ranges=_COCO_AREA_RANGES,
            detection_limits=(1, 10, 100),
        ),
        Protocol(name="voc07", recall_count=11),
        Protocol(name="voc12", integrates_curve=True),
        Protocol(name="dota", recall_count=11, is_strict=True),
    )
}


def create_protocol(
    name: str, max_detections: int | None, iou_thresholds: float | Sequence[float] | Array | None
) -> Protocol:
    """Validate the arguments, and return the named protocol with those that are not None."""
    protocol = check.get_option("protocol", name, _PROTOCOLS)
    if max_detections is not None:
        limit = min(check.validate_count("max_detections", max_detections, 1), UNLIMITED)
        limits = (*(min(x, limit) for x in protocol.detection_limits[:-1]), limit)
        protocol = dataclasses.replace(protocol, detection_limits=limits)
    if iou_thresholds is not None:
        values = check.to_python(iou_thresholds)
        values = [values] if check.get_length(values) is None or isinstance(values, str) else values
        if not 1 <= len(values) <= MAX_IOU_THRESHOLDS:
            raise ValueError(
                f"iou_thresholds must have from 1 to {MAX_IOU_THRESHOLDS} values, got {len(values)}"
            )
        thresholds = tuple(check.validate_number("iou_thresholds", x, 0, 1) for x in values)
        protocol = dataclasses.replace(protocol, iou_thresholds=thresholds)
    return protocol
