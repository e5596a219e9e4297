"""Compiles a traced formula into nested loops over memory, the innermost in vectors.

A kernel takes 64-bit integers only: the size of each loop; the address of a list of leaves, if an
operand is `listed`; then, for each operand, its address and the strides that were left open;
then the address of each table that load nodes read.
"""

import ctypes
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core import cgutils, registry

from anchorcore_backends.arrays import DType
from anchorcore_backends.compiler.tracer import Node, sort_nodes
from anchorcore_backends.engines.numba.codegen import (
    I32,
    I64,
    LANES,
    Emitter,
    Value,
    broadcast_scalar,
    create_vector,
    emit_load,
    emit_store,
    get_element_type,
)
from anchorcore_backends.engines.numba.interrupts import defer_interrupts

#: Adjacent rows of up to this many columns are moved at once and shuffled; wider ones by lane.
MAX_PACKED_WIDTH = 16


class Operand(NamedTuple):
    """An array that a kernel reads or writes."""

    nodes: tuple[Node | None, ...]  # what each column holds; None for one that is not read
    dtype: DType
    strides: tuple[int | None, ...]  # in elements, per loop and then per column; None is open
    listed: bool = False  # the n-th vector is read at the n-th listed leaf
    is_index: bool = False  # it has no memory: its value is the offset that the strides give
    is_summed: bool = False  # an output that values are added to


class Kernel:
    """Machine code, which lives as long as this object. A call releases the GIL."""

    def __init__(
        self,
        inputs: Sequence[Operand],
        outputs: Sequence[Operand],
        dtype: DType,
        tables: Sequence[tuple[int, DType]] = (),
    ) -> None:
        function = _Writer(inputs, outputs, dtype, tables).function
        with defer_interrupts():
            self._compile_function(function)

    def _compile_function(self, function: Any) -> None:
        module = llvm.parse_assembly(str(function.module))
        triple, cpu, features = get_processor()
        machine = llvm.Target.from_triple(triple).create_target_machine(cpu, features, jit=True)
        self._engine = llvm.create_mcjit_compiler(module, machine)
        self._engine.finalize_object()
        self.address: int = self._engine.get_function_address(function.name)
        self.call = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(function.args))(self.address)


@functools.cache
def get_processor() -> Any:
    """Return the processor as Numba sees it, so that Numba's settings apply to kernels too."""
    return registry.cpu_target.target_context.codegen().magic_tuple()


class _Cursor(NamedTuple):
    """An operand inside the loops: where its current run of rows starts."""

    operand: Operand
    address: Value
    strides: list[Value]  # in bytes

    @property
    def is_packed(self) -> bool:
        width = len(self.operand.nodes)
        return 1 < width <= MAX_PACKED_WIDTH and self.operand.strides[-2:] == (width, 1)


def _get_vector_type(cursor: _Cursor) -> Any:
    return ir.VectorType(get_element_type(cursor.operand.dtype), LANES)


