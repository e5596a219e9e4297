"""The rules by which YOLO with anchors selects the rows that learn an object."""

import math
from collections.abc import Sequence
from typing import Any

from anchorcore import _checks as check
from anchorcore import formulas
from anchorcore.anchors.levels import Size
from anchorcore.assign.inputs import (
    as_objects,
    compute_crowd_share,
    defer_objects,
    find_crowd_anchors,
    get_object_counts,
    is_in_crowd,
)
from anchorcore.assign.match import Match, create_match, finish_anchor
from anchorcore.assign.regions import get_center_bounds, has_area, mask_row
from anchorcore.assign.validation import Objects, validate_objects
from anchorcore.yolo.anchor_set import AnchorSet, compute_center_cell
from anchorcore.yolo.assignment import Assignment
from anchorcore.yolo.rows import (
    Rows,
    SlotGeometry,
    SlotLayout,
    compute_prior_box,
    compute_priors,
    describe_rows,
    get_row_cells,
)
from anchorcore_backends import primitives
from anchorcore_backends.arrays import (
    Array,
    get_cached_constant,
    get_index_dtype,
    get_namespace,
)
from anchorcore_backends.compiler.bounds import bounded
from anchorcore_backends.compiler.formula import Column, Formula, Namespace, Row, Table, all_finite
from anchorcore_backends.dispatch import composite


def assign_v3(
    anchors: AnchorSet,
    boxes: Array | Sequence[Array],
    *,
    image_size: Size,
    valid: Array | None = None,
    ignore: Array | Sequence[Array] | None = None,
    pred_boxes: Array | None = None,
    ignore_iou: float = 0.5,
) -> Assignment:
    """Give each object the one anchor most like it in shape, in the cell of its center.

    Shapes are compared by their IoU about a common center, over the anchors of all levels. A tie
    goes to the first slot. An anchor that the masks put on two levels learns the object on both.
    Empty boxes get nothing.

    Args:
        anchors: The model's `AnchorSet`.
        boxes: ``(..., G, 4)`` objects in input pixels, or a list with those of each image.
        image_size: ``(height, width)`` of the network's input.
        valid: ``(..., G)``: false for padding.
        ignore: Crowd regions, as in `assign.max_iou`.
        pred_boxes: ``(..., N, 4)`` from `decode`, which Darknet compares with the objects. Without
            them the anchors themselves are compared, as the paper has it.
        ignore_iou: Rows that learn no object are ignored if they overlap one by more than this.

    Examples:
        >>> anchors = ac.yolo.AnchorSet([[10, 14], [60, 30]], strides=[16, 32])
        >>> assignment = ac.yolo.assign_v3(anchors, [[5, 35, 61, 63]], image_size=64)
        >>> assignment.slot_counts, assignment.owner[16:]
        (array([[0, 1]]), array([-1, -1, -1,  0]))
    """
    rows, lengths = _get_rows(anchors, image_size, False), get_object_counts(boxes)
    ignore_iou = check.validate_number("ignore_iou", ignore_iou, 0, 1)
    predictions = {} if pred_boxes is None else {"pred_boxes": pred_boxes}
    objects, converted = as_objects(boxes, valid, **predictions)
    index, boxes, status = _run_v3(
        objects.boxes, objects.valid, rows=rows, extent=_get_extent(anchors, rows)
    )
    if pred_boxes is not None:
        check.validate_shape(
            "pred_boxes", converted[0], (*boxes.shape[:-2], rows.total, 4), "one per row"
        )
    needs_anchors = pred_boxes is None or ignore is not None
    anchor_boxes = _compute_anchor_boxes(anchors, rows, False, boxes) if needs_anchors else None

    compared = anchor_boxes if pred_boxes is None else converted[0]
    iou = primitives.find_best_columns(formulas.iou, compared, boxes).value
    crowd = compute_crowd_share(anchor_boxes, ignore, boxes)
    ignorable = primitives.map_rows(_is_ignorable, values=[iou, ignore_iou, crowd])
    return Assignment(index, boxes, anchors, rows.grids, False, ignorable, lengths, status)


def assign_v5(
    anchors: AnchorSet,
    boxes: Array | Sequence[Array],
    *,
    image_size: Size,
    valid: Array | None = None,
    ignore: Array | Sequence[Array] | None = None,
    max_ratio: float = 4.0,
) -> Assignment:
    """Give each object every anchor of about its size, in its cell and the two nearest neighbors.

    This is the rule of YOLOv5 and of YOLOv7's candidates. A center halfway along a cell has no
    neighbor on that axis. An object that fits no anchor gets nothing: see `Assignment.counts`.

    Args:
        anchors: The model's `AnchorSet`.
        boxes: ``(..., G, 4)`` objects in input pixels, or a list with those of each image.
        image_size: ``(height, width)`` of the network's input.
        valid: ``(..., G)``: false for padding.
        ignore: Crowd regions, as in `assign.max_iou`.
        max_ratio: Both sides must differ from the anchor's by a factor strictly below this.
            YOLOv5 calls it ``anchor_t``.

    Examples:
        >>> anchors = ac.yolo.AnchorSet([[10, 14], [60, 30]], strides=[16, 32])
        >>> ac.yolo.assign_v5(anchors, [[14, 22, 58, 58]], image_size=96).index[0]
        array([[-1, -1, -1],
               [40, 39, 37]])
    """
    rows, lengths = _get_rows(anchors, image_size, True), get_object_counts(boxes)
    (boxes, valid, _), _ = as_objects(boxes, valid)
    max_ratio, crowd = check.validate_number("max_ratio", max_ratio, 1), None
    extent = _get_extent(anchors, rows)
    index, boxes, status = _run_v5(boxes, valid, rows=rows, extent=extent, max_ratio=max_ratio)
    if ignore is not None:
        crowd = find_crowd_anchors(_compute_anchor_boxes(anchors, rows, True, boxes), ignore, boxes)
    return Assignment(index, boxes, anchors, rows.grids, True, crowd, lengths, status)


