"""The selection and suppression primitives on every engine, against dense definitions."""

import math
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import anchorcore as ac
from anchorcore import formulas
from anchorcore_backends import primitives
from anchorcore_backends.results import CANDIDATE_PADDING
from tests import naive, strategies
from tests.backends import BACKENDS, KERNEL_BACKENDS

ALL_BACKENDS = [x for x in dict.fromkeys(BACKENDS + KERNEL_BACKENDS) if x.library != "jax"]


def mark_interpreter(backend):
    return pytest.param(backend, marks=[pytest.mark.slow] if str(backend) == "torch-triton" else [])


kernels_only = pytest.mark.parametrize(
    "backend", [mark_interpreter(backend) for backend in KERNEL_BACKENDS], ids=str, indirect=True
)


@pytest.fixture(params=[mark_interpreter(backend) for backend in ALL_BACKENDS], ids=str)
def backend(request):
    with ac.engine(request.param.engine):
        yield request.param


def limit_examples(backend):
    """Return settings with few examples for Triton's interpreter, which is slow."""
    return settings(max_examples=3 if str(backend) == "torch-triton" else 20)


def patch_kernel_constant(monkeypatch, module, name, value):
    """Plans are cached, so a test that calls this uses shapes and limits that no other does."""
    monkeypatch.setattr(sys.modules[f"anchorcore_backends.engines.triton.{module}"], name, value)


def check_marked(backend, values, counts):
    marked = primitives.mark_largest(
        backend(values), counts if isinstance(counts, int) else backend(counts)
    )
    order = np.argsort(-np.where(np.isfinite(values), values, -np.inf), kind="stable")
    expected = (np.argsort(order) < np.asarray(counts)[..., None]) & np.isfinite(values)
    backend.assert_equal(marked, expected)


def check_candidates(backend, rows, scores, thresholds, weights=None, transposed=False, **options):
    table = backend(scores.swapaxes(1, 2).copy()).mT if transposed else backend(scores)
    actual = primitives.select_candidates(
        backend(rows),
        table,
        thresholds if isinstance(thresholds, float) else backend(thresholds),
        weights=None if weights is None else backend(weights),
        **options,
    )
    actual = [backend.numpy(x) for x in actual]
    rows = np.broadcast_to(rows if rows.ndim == 4 else rows[:, :, None], (*scores.shape, 4))
    values = scores if weights is None else scores * weights[..., None]
    passing = (values > thresholds) & np.isfinite(values) & naive.finite(rows)
    if weights is not None:
        passing &= weights[..., None] > thresholds
    if not options.get("every_label"):
        passing &= np.arange(scores.shape[2]) == scores.argmax(2)[..., None]
    if options.get("padded"):
        assert actual[1].shape[1] == options["limit"]
    for image, mask in enumerate(passing):
        index, labels = np.nonzero(mask)
        order = np.argsort(-values[image, index, labels], kind="stable")[: options.get("limit")]
        index, labels = index[order], labels[order]
        expected = rows[image, index, labels], values[image, index, labels], labels, index
        for field, expected_field, fill in zip(actual, expected, CANDIDATE_PADDING, strict=True):
            np.testing.assert_array_equal(field[image, : len(order)], expected_field)
            np.testing.assert_array_equal(field[image, len(order) :], fill)


