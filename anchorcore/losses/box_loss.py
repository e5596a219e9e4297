"""Box regression losses of positive anchors, fused with the coder's formulas."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, cast

from anchorcore import _checks as check
from anchorcore import overlap
from anchorcore.assign.inputs import as_object_sets, pad_image_list
from anchorcore.assign.match import Match
from anchorcore.coders import DFL, Coder
from anchorcore.coders.distance import compute_distribution
from anchorcore.formulas import OVERLAPS
from anchorcore.losses.distributions import (
    MAX_LOSS_BINS,
    SIDE_COUNT,
    attach_gradient,
    compute_side_entropy,
    split_sides,
    sum_columns,
)
from anchorcore.losses.inputs import (
    Reduction,
    compute_scale,
    prepare_constant,
    prepare_normalizer,
    prepare_predictions,
    validate_object_shape,
)
from anchorcore.rotated import overlap as rotated_overlap
from anchorcore.rotated.formulas import OVERLAPS as ROTATED_OVERLAPS
from anchorcore_backends import primitives
from anchorcore_backends.arrays import Array, as_floats_like, stop_gradient
from anchorcore_backends.compiler.formula import (
    Column,
    Formula,
    Namespace,
    Range,
    Row,
    Table,
    all_finite,
)

type BoxLossKind = Literal["l1", "smooth_l1", "dfl", "probiou"] | overlap.Kind

_AXIS_COUNTS = {"sum": None, "image": 1, "anchor": 0}


def compute_box_loss(
    pred: Array,
    match: Match,
    boxes: Array | Sequence[Array],
    *,
    kind: BoxLossKind,
    coder: Coder | None = None,
    beta: float | None = None,
    weights: Array | None = None,
    normalizer: Array | float | None = None,
    reduction: Reduction = "sum",
) -> Array:
    """Return the box loss of the positive anchors, with gradients. Boxes may be rotated.

    - ``"l1"`` and ``"smooth_l1"`` compare `pred` with the encoded object, and sum the columns.
    - ``"dfl"`` is the cross-entropy with the two bins around a distance, averaged over the sides.
    - An overlap, such as ``"giou"``, ``"probiou"`` or a formula, gives 1 less the overlap of the
      decoded `pred` with the object.

    With no positives the loss and its gradient are 0. A prediction that is not finite, or a NaN in
    ``match.quality``, gives a NaN loss and gradient unless its anchor is ignored.

    Args:
        pred: ``(..., N, K)``, in any memory layout: what `coder` decodes, or else boxes.
        match: Any assigner's result.
        boxes: The objects, as the assigner got them.
        kind: One of the above.
        coder: Works on the anchors of `match`. ``"dfl"`` requires a `DFL`. With one, which may
            have at most 64 bins, the loss has first derivatives only.
        beta: For ``"smooth_l1"``: the error below which the loss is quadratic. By default 1.
        weights: ``(..., N)``: multiplies each anchor's loss. No gradient.
        normalizer: One number, or ``(...)`` with one per image. Divides the loss, where above 1.
        reduction: ``"sum"`` gives ``()``, ``"image"`` ``(...)`` and ``"anchor"`` ``(..., N)``.

    Examples:
        >>> boxes, coder = [[2, 0, 12, 10]], ac.coders.Delta(weights=(10, 10, 5, 5))
        >>> match = ac.assign.max_iou([[0, 0, 10, 10], [20, 0, 30, 10]], boxes)
        >>> deltas = np.zeros((2, 4))
        >>> float(ac.losses.compute_box_loss(deltas, match, boxes, kind="l1", coder=coder))
        2.0
    """
    axis_count = check.get_option("reduction", reduction, _AXIS_COUNTS)
    pred, match_quality = prepare_predictions("pred", pred, match)
    box_width = _validate_code_width(pred, coder)
    boxes = pad_image_list("boxes", boxes, math.nan, box_width)
    boxes = as_object_sets("boxes", as_floats_like("boxes", boxes, match_quality), box_width)
    validate_object_shape("boxes", boxes, match, box_width)
    if beta is not None and kind != "smooth_l1":
        raise ValueError(f"beta requires kind 'smooth_l1', got kind={kind!r}")
    if weights is not None:
        shape = match.index.shape
        weights = prepare_constant("weights", weights, match_quality, shape, "one per anchor")

    anchor_rows: list[Array] = []
    encode: Formula = _get_row
    decode: Formula = _get_row
    params: Sequence[float] = ()
    if coder is not None:
        anchors = match.anchors if match.grid is None else match.grid
        _, *anchor_rows = coder.promote_with_anchors("boxes", boxes, anchors)
        anchor_rows = [as_floats_like("anchors", rows, match_quality) for rows in anchor_rows]
        encode, decode, params = coder.get_formulas()
    compare, is_overlap = _select_comparison(kind, box_width, coder)
    formula = _BoxLoss(
        compare, is_overlap, encode, decode, len(anchor_rows), isinstance(coder, DFL)
    )
    rows = [pred, *anchor_rows]
    anchor_values = [match.index, match.ignored, match_quality, 1.0 if weights is None else weights]
    loop_axes, side = 1, []
    if isinstance(coder, DFL):
        logits, angles = pred, []
        if box_width == 5:
            logits, angles = pred[..., :-1], [pred[..., -1:]]
        code = coder.distances(stop_gradient(logits))
        code = primitives.join_rows(code, *angles) if angles else code
        rows = [split_sides(logits), *(x[..., None, :] for x in (code, *anchor_rows))]
        anchor_values = [x if isinstance(x, float) else x[..., None] for x in anchor_values]
        loop_axes, side = 2, [Range(SIDE_COUNT)]
        axis_count = None if axis_count is None else axis_count + 1
    values = [
        *side,
        *anchor_values,
        Table(stop_gradient(boxes), 2, loop_axes=loop_axes),
        prepare_normalizer(normalizer, match_quality, loop_axes),
        1.0 if beta is None else check.validate_positive("beta", beta),
        *params,
    ]
    if axis_count == 0:
        return primitives.map_rows(cast(Formula, formula), *rows, values=values)
    return primitives.map_reduce(
        cast(Formula, formula), *rows, values=values, axis_count=axis_count
    )


def _validate_code_width(pred: Array, coder: Coder | None) -> int:
    """Require the columns that `coder` decodes, and return the number of columns in a box."""
    if coder is None:
        if pred.shape[-1] not in (4, 5):
            raise ValueError(
                f"pred must have 4 columns, or 5 if rotated, without a coder, got {pred.shape[-1]}"
            )
        return int(pred.shape[-1])
    if not isinstance(coder, Coder):
        raise TypeError(f"coder must be None or a Coder, got {coder!r:.60}")
    code_width = coder.code_width
    if isinstance(coder, DFL):
        if coder.bins > MAX_LOSS_BINS:
            raise ValueError(f"coder must have at most {MAX_LOSS_BINS} bins, got {coder.bins}")
        code_width += 4 * (coder.bins - 1)
    check.validate_rows("pred", pred, code_width)
    return coder.box_width


def _select_comparison(kind: BoxLossKind, width: int, coder: Coder | None) -> tuple[Formula, bool]:
    """Return the formula of `kind`, and whether it is an overlap, which compares boxes."""
    if callable(kind):
        return (overlap if width == 4 else rotated_overlap).get_overlap_formula(kind), True
    if kind == "dfl" and not isinstance(coder, DFL):
        raise TypeError(f'kind="dfl" requires a coder such as ac.coders.DFL(16), got {coder!r:.60}')
    overlaps = OVERLAPS if width == 4 else ROTATED_OVERLAPS
    return check.get_option("kind", kind, _CODE_LOSSES | overlaps), kind in overlaps


class _BoxLoss(NamedTuple):
    """The loss of one anchor: `compare` on decoded boxes if it is an overlap, else on codes."""

    compare: Formula
    is_overlap: bool
    encode: Formula
    decode: Formula
    anchor_row_count: int
    has_bins: bool  # then `pred` is one side's logits, and the decoded code and side follow it

    def __call__(self, xp: Namespace, pred: Row, *operands: Any) -> Column:
        rest = list(operands)
        code = rest.pop(0) if self.has_bins else pred
        anchor_rows, rest = rest[: self.anchor_row_count], rest[self.anchor_row_count :]
        side = rest.pop(0) if self.has_bins else None
        index, ignored, match_quality, weight, boxes, normalizer, beta, *params = rest
        box, is_positive = boxes.get_row(index), index >= 0
        is_valid = all_finite(xp, (*pred, *code[SIDE_COUNT:])) & (match_quality == match_quality)
        # This term is NaN with a NaN gradient, or 0 with a zero gradient.
        signal = xp.where(ignored | is_valid, 0.0, math.nan) * xp.where(ignored, 0.0, pred[0])

        # Masked before the loss too, so that NaN at an ignored anchor stays out of the gradient.
        code = tuple(xp.where(is_positive, column, 0.0) for column in code)
        if self.has_bins:
            logits = tuple(xp.where(is_positive, column, 0.0) for column in pred)
            distribution = compute_distribution(xp, logits)
            code, weight = attach_gradient(xp, code, side, distribution.mean), weight / SIDE_COUNT
        if self.is_overlap:
            loss = 1 - self.compare(xp, self.decode(xp, code, *anchor_rows, *params), box)
        elif self.compare is compute_side_entropy:
            targets = self.encode(xp, box, *anchor_rows, *params)
            loss = compute_side_entropy(xp, logits, distribution, side, targets)
        else:
            targets = self.encode(xp, box, *anchor_rows, *params)
            errors = [xp.abs(a - b) for a, b in zip(code, targets, strict=True)]
            loss = sum_columns([self.compare(xp, error, beta) for error in errors])
        scale = compute_scale(xp, xp.where(is_positive, weight, 0.0), normalizer)
        return xp.where(is_positive, loss, 0.0) * scale + signal


def _get_row(_: Namespace, row: Row) -> Row:
    return row


def _compute_l1(_: Namespace, error: Column, _beta: Column) -> Column:
    return error


def _compute_smooth_l1(xp: Namespace, error: Column, beta: Column) -> Column:
    return xp.where(error < beta, 0.5 * error * error / beta, error - 0.5 * beta)


_CODE_LOSSES: dict[str, Formula] = {
    "l1": _compute_l1,
    "smooth_l1": _compute_smooth_l1,
    "dfl": compute_side_entropy,
}