def assign_mmdet(
    anchors: AnchorSet,
    boxes: Array | Sequence[Array],
    *,
    image_size: Size,
    valid: Array | None = None,
    ignore: Array | Sequence[Array] | None = None,
    positive: float = 0.5,
    negative: float = 0.5,
) -> Match:
    """Assign as mmdet trains YOLOv3: by the anchors' IoU, in cells that contain a center.

    Among the anchors of those cells, each object takes the ones that overlap it most, the later
    object winning a contested one. ``Match.quality`` is each anchor's best IoU.

    Args:
        anchors: The model's `AnchorSet`. The result is in the order of v3's rows.
        boxes: As in `assign_v3`.
        image_size: As in `assign_v3`.
        valid: As in `assign_v3`.
        ignore: As in `assign_v3`.
        positive: The other anchors of those cells are positive strictly above this IoU.
        negative: Anchors that are not positive are ignored strictly above this IoU.

    Examples:
        >>> anchors = ac.yolo.AnchorSet([[60, 30]], strides=[32])
        >>> match = ac.yolo.assign_mmdet(anchors, [[4, 33, 62, 63]], image_size=64)
        >>> match.index, match.ignored
        (array([-1, -1, -1,  0]), array([False, False,  True, False]))
    """
    rows, (objects, _) = _get_rows(anchors, image_size, False), as_objects(boxes, valid)
    thresholds = (
        check.validate_number("positive", positive, 0, 1),
        check.validate_number("negative", negative, 0, 1),
    )
    status = validate_objects(objects, extent=_get_extent(anchors, rows))
    anchor_boxes = _compute_anchor_boxes(anchors, rows, False, objects.boxes)
    cells = get_cached_constant(get_row_cells(anchors, rows.grids), anchor_boxes)
    columns = defer_objects(objects)

    centered_object = primitives.find_best_columns(_contains_center, cells, columns).index
    responsible = primitives.defer_map(_mask_anchor, anchor_boxes, values=[centered_object])
    best = primitives.find_best_pairs(formulas.iou, responsible, columns, mark="all")
    iou = primitives.find_best_columns(formulas.iou, anchor_boxes, columns).value
    crowd = compute_crowd_share(anchor_boxes, ignore, objects.boxes)
    values = iou, best.row_index, best.marked_column, *thresholds, crowd, status
    return create_match(
        primitives.map_rows(_apply_thresholds, values=values), anchor_boxes, objects.boxes
    )


def _get_rows(anchors: AnchorSet, image_size: Size, anchor_first: bool) -> Rows:
    if not isinstance(anchors, AnchorSet):
        raise TypeError(f"anchors must be a yolo.AnchorSet, got {anchors!r:.60}")
    return describe_rows(anchors, anchors.grids(image_size), anchor_first)


def _get_extent(anchors: AnchorSet, rows: Rows) -> float:
    (row_count, column_count), (stride_y, stride_x) = rows.grids[0], anchors.steps[0]
    return max(row_count * stride_y, column_count * stride_x)


def _prepare_boxes(boxes: Array, valid: Array, extent: float) -> tuple[Array, Array | None]:
    """Return a copy of the boxes with NaN where `valid` is false, and any status array."""
    status = validate_objects(Objects(boxes, valid), extent=extent)
    if type(valid) is int:
        boxes = get_namespace(boxes).asarray(boxes, copy=True)
    else:
        boxes = primitives.map_rows(_mask_invalid, boxes, values=[valid])
    return boxes, None if type(status) is float else status


@composite
def _run_v3(boxes: Array, valid: Array, *, rows: Rows, extent: float) -> tuple[Array, Array, Array]:
    boxes, status = _prepare_boxes(boxes, valid, extent)
    geometry = get_cached_constant(rows.geometry, boxes)
    best_slot = primitives.find_best_columns(_compute_shape_iou, boxes, geometry).index
    layouts = Table(get_cached_constant(rows.layout, best_slot), 2, fill=-1)
    return _apply_rule(_select_best_shape, boxes, rows, best_slot, layouts), boxes, status


