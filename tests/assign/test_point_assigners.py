"""FCOS, ATSS, task-aligned and SimOTA assignment."""

import dataclasses
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import anchorcore as ac
from anchorcore.anchors.grid import create_grid_anchors
from tests import naive, strategies
from tests.assign import dense
from tests.marks import not_on_jax

ASSIGNERS = ["fcos", "atss", "task_aligned", "simota"]
SIZE, STRIDES, CLASSES = (64, 96), (8, 16, 32), 3
FLOAT64 = np.empty(0)


def create_square_anchors(grids, strides, scale, offset, like, per_cell=1):
    shapes = [[(scale * t * (n + 1), scale * t) for n in range(per_cell)] for t in strides]
    return create_grid_anchors(grids, [(t, t) for t in strides], shapes, offset=offset, like=like)


def create_predictions(rng, grid, *batch):
    """Return boxes around the points, and class probabilities."""
    centers = np.tile(grid.centers, 2)
    pred = centers + rng.uniform(1, 30, (*batch, len(grid), 4)) * [-1, -1, 1, 1]
    return pred, rng.uniform(0.01, 0.99, (*batch, len(grid), CLASSES))


def run_assigner(name, grid, boxes, labels, pred, probs, **options):
    others = () if name in ("fcos", "atss") else (labels, pred, probs)
    return getattr(ac.assign, name)(grid, boxes, *others, **options)


GRID = ac.anchors.points(SIZE, STRIDES, like=FLOAT64)
PRED, PROBS = create_predictions(np.random.default_rng(0), GRID, 2)
BOXES = np.array([[[9, 7, 50, 41], [40, 20, 90, 61]], [[3, 30, 33, 60], [0, 0, 0, 0]]], float)
LABELS = np.array([[2, 0], [1, 0]])


def to_backend(backend, *arrays):
    return GRID.to(backend(FLOAT64)), *map(backend, arrays)


# Outputs of other libraries


@not_on_jax
@pytest.mark.parametrize("rescue", [False, True])
def test_fcos_matches_torchvision(backend, reference, rescue):
    ref = reference("assign")
    boxes = backend(ref["gt_boxes"])
    points = ac.anchors.points(
        ref["image_hw"].tolist(), ref["strides"].tolist(), offset=0, like=boxes
    )
    backend.assert_equal(points.boxes, ref["fcos_anchors"])
    options = {"radius": float(ref["fcos_radius"]), "rescue": rescue}
    match = ac.assign.fcos(points, boxes, **options)
    backend.assert_equal(match.index, ref["fcos_out"])


@not_on_jax
@pytest.mark.parametrize("rescue", [False, True])
def test_atss_matches_mmdet(backend, reference, rescue):
    ref = reference("assign")
    boxes = backend(ref["gt_boxes"])
    anchors = create_square_anchors(
        list(map(tuple, ref["grids"].tolist())), ref["strides"].tolist(), 4, 0, boxes
    )
    backend.assert_equal(anchors.boxes, ref["atss_anchors"])
    options = {"top_k": int(ref["atss_topk"]), "rescue": rescue}
    match = ac.assign.atss(anchors, boxes, **options)
    backend.assert_equal(match.index, ref["atss_out"] - 1)


@not_on_jax
@pytest.mark.parametrize(
    ("case", "min_size", "plain"),
    [("tal", 0, False), ("talmin", None, False), ("talmin", None, True)],
)
def test_task_aligned_matches_ultralytics(backend, reference, case, min_size, plain):
    ref = reference("assign")
    inputs = [backend(ref[f"tal_{name}"]) for name in ("gt", "gt_labels", "boxes", "scores")]
    points = ac.anchors.points(ref["image_hw"].tolist(), ref["strides"].tolist(), like=inputs[0])
    k, alpha, beta = ref["tal_params"].tolist()
    options = {"top_k": int(k), "alpha": alpha, "beta": beta, "min_size": min_size}
    points, options["valid"] = points.centers if plain else points, backend(ref["tal_gt_mask"])
    match = ac.assign.task_aligned(points, *inputs, **options)
    backend.assert_equal(match.index, np.where(ref[f"{case}_fg"], ref[f"{case}_idx"], -1))
    soft = match.soft_targets(inputs[1], num_classes=inputs[3].shape[-1])
    backend.assert_close(soft, ref[f"{case}_target"], atol=1e-5)


