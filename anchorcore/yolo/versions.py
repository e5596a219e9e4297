"""What differs between YOLO's versions: a table, and the formulas of their boxes.

An *activated* value is a channel after its sigmoid, or the raw value if the channel has none.
"""

import math
from typing import NamedTuple

from anchorcore import formulas
from anchorcore.coders.delta import compute_log_ratio
from anchorcore.coders.distance import decode_distances, encode_distances
from anchorcore.rotated.distance import decode_rotated_distances
from anchorcore_backends.compiler.formula import Column, Formula, Namespace, Row

#: Far above any real box, and low enough that the product of two sides stays finite.
_MAX_LOG_RATIO = 30.0
#: A sigmoid reaches neither 0 nor 1, so targets stay this far from both.
_SIGMOID_MARGIN = 1e-6


class Prior(NamedTuple):
    """A row of a head's priors. Each field is ``(x, y)``. Without anchors, size is stride."""

    center: Row
    size: Row
    stride: Row


def unpack_prior(columns: Row) -> Prior:
    """Name the six columns of a prior."""
    x, y, width, height, stride_x, stride_y = columns
    return Prior((x, y), (width, height), (stride_x, stride_y))


def _clamp_probability(xp: Namespace, x: Column) -> Column:
    return xp.minimum(xp.maximum(x, _SIGMOID_MARGIN), 1 - _SIGMOID_MARGIN)


def _decode_center(offset: Row, prior: Prior, scale_xy: Column) -> Row:
    """Move the center across `scale_xy` cells about its cell's center, as `offset` goes to 1."""
    axes = zip(offset, prior.center, prior.stride, strict=True)
    return tuple(center + (x - 0.5) * scale_xy * stride for x, center, stride in axes)


def _encode_center(box: Row, prior: Prior, scale_xy: Column) -> Row:
    axes = zip(formulas.center(box), prior.center, prior.stride, strict=True)
    return tuple((x - center) / (scale_xy * stride) + 0.5 for x, center, stride in axes)


def _decode_exp_box(xp: Namespace, code: Row, prior: Prior, scale_xy: Column) -> Row:
    x, y, *log_size = code
    pairs = zip(log_size, prior.size, strict=True)
    size = (xp.exp(xp.minimum(value, _MAX_LOG_RATIO)) * anchor for value, anchor in pairs)
    return formulas.around(*_decode_center((x, y), prior, scale_xy), *size)


def _encode_exp_box(xp: Namespace, box: Row, prior: Prior, scale_xy: Column) -> Row:
    pairs = zip(formulas.size(xp, box), prior.size, strict=True)
    return *_encode_center(box, prior, scale_xy), *(compute_log_ratio(xp, *pair) for pair in pairs)


def _decode_square_box(_: Namespace, code: Row, prior: Prior, scale_xy: Column) -> Row:
    x, y, *root_size = code
    size = ((2 * value) ** 2 * anchor for value, anchor in zip(root_size, prior.size, strict=True))
    return formulas.around(*_decode_center((x, y), prior, scale_xy), *size)


def _encode_square_box(xp: Namespace, box: Row, prior: Prior, scale_xy: Column) -> Row:
    pairs = zip(formulas.size(xp, box), prior.size, strict=True)
    size = (xp.sqrt(xp.maximum(side / anchor, _SIGMOID_MARGIN**2)) * 0.5 for side, anchor in pairs)
    return *_encode_center(box, prior, scale_xy), *size


def _decode_distance_box(xp: Namespace, code: Row, prior: Prior, _scale_xy: Column) -> Row:
    return decode_distances(xp, code, (*prior.center, *prior.stride))


def _encode_distance_box(xp: Namespace, box: Row, prior: Prior, _scale_xy: Column) -> Row:
    return encode_distances(xp, box, (*prior.center, *prior.stride), -math.inf, math.inf)


class BoxCode(NamedTuple):
    """The formulas of four box channels. Each takes a row, a prior and `scale_xy`."""

    decode: Formula
    decode_activated: Formula
    encode: Formula
    encode_activated: Formula
    sigmoid_count: int  # the first channels have sigmoids


