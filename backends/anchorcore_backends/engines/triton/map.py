"""Elementwise evaluation in one launch."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton.language as tl

from anchorcore_backends.arrays import Array
from anchorcore_backends.compiler.formula import Formula, Range, Table
from anchorcore_backends.compiler.planning import Access, Layout, MapPlan, OperandLayout, plan_map
from anchorcore_backends.compiler.tracer import Node
from anchorcore_backends.engines.triton.codegen import Printer
from anchorcore_backends.engines.triton.runtime import (
    INTERPRETED,
    Kernel,
    Variable,
    allocate_array,
    count_blocks,
    get_dtype_name,
    get_strides,
    planned,
)

#: Elements per program. The interpreter's time depends on programs, not on elements.
BLOCK = 4096 if INTERPRETED else 256
#: A formula with more operations gets one element per thread, since a thread's code is unrolled.
MAX_CHEAP_COST = 100


class Signature(NamedTuple):
    """What the source of a map depends on. Strides of 0 and 1 are compiled in; others are None."""

    inputs: tuple[Access, ...]
    outputs: tuple[Access, ...]
    table_geometry: tuple[Node, ...]
    working_dtype: str


class Arguments(NamedTuple):
    """A map's operands, as its kernel takes them."""

    pointers: tuple[Array, ...]
    numbers: tuple[int | Variable, ...]


def map_rows(formula: Formula, rows: Sequence[Array], values: Sequence[Any]) -> Any:
    """See `primitives.map_rows`."""
    return _launch_map(formula, rows, wrap_numbers(values))


def wrap_numbers(values: Sequence[Any]) -> list[Any]:
    """Make a map's numbers variables of its plan."""
    return [Variable(x) if type(x) in (float, int) else x for x in values]


@planned
def _launch_map(formula: Formula, rows: Sequence[Array], values: Sequence[Any]) -> Any:
    operands = (*rows, *values)
    plan = plan_map(formula, list(map(describe_operand, operands)), len(rows))
    like = next(x.array if type(x) is Table else x for x in operands if _has_memory(x))
    results = [allocate_array(x.shape, like, x.dtype, x.strides) for x in plan.results]
    signature, arguments = bind_operands(plan, operands, results)
    total, block = math.prod(plan.sizes), BLOCK if plan.cost <= MAX_CHEAP_COST else BLOCK // 2
    _map(
        count_blocks(total, block),
        *arguments,
        tuple(plan.sizes),
        total,
        body=_print_body(signature, get_offset_dtype(total)),
        block=block,
    )
    return results[0] if plan.names is None else dict(zip(plan.names, results, strict=True))


def _has_memory(operand: Any) -> bool:
    return type(operand) not in (Variable, Range)


def describe_operand(operand: Any) -> OperandLayout:
    """Return what a plan depends on."""
    if isinstance(operand, Table):
        return operand._replace(array=describe_operand(operand.array))
    if not _has_memory(operand):
        return operand if isinstance(operand, Range) else type(operand.value)
    return Layout(get_dtype_name(operand.dtype), tuple(operand.shape), tuple(get_strides(operand)))


def get_offset_dtype(count: int) -> str:
    """Return the dtype for splitting a flat index: division is much faster in 32 bits."""
    return "tl.uint32" if count < 2**31 else "tl.int64"


def bind_operands(
    plan: MapPlan, operands: Sequence[Any], results: Sequence[Array]
) -> tuple[Signature, Arguments]:
    """Separate what is compiled in from what is passed, in the order of `OperandPrinter`."""
    pointers, numbers, accesses = [], list[Any](plan.table_geometry.values()), []
    for access, operand in zip((*plan.inputs, *plan.outputs), (*operands, *results), strict=True):
        if access.role == "number":
            numbers.append(operand)
        elif access.role != "index":
            pointers.append(operand.array if access.role == "table" else operand)
        strides: Any = tuple(x if x in (0, 1) else None for x in access.strides)
        if access.role == "number":
            strides = ()
        numbers += [x for x, known in zip(access.strides, strides, strict=False) if known is None]
        accesses.append(access._replace(strides=strides))
    inputs, outputs = tuple(accesses[: len(operands)]), tuple(accesses[len(operands) :])
    signature = Signature(inputs, outputs, tuple(plan.table_geometry), plan.working_dtype)
    return signature, Arguments(tuple(pointers), (*numbers, 0))  # Triton takes no empty tuple


