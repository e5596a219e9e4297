"""Anchors on feature maps: the container, and the function that tiles shapes over a grid."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np

from anchorcore import formulas
from anchorcore_backends import primitives
from anchorcore_backends.arrays import (
    Array,
    DType,
    Pytree,
    get_device,
    get_namespace,
    is_array,
    to_numpy,
)
from anchorcore_backends.dispatch import untraceable
from anchorcore_backends.results import TiledBlock, Tiling

#: 8 GB of float32 anchors. A 4K image has 2 million.
MAX_ANCHORS = 2**28


@dataclasses.dataclass(frozen=True)
class Level:
    """One feature map's contiguous range of anchors, ordered by row, column, then shape.

    Attributes:
        start: The index of its first anchor.
        grid: Its ``(rows, columns)``.
        per_cell: The number of anchors in each cell.
        stride: The ``(y, x)`` distance between cells, in pixels.
        nominal_stride: The stride in `Anchors.strides`, if it is not `stride`.
    """

    start: int
    grid: tuple[int, int]
    per_cell: int
    stride: tuple[float, float]
    nominal_stride: tuple[float, float] | None = dataclasses.field(default=None, repr=False)

    @property
    def span(self) -> slice:
        """The slice of this level's anchors."""
        return slice(self.start, self.start + self.grid[0] * self.grid[1] * self.per_cell)


@dataclasses.dataclass(frozen=True, eq=False)
class Anchors(Pytree):
    """The anchors of all feature maps, ordered by level, row, column, then shape.

    Attributes:
        boxes: ``(N, 4)`` corners in pixels. For anchor-free heads, the cells.
        centers: ``(N, 2)`` as ``(x, y)``.
        strides: ``(N, 2)``: the ``(x, y)`` stride of each anchor's level.
        levels: A `Level` for each feature map.
    """

    boxes: Array
    centers: Array
    strides: Array
    levels: tuple[Level, ...]

    def __len__(self) -> int:
        return int(self.boxes.shape[0])

    def to(self, like: Array | None) -> Self:
        """Copy the anchors to the library and device of `like`: float32 unless it is float64."""
        arrays = {
            name: _move_array(to_numpy(getattr(self, name)).astype(get_host_dtype(like)), like)
            for name in ("boxes", "centers", "strides")
        }
        return dataclasses.replace(self, **arrays)


def create_grid_anchors(
    grids: Sequence[tuple[int, int]],
    strides: Sequence[tuple[float, float]],
    shapes: Sequence[Array],
    *,
    offset: float,
    like: Array | None,
    tile_boxes: "TileBoxes | None" = None,
    nominal_strides: Sequence[tuple[float, float]] | None = None,
) -> Anchors:
    """Put each level's ``(A, 2)`` widths and heights at `offset` cells into each of its cells.

    Grids are ``(rows, columns)`` and strides ``(y, x)``. The anchors are computed on the device of
    `like`, from a row of cells and the shift of each row.
    """
    levels, count = [], 0
    for grid, stride, nominal, wh in zip(
        grids, strides, nominal_strides or strides, shapes, strict=True
    ):
        levels.append(Level(count, grid, len(wh), stride, None if nominal == stride else nominal))
        count = levels[-1].span.stop
    boxes, centers, anchor_strides = _expand_levels(
        tuple(levels), shapes, offset, like, tile_boxes or _tile_boxes, boxes_only=False
    )
    return Anchors(boxes, centers, anchor_strides, tuple(levels))


def create_level_boxes(level: Level, wh: Array, *, like: Array | None) -> Array:
    """Create only the ``(N, 4)`` boxes of one level, without centers or strides."""
    return _expand_levels((level,), [wh], 0.5, like, _tile_boxes, boxes_only=True)[0]


#: Gives the corners of a level's boxes, from the level, its ``(A, 2)`` shapes and the offset.
type TileBoxes = Callable[[Level, Array, float], TiledBlock]


@untraceable
def _expand_levels(
    levels: tuple[Level, ...],
    shapes: Sequence[Array],
    offset: float,
    like: Array | None,
    tile_boxes: TileBoxes,
    *,
    boxes_only: bool,
) -> list[Array]:
    packed_shapes = tuple([np.asarray(wh, np.float64).tobytes() for wh in shapes])
    tiling = _create_tiling(
        levels, packed_shapes, offset, get_host_dtype(like), tile_boxes, boxes_only
    )
    corners, *others = primitives.expand_tiling(tiling, tiling.table if like is None else like)
    return [get_namespace(corners).reshape(corners, (-1, 4)), *others]


@functools.lru_cache(64)
def _create_tiling(
    levels: tuple[Level, ...],
    packed_shapes: tuple[bytes, ...],
    offset: float,
    dtype: DType,
    tile_boxes: TileBoxes,
    boxes_only: bool,
) -> Tiling:
    if (count := levels[-1].span.stop) > MAX_ANCHORS:
        raise ValueError(f"the grids must hold at most {MAX_ANCHORS:,} anchors, got {count:,}")
    corners, centers, strides = [], [], []
    for level, packed in zip(levels, packed_shapes, strict=True):
        corners.append(tile_boxes(level, np.frombuffer(packed).reshape(-1, 2), offset))
        row, shifts = _tile_cells(level, offset)
        centers.append(TiledBlock(row.repeat(level.per_cell, axis=0), shifts))
        stride = level.nominal_stride or level.stride
        strides.append(TiledBlock(centers[-1].pattern * 0 + stride[::-1], shifts * 0))
    results = [corners] if boxes_only else [corners, centers, strides]
    return Tiling(
        tuple(
            tuple(TiledBlock(*(np.ascontiguousarray(x, dtype) for x in block)) for block in blocks)
            for blocks in results
        )
    )


def _tile_cells(level: Level, offset: float) -> TiledBlock:
    """Return the centers of one row of cells at y = 0, and the shift to each row."""
    (rows, columns), (y_stride, x_stride) = level.grid, level.stride
    row = (np.arange(columns) + offset)[:, None] * [x_stride, 0]
    return TiledBlock(row, (np.arange(rows) + offset)[:, None, None] * [0, y_stride])


def _tile_boxes(level: Level, wh: Array, offset: float) -> TiledBlock:
    row, shifts = _tile_cells(level, offset)
    return TiledBlock((row[:, None] + get_corner_offsets(wh)).reshape(-1, 2), shifts)


def get_corner_offsets(wh: Array) -> Array:
    """Return the ``(2 * A, 2)`` corners of ``(A, 2)`` shapes around the origin."""
    return np.stack(formulas.around(0, 0, *wh.T), axis=-1).reshape(-1, 2)


def get_host_dtype(like: Array | None) -> DType:
    """Return the NumPy dtype in which anchors `like` an array are made."""
    if like is not None and not is_array(like):
        raise TypeError(f"like must be an array, got {like!r:.60}")
    return (
        np.float64 if like is not None and like.dtype == get_namespace(like).float64 else np.float32
    )


def _move_array(x: Array, like: Array | None) -> Array:
    """Move a new NumPy array to the library and device of `like`, sharing memory if it can."""
    return x if like is None else get_namespace(like).asarray(x, device=get_device(like))


def get_anchor_boxes(anchors: Anchors | Array) -> Array:
    """Return the boxes of `Anchors`, or a plain array as it is."""
    return anchors.boxes if isinstance(anchors, Anchors) else anchors


def get_anchor_grid(anchors: Anchors | Array) -> Anchors | None:
    """Return `Anchors` as they are, and None for a plain array."""
    return anchors if isinstance(anchors, Anchors) else None
