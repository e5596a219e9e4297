"""Detection on large images: overlapping tiles, and the merging of their detections."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, overload

import numpy as np

from anchorcore import _checks as check
from anchorcore import formulas
from anchorcore.anchors.levels import Size
from anchorcore.detection import Detections
from anchorcore.letterbox import parse_pixels
from anchorcore.rotated import boxes as rotated_boxes
from anchorcore.rotated import formulas as rotated
from anchorcore_backends import primitives
from anchorcore_backends.arrays import Array, as_floats, to_numpy
from anchorcore_backends.compiler.bounds import bounded
from anchorcore_backends.compiler.formula import Column, Namespace, Row
from anchorcore_backends.dispatch import host_composite

__all__ = ["compute_tiles", "merge_detections"]

_MAX_TILES = 2**24
#: A rotated box that its tile does not cut is preferred to one of up to this many times its area.
_UNCUT_WEIGHT = 1.5


def compute_tiles(image_size: Size, tile_size: Size, *, overlap: float) -> Array:
    """Cover an image with tiles of one size, row by row.

    The last tile of each row and column is shifted back to end at the image's border. A tile is
    smaller than `tile_size` only where the image is.

    Args:
        image_size: ``(height, width)``, or one number for a square.
        tile_size: The same for a tile.
        overlap: The least fraction of a tile that it shares with its neighbor: from 0 to below 1.

    Returns:
        ``(T, 4)`` integer corners in NumPy. A tile's pixels are ``image[y1:y2, x1:x2]``.

    Examples:
        >>> ac.tiles.compute_tiles((400, 1000), 400, overlap=0.2)
        array([[   0,    0,  400,  400],
               [ 320,    0,  720,  400],
               [ 600,    0, 1000,  400]])
    """
    image, tile = parse_pixels("image_size", image_size), parse_pixels("tile_size", tile_size)
    check.validate_shape("image_size", image, (2,), "one image's")
    check.validate_shape("tile_size", tile, (2,), "one for all tiles")
    if check.validate_number("overlap", overlap) >= 1 or overlap < 0:
        raise ValueError(f"overlap must be a fraction of the tile from 0 to below 1, got {overlap}")
    tile = np.minimum(tile, image)
    step = np.maximum(tile - np.ceil((tile * float(overlap)).round(6)).astype(np.int64), 1)
    counts = -((tile - image) // step) + 1
    if (count := math.prod(counts.tolist())) > _MAX_TILES:
        raise ValueError(
            f"image_size={image_size}, tile_size={tile_size} and overlap={overlap} must give at "
            f"most {_MAX_TILES:,} tiles, got {count:,}"
        )
    starts = np.minimum(np.indices(counts).reshape(2, -1).T * step, image - tile)[:, ::-1]
    return np.concatenate([starts, starts + tile[::-1]], axis=1)


@overload
def merge_detections(
    detections: Detections | Sequence[Detections],
    tiles: Array,
    *,
    iou_threshold: float = ...,
    tolerance: float = ...,
    class_agnostic: bool = ...,
    return_tile_index: Literal[False] = ...,
) -> Detections: ...
@overload
def merge_detections(
    detections: Detections | Sequence[Detections],
    tiles: Array,
    *,
    iou_threshold: float = ...,
    tolerance: float = ...,
    class_agnostic: bool = ...,
    return_tile_index: Literal[True],
) -> tuple[Detections, Array]: ...
def merge_detections(
    detections: Detections | Sequence[Detections],
    tiles: Array,
    *,
    iou_threshold: float = 0.3,
    tolerance: float = 2.0,
    class_agnostic: bool = False,
    return_tile_index: bool = False,
) -> Any:
    """Merge the detections that different tiles made of the same object.

    Two boxes are compared only inside the region that their tiles share, where both saw the same
    pixels. Matches are joined best first, and a group never has two boxes of one tile. It becomes
    one box around its members, with the score, label and `index` of its best. Ties go to the lower
    tile. This runs on the host, and waits for a GPU.

    Args:
        detections: ``(T, K)`` upright or rotated `Detections` in each tile's own pixels, or a list
            of batches or single tiles' `Detections` that has T tiles in all.
        tiles: ``(T, 4)`` corners in the image, such as those of `compute_tiles`.
        iou_threshold: Two boxes match if their IoU in the shared region is strictly above it.
        tolerance: The error of a box's side, in pixels. Boxes grow by it for the comparison, so
            that slivers match, and so do the parts in tiles that only touch.
        class_agnostic: Boxes of different classes match too.
        return_tile_index: Also return the tile of each detection's `index`.

    Returns:
        One image's `Detections`, best first and without padding.

    Examples:
        >>> tiles = [[0, 0, 100, 100], [80, 0, 180, 100]]
        >>> parts = ac.detect([[[60, 10, 100, 30]], [[0, 10, 50, 30]]], [[[0.9]], [[0.8]]])
        >>> ac.tiles.merge_detections(parts, tiles).boxes
        array([[ 60.,  10., 130.,  30.]])
    """
    batches = [detections] if isinstance(detections, Detections) else detections
    if not isinstance(batches, Sequence) or {isinstance(x, Detections) for x in batches} != {True}:
        raise TypeError(f"detections must be Detections or a list of them, got {detections!r:.60}")
    boxes = as_floats(**{f"detections[{i}]": x.boxes for i, x in enumerate(batches)})
    arrays = [
        array
        for corners, x in zip(boxes, batches, strict=True)
        for array in (corners, x.scores, x.labels, x.index)
    ]
    result, tile_index = _merge_on_host(
        *arrays,
        tiles=check.validate_unbatched_rows("tiles", to_numpy(as_floats(tiles=tiles)[0])),
        threshold=check.validate_number("iou_threshold", iou_threshold, 0, 1),
        tolerance=check.validate_non_negative("tolerance", tolerance),
        class_agnostic=bool(class_agnostic),
    )
    return (result, tile_index) if return_tile_index else result


@host_composite
def _merge_on_host(
    *arrays: Array, tiles: Array, threshold: float, tolerance: float, class_agnostic: bool
) -> tuple[Detections, Array]:
    batches = [Detections(*arrays[start : start + 4]) for start in range(0, len(arrays), 4)]
    rows, tile_index, tile_count = _flatten_batches(batches)
    check.validate_shape("tiles", tiles, (tile_count, 4), "one for each image of detections")
    sizes = tiles[:, 2:] - tiles[:, :2]
    if not (is_valid := ((sizes > 0) & (sizes < math.inf)).all(axis=1)).all():
        raise ValueError(
            f"tiles must be finite corners with x1 < x2 and y1 < y2, got {tiles[~is_valid][0]}"
        )
    is_rotated, regions = rows.boxes.shape[1] == 5, tiles.astype(rows.boxes.dtype)[tile_index]
    boxes = primitives.map_rows(_shift_box, rows.boxes, regions)
    _validate_tile_coordinates(boxes, regions, tile_index)

    labels = np.zeros_like(rows.labels) if class_agnostic else rows.labels
    first, second = _match_boxes(boxes, regions, tile_index, labels, threshold, tolerance)
    groups = _join_matches(first, second, tile_index)
    if is_rotated:
        boxes = _merge_rotated_boxes(boxes, regions, groups, tolerance)
    else:
        boxes = _enclose_groups(boxes, groups)
    best = np.flatnonzero(groups == np.arange(len(groups)))
    fields = boxes, rows.scores, rows.labels, rows.index
    return Detections(*(x[best] for x in fields)), tile_index[best]


def _flatten_batches(batches: list[Detections]) -> tuple[Detections, Array, int]:
    """Return all detections sorted by score, each one's tile, and the number of tiles."""
    widths = {x.boxes.shape[-1] for x in batches}
    if widths not in ({4}, {5}):
        raise ValueError(f"detections must all have 4 or all 5 box columns, got {sorted(widths)}")
    columns, tile_count = [], 0
    for batch in batches:
        valid = batch.valid
        fields = (x[valid] for x in (batch.boxes, batch.scores, batch.labels, batch.index))
        columns.append((*fields, np.nonzero(np.atleast_2d(valid))[0] + tile_count))
        tile_count += len(np.atleast_2d(valid))
    boxes, scores, labels, index, tile_index = map(np.concatenate, zip(*columns, strict=True))
    order = np.argsort(-scores, kind="stable")
    rows = Detections(boxes[order], scores[order], labels[order], index[order])
    return rows, tile_index[order], tile_count


