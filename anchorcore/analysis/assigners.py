"""The assigners that need no predictions, reduced to counts of positive anchors."""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from anchorcore import _checks as check
from anchorcore import assign, formulas, yolo
from anchorcore.analysis.layout import Layout
from anchorcore.anchors.grid import Anchors
from anchorcore.files.labels import Batch
from anchorcore_backends import primitives
from anchorcore_backends.arrays import Array

type Assigner = Literal["max_iou", "atss", "fcos", "yolov3", "yolov5", "task_aligned"]


class Counts(NamedTuple):
    """Accumulators for a dataset of K objects and a layout of N anchors."""

    level_positives: Array  # (K, levels)
    anchor_positives: Array  # (N,)
    is_regular: Array  # (K,): true if the object has a positive anchor without rescue

    def add_pairs(self, layout: Layout, objects: Array, anchors: Array, is_regular: Array) -> None:
        """Count the positive pairs of `objects` and `anchors`."""
        levels = layout.level_of[layout.shape_of[anchors]]
        np.add.at(self.level_positives.reshape(-1), objects * layout.num_levels + levels, 1)
        np.add.at(self.anchor_positives, anchors, 1)
        self.is_regular[objects[is_regular]] = True


def _get_positives(match: assign.Match) -> tuple[Array, Array, Array]:
    """Return each positive's image, object within the image, and anchor."""
    images, anchors = np.divmod(np.flatnonzero(match.index >= 0), match.index.shape[1])
    return images, match.index[images, anchors], anchors


def _count_max_iou(
    counts: Counts, layout: Layout, batch: Batch, positive: float = 0.5, **options: Any
) -> None:
    match = assign.max_iou(
        layout.boxes, batch.boxes, valid=batch.valid, positive=positive, **options
    )
    images, objects, anchors = _get_positives(match)
    ious = primitives.map_rows(formulas.iou, layout.boxes[anchors], batch.boxes[images, objects])
    counts.add_pairs(layout, batch.object_index[images, objects], anchors, ious >= positive)


def _count_center_based(
    assigner: Callable[..., assign.Match],
    counts: Counts,
    layout: Layout,
    batch: Batch,
    rescue: bool = True,
    **options: Any,
) -> None:
    run = functools.partial(assigner, layout.on_host, batch.boxes, valid=batch.valid, **options)
    match = run(rescue=rescue)
    images, objects, anchors = _get_positives(match)
    is_regular = (run(rescue=False) if rescue else match).index[images, anchors] == objects
    counts.add_pairs(layout, batch.object_index[images, objects], anchors, is_regular)


def _count_yolo(
    assigner: Callable[..., yolo.Assignment],
    counts: Counts,
    layout: Layout,
    batch: Batch,
    **options: Any,
) -> None:
    targets = assigner(
        layout.given, batch.boxes, valid=batch.valid, image_size=layout.input_size, **options
    ).targets(batch.labels)
    levels, shapes, rows, columns = targets.cell.T
    table = np.array([(level.start, level.grid[1], level.per_cell) for level in layout.levels])
    starts, column_counts, per_cell = table[levels].T
    anchors = starts + (rows * column_counts + columns) * per_cell + shapes
    objects = batch.object_index[targets.image, targets.object]
    counts.add_pairs(layout, objects, anchors, np.ones(len(anchors), bool))


def _count_candidates(
    counts: Counts, layout: Layout, batch: Batch, min_size: float | None = None
) -> None:
    """Count the points that `assign.task_aligned` chooses from: those inside each object.

    They form a rectangle of cells on each level, so they are counted without listing pairs.
    """
    points = layout.on_host
    if not isinstance(points, Anchors) or any(level.per_cell != 1 for level in points.levels):
        raise TypeError("anchors must be Anchors with one point per cell, as anchors.points gives")
    if min_size is None:
        min_size = 2.0 * min(max(level.stride) for level in points.levels)
    min_size = check.validate_non_negative("min_size", min_size)
    x1, y1, x2, y2 = np.moveaxis(batch.boxes, -1, 0)
    is_valid = batch.valid & np.isfinite(batch.boxes).all(axis=-1) & (x2 > x1) & (y2 > y1)
    objects, boxes = batch.object_index[is_valid], tuple(batch.boxes[is_valid].T)
    x, y = formulas.center(boxes)
    enlarged = formulas.enclosure(np, boxes, formulas.around(x, y, min_size, min_size))
    for index, level in enumerate(points.levels):
        centers = points.centers[level.span].reshape(*level.grid, 2)
        left, top, right, bottom = _find_cell_ranges(centers, boxes)
        counts.is_regular[objects[(right > left) & (bottom > top)]] = True
        left, top, right, bottom = _find_cell_ranges(centers, enlarged)
        counts.level_positives[objects, index] = (right - left) * (bottom - top)
        differences = np.zeros(np.add(level.grid, 1), np.int64)  # of the summed-area table
        for rows, columns, sign in (
            (top, left, 1),
            (top, right, -1),
            (bottom, left, -1),
            (bottom, right, 1),
        ):
            np.add.at(differences, (rows, columns), sign)
        counts.anchor_positives[level.span] += differences.cumsum(0).cumsum(1)[:-1, :-1].ravel()


def _find_cell_ranges(centers: Array, boxes: tuple[Array, ...]) -> tuple[Array, ...]:
    """Return the half-open column and row ranges of the `centers` strictly inside each box."""
    x1, y1, x2, y2 = boxes
    xs, ys = centers[0, :, 0], centers[:, 0, 1]
    left, top = np.searchsorted(xs, x1, "right"), np.searchsorted(ys, y1, "right")
    return left, top, np.searchsorted(xs, x2), np.searchsorted(ys, y2)


#: Each function takes `Counts`, a `Layout`, a `Batch` and the assigner's options.
ASSIGNERS: dict[str, Callable[..., None]] = {
    "max_iou": _count_max_iou,
    "atss": functools.partial(_count_center_based, assign.atss),
    "fcos": functools.partial(_count_center_based, assign.fcos),
    "yolov3": functools.partial(_count_yolo, yolo.assign_v3),
    "yolov5": functools.partial(_count_yolo, yolo.assign_v5),
    "task_aligned": _count_candidates,
}
