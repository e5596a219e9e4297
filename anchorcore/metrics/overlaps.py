"""The overlap of an object and a detection, as formulas on the boxes of `instances`."""

import functools

from anchorcore import formulas
from anchorcore.rotated import formulas as rotated_formulas
from anchorcore_backends.compiler.bounds import bounded, get_support
from anchorcore_backends.compiler.formula import Column, Formula, Namespace, Row


def compute_area(xp: Namespace, box: Row) -> Column:
    """Return the area of an upright or a rotated box, whose sides are in the same columns."""
    width, height = rotated_formulas.size(xp, box)
    return width * height


def _compute_corners(_: Namespace, box: Row) -> Row:
    x, y, width, height, *_flags = box
    return x, y, x + width, y + height


@bounded(_compute_corners, _compute_corners)
def _intersect_upright(xp: Namespace, a: Row, b: Row) -> Column:
    return formulas.intersection(xp, _compute_corners(xp, a), _compute_corners(xp, b))


@functools.cache
def create_overlap_formula(*, is_rotated: bool, includes_disjoint: bool) -> Formula:
    """Return the formula of an object, whose last column flags a crowd, and a detection.

    It is the IoU or, for a crowd, the intersection over the detection's area. Engines skip
    disjoint pairs unless `includes_disjoint`, which a threshold of 0 needs.
    """
    intersect = rotated_formulas.intersection if is_rotated else _intersect_upright

    def compute_overlap(xp: Namespace, target: Row, detection: Row) -> Column:
        box, is_crowd = target[:-1], target[-1] != 0
        shared, detection_area = intersect(xp, detection, box), compute_area(xp, detection)
        iou = formulas.over_union(xp, shared, detection_area, compute_area(xp, box))
        return xp.where(is_crowd, shared / formulas.divisor(xp, detection_area), iou)

    if includes_disjoint:
        return compute_overlap
    bounds = get_support(rotated_formulas.iou if is_rotated else _intersect_upright).bounds
    assert bounds is not None
    target_bounds, detection_bounds = bounds
    return bounded(lambda xp, row: target_bounds(xp, row[:-1]), detection_bounds)(compute_overlap)
