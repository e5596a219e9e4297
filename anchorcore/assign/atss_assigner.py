"""ATSS: assignment by an IoU threshold that each object derives from its nearest anchors."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from anchorcore import _checks as check
from anchorcore import formulas
from anchorcore.anchors.grid import Anchors
from anchorcore.assign.inputs import (
    compute_crowd_share,
    prepare_grid,
)
from anchorcore.assign.match import Match, create_match, finish_anchor
from anchorcore.assign.regions import (
    compute_centerness,
    get_point_bounds,
    get_radius_bounds,
    get_rescue_radius,
    is_inside_or_rescued,
    mask_row,
)
from anchorcore.assign.validation import (
    Objects,
    get_extent,
    is_object,
    validate_objects,
)
from anchorcore_backends import primitives
from anchorcore_backends.arrays import (
    Array,
    get_cached_constant,
    get_index_dtype,
    get_namespace,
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

#: A level's candidates are the columns of one formula, whose compile time grows with them.
_MAX_TOP_K = 128


def atss(
    anchors: Anchors,
    boxes: Array | Sequence[Array],
    *,
    valid: Array | None = None,
    ignore: Array | Sequence[Array] | None = None,
    top_k: int = 9,
    rescue: bool = True,
) -> Match:
    """Give each object those of its nearest anchors that overlap it unusually well.

    An object's candidates are the anchors of each level whose centers are nearest to its own.
    It takes those centered inside it whose IoU is at least the candidates' mean plus their
    standard deviation. An anchor taken twice goes to the higher IoU. Ties go to the lower index,
    and empty objects take nothing. ``Match.quality`` is the centerness of positive anchors, and
    0 elsewhere.

    Args:
        anchors: `Anchors`, usually one square of 8 strides in each cell.
        boxes: ``(..., G, 4)`` objects, or a list with the ``(G, 4)`` objects of each image.
        valid: ``(..., G)``: false for padding.
        ignore: Crowd regions, as in `max_iou`.
        top_k: The number of candidates on each level, up to 128.
        rescue: An object too thin to contain a row or column of centers takes the nearest one, and
            an object none of whose candidates reach the threshold takes the best of them.

    Examples:
        >>> ac.assign.atss(ac.anchors.points((8, 32), [8]), [[7, 0, 18, 8]]).index
        array([-1,  0, -1, -1])
    """
    objects, (rows, centers, strides) = prepare_grid("anchors", anchors, boxes, valid)
    top_k, levels = check.validate_count("top_k", top_k, 1), anchors.levels
    k = min(top_k, max(level.span.stop - level.start for level in levels))
    if k > _MAX_TOP_K:
        raise ValueError(f"top_k must be at most {_MAX_TOP_K}, got {top_k}")
    crowd = compute_crowd_share(rows, ignore, objects.boxes)
    extent = get_extent(anchors) or 0.0
    table = [
        _LevelLayout(number, x.start, x.span.stop - 1, *x.grid, math.ceil(k / x.per_cell))
        for number, x in enumerate(levels)
    ]
    layouts = get_cached_constant(np.array(table), centers, get_index_dtype(centers))
    starts = tuple([level.start for level in levels])
    result = _run_atss(
        rows,
        centers,
        strides,
        layouts,
        *objects,
        crowd,
        starts=starts,
        k=k,
        rescue=rescue,
        extent=extent,
    )
    return create_match(result, rows, objects.boxes, anchors)


@planned_composite
def _run_atss(
    anchors: Array,
    centers: Array,
    strides: Array,
    layouts: Array,
    boxes: Array,
    valid: Any,
    labels: int,
    crowd: Any,
    *,
    starts: Sequence[int],
    k: int,
    rescue: bool,
    extent: float,
) -> Any:
    objects = Objects(boxes, valid, labels)
    status = validate_objects(objects, extent=extent)
    nearest = _find_nearest_anchors(centers, layouts, objects, starts, k, extent)
    xp, rescue_radius = get_namespace(boxes), get_rescue_radius(rescue)
    tables = (Table(x, 2) for x in (anchors, centers, strides))
    values = nearest, *tables, rescue_radius
    overlaps = primitives.map_rows(_measure_candidate, boxes[..., None, None, :], values=values)
    # Deviations are from the first IoU, so that equal IoUs equal their mean however a sum rounds.
    reference = overlaps["iou"][..., 0, 0]
    sums = primitives.map_rows(_sum_level, *overlaps.values(), values=[reference[..., None]])
    index, centerness, _ = primitives.resolve_conflicts(
        _compute_positive_iou,
        _compute_centerness,
        primitives.defer_map(_join_rows, centers, strides, anchors),
        primitives.defer_map(
            _append_threshold, boxes, *sums.values(), values=[reference, int(rescue)]
        ),
        rescue_radius,
        candidates=xp.reshape(nearest, (*boxes.shape[:-1], len(starts) * k)),
        listed_only=True,
    )
    return primitives.map_rows(finish_anchor, values=[index, centerness, crowd, status])


def _find_nearest_anchors(
    centers: Array, layouts: Array, objects: Objects, starts: Sequence[int], k: int, extent: float
) -> Array:
    """Return ``(..., G, levels, k)``: each level's anchors nearest to an object's center, or -1.

    One search serves all levels. Its columns are a window for each object and level, and its
    bounds shift each level along y so that a window intersects only its own level.
    """
    xp, shift = get_namespace(centers), 4.0 * extent
    valid = objects.valid if type(objects.valid) is int else objects.valid[..., None]
    values: Sequence[Any] = valid, Table(centers, 2), shift
    windows = primitives.map_rows(
        _compute_window, objects.boxes[..., None, :], layouts, values=values
    )
    *batch, object_count, level_count, width = windows.shape
    windows = xp.reshape(windows, (*batch, object_count * level_count, width))
    values = Range(centers.shape[0]), shift, *starts[1:]
    rows = primitives.defer_map(_shift_center, centers, values=values)
    index = primitives.find_top_k(_negate_distance, rows, windows, k=k).index
    return xp.reshape(index, (*batch, object_count, level_count, k))


class _LevelLayout(NamedTuple):
    number: Column
    first_index: Column
    last_index: Column
    row_count: Column
    column_count: Column
    window_radius: Column  # in cells: an anchor beyond it has k nearer ones in its row or column


def _compute_window(
    xp: Namespace, box: Row, layout: Row, valid: Column, centers: Any, shift: Column
) -> Row:
    """Return the shifted bounds to search, then the object's center and the level."""
    level, center = _LevelLayout(*layout), formulas.center(box)
    number, radius = (xp.astype(x, shift.dtype) for x in (level.number, level.window_radius))
    ranges = []
    for axis, count in enumerate((level.column_count, level.row_count)):
        first, last = centers[level.first_index, axis], centers[level.last_index, axis]
        spacing = (last - first) / xp.maximum(xp.astype(count - 1, shift.dtype), 1.0)
        nearest = xp.minimum(xp.maximum(center[axis], first), last)
        ranges.append((nearest - radius * spacing, nearest + radius * spacing))
    (x1, x2), (y1, y2) = ranges
    window = x1, y1 + number * shift, x2, y2 + number * shift, *center, number
    return mask_row(xp, window, is_object(xp, box, valid, level.number))


