"""Assignment by IoU thresholds: Faster R-CNN, RetinaNet and SSD."""

from collections.abc import Sequence
from typing import Literal

from anchorcore import _checks as check
from anchorcore import formulas
from anchorcore.anchors.grid import Anchors, get_anchor_grid
from anchorcore.assign.inputs import (
    compute_crowd_share,
    defer_objects,
    prepare_anchors,
)
from anchorcore.assign.match import Match, create_match, finish_anchor
from anchorcore.assign.regions import (
    has_area,
)
from anchorcore.assign.validation import (
    Objects,
    get_extent,
    validate_objects,
)
from anchorcore_backends import primitives
from anchorcore_backends.arrays import (
    Array,
)
from anchorcore_backends.compiler.formula import (
    Column,
    Formula,
    Namespace,
    Row,
)
from anchorcore_backends.results import Marking

type Rescue = Literal["object", "anchor", "first"] | None

_MARKINGS: dict[Rescue, Marking] = {"object": "all", "anchor": "all", "first": "first", None: None}


def max_iou(
    anchors: Anchors | Array,
    boxes: Array | Sequence[Array],
    *,
    valid: Array | None = None,
    ignore: Array | Sequence[Array] | None = None,
    positive: float = 0.5,
    negative: float = 0.4,
    rescue: Rescue = "object",
    min_iou: float = 0.0,
) -> Match:
    """Give each anchor the object that it overlaps most, if that is enough.

    Nothing matches at IoU 0, and ties go to the lower index. The anchors x objects matrix is never
    held. ``Match.quality`` is each anchor's best IoU.

    Args:
        anchors: `Anchors`, ``(..., N, 4)`` corners, or a list with the proposals of each image,
            which `Match.anchors` holds padded with zeros. Empty and non-finite rows are ignored.
        boxes: ``(..., G, 4)`` objects, or a list with the ``(G, 4)`` objects of each image.
        valid: ``(..., G)``: false for padding.
        ignore: ``(..., R, 4)`` crowd regions, padded with zeros, or a list. An anchor that would be
            negative is ignored if more than half of its area is inside one. Positives stay.
        positive: An anchor whose best IoU is at least this is positive.
        negative: One whose best IoU is below this is negative. Those between are ignored.
        rescue: What happens to the anchors that overlap an object most, whatever their IoU.
            ``"object"``: they go to that object, the later one if there are several (mmdet).
            ``"first"``: the same for only the first such anchor (SSD).
            ``"anchor"``: each goes to its own best object (torchvision). None: nothing.
        min_iou: Objects whose best IoU is below this rescue nothing.

    Examples:
        >>> anchors = [[0, 0, 10, 10], [10, 0, 20, 10], [20, 0, 30, 10]]
        >>> ac.assign.max_iou(anchors, [[21, 1, 24, 4], [1, 0, 11, 10]]).index
        array([ 1, -1,  0])
    """
    objects, rows = prepare_anchors(anchors, boxes, valid)
    crowd = compute_crowd_share(rows, ignore, objects.boxes)
    options = positive, negative, rescue, min_iou
    return assign_by_overlap(formulas.iou, rows, get_anchor_grid(anchors), objects, crowd, *options)


def assign_by_overlap(
    overlap: Formula,
    anchors: Array,
    grid: Anchors | None,
    objects: Objects,
    crowd: Array | float,
    positive: float,
    negative: float,
    rescue: Rescue,
    min_iou: float,
) -> Match:
    """Run `max_iou` with any `overlap`, on the results of `prepare_anchors`."""
    positive = check.validate_number("positive", positive, 0, 1)
    min_iou = check.validate_number("min_iou", min_iou, 0, 1)
    negative = check.validate_number("negative", negative, 0, 1)
    if negative > positive:
        raise ValueError(f"negative must be at most positive, {positive}, got {negative}")
    mark = check.get_option("rescue", rescue, _MARKINGS)
    status = validate_objects(objects, extent=get_extent(grid))

    # An empty object overlaps nothing, so only `valid` needs a map.
    columns = objects.boxes if type(objects.valid) is int else defer_objects(objects)
    rescuer: Array
    if mark is None:
        (iou, best_object), rescuer = primitives.find_best_columns(overlap, anchors, columns), -1
    else:
        best = primitives.find_best_pairs(overlap, anchors, columns, mark=mark, min_marked=min_iou)
        iou, best_object, rescuer = best.row_value, best.row_index, best.marked_column

    formula = _apply_anchor_rescue if rescue == "anchor" else _apply_thresholds
    values = [iou, best_object, rescuer, positive, negative, crowd]
    if type(status) is not float:  # otherwise the IoU is the quality, and is not written again
        values.append(status)
    result = {"quality": iou} | primitives.map_rows(formula, anchors, values=values)
    return create_match(result, anchors, objects.boxes, grid)


def select_object(
    xp: Namespace, iou: Column, best_object: Column, rescuer: Column, positive: Column
) -> Column:
    """Return the object that rescues an anchor, or else its best one if the IoU is `positive`."""
    return xp.where(rescuer >= 0, rescuer, xp.where(iou >= positive, best_object, -1))


def _apply_thresholds(
    xp: Namespace,
    anchor: Row,
    iou: Column,
    best_object: Column,
    rescuer: Column,
    positive: Column,
    negative: Column,
    crowd: Column,
    status: Column | None = None,
) -> dict[str, Column]:
    index = select_object(xp, iou, best_object, rescuer, positive)
    is_excluded = ((best_object >= 0) & (iou >= negative)) | ~has_area(xp, anchor)
    return finish_anchor(xp, index, iou, crowd, status, is_excluded)


def _apply_anchor_rescue(
    xp: Namespace, anchor: Row, iou: Column, best_object: Column, rescuer: Column, *values: Column
) -> dict[str, Column]:
    rescuer = xp.where(rescuer >= 0, best_object, -1)
    return _apply_thresholds(xp, anchor, iou, best_object, rescuer, *values)
