import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import anchorcore as ac
from tests import naive, strategies
from tests.marks import not_on_jax


def detect_densely(
    boxes, scores, score_threshold, iou_threshold, max_candidates, multi_label, agnostic
):
    """Return the rows and labels of one image's detections."""
    if multi_label:
        index, labels = np.indices(scores.shape).reshape(2, -1)
    else:
        index, labels = np.arange(len(scores)), scores.argmax(1)
    values = scores[index, labels]
    threshold = np.broadcast_to(np.float32(score_threshold), scores.shape[1])[labels]
    order = np.flatnonzero(naive.finite(boxes)[index] & np.isfinite(values) & (values > threshold))
    order = order[np.argsort(-values[order], kind="stable")][:max_candidates]
    index, labels = index[order], labels[order]
    kept = naive.nms(boxes[index], values[order], iou_threshold, None if agnostic else labels)
    return index[kept], labels[kept]


@pytest.mark.parametrize("multi_label", [False, True])
@not_on_jax
@given(
    boxes=strategies.boxes(2, 40, broken=True),
    scores=strategies.scores(2, 40, 3, broken=True),
    threshold=strategies.thresholds | st.lists(strategies.thresholds, min_size=3, max_size=3),
    overlap=strategies.thresholds,
    limit=st.sampled_from([None, 15]),
    agnostic=st.booleans(),
)
def test_detect_equals_dense_rule(
    backend, multi_label, boxes, scores, threshold, overlap, limit, agnostic
):
    found = ac.detect(
        backend(boxes),
        backend(scores),
        score_threshold=threshold,
        iou_threshold=overlap,
        max_detections=20,
        max_candidates=limit,
        multi_label=multi_label,
        class_agnostic=agnostic,
    )
    for image_boxes, image_scores, image in zip(boxes, scores, found, strict=True):
        expected = detect_densely(
            image_boxes, image_scores, threshold, overlap, limit, multi_label, agnostic
        )
        index, labels = (x[:20] for x in expected)
        backend.assert_equal(image.index, index)
        backend.assert_equal(image.labels, labels)
        backend.assert_equal(image.boxes, image_boxes[index])
        backend.assert_equal(image.scores, image_scores[index, labels])


@pytest.mark.parametrize("mode", ["single", "multi", "agnostic"])
def test_detect_equals_ultralytics(backend, reference, mode):
    if backend.library == "jax" and mode != "single":
        pytest.skip("JAX would compile every operation anew for these shapes")
    ref = reference("suppress")
    rows, (threshold, overlap, limit) = ref["ul_pred"].transpose(0, 2, 1), ref["ul_params"]
    found = ac.detect(
        ac.convert(backend(rows[..., :4]), "cxcywh", "xyxy"),
        backend(rows[..., 4:]),
        score_threshold=threshold,
        iou_threshold=overlap,
        max_detections=int(limit),
        multi_label=mode == "multi",
        class_agnostic=mode == "agnostic",
    )
    backend.assert_equal(found.count, ref[f"ul_{mode}_count"])
    valid = backend.numpy(found.valid)
    parts = [backend.numpy(x)[valid] for x in (found.boxes, found.scores, found.labels)]
    np.testing.assert_allclose(np.column_stack(parts), ref[f"ul_{mode}"], atol=1e-4)


@not_on_jax
def test_detect_pads_each_image(backend):
    found = ac.detect(
        backend([[[1.0, 2, 3, 4]]] * 2), [[[0.1, 0.5]], [[0.25, 0]]], max_detections=2
    )
    backend.assert_equal(found.boxes, [[[1, 2, 3, 4], [0] * 4], [[0] * 4] * 2])
    backend.assert_equal(found.scores, [[0.5, 0], [0, 0]])
    backend.assert_equal(found.labels, [[1, -1], [-1, -1]])
    backend.assert_equal(found.index, [[0, -1], [-1, -1]])
    backend.assert_equal(found.valid, [[True, False], [False, False]])
    assert (len(found), len(found[0]), len(found[-1])) == (2, 1, 0)


def test_invalid_image_index_raises():
    found = ac.detect([[[1, 2, 3, 4]]], [[[0.5]]])
    with pytest.raises(IndexError):
        found[1]
    with pytest.raises(TypeError, match="one image's detections"):
        found[0][0]


@pytest.mark.parametrize(("images", "rows"), [(2, 0), (0, 5)])
@not_on_jax
def test_detect_accepts_empty_input(backend, images, rows):
    found = ac.detect(*(backend.floats(np.ones((images, rows, k))) for k in (4, 3)))
    backend.assert_equal(found.boxes, np.zeros((images, 300, 4)))
    backend.assert_equal(found.count, [0] * images)


@not_on_jax
def test_detect_reproduces_real_face_detector(backend, data):
    head = np.load(data / "heads" / "ultraface_ssd_320.npz")
    size, grids = head["input_wh"][::-1].tolist(), head["feature_wh"][:, ::-1]
    anchors = ac.anchors.pyramid(
        size,
        sizes=np.split(head["anchor_sizes"], head["anchors_per_level"].cumsum()[:-1]),
        ratios=[1],
        strides=size / grids,
        offset=0.5,
        convention="mmdet",
    )
    # This detector limits its anchors' widths and heights to the input's.
    priors = ac.normalize(ac.convert(anchors.boxes, "xyxy", "cxcywh"), size).clip(0, 1)
    np.testing.assert_allclose(priors, head["priors"], atol=1e-6)

    coder = ac.coders.Delta(stds=head["variances"].repeat(2))
    boxes = coder.decode(
        backend(head["loc"]), anchors=ac.convert(backend(priors), "cxcywh", "xyxy")
    )
    found = ac.detect(
        boxes,
        backend(1 / (1 + np.exp(-np.diff(head["logits"])))),
        score_threshold=head["score_threshold"].item(),
        iou_threshold=head["iou_threshold"].item(),
    )
    backend.assert_equal(found.count, [48, 4, 63, 82])
    in_images, valid = ac.denormalize(found.boxes, head["image_wh"][:, ::-1].tolist()), found.valid
    for actual, name in (in_images, "det_boxes"), (found.scores, "det_scores"):
        np.testing.assert_allclose(
            backend.numpy(actual)[backend.numpy(valid)], head[name], atol=1e-3
        )


