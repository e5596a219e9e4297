"""The anchors of "Dive into Deep Learning": a few shapes at every pixel."""

from collections.abc import Sequence

import numpy as np

from anchorcore import _checks as check
from anchorcore.anchors.grid import Anchors, create_grid_anchors
from anchorcore.anchors.levels import Size, parse_grid, parse_positive_numbers
from anchorcore_backends.arrays import Array


def per_pixel(
    image_size: Size,
    *,
    sizes: float | Sequence[float],
    ratios: float | Sequence[float],
    grid: int | Sequence[int] | None = None,
    like: Array | None = None,
) -> Anchors:
    """Center on every pixel each size at the first ratio, then the first size at each other ratio.

    Args:
        image_size: ``(height, width)``.
        sizes: Square roots of the anchors' areas, as fractions of the image's *height*.
        ratios: *Width over height*, as in the book; `pyramid` takes height over width.
        grid: ``(rows, columns)`` of a coarser map whose cells replace the pixels.
        like: An array whose library and device the result takes.

    Examples:
        >>> ac.anchors.per_pixel((8, 8), sizes=[0.5, 0.25], ratios=[1, 4], grid=1).boxes
        array([[2., 2., 6., 6.],
               [3., 3., 5., 5.],
               [0., 3., 8., 5.]], dtype=float32)
    """
    height, width = check.validate_size("image_size", image_size)
    rows, columns = (
        parse_grid("image_size", image_size) if grid is None else parse_grid("grid", grid)
    )
    stride, wh = (height / rows, width / columns), compute_pixel_shapes(sizes, ratios) * height
    return create_grid_anchors([(rows, columns)], [stride], [wh], offset=0.5, like=like)


def compute_pixel_shapes(sizes: float | Sequence[float], ratios: float | Sequence[float]) -> Array:
    """Return one pixel's ``(A, 2)`` widths and heights, in image heights."""
    sides, roots = (
        parse_positive_numbers("sizes", sizes),
        np.sqrt(parse_positive_numbers("ratios", ratios)),
    )
    pairs = [(side, roots[0]) for side in sides] + [(sides[0], root) for root in roots[1:]]
    return np.array([(side * root, side / root) for side, root in pairs])
