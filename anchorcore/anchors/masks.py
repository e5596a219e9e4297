"""Which anchors belong to an image, and which to the padding of its batch."""

from collections.abc import Sequence

from anchorcore.anchors.grid import Anchors, Level
from anchorcore.boxes import ImageSize, as_image_sizes
from anchorcore_backends.arrays import Array, arange, get_namespace
from anchorcore_backends.dispatch import composite


def valid_mask(anchors: Anchors, image_size: ImageSize) -> Array:
    """Mark the anchors whose cell begins inside an image padded at its right and bottom.

    Args:
        anchors: Made for the padded size.
        image_size: ``(height, width)`` before padding, or ``(B, 2)`` with a row for each image.

    Returns:
        ``(N,)`` or ``(B, N)`` booleans, which are mmdet's valid flags.

    Examples:
        >>> ac.anchors.valid_mask(ac.anchors.points((8, 24), [8]), [(8, 24), (8, 9)])
        array([[ True,  True,  True],
               [ True,  True, False]])
    """
    if not isinstance(anchors, Anchors):
        raise TypeError(f"anchors must be Anchors, with their levels, got {type(anchors).__name__}")
    return _find_valid_cells(as_image_sizes(image_size, anchors.boxes), levels=anchors.levels)


@composite
def _find_valid_cells(sizes: Array, *, levels: Sequence[Level]) -> Array:
    xp, batch, level_masks = get_namespace(sizes), sizes.shape[:-1], []
    for level in levels:
        rows, columns = (
            arange(count, sizes, sizes.dtype) * stride < sizes[..., axis, None]
            for axis, (count, stride) in enumerate(zip(level.grid, level.stride, strict=True))
        )
        row = xp.repeat(columns, level.per_cell, axis=-1)
        inside = rows[..., :, None] & row[..., None, :]
        level_masks.append(xp.reshape(inside, (*batch, level.span.stop - level.start)))
    return xp.concat(level_masks, axis=-1)
