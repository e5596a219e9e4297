"""Losses of boxes whose sides are distributions, as in GFL and YOLOv8.

Their formulas loop over the four sides, and take the logits of one side. A formula of all 64 logits
would take Triton over a minute to compile backward. Each side evaluates the whole box's loss on
distances that were decoded beforehand, and contributes a quarter of it and its own gradient.
"""

import functools
import operator
from collections.abc import Sequence

from anchorcore.coders.distance import Distribution
from anchorcore_backends.arrays import Array, get_namespace
from anchorcore_backends.compiler.formula import Column, Namespace, Row

SIDE_COUNT = 4
#: The most bins of a side in a loss, whose compile time grows with them. Detectors have 8 to 33.
MAX_LOSS_BINS = 64


def split_sides(logits: Array) -> Array:
    """Return a ``(..., 4, bins)`` view of ``(..., 4 * bins)`` logits."""
    shape = *logits.shape[:-1], SIDE_COUNT, logits.shape[-1] // SIDE_COUNT
    return get_namespace(logits).reshape(logits, shape)


def sum_columns(columns: Sequence[Column]) -> Column:
    """Add one or more columns."""
    return functools.reduce(operator.add, columns)


def attach_gradient(xp: Namespace, distances: Row, side: Column, mean: Column) -> Row:
    """Return constant `distances`, with four times the gradient of `mean` at index `side`."""
    zero = (mean - xp.stop_gradient(mean)) * float(SIDE_COUNT)
    return tuple(x + xp.where(side == index, zero, 0.0) for index, x in enumerate(distances))


def compute_side_entropy(
    xp: Namespace, logits: Row, distribution: Distribution, side: Column, targets: Row
) -> Column:
    """Return the cross-entropy with the two bins around the target distance at index `side`."""
    target = targets[0]
    for index in range(1, SIDE_COUNT):
        target = xp.where(side == index, targets[index], target)
    shares = [1 - xp.abs(target - float(index)) for index in range(len(logits))]
    terms = [
        xp.where(share < 0, 0.0, share) * (logit - distribution.peak)
        for share, logit in zip(shares, logits, strict=True)
    ]
    return xp.log(distribution.total) - sum_columns(terms)
