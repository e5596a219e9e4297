"""YOLO's anchors: a few shapes, distributed among the levels of a head."""

import math
from collections.abc import Sequence
from typing import Self

import numpy as np

from anchorcore import _checks as check
from anchorcore import formulas
from anchorcore.anchors.grid import Anchors, create_grid_anchors
from anchorcore.anchors.levels import (
    Size,
    Strides,
    compute_level_grids,
    parse_level_list,
    parse_level_strides,
)
from anchorcore_backends.arrays import Array, as_floats, get_cached_constant, to_numpy
from anchorcore_backends.compiler.formula import Namespace, Row, all_finite
from anchorcore_backends.primitives import map_rows

#: The ``(rows, columns)`` of each level.
type Grids = tuple[tuple[int, int], ...]
#: The ``(y, x)`` stride of each level.
type Steps = tuple[tuple[float, float], ...]


class AnchorSet:
    """The anchor shapes of a YOLO model, and the level that each belongs to.

    It lives on the host and serves arrays of any library. Equal sets compare equal.

    Args:
        wh: ``(n, 2)`` widths and heights in input pixels, or ``(levels, A, 2)`` already grouped.
        strides: For each level, in the order of the model's heads, one number or ``(y, x)``.
        masks: For each level, the rows of `wh` that it predicts. They are obeyed as given, and may
            repeat or leave out rows. Without them each level gets an equal number by area in
            pixels, the smallest anchors on the smallest stride.

    Attributes:
        wh: ``(n, 2)``, a read-only NumPy array in the order given.
        pairs: The same as tuples of Python numbers.
        strides: For each level one number or, where the axes differ, ``(y, x)``.
        steps: For each level ``(y, x)``, always.
        masks: For each level a tuple of rows of `wh`.

    Examples:
        >>> anchors = ac.yolo.AnchorSet([[30, 30], [20, 20], [40, 40]], strides=[32, 16, 8])
        >>> anchors.masks
        ((2,), (0,), (1,))
        >>> anchors.in_cells[0]
        array([[1.25, 1.25]])
    """

    def __init__(
        self, wh: Array, *, strides: Strides, masks: Sequence[Sequence[int]] | None = None
    ) -> None:
        self.steps = tuple(parse_level_strides(strides))
        self.strides = tuple(
            _simplify_number(y) if y == x else (_simplify_number(y), _simplify_number(x))
            for y, x in self.steps
        )
        shapes = np.array(to_numpy(as_floats(wh=wh)[0]), np.float64)
        if shapes.ndim == 3 and masks is None and shapes.shape[::2] == (len(self.steps), 2):
            anchor_count = shapes.shape[1]
            masks = [
                range(level * anchor_count, (level + 1) * anchor_count)
                for level in range(len(shapes))
            ]
            shapes = shapes.reshape(-1, 2)
        if shapes.ndim != 2 or shapes.shape[1] != 2 or not len(shapes):
            raise ValueError(
                f"wh must have shape (n, 2), or ({len(self.steps)}, A, 2) without masks, and at "
                f"least one anchor, got {shapes.shape}"
            )
        if not np.all(usable := (shapes > 0) & (shapes < math.inf)):
            raise ValueError(f"wh must be positive and finite, got {shapes[~usable][0]}")
        shapes.flags.writeable = False
        self.wh: Array = shapes
        self.pairs = tuple(map(tuple, shapes.tolist()))  # numbers, which tracers can read
        self.masks = self._distribute_by_area() if masks is None else self._validate_masks(masks)

    def _distribute_by_area(self) -> tuple[tuple[int, ...], ...]:
        if len(self.wh) % len(self.steps):
            raise ValueError(
                f"wh must divide evenly among {len(self.steps)} strides unless masks are given, "
                f"got {len(self.wh)} anchors"
            )
        groups = np.argsort(self.wh.prod(axis=1), kind="stable").reshape(len(self.steps), -1)
        ranks = np.argsort(np.argsort(np.prod(self.steps, axis=1), kind="stable"))
        return tuple(map(tuple, groups[ranks].tolist()))

    def _validate_masks(self, masks: Sequence[Sequence[int]]) -> tuple[tuple[int, ...], ...]:
        masks = parse_level_list("masks", masks)
        if len(masks) != len(self.steps) or not all(np.ndim(m) == 1 and len(m) for m in masks):
            raise ValueError(
                f"masks must be {len(self.steps)} lists of anchor numbers, one per stride and none "
                f"empty, got {masks!r:.80}"
            )
        rows = tuple(tuple(check.validate_count("masks", row) for row in mask) for mask in masks)
        if (last := max(map(max, rows))) >= len(self.wh):
            raise ValueError(f"masks must be rows of wh, from 0 to {len(self.wh) - 1}, got {last}")
        return rows

    def __repr__(self) -> str:
        wh = [[_simplify_number(side) for side in row] for row in self.pairs]
        return f"AnchorSet({wh}, strides={self.strides}, masks={self.masks})"

    def _get_key(self) -> tuple[object, ...]:
        return self.pairs, self.steps, self.masks

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AnchorSet) and self._get_key() == other._get_key()

    def __hash__(self) -> int:
        return hash(self._get_key())

    @property
    def in_pixels(self) -> list[Array]:
        """For each level, its ``(A, 2)`` widths and heights."""
        return [self.wh[list(mask)] for mask in self.masks]

    @property
    def in_cells(self) -> list[Array]:
        """For each level, its ``(A, 2)`` widths and heights in cells of its feature map."""
        return [wh / step[::-1] for wh, step in zip(self.in_pixels, self.steps, strict=True)]

    def rescaled(self, *, old_size: Size, new_size: Size) -> Self:
        """Stretch the anchors as an image is stretched. Strides and masks stay.

        Examples:
            >>> anchors = ac.yolo.AnchorSet([[26, 52]], strides=[32])
            >>> anchors.rescaled(old_size=416, new_size=(320, 640)).wh
            array([[40., 40.]])
        """
        old, new = (
            check.validate_size("old_size", old_size),
            check.validate_size("new_size", new_size),
        )
        return type(self)(self.wh * new[::-1] / old[::-1], strides=self.steps, masks=self.masks)

    def grids(self, image_size: Size) -> Grids:
        """Return the ``(rows, columns)`` of each level: ``ceil(size / stride)``."""
        return tuple(
            compute_level_grids(check.validate_size("image_size", image_size), self.steps, None)
        )

    def on_image(self, image_size: Size, *, like: Array | None = None) -> Anchors:
        """Put each level's anchors at the center of each of its cells.

        Returns:
            `Anchors` ordered by level, row, column, then shape, in the library of `like`.
        """
        return create_grid_anchors(
            self.grids(image_size), self.steps, self.in_pixels, offset=0.5, like=like
        )

    def cells(self, boxes: Array, image_size: Size) -> Array:
        """Find the cell that holds the center of each of ``(..., 4)`` boxes, on every level.

        Returns:
            ``(..., levels, 2)`` integers ``(row, column)``. A center outside the image gets the
            nearest cell, and a box that is not finite gets -1.

        Examples:
            >>> anchors = ac.yolo.AnchorSet([[9, 9], [30, 30]], strides=[8, 32])
            >>> anchors.cells([42, 74, 113, 289], 512)
            array([[22,  9],
                   [ 5,  2]])
        """
        boxes = check.validate_rows("boxes", as_floats(boxes=boxes)[0])
        levels = np.concatenate([self.steps, self.grids(image_size)], axis=1)
        return map_rows(_compute_cell, boxes[..., None, :], get_cached_constant(levels, boxes))


def compute_center_cell(xp: Namespace, box: Row, level: Row) -> Row:
    """Return a box's center in cells, then its cell or the nearest one, as ``x, y, column, row``.

    A `level` starts with its ``(y, x)`` stride and its ``(rows, columns)``. NaN is in cell 0.
    """
    (x, y), (step_y, step_x, rows, columns) = formulas.center(box), level[:4]
    x, y = x / step_x, y / step_y
    ends = (x, columns - 1), (y, rows - 1)
    return (
        x,
        y,
        *(
            xp.where(position > 0, xp.minimum(xp.floor(position), last), 0.0)
            for position, last in ends
        ),
    )


def _compute_cell(xp: Namespace, box: Row, level: Row) -> Row:
    *_, column, row = compute_center_cell(xp, box, level)
    return tuple(xp.where(all_finite(xp, box), xp.astype(x, xp.int64), -1) for x in (row, column))


def _simplify_number(number: float) -> float:
    return int(number) if number.is_integer() else number
