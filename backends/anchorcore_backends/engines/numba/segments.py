"""The segmented primitives as compiled loops."""

import functools
from collections.abc import Callable
from typing import Annotated, Any

import numpy as np

from anchorcore_backends.arrays import Array
from anchorcore_backends.compiler.bounds import get_support
from anchorcore_backends.compiler.formula import Formula
from anchorcore_backends.engines.numba.codegen import LANES
from anchorcore_backends.engines.numba.lanes import (
    compare_greater_equal,
    find_first_lane,
    load_vector,
)
from anchorcore_backends.engines.numba.runtime import (
    Code,
    Loop,
    Params,
    Real,
    Spec,
    Values,
    jit_helper,
    jit_inline,
)
from anchorcore_backends.engines.numba.sorting import grow_array, sort_by_key, sort_by_score
from anchorcore_backends.engines.numba.staging import SECOND, as_params, compile_sparse, stage_rows
from anchorcore_backends.engines.numba.threads import run_parallel
from anchorcore_backends.engines.numba.tree import (
    Tree,
    build_sorted_tree,
    evaluate_leaves,
    find_intersecting_lanes,
    find_lanes_above,
    search_leaves,
)
from anchorcore_backends.results import GreedyMatches, SegmentPairs, Segments

type Scores = Annotated[Array, Spec(1)]
type Integers = Annotated[Array, Spec(1, np.int64)]
type IntegersOut = Annotated[Array, Spec(1, np.int64, written=True)]
type Counts = Annotated[Array, Spec(2, np.int64)]
type CountsOut = Annotated[Array, Spec(2, np.int64, written=True)]
type RatesOut = Annotated[Array, Spec(3, np.float64, written=True)]
type Flags = Annotated[Array, Spec(1, np.bool_)]

_FLOAT64 = np.dtype(np.float64)  # selects the one variant of a loop that has no working dtype
_as_int64 = functools.partial(np.ascontiguousarray, dtype=np.int64)
_STEPS_PER_ITEM = 20  # the approximate cost of an item in each threaded loop


def _run_segments(loop: Callable[..., Any], offsets: Array, *args: Any) -> list[Any]:
    """Run ``loop(first, end, *args)`` in parallel, on segment ranges of similar item counts."""

    def run_range(start: int, stop: int) -> Any:
        return loop(*offsets[:-1].searchsorted((start, stop)).tolist(), *args)

    item_count = int(offsets[-1])  # trailing empty segments start at this offset, so include it
    return run_parallel(run_range, item_count + 1, item_count * _STEPS_PER_ITEM)


def sort_segments(keys: Array, segment_count: int, scores: Array | None) -> Segments:
    """See `primitives.sort_segments`."""
    segments = Segments(np.empty(len(keys), np.int64), np.zeros(segment_count + 1, np.int64))
    _group_by_key[_FLOAT64](_as_int64(keys), *segments)
    if scores is not None:
        loop = _sort_each_segment[scores.dtype]
        _run_segments(loop, segments.offsets, np.ascontiguousarray(scores), *segments)
    return segments


@Loop
def _group_by_key(keys: Integers, index: IntegersOut, offsets: IntegersOut) -> None:
    cursors = offsets[1:]  # each moves from its segment's start to its end
    for item in range(len(keys)):
        cursors[np.uint64(keys[item])] += 1
    total = 0
    for segment in range(len(cursors)):
        cursors[segment], total = total, total + cursors[segment]
    for item in range(len(keys)):
        key = np.uint64(keys[item])
        index[np.uint64(cursors[key])] = item
        cursors[key] += 1


@Loop
def _sort_each_segment(
    first: int, end: int, scores: Scores, index: IntegersOut, offsets: Integers
) -> None:
    for segment in range(first, end):
        sort_by_score(scores, index[offsets[segment] : offsets[segment + 1]])


def rank_duplicates(keys: Array, key_count: int, segments: Segments) -> Array:
    """See `primitives.rank_duplicates`."""
    ranks = _as_int64(keys).take(segments.index)
    _replace_keys_by_ranks[_FLOAT64](ranks, segments.offsets, np.zeros(key_count, np.int64))
    return ranks


@Loop
def _replace_keys_by_ranks(keys: IntegersOut, offsets: Integers, counters: IntegersOut) -> None:
    """Count from each segment's offset, which no earlier counter exceeds, so none is reset."""
    for segment in range(len(offsets) - 1):
        start = offsets[segment]
        for item in range(start, offsets[segment + 1]):
            key = np.uint64(keys[np.uint64(item)])
            counter = max(counters[key], start)
            keys[np.uint64(item)], counters[key] = counter - start, counter + 1


