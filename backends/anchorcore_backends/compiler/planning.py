"""Plans the loop nest of a map or a reduction from its operands' layouts."""

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from anchorcore_backends.compiler import tracer
from anchorcore_backends.compiler.formula import Formula, Kind, Range, Table
from anchorcore_backends.compiler.tracer import Node, OperandType

type Shape = tuple[int, ...]


class Layout(NamedTuple):
    """An array without its memory."""

    dtype: str
    shape: Shape
    strides: Shape  # in elements


#: What a plan knows of an operand: a `Layout`, a `Table` of one, a `Range`, or a number's type.
type OperandLayout = Layout | Table | Range | type


class Access(NamedTuple):
    """How the loop nest reads or writes one operand.

    An ``"index"`` has no memory: its value is the offset that the strides give. A ``"table"`` is
    an index into memory that load nodes read.
    """

    role: Literal["array", "number", "index", "table"]
    nodes: tuple[Node | None, ...]  # what each column holds; None for one that is not read
    dtype: str
    strides: Shape  # in elements, per loop and then per column


class MapPlan(NamedTuple):
    """All that follows from a formula and its operands' layouts."""

    sizes: list[int]  # of the loops, outermost first
    is_reduced: list[bool]  # for each loop
    inputs: list[Access]
    outputs: list[Access]
    results: list[Layout]
    table_geometry: dict[Node, int]  # the sizes and strides of the tables' indexed axes
    working_dtype: str  # of float arithmetic
    names: list[Any] | None  # of the results, if the formula returns a dict
    cost: int  # operations per element


def get_kind(dtype: str) -> Kind:
    """Return the kind of a dtype's name."""
    return "bool" if dtype == "bool" else "float" if "float" in dtype else "int"


def get_operand_type(operand: OperandLayout, *, is_row: bool) -> OperandType:
    """Return what a trace depends on."""
    if isinstance(operand, Table):
        width = operand.array.shape[-1] if operand.rank > 1 else None
        fill = str(float(operand.fill))
        return OperandType(get_kind(operand.array.dtype), width, operand.rank, fill)
    if isinstance(operand, Layout):
        return OperandType(get_kind(operand.dtype), operand.shape[-1] if is_row else None)
    return OperandType("float" if operand is float else "int")


def plan_map(
    formula: Formula, operands: Sequence[OperandLayout], row_count: int, axis_count: int | None = 0
) -> MapPlan:
    """Plan a map, whose rows come first, summed over its last `axis_count` axes or all.

    Results are contiguous, except those that the formula names by an operand's position: such a
    gradient or copy has that operand's dtype and memory order, if it has its shape.
    """
    types = tuple(get_operand_type(x, is_row=n < row_count) for n, x in enumerate(operands))
    trace, used = _trace_formula(formula, types)
    layouts = [_add_column_axis(x, is_row=n < row_count) for n, x in enumerate(operands)]
    shape = np.broadcast_shapes(*(x.shape[:-1] for x in layouts))
    kept_count = len(shape) - axis_count if axis_count is not None else 0
    floats = [x.dtype for x in layouts if get_kind(x.dtype) == "float"]
    working = "float64" if "float64" in floats or not floats else "float32"

    names = list(trace.result) if isinstance(trace.result, dict) else None
    results, output_nodes = [], []
    for name, output in zip(names or [None], tracer.get_outputs(trace.result), strict=True):
        nodes = tracer.get_nodes(output)
        dtype = {"float": working, "int": "int64", "bool": "bool"}[nodes[0].kind]
        full_shape = (*shape[:kept_count], *[1] * (len(shape) - kept_count), len(nodes))
        layout = _create_dense_layout(dtype, full_shape, range(len(full_shape), 0, -1))
        if type(name) is int and (like := layouts[name]).shape == full_shape:
            layout = _create_dense_layout(like.dtype, full_shape, like.strides)
        axes = [*range(kept_count), *[len(shape)] * isinstance(output, tuple)]
        strides = tuple(layout.strides[axis] for axis in axes)
        results.append(Layout(layout.dtype, tuple(full_shape[axis] for axis in axes), strides))
        layouts.append(layout)
        output_nodes.append(nodes)

    order = list(range(len(shape)))
    if kept_count < len(shape) or any(type(name) is int for name in names or ()):
        largest = max(layouts[: len(operands)], key=lambda x: math.prod(x.shape))
        order.sort(key=lambda axis: -abs(_get_stride(largest, axis - len(shape) - 1)) or -math.inf)
    sizes, is_reduced, strides_by_array = _merge_loops(shape, order, kept_count, layouts)

    inputs, geometry = [], dict[Node, int]()
    for n, (operand, nodes) in enumerate(zip(operands, trace.inputs, strict=True)):
        role: Any = _ROLES.get(type(operand), "number")
        if isinstance(operand, Table):
            _, sizes_, strides = operand.array
            pairs = zip(sizes_[-operand.rank :], strides[-operand.rank :], strict=True)
            geometry |= dict(zip(nodes[1:], (x for pair in pairs for x in pair), strict=True))
            nodes = nodes[:1]
        columns = tuple(node if node in used else None for node in nodes)
        inputs.append(Access(role, columns, layouts[n].dtype, strides_by_array[n]))
    outputs = [
        Access("array", nodes, layouts[n].dtype, strides_by_array[n])
        for n, nodes in enumerate(output_nodes, len(operands))
    ]
    return MapPlan(sizes, is_reduced, inputs, outputs, results, geometry, working, names, len(used))


