"""Hungarian matching, against SciPy on a dense cost matrix."""

import math
from functools import partial

import numpy as np
import pytest

import anchorcore as ac
from tests.assign.detr_reference import create_batch, match_with_scipy
from tests.backends import KERNEL_BACKENDS
from tests.marks import not_on_jax

hungarian = partial(ac.assign.hungarian, image_size=1, class_cost="focal", box_format="cxcywh")
each_class_cost = pytest.mark.parametrize("class_cost", ["softmax", "focal"])
on_kernels = pytest.mark.parametrize("backend", KERNEL_BACKENDS, ids=str, indirect=True)


def convert_to_pixels(batch, scale):
    boxes, pred_boxes = (ac.convert(x, "cxcywh", "xyxy") * scale for x in batch[::2])
    return batch._replace(boxes=boxes, pred_boxes=pred_boxes)


@pytest.mark.parametrize(("case", "class_cost"), [("detr", "softmax"), ("detr_focal", "focal")])
@not_on_jax
def test_hungarian_equals_mmdet(backend, reference, case, class_cost):
    arrays = reference("assign")
    inputs = [backend(arrays[x]) for x in ("gt_boxes", "gt_labels", "detr_boxes", "detr_logits")]
    names = "class_weight", "l1_weight", "giou_weight"
    weights = dict(zip(names, arrays["detr_weights"].tolist(), strict=True))
    size = arrays["image_hw"].tolist()
    match = ac.assign.hungarian(*inputs, image_size=size, class_cost=class_cost, **weights)
    backend.assert_equal(match.index, arrays[f"{case}_out"] - 1)


@each_class_cost
@pytest.mark.parametrize("query_count", [4, 30])
@not_on_jax
def test_hungarian_matches_each_layer_and_group_separately(backend, class_cost, query_count):
    batch = create_batch(3, 2, query_count=query_count)
    match = hungarian(*map(backend, batch), class_cost=class_cost)
    index, quality = match_with_scipy(batch, class_cost)
    backend.assert_equal(match.index, index)
    backend.assert_close(match.quality, quality)
    backend.assert_equal(match.ignored, np.zeros(index.shape, bool))
    backend.assert_close(match.anchors, ac.convert(batch.pred_boxes, "cxcywh", "xyxy"))


def test_hungarian_runs_under_jax_jit():
    jax, batch = pytest.importorskip("jax"), create_batch(2)
    match = jax.jit(hungarian)(*batch)
    np.testing.assert_array_equal(match.index, match_with_scipy(batch, "focal")[0])


@not_on_jax
def test_hungarian_applies_weights_and_focal_parameters(backend):
    batch, options = create_batch(4, query_count=30), {"focal_alpha": 0.7, "focal_gamma": 0.5}
    weights = {"class_weight": 3, "l1_weight": 2, "giou_weight": 1}
    expected, _ = match_with_scipy(batch, "focal", weights=(3, 2, 1), **options)
    assert (expected != match_with_scipy(batch, "focal", weights=(3, 2, 1))[0]).any()
    backend.assert_equal(hungarian(*map(backend, batch), **weights, **options).index, expected)


@not_on_jax
def test_hungarian_adds_extra_cost(backend):
    batch = create_batch(2)
    extra_cost = np.random.default_rng(1).normal(0, 5, (2, 3, 5, 9)).astype(np.float32)
    extra_cost[..., :2] = math.inf
    match = hungarian(*map(backend, batch), extra_cost=backend(extra_cost))
    backend.assert_equal(match.index, match_with_scipy(batch, "focal", extra_cost=extra_cost)[0])


@not_on_jax
def test_hungarian_normalizes_by_each_image_size(backend):
    batch, sizes = create_batch(4, query_count=30), np.float32([[90, 900], [64, 64], [800, 80]])
    pixels = convert_to_pixels(batch, sizes[:, None, [1, 0, 1, 0]])
    match = hungarian(*map(backend, pixels), image_size=backend(sizes), box_format="xyxy")
    backend.assert_equal(match.index, match_with_scipy(batch, "focal")[0])


@not_on_jax
def test_hungarian_accepts_each_form_of_padding(backend):
    batch = create_batch(2)
    expected, is_object = match_with_scipy(batch, "focal")[0], batch.labels >= 0
    predictions = backend(batch.pred_boxes), backend(batch.pred_logits)
    lists = [[backend(x[mask]) for x, mask in zip(y, is_object, strict=True)] for y in batch[:2]]
    backend.assert_equal(hungarian(*lists, *predictions).index, expected)
    labels = backend(np.where(is_object, batch.labels, 99))
    for valid in (is_object, is_object.astype(np.int64)):
        match = hungarian(backend(batch.boxes), labels, *predictions, valid=backend(valid))
        backend.assert_equal(match.index, expected)
    for fill in (0, math.nan):
        boxes = backend(np.where(is_object[..., None], batch.boxes, fill))
        backend.assert_equal(hungarian(boxes, labels, *predictions).index, expected)


@each_class_cost
@pytest.mark.parametrize(("image_count", "object_count", "query_count"), np.where(np.eye(3), 0, 2))
@not_on_jax
def test_hungarian_accepts_empty_axes(backend, class_cost, image_count, object_count, query_count):
    batch = create_batch(counts=(object_count,) * 2, query_count=query_count)
    match = hungarian(*[backend(x[:image_count]) for x in batch], class_cost=class_cost)
    backend.assert_equal(match.negative, np.ones((image_count, query_count), bool))
    backend.assert_equal(match.quality, np.zeros((image_count, query_count)))


