"""Reductions of a formula, with no unreduced array."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from anchorcore_backends.arrays import Array, is_compiling, needs_gradient
from anchorcore_backends.compiler.formula import Formula
from anchorcore_backends.dispatch import select_map_engine
from anchorcore_backends.primitives.batching import prepare_batch
from anchorcore_backends.primitives.map import evaluate_map


def map_reduce(
    formula: Formula, *rows: Array, values: Sequence[Any] = (), axis_count: int | None = None
) -> Any:
    """Sum the results of `map_rows` over the last `axis_count` loop axes, or all. Has gradients.

    The formula returns a float or integer column, or a dict of those. Sums are reproducible, and
    at least float32. Each gradient has the dtype and memory order of its argument.
    """
    result = evaluate_map(formula, (*rows, *values), len(rows), axis_count)
    return result[()] if type(result) is np.ndarray else result  # a scalar, as NumPy's sum is


def log_sum_exp(x: Array) -> Array:
    """Return ``log(sum(exp(x)))`` over the last axis, which is not empty. Has gradients."""
    if needs_gradient(x) and not is_compiling(x):
        from anchorcore_backends import autograd

        if (result := autograd.apply_log_sum_exp(evaluate_map, log_sum_exp, x)) is not None:
            return result
    if x.ndim == 1:
        return log_sum_exp(x[None, :])[0, ...]
    _, (view,), restore = select_map_engine((x,), differentiable=True)
    engine, (view,), batch = prepare_batch((view,), (2,), differentiable=True)
    result = batch.restore(engine.log_sum_exp(view))
    return result if restore is None else restore(result)