class _Writer:
    """Writes one kernel."""

    def __init__(
        self,
        inputs: Sequence[Operand],
        outputs: Sequence[Operand],
        dtype: DType,
        tables: Sequence[tuple[int, DType]],
    ) -> None:
        operands, depth = [*inputs, *outputs], len(outputs[0].strides) - 1
        listed = any(operand.listed for operand in inputs)
        count = depth + listed + sum(1 + operand.strides.count(None) for operand in operands)
        signature = ir.FunctionType(ir.VoidType(), [I64] * (count + len(tables)))
        self.function = ir.Function(ir.Module(), signature, "kernel")
        self._builder = ir.IRBuilder(self.function.append_basic_block())
        self._emitter, self._input_count = Emitter(self._builder, dtype), len(inputs)
        self._results = [node for operand in outputs for node in operand.nodes if node]

        args = iter(self.function.args)
        self._sizes = [next(args) for _ in range(depth)]
        self._leaves = next(args) if listed else None
        cursors = [self._create_cursor(operand, args) for operand in operands]
        self._emitter.tables = {operand: (next(args), element) for operand, element in tables}
        self._emit_loop(0, cursors)
        self._builder.ret_void()

    def _create_cursor(self, operand: Operand, args: Iterator[Value]) -> _Cursor:
        address = next(args)
        strides = [next(args) if stride is None else I64(stride) for stride in operand.strides]
        size = I64(1 if operand.is_index else operand.dtype.itemsize)
        return _Cursor(operand, address, [self._builder.mul(stride, size) for stride in strides])

    def _advance_address(self, address: Value, count: Value, stride: Value) -> Value:
        return self._builder.add(address, self._builder.mul(count, stride))

    def _emit_loop(self, axis: int, cursors: list[_Cursor]) -> None:
        if axis == len(self._sizes) - 1:
            self._emit_vector_loop(cursors[: self._input_count], cursors[self._input_count :])
            return
        with cgutils.for_range(self._builder, self._sizes[axis], intp=I64) as loop:
            moved = [
                c._replace(address=self._advance_address(c.address, loop.index, c.strides[axis]))
                for c in cursors
            ]
            self._emit_loop(axis + 1, moved)

    def _emit_vector_loop(self, inputs: list[_Cursor], outputs: list[_Cursor]) -> None:
        builder, size = self._builder, self._sizes[-1]
        varying = [cursor for cursor in inputs if cursor.operand.strides[-2] != 0]
        invariant: dict[Node, Value] = {}
        for cursor in inputs:
            if cursor.operand.strides[-2] == 0:
                invariant |= self._load_operand(cursor, I64(0), None)
        loaded = {node for cursor in inputs for node in cursor.operand.nodes if node}
        for node in sort_nodes(self._results, loaded):  # what no lane changes is computed once
            if node.op != "input" and all(arg in invariant for arg in node.args):
                self._emitter.evaluate([node], invariant)

        # A sum along the lanes stays in a vector until the loop ends.
        totals = {
            position: cgutils.alloca_once_value(builder, _get_vector_type(cursor)(None))
            for position, cursor in enumerate(outputs)
            if cursor.operand.is_summed and cursor.operand.strides[-2] == 0
        }

        def emit_vector(number: Value, remaining: Value) -> None:
            known, start = dict(invariant), builder.mul(number, I64(LANES))
            self._emitter.active_lanes = self._create_mask(remaining)
            for cursor in varying:
                first_row = self._load_leaf_start(number) if cursor.operand.listed else start
                known |= self._load_operand(cursor, first_row, remaining)
            self._emitter.evaluate(self._results, known)
            for position, cursor in enumerate(outputs):
                if cursor.operand.is_summed:
                    self._accumulate_operand(cursor, start, known, totals.get(position))
                else:
                    self._store_operand(cursor, start, remaining, known)

        vector_count, remaining = builder.udiv(size, I64(LANES)), builder.urem(size, I64(LANES))
        with cgutils.for_range(builder, vector_count, intp=I64) as loop:
            emit_vector(loop.index, None)
        if self._leaves is None:
            with builder.if_then(builder.icmp_unsigned("!=", remaining, I64(0))):
                emit_vector(vector_count, remaining)
        for position, total in totals.items():
            self._add_lanes(outputs[position].address, builder.load(total))

    def _accumulate_operand(
        self, cursor: _Cursor, start: Value, known: dict[Node, Value], total: Value
    ) -> None:
        """Add an output's vector to its running `total` or, without one, to its memory."""
        builder, mask, vector = self._builder, self._emitter.active_lanes, _get_vector_type(cursor)
        (value,) = (
            self._emitter.convert(known[n], vector.element) for n in cursor.operand.nodes if n
        )
        if total is None:
            address = self._compute_address(cursor, start, 0)
            value = self._add_vectors(emit_load(builder, address, vector, mask), value)
            emit_store(builder, address, value, mask)
        else:
            value = value if mask is None else builder.select(mask, value, vector(None))
            builder.store(self._add_vectors(builder.load(total), value), total)

    def _add_lanes(self, address: Value, total: Value) -> None:
        builder = self._builder
        while (half := total.type.count // 2) > 0:
            halves = (create_vector(I32, range(start, start + half)) for start in (0, half))
            total = self._add_vectors(
                *(builder.shuffle_vector(total, total, lanes) for lanes in halves)
            )
        emit_store(
            builder, address, self._add_vectors(emit_load(builder, address, total.type), total)
        )

    def _add_vectors(self, a: Value, b: Value) -> Value:
        return self._emitter.emit_instruction("fadd", "add", a, b)

    def _load_leaf_start(self, number: Value) -> Value:
        pointer = self._builder.inttoptr(
            self._advance_address(self._leaves, number, I64(8)), I64.as_pointer()
        )
        return self._builder.mul(self._builder.load(pointer), I64(LANES))

    def _create_mask(self, remaining: Value, width: int = 1) -> Value:
        if remaining is None:
            return None
        builder, rows = (
            self._builder,
            create_vector(I32, [n // width for n in range(LANES * width)]),
        )
        count = broadcast_scalar(builder, builder.trunc(remaining, I32), LANES * width)
        return builder.icmp_signed("<", rows, count)

    def _compute_address(self, cursor: _Cursor, start: Value, column: int) -> Value:
        """Return where a column's lanes lie: one address, or a vector if they lie apart."""
        builder, (*_, row_stride, column_stride) = self._builder, cursor.strides
        first = self._advance_address(
            self._advance_address(cursor.address, start, row_stride), I64(column), column_stride
        )
        if not cursor.operand.is_index and (
            cursor.is_packed or cursor.operand.strides[-2] in (0, 1)
        ):
            return first
        lanes = create_vector(I64, range(LANES))
        return self._advance_address(
            broadcast_scalar(builder, first), lanes, broadcast_scalar(builder, row_stride)
        )

    def _load_operand(self, cursor: _Cursor, start: Value, remaining: Value) -> dict[Node, Value]:
        builder, (nodes, dtype, strides, *_) = self._builder, cursor.operand
        element, width, loaded = get_element_type(dtype), len(nodes), {}
        if cursor.is_packed:
            wide, mask = ir.VectorType(element, LANES * width), self._create_mask(remaining, width)
            rows = emit_load(builder, self._compute_address(cursor, start, 0), wide, mask)
        for column, node in enumerate(nodes):
            if node is None:
                continue
            address = self._compute_address(cursor, start, column)
            if cursor.operand.is_index:
                value = address
            elif cursor.is_packed:
                lanes = create_vector(I32, range(column, LANES * width, width))
                value = builder.shuffle_vector(rows, rows, lanes)
            elif strides[-2] == 0:
                pointer = builder.inttoptr(address, element.as_pointer())
                value = broadcast_scalar(builder, builder.load(pointer, align=1))
            else:
                value = emit_load(
                    builder, address, ir.VectorType(element, LANES), self._create_mask(remaining)
                )
            target = self._emitter.get_element(node)
            loaded[node] = self._emitter.convert(value, target, signed=dtype.kind != "u")
        return loaded

    def _store_operand(
        self, cursor: _Cursor, start: Value, remaining: Value, known: dict[Node, Value]
    ) -> None:
        builder, element = self._builder, get_element_type(cursor.operand.dtype)
        values = [self._emitter.convert(known[n], element) for n in cursor.operand.nodes if n]
        width = len(values) if cursor.is_packed else 1
        if cursor.is_packed:
            values = [self._interleave_columns(values)]
        for column, value in enumerate(values):
            emit_store(
                builder,
                self._compute_address(cursor, start, column),
                value,
                self._create_mask(remaining, width),
            )

    def _interleave_columns(self, columns: list[Value]) -> Value:
        builder, parts = self._builder, columns
        while len(parts) > 1:
            both = create_vector(I32, range(2 * parts[0].type.count))
            pairs = zip(parts[::2], [*parts[1::2], parts[-1]], strict=False)
            parts = [builder.shuffle_vector(low, high, both) for low, high in pairs]
        order = [column * LANES + lane for lane in range(LANES) for column in range(len(columns))]
        return builder.shuffle_vector(parts[0], parts[0], create_vector(I32, order))
