"""Weighted boxes fusion, and merging across tiles."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import anchorcore as ac
from tests import naive, strategies
from tests.marks import not_on_jax

N = 260
BOXES, SCORES = strategies.boxes(N, broken=True), strategies.scores(N, broken=True)
LABELS = st.none() | strategies.generators.map(lambda rng: rng.choice([-3, 0, 2**60, 2**60 + 1], N))


def cluster_densely(boxes, weights, labels, threshold):
    """Return the members and the mean of each cluster."""
    members, means = [], np.empty((0, 4))
    for i in np.argsort(-weights, kind="stable"):
        if not (naive.finite(boxes[i]) and 0 < weights[i] < np.inf):
            continue
        overlaps = naive.iou(means.astype(boxes.dtype), boxes[i, None])[:, 0]
        if labels is not None:
            overlaps *= labels[[cluster[0] for cluster in members]] == labels[i]
        if (overlaps > threshold).any():
            cluster = members[best := overlaps.argmax()]
            cluster.append(i)
            means[best] = np.average(
                boxes[cluster].astype(np.float64), 0, weights[cluster].astype(float)
            )
        else:
            members.append([i])
            means = np.vstack([means, boxes[i]])
    return members, means


@pytest.mark.parametrize("score", ["avg", "max"])
def test_fusion_equals_reference(backend, reference, score):
    data = reference("suppress")
    boxes, scores, labels = (
        [backend(data[f"wbf_{name}"][data["wbf_model"] == model]) for model in range(3)]
        for name in ("boxes", "scores", "labels")
    )
    threshold, min_score = data["wbf_params"]
    options = {"weights": data["wbf_weights"], "score_threshold": min_score, "score": score}
    fused = ac.fuse_boxes(boxes, scores, threshold, labels=labels, **options)
    expected = data[f"wbf_{score}"]
    backend.assert_close(fused.boxes, expected[:, :4])
    backend.assert_close(fused.scores, expected[:, 4])
    backend.assert_equal(fused.labels, expected[:, 5])
    assert backend.numpy(fused.boxes).dtype == backend.numpy(fused.scores).dtype == np.float32


@not_on_jax
@settings(max_examples=12)
@given(BOXES, SCORES, LABELS, strategies.thresholds)
def test_fusion_equals_dense_rule(backend, boxes, scores, labels, threshold):
    def split_models(x):
        return None if x is None else [backend(part) for part in np.split(x, [100, 100])]

    fused = ac.fuse_boxes(
        split_models(boxes),
        split_models(scores),
        threshold,
        labels=split_models(labels),
        weights=[2, 4, 1],
    )
    weights = scores * np.where(np.arange(N) < 100, 2, 1).astype(np.float32)
    members, means = cluster_densely(boxes, weights, labels, threshold)
    group, seed_indices = backend.numpy(fused.group), [cluster[0] for cluster in members]
    positions = group[seed_indices]
    assert sorted(positions) == list(range(fused.boxes.shape[0]))
    expected = np.full(N, -1)
    for position, cluster in zip(positions, members, strict=True):
        expected[cluster] = position
    np.testing.assert_array_equal(group, expected)
    np.testing.assert_allclose(backend.numpy(fused.boxes)[positions], means, atol=1e-4)
    fused_scores = backend.numpy(fused.scores)[positions]
    expected_scores = [weights[cluster].mean() * min(len(cluster), 3) / 7 for cluster in members]
    np.testing.assert_allclose(fused_scores, expected_scores, rtol=1e-5)
    assert (positions[np.lexsort((seed_indices, -fused_scores))] == np.arange(len(positions))).all()
    if labels is None:
        assert fused.labels is None
    else:
        np.testing.assert_array_equal(backend.numpy(fused.labels)[positions], labels[seed_indices])


def test_engines_agree_when_means_move_between_tree_nodes():
    pytest.importorskip("numba")
    rng = np.random.default_rng(0)
    boxes = strategies.random_boxes(rng, 2, 2200, extent=400, largest=12)
    scores, results = rng.random((2, 2200), np.float32), []
    for engine in ("array", "numba"):
        with ac.engine(engine):
            results.append(ac.fuse_boxes(boxes, scores, 0.0))
    for first, second in zip(*results, strict=True):
        np.testing.assert_array_equal(first, second)


@not_on_jax
def test_model_without_boxes_lowers_average(backend):
    box = [[-5, 0, 2000, 0.1]]
    fused = ac.fuse_boxes([backend.floats(box), [], box], [[0.9], [], [0.6]], labels=[[7], [], [7]])
    backend.assert_equal(fused.boxes, np.float32(box))
    backend.assert_close(fused.scores, [0.5])
    backend.assert_equal(fused.labels, [7])


@not_on_jax
def test_no_boxes_give_empty_result(backend):
    boxes, scores = backend.floats(np.empty((0, 4))), backend.floats([])
    labels = backend([], np.int64)
    fused = ac.fuse_boxes([boxes], [scores], labels=[labels])
    for result in (fused, ac.merge_boxes(boxes, scores, labels=labels)):
        assert [backend.numpy(x).shape for x in result] == [(0, 4), (0,), (0,), (0,)]


@not_on_jax
def test_scores_at_threshold_are_left_out(backend):
    boxes, scores = backend.floats([[0, 0, 1, 1]]), backend.floats([0.5])
    fused = ac.fuse_boxes([boxes], [scores], score_threshold=0.5)
    for result in (fused, ac.merge_boxes(boxes, scores, score_threshold=0.5)):
        backend.assert_equal(result.boxes, np.empty((0, 4)))
        backend.assert_equal(result.group, [-1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"boxes": []}, "boxes must have one entry per model, at least 1"),
        ({"boxes": np.ones((1, 4)), "scores": np.ones(1)}, r"one model's boxes, must have shape"),
        ({"scores": [[0.5], [0.5]]}, "scores must have one entry per model, 1 as in boxes, got 2"),
        ({"scores": [[0.5, 0.5]]}, r"scores\[0\] must have shape \(1,\)"),
        ({"labels": [[1, 2]]}, r"labels\[0\] must have shape \(1,\)"),
        ({"scores": [[90]]}, r"scores\[0\] must be probabilities from 0 to 1, got 90"),
        ({"score_threshold": 25}, "score_threshold must be from 0 to 1, got 25"),
        ({"weights": [1, 2]}, "weights must have one entry per model"),
        ({"weights": [0]}, "weights must be positive"),
        ({"weights": 2}, "weights must be a list"),
        ({"score": "mean"}, "score must be one of 'avg', 'max'"),
    ],
)
def test_invalid_fusion_argument_raises(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ac.fuse_boxes(**{"boxes": [[[0, 0, 1, 1]]], "scores": [[0.5]], **change})


def test_merging_restores_cut_object(backend):
    # One object as two tiles see it, another label inside it, a line, and a box of low score.
    boxes = [[90, 10, 120, 30], [80, 11, 100, 31], [95, 15, 99, 19], [5, 5, 5, 9], [85, 9, 99, 30]]
    scores, labels = backend.floats([0.9, 0.6, 0.7, 0.5, 0.1]), backend([4, 4, 2, 4, 4])
    merged = ac.merge_boxes(backend.floats(boxes), scores, 0.4, labels=labels, score_threshold=0.2)
    backend.assert_equal(merged.boxes, [[80, 10, 120, 31], boxes[2], boxes[3]])
    backend.assert_close(merged.scores, [0.9, 0.7, 0.5])
    backend.assert_equal(merged.labels, [4, 2, 4])
    backend.assert_equal(merged.group, [0, 0, 1, 2, -1])


@not_on_jax
def test_merging_equals_dense_rule(backend):
    @given(BOXES, SCORES, LABELS, strategies.thresholds, st.sampled_from(["ios", "iou", "diou"]))
    def check(boxes, scores, labels, threshold, kind):
        options = {"kind": kind, "labels": None if labels is None else backend(labels)}
        merged = ac.merge_boxes(backend(boxes), backend(scores), threshold, **options)
        joins = ac.iou(boxes, boxes, kind=kind) > np.float32(threshold)
        joins &= True if labels is None else labels[:, None] == labels
        pending, group = naive.finite(boxes) & np.isfinite(scores), np.full(N, -1)
        kept, hulls = [], []
        for i in np.argsort(-scores, kind="stable"):
            if pending[i]:
                cluster = pending & (joins[i] | (np.arange(N) == i))
                group[cluster], pending[cluster] = len(kept), False
                kept.append(i)
                hulls.append([*boxes[cluster, :2].min(0), *boxes[cluster, 2:].max(0)])
        backend.assert_equal(merged.group, group)
        backend.assert_equal(merged.boxes, hulls)
        backend.assert_equal(merged.scores, scores[kept])

    check()
