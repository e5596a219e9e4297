"""The operands of the search kernels, and the generated functions that read them.

A deferred map is printed into the function that loads its side's rows, so it needs no launch.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton.language as tl

from anchorcore_backends.arrays import Array
from anchorcore_backends.compiler import tracer
from anchorcore_backends.compiler.bounds import get_support
from anchorcore_backends.compiler.formula import Formula, Kind, Namespace, Range, Row, all_finite
from anchorcore_backends.compiler.tracer import TracedRow
from anchorcore_backends.engines.triton.codegen import Printer
from anchorcore_backends.engines.triton.runtime import (
    create_view,
    get_dtype_name,
    get_strides,
    jit_helper,
)
from anchorcore_backends.results import MappedRows

#: The operands of a pair formula are numbered below this, and those of a deferred map from it.
_FIRST_MAP_OPERAND = 4
_UNBOUNDED = (-math.inf, -math.inf, math.inf, math.inf)


class _OperandType(NamedTuple):
    kind: Kind
    width: int | None  # of a row
    source: type  # a number's type, `Range`, or `tuple` for a view


class _SideType(NamedTuple):
    formula: Formula
    operands: tuple[_OperandType, ...]


class SearchFunctions(NamedTuple):
    """A pair formula as the kernels take it.

    ``load_rows(views, image, index, mask, params)`` takes an `index` of any block shape. It returns
    the rows' terms, their bounds, whether they are in `mask` and finite, and their last entry.
    ``load_columns`` does the same for the other side. ``combine(terms, terms, entry, params)``
    finishes the formula.
    """

    load_rows: Any
    load_columns: Any
    combine: Any


class SearchOperands:
    """Both sides and the lookup of a search. Any of them may lack the batch axis."""

    def __init__(
        self, a: Any, b: Any, table: Array | None, keys: Array | None, params: Sequence[float]
    ) -> None:
        rows, columns = _as_mapped_rows(a), _as_mapped_rows(b)
        self.like, self.row_count = rows.operands[0], rows.shape[-1]
        self.column_count = columns.shape[-1]
        batch_shapes = [rows.shape[:-1], columns.shape[:-1]]
        if table is not None and keys is not None:
            batch_shapes += [table.shape[:-2], keys.shape[:-1]]
        self.image_count = next((x[0] for x in batch_shapes if x and x[0] != 1), 1)
        self._signature = _get_type(rows), _get_type(columns), len(params), table is not None
        #: The kernels' parameters from ``a`` to ``column_count``. No argument is an empty tuple.
        self.args = (
            _create_views(rows),
            _create_views(columns),
            create_batched_view(table, 3),
            create_batched_view(keys, 2),
            0 if table is None else table.shape[-1],
            (*map(float, params), 0.0),
            self.row_count,
            self.column_count,
        )

    def get_functions(self, formula: Formula) -> SearchFunctions:
        """Return the functions that evaluate `formula` on these operands."""
        return _print_functions(formula, get_dtype_name(self.like.dtype), *self._signature)


def create_batched_view(x: Array | None, rank: int) -> tuple[Any, ...] | None:
    """Do `create_view` with `rank` strides. Missing leading axes broadcast."""
    if x is None:
        return None
    strides = [s if size > 1 else 0 for size, s in zip(x.shape, get_strides(x), strict=True)]
    return create_view(x, [0] * (rank - x.ndim) + strides)


def _as_mapped_rows(x: Any) -> MappedRows:
    return x if type(x) is MappedRows else MappedRows(_return_row, 1, (x,), tuple(x.shape[:-1]))


def _return_row(_: Namespace, row: Row) -> Row:
    return row


def _create_views(side: MappedRows) -> tuple[Any, ...]:
    """Concatenate the operands' views. Triton 3.6 loses the constant strides of nested tuples."""
    views: list[Any] = []
    for n, x in enumerate(side.operands):
        if type(x) in (int, float, Range):
            views.append(0 if type(x) is Range else x)
        else:
            views += create_batched_view(x, 3 if n < side.row_count else 2) or ()
    return tuple(views)


