"""The geometry of rotated boxes, as formulas.

A box arrives as its five columns ``(cx, cy, w, h, angle)``. The angle is in radians and turns +x
towards +y. A box with a side that is not positive is empty.
"""

import math

from anchorcore.formulas import around, divisor, over_union
from anchorcore_backends.compiler.bounds import bounded
from anchorcore_backends.compiler.formula import Column, Formula, Namespace, Row, all_finite


def size(xp: Namespace, box: Row) -> Row:
    """Return ``(width, height)``, neither below 0."""
    return xp.maximum(box[2], 0.0), xp.maximum(box[3], 0.0)


def area(xp: Namespace, box: Row) -> Column:
    """Return the area: 0 for an empty box, and NaN for a row that is not finite."""
    width, height = size(xp, box)
    return xp.where(all_finite(xp, box), width * height, math.nan)


def heading(xp: Namespace, box: Row) -> Row:
    """Return the unit vector along the box's width: ``(cos, sin)`` of its angle."""
    return xp.cos(box[4]), xp.sin(box[4])


def into_frame(vector: Row, axis: Row) -> Row:
    """Return a vector's components along an `axis` and across it."""
    (x, y), (cos, sin) = vector, axis
    return x * cos + y * sin, y * cos - x * sin


def out_of_frame(vector: Row, axis: Row) -> Row:
    """Invert `into_frame`."""
    return into_frame(vector, (axis[0], -axis[1]))


def outline(center: Row, half: Row, axis: Row) -> tuple[Row, ...]:
    """Return the four ``(x, y)`` corners of a box, given its half sides and its heading."""
    (x, y), (cos, sin) = center, axis
    ux, uy, vx, vy = half[0] * cos, half[0] * sin, half[1] * sin, half[1] * cos
    px, py, qx, qy = ux - vx, uy + vy, ux + vx, uy - vy
    return (x + px, y + py), (x + qx, y + qy), (x - px, y - py), (x - qx, y - qy)


def half_size(xp: Namespace, box: Row) -> Row:
    """Return half of `size`."""
    return tuple(side * 0.5 for side in size(xp, box))


def _compute_extent(sides: Row, axis: Row) -> Row:
    """Return the extent along x and y of a rectangle whose width is along `axis`."""
    cos, sin = abs(axis[0]), abs(axis[1])
    return sides[0] * cos + sides[1] * sin, sides[0] * sin + sides[1] * cos


def enclosure(xp: Namespace, box: Row) -> Row:
    """Return the smallest axis-aligned box around a rotated one."""
    return around(box[0], box[1], *_compute_extent(size(xp, box), heading(xp, box)))


def _compute_bounds(xp: Namespace, box: Row) -> Row:
    """Return the enclosure, widened by more than the rounding error of `intersection`."""
    sides = size(xp, box)
    margin = (sides[0] + sides[1]) * 1e-5
    return around(box[0], box[1], *(x + margin for x in _compute_extent(sides, heading(xp, box))))


def _compute_relative_pose(xp: Namespace, a: Row, b: Row) -> tuple[Row, Row, Row]:
    """Return the shift from `b` to `a` in the frame of each, and `a`'s heading in `b`'s frame."""
    shift, axes = (a[0] - b[0], a[1] - b[1]), (heading(xp, a), heading(xp, b))
    cos, sin = into_frame(*axes)
    cos = xp.where(sin == 0, xp.round(cos), cos)  # so that a box's IoU with itself is exactly 1
    return into_frame(shift, axes[0]), into_frame(shift, axes[1]), (cos, sin)


def intersection(xp: Namespace, a: Row, b: Row) -> Column:
    """Return the area of the intersection of two boxes.

    In its own frame `b` is upright, and clamping the outline of `a` to it traces the outline of
    the intersection. The area is thus the integral of clamp(x) d clamp(y) along the four edges of
    `a`. Nothing is sorted or classified, so shared edges and corners are no special case.
    """
    shift_a, shift_b, rotation = _compute_relative_pose(xp, a, b)
    half_a, half_b = half_size(xp, a), half_size(xp, b)
    corners = [
        (x, y, _clamp_magnitude(xp, y, half_b[1])) for x, y in outline(shift_b, half_a, rotation)
    ]
    integrals = [_integrate_edge(xp, corners[k], corners[k - 1], half_b) for k in range(4)]
    overlap = ((integrals[0] + integrals[2]) + (integrals[1] + integrals[3])) * 0.5

    # The sum has rounding errors. Disjoint, nested and empty boxes get their exact value, so that
    # equal anchors that contain a small object tie.
    outside_a, inside_a = _classify_rectangle(shift_a, half_a, _compute_extent(half_b, rotation))
    outside_b, inside_b = _classify_rectangle(shift_b, half_b, _compute_extent(half_a, rotation))
    max_overlap = xp.minimum(area(xp, a), area(xp, b))
    overlap = xp.minimum(xp.where(outside_a | outside_b | (overlap < 0), 0.0, overlap), max_overlap)
    return xp.where(inside_a | inside_b, max_overlap, overlap)


