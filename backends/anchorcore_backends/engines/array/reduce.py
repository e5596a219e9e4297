"""Sums of a formula, one tile at a time."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from anchorcore_backends.arrays import Array, get_namespace, is_traced, stop_gradient, widen_half
from anchorcore_backends.compiler.formula import Column, Formula, Namespace
from anchorcore_backends.engines.array.map import (
    choose_split,
    evaluate_tile,
    get_loop_shape,
    map_rows,
    split_operands,
)
from anchorcore_backends.engines.array.runtime import get_prototype, get_tile_size


def map_reduce(
    formula: Formula, rows: Sequence[Array], values: Sequence[Any], axis_count: int | None
) -> Any:
    """See `primitives.map_reduce`."""
    like, shape = get_prototype(rows, values), get_loop_shape(rows, values)
    xp, axes = get_namespace(like), tuple(range(-(axis_count or len(shape)), 0))

    def reduce_tile(rows: Sequence[Array], values: Sequence[Any]) -> dict[Any, Array]:
        result = evaluate_tile(formula, rows, values)
        columns = result if isinstance(result, dict) else {None: result}
        return {name: _as_array(xp.sum(x, axis=axes)) for name, x in columns.items()}

    if is_traced(like) or math.prod(shape) <= get_tile_size(like):
        sums = reduce_tile(rows, values)
        return sums.get(None, sums)
    axis, step = choose_split(shape, get_tile_size(like))
    tiles = [reduce_tile(*operands) for _, *operands in split_operands(rows, values, axis, step)]
    sums = {}
    for name in tiles[0]:
        parts = [tile[name] for tile in tiles]
        if axis in axes:
            sums[name] = _as_array(xp.sum(xp.stack(parts, axis=-1), axis=-1))
        else:
            sums[name] = xp.concat(parts, axis=axis + len(axes))
    return sums.get(None, sums)


def log_sum_exp(x: Array) -> Array:
    """See `primitives.log_sum_exp`."""
    return compute_log_sum_exp(x, map_rows, map_reduce)


def compute_log_sum_exp(
    x: Array, evaluate: Callable[..., Any], reduce: Callable[..., Any]
) -> Array:
    """Compose log-sum-exp from a maximum, and an engine's `map_rows` and `map_reduce`."""
    xp, x = get_namespace(x), widen_half(x)
    peak = xp.max(stop_gradient(x), axis=-1, keepdims=True)
    peak = xp.where(xp.isfinite(peak), peak, 0.0)
    total = reduce(_compute_shifted_exp, (), (x, peak), 1)
    return evaluate(_compute_shifted_log, (), (total, peak[..., 0]))


def _compute_shifted_exp(xp: Namespace, x: Column, peak: Column) -> Column:
    return xp.exp(x - peak)


def _compute_shifted_log(xp: Namespace, total: Column, peak: Column) -> Column:
    return xp.log(total) + peak


def _as_array(x: Array) -> Array:
    """Return a NumPy scalar as an array without axes."""
    return np.asarray(x) if isinstance(x, np.generic) else x
