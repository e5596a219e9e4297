"""The arguments that assigners share: objects, padded or listed, anchors, and crowd regions."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from anchorcore import _checks as check
from anchorcore import formulas
from anchorcore.anchors.grid import Anchors
from anchorcore.assign.regions import get_point_bounds, is_inside, mask_row
from anchorcore.assign.validation import Objects, is_object
from anchorcore_backends import primitives
from anchorcore_backends.arrays import (
    Array,
    as_floats,
    as_floats_like,
    as_integers,
    as_mask,
    full,
    get_namespace,
    is_array,
    stop_gradient,
)
from anchorcore_backends.compiler.bounds import bounded
from anchorcore_backends.compiler.formula import Column, Formula, Namespace, Row


def pad_image_list(
    name: str,
    x: Any,
    fill: float,
    width: int | None = None,
    convert: Callable[[str, Any, Array], Array] = as_integers,
) -> Any:
    """Stack a list with one entry per image, padding with `fill`. Return anything else as it is.

    An image's entry is ``(G, width)``. Without a `width` it is ``(G,)``, passed to `convert`.
    """
    if not _is_image_list(x, 1 if width is None else 2):
        return x
    like = next((item for item in x if is_array(item)), None)
    if like is None:
        max_length, padding = max(map(len, x)), fill if width is None else [fill] * width
        return [[*item, *[padding] * (max_length - len(item))] for item in x]
    named = {f"{name}[{i}]": item for i, item in enumerate(x)}
    if width is None:
        items = [convert(key, item, like) for key, item in named.items()]
    else:
        floats = zip(named, as_floats(**named), strict=True)
        items = [check.validate_unbatched_rows(key, item, width) for key, item in floats]
    xp, max_length = get_namespace(like), max(item.shape[0] for item in items)
    filler = full((max_length, *items[0].shape[1:]), fill, items[0])
    parts = [part for item in items for part in (item, filler[: max_length - item.shape[0], ...])]
    return xp.reshape(xp.concat(parts), (len(items), *filler.shape))


def get_object_counts(boxes: Any) -> tuple[int | None, ...]:
    """Return each image's number of objects if `boxes` is a list of images, and otherwise none."""
    return tuple(map(_get_length, boxes)) if _is_image_list(boxes, 2) else ()


def validate_list_lengths(boxes: Any, **others: Any) -> None:
    """Require that lists with an entry per image agree with listed `boxes`, as padding hides it."""
    for name, x in others.items():
        if _is_image_list(x, 1):
            validate_object_counts(name, x, get_object_counts(boxes))


def validate_object_counts(name: str, x: Any, counts: Sequence[int | None]) -> None:
    """Require that a list with an entry per image has the `get_object_counts` of the boxes."""
    if _is_image_list(x, 1):
        for i, (item, expected) in enumerate(zip(x, counts, strict=False)):
            if (actual := _get_length(item)) != expected:
                raise ValueError(
                    f"{name}[{i}] must have length {expected}, as boxes[{i}] has, got {actual}"
                )


def _is_image_list(x: Any, rank: int) -> bool:
    return isinstance(x, (list, tuple)) and any(_get_rank(item) >= rank for item in x)


def _get_length(x: Any) -> int | None:
    """Return the length of a list or of an array's first axis, and None for a number."""
    if isinstance(x, (list, tuple)):
        return len(x)
    return x.shape[0] if _get_rank(x) else None


def _get_rank(x: Any) -> int:
    if isinstance(x, (list, tuple)):
        return 1 + (_get_rank(x[0]) if x else 0)
    return int(x.ndim) if is_array(x) else 0


def as_object_sets(name: str, x: Array, width: int) -> Array:
    """Return `x` as ``(..., G, width)``. A list of empty lists is a batch of empty sets."""
    if x.ndim == 2 and x.shape[1] == 0:
        return get_namespace(x).reshape(x, (x.shape[0], 0, width))
    return check.validate_row_set(name, x, width)


def as_objects(
    boxes: Array | Sequence[Array], valid: Any, labels: Any = None, width: int = 4, /, **others: Any
) -> tuple[Objects, Sequence[Array]]:
    """Convert and check an assigner's arrays. For padded input this launches nothing.

    Returns:
        The objects, and the `others` in the same float dtype. The caller checks their shapes.
    """
    if isinstance(boxes, (list, tuple)):
        validate_list_lengths(boxes, valid=valid, labels=labels)
        boxes = pad_image_list("boxes", boxes, math.nan, width)
    *rest, boxes = as_floats(valid, **others, boxes=boxes)
    boxes = as_object_sets("boxes", boxes, width)
    if valid is not None:
        valid = as_flags("valid", pad_image_list("valid", valid, False, convert=as_flags), boxes)
        check.validate_shape("valid", valid, boxes.shape[:-1], "one per object")
    labels = 0 if labels is None else prepare_labels(labels, boxes)
    return Objects(boxes, 1 if valid is None else valid, labels), rest