def _classify_rectangle(shift: Row, half: Row, half_extent: Row) -> tuple[Column, Column]:
    """Return whether the rectangle ``shift ± half_extent`` is outside ``±half``, and inside it."""
    clearance = half[0] - abs(shift[0]), half[1] - abs(shift[1])
    is_outside = (clearance[0] + half_extent[0] <= 0) | (clearance[1] + half_extent[1] <= 0)
    return is_outside, (half_extent[0] <= clearance[0]) & (half_extent[1] <= clearance[1])


def _clamp_magnitude(xp: Namespace, x: Column, limit: Column) -> Column:
    return xp.minimum(xp.maximum(x, -limit), limit)


def _integrate_edge(xp: Namespace, start: Row, end: Row, half: Row) -> Column:
    """Return twice the integral of clamp(x) d clamp(y), between points ``(x, y, clamp(y))``.

    The divisor of an unused quotient is replaced by infinity. Dividing by the tiny span of a
    horizontal or vertical edge would give the correct value, but an incorrect gradient.
    """
    dx, dy, clamped_dy = (e - s for s, e in zip(start, end, strict=True))
    slope = dx / xp.where(_is_negligible(xp, dy, half[1]), math.inf, dy)
    x0, x1 = (x + (clamped - y) * slope for x, y, clamped in (start, end))  # x at the clamped y
    first, last = _clamp_magnitude(xp, x0, half[0]), _clamp_magnitude(xp, x1, half[0])
    start_excess, end_excess, span = x0 - first, x1 - last, x1 - x0
    is_unused = (start_excess * end_excess > 0) | _is_negligible(xp, span, half[0])
    inside_fraction = (last - first) / xp.where(is_unused, math.inf, span)
    return clamped_dy * (first + last + inside_fraction * (start_excess + end_excess))


def _is_negligible(xp: Namespace, span: Column, limit: Column) -> Column:
    """Return whether `span` is below float64's resolution at `limit`, or `limit` is 0."""
    return abs(span) <= xp.where(limit > 0, limit * 2**-55, math.inf)


@bounded(_compute_bounds, _compute_bounds)
def iou(xp: Namespace, a: Row, b: Row) -> Column:
    """Return intersection over union."""
    return over_union(xp, intersection(xp, a, b), area(xp, a), area(xp, b))


@bounded(_compute_bounds, _compute_bounds)
def iof(xp: Namespace, a: Row, b: Row) -> Column:
    """Return intersection over the area of the first box."""
    return intersection(xp, a, b) / divisor(xp, area(xp, a))


def _compute_gaussian_bounds(xp: Namespace, box: Row) -> Row:
    """Return 12.5 standard deviations around the center, beyond which `probiou` is exactly 0."""
    (width, height), (cos, sin) = size(xp, box), heading(xp, box)
    variances = (width * cos) ** 2 + (height * sin) ** 2, (width * sin) ** 2 + (height * cos) ** 2
    return around(box[0], box[1], *(xp.sqrt(x) * (25 / math.sqrt(12)) for x in variances))


@bounded(_compute_gaussian_bounds, _compute_gaussian_bounds)
def probiou(xp: Namespace, a: Row, b: Row) -> Column:
    """Return 1 minus the Hellinger distance of the Gaussians with the boxes' means and covariances.

    Determinant and distance are written as sums of squares, which do not cancel for thin boxes.
    """
    (xa, ya), (xb, yb), (cos, sin) = _compute_relative_pose(xp, a, b)
    (wa, ha), (wb, hb), area_a, area_b = size(xp, a), size(xp, b), area(xp, a), area(xp, b)
    shape_term = (cos * (wa * hb - ha * wb)) ** 2 + (sin * (wa * wb - ha * hb)) ** 2
    area_term = 4 * area_a * area_b
    determinant = xp.where(area_term == 0, 1.0, area_term + shape_term + (area_a - area_b) ** 2)
    distance = ((xa * ha) ** 2 + (ya * wa) ** 2) + ((xb * hb) ** 2 + (yb * wb) ** 2)
    affinity = xp.exp(-3 * distance / determinant) * _compute_safe_sqrt(xp, area_term / determinant)
    return 1 - _compute_safe_sqrt(xp, 1 - affinity)


def _compute_safe_sqrt(xp: Namespace, x: Column) -> Column:
    """Return the square root, with gradient 0 at 0."""
    return xp.where(x == 0, 0.0, xp.sqrt(divisor(xp, x)))


OVERLAPS: dict[str, Formula] = {f.__name__: f for f in (iou, iof, probiou)}
