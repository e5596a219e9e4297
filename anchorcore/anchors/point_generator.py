"""The points of anchor-free heads."""

from anchorcore import _checks as check
from anchorcore.anchors.grid import Anchors, create_grid_anchors
from anchorcore.anchors.levels import Grids, Size, Strides, compute_level_grids, parse_level_strides
from anchorcore_backends.arrays import Array


def points(
    image_size: Size,
    strides: Strides,
    *,
    grids: Grids | None = None,
    offset: float = 0.5,
    like: Array | None = None,
) -> Anchors:
    """Make one point per feature-map cell, for anchor-free heads.

    Args:
        image_size: ``(height, width)``. A level has ``ceil(size / stride)`` cells along each axis.
        strides: For each level one number, or ``(y, x)``.
        grids: Each feature map's ``(rows, columns)``, if the network rounds in another way.
        offset: Where in its cell a point lies: 0.5 is the center, 0 the top left corner.
        like: An array whose library and device the result takes.

    Returns:
        `Anchors` whose ``centers`` are the points, with a box of one stride around each.

    Examples:
        >>> ac.anchors.points((16, 32), [16]).centers
        array([[ 8.,  8.],
               [24.,  8.]], dtype=float32)
    """
    stride_pairs = parse_level_strides(strides)
    grids = compute_level_grids(check.validate_size("image_size", image_size), stride_pairs, grids)
    shapes = [[(x, y)] for y, x in stride_pairs]
    return create_grid_anchors(
        grids, stride_pairs, shapes, offset=check.validate_number("offset", offset, 0, 1), like=like
    )
