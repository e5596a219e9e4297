"""Anchors of several sizes and ratios on each level of a feature pyramid."""

import functools
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from anchorcore import _checks as check
from anchorcore.anchors.grid import Anchors, create_grid_anchors
from anchorcore.anchors.levels import (
    Grids,
    Numbers,
    Size,
    Strides,
    compute_level_grids,
    parse_level_list,
    parse_level_ratios,
    parse_level_strides,
    parse_positive_numbers,
)
from anchorcore_backends.arrays import Array

type Convention = Literal["torchvision", "mmdet", "detectron2"]

_PRESET_SIZES = (32, 64, 128, 256, 512)
_PRESET_RATIOS = (0.5, 1.0, 2.0)


def pyramid(
    image_size: Size,
    *,
    sizes: Sequence[float | Sequence[float]],
    ratios: Sequence[float] | Sequence[Sequence[float]],
    convention: Convention,
    strides: Strides | None = None,
    grids: Grids | None = None,
    offset: float = 0.0,
    like: Array | None = None,
) -> Anchors:
    """Put every size, at every ratio, in each cell of each feature map.

    Args:
        image_size: ``(height, width)`` of the network's input, padding included.
        sizes: For each level, one or more square roots of the anchors' areas, in pixels.
        ratios: Height over width. One list for all levels, or a list for each.
        convention: Whose numbers to give. ``"mmdet"``: in a cell, the size changes fastest.
            ``"detectron2"``: the ratio does. ``"torchvision"``: ordered as mmdet, with half sides
            rounded to whole pixels and cells ``image_size // grid`` apart, whatever the stride.
        strides: For each level one number, or ``(y, x)``. With `grids`, torchvision needs none.
        grids: Each feature map's ``(rows, columns)``. By default ``ceil(image_size / stride)``.
        offset: Where in its cell an anchor's center lies. All three libraries default to 0, the
            top left corner; 0.5 is the center.
        like: An array whose library and device the result takes.

    Examples:
        >>> ac.anchors.pyramid(
        ...     (8, 16), sizes=[4], ratios=[1, 4], strides=[8], convention="mmdet"
        ... ).boxes
        array([[-2., -2.,  2.,  2.],
               [-1., -4.,  1.,  4.],
               [ 6., -2., 10.,  2.],
               [ 7., -4.,  9.,  4.]], dtype=float32)
    """
    compute_shapes = check.get_option("convention", convention, _SHAPE_FUNCTIONS)
    height, width = check.validate_size("image_size", image_size)
    stride_pairs = None if strides is None else parse_level_strides(strides)
    grid_sizes = compute_level_grids((height, width), stride_pairs, grids)
    if convention == "torchvision":
        stride_pairs = compute_torchvision_spacing((height, width), grid_sizes)
    elif stride_pairs is None:
        raise TypeError(f"strides are required for convention={convention!r}, got only grids")
    level_sizes = [
        parse_positive_numbers("sizes", entry)
        for entry in parse_level_list("sizes", sizes, len(grid_sizes))
    ]
    shapes = list(map(compute_shapes, level_sizes, parse_level_ratios(ratios, len(grid_sizes))))
    return create_grid_anchors(
        grid_sizes,
        stride_pairs,
        shapes,
        offset=check.validate_number("offset", offset, 0, 1),
        like=like,
    )


def compute_torchvision_spacing(
    image_size: tuple[float, float], grids: Sequence[tuple[int, int]]
) -> list[tuple[float, float]]:
    """Return each level's ``(y, x)`` distance between cells, as torchvision rounds it."""
    spacing = [(image_size[0] // rows, image_size[1] // columns) for rows, columns in grids]
    if min(map(min, spacing)) == 0:
        raise ValueError(f"grids must be no larger than image_size, {image_size}, got {grids}")
    return spacing


def _compute_size_major_shapes(sizes: Numbers, ratios: Numbers) -> Array:
    return [(size / ratio**0.5, size * ratio**0.5) for size in sizes for ratio in ratios]


def _compute_ratio_major_shapes(sizes: Numbers, ratios: Numbers) -> Array:
    return [(size / ratio**0.5, size * ratio**0.5) for ratio in ratios for size in sizes]


@functools.lru_cache(64)
def _compute_rounded_shapes(sizes: Numbers, ratios: Numbers) -> Array:
    # In float32 and by the reciprocal, so that ties round in the same direction as in torchvision.
    roots = np.sqrt(np.array(ratios, np.float32))
    wh = np.array([1 / roots, roots]).T[:, None] * np.array(sizes, np.float32)[:, None]
    return 2 * np.rint(wh.reshape(-1, 2) / 2)


_SHAPE_FUNCTIONS: dict[str, Callable[[Numbers, Numbers], Array]] = {
    "torchvision": _compute_rounded_shapes,
    "mmdet": _compute_ratio_major_shapes,
    "detectron2": _compute_size_major_shapes,
}


def faster_rcnn(
    image_size: Size,
    *,
    convention: Convention,
    grids: Grids | None = None,
    like: Array | None = None,
) -> Anchors:
    """Make the anchors of Faster R-CNN with a feature pyramid. Arguments are as in `pyramid`.

    Strides 4 to 64 carry sizes 32 to 512, each at the ratios 0.5, 1 and 2.

    Examples:
        >>> len(ac.anchors.faster_rcnn((800, 1344), convention="detectron2"))
        268569
    """
    return pyramid(
        image_size,
        sizes=_PRESET_SIZES,
        ratios=_PRESET_RATIOS,
        convention=convention,
        strides=(4, 8, 16, 32, 64),
        grids=grids,
        like=like,
    )


def retinanet(
    image_size: Size,
    *,
    convention: Convention,
    grids: Grids | None = None,
    like: Array | None = None,
) -> Anchors:
    """Make the anchors of RetinaNet. Arguments are as in `pyramid`.

    Strides 8 to 128 carry sizes 32 to 512 and the two thirds of an octave above each, at the
    ratios 0.5, 1 and 2. torchvision truncates the sizes to integers.

    Examples:
        >>> anchors = ac.anchors.retinanet((800, 1344), convention="torchvision")
        >>> len(anchors), anchors.boxes[0]
        (201600, array([-23., -11.,  23.,  11.], dtype=float32))
    """
    cast_size = int if convention == "torchvision" else float
    return pyramid(
        image_size,
        sizes=[
            [cast_size(size * 2 ** (third / 3)) for third in range(3)] for size in _PRESET_SIZES
        ],
        ratios=_PRESET_RATIOS,
        convention=convention,
        strides=(8, 16, 32, 64, 128),
        grids=grids,
        like=like,
    )