def _shift_box(_: Namespace, box: Row, tile: Row) -> Row:
    (x, y, *rest), (left, top, _, _) = box, tile
    return x + left, y + top, *(rest if len(box) == 5 else (rest[0] + left, rest[1] + top))


def _validate_tile_coordinates(boxes: Array, regions: Array, tile_index: Array) -> None:
    """Reject boxes that were already shifted to the image: most of them then miss their tile."""
    is_outside = primitives.map_rows(_is_outside_tile, boxes, regions)
    outside_count, shifted_count = int(is_outside.sum()), int(regions[:, :2].any(axis=1).sum())
    if 2 * outside_count > max(shifted_count, 2):
        raise ValueError(
            "detections must be in each tile's own pixels, got "
            f"{outside_count} of {len(boxes)} boxes beyond their tile, such as one "
            f"of tile {tile_index[is_outside][0]}"
        )


def _is_outside_tile(xp: Namespace, box: Row, tile: Row) -> Column:
    (x1, y1, _, _), (_, _, right, bottom) = _get_bounds(xp, box), tile
    return (x1 > right) | (y1 > bottom)


def _get_bounds(xp: Namespace, box: Row) -> Row:
    return rotated.enclosure(xp, box) if len(box) == 5 else box


class _Candidate(NamedTuple):
    """A detection in the image's coordinates. The box and the tile have grown by the tolerance."""

    box: Row
    tile: Row
    tile_index: Column
    label: Column


