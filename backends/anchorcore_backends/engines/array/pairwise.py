"""A formula on every pair of rows, in tiles."""

from collections.abc import Sequence

from anchorcore_backends.arrays import (
    Array,
    full,
    get_device,
    get_namespace,
    is_jax,
    needs_gradient,
)
from anchorcore_backends.compiler.formula import Formula
from anchorcore_backends.engines.array.runtime import (
    call_formula,
    copy_columns,
    get_batch_size,
    get_pair_tile_size,
    split_range,
)


def map_pairs(formula: Formula, a: Array, b: Array, params: Sequence[float]) -> Array:
    """See `primitives.map_pairs`."""
    xp, shape = get_namespace(a), (get_batch_size(a, b), a.shape[1], b.shape[1])
    first, second = copy_columns(a), copy_columns(b)

    def evaluate_tile(span: slice) -> Array:
        rows = [tuple(x[:, span, None] for x in first), tuple(x[:, None, :] for x in second)]
        values = call_formula(formula, rows, params)
        if values.shape == (tile_shape := (shape[0], rows[0][0].shape[1], shape[2])):
            return values
        return values + full(tile_shape, 0, a)  # the formula does not read both rows

    parts = split_range(
        shape[1], get_pair_tile_size(formula, a, b, len(params)) // max(shape[0] * shape[2], 1)
    )
    if len(parts) == 1:
        return evaluate_tile(parts[0])
    if needs_gradient(a) or needs_gradient(b) or is_jax(a):
        return xp.concat([evaluate_tile(span) for span in parts], axis=1)
    result = xp.empty(shape, dtype=a.dtype, device=get_device(a))
    for span in parts:
        result[:, span, :] = evaluate_tile(span)
    return result
