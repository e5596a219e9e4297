from functools import partial

import numpy as np
import pytest
from hypothesis import given

import anchorcore as ac
from tests import naive, strategies
from tests.yolo import dense
from tests.yolo.jit import call, without_jax

SIZE = (90, 100)
# As in yolov3-tiny, one anchor is on two levels and one is on none.
ANCHORS = ac.yolo.AnchorSet(
    [[3, 3], [10, 10], [10, 20], [20, 10], [60, 50]],
    strides=[32, (8, 16)],
    masks=[[3, 4], [1, 2, 3]],
)
ROWS = 3 * 4 * 2 + 12 * 7 * 3
RULES = [ac.yolo.assign_v3, ac.yolo.assign_v5]


def assert_pairs(backend, assignment, expected):
    """Compare all views of an assignment with a (B, G, N) mask."""
    index = backend.numpy(assignment.index).reshape(*expected.shape[:2], -1)
    np.testing.assert_array_equal((index[..., None] == np.arange(ROWS)).sum(2), expected)
    backend.assert_equal(assignment.counts, expected.sum(-1))
    backend.assert_equal(assignment.owner, np.where(expected.any(1), expected.argmax(1), -1))


def test_v5_matches_yolov5(backend, reference):
    ref = reference("assign")
    size, rows = ref["image_hw"], ref["v5_targets"]
    images = [rows[rows[:, 0] == i] for i in range(int(rows[:, 0].max()) + 1)]
    boxes = [ac.denormalize(ac.convert(x[:, 2:], "cxcywh", "xyxy"), size) for x in images]
    anchors = ac.yolo.AnchorSet(ref["yolo_wh"], strides=ref["strides"])
    assignment = ac.yolo.assign_v5(
        anchors, [backend(x) for x in boxes], image_size=size, max_ratio=float(ref["v5_anchor_t"])
    )
    actual = ac.yolo.Targets(
        *map(backend.numpy, assignment.targets([backend(x[:, 1]) for x in images]))
    )
    indices = ref["v5_index"][:, [1, 0, 2, 3, 4, 5]]
    dense.assert_same_list(actual, indices, ref["v5_box"], ref["v5_anchor"])
    expected = [boxes[i][g] for i, g in zip(actual.image, actual.object, strict=True)]
    np.testing.assert_array_equal(actual.boxes, expected)


@given(boxes=strategies.boxes(2, 12, empty=False), rng=strategies.generators)
def test_v5_targets_equal_the_listed_version(boxes, rng):
    torch, strides = pytest.importorskip("torch"), (8, 32)
    boxes, labels = boxes + 20, rng.integers(80, size=(2, 12))
    wh = np.array([[[10, 13], [33, 23]], [[62, 45], [59, 119]]], np.float32)
    tensors = [torch.from_numpy(x) for x in (wh, boxes, labels)]
    expected = dense.v5_listed(torch, tensors[0], strides, (224, 256), *tensors[1:])
    assignment = ac.yolo.assign_v5(
        ac.yolo.AnchorSet(wh, strides=strides), boxes, image_size=(224, 256)
    )
    dense.assert_same_list(assignment.targets(labels), *expected)


def test_v3_takes_the_best_shape(backend, reference):
    ref = reference("assign")
    anchors = ac.yolo.AnchorSet(ref["yolo_wh"], strides=ref["strides"])
    assignment = call(
        backend,
        partial(ac.yolo.assign_v3, anchors),
        backend(ref["gt_boxes"]),
        image_size=ref["image_hw"],
    )
    backend.assert_equal(assignment.slot_counts, np.eye(9, dtype=int)[ref["wh_best"]])
    targets = assignment.targets(backend(ref["gt_labels"]))
    cell = backend.numpy(targets.cell)[np.argsort(backend.numpy(targets.object))]
    np.testing.assert_array_equal(cell[:, 0] * 3 + cell[:, 1], ref["wh_best"])
    item = anchors.cells(ref["gt_boxes"], ref["image_hw"])[np.arange(7), cell[:, 0]]
    np.testing.assert_array_equal(cell[:, 2:], item)


def test_matches_the_grid_assigner_of_mmdet(backend, reference):
    ref = reference("assign")
    anchors = ac.yolo.AnchorSet(ref["yolo_wh"], strides=ref["strides"])
    (positive, negative), expected = ref["grid_thr"], ref["grid_out"]
    options = {"image_size": ref["image_hw"], "positive": positive, "negative": negative}
    boxes = backend(np.concatenate([ref["gt_boxes"], np.full((1, 4), np.nan, np.float32)]))
    match = call(backend, partial(ac.yolo.assign_mmdet, anchors), boxes, **options)
    backend.assert_close(match.anchors, ref["grid_anchors"])
    backend.assert_equal(match.index, np.maximum(expected - 1, -1))
    backend.assert_equal(match.ignored, expected == -1)


