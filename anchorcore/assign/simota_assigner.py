"""SimOTA, YOLOX's approximation of assignment by optimal transport."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from anchorcore import _checks as check
from anchorcore import formulas
from anchorcore.anchors.grid import Anchors
from anchorcore.assign.inputs import (
    compute_crowd_share,
    defer_objects,
    prepare_grid,
    validate_prediction_shapes,
)
from anchorcore.assign.match import Match, create_match, finish_anchor
from anchorcore.assign.regions import (
    get_center_bounds,
    get_radius_bounds,
    is_inside,
    is_near_center,
    mask_row,
)
from anchorcore.assign.validation import (
    Objects,
    get_extent,
    validate_objects,
    validate_probabilities,
)
from anchorcore_backends import primitives
from anchorcore_backends.arrays import (
    Array,
    get_namespace,
)
from anchorcore_backends.compiler.bounds import bounded
from anchorcore_backends.compiler.formula import (
    Column,
    Namespace,
    Row,
    all_finite,
)
from anchorcore_backends.dispatch import can_read_values, planned_composite
from anchorcore_backends.results import Lookup

#: The cost's guards against log 0: torch's for a cross-entropy, and mmdet's for an IoU.
_MIN_LOG, _MIN_IOU = -100.0, 1e-7
#: Up to this many classes share one logarithm. A product of more could underflow in float32.
_MAX_GROUP_SIZE = 5
#: Added to a point's background cost for a probability outside [0, 1], which makes it negative.
_ERROR_COST = -1e30


class _Point(NamedTuple):
    """The columns of a point in the searches."""

    x: Column
    y: Column
    radius_x: Column
    radius_y: Column
    pred_x1: Column
    pred_y1: Column
    pred_x2: Column
    pred_y2: Column
    background_cost: Column


def simota(
    points: Anchors,
    boxes: Array | Sequence[Array],
    labels: Array | Sequence[Array],
    pred_boxes: Array,
    pred_probs: Array,
    *,
    valid: Array | None = None,
    ignore: Array | Sequence[Array] | None = None,
    radius: float = 2.5,
    inside_test: bool = True,
    top_k: int = 10,
    iou_weight: float = 3.0,
    class_weight: float = 1.0,
) -> Match:
    """Give each object its cheapest points, and more of them the better it is predicted.

    Candidates are the points inside an object or near its center. An object takes as many as its
    `top_k` best IoUs sum to, and at least one: first those both inside and near it, then any. A
    point taken twice goes to the cheapest of all objects, in the same order. Ties go to the lower
    index. Empty objects take nothing, nor do those with no candidate of their own.

    ``Match.quality`` is the IoU of a positive point's prediction, and 0 elsewhere. A prediction
    that is not finite is never taken, and its quality is NaN.

    The defaults are those of the paper and mmdet. YOLOX's own code has used
    ``radius=1.5, inside_test=False`` since 2023.

    Args:
        points: `Anchors`, as from `anchors.points`.
        boxes: ``(..., G, 4)`` objects, or a list with the ``(G, 4)`` objects of each image.
        labels: ``(..., G)``, or a list: from 0 to ``C - 1``, or negative for padding.
        pred_boxes: ``(..., N, 4)`` decoded corners.
        pred_probs: ``(..., N, C)`` probabilities. YOLOX passes ``sqrt(class * objectness)``.
        valid: ``(..., G)``: false for padding.
        ignore: Crowd regions, as in `max_iou`.
        radius: Near means less than this many strides from the center along both axes.
        inside_test: If false, only nearness counts, and not whether a point is inside the object.
        top_k: The most points that an object selects.
        iou_weight: The weight of ``-log(IoU)`` in the cost.
        class_weight: The weight of the binary cross-entropy, summed over the classes.

    Examples:
        >>> points, probs = ac.anchors.points((8, 24), [8]), [[0.9], [0.4], [0.9]]
        >>> predicted = [[0, 0, 12, 8], [0, 0, 16, 8], [16, 0, 24, 8]]
        >>> ac.assign.simota(points, [[0, 0, 16, 8]], [0], predicted, probs).index
        array([-1,  0, -1])
    """
    objects, (anchors, centers, strides, pred_boxes, probs) = prepare_grid(
        "points", points, boxes, valid, labels, pred_boxes=pred_boxes, pred_probs=pred_probs
    )
    validate_prediction_shapes(objects.boxes, len(points), pred_boxes, pred_probs=probs)
    result = _run_simota(
        centers,
        strides,
        pred_boxes,
        probs,
        *objects,
        compute_crowd_share(anchors, ignore, objects.boxes),
        radius=check.validate_positive("radius", radius),
        k=min(check.validate_count("top_k", top_k, 1), len(points)),
        params=(
            float(bool(inside_test)),
            check.validate_non_negative("iou_weight", iou_weight),
            check.validate_non_negative("class_weight", class_weight),
        ),
        extent=get_extent(points),
    )
    return create_match(result, anchors, objects.boxes, points)


@planned_composite
def _run_simota(
    centers: Array,
    strides: Array,
    pred_boxes: Array,
    probs: Array,
    boxes: Array,
    valid: Any,
    labels: Array,
    crowd: Any,
    *,
    radius: float,
    k: int,
    params: tuple[float, float, float],
    extent: float | None,
) -> Any:
    objects, lookup = Objects(boxes, valid, labels), Lookup(probs, labels)
    regions = primitives.defer_map(_describe_region, centers, strides, values=[radius])
    prior = primitives.find_best_pairs(_test_candidate, regions, defer_objects(objects), params[0])
    background = _sum_background_costs(probs)
    values: Sequence[Any] = background, prior.row_index, radius
    rows = primitives.defer_map(_describe_point, centers, strides, pred_boxes, values=values)

    columns = primitives.defer_map(_mask_object, boxes, values=[prior.column_index])
    ious = primitives.find_top_k(_rank_iou, rows, columns, k=k).values
    ranking = probs, ious
    status = validate_objects(objects, extent=extent, class_count=probs.shape[-1], ranking=ranking)
    columns = primitives.defer_map(_append_dynamic_k, boxes, ious, values=[prior.column_index])
    candidates = _find_lowest_costs(rows, columns, params, k, lookup)
    index, iou, _ = primitives.resolve_conflicts(
        _rank_cost, _compute_iou, rows, columns, *params, candidates=candidates, lookup=lookup
    )
    values = background, index, iou, crowd, status
    return primitives.map_rows(_finish_point, pred_boxes, values=values)


def _find_lowest_costs(
    rows: Array, columns: Array, params: Sequence[float], k: int, lookup: Lookup
) -> Array:
    """List each object's cheapest points. On a CPU, most objects search only their center."""
    search = functools.partial(primitives.find_top_k, k=k, lookup=lookup, dynamic_k=True)
    if not can_read_values(lookup.table):
        return search(_rank_cost, rows, columns, *params).index
    central = search(_rank_central_cost, rows, columns, *params).index
    xp = get_namespace(central)
    counts = xp.count_nonzero(central >= 0, axis=-1)
    short = primitives.map_rows(_mask_unless_short, columns, values=[counts])
    anywhere = search(_rank_cost, rows, short, *params).index
    return xp.where(anywhere[..., :1] >= 0, anywhere, central)


