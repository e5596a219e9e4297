"""Suppression that lowers the scores of overlapped boxes, where `nms` would drop them."""

from typing import Literal, NamedTuple

from anchorcore import _checks as check
from anchorcore import formulas
from anchorcore._neighbors import compute_bounds, create_labeled_rows, sort_labeled_rows, unpack_row
from anchorcore._scores import validate_probabilities
from anchorcore.suppression import prepare_scored_boxes
from anchorcore_backends import primitives
from anchorcore_backends.arrays import Array, arange, get_namespace
from anchorcore_backends.compiler.bounds import bounded
from anchorcore_backends.compiler.formula import Column, Formula, Namespace, Row, all_finite
from anchorcore_backends.dispatch import composite, host_composite

type Method = Literal["linear", "gaussian"]


class Rescored(NamedTuple):
    """Boxes by descending new score. Only `matrix_nms` pads them.

    Attributes:
        index: ``(K,)``: the input row of each; -1 in the padding.
        scores: ``(K,)``: their new scores; 0 in the padding.
    """

    index: Array
    scores: Array


def soft_nms(
    boxes: Array,
    scores: Array,
    *,
    method: Method,
    iou_threshold: float = 0.3,
    sigma: float = 0.5,
    labels: Array | None = None,
    score_threshold: float = 0.001,
    max_output: int | None = None,
) -> Rescored:
    """Take the box with the best current score, lower the scores of those it overlaps, and repeat.

    Ties go to the lower index. A box or score that is not finite is never taken and lowers
    nothing. The method is sequential, so it runs on the host and synchronizes a GPU; the result
    is on the device of `boxes`, and has no gradients.

    Args:
        boxes: ``(N, 4)`` corners.
        scores: ``(N,)`` probabilities.
        method: ``"linear"`` multiplies a score by ``1 - IoU``, ``"gaussian"`` by
            ``exp(-IoU**2 / sigma)``.
        iou_threshold: For ``"linear"`` only: the IoU must be strictly above this.
        sigma: For ``"gaussian"`` only. A smaller one suppresses more.
        labels: ``(N,)`` integers. Boxes then lower only boxes with the same label.
        score_threshold: A box is dropped once its score is not strictly above this, from 0 to 1.
        max_output: Stop when this many are taken.

    Examples:
        >>> boxes = [[0, 0, 4, 3], [1, 0, 5, 3], [8, 8, 9, 9]]
        >>> ac.soft_nms(boxes, [0.9, 0.8, 0.5], method="linear")
        Rescored(index=array([0, 2, 1]), scores=array([0.9 , 0.5 , 0.32]))
    """
    boxes, scores, labels = prepare_scored_boxes(boxes, scores, labels)
    decays = {
        "linear": (
            _compute_linear_decay,
            check.validate_number("iou_threshold", iou_threshold, 0, 1),
        ),
        "gaussian": (_compute_gaussian_decay, check.validate_positive("sigma", sigma)),
    }
    decay, param = check.get_option("method", method, decays)
    min_score = check.validate_number("score_threshold", score_threshold, 0, 1)
    limit = check.validate_limit("max_output", max_output)
    return _rescore_sequentially(boxes, scores, labels, decay, param, min_score, limit)


def matrix_nms(
    boxes: Array,
    scores: Array,
    *,
    method: Method,
    sigma: float = 2.0,
    labels: Array | None = None,
    score_threshold: float = 0.0,
    max_output: int | None = None,
) -> Rescored:
    """Lower all scores at once, each by the better box that suppresses it most.

    A better box multiplies a score by ``f(IoU) / f(m)``, where ``m`` is its own highest IoU with
    a still better box: what is suppressed itself suppresses less. The smallest factor counts.
    Ties go to the lower index. A box or score that is not finite is left out and lowers nothing.
    The result has a fixed shape and no gradients, so this needs no synchronization and can be
    traced.

    Args:
        boxes: ``(N, 4)`` corners, at most 16,777,216.
        scores: ``(N,)`` probabilities.
        method: ``"linear"`` has ``f(x) = 1 - x``, ``"gaussian"`` has ``exp(-sigma * x**2)``.
        sigma: For ``"gaussian"`` only. It multiplies, as in mmdet, so a larger one suppresses
            more; 2 here is the curve of 0.5 in `soft_nms`.
        labels: ``(N,)`` integers. Boxes then lower only boxes with the same label.
        score_threshold: New scores must be strictly above this, which is from 0 to 1.
        max_output: Cut the result to this length.

    Returns:
        N boxes, or `max_output` if that is less. Those left out become padding at the end.

    Examples:
        >>> boxes = [[0, 0, 4, 3], [1, 0, 5, 3], [0, 0, 4, 3]]
        >>> ac.matrix_nms(boxes, [0.9, 0.8, 0.5], method="linear")
        Rescored(index=array([ 0,  1, -1]), scores=array([0.9 , 0.32, 0.  ]))
    """
    boxes, scores, labels = prepare_scored_boxes(boxes, scores, labels)
    decays = {"linear": _compute_matrix_linear, "gaussian": _compute_matrix_gaussian}
    decay, sigma = (
        check.get_option("method", method, decays),
        check.validate_positive("sigma", sigma),
    )
    min_score = check.validate_number("score_threshold", score_threshold, 0, 1)
    limit = check.validate_limit("max_output", max_output)
    return _rescore_in_parallel(boxes, scores, labels, decay, sigma, min_score, limit)