@not_on_jax
@pytest.mark.parametrize("unusable", [0, 1])
def test_nan_threshold_removes_only_its_class(backend, unusable):
    boxes, scores = backend.floats([[[0, 0, 4, 3], [9, 9, 12, 12]]]), backend.floats([np.eye(2)])
    thresholds = [np.nan if label == unusable else 0.5 for label in range(2)]
    found = ac.detect(boxes, scores, score_threshold=thresholds, max_detections=2)
    backend.assert_equal(found.labels, [[1 - unusable, -1]])


@not_on_jax
def test_class_thresholds_accept_empty_batch(backend):
    boxes, scores = backend.floats(np.ones((0, 3, 4))), backend.floats(np.ones((0, 3, 2)))
    assert ac.detect(boxes, scores, score_threshold=[0.5, 0.5]).boxes.shape == (0, 300, 4)


@not_on_jax
@pytest.mark.parametrize("multi_label", [False, True])
def test_detect_uses_box_of_each_class(backend, multi_label):
    first, second = [0, 0, 10, 10], [50, 50, 60, 60]
    boxes = backend.floats([[[first, second], [first, first], [second, first]]])
    scores = backend.floats([[[0.9, 0.8], [0.7, 0.1], [0.3, 0.6]]])
    found = ac.detect(boxes, scores, multi_label=multi_label)[0]
    expected = [first, second, first, second] if multi_label else [first, first]
    backend.assert_equal(found.boxes, expected)
    backend.assert_equal(found.index, [0, 0, 2, 2] if multi_label else [0, 2])
    backend.assert_equal(found.labels, [0, 1, 1, 0] if multi_label else [0, 1])


@not_on_jax
def test_boxes_below_min_size_suppress_nothing(backend):
    boxes = backend.floats([[[0, 0, 10, 1.9], [0, 0, 10, 2], [20, 0, 21, 9]]])
    found = ac.detect(boxes, backend.floats([[[0.9], [0.8], [0.7]]]), min_size=2, max_candidates=1)
    backend.assert_equal(found[0].index, [1])
    backend.assert_equal(found[0].boxes, [[0, 0, 10, 2]])


@pytest.mark.parametrize("function", [ac.detect, lambda *x: ac.select_top_k(*x, count=1)])
def test_class_boxes_must_match_class_count(function):
    with pytest.raises(ValueError, match=r"boxes must have shape \(1, 2, 3, 4\)"):
        function(np.ones((1, 2, 4, 4)), np.ones((1, 2, 3)))


@pytest.mark.parametrize("threshold", [25, 25.0, [0.5, 25], np.float32([25, 25])])
def test_percent_threshold_for_probabilities_raises(threshold):
    for detect, width in (ac.detect, 4), (ac.rotated.detect, 5):
        with pytest.raises(ValueError, match=r"score_threshold must be at most 1.*got 25"):
            detect(np.ones((1, 1, width)), [[[0.9, 0.1]]], score_threshold=threshold)


def test_threshold_above_one_applies_to_logits():
    found = ac.detect([[[0, 0, 1, 1], [5, 5, 6, 6]]], [[[1.5], [2.5]]], score_threshold=2)
    assert found[0].index.tolist() == [1]


def test_quantized_scores_with_probability_threshold_raise():
    with pytest.raises(ValueError, match="got dtype uint8: dequantize"):
        ac.detect(np.ones((1, 1, 4)), np.uint8([[[200]]]))


@not_on_jax
@given(strategies.boxes(2, 40), strategies.scores(2, 40, 5), st.sampled_from([0, 7, 200]))
def test_select_top_k_equals_stable_sort(backend, boxes, scores, count):
    logits = scores * 8 - 6
    found = ac.select_top_k(backend(boxes), backend(logits), count=count)
    order = np.argsort(-logits.reshape(2, -1), kind="stable")[:, :count]
    backend.assert_equal(found.index, order // 5)
    backend.assert_equal(found.labels, order % 5)
    backend.assert_equal(found.scores, np.take_along_axis(logits.reshape(2, -1), order, 1))
    backend.assert_equal(found.boxes, np.take_along_axis(boxes, order[..., None] // 5, 1))


def test_select_top_k_replaces_non_finite_pairs_by_padding(backend):
    boxes = backend.floats([[[1, 2, 3, 4, 0.5], [np.nan, 0, 1, 1, 0]]])
    found = ac.select_top_k(boxes, backend.floats([[[np.nan, 0.5], [0.9, 0.8]]]), count=2)
    backend.assert_equal(found.boxes, [[[1, 2, 3, 4, 0.5], [0] * 5]])
    backend.assert_equal(found.scores, [[0.5, 0]])
    backend.assert_equal(found.labels, [[1, -1]])
