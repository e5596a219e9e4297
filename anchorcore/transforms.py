"""The geometry of augmentation: boxes under a matrix, and in a crop."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from anchorcore import _checks as check
from anchorcore import formulas
from anchorcore.boxes import check_validity, list_readable_values
from anchorcore_backends.arrays import (
    Array,
    as_floats,
    as_floats_like,
    get_namespace,
)
from anchorcore_backends.compiler.formula import Column, Formula, Namespace, Row, all_finite
from anchorcore_backends.primitives import map_rows


class CroppedBoxes(NamedTuple):
    """The result of `crop_boxes`."""

    boxes: Array
    """Every box, in the region's coordinates."""
    valid: Array
    """``(...)``: true for the boxes to keep. Assigners take it as ``valid=``."""


def transform_boxes(boxes: Array, matrix: Array, *, pixel_centers: bool = False) -> Array:
    """Return the smallest upright boxes around the transformed corners of `boxes`, with gradients.

    An empty box stays empty. A box that a perspective matrix maps across the horizon becomes NaN.

    Args:
        boxes: ``(..., 4)`` corners.
        matrix: ``(2, 3)`` affine or ``(3, 3)`` perspective. It maps the source's ``(x, y, 1)`` to
            the result. For ``(B, N, 4)`` boxes it may have a leading axis, with one per image.
        pixel_centers: The matrix puts the first pixel's center at ``(0, 0)``, as OpenCV's and
            scikit-image's do. In box coordinates that center is ``(0.5, 0.5)``.

    Examples:
        >>> quarter_turn = [[0, 1, 0], [-1, 0, 200]]  # counterclockwise, of an image 200 wide
        >>> ac.transform_boxes([20, 10, 60, 30], quarter_turn)
        array([ 10., 140.,  30., 180.])
    """
    return apply_matrix(_transform_box, 4, boxes, matrix, pixel_centers)


def apply_matrix(
    formula: Formula, width: int, boxes: Array, matrix: Array, pixel_centers: bool
) -> Array:
    """Validate the arguments, and evaluate a formula of a box, a flat matrix and its origin."""
    boxes = check.validate_rows("boxes", as_floats(matrix, boxes=boxes)[0], width)
    matrix = as_floats_like("matrix", matrix, boxes)
    if tuple(matrix.shape[-2:]) not in ((2, 3), (3, 3)):
        raise ValueError(
            f"matrix must have shape (..., 2, 3) or (..., 3, 3), got {tuple(matrix.shape)}"
        )
    if not math.isfinite(sum(list_readable_values(matrix))):
        raise ValueError(f"matrix must be finite, got {check.to_python(matrix)!r:.100}")
    entries = get_namespace(matrix).reshape(matrix, (*matrix.shape[:-2], 3 * matrix.shape[-2]))
    origin = 0.5 if pixel_centers else 0.0
    return map_rows(formula, boxes, _align_with_boxes("matrix", entries, boxes), values=[origin])


def _align_with_boxes(name: str, rows: Array, boxes: Array) -> Array:
    """Insert the axis of the boxes into `rows`, if they have one row per image."""
    if rows.ndim == 1:
        return rows
    shapes = tuple(rows.shape[:-1]), tuple(boxes.shape[:-2])
    if rows.ndim + 1 != boxes.ndim or any(a not in (1, b) for a, b in zip(*shapes, strict=True)):
        raise ValueError(
            f"{name} must be one for all boxes, or one per image of (B, N, {boxes.shape[-1]}) "
            f"boxes, got leading axes {shapes[0]} for boxes of shape {tuple(boxes.shape)}"
        )
    return rows[..., None, :]


def multiply_vector(matrix: Row, vector: Row) -> Row:
    """Return the product of a flat matrix's first two columns and ``(x, y)``."""
    rows = (matrix[start : start + 2] for start in range(0, len(matrix), 3))
    return tuple(a * vector[0] + b * vector[1] for a, b in rows)


def project_point(matrix: Row, point: Row, origin: Column) -> tuple[Row, Column | None]:
    """Return a point's image, and its homogeneous divisor, which an affine matrix lacks."""
    products = multiply_vector(matrix, (point[0] - origin, point[1] - origin))
    x, y, *divisor = (value + shift for value, shift in zip(products, matrix[2::3], strict=True))
    if not divisor:
        return (x + origin, y + origin), None
    return (x / divisor[0] + origin, y / divisor[0] + origin), divisor[0]


