"""Pairwise evaluation in one launch."""

from collections.abc import Sequence

import triton.language as tl

from anchorcore_backends.arrays import Array
from anchorcore_backends.compiler.formula import Formula
from anchorcore_backends.engines.array.runtime import get_batch_size
from anchorcore_backends.engines.triton.codegen import get_pair_functions
from anchorcore_backends.engines.triton.runtime import (
    INTERPRETED,
    Kernel,
    allocate_array,
    count_blocks,
    create_view,
    planned,
)

# A program of `pairwise` holds its columns in registers and moves down, a tile at a time.
_TILE, _MOST_TILES, _ENOUGH_PROGRAMS = 512, 32, 4096


@planned
def map_pairs(formula: Formula, a: Array, b: Array, params: Sequence[float]) -> Array:
    """See `primitives.map_pairs`."""
    count, n, m = get_batch_size(a, b), a.shape[1], b.shape[1]
    result, (pair, params) = (
        allocate_array((count, n, m), a),
        get_pair_functions(formula, a, b, params),
    )
    width = next((width for width in (8, 32, 128) if m <= 2 * width), _TILE)
    height = (1 << 14 if INTERPRETED else _TILE) // width
    tiles = count * count_blocks(n, height) * count_blocks(m, width)
    span = height * min(count_blocks(tiles, _ENOUGH_PROGRAMS), _MOST_TILES) if tiles else 1
    _pairwise(
        count * count_blocks(n, span) * count_blocks(m, width),
        *(result, create_view(a), create_view(b), params, n, m, span),
        warps=2,
        first=pair.first,
        second=pair.second,
        value=pair.value,
        height=height,
        width=width,
        run=1 if m % 4 else 4,
    )
    return result


@Kernel
def _pairwise(
    result: tl.tensor,
    a: tl.tuple,
    b: tl.tuple,
    params: tl.tuple,
    n: tl.tensor,
    m: tl.tensor,
    span: tl.tensor,
    first: tl.constexpr,
    second: tl.constexpr,
    value: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
    run: tl.constexpr,
) -> None:
    m = m // run * run  # shows the compiler that it may store this many values at once
    program, down, across = tl.program_id(0).to(tl.int64), tl.cdiv(n, span), tl.cdiv(m, width)
    image, start = program // across // down, program // across % down * span
    columns = program % across * width + tl.arange(0, width)[None, :]
    terms = second(b, image, columns, columns < m, params)[0]
    for top in range(start, tl.minimum(start + span, n), height):
        rows = top + tl.arange(0, height)[:, None]
        tile = value(first(a, image, rows, rows < n, params)[0], terms, 0.0, params)
        tl.store(result + (image * n + rows) * m + columns, tile, (rows < n) & (columns < m))
