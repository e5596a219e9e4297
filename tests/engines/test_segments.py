"""The segmented primitives equal their contracts, written out as plain loops."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import anchorcore as ac
from anchorcore_backends import primitives
from anchorcore_backends.results import SegmentPairs
from tests.metrics.conftest import host_engine  # noqa: F401

pytestmark = pytest.mark.usefixtures("host_engine")
generators = st.integers(0, 2**32).map(np.random.default_rng)


@pytest.fixture(autouse=True, params=[1, 3], ids="{}-threads".format, scope="module")
def thread_count(request):
    threads = pytest.importorskip("anchorcore_backends.engines.numba.threads")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(threads, "STEPS_PER_THREAD", 1)
        patch.setattr(threads, "_get_thread_count", lambda: request.param)
        yield


def draw_offsets(rng, count, segment_count):
    return np.array([0, *np.sort(rng.integers(0, count + 1, segment_count - 1)), count])


def draw_masks(rng, count):
    return rng.integers(0, 2**64, count, np.uint64)


@given(rng=generators, count=st.sampled_from([0, 1, 30, 900]))
def test_sort_segments_is_stable(rng, count):
    keys, scores = rng.integers(0, 3, count), rng.choice([-2.5, -0.0, 0.0, 0.1, 7], count)
    index, offsets = primitives.sort_segments(keys, 4, scores)
    assert index.tolist() == sorted(range(count), key=lambda i: (keys[i], -scores[i]))
    assert offsets.tolist() == [np.count_nonzero(keys < key) for key in range(5)]


@given(rng=generators)
def test_rank_duplicates_restarts_in_each_segment(rng):
    keys, segments = rng.integers(0, 5, 60), primitives.sort_segments(rng.integers(0, 4, 60), 4)
    groups = [keys[index].tolist() for index in np.split(segments.index, segments.offsets[1:-1])]
    expected = [group[:i].count(key) for group in groups for i, key in enumerate(group)]
    assert primitives.rank_duplicates(keys, 5, segments).tolist() == expected


@pytest.mark.parametrize("formula", [ac.formulas.iof, ac.formulas.giou])
@pytest.mark.parametrize(("count", "has_labels"), [(0, True), (60, True), (700, False)])
def test_segment_pairs_equal_the_dense_matrix(formula, count, has_labels):
    rng = np.random.default_rng(count)
    corners = rng.integers(0, 12, (2, count, 2)).astype(np.float64)
    queries, targets = np.concatenate([corners, corners + rng.integers(1, 6, corners.shape)], -1)
    queries[::17, 2], targets[::13, 0] = np.inf, np.nan
    offsets, labels = (
        [draw_offsets(rng, count, 3) for _ in range(2)],
        rng.integers(0, 2, (2, count)),
    )
    pairs = primitives.find_segment_pairs(
        formula,
        *(queries, offsets[0], targets, offsets[1]),
        threshold=-0.1,
        labels=tuple(labels) if has_labels else None,
    )
    values = ac.iou(targets, queries, kind=formula).T
    groups = [np.repeat([0, 2, 4], np.diff(x)) for x in offsets] + labels * has_labels
    is_pair = (groups[0][:, None] == groups[1]) & np.isfinite(queries).all(axis=1)[:, None]
    query, target = np.nonzero(is_pair & (values > (0 if formula is ac.formulas.iof else -0.1)))
    order = np.lexsort((target, -values[query, target], query))
    np.testing.assert_array_equal(pairs.offsets, np.searchsorted(query, np.arange(count + 1)))
    np.testing.assert_array_equal(pairs.target, target[order])
    np.testing.assert_array_equal(pairs.values, values[query, target][order])


@given(rng=generators, bit=st.sampled_from([0, 31, 63]))
def test_match_greedy_solves_each_bit_separately(rng, bit):
    pairs = SegmentPairs(draw_offsets(rng, 50, 20), rng.integers(0, 12, 50), np.zeros(50))
    allowed, preferred, reusable = draw_masks(rng, 50), draw_masks(rng, 12), rng.random(12) < 0.2
    order = rng.permutation(20)[:16]
    matches = primitives.match_greedy(pairs, order, allowed, preferred, reusable)
    is_allowed, is_preferred, *actual = (x >> bit & 1 for x in (allowed, preferred, *matches))
    expected = np.zeros(16), np.zeros(16), np.zeros(50)
    used = set()
    for visit, query in enumerate(order):
        span = range(*pairs.offsets[query : query + 2])
        if available := [x for x in span if is_allowed[x] and pairs.target[x] not in used]:
            pair = max(available, key=lambda x: is_preferred[pairs.target[x]])
            target = pairs.target[pair]
            expected[0][visit], expected[1][visit], expected[2][pair] = 1, is_preferred[target], 1
            used |= set() if reusable[target] else {target}
    for actual_flags, expected_flags in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(actual_flags, expected_flags)


@given(rng=generators, bit_count=st.sampled_from([1, 5, 64]))
def test_scan_hit_rates_equals_running_counts(rng, bit_count):
    counted, selected, offsets = draw_masks(rng, 40), rng.random(40) < 0.8, draw_offsets(rng, 40, 3)
    hits, levels = counted & draw_masks(rng, 40), np.linspace(0, 1, 21)
    totals = np.diff(offsets)[:, None] + rng.integers(0, 3, (3, bit_count))
    rates, hit_counts = primitives.scan_hit_rates(hits, counted, selected, offsets, totals, levels)
    for segment, bit in itertools.product(range(3), (0, bit_count - 1)):
        items = [x for x in range(*offsets[segment : segment + 2]) if selected[x]]
        running = np.cumsum([hits[x] >> bit & 1 for x in items if counted[x] >> bit & 1])
        rate, reached = running / np.arange(1, len(running) + 1), running / totals[segment, bit]
        assert rates[segment, bit].tolist() == [rate[reached >= x].max(initial=0) for x in levels]
        assert hit_counts[segment, bit] == running.max(initial=0)


def test_scan_hit_rates_counts_past_one_byte():
    counted, hits = np.full(1000, 2**64 - 1, np.uint64), np.zeros(1000, np.uint64)
    hits[-1] = counted[-1]
    arguments = np.ones(1000, bool), np.array([0, 1000]), np.ones((1, 64), int), np.zeros(1)
    assert (primitives.scan_hit_rates(hits, counted, *arguments)[0] == 1 / 1000).all()
