"""The segmented primitives in plain NumPy, which defines their results."""

from collections.abc import Iterator

import numpy as np

from anchorcore_backends.arrays import Array
from anchorcore_backends.compiler.bounds import get_support
from anchorcore_backends.compiler.formula import Formula
from anchorcore_backends.engines.array.runtime import get_tile_size
from anchorcore_backends.engines.numpy.map import map_rows
from anchorcore_backends.engines.numpy.search import find_pairs_above
from anchorcore_backends.results import GreedyMatches, Pairs, SegmentPairs, Segments

#: A group with more pairs than this is searched with a spatial index.
_MAX_DENSE_PAIRS = 1 << 15


def sort_segments(keys: Array, segment_count: int, scores: Array | None) -> Segments:
    """See `primitives.sort_segments`."""
    index = np.argsort(keys, stable=True) if scores is None else np.lexsort((-scores, keys))
    return Segments(index, _compute_offsets(keys, segment_count))


def rank_duplicates(keys: Array, key_count: int, segments: Segments) -> Array:
    """See `primitives.rank_duplicates`."""
    groups = _expand_offsets(segments.offsets) * key_count + keys[segments.index]
    order = np.argsort(groups, stable=True)
    groups, ranks = groups[order], np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.searchsorted(groups, groups)
    return ranks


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
    groups = [_expand_offsets(query_offsets), _expand_offsets(target_offsets)]
    if labels is not None:
        label_count = max(x.max(initial=0) for x in labels) + 1
        groups = [group * label_count + x for group, x in zip(groups, labels, strict=True)]
    threshold = max(threshold, get_support(formula).outside)
    empty = Pairs(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, queries.dtype))
    parts = zip(
        empty,
        *_search_groups(formula, queries, groups[0], targets, groups[1], threshold),
        strict=True,
    )
    first, second, values = map(np.concatenate, parts)
    order = np.lexsort((second, -values, first))
    return SegmentPairs(_compute_offsets(first, len(queries)), second[order], values[order])


def _search_groups(
    formula: Formula,
    queries: Array,
    query_groups: Array,
    targets: Array,
    target_groups: Array,
    threshold: float,
) -> Iterator[Pairs]:
    """Yield the pairs above `threshold` among finite rows of equal group, a tile at a time."""
    query_index, target_index = (
        _sort_finite_rows(queries, query_groups),
        _sort_finite_rows(targets, target_groups),
    )
    query_groups, target_groups = query_groups[query_index], target_groups[target_index]
    target_starts, target_counts = _find_runs(target_groups, query_groups)
    query_starts, query_counts = _find_runs(query_groups, query_groups)

    is_large = query_counts * target_counts > _MAX_DENSE_PAIRS
    for start in np.unique(query_starts[is_large]):
        first = query_index[start : start + query_counts[start]]
        second = target_index[target_starts[start] : target_starts[start] + target_counts[start]]
        pairs = find_pairs_above(formula, targets[second], queries[first], (), threshold)
        yield Pairs(first[pairs.second], second[pairs.first], pairs.values)

    rows = np.flatnonzero(~is_large & (target_counts > 0))
    tiles = np.cumsum(target_counts[rows]) // get_tile_size(queries)
    for tile in np.split(rows, np.flatnonzero(np.diff(tiles)) + 1):
        counts = target_counts[tile]
        shifts = np.repeat(target_starts[tile] - (np.cumsum(counts) - counts), counts)
        first, second = (
            np.repeat(query_index[tile], counts),
            target_index[np.arange(len(shifts)) + shifts],
        )
        values = map_rows(formula, (targets.take(second, axis=0), queries.take(first, axis=0)), ())
        is_above = values > threshold
        yield Pairs(first[is_above], second[is_above], values[is_above])


def _sort_finite_rows(rows: Array, groups: Array) -> Array:
    index = np.flatnonzero(np.isfinite(rows).all(axis=1))
    return index[np.argsort(groups[index], stable=True)]


def _find_runs(sorted_keys: Array, queries: Array) -> tuple[Array, Array]:
    """Return the start and the length of each query's run in `sorted_keys`."""
    starts = np.searchsorted(sorted_keys, queries)
    return starts, np.searchsorted(sorted_keys, queries, side="right") - starts


def match_greedy(
    pairs: SegmentPairs, order: Array, allowed: Array, preferred: Array, reusable: Array
) -> GreedyMatches:
    """See `primitives.match_greedy`."""
    second, is_reusable = pairs.target.tolist(), reusable.tolist()
    preferred_masks, allowed_masks = (allowed & preferred[pairs.target]).tolist(), allowed.tolist()
    used, assigned = [0] * len(preferred), [0] * len(second)

    def assign_pairs(span: range, masks: list[int], matched: int) -> int:
        for pair in span:
            if granted := masks[pair] & ~(matched | used[second[pair]]):
                matched |= granted
                assigned[pair] |= granted
                if not is_reusable[second[pair]]:
                    used[second[pair]] |= granted
        return matched

    matched, matched_preferred = [], []
    for span in map(range, pairs.offsets[order].tolist(), pairs.offsets[order + 1].tolist()):
        matched_preferred.append(assign_pairs(span, preferred_masks, 0))
        matched.append(assign_pairs(span, allowed_masks, matched_preferred[-1]))
    return GreedyMatches(*(np.array(x, np.uint64) for x in (matched, matched_preferred, assigned)))


def scan_hit_rates(
    hits: Array, counted: Array, selected: Array, offsets: Array, totals: Array, levels: Array
) -> tuple[Array, Array]:
    """See `primitives.scan_hit_rates`."""
    index = np.flatnonzero(selected)
    hits, counted, offsets = hits[index], counted[index], np.searchsorted(index, offsets)
    any_hit_index, segment_index = np.flatnonzero(hits), _expand_offsets(offsets)
    any_hits, running_counts = hits[any_hit_index], np.zeros(len(index) + 1, np.int64)
    rates, hit_counts = np.zeros((*totals.shape, len(levels))), np.empty(totals.shape, np.int64)
    for bit in range(totals.shape[1]):
        hit_index = any_hit_index[any_hits & (1 << bit) != 0]
        segments, hit_offsets = segment_index[hit_index], np.searchsorted(hit_index, offsets)
        np.cumsum(counted & (1 << bit) != 0, out=running_counts[1:])
        numbers = np.arange(1, len(hit_index) + 1) - hit_offsets[segments]
        counts = running_counts[hit_index + 1] - running_counts[offsets[segments]]
        reached = np.searchsorted(levels, numbers / totals[segments, bit], side="right") - 1
        np.maximum.at(rates[:, bit], (segments, reached), numbers / counts)
        hit_counts[:, bit] = np.diff(hit_offsets)
    np.maximum.accumulate(rates[..., ::-1], axis=-1, out=rates[..., ::-1])
    return rates, hit_counts


def _compute_offsets(keys: Array, segment_count: int) -> Array:
    return np.cumulative_sum(np.bincount(keys, minlength=segment_count), include_initial=True)


def _expand_offsets(offsets: Array) -> Array:
    """Return the segment of each item."""
    return np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
