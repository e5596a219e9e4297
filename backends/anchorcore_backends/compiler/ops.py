"""The elementwise operations of formulas: one table entry each.

Where a derivative is a matter of convention, it is torch's: `minimum` and `maximum` share it
equally on a tie, and `abs` at 0, `atan2` at the origin, `floor` and `round` have none.
"""

from collections.abc import Callable
from typing import NamedTuple

from anchorcore_backends.compiler.formula import Column, Formula, Kind, Namespace, Row


class Op(NamedTuple):
    """An operation, its derivative and its lowering in each engine.

    An engine that has no lowering for it expands `definition`. With no `definition`, the array
    engine calls the array API function of the same name.
    """

    arity: int
    min_kind: Kind
    """Operands are promoted to one kind, at least this, in the order bool, int, float."""
    derivative: Callable[..., Row] | None = None
    """``derivative(xp, g, y, *operands)``: their gradients, given the gradient `g` of value `y`."""
    triton: str | None = None
    """A Triton expression, with a ``{}`` for each operand."""
    numba: tuple[str, ...] | None = None
    """The name of an ``emit_`` method of the Numba engine's `Emitter`, and its first arguments."""
    definition: Formula | None = None
    is_predicate: bool = False
    is_even: bool = False
    """The sign of the operand does not matter, so ``f(x)`` and ``f(-x)`` are computed once."""


def _split_gradient(xp: Namespace, g: Column, is_tied: Column, is_dominated: Column) -> Column:
    return xp.where(is_dominated, 0.0, xp.where(is_tied, g * 0.5, g))


def _differentiate_minimum(xp: Namespace, g: Column, _: Column, a: Column, b: Column) -> Row:
    return _split_gradient(xp, g, a == b, b < a), _split_gradient(xp, g, a == b, a < b)


def _differentiate_maximum(xp: Namespace, g: Column, y: Column, a: Column, b: Column) -> Row:
    return _differentiate_minimum(xp, g, y, a, b)[::-1]


def _differentiate_atan2(xp: Namespace, g: Column, _: Column, a: Column, b: Column) -> Row:
    squared = a * a + b * b
    inverse = xp.where(squared == 0, 0.0, 1 / xp.where(squared == 0, 1.0, squared))
    return g * b * inverse, g * -a * inverse


def _differentiate_pow(xp: Namespace, g: Column, y: Column, a: Column, b: Column) -> Row:
    by_base = xp.where(b == 0, 0.0, g * (b * xp.pow(a, b - 1)))
    return by_base, g * xp.where((a == 0) & (b >= 0), 0.0, y * xp.log(a))


def _differentiate_sigmoid(xp: Namespace, g: Column, _: Column, a: Column) -> Row:
    decay = xp.exp(xp.negative_abs(a))  # y * (1 - y) would round to 0 for large a
    return (g * decay / (1 + decay) ** 2,)


def _compute_sigmoid(xp: Namespace, a: Column) -> Column:
    decay = xp.exp(xp.negative_abs(a))
    return xp.where(a >= 0, 1.0, decay) / (1 + decay)


def _compute_softplus(xp: Namespace, a: Column) -> Column:
    return xp.where(a >= 0, a, 0.0) + xp.log1p(xp.exp(xp.negative_abs(a)))


def _create_libdevice_op(name: str, derivative: Callable[..., Row], *numba: str) -> Op:
    """Describe a function of one float that Triton takes from libdevice."""
    return Op(1, "float", derivative, f"libdevice.{name}({{}})", numba)


def _create_comparison(symbol: str) -> Op:
    return Op(2, "int", None, f"{{}} {symbol} {{}}", ("comparison", symbol), is_predicate=True)


