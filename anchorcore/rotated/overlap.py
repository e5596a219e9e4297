"""How much rotated boxes overlap: as a matrix, row by row, as a loss, or as a list of pairs."""

from typing import Literal

from anchorcore import _checks as check
from anchorcore.overlap import (
    Reduction,
    compute_overlap_loss,
    prepare_aligned_rows,
    resolve_overlap,
)
from anchorcore.rotated.formulas import OVERLAPS
from anchorcore_backends import primitives
from anchorcore_backends.arrays import Array, as_floats
from anchorcore_backends.compiler.formula import Formula
from anchorcore_backends.results import Pairs

#: The name of an overlap, or your own formula of two rotated boxes.
type Kind = Literal["iou", "iof", "probiou"] | Formula


def get_overlap_formula(kind: Kind) -> Formula:
    """Return the formula that `kind` names or is."""
    return resolve_overlap(kind, OVERLAPS, 5)


def iou(a: Array, b: Array, *, kind: Kind = "iou") -> Array:
    """Return the overlap of every rotated box in `a` with every one in `b`.

    An empty box has overlap 0 with everything. A box that is not finite gives NaN in its own row
    or column.

    Args:
        a: ``(..., N, 5)`` as ``cx, cy, w, h, angle``, in radians from +x towards +y.
        b: ``(..., M, 5)``. Leading axes broadcast.
        kind: ``"iou"``, ``"iof"`` (intersection over the area of `a`), ``"probiou"`` (the
            likeness of the boxes as Gaussians, which YOLO's oriented models use), or a formula.

    Returns:
        ``(..., N, M)``, with gradients.

    Examples:
        >>> ac.rotated.iou([[0, 0, 4, 4, 0]], [[0, 0, 4, 4, np.pi / 4], [9, 9, 4, 4, 0]])
        array([[0.70710678, 0.        ]])
    """
    a, b = as_floats(a=a, b=b)
    a, b = check.validate_row_set("a", a, 5), check.validate_row_set("b", b, 5)
    if a.ndim > 2 and b.ndim > 2:
        check.validate_broadcast(2, a=a, b=b)
    return primitives.map_pairs(get_overlap_formula(kind), a, b)


def aligned_iou(a: Array, b: Array, *, kind: Kind = "iou") -> Array:
    """Return the ``(...)`` overlaps of ``(..., 5)`` boxes, row by row. `kind` is as in `iou`.

    Examples:
        >>> ac.rotated.aligned_iou([[0, 0, 6, 2, 0]], [[0, 0, 6, 2, np.pi / 2]])
        array([0.2])
    """
    return primitives.map_rows(get_overlap_formula(kind), *prepare_aligned_rows(5, a=a, b=b))


def iou_loss(pred: Array, target: Array, *, kind: Kind, reduction: Reduction = "none") -> Array:
    """Return ``1 - overlap`` of ``(..., 5)`` boxes, row by row.

    Values and gradients are finite for empty and identical boxes, and for parallel or shared
    edges. Boxes that are apart have no gradient under ``"iou"``; ``"probiou"`` reaches further.

    Args:
        pred: Predicted boxes.
        target: True boxes.
        kind: As in `iou`.
        reduction: ``"none"``, ``"sum"`` or ``"mean"``. The mean of no boxes is 0.

    Examples:
        >>> ac.rotated.iou_loss([[0, 0, 6, 2, 0]], [[0, 0, 6, 2, np.pi / 2]], kind="iou")
        array([0.8])
    """
    rows = prepare_aligned_rows(5, pred=pred, target=target)
    return compute_overlap_loss(get_overlap_formula(kind), *rows, reduction=reduction)


def overlapping_pairs(a: Array, b: Array, *, threshold: float = 0.0, kind: Kind = "iou") -> Pairs:
    """List the pairs whose overlap is above `threshold`, without making the matrix.

    The result's length depends on the data, so this synchronizes a GPU.

    Args:
        a: ``(N, 5)`` boxes.
        b: ``(M, 5)`` boxes.
        threshold: Overlaps must be strictly above it, and above 0.
        kind: As in `iou`.

    Returns:
        ``(first, second, values)``: indices into `a` and `b`, in that order, and their overlaps.

    Examples:
        >>> ac.rotated.overlapping_pairs([[9, 9, 1, 1, 0], [0, 0, 6, 2, 0]], [[0, 0, 2, 6, 0]])
        Pairs(first=array([1]), second=array([0]), values=array([0.2]))
    """
    a, b = as_floats(a=a, b=b)
    a, b = check.validate_unbatched_rows("a", a, 5), check.validate_unbatched_rows("b", b, 5)
    threshold = check.validate_number("threshold", threshold)
    return primitives.find_pairs_above(get_overlap_formula(kind), a, b, threshold=threshold)
