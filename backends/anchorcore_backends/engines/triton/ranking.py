"""Device functions that select and rank the values of one row. Ties go to the lower index."""

import triton.language as tl

from anchorcore_backends.engines.triton.runtime import INTERPRETED, jit_helper

#: Counting ranks is one launch but quadratic work. Longer rows go to the array library's sort.
MAX_RANKED = 36_000
#: The values whose ranks one program counts. The interpreter's time goes by programs.
RANK_BLOCK = 256 if INTERPRETED else 16
#: The values that one step of `compact_largest` reads.
SCAN_BLOCK = 4096


@jit_helper
def compute_ranks(
    values: tl.tensor, stride: tl.tensor, size: tl.tensor, positions: tl.tensor, block: tl.constexpr
) -> tl.tensor:
    """Count the values that come before those at `positions`. Those not finite come last."""
    ranked = _load_finite(values + positions * stride, positions < size)[:, None]
    ranked_positions, counts = positions.to(tl.int32)[:, None], tl.zeros((block, 256), tl.int32)
    for first in range(0, size, 256):
        others = (first + tl.arange(0, 256)).to(tl.int32)[None, :]
        other = _load_finite(values + others.to(tl.int64) * stride, others < size)
        counts += ((other > ranked) | ((other == ranked) & (others < ranked_positions))).to(
            tl.int32
        )
    return tl.sum(counts, 1).to(tl.int64)


@jit_helper
def compact_largest(
    source: tl.tensor,
    stride: tl.tensor,
    size: tl.tensor,
    count: tl.tensor,
    values: tl.tensor,
    index: tl.tensor,
    block: tl.constexpr,
) -> tl.tensor:
    """Write the `count` largest finite values and their indices, in index order.

    `values` and `index` have capacity for `size` items. Return the number written.
    """
    lanes = tl.arange(0, block).to(tl.int64)
    bound = tl.full((), -float("inf"), values.dtype.element_ty)
    if (count < block) & (size > 2 * block):
        # The cutoff of the lanes' maxima is a lower bound, which few values pass.
        maxima = tl.full((block,), -float("inf"), values.dtype.element_ty)
        for first in range(0, size, block):
            tile = _load_finite(source + (first + lanes) * stride, first + lanes < size)
            maxima = tl.maximum(maxima, tile)
        tl.store(values + lanes, maxima)
        tl.debug_barrier()
        bound = _find_cutoff(values, tl.full((), block, tl.int64), count, block)
        tl.debug_barrier()
    total = tl.zeros((), tl.int64)
    for first in range(0, size, block):
        tile = _load_finite(source + (first + lanes) * stride, first + lanes < size)
        passing = (tile >= bound) & (tile > -float("inf"))
        total += _append_masked(values + total, index + total, tile, first + lanes, passing)
    tl.debug_barrier()
    if total > count:
        total = _keep_largest(values, index, total, count, block)
    return total


@jit_helper
def _keep_largest(
    values: tl.tensor, index: tl.tensor, size: tl.tensor, count: tl.tensor, block: tl.constexpr
) -> tl.tensor:
    lanes, cutoff = tl.arange(0, block), _find_cutoff(values, size, count, block)
    tie_quota = count - _count_passing(values, size, cutoff, False, block)
    total = tl.zeros((), tl.int64)
    for first in range(0, size, block):
        mask = first + lanes < size
        tile = tl.load(values + first + lanes, mask, -float("inf"))
        tile_index, tied = tl.load(index + first + lanes, mask, 0), (tile == cutoff).to(tl.int32)
        passing = (tile > cutoff) | ((tied != 0) & (tl.cumsum(tied, 0) <= tie_quota))
        tie_quota -= tl.sum(tied, 0)
        tl.debug_barrier()  # the compaction is in place
        total += _append_masked(values + total, index + total, tile, tile_index, passing)
    tl.debug_barrier()
    return total


@jit_helper
def _find_cutoff(
    values: tl.tensor, size: tl.tensor, count: tl.tensor, block: tl.constexpr
) -> tl.tensor:
    """Return a finite number that `count` values reach and at most `count` exceed.

    This is radix selection with one bit per pass. If too few are finite, return the lowest float.
    """
    if values.dtype.element_ty == tl.float32:
        high = tl.full((), 0x7F7F_FFFF, tl.int32)
    else:
        high = tl.full((), 0x7FEF_FFFF_FFFF_FFFF, tl.int64)
    low = -high
    while low < high:
        middle = (low | high) - ((low ^ high) >> 1)  # the mean, rounded up, without overflow
        passing = _count_passing(values, size, _decode_float(middle, values), True, block)
        low = tl.where(passing >= count, middle, low)
        high = tl.where(passing > count, high, tl.where(passing == count, middle, middle - 1))
    return _decode_float(low, values)


@jit_helper
def _decode_float(key: tl.tensor, like: tl.tensor) -> tl.tensor:
    """Return the float with the sign of `key` whose magnitude has the bits of ``abs(key)``."""
    magnitude = tl.abs(key).to(like.dtype.element_ty, bitcast=True)
    return tl.where(key < 0, -magnitude, magnitude)


@jit_helper
def _count_passing(
    values: tl.tensor,
    size: tl.tensor,
    bound: tl.tensor,
    inclusive: tl.constexpr,
    block: tl.constexpr,
) -> tl.tensor:
    lanes, counts = tl.arange(0, block), tl.zeros((block,), tl.int32)
    for first in range(0, size, block):
        tile = tl.load(values + first + lanes, first + lanes < size, -float("inf"))
        counts += (tile >= bound if inclusive else tile > bound).to(tl.int32)
    return tl.sum(counts, 0).to(tl.int64)


@jit_helper
def _append_masked(
    values: tl.tensor, index: tl.tensor, tile: tl.tensor, tile_index: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    ones = mask.to(tl.int32)
    offsets = tl.cumsum(ones, 0) - 1
    tl.store(values + offsets, tile, mask)
    tl.store(index + offsets, tile_index, mask)
    return tl.sum(ones, 0).to(tl.int64)


@jit_helper
def _load_finite(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    tile = tl.load(pointers, mask, -float("inf"))
    return tl.where(tile < float("inf"), tile, -float("inf"))
