"""Single boxes: formats, area, validity, and their position in an image."""

import math
import numbers
from collections.abc import Sequence
from typing import Literal

import numpy as np

from anchorcore import _checks as check
from anchorcore import formulas
from anchorcore_backends.arrays import (
    Array,
    as_floats,
    as_floats_like,
    full,
    get_namespace,
    is_array,
    to_numpy,
    unwrap_boxes,
)
from anchorcore_backends.compiler.formula import Column, Formula, Namespace, Row, all_finite
from anchorcore_backends.dispatch import can_read_values
from anchorcore_backends.primitives import map_rows

type Format = Literal["xyxy", "xywh", "cxcywh", "yxyx"]

#: ``(height, width)``, one number for a square, or ``(..., 2)`` with a row for each image.
type ImageSize = float | Sequence[float] | Array

# Each format's conversion to corners, and from corners.
FORMATS: dict[str, tuple[Formula, Formula]] = {
    "xyxy": (lambda *box: box,) * 2,
    "yxyx": (lambda a, b, c, d: (b, a, d, c),) * 2,
    "xywh": (
        lambda x, y, w, h: (x, y, x + w, y + h),
        lambda x1, y1, x2, y2: (x1, y1, x2 - x1, y2 - y1),
    ),
    "cxcywh": (formulas.around, lambda *box: formulas.center_and_size(box)),
}


def convert(boxes: Array, src: Format, dst: Format) -> Array:
    """Convert ``(..., 4)`` boxes between ``"xyxy"``, ``"xywh"``, ``"cxcywh"`` and ``"yxyx"``.

    Examples:
        >>> ac.convert([1, 2, 4, 7], "xyxy", "cxcywh")
        array([2.5, 4.5, 3. , 5. ])
    """
    check.get_option("src", src, FORMATS)
    check.get_option("dst", dst, FORMATS)
    return map_rows(CONVERSIONS[src, dst], _as_boxes(unwrap_boxes("boxes", boxes, src)))


def _create_conversion(src: str, dst: str) -> Formula:
    if src == dst:  # converting to corners and back would round
        return formulas.corners
    return lambda _, box: FORMATS[dst][1](*FORMATS[src][0](*box))


CONVERSIONS = {(src, dst): _create_conversion(src, dst) for src in FORMATS for dst in FORMATS}


def area(boxes: Array) -> Array:
    """Return the ``(...)`` areas of ``(..., 4)`` boxes. An inverted box has area 0.

    Examples:
        >>> ac.area([[0, 0, 2, 3], [5, 5, 1, 1]])
        array([6., 0.])
    """
    return map_rows(formulas.area, _as_boxes(boxes))


def is_valid(boxes: Array, *, min_size: float = 0.0) -> Array:
    """Tell which ``(..., 4)`` boxes are finite and not empty, with sides of at least `min_size`.

    Examples:
        >>> ac.is_valid([[0, 0, 2, 3], [1, 1, 1, 4]])
        array([ True, False])
    """
    return map_rows(
        check_validity, _as_boxes(boxes), values=[check.validate_number("min_size", min_size, 0)]
    )


def check_validity(xp: Namespace, box: Row, min_size: Column) -> Column:
    """Return the formula of `is_valid`."""
    shorter_side = xp.minimum(*formulas.size(xp, box))
    return all_finite(xp, box) & (shorter_side > 0) & (shorter_side >= min_size)


def clip(boxes: Array, image_size: ImageSize) -> Array:
    """Limit ``(..., 4)`` boxes to an image of ``(height, width)``.

    Here, and in `flip`, `normalize` and `denormalize`, a ``(B, 2)`` `image_size` gives each image
    of ``(B, N, 4)`` boxes its own size.

    Examples:
        >>> ac.clip([-5, 10, 250, 120], (100, 200))
        array([  0.,  10., 200., 100.])
    """
    return map_with_size(_clip_box, boxes, image_size)


def _clip_box(xp: Namespace, box: Row, height: Column, width: Column) -> Row:
    limits = zip(box, (width, height, width, height), strict=True)
    return tuple(xp.minimum(xp.maximum(x, 0.0), limit) for x, limit in limits)