OPS: dict[str, Op] = {
    "add": Op(2, "int", lambda xp, g, y, a, b: (g, g), "{} + {}", ("instruction", "fadd", "add")),
    "subtract": Op(
        2, "int", lambda xp, g, y, a, b: (g, -g), "{} - {}", ("instruction", "fsub", "sub")
    ),
    "multiply": Op(
        2, "int", lambda xp, g, y, a, b: (g * b, g * a), "{} * {}", ("instruction", "fmul", "mul")
    ),
    "divide": Op(
        2,
        "float",
        lambda xp, g, y, a, b: (g / b, -g * (y / b)),
        "divide({}, {})",
        ("instruction", "fdiv", ""),
    ),
    "floor_divide": Op(2, "int", None, "floor_divide({}, {})", ("floor_division",)),  # of integers
    # Triton's minus is 0 - x, which loses the sign of zero.
    "negative": Op(1, "int", lambda xp, g, y, a: (-g,), "{} * -1", ("instruction", "fneg", "neg")),
    "less": _create_comparison("<"),
    "less_equal": _create_comparison("<="),
    "equal": _create_comparison("=="),
    "not_equal": _create_comparison("!="),
    "logical_and": Op(2, "bool", None, "{} & {}", ("instruction", "", "and_")),
    "logical_or": Op(2, "bool", None, "{} | {}", ("instruction", "", "or_")),
    "logical_not": Op(1, "bool", None, "{} == 0", ("instruction", "", "not_")),
    "isfinite": Op(
        1, "float", None, "tl.abs({}) < float('inf')", ("finite_test",), is_predicate=True
    ),
    "where": Op(
        3,
        "bool",
        lambda xp, g, y, test, a, b: (None, xp.where(test, g, 0.0), xp.where(test, 0.0, g)),
        "tl.where({}, {}, {})",
        ("instruction", "select", "select"),
    ),
    "minimum": Op(
        2,
        "int",
        _differentiate_minimum,
        "tl.minimum({}, {}, tl.PropagateNan.ALL)",
        ("extremum", "<"),
    ),
    "maximum": Op(
        2,
        "int",
        _differentiate_maximum,
        "tl.maximum({}, {}, tl.PropagateNan.ALL)",
        ("extremum", ">"),
    ),
    "abs": Op(
        1,
        "int",
        lambda xp, g, y, a: (g * (xp.astype(a > 0, a.dtype) - xp.astype(a < 0, a.dtype)),),
        "tl.abs({})",
        ("magnitude",),
        is_even=True,
    ),
    # Unlike -abs(a), this has slope -1 at 0, which `sigmoid` and `softplus` need there.
    "negative_abs": Op(
        1,
        "float",
        lambda xp, g, y, a: (xp.where(a >= 0, -g, g),),
        definition=lambda xp, a: xp.where(a >= 0, -a, a),
        is_even=True,
    ),
    # libdevice's plain sqrt only approximates in float32.
    "sqrt": _create_libdevice_op(
        "sqrt_rn", lambda xp, g, y, a: (g / (2 * y),), "intrinsic", "sqrt"
    ),
    "floor": _create_libdevice_op("floor", lambda xp, g, y, a: (0.0,), "intrinsic", "floor"),
    "round": _create_libdevice_op("rint", lambda xp, g, y, a: (0.0,), "intrinsic", "rint"),
    "exp": _create_libdevice_op("exp", lambda xp, g, y, a: (g * y,), "series"),
    "log": _create_libdevice_op("log", lambda xp, g, y, a: (g / a,), "series"),
    "log1p": _create_libdevice_op("log1p", lambda xp, g, y, a: (g / (1 + a),), "series"),
    "sin": _create_libdevice_op("sin", lambda xp, g, y, a: (g * xp.cos(a),), "series"),
    "cos": _create_libdevice_op("cos", lambda xp, g, y, a: (g * -xp.sin(a),), "series"),
    "atan": _create_libdevice_op("atan", lambda xp, g, y, a: (g / (a * a + 1),), "series"),
    "atan2": Op(2, "float", _differentiate_atan2, "libdevice.atan2({}, {})", ("series",)),
    "pow": Op(2, "float", _differentiate_pow, "libdevice.pow({}, {})", ("intrinsic", "pow")),
    "sigmoid": Op(1, "float", _differentiate_sigmoid, definition=_compute_sigmoid),
    "softplus": Op(
        1,
        "float",
        lambda xp, g, y, a: (g * xp.sigmoid(a),),
        numba=("series",),
        definition=_compute_softplus,
    ),
    "stop_gradient": Op(1, "bool", definition=lambda xp, a: a),
}
