"""Vector operations for loops, where Numba's own vectorizer fails.

A vector holds `LANES` numbers. A set of lanes is an integer with one bit for each. A scalar
operand is broadcast. Nothing here checks bounds.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from anchorcore_backends.engines.numba.codegen import (
    I1,
    I64,
    LANES,
    Builder,
    Value,
    broadcast_scalar,
    call_intrinsic,
    emit_load,
    emit_store,
)
from anchorcore_backends.engines.numba.runtime import jit_inline

ALL_LANES = (1 << LANES) - 1


class _Vector(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


@extending.register_model(_Vector)
class _VectorModel(extending.models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, models: Any, vector: _Vector) -> None:
        element = models.lookup(vector.dtype).get_value_type()
        super().__init__(models, vector, ir.VectorType(element, LANES))


class _Call:
    """One use of an operation, while its instructions are emitted."""

    def __init__(self, context: Any, builder: Builder, signature: Any, args: list[Value]) -> None:
        self.builder, self.args = builder, args
        self._context, self._types = context, signature.args

    def get_vector(self, n: int, dtype: Any) -> Value:
        if isinstance(self._types[n], _Vector):
            return self.args[n]
        number = self._context.cast(self.builder, self.args[n], self._types[n], dtype)
        return broadcast_scalar(self.builder, number)

    def get_mask(self, n: int) -> Value:
        bits = self.builder.trunc(self.args[n], ir.IntType(LANES))
        return self.builder.bitcast(bits, ir.VectorType(I1, LANES))

    def get_address(self) -> Value:
        """Return the address of the element that the first two arguments name."""
        context, builder = self._context, self.builder
        array = context.make_array(self._types[0])(context, builder, self.args[0])
        is_tuple = isinstance(self._types[1], types.BaseTuple)
        index = cgutils.unpack_tuple(builder, self.args[1]) if is_tuple else [self.args[1]]
        pointer = cgutils.get_item_pointer(context, builder, self._types[0], array, index)
        return builder.ptrtoint(pointer, I64)

    def load(self, mask: Value) -> Value:
        vector = self._context.get_value_type(_Vector(self._types[0].dtype))
        return emit_load(self.builder, self.get_address(), vector, mask)


def _create_lowering(signature: Any, emit: Callable[[_Call], Value]) -> Any:
    return signature, lambda *arguments: emit(_Call(*arguments))


def _define_intrinsic(typer: Callable[..., Any]) -> Callable[..., Any]:
    operation: Callable[..., Any] = extending.intrinsic(typer)
    return operation


def _get_dtype(a: Any, b: Any) -> Any:
    return a.dtype if isinstance(a, _Vector) else b.dtype if isinstance(b, _Vector) else a


def _lower_comparison(relation: str, a: Any, b: Any) -> Any:
    def emit(call: _Call) -> Value:
        builder, dtype = call.builder, _get_dtype(a, b)
        mask = builder.fcmp_ordered(relation, call.get_vector(0, dtype), call.get_vector(1, dtype))
        return builder.zext(builder.bitcast(mask, ir.IntType(LANES)), I64)

    return _create_lowering(types.int64(a, b), emit)


def _lower_reduction(name: str, vector: Any) -> Any:
    def emit(call: _Call) -> Value:
        (x,) = call.args
        result = call_intrinsic(call.builder, f"vector.reduce.{name}", x.type.element, [x], x.type)
        result.fastmath.add("nnan")
        return result

    return _create_lowering(vector.dtype(vector), emit)


@_define_intrinsic
def load_vector(_: Any, array: Any, index: Any) -> Any:
    """Load the vector that starts at ``array[index]``."""
    return _create_lowering(_Vector(array.dtype)(array, index), lambda call: call.load(None))


@_define_intrinsic
def load_masked(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    """Load these lanes only. The others are zero."""
    return _create_lowering(
        _Vector(array.dtype)(array, index, lanes), lambda call: call.load(call.get_mask(2))
    )


@_define_intrinsic
def store_masked(_: Any, array: Any, index: Any, lanes: Any, vector: Any) -> Any:
    """Store these lanes of a vector, starting at ``array[index]``."""

    def emit(call: _Call) -> None:
        emit_store(
            call.builder, call.get_address(), call.get_vector(3, array.dtype), call.get_mask(2)
        )

    return _create_lowering(types.void(array, index, lanes, vector), emit)


@_define_intrinsic
def blend_lanes(_: Any, lanes: Any, a: Any, b: Any) -> Any:
    """Take these lanes from `a` and the others from `b`."""
    dtype = _get_dtype(a, b)
    return _create_lowering(
        _Vector(dtype)(lanes, a, b),
        lambda call: call.builder.select(
            call.get_mask(0), call.get_vector(1, dtype), call.get_vector(2, dtype)
        ),
    )


@_define_intrinsic
def select_larger(_: Any, a: Any, b: Any) -> Any:
    """Take the lanes of `a` that are larger than those of `b`. A NaN in `a` is skipped."""

    def emit(call: _Call) -> Value:
        return call.builder.select(call.builder.fcmp_ordered(">", *call.args), *call.args)

    return _create_lowering(a(a, b), emit)


@_define_intrinsic
def compare_greater(_: Any, a: Any, b: Any) -> Any:
    """Return the lanes where ``a > b``."""
    return _lower_comparison(">", a, b)


@_define_intrinsic
def compare_greater_equal(_: Any, a: Any, b: Any) -> Any:
    """Return the lanes where ``a >= b``. With ``a`` twice, those that are not NaN."""
    return _lower_comparison(">=", a, b)


@_define_intrinsic
def reduce_max(_: Any, vector: Any) -> Any:
    """Return the largest number in a vector that holds no NaN."""
    return _lower_reduction("fmax", vector)


@_define_intrinsic
def reduce_min(_: Any, vector: Any) -> Any:
    """Return the smallest number in a vector that holds no NaN."""
    return _lower_reduction("fmin", vector)


@_define_intrinsic
def find_first_lane(_: Any, lanes: Any) -> Any:
    """Return the lowest lane of a set that is not empty. ``lanes &= lanes - 1`` removes it."""
    return _create_lowering(
        types.int64(types.int64), lambda call: call.builder.cttz(call.args[0], I1(1))
    )


@_define_intrinsic
def count_lanes(_: Any, lanes: Any) -> Any:
    """Return the number of lanes in a set."""
    return _create_lowering(types.int64(types.int64), lambda call: call.builder.ctpop(call.args[0]))


@jit_inline
def create_prefix_mask(count: int) -> int:
    """Return the set of the first `count` lanes, or of all if there are fewer."""
    return (1 << min(count, LANES)) - 1


@_define_intrinsic
def call_kernel(_: Any, kernel: Any, arguments: Any) -> Any:
    """Call the kernel at an address with a tuple of integers."""

    def emit(call: _Call) -> None:
        pointer = ir.FunctionType(ir.VoidType(), [I64] * len(arguments)).as_pointer()
        values = cgutils.unpack_tuple(call.builder, call.args[1])
        call.builder.call(call.builder.inttoptr(call.args[0], pointer), values)

    return _create_lowering(types.void(kernel, arguments), emit)


@_define_intrinsic
def get_address(_: Any, array: Any, index: Any) -> Any:
    """Return the address of ``array[index]``, which is valid while the caller holds the array."""
    return _create_lowering(types.int64(array, index), _Call.get_address)
