"""The geometry of axis-aligned boxes, as formulas: each stated once, for every engine.

A box arrives as its four columns ``(x1, y1, x2, y2)``. A box with no area, or inverted, is empty.
No formula has an epsilon, so none assumes a unit.
"""

import math

from anchorcore_backends.compiler.bounds import bounded
from anchorcore_backends.compiler.formula import Column, Formula, Namespace, Row


def corners(_: Namespace, box: Row) -> Row:
    """Return the box itself: the bounds of any row that starts with one."""
    return box[:4]


def center(box: Row) -> Row:
    """Return ``(cx, cy)``."""
    return (box[0] + box[2]) * 0.5, (box[1] + box[3]) * 0.5


def center_offset(box: Row, origin: Row) -> Row:
    """Return the center of `box` minus that of `origin`. Subtracting first keeps it exact."""
    dx1, dy1, dx2, dy2 = (a - b for a, b in zip(box[:4], origin[:4], strict=True))
    return center((dx1, dy1, dx2, dy2))


def center_and_size(box: Row) -> Row:
    """Invert `around`. An inverted box has a negative side."""
    return *center(box), box[2] - box[0], box[3] - box[1]


def around(cx: Column, cy: Column, width: Column, height: Column) -> Row:
    """Return the box of this center and size."""
    half_width, half_height = width * 0.5, height * 0.5
    return cx - half_width, cy - half_height, cx + half_width, cy + half_height


def size(xp: Namespace, box: Row) -> Row:
    """Return ``(width, height)``, neither below 0."""
    return xp.maximum(box[2] - box[0], 0.0), xp.maximum(box[3] - box[1], 0.0)


def area(xp: Namespace, box: Row) -> Column:
    """Return the area, which is 0 for an empty box."""
    width, height = size(xp, box)
    return width * height


def divisor(xp: Namespace, x: Column) -> Column:
    """Replace 0 by 1. Done before a division, this keeps 0/0 out of values and gradients."""
    return xp.where(x == 0, 1.0, x)


def intersection(xp: Namespace, a: Row, b: Row) -> Column:
    """Return the area of the intersection of two boxes."""
    low = xp.maximum(a[0], b[0]), xp.maximum(a[1], b[1])
    return area(xp, (*low, xp.minimum(a[2], b[2]), xp.minimum(a[3], b[3])))


def enclosure(xp: Namespace, a: Row, b: Row) -> Row:
    """Return the smallest box around two boxes."""
    low = xp.minimum(a[0], b[0]), xp.minimum(a[1], b[1])
    return *low, xp.maximum(a[2], b[2]), xp.maximum(a[3], b[3])


def over_union(xp: Namespace, shared: Column, area_a: Column, area_b: Column) -> Column:
    """Divide the intersection's area, `shared`, by the union's.

    An empty shape's intersection is 0, whatever the divisor. Replacing `area_b` rather than the
    union hoists the check for 0 out of the loop over pairs.
    """
    return shared / (area_a + divisor(xp, area_b) - shared)


@bounded(corners, corners)
def iou(xp: Namespace, a: Row, b: Row) -> Column:
    """Return intersection over union."""
    return over_union(xp, intersection(xp, a, b), area(xp, a), area(xp, b))


@bounded(corners, corners)
def iof(xp: Namespace, a: Row, b: Row) -> Column:
    """Return intersection over the area of the first box."""
    return intersection(xp, a, b) / divisor(xp, area(xp, a))


@bounded(corners, corners)
def ios(xp: Namespace, a: Row, b: Row) -> Column:
    """Return intersection over the smaller area."""
    smaller = xp.minimum(divisor(xp, area(xp, a)), divisor(xp, area(xp, b)))
    return intersection(xp, a, b) / smaller


def shape_iou(xp: Namespace, a: Row, b: Row) -> Column:
    """Return the IoU of two ``(width, height)`` shapes that share a center."""
    shared = xp.minimum(a[0], b[0]) * xp.minimum(a[1], b[1])
    return over_union(xp, shared, a[0] * a[1], b[0] * b[1])


def giou(xp: Namespace, a: Row, b: Row) -> Column:
    """Return IoU minus the fraction of the enclosing box that neither box covers."""
    shared, enclosing = intersection(xp, a, b), area(xp, enclosure(xp, a, b))
    union = area(xp, a) + area(xp, b) - shared
    return shared / divisor(xp, union) - (enclosing - union) / divisor(xp, enclosing)


def _compute_center_penalty(xp: Namespace, a: Row, b: Row) -> Column:
    dx, dy = center_offset(a, b)
    # Sorted corners keep an inverted box's center inside the enclosure, so the penalty is below 1.
    x1, y1, x2, y2 = enclosure(xp, _order_corners(xp, a), _order_corners(xp, b))
    return (dx**2 + dy**2) / divisor(xp, (x2 - x1) ** 2 + (y2 - y1) ** 2)


def _order_corners(xp: Namespace, box: Row) -> Row:
    return enclosure(xp, box, (box[2], box[3], box[0], box[1]))


def diou(xp: Namespace, a: Row, b: Row) -> Column:
    """Return IoU minus the squared center distance over the enclosure's squared diagonal."""
    return iou(xp, a, b) - _compute_center_penalty(xp, a, b)


def _compute_aspect_angle(xp: Namespace, box: Row) -> Column:
    """Return atan(width / height), with a finite gradient for lines and points."""
    width, height = size(xp, box)
    return xp.atan2(width, xp.where(width + height == 0, 1.0, height))


def ciou(xp: Namespace, a: Row, b: Row) -> Column:
    """Return DIoU minus a penalty for differing aspect ratios, whose weight has no gradient."""
    overlap = iou(xp, a, b)
    mismatch = (4 / math.pi**2) * (_compute_aspect_angle(xp, a) - _compute_aspect_angle(xp, b)) ** 2
    weight = xp.stop_gradient(mismatch / divisor(xp, 1 - overlap + mismatch))
    return overlap - _compute_center_penalty(xp, a, b) - weight * mismatch


OVERLAPS: dict[str, Formula] = {f.__name__: f for f in (iou, giou, diou, ciou, iof, ios)}
