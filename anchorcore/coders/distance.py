"""The distances from a point to a box's sides: FCOS, and as distributions GFL and YOLOv8."""

import dataclasses
import functools
import math
from typing import Any, Literal, NamedTuple, cast

from anchorcore import _checks as check
from anchorcore.anchors.grid import Anchors, get_anchor_boxes
from anchorcore.coders.base import Coder
from anchorcore.formulas import center, divisor, size
from anchorcore_backends.arrays import Array, as_float_operands, get_namespace, is_last_axis_packed
from anchorcore_backends.compiler.formula import Column, Formula, Namespace, Row
from anchorcore_backends.dispatch import is_launch_bound
from anchorcore_backends.primitives import join_rows, map_rows

type Unit = Literal["pixels", "strides", "anchors"]

#: The maximum number of bins. Detectors have 8 to 33, and a formula's size is linear in it.
MAX_BINS = 256
#: Up to this many bins, one unrolled kernel decodes all four sides. More would compile slowly.
_MAX_FUSED_BINS = 40


class Distance(Coder):
    """Codes a box as the distances ``(left, top, right, bottom)`` from a point to its sides.

    The point is the anchor's center. A side on the wrong side of it has a negative distance.

    Args:
        unit: What distances are measured in, which decides what `anchors` may be.
            ``"pixels"``: the boxes' own unit (mmdet); `Anchors`, ``(..., 4)`` boxes or
            ``(..., 2)`` points. ``"anchors"``: the anchor's width and height (torchvision);
            `Anchors` or boxes. ``"strides"``: the stride of the anchor's level; only `Anchors`.
        max_distance: If given, encoding limits the distances to between 0 and this many units.

    Examples:
        >>> ac.coders.Distance(unit="pixels").encode([0, 4, 32, 16], anchors=[8, 8])
        array([ 8.,  4., 24.,  8.])
        >>> points = ac.anchors.points((16, 16), [16])
        >>> ac.coders.Distance(unit="strides").decode([[0.5, 0.25, 1.5, 0.5]], anchors=points)
        array([[ 0.,  4., 32., 16.]], dtype=float32)
    """

    _has_builtin_formulas = True

    def __init__(self, *, unit: Unit, max_distance: float | None = None) -> None:
        frame, self.unit = check.get_option("unit", unit, _FRAMES), unit
        limits = -math.inf, math.inf
        if max_distance is not None:
            limits = 0.0, check.validate_positive("max_distance", max_distance)
        formulas = self._get_frame_formulas()
        encode, decode = (cast(Formula, _Framed(formula, frame)) for formula in formulas)
        super().__init__(encode, decode, limits, code_width=self.box_width)

    @staticmethod
    def _get_frame_formulas() -> tuple[Formula, Formula]:
        return encode_distances, decode_distances

    def promote_with_anchors(self, name: str, x: Array, anchors: Anchors | Array) -> list[Array]:
        """Return `x`, then the points or boxes of `anchors` and any strides, in one float dtype."""
        if self.unit != "strides":
            x, anchors = as_float_operands(**{name: x, "anchors": get_anchor_boxes(anchors)})
            is_point = self.unit == "pixels" and tuple(anchors.shape[-1:]) == (2,)
            rows = [anchors if is_point else check.validate_rows("anchors", anchors)]
        elif isinstance(anchors, Anchors):
            x, *rows = as_float_operands(
                **{name: x}, anchors=anchors.centers, strides=anchors.strides
            )
        else:
            raise TypeError(
                f'anchors must be Anchors for unit="strides", got {type(anchors).__name__}: '
                'use ac.anchors.points, or unit="pixels" for an array of points'
            )
        return [x, *rows]


class BinTargets(NamedTuple):
    """The two bins around each distance. Their weights sum to 1, and their mean is the distance."""

    lower: Array
    """``(..., 4)`` integers: the bin at or below the distance."""
    lower_weight: Array
    """``(..., 4)``: the weight of that bin's cross-entropy."""
    upper_weight: Array
    """``(..., 4)``: the weight of bin ``lower + 1``."""