@not_on_jax
def test_simota_matches_mmdet(backend, reference):
    ref = reference("assign")
    inputs = [backend(ref[x]) for x in ("gt_boxes", "gt_labels", "simota_boxes", "simota_scores")]
    points = ac.anchors.points(ref["image_hw"].tolist(), ref["strides"].tolist(), like=inputs[0])
    radius, k, iou_weight, class_weight = ref["simota_params"].tolist()
    weights = {"iou_weight": iou_weight, "class_weight": class_weight}
    assigner = partial(ac.assign.simota, points, radius=radius, top_k=int(k), **weights)
    match = assigner(*inputs)
    backend.assert_equal(match.index, ref["simota_out"] - 1)
    backend.assert_close(match.quality, np.maximum(ref["simota_iou"], 0))


# Against the dense versions


@st.composite
def draw_batches(draw, grid, count=6):
    """Draw two images, with padding, broken rows, repeated predictions and crowds."""
    rng = draw(strategies.generators)
    boxes = draw(strategies.boxes(2, count, broken=True, dtype=np.float64))
    pred, probs = create_predictions(rng, grid, 2)
    if draw(st.booleans()):
        pred[:, 1::2], probs[:, 1::2] = pred[:, ::2], probs[:, ::2]
    pred[rng.random(pred.shape) < draw(st.sampled_from([0, 0.02]))] = np.nan
    ignore = draw(strategies.boxes(2, 2, dtype=np.float64)) * draw(st.booleans())
    labels = rng.integers(-draw(st.booleans()), CLASSES, (2, count))
    return boxes, labels, pred, probs, rng.random((2, count)) < 0.85, ignore


@np.errstate(all="ignore")
def find_crowd_anchors(boxes, regions):
    return (naive.intersection(boxes, regions) / naive.area(boxes)[:, None] > 0.5).any(1)


OPTIONS = {
    "fcos": {"radius": [1.5, 1.0, None], "rescue": [True, False]},
    "atss": {"rescue": [True, False]},
    "task_aligned": {
        "alpha": [0.5, 0.0],
        "beta": [6.0, 1.0, 0.0],
        "min_size": [16.0, 0.0],
        "max_positives": [None, 1, 3],
    },
    "simota": {
        "radius": [2.5, 0.6],
        "iou_weight": [3.0, 0.5],
        "class_weight": [1.0, 2.0],
        "inside_test": [True, False],
    },
}


