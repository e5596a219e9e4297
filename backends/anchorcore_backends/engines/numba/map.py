"""Maps and reductions: one kernel over the arrays' own memory, with no copies."""

import ctypes
import functools
import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from anchorcore_backends.arrays import Array, DType
from anchorcore_backends.compiler.formula import Formula, Range, Table
from anchorcore_backends.compiler.planning import Access, Layout, OperandLayout, Shape, plan_map
from anchorcore_backends.engines.numba.codegen import LANES
from anchorcore_backends.engines.numba.kernel import Kernel, Operand
from anchorcore_backends.engines.numba.threads import STEPS_PER_THREAD, run_parallel

_NUMBER_DTYPES: dict[Any, DType] = {float: np.dtype(np.float64), int: np.dtype(np.int64)}
_PACKERS = {float: struct.Struct("d").pack, int: struct.Struct("q").pack}
_OPERATIONS_PER_STEP = 16

_HEADER_SIZE, _read_pointer = object.__basicsize__, ctypes.c_size_t.from_address
_compile_kernel = functools.lru_cache(1024)(Kernel)


class _Plan(NamedTuple):
    """All that follows from a formula and its operands' layouts."""

    kernel: Kernel
    names: list[Any] | None  # of the results, if the formula returns a dict
    results: list[tuple[Shape, DType, Shape | None]]  # with strides, unless contiguous
    arguments: list[Any]  # the kernel's, with placeholders for the addresses
    slots: list[int]  # the argument that takes each operand's address
    split_loop: int  # the loop that threads share
    is_split_reduced: bool
    advances: list[tuple[int, int]]  # a slot and its stride along that loop, in bytes
    steps: int


def map_rows(formula: Formula, rows: Sequence[Array], values: Sequence[Any]) -> Any:
    """See `primitives.map_rows`."""
    layouts, addresses, _copies = _describe_operands((*rows, *values))
    plan = _create_plan(formula, len(rows), layouts, 0)
    results = [
        np.empty(shape, dtype) if strides is None else _allocate_strided(shape, dtype, strides)
        for shape, dtype, strides in plan.results
    ]
    addresses += [_get_address(x) for x in results]
    if plan.steps >= 2 * STEPS_PER_THREAD:
        run_parallel(_run_kernel, plan.arguments[plan.split_loop], plan.steps, plan, addresses)
    elif plan.steps:
        _run_kernel(0, plan.arguments[plan.split_loop], plan, addresses)
    return results[0] if plan.names is None else dict(zip(plan.names, results, strict=True))


def map_reduce(
    formula: Formula, rows: Sequence[Array], values: Sequence[Any], axis_count: int | None
) -> Any:
    """See `primitives.map_reduce`. Floats are summed in float64."""
    layouts, addresses, _copies = _describe_operands((*rows, *values))
    plan = _create_plan(formula, len(rows), layouts, axis_count)

    sums = _allocate_sums(plan)
    if plan.steps:
        size = plan.arguments[plan.split_loop]
        _, *partial_sums = run_parallel(_sum_range, size, plan.steps, plan, addresses, sums)
        for partials in partial_sums if plan.is_split_reduced else ():
            for total, partial in zip(sums, partials, strict=True):
                total += partial
    if plan.names is None:
        return sums[0].astype(plan.results[0][1])
    return {
        name: x.astype(result[1])
        for name, x, result in zip(plan.names, sums, plan.results, strict=True)
    }


def _sum_range(start: int, stop: int, plan: _Plan, addresses: list[Any], sums: list[Array]) -> Any:
    """Add to `sums` or, where another thread adds to the same entries, to new ones."""
    sums = _allocate_sums(plan) if start and plan.is_split_reduced else sums
    _run_kernel(start, stop, plan, [*addresses, *map(_get_address, sums)])
    return sums


def _allocate_sums(plan: _Plan) -> list[Array]:
    return [np.zeros(shape, _get_sum_dtype(dtype)) for shape, dtype, _ in plan.results]


def _get_sum_dtype(dtype: DType) -> DType:
    return _NUMBER_DTYPES[float if dtype.kind == "f" else int]


def _describe_operands(operands: Sequence[Any]) -> tuple[tuple[Any, ...], list[Any], list[Array]]:
    """Return hashable layouts, addresses, and the copies that must outlive the kernel's call."""
    layouts: list[Any] = []
    addresses: list[Any] = []
    copies = []
    for operand in operands:
        kind = type(operand)
        if kind is np.ndarray and operand.flags.aligned:
            layouts.append((operand.dtype, operand.shape, operand.strides))
            addresses.append(_get_address(operand))
        elif kind in _PACKERS:
            layouts.append(kind)
            addresses.append(_PACKERS[kind](operand))
        elif kind is Range:
            layouts.append(operand)
            addresses.append(0)
        else:
            x = operand.array if kind is Table else operand
            if type(x) is not np.ndarray or not x.flags.aligned:
                copies.append(x := np.array(x))
            layout = x.dtype, x.shape, x.strides
            layouts.append(Table(layout, *operand[1:]) if kind is Table else layout)
            addresses.append(_get_address(x))
    return tuple(layouts), addresses, copies


