"""Runs a formula on symbols, and keeps its operations as a graph that engines can compile."""

import functools
import math
import numbers
from collections.abc import Callable, Container, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

from anchorcore_backends.compiler.bounds import get_support
from anchorcore_backends.compiler.formula import Formula, Kind
from anchorcore_backends.compiler.ops import OPS

_KINDS: tuple[Kind, ...] = ("bool", "int", "float")

#: While it is set, each float constant becomes the node that this function returns for it.
constant_hook: ContextVar[Callable[[float], "Node"] | None] = ContextVar("hook", default=None)


@dataclass(frozen=True, eq=False)
class Node:
    """One operation. Equal operations are one object, so shared terms are computed once."""

    op: str  # a key of `OPS`, "input", "constant", "astype", "lookup" or "load"
    args: tuple["Node", ...]
    kind: Kind
    data: Any  # an input's (operand, column), a constant's value or a table's operand
    sources: frozenset[int]  # the operands that it depends on


@functools.cache
def intern_node(op: str, args: tuple[Node, ...], kind: Kind, data: Any = None) -> Node:
    """Return the one node that has these fields."""
    sources = {data[0]} if op == "input" else {source for arg in args for source in arg.sources}
    return Node(op, args, kind, data, frozenset(sources))


def _create_operator(op: str, *, swap: bool = False) -> Callable[..., Any]:
    return lambda *args: apply_op(op, *(args[::-1] if swap else args))