@without_jax
@given(boxes=strategies.boxes(2, 12, broken=True))
def test_v5_equals_the_dense_version(backend, boxes):
    with np.errstate(all="ignore"):
        levels = dense.v5_pairs(np, ANCHORS.in_pixels, ANCHORS.steps, SIZE, boxes)
    expected = np.concatenate([x.reshape(2, 12, -1) for x in levels], -1)
    assert_pairs(backend, ac.yolo.assign_v5(ANCHORS, backend(boxes), image_size=SIZE), expected)


@without_jax
@given(
    boxes=strategies.boxes(2, 12, broken=True), pred_boxes=strategies.boxes(2, ROWS, broken=True)
)
def test_v3_equals_the_dense_version(backend, boxes, pred_boxes):
    expected = dense.v3_pairs(ANCHORS, SIZE, boxes)
    priors = np.stack([ANCHORS.on_image(SIZE).boxes] * 2)
    for predictions, compared in [(backend(pred_boxes), pred_boxes), (None, priors)]:
        assignment = ac.yolo.assign_v3(
            ANCHORS, backend(boxes), image_size=SIZE, pred_boxes=predictions, ignore_iou=0.25
        )
        near = np.stack([naive.iou(*x).max(1) > 0.25 for x in zip(compared, boxes, strict=True)])
        backend.assert_equal(assignment.ignored, near & ~expected.any(1))
    backend.assert_equal(assignment.negative, ~near & ~expected.any(1))
    assert_pairs(backend, assignment, expected)


def test_v3_gives_a_tiny_object_an_anchor_that_is_in_use():
    assignment = ac.yolo.assign_v3(ANCHORS, [[29, 29, 32, 32]], image_size=SIZE)
    assert assignment.slot_counts.tolist() == [[0, 0, 1, 0, 0]]


def test_v5_lists_a_center_on_a_cell_edge_once():
    anchors = ac.yolo.AnchorSet([[16, 16]], strides=[16])
    assignment = ac.yolo.assign_v5(anchors, [[24, 32, 40, 48]], image_size=80)
    assert assignment.index.tolist() == [[[12, 11, -1]]]


@without_jax
@pytest.mark.parametrize("rule", RULES)
def test_padding_takes_nothing(backend, rule):
    boxes = strategies.random_boxes(np.random.default_rng(0), 2, 12)
    valid = np.arange(12) < [[12], [5]]
    padded = rule(ANCHORS, backend(boxes), image_size=SIZE, valid=backend(valid))
    listed = rule(ANCHORS, [backend(boxes[0]), backend(boxes[1, :5])], image_size=SIZE)
    backend.assert_equal(listed.index, backend.numpy(padded.index))
    np.testing.assert_array_equal(backend.numpy(padded.counts) > 0, valid)


@without_jax
@pytest.mark.parametrize("rule", [*RULES, ac.yolo.assign_mmdet])
def test_crowds_replace_only_negatives(backend, rule):
    boxes, crowd = backend.floats([[5, 5, 15, 15], [75, 65, 85, 75]]), [[-40, -40, 45, 45]]
    assignment = rule(ANCHORS, boxes, image_size=SIZE, ignore=backend.floats(crowd))
    backend.assert_equal(
        assignment.index, backend.numpy(rule(ANCHORS, boxes, image_size=SIZE).index)
    )
    assert (backend.numpy(assignment.counts) > 0).all()
    kinds = np.stack(
        [backend.numpy(x) for x in (assignment.positive, assignment.negative, assignment.ignored)]
    )
    assert (kinds.sum(0) == 1).all()
    assert not kinds[1, 0]
    assert kinds[1, -1]


@without_jax
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("batch", [(), (2,), (0,)])
def test_no_objects_leaves_all_negative(backend, rule, batch):
    assignment = rule(ANCHORS, backend.floats(np.zeros((*batch, 0, 4))), image_size=SIZE)
    backend.assert_equal(assignment.negative, np.ones((*batch, ROWS), bool))
    assert assignment.targets(backend(np.zeros((*batch, 0), int))).offsets.shape == (0, 4)


@pytest.mark.parametrize("rule", [*RULES, ac.yolo.assign_mmdet])
def test_reads_no_values(rule):
    torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")

    def run(boxes):
        return rule(ANCHORS, boxes, image_size=SIZE, ignore=boxes[:, :1])

    assert run(torch.empty(2, 12, 4, device="meta")).ignored.shape == (2, ROWS)
    boxes = strategies.random_boxes(np.random.default_rng(0), 2, 12)
    traced, eager = jax.jit(run)(boxes), run(boxes)
    np.testing.assert_array_equal(traced.index, eager.index)
    np.testing.assert_array_equal(traced.ignored, eager.ignored)


def test_bad_arguments_raise():
    with pytest.raises(TypeError, match=r"anchors must be a yolo\.AnchorSet"):
        ac.yolo.assign_v5([[10, 10]], [], image_size=SIZE)
    with pytest.raises(ValueError, match=rf"pred_boxes must have shape \({ROWS}, 4\)"):
        ac.yolo.assign_v3(ANCHORS, [], image_size=SIZE, pred_boxes=np.zeros((5, 4)))
    with pytest.raises(ValueError, match="max_ratio must be from 1"):
        ac.yolo.assign_v5(ANCHORS, [], image_size=SIZE, max_ratio=0.25)
