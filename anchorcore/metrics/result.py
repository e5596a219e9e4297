"""What an evaluation returns."""

import dataclasses
import math
from typing import Any

import numpy as np

from anchorcore import _checks as check
from anchorcore._scores import validate_threshold_scale
from anchorcore.metrics import confusion
from anchorcore.metrics.instances import Dataset
from anchorcore.metrics.protocols import UNLIMITED, Protocol
from anchorcore_backends.arrays import Array

_SIZE_NAMES = ("small", "medium", "large")


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class EvaluationResult:
    """The scores of an evaluation over C classes and T IoU thresholds, in NumPy arrays.

    A value that is undefined, such as the AP of a class without objects, is NaN and is left out of
    every mean. ``print(result)`` shows a summary.

    Attributes:
        protocol: The name of the protocol.
        ap: The mean AP over classes and IoU thresholds.
        stats: ``(12,)`` in COCO's order: AP; AP at IoU 0.5 and 0.75; AP of small, medium and large
            objects; recall at 1, 10 and `max_detections` detections; and recall by size. Only
            ``"coco"`` has sizes and the first two limits.
        class_names: C names.
        class_ap: ``(C,)``: the mean over IoU thresholds.
        threshold_ap: ``(T, C)``: the AP at each IoU threshold.
        class_f1: ``(C,)``: the highest F1 of any score threshold, at the first IoU threshold.
        class_score_threshold: ``(C,)``: the lowest score to keep for that F1; the highest such
            threshold on a tie, and NaN for a class without a true positive.
        class_precision: ``(C,)``: the precision at that score threshold.
        class_recall: ``(C,)``: the recall at that score threshold.
        precision: ``(T, R, C, A, M)``: the interpolated precision at each of the R
            `recall_thresholds`, as in pycocotools. ``"coco"`` has A = 4 area ranges (all, small,
            medium, large) and M = 3 detection limits; the other protocols have one of each.
        recall: ``(T, C, A, M)``: the recall with all detections up to each limit.
        object_counts: ``(C,)``: the objects that are not ignored.
        detection_counts: ``(C,)``: all detections.
        truncated_count: The number of detections that `max_detections` excluded.
        repeated_image_count: The number of images that an `Evaluator` skipped as repeats.
    """

    protocol: str
    ap: float
    stats: Array
    class_names: tuple[str, ...]
    class_ap: Array
    threshold_ap: Array
    class_f1: Array
    class_score_threshold: Array
    class_precision: Array
    class_recall: Array
    precision: Array
    recall: Array
    object_counts: Array
    detection_counts: Array
    truncated_count: int
    repeated_image_count: int
    _dataset: Dataset
    _rules: Protocol

    @property
    def iou_thresholds(self) -> Array:
        """``(T,)``: the IoU thresholds."""
        return np.array(self._rules.iou_thresholds)

    @property
    def recall_thresholds(self) -> Array:
        """``(R,)``: the recalls at which `precision` is sampled."""
        return self._rules.recall_thresholds

    @property
    def max_detections(self) -> int | None:
        """The limit on the detections of each image and class, if there is one."""
        limit = self._rules.detection_limits[-1]
        return None if limit == UNLIMITED else limit

    @property
    def image_count(self) -> int:
        """The number of evaluated images."""
        return self._dataset.image_count

    @property
    def rotated(self) -> bool:
        """Whether rotated boxes were compared."""
        return self._dataset.is_rotated

    @property
    def stat_names(self) -> tuple[str, ...]:
        """The names of the 12 `stats`."""
        limits = (1, 10, *self._rules.detection_limits)[-3:]
        return (
            *("AP", "AP50", "AP75"),
            *(f"AP {size}" for size in _SIZE_NAMES),
            *("AR" if limit == UNLIMITED else f"AR@{limit}" for limit in limits),
            *(f"AR {size}" for size in _SIZE_NAMES),
        )

    @property
    def notes(self) -> list[str]:
        """One sentence for each part of the input that the scores leave out."""
        absent_count = int(np.count_nonzero(self.object_counts == 0))
        sentences = {
            f"Detections excluded by max_detections={self.max_detections}, the limit per image "
            f"and class: {self.truncated_count:,}.": self.truncated_count,
            f"Classes without objects, which no mean includes: {absent_count:,}.": absent_count,
            "Images skipped because their id was repeated: "
            f"{self.repeated_image_count:,}.": self.repeated_image_count,
        }
        return [sentence for sentence, count in sentences.items() if count]

    def compute_confusion_matrix(
        self, *, score_threshold: float = 0.25, iou_threshold: float = 0.5
    ) -> Array:
        """Count the detections with at least `score_threshold` by true and predicted class.

        The diagonal holds the protocol's true positives. The false positives then take, best score
        first, the missed object of another class that they overlap most. Ignored objects and the
        detections that match them are not counted.

        Returns:
            ``(C + 1, C + 1)`` integers, indexed ``[true, predicted]``. Index C is the background:
            the last row has the detections without an object, the last column the missed objects.

        Examples:
            >>> shared = {"boxes": [[0, 0, 9, 9]], "image_index": [0], "image_sizes": [[9, 9]]}
            >>> truth, found = ac.Labels(labels=[0], **shared), ac.Labels(
            ...     labels=[1], scores=[0.9], **shared
            ... )
            >>> ac.metrics.evaluate_detections(found, truth).compute_confusion_matrix()
            array([[0, 1, 0],
                   [0, 0, 0],
                   [0, 0, 0]])
        """
        score_threshold = check.validate_number("score_threshold", score_threshold)
        validate_threshold_scale(score_threshold, self._dataset.detections.scores)
        return confusion.compute_confusion_matrix(
            self._dataset,
            self._rules,
            score_threshold,
            check.validate_number("iou_threshold", iou_threshold, 0, 1),
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the scores as plain values for JSON or a logger, with None for NaN."""
        columns = {
            "ap": self.class_ap,
            "precision": self.class_precision,
            "recall": self.class_recall,
            "f1": self.class_f1,
            "score_threshold": self.class_score_threshold,
            "objects": self.object_counts,
            "detections": self.detection_counts,
        }
        rows = zip(self.class_names, *map(_replace_nan, columns.values()), strict=True)
        return {
            "protocol": self.protocol,
            "rotated": self.rotated,
            "iou_thresholds": self.iou_thresholds.tolist(),
            "max_detections": self.max_detections,
            "images": self.image_count,
            "ap": None if math.isnan(self.ap) else self.ap,
            "stats": _replace_nan(self.stats),
            "stat_names": list(self.stat_names),
            "by_class": [dict(zip(("name", *columns), row, strict=True)) for row in rows],
            "truncated_detections": self.truncated_count,
            "notes": self.notes,
        }

    def format_heading(self) -> str:
        """Return one line with the protocol, its settings and the size of the dataset."""
        thresholds = self._rules.iou_thresholds
        iou = ", ".join(f"{x:g}" for x in thresholds)
        if len(thresholds) > 3:
            iou = f"{min(thresholds):g} to {max(thresholds):g}"
        return (
            f"{self.protocol} protocol, {'rotated' if self.rotated else 'upright'} boxes, "
            f"IoU {iou}; images: {self.image_count:,}, objects: {self.object_counts.sum():,}, "
            f"detections: {self.detection_counts.sum():,}"
        )

    def format_stats(self) -> list[tuple[str, str]]:
        """Return the name and the text of each of the `stats` that the protocol defines."""
        rows = zip(self.stat_names, self.stats.tolist(), strict=True)
        return [
            (name, _format_score(value))
            for name, value in rows
            if self.protocol == "coco" or name == "AP" or not math.isnan(value)
        ]

    def format_class_table(self) -> list[list[str]]:
        """Return a header row, and a row for each class that has objects or detections."""
        columns = (
            *(self.class_ap, self.class_precision, self.class_recall, self.class_f1),
            np.floor(self.class_score_threshold * 1000) / 1000,  # rounding up would drop a match
        )
        return [
            ["Class", "Objects", "Detections", "AP", "Precision", "Recall", "F1", "Min score"],
            *(
                [
                    self.class_names[label],
                    *(f"{x[label]:,}" for x in (self.object_counts, self.detection_counts)),
                    *(_format_score(x[label]) for x in columns),
                ]
                for label in np.flatnonzero(self.object_counts + self.detection_counts)
            ),
        ]

    def __repr__(self) -> str:
        return f"EvaluationResult(protocol={self.protocol!r}, ap={self.ap:.4f})"

    def __str__(self) -> str:
        stats = [f"{name:<10}{value:>6}" for name, value in self.format_stats()]
        stat_lines = ["    ".join(stats[start : start + 3]) for start in range(0, len(stats), 3)]
        table = self.format_class_table()
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        class_lines = [
            "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
            for name, *cells in table
        ]
        sections = [self.format_heading()], stat_lines, class_lines, self.notes
        return "\n\n".join("\n".join(lines) for lines in sections if lines)


def average_defined(values: Array) -> float:
    """Return the mean of the values that are not NaN, or NaN if there are none."""
    defined = values[~np.isnan(values)]
    return float(defined.mean()) if defined.size else math.nan


def _replace_nan(values: Array) -> list[float | None]:
    return [None if math.isnan(x) else x for x in values.tolist()]


def _format_score(value: float) -> str:
    return "-" if math.isnan(value) else f"{value:.3f}"
