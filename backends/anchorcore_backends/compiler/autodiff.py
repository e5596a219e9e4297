"""Reverse-mode differentiation. A formula's backward pass is a formula too."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from anchorcore_backends.compiler import tracer
from anchorcore_backends.compiler.formula import Column, Formula, Namespace, Row
from anchorcore_backends.compiler.graphs import GraphFormula
from anchorcore_backends.compiler.ops import OPS
from anchorcore_backends.compiler.tracer import Node, OperandType, Symbol


def find_active_nodes(outputs: Iterable[Node], inputs: Iterable[Node]) -> set[Node]:
    """Return the nodes, up to `outputs`, through which a gradient reaches `inputs`."""
    active = set(inputs)
    for node in tracer.sort_nodes(outputs):
        is_differentiable = node.kind == "float" and node.op in OPS and OPS[node.op].derivative
        if is_differentiable and not active.isdisjoint(node.args):
            active.add(node)
    return active


class Backward(NamedTuple):
    """The backward pass of a map, which repeats as much of the forward pass as it needs.

    `formula` takes the forward pass's rows, the gradients of its row results, its values, and the
    gradients of its column results. It returns a dict from an operand's position among those to
    its gradient, without the operands that no gradient reaches.
    """

    formula: Formula
    positions: dict[int, int]  # from a key of that dict to the operand's forward position
    read_operands: frozenset[int]  # the forward positions of the rows and columns that it reads


@functools.lru_cache(1024)
def derive_backward(
    formula: Formula,
    operand_types: tuple[OperandType, ...],
    active_operands: tuple[int, ...],
    active_results: tuple[int, ...],
) -> Backward:
    """Differentiate the `active_results` of a formula with respect to its `active_operands`."""
    inputs, result = tracer.trace_map(formula, operand_types, expand_lookups=False)
    results = [tracer.get_outputs(result)[position] for position in active_results]
    outputs = [tracer.get_nodes(x) for x in results]
    gradients = [
        tracer.create_symbols(len(inputs) + n, len(nodes)) for n, nodes in enumerate(outputs)
    ]
    found = _propagate_gradients(
        [node for nodes in outputs for node in nodes],
        [column for row in gradients for column in row],
        [node for position in active_operands for node in inputs[position]],
    )

    is_row = [bool(x.width and not x.table_rank) for x in operand_types]
    is_row += [isinstance(x, tuple) for x in results]
    order = sorted(range(len(is_row)), key=lambda position: not is_row[position])
    zero, by_operand = tracer.as_node(0.0), dict[Any, Any]()
    for position in active_operands:
        if not found.keys().isdisjoint(inputs[position]):
            row = tuple(found.get(node, zero) for node in inputs[position])
            by_operand[order.index(position)] = row if is_row[position] else row[0]
    graph = GraphFormula(by_operand)
    sources = frozenset(position for node in graph.nodes for position in node.sources)
    read = sources.intersection(range(len(inputs)))

    def run_backward(xp: Namespace, *args: Any) -> Any:
        return graph(xp, *[args[order.index(position)] for position in range(len(order))])

    return Backward(run_backward, {key: order[key] for key in by_operand}, read)


@functools.lru_cache(256)
def split_gradient_columns(backward: Formula, key: int) -> Formula:
    """Return the columns of one row's gradient as separate results, which a reduction can sum."""

    def compute_columns(xp: Namespace, *args: Row | Column) -> Mapping[str, Column]:
        return {str(n): column for n, column in enumerate(backward(xp, *args)[key])}

    return compute_columns


def _propagate_gradients(
    outputs: Sequence[Node], gradients: Sequence[Symbol], inputs: Sequence[Node]
) -> dict[Node, Node]:
    """Return the gradient of every node between `inputs` and `outputs`."""
    active, found = find_active_nodes(outputs, inputs), dict[Node, Symbol]()

    def accumulate_gradients(nodes: Sequence[Node], terms: Sequence[Column]) -> None:
        for node, term in zip(nodes, terms, strict=True):
            if node in active:
                found[node] = found[node] + term if node in found else tracer.as_symbol(term)

    accumulate_gradients(outputs, gradients)
    for node in reversed(tracer.sort_nodes(outputs)):
        if node in found and node.args and (derivative := OPS[node.op].derivative):
            operands = map(Symbol, node.args)
            terms = derivative(tracer.xp, found[node], Symbol(node), *operands)
            accumulate_gradients(node.args, terms)
    return {node: gradient.node for node, gradient in found.items()}