def _create_box_code(decode_box: Formula, encode_box: Formula, sigmoid_count: int) -> BoxCode:
    """Derive a `BoxCode` from formulas of activated values."""

    def decode_activated(xp: Namespace, code: Row, prior: Row, scale_xy: Column) -> Row:
        return tuple(decode_box(xp, code, unpack_prior(prior), scale_xy))

    def decode(xp: Namespace, raw: Row, prior: Row, scale_xy: Column) -> Row:
        code = *map(xp.sigmoid, raw[:sigmoid_count]), *raw[sigmoid_count:]
        return decode_activated(xp, code, prior, scale_xy)

    def encode_activated(xp: Namespace, box: Row, prior: Row, scale_xy: Column) -> Row:
        code = encode_box(xp, box, unpack_prior(prior), scale_xy)
        return *(_clamp_probability(xp, x) for x in code[:sigmoid_count]), *code[sigmoid_count:]

    def encode(xp: Namespace, box: Row, prior: Row, scale_xy: Column) -> Row:
        code = encode_activated(xp, box, prior, scale_xy)
        return *(xp.log(x / (1 - x)) for x in code[:sigmoid_count]), *code[sigmoid_count:]

    return BoxCode(decode, decode_activated, encode, encode_activated, sigmoid_count)


def _decode_oriented_radians(xp: Namespace, distances: Row, prior: Row, angle: Column) -> Row:
    """Return the rotated box of four distances in strides, and an angle in radians."""
    center, _, stride = unpack_prior(prior)
    return decode_rotated_distances(xp, (*distances, angle), (*center, *stride))


def _decode_oriented_activated(xp: Namespace, distances: Row, prior: Row, value: Column) -> Row:
    return _decode_oriented_radians(xp, distances, prior, (value - 0.25) * math.pi)


def _decode_oriented_logit(xp: Namespace, distances: Row, prior: Row, logit: Column) -> Row:
    return _decode_oriented_activated(xp, distances, prior, xp.sigmoid(logit))


class Version(NamedTuple):
    """One kind of head."""

    code: BoxCode
    has_anchors: bool = False
    anchor_first: bool = True  # the order of a level's rows: see `rows`
    scale_xy: float | None = 1.0  # the default span of a center, in cells; None: it must be given
    takes_scale_xy: bool = False
    #: The default number of bins of each distance. None: no distances, and an objectness channel.
    reg_max: int | None = None
    decode_oriented: Formula | None = None  # takes the distances, a prior and the last channel
    decode_oriented_activated: Formula | None = None
    keypoint_scale: float | None = None  # the strides that a raw keypoint's unit spans
    keypoint_origin: float = 0.0  # in strides, from the cell's center


_V3 = Version(_create_box_code(_decode_exp_box, _encode_exp_box, 2), True, anchor_first=False)
_V5 = Version(
    _create_box_code(_decode_square_box, _encode_square_box, 4),
    has_anchors=True,
    scale_xy=2.0,
    takes_scale_xy=True,
)
_V8 = Version(
    _create_box_code(_decode_distance_box, _encode_distance_box, 0),
    reg_max=16,
    decode_oriented=_decode_oriented_logit,
    decode_oriented_activated=_decode_oriented_activated,
    keypoint_scale=2.0,
    keypoint_origin=-0.5,
)

VERSIONS = {
    "v3": _V3,
    "v4": _V3._replace(scale_xy=None, takes_scale_xy=True),
    "v5": _V5,
    "v7": _V5,
    "yolox": Version(_create_box_code(_decode_exp_box, _encode_exp_box, 0)),
    **dict.fromkeys(["v8", "v9", "v10", "v11", "v12"], _V8),
    "v26": Version(
        _V8.code,
        reg_max=1,
        decode_oriented=_decode_oriented_radians,
        decode_oriented_activated=_decode_oriented_radians,
        keypoint_scale=1.0,
    ),
}
