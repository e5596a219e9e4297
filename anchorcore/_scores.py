"""Checks of the scale of scores and of their thresholds. Values are read only on the CPU."""

import math
from collections.abc import Sequence

import numpy as np

from anchorcore import _checks as check
from anchorcore_backends.arrays import Array, as_floats_like, is_array, to_numpy
from anchorcore_backends.dispatch import can_read_values

#: One threshold, or one per class.
type ScoreThreshold = float | Sequence[float] | Array


def get_dtype_name(x: object) -> str:
    """Return the name of an array's dtype in any library, or an empty string for a list."""
    return str(getattr(x, "dtype", "")).rpartition(".")[2] if is_array(x) else ""


def validate_probabilities(name: str, scores: Array) -> None:
    """Require that the finite entries of ``(N,)`` scores are from 0 to 1."""
    if type(values := scores) is not np.ndarray:
        if not can_read_values(scores):
            return
        values = to_numpy(scores)
    # For few scores, this is several times faster than `min` and `max`.
    if not len(values) or (values.item(values.argmin()) >= 0 and values.item(values.argmax()) <= 1):
        return
    if len(invalid := values[np.isfinite(values) & ((values < 0) | (values > 1))]):
        raise ValueError(
            f"{name} must be probabilities from 0 to 1, got {invalid[0]:g}: apply the sigmoid to "
            "logits, and rescale percentages or quantized values"
        )


def convert_score_threshold(threshold: ScoreThreshold, like: Array, class_count: int) -> Array:
    """Return one threshold as a float, or one per class as an array beside `like`."""
    if check.is_number(threshold):
        return check.validate_number("score_threshold", threshold)
    per_class = as_floats_like("score_threshold", threshold, like)
    check.validate_shape("score_threshold", per_class, [class_count], "one per class")
    return per_class


def validate_threshold_scale(threshold: ScoreThreshold, scores: Array | None = None) -> None:
    """Reject a finite threshold above 1 for probabilities, as when 25 stands for 0.25.

    `scores` are read only for such a threshold. None means that they are known to be probabilities.
    """
    if type(threshold) is float and threshold <= 1:
        return
    if is_array(threshold) and not can_read_values(threshold):
        return
    values = check.to_python(threshold)
    for value in [values] if check.is_number(values) else values:
        if 1 < value < math.inf and (scores is None or _are_probabilities(scores)):
            raise ValueError(
                f"score_threshold must be at most 1 for scores from 0 to 1, got {value:g}: "
                "it is a probability, not a percentage"
            )


def _are_probabilities(scores: Array) -> bool:
    if not can_read_values(scores):
        return False
    values = to_numpy(scores)
    return bool(values.size and not ((values < 0) | (values > 1)).any())
