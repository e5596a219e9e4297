import subprocess
import sys

import numpy as np
import pytest

from anchorcore import d2l
from tests.marks import not_on_jax


@pytest.fixture(scope="module")
def ref(reference):
    return reference("d2l")


def test_conversions_match_the_book(backend, ref):
    corners, centers = ref["book_boxes"], ref["book_center"]
    backend.assert_equal(d2l.box_corner_to_center(backend(corners)), centers)
    backend.assert_equal(d2l.box_center_to_corner(backend(centers)), corners)
    backend.assert_equal(d2l.box_corner_to_center(backend(corners[0])), centers[0])


def test_priors_match_the_book(backend, ref):
    data = backend.floats(np.zeros((2, 3, *ref["small_hw"])))
    priors = d2l.multibox_prior(data, ref["small_sizes"], ref["small_ratios"])
    backend.assert_close(priors, ref["small_out"])
    assert d2l.multibox_prior(data, 0.5, 2).shape == (1, 28, 4)


def test_the_two_million_priors_of_the_book(ref):
    data = np.empty(ref["prior_hw"], np.float32)
    priors = d2l.multibox_prior(data, ref["prior_sizes"], ref["prior_ratios"])
    assert priors.shape == tuple(ref["prior_shape"])
    sampled = priors.reshape(*data.shape, 5, 4)[tuple(ref["prior_pixels"].T)]
    np.testing.assert_allclose(sampled, ref["prior_out"], atol=1e-6)


@pytest.mark.parametrize("case", ["ex", "rand"])
@not_on_jax
def test_targets_match_the_book(backend, ref, case):
    anchors, labels = ref[f"{case}_anchors"], ref[f"{case}_labels"]
    for image, rows in enumerate(labels):
        objects = backend(rows[:, 1:])
        backend.assert_close(d2l.box_iou(backend(anchors), objects), ref[f"{case}_iou"][image])
        index = d2l.assign_anchor_to_bbox(objects, backend(anchors))
        backend.assert_equal(index, ref[f"{case}_assign"][image])
    offsets, mask, classes = d2l.multibox_target(backend(anchors[None]), backend(labels))
    backend.assert_close(offsets, ref[f"{case}_offset"], atol=1e-5)
    backend.assert_equal(mask, ref[f"{case}_mask"])
    backend.assert_equal(classes, ref[f"{case}_class"])
    dtypes = [backend.numpy(x).dtype for x in (offsets, mask, classes)]
    assert dtypes == ["float32", "float32", "int64"]


@not_on_jax
def test_the_threshold_is_used(backend, ref):
    objects, anchors = backend(ref["rand_labels"][0, :, 1:]), backend(ref["rand_anchors"])
    index = d2l.assign_anchor_to_bbox(objects, anchors, anchors.device, float(ref["rand_thr"]))
    backend.assert_equal(index, ref["rand_assign_thr"][0])


def test_offsets_match_the_book(backend, ref):
    anchors = backend(ref["pair_anchors"])
    offsets = d2l.offset_boxes(anchors, backend(ref["pair_boxes"]))
    backend.assert_close(offsets, ref["pair_offset"], atol=1e-5)
    backend.assert_close(d2l.offset_inverse(anchors, offsets), ref["pair_inverse"])


def test_eps_is_added_to_the_ratio():
    offsets = d2l.offset_boxes([0, 0, 4, 4], [2, 0, 2, 4], eps=0.5)
    np.testing.assert_allclose(offsets, [0, 0, 5 * np.log(0.5), 5 * np.log(1.5)])


def test_decoding_limits_only_extreme_sizes(backend):
    anchor, box = backend([0.0, 0, 1, 1]), [-499.5, -499.5, 500.5, 500.5]
    backend.assert_close(d2l.offset_inverse(anchor, d2l.offset_boxes(anchor, box)), box)
    assert np.isfinite(backend.numpy(d2l.offset_inverse(anchor, [0, 0, 1e4, 1e4]))).all()


@pytest.mark.parametrize("case", ["det", "rdet"])
@not_on_jax
def test_detection_matches_the_book(backend, ref, case):
    anchors, probs, offsets = (ref[f"{case}_{part}"] for part in ("anchors", "probs", "offsets"))
    overlap, least = ref[f"{case}_thr"]
    arguments = backend(probs), backend(offsets), backend(anchors[None])
    backend.assert_close(d2l.multibox_detection(*arguments, overlap, least), ref[f"{case}_out"])
    boxes = d2l.offset_inverse(backend(anchors), backend(offsets[0].reshape(-1, 4)))
    kept = d2l.nms(boxes, backend(probs[0, 1:].max(0)), overlap)
    backend.assert_equal(kept, ref[f"{case}_keep"])


@not_on_jax
def test_detection_puts_non_finite_rows_last(backend):
    probs, anchors = backend([[[0.1, 0.1], [np.nan, 0.6]]]), [[0, 0, 8, 8], [0, 0, 8, 9]]
    rows = d2l.multibox_detection(probs, backend.floats(np.zeros((1, 2, 4))), anchors)
    backend.assert_close(rows, [[[0, 0.6, 0, 0, 8, 9], [-1, np.nan, 0, 0, 8, 8]]])


