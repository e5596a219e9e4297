"""The rows of a flattened head: which level, anchor and cell each one belongs to.

v3 and v4 order a level by row, column, then anchor. v5 and v7 put the anchor first.
"""

import functools
from typing import NamedTuple

import numpy as np

from anchorcore import formulas
from anchorcore.yolo.anchor_set import AnchorSet, Grids
from anchorcore_backends.arrays import Array
from anchorcore_backends.compiler.formula import Column, Namespace, Row


class Rows(NamedTuple):
    """Host tables with an entry for each slot, which is one anchor on one level."""

    total: int  # N, the wh_index of rows
    grids: Grids
    geometry: Array  # (S, 8) floats: the columns of `SlotGeometry`
    layout: Array  # (S, 4) integers: the columns of `SlotLayout`


class SlotGeometry(NamedTuple):
    """A slot's level and anchor."""

    stride_y: Column
    stride_x: Column
    row_count: Column
    column_count: Column
    anchor_width: Column
    anchor_height: Column
    level: Column
    anchor_in_level: Column


class SlotLayout(NamedTuple):
    """Where a slot's cells are among the rows of the head."""

    first_index: Column
    row_step: Column
    column_step: Column
    wh_index: Column  # the anchor's row of `AnchorSet.wh`


@functools.lru_cache(64)
def describe_rows(anchors: AnchorSet, grids: Grids, anchor_first: bool) -> Rows:
    """Describe the rows of a head with these feature maps."""
    total, geometry, layout = _list_slots(anchors, grids, anchor_first)
    return Rows(total, grids, np.array(geometry, np.float64), np.array(layout))


def _list_slots(anchors: AnchorSet, grids: Grids, anchor_first: bool) -> tuple[int, Array, Array]:
    """Return the total and tables of `Rows` as lists, which ``torch.compile`` can loop over."""
    geometry, layout, start = [], [], 0
    for level, (mask, (rows, columns)) in enumerate(zip(anchors.masks, grids, strict=True)):
        per_anchor, per_column = (rows * columns, 1) if anchor_first else (1, len(mask))
        for anchor, wh_index in enumerate(mask):
            step, wh = anchors.steps[level], anchors.pairs[wh_index]
            geometry.append((*step, rows, columns, *wh, level, anchor))
            layout.append((start + anchor * per_anchor, columns * per_column, per_column, wh_index))
        start += rows * columns * len(mask)
    return start, geometry, layout


@functools.lru_cache(16)
def compute_priors(anchors: AnchorSet, grids: Grids, anchor_first: bool) -> Array:
    """Return ``(N, 6)`` on the host: each row's cell center, anchor size and stride, x before y."""
    total, *table = _list_slots(anchors, grids, anchor_first)
    priors = np.empty((total, 6))
    for geometry, (first, per_row, per_column, _) in zip(*table, strict=True):
        step_y, step_x, _, _, width, height, level, _ = geometry
        row, column = np.indices(grids[level])
        center = (column + 0.5) * step_x, (row + 0.5) * step_y
        columns = np.broadcast_arrays(*center, width, height, step_x, step_y)
        priors[first + row * per_row + column * per_column] = np.stack(columns, axis=-1)
    return priors


@functools.lru_cache(16)
def repeat_per_row(anchors: AnchorSet, grids: Grids, values: tuple[float, ...]) -> Array:
    """Return ``(N,)`` on the host: each row's level's value."""
    levels = zip(values, grids, anchors.masks, strict=True)
    return np.concatenate([np.full(h * w * len(mask), x) for x, (h, w), mask in levels])


@functools.lru_cache(16)
def get_row_cells(anchors: AnchorSet, grids: Grids) -> Array:
    """Return ``(N, 6)`` on the host: each v3 row's strides and grid, then its column and row."""
    levels = []
    for stride, grid, mask in zip(anchors.steps, grids, anchors.masks, strict=True):
        row, column, _ = np.indices((*grid, len(mask))).reshape(3, -1)
        levels.append(np.stack(np.broadcast_arrays(*stride, *grid, column, row), axis=-1))
    return np.concatenate(levels).astype(np.float64)


def compute_prior_box(_: Namespace, prior: Row) -> Row:
    """Return the corners of a prior's anchor."""
    return formulas.around(*prior[:4])
