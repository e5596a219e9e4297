"""Prints a traced formula as Triton functions."""

import contextlib
import functools
import hashlib
import linecache
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import triton.language as tl
from triton.language.extra import libdevice

from anchorcore_backends.arrays import Array
from anchorcore_backends.compiler import tracer
from anchorcore_backends.compiler.bounds import get_support
from anchorcore_backends.compiler.formula import Formula, all_finite
from anchorcore_backends.compiler.ops import OPS
from anchorcore_backends.compiler.tracer import Node, Symbol, TracedRow
from anchorcore_backends.engines.triton.runtime import INTERPRETED, get_dtype_name, jit_helper

#: A formula with more operations per pair gets small tiles, since a tile's code is unrolled.
_MAX_CHEAP_COST = 40


@jit_helper
def divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Divide with IEEE rounding, where Triton's float32 ``/`` only approximates.

    Most overlaps are 0, so 0 is kept out of the division's slow path for special operands.
    """
    x, y = tl.broadcast(x, y)
    zero = (x == 0) & (y > 0)
    dividend = tl.where(zero, y, x)
    quotient = tl.div_rn(dividend, y) if y.dtype == tl.float32 else dividend / y
    return tl.where(zero, x, quotient)


@jit_helper
def floor_divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Divide integers, rounding down, where Triton's ``//`` truncates. 0 as `y` counts as 1."""
    x, y = tl.broadcast(x, y)
    divisor = tl.where(y == 0, 1, y)
    quotient = x // divisor
    return tl.where((quotient * divisor != x) & ((x < 0) != (y < 0)), quotient - 1, quotient)