def _unpack_candidate(row: Row) -> _Candidate:
    *box, x1, y1, x2, y2, tile_index, label = row
    return _Candidate(tuple(box), (x1, y1, x2, y2), tile_index, label)


def _pack_candidate(
    _: Namespace, box: Row, tile: Row, tile_index: Column, label: Column, margin: Column
) -> Row:
    return *_grow_box(box, margin), *_grow_box(tile, margin), tile_index, label


def _grow_box(box: Row, margin: Column) -> Row:
    if len(box) == 5:
        x, y, width, height, angle = box
        return x, y, width + 2 * margin, height + 2 * margin, angle
    x1, y1, x2, y2 = box
    return x1 - margin, y1 - margin, x2 + margin, y2 + margin


def _intersect_boxes(xp: Namespace, a: Row, b: Row) -> Row:
    return *map(xp.maximum, a[:2], b[:2]), *map(xp.minimum, a[2:], b[2:])


def _get_candidate_bounds(xp: Namespace, row: Row) -> Row:
    return _get_bounds(xp, _unpack_candidate(row).box)


@bounded(_get_candidate_bounds, _get_candidate_bounds)
def _compute_shared_iou(xp: Namespace, first: Row, second: Row) -> Column:
    """Return the IoU inside the region that two tiles share, or 0 if the boxes cannot match."""
    a, b = _unpack_candidate(first), _unpack_candidate(second)
    region = _intersect_boxes(xp, a.tile, b.tile)
    if len(a.box) == 5:
        # The boxes of two tiles intersect mainly inside the region, so this bound is tight.
        areas = [rotated_boxes.compute_area_inside(xp, x.box, region) for x in (a, b)]
        shared = xp.minimum(rotated.intersection(xp, a.box, b.box), xp.minimum(*areas))
        iou = formulas.over_union(xp, shared, *areas)
    else:
        iou = formulas.iou(xp, *(_intersect_boxes(xp, x.box, region) for x in (a, b)))
    return xp.where((a.tile_index < b.tile_index) & (a.label == b.label), iou, 0.0)


def _match_boxes(
    boxes: Array,
    regions: Array,
    tile_index: Array,
    labels: Array,
    threshold: float,
    tolerance: float,
) -> tuple[Array, Array]:
    """Return the matching pairs of rows, best first."""
    labels = np.unique_inverse(labels).inverse_indices  # small enough for float32
    values = [tile_index.astype(boxes.dtype), labels.astype(boxes.dtype), tolerance]
    rows = primitives.map_rows(_pack_candidate, boxes, regions, values=values)
    pairs = primitives.find_pairs_above(_compute_shared_iou, rows, rows, threshold=threshold)
    first, second, iou = pairs
    priority = primitives.map_rows(_compute_priority, rows[first], rows[second], values=[iou])
    order = np.lexsort((second, first, -priority))
    return first[order], second[order]