def as_flags(name: str, x: Any, like: Array) -> Array:
    """Return a boolean array as it is, and anything else as floats, whose values are checked."""
    is_boolean = is_array(x) and x.dtype == get_namespace(x).bool
    return as_mask(name, x, like) if is_boolean else as_floats_like(name, x, like)


def prepare_labels(labels: Array | Sequence[Array], boxes: Array) -> Array:
    """Return ``(..., G)`` integer labels for converted `boxes`. Padding from lists is -1."""
    labels = as_integers("labels", pad_image_list("labels", labels, -1), boxes)
    check.validate_shape("labels", labels, boxes.shape[:-1], "one per object")
    return labels


def prepare_anchors(
    anchors: Anchors | Array, boxes: Array | Sequence[Array], valid: Any, width: int = 4
) -> tuple[Objects, Array]:
    """Do `as_objects` with ``(..., N, width)`` anchors. A list of them is padded with zeros."""
    if isinstance(anchors, Anchors):
        anchors = anchors.boxes
    anchors = pad_image_list("anchors", anchors, 0.0, width)
    objects, (rows,) = as_objects(boxes, valid, None, width, anchors=anchors)
    rows = as_object_sets("anchors", stop_gradient(rows), width)
    check.validate_broadcast(2, anchors=rows, boxes=objects.boxes)
    return objects, rows


def prepare_grid(
    name: str,
    grid: Anchors,
    boxes: Array | Sequence[Array],
    valid: Any,
    labels: Any = None,
    **others: Any,
) -> tuple[Objects, Sequence[Array]]:
    """Do `as_objects` with the boxes, centers and strides of a `grid` before the `others`."""
    require_levels(name, grid)
    arrays = {"anchors": grid.boxes, "centers": grid.centers, "strides": grid.strides}
    objects, rest = as_objects(boxes, valid, labels, **arrays, **others)
    check.validate_row_set("anchors", rest[0])
    return objects, rest


def require_levels(name: str, anchors: Anchors) -> Anchors:
    """Return `anchors`, which must have levels and strides."""
    if not isinstance(anchors, Anchors):
        raise TypeError(
            f"{name} must be Anchors, such as ac.anchors.points makes, since this assigner "
            f"needs their strides, got a {type(anchors).__name__}"
        )
    return anchors


def validate_prediction_shapes(
    boxes: Array, anchor_count: int, pred_boxes: Array, **scores: Array
) -> None:
    """Require a box, and a row of the one table of `scores`, for each image and anchor."""
    ((name, table),), shape = scores.items(), (*boxes.shape[:-2], anchor_count)
    check.validate_shape(
        "pred_boxes", pred_boxes, (*shape, boxes.shape[-1]), "for the images of boxes"
    )
    if tuple(table.shape[:-1]) != shape or table.shape[-1] == 0:
        expected = f"({', '.join(map(str, shape))}, C) with at least one class"
        raise ValueError(f"{name} must have shape {expected}, got {tuple(table.shape)}")


def defer_objects(objects: Objects) -> Array:
    """Return the objects as the columns of a search, which skips the padding."""
    return primitives.defer_map(_mask_padding, objects.boxes, values=objects.values)


def _mask_padding(xp: Namespace, box: Row, valid: Column, label: Column) -> Row:
    return mask_row(xp, box, is_object(xp, box, valid, label))


def compute_crowd_share(
    anchors: Array,
    ignore: Array | Sequence[Array] | None,
    boxes: Array,
    share: Formula = formulas.iof,
) -> Array | float:
    """Return the largest `share` of each anchor in one region of `ignore`, or 0.0 if there is none.

    Regions come as objects do, as a list or padded with empty or NaN rows.
    """
    if ignore is None:
        return 0.0
    width = boxes.shape[-1]
    regions = as_floats_like("ignore", pad_image_list("ignore", ignore, math.nan, width), boxes)
    regions = as_object_sets("ignore", regions, width)
    if regions.ndim > 2:
        expected = (*boxes.shape[:-2], *regions.shape[-2:])
        check.validate_shape("ignore", regions, expected, "regions for each image")
    if regions.shape[-2] == 0:
        return 0.0
    return primitives.find_best_columns(share, anchors, regions).value


def find_crowd_anchors(
    anchors: Array, ignore: Array | Sequence[Array] | None, boxes: Array
) -> Array | None:
    """Tell which anchors lie mostly inside a region of `ignore`, or return None if it has none."""
    share = compute_crowd_share(anchors, ignore, boxes)
    return None if type(share) is float else is_in_crowd(share)


def is_in_crowd(share: Column) -> Column:
    """Tell whether an anchor with this `compute_crowd_share` is mostly inside a region."""
    return share > 0.5


@bounded(get_point_bounds, formulas.corners)
def compute_point_share(xp: Namespace, row: Row, region: Row) -> Column:
    """Return the share of a point in a region: 1 strictly inside it, else 0."""
    return xp.astype(is_inside(row, region), row[0].dtype)
