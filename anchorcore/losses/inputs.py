"""The arguments that losses share: predictions, the match, weights and the normalizer."""

from collections.abc import Sequence
from typing import Literal

from anchorcore import _checks as check
from anchorcore.assign.match import Match
from anchorcore_backends.arrays import (
    Array,
    as_float_operands,
    as_floats_like,
    as_integers,
    full,
    get_namespace,
    is_array,
    stop_gradient,
)
from anchorcore_backends.compiler.formula import Column, Namespace

type Reduction = Literal["sum", "image", "anchor"]


def prepare_predictions(name: str, x: Array, match: Match) -> tuple[Array, Array]:
    """Return ``(..., N, K)`` predictions, and ``match.quality`` in the loss's float dtype.

    Only the predictions decide that dtype, so that float64 objects cause no copy of them.
    """
    if not isinstance(match, Match):
        raise TypeError(f"match must be an assigner's Match, got a {type(match).__name__}")
    (x,) = as_float_operands(match.quality, **{name: x})
    as_integers("match", match.index, x)  # validates the library and the device
    if tuple(x.shape[:-1]) != tuple(match.index.shape) or x.shape[-1] == 0:
        expected = ", ".join(map(str, match.index.shape))
        raise ValueError(
            f"{name} must have shape ({expected}, K) with K >= 1, a row per anchor of match, "
            f"got {tuple(x.shape)}"
        )
    xp = get_namespace(x)
    dtype = xp.float64 if x.dtype == xp.float64 else xp.float32
    if match.quality.dtype == dtype:
        return x, match.quality
    return x, as_floats_like("match", match.quality, full((0,), 0, x, dtype))


def prepare_constant(name: str, x: Array, like: Array, shape: Sequence[int], reason: str) -> Array:
    """Return an array of an exact `shape` in the dtype of `like`, without gradients."""
    x = stop_gradient(as_floats_like(name, x, like))
    check.validate_shape(name, x, shape, reason)
    return x


def prepare_normalizer(normalizer: Array | float | None, like: Array, axis_count: int) -> Array:
    """Return a normalizer that broadcasts with `axis_count` axes after the images of `like`."""
    if normalizer is None:
        return 1.0
    if not is_array(normalizer) and check.is_number(normalizer):
        return check.validate_non_negative("normalizer", normalizer)
    normalizer = stop_gradient(as_floats_like("normalizer", normalizer, like))
    if not is_broadcastable(normalizer.shape, like.shape[:-1]):
        raise ValueError(
            f"normalizer must be one number or have shape {tuple(like.shape[:-1])}, one per image, "
            f"got {tuple(normalizer.shape)}"
        )
    return normalizer[(..., *[None] * axis_count)] if normalizer.ndim else normalizer


def validate_object_shape(name: str, x: Array, match: Match, *row_shape: int) -> None:
    """Require ``(..., G, *row_shape)``, with leading axes that broadcast to those of `match`."""
    expected = match.num_objects, *row_shape
    batch_shape, object_shape = x.shape[: -len(expected)], x.shape[-len(expected) :]
    if tuple(object_shape) != expected or not is_broadcastable(batch_shape, match.index.shape[:-1]):
        raise ValueError(
            f"{name} must have shape {(*match.index.shape[:-1], *expected)}, for the objects that "
            f"the assigner got, got {tuple(x.shape)}"
        )


def is_broadcastable(shape: Sequence[int], target: Sequence[int]) -> bool:
    """Tell whether `shape` broadcasts to `target`."""
    sizes = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(size in (1, expected) for size, expected in sizes)


def compute_scale(xp: Namespace, weight: Column, normalizer: Column) -> Column:
    """Divide a weight by the normalizer, or by 1 if that is larger."""
    return weight / xp.maximum(normalizer, 1.0)
