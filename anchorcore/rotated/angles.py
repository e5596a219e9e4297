"""Conversion between the angle conventions of rotated boxes."""

import functools
import math
from collections.abc import Callable
from typing import Literal

from anchorcore import _checks as check
from anchorcore_backends.arrays import Array, as_floats, unwrap_boxes
from anchorcore_backends.compiler.formula import Column, Formula, Namespace, Row
from anchorcore_backends.primitives import map_rows

type Convention = Literal[
    "anchorcore", "torchvision", "detectron2", "le90", "le135", "ultralytics", "opencv", "opencv4"
]

QUARTER_TURN = math.pi / 2


def convert(boxes: Array, src: Convention, dst: Convention) -> Array:
    """Rewrite ``(..., 5)`` boxes from one library's angle convention to another's.

    Any angle is accepted from `src`. The result is the same rectangle in the range of `dst`, with
    its sides swapped where that takes a quarter turn.

    | Convention | Unit | Turns +x towards | Range |
    |---|---|---|---|
    | ``"anchorcore"`` | radians | +y | any |
    | ``"torchvision"``, ``"detectron2"`` | degrees | -y | any |
    | ``"le90"`` (mmrotate) | radians | +y | [-pi/2, pi/2), w >= h |
    | ``"le135"`` (mmrotate, ultralytics' labels) | radians | +y | [-pi/4, 3pi/4), w >= h |
    | ``"ultralytics"`` (``regularize_rboxes``) | radians | +y | [0, pi/2) |
    | ``"opencv"`` (``minAreaRect`` of 5.1) | degrees | +y | [-90, 0) |
    | ``"opencv4"`` (that of 4.10) | degrees | +y | (0, 90] |

    Examples:
        >>> ac.rotated.convert([50, 50, 40, 10, -30], "torchvision", "opencv")
        array([ 50.,  50.,  10.,  40., -60.])
    """
    check.get_option("src", src, _CONVENTIONS)
    check.get_option("dst", dst, _CONVENTIONS)
    return map_rows(
        _create_conversion(src, dst),
        as_rotated_boxes(unwrap_boxes("boxes", boxes, "cxcywhr" if src == "torchvision" else src)),
    )


def as_rotated_boxes(boxes: Array) -> Array:
    """Return ``(..., 5)`` `boxes` as a float array, after validating their shape."""
    return check.validate_rows("boxes", as_floats(boxes=boxes)[0], 5)


def wrap_angle(xp: Namespace, angle: Column, low: float, period: float) -> tuple[Column, Column]:
    """Return `angle` wrapped into ``[low, low + period)``, and the number of periods removed."""
    period_count = xp.floor((angle - low) / period)
    remainder = angle - period_count * period
    is_above = remainder >= low + period  # rounding can leave it just outside, at either end
    remainder = xp.where(is_above, remainder - period, remainder)
    return xp.where(remainder < low, low, remainder), xp.where(
        is_above, period_count + 1, period_count
    )


def wrap_to_quarter_turn(xp: Namespace, box: Row, low: float, quarter: float = QUARTER_TURN) -> Row:
    """Return the same rectangle with its angle in ``[low, low + quarter)``."""
    angle, quarter_count = wrap_angle(xp, box[4], low, quarter)
    return (
        *box[:2],
        *_swap_sides(xp, box, xp.floor(quarter_count * 0.5) * 2 != quarter_count),
        angle,
    )


def order_long_side_first(xp: Namespace, box: Row, low: float = -QUARTER_TURN) -> Row:
    """Return the same rectangle with ``w >= h`` and its angle in ``[low, low + pi)``."""
    is_tall = box[2] < box[3]
    angle, _ = wrap_angle(xp, xp.where(is_tall, box[4] + QUARTER_TURN, box[4]), low, math.pi)
    return *box[:2], *_swap_sides(xp, box, is_tall), angle


def _swap_sides(xp: Namespace, box: Row, swap: Column) -> Row:
    return xp.where(swap, box[3], box[2]), xp.where(swap, box[2], box[3])


def _normalize_opencv4(xp: Namespace, box: Row) -> Row:
    *others, angle = wrap_to_quarter_turn(xp, (*box[:4], -box[4]), -90.0, 90.0)
    return *others, -angle


#: For each convention, a quarter turn from +x towards +y in its unit, and its normalization.
_CONVENTIONS: dict[str, tuple[float, Callable[[Namespace, Row], Row]]] = {
    "anchorcore": (QUARTER_TURN, lambda _, box: box),
    "torchvision": (-90.0, lambda _, box: box),
    "detectron2": (-90.0, lambda _, box: box),
    "le90": (QUARTER_TURN, order_long_side_first),
    "le135": (QUARTER_TURN, lambda xp, box: order_long_side_first(xp, box, -QUARTER_TURN / 2)),
    "ultralytics": (QUARTER_TURN, lambda xp, box: wrap_to_quarter_turn(xp, box, 0.0)),
    "opencv": (90.0, lambda xp, box: wrap_to_quarter_turn(xp, box, -90.0, 90.0)),
    "opencv4": (90.0, _normalize_opencv4),
}


@functools.cache
def _create_conversion(src: str, dst: str) -> Formula:
    (src_quarter, _), (dst_quarter, normalize) = _CONVENTIONS[src], _CONVENTIONS[dst]
    if abs(src_quarter) == abs(dst_quarter):
        return lambda xp, box: normalize(xp, (*box[:4], box[4] * (dst_quarter / src_quarter)))
    # Dividing first keeps right angles exact, unless a library multiplies by the reciprocal.
    return lambda xp, box: normalize(xp, (*box[:4], box[4] / src_quarter * dst_quarter))
