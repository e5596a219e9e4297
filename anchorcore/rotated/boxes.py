"""Single rotated boxes: corners, area, validity, and the geometry of augmentation."""

import functools
import itertools
from typing import Literal, NamedTuple

from anchorcore import _checks as check
from anchorcore import formulas as upright
from anchorcore import transforms
from anchorcore.boxes import ImageSize, map_with_size
from anchorcore.rotated import formulas
from anchorcore.rotated.angles import as_rotated_boxes, order_long_side_first
from anchorcore_backends.arrays import Array, as_floats, get_namespace
from anchorcore_backends.compiler.formula import Column, Formula, Namespace, Row, all_finite
from anchorcore_backends.primitives import map_rows


def to_corners(boxes: Array) -> Array:
    """Return the ``(..., 4, 2)`` corners of ``(..., 5)`` boxes, as ``(x, y)``.

    At angle 0, with y down, their order is bottom right, top right, top left, bottom left.
    A negative side counts as 0.

    Examples:
        >>> ac.rotated.to_corners([5, 5, 4, 2, 0]).tolist()
        [[7.0, 6.0], [7.0, 4.0], [3.0, 4.0], [3.0, 6.0]]
    """
    flat = map_rows(_compute_corners, as_rotated_boxes(boxes))
    return get_namespace(flat).reshape(flat, (*flat.shape[:-1], 4, 2))


def _compute_corners(xp: Namespace, box: Row) -> Row:
    corners = formulas.outline(box[:2], formulas.half_size(xp, box), formulas.heading(xp, box))
    return tuple(itertools.chain(*corners))


def from_corners(quads: Array) -> Array:
    """Return the ``(..., 5)`` boxes of least area around ``(..., 4, 2)`` points.

    The points may come in any order, so a quadrilateral may be concave or crossed. Results have
    ``w >= h`` and an angle in ``[-pi/2, pi/2)``. Points on one line give an empty box.

    Examples:
        >>> ac.rotated.from_corners([[3, 4], [7, 4], [7, 6], [4, 6]])
        array([5., 5., 4., 2., 0.])
    """
    (quads,) = as_floats(quads=quads)
    if tuple(quads.shape[-2:]) != (4, 2) and tuple(quads.shape) != (0,):
        raise ValueError(f"quads must have shape (..., 4, 2), got {tuple(quads.shape)}")
    batch_shape = quads.shape[:-2] if quads.ndim > 1 else (0,)
    return map_rows(_fit_quad, get_namespace(quads).reshape(quads, (*batch_shape, 8)))


class _Rectangle(NamedTuple):
    """The bounds of some points along a direction, in units of that direction's length."""

    area: Column
    dx: Column
    dy: Column
    x1: Column
    y1: Column
    x2: Column
    y2: Column


def _fit_quad(xp: Namespace, quad: Row) -> Row:
    """Try the six lines through two points, since the best box has a side on the convex hull."""
    origin = quad[0], quad[1]
    points = [_subtract_points(point, origin) for point in itertools.batched(quad, 2)]
    directions = [_subtract_points(end, start) for start, end in itertools.combinations(points, 2)]
    directions = [(xp.where(dx**2 + dy**2 == 0, 1.0, dx), dy) for dx, dy in directions]
    return order_long_side_first(xp, _fit_points(xp, origin, points, directions))


def _subtract_points(a: Row, b: Row) -> Row:
    return a[0] - b[0], a[1] - b[1]


def _fit_points(xp: Namespace, origin: Row, points: list[Row], directions: list[Row]) -> Row:
    """Return the smallest box around offsets from `origin`, with its width along a direction."""
    best, *others = (_enclose_points(xp, points, direction) for direction in directions)
    for other in others:
        is_smaller = other.area < best.area
        best = _Rectangle(*(xp.where(is_smaller, *pair) for pair in zip(other, best, strict=True)))
    _, dx, dy, x1, y1, x2, y2 = best
    length = xp.sqrt(dx**2 + dy**2)
    x, y = formulas.out_of_frame(upright.center((x1, y1, x2, y2)), (dx / length, dy / length))
    center = origin[0] + x / length, origin[1] + y / length
    return *center, (x2 - x1) / length, (y2 - y1) / length, xp.atan2(dy, dx)


