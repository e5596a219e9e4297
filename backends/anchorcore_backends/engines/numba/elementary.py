"""exp, log, sin, cos and atan as formulas, since calls into the C library would not vectorize.

Each reduces its argument to a short interval and sums a Taylor series there, with as many terms as
the dtype needs. Results are within a few units in the last digit.
"""

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from anchorcore_backends.compiler.formula import Column
from anchorcore_backends.compiler.tracer import Symbol, as_node, intern_node, xp

type _Info = "np.finfo[Any]"

_LN2_HIGH = 0.693359375  # 355/512: so few bits that its product with an exponent is exact
_LN2_LOW = -2.1219444005469057e-4
_PI = Fraction("3.14159265358979323846264338327950288419716939937510582097494459")
_TURN_BITS = 6  # angles of up to 2**6 radians are reduced here, and others by the C library


#: The operations that only these formulas use, as in `ops.Op.numba`.
LOWERINGS: dict[str, tuple[str, ...]] = {
    "copysign": ("intrinsic", "copysign"),
    **{f"library_{name}": ("library_call", name) for name in ("sin", "cos")},
    **{name: ("bit_field", name) for name in ("power_of_two", "mantissa", "exponent")},
}


def _apply_internal(name: str, *args: Column) -> Column:
    return Symbol(intern_node(name, tuple(map(as_node, args)), "float"))


def _evaluate_polynomial(x: Column, coefficients: Sequence[float]) -> Column:
    total = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def _compute_exp(info: _Info, x: Column) -> Column:
    limit = 1.25 * info.maxexp * math.log(2)  # large enough to overflow and to underflow
    x = xp.minimum(xp.maximum(x, -limit), limit)
    k = xp.round(x * (1 / math.log(2)))
    remainder = (x - k * _LN2_HIGH) - k * _LN2_LOW
    terms = 8 if info.bits == 32 else 14
    half = xp.floor(k * 0.5)  # 2**k itself may be out of range
    value = _evaluate_polynomial(remainder, [1 / math.factorial(n) for n in range(terms)])
    return value * _apply_internal("power_of_two", half) * _apply_internal("power_of_two", k - half)


def _compute_log(info: _Info, x: Column) -> Column:
    subnormal = x < float(info.smallest_normal)
    scaled = xp.where(subnormal, x * 2.0**info.nmant, x)
    mantissa, k = _apply_internal("mantissa", scaled), _apply_internal("exponent", scaled)
    k = xp.where(subnormal, k - float(info.nmant), k)
    high = mantissa > math.sqrt(2)
    mantissa, k = xp.where(high, mantissa * 0.5, mantissa), xp.where(high, k + 1, k)
    s = (mantissa - 1) / (mantissa + 1)  # log(mantissa) = 2 atanh(s)
    terms = 5 if info.bits == 32 else 11
    value = s * _evaluate_polynomial(s * s, [2 / (2 * n + 1) for n in range(terms)])
    value = (value + k * _LN2_LOW) + k * _LN2_HIGH
    special = xp.where(x == 0, -math.inf, xp.where(x < 0, math.nan, x))
    return xp.where((x > 0) & (x < math.inf), value, special)


def _compute_log1p(_: _Info, x: Column) -> Column:
    rounded = 1 + x  # the quotient below corrects for this rounding
    return xp.where((rounded == 1) | (x == math.inf), x, xp.log(rounded) * (x / (rounded - 1)))


def _compute_softplus(info: _Info, x: Column) -> Column:
    decay = xp.exp(xp.negative_abs(x))  # at most 1, so its logarithm needs no range reduction
    s = decay / (decay + 2)  # log(1 + decay) = 2 atanh(s)
    terms = 7 if info.bits == 32 else 17
    return xp.maximum(x, 0.0) + s * _evaluate_polynomial(
        s * s, [2 / (2 * n + 1) for n in range(terms)]
    )


def _compute_sine(name: str, phase: int, info: _Info, x: Column) -> Column:
    """Return the sine of `x` plus `phase` quarter turns."""
    is_large = abs(x) > 2.0**_TURN_BITS
    quarters, remainder, residual = xp.round(x * (2 / math.pi)), x, _PI / 2
    for piece in (1, 2, 3):  # each has so few bits that its product with `quarters` is exact
        unit = Fraction(1, 2 ** (piece * (info.nmant - _TURN_BITS)))
        remainder, residual = remainder - quarters * float(residual // unit * unit), residual % unit
    remainder = remainder - quarters * float(residual)
    terms, square = range(6 if info.bits == 32 else 10), remainder * remainder
    sine = remainder * _evaluate_polynomial(
        square, [(-1) ** n / math.factorial(2 * n + 1) for n in terms[:-1]]
    )
    cosine = _evaluate_polynomial(square, [(-1) ** n / math.factorial(2 * n) for n in terms])
    quadrant = quarters + phase - 4 * xp.floor((quarters + phase) * 0.25)
    value = xp.where((quadrant == 1) | (quadrant == 3), cosine, sine)
    value = xp.where(quadrant >= 2, -value, value)
    return xp.where(is_large, _apply_internal(f"library_{name}", xp.where(is_large, x, 0.0)), value)


def _compute_angle(info: _Info, rise: Column, run: Column) -> Column:
    """Return atan(rise / run) for values that are not negative, with 0 at the origin."""
    low, high = xp.minimum(rise, run), xp.maximum(rise, run)
    ratio = low / xp.where(high == 0, 1.0, high)
    is_shifted = ratio > math.tan(math.pi / 8)
    t = xp.where(is_shifted, (ratio - 1) / (ratio + 1), ratio)
    terms = 9 if info.bits == 32 else 20
    angle = t * _evaluate_polynomial(t * t, [(-1) ** n / (2 * n + 1) for n in range(terms)])
    angle = xp.where(is_shifted, angle + math.pi / 4, angle)
    return xp.where(rise > run, math.pi / 2 - angle, angle)


def _compute_atan(info: _Info, x: Column) -> Column:
    return _apply_internal("copysign", _compute_angle(info, abs(x), 1.0), x)


def _compute_atan2(info: _Info, y: Column, x: Column) -> Column:
    angle = _compute_angle(info, abs(y), abs(x))
    angle = xp.where((abs(y) == math.inf) & (abs(x) == math.inf), math.pi / 4, angle)
    return _apply_internal(
        "copysign", xp.where(_apply_internal("copysign", 1.0, x) < 0, math.pi - angle, angle), y
    )


SERIES: dict[str, Callable[..., Column]] = {
    "exp": _compute_exp,
    "log": _compute_log,
    "log1p": _compute_log1p,
    "softplus": _compute_softplus,
    "sin": functools.partial(_compute_sine, "sin", 0),
    "cos": functools.partial(_compute_sine, "cos", 1),
    "atan": _compute_atan,
    "atan2": _compute_atan2,
}