def _sum_background_costs(probs: Array) -> Array:
    """Return each point's cross-entropy if no class were true. One term differs for an object."""
    xp, (*shape, class_count) = get_namespace(probs), probs.shape
    size = max(n for n in range(1, _MAX_GROUP_SIZE + 1) if class_count % n == 0)
    groups = xp.reshape(probs, (*shape, class_count // size, size))
    costs = primitives.map_reduce(_check_negative_cost, groups, axis_count=1)
    if can_read_values(costs) and xp.any(costs < 0):
        validate_probabilities(probs)
    return costs


def _multiply_complements(xp: Namespace, probabilities: Row) -> Column:
    return functools.reduce(operator.mul, [xp.where(p == 1, 1.0, 1 - p) for p in probabilities])


def _compute_negative_cost(xp: Namespace, probabilities: Row) -> Column:
    """Return the summed cross-entropy of classes that are all false."""
    saturated_count = sum(xp.astype(p == 1, p.dtype) for p in probabilities)
    return -xp.log(_multiply_complements(xp, probabilities)) - _MIN_LOG * saturated_count


def _check_negative_cost(xp: Namespace, probabilities: Row) -> Column:
    is_wrong = functools.reduce(operator.or_, [p * (1 - p) < 0 for p in probabilities])
    error = _ERROR_COST + 0 * _multiply_complements(xp, probabilities)  # NaN unless all are finite
    return xp.where(is_wrong, error, _compute_negative_cost(xp, probabilities))


def _describe_region(_: Namespace, point: Row, stride: Row, radius: Column) -> Row:
    return *point, radius * stride[0], radius * stride[1]


@bounded(get_radius_bounds, formulas.corners)
def _test_candidate(xp: Namespace, region: Row, box: Row, inside_test: Column) -> Column:
    is_candidate = is_near_center(xp, region, box) | (is_inside(region, box) & (inside_test > 0))
    return xp.astype(is_candidate, inside_test.dtype)


def _describe_point(
    xp: Namespace,
    point: Row,
    stride: Row,
    pred: Row,
    background: Column,
    prior: Column,
    radius: Column,
) -> Row:
    """Return a `_Point`, which searches skip unless it is some object's candidate."""
    background = xp.where(prior >= 0, background, math.nan)
    return *_describe_region(xp, point, stride, radius), *pred, background


def _mask_object(xp: Namespace, box: Row, first_candidate: Column) -> Row:
    return mask_row(xp, box, first_candidate >= 0)


def _append_dynamic_k(xp: Namespace, box: Row, ious: Row, first_candidate: Column) -> Row:
    return *_mask_object(xp, box, first_candidate), xp.maximum(xp.floor(sum(ious)), 1.0)


def _mask_unless_short(xp: Namespace, column: Row, count: Column) -> Row:
    *_, dynamic_k = column
    return mask_row(xp, column, xp.astype(count, dynamic_k.dtype) < dynamic_k)


def _get_prediction(_: Namespace, row: Row) -> Row:
    point = _Point(*row)
    return point.pred_x1, point.pred_y1, point.pred_x2, point.pred_y2


@bounded(_get_prediction, formulas.corners)
def _compute_iou(xp: Namespace, row: Row, column: Row, *_: Column) -> Column:
    return formulas.iou(xp, _get_prediction(xp, row), formulas.corners(xp, column))


@bounded(_get_prediction, formulas.corners)
def _rank_iou(xp: Namespace, row: Row, column: Row) -> Column:
    """Rank by IoU, with a point that has a wrong probability first."""
    iou = _compute_iou(xp, row, column)
    return xp.where((_Point(*row).background_cost < 0) & (iou > 0), math.inf, iou)


def _rank_cost(
    xp: Namespace,
    row: Row,
    column: Row,
    probability: Column,
    inside_test: Column,
    iou_weight: Column,
    class_weight: Column,
) -> Column:
    """Decrease with the cost, staying above 0 for central points and not for others.

    A large penalty added to the others' cost would do the same, but round it to 0.008.
    """
    other_classes = _Point(*row).background_cost - _compute_negative_cost(xp, (probability,))
    entropy = other_classes - xp.maximum(xp.log(probability), _MIN_LOG)
    cost = class_weight * entropy - iou_weight * xp.log(_compute_iou(xp, row, column) + _MIN_IOU)
    cost = xp.maximum(cost, 0.0)
    is_central = is_near_center(xp, row, column) & (is_inside(row, column) | (inside_test == 0))
    return xp.where(is_central, 1 / (1 + cost), -cost)


@bounded(get_radius_bounds, get_center_bounds)
def _rank_central_cost(xp: Namespace, *args: Any) -> Column:
    return xp.maximum(_rank_cost(xp, *args), 0.0)


def _finish_point(
    xp: Namespace,
    pred: Row,
    background: Column,
    index: Column,
    iou: Column,
    crowd: Column,
    status: Column,
) -> dict[str, Column]:
    quality = xp.where(all_finite(xp, pred) & (background >= 0), iou, math.nan)
    return finish_anchor(xp, index, quality, crowd, status)
