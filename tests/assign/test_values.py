"""Crowds, padding and wrong values, in every assigner."""

import time

import numpy as np
import pytest

import anchorcore as ac
from tests.assign.test_point_assigners import BOXES, GRID, LABELS, PRED, PROBS, SIZE
from tests.backends import KERNEL_BACKENDS
from tests.marks import not_on_jax

YOLO_ANCHORS = ac.yolo.AnchorSet([[12, 12], [40, 30]], strides=[8, 16])
WITH_PREDICTIONS = ["task_aligned", "simota", "rotated.task_aligned"]
WITH_MATCH = [
    "max_iou",
    "greedy",
    "fcos",
    "atss",
    *WITH_PREDICTIONS,
    "rotated.max_iou",
    "yolo.assign_mmdet",
]
ASSIGNERS = [*WITH_MATCH, "yolo.assign_v3", "yolo.assign_v5"]


def run_assigner(name, convert=np.asarray, **changes):
    arrays = {"boxes": BOXES, "labels": LABELS, "pred": PRED, "probs": PROBS} | changes
    module, _, function = name.rpartition(".")
    if module == "rotated":
        arrays |= {
            x: ac.rotated.from_xyxy(arrays[x]) for x in ("boxes", "pred", "ignore") if x in arrays
        }
    options = {key: convert(np.asarray(x)) for key, x in arrays.items()}
    boxes, *predictions = (options.pop(key) for key in ("boxes", "labels", "pred", "probs"))
    assign, grid = getattr(getattr(ac, module or "assign"), function), GRID.to(boxes)
    if module == "yolo":
        return assign(YOLO_ANCHORS, boxes, image_size=SIZE, **options)
    grid = ac.rotated.anchors(grid, [0]) if name == "rotated.max_iou" else grid
    return assign(grid, boxes, *predictions * (name in WITH_PREDICTIONS), **options)


def change_second_image(x, value):
    return np.stack([x[0], np.broadcast_to(value, x[1].shape)])


#: For each mistake in the second image: the arguments, the error, and the assigners that see it.
MISTAKES = {
    "normalized": (
        {"boxes": change_second_image(BOXES, BOXES[1] / 96)},
        "boxes must be in the unit",
        ASSIGNERS,
    ),
    "indices": ({"valid": [[1, 1], [0, 2]]}, "valid must be a mask .* got 2", ASSIGNERS),
    "labels": (
        {"labels": [[1, 2], [3, 0]]},
        "labels must be from 0 to 2 .* got 3",
        WITH_PREDICTIONS,
    ),
    "low logits": (
        {"probs": change_second_image(PROBS, -4.5)},
        "pred_probs .* got -4.5",
        WITH_PREDICTIONS,
    ),
    "high logits": (
        {"probs": change_second_image(PROBS, 2.0)},
        "pred_probs .* got 2",
        WITH_PREDICTIONS,
    ),
}
CASES = [(mistake, name) for mistake, (*_, names) in MISTAKES.items() for name in names]


@pytest.fixture
def unreadable(monkeypatch):
    """Take the code path of GPUs and tracers."""
    for module in ("validation", "match", "greedy_assigner", "simota_assigner"):
        monkeypatch.setattr(f"anchorcore.assign.{module}.can_read_values", lambda _: False)


@pytest.mark.parametrize("name", ASSIGNERS)
def test_crowd_region_replaces_only_negatives(name):
    plain, match = run_assigner(name), run_assigner(name, ignore=[[-500.0, -500, 500, 500]])
    assert plain.counts.astype(bool).tolist() == [[True, True], [True, False]]
    np.testing.assert_array_equal(match.index, plain.index)
    np.testing.assert_array_equal(match.ignored, ~plain.positive)


@pytest.mark.parametrize(("mistake", "name"), CASES)
def test_wrong_value_raises(mistake, name):
    changes, message, _ = MISTAKES[mistake]
    with pytest.raises(ValueError, match=message):
        run_assigner(name, **changes)


@pytest.mark.usefixtures("unreadable")
@pytest.mark.parametrize(("mistake", "name"), CASES)
def test_unreadable_wrong_value_marks_its_image(mistake, name):
    match = run_assigner(name, **MISTAKES[mistake][0])
    if name not in WITH_MATCH:
        with pytest.raises(ValueError, match="not in image 1"):
            match.targets(LABELS)
        return
    boxes = ac.rotated.from_xyxy(BOXES) if "rotated" in name else BOXES
    targets = match.targets(boxes, LABELS, coder=None, background=-1)
    for values in (match.quality, targets.boxes, match.soft_targets(LABELS, num_classes=3)):
        assert np.isfinite(values[0]).all()
        assert np.isnan(values[1]).all()
    assert match.index.max() < 2


@pytest.mark.parametrize("backend", KERNEL_BACKENDS, ids=str, indirect=True)
def test_gpu_kernels_mark_the_image_with_logits(backend):
    match = run_assigner("task_aligned", backend, **MISTAKES["low logits"][0])
    expected = change_second_image(run_assigner("task_aligned").quality, np.nan)
    backend.assert_close(match.quality, expected)


@pytest.mark.slow
@pytest.mark.parametrize("backend", KERNEL_BACKENDS, ids=str, indirect=True)
@pytest.mark.parametrize("name", ["greedy", "fcos", "atss", "simota", "yolo.assign_mmdet"])
def test_replayed_gpu_kernels_read_the_new_objects(backend, name):
    for boxes in (BOXES, BOXES[::-1, ::-1] + 2):
        match, expected = (run_assigner(name, x, boxes=boxes) for x in (backend, np.asarray))
        backend.assert_equal(match.index, expected.index)
        backend.assert_close(match.quality, expected.quality)


