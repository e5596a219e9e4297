import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import anchorcore as ac
from anchorcore.assign import max_iou
from tests import naive, strategies
from tests.marks import not_on_jax

NEGATIVE, IGNORED = -1, -2
ROW = [[0.0, 0, 10, 10], [10, 0, 20, 10], [20, 0, 30, 10]]


def pack_codes(backend, match):
    """Pack a match as torchvision does."""
    index, ignored = backend.numpy(match.index), backend.numpy(match.ignored)
    assert not (ignored & (index >= 0)).any()
    backend.assert_equal(match.positive, index >= 0)
    backend.assert_equal(match.negative, (index < 0) & ~ignored)
    return np.where(ignored, IGNORED, index)


def assign_densely(anchors, boxes, positive=0.5, negative=0.4, rescue="object", min_iou=0.0):
    iou = naive.iou(anchors, boxes)
    best, best_object = iou.max(1), iou.argmax(1)
    result = np.select(
        [(best == 0) | (best < negative), best < positive], [NEGATIVE, IGNORED], best_object
    )
    result[~naive.finite(anchors) | ~(naive.area(anchors) > 0)] = IGNORED
    for box, column in enumerate(iou.T):
        if rescue and column.max() > 0 and column.max() >= min_iou:
            rows = np.flatnonzero(column == column.max())[: 1 if rescue == "first" else None]
            result[rows] = best_object[rows] if rescue == "anchor" else box
    return result


def get_reference_codes(backend, ref, case, peer, rescue):
    positive, negative, min_iou = ref[f"{case}_thr"]
    match = max_iou(
        backend(ref[f"{case}_anchors"]),
        backend(ref["gt_boxes" if case == "iou" else "tie_gt"]),
        positive=positive,
        negative=positive if peer == "ssd" else negative,
        rescue=rescue,
        min_iou=min_iou if peer.startswith("mm") else 0,
    )
    return pack_codes(backend, match), ref[f"{case}_{peer}"] - peer.startswith("mm")


PEERS = {
    "tv": None,
    "tv_lowq": "anchor",
    "ssd": "first",
    "mm": None,
    "mm_lowq": "object",
    "mm_lowq_one": "first",
}


@pytest.mark.parametrize("peer", PEERS)
@not_on_jax
def test_equals_the_reference(backend, reference, peer):
    np.testing.assert_array_equal(
        *get_reference_codes(backend, reference("assign"), "iou", peer, PEERS[peer])
    )


@pytest.mark.parametrize("peer", PEERS)
@not_on_jax
def test_ties_equal_the_reference_except_at_iou_zero(backend, reference, peer):
    ref = reference("assign")
    actual, expected = get_reference_codes(backend, ref, "tie", peer, PEERS[peer])
    if peer in ("tv_lowq", "ssd"):  # there, the object that overlaps nothing takes anchors
        assert (actual != expected).any()
        positive, negative, _ = ref["tie_thr"].tolist()
        negative = positive if peer == "ssd" else negative
        expected = assign_densely(
            ref["tie_anchors"], ref["tie_gt"], positive, negative, PEERS[peer]
        )
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("rescue", ["object", "anchor", "first", None])
@given(
    anchors=strategies.boxes(150, broken=True),
    boxes=strategies.boxes(2, 6, broken=True),
    limits=st.tuples(strategies.thresholds, strategies.thresholds).map(sorted),
    min_iou=st.just(0.0) | strategies.thresholds,
    rng=strategies.generators,
)
@not_on_jax
def test_equals_the_dense_rule(backend, rescue, anchors, boxes, limits, min_iou, rng):
    options = {"negative": limits[0], "positive": limits[1], "rescue": rescue, "min_iou": min_iou}
    valid = rng.random((2, 6)) < 0.8
    match = max_iou(backend(anchors), backend(boxes), valid=backend(valid), **options)
    real = boxes.copy()
    real[~valid] = 0
    expected = np.array([assign_densely(anchors, item, **options) for item in real])
    np.testing.assert_array_equal(pack_codes(backend, match), expected)
    backend.assert_close(match.quality, [naive.iou(anchors, item).max(1) for item in real])
    backend.assert_equal(match.counts, (expected[..., None] == np.arange(6)).sum(1))


@pytest.mark.parametrize("rescue", ["object", "anchor", "first"])
@not_on_jax
def test_an_object_that_overlaps_nothing_takes_nothing(backend, rescue):
    boxes = backend([[0.0, 0, 10, 10], [100, 100, 104, 104]])
    match = max_iou(backend(ROW), boxes, positive=0.7, negative=0.3, rescue=rescue)
    assert pack_codes(backend, match).tolist() == [0, NEGATIVE, NEGATIVE]