def _create_operators(op: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _create_operator(op), _create_operator(op, swap=True)


class Symbol:
    """Represents a column while a formula is traced."""

    __array_ufunc__ = None  # NumPy scalars then defer to the reflected operators

    def __init__(self, node: Node) -> None:
        self.node = node
        self.dtype = node.kind

    __add__, __radd__ = _create_operators("add")
    __sub__, __rsub__ = _create_operators("subtract")
    __mul__, __rmul__ = _create_operators("multiply")
    __truediv__, __rtruediv__ = _create_operators("divide")
    __floordiv__, __rfloordiv__ = _create_operators("floor_divide")
    __lt__, __gt__ = _create_operators("less")
    __le__, __ge__ = _create_operators("less_equal")
    __and__, __rand__ = _create_operators("logical_and")
    __or__, __ror__ = _create_operators("logical_or")
    __eq__, __ne__ = _create_operator("equal"), _create_operator("not_equal")
    __neg__, __invert__ = _create_operator("negative"), _create_operator("logical_not")
    __abs__, __rpow__ = _create_operator("abs"), _create_operator("pow", swap=True)

    def __mod__(self, divisor: "Symbol | float") -> Any:
        return self - self // divisor * divisor

    def __rmod__(self, dividend: float) -> Any:
        return dividend - dividend // self * self

    def __xor__(self, other: "Symbol") -> Any:
        return (self | other) & ~(self & other)

    def __pos__(self) -> "Symbol":
        return self

    def __pow__(self, exponent: "Symbol | float") -> Any:
        if not isinstance(exponent, Symbol) and exponent == 2:
            return self * self
        return apply_op("pow", self, exponent)

    def __bool__(self) -> NoReturn:
        raise TypeError("a formula cannot branch on a column: use xp.where, &, | and ~")


def apply_op(name: str, *args: Symbol | float) -> Symbol:
    """Trace one operation, promoting its operands to one kind."""
    op = OPS[name]
    if len(args) != op.arity:
        raise TypeError(f"xp.{name} takes {op.arity} arguments, got {len(args)}")
    condition, args = (args[:1], args[1:]) if name == "where" else ((), args)
    kind = max(op.min_kind, *map(_get_kind, args), key=_KINDS.index)
    if name.startswith("logical") and kind != "bool":
        raise TypeError(f"&, | and ~ in a formula take comparisons, got {kind} columns")
    if name == "floor_divide" and kind == "float":
        return apply_op("floor", apply_op("divide", *args))
    nodes = (*(as_node(arg, "bool") for arg in condition), *(as_node(arg, kind) for arg in args))
    if op.is_even and nodes[0].op == "negative":
        nodes = nodes[0].args
    return Symbol(intern_node(name, nodes, "bool" if op.is_predicate else kind))


def _get_kind(x: Symbol | float) -> Kind:
    if isinstance(x, Symbol):
        return x.dtype
    return "bool" if isinstance(x, bool) else "int" if isinstance(x, numbers.Integral) else "float"


def as_node(x: Symbol | float, kind: Kind | None = None) -> Node:
    """Return a symbol or a number as a node of `kind`: by default a symbol's own, or float."""
    if isinstance(x, Symbol):
        return x.node if kind in (None, x.dtype) else intern_node("astype", (x.node,), kind)
    if not isinstance(x, numbers.Real):  # an array would be frozen into the compiled code
        raise TypeError(f"a formula's constants must be Python numbers, got {type(x).__name__}")
    if kind not in (None, "float"):
        return intern_node("constant", (), kind, bool(x) if kind == "bool" else int(x))
    value = math.nan if math.isnan(x) else float(x)  # NaN is equal only to the same object
    hook = constant_hook.get()
    return hook(value) if hook else intern_node("constant", (), "float", value)


def as_symbol(x: Symbol | float, kind: Kind | None = None) -> Symbol:
    """Do `as_node`, and return a symbol."""
    return Symbol(as_node(x, kind))


#: The ``xp`` that a formula gets while it is traced. ``xp.int64`` is the dtype of indices.
xp = SimpleNamespace(
    **{name: functools.partial(apply_op, name) for name in OPS},
    astype=as_symbol,
    bool="bool",
    int64="int",
    float="float",
)


def create_symbols(operand: int, width: int, kind: Kind = "float") -> tuple[Symbol, ...]:
    """Return the columns of one operand."""
    return tuple(Symbol(intern_node("input", (), kind, (operand, n))) for n in range(width))


def get_nodes(columns: Symbol | Iterable[Symbol | float]) -> tuple[Node, ...]:
    """Return the nodes of one column or of a row of them."""
    return (columns.node,) if isinstance(columns, Symbol) else tuple(map(as_node, columns))


def sort_nodes(outputs: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """List the nodes that `outputs` need beyond those `known`, in topological order."""
    ordered: dict[Node, None] = {}
    pending = [(node, False) for node in outputs][::-1]
    while pending:
        node, is_expanded = pending.pop()
        if is_expanded:
            ordered[node] = None
        elif node not in ordered and node not in known:
            pending += [(node, True), *((arg, False) for arg in node.args[::-1])]
    return list(ordered)


def get_outputs(result: Any) -> list[Any]:
    """List the results of a formula or of a map: a dict's values, or else the one result."""
    return list(result.values()) if isinstance(result, dict) else [result]


class OperandType(NamedTuple):
    """All that a trace depends on in one operand of a map."""

    kind: Kind
    width: int | None = None  # a row's number of columns, or a table's for `get_row`
    table_rank: int = 0
    table_fill: str = "0"  # as text, since NaN is not equal to itself


class TableSymbol:
    """Represents a `Table` while a formula is traced.

    Its inputs are integers: the element offset of the batch entry, then the size and the stride
    of each indexed axis. A lookup is expanded over those, so an engine needs only a masked load at
    an offset. A graph that will be replayed keeps its lookups whole.
    """

    def __init__(self, operand: int, operand_type: OperandType, *, expand: bool) -> None:
        self._operand, self._type, self._expand = operand, operand_type, expand
        self.inputs = create_symbols(operand, 1 + 2 * operand_type.table_rank, "int")

    def __getitem__(self, index: Any) -> Any:
        indices = index if isinstance(index, tuple) else (index,)
        if not self._expand:
            nodes = tuple(as_node(position, "int") for position in indices)
            return Symbol(intern_node("lookup", nodes, self._type.kind, self._operand))
        offset, *geometry = self.inputs
        tests = []
        for position, size, stride in zip(indices, geometry[::2], geometry[1::2], strict=True):
            position = as_symbol(position, "int")
            tests.append((position >= 0) & (position < size))
            offset = offset + position * stride
        in_range, kind = functools.reduce(xp.logical_and, tests), self._type.kind
        entry = Symbol(intern_node("load", (offset.node, in_range.node), kind, self._operand))
        return xp.where(in_range, entry, as_symbol(float(self._type.table_fill), kind))

    def get_row(self, *index: Any) -> tuple[Symbol, ...]:
        """Return the entries along the last axis."""
        return tuple(self[(*index, column)] for column in range(self._type.width or 0))


class MapTrace(NamedTuple):
    """A traced formula of a map."""

    inputs: tuple[tuple[Node, ...], ...]  # for each operand
    result: Any  # a symbol, a tuple of symbols and numbers, or a dict of either


def trace_map(
    formula: Formula, operand_types: Sequence[OperandType], *, expand_lookups: bool = True
) -> MapTrace:
    """Trace a formula of rows and values."""
    inputs, args = [], list[Any]()
    for operand, operand_type in enumerate(operand_types):
        if operand_type.table_rank:
            args.append(TableSymbol(operand, operand_type, expand=expand_lookups))
            columns = args[-1].inputs
        else:
            columns = create_symbols(operand, operand_type.width or 1, operand_type.kind)
            args.append(columns if operand_type.width else columns[0])
        inputs.append(get_nodes(columns))
    return MapTrace(tuple(inputs), formula(xp, *args))


class TracedRow(NamedTuple):
    """One of the two rows of a traced pair formula."""

    columns: tuple[Symbol, ...]
    terms: tuple[Node, ...]  # what depends on this row alone: computed per row, not per pair
    bounds: tuple[Node, ...] | None


class PairTrace(NamedTuple):
    """A formula of two rows. Its operands are numbered: the rows, the entry, the parameters."""

    first: TracedRow
    second: TracedRow
    entry: Node  # the value of a `Lookup`
    params: tuple[Node, ...]
    value: Node

    @property
    def cost(self) -> int:
        """The number of operations for each pair."""
        return len(sort_nodes([self.value], {*self.first.terms, *self.second.terms}))


def trace_pair(
    formula: Formula, widths: Sequence[int], param_count: int, *, lookup: bool = False
) -> PairTrace:
    """Trace a formula of two float rows, and find the terms that belong to one row."""
    rows = [create_symbols(operand, width) for operand, width in enumerate(widths)]
    (entry,), params = create_symbols(2, 1), create_symbols(3, param_count)
    result = formula(xp, *rows, *([entry] if lookup else []), *params)
    if not isinstance(result, Symbol) or result.dtype != "float":
        raise TypeError(f"a formula of two rows must return one float column, got {result!r}")
    nodes, bounds = sort_nodes([result.node]), get_support(formula).bounds

    def describe_row(operand: int) -> TracedRow:
        per_row = {n for n in nodes if n.kind == "float" and n.sources - {3} == {operand}}
        per_pair = sort_nodes([result.node], per_row)
        used = [result.node, *(arg for node in per_pair for arg in node.args)]
        terms = tuple(dict.fromkeys(node for node in used if node in per_row))
        row = rows[operand]
        return TracedRow(row, terms, get_nodes(bounds[operand](xp, row)) if bounds else None)

    return PairTrace(describe_row(0), describe_row(1), entry.node, get_nodes(params), result.node)