def test_plain_point_in_rotated_crowd_is_ignored():
    boxes, crowd = [[50, 50, 4, 4, 0]], [[8, 8, 16, 4, np.pi / 4]]
    match = ac.rotated.task_aligned(
        [[12, 12], [12, 4]], boxes, [0], boxes * 2, [[1], [1]], kind="iou", ignore=crowd
    )
    assert match.ignored.tolist() == [True, False]


@pytest.mark.parametrize("name", WITH_PREDICTIONS)
def test_labels_of_padding_are_not_checked(name):
    match = run_assigner(name, labels=[[2, 7], [1, 7]], valid=[[1.0, 0], [1, 1]])
    assert match.counts.astype(bool).tolist() == [[True, False], [True, False]]


def test_one_subpixel_object_among_others_is_not_a_mistake():
    assert ac.assign.max_iou(GRID, [[0, 0, 1, 1], [9, 9, 30, 30]]).counts.all()


def test_normalized_objects_with_plain_points_raise():
    with pytest.raises(ValueError, match="boxes must be in the unit"):
        ac.assign.task_aligned(GRID.centers, BOXES / 96, LABELS, PRED, PROBS)


def test_multibox_target_rejects_labels_in_pixels():
    anchors = ac.d2l.multibox_prior(np.empty((8, 8)), [0.75], [1, 2])
    with pytest.raises(ValueError, match=r"labels must be in the unit .* is 50"):
        ac.d2l.multibox_target(anchors, [[[0, 9, 7, 50, 41]]])


def test_pixel_objects_with_normalized_anchors_raise():
    with pytest.raises(ValueError, match="boxes must be in the unit"):
        ac.assign.max_iou(ac.anchors.points(1, [0.25]), BOXES)


@pytest.mark.parametrize("name", WITH_PREDICTIONS)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_predicted_box_has_nan_quality(name, value):
    pred, is_wrong = PRED.copy(), run_assigner(name).positive
    is_wrong[:, -1] = True
    pred[is_wrong, 2] = value
    match = run_assigner(name, pred=pred)
    np.testing.assert_array_equal(np.isnan(match.quality), is_wrong)
    assert not match.positive[is_wrong].any()


def test_label_equal_to_background_raises():
    match = ac.assign.max_iou(GRID, BOXES)
    with pytest.raises(ValueError, match=r"background must differ .* got 0"):
        match.targets(BOXES, LABELS, coder=None, background=0)


def test_padding_may_have_the_background_label():
    match = ac.assign.max_iou(GRID, BOXES, valid=LABELS > 0)
    assert set(match.targets(BOXES, LABELS, coder=None, background=0).labels.flat) == {0, 1, 2}


def test_label_beyond_soft_targets_raises():
    with pytest.raises(ValueError, match="labels must be below num_classes, 2, got 2"):
        ac.assign.max_iou(GRID, BOXES).soft_targets(LABELS, num_classes=2)


@pytest.mark.usefixtures("unreadable")
def test_unreadable_wrong_labels_give_nan_targets():
    match = ac.assign.max_iou(GRID, BOXES[0])
    targets = match.targets(BOXES[0], LABELS[0], coder=None, background=0)
    np.testing.assert_array_equal(np.isnan(targets.boxes).all(-1), match.index == 1)
    soft = match.soft_targets(LABELS[0], num_classes=2)
    np.testing.assert_array_equal(np.isnan(soft).all(-1), match.index == 0)


def test_targets_call_an_overridden_encode():
    class DoubledDelta(ac.coders.Delta):
        def encode(self, boxes, *, anchors):
            return 2 * super().encode(boxes, anchors=anchors)

    match, coders = ac.assign.max_iou(GRID, BOXES), (DoubledDelta, ac.coders.Delta)
    doubled, plain = (
        match.targets(BOXES, LABELS, coder=coder(weights=(1, 1, 1, 1)), background=-1)
        for coder in coders
    )
    np.testing.assert_array_equal(doubled.boxes, 2 * plain.boxes)


@not_on_jax
@pytest.mark.parametrize("assign", [ac.assign.max_iou, ac.assign.greedy])
def test_padded_proposals_are_ignored(backend, assign):
    proposals = [[[0.0, 0, 9, 9], [20, 0, 30, 9], [np.nan] * 4], [[20.0, 0, 30, 9]]]
    match = assign([backend(x) for x in proposals], backend([[[0.0, 0, 9, 9]]] * 2))
    backend.assert_equal(match.index, [[0, -1, -1], [-1, -1, -1]])
    backend.assert_equal(match.ignored, [[False, False, True], [False, True, True]])
    backend.assert_equal(match.quality, [[1, 0, 0], [0, 0, 0]])


@pytest.mark.parametrize("engine", ["array", "numba"])
def test_greedy_pairs_600_identical_objects_quickly(engine):
    pytest.importorskip("numba")
    anchors = ac.anchors.retinanet(320, convention="mmdet")
    boxes = np.tile(np.float32([100, 100, 180, 180]), (600, 1))
    with ac.engine(engine):
        ac.assign.greedy(anchors, boxes[:3])
        start = time.process_time()
        match = ac.assign.greedy(anchors, boxes, positive=1)
    assert time.process_time() - start < 2
    assert match.counts.tolist() == [1] * 600


def test_unit_error_names_boxes_when_scores_are_logits():
    with pytest.raises(ValueError, match="boxes must be in the unit"):
        ac.assign.task_aligned(GRID, BOXES / 96, LABELS, PRED, PROBS - 5, from_logits=True)