@not_on_jax
def test_hungarian_ignores_only_unmatched_queries_in_crowds(backend):
    batch, crowds = create_batch(2), np.float32([[[0.5, 0.5, 1, 1]], [[0, 0, 0, 0]]])[[0, 1, 0]]
    match = hungarian(*map(backend, batch), ignore=backend(crowds))
    expected, _ = match_with_scipy(batch, "focal")
    backend.assert_equal(match.index, expected)
    backend.assert_equal(match.ignored, (expected < 0) & np.array([[True], [False], [True]]))


@each_class_cost
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("name", ["pred_boxes", "pred_logits"])
@not_on_jax
def test_hungarian_excludes_and_flags_non_finite_query(backend, class_cost, name, value):
    batch = create_batch(counts=(3, 3))
    query = int(match_with_scipy(batch, class_cost)[0][0].argmax())
    column = 3 if name == "pred_boxes" else batch.labels[0, 0]
    getattr(batch, name)[0, query, column] = value
    match = hungarian(*map(backend, batch), class_cost=class_cost)
    assert np.argwhere(np.isnan(backend.numpy(match.quality))).tolist() == [[0, query]]
    assert backend.numpy(match.index)[0, query] == -1
    backend.assert_equal(match.counts, np.ones((2, 3)))


@not_on_jax
def test_hungarian_matches_nothing_if_every_query_is_nan(backend):
    batch = create_batch()
    match = hungarian(*map(backend, batch._replace(pred_boxes=batch.pred_boxes * math.nan)))
    assert (backend.numpy(match.index) == -1).all()
    assert np.isnan(backend.numpy(match.quality)).all()


@each_class_cost
@pytest.mark.parametrize("name", ["labels", "valid"])
@on_kernels
def test_invalid_object_gives_nan_image_without_value_checks(backend, class_cost, name):
    batch = create_batch(2)
    arrays = batch._asdict() | {"valid": np.ones_like(batch.labels)}
    arrays[name][2, 3] = 4
    match = hungarian(**{key: backend(x) for key, x in arrays.items()}, class_cost=class_cost)
    expected = np.broadcast_to(np.array([[False], [False], [True]]), (2, 3, 9))
    np.testing.assert_array_equal(np.isnan(backend.numpy(match.quality)), expected)


@on_kernels
def test_pixel_objects_give_nan_for_normalized_queries_without_value_checks(backend):
    batch = create_batch()
    batch.boxes[2] *= 640
    quality = backend.numpy(hungarian(*map(backend, batch)).quality)
    assert np.isnan(quality).sum(-1).tolist() == [0, 0, 5]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {"labels": x.labels + 2}, r"labels must be below 4, .* got 4"),
        (lambda x: {"valid": np.tile(np.arange(5), (3, 1))}, "valid must be a mask.* got 2"),
        (lambda x: {"boxes": x.boxes * 640}, "boxes and pred_boxes must have the same unit"),
        (lambda x: {"pred_boxes": x.pred_boxes * 640}, "must have the same unit"),
        (lambda x: {"pred_boxes": x.pred_boxes[:2]}, r"pred_boxes must have shape \(3, 9, 4\)"),
        (lambda x: {"pred_logits": x.pred_logits[:, :8]}, r"pred_logits must have shape \(3, 9, C"),
        (lambda x: {"labels": x.labels[:, :4]}, r"labels must have shape \(3, 5\)"),
        (lambda _: {"extra_cost": np.zeros((3, 9, 5))}, r"extra_cost must have shape \(3, 5, 9\)"),
        (lambda _: {"class_cost": "sigmoid"}, "class_cost must be one of"),
        (lambda _: {"box_format": "corners"}, "box_format must be one of"),
        (lambda _: {"image_size": 0}, "image_size must be positive"),
        (lambda _: {"focal_alpha": 2}, "focal_alpha must be from 0 to 1"),
        (lambda _: {"l1_weight": -1}, "l1_weight must be from 0"),
    ],
)
def test_hungarian_rejects_invalid_arguments(change, message):
    batch = create_batch()
    with pytest.raises(ValueError, match=message):
        hungarian(**batch._asdict() | change(batch))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@each_class_cost
def test_hungarian_reads_transposed_half_precision_with_gradients(dtype, class_cost):
    torch = pytest.importorskip("torch")
    boxes, labels, *predictions = map(torch.from_numpy, create_batch(2))
    halves = [x.to(getattr(torch, dtype)).mT.contiguous().mT.requires_grad_() for x in predictions]
    match = hungarian(boxes, labels, *halves, class_cost=class_cost)
    expected = hungarian(boxes, labels, *[x.float() for x in halves], class_cost=class_cost)
    assert torch.equal(match.index, expected.index)
    torch.testing.assert_close(match.quality, expected.quality)
    assert not match.quality.requires_grad


@pytest.mark.slow
def test_hungarian_runs_under_torch_compile():
    torch, batch = pytest.importorskip("torch"), create_batch(2)
    compiled = torch.compile(lambda *x: hungarian(*x).index, backend="aot_eager", fullgraph=True)
    actual = compiled(*map(torch.from_numpy, batch))
    np.testing.assert_array_equal(actual, match_with_scipy(batch, "focal")[0])


@each_class_cost
@pytest.mark.parametrize("object_count", [20, 100])
def test_hungarian_takes_four_launches_and_no_synchronization(class_cost, object_count):
    from tests.engines.launches import count_launches

    backend = KERNEL_BACKENDS[0]
    batch = create_batch(7, counts=[object_count] * 16, query_count=300, class_count=80)
    arrays, valid = list(map(backend, batch)), backend(batch.labels >= 0)
    with ac.engine("triton"):
        call = partial(hungarian, *arrays, valid=valid, class_cost=class_cost)
        count = count_launches(call, stub=True)
    assert (count.total, count.synchronizations) == (4, 0), count
