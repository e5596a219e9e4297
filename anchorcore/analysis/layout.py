"""Any detector's anchors as boxes on the host, each with its level and shape."""

import dataclasses
from typing import Self

import numpy as np

from anchorcore import _checks as check
from anchorcore import formulas
from anchorcore.anchors.grid import Anchors, Level
from anchorcore.yolo.anchor_set import AnchorSet
from anchorcore_backends import primitives
from anchorcore_backends.arrays import Array, as_floats, to_numpy

_CHUNK_SIZE = 8192


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    """N anchors that repeat S shapes. A shape that lies on two levels counts twice.

    Attributes:
        given: The original argument, which YOLO's assigners take.
        on_host: As NumPy `Anchors` or, from a plain array, boxes.
        input_size: The ``(height, width)`` that they cover.
        boxes: ``(N, 4)`` corners.
        levels: The feature maps, of which a plain array has none.
        shape_of: ``(N,)``: each anchor's shape.
        wh: ``(S, 2)``: each shape's width and height.
        level_of: ``(S,)``: each shape's level, which is 0 for a plain array.
    """

    given: AnchorSet | Anchors | Array
    on_host: Anchors | Array
    input_size: tuple[float, float]
    boxes: Array
    levels: tuple[Level, ...]
    shape_of: Array
    wh: Array
    level_of: Array

    @classmethod
    def from_anchors(
        cls, anchors: AnchorSet | Anchors | Array, input_size: tuple[float, float]
    ) -> Self:
        """Describe `anchors` on an input of ``(height, width)``."""
        if isinstance(anchors, AnchorSet):
            grid = anchors.on_image(input_size)
        elif isinstance(anchors, Anchors):
            grid = anchors.to(None)
            _check_extent(grid.levels[0], input_size)
        else:
            return cls._from_boxes(as_floats(anchors=anchors)[0], input_size)
        per_cell = [level.per_cell for level in grid.levels]
        level_of = np.repeat(np.arange(len(per_cell)), per_cell)
        cells = [np.flatnonzero(level_of == index) for index in range(len(per_cell))]
        shape_of = np.concatenate(
            [
                np.tile(cell, np.prod(level.grid))
                for cell, level in zip(cells, grid.levels, strict=True)
            ]
        )
        # The largest of a shape's copies, in case some were clipped or masked.
        wh = [
            np.fmax.reduce(_compute_sides(_reshape_to_grid(grid.boxes, level)), (0, 1))
            for level in grid.levels
        ]
        shapes = shape_of, np.concatenate(wh), level_of
        return cls(anchors, grid, input_size, grid.boxes, grid.levels, *shapes)

    @classmethod
    def _from_boxes(cls, boxes: Array, input_size: tuple[float, float]) -> Self:
        boxes = to_numpy(check.validate_unbatched_rows("anchors", boxes)).astype(np.float32)
        if not len(boxes):
            raise ValueError("anchors must have at least one box, got none")
        # Corners are rounded, so the sides of one shape differ in the last bits.
        fraction, exponent = np.frexp(np.maximum(np.nan_to_num(_compute_sides(boxes), posinf=0), 0))
        sides = np.ldexp(np.round(fraction * 1024) / 1024, exponent)
        wh, shape_of = np.unique(sides, axis=0, return_inverse=True)
        return cls(boxes, boxes, input_size, boxes, (), shape_of, wh, np.zeros(len(wh), np.int64))

    @property
    def num_levels(self) -> int:
        """A plain array counts as one level."""
        return len(self.levels) or 1

    def map_indices(self, other: "Layout") -> Array:
        """Return each anchor's index in `other`, which has the same shapes on larger grids."""
        indices = []
        for level, larger in zip(self.levels, other.levels, strict=True):
            rows, columns = level.grid
            grid = np.arange(larger.span.start, larger.span.stop).reshape(*larger.grid, -1)
            indices.append(grid[:rows, :columns].ravel())
        return np.concatenate(indices)

    def compute_best_iou(self, objects: Array) -> Array:
        """Return the largest IoU that each of ``(K, 4)`` objects has with any anchor."""
        grids = [_reshape_to_grid(self.boxes, level) for level in self.levels]
        if not grids or not all(map(_is_regular, grids)):
            return primitives.find_top_k(formulas.iou, self.boxes, objects, k=1).values[:, 0]
        best = np.zeros(len(objects), np.float32)
        for start in range(0, len(objects), _CHUNK_SIZE):
            chunk = slice(start, start + _CHUNK_SIZE)
            x, y = formulas.center(tuple(np.nan_to_num(objects[chunk], posinf=0, neginf=0).T))
            for grid in grids:  # of all copies of a shape, the nearest overlaps most
                xs, ys = formulas.center(tuple(np.moveaxis(grid[:, :, 0], -1, 0)))
                cells = grid[_find_nearest(ys[:, 0], y), _find_nearest(xs[0], x)]
                ious = primitives.map_rows(formulas.iou, cells, objects[chunk, None])
                best[chunk] = np.fmax(best[chunk], ious.max(axis=1))
        return best


def _check_extent(level: Level, input_size: tuple[float, float]) -> None:
    """Reject anchors that were made for a smaller input. Grids and strides may be rounded down."""
    extent = np.multiply(level.grid, level.stride)
    if (extent + level.stride + level.grid < input_size).any():
        covered, expected = (f"{height:g} x {width:g}" for height, width in (extent, input_size))
        raise ValueError(f"anchors must cover input_size, {expected}, got a grid of {covered}")


def _reshape_to_grid(boxes: Array, level: Level) -> Array:
    return boxes[level.span].reshape(*level.grid, level.per_cell, 4)


@np.errstate(invalid="ignore")
def _compute_sides(boxes: Array) -> Array:
    return boxes[..., 2:] - boxes[..., :2]


def _is_regular(grid: Array) -> bool:
    """Return whether all cells of ``(rows, columns, A, 4)`` hold the same shapes."""
    return bool(np.allclose(_compute_sides(grid), _compute_sides(grid[0, 0]), rtol=1e-3, atol=0))


def _find_nearest(ascending: Array, values: Array) -> Array:
    return np.searchsorted((ascending[:-1] + ascending[1:]) / 2, values)
