"""How much boxes overlap: as a matrix, row by row, as a loss, or as a list of pairs."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Literal

from anchorcore import _checks as check
from anchorcore.formulas import OVERLAPS
from anchorcore_backends import primitives
from anchorcore_backends.arrays import Array, as_float_operands, as_floats
from anchorcore_backends.compiler.formula import Column, Formula, Namespace, Row
from anchorcore_backends.compiler.graphs import bind_formula, unbind_formula
from anchorcore_backends.results import Pairs

#: The name of an overlap, or your own formula of two boxes.
type Kind = Literal["iou", "giou", "diou", "ciou", "iof", "ios"] | Formula
type Reduction = Literal["none", "mean", "sum"]


def get_overlap_formula(kind: Kind) -> Formula:
    """Return the formula that `kind` names or is."""
    return resolve_overlap(kind, OVERLAPS, 4)


def resolve_overlap(kind: str | Formula, overlaps: Mapping[Any, Formula], width: int) -> Formula:
    """Return one of `overlaps` by name, or a user's formula of two rows as it is at this call."""
    if not callable(kind):
        return check.get_option("kind", kind, overlaps)
    return kind if kind in overlaps.values() else bind_formula(kind, (width, width))


def iou(a: Array, b: Array, *, kind: Kind = "iou") -> Array:
    """Return the overlap of every box in `a` with every box in `b`.

    An empty box has IoU 0 with everything. A NaN shows in its own row or column.

    Args:
        a: ``(..., N, 4)`` corners.
        b: ``(..., M, 4)`` corners. Leading axes broadcast.
        kind: ``"iou"``, ``"giou"``, ``"diou"``, ``"ciou"``, ``"iof"`` (intersection over the area
            of `a`), ``"ios"`` (over the smaller area), or a formula.

    Returns:
        ``(..., N, M)``, with gradients.

    Examples:
        >>> ac.iou([[0, 0, 4, 3]], [[1, 0, 5, 3], [8, 8, 9, 9]])
        array([[0.6, 0. ]])
    """
    a, b = as_floats(a=a, b=b)
    a, b = check.validate_row_set("a", a), check.validate_row_set("b", b)
    if a.ndim > 2 and b.ndim > 2:
        check.validate_broadcast(2, a=a, b=b)
    return primitives.map_pairs(get_overlap_formula(kind), a, b)


def aligned_iou(a: Array, b: Array, *, kind: Kind = "iou") -> Array:
    """Return the ``(...)`` overlaps of ``(..., 4)`` boxes, row by row. `kind` is as in `iou`.

    Examples:
        >>> ac.aligned_iou([[0, 0, 4, 3], [0, 0, 1, 1]], [[1, 0, 5, 3], [3, 0, 4, 1]], kind="giou")
        array([ 0.6, -0.5])
    """
    return primitives.map_rows(get_overlap_formula(kind), *prepare_aligned_rows(a=a, b=b))


def iou_loss(pred: Array, target: Array, *, kind: Kind, reduction: Reduction = "none") -> Array:
    """Return ``1 - overlap`` of ``(..., 4)`` boxes, row by row.

    Values and gradients are finite for empty, inverted and identical boxes.

    Args:
        pred: Predicted corners.
        target: True corners.
        kind: As in `iou`.
        reduction: ``"none"``, ``"sum"`` or ``"mean"``. The mean of no boxes is 0.

    Examples:
        >>> ac.iou_loss([[0, 0, 4, 3]], [[1, 0, 5, 3]], kind="iou")
        array([0.4])
    """
    rows = prepare_aligned_rows(pred=pred, target=target)
    return compute_overlap_loss(get_overlap_formula(kind), *rows, reduction=reduction)


def overlapping_pairs(a: Array, b: Array, *, threshold: float = 0.0, kind: Kind = "iou") -> Pairs:
    """List the pairs whose overlap is above `threshold`, without making the matrix.

    The result's length depends on the data, so this synchronizes a GPU. On the CPU, ``"iou"``,
    ``"iof"`` and ``"ios"`` look only at boxes that are near each other.

    Args:
        a: ``(N, 4)`` corners.
        b: ``(M, 4)`` corners.
        threshold: Overlaps must be strictly above it, and for those three kinds above 0.
        kind: As in `iou`.

    Returns:
        ``(first, second, values)``: indices into `a` and `b`, in that order, and their overlaps.

    Examples:
        >>> ac.overlapping_pairs([[8, 8, 9, 9], [0, 0, 4, 3]], [[1, 0, 5, 3]])
        Pairs(first=array([1]), second=array([0]), values=array([0.6]))
    """
    a, b = as_floats(a=a, b=b)
    a, b = check.validate_unbatched_rows("a", a), check.validate_unbatched_rows("b", b)
    threshold = check.validate_number("threshold", threshold)
    return primitives.find_pairs_above(get_overlap_formula(kind), a, b, threshold=threshold)


def prepare_aligned_rows(width: int = 4, /, **named: Array) -> list[Array]:
    """Return the arguments as float ``(..., width)`` arrays that broadcast."""
    arrays = zip(named, as_float_operands(**named), strict=True)
    checked = {name: check.validate_rows(name, x, width) for name, x in arrays}
    check.validate_broadcast(1, **checked)
    return list(checked.values())


def compute_overlap_loss(
    overlap: Formula, pred: Array, target: Array, *, reduction: Reduction
) -> Array:
    """Return ``1 - overlap`` under a loss function's `reduction`, in one pass."""
    is_mean = check.get_option("reduction", reduction, {"none": False, "sum": False, "mean": True})
    overlap, constants = unbind_formula(overlap, ())
    count = max(_count_pairs(pred, target), 1) if is_mean else 1
    evaluate = primitives.map_rows if reduction == "none" else primitives.map_reduce
    formula = _OverlapLoss(overlap)
    return evaluate(formula, pred, target, values=(1 / count, *constants))


def _count_pairs(pred: Array, target: Array) -> int:
    if pred.shape == target.shape:
        return math.prod(pred.shape[:-1])
    return math.prod(primitives.get_loop_shape((pred, target), ()))


@dataclasses.dataclass(frozen=True)
class _OverlapLoss:
    """The formula of a loss. Equal overlaps give equal formulas, which share their kernels."""

    overlap: Formula

    def __call__(
        self, xp: Namespace, pred: Row, target: Row, scale: Column, *constants: Column
    ) -> Column:
        return (1 - self.overlap(xp, pred, target, *constants)) * scale
