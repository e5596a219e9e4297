"""Sums of a formula, and log-sum-exp.

A program owns a tile of results and loops over the reduced elements. If that would leave most of
the device idle, programs write partial sums, and a second launch adds those. No atomics are used.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import triton.language as tl

from anchorcore_backends.arrays import Array
from anchorcore_backends.compiler.formula import Formula, Table
from anchorcore_backends.compiler.planning import MapPlan, plan_map
from anchorcore_backends.engines.triton.codegen import compute_exp, compute_log
from anchorcore_backends.engines.triton.map import (
    MAX_CHEAP_COST,
    OperandPrinter,
    Signature,
    bind_operands,
    describe_operand,
    get_offset_dtype,
    wrap_numbers,
)
from anchorcore_backends.engines.triton.runtime import (
    INTERPRETED,
    Kernel,
    allocate_array,
    count_blocks,
    create_view,
    get_dtype_name,
    get_strides,
    planned,
)

TILE = 8192 if INTERPRETED else 1024
#: About this many programs fill a GPU.
PROGRAM_COUNT = 4 if INTERPRETED else 2048
#: Up to this many operations in one program take less time than a second launch.
MAX_SERIAL_WORK = 1 << 22


def map_reduce(
    formula: Formula, rows: Sequence[Array], values: Sequence[Any], axis_count: int | None
) -> Any:
    """See `primitives.map_reduce`."""
    return _launch_reduction(formula, rows, wrap_numbers(values), axis_count)


@planned
def _launch_reduction(
    formula: Formula, rows: Sequence[Array], values: Sequence[Any], axis_count: int | None
) -> Any:
    operands = (*rows, *values)
    plan = plan_map(formula, list(map(describe_operand, operands)), len(rows), axis_count)
    arrays = (x.array if type(x) is Table else x for x in operands)
    like = next(x for x in arrays if hasattr(x, "dtype"))
    results = [allocate_array(x.shape, like, x.dtype) for x in plan.results]
    result_count = math.prod(plan.results[0].shape)
    length = math.prod(
        x for x, is_reduced in zip(plan.sizes, plan.is_reduced, strict=True) if is_reduced
    )
    height, width = _get_tile_shape(plan, length)
    tile_count, chunk_count = count_blocks(result_count, height), 1
    if result_count and length * height * plan.cost > MAX_SERIAL_WORK:
        chunk_count = min(count_blocks(PROGRAM_COUNT, tile_count), count_blocks(length, width))
    targets = results
    if chunk_count > 1:
        targets = [allocate_array((chunk_count, result_count), like, x.dtype) for x in plan.results]

    signature, arguments = bind_operands(plan, operands, targets)
    offset_dtype = get_offset_dtype(max(length, result_count) + TILE)
    _reduce(
        tile_count * chunk_count,
        *arguments,
        tuple(plan.sizes),
        result_count,
        length,
        chunk_count,
        warps=min(max(height * width // 64, 4), 16) if plan.cost > MAX_CHEAP_COST else 8,
        body=_print_body(signature, tuple(plan.is_reduced), offset_dtype),
        height=height,
        width=width,
    )
    if chunk_count > 1:
        _add_chunks(
            result_count, tuple(targets), tuple(results), chunk_count, result_count, block=TILE
        )
    return results[0] if plan.names is None else dict(zip(plan.names, results, strict=True))


def _get_tile_shape(plan: MapPlan, length: int) -> tuple[int, int]:
    """Return a tile's results and reduced elements. Adjacent threads read the innermost loop."""
    size = TILE if plan.cost <= MAX_CHEAP_COST else TILE // 2
    if not plan.is_reduced[-1] and plan.sizes[-1] >= 32:
        return size // 4, 1
    width = size if length > size // 4 else 32
    return size // width, width


