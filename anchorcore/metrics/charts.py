"""The data of the charts that `plot` and the HTML report draw, for a readable number of classes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from anchorcore import _checks as check
from anchorcore.metrics.result import EvaluationResult
from anchorcore_backends.arrays import Array

_MAX_CURVES, _MAX_MATRIX_CLASSES = 8, 20


class Curve(NamedTuple):
    """An interpolated precision-recall curve."""

    name: str
    ap: float
    precision: Array  # at the result's recall thresholds


class CurveChart(NamedTuple):
    """The curves of one IoU threshold."""

    iou_threshold: float
    mean: Curve | None  # over all classes that have objects, if there are any
    classes: list[Curve]


class MatrixChart(NamedTuple):
    """A confusion matrix, indexed ``[true, predicted]``."""

    names: list[str]
    counts: Array
    row_fractions: Array


def create_curve_chart(
    result: EvaluationResult,
    classes: Sequence[int | str] | None = None,
    iou_threshold: float | None = None,
) -> CurveChart:
    """Select the curves of `classes`, by default of those with the most objects."""
    thresholds, row = result.iou_thresholds, 0
    if iou_threshold is not None:
        is_equal = np.isclose(thresholds, check.validate_number("iou_threshold", iou_threshold))
        if not is_equal.any():
            choices = ", ".join(f"{x:g}" for x in thresholds)
            raise ValueError(f"iou_threshold must be one of {choices}, got {iou_threshold}")
        row = int(is_equal.argmax())
    precision, ap = result.precision[row, :, :, 0, -1].T, result.threshold_ap[row]
    has_objects, mean = result.object_counts > 0, None
    if has_objects.any():
        mean = Curve("all classes", ap[has_objects].mean(), precision[has_objects].mean(axis=0))
    labels = _select_classes(result, classes, result.object_counts, _MAX_CURVES)
    curves = [Curve(result.class_names[x], ap[x], precision[x]) for x in labels if has_objects[x]]
    return CurveChart(float(thresholds[row]), mean, curves)


def create_matrix_chart(
    result: EvaluationResult, matrix: Array, classes: Sequence[int | str] | None = None
) -> MatrixChart:
    """Keep `classes`, by default those with the largest counts, and sum the rest of `matrix`."""
    totals = (matrix.sum(axis=0) + matrix.sum(axis=1))[:-1]
    labels = _select_classes(result, classes, totals, _MAX_MATRIX_CLASSES)
    names = [result.class_names[label] for label in labels]
    if np.delete(totals, labels).any():
        names.append("other classes")
    groups = np.full(len(matrix), len(labels))
    groups[labels], groups[-1] = range(len(labels)), len(names)
    counts, (rows, columns) = np.zeros((len(names) + 1,) * 2, np.int64), matrix.nonzero()
    np.add.at(counts, (groups[rows], groups[columns]), matrix[rows, columns])
    fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    return MatrixChart([*names, "background"], counts, fractions)


def _select_classes(
    result: EvaluationResult, classes: Sequence[int | str] | None, counts: Array, limit: int
) -> list[int]:
    if classes is None:
        largest = np.argsort(-counts, stable=True)[:limit]
        return list(largest[counts[largest] > 0].tolist())
    if isinstance(classes, str) or check.get_length(classes) is None:
        raise TypeError(f"classes must be a list of class names or indices, got {classes!r:.60}")
    labels: dict[int | str, int] = {label: label for label in range(len(counts))}
    labels |= {name: label for label, name in enumerate(result.class_names)}
    if unknown := [x for x in check.to_python(classes) if x not in labels]:
        raise ValueError(f"classes must be class names or indices, got {unknown[0]!r:.60}")
    return list(dict.fromkeys(labels[x] for x in check.to_python(classes)))
