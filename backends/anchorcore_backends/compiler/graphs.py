"""Formulas that replay a traced graph, so that every engine runs the same operations.

A user's callable may read state that changes, so it is traced on each call. Its graph selects the
compiled kernel, and its float constants are passed at run time.
"""

import dataclasses
import functools
import sys
from collections.abc import Sequence
from typing import Any

from anchorcore_backends.compiler import tracer
from anchorcore_backends.compiler.bounds import Support, get_support
from anchorcore_backends.compiler.formula import Column, Formula, Namespace
from anchorcore_backends.compiler.tracer import Node, OperandType

#: The nodes of a result: one column, a row, or a dict of either.
type Outputs = Node | tuple[Node, ...] | dict[Any, Node | tuple[Node, ...]]


class GraphFormula:
    """A formula that computes `outputs`. An input node's operand is the argument's position."""

    def __init__(self, outputs: Outputs) -> None:
        self._outputs = outputs
        parts = tracer.get_outputs(outputs)
        results = [node for x in parts for node in (x if isinstance(x, tuple) else (x,))]
        self.nodes = tracer.sort_nodes(results)
        last_use = {arg: node for node in self.nodes for arg in node.args}
        self._released = {
            node: {arg for arg in node.args if last_use[arg] is node}.difference(results)
            for node in self.nodes
        }

    def __call__(self, xp: Namespace, *args: Any) -> Any:
        """Replay the graph. Each temporary is released after its last use."""
        dtypes = {"bool": xp.bool, "int": xp.int64, "float": xp.float}
        values: dict[Node, Column] = {}
        for node in self.nodes:
            if node.op == "input":
                operand, column = args[node.data[0]], node.data[1]
                value = operand[column] if isinstance(operand, tuple) else operand
            elif node.op == "lookup":
                value = args[node.data][tuple(values[arg] for arg in node.args)]
            elif node.op == "constant":
                value = xp.astype(node.data, dtypes[node.kind])
            elif node.op == "astype":
                value = xp.astype(values[node.args[0]], dtypes[node.kind])
            else:
                value = getattr(xp, node.op)(*[values[arg] for arg in node.args])
            values[node] = value
            for arg in self._released[node]:
                del values[arg]

        def read_output(x: Any) -> Any:
            return tuple(values[node] for node in x) if isinstance(x, tuple) else values[x]

        if isinstance(self._outputs, dict):
            return {name: read_output(x) for name, x in self._outputs.items()}
        return read_output(self._outputs)


@dataclasses.dataclass(frozen=True)
class BoundFormula:
    """A user's formula as it was at one call. Equal graphs and constants compare equal."""

    graph: Formula  # takes `constants` after the formula's own arguments
    constants: tuple[float, ...]

    @property
    def support(self) -> Support:
        """What `bounded` declared."""
        return get_support(self.graph)

    def __call__(self, xp: Namespace, *args: Any) -> Any:
        """Run as part of another formula, into which the constants are compiled."""
        return self.graph(xp, *args, *(xp.astype(value, xp.float) for value in self.constants))


def bind_formula(formula: Formula, widths: Sequence[int], param_count: int = 0) -> Formula:
    """Trace a user's formula of float rows of these `widths`, and `param_count` numbers."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.compiler.is_dynamo_compiling():  # which guards its constants
        return formula
    operand_types = [OperandType("float", width) for width in (*widths, *[None] * param_count)]
    constants: dict[float, Node] = {}

    def lift_constant(value: float) -> Node:
        if value not in constants:
            constants[value] = tracer.create_symbols(len(operand_types) + len(constants), 1)[0].node
        return constants[value]

    token = tracer.constant_hook.set(lift_constant)
    try:
        outputs = _get_float_nodes(tracer.trace_map(formula, operand_types).result)
    finally:
        tracer.constant_hook.reset(token)
    bounds, outside = get_support(formula)
    bounds_outputs = tuple(
        _get_float_nodes(get_bounds(tracer.xp, tracer.create_symbols(0, width)))
        for get_bounds, width in zip(bounds or (), widths, strict=False)
    )
    return BoundFormula(_create_graph(outputs, bounds_outputs, outside), tuple(constants))


def unbind_formula[T](formula: Formula, params: Sequence[T]) -> tuple[Formula, Sequence[T | float]]:
    """Move the constants of a `BoundFormula` to its parameters, so that they compile nothing."""
    if isinstance(formula, BoundFormula):
        return formula.graph, (*params, *formula.constants)
    return formula, params


def _get_float_nodes(result: Column) -> Node | tuple[Node, ...]:
    if isinstance(result, tuple | list):
        return tuple(tracer.as_node(column, "float") for column in result)
    return tracer.as_node(result, "float")


@functools.lru_cache(256)
def _create_graph(outputs: Outputs, bounds: tuple[Outputs, ...], outside: float) -> GraphFormula:
    graph = GraphFormula(outputs)
    if bounds:
        vars(graph)["support"] = Support(
            (GraphFormula(bounds[0]), GraphFormula(bounds[1])), outside
        )
    return graph
