"""Stable radix sorts: by score, by label, and along a curve through space."""

import numpy as np

from anchorcore_backends.arrays import Array
from anchorcore_backends.engines.numba.runtime import jit_helper, jit_inline

_MAX_INSERTION_SORT = 40  # up to this length, insertion sort is faster than radix sort
_MAX_CELL_ROWS = 128  # a cell of the curve with more rows is subdivided


@jit_helper
def create_range(count: int) -> Array:
    """Return ``np.arange(count)``, which takes Numba much longer to compile."""
    numbers = np.empty(count, np.int64)
    for i in range(count):
        numbers[i] = i
    return numbers


@jit_helper
def grow_array(array: Array, used: int, size: int) -> Array:
    """Move the first `used` items to a new array of `size`."""
    larger = np.empty(size, array.dtype)
    for i in range(used):
        larger[i] = array[i]
    return larger


@jit_helper
def sort_by_key(keys: Array, items: Array) -> None:
    """Sort unsigned `keys` in place, and `items` along with them."""
    n = len(keys)
    if n <= _MAX_INSERTION_SORT:
        for end in range(1, n):
            key, item, position = keys[end], items[end], end
            while position and keys[position - 1] > key:
                keys[position], items[position] = keys[position - 1], items[position - 1]
                position -= 1
            keys[position], items[position] = key, item
        return
    min_key, max_key = keys[0], keys[0]
    for i in range(n):
        min_key, max_key = min(min_key, keys[i]), max(max_key, keys[i])
    width = 0
    while width < 64 and (max_key - min_key) >> np.uint64(width):
        width += 1
    pass_count = -(-width // (8 if n < 512 else 11))
    digit = -(-width // max(pass_count, 1))
    scratch_keys, scratch_items = np.empty(n, np.uint64), np.empty(n, np.int64)
    starts = np.empty(1 << digit, np.uint64)
    for pass_index in range(pass_count):
        shift = np.uint64(pass_index * digit)
        if pass_index % 2:
            _sort_by_digit(scratch_keys, scratch_items, keys, items, starts, min_key, shift)
        else:
            _sort_by_digit(keys, items, scratch_keys, scratch_items, starts, min_key, shift)
    for i in range(n if pass_count % 2 else 0):
        keys[i], items[i] = scratch_keys[i], scratch_items[i]


@jit_inline
def _sort_by_digit(
    keys: Array,
    items: Array,
    out_keys: Array,
    out_items: Array,
    starts: Array,
    min_key: np.uint64,
    shift: np.uint64,
) -> None:
    mask, one, total = np.uint64(len(starts) - 1), np.uint64(1), np.uint64(0)
    for digit in range(len(starts)):
        starts[digit] = 0
    for i in range(len(keys)):
        starts[((keys[i] - min_key) >> shift) & mask] += one
    for digit in range(len(starts)):
        starts[digit], total = total, total + starts[digit]
    for i in range(len(keys)):
        bucket = ((keys[i] - min_key) >> shift) & mask
        position = starts[bucket]
        out_keys[position], out_items[position], starts[bucket] = keys[i], items[i], position + one


@jit_helper
def sort_by_score(scores: Array, items: Array) -> None:
    """Sort `items` by their `scores`, none of which is NaN. Ties keep their order."""
    keys, is_float32 = np.empty(len(items), np.uint64), scores.itemsize == 4
    for i in range(len(items)):
        score = scores[items[i]]
        size = abs(score)  # the bits of a float that is not negative increase with it
        bits = (
            np.int64(np.float32(size).view(np.int32))
            if is_float32
            else np.float64(size).view(np.int64)
        )
        keys[i] = np.uint64(bits if score < 0 else -bits) ^ np.uint64(1 << 63)
    sort_by_key(keys, items)


@jit_helper
def rank_scores(scores: Array, min_score: float) -> Array:
    """Return the indices of the finite scores above `min_score`, best first."""
    order, count = np.empty(len(scores), np.int64), 0
    for index in range(len(scores)):
        order[np.uint64(count)] = index
        count += (scores[index] > min_score) & (scores[index] < np.inf)
    sort_by_score(scores, order[:count])
    return order[:count]


@jit_helper
def group_by_label(order: Array, labels: Array, image: int) -> tuple[Array, Array]:
    """Return the positions in `order` sorted by an image's labels, and where each label ends."""
    ranks, ends, count = create_range(len(order)), np.empty(len(order) + 1, np.int64), 0
    if len(labels):
        keys, image_labels = np.empty(len(order), np.uint64), labels[image % len(labels)]
        for rank in range(len(order)):
            keys[rank] = image_labels[np.uint64(order[rank])]
        sort_by_key(keys, ranks)
        for position in range(1, len(order)):
            ends[count] = position
            count += keys[position] != keys[position - 1]
    ends[count] = len(order)
    return ranks, ends[: count + 1]


@jit_helper
def compute_curve_order(table: Array, count: int) -> Array:
    """Order a staged table's rows by their centers, along a Z curve.

    A cell that holds many rows is sorted again on its own, so outliers cost only another round.
    """
    order, keys = create_range(count), np.empty(count, np.uint64)
    pending, pending_count = np.empty((count // _MAX_CELL_ROWS + 1, 2), np.int64), 1
    pending[0, 0], pending[0, 1] = 0, count
    while pending_count and count > _MAX_CELL_ROWS:
        pending_count -= 1
        start, stop = pending[pending_count, 0], pending[pending_count, 1]
        _compute_curve_keys(table, order[start:stop], keys[start:stop])
        sort_by_key(keys[start:stop], order[start:stop])
        if keys[start] == keys[stop - 1]:  # all centers coincide
            continue
        for end in range(start + 1, stop + 1):
            if end == stop or keys[end] != keys[start]:
                if end - start > _MAX_CELL_ROWS:
                    pending[pending_count, 0], pending[pending_count, 1] = start, end
                    pending_count += 1
                start = end
    return order


@jit_inline
def _compute_curve_keys(table: Array, rows: Array, keys: Array) -> None:
    left, top, right, bottom = np.inf, np.inf, -np.inf, -np.inf
    for i in range(len(rows)):
        x, y = _compute_center(table, np.uint64(rows[i]))
        left, top, right, bottom = min(left, x), min(top, y), max(right, x), max(bottom, y)
    cell_count = 32 if len(rows) < 4096 else 256
    scale = (cell_count - 0.5) / max(right - left, bottom - top, 1e-300)
    for i in range(len(rows)):
        x, y = _compute_center(table, np.uint64(rows[i]))
        keys[i] = _spread_bits(int((x - left) * scale)) | _spread_bits(int((y - top) * scale)) << 1


@jit_inline
def _compute_center(table: Array, row: np.uint64) -> tuple[float, float]:
    """Return half of a row's center, which no sum or difference overflows, or the origin."""
    x = 0.25 * table[0, row] + 0.25 * table[2, row]
    y = 0.25 * table[1, row] + 0.25 * table[3, row]
    return (x, y) if abs(x) + abs(y) < np.inf else (0.0, 0.0)


@jit_inline
def _spread_bits(byte: int) -> int:
    """Move bit n to bit 2n."""
    byte = (byte | byte << 4) & 0x0F0F
    byte = (byte | byte << 2) & 0x3333
    return (byte | byte << 1) & 0x5555