def _compute_priority(xp: Namespace, first: Row, second: Row, iou: Column) -> Column:
    """Discount boxes that cover the region: any two objects that do so have IoU 1 inside it."""
    a, b = _unpack_candidate(first), _unpack_candidate(second)
    region = _intersect_boxes(xp, a.tile, b.tile)
    shared = _intersect_boxes(xp, _get_bounds(xp, a.box), _get_bounds(xp, b.box))
    coverage = formulas.iof(xp, region, shared)
    return iou * (1 - 0.5 * coverage**4)


def _join_matches(first: Array, second: Array, tile_index: Array) -> Array:
    """Return each row's group, as its lowest row. A group has at most one row of each tile."""
    groups, tiles = list(range(len(tile_index))), tile_index.tolist()
    members: dict[int, dict[int, int]] = {}  # each group's row in each of its tiles
    for i, j in zip(first.tolist(), second.tolist(), strict=True):
        if (large := groups[i]) == (small := groups[j]):
            continue
        rows = members.get(large) or {tiles[i]: i}, members.get(small) or {tiles[j]: j}
        if len(rows[0]) < len(rows[1]):
            large, small, rows = small, large, rows[::-1]
        if rows[0].keys().isdisjoint(rows[1]):
            for row in rows[1].values():
                groups[row] = large
            rows[0].update(rows[1])
            members[large] = rows[0]
            members.pop(small, None)
    _, lowest, inverse, _ = np.unique_all(np.array(groups, np.int64))
    return lowest[inverse]


def _enclose_groups(boxes: Array, groups: Array) -> Array:
    """Return `boxes`, with the enclosure of each group in its row."""
    result, others = boxes.copy(), np.flatnonzero(groups != np.arange(len(groups)))
    np.minimum.at(result[:, :2], groups[others], boxes[others, :2])
    np.maximum.at(result[:, 2:], groups[others], boxes[others, 2:])
    return result


def _merge_rotated_boxes(boxes: Array, regions: Array, groups: Array, tolerance: float) -> Array:
    """Return `boxes`, with each group's enclosure in its row, at the angle of its largest member.

    If that member is uncut, it is the result: the box of a corner piece reaches beyond the object.
    """
    areas = primitives.map_rows(rotated.area, boxes)
    is_uncut = primitives.map_rows(_is_inside_tile, boxes, regions, values=[tolerance])
    order = np.lexsort((-np.where(is_uncut, _UNCUT_WEIGHT * areas, areas), groups))
    reference_index = order[np.searchsorted(groups[order], groups)]
    reference = boxes[reference_index]
    members = np.where(is_uncut[reference_index, None], reference, boxes)
    extents = _enclose_groups(primitives.map_rows(_measure_extent, members, reference), groups)
    merged = primitives.map_rows(_restore_extent, extents, reference)
    return np.where((np.bincount(groups)[groups] > 1)[:, None], merged, boxes)


def _is_inside_tile(xp: Namespace, box: Row, tile: Row, margin: Column) -> Column:
    (x1, y1, x2, y2), (left, top, right, bottom) = _grow_box(_get_bounds(xp, box), margin), tile
    return (x1 > left) & (y1 > top) & (x2 < right) & (y2 < bottom)


def _measure_extent(xp: Namespace, box: Row, reference: Row) -> Row:
    """Return the corners of the enclosure of `box` in the frame of `reference`."""
    (x, y, width, height, angle), (origin_x, origin_y, _, _, reference_angle) = box, reference
    center = rotated.into_frame((x - origin_x, y - origin_y), rotated.heading(xp, reference))
    return rotated.enclosure(xp, (*center, width, height, angle - reference_angle))


def _restore_extent(xp: Namespace, extent: Row, reference: Row) -> Row:
    *center, width, height = formulas.center_and_size(extent)
    origin_x, origin_y, _, _, angle = reference
    x, y = rotated.out_of_frame(tuple(center), rotated.heading(xp, reference))
    return origin_x + x, origin_y + y, width, height, angle
