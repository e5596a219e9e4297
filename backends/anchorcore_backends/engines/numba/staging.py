"""Compiles a formula of two rows into three kernels.

Two *stage* kernels compute, once per row of each side, the terms that belong to one row, and lay
them out as the lines of a table. The *pair* kernel computes the rest from those tables.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from anchorcore_backends.arrays import Array, DType
from anchorcore_backends.compiler import tracer
from anchorcore_backends.compiler.formula import Formula, all_finite
from anchorcore_backends.compiler.tracer import Node, PairTrace, Symbol, TracedRow
from anchorcore_backends.engines.numba.codegen import LANES
from anchorcore_backends.engines.numba.kernel import Kernel, Operand
from anchorcore_backends.engines.numba.lanes import call_kernel, get_address
from anchorcore_backends.engines.numba.runtime import jit_helper, jit_inline

# Indices into `Program.code`. A side's number is also the index of its stage kernel.
FIRST, SECOND, LINES, PAIR = 0, 1, 2, 4

_NO_PARAMS = np.empty(0)


class Program(NamedTuple):
    """The kernels of a formula. Loops get `code`; the rest must outlive the call."""

    code: Array  # the two stage kernels, the two tables' numbers of lines, the pair kernel
    cost: int  # operations per pair
    kernels: list[Kernel]


def as_params(params: Sequence[float]) -> Array:
    """Pack a formula's parameters for a loop."""
    return np.array(params, np.float64) if params else _NO_PARAMS


@functools.lru_cache(256)
def compile_dense(
    formula: Formula, dtype: DType, width_a: int, width_b: int, param_count: int
) -> Program:
    """Compile for whole tiles.

    The pair kernel takes: both counts; for each table its address and line stride; the
    parameters; the result and its row stride.
    """
    trace = tracer.trace_pair(formula, (width_a, width_b), param_count)
    first, second = trace.first.terms, trace.second.terms
    inputs = [
        Operand(first, dtype, (1, 0, None)),
        Operand(second, dtype, (0, 1, None)),
        Operand(trace.params, _NO_PARAMS.dtype, (0, 0, 1)),
    ]
    pair = Kernel(inputs, [Operand((trace.value,), dtype, (None, 1, 0))], dtype)
    return _compile_program(trace, (first, second), pair, dtype)


@functools.lru_cache(256)
def compile_sparse(
    formula: Formula, dtype: DType, width_a: int, width_b: int, param_count: int, lookup: bool
) -> Program:
    """Compile for one row of the second side against listed leaves of the first.

    A table's first four lines are its rows' bounds, the very first NaN if the row is not finite.
    The pair kernel takes: the count; the leaves; for each table its address and line stride; the
    looked-up entries; the parameters; the result.
    """
    trace = tracer.trace_pair(formula, (width_a, width_b), param_count, lookup=lookup)
    (first, first_lines), (second, second_lines) = (_prepend_bounds(s, dtype) for s in trace[:2])
    inputs = [
        Operand(first, dtype, (1, None), listed=True),
        Operand(second, dtype, (0, None)),
        Operand((trace.entry if lookup else None,), dtype, (1, 0)),
        Operand(trace.params, _NO_PARAMS.dtype, (0, 1)),
    ]
    pair = Kernel(inputs, [Operand((trace.value,), dtype, (1, 0))], dtype)
    return _compile_program(trace, (first_lines, second_lines), pair, dtype)


def _prepend_bounds(
    side: TracedRow, dtype: DType
) -> tuple[tuple[Node | None, ...], tuple[Node, ...]]:
    """Return a table's lines as the pair kernel reads them, and as they are written."""
    max_value = float(np.finfo(dtype).max)
    bounds = side.bounds or tracer.get_nodes((-max_value, -max_value, max_value, max_value))
    lines = (*bounds, *(term for term in side.terms if term not in bounds))
    marked = tracer.xp.where(all_finite(tracer.xp, side.columns), Symbol(bounds[0]), math.nan)
    return tuple(n if n in side.terms else None for n in lines), (marked.node, *lines[1:])


def _compile_program(
    trace: PairTrace, lines: Sequence[tuple[Node, ...]], pair: Kernel, dtype: DType
) -> Program:
    stages, params = [], Operand(trace.params, _NO_PARAMS.dtype, (0, 1))
    for side, side_lines in zip(trace[:2], lines, strict=True):
        rows = Operand(tracer.get_nodes(side.columns), dtype, (len(side.columns), 1))
        stages.append(Kernel([rows, params], [Operand(side_lines, dtype, (1, None))], dtype))
    code = np.array([stages[0].address, stages[1].address, *map(len, lines), pair.address])
    cost = len(tracer.sort_nodes([trace.value], {*lines[0], *lines[1]}))
    return Program(code, cost, [*stages, pair])


@jit_helper
def allocate_table(code: Array, side: int, count: int, like: Array) -> Array:
    """Allocate `count` staged rows, in whole leaves.

    An odd number of leaves keeps the lines from competing for the same cache sets.
    """
    return np.empty((code[LINES + side], LANES * (-(-count // LANES) | 1)), like.dtype)


@jit_inline
def stage_into(code: Array, side: int, rows: int, count: int, params: Array, table: Array) -> None:
    """Fill `table` from the `count` rows at an address."""
    call_kernel(
        code[side],
        (count, rows, get_address(params, 0), get_address(table, (0, 0)), table.shape[1]),
    )


@jit_helper
def stage_rows(code: Array, side: int, rows: Array, params: Array) -> Array:
    """Return the table of ``(n, K)`` contiguous rows."""
    table = allocate_table(code, side, len(rows), rows)
    stage_into(code, side, get_address(rows, (0, 0)), len(rows), params, table)
    return table
