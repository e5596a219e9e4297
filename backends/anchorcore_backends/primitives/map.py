"""Elementwise evaluation of a formula."""

from collections.abc import Sequence
from typing import Any

from anchorcore_backends.arrays import Array, is_compiling, needs_gradient
from anchorcore_backends.compiler.formula import Formula, Namespace, Row, Table
from anchorcore_backends.compiler.graphs import unbind_formula
from anchorcore_backends.dispatch import ARRAY_ENGINE, select_map_engine


def map_rows(formula: Formula, *rows: Array, values: Sequence[Any] = ()) -> Any:
    """Evaluate ``formula(xp, *rows, *values)`` element by element, with gradients.

    Args:
        formula: Returns a column, a tuple of columns, or a dict of either with string keys.
        rows: Arrays ``(..., K)``, whose last axis is the formula's columns.
        values: Arrays ``(...)``, Python numbers, `Table` and `Range` operands. Floats take the
            arrays' float dtype, which is float32 for half-precision tensors.

    Returns:
        ``(...)`` for a column, ``(..., K)`` for a tuple, and a dict of those for a dict.
        A column that the formula returns unchanged may be a view of its argument.
    """
    return evaluate_map(formula, (*rows, *values), len(rows), 0)


def join_rows(*rows: Array) -> Array:
    """Put the columns of several arrays side by side, broadcasting their leading axes."""
    return map_rows(_concatenate_columns, *rows)


def evaluate_map(
    formula: Formula, operands: Sequence[Any], row_count: int, axis_count: int | None
) -> Any:
    """Run a map of rows and then values, summed over its last `axis_count` axes or all."""
    formula, operands = unbind_formula(formula, operands)
    engine, operands, restore = select_map_engine(operands, differentiable=True)
    if engine is ARRAY_ENGINE and _can_compile_gradient(operands):
        from anchorcore_backends import autograd

        result = autograd.apply_map(evaluate_map, formula, operands, row_count, axis_count)
        if result is not None:
            return result
    rows, values = operands[:row_count], operands[row_count:]
    if axis_count == 0:
        result = engine.map_rows(formula, rows, values)
    else:
        result = engine.map_reduce(formula, rows, values, axis_count)
    if restore is None:
        return result
    return {k: restore(x) for k, x in result.items()} if type(result) is dict else restore(result)


def _can_compile_gradient(operands: Sequence[Any]) -> bool:
    active = [x for x in operands if needs_gradient(x)]
    if not active or is_compiling(active[0]):
        return False
    return not any(type(x) is Table and needs_gradient(x.array) for x in operands)


def _concatenate_columns(_: Namespace, *rows: Row) -> Row:
    return tuple(column for row in rows for column in row)
