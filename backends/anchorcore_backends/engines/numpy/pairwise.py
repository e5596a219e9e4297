"""Pairwise evaluation on tiles that stay in cache."""

import functools
from collections.abc import Sequence

import numpy as np

from anchorcore_backends.arrays import Array
from anchorcore_backends.compiler.bounds import get_support
from anchorcore_backends.compiler.formula import Formula
from anchorcore_backends.engines.array.runtime import (
    call_formula,
    count_pair_operations,
    get_batch_size,
    get_image,
    get_tile_size,
    split_range,
)
from anchorcore_backends.engines.numpy.tree import as_query_limits, compute_limits

_COSTLY = 40  # operations per pair


def map_pairs(formula: Formula, a: Array, b: Array, params: Sequence[float]) -> Array:
    """See `primitives.map_pairs`."""
    result = np.empty((get_batch_size(a, b), a.shape[1], b.shape[1]), a.dtype)
    if result.size >= 1024 and _worth_skipping(formula, a.shape[2], b.shape[2], len(params)):
        for i, target in enumerate(result):
            _sparse(formula, get_image(a, i).T.copy(), get_image(b, i).T.copy(), params, target)
    else:
        _dense(formula, a, b, params, result)
    return result


@functools.lru_cache(256)
def _worth_skipping(formula: Formula, width_a: int, width_b: int, param_count: int) -> bool:
    """Tell whether a formula has bounds, and costs much more than comparing them."""
    if get_support(formula).bounds is None:
        return False
    return count_pair_operations(formula, width_a, width_b, param_count) > _COSTLY


def _sparse(formula: Formula, a: Array, b: Array, params: Sequence[float], result: Array) -> None:
    """Evaluate the pairs of ``(K, n)`` columns whose bounds meet. Rows not finite give NaN."""
    own, far = compute_limits(formula, 0, a), as_query_limits(compute_limits(formula, 1, b))
    result[:], tile = get_support(formula).outside, get_tile_size(a)
    for down in split_range(len(result), 32 * tile // b.shape[1]):
        meets, target = own[0, down, None] <= far[0], result[down]
        for k in range(1, 4):
            meets &= own[k, down, None] <= far[k]
        found = np.flatnonzero(meets)
        if 2 * len(found) > meets.size:  # picking the rows would cost more than it saves
            _dense(formula, a.T[None, down], b.T[None], params, target[None])
            continue
        for part in split_range(len(found), tile // 4):
            row, column = np.divmod(found[part], b.shape[1])
            rows = [tuple(a[:, down].take(row, axis=1)), tuple(b.take(column, axis=1))]
            target.put(found[part], call_formula(formula, rows, params))
    result[np.isnan(own[0])] = result[:, np.isnan(far[2])] = np.nan


def _dense(formula: Formula, a: Array, b: Array, params: Sequence[float], result: Array) -> None:
    """Evaluate every pair, in tiles that have their long axis innermost."""
    (count, n, m), tile = result.shape, get_tile_size(a)
    tall = m < min(n, 128)
    short, long = (b, a) if tall else (a, b)
    target = result.swapaxes(1, 2) if tall else result
    short, long = (x.transpose(2, 0, 1) for x in (short, long))  # (K, B, rows)
    width = max(1, min(long.shape[2], 8192))
    for images in split_range(count, tile // max(n * m, 1)):
        outer, inner = (x if x.shape[1] == 1 else x[:, images] for x in (short, long))
        for across in split_range(long.shape[2], width):
            along = tuple(np.ascontiguousarray(inner[:, :, None, across]))
            for down in split_range(short.shape[2], tile // width):
                rows = [tuple(outer[:, :, down, None]), along]
                target[images, down, across] = call_formula(
                    formula, rows[::-1] if tall else rows, params
                )