def test_a_tiny_object_gets_anchors_by_default():
    match = max_iou(ac.anchors.retinanet(64, convention="mmdet"), [[29, 29, 31, 31]])
    assert match.counts[0] > 0


@not_on_jax
def test_no_objects_leaves_all_negative(backend):
    none = backend.floats(np.zeros((0, 4)))
    match = max_iou(backend(ROW), none)
    assert pack_codes(backend, match).tolist() == [NEGATIVE] * 3
    targets = match.targets(none, [], coder=ac.coders.Delta(weights=(1, 1, 1, 1)), background=9)
    for actual, expected in zip(
        targets, ([9] * 3, np.zeros((3, 4)), [1] * 3, [0] * 3), strict=True
    ):
        backend.assert_equal(actual, expected)


@not_on_jax
def test_no_anchors_gives_zero_counts(backend):
    match = max_iou(backend.floats(np.zeros((0, 4))), backend(ROW))
    backend.assert_equal(match.index, [])
    backend.assert_equal(match.counts, [0, 0, 0])


@not_on_jax
def test_targets_take_lists_of_images(backend):
    boxes = [[[21.0, 0, 31, 10], [0, 0, 10, 10]], np.zeros((0, 4)), [[7, 0, 17, 10]]]
    labels = [[5, 6], [], [7]]
    coder = ac.coders.Delta(weights=(10, 10, 5, 5))
    listed = [backend.floats(item) for item in boxes], [backend(item, np.int64) for item in labels]
    for objects, classes in listed, ([np.array(item).tolist() for item in boxes], labels):
        match = max_iou(backend(ROW), objects, negative=0.1)
        targets = match.targets(objects, classes, coder=coder, background=0)
        backend.assert_equal(targets.labels, [[6, 0, 5], [0, 0, 0], [0, 7, 0]])
        shifts = np.array([[0, 0, 1], [0, 0, 0], [0, -3, 0]])
        backend.assert_close(targets.boxes, shifts[..., None] * [1, 0, 0, 0])
        backend.assert_equal(targets.label_mask, [[1, 1, 1], [1, 1, 1], [0, 1, 1]])
        backend.assert_equal(targets.box_mask, [[1, 0, 1], [0, 0, 0], [0, 1, 0]])
    plain = match.targets(objects, classes, coder=None, background=-1)
    backend.assert_equal(plain.boxes[2, ...], [[0] * 4, [7, 0, 17, 10], [0] * 4])


@not_on_jax
def test_anchors_mostly_inside_a_crowd_are_ignored(backend):
    crowd = backend([[0.0, 0, 15, 10]])  # all of the first anchor, and exactly half of the second
    match = max_iou(backend(ROW), backend([[21.0, 0, 31, 10]]), ignore=crowd)
    assert pack_codes(backend, match).tolist() == [IGNORED, NEGATIVE, 0]


@not_on_jax
def test_anchors_and_crowds_may_differ_by_image(backend):
    anchors, boxes = backend([ROW, ROW[::-1]]), backend([ROW[:1]] * 2)
    match = max_iou(anchors, boxes, ignore=[backend(ROW[1:]), backend.floats(np.zeros((0, 4)))])
    assert pack_codes(backend, match).tolist() == [[0, IGNORED, IGNORED], [NEGATIVE, NEGATIVE, 0]]


def test_results_have_no_gradients():
    torch = pytest.importorskip("torch")
    boxes = torch.tensor(ROW, requires_grad=True)
    match = max_iou(boxes, boxes)
    targets = match.targets(boxes, [1, 2, 3], coder=None, background=0)
    assert not any(x.requires_grad for x in (match.quality, match.anchors, targets.boxes))


def test_a_crowded_image_needs_no_matrix(backend):
    if backend.library != "numpy":
        pytest.skip("only NumPy reports its memory")
    anchors = ac.anchors.retinanet((800, 1344), convention="mmdet").boxes
    boxes = strategies.random_boxes(np.random.default_rng(0), 2000, extent=800, largest=60)
    max_iou(anchors[:9], boxes)  # compiling takes memory too
    tracemalloc.start()
    try:
        match = max_iou(anchors, boxes, rescue=None)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 100e6  # the matrix would be 1.6 GB
    expected = assign_densely(anchors[::401], boxes, rescue=None)
    np.testing.assert_array_equal(pack_codes(backend, match)[::401], expected)


@pytest.mark.parametrize("assigner", [ac.assign.max_iou, ac.assign.greedy])
def test_a_match_keeps_the_strides_for_coders_that_need_them(assigner):
    boxes, coder = [[0, 0, 8, 12]], ac.coders.Distance(unit="strides")
    match = assigner(ac.anchors.points(16, [8]), boxes)
    targets = match.targets(boxes, [1], coder=coder, background=0)
    assert targets.boxes[0].tolist() == [0.5, 0.5, 0.5, 1]
