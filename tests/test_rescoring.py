"""Soft-NMS and Matrix NMS."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import anchorcore as ac
from tests import naive, strategies
from tests.marks import not_on_jax

METHODS = pytest.mark.parametrize("method", ["linear", "gaussian"])
N = 260  # several leaves and blocks
BOXES = strategies.boxes(N, broken=True, dtype=np.float64)
SCORES = strategies.scores(N, broken=True, dtype=np.float64)
# Neighbors among the large ones are one number in float32, and in float64.
LABELS = st.none() | strategies.generators.map(lambda rng: rng.choice([-3, 0, 2**60, 2**60 + 1], N))


def compute_labeled_iou(boxes, labels):
    return naive.iou(boxes, boxes) * (True if labels is None else labels[:, None] == labels)


def run_dense_soft_nms(boxes, scores, labels, method, min_score):
    overlaps = compute_labeled_iou(boxes, labels)
    decay = (
        np.where(overlaps > 0.3, 1 - overlaps, 1)
        if method == "linear"
        else np.exp(-(overlaps**2) / 0.5)
    )
    current, index, new_scores = (
        np.where(naive.finite(boxes) & np.isfinite(scores), scores, 0),
        [],
        [],
    )
    while current.max() > min_score:
        index.append(best := current.argmax())
        new_scores.append(current[best])
        current = current * decay[best]
        current[best] = 0
    return np.array(index, np.int64), np.array(new_scores, scores.dtype)


@np.errstate(all="ignore")
def run_dense_matrix_nms(boxes, scores, labels, method):
    """Return the new score of each input row."""
    usable = np.flatnonzero(naive.finite(boxes) & np.isfinite(scores))
    order = usable[np.argsort(-scores[usable], kind="stable")]
    overlaps = np.triu(compute_labeled_iou(boxes, labels)[order][:, order], 1)
    decay = (lambda x: 1 - x) if method == "linear" else (lambda x: np.exp(-2 * x**2))
    result = np.zeros_like(scores)
    result[order] = scores[order] * np.nanmin(
        decay(overlaps) / decay(overlaps.max(0))[:, None], axis=0
    )
    return result


@METHODS
def test_soft_nms_equals_reference(backend, reference, method):
    data = reference("suppress")
    threshold, sigma, min_score = map(float, data["soft_params"])
    index, scores = ac.soft_nms(
        backend(data["soft_boxes"].astype(np.float32)),
        backend(data["soft_scores"]),
        method=method,
        iou_threshold=threshold,
        sigma=sigma,
        score_threshold=min_score,
    )
    backend.assert_equal(index, data[f"soft_{method}_keep"])
    backend.assert_close(scores, data[f"soft_{method}_scores"])
    assert backend.numpy(scores).dtype == np.float32


@METHODS
def test_matrix_nms_equals_reference(backend, reference, method):
    data = reference("suppress")
    index, scores = ac.matrix_nms(
        backend(data["soft_boxes"].astype(np.float32)),
        backend(data["soft_scores"]),
        method=method,
        sigma=float(data["matrix_sigma"]),
        labels=backend(data["soft_labels"]),
    )
    backend.assert_equal(index, data[f"matrix_{method}_order"])
    backend.assert_close(scores, data[f"matrix_{method}_scores"])


@not_on_jax
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@given(BOXES, SCORES, LABELS, st.sampled_from([0.0, 0.05]), st.sampled_from([None, 0, 40]))
def test_linear_soft_nms_equals_dense_rule(backend, dtype, boxes, scores, labels, min_score, limit):
    boxes, scores = boxes.astype(dtype), scores.astype(dtype)
    found = ac.soft_nms(
        backend(boxes),
        backend(scores),
        method="linear",
        labels=None if labels is None else backend(labels),
        score_threshold=min_score,
        max_output=limit,
    )
    expected = run_dense_soft_nms(boxes, scores, labels, "linear", min_score)
    for actual, expected_field in zip(found, expected, strict=True):
        backend.assert_equal(actual, expected_field[:limit])


@not_on_jax
@given(BOXES, strategies.generators, LABELS)
def test_gaussian_soft_nms_equals_dense_rule(backend, boxes, rng, labels):
    scores = rng.random(N)  # no ties, which the rounding of exp could decide
    options = {"method": "gaussian", "labels": None if labels is None else backend(labels)}
    found = ac.soft_nms(backend(boxes), backend(scores), **options)
    index, new_scores = run_dense_soft_nms(boxes, scores, labels, "gaussian", 0.001)
    backend.assert_equal(found.index, index)
    backend.assert_close(found.scores, new_scores, rtol=1e-12, atol=0)


@METHODS
@not_on_jax
@settings(max_examples=8)
@given(BOXES, SCORES, LABELS, st.sampled_from([0.0, 0.0517]))
def test_matrix_nms_equals_dense_rule(backend, method, boxes, scores, labels, min_score):
    options = {"method": method, "labels": None if labels is None else backend(labels)}
    found = ac.matrix_nms(backend(boxes), backend(scores), score_threshold=min_score, **options)
    index, new_scores = map(backend.numpy, found)
    expected = run_dense_matrix_nms(boxes, scores, labels, method)
    count = (expected > min_score).sum()
    assert index.shape == (N,)
    assert sorted(index[:count]) == np.flatnonzero(expected > min_score).tolist()
    np.testing.assert_allclose(new_scores[:count], expected[index[:count]], rtol=1e-9)
    assert (index[count:] == -1).all()
    assert (new_scores[count:] == 0).all()
    assert (np.lexsort((index[:count], -new_scores[:count])) == np.arange(count)).all()


@pytest.mark.parametrize("function", [ac.soft_nms, ac.matrix_nms])
@not_on_jax
def test_large_labels_separate_identical_boxes(backend, function):
    boxes, scores = backend.floats([[-9, -9, 1, 1]] * 4), backend.floats([0.5] * 4)
    labels = backend([2**24, 2**24, 2**24, 2**24 + 1])
    index, new_scores = function(boxes, scores, method="linear", labels=labels, max_output=3)
    length = 3 if function is ac.matrix_nms else 2
    backend.assert_equal(index, [0, 3, -1][:length])
    backend.assert_equal(new_scores, [0.5, 0.5, 0][:length])


@pytest.mark.parametrize("function", [ac.soft_nms, ac.matrix_nms])
@pytest.mark.parametrize("count", [0, 1])
@not_on_jax
def test_rescoring_accepts_zero_or_one_box(backend, function, count):
    boxes, scores = backend.floats(np.ones((count, 4))), backend.floats(np.ones(count))
    index, new_scores = function(boxes, scores, method="gaussian", labels=backend(np.arange(count)))
    backend.assert_equal(index, np.arange(count))
    backend.assert_equal(new_scores, np.ones(count))
    assert backend.numpy(index).dtype == np.int64


@pytest.mark.parametrize("function", [ac.soft_nms, ac.matrix_nms])
@pytest.mark.parametrize("engine", ["array", "numba"])
def test_tied_scores_keep_their_order_in_a_deep_tree(function, engine):
    pytest.importorskip("numba" if engine == "numba" else "numpy")
    low = np.stack(np.divmod(np.random.default_rng(0).permutation(4500), 70), 1) * 2.0
    with ac.engine(engine):
        index, _ = function(np.hstack([low, low + 1]), np.full(4500, 0.5), method="linear")
    np.testing.assert_array_equal(index, np.arange(4500))


def test_only_matrix_nms_can_be_traced():
    torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")
    boxes = torch.empty(9, 4, device="meta", requires_grad=True)
    scores, labels = boxes[:, 0], boxes[:, 0].long()
    index, new_scores = ac.matrix_nms(boxes, scores, method="linear", labels=labels, max_output=5)
    assert index.shape == new_scores.shape == (5,)
    assert new_scores.is_meta
    assert not new_scores.requires_grad
    with pytest.raises(ValueError, match="cannot be traced"):
        ac.soft_nms(boxes, scores, method="linear")

    def run(boxes, scores, labels):
        return ac.matrix_nms(boxes, scores, method="gaussian", labels=labels)

    rng = np.random.default_rng(0)
    inputs = strategies.random_boxes(rng, 30), rng.random(30, np.float32), rng.integers(2, size=30)
    for traced, expected in zip(jax.jit(run)(*inputs), run(*inputs), strict=True):
        np.testing.assert_allclose(traced, expected, rtol=1e-5)


@pytest.mark.parametrize("function", [ac.soft_nms, ac.matrix_nms])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("method", "hard"),
        ("sigma", 0),
        ("score_threshold", -0.1),
        ("score_threshold", 25),
        ("max_output", -1),
    ],
)
def test_invalid_option_raises(function, name, value):
    with pytest.raises(ValueError, match=f"^{name} must be"):
        function([[0, 0, 1, 1]], [0.5], **{"method": "gaussian", name: value})


def test_matrix_nms_rejects_more_than_max_boxes():
    boxes = np.broadcast_to(np.float32(1), (2**24 + 1, 4))
    with pytest.raises(ValueError, match="at most 16,777,216 rows"):
        ac.matrix_nms(boxes, boxes[:, 0], method="linear")


@pytest.mark.parametrize("function", [ac.soft_nms, ac.matrix_nms])
@pytest.mark.parametrize("score", [-2, 90])
def test_scores_that_are_not_probabilities_raise(function, score):
    with pytest.raises(ValueError, match=f"scores must be probabilities from 0 to 1, got {score}"):
        function([[0, 0, 1, 1]] * 3, [np.nan, 0.5, score], method="linear")
