"""The five offsets of rotated R-CNN and RetinaNet."""

import math
from collections.abc import Sequence
from typing import Literal

from anchorcore import _checks as check
from anchorcore.coders.base import Coder
from anchorcore.coders.delta import (
    MAX_LOG_RATIO,
    compute_log_ratio,
    create_scaling_params,
    scale_deltas,
    unscale_deltas,
)
from anchorcore.formulas import divisor
from anchorcore.rotated.angles import QUARTER_TURN, wrap_angle, wrap_to_quarter_turn
from anchorcore.rotated.formulas import heading, into_frame, out_of_frame, size
from anchorcore_backends.compiler.formula import Column, Namespace, Row


class Delta(Coder):
    """Codes a rotated box as `anchorcore.coders.Delta` does, plus its turn from the anchor.

    Decoding gives the same rectangle, at the anchor's angle plus the turn: perhaps with its sides
    swapped, and in no fixed range. `convert` brings it into one.

    Args:
        frame: The axes along which the center's shift is measured: the ``"anchor"``'s
            (mmrotate's ``proj_xy=True``) or the ``"image"``'s.
        weights: Five numbers that multiply the codes. The turn is in radians before that.
        means: Subtracted from the codes before they are divided by `stds`.
        stds: The inverse of `weights`. Give one of the two.
        swap_sides: Encode the box with its sides swapped if that needs a smaller turn
            (mmrotate's ``edge_swap``). Turns are then in ``[-pi/4, pi/4)``, and a rectangle has
            one code however it is written. Otherwise they are in ``[-pi/2, pi/2)``.
        max_log_ratio: As in `anchorcore.coders.Delta`.

    Examples:
        >>> coder = ac.rotated.Delta(frame="anchor", weights=(10, 10, 5, 5, 1))
        >>> coder.encode([2, 0, 10, 4, 0.25], anchors=[0, 0, 10, 4, 0])
        array([2.  , 0.  , 0.  , 0.  , 0.25])
        >>> coder.decode([2, 0, 0, 0, 0.25], anchors=[0, 0, 10, 4, 0])
        array([ 2.  ,  0.  , 10.  ,  4.  ,  0.25])
    """

    box_width = 5
    _has_builtin_formulas = True

    def __init__(
        self,
        *,
        frame: Literal["anchor", "image"],
        weights: Sequence[float] | None = None,
        means: Sequence[float] | None = None,
        stds: Sequence[float] | None = None,
        swap_sides: bool = True,
        max_log_ratio: float = MAX_LOG_RATIO,
    ) -> None:
        flags = check.get_option("frame", frame, {"anchor": 1.0, "image": 0.0}), bool(swap_sides)
        params = (*flags, *create_scaling_params(5, weights, means, stds, max_log_ratio))
        super().__init__(_encode, _decode, params, code_width=5)


def _compute_frame_axis(xp: Namespace, anchor: Row, use_anchor_frame: Column) -> Row:
    return heading(xp, (*anchor[:4], anchor[4] * use_anchor_frame))


# Released pickles refer to `_encode` and `_decode` by name.
def _encode(
    xp: Namespace, box: Row, anchor: Row, use_anchor_frame: Column, swap: Column, *params: Column
) -> Row:
    dx, dy = into_frame(
        (box[0] - anchor[0], box[1] - anchor[1]), _compute_frame_axis(xp, anchor, use_anchor_frame)
    )
    (w, h), (aw, ah), rotation = size(xp, box), size(xp, anchor), box[4] - anchor[4]
    nearest = wrap_to_quarter_turn(xp, (dx, dy, w, h, rotation), -QUARTER_TURN / 2)[2:]
    unswapped = w, h, wrap_angle(xp, rotation, -QUARTER_TURN, math.pi)[0]
    w, h, rotation = (
        xp.where(swap > 0, *choices) for choices in zip(nearest, unswapped, strict=True)
    )
    shift = dx / divisor(xp, aw), dy / divisor(xp, ah)
    return scale_deltas(
        (*shift, compute_log_ratio(xp, w, aw), compute_log_ratio(xp, h, ah), rotation), params
    )


def _decode(
    xp: Namespace, code: Row, anchor: Row, use_anchor_frame: Column, _: Column, *params: Column
) -> Row:
    (dx, dy, dw, dh, rotation), (aw, ah) = unscale_deltas(xp, code, params), size(xp, anchor)
    x, y = out_of_frame((dx * aw, dy * ah), _compute_frame_axis(xp, anchor, use_anchor_frame))
    return anchor[0] + x, anchor[1] + y, xp.exp(dw) * aw, xp.exp(dh) * ah, anchor[4] + rotation