class OperandPrinter(Printer):
    """Prints the loads and stores of a map, given loop indices ``i0``, ``i1`` and so on."""

    def __init__(self, header: str, signature: Signature) -> None:
        super().__init__(header, signature.working_dtype)
        self._signature, self._pointers, self._strides = signature, list[str](), list[list[Any]]()
        pointers = (f"pointers[{n}]" for n in range(len(signature.inputs + signature.outputs)))
        numbers = (f"numbers[{n}]" for n in range(2**31))
        for node in signature.table_geometry:
            self.bind_number(node, next(numbers))
        for position, access in enumerate(signature.inputs + signature.outputs):
            if access.role == "number":
                number, (scalar,) = next(numbers), access.nodes
                if scalar is not None:
                    self.bind_number(scalar, number)
            self._pointers.append(next(pointers) if access.role in ("array", "table") else "")
            self._strides.append([next(numbers) if x is None else x for x in access.strides])
            if access.role == "table":
                self.tables[position] = self._pointers[-1]

    def split_index(self, index: str, loops: Sequence[int], offset_dtype: str) -> None:
        """Print the indices of `loops`, outermost first, from their flat `index`."""
        quotient = f"{index}.to({offset_dtype})"
        for loop in loops[:0:-1]:
            self.add_line(f"size{loop} = tl.full((), sizes[{loop}], {offset_dtype})")
            self.add_line(f"i{loop} = ({quotient} % size{loop}).to(tl.int64)")
            quotient = f"({quotient} // size{loop})"
        if loops:
            self.add_line(f"i{loops[0]} = {quotient}.to(tl.int64)")

    def load_inputs(self) -> None:
        """Print the loads of all inputs, in the lanes of ``mask``."""
        for position, access in enumerate(self._signature.inputs):
            for column, node in enumerate(access.nodes):
                if node is not None and access.role == "array":
                    self.bind_load(node, self.format_address(position, column))
                elif node is not None and access.role != "number":
                    self.bind_node(node, self._format_offset(position, 0))

    def format_address(self, position: int, column: int, zero: str = "zeros") -> str:
        """Return the address of a column of an operand, counting inputs and then outputs."""
        return f"{self._pointers[position]} + ({self._format_offset(position, column, zero)})"

    def _format_offset(self, position: int, column: int, zero: str = "zeros") -> str:
        *loop_strides, column_stride = self._strides[position]
        terms = [f"i{loop} * {x}" for loop, x in enumerate(loop_strides) if x != 0]
        return " + ".join([zero, *terms, f"{column} * {column_stride}"])


@functools.lru_cache(1024)
def _print_body(signature: Signature, offset_dtype: str) -> Any:
    printer = OperandPrinter("body(pointers, numbers, sizes, offsets, mask)", signature)
    printer.add_line("zeros = offsets * 0")
    printer.split_index("offsets", range(len(signature.outputs[0].strides) - 1), offset_dtype)
    printer.load_inputs()
    for position, access in enumerate(signature.outputs, len(signature.inputs)):
        for column, value in enumerate(printer.compute_nodes(filter(None, access.nodes))):
            printer.add_line(f"tl.store({printer.format_address(position, column)}, {value}, mask)")
    return printer.define_function()


@Kernel
def _map(
    pointers: tl.tuple,
    numbers: tl.tuple,
    sizes: tl.tuple,
    total: tl.tensor,
    body: tl.constexpr,
    block: tl.constexpr,
) -> None:
    offsets = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    body(pointers, numbers, sizes, offsets, offsets < total)