@composite
def _run_v5(
    boxes: Array, valid: Array, *, rows: Rows, extent: float, max_ratio: float
) -> tuple[Array, Array, Array]:
    boxes, status = _prepare_boxes(boxes, valid, extent)
    return _apply_rule(_select_within_ratio, boxes, rows, max_ratio), boxes, status


def _mask_invalid(xp: Namespace, box: Row, valid: Column) -> Row:
    return tuple(xp.where(xp.astype(valid, x.dtype) != 0, x, math.nan) for x in box)


def _compute_anchor_boxes(anchors: AnchorSet, rows: Rows, anchor_first: bool, like: Array) -> Array:
    priors = compute_priors(anchors, rows.grids, anchor_first)
    return primitives.map_rows(compute_prior_box, get_cached_constant(priors, like))


def _apply_rule(rule: Formula, boxes: Array, rows: Rows, *values: Any) -> Array:
    """Run a rule on every object and slot. The inner loop is over the many objects."""
    expand = (slice(None), *[None] * (boxes.ndim - 1))
    geometry = get_cached_constant(rows.geometry[expand], boxes)
    layout = get_cached_constant(rows.layout[expand], boxes, get_index_dtype(boxes))
    by_slot = primitives.map_rows(rule, boxes, geometry, layout, values=values)
    return get_namespace(boxes).permute_dims(by_slot, (*range(1, boxes.ndim), 0, boxes.ndim))


def _compute_shape_iou(xp: Namespace, box: Row, geometry: Row) -> Column:
    slot = SlotGeometry(*geometry)
    return formulas.shape_iou(xp, formulas.size(xp, box), (slot.anchor_width, slot.anchor_height))


def _compute_index(xp: Namespace, layout: SlotLayout, column: Column, row: Column) -> Column:
    row, column = xp.astype(row, xp.int64), xp.astype(column, xp.int64)
    return layout.first_index + row * layout.row_step + column * layout.column_step


def _select_best_shape(
    xp: Namespace, box: Row, geometry: Row, layout: Row, best_slot: Column, layouts: Any
) -> Row:
    slot, best = SlotLayout(*layout), SlotLayout(*layouts.get_row(best_slot))
    *_, column, row = compute_center_cell(xp, box, geometry)
    is_selected = has_area(xp, box) & (slot.wh_index == best.wh_index)
    return (xp.where(is_selected, _compute_index(xp, slot, column, row), -1),)


def _is_ignorable(_: Namespace, iou: Column, ignore_iou: Column, crowd: Column) -> Column:
    return (iou > ignore_iou) | is_in_crowd(crowd)


def _select_within_ratio(
    xp: Namespace, box: Row, geometry: Row, layout: Row, max_ratio: Column
) -> Row:
    slot, steps, fits = SlotGeometry(*geometry), SlotLayout(*layout), all_finite(xp, box)
    anchor_sides = slot.anchor_width, slot.anchor_height
    for side, anchor in zip(formulas.size(xp, box), anchor_sides, strict=True):
        fits = fits & (side < anchor * max_ratio) & (anchor < side * max_ratio)
    x, y, column, row = compute_center_cell(xp, box, geometry)
    index = _compute_index(xp, steps, column, row)

    def select_neighbor(position: Column, cell: Column, count: Column, step: Column) -> Column:
        is_before = (position - cell < 0.5) & (position > 1)
        is_after = (position - cell > 0.5) & (count - position > 1)
        return xp.where(fits & is_before, index - step, xp.where(fits & is_after, index + step, -1))

    return (
        xp.where(fits, index, -1),
        select_neighbor(x, column, slot.column_count, steps.column_step),
        select_neighbor(y, row, slot.row_count, steps.row_step),
    )


def _get_cell_bounds(xp: Namespace, cell: Row) -> Row:
    """Return a cell, widened against rounding. Border cells extend beyond the image."""
    stride_y, stride_x, row_count, column_count, column, row = cell
    axes = (column, column_count, stride_x), (row, row_count, stride_y)
    lows = (xp.where(n > 0, (n - 0.01) * stride, -math.inf) for n, _, stride in axes)
    highs = (xp.where(n < count - 1, (n + 1.01) * stride, math.inf) for n, count, stride in axes)
    return *lows, *highs


@bounded(_get_cell_bounds, get_center_bounds)
def _contains_center(xp: Namespace, cell: Row, box: Row) -> Column:
    (*_, column, row), (*_, center_column, center_row) = cell, compute_center_cell(xp, box, cell)
    return xp.astype((column == center_column) & (row == center_row), row.dtype)


def _mask_anchor(xp: Namespace, anchor: Row, centered_object: Column) -> Row:
    return mask_row(xp, anchor, centered_object >= 0)


def _apply_thresholds(
    xp: Namespace,
    iou: Column,
    best_object: Column,
    rescuer: Column,
    positive: Column,
    negative: Column,
    crowd: Column,
    status: Column,
) -> dict[str, Column]:
    index = xp.where(rescuer >= 0, rescuer, xp.where(iou > positive, best_object, -1))
    return finish_anchor(xp, index, iou, crowd, status, iou > negative)
