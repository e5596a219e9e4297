"""Sorts, scans and greedy matching on ragged data. They take and return NumPy arrays.

Segment ``s`` of an array is ``values[offsets[s]:offsets[s + 1]]``. Indices and offsets are int64.
A *bit mask* is a uint64 that holds one flag for each of up to `MASK_BITS` independent problems,
which a single pass solves together.
"""

from anchorcore_backends.arrays import Array
from anchorcore_backends.compiler.formula import Formula
from anchorcore_backends.dispatch import get_host_engine
from anchorcore_backends.results import GreedyMatches, SegmentPairs, Segments

MASK_BITS = 64


def sort_segments(keys: Array, segment_count: int, scores: Array | None = None) -> Segments:
    """Group items by their ``(N,)`` `keys`, which are from 0 to ``segment_count - 1``.

    A segment is in the order of descending `scores`, none of which is NaN. Ties, and all items if
    there are no scores, go to the lower index.
    """
    return get_host_engine().sort_segments(keys, segment_count, scores)


def rank_duplicates(keys: Array, key_count: int, segments: Segments) -> Array:
    """Count, for each entry of ``segments.index``, the earlier ones in its segment with its key.

    `keys` are ``(N,)``, from 0 to ``key_count - 1``.
    """
    return get_host_engine().rank_duplicates(keys, key_count, segments)


def find_segment_pairs(
    formula: Formula,
    queries: Array,
    query_offsets: Array,
    targets: Array,
    target_offsets: Array,
    *,
    threshold: float,
    labels: tuple[Array, Array] | None = None,
) -> SegmentPairs:
    """List each query's targets in its segment with ``formula(xp, target, query) > threshold``.

    `queries` are ``(N, K)`` and `targets` ``(M, L)``, in one float dtype. With `labels`, which are
    ``(N,)`` and ``(M,)`` and not negative, only rows with equal labels form pairs. The four rules
    of the `primitives` package apply.
    """
    engine = get_host_engine()
    return engine.find_segment_pairs(
        formula, queries, query_offsets, targets, target_offsets, threshold, labels
    )


def match_greedy(
    pairs: SegmentPairs, order: Array, allowed: Array, preferred: Array, reusable: Array
) -> GreedyMatches:
    """Match queries to targets, visiting the queries in `order`, once for each bit.

    A query takes its first allowed pair whose target is available and preferred. If there is none,
    it takes the first whose target is only available. A target is available until it is taken.

    Args:
        pairs: Each query's candidates.
        order: ``(V,)`` distinct indices of queries.
        allowed: ``(P,)`` bit masks, one per pair.
        preferred: ``(M,)`` bit masks, one per target.
        reusable: ``(M,)`` booleans: the targets that stay available.
    """
    return get_host_engine().match_greedy(pairs, order, allowed, preferred, reusable)


def scan_hit_rates(
    hits: Array, counted: Array, selected: Array, offsets: Array, totals: Array, levels: Array
) -> tuple[Array, Array]:
    """Find the highest running hit rate at or after each level, for each segment and bit.

    At a segment's k-th hit, the rate is k over the number of counted items so far, and the level
    is k over the segment's total.

    Args:
        hits: ``(N,)`` bit masks. A hit is also counted.
        counted: ``(N,)`` bit masks.
        selected: ``(N,)`` booleans. Other items are skipped.
        offsets: ``(S + 1,)``.
        totals: ``(S, L)`` integers for the low L bits, at least the number of hits.
        levels: ``(R,)`` ascending float64 values, from 0.

    Returns:
        The ``(S, L, R)`` rates, 0 for a level that is not reached, and the ``(S, L)`` hit counts.
    """
    return get_host_engine().scan_hit_rates(hits, counted, selected, offsets, totals, levels)