@host_composite
def _rescore_sequentially(
    boxes: Array,
    scores: Array,
    labels: Array | None,
    decay: Formula,
    param: float,
    min_score: float,
    limit: int | None,
) -> Rescored:
    validate_probabilities("scores", scores)
    index, new_scores = primitives.rescore_rows(
        decay, boxes, scores, param, labels=labels, min_score=min_score, limit=limit
    )
    return Rescored(index, new_scores)


@composite
def _rescore_in_parallel(
    boxes: Array,
    scores: Array,
    labels: Array | None,
    decay: Formula,
    sigma: float,
    min_score: float,
    limit: int | None,
) -> Rescored:
    validate_probabilities("scores", scores)
    xp, rows = get_namespace(boxes), create_labeled_rows(boxes, labels)
    order, count = sort_labeled_rows(rows), boxes.shape[0]
    priority = scores[:, None], arange(count, boxes, boxes.dtype)[:, None]
    rows = xp.take(xp.concat([rows, *priority], axis=1), order, axis=0)
    max_iou = primitives.find_best_columns(_compute_iou_with_better, rows, rows).value
    rows = xp.concat([rows, max_iou[:, None]], axis=1)
    factors = primitives.find_best_columns(decay, rows, rows, sigma).value
    scores = primitives.map_rows(_apply_factor, rows, values=(factors,))
    scores = primitives.scatter_reduce(scores, order, count, "max", 0.0)[None, :, None]
    length = count if limit is None else min(limit, count)
    best = primitives.select_candidates(scores, scores, min_score, limit=length, padded=True)
    return Rescored(best.index[0, :], best.scores[0, :])


@bounded(formulas.corners, formulas.corners, outside=1.0)
def _compute_linear_decay(xp: Namespace, box: Row, selected: Row, threshold: Column) -> Column:
    overlap = formulas.iou(xp, box, selected)
    return xp.where(overlap > threshold, 1 - overlap, 1.0)


@bounded(formulas.corners, formulas.corners, outside=1.0)
def _compute_gaussian_decay(xp: Namespace, box: Row, selected: Row, sigma: Column) -> Column:
    overlap = formulas.iou(xp, box, selected)
    return xp.where(overlap > 0, xp.exp(-(overlap**2) / sigma), 1.0)


# Matrix NMS appends three columns to a labeled row: its score and its index, which together give
# its rank, and then its highest IoU with a better row.
@bounded(compute_bounds, compute_bounds)
def _compute_iou_with_better(xp: Namespace, row: Row, other_row: Row) -> Column:
    box, label, _, (score, index, *_) = unpack_row(row)
    other_box, other_label, _, (other_score, other_index, *_) = unpack_row(other_row)
    is_better = (other_score > score) | ((other_score == score) & (other_index < index))
    return xp.where(is_better & (label == other_label), formulas.iou(xp, box, other_box), 0.0)


# The factors are negated, since the search finds the largest value. One that is not below 1 never
# counts, which also excludes the 0/0 of identical boxes.
@bounded(compute_bounds, compute_bounds, outside=-1.0)
def _compute_matrix_linear(xp: Namespace, row: Row, other_row: Row, _sigma: Column) -> Column:
    overlap, (*_, max_iou) = _compute_iou_with_better(xp, row, other_row), other_row
    return xp.where(overlap > max_iou, (overlap - 1) / (1 - max_iou), -1.0)


@bounded(compute_bounds, compute_bounds, outside=-1.0)
def _compute_matrix_gaussian(xp: Namespace, row: Row, other_row: Row, sigma: Column) -> Column:
    overlap, (*_, max_iou) = _compute_iou_with_better(xp, row, other_row), other_row
    return xp.where(overlap > max_iou, -xp.exp(sigma * (max_iou**2 - overlap**2)), -1.0)


def _apply_factor(xp: Namespace, row: Row, negated_factor: Column) -> Column:
    score, *_ = unpack_row(row).extra
    return xp.where(all_finite(xp, row), -negated_factor * score, 0.0)