def find_segment_pairs(
    formula: Formula,
    queries: Array,
    query_offsets: Array,
    targets: Array,
    target_offsets: Array,
    threshold: float,
    labels: tuple[Array, Array] | None,
) -> SegmentPairs:
    """See `primitives.find_segment_pairs`."""
    program = compile_sparse(formula, queries.dtype, targets.shape[1], queries.shape[1], 0, False)
    query_labels, target_labels = labels or (
        np.zeros(len(queries), np.int64),
        np.zeros(len(targets), np.int64),
    )
    offsets = np.zeros(len(queries) + 1, np.int64)
    parts = _run_segments(
        _find_pairs[queries.dtype],
        query_offsets,
        program.code,
        *(np.ascontiguousarray(queries), _as_int64(query_offsets), _as_int64(query_labels)),
        *(np.ascontiguousarray(targets), _as_int64(target_offsets), _as_int64(target_labels)),
        as_params(()),
        max(threshold, get_support(formula).outside),
        offsets[1:],
    )
    target, values = map(np.concatenate, zip(*parts, strict=True))
    return SegmentPairs(offsets.cumsum(out=offsets), target, values)


@Loop
def _find_pairs(
    first: int,
    end: int,
    code: Code,
    queries: Values,
    query_offsets: Integers,
    query_labels: Integers,
    targets: Values,
    target_offsets: Integers,
    target_labels: Integers,
    params: Params,
    threshold: Real,
    pair_counts: IntegersOut,
) -> tuple[Array, Array]:
    count, capacity = 0, query_offsets[end] - query_offsets[first]
    target, values = np.empty(capacity, np.int64), np.empty(capacity, queries.dtype)
    for segment in range(first, end):
        start, stop = query_offsets[segment], query_offsets[segment + 1]
        target_start, target_stop = target_offsets[segment], target_offsets[segment + 1]
        if start == stop or target_start == target_stop:
            continue
        tree, index = build_sorted_tree(code, targets[target_start:target_stop], params)
        table = stage_rows(code, SECOND, queries[start:stop], params)
        tree_labels = np.empty(len(tree.live) * LANES, np.float64)  # lanes compare floats
        leaf_lanes = np.empty(len(tree.live), np.int64)
        for slot in range(len(index)):
            index[slot] += target_start
            tree_labels[slot] = target_labels[index[slot]]
        row = start
        while row < stop:
            if count + len(index) > len(target):
                capacity = 2 * (count + len(index))
                target = grow_array(target, count, capacity)
                values = grow_array(values, count, capacity)
            # The inner loop assigns no array, so it does no reference counting.
            while row < stop and count + len(index) <= len(target):
                query, label, first_pair = row - start, query_labels[np.uint64(row)], count
                leaf_count = _search_label(tree, tree_labels, table, query, label, leaf_lanes)
                if leaf_count:
                    evaluate_leaves(code, tree, leaf_count, table, query, params)
                for listed in range(leaf_count):
                    lanes = leaf_lanes[listed] & find_lanes_above(tree, listed, threshold)
                    while lanes:
                        lane, lanes = find_first_lane(lanes), lanes & (lanes - 1)
                        target[count] = index[tree.leaves[listed] * LANES + lane]
                        values[count] = tree.values[listed * LANES + lane]
                        count += 1
                if count - first_pair > 1:
                    _sort_pairs(target[first_pair:count], values[first_pair:count])
                pair_counts[np.uint64(row)] = count - first_pair
                row += 1
    return target[:count], values[:count]


@jit_inline
def _search_label(
    tree: Tree, tree_labels: Array, table: Array, query: int, label: int, leaf_lanes: Array
) -> int:
    """Find the targets that have `label` and intersect the query's bounds.

    Returns:
        The number of their leaves, which are listed in `tree.leaves` and `leaf_lanes`.
    """
    tree.leaves[0] = count = 0
    for listed in range(1 if len(tree.live) == 1 else search_leaves(tree, table, query)):
        tree.leaves[np.uint64(count)] = leaf = tree.leaves[listed]
        labels = load_vector(tree_labels, leaf * LANES)
        leaf_lanes[np.uint64(count)] = lanes = (
            compare_greater_equal(labels, float(label))
            & compare_greater_equal(float(label), labels)
            & find_intersecting_lanes(tree.table, leaf * LANES, table, query)
        )
        count += lanes != 0
    return count


@jit_helper
def _sort_pairs(target: Array, values: Array) -> None:
    """Sort one row's pairs in place, by descending value and then by `target`."""
    keys, order = np.empty(len(target), np.uint64), np.empty(len(target), np.int64)
    for pair in range(len(target)):
        keys[pair], order[pair] = target[pair], pair
    sort_by_key(keys, order)
    sort_by_score(values, order)
    old_target = grow_array(target, len(target), len(target))
    old_values = grow_array(values, len(values), len(values))
    for pair in range(len(target)):
        target[pair], values[pair] = old_target[order[pair]], old_values[order[pair]]


