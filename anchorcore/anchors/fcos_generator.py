"""The points of FCOS."""

from anchorcore import _checks as check
from anchorcore.anchors.grid import Anchors, create_grid_anchors
from anchorcore.anchors.levels import Grids, Size, compute_level_grids, parse_level_strides
from anchorcore.anchors.pyramid_generator import Convention, compute_torchvision_spacing
from anchorcore_backends.arrays import Array

_STRIDES = (8, 16, 32, 64, 128)
_OFFSETS = {"torchvision": 0.0, "mmdet": 0.5, "detectron2": 0.5}


def fcos(
    image_size: Size,
    *,
    convention: Convention,
    grids: Grids | None = None,
    like: Array | None = None,
) -> Anchors:
    """Make the points of FCOS at strides 8 to 128, with a box of one stride around each.

    Args:
        image_size: ``(height, width)`` of the network's input, padding included.
        convention: ``"mmdet"`` and ``"detectron2"``: the centers of cells one stride apart.
            ``"torchvision"``: the corners of cells ``image_size // grid`` apart. Its ``strides``
            stay 8 to 128, for the assigner and the coder, as `Level.nominal_stride` records.
        grids: The five feature maps' ``(rows, columns)``. By default ``ceil(image_size / stride)``.
        like: An array whose library and device the result takes.

    Examples:
        >>> points = ac.anchors.fcos((800, 1216), convention="torchvision")
        >>> points.centers[-1], points.strides[-1]
        (array([1089.,  684.], dtype=float32), array([128., 128.], dtype=float32))
    """
    offset = check.get_option("convention", convention, _OFFSETS)
    size, strides = check.validate_size("image_size", image_size), parse_level_strides(_STRIDES)
    grids = compute_level_grids(size, strides, grids)
    spacing = compute_torchvision_spacing(size, grids) if convention == "torchvision" else strides
    shapes = [[(x, y)] for y, x in strides]
    return create_grid_anchors(
        grids, spacing, shapes, offset=offset, like=like, nominal_strides=strides
    )