@functools.lru_cache(1024)
def _print_body(signature: Signature, is_reduced: tuple[bool, ...], offset_dtype: str) -> Any:
    header = "body(pointers, numbers, sizes, rows, lanes, result_count, start, stop, step, chunk)"
    printer, outputs = OperandPrinter(header, signature), signature.outputs
    printer.add_line("zeros = rows * 0 + lanes * 0")
    printer.split_index("rows", [n for n, x in enumerate(is_reduced) if not x], offset_dtype)
    for n, access in enumerate(outputs):
        printer.add_line(f"total{n} = zeros.to(tl.{access.dtype})")
    with printer.open_block("for first in range(start, stop, step):"):
        printer.add_line("offsets = first + lanes")
        printer.add_line("mask = (rows < result_count) & (offsets < stop)")
        printer.split_index("offsets", [n for n, x in enumerate(is_reduced) if x], offset_dtype)
        printer.load_inputs()
        nodes = [node for access in outputs for node in access.nodes if node]
        for n, value in enumerate(printer.compute_nodes(nodes)):
            printer.add_line(f"total{n} += tl.where(mask, {value}, 0)")
    for n in range(len(outputs)):
        address = printer.format_address(len(signature.inputs) + n, 0, "rows * 0")
        total = f"tl.sum(total{n}, 1)[:, None]"
        printer.add_line(
            f"tl.store({address} + chunk * result_count, {total}, rows < result_count)"
        )
    return printer.define_function()


@Kernel
def _reduce(
    pointers: tl.tuple,
    numbers: tl.tuple,
    sizes: tl.tuple,
    result_count: tl.tensor,
    length: tl.tensor,
    chunk_count: tl.tensor,
    body: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    rows = program // chunk_count * height + tl.arange(0, height)[:, None]
    lanes, chunk = tl.arange(0, width)[None, :].to(tl.int64), program % chunk_count
    start, step = chunk * width, chunk_count * width
    body(pointers, numbers, sizes, rows, lanes, result_count, start, length, step, chunk)


@Kernel
def _add_chunks(
    partial_sums: tl.tuple,
    results: tl.tuple,
    chunk_count: tl.tensor,
    result_count: tl.tensor,
    block: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    for n in tl.static_range(len(results)):
        total = tl.zeros((block,), results[n].dtype.element_ty)
        for first in range(0, chunk_count, block):
            chunks = first + tl.arange(0, block)
            total += tl.load(partial_sums[n] + chunks * result_count + row, chunks < chunk_count, 0)
        tl.store(results[n] + row, tl.sum(total, 0))


@planned
def log_sum_exp(x: Array) -> Array:
    """See `primitives.log_sum_exp`."""
    image_count, row_count, length = x.shape
    dtype = "float64" if get_dtype_name(x.dtype) == "float64" else "float32"
    result = allocate_array((image_count, row_count), x, dtype)
    height, width = (TILE // 64, 32) if get_strides(x)[2] == 1 else (TILE // 8, 4)
    total = image_count * row_count
    _log_sum_exp(
        count_blocks(total, height),
        *(result, create_view(x), total, row_count, length),
        height=height,
        width=width,
    )
    return result


@Kernel
def _log_sum_exp(
    result: tl.tensor,
    x: tl.tuple,
    total: tl.tensor,
    row_count: tl.tensor,
    length: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * height + tl.arange(0, height)
    starts = (x[0] + rows // row_count * x[1] + rows % row_count * x[2])[:, None]
    peaks = tl.full((height, width), -float("inf"), result.dtype.element_ty)
    for first in range(0, length, width):
        columns = first + tl.arange(0, width)[None, :]
        mask = (rows < total)[:, None] & (columns < length)
        tile = tl.load(starts + columns * x[3], mask, 0).to(peaks.dtype)
        peaks = tl.where(mask & (tile > peaks), tile, peaks)
    peak = tl.max(peaks, 1)
    peak = tl.where(tl.abs(peak) < float("inf"), peak, 0)
    sums = tl.zeros((height, width), peaks.dtype)
    for first in range(0, length, width):
        columns = first + tl.arange(0, width)[None, :]
        mask = (rows < total)[:, None] & (columns < length)
        tile = tl.load(starts + columns * x[3], mask, 0).to(peaks.dtype)
        sums += tl.where(mask, compute_exp(tile - peak[:, None]), 0)
    tl.store(result + rows, compute_log(tl.sum(sums, 1)) + peak, rows < total)
