"""Elementwise evaluation on tiles that stay in cache."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from anchorcore_backends.arrays import Array
from anchorcore_backends.compiler.formula import Formula
from anchorcore_backends.engines.array.map import (
    choose_split,
    evaluate_tile,
    get_loop_shape,
    split_operands,
)
from anchorcore_backends.engines.array.runtime import get_tile_size


def map_rows(formula: Formula, rows: Sequence[Array], values: Sequence[Any]) -> Any:
    """See `primitives.map_rows`."""
    shape = get_loop_shape(rows, values)
    tile_size = get_tile_size(np.empty(0))
    if math.prod(shape) <= tile_size:
        result = evaluate_tile(formula, rows, values)
        if isinstance(result, dict):
            return {name: np.array(x) for name, x in result.items()}
        return np.array(result)  # a formula may return a view of its input, or a scalar

    axis, step = choose_split(shape, tile_size)
    results: dict[str | None, Array] = {}
    for span, *operands in split_operands(rows, values, axis, step):
        result = evaluate_tile(formula, *operands)
        for name, part in result.items() if isinstance(result, dict) else [(None, result)]:
            if name not in results:
                results[name] = np.empty(shape + part.shape[len(shape) :], part.dtype)
            results[name][(*[slice(None)] * (axis + len(shape)), span)] = part
    return results.get(None, results)