def match_greedy(
    pairs: SegmentPairs, order: Array, allowed: Array, preferred: Array, reusable: Array
) -> GreedyMatches:
    """See `primitives.match_greedy`."""
    matches = GreedyMatches(*(np.zeros(len(x), np.uint64) for x in (order, order, allowed)))
    _match_rows[_FLOAT64](
        *(pairs.offsets, pairs.target, _as_int64(order)),
        *(_view_signed(allowed), _view_signed(preferred), np.ascontiguousarray(reusable)),
        np.zeros(len(preferred), np.int64),
        *map(_view_signed, matches),
    )
    return matches


def _view_signed(masks: Array) -> Array:
    """View bit masks as int64, since Numba promotes uint64 with int64 to a float."""
    return np.ascontiguousarray(masks).view(np.int64)


@Loop
def _match_rows(
    offsets: Integers,
    target: Integers,
    order: Integers,
    allowed: Integers,
    preferred: Integers,
    reusable: Flags,
    used: IntegersOut,
    matched: IntegersOut,
    matched_preferred: IntegersOut,
    assigned: IntegersOut,
) -> None:
    for visit in range(len(order)):
        start, stop, row_mask = offsets[order[visit]], offsets[order[visit] + 1], 0
        for fallback_mask in (0, -1):
            matched_preferred[visit] = row_mask
            for pair in range(start, stop):
                other = target[pair]
                eligible = allowed[pair] & (preferred[other] | fallback_mask)
                granted = eligible & ~(row_mask | used[other])
                row_mask |= granted
                assigned[pair] |= granted
                used[other] |= 0 if reusable[other] else granted
        matched[visit] = row_mask


def scan_hit_rates(
    hits: Array, counted: Array, selected: Array, offsets: Array, totals: Array, levels: Array
) -> tuple[Array, Array]:
    """See `primitives.scan_hit_rates`."""
    rates, hit_counts = np.zeros((*totals.shape, len(levels))), np.zeros(totals.shape, np.int64)
    _run_segments(
        _scan_segments[_FLOAT64],
        offsets,
        *(_view_signed(hits), _view_signed(counted), np.ascontiguousarray(selected)),
        *(_as_int64(offsets), _as_int64(totals), np.ascontiguousarray(levels), rates, hit_counts),
    )
    return rates, hit_counts


@Loop
def _scan_segments(
    first: int,
    end: int,
    hits: Integers,
    counted: Integers,
    selected: Flags,
    offsets: Integers,
    totals: Counts,
    levels: Params,
    rates: RatesOut,
    hit_counts: CountsOut,
) -> None:
    bit_count = totals.shape[1]
    counts, reached = np.empty(bit_count, np.int64), np.empty(bit_count, np.int64)
    low_bits = -1 if bit_count == 64 else (1 << bit_count) - 1
    packed = np.empty(8, np.int64)  # 64 one-byte counters, which a few vector operations advance
    for segment in range(first, end):
        for bit in range(bit_count):
            counts[bit], reached[bit] = 0, 0
        for start in range(offsets[segment], offsets[segment + 1], 255):
            for word in range(8):
                packed[word] = 0
            for item in range(start, min(start + 255, offsets[segment + 1])):
                active_bits = -int(selected[np.uint64(item)]) & low_bits
                counted_mask = counted[np.uint64(item)] & active_bits
                for word in range(8):
                    packed[word] += (counted_mask >> word) & 0x0101010101010101
                hit_mask = hits[np.uint64(item)] & active_bits
                while hit_mask:
                    bit, hit_mask = find_first_lane(hit_mask), hit_mask & (hit_mask - 1)
                    column = np.uint64(bit)
                    hit_counts[segment, column] = number = hit_counts[segment, column] + 1
                    fraction, level = number / totals[segment, column], reached[column]
                    while level + 1 < len(levels) and levels[np.uint64(level + 1)] <= fraction:
                        level += 1
                    reached[column] = level
                    rate = number / (counts[column] + _read_counter(packed, bit))
                    slot = segment, column, np.uint64(level)
                    rates[slot] = max(rates[slot], rate)
            for bit in range(bit_count):
                counts[bit] += _read_counter(packed, bit)
        for bit in range(bit_count):
            peak = 0.0
            for level in range(reached[bit], -1, -1):
                rates[segment, bit, level] = peak = max(peak, rates[segment, bit, level])


@jit_inline
def _read_counter(packed: Array, bit: int) -> int:
    return int(packed[np.uint64(bit & 7)] >> (bit & 56) & 255)
