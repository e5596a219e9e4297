"""Precision-recall curves and the confusion matrix of an evaluation."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from anchorcore.metrics import EvaluationResult, charts
from anchorcore.plot.artists import Axes, escape_text, pyplot

_LITERAL_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
_MAX_ANNOTATED_CLASSES = 32


def draw_precision_recall(
    result: EvaluationResult,
    *,
    classes: Sequence[int | str] | None = None,
    iou_threshold: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw interpolated precision against recall, for some classes and the mean of all.

    Args:
        result: From `metrics.evaluate_detections` or `metrics.Evaluator`.
        classes: Names or indices. By default the eight classes with the most objects. A class
            without objects has no curve.
        iou_threshold: One of the result's. By default its first.
        ax: The axes to draw on and return. By default a new figure's.

    Examples:
        >>> fields = {"labels": [0], "image_index": [0], "image_sizes": [[9, 9]]}
        >>> truth = ac.Labels(boxes=[[0, 0, 9, 9]], class_names=["cat"], **fields)
        >>> found = ac.Labels(boxes=[[0, 0, 9, 8]], scores=[0.9], **fields)
        >>> ax = ac.plot.draw_precision_recall(ac.metrics.evaluate_detections(found, truth))
        >>> [text.get_text() for text in ax.get_legend().get_texts()]
        ['all classes  1.000', 'cat  1.000']
    """
    chart = charts.create_curve_chart(_validate_result(result), classes, iou_threshold)
    ax = pyplot.subplots(figsize=(7.5, 4.8), layout="constrained")[1] if ax is None else ax
    if chart.mean is not None:
        recall = result.recall_thresholds
        lines = ax.plot(recall, chart.mean.precision, color="black", linewidth=2.5, zorder=3)
        for curve in chart.classes:
            lines += ax.plot(recall, curve.precision, linewidth=1.2)
        # The texts are set afterward, since matplotlib drops a label that starts with "_".
        legend = ax.legend(
            lines, ["-"] * len(lines), title="AP", loc="upper left", bbox_to_anchor=(1, 1)
        )
        for text, curve in zip(legend.get_texts(), [chart.mean, *chart.classes], strict=True):
            text.set(text=f"{escape_text(curve.name)}  {curve.ap:.3f}", **_LITERAL_TEXT)
    ax.set(xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1.02))
    ax.set_title(f"Precision and recall at IoU {chart.iou_threshold:g}")
    ax.grid(alpha=0.3)
    return ax


def draw_confusion_matrix(
    result: EvaluationResult,
    *,
    classes: Sequence[int | str] | None = None,
    score_threshold: float = 0.25,
    iou_threshold: float = 0.5,
    ax: Axes | None = None,
) -> Axes:
    """Draw the counts of the confusion matrix, each colored by its fraction of the row.

    Args:
        result: From `metrics.evaluate_detections` or `metrics.Evaluator`.
        classes: Names or indices. By default the 20 classes with the largest counts. The rest
            are summed as "other classes".
        score_threshold: As in `EvaluationResult.compute_confusion_matrix`.
        iou_threshold: As in `EvaluationResult.compute_confusion_matrix`.
        ax: The axes to draw on and return. By default a new figure's.

    Examples:
        >>> fields = {"labels": [0], "image_index": [0], "image_sizes": [[9, 9]]}
        >>> truth = ac.Labels(boxes=[[0, 0, 9, 9]], class_names=["cat"], **fields)
        >>> found = ac.Labels(boxes=[[0, 0, 9, 8]], scores=[0.9], **fields)
        >>> ax = ac.plot.draw_confusion_matrix(ac.metrics.evaluate_detections(found, truth))
        >>> [text.get_text() for text in ax.get_xticklabels()]
        ['cat', 'background']
    """
    matrix = _validate_result(result).compute_confusion_matrix(
        score_threshold=score_threshold, iou_threshold=iou_threshold
    )
    chart = charts.create_matrix_chart(result, matrix, classes)
    size, names = len(chart.names), list(map(escape_text, chart.names))
    side = min(3.5 + 0.28 * size, 16)
    ax = pyplot.subplots(figsize=(side, side), layout="constrained")[1] if ax is None else ax
    ax.imshow(chart.row_fractions, cmap="Blues", vmin=0, vmax=1, origin="upper")
    for row, column in np.argwhere(chart.counts) if size <= _MAX_ANNOTATED_CLASSES else ():
        color = "white" if chart.row_fractions[row, column] > 0.55 else "black"
        text = str(chart.counts[row, column])
        font_size = 9 if size <= 8 else min(7, 30 / len(text))
        ax.text(column, row, text, color=color, ha="center", va="center", fontsize=font_size)
    ax.set_xticks(
        range(size), names, rotation=45, ha="right", rotation_mode="anchor", **_LITERAL_TEXT
    )
    ax.set_yticks(range(size), names, **_LITERAL_TEXT)
    ax.set(xlabel="predicted class", ylabel="true class")
    ax.set_title(f"Scores from {score_threshold:g}, IoU {iou_threshold:g}")
    return ax


def _validate_result(result: EvaluationResult) -> EvaluationResult:
    if not isinstance(result, EvaluationResult):
        raise TypeError(f"result must be an EvaluationResult, got a {type(result).__name__}")
    return result