def _shift_center(xp: Namespace, center: Row, index: Column, shift: Column, *starts: Column) -> Row:
    x, y = center
    level = sum((xp.astype(index >= start, shift.dtype) for start in starts), 0 * shift)
    return x, y + level * shift, y, level


@bounded(get_point_bounds, formulas.corners, outside=-math.inf)
def _negate_distance(xp: Namespace, row: Row, window: Row) -> Column:
    (x, shifted_y, y, level), (x1, y1, x2, y2, center_x, center_y, window_level) = row, window
    is_searched = (x1 <= x) & (x <= x2) & (y1 <= shifted_y) & (shifted_y <= y2)
    distance = (x - center_x) ** 2 + (y - center_y) ** 2
    return xp.where(is_searched & (level == window_level), -distance, -math.inf)


def _measure_candidate(
    xp: Namespace,
    box: Row,
    index: Column,
    anchors: Any,
    centers: Any,
    strides: Any,
    rescue_radius: Column,
) -> dict[str, Column]:
    """Return a candidate's IoU, -1 if there is none, and the same with 0 outside the object."""
    iou = xp.where(index >= 0, formulas.iou(xp, anchors.get_row(index), box), -1.0)
    point, stride = centers.get_row(index), strides.get_row(index)
    is_centered = is_inside_or_rescued(xp, point, stride, box, rescue_radius)
    return {"iou": iou, "inside_iou": xp.where(is_centered, iou, 0.0)}


def _sum_level(xp: Namespace, ious: Row, inside_ious: Row, reference: Column) -> dict[str, Column]:
    deviations = [xp.where(iou >= 0, iou - reference, 0.0) for iou in ious]
    return {
        "count": sum(xp.astype(iou >= 0, iou.dtype) for iou in ious),
        "sum": sum(deviations),
        "sum_of_squares": sum(x * x for x in deviations),
        "best": functools.reduce(xp.maximum, inside_ious),
    }


def _append_threshold(
    xp: Namespace,
    box: Row,
    counts: Row,
    sums: Row,
    squares: Row,
    bests: Row,
    reference: Column,
    rescue: Column,
) -> Row:
    """Append the candidates' mean IoU plus their sample deviation, from the sums of each level."""
    count, total = sum(counts), sum(sums)
    variance = (sum(squares) - total * total / count) / xp.maximum(count - 1, 1.0)
    threshold = reference + total / count + xp.sqrt(xp.maximum(variance, 0.0))
    best = functools.reduce(xp.maximum, bests)
    return *box, xp.where(rescue != 0, xp.minimum(threshold, best), threshold)


def _join_rows(_: Namespace, center: Row, stride: Row, anchor: Row) -> Row:
    return *center, *stride, *anchor


@bounded(get_radius_bounds, formulas.corners)
def _compute_positive_iou(xp: Namespace, row: Row, column: Row, rescue_radius: Column) -> Column:
    """Return the IoU of an anchor that is centered in the object and reaches its threshold."""
    (x, y, stride_x, stride_y, *anchor), (*_, threshold) = row, column
    box = formulas.corners(xp, column)
    iou = formulas.iou(xp, tuple(anchor), box)
    is_centered = is_inside_or_rescued(xp, (x, y), (stride_x, stride_y), box, rescue_radius)
    return xp.where(is_centered & (iou >= threshold), iou, 0.0)


@bounded(get_radius_bounds, formulas.corners)
def _compute_centerness(xp: Namespace, row: Row, column: Row, rescue_radius: Column) -> Column:
    (x, y, stride_x, stride_y, *_anchor), box = row, formulas.corners(xp, column)
    args = (x, y), (stride_x, stride_y), box
    return compute_centerness(xp, *args, is_inside_or_rescued(xp, *args, rescue_radius))