def _get_type(side: MappedRows) -> _SideType:
    operands = []
    for n, x in enumerate(side.operands):
        if type(x) in (int, float, Range):
            operands.append(_OperandType("float" if type(x) is float else "int", None, type(x)))
        else:
            name = get_dtype_name(x.dtype)
            kind: Kind = "float" if "float" in name else "int" if "int" in name else "bool"
            operands.append(_OperandType(kind, x.shape[-1] if n < side.row_count else None, tuple))
    return _SideType(side.formula, tuple(operands))


@functools.lru_cache(256)
def _print_functions(
    formula: Formula, working: str, a: _SideType, b: _SideType, param_count: int, lookup: bool
) -> SearchFunctions:
    def start_function(header: str) -> Printer:
        printer = Printer(header, working)
        for n, symbol in enumerate(tracer.create_symbols(3, param_count)):
            printer.bind_number(symbol.node, f"params[{n}]")
        return printer

    loaders = [start_function("load(views, image, rows, mask, params)") for _ in range(2)]
    entries = [_print_map(*pair) for pair in zip(loaders, (a, b), strict=True)]
    trace = tracer.trace_pair(formula, [len(x) for x in entries], param_count, lookup=lookup)
    combiner = start_function("combine(first, second, entry, params)")
    combiner.bind_node(trace.entry, "entry")
    for name, side in (("first", trace.first), ("second", trace.second)):
        for n, term in enumerate(side.terms):
            combiner.bind_node(term, f"{name}[{n}]")
    combiner.add_line(f"return {combiner.compute_nodes([trace.value])[0]}")
    return SearchFunctions(
        _finish_loader(loaders[0], entries[0], trace.first),
        _finish_loader(loaders[1], entries[1], trace.second),
        combiner.define_function(),
    )


def _print_map(printer: Printer, side: _SideType) -> list[str]:
    """Print the loads and the operations of a side's map. Return the names of its results."""
    args, views = [], (f"views[{position}]" for position in itertools.count())
    for n, (kind, width, source) in enumerate(side.operands):
        symbols, view = tracer.create_symbols(_FIRST_MAP_OPERAND + n, width or 1, kind), next(views)
        if source is Range:
            printer.bind_node(symbols[0].node, "rows")
        elif source is not tuple:
            printer.bind_number(symbols[0].node, view)
        else:
            address = f"{view} + image * {next(views)} + rows * {next(views)}"
            column_stride = next(views) if width else "0"
            for column, symbol in enumerate(symbols):
                printer.bind_load(symbol.node, f"{address} + {column} * {column_stride}")
        args.append(symbols if width else symbols[0])
    return printer.compute_nodes(tracer.get_nodes(side.formula(tracer.xp, *args)))


def _finish_loader(printer: Printer, entries: Sequence[str], side: TracedRow) -> Any:
    for symbol, name in zip(side.columns, entries, strict=True):
        printer.bind_node(symbol.node, name)
    terms = ", ".join(printer.compute_nodes(side.terms or [side.columns[0].node]))
    bounds = ", ".join(printer.compute_nodes(side.bounds or tracer.get_nodes(_UNBOUNDED)))
    (finite,) = printer.compute_nodes([all_finite(tracer.xp, side.columns).node])
    printer.add_line(
        f"return ({terms},), ({bounds}), tl.where({finite}, mask, False), {entries[-1]}"
    )
    return printer.define_function()


def get_outside(formula: Formula) -> float:
    """Return a formula's outside value as a kernel argument."""
    return float(get_support(formula).outside)


@jit_helper
def evaluate_pairs(
    row_data: tl.tuple,
    column_data: tl.tuple,
    image: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    table: tl.tuple,
    keys: tl.tuple,
    class_count: tl.tensor,
    params: tl.tuple,
    outside: tl.tensor,
    combine: tl.constexpr,
) -> tl.tensor:
    """Combine loaded rows and columns, giving `outside` for pairs that may not be selected."""
    usable, entry = tl.where(column_data[2], row_data[2], False), outside
    if table is not None:
        key = tl.load(keys[0] + image * keys[1] + columns * keys[2], column_data[2], -1)
        usable = tl.where((key >= 0) & (key < class_count), usable, False)
        pointers = table[0] + image * table[1] + rows * table[2] + key * table[3]
        entry = tl.load(pointers, usable, 0).to(outside.dtype)
    values = combine(row_data[0], column_data[0], entry, params)
    return tl.where(usable & (values > outside), values, outside)
