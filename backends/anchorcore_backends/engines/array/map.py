"""Elementwise evaluation of a formula."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from anchorcore_backends.arrays import (
    Array,
    full,
    get_namespace,
    is_traced,
    widen_half,
)
from anchorcore_backends.compiler.formula import Formula, Range, Table
from anchorcore_backends.engines.array.runtime import (
    call_formula,
    expand_range,
    get_prototype,
    get_tile_size,
    split_columns,
    split_range,
)


def map_rows(formula: Formula, rows: Sequence[Array], values: Sequence[Any]) -> Any:
    """See `primitives.map_rows`."""
    like, shape = get_prototype(rows, values), get_loop_shape(rows, values)
    if is_traced(like) or math.prod(shape) <= get_tile_size(like):
        return evaluate_tile(formula, rows, values)
    axis, step = choose_split(shape, get_tile_size(like))
    tiles = [evaluate_tile(formula, *x) for _, *x in split_operands(rows, values, axis, step)]
    concat = functools.partial(get_namespace(like).concat, axis=axis + len(shape))
    if isinstance(tiles[0], dict):
        return {name: concat([tile[name] for tile in tiles]) for name in tiles[0]}
    return concat(tiles)


def evaluate_tile(formula: Formula, rows: Sequence[Array], values: Sequence[Any]) -> Any:
    """Do `map_rows` on the whole loop at once."""
    rows, values = [widen_half(x) for x in rows], [widen_half(x) for x in values]
    result = call_formula(formula, [split_columns(x) for x in rows], values)
    like, shape = get_prototype(rows, values), get_loop_shape(rows, values)
    xp = get_namespace(like)

    def broadcast_column(x: Any) -> Array:
        if type(x) in (int, float):
            return full(shape, x, like)
        return x if x.shape == shape else xp.broadcast_to(x, shape)

    def assemble_result(output: Any) -> Array:
        if isinstance(output, tuple):
            return xp.stack([broadcast_column(x) for x in output], axis=-1)
        return broadcast_column(output)

    if isinstance(result, dict):
        return {name: assemble_result(output) for name, output in result.items()}
    return assemble_result(result)


def get_loop_shape(rows: Sequence[Array], values: Sequence[Any]) -> tuple[int, ...]:
    """Return the shape that `map_rows` loops over."""
    shapes = [x.shape[:-1] for x in rows] + [_get_value_shape(x) for x in values]
    sizes = [1] * max(map(len, shapes))
    for shape in shapes:  # np.broadcast_shapes would make torch.compile fix every size
        for axis in range(-len(shape), 0):
            if shape[axis] != 1:
                sizes[axis] = shape[axis]
    return tuple(sizes)


def _get_value_shape(value: Any) -> Sequence[int]:
    if type(value) is Table:
        batch_shape = value.array.shape[: -value.rank]
        return (*batch_shape, *[1] * value.loop_axes) if batch_shape else ()
    return () if type(value) in (int, float) else value.shape


def choose_split(shape: tuple[int, ...], tile_size: int) -> tuple[int, int]:
    """Return the longest loop axis, counted from the end, and the entries of it in one tile."""
    axis = shape.index(max(shape)) - len(shape)
    return axis, tile_size * shape[axis] // math.prod(shape)


def split_operands(
    rows: Sequence[Array], values: Sequence[Any], axis: int, step: int
) -> Iterator[tuple[slice, list[Array], list[Any]]]:
    """Yield the operands for each `step` entries of a loop axis, which is counted from the end."""
    like = get_prototype(rows, values)
    values = [expand_range(x, like) if type(x) is Range else x for x in values]

    def slice_operand(x: Any, span: slice, trailing_axes: int) -> Any:
        if type(x) is Table:
            if axis + x.loop_axes >= 0:
                return x
            return x._replace(array=slice_operand(x.array, span, x.rank - x.loop_axes))
        position = axis - trailing_axes
        if type(x) in (int, float) or x.ndim < -position or x.shape[position] == 1:
            return x
        return x[(..., span, *[slice(None)] * (-position - 1))]

    for span in split_range(get_loop_shape(rows, values)[axis], step):
        sliced_rows = [slice_operand(x, span, 1) for x in rows]
        yield span, sliced_rows, [slice_operand(x, span, 0) for x in values]
