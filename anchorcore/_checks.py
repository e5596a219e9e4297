"""Argument validation. It reads shapes and numbers, never the values of boxes, scores or labels."""

import math
import numbers
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from anchorcore_backends.arrays import Array, get_namespace, is_array, to_numpy


def validate_rows(name: str, x: Array, width: int = 4) -> Array:
    """Return `x`, which must be ``(..., width)``. An empty list counts as no rows."""
    if x.ndim and x.shape[-1] == width:
        return x
    if tuple(x.shape) == (0,):
        return get_namespace(x).reshape(x, (0, width))
    raise ValueError(f"{name} must have shape (..., {width}), got {tuple(x.shape)}")


def validate_row_set(name: str, x: Array, width: int = 4) -> Array:
    """Return `x`, which must be ``(..., N, width)``."""
    if x.ndim >= 2 and x.shape[-1] == width:
        return x
    if tuple(x.shape) == (0,):
        return validate_rows(name, x, width)
    raise ValueError(f"{name} must have shape (..., N, {width}), got {tuple(x.shape)}")


def validate_unbatched_rows(name: str, x: Array, width: int = 4) -> Array:
    """Return `x`, which must be ``(N, width)``."""
    if (x.ndim == 2 and x.shape[1] == width) or tuple(x.shape) == (0,):
        return validate_rows(name, x, width)
    raise ValueError(f"{name} must have shape (N, {width}), got {tuple(x.shape)}")


def validate_shape(name: str, x: Array, expected: Sequence[int], reason: str) -> None:
    """Require the shape `expected`. `reason` explains it in the message, as in "one per box"."""
    if tuple(x.shape) != tuple(expected):
        raise ValueError(
            f"{name} must have shape {tuple(expected)}, {reason}, got {tuple(x.shape)}"
        )


def validate_broadcast(core_axis_count: int, /, **arrays: Array) -> None:
    """Require that the arrays broadcast, except in their last `core_axis_count` axes."""
    shapes = [x.shape[:-core_axis_count] for x in arrays.values()]
    if all(leading == shapes[0] for leading in shapes[1:]):
        return
    for axis in range(1, max(map(len, shapes)) + 1):
        sizes = [
            leading[-axis] for leading in shapes if len(leading) >= axis and leading[-axis] != 1
        ]
        if any(size != sizes[0] for size in sizes):
            received = " and ".join(str(tuple(x.shape)) for x in arrays.values())
            raise ValueError(
                f"the leading axes of {' and '.join(arrays)} must broadcast, got {received}"
            )


def get_option[T](name: str, value: Any, options: Mapping[Any, T]) -> T:
    """Return ``options[value]``, or raise a ValueError that lists the keys."""
    try:
        return options[value]
    except (KeyError, TypeError):
        names = ", ".join(map(repr, options))
        raise ValueError(f"{name} must be one of {names}, got {value!r}") from None


def to_python(value: Any) -> Any:
    """Convert an array to Python numbers, which synchronizes its device. Return others as is."""
    if isinstance(value, (list, tuple, int, float)) or not is_array(value):
        return value
    return to_numpy(value).tolist()


def is_number(value: Any) -> bool:
    """Return whether `value` is a real number or a 0-dimensional array."""
    if isinstance(value, (float, int, tuple)):  # fast path for the common types
        return not isinstance(value, tuple)
    return isinstance(value, numbers.Real) or (is_array(value) and value.ndim == 0)


def get_length(values: Any) -> int | None:
    """Return the length of a list or an array, or None for any other value."""
    return len(values) if hasattr(values, "__len__") and not is_number(values) else None


def validate_number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    """Return `value` as a Python float from `low` to `high`, both included."""
    if type(value) not in (float, int):
        if not is_number(value):
            raise TypeError(f"{name} must be a number, got {value!r:.60}")
        value = float(to_python(value))
    if not low <= value <= high:
        raise ValueError(f"{name} must be from {low} to {high}, got {value}")
    return float(value)


def validate_positive(name: str, value: Any) -> float:
    """Return `value` as a finite Python float above zero."""
    result = validate_number(name, value)
    if not 0 < result < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {value}")
    return result


def validate_non_negative(name: str, value: Any) -> float:
    """Return a weight, exponent or size as a Python float within float32's range."""
    return validate_number(name, value, 0, 1e30)


def validate_count(name: str, value: Any, minimum: int = 0) -> int:
    """Return `value` as a Python integer of at least `minimum`."""
    if type(value) is not int:
        if not isinstance(scalar := to_python(value), numbers.Integral):
            raise TypeError(f"{name} must be an integer, got {value!r:.60}")
        value = int(scalar)
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
    return int(value)


def validate_limit(name: str, value: Any) -> int | None:
    """Return `value` as a count, or None if it is None or exceeds the range of an index."""
    return (
        None if value is None or (maximum := validate_count(name, value)) > sys.maxsize else maximum
    )


def validate_size(name: str, value: Any) -> tuple[float, float]:
    """Return a positive ``(height, width)``. One number means a square."""
    sides = to_python(value)
    sides = (sides, sides) if is_number(sides) else sides
    if get_length(sides) != 2:
        raise ValueError(f"{name} must be (height, width) or one number, got {value!r:.60}")
    return validate_positive(name, sides[0]), validate_positive(name, sides[1])
