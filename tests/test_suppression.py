import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import anchorcore as ac
from tests import naive, strategies
from tests.marks import not_on_jax


def create_disjoint_boxes(count):
    low = np.stack(np.divmod(np.arange(count), 200), axis=1) * 10
    return np.concatenate([low, low + 9], axis=1, dtype=np.float32)


@pytest.mark.parametrize("case", range(3))
def test_nms_equals_torchvision(backend, reference, case):
    ref = reference("suppress")
    arguments = backend(ref["boxes"]), backend(ref["scores"]), ref["nms_thr"][case]
    backend.assert_equal(ac.nms(*arguments), ref[f"nms_keep{case}"])
    by_class = ac.nms(*arguments, labels=backend(ref["labels"]))
    backend.assert_equal(by_class, ref[f"batched_keep{case}"])


@not_on_jax
def test_ties_equal_torchvision(backend, reference):
    ref = reference("suppress")
    kept = ac.nms(backend(ref["tie_boxes"]), backend(ref["tie_scores"]), 0.5)
    backend.assert_equal(kept, ref["tie_keep"])


@pytest.mark.parametrize("count", [12, 400])
@not_on_jax
@given(data=st.data(), threshold=strategies.thresholds, rng=strategies.generators)
def test_nms_equals_dense_rule(backend, count, data, threshold, rng):
    boxes = data.draw(strategies.boxes(count, broken=True))
    scores = data.draw(strategies.scores(count, broken=True)) - 0.5
    arguments = backend(boxes), backend(scores), threshold
    expected = naive.nms(boxes, scores, threshold)
    backend.assert_equal(ac.nms(*arguments), expected)
    backend.assert_equal(ac.nms(*arguments, max_output=5), expected[:5])
    backend.assert_equal(ac.nms(*arguments, score_threshold=0), expected[scores[expected] > 0])
    labels = rng.choice([-1, 0, 7, 2**40], count)
    by_class = ac.nms(*arguments, labels=backend(labels))
    backend.assert_equal(by_class, naive.nms(boxes, scores, threshold, labels))


@pytest.mark.parametrize(
    ("boxes", "options", "expected"),
    [
        pytest.param([[0, 0, 10, 10], [1, 0, 11, 10], [2, 0, 12, 10]], {}, [0], id="tied scores"),
        pytest.param([[0, 0, 10, 10], [0, 0, 10, 5]], {}, [0, 1], id="at the threshold"),
        pytest.param([[5, 5, 5, 5], [50, 50, 50, 50]], {}, [0, 1], id="points"),
        pytest.param([[-90, -90, 10, 10]] * 2, {"labels": [0, 1]}, [0, 1], id="negative"),
        pytest.param(
            [[0, 0, 10, 10], [-11, -11, -1, -1]], {"labels": [0, 1]}, [0, 1], id="shifted"
        ),
        pytest.param([[200, 200, 220, 220], [225, 200, 245, 220]], {}, [0, 1], id="corners"),
        pytest.param([[0, 0, 9, 9], [3, 0, 11, 9], [5, 0, 13, 9]], {}, [0, 2], id="a chain"),
        pytest.param(
            [[0, 0, 10, 10], [1, 0, 11, 10], [0, 1, 10, 11], [50, 50, 60, 60]],
            {"max_output": 2},
            [0, 3],
            id="max_output applies after suppression",
        ),
        pytest.param([[0, 0, 1, 1]], {"max_output": 0}, [], id="max_output of zero"),
        pytest.param([], {}, [], id="no boxes"),
    ],
)
@not_on_jax
def test_nms_handles_edge_case(backend, boxes, options, expected):
    kept = ac.nms(backend.floats(boxes), [0.5] * len(boxes), 0.5, **options)
    backend.assert_equal(kept, expected)
    assert backend.numpy(kept).dtype == np.int64


@not_on_jax
def test_nms_keeps_index_order_of_many_ties(backend):
    kept = ac.nms(backend(create_disjoint_boxes(1200)), [0.5] * 1200, 0.5, labels=[3] * 1200)
    backend.assert_equal(kept, np.arange(1200))


@pytest.fixture
def sparse_backend(backend):
    """Leave out the engines that compare all pairs, which is slow without a GPU."""
    if backend.library in ("strict", "jax") or backend.engine == "portable":
        pytest.skip("too many pairs to compare densely on a CPU")
    return backend