class _NumpyLibdevice:
    """Replaces libdevice, which Triton's interpreter lacks."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call_numpy(*args: Any) -> Any:
            result = args[0] + args[-1]  # of the broadcast shape
            function = getattr(np, name.removesuffix("_rn"))  # NumPy rounds to nearest too
            result.handle.data = function(*(x.handle.data for x in args))
            return result

        return call_numpy


class Printer:
    """Writes one function, in which floats have the `working` dtype.

    Attributes:
        tables: For each operand that load nodes read, the expression of its pointer.
    """

    def __init__(self, header: str, working: str) -> None:
        self._lines, self._indent = [f"def {header}:"], "    "
        self._dtypes = {"float": f"tl.{working}", "int": "tl.int64", "bool": "tl.int1"}
        self._names: dict[Node, str] = {}
        self.tables: dict[int, str] = {}

    def add_line(self, text: str) -> None:
        """Add a statement."""
        self._lines.append(self._indent + text)

    @contextlib.contextmanager
    def open_block(self, header: str) -> Iterator[None]:
        """Add a compound statement, whose body is what is printed inside the ``with`` block."""
        self.add_line(header)
        self._indent += "    "
        yield
        self._indent = self._indent[:-4]

    def bind_node(self, node: Node, text: str) -> None:
        """Define `node` as an expression."""
        self._names[node] = f"v{len(self._lines)}"
        self.add_line(f"{self._names[node]} = {text}")

    def bind_number(self, node: Node, text: str) -> None:
        """Define `node` as a number. Triton would take a bare one as float32."""
        self.bind_node(node, f"tl.full((), {text}, {self._dtypes[node.kind]})")

    def bind_load(self, node: Node, address: str, mask: str = "mask") -> None:
        """Define `node` as the values at an address, in the lanes of `mask`."""
        self.bind_node(node, f"tl.load({address}, {mask}, 0).to({self._dtypes[node.kind]})")

    def compute_nodes(self, nodes: Iterable[Node]) -> list[str]:
        """Add the statements that `nodes` need, and return their names."""
        nodes = list(nodes)
        for node in tracer.sort_nodes(nodes, self._names):
            if node not in self._names:  # an earlier definition may contain it
                self._print_node(node, [self._names[arg] for arg in node.args])
        return [self._names[node] for node in nodes]

    def _print_node(self, node: Node, args: list[str]) -> None:
        if node.op == "constant":
            is_float = node.kind == "float"
            self.bind_number(node, f"float('{node.data:.17g}')" if is_float else f"{node.data:d}")
        elif node.op == "astype":
            self.bind_node(node, f"{args[0]}.to({self._dtypes[node.kind]})")
        elif node.op == "load":
            self.bind_load(node, f"{self.tables[node.data]} + {args[0]}", f"mask & {args[1]}")
        elif template := OPS[node.op].triton:
            # Triton's interpreter broadcasts a comparison of scalars in its operands' dtype.
            text, needs_cast = template.format(*args), INTERPRETED and node.kind == "bool"
            self.bind_node(node, f"tl.where({text}, True, False)" if needs_cast else text)
        elif definition := OPS[node.op].definition:
            expansion = definition(tracer.xp, *map(Symbol, node.args))
            (self._names[node],) = self.compute_nodes([expansion.node])

    def define_function(self) -> Any:
        """Return the finished function."""
        return _define_function("\n".join(self._lines) + "\n")


@functools.cache
def _define_function(source: str) -> Any:
    # Within a kernel, Triton's compiler identifies a function by its name and argument types.
    digest = hashlib.sha256(source.encode()).hexdigest()[:16]
    source = source.replace("(", f"_{digest}(", 1)
    # Triton compiles from source text, which it finds through linecache.
    file = f"<anchorcore formula {digest}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    names = {"__name__": __name__, "tl": tl, "divide": divide, "floor_divide": floor_divide}
    names["libdevice"] = _NumpyLibdevice() if INTERPRETED else libdevice
    defined: dict[str, Callable[..., Any]] = {}
    exec(compile(source, file, "exec"), names, defined)
    return jit_helper(*defined.values())


# Triton's own exp and log only approximate in float32.
compute_exp = _define_function("def compute_exp(x):\n    return libdevice.exp(x)\n")
compute_log = _define_function("def compute_log(x):\n    return libdevice.log(x)\n")


class PairFunctions(NamedTuple):
    """A formula of two rows, as kernels take it.

    ``first(view, image, rows, mask, params)`` loads rows of any block shape. It returns their
    terms, and their bounds, of which the first is NaN for a row that is masked or not finite.
    ``second`` does the same for the other side. ``value(terms, terms, entry, params)`` joins them.
    """

    first: Any
    second: Any
    value: Any
    outside: float
    cheap: bool


def get_pair_functions(
    formula: Formula, a: Array, b: Array, params: Sequence[float], *, lookup: bool = False
) -> tuple[PairFunctions, tuple[float, ...]]:
    """Return the functions of a formula on ``(B, n, K)`` arrays, and their ``params``."""
    functions = _print_pair(
        formula, get_dtype_name(a.dtype), a.shape[2], b.shape[2], len(params), lookup
    )
    return functions, (*map(float, params), 0.0)  # no argument of a kernel is an empty tuple


@functools.lru_cache(256)
def _print_pair(
    formula: Formula, working: str, width_a: int, width_b: int, param_count: int, lookup: bool
) -> PairFunctions:
    trace = tracer.trace_pair(formula, (width_a, width_b), param_count, lookup=lookup)

    def create_printer(header: str) -> Printer:
        printer = Printer(header, working)
        for n, node in enumerate(trace.params):
            printer.bind_number(node, f"params[{n}]")
        return printer

    def print_loader(name: str, side: TracedRow) -> Any:
        printer = create_printer(f"{name}(view, image, rows, mask, params)")
        printer.add_line("start = view[0] + image * view[1] + rows * view[2]")
        for n, column in enumerate(side.columns):
            printer.bind_load(column.node, f"start + {n} * view[3]")
        terms = printer.compute_nodes(side.terms or [side.columns[0].node])
        low, *rest = side.bounds or tracer.get_nodes((-np.inf, -np.inf, np.inf, np.inf))
        marked = tracer.xp.where(all_finite(tracer.xp, side.columns), Symbol(low), np.nan)
        first, *others = printer.compute_nodes([marked.node, *rest])
        bounds = f"tl.where(mask, {first}, float('nan')), {', '.join(others)}"
        printer.add_line(f"return ({', '.join(terms)},), ({bounds})")
        return printer.define_function()

    printer = create_printer("value(first, second, entry, params)")
    printer.bind_node(trace.entry, "entry")
    for name, side in zip(("first", "second"), trace[:2], strict=True):
        for n, term in enumerate(side.terms):
            printer.bind_node(term, f"{name}[{n}]")
    printer.add_line(f"return {printer.compute_nodes([trace.value])[0]}")
    return PairFunctions(
        print_loader("first", trace.first),
        print_loader("second", trace.second),
        printer.define_function(),
        float(get_support(formula).outside),
        trace.cost <= _MAX_CHEAP_COST,
    )