@pytest.mark.slow
@not_on_jax
@pytest.mark.parametrize("name", ASSIGNERS)
@settings(max_examples=settings().max_examples // 2)
@given(data=st.data())
def test_assigners_agree_with_their_dense_versions(backend, name, data):
    grid = create_square_anchors(
        [(8, 12), (4, 6), (2, 3)], STRIDES, 4 if name == "atss" else 1, 0.5, FLOAT64
    )
    *inputs, valid, ignore = data.draw(draw_batches(grid))
    options = {key: data.draw(st.sampled_from(x)) for key, x in OPTIONS[name].items()}
    masks = {"valid": backend(valid), "ignore": backend(ignore)}
    match = run_assigner(name, grid.to(backend(FLOAT64)), *map(backend, inputs), **masks, **options)

    for i, (boxes, labels, pred, probs) in enumerate(zip(*inputs, strict=True)):
        real = valid[i] & naive.finite(boxes) & (naive.area(boxes) > 0)
        others, usable = (), np.ones(len(grid), bool)
        if name in ("task_aligned", "simota"):
            real &= labels >= 0
            others, usable = (labels[real], pred, probs), naive.finite(pred)
        index, quality = np.full(len(grid), -1), np.zeros(len(grid))
        if real.any():
            real_index, quality = getattr(dense, name)(
                grid, boxes[real], *others, usable, **options
            )
            index = np.where(real_index >= 0, np.flatnonzero(real)[real_index], -1)
        backend.assert_equal(match.index[i, :], index)
        backend.assert_close(match.quality[i, :], np.where(usable, quality, np.nan))
        backend.assert_equal(
            match.ignored[i, :], find_crowd_anchors(grid.boxes, ignore[i]) & (index < 0)
        )


@pytest.mark.slow
@given(data=st.data(), top_k=st.sampled_from([1, 4, 13]), per_cell=st.integers(1, 3))
def test_atss_finds_the_nearest_anchors_on_thin_maps_and_from_outside(data, top_k, per_cell):
    grids = data.draw(st.sampled_from([[(1, 40), (1, 9)], [(40, 2), (3, 1)], [(9, 9), (1, 1)]]))
    grid = create_square_anchors(grids, [3, 13], 20, 0.5, FLOAT64, per_cell)
    boxes = data.draw(strategies.boxes(12, empty=False, dtype=np.float64))
    match = ac.assign.atss(grid, boxes, top_k=top_k)
    np.testing.assert_array_equal(match.index, dense.atss(grid, boxes, top_k=top_k)[0])


@pytest.mark.parametrize("convention", ["torchvision", "mmdet"])
def test_atss_takes_anchors_with_several_shapes_and_uneven_strides(convention):
    grid = ac.anchors.retinanet((100, 141), convention=convention, like=FLOAT64)
    boxes = strategies.random_boxes(np.random.default_rng(0), 30, largest=90, dtype=np.float64)
    np.testing.assert_array_equal(ac.assign.atss(grid, boxes).index, dense.atss(grid, boxes)[0])


@pytest.mark.parametrize("name", ["fcos", "atss"])
@pytest.mark.slow
def test_rescue_matches_more_tiny_faces(data, name):
    faces = np.load(data / "gt" / "widerface_val.npz")
    image = np.bincount(faces["image_index"]).argmax()
    boxes = faces["boxes"][faces["image_index"] == image].astype(np.float64)
    boxes, (width, height) = boxes[naive.area(boxes) > 0], faces["image_wh"][image].tolist()
    grids = [level.grid for level in ac.anchors.points((height, width), STRIDES).levels]
    grid, assigner = (
        create_square_anchors(grids, STRIDES, 4, 0.5, FLOAT64),
        getattr(ac.assign, name),
    )
    match = assigner(grid, boxes)
    np.testing.assert_array_equal(match.index, getattr(dense, name)(grid, boxes)[0])
    assert (match.counts == 0).sum() < (assigner(grid, boxes, rescue=False).counts == 0).sum()


# Behavior of all assigners


@not_on_jax
@pytest.mark.parametrize("name", ASSIGNERS)
def test_listed_padded_single_and_nested_batches_agree(backend, name):
    grid, boxes, labels, pred, probs = to_backend(backend, BOXES, LABELS, PRED, PROBS)
    padded = backend.numpy(run_assigner(name, grid, boxes, labels, pred, probs).index)
    assert [set(image) for image in padded.tolist()] == [{-1, 0, 1}, {-1, 0}]
    lists = [boxes[0, ...], boxes[1, :1, :]], [labels[0, :], labels[1, :1]]
    backend.assert_equal(
        run_assigner(name, grid, *lists, pred, probs, ignore=[[], []]).index, padded
    )
    for where in ((0, ...), (slice(None), None, ...)):
        match = run_assigner(name, grid, *(x[where] for x in (boxes, labels, pred, probs)))
        backend.assert_equal(match.index, padded[where])


@not_on_jax
@pytest.mark.parametrize("name", ASSIGNERS)
@pytest.mark.parametrize("shape", [(2, 0), (0, 2)])
def test_empty_batch_is_all_negative(backend, name, shape):
    images, count = shape
    inputs = BOXES[:images, :count], LABELS[:images, :count], PRED[:images], PROBS[:images]
    match = run_assigner(name, *to_backend(backend, *inputs))
    backend.assert_equal(match.negative, np.ones((images, len(GRID)), bool))
    backend.assert_equal(match.quality, np.zeros((images, len(GRID))))
    backend.assert_equal(match.counts, np.zeros(shape))


@pytest.mark.parametrize("name", ASSIGNERS)
def test_a_batch_of_empty_lists_is_all_background(name):
    match = run_assigner(name, GRID, [[], []], [[], []], PRED, PROBS)
    targets = match.targets([[], []], [[], []], coder=None, background=5)
    np.testing.assert_array_equal(targets.labels, np.full((2, len(GRID)), 5))


@pytest.mark.parametrize("name", ASSIGNERS)
def test_lists_of_unequal_lengths_raise(name):
    boxes, crossed = [BOXES[1, :1], BOXES[0]], [[1, 2], [1]]
    with pytest.raises(
        ValueError, match=r"valid\[0\] must have length 1, as boxes\[0\] has, got 2"
    ):
        run_assigner(name, GRID, boxes, crossed[::-1], PRED, PROBS, valid=crossed)
    with pytest.raises(ValueError, match=r"labels\[0\] must have length 1"):
        run_assigner(name, GRID, boxes, crossed, PRED, PROBS).targets(
            boxes, crossed, coder=None, background=0
        )


@not_on_jax
def test_task_aligned_without_points_matches_nothing(backend):
    inputs = np.zeros((0, 2)), BOXES, LABELS, PRED[:, :0], PROBS[:, :0]
    backend.assert_equal(
        run_assigner("task_aligned", *map(backend, inputs)).counts, np.zeros((2, 2))
    )


@pytest.mark.parametrize("name", ASSIGNERS)
def test_a_tiny_object_between_all_points_gets_an_anchor(name):
    tiny, pred = [[29, 29, 35, 35]], np.tile(GRID.centers, 2) + np.array([-8, -8, 8, 8])
    match = run_assigner(name, GRID, tiny, [0], pred, PROBS[0])
    assert match.counts[0] > 0
    assert (match.quality[match.positive] > 0).all()
    assert (abs(GRID.centers[match.positive] - 32) <= 8).all()
    peer_options = {
        "fcos": {"rescue": False},
        "atss": {"rescue": False},
        "task_aligned": {"min_size": 0},
    }
    if name in peer_options:
        assert (
            run_assigner(name, GRID, tiny, [0], pred, PROBS[0], **peer_options[name]).counts[0] == 0
        )


@pytest.mark.parametrize("name", ASSIGNERS)
@pytest.mark.parametrize("scale", [2.0**-12, 2.0**12])
def test_no_assigner_assumes_pixels(name, scale):
    grid = ac.anchors.points(np.multiply(SIZE, scale), np.multiply(STRIDES, scale), like=FLOAT64)
    grid = grid.centers if name == "task_aligned" else grid
    scaled = run_assigner(name, grid, BOXES * scale, LABELS, PRED * scale, PROBS)
    np.testing.assert_array_equal(
        scaled.index, run_assigner(name, GRID, BOXES, LABELS, PRED, PROBS).index
    )


@pytest.mark.parametrize("name", ASSIGNERS[2:])
@pytest.mark.parametrize("broken", [np.nan, np.inf])
def test_non_finite_score_is_never_selected(name, broken):
    first = run_assigner(name, GRID, BOXES, LABELS, PRED, PROBS)
    probs = np.where(first.positive[..., None], broken, PROBS)
    second = run_assigner(name, GRID, BOXES, LABELS, PRED, probs)
    assert second.positive.any()
    assert not (first.positive & second.positive).any()
    assert np.isfinite(second.quality[~first.positive]).all()


@pytest.mark.parametrize("name", ASSIGNERS)
def test_half_precision_transposed_predictions_match_float32(name):
    torch = pytest.importorskip("torch")
    pred, probs = (
        torch.tensor(x.mT.copy(), dtype=torch.half).requires_grad_() for x in (PRED, PROBS)
    )
    boxes, labels = torch.tensor(BOXES).float(), torch.tensor(LABELS)
    match = run_assigner(name, GRID.to(boxes), boxes, labels, pred.mT, probs.mT)
    plain = run_assigner(
        name, GRID.to(boxes), boxes, labels, *(x.mT.float().contiguous() for x in (pred, probs))
    )
    assert not match.quality.requires_grad
    assert match.quality.dtype == torch.float32
    assert torch.equal(match.index, plain.index)


def run_training_step(name, grid, boxes, labels, pred, probs, ignore):
    match = run_assigner(name, grid, boxes, labels, pred, probs, ignore=ignore)
    match = ac.assign.sample(ac.assign.hard_negatives(match, probs[..., 0]), seed=0, count=16)
    coder = ac.coders.DFL(16)
    targets = match.targets(boxes, labels, coder=coder, background=-1)
    return *targets, *coder.bin_targets(targets.boxes), match.soft_targets(labels, num_classes=3)


@pytest.mark.parametrize("name", ASSIGNERS)
def test_training_step_reads_no_values(name):
    torch = pytest.importorskip("torch")
    inputs = BOXES, LABELS, PRED, PROBS, BOXES[:, :1] / 2
    tensors = [torch.tensor(x).to("meta") for x in inputs]
    results = run_training_step(name, GRID.to(tensors[0]), *tensors)
    assert all(x.is_meta for x in results)
    assert [x.shape for x in results] == [x.shape for x in run_training_step(name, GRID, *inputs)]


@pytest.mark.slow
@pytest.mark.parametrize("name", ASSIGNERS)
def test_jax_traces_a_training_step(name):
    jax = pytest.importorskip("jax")
    inputs = BOXES, LABELS, PRED, PROBS, BOXES[:, :1] / 2
    step = partial(run_training_step, name, GRID.to(jax.numpy.asarray(BOXES)))
    for traced, plain in zip(
        jax.jit(step)(*inputs), run_training_step(name, GRID, *inputs), strict=True
    ):
        np.testing.assert_allclose(traced, plain, atol=1e-9)


# Rules of single assigners


def test_fcos_limits_follow_the_strides_in_any_order():
    boxes = [[20, 20, 44, 44], [10, 2, 90, 62]]
    for strides in ([8, 32], [32, 8]):
        points = ac.anchors.points(SIZE, strides)
        match = ac.assign.fcos(points, boxes, limits=[30])
        assert [set(points.strides[match.index == n, 0]) for n in range(2)] == [{8}, {32}]


def test_targets_count_in_strides_not_in_anchor_sizes():
    anchors, boxes = create_square_anchors([(1, 1)], [8], 8, 0.5, FLOAT64), [[0, 2, 200, 16]]
    match = ac.assign.atss(anchors, boxes)
    targets = match.targets(boxes, [1], coder=ac.coders.DFL(16), background=0)
    np.testing.assert_allclose(targets.boxes, [[0.5, 0.25, 14.99, 1.5]])
    with pytest.raises(TypeError, match="must be Anchors"):
        dataclasses.replace(match, grid=None).targets(
            boxes, [1], coder=ac.coders.DFL(16), background=0
        )


@not_on_jax
def test_plain_point_in_crowd_is_ignored(backend):
    points, pred = backend([[4.0, 4], [12, 4]]), [[0, 0, 16, 8]] * 2
    match = ac.assign.task_aligned(points, pred[:1], [0], pred, [[1], [0]], ignore=[[9, 0, 13, 9]])
    targets = match.targets(pred[:1], [0], coder=ac.coders.Distance(unit="pixels"), background=1)
    backend.assert_equal(targets.label_mask, [True, False])
    backend.assert_equal(targets.boxes, [[4, 4, 12, 4], [0, 0, 0, 0]])


def test_simota_orders_points_outside_the_center_as_finely_as_any():
    points, probs = ac.anchors.points((8, 16), [8]), np.float32([[0.5], [0.5001]])
    match = ac.assign.simota(points, [[6, 2, 10, 6]], [0], [[0, 0, 16, 8]] * 2, probs)
    assert match.index.tolist() == [-1, 0]


@not_on_jax
@pytest.mark.parametrize("classes", [7, 10, 12, 19])
def test_simota_sums_the_costs_of_saturated_scores(backend, classes):
    rng = np.random.default_rng(classes)
    probs = rng.choice([0, 1, 1 - 1e-7, 0.3, 0.6], (len(GRID), classes)).astype(np.float32)
    inputs = BOXES[0].astype(np.float32), LABELS[0], PRED[0].astype(np.float32), probs
    match = ac.assign.simota(GRID.to(backend(0.0)), *map(backend, inputs))
    with np.errstate(divide="ignore"):
        index, _ = dense.simota(GRID, BOXES[0], LABELS[0], PRED[0], probs.astype(float))
    backend.assert_equal(match.index, index)


@pytest.mark.parametrize(
    ("name", "changes", "error", "message"),
    [
        *(
            (name, {"grid": GRID.centers}, TypeError, "be Anchors")
            for name in ("fcos", "atss", "simota")
        ),
        *((name, {"top_k": 0}, ValueError, "top_k must be at least 1") for name in ASSIGNERS[1:]),
        *((name, {"valid": [True]}, ValueError, "valid must have shape") for name in ASSIGNERS),
        *((name, {"labels": [0]}, ValueError, "labels must have shape") for name in ASSIGNERS[2:]),
        *(
            (name, {"pred": PRED[0]}, ValueError, "pred_boxes must have shape")
            for name in ASSIGNERS[2:]
        ),
        *(
            (name, {"probs": PROBS.mT}, ValueError, r"shape \(2, 126, C\)")
            for name in ASSIGNERS[2:]
        ),
        ("fcos", {"radius": 0}, ValueError, "radius must be positive"),
        ("fcos", {"limits": [64]}, ValueError, "limits must be 2 numbers"),
        ("fcos", {"limits": [64, 32]}, ValueError, "limits must be ascending"),
        ("task_aligned", {"grid": GRID.boxes}, ValueError, r"points must have shape \(N, 2\)"),
        ("task_aligned", {"alpha": -1}, ValueError, "alpha must be from 0"),
        ("task_aligned", {"min_size": np.nan}, ValueError, "min_size must be from 0"),
        ("simota", {"iou_weight": np.inf}, ValueError, "iou_weight must be from 0"),
        ("task_aligned", {"max_positives": 0}, ValueError, "max_positives must be at least 1"),
        (
            "atss",
            {"top_k": 200, "grid": ac.anchors.points(256, STRIDES)},
            ValueError,
            "at most 128",
        ),
    ],
)
def test_bad_arguments_are_named(name, changes, error, message):
    arguments = {"grid": GRID, "boxes": BOXES, "labels": LABELS, "pred": PRED, "probs": PROBS}
    with pytest.raises(error, match=message):
        run_assigner(name, **arguments | changes)


@not_on_jax
def test_atss_keeps_candidates_that_tie_however_their_sum_rounds(backend):
    """A small object lies inside all nine nearest anchors, so their IoUs equal their mean."""
    rng, like = np.random.default_rng(0), backend.floats([])
    anchors = ac.anchors.pyramid(
        128, sizes=[64], ratios=[1], strides=[8], convention="mmdet", like=like
    )
    centers = rng.integers(4, 12, (60, 1, 2)) * 8
    halves = rng.uniform(1, 7, (60, 1, 2))
    boxes = backend.floats(np.concatenate([centers - halves, centers + halves], -1))
    backend.assert_equal(ac.assign.atss(anchors, boxes, rescue=False).counts, np.ones((60, 1)))
