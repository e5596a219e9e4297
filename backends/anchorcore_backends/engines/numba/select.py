"""Selection in linear time: vector scans for a lower bound, then quickselect on what passes."""

import math
from typing import Annotated

import numpy as np

from anchorcore_backends.arrays import Array
from anchorcore_backends.engines.array.runtime import get_batch_size
from anchorcore_backends.engines.numba.codegen import LANES
from anchorcore_backends.engines.numba.lanes import (
    ALL_LANES,
    blend_lanes,
    compare_greater,
    compare_greater_equal,
    create_prefix_mask,
    find_first_lane,
    load_masked,
    load_vector,
    select_larger,
    store_masked,
)
from anchorcore_backends.engines.numba.runtime import (
    Keys,
    Loop,
    Real,
    Spec,
    Table,
    Values,
    jit_helper,
    jit_inline,
)
from anchorcore_backends.engines.numba.sorting import create_range, grow_array, sort_by_score
from anchorcore_backends.engines.numba.threads import run_parallel
from anchorcore_backends.engines.numpy.select import stack_candidates
from anchorcore_backends.results import Candidates

type MaskOut = Annotated[Array, Spec(2, np.bool_, written=True)]
type RowTable = Annotated[Array, Spec(4, layout="A")]

#: Columns of a transposed table that are read together, so that their cache misses overlap.
_STREAM_COUNT = 8


def mark_largest(values: Array, counts: Array | None, count: int) -> Array:
    """See `primitives.mark_largest`."""
    marked = np.zeros((get_batch_size(values, counts), values.shape[1]), bool)
    counts = np.ascontiguousarray([[count]] if counts is None else counts, np.int64)
    loop = _mark_largest[values.dtype]
    run_parallel(loop, len(marked), marked.size, np.ascontiguousarray(values), counts, marked)
    return marked