def _enclose_points(xp: Namespace, points: list[Row], direction: Row) -> _Rectangle:
    """Take no square root, so that all engines break ties between directions alike."""
    boxes = [formulas.into_frame(point, direction) * 2 for point in points]
    x1, y1, x2, y2 = functools.reduce(functools.partial(upright.enclosure, xp), boxes)
    dx, dy = direction
    return _Rectangle((x2 - x1) / (dx**2 + dy**2) * (y2 - y1), dx, dy, x1, y1, x2, y2)


def enclosing_boxes(boxes: Array) -> Array:
    """Return the ``(..., 4)`` corners of the smallest axis-aligned boxes around ``(..., 5)`` ones.

    Examples:
        >>> ac.rotated.enclosing_boxes([5, 5, 4, 2, np.pi / 2])
        array([4., 3., 6., 7.])
    """
    return map_rows(formulas.enclosure, as_rotated_boxes(boxes))


def from_xyxy(boxes: Array) -> Array:
    """Write ``(..., 4)`` axis-aligned corners as ``(..., 5)`` rotated boxes of angle 0.

    Examples:
        >>> ac.rotated.from_xyxy([3, 4, 7, 6])
        array([5., 5., 4., 2., 0.])
    """
    return map_rows(_convert_from_xyxy, check.validate_rows("boxes", as_floats(boxes=boxes)[0]))


def _convert_from_xyxy(_: Namespace, box: Row) -> Row:
    return *upright.center_and_size(box), 0.0


def area(boxes: Array) -> Array:
    """Return the ``(...)`` areas of ``(..., 5)`` boxes: 0 if empty, and NaN if not finite.

    Examples:
        >>> ac.rotated.area([[5, 5, 4, 2, 1], [5, 5, -4, -2, 0]])
        array([8., 0.])
    """
    return map_rows(formulas.area, as_rotated_boxes(boxes))


def is_valid(boxes: Array, *, min_size: float = 0.0) -> Array:
    """Tell which ``(..., 5)`` boxes are finite and not empty, with sides of at least `min_size`.

    Examples:
        >>> ac.rotated.is_valid([[5, 5, 4, 2, 1], [5, 5, 4, 1, 1]], min_size=2)
        array([ True, False])
    """
    values = [check.validate_number("min_size", min_size, 0)]
    return map_rows(_check_validity, as_rotated_boxes(boxes), values=values)


def _check_validity(xp: Namespace, box: Row, min_size: Column) -> Column:
    shorter_side = xp.minimum(*formulas.size(xp, box))
    return all_finite(xp, box) & (shorter_side > 0) & (shorter_side >= min_size)


def flip(
    boxes: Array,
    image_size: ImageSize,
    *,
    direction: Literal["horizontal", "vertical"] = "horizontal",
) -> Array:
    """Mirror ``(..., 5)`` boxes with their image, which negates the angle.

    `image_size` is ``(height, width)``, or ``(B, 2)`` for ``(B, N, 5)`` boxes.

    Examples:
        >>> ac.rotated.flip([30, 20, 8, 4, 0.5], (100, 200))
        array([170. ,  20. ,   8. ,   4. ,  -0.5])
    """
    return map_with_size(check.get_option("direction", direction, _FLIPS), boxes, image_size, 5)


def _flip_horizontally(_: Namespace, box: Row, _height: Column, width: Column) -> Row:
    x, y, *sides, angle = box
    return width - x, y, *sides, -angle


def _flip_vertically(_: Namespace, box: Row, height: Column, _width: Column) -> Row:
    x, y, *sides, angle = box
    return x, height - y, *sides, -angle


_FLIPS: dict[str, Formula] = {"horizontal": _flip_horizontally, "vertical": _flip_vertically}


def transform_boxes(boxes: Array, matrix: Array, *, pixel_centers: bool = False) -> Array:
    """Return the smallest rotated boxes around the transformed corners of ``(..., 5)`` boxes.

    The arguments are those of `anchorcore.transform_boxes`. Rotation, reflection and uniform
    scaling are exact: `w` stays the same side, and the angle, from -pi to pi, follows it.

    Examples:
        >>> double_x = [[2, 0, 0], [0, 1, 0]]
        >>> np.degrees(ac.rotated.transform_boxes([0, 0, 10, 0.1, np.pi / 4], double_x)[4]).round(2)
        np.float64(26.57)
    """
    return transforms.apply_matrix(transform_box, 5, boxes, matrix, pixel_centers)