def _get_address(x: Array) -> int:
    """Return ``x.ctypes.data`` in a sixth of the time, which is a third of a small call's.

    This is what NumPy's C macro PyArray_DATA reads: the field after the object's header.
    """
    return _read_pointer(id(x) + _HEADER_SIZE).value


def _allocate_strided(shape: Shape, dtype: DType, strides: Shape) -> Array:
    return np.ndarray(shape, dtype, np.empty(math.prod(shape), dtype), 0, strides)


def _run_kernel(start: int, stop: int, plan: _Plan, addresses: list[Any]) -> None:
    arguments = plan.arguments.copy()
    arguments[plan.split_loop] = stop - start
    for position, slot in enumerate(plan.slots):
        arguments[slot] = addresses[position]
    if start:
        for slot, stride in plan.advances:
            arguments[slot] += start * stride
    plan.kernel.call(*arguments)


def _convert_layout(layout: Any) -> OperandLayout:
    if type(layout) is Table:
        return layout._replace(array=_convert_layout(layout.array))
    if type(layout) is not tuple:
        return layout  # type: ignore[no-any-return]
    dtype, shape, strides = layout
    return Layout(dtype.name, shape, tuple(stride // dtype.itemsize for stride in strides))


@functools.lru_cache(1024)
def _create_plan(
    formula: Formula, row_count: int, layouts: tuple[Any, ...], axis_count: int | None
) -> _Plan:
    plan = plan_map(formula, list(map(_convert_layout, layouts)), row_count, axis_count)
    order = list(range(len(plan.sizes)))
    if plan.sizes[-1] <= LANES // 4 < LANES <= max(plan.sizes):  # fill the lanes from a longer loop
        order.sort(key=plan.sizes.__getitem__)
    sizes = [plan.sizes[loop] for loop in order]
    split_loop = sizes.index(max(sizes))
    operands, arguments, slots, advances = [], list[Any](sizes), [], []

    def add_operand(access: Access, dtype: DType, *, is_summed: bool = False) -> None:
        strides = [access.strides[loop] for loop in (*order, -1)]
        *outer, lane, column = strides
        is_known = lane in (0, 1) or (lane, column) == (len(access.nodes), 1)
        compiled = (*[None] * len(outer), lane if is_known else None, 1 if column == 1 else None)
        is_index = access.role in ("index", "table")
        operands.append(Operand(access.nodes, dtype, compiled, False, is_index, is_summed))
        slots.append(len(arguments))
        if strides[split_loop] and access.role != "number":
            advances.append((slots[-1], strides[split_loop] * (1 if is_index else dtype.itemsize)))
        arguments.extend([0, *(x for x, c in zip(strides, compiled, strict=True) if c is None)])

    tables = []
    for position, (access, layout) in enumerate(zip(plan.inputs, layouts, strict=True)):
        if access.role == "table":
            tables.append((position, np.dtype(access.dtype)))
        dtype = np.dtype(access.dtype if access.role == "array" else np.int64)
        add_operand(access, _NUMBER_DTYPES[layout] if access.role == "number" else dtype)
    for node, value in plan.table_geometry.items():  # an index that no loop advances
        add_operand(Access("index", (node,), "int64", (0,) * (len(sizes) + 1)), np.dtype(np.int64))
        arguments[slots.pop()] = value
    input_count = len(operands)
    for access in plan.outputs:
        dtype = np.dtype(access.dtype)
        is_summed = axis_count != 0
        add_operand(access, _get_sum_dtype(dtype) if is_summed else dtype, is_summed=is_summed)
    for position, _ in tables:
        slots[position] = len(arguments)
        arguments.append(0)

    inputs, outputs = tuple(operands[:input_count]), tuple(operands[input_count:])
    kernel = _compile_kernel(inputs, outputs, np.dtype(plan.working_dtype), tuple(tables))
    results = []
    for (name, shape, strides), key in zip(plan.results, plan.names or [None], strict=True):
        dtype = np.dtype(name)
        in_bytes = tuple(stride * dtype.itemsize for stride in strides)
        results.append((shape, dtype, in_bytes if type(key) is int else None))
    moved_count = sum(len(access.nodes) for access in (*plan.inputs, *plan.outputs))
    steps = math.prod(sizes) * max(moved_count, plan.cost // _OPERATIONS_PER_STEP * 2, 2) // 2
    is_split_reduced = plan.is_reduced[order[split_loop]]
    return _Plan(
        kernel, plan.names, results, arguments, slots, split_loop, is_split_reduced, advances, steps
    )
