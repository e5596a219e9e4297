"""Primitives as single steps of torch's autograd: one compiled pass forward, and one backward.

A backward pass is a map too, so it can itself be differentiated, batched and traced. Each
``apply_`` function returns None where torch should differentiate the array engine instead. This
module imports torch, so it is imported only for tensors that need gradients.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from anchorcore_backends.compiler import autodiff, tracer
from anchorcore_backends.compiler.formula import Column, Formula, Namespace, Range, Table
from anchorcore_backends.compiler.tracer import OperandType
from anchorcore_backends.dispatch import ARRAY_ENGINE, select_map_engine
from anchorcore_backends.engines.array.map import get_loop_shape
from anchorcore_backends.engines.array.runtime import get_tile_size
from anchorcore_backends.frameworks.torch import is_intercepted

#: `primitives.map.evaluate_map`
type Evaluate = Callable[[Formula, Sequence[Any], int, int | None], Any]


class _Plan(NamedTuple):
    """All that follows from a formula and the types of its operands."""

    formula: Formula  # returns a dict: the results, then a copy of each operand in `copied`
    operand_types: tuple[OperandType, ...]
    active_operands: tuple[int, ...]  # those that need gradients
    names: list[str] | None  # of the results, if the caller's formula returns a dict
    is_row: list[bool]  # for each result of `formula`
    constant_results: list[int]  # those that have no gradient
    copied: tuple[int, ...]  # the operands that the backward pass reads from a copy
    saved: tuple[int, ...]  # those that it reads in place


def apply_map(
    evaluate: Evaluate,
    formula: Formula,
    operands: Sequence[Any],
    row_count: int,
    axis_count: int | None,
) -> Any:
    """Run a map or a reduction, some of whose operands need gradients."""
    with torch.no_grad():
        engine, views, restore = select_map_engine(operands, differentiable=False)
    if engine is ARRAY_ENGINE or (engine.name == "numpy" and axis_count == 0):
        return None
    layouts = tuple([_describe_operand(x) for x in operands])
    plan = _create_plan(formula, layouts, row_count, axis_count == 0)

    def run_forward() -> list[torch.Tensor]:
        rows, values = views[:row_count], views[row_count:]
        if axis_count == 0:
            results = engine.map_rows(plan.formula, rows, values)
        else:
            results = engine.map_reduce(plan.formula, rows, values, axis_count)
        return [x if restore is None else restore(x) for x in results.values()]

    results = _Map.apply(run_forward, (evaluate, plan, row_count, axis_count), *operands)
    return results[0] if plan.names is None else dict(zip(plan.names, results, strict=False))


class _Map(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run_forward: Any, call: Any, *operands: Any) -> tuple[torch.Tensor, ...]:
        results, plan = run_forward(), call[1]
        saved = [_get_savable_tensor(operands[position]) for position in plan.saved]
        ctx.save_for_backward(*saved, *results[len(results) - len(plan.copied) :])
        # An operand that is not read still gives its gradient's layout.
        ctx.call = call
        ctx.operands = [x.detach() if isinstance(x, torch.Tensor) else x for x in operands]
        for position in (*plan.saved, *plan.copied):
            operand = operands[position]
            ctx.operands[position] = (
                operand._replace(array=None) if type(operand) is Table else None
            )
        ctx.mark_non_differentiable(*[results[position] for position in plan.constant_results])
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        (evaluate, plan, row_count, axis_count), operands = ctx.call, ctx.operands.copy()
        for position, x in zip((*plan.saved, *plan.copied), ctx.saved_tensors, strict=True):
            table = operands[position]
            operands[position] = x if table is None else table._replace(array=x)
        active = tuple([position for position, g in enumerate(gradients) if g is not None])
        backward = autodiff.derive_backward(
            plan.formula, plan.operand_types, plan.active_operands, active
        )
        found: list[Any] = [None] * len(operands)
        if backward.positions:
            rows = [gradients[position] for position in active if plan.is_row[position]]
            columns = [gradients[position] for position in active if not plan.is_row[position]]
            if axis_count:
                columns = [g[(..., *[None] * axis_count)] for g in columns]
            arguments = (*operands[:row_count], *rows, *operands[row_count:], *columns)
            results = evaluate(backward.formula, arguments, row_count + len(rows), 0)
            for key, position in backward.positions.items():
                found[position] = results[key]  # torch sums it over the broadcast axes
        return None, None, *found


def _get_savable_tensor(operand: Any) -> torch.Tensor:
    x: torch.Tensor = operand.array if type(operand) is Table else operand
    return x.clone() if x.is_inference() else x


class _OperandLayout(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    needs_gradient: bool


def _describe_operand(x: Any) -> Any:
    if isinstance(x, torch.Tensor):
        return x.shape, x.dtype, x.requires_grad
    if type(x) is Table:
        return Table(_describe_operand(x.array), x.rank, x.fill, x.loop_axes)
    return x if type(x) is Range else type(x)


def _get_operand_type(layout: Any, *, is_row: bool) -> OperandType:
    if type(layout) is Table:
        array = _OperandLayout(*layout.array)
        width = array.shape[-1] if layout.rank > 1 else None
        kind = _get_operand_type(layout.array, is_row=False).kind
        return OperandType(kind, width, layout.rank, str(float(layout.fill)))
    if type(layout) is not tuple:
        return OperandType("float" if layout is float else "int")
    shape, dtype, _ = layout
    kind = "float" if dtype.is_floating_point else "bool" if dtype == torch.bool else "int"
    return OperandType(kind, shape[-1] if is_row else None)


def _create_placeholder(layout: Any) -> Any:
    """Return an operand of this layout that has no memory."""
    if type(layout) is Table:
        return layout._replace(array=_create_placeholder(layout.array))
    return (
        _OperandLayout(*layout)
        if type(layout) is tuple
        else 0
        if isinstance(layout, type)
        else layout
    )


@functools.lru_cache(1024)
def _create_plan(formula: Formula, layouts: tuple[Any, ...], row_count: int, is_map: bool) -> _Plan:
    types = tuple(_get_operand_type(x, is_row=n < row_count) for n, x in enumerate(layouts))
    operands = list(map(_create_placeholder, layouts))
    tensors = {n: x for n, x in enumerate(operands) if type(x) is _OperandLayout}
    active = tuple(n for n, x in tensors.items() if x.needs_gradient)
    tables = tuple(n for n, x in enumerate(operands) if type(x) is Table)
    shape = get_loop_shape(operands[:row_count], operands[row_count:])
    unbroadcast = [
        n for n, x in tensors.items() if x.shape[: -1 if n < row_count else None] == shape
    ]
    copyable = tuple(unbroadcast) if is_map else ()
    return _trace_plan(formula, types, active, copyable, (*tensors, *tables))


@functools.lru_cache(1024)
def _trace_plan(
    formula: Formula,
    types: tuple[OperandType, ...],
    active_operands: tuple[int, ...],
    copyable: tuple[int, ...],
    arrays: tuple[int, ...],
) -> _Plan:
    inputs, result = tracer.trace_map(formula, types, expand_lookups=False)
    outputs = tracer.get_outputs(result)
    sources = [node for position in active_operands for node in inputs[position]]
    is_active = [
        not autodiff.find_active_nodes(nodes, sources).isdisjoint(nodes)
        for nodes in map(tracer.get_nodes, outputs)
    ]
    active_results = tuple(position for position, x in enumerate(is_active) if x)
    read = autodiff.derive_backward(formula, types, active_operands, active_results).read_operands
    # The forward kernel also copies what the backward pass reads. That leaves the caller free to
    # overwrite it, as in `boxes[:] = decode(boxes, ...)`, and costs no launch.
    copied = tuple(position for position in copyable if position in read)
    saved = tuple(n for n in arrays if n not in copied and (n in read or types[n].table_rank))

    def run_and_copy(xp: Namespace, *args: Any) -> dict[Any, Any]:
        results = {str(n): x for n, x in enumerate(tracer.get_outputs(formula(xp, *args)))}
        return results | {position: args[position] for position in copied}

    is_active += [position in active_operands for position in copied]
    return _Plan(
        run_and_copy,
        types,
        active_operands,
        list(result) if isinstance(result, dict) else None,
        [*(isinstance(x, tuple) for x in outputs), *(bool(types[n].width) for n in copied)],
        [position for position, x in enumerate(is_active) if not x],
        copied,
        saved,
    )


def apply_log_sum_exp(evaluate: Evaluate, forward: Callable[[Any], Any], x: torch.Tensor) -> Any:
    """Run `forward`, which is log-sum-exp, on a tensor that needs a gradient."""
    if is_intercepted():
        return None
    return _LogSumExp.apply(evaluate, forward, x)


class _LogSumExp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, evaluate: Evaluate, forward: Any, x: torch.Tensor) -> Any:
        ctx.evaluate, result = evaluate, forward(x)
        ctx.save_for_backward(x, result)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        x, result = ctx.saved_tensors
        operands = x, result[..., None], gradient[..., None]
        return None, None, ctx.evaluate(_scale_softmax, operands, 0, 0)[0]


def _scale_softmax(xp: Namespace, x: Column, total: Column, g: Column) -> dict[int, Column]:
    return {0: g * xp.exp(x - total)}


def apply_pairs(
    evaluate: Evaluate,
    forward: Callable[..., Any],
    formula: Formula,
    a: torch.Tensor,
    b: torch.Tensor,
    params: Sequence[float],
) -> Any:
    """Run `forward`, which is `map_pairs`. The backward pass holds no temporary of its size."""
    engine, _, _ = select_map_engine((a, b), differentiable=False)
    is_small = a.shape[-2] * b[..., 0].numel() <= get_tile_size(a) // 16
    if is_intercepted() or (engine.name in ("array", "numpy") and is_small):
        return None
    return _Pairs.apply(evaluate, forward, formula, params, a.clone(), b.clone())


class _Pairs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, evaluate: Evaluate, forward: Any, formula: Any, params: Any, *rows: Any
    ) -> Any:
        ctx.call = evaluate, formula, params
        ctx.save_for_backward(*rows)
        return forward(formula, *rows, *params).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        (evaluate, formula, params), (a, b) = ctx.call, ctx.saved_tensors
        widths = a.shape[-1], b.shape[-1], *[None] * len(params)
        types, found = tuple(OperandType("float", width) for width in widths), list[Any]()
        # Each side's gradient is a sum over the other side, which comes last in its loop.
        for side, (first, second, matrix) in enumerate(
            [
                (a[..., :, None, :], b[..., None, :, :], gradient),
                (a[..., None, :, :], b[..., :, None, :], gradient.mT),
            ]
        ):
            backward = autodiff.derive_backward(formula, types, (side,), (0,))
            if ctx.needs_input_grad[4 + side] and backward.positions:
                columns = autodiff.split_gradient_columns(backward.formula, side)
                sums = evaluate(columns, (first, second, *params, matrix), 2, 1)
                found.append(torch.stack(list(sums.values()), -1))
            else:
                found.append(None)
        return None, None, None, None, *found
