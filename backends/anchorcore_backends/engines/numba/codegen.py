"""Turns traced operations into vector instructions, with no fast-math and no contraction."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from anchorcore_backends.arrays import DType
from anchorcore_backends.compiler.ops import OPS
from anchorcore_backends.compiler.tracer import Node, Symbol, as_node, sort_nodes, xp
from anchorcore_backends.engines.numba.elementary import LOWERINGS, SERIES

#: Elements handled at once. The code generator splits a vector that the processor cannot hold.
LANES = 16

type Value = Any
type Builder = Any

I1, I32, I64 = ir.IntType(1), ir.IntType(32), ir.IntType(64)


def get_element_type(dtype: DType) -> Any:
    """Return how a NumPy dtype is stored in memory."""
    if dtype.kind == "f":
        return ir.FloatType() if dtype.itemsize == 4 else ir.DoubleType()
    return ir.IntType(8 * dtype.itemsize)


def create_vector(element: Any, values: Iterable[Any]) -> Value:
    """Return a constant vector."""
    constants = [element(value) for value in values]
    return ir.Constant(ir.VectorType(element, len(constants)), constants)


def broadcast_scalar(builder: Builder, scalar: Value, lanes: int = LANES) -> Value:
    """Repeat a scalar in every lane."""
    empty = ir.Constant(ir.VectorType(scalar.type, 1), ir.Undefined)
    single = builder.insert_element(empty, scalar, I32(0))
    return builder.shuffle_vector(single, single, create_vector(I32, [0] * lanes))


def call_intrinsic(
    builder: Builder, name: str, result: Any, args: Sequence[Value], *by: Any
) -> Value:
    """Call an LLVM intrinsic that is overloaded `by` these types."""
    signature = ir.FunctionType(result, [arg.type for arg in args])
    full_name = ".".join(["llvm", name, *map(_mangle_type, by)])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, full_name), args)


def _mangle_type(type_: Any) -> str:
    if isinstance(type_, ir.VectorType):
        return f"v{type_.count}{_mangle_type(type_.element)}"
    return "p0" if isinstance(type_, ir.PointerType) else str(type_.intrinsic_name)


def emit_load(builder: Builder, address: Value, vector: Any, mask: Value = None) -> Value:
    """Load a vector from one address or from a vector of them. Masked lanes touch no memory."""
    if isinstance(address.type, ir.VectorType):
        name, pointer = "masked.gather", ir.VectorType(vector.element.as_pointer(), LANES)
        mask = mask or create_vector(I1, [1] * LANES)
    else:
        name, pointer = "masked.load", vector.as_pointer()
    target = builder.inttoptr(address, pointer)
    if mask is None:
        return builder.load(target, align=1)
    return call_intrinsic(
        builder, name, vector, [target, I32(1), mask, vector(None)], vector, pointer
    )


def emit_store(builder: Builder, address: Value, value: Value, mask: Value = None) -> None:
    """Store a vector as `read` loads it."""
    if isinstance(address.type, ir.VectorType):
        name, pointer = "masked.scatter", ir.VectorType(value.type.element.as_pointer(), LANES)
        mask = mask or create_vector(I1, [1] * LANES)
    else:
        name, pointer = "masked.store", value.type.as_pointer()
    target = builder.inttoptr(address, pointer)
    if mask is None:
        builder.store(value, target, align=1)
    else:
        call_intrinsic(
            builder, name, ir.VoidType(), [value, target, I32(1), mask], value.type, pointer
        )


class Emitter:
    """Emits the instructions of nodes, in one working float dtype.

    Attributes:
        tables: For each operand that load nodes read, its address and dtype.
        active_lanes: The mask of a loop's last, partial vector, or None.
    """

    def __init__(self, builder: Builder, dtype: DType) -> None:
        self._builder, self._info = builder, np.finfo(dtype)
        self._elements = {"float": get_element_type(dtype), "int": I64, "bool": I1}
        self._bits = ir.IntType(self._info.bits)
        self.tables: dict[int, tuple[Value, DType]] = {}
        self.active_lanes: Value = None

    def evaluate(self, outputs: Iterable[Node], known: dict[Node, Value]) -> None:
        """Add the values of `outputs`, and of all that they need, to `known`."""
        for node in sort_nodes(outputs, known):
            if node in known:  # an earlier expansion contains it
                continue
            if (expansion := self._expand_node(node)) is not None:
                self.evaluate([expansion], known)
                known[node] = known[expansion]
            else:
                known[node] = self._emit_node(node, [known[arg] for arg in node.args])

    def convert(self, value: Value, element: Any, *, signed: bool = True) -> Value:
        """Convert a vector to another element type."""
        builder, source, target = self._builder, value.type.element, ir.VectorType(element, LANES)
        if source == element:
            return value
        if element == I1:
            return self.emit_comparison("!=", value, value.type(None))
        signed = signed and source != I1
        match isinstance(source, ir.IntType), isinstance(element, ir.IntType):
            case True, True:
                cast = builder.sext if signed else builder.zext
            case True, False:
                cast = builder.sitofp if signed else builder.uitofp
            case False, True:  # saturating, since the plain cast of NaN is undefined
                return call_intrinsic(builder, "fptosi.sat", target, [value], target, value.type)
            case _:
                cast = builder.fpext if element == ir.DoubleType() else builder.fptrunc
        return cast(value, target)

    def get_element(self, node: Node) -> Any:
        """Return the type in which a node is computed."""
        return self._elements[node.kind]

    def _expand_node(self, node: Node) -> Node | None:
        """Return a node in terms of simpler operations, if it has no instruction."""
        op, operands = OPS.get(node.op), map(Symbol, node.args)
        if op is not None and op.numba == ("series",):
            return as_node(SERIES[node.op](self._info, *operands))
        if op is not None and op.numba is None and op.definition is not None:
            return as_node(op.definition(xp, *operands))
        return None

    def _emit_node(self, node: Node, args: list[Value]) -> Value:
        match node.op:
            case "constant":
                value = float(node.data) if node.kind == "float" else int(node.data)
                return create_vector(self.get_element(node), [value] * LANES)
            case "astype":
                return self.convert(args[0], self.get_element(node))
            case "load":
                return self._emit_table_load(node, *args)
        method, *options = LOWERINGS.get(node.op) or OPS[node.op].numba or ()
        return getattr(self, f"emit_{method}")(*options, *args)

    def emit_instruction(self, for_floats: str, for_integers: str, *args: Value) -> Value:
        """Call the builder's method of one of these names."""
        is_integer = isinstance(args[0].type.element, ir.IntType)
        return getattr(self._builder, for_integers if is_integer else for_floats)(*args)

    def emit_intrinsic(self, name: str, *args: Value) -> Value:
        """Call an LLVM intrinsic of floats."""
        return call_intrinsic(self._builder, name, args[0].type, args, args[0].type)

    def emit_comparison(self, relation: str, a: Value, b: Value) -> Value:
        """Compare as NumPy does: only ``!=`` holds for NaN."""
        if isinstance(a.type.element, ir.IntType):
            return self._builder.icmp_signed(relation, a, b)
        compare = self._builder.fcmp_unordered if relation == "!=" else self._builder.fcmp_ordered
        return compare(relation, a, b)

    def emit_finite_test(self, x: Value) -> Value:
        """Tell which lanes are finite."""
        return self.emit_comparison("==", self._builder.fsub(x, x), x.type(None))

    def emit_magnitude(self, x: Value) -> Value:
        """Return the absolute value."""
        if isinstance(x.type.element, ir.IntType):
            return self.emit_extremum(">", x, self._builder.neg(x))
        return self.emit_intrinsic("fabs", x)

    def emit_extremum(self, relation: str, a: Value, b: Value) -> Value:
        """Select as NumPy does, propagating NaN, in fewer instructions than LLVM's own form."""
        if isinstance(b, ir.Constant):
            a, b = b, a
        selected = self._builder.select(self.emit_comparison(relation, a, b), a, b)  # b, for NaN
        if isinstance(a, ir.Constant):
            return selected
        return self._builder.select(self.emit_comparison("!=", a, a), a, selected)

    def emit_floor_division(self, a: Value, b: Value) -> Value:
        """Divide integers, rounding down. A divisor of 0, as in masked lanes, does not trap."""
        builder, zero, one = self._builder, a.type(None), create_vector(I64, [1] * LANES)
        is_negative = builder.icmp_signed("<", b, zero)
        a, b = (builder.select(is_negative, builder.neg(x), x) for x in (a, b))
        b = builder.select(builder.icmp_signed("<", b, one), one, b)
        sign = builder.ashr(a, create_vector(I64, [63] * LANES))  # floor(a / b) = ~(~a / b)
        return builder.xor(builder.udiv(builder.xor(a, sign), b), sign)

    def emit_library_call(self, name: str, x: Value) -> Value:
        """Call the C library on each lane, unless all are 0, in which case none is needed."""
        return self._emit_if_any(self.convert(x, I1), lambda: self.emit_intrinsic(name, x))

    def emit_bit_field(self, field: str, x: Value) -> Value:
        """Extract a float's ``exponent`` or ``mantissa``, or build a ``power_of_two``."""
        builder, width, bias = self._builder, self._info.nmant, self._info.maxexp - 1

        def repeat_integer(value: int) -> Value:
            return create_vector(self._bits, [value] * LANES)

        if field == "power_of_two":  # the addition leaves the biased exponent in the low bits
            x = builder.fadd(x, create_vector(x.type.element, [2.0**width + bias] * LANES))
        bits = builder.bitcast(x, ir.VectorType(self._bits, LANES))
        if field == "exponent":
            biased = builder.lshr(bits, repeat_integer(width))
            return builder.sitofp(builder.sub(biased, repeat_integer(bias)), x.type)
        if field == "mantissa":
            fraction = builder.and_(bits, repeat_integer((1 << width) - 1))
            return builder.bitcast(builder.or_(fraction, repeat_integer(bias << width)), x.type)
        return builder.bitcast(builder.shl(bits, repeat_integer(width)), x.type)

    def _emit_table_load(self, node: Node, offsets: Value, mask: Value) -> Value:
        builder, (address, dtype) = self._builder, self.tables[node.data]
        if self.active_lanes is not None:
            mask = builder.and_(mask, self.active_lanes)

        def gather_entries() -> Value:
            distances = builder.mul(offsets, create_vector(I64, [dtype.itemsize] * LANES))
            addresses = builder.add(broadcast_scalar(builder, address), distances)
            entries = emit_load(
                builder, addresses, ir.VectorType(get_element_type(dtype), LANES), mask
            )
            return self.convert(entries, self.get_element(node), signed=dtype.kind != "u")

        return self._emit_if_any(mask, gather_entries)

    def _emit_if_any(self, mask: Value, emit: Callable[[], Value]) -> Value:
        """Skip slow instructions, and return zeros, if no lane of `mask` is set."""
        builder, skipping_block = self._builder, self._builder.block
        bits = builder.bitcast(mask, ir.IntType(LANES))
        with builder.if_then(builder.icmp_unsigned("!=", bits, bits.type(0)), likely=False):
            value, computing_block = emit(), builder.block
        result = builder.phi(value.type)
        result.add_incoming(value.type(None), skipping_block)
        result.add_incoming(value, computing_block)
        return result
