"""Task-aligned assignment, as YOLOv8 and later train with it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from anchorcore import _checks as check
from anchorcore import formulas
from anchorcore.anchors.grid import Anchors, get_anchor_grid
from anchorcore.assign.inputs import (
    as_objects,
    compute_crowd_share,
    compute_point_share,
    validate_prediction_shapes,
)
from anchorcore.assign.match import Match, create_match, finish_anchor
from anchorcore.assign.regions import (
    get_point_bounds,
    is_inside,
    mask_row,
)
from anchorcore.assign.validation import (
    Objects,
    estimate_extent,
    get_extent,
    is_object,
    validate_objects,
)
from anchorcore_backends import primitives
from anchorcore_backends.arrays import (
    Array,
    as_float_operands,
    get_namespace,
    is_half,
    stop_gradient,
)
from anchorcore_backends.compiler.bounds import bounded
from anchorcore_backends.compiler.formula import (
    Column,
    Formula,
    Namespace,
    Row,
    Table,
    all_finite,
)
from anchorcore_backends.dispatch import can_read_values, planned_composite
from anchorcore_backends.results import Lookup

#: Added to an object's best alignment. It lowers the targets of objects that no prediction fits.
_EPSILON = 1e-9


class AlignmentFormulas(NamedTuple):
    """The formulas of one kind of box and score.

    A row is a point and its predicted box. A column is the result of `describe_object`: the
    bounds of its candidate region, then whatever the other formulas need.
    """

    describe_object: Formula
    overlap: Formula
    alignment: Formula
    rank: Formula


def create_formulas(
    describe_object: Formula, compute_overlap: Formula, contains: Formula
) -> dict[bool, AlignmentFormulas]:
    """Build the formulas for each value of ``from_logits``.

    `describe_object` takes a box and ``min_size``. `compute_overlap` takes a predicted box and a
    column, and `contains` a point and a column.
    """

    def describe_column(
        xp: Namespace, box: Row, valid: Column, label: Column, min_size: Column
    ) -> Row:
        min_size = xp.where(xp.isfinite(min_size), min_size, 0.0)
        return mask_row(xp, describe_object(xp, box, min_size), is_object(xp, box, valid, label))

    @bounded(get_point_bounds, formulas.corners)
    def compute_inside_overlap(xp: Namespace, row: Row, column: Row, *_: Column) -> Column:
        x, y, *pred = row
        value = compute_overlap(xp, tuple(pred), column)
        return xp.where(contains(xp, (x, y), column) & (value > 0), value, 0.0)

    def create_variant(from_logits: bool) -> AlignmentFormulas:
        def compute_log_alignment(
            xp: Namespace, row: Row, column: Row, score: Column, alpha: Column, beta: Column
        ) -> Column:
            fit = compute_inside_overlap(xp, row, column)
            log_probability = -xp.softplus(-score) if from_logits else xp.log(score)
            value = xp.where(alpha == 0, 0.0, alpha * log_probability) + beta * xp.log(fit)
            return xp.where((fit > 0) & xp.isfinite(score) & xp.isfinite(value), value, -math.inf)

        @bounded(get_point_bounds, formulas.corners)
        def compute_alignment(xp: Namespace, *args: Any) -> Column:
            return xp.exp(compute_log_alignment(xp, *args))

        @bounded(get_point_bounds, formulas.corners, outside=-math.inf)
        def rank_alignment(
            xp: Namespace, row: Row, column: Row, score: Column, *exponents: Column
        ) -> Column:
            """Rank by the logarithm, which cannot underflow into ties. A wrong score is first."""
            value = compute_log_alignment(xp, row, column, score, *exponents)
            if from_logits:
                return value
            is_wrong = ((score < 0) | (score > 1)) & xp.isfinite(score)
            return xp.where(is_wrong & contains(xp, row, column), math.inf, value)

        return AlignmentFormulas(
            describe_column, compute_inside_overlap, compute_alignment, rank_alignment
        )

    return {from_logits: create_variant(from_logits) for from_logits in (False, True)}


def _describe_box(xp: Namespace, box: Row, min_size: Column) -> Row:
    x, y = formulas.center(box)
    grown = formulas.around(x, y, min_size, min_size)
    return *formulas.enclosure(xp, box, grown), *box


def _compute_ciou(xp: Namespace, pred: Row, column: Row) -> Column:
    return formulas.ciou(xp, pred, column[-len(pred) :])


_FORMULAS = create_formulas(_describe_box, _compute_ciou, lambda _, *rows: is_inside(*rows))


def task_aligned(
    points: Anchors | Array,
    boxes: Array | Sequence[Array],
    labels: Array | Sequence[Array],
    pred_boxes: Array,
    pred_probs: Array,
    *,
    valid: Array | None = None,
    ignore: Array | Sequence[Array] | None = None,
    top_k: int = 10,
    alpha: float = 0.5,
    beta: float = 6.0,
    min_size: float | None = None,
    max_positives: int | None = None,
    from_logits: bool = False,
) -> Match:
    """Give each object the points inside it whose predictions fit it best in class and box.

    A prediction's alignment is ``probability**alpha * CIoU**beta``; one whose CIoU or alignment
    is not above 0 is not taken. A point taken twice goes to the object around it with the highest
    CIoU. Ties go to the lower index, and empty objects take nothing.

    ``Match.quality`` is the soft target: the alignment, scaled so that an object's best equals its
    best CIoU, and 0 at other points. `Match.soft_targets` spreads it over the classes. A prediction
    that is not finite is never taken, and if that is its box, its quality is NaN.

    Args:
        points: `Anchors`, or ``(N, 2)`` points in the unit of the boxes.
        boxes: ``(..., G, 4)`` objects, or a list with the ``(G, 4)`` objects of each image.
        labels: ``(..., G)``, or a list: from 0 to ``C - 1``, or negative for padding.
        pred_boxes: ``(..., N, 4)`` decoded corners.
        pred_probs: ``(..., N, C)`` probabilities, in any memory layout. Only the entries of
            the points inside an object, at its class, are read and checked.
        valid: ``(..., G)``: false for padding.
        ignore: Crowd regions, as in `max_iou`. A plain point is ignored if it is inside one.
        top_k: The most points that an object selects.
        alpha: The exponent of the probability of the object's class.
        beta: The exponent of the CIoU.
        min_size: For the inside test alone, shorter sides grow to this, so that tiny objects have
            a point; 0 turns that off. By default twice the finest stride, which for plain points
            is the shortest step from one to the next.
        max_positives: After conflicts, each object keeps at most this many points, those of
            highest alignment. YOLO26's one-to-one head has ``top_k=7, max_positives=1``.
        from_logits: `pred_probs` holds logits, and the sigmoid is applied to the entries read.

    Examples:
        >>> points, probs = [[4, 4], [12, 4], [20, 4]], [[0.9], [0.4], [0.9]]
        >>> predicted = [[0, 0, 16, 8], [0, 0, 16, 8], [16, 0, 24, 8]]
        >>> match = ac.assign.task_aligned(points, [[0, 0, 16, 8]], [0], predicted, probs)
        >>> match.index, match.quality.round(2)
        (array([ 0,  0, -1]), array([1.  , 0.67, 0.  ]))
    """
    return assign_by_alignment(
        _FORMULAS[bool(from_logits)],
        points,
        boxes,
        labels,
        pred_boxes,
        pred_probs,
        valid=valid,
        ignore=ignore,
        top_k=top_k,
        alpha=alpha,
        beta=beta,
        min_size=min_size,
        max_positives=max_positives,
    )


def assign_by_alignment(
    rule: AlignmentFormulas,
    points: Anchors | Array,
    boxes: Array | Sequence[Array],
    labels: Array | Sequence[Array],
    pred_boxes: Array,
    pred_probs: Array,
    *,
    valid: Array | None,
    ignore: Array | Sequence[Array] | None,
    top_k: int,
    alpha: float,
    beta: float,
    min_size: Any,
    max_positives: int | None,
    width: int = 4,
    share: Formula | None = None,
) -> Match:
    """Run `task_aligned` on boxes of `width` columns. `share` replaces the test of crowds."""
    grid = get_anchor_grid(points)
    arrays = {"points": points} if grid is None else {"points": grid.centers, "anchors": grid.boxes}
    arrays["pred_boxes"] = pred_boxes
    if is_half(pred_probs) and not can_read_values(pred_probs):  # a GPU reads them in place
        objects, (centers, *rest, pred_boxes) = as_objects(boxes, valid, labels, width, **arrays)
        _, scores = as_float_operands(pred_boxes=pred_boxes, pred_probs=pred_probs)
    else:
        arrays["pred_probs"] = pred_probs
        objects, (centers, *rest, pred_boxes, scores) = as_objects(
            boxes, valid, labels, width, **arrays
        )
    centers = check.validate_unbatched_rows("points", centers, 2)
    anchors = rest[0] if rest else primitives.join_rows(*[stop_gradient(centers)] * 2)
    validate_prediction_shapes(objects.boxes, centers.shape[0], pred_boxes, pred_probs=scores)
    share = share or (compute_point_share if grid is None else formulas.iof)
    result = _run_task_aligned(
        centers,
        pred_boxes,
        scores,
        *objects,
        compute_crowd_share(anchors, ignore, objects.boxes, share),
        _get_min_size(min_size, grid, centers),
        rule=rule,
        k=max(min(check.validate_count("top_k", top_k, 1), centers.shape[0]), 1),
        exponents=(
            check.validate_non_negative("alpha", alpha),
            check.validate_non_negative("beta", beta),
        ),
        limit=None
        if max_positives is None
        else min(check.validate_count("max_positives", max_positives, 1), centers.shape[0]),
        extent=estimate_extent(centers) if grid is None else get_extent(grid),
    )
    return create_match(result, anchors, objects.boxes, grid)


@planned_composite
def _run_task_aligned(
    centers: Array,
    pred_boxes: Array,
    scores: Array,
    boxes: Array,
    valid: Any,
    labels: Array,
    crowd: Any,
    min_size: Any,
    *,
    rule: AlignmentFormulas,
    k: int,
    exponents: tuple[float, float],
    limit: int | None,
    extent: float | None,
) -> Any:
    rows, lookup = primitives.defer_map(_join_rows, centers, pred_boxes), Lookup(scores, labels)
    columns = primitives.defer_map(rule.describe_object, boxes, values=(valid, labels, min_size))
    top = primitives.find_top_k(rule.rank, rows, columns, *exponents, k=k, lookup=lookup)
    status = validate_objects(
        Objects(boxes, valid, labels),
        extent=extent,
        class_count=scores.shape[-1],
        ranking=(scores, top.values),
    )
    index, alignment, maxima = primitives.resolve_conflicts(
        rule.overlap,
        rule.alignment,
        rows,
        columns,
        *exponents,
        candidates=top.index,
        lookup=lookup,
        limit=limit,
    )
    values = index, alignment, Table(maxima, 2), crowd, status
    return primitives.map_rows(_normalize_alignment, pred_boxes, values=values)


def _join_rows(_: Namespace, point: Row, pred: Row) -> Row:
    return *point, *pred


def _normalize_alignment(
    xp: Namespace,
    pred: Row,
    index: Column,
    alignment: Column,
    maxima: Any,
    crowd: Column,
    status: Column,
) -> dict[str, Column]:
    best_overlap, best_alignment = maxima.get_row(index)
    quality = alignment * best_overlap / (best_alignment + _EPSILON)
    return finish_anchor(
        xp, index, xp.where(all_finite(xp, pred), quality, math.nan), crowd, status
    )


def _get_min_size(min_size: float | None, grid: Anchors | None, centers: Array) -> Array | float:
    """Return `min_size` or its default. Infinity, for points that all coincide, counts as 0."""
    if min_size is not None:
        return check.validate_non_negative("min_size", min_size)
    if grid is not None:
        return 2.0 * min(max(level.stride) for level in grid.levels)
    if centers.shape[0] < 2:
        return 0.0
    sizes = primitives.map_rows(_double_distance, centers[:-1, :], centers[1:, :])
    return get_namespace(centers).min(sizes, keepdims=True)


def _double_distance(xp: Namespace, a: Row, b: Row) -> Column:
    distance = xp.maximum(xp.abs(a[0] - b[0]), xp.abs(a[1] - b[1]))
    return xp.where(distance > 0, 2 * distance, math.inf)