def test_nms_has_no_implicit_output_limit(sparse_backend):
    scores = np.linspace(0, 1, 40_000, dtype=np.float32)
    kept = ac.nms(sparse_backend(create_disjoint_boxes(40_000)), sparse_backend(scores), 0.5)
    sparse_backend.assert_equal(kept, np.arange(40_000)[::-1])


@not_on_jax
def test_float64_scores_are_not_rounded_to_a_tie(backend):
    scores = backend([0.5, 0.5 + 1e-12], np.float64)
    backend.assert_equal(ac.nms(backend.floats([[0, 0, 9, 9]] * 2), scores, 0.5), [1])


@pytest.mark.parametrize(("name", "images"), [("coco_yolo_fastestv2", 6), ("faces_ultraface", 3)])
def test_real_candidates_equal_torchvision(sparse_backend, data, name, images):
    stored = np.load(data / "nms" / f"{name}.npz")
    for i in range(images):
        labels = sparse_backend(stored[f"labels_{i}"]) if f"labels_{i}" in stored else None
        kept = ac.nms(
            sparse_backend(stored[f"boxes_{i}"]),
            sparse_backend(stored[f"scores_{i}"]),
            0.5,
            labels=labels,
        )
        sparse_backend.assert_equal(kept, stored[f"keep_{i}"])


def compute_width_difference(xp, box, kept):
    return (box[2] - box[0]) - (kept[2] - kept[0])


@pytest.mark.parametrize("kind", ["diou", "ios", compute_width_difference])
@not_on_jax
@settings(max_examples=6)
@given(
    strategies.boxes(260, broken=True, dtype=np.float64),
    strategies.scores(260, broken=True, dtype=np.float64),
    st.sampled_from([None, np.arange(260) % 3 + 2**60]),
    strategies.thresholds,
)
def test_nms_with_another_overlap_equals_dense_rule(
    backend, kind, boxes, scores, labels, threshold
):
    options = {"kind": kind, "labels": None if labels is None else backend(labels)}
    kept = ac.nms(backend(boxes), backend(scores), threshold, **options)
    expected = naive.nms(boxes, scores, threshold, labels, lambda a, b: ac.iou(a, b, kind=kind))
    backend.assert_equal(kept, expected)


def test_diou_nms_keeps_box_with_distant_center():
    boxes = [[0, 0, 10, 10], [3, 0, 13, 10]]  # IoU 7/13 = 0.538, less 9/269 = 0.505
    assert ac.nms(boxes, [0.9, 0.8], 0.52).tolist() == [0]
    assert ac.nms(boxes, [0.9, 0.8], 0.52, kind="diou").tolist() == [0, 1]
    assert ac.nms(boxes, [0.9, 0.8], 0.5, kind="diou").tolist() == [0]


def test_unknown_kind_raises():
    with pytest.raises(ValueError, match="kind must be one of 'iou', 'diou', 'ios'"):
        ac.nms([[0, 0, 1, 1]], [0.9], 0.5, kind="giou")


@not_on_jax
def test_nms_follows_changed_constant_of_formula(backend):
    boxes, options = backend.floats([[0, 0, 4, 3], [1, 0, 5, 3]]), {"power": 1}

    def raise_iou(xp, box, kept):
        return ac.formulas.iou(xp, box, kept) ** options["power"]

    backend.assert_equal(ac.nms(boxes, [0.9, 0.8], 0.5, kind=raise_iou), [0])
    options["power"] = 3
    backend.assert_equal(ac.nms(boxes, [0.9, 0.8], 0.5, kind=raise_iou), [0, 1])


@pytest.mark.parametrize("function", [ac.nms, ac.merge_boxes])
def test_percent_threshold_for_probabilities_raises(function):
    with pytest.raises(ValueError, match=r"score_threshold must be at most 1.*got 25"):
        function([[0, 0, 1, 1]], [0.9], 0.5, score_threshold=25)


def test_percent_threshold_applies_to_percent_scores():
    assert ac.nms([[0, 0, 1, 1], [5, 5, 6, 6]], [20, 90], 0.5, score_threshold=25).tolist() == [1]