def check_suppression(backend, boxes, scores, labels, threshold, limit):
    arrays = formulas.iou, backend(boxes), backend(scores)
    options = {"threshold": threshold, "labels": backend(labels), "limit": limit, "padded": True}
    expected = [
        naive.nms(*image, threshold, labels)[:limit] for image in zip(boxes, scores, strict=True)
    ]
    backend.assert_equal(
        primitives.suppress_rows(*arrays, **options),
        [[*kept, *[-1] * (limit - len(kept))] for kept in expected],
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_mark_largest_equals_stable_sort(backend, dtype):
    @limit_examples(backend)
    @given(strategies.scores(2, 700, broken=True, dtype=dtype), st.sampled_from([0, 1, 690, 9000]))
    def check(values, count):
        check_marked(backend, values - dtype(0.5), np.array([count, 37]))

    check()


@pytest.mark.parametrize("pattern", ["random", "ascending", "constant", "zeros of both signs"])
def test_mark_largest_handles_rows_longer_than_a_block(backend, pattern):
    values = {
        "random": np.random.default_rng(0).normal(size=9001),
        "ascending": np.arange(9001),
        "constant": np.ones(9001),
        "zeros of both signs": np.resize([-0.0, 0.0], 9001),
    }[pattern]
    check_marked(backend, values.astype(np.float32), 300)


def test_mark_nth_true_counts_only_true_entries(backend):
    mask, expected = np.random.default_rng(0).random((2, 5000)) < 0.5, np.zeros((2, 5000), bool)
    for image, ranks in enumerate([[2300, 0, 7], [1]]):
        expected[image, np.flatnonzero(mask[image])[ranks]] = True
    marked = primitives.mark_nth_true(backend(mask), backend([[2300, 0, 7], [-1, 1, -1]]))
    backend.assert_equal(marked, expected)


@pytest.mark.parametrize("every_label", [False, True])
def test_candidates_equal_dense_selection(backend, every_label):
    @limit_examples(backend)
    @given(
        rows=strategies.boxes(2, 37, broken=True) | strategies.boxes(2, 37, 19, broken=True),
        scores=strategies.scores(2, 37, 19, broken=True),
        thresholds=strategies.scores(19) | st.just(-math.inf),
        weights=st.none() | strategies.scores(2, 37),
        transposed=st.booleans(),
        length=st.sampled_from([(None, False), (6, False), (6, True), (800, True)]),
    )
    def check(length, **arrays):
        with np.errstate(invalid="ignore"):
            options = {"every_label": every_label, "limit": length[0], "padded": length[1]}
            check_candidates(backend, **arrays, **options)

    check()


def test_candidates_fill_limit_when_best_rows_are_not_finite(backend):
    rng = np.random.default_rng(0)
    rows, scores = strategies.random_boxes(rng, 1, 60, 20), rng.random((1, 60, 20), np.float32)
    rows[scores > 0.9] = np.nan
    check_candidates(backend, rows, scores, -math.inf, every_label=True, limit=10)


@kernels_only
@pytest.mark.parametrize("every_label", [False, True])
def test_long_candidate_lists_are_sorted(backend, monkeypatch, every_label):
    patch_kernel_constant(monkeypatch, "select", "MAX_RANKED", 10)
    rng = np.random.default_rng(0)
    rows, scores = strategies.random_boxes(rng, 2, 43), rng.random((2, 43, 3), np.float32).round(1)
    check_candidates(backend, rows, scores, 0.6, every_label=every_label, limit=50, padded=True)


def test_suppression_equals_dense_rule(backend):
    @limit_examples(backend)
    @given(
        boxes=strategies.boxes(2, 400, broken=True),
        scores=strategies.scores(2, 400, broken=True),
        class_count=st.sampled_from([2, 1, 50]),
        threshold=strategies.thresholds,
        limit=st.sampled_from([410, 5]),
    )
    def check(boxes, scores, class_count, threshold, limit):
        labels = (np.arange(400) % class_count - 1) * 2**40
        check_suppression(backend, boxes, scores - 0.5, labels, threshold, limit)

    check()


@kernels_only
@pytest.mark.parametrize(("row_count", "limit"), [(301, 310), (302, 90), (303, 310)])
def test_suppression_crosses_chunks_and_segments(backend, monkeypatch, row_count, limit):
    for name, value in ("SEGMENT_SIZE", 128), ("CHUNK_WORDS", 2), ("MIN_SORTED", 303):
        patch_kernel_constant(monkeypatch, "suppress", name, value)
    rng = np.random.default_rng(row_count)
    boxes = strategies.random_boxes(rng, 1, row_count)
    scores = rng.random((1, row_count), np.float32).round(2)
    boxes[0, ::31, 2], scores[0, ::29] = np.nan, np.inf
    check_suppression(backend, boxes, scores, np.arange(row_count) % 2 * 2**40, 0.25, limit)


@pytest.mark.parametrize("limit", [20, 200, 1100])
def test_suppressing_candidates_equals_dense_rule(backend, monkeypatch, limit):
    if backend.engine == "triton" and limit > 1024:
        patch_kernel_constant(monkeypatch, "suppress", "MAX_SERIAL_LIMIT", 100)
    rng = np.random.default_rng(0)
    boxes, scores = strategies.random_boxes(rng, 2, 150), rng.random((2, 150, 2), np.float32)
    scores[1, 20:] = 0
    candidates = primitives.select_candidates(backend(boxes), backend(scores), 0.2)
    kept = primitives.suppress_candidates(
        formulas.iou, candidates, threshold=0.2, by_label=True, limit=limit
    )
    for image, index in enumerate(backend.numpy(kept.index)):
        best = np.where(scores[image].max(1) > 0.2, scores[image].max(1), np.nan)
        expected = naive.nms(boxes[image], best, 0.2, scores[image].argmax(1))[:limit]
        np.testing.assert_array_equal(index, [*expected, *[-1] * (limit - len(expected))])
        rows = backend.numpy(kept.rows)[image]
        np.testing.assert_array_equal(rows, np.where(index[:, None] < 0, 0, boxes[image, index]))


def test_chain_of_boxes_keeps_every_other_box(backend):
    chain = backend(np.arange(70.0)[:, None] * [1, 0, 1, 0] + [0, 0, 2, 1])
    scores, expected = backend(np.ones(70)), np.arange(0, 70, 2)
    backend.assert_equal(ac.nms(chain, scores, 0.3), expected)
    found = ac.detect(chain[None, ...], scores[None, :, None], iou_threshold=0.3)
    backend.assert_equal(found[0].index, expected)


@ac.bounded(formulas.corners, formulas.corners)
def scale_iou(xp, a, b, scale):
    return formulas.iou(xp, a, b) * scale


@pytest.mark.parametrize(("scale", "expected"), [(4.0, [0, 0]), (1.0, [0, 1])])
@pytest.mark.parametrize(
    "backend", [x for x in BACKENDS if x.library == "numpy"], ids=str, indirect=True
)
def test_clustering_passes_parameters_to_formula(backend, scale, expected):
    rows, weights = backend.floats([[0, 0, 4, 2], [0, 0, 2, 2]]), backend.floats([0.9, 0.8])
    seed_indices, _ = primitives.cluster_rows(scale_iou, rows, weights, scale, threshold=0.6)
    backend.assert_equal(seed_indices, expected)


@kernels_only
def test_one_suppression_plan_serves_similar_row_counts(backend, monkeypatch):
    rng = np.random.default_rng(0)
    boxes, scores = strategies.random_boxes(rng, 90), rng.random(90, np.float32)
    ac.nms(backend(boxes[:70]), backend(scores[:70]), 0.3)
    patch_kernel_constant(monkeypatch, "suppress", "get_pair_functions", None)  # only plans call it
    for count in (90, 33):
        kept = ac.nms(backend(boxes[:count]), backend(scores[:count]), 0.3)
        backend.assert_equal(kept, naive.nms(boxes[:count], scores[:count], 0.3))
