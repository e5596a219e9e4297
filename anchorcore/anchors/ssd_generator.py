"""The anchors of SSD, which its paper calls default boxes."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from anchorcore import _checks as check
from anchorcore.anchors.grid import (
    Anchors,
    Level,
    create_grid_anchors,
    get_corner_offsets,
    get_host_dtype,
)
from anchorcore.anchors.levels import (
    Grids,
    Numbers,
    Size,
    Strides,
    compute_level_grids,
    parse_level_ratios,
    parse_level_strides,
    parse_positive_numbers,
)
from anchorcore_backends.arrays import Array, DType
from anchorcore_backends.results import TiledBlock

_SSD300_RATIOS = ((2,), (2, 3), (2, 3), (2, 3), (2,), (2,))
_SSD300_STRIDES = (8, 16, 32, 64, 100, 300)


def ssd(
    image_size: Size,
    *,
    convention: Literal["torchvision", "mmdet"],
    scales: Sequence[float] = (0.07, 0.15, 0.33, 0.51, 0.69, 0.87, 1.05),
    ratios: Sequence[float] | Sequence[Sequence[float]] = _SSD300_RATIOS,
    strides: Strides | None = _SSD300_STRIDES,
    grids: Grids | None = None,
    clip: bool | None = None,
    like: Array | None = None,
) -> Anchors:
    """Make the anchors of SSD. The defaults are those of SSD300 on COCO.

    The center of each cell has a square of its level's scale, a square halfway (geometrically) to
    the next scale, and then a wide and a tall box for each ratio.

    Args:
        image_size: ``(height, width)`` of the network's input.
        convention: ``"torchvision"``: scales are fractions of the width along x and of the height
            along y. ``"mmdet"``: they are fractions of the shorter side, truncated to integers.
        scales: One for each level, and one more.
        ratios: Long side over short side. One list for all levels, or a list for each.
        strides: For each level one number, or ``(y, x)``. None spreads `grids` evenly over the
            image, as torchvision's SSDlite does. The default requires an `image_size` of 300.
        grids: Each feature map's ``(rows, columns)``. By default ``ceil(image_size / stride)``.
        clip: Limit widths and heights, but not corners, to the image's. By default torchvision
            does and mmdet does not.
        like: An array whose library and device the result takes.

    Examples:
        >>> anchors = ac.anchors.ssd(300, convention="mmdet")
        >>> len(anchors), anchors.boxes[0]
        (8732, array([-6.5, -6.5, 14.5, 14.5], dtype=float32))
    """
    is_normalized = check.get_option(
        "convention", convention, {"torchvision": True, "mmdet": False}
    )
    height, width = check.validate_size("image_size", image_size)
    if strides is _SSD300_STRIDES and (height, width) != (300, 300):
        raise ValueError(
            f"image_size must be 300 for the default strides, got {image_size}: "
            "pass the network's strides, or its grids with strides=None"
        )
    stride_pairs = None if strides is None else parse_level_strides(strides)
    grid_sizes = compute_level_grids((height, width), stride_pairs, grids)
    stride_pairs = stride_pairs or [
        (height / rows, width / columns) for rows, columns in grid_sizes
    ]
    sides = parse_positive_numbers("scales", scales)
    if len(sides) != len(grid_sizes) + 1:
        expected = f"{len(grid_sizes) + 1} entries, one per level and one more"
        raise ValueError(f"scales must have {expected}, got {len(sides)}")

    if not is_normalized:  # 0.69 * 300 is slightly below 207
        sides = tuple(math.floor(scale * min(height, width) + 1e-6) for scale in sides)
    shapes = [
        np.array(_compute_cell_shapes(*level))
        for level in zip(
            sides, sides[1:], parse_level_ratios(ratios, len(grid_sizes), 0), strict=False
        )
    ]
    if is_normalized if clip is None else clip:
        shapes = [np.minimum(wh, 1 if is_normalized else (width, height)) for wh in shapes]
    tile_boxes = _NormalizedTiler(height, width, get_host_dtype(like)) if is_normalized else None
    return create_grid_anchors(
        grid_sizes, stride_pairs, shapes, offset=0.5, like=like, tile_boxes=tile_boxes
    )


@dataclasses.dataclass(frozen=True)
class _NormalizedTiler:
    """Computes boxes in fractions of the image, then scales them, rounding as torchvision does.

    Equal anchors around a small object tie except for this rounding, so it decides the assignment.
    """

    height: float
    width: float
    dtype: DType

    def __call__(self, level: Level, wh: Array, offset: float) -> TiledBlock:
        dtype, offsets, coordinates = self.dtype, get_corner_offsets(wh).astype(self.dtype), []
        axes = zip((1, 0), level.grid, (self.height, self.width), level.stride, strict=True)
        for axis, count, length, stride in axes:
            centers = (np.arange(count, dtype=dtype) + offset) / dtype(length / stride)
            coordinates.append(np.zeros((count, len(offsets), 2), dtype))
            coordinates[-1][..., axis] = (centers[:, None] + offsets[:, axis]) * dtype(length)
        along_y, along_x = coordinates
        return TiledBlock(along_x.reshape(-1, 2), along_y)


def _compute_cell_shapes(
    side: float, next_side: float, ratios: Numbers
) -> list[tuple[float, float]]:
    mean_side = math.sqrt(side * next_side)
    shapes = [(side, side), (mean_side, mean_side)]
    for root in map(math.sqrt, ratios):
        shapes += [(side * root, side / root), (side / root, side * root)]
    return shapes