class DFL(Distance):
    """Codes each distance as a distribution over the integers ``0 .. bins - 1``.

    `decode` takes the logits. `encode` gives four distances, limited to ``bins - 1.01`` so that
    each has a bin above it, and `bin_targets` turns those into the distribution focal loss's
    targets.

    Args:
        bins: 16 for YOLOv8 and later; mmdet's ``reg_max`` plus 1. From 2 to 256.
        unit: As in `Distance`.

    Examples:
        >>> coder, points = ac.coders.DFL(4), ac.anchors.points((16, 16), [16])
        >>> coder.decode(np.zeros((1, 16)), anchors=points)
        array([[-16., -16.,  32.,  32.]])
        >>> coder.bin_targets(coder.encode([[0, 4, 36, 24]], anchors=points))
        BinTargets(lower=array([[0, 0, 1, 1]]),
                   lower_weight=array([[0.5 , 0.75, 0.25, 1.  ]], dtype=float32),
                   upper_weight=array([[0.5 , 0.25, 0.75, 0.  ]], dtype=float32))
    """

    def __init__(self, bins: int, *, unit: Unit = "strides") -> None:
        self.bins = check.validate_count("bins", bins, 2)
        if self.bins > MAX_BINS:
            raise ValueError(f"bins must be at most {MAX_BINS}, got {bins}")
        super().__init__(unit=unit, max_distance=self.bins - 1.01)

    def decode(self, deltas: Array, *, anchors: Anchors | Array) -> Array:
        """Decode ``(..., N, 4 * bins)`` logits to ``(..., N, 4)`` corners, with gradients."""
        logits, *anchor_rows = self.promote_with_anchors("logits", deltas, anchors)
        stop = 4 * self.bins
        logits = check.validate_rows("logits", logits, stop + self.box_width - 4)
        if self.bins <= _MAX_FUSED_BINS and is_launch_bound(logits):
            check.validate_broadcast(1, logits=logits, anchors=anchor_rows[0])
            formula = _DistributionDecoder(self._decode, self.bins)
            return map_rows(formula, logits, *anchor_rows, values=self._params)
        if self.box_width == 4:
            return super().decode(self.distances(logits), anchors=anchors)
        codes = join_rows(self.distances(logits[..., :stop]), logits[..., stop:])
        return super().decode(codes, anchors=anchors)

    def distances(self, logits: Array) -> Array:
        """Return the ``(..., 4)`` expected distances of ``(..., 4 * bins)`` logits.

        A side's bins are adjacent. A transposed view of a channels-first head is read in place.
        """
        (logits,) = as_float_operands(logits=logits)
        logits, xp = check.validate_rows("logits", logits, 4 * self.bins), get_namespace(logits)
        by_side = xp.reshape(logits, (*logits.shape[:-1], 4, self.bins))
        if logits.ndim == 1 or is_last_axis_packed(logits):
            return map_rows(_compute_expected_bin, by_side)
        # In a channels-first head the anchor axis is contiguous, so it must be the innermost loop.
        return xp.matrix_transpose(map_rows(_compute_expected_bin, xp.moveaxis(by_side, -2, -3)))

    def bin_targets(self, distances: Array) -> BinTargets:
        """Split each of ``(..., 4)`` encoded distances between the two bins around it."""
        (distances,) = as_float_operands(distances=distances)
        values = [check.validate_rows("distances", distances), self.bins - 1.0]
        return BinTargets(**map_rows(_split_between_bins, values=values))


def compute_side_distances(point: Row, box: Row) -> Row:
    """Return the distances from a point to a box's sides, which are positive inside it."""
    return point[0] - box[0], point[1] - box[1], box[2] - point[0], box[3] - point[1]


def _compute_distances_from_center(anchor: Row, box: Row) -> Row:
    """Return the distances from an anchor box's center, without rounding that center first."""
    x1, y1, x2, y2 = anchor
    half_width, half_height = (x2 - x1) * 0.5, (y2 - y1) * 0.5
    left, top = x1 - box[0] + half_width, y1 - box[1] + half_height
    return left, top, box[2] - x2 + half_width, box[3] - y2 + half_height


