"""The boxes around masks."""

import numpy as np

from anchorcore_backends.arrays import (
    Array,
    arange,
    as_floats,
    as_mask,
    full,
    get_namespace,
    is_array,
)
from anchorcore_backends.dispatch import composite

_STRIP_HEIGHT = 32  # rows of a mask


def boxes_from_masks(masks: Array) -> Array:
    """Return the ``(..., 4)`` float32 boxes around ``(..., H, W)`` masks.

    A pixel is a unit square, so a mask of one pixel has area 1. An empty mask gives zeros.

    Examples:
        >>> ac.boxes_from_masks([[0, 0, 0], [0, 1, 1]])
        array([1., 1., 3., 2.], dtype=float32)
    """
    masks = as_mask("masks", masks, masks if is_array(masks) else as_floats(masks=masks)[0])
    if masks.ndim < 2:
        raise ValueError(f"masks must have shape (..., H, W), got {tuple(masks.shape)}")
    return _enclose_pixels(masks)


@composite
def _enclose_pixels(masks: Array) -> Array:
    xp = get_namespace(masks)
    if 0 in masks.shape:
        return full((*masks.shape[:-2], 4), 0, masks, xp.float32)

    def find_extent(filled: Array) -> tuple[Array, Array]:
        positions = arange(filled.shape[-1], filled, xp.float32)
        end = xp.max(xp.where(filled, positions + 1, 0.0), axis=-1)
        return xp.min(xp.where(filled, positions, end[..., None]), axis=-1), end

    (x1, x2), (y1, y2) = map(find_extent, _project_masks(masks))
    return xp.stack([x1, y1, x2, y2], axis=-1)


def _project_masks(masks: Array) -> tuple[Array, Array]:
    """Tell which columns, and which rows, of each mask hold a pixel."""
    xp, (*batch, height, width) = get_namespace(masks), masks.shape
    if xp is not np or height < 8 * _STRIP_HEIGHT or not masks.flags.c_contiguous:
        return xp.any(masks, axis=-2), xp.any(masks, axis=-1)
    # Most of a large mask is empty, and long strips are ruled out at the speed of memory.
    masks, starts = masks.reshape(-1, height, width), np.arange(0, height, _STRIP_HEIGHT) * width
    columns, rows = np.zeros((len(masks), width), bool), np.zeros((len(masks), height), bool)
    for mask, mask_columns, mask_rows in zip(masks, columns, rows, strict=True):
        if strips := np.logical_or.reduceat(mask.ravel(), starts).nonzero()[0].tolist():
            band = slice(strips[0] * _STRIP_HEIGHT, (strips[-1] + 1) * _STRIP_HEIGHT)
            np.logical_or.reduce(mask[band], axis=0, out=mask_columns)
            np.logical_or.reduce(mask[band], axis=1, out=mask_rows[band])
    return columns.reshape(*batch, width), rows.reshape(*batch, height)
