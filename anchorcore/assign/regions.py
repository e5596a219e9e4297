"""Formulas for the points and regions that assigners test."""

import math

from anchorcore import formulas
from anchorcore.coders.distance import compute_side_distances
from anchorcore_backends.compiler.formula import Column, Namespace, Row, all_finite


def get_point_bounds(_: Namespace, row: Row) -> Row:
    """Return the bounds of a row that starts with a point."""
    x, y, *_rest = row
    return x, y, x, y


def get_center_bounds(xp: Namespace, box: Row) -> Row:
    """Return the bounds of the center of a row that starts with a box."""
    return get_point_bounds(xp, formulas.center(box))


def get_radius_bounds(_: Namespace, row: Row) -> Row:
    """Return the bounds of a row that starts with a point and a radius for each axis."""
    x, y, radius_x, radius_y, *_rest = row
    return x - radius_x, y - radius_y, x + radius_x, y + radius_y


def has_area(xp: Namespace, box: Row) -> Column:
    """Tell whether a box is finite and not empty. Five columns are a rotated box."""
    if len(box) == 5:
        _, _, width, height, _ = box
        return (width > 0) & (height > 0) & all_finite(xp, box)
    x1, y1, x2, y2 = box
    width, height = x2 - x1, y2 - y1
    return (width > 0) & (height > 0) & (width + height < math.inf)


def mask_row(xp: Namespace, row: Row, keep: Column) -> Row:
    """Return a row that searches skip unless `keep` is true: its first entry is then NaN."""
    return xp.where(keep, row[0], math.nan), *row[1:]


def is_inside(point: Row, box: Row) -> Column:
    """Tell whether a point is strictly inside a box."""
    return (box[0] < point[0]) & (point[0] < box[2]) & (box[1] < point[1]) & (point[1] < box[3])


def is_near_center(xp: Namespace, row: Row, box: Row) -> Column:
    """Tell whether a box's center is strictly inside the `get_radius_bounds` of a row."""
    (x, y, radius_x, radius_y, *_rest), (center_x, center_y) = row, formulas.center(box)
    return (xp.abs(x - center_x) < radius_x) & (xp.abs(y - center_y) < radius_y)


def get_rescue_radius(rescue: bool) -> float:
    """Return the `rescue_radius` of `is_inside_or_rescued`, in strides."""
    return 0.5 if rescue else -1.0


def is_inside_or_rescued(
    xp: Namespace, point: Row, stride: Row, box: Row, rescue_radius: Column
) -> Column:
    """Tell whether, along each axis, a point is inside a box or close enough to its center."""
    along_x, along_y = (
        ((box[axis] < point[axis]) & (point[axis] < box[axis + 2]))
        | (xp.abs(point[axis] - center) <= rescue_radius * stride[axis])
        for axis, center in enumerate(formulas.center(box))
    )
    return along_x & along_y


def compute_centerness(xp: Namespace, point: Row, stride: Row, box: Row, mask: Column) -> Column:
    """Return the centerness where `mask` is true, else 0. A rescued side counts as two strides."""
    (left, top, right, bottom), product = compute_side_distances(point, box), 1.0
    for before, after, step in ((left, right, stride[0]), (top, bottom, stride[1])):
        near, far = xp.minimum(before, after), xp.maximum(before, after)
        offset = (far - near) * 0.5
        product = product * xp.where(near > 0, near / far, (step - offset) / (step + offset))
    return xp.sqrt(xp.where(mask, product, 0.0))