_ROLES: dict[type, str] = {Layout: "array", Range: "index", Table: "table"}


@functools.lru_cache(1024)
def _trace_formula(
    formula: Formula, operand_types: tuple[OperandType, ...]
) -> tuple[tracer.MapTrace, set[Node]]:
    trace = tracer.trace_map(formula, operand_types)
    outputs = [node for x in tracer.get_outputs(trace.result) for node in tracer.get_nodes(x)]
    return trace, set(tracer.sort_nodes(outputs))


def _add_column_axis(operand: OperandLayout, *, is_row: bool) -> Layout:
    """Return an operand's layout over the loop's axes and a last axis of columns."""
    if isinstance(operand, Table):
        (dtype, shape, strides), count = operand.array, operand.loop_axes + 1
        if len(shape) == operand.rank:
            return Layout(dtype, (1,), (0,))
        batch = slice(-operand.rank)
        return Layout(dtype, (*shape[batch], *[1] * count), (*strides[batch], *[0] * count))
    if isinstance(operand, Range):
        shape = (*operand.shape, 1)
        return _create_dense_layout("int64", shape, range(len(shape), 0, -1))
    if isinstance(operand, Layout):
        return (
            operand if is_row else Layout(operand.dtype, (*operand.shape, 1), (*operand.strides, 1))
        )
    return Layout("number", (1,), (1,))


def _create_dense_layout(dtype: str, shape: Shape, like_strides: Sequence[int]) -> Layout:
    """Lay an array out without gaps, with its axes in the order of `like_strides`."""
    strides, stride = [0] * len(shape), 1
    for axis in sorted(
        range(len(shape) - 1, -1, -1), key=lambda n: abs(like_strides[n]) or math.inf
    ):
        strides[axis], stride = stride, stride * max(shape[axis], 1)
    return Layout(dtype, shape, tuple(strides))


def _get_stride(layout: Layout, axis: int) -> int:
    """Return the stride of an axis counted from the end, or 0 if the array broadcasts along it."""
    return layout.strides[axis] if len(layout.shape) >= -axis and layout.shape[axis] != 1 else 0


def _merge_loops(
    shape: Shape, order: Sequence[int], kept_count: int, layouts: Sequence[Layout]
) -> tuple[list[int], list[bool], list[Shape]]:
    """Merge the axes that all arrays traverse evenly. Return loops and each array's strides."""
    sizes, is_reduced, loop_strides = list[int](), list[bool](), list[list[int]]()
    for axis in order:
        size, strides = shape[axis], [_get_stride(x, axis - len(shape) - 1) for x in layouts]
        if size == 1:
            continue
        is_adjacent = bool(sizes) and loop_strides[-1] == [stride * size for stride in strides]
        if is_adjacent and is_reduced[-1] == (axis >= kept_count):
            sizes[-1], loop_strides[-1] = sizes[-1] * size, strides
        else:
            sizes.append(size)
            is_reduced.append(axis >= kept_count)
            loop_strides.append(strides)
    if not sizes:
        sizes, is_reduced, loop_strides = [1], [False], [[x.shape[-1] for x in layouts]]
    columns = [x.strides[-1] for x in layouts]
    return sizes, is_reduced, list(zip(*loop_strides, columns, strict=True))