# Released pickles refer to `_Framed` and to these three functions by name.
def _in_pixels(_: Namespace, anchor: Row) -> Row:
    return (*anchor, 1.0, 1.0) if len(anchor) == 2 else (*center(anchor), 1.0, 1.0, *anchor)


def _in_strides(_: Namespace, point: Row, stride: Row) -> Row:
    return *point, *stride


def _in_anchor_sizes(xp: Namespace, anchor: Row) -> Row:
    return *center(anchor), *(divisor(xp, side) for side in size(xp, anchor)), *anchor


class _Framed(NamedTuple):
    """Calls `formula` with the frame of an anchor. Unlike a closure, it can be pickled.

    A frame is ``(x, y, unit_x, unit_y)``. If the anchor is a box, its corners follow.
    """

    formula: Formula
    frame: Formula

    def __call__(self, xp: Namespace, x: Row, *operands: Any) -> Any:
        *anchor, low, high = operands
        return self.formula(xp, x, self.frame(xp, *anchor), low, high)


_FRAMES: dict[str, Formula] = {
    "pixels": _in_pixels,
    "strides": _in_strides,
    "anchors": _in_anchor_sizes,
}


def encode_distances(xp: Namespace, box: Row, frame: Row, low: Column, high: Column) -> Row:
    """Return the distances in a `frame` ``(x, y, unit_x, unit_y)``, from `low` to `high`."""
    _, _, unit_x, unit_y, *anchor = frame
    distances = (
        _compute_distances_from_center(tuple(anchor), box)
        if anchor
        else compute_side_distances(frame, box)
    )
    pairs = zip(distances, (unit_x, unit_y) * 2, strict=True)
    return tuple(xp.minimum(xp.maximum(distance / unit, low), high) for distance, unit in pairs)


def decode_distances(_: Namespace, code: Row, frame: Row, *_limits: Column) -> Row:
    """Invert `encode_distances`."""
    (left, top, right, bottom), (x, y, unit_x, unit_y, *_anchor) = code, frame
    return x - left * unit_x, y - top * unit_y, x + right * unit_x, y + bottom * unit_y


# Released pickles refer to the two formulas by these names.
_encode, _decode = encode_distances, decode_distances


class Distribution(NamedTuple):
    """The softmax of one side's logits. Its normalizer is ``total * exp(peak)``."""

    mean: Column
    peak: Column
    total: Column


def compute_distribution(xp: Namespace, logits: Row) -> Distribution:
    """Return the expected bin of one side's logits, and the normalizer of their softmax."""
    peak = functools.reduce(xp.maximum, map(xp.stop_gradient, logits))
    suffix_sum = moment = xp.exp(logits[-1] - peak)
    for logit in logits[-2:0:-1]:  # bin n is in n suffix sums, so their sum is the first moment
        suffix_sum = suffix_sum + xp.exp(logit - peak)
        moment = moment + suffix_sum
    total = suffix_sum + xp.exp(logits[0] - peak)
    return Distribution(moment / total, peak, total)


@dataclasses.dataclass(frozen=True)
class _DistributionDecoder:
    """The formula that decodes four sides' logits, which any other columns of a code follow."""

    decode: Formula
    bins: int

    def __call__(self, xp: Namespace, logits: Row, *operands: Any) -> Any:
        starts = range(0, 4 * self.bins, self.bins)
        distances = [
            _compute_expected_bin(xp, logits[start : start + self.bins]) for start in starts
        ]
        return self.decode(xp, (*distances, *logits[4 * self.bins :]), *operands)


def _compute_expected_bin(xp: Namespace, logits: Row) -> Column:
    return compute_distribution(xp, logits).mean


def _split_between_bins(xp: Namespace, distance: Column, last_bin: Column) -> dict[str, Column]:
    distance = xp.minimum(xp.maximum(distance, 0.0), last_bin)
    lower = xp.minimum(xp.floor(xp.where(distance > 0, distance, 0.0)), last_bin - 1)  # 0 for NaN
    weight = distance - lower
    return {"lower": xp.astype(lower, xp.int64), "lower_weight": 1 - weight, "upper_weight": weight}
