"""FCOS: assignment to the points around an object's center, on the level that suits its size."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from anchorcore import _checks as check
from anchorcore import formulas
from anchorcore.anchors.grid import Anchors, Level
from anchorcore.assign.inputs import (
    compute_crowd_share,
    defer_objects,
    prepare_grid,
)
from anchorcore.assign.match import Match, create_match, finish_anchor
from anchorcore.assign.regions import (
    compute_centerness,
    get_center_bounds,
    get_radius_bounds,
    get_rescue_radius,
    is_inside_or_rescued,
    is_near_center,
)
from anchorcore.assign.validation import (
    Objects,
    get_extent,
    validate_objects,
)
from anchorcore.coders.distance import compute_side_distances
from anchorcore_backends import primitives
from anchorcore_backends.arrays import (
    Array,
)
from anchorcore_backends.compiler.bounds import bounded
from anchorcore_backends.compiler.formula import (
    Column,
    Namespace,
    Range,
    Row,
    Table,
)
from anchorcore_backends.dispatch import planned_composite

#: Represents no limit, since searches skip a row that contains an infinity.
_NO_LIMIT = 1e30
#: FCOS's levels end at 64, 128, 256 and 512 pixels, for strides from 8 to 64.
_LIMIT_IN_STRIDES = 8


class _Point(NamedTuple):
    """The columns of a point in the search."""

    x: Column
    y: Column
    radius_x: Column
    radius_y: Column
    stride_x: Column
    stride_y: Column
    min_distance: Column
    max_distance: Column


def fcos(
    points: Anchors,
    boxes: Array | Sequence[Array],
    *,
    valid: Array | None = None,
    ignore: Array | Sequence[Array] | None = None,
    radius: float | None = 1.5,
    limits: Sequence[float] | None = None,
    rescue: bool = True,
) -> Match:
    """Give each point the smallest object around it that is centered near it and suits its level.

    Ties go to the lower index, and empty objects take nothing. ``Match.quality`` is the
    centerness of positive points, and 0 elsewhere.

    Args:
        points: `Anchors`, as from `anchors.fcos` or `anchors.points`.
        boxes: ``(..., G, 4)`` objects, or a list with the ``(G, 4)`` objects of each image.
        valid: ``(..., G)``: false for padding.
        ignore: Crowd regions, as in `max_iou`.
        radius: A point must be less than this many strides from the center along both axes.
            None means anywhere in the object.
        limits: One ascending number fewer than there are levels. The distance from a point to
            the object's farthest side must lie strictly between the limits around its level,
            counted from the finest. By default each level ends at 8 strides.
        rescue: An object too thin to contain a row or column of points takes the nearest one.

    Examples:
        >>> match = ac.assign.fcos(ac.anchors.points((8, 32), [8]), [[2, 0, 22, 8]])
        >>> match.index, match.quality.round(2)
        (array([ 0,  0,  0, -1]), array([0.33, 1.  , 0.33, 0.  ], dtype=float32))
    """
    objects, (anchors, centers, strides) = prepare_grid("points", points, boxes, valid)
    radius = _NO_LIMIT if radius is None else check.validate_positive("radius", radius)
    level_limits = _get_level_limits(points.levels, limits)
    crowd = compute_crowd_share(anchors, ignore, objects.boxes)
    result = _run_fcos(
        centers,
        strides,
        *objects,
        crowd,
        radius=radius,
        rescue_radius=get_rescue_radius(rescue),
        level_limits=level_limits,
        extent=get_extent(points),
    )
    return create_match(result, anchors, objects.boxes, points)


@planned_composite
def _run_fcos(
    centers: Array,
    strides: Array,
    boxes: Array,
    valid: Array,
    labels: Array,
    crowd: Array,
    *,
    radius: float,
    rescue_radius: float,
    level_limits: Sequence[float],
    extent: float | None,
) -> Any:
    objects = Objects(boxes, valid, labels)
    status = validate_objects(objects, extent=extent)
    values: Sequence[Any] = Range(centers.shape[0]), radius, *level_limits
    rows = primitives.defer_map(_describe_point, centers, strides, values=values)
    index = primitives.find_best_columns(
        _negate_area, rows, defer_objects(objects), rescue_radius
    ).index
    values = Table(boxes, 2), index, crowd, status
    return primitives.map_rows(_finish_point, centers, strides, values=values)


def _get_level_limits(levels: Sequence[Level], limits: Sequence[float] | None) -> list[float]:
    """Return three numbers for each level: its first index, and its lower and upper limit."""
    finest_first = sorted(levels, key=_get_stride)
    if limits is None:
        limits = [_LIMIT_IN_STRIDES * _get_stride(level) for level in finest_first[:-1]]
    elif check.get_length(limits) != len(levels) - 1:
        raise ValueError(f"limits must be {len(levels) - 1} numbers, between levels, got {limits}")
    edges = [0.0, *(check.validate_positive("limits", limit) for limit in limits), _NO_LIMIT]
    if edges != sorted(edges):
        raise ValueError(f"limits must be ascending, got {limits}")
    ranges = {x.start: edges[rank : rank + 2] for rank, x in enumerate(finest_first)}
    return [number for level in levels for number in (level.start, *ranges[level.start])]


def _get_stride(level: Level) -> float:
    return max(level.nominal_stride or level.stride)


def _describe_point(
    xp: Namespace, point: Row, stride: Row, index: Column, radius: Column, *level_limits: Column
) -> Row:
    _, low, high = level_limits[:3]
    for level in range(3, len(level_limits), 3):
        start, level_low, level_high = level_limits[level : level + 3]
        low, high = (
            xp.where(index >= start, level_low, low),
            xp.where(index >= start, level_high, high),
        )
    # A center is never farther than the farthest side, so the upper limit bounds the radius too.
    return *point, *(xp.minimum(radius * step, high) for step in stride), *stride, low, high


@bounded(get_radius_bounds, get_center_bounds, outside=-math.inf)
def _negate_area(xp: Namespace, row: Row, box: Row, rescue_radius: Column) -> Column:
    """Rank the objects that a point may take, the smallest first."""
    point, (left, top, right, bottom) = _Point(*row), compute_side_distances(row, box)
    distance = xp.maximum(xp.maximum(left, right), xp.maximum(top, bottom))
    is_candidate = (
        is_near_center(xp, row, box)
        & (point.min_distance < distance)
        & (distance < point.max_distance)
        & is_inside_or_rescued(xp, row, (point.stride_x, point.stride_y), box, rescue_radius)
    )
    return xp.where(is_candidate, -formulas.area(xp, box), -math.inf)


def _finish_point(
    xp: Namespace, point: Row, stride: Row, boxes: Any, index: Column, crowd: Column, status: Column
) -> dict[str, Column]:
    centerness = compute_centerness(xp, point, stride, boxes.get_row(index), index >= 0)
    return finish_anchor(xp, index, centerness, crowd, status)