def test_targets_and_detection_under_jit(ref):
    jax = pytest.importorskip("jax")
    _, _, classes = jax.jit(d2l.multibox_target)(ref["rand_anchors"], ref["rand_labels"])
    np.testing.assert_array_equal(classes, ref["rand_class"])
    arguments = [ref[f"det_{part}"] for part in ("probs", "offsets", "anchors")]
    rows = jax.jit(d2l.multibox_detection)(*arguments)
    np.testing.assert_allclose(rows, ref["det_out"], atol=1e-6)


def test_indices_past_float32_precision():
    anchors = np.zeros((2_042_040, 4), np.float32)
    anchors[[2_000_003, -1]] = [[0, 0, 10, 10], [20, 0, 30, 10]]
    objects = np.float32([*[[50, 50, 60, 60]] * 8, [0, 0, 3, 3], [20, 0, 23, 3]])
    index = d2l.assign_anchor_to_bbox(objects, anchors)
    assert np.flatnonzero(index >= 0).tolist() == [2_000_003, 2_042_039]
    assert index[index >= 0].tolist() == [8, 9]


@pytest.mark.parametrize(
    ("anchors", "objects", "expected"),
    [
        pytest.param([[0, 0, 1, 1], [2, 2, 3, 3]], [[8, 8, 9, 9]], [-1, -1], id="no overlap"),
        pytest.param([[0, 0, 1, 1]], [[5, 5, 6, 6], [0, 0, 1, 1]], [1], id="too few anchors"),
        pytest.param([[0, 0, 1, 1]], [], [-1], id="no objects"),
        pytest.param([0, 0, 1, 1], [0, 0, 1, 1], [0], id="single boxes"),
    ],
)
@not_on_jax
def test_assignments_that_the_book_gets_wrong(backend, anchors, objects, expected):
    index = d2l.assign_anchor_to_bbox(backend.floats(objects), backend.floats(anchors))
    backend.assert_equal(index, expected)


@not_on_jax
def test_padding_takes_no_anchor(backend):
    anchors = backend([[[0.0, 0, 10, 9], [0, 0, 10, 10]]])
    labels = backend([[[0.0, 0, 0, 10, 10], [-1, 0, 0, 0, 0]], [[-1, 0, 0, 10, 10]] * 2])
    listed = [backend([[0.0, 0, 0, 10, 10]]), backend.floats(np.zeros((0, 5)))]
    for given in labels, listed:
        offsets, mask, classes = d2l.multibox_target(anchors, given)
        backend.assert_equal(classes, [[1, 1], [0, 0]])
        backend.assert_equal(mask, [[1] * 8, [0] * 8])
        backend.assert_close(offsets, [[0, 5 / 9, 0, 0.5268, 0, 0, 0, 0], [0] * 8], atol=1e-4)


@not_on_jax
def test_no_objects_and_zero_areas_give_zeros(backend):
    points = backend([[1.0, 1, 1, 1], [5, 5, 5, 5]])
    backend.assert_equal(d2l.box_iou(points, points), np.zeros((2, 2)))
    backend.assert_equal(d2l.nms(points, [0.9, 0.8], 0.5), [0, 1])
    for labels in np.zeros((1, 0, 5)), [[[0, 0, 0, 9, 9]]]:
        for part in d2l.multibox_target(points, backend.floats(labels)):
            assert not backend.numpy(part).any()


def test_show_bboxes_draws_boxes_and_captions(backend, ref):
    pytest.importorskip("matplotlib")
    with d2l.plt.rc_context():
        d2l.set_figsize((2, 1))
        figure, axes = d2l.plt.subplots()
    d2l.plt.close(figure)
    assert figure.get_size_inches().tolist() == [2, 1]
    dog, cat = map(backend, ref["book_boxes"])
    d2l.show_bboxes(axes, backend(ref["book_boxes"]), ["$dog$"], "k")
    d2l.show_bboxes(axes, [dog, cat])
    d2l.show_bboxes(axes, dog, "alone")
    d2l.show_bboxes(axes, [])
    axes.add_patch(d2l.bbox_to_rect(cat, "red"))
    drawn = [patch.get_bbox().extents for patch in axes.patches]
    np.testing.assert_array_equal(drawn, np.tile(ref["book_boxes"], (3, 1)))
    assert [text.get_text() for text in axes.texts] == ["$dog$", "alone"]
    assert not axes.texts[0].get_parse_math()


def test_the_math_needs_no_matplotlib():
    code = "from anchorcore import d2l; assert 'matplotlib' not in sys.modules"
    command = [sys.executable, "-c", f"import sys; sys.path = {sys.path!r}; {code}"]
    assert subprocess.run(command).returncode == 0


def test_errors_use_the_names_of_the_book():
    anchors, probs = np.zeros((1, 3, 4)), np.zeros((1, 2, 3))
    for message, call in {
        "data must be an array": lambda: d2l.multibox_prior((561, 728), 0.5, 1),
        "sizes must be positive": lambda: d2l.multibox_prior(probs, [0], 1),
        "boxes2 must have shape": lambda: d2l.box_iou(anchors, probs),
        r"labels must have shape \(B, G, 5\)": lambda: d2l.multibox_target(anchors, anchors),
        "cls_probs must have": lambda: d2l.multibox_detection(probs.T, anchors, anchors),
        "offset_preds must have": lambda: d2l.multibox_detection(probs, probs, anchors),
        "nms_threshold must": lambda: d2l.multibox_detection(probs, anchors, anchors, 2),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
