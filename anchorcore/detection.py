"""From a detector's boxes and class scores to its final detections, a batch at a time."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

from anchorcore import _checks as check
from anchorcore import formulas
from anchorcore._scores import (
    ScoreThreshold,
    convert_score_threshold,
    get_dtype_name,
    validate_threshold_scale,
)
from anchorcore_backends import primitives
from anchorcore_backends.arrays import Array, Pytree, as_floats, get_namespace
from anchorcore_backends.compiler.formula import Column, Formula, Namespace, Row
from anchorcore_backends.dispatch import planned_composite, untraceable
from anchorcore_backends.results import Candidates

#: Results are padded to `max_detections`, so a huge number for "all" would fill the memory.
_MAX_DETECTIONS = 2**24


@dataclasses.dataclass(frozen=True, eq=False)
class Detections(Pytree):
    """Detections, best first, padded to the same number K in every image.

    ``found[i]`` is image ``i`` without its padding, and iterating gives each image so. Both
    synchronize a GPU and break the graph of ``torch.compile``.

    Attributes:
        boxes: ``(B, K, 4)``; zeros in the padding.
        scores: ``(B, K)``; 0 in the padding.
        labels: ``(B, K)``; -1 in the padding.
        index: ``(B, K)``: the input row of each detection, which leads to its masks or keypoints;
            -1 in the padding.
    """

    boxes: Array
    scores: Array
    labels: Array
    index: Array

    @property
    def valid(self) -> Array:
        """``(B, K)``: true for detections, false for padding."""
        return self.index >= 0

    @property
    def count(self) -> Array:
        """``(B,)``: the number of detections in each image."""
        xp = get_namespace(self.index)
        return xp.sum(xp.astype(self.valid, self.index.dtype), axis=-1)

    def __len__(self) -> int:
        """Return the number of images or, for one image, of detections."""
        return int(self.index.shape[0])

    @untraceable
    def __getitem__(self, image: int) -> Self:
        if self.index.ndim != 2:
            raise TypeError("these are one image's detections: use .boxes, .scores and .labels")
        image = range(len(self))[check.validate_count("the image index", image, -len(self))]
        count = int(get_namespace(self.index).count_nonzero(self.index[image, :] >= 0))
        fields = self.boxes, self.scores, self.labels, self.index
        return type(self)(*(x[image, :count, ...] for x in fields))

    def __iter__(self) -> Iterator[Self]:
        return iter([self[image] for image in range(len(self))])


class Options(NamedTuple):
    """The validated options of `detect`, and its two stages."""

    overlap: Formula
    iou_threshold: float
    max_detections: int
    max_candidates: int | None
    multi_label: bool
    class_agnostic: bool

    def select_candidates(
        self, rows: Array, scores: Array, threshold: Array | float, objectness: Array = None
    ) -> Candidates:
        """Filter by score. The rows may still be in any form, such as center and size."""
        return primitives.select_candidates(
            rows,
            scores,
            threshold,
            weights=objectness,
            every_label=self.multi_label,
            limit=self.max_candidates,
        )

    def suppress_candidates(self, candidates: Candidates) -> Candidates:
        """Suppress, and pad to `max_detections`."""
        return primitives.suppress_candidates(
            self.overlap,
            candidates,
            threshold=self.iou_threshold,
            by_label=not self.class_agnostic,
            limit=self.max_detections,
        )


def detect(
    boxes: Array,
    scores: Array,
    *,
    score_threshold: float | Sequence[float] | Array = 0.25,
    iou_threshold: float = 0.45,
    max_detections: int = 300,
    max_candidates: int | None = None,
    multi_label: bool = False,
    class_agnostic: bool = False,
    min_size: float | None = None,
) -> Detections:
    """Filter by score, suppress within each class, and keep the best of each image.

    Ties go to the lower index. A box that is not finite, or whose best score is NaN, is left out.

    Args:
        boxes: ``(B, N, 4)`` corners, or ``(B, N, C, 4)`` with a box for each class, as an R-CNN
            head gives.
        scores: ``(B, N, C)``, without a background class.
        score_threshold: Scores must be strictly above it. One number, or one per class.
        iou_threshold: As in `nms`.
        max_detections: K, the length that results are cut or padded to; at most 16,777,216.
        max_candidates: Only this many of the best scores enter suppression. None means all.
        multi_label: Every class of a box is a candidate, not just its best class.
        class_agnostic: Boxes of different classes suppress each other too.
        min_size: A box whose width or height is below this is not a candidate.

    Examples:
        >>> boxes = [[[0, 0, 10, 10], [1, 0, 11, 10], [1, 1, 9, 9]]]
        >>> found = ac.detect(boxes, [[[0.9, 0.1], [0.8, 0.1], [0.1, 0.7]]])
        >>> found.boxes.shape, found[0].index, found[0].labels
        ((1, 300, 4), array([0, 2]), array([0, 1]))
    """
    options = create_options(
        formulas.iou, iou_threshold, max_detections, max_candidates, multi_label, class_agnostic
    )
    size = None if min_size is None else check.validate_non_negative("min_size", min_size)
    inputs = prepare_detection_inputs(boxes, scores, score_threshold)
    return Detections(*detect_boxes(*inputs, options, size))


def select_top_k(boxes: Array, scores: Array, *, count: int) -> Detections:
    """Keep each image's best ``(row, class)`` pairs, as DETR and other detectors without NMS do.

    A row may appear once for each class. Ties go to the lower row, then to the lower class. A box
    or score that is not finite is left out. The result has a fixed shape and no gradients.

    Args:
        boxes: ``(B, N, 4)`` in any format, or ``(B, N, 5)`` rotated boxes. ``(B, N, C, 4)`` holds
            a box for each class.
        scores: ``(B, N, C)``, without a background class. Logits give the same order as their
            sigmoids, so the sigmoid can be applied to the result instead.
        count: K, the length that results are cut or padded to; at most 16,777,216.

    Examples:
        >>> boxes = [[[0, 0, 10, 10], [5, 5, 9, 9]]]
        >>> found = ac.select_top_k(boxes, [[[0.9, 0.6], [0.2, 0.7]]], count=3)
        >>> found.index, found.labels, found.scores
        (array([[0, 1, 0]]), array([[0, 1, 1]]), array([[0.9, 0.7, 0.6]]))
    """
    boxes, scores = as_floats(boxes=boxes, scores=scores)
    _validate_shapes(boxes, scores, 5 if boxes.ndim and boxes.shape[-1] == 5 else 4)
    limit = _validate_length("count", count)
    return Detections(
        *primitives.select_candidates(
            boxes, scores, -math.inf, every_label=True, limit=limit, padded=True
        )
    )


def create_options(
    overlap: Formula,
    iou_threshold: float,
    max_detections: int,
    max_candidates: int | None,
    multi_label: bool,
    class_agnostic: bool,
) -> Options:
    """Validate the options that every `detect` function has."""
    return Options(
        overlap,
        check.validate_number("iou_threshold", iou_threshold, 0, 1),
        _validate_length("max_detections", max_detections),
        check.validate_limit("max_candidates", max_candidates),
        bool(multi_label),
        bool(class_agnostic),
    )


def prepare_detection_inputs(
    boxes: Array, scores: Array, score_threshold: ScoreThreshold, width: int = 4
) -> tuple[Array, Array, Array | float]:
    """Convert and validate boxes of `width` columns, ``(B, N, C)`` scores and their threshold."""
    boxes, float_scores = as_floats(boxes=boxes, scores=scores)
    _validate_shapes(boxes, float_scores, width)
    threshold = convert_score_threshold(score_threshold, boxes, float_scores.shape[2])
    validate_threshold_scale(score_threshold, float_scores)
    is_quantized = float_scores is not scores and get_dtype_name(scores) in ("int8", "uint8")
    if is_quantized and isinstance(threshold, float) and 0 < threshold < 1:
        raise ValueError(
            f"scores must hold floats for score_threshold={threshold}, got dtype "
            f"{get_dtype_name(scores)}: dequantize them first, as (scores - zero_point) * scale"
        )
    return boxes, float_scores, threshold


@planned_composite
def detect_boxes(
    boxes: Array,
    scores: Array,
    threshold: Array | float,
    options: Options,
    min_size: float | None = None,
) -> Candidates:
    """Run `detect` on the results of `prepare_detection_inputs`."""
    if min_size is not None:
        boxes = primitives.map_rows(_mask_small_box, boxes, values=[min_size])
    return options.suppress_candidates(options.select_candidates(boxes, scores, threshold))


def _mask_small_box(xp: Namespace, box: Row, min_size: Column) -> Row:
    x1, y1, x2, y2 = box
    return xp.where((x2 - x1 >= min_size) & (y2 - y1 >= min_size), x1, math.nan), y1, x2, y2


def _validate_shapes(boxes: Array, scores: Array, width: int) -> None:
    if boxes.ndim not in (3, 4) or boxes.shape[-1] != width:
        expected = f"(B, N, {width}) or (B, N, C, {width})"
        raise ValueError(f"boxes must have shape {expected}, got {tuple(boxes.shape)}")
    if scores.ndim != 3 or scores.shape[:2] != boxes.shape[:2] or scores.shape[2] == 0:
        expected = f"({boxes.shape[0]}, {boxes.shape[1]}, C) with at least one class"
        raise ValueError(f"scores must have shape {expected}, got {tuple(scores.shape)}")
    if boxes.ndim == 4:
        check.validate_shape("boxes", boxes, (*scores.shape, width), "one per class of scores")


def _validate_length(name: str, value: int) -> int:
    if (length := check.validate_count(name, value)) > _MAX_DETECTIONS:
        raise ValueError(
            f"{name} must be at most {_MAX_DETECTIONS:,}, got {length:,}: results are "
            "padded to it, so to keep everything give the number of candidates"
        )
    return length
