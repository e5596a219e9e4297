"""The offsets of R-CNN, SSD and RetinaNet."""

import math
from collections.abc import Sequence

from anchorcore import _checks as check
from anchorcore.coders.base import Coder
from anchorcore.formulas import around, center, center_offset, divisor, size
from anchorcore_backends.compiler.formula import Column, Namespace, Row

#: Faster R-CNN's limit: a 16-pixel anchor may grow to a 1000-pixel image.
MAX_LOG_RATIO = math.log(1000 / 16)


class Delta(Coder):
    """Codes a box as its center's shift in anchor sizes, and the logarithms of its size ratios.

    Give either `weights`, as torchvision and detectron2 do, or `stds` and perhaps `means`, as
    mmdet does. A side of length 0 has no logarithm, and is coded as 0.

    Args:
        weights: Codes are multiplied by these: ``(10, 10, 5, 5)`` for SSD and R-CNN's second
            stage, ``(1, 1, 1, 1)`` for RetinaNet and region proposals.
        means: Subtracted from the codes before they are divided by `stds`.
        stds: The inverse of `weights`.
        max_log_ratio: Decoding limits the logarithms to this, so that no size overflows. With
            `stds` the limit holds on both sides, as in mmdet; with `weights`, from above only.

    Examples:
        >>> coder = ac.coders.Delta(weights=(10, 10, 5, 5))
        >>> coder.encode([2, 0, 12, 10], anchors=[0, 0, 10, 10])
        array([2., 0., 0., 0.])
        >>> coder.decode([2, 0, 0, 0], anchors=[0, 0, 10, 10])
        array([ 2.,  0., 12., 10.])
    """

    _has_builtin_formulas = True

    def __init__(
        self,
        *,
        weights: Sequence[float] | None = None,
        means: Sequence[float] | None = None,
        stds: Sequence[float] | None = None,
        max_log_ratio: float = MAX_LOG_RATIO,
    ) -> None:
        super().__init__(
            _encode, _decode, create_scaling_params(4, weights, means, stds, max_log_ratio)
        )


def create_scaling_params(
    width: int,
    weights: Sequence[float] | None,
    means: Sequence[float] | None,
    stds: Sequence[float] | None,
    max_log_ratio: float,
) -> tuple[float, ...]:
    """Return a delta coder's parameters: the two limits, `width` means and `width` weights."""
    if (weights is None) == (stds is None) or (weights is not None and means is not None):
        raise TypeError(
            "give either weights, such as (1, 1, 1, 1), or stds with optional means, "
            f"got weights={weights!r}, means={means!r}, stds={stds!r}"
        )
    for name, values in (("weights", weights), ("means", means), ("stds", stds)):
        if values is not None and check.get_length(values) != width:
            raise ValueError(f"{name} must be {width} numbers, got {values!r}")
    high = check.validate_number("max_log_ratio", max_log_ratio, 0)
    shifts = [0.0] * width if means is None else [check.validate_number("means", x) for x in means]
    if weights is not None:
        return -math.inf, high, *shifts, *(check.validate_positive("weights", x) for x in weights)
    assert stds is not None
    return -high, high, *shifts, *(1 / check.validate_positive("stds", x) for x in stds)


def scale_deltas(deltas: Row, params: Row) -> Row:
    """Convert unscaled deltas to codes, given the parameters from `create_scaling_params`."""
    means, weights = params[2 : 2 + len(deltas)], params[2 + len(deltas) :]
    return tuple((d - mean) * w for d, mean, w in zip(deltas, means, weights, strict=True))


def unscale_deltas(xp: Namespace, code: Row, params: Row) -> Row:
    """Invert `scale_deltas`, and clamp the two logarithms."""
    (low, high), means, weights = params[:2], params[2 : 2 + len(code)], params[2 + len(code) :]
    deltas = [c / w + mean for c, mean, w in zip(code, means, weights, strict=True)]
    return *deltas[:2], *(xp.minimum(xp.maximum(d, low), high) for d in deltas[2:4]), *deltas[4:]


def compute_log_ratio(xp: Namespace, length: Column, anchor_length: Column) -> Column:
    """Return the logarithm of a ratio of lengths, or 0 if either is 0."""
    ratio = length / divisor(xp, anchor_length)
    return xp.log(xp.where((ratio == 0) | (anchor_length == 0), 1.0, ratio))


def compute_deltas(xp: Namespace, box: Row, sides: Row, anchor: Row) -> Row:
    """Return the unscaled deltas of a box whose size is `sides`."""
    (dx, dy), (w, h), (aw, ah) = center_offset(box, anchor), sides, size(xp, anchor)
    shift = dx / divisor(xp, aw), dy / divisor(xp, ah)
    return *shift, compute_log_ratio(xp, w, aw), compute_log_ratio(xp, h, ah)


# Released pickles refer to `_encode` and `_decode` by name.
def _encode(xp: Namespace, box: Row, anchor: Row, *params: Column) -> Row:
    return scale_deltas(compute_deltas(xp, box, size(xp, box), anchor), params)


def _decode(xp: Namespace, code: Row, anchor: Row, *params: Column) -> Row:
    dx, dy, dw, dh = unscale_deltas(xp, code, params)
    (ax, ay), (aw, ah) = center(anchor), size(xp, anchor)
    return around(ax + dx * aw, ay + dy * ah, xp.exp(dw) * aw, xp.exp(dh) * ah)