def select_candidates(
    rows: Array,
    scores: Array,
    weights: Array | None,
    thresholds: Array | None,
    threshold: float,
    every_label: bool,
    limit: int | None,
    padded: bool,
) -> Candidates:
    """See `primitives.select_candidates`."""
    dtype, loop = scores.dtype, _select_candidates[scores.dtype]
    if dtype.itemsize not in scores.strides[1:]:
        scores = np.ascontiguousarray(scores)
    factors = np.empty((0, 0, 0), dtype) if weights is None else weights[..., None]
    bounds = np.empty((0, 0), dtype) if thresholds is None else np.array(thresholds, ndmin=2)
    count = scores.size if limit is None else limit
    unfiltered = threshold == -math.inf and every_label and weights is None and count < scores.size
    images = [()] * len(scores)

    def select_images(start: int, stop: int) -> None:
        for image in range(start, stop):
            arguments = image, rows, scores, factors, bounds, every_label, count
            if unfiltered:  # the estimate is too high only if some rows are not finite
                estimate = _estimate_threshold[dtype](scores[image].ravel("K")[None], count)
                images[image] = fields = loop(*arguments, estimate)
                if len(fields[0]) == count:
                    continue
            images[image] = loop(*arguments, threshold)

    run_parallel(select_images, len(scores), scores.size // 4)
    return stack_candidates(images, rows, limit if padded else None)


@Loop
def _mark_largest(start: int, stop: int, values: Values, counts: Keys, marked: MaskOut) -> None:
    size = values.shape[1]
    selected, index = np.empty(size, values.dtype), np.empty(size, np.int64)
    for image in range(start, stop):
        row, count, total = values[image % len(values)], counts[image % len(counts), 0], 0
        if count <= 0:
            continue
        bound = _find_lower_bound(row, count)
        for first in range(0, size, LANES):
            present = create_prefix_mask(size - first)
            vector = (
                load_vector(row, first)
                if present == ALL_LANES
                else load_masked(row, first, present)
            )
            lanes = compare_greater_equal(vector, bound) & present
            while lanes:
                position, lanes = first + find_first_lane(lanes), lanes & (lanes - 1)
                selected[total], index[total] = row[position], position
                total += row[position] < np.inf
        for position in range(_keep_largest(selected, index, total, count)):
            marked[image, index[position]] = True


@Loop
def _estimate_threshold(values: Values, count: int) -> float:
    """Return a number that at least `count` finite values are above, if there are that many."""
    return float(np.nextafter(_find_lower_bound(values[0], count), values.dtype.type(-np.inf)))


@jit_helper
def _find_lower_bound(values: Array, count: int) -> Array:
    """Return a lower bound of the `count`-th largest finite value, from the maxima of groups."""
    lowest = values.dtype.type(np.finfo(values.dtype).min)
    group_count = LANES * (min(count, len(values)) // 8 + 3 | 1)
    if count <= 0 or len(values) < 2 * group_count:
        return lowest
    maxima = np.empty(group_count, values.dtype)
    for group in range(group_count):
        maxima[group] = lowest
    for first in range(0, len(values) - LANES + 1, group_count):
        for group in range(0, min(group_count, len(values) - LANES + 1 - first), LANES):
            larger = select_larger(load_vector(values, first + group), load_vector(maxima, group))
            store_masked(maxima, group, ALL_LANES, larger)
    for group in range(0, group_count, LANES):
        vector = load_vector(maxima, group)
        finite = blend_lanes(compare_greater(np.inf, vector), vector, lowest)
        store_masked(maxima, group, ALL_LANES, finite)
    return _find_cutoff(maxima, group_count, count)


@jit_helper
def _find_cutoff(values: Array, size: int, count: int) -> Array:
    """Return the `count`-th largest of ``values[:size]``, by quickselect without branches."""
    buffers, state = np.empty((2, size), values.dtype), 1
    for position in range(size):
        buffers[0, position] = values[position]
    current, scratch = buffers[0], buffers[1]
    while True:
        state = state * 48271 % 2147483647  # random pivots: no input order takes quadratic time
        pivot, above, below = current[state % size], 0, 0
        for position in range(size):
            value = current[np.uint64(position)]
            current[np.uint64(above)] = scratch[np.uint64(below)] = value
            above, below = above + (value > pivot), below + (value < pivot)
        if count <= above:
            size = above
        elif count <= size - below:
            return pivot
        else:
            count, size, current, scratch = count - size + below, below, scratch, current


@jit_helper
def _keep_largest(values: Array, index: Array, size: int, count: int) -> int:
    """Move the `count` largest of `size` values to the front, in order, and return how many."""
    if not 0 < count < size:
        return min(size, count)
    cutoff, tie_quota, total = _find_cutoff(values, size, count), count, 0
    for position in range(size):
        tie_quota -= values[position] > cutoff
    for position in range(size):
        value = values[position]
        values[total], index[total] = value, index[position]
        tie_quota -= value == cutoff
        total += (value > cutoff) | ((value == cutoff) & (tie_quota >= 0))
    return total


@Loop
def _select_candidates(
    image: int,
    rows: RowTable,
    scores: Table,
    weights: Table,
    thresholds: Values,
    every_label: bool,
    limit: int,
    threshold: Real,
) -> tuple[Array, Array, Array, Array]:
    table, class_count, label_step = scores[image], scores.shape[2], int(rows.shape[2] > 1)
    bounds, lowest = np.empty(class_count, table.dtype), table.dtype.type(np.inf)
    for label in range(class_count):
        bounds[label] = thresholds[0, label] if len(thresholds) else threshold
        lowest = bounds[label] if bounds[label] < lowest else lowest
    passing_rows = _find_rows_above(weights[image] if len(weights) else table, lowest)
    capacity, total = len(passing_rows) + class_count, 0
    values, keys = np.empty(capacity, table.dtype), np.empty(capacity, np.int64)
    can_load_vectors = len(weights) == 0 and table.strides[1] == table.itemsize
    for row in passing_rows:
        if total + class_count > capacity:
            capacity = 2 * total + class_count
            values, keys = grow_array(values, total, capacity), grow_array(keys, total, capacity)
        weight = weights[image, row, 0] if len(weights) else table.dtype.type(1)
        start = 0 if every_label else _find_best_label(table, row)
        stop = class_count if every_label else start + 1
        for first in range(start, stop, LANES):
            lanes = create_prefix_mask(stop - first)
            if can_load_vectors:
                lanes &= compare_greater(load_masked(table, (row, first), lanes), lowest)
            while lanes:
                label, lanes = first + find_first_lane(lanes), lanes & (lanes - 1)
                value = table[np.uint64(row), np.uint64(label)] * weight
                if value > bounds[np.uint64(label)]:
                    passing = value < np.inf and (len(weights) == 0 or weight > bounds[label])
                    for column in range(rows.shape[3]):
                        passing &= np.isfinite(rows[image, row, label * label_step, column])
                    values[total], keys[total] = value, row * class_count + label
                    total += passing

    total = _keep_largest(values, keys, total, limit)
    order = create_range(total)
    sort_by_score(values, order)
    best_rows = np.empty((total, rows.shape[3]), rows.dtype)
    best_scores = np.empty(total, rows.dtype)
    labels, index = np.empty(total, np.int64), np.empty(total, np.int64)
    for rank in range(total):
        row, label = divmod(keys[order[rank]], class_count)
        best_scores[rank], labels[rank], index[rank] = values[order[rank]], label, row
        for column in range(rows.shape[3]):
            best_rows[rank, column] = rows[image, row, label * label_step, column]
    return best_rows, best_scores, labels, index


@jit_helper
def _find_rows_above(table: Array, bound: float) -> Array:
    """List the rows with an entry above `bound`. The table's rows or columns are contiguous."""
    (row_count, width), count = table.shape, 0
    rows = np.empty(row_count + 1, np.int64)
    if table.strides[0] != table.itemsize:
        last = (width - 1) // LANES * LANES
        present = create_prefix_mask(width - last)
        for row in range(row_count):
            lanes = compare_greater(load_masked(table, (row, last), present), bound) & present
            for column in range(0, last, LANES):
                lanes |= compare_greater(load_vector(table, (row, column)), bound)
            rows[np.uint64(count)] = row
            count += lanes != 0
        return rows[:count]

    full_count, present = row_count // LANES, create_prefix_mask(row_count % LANES)
    masks = np.zeros(full_count + 1, np.int64)
    for first in range(0, width, _STREAM_COUNT):
        for leaf in range(full_count):
            largest = blend_lanes(0, load_vector(table, (leaf * LANES, first)), bound)
            for offset in range(_STREAM_COUNT):
                vector = load_vector(table, (leaf * LANES, min(first + offset, width - 1)))
                largest = select_larger(vector, largest)
            masks[np.uint64(leaf)] |= compare_greater(largest, bound)
    for column in range(width):
        vector = load_masked(table, (full_count * LANES, column), present)
        masks[full_count] |= compare_greater(vector, bound) & present
    for leaf in range(len(masks)):
        while masks[leaf]:
            rows[count], count = leaf * LANES + find_first_lane(masks[leaf]), count + 1
            masks[leaf] &= masks[leaf] - 1
    return rows[:count]


@jit_inline
def _find_best_label(table: Array, row: int) -> int:
    """Return the first label with the largest score, or one whose score is NaN."""
    best_label, best_score = 0, table.dtype.type(-np.inf)
    for label in range(table.shape[1]):
        if not table[row, label] <= best_score:
            best_label, best_score = label, table[row, label]
            if np.isnan(best_score):
                break
    return best_label
