"""Assignment by a threshold, after one-to-one matching has given each object an anchor."""

from collections.abc import Sequence
from typing import Any

from anchorcore import _checks as check
from anchorcore import formulas
from anchorcore.anchors.grid import Anchors, get_anchor_grid
from anchorcore.assign.inputs import (
    compute_crowd_share,
    defer_objects,
    prepare_anchors,
)
from anchorcore.assign.match import Match, create_match, finish_anchor
from anchorcore.assign.max_iou_assigner import select_object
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
    get_namespace,
)
from anchorcore_backends.compiler.formula import (
    Column,
    Namespace,
    Row,
)
from anchorcore_backends.dispatch import can_read_values, planned_composite
from anchorcore_backends.results import BestColumns, TopK

#: The length of the objects' candidate lists after their best anchors have conflicted.
_SECOND_LIST_LENGTH = 16


def greedy(
    anchors: Anchors | Array,
    boxes: Array | Sequence[Array],
    *,
    valid: Array | None = None,
    ignore: Array | Sequence[Array] | None = None,
    positive: float = 0.5,
) -> Match:
    """Pair objects and anchors one to one by descending IoU, then add every anchor that is close.

    This is the rule of "Dive into Deep Learning". Unlike the rescue of `max_iou`, an object that
    loses its best anchor to another gets its next best. Nothing matches at IoU 0, and ties go to
    the lower anchor, then the lower object. ``Match.quality`` is each anchor's best IoU.

    The anchors x objects matrix is never held. On a GPU each object lists its G best anchors, so
    memory grows with the square of G.

    Args:
        anchors: As in `max_iou`.
        boxes: ``(..., G, 4)`` objects, or a list with the ``(G, 4)`` objects of each image.
        valid: ``(..., G)``: false for padding.
        ignore: Crowd regions, as in `max_iou`.
        positive: An unpaired anchor takes its best object if their IoU is at least this.

    Examples:
        >>> anchors = [[0, 0, 10, 10], [6, 0, 16, 10], [20, 0, 30, 10]]
        >>> ac.assign.greedy(anchors, [[1, 0, 11, 10], [0, 0, 10, 10]]).index
        array([ 1,  0, -1])
    """
    objects, rows = prepare_anchors(anchors, boxes, valid)
    positive, grid = check.validate_number("positive", positive, 0, 1), get_anchor_grid(anchors)
    crowd = compute_crowd_share(rows, ignore, objects.boxes)
    result = _run_greedy(rows, *objects, crowd, positive=positive, extent=get_extent(grid))
    return create_match(result, rows, objects.boxes, grid)


@planned_composite
def _run_greedy(
    anchors: Array,
    boxes: Array,
    valid: Any,
    labels: int,
    crowd: Any,
    *,
    positive: float,
    extent: float | None,
) -> Any:
    objects = Objects(boxes, valid, labels)
    status = validate_objects(objects, extent=extent)
    best, paired_object = find_greedy_pairs(anchors, defer_objects(objects))
    values = *best, paired_object, positive, crowd, status
    return primitives.map_rows(_finish_anchor, anchors, values=values)


def find_greedy_pairs(anchors: Array, columns: Array) -> tuple[BestColumns, Array]:
    """Return each anchor's best object, and the object that is paired with it or -1.

    An object loses at most one anchor to each other object, so a list of its G best is enough.
    Where values can be read, the lists start at one entry and grow only if one is exhausted.
    """
    xp, anchor_count = get_namespace(anchors), anchors.shape[-2]
    if not can_read_values(anchors):
        best = primitives.find_best_columns(formulas.iou, anchors, columns)
        k = min(primitives.count_rows(columns), anchor_count)
        top = primitives.find_top_k(formulas.iou, anchors, columns, k=k)
        return best, primitives.match_one_to_one(top, anchor_count).column_of_row

    pairs = primitives.find_best_pairs(formulas.iou, anchors, columns)
    top = TopK(pairs.column_value[..., None], pairs.column_index[..., None])
    k, max_k = 1, min(primitives.count_rows(columns), anchor_count)
    while True:
        paired_object, paired_anchor = primitives.match_one_to_one(top, anchor_count)
        is_exhausted = (paired_anchor < 0) & (top.index[..., -1] >= 0)
        if k >= max_k or not xp.any(is_exhausted):
            return BestColumns(pairs.row_value, pairs.row_index), paired_object
        exhausted_count = int(xp.max(xp.count_nonzero(is_exhausted, axis=-1)))
        k = min(_SECOND_LIST_LENGTH if k == 1 else max(4 * k, k + exhausted_count), max_k)
        top = primitives.find_top_k(formulas.iou, anchors, columns, k=k)


def _finish_anchor(
    xp: Namespace,
    anchor: Row,
    iou: Column,
    best_object: Column,
    paired_object: Column,
    positive: Column,
    crowd: Column,
    status: Column,
) -> dict[str, Column]:
    index = select_object(xp, iou, best_object, paired_object, positive)
    return finish_anchor(xp, index, iou, crowd, status, ~has_area(xp, anchor))