def transform_box(xp: Namespace, box: Row, matrix: Row, origin: Column = 0.0) -> Row:
    """Return the formula of `transform_boxes`, for a flat matrix of 6 or 9 entries."""
    center, center_divisor = transforms.project_point(matrix, box[:2], origin)

    def project_offset(offset: Row) -> tuple[Row, Column]:
        """Map an offset from the center. Subtracting two large images would lose a thin side."""
        x, y, *change = transforms.multiply_vector(matrix, offset)
        if not change:
            return (x, y), None
        divisor = center_divisor + change[0]
        pairs = zip((x, y), center, strict=True)
        return tuple((v - (c - origin) * change[0]) / divisor for v, c in pairs), divisor

    heading, half_size = formulas.heading(xp, box), formulas.half_size(xp, box)
    offsets = formulas.outline((0.0, 0.0), half_size, heading)
    (a, b, c, d), divisors = zip(*map(project_offset, offsets), strict=True)
    # The smallest box lies along an edge. An edge of the height is rotated to become a width.
    edges = [
        (_subtract_points(a, d), _subtract_points(a, b)),
        (_subtract_points(b, c), _subtract_points(d, c)),
    ]
    (dx, dy), _ = project_offset(heading)
    default = xp.where(dx**2 + dy**2 == 0, 1.0, dx), dy  # the direction of an edge without length
    directions = []
    for along, (across_x, across_y) in edges[: 1 if center_divisor is None else 2]:
        is_reflected = across_y * default[0] < across_x * default[1]
        normal = tuple(xp.where(is_reflected, -x, x) for x in (across_y, -across_x))
        for dx, dy in along, normal:
            is_zero = dx**2 + dy**2 == 0
            directions.append(
                (xp.where(is_zero, default[0], dx), xp.where(is_zero, default[1], dy))
            )
    x, y, *sides, angle = _fit_points(xp, center, [a, b, c, d], directions)
    pairs = zip(half_size, sides, strict=True)  # rounding must not give an empty box an area
    sides = [xp.where(half == 0, 0.0, side) for half, side in pairs]
    return transforms.mask_horizon(xp, (x, y, *sides, angle), divisors)


def crop_boxes(
    boxes: Array, region: Array, *, min_visibility: float = 0.0, min_size: float = 0.0
) -> transforms.CroppedBoxes:
    """Shift ``(..., 5)`` boxes to an upright region's coordinates, and tell which are visible.

    The arguments and results are those of `anchorcore.crop_boxes`. A box is not clipped, since its
    visible part is no rectangle: `min_visibility` applies to that part's exact area, and `min_size`
    to the whole box.

    Examples:
        >>> boxes = [[22, 50, 10, 4, 0], [18, 50, 10, 4, 0]]
        >>> boxes, valid = ac.rotated.crop_boxes(boxes, [20, 0, 120, 100], min_visibility=0.5)
        >>> boxes[0], valid
        (array([ 2., 50., 10.,  4.,  0.]), array([ True, False]))
    """
    return transforms.apply_crop(_crop_box, 5, boxes, region, min_visibility, min_size)


def _crop_box(
    xp: Namespace, box: Row, region: Row, min_visibility: Column, min_size: Column
) -> dict[str, Row | Column]:
    (x, y, *rest), (left, top, _, _) = box, region
    visible_area = compute_area_inside(xp, box, region)
    is_visible = (visible_area > 0) & (visible_area >= min_visibility * formulas.area(xp, box))
    return {
        "boxes": (x - left, y - top, *rest),
        "valid": is_visible & _check_validity(xp, box, min_size),
    }


def compute_area_inside(xp: Namespace, box: Row, region: Row) -> Column:
    """Return the area of a rotated box that is inside an upright `region`."""
    rectangle = *upright.center_and_size(region), region[0] * 0
    return formulas.intersection(xp, box, rectangle)