def mask_horizon(xp: Namespace, box: Row, divisors: Sequence[Column]) -> Row:
    """Return NaN unless the corners' homogeneous `divisors` all have one sign."""
    if divisors[0] is None:
        return box
    lowest, highest = (functools.reduce(select, divisors) for select in (xp.minimum, xp.maximum))
    return tuple(xp.where((lowest > 0) | (highest < 0), x, math.nan) for x in box)


def _transform_box(xp: Namespace, box: Row, matrix: Row, origin: Column) -> Row:
    x1, y1, x2, y2 = box
    corners = (x1, y1), (x2, y1), (x2, y2), (x1, y2)
    points, divisors = zip(*(project_point(matrix, x, origin) for x in corners), strict=True)
    result = functools.reduce(functools.partial(formulas.enclosure, xp), [x * 2 for x in points])
    # Reordered or rotated corners would give an area to an inverted box or a line.
    collapses = ((x2 <= x1) | (y2 <= y1)) & (formulas.area(xp, result) > 0)
    pairs = zip(formulas.center(result) * 2, result, strict=True)
    return mask_horizon(xp, tuple(xp.where(collapses, *pair) for pair in pairs), divisors)


def crop_boxes(
    boxes: Array, region: Array, *, min_visibility: float = 0.0, min_size: float = 0.0
) -> CroppedBoxes:
    """Clip ``(..., 4)`` boxes to a region, and shift them to its coordinates.

    Args:
        boxes: ``(..., 4)`` corners.
        region: The crop's corners ``x1, y1, x2, y2``, or ``(B, 4)`` for ``(B, N, 4)`` boxes.
        min_visibility: A valid box has at least this fraction of its area inside the region.
        min_size: A valid box has sides of at least this, after clipping.

    Returns:
        The boxes in their shape and order, and `valid`. An empty or non-finite box is not valid.

    Examples:
        >>> boxes = [[10, 10, 30, 30], [0, 0, 22, 40]]
        >>> boxes, valid = ac.crop_boxes(boxes, [20, 0, 120, 100], min_visibility=0.5)
        >>> boxes[0], valid
        (array([ 0., 10., 10., 30.]), array([ True, False]))
    """
    return apply_crop(_crop_box, 4, boxes, region, min_visibility, min_size)


def apply_crop(
    formula: Formula,
    width: int,
    boxes: Array,
    region: Array,
    min_visibility: float,
    min_size: float,
) -> CroppedBoxes:
    """Validate the arguments, and evaluate a formula of a box, a region and the two limits."""
    boxes = check.validate_rows("boxes", as_floats(region, boxes=boxes)[0], width)
    region = check.validate_rows("region", as_floats_like("region", region, boxes))
    values = list_readable_values(region)
    for start in range(0, len(values), 4):
        x1, y1, x2, y2 = corners = values[start : start + 4]
        if not (0 < x2 - x1 < math.inf and 0 < y2 - y1 < math.inf):
            raise ValueError(
                f"region must be finite corners with x1 < x2 and y1 < y2, got {corners}"
            )
    visibility = check.validate_number("min_visibility", min_visibility, 0, 1)
    limits = [visibility, check.validate_number("min_size", min_size, 0)]
    region = _align_with_boxes("region", region, boxes)
    return CroppedBoxes(**map_rows(formula, boxes, region, values=limits))


def _crop_box(
    xp: Namespace, box: Row, region: Row, min_visibility: Column, min_size: Column
) -> dict[str, Row | Column]:
    lows, highs = region[:2] * 2, region[2:] * 2
    limits = zip(box, lows, highs, strict=True)
    clipped = tuple(xp.minimum(xp.maximum(x, low), high) for x, low, high in limits)
    is_visible = formulas.area(xp, clipped) >= min_visibility * formulas.area(xp, box)
    return {
        "boxes": tuple(x - low for x, low in zip(clipped, lows, strict=True)),
        "valid": all_finite(xp, box) & is_visible & check_validity(xp, clipped, min_size),
    }