def flip(
    boxes: Array,
    image_size: ImageSize,
    *,
    direction: Literal["horizontal", "vertical"] = "horizontal",
) -> Array:
    """Mirror ``(..., 4)`` boxes with their image of ``(height, width)``.

    Examples:
        >>> ac.flip([10, 20, 30, 60], (100, 200))
        array([170.,  20., 190.,  60.])
    """
    return map_with_size(check.get_option("direction", direction, _FLIPS), boxes, image_size)


def _flip_horizontally(_: Namespace, box: Row, _height: Column, width: Column) -> Row:
    x1, y1, x2, y2 = box
    return width - x2, y1, width - x1, y2


def _flip_vertically(_: Namespace, box: Row, height: Column, _width: Column) -> Row:
    x1, y1, x2, y2 = box
    return x1, height - y2, x2, height - y1


_FLIPS: dict[str, Formula] = {"horizontal": _flip_horizontally, "vertical": _flip_vertically}


def normalize(boxes: Array, image_size: ImageSize) -> Array:
    """Divide ``(..., 4)`` boxes by the image's ``(height, width)``, in any format with x first.

    Examples:
        >>> ac.normalize([50, 25, 200, 100], (100, 200))
        array([0.25, 0.25, 1.  , 1.  ])
    """
    return map_with_size(_normalize_box, boxes, image_size)


def _normalize_box(_: Namespace, box: Row, height: Column, width: Column) -> Row:
    x1, y1, x2, y2 = box
    return x1 / width, y1 / height, x2 / width, y2 / height


def denormalize(boxes: Array, image_size: ImageSize) -> Array:
    """Invert `normalize`.

    Examples:
        >>> ac.denormalize([0.25, 0.25, 1, 1], (100, 200))
        array([ 50.,  25., 200., 100.])
    """
    return map_with_size(_denormalize_box, boxes, image_size)


def _denormalize_box(_: Namespace, box: Row, height: Column, width: Column) -> Row:
    x1, y1, x2, y2 = box
    return x1 * width, y1 * height, x2 * width, y2 * height


def _as_boxes(boxes: Array, width: int = 4) -> Array:
    return check.validate_rows("boxes", as_floats(boxes=boxes)[0], width)


def as_image_sizes(image_size: ImageSize, like: Array) -> Array:
    """Return ``(..., 2)`` heights and widths with the device and dtype of `like`."""
    if is_single_size(image_size):
        sides = check.validate_size("image_size", image_size)
        return get_namespace(like).stack([full((), side, like) for side in sides])
    if isinstance(image_size, Sequence) and any(map(is_array, image_size)):
        rows = [as_floats_like("image_size", row, like) for row in image_size]
        for row in rows:
            check.validate_shape("image_size", row, rows[0].shape, "the same in each entry")
        image_size = get_namespace(like).stack(rows)
    sizes = check.validate_rows("image_size", as_floats_like("image_size", image_size, like), 2)
    for side in list_readable_values(sizes):
        if not 0 < side < math.inf:
            raise ValueError(f"image_size must be positive and finite, got {side}")
    return sizes


def list_readable_values(x: Array) -> list[float]:
    """Return a small array's values for validation, or none if reading them would synchronize."""
    if type(x) is not np.ndarray:
        if not can_read_values(x):
            return []
        x = to_numpy(x)
    return list(x.ravel().tolist())


def is_single_size(image_size: ImageSize) -> bool:
    """Tell whether this is one size in numbers, which need no copy to a device."""
    if isinstance(image_size, Sequence):
        return all(type(x) in (int, float) or isinstance(x, numbers.Real) for x in image_size)
    return check.is_number(image_size)


def map_with_size(formula: Formula, boxes: Array, image_size: ImageSize, width: int = 4) -> Array:
    """Evaluate a formula of a box of `width` columns, its image's height and its image's width."""
    if is_single_size(image_size):
        return map_rows(
            formula, _as_boxes(boxes, width), values=check.validate_size("image_size", image_size)
        )
    peers = image_size if isinstance(image_size, Sequence) else [image_size]
    boxes = check.validate_rows("boxes", as_floats(*peers, boxes=boxes)[0], width)
    sizes = as_image_sizes(image_size, boxes)
    if sizes.ndim > 1:
        check.validate_shape("image_size", sizes, (*boxes.shape[:-2], 2), "a row for each image")
        sizes = sizes[..., None, :]
    return map_rows(formula, boxes, values=[sizes[..., 0], sizes[..., 1]])
