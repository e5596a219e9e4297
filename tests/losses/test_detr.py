"""The DETR loss, against a dense version in torch."""

import math
from functools import partial

import numpy as np
import pytest

import anchorcore as ac
from tests.assign.detr_reference import create_batch, match_with_scipy
from tests.backends import KERNEL_BACKENDS
from tests.marks import not_on_jax

torch = pytest.importorskip("torch")
ops = pytest.importorskip("torchvision.ops")
functional = torch.nn.functional

each_class_loss = pytest.mark.parametrize("class_loss", ["softmax", "focal", "varifocal"])
#: Distinct weights of the three terms, so that a gradient test tells them apart.
TERM_WEIGHTS = 1, 5, 2
compute_detr_loss = partial(ac.losses.compute_detr_loss, box_format="cxcywh")


def compute_loss(batch, convert=np.asarray, **options):
    boxes, labels, *predictions = map(convert, batch)
    return compute_detr_loss(*predictions, boxes, labels, **options)


def compute_dense_loss(batch, class_loss):
    """Return the ``(3, L)`` terms, and the gradients of their weighted sum."""
    class_cost, class_weight = ("softmax", 1) if class_loss == "softmax" else ("focal", 2)
    matches = match_with_scipy(batch, class_cost, weights=(class_weight, 5, 2))
    index, quality = map(torch.from_numpy, matches)
    boxes, labels, pred_boxes, logits = map(torch.from_numpy, batch)
    pred_boxes, logits = (x.double().requires_grad_() for x in (pred_boxes, logits))
    class_count, count, terms = logits.shape[-1], max((labels >= 0).sum(), 1), []
    for layer in range(len(index)):
        images, queries = torch.nonzero(index[layer] >= 0).T
        rows = images, index[layer, images, queries]
        pair = pred_boxes[layer, images, queries], boxes[rows].double()
        corners = [ops.box_convert(x, "cxcywh", "xyxy") for x in pair]
        one_hot, scores = torch.zeros_like(logits[layer]), logits[layer]
        one_hot[images, queries, labels[rows]] = 1
        if class_loss == "softmax":
            classes = torch.where(index[layer] >= 0, one_hot.argmax(-1), class_count - 1)
            weights = torch.tensor([1] * (class_count - 1) + [0.1], dtype=torch.float64)
            classification = functional.cross_entropy(scores.mT, classes, weights)
        elif class_loss == "focal":
            classification = ops.sigmoid_focal_loss(scores, one_hot, reduction="sum") / count
        else:
            target = one_hot * quality[layer, ..., None]
            weights = 0.75 * scores.detach().sigmoid() ** 2 * (1 - one_hot) + target
            entropy = functional.binary_cross_entropy_with_logits(scores, target, reduction="none")
            classification = (weights * entropy).sum() / count
        giou = ops.generalized_box_iou_loss(*corners, "sum", eps=0) / count
        terms.append(torch.stack([classification, (pair[0] - pair[1]).abs().sum() / count, giou]))
    terms = torch.stack(terms).T
    return terms.detach().numpy(), torch.autograd.grad(weigh_terms(terms), (pred_boxes, logits))


def weigh_terms(terms):
    return sum((weight * term).sum() for weight, term in zip(TERM_WEIGHTS, terms, strict=False))


def compute_gradients(batch, device="cpu", **options):
    tensors = [torch.as_tensor(x, device=device) for x in batch]
    predictions = [x.requires_grad_() for x in tensors[2:]]
    loss = compute_loss(tensors, lambda x: x, **options)
    return loss, [x.cpu() for x in torch.autograd.grad(weigh_terms(loss), predictions)]


@each_class_loss
@pytest.mark.parametrize("counts", [(3, 0, 5), (12, 1, 2)], ids=["sparse", "crowded"])
@not_on_jax
def test_detr_loss_equals_dense_loss(backend, class_loss, counts):
    batch = create_batch(2, counts=counts)
    loss = compute_loss(batch, backend, class_loss=class_loss)
    for actual, expected in zip(loss, compute_dense_loss(batch, class_loss)[0], strict=False):
        backend.assert_close(actual, expected)


@each_class_loss
@pytest.mark.parametrize("engine", ["numba", "array", "portable", "triton"])
def test_detr_loss_gradients_equal_dense_gradients(class_loss, engine):
    pytest.importorskip(engine if engine in ("numba", "triton") else "numpy")
    batch = create_batch(2)
    device = "cuda" if engine == "triton" and torch.cuda.is_available() else "cpu"
    with ac.engine(engine):
        _, gradients = compute_gradients(batch, device, class_loss=class_loss)
    for actual, expected in zip(gradients, compute_dense_loss(batch, class_loss)[1], strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.slow
def test_detr_loss_has_jax_gradients_under_jit():
    jax, batch = pytest.importorskip("jax"), create_batch(2)

    def compute_total(*predictions):
        arrays = *batch[:2], *predictions
        return weigh_terms(compute_loss(arrays, jax.numpy.asarray, class_loss="varifocal"))

    gradients = jax.jit(jax.grad(compute_total, (0, 1)))(*batch[2:])
    for actual, expected in zip(gradients, compute_dense_loss(batch, "varifocal")[1], strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-6)


@each_class_loss
def test_detr_loss_without_objects_has_zero_box_gradients(class_loss):
    batch = create_batch(2, counts=(0, 0))
    loss, (box_gradient, logit_gradient) = compute_gradients(batch, class_loss=class_loss)
    np.testing.assert_allclose(
        torch.stack(loss[:3]).detach(), compute_dense_loss(batch, class_loss)[0], rtol=1e-5
    )
    assert not box_gradient.any()
    assert logit_gradient.all()


@each_class_loss
@pytest.mark.parametrize("name", ["pred_boxes", "pred_logits"])
@pytest.mark.parametrize("queries", [slice(1), slice(None)], ids=["one", "all"])
def test_nan_query_makes_only_its_layer_nan(class_loss, name, queries):
    batch = create_batch(2)
    getattr(batch, name)[1, 0, queries] = math.nan
    loss, gradients = compute_gradients(batch, class_loss=class_loss)
    assert torch.stack(loss[:3]).isnan().tolist() == [[False, True]] * 3
    assert all(x[1].isnan().any() and x[0].isfinite().all() for x in gradients)
    assert loss.match.positive[1, 0].sum() == (3 if queries.stop else 0)


@pytest.mark.parametrize("normalizer", [4, np.array([4.0])])
def test_normalizer_replaces_object_count(normalizer):
    batch = create_batch(2)
    loss = compute_loss(batch, class_loss="focal", normalizer=normalizer)
    np.testing.assert_allclose(loss[:3], compute_dense_loss(batch, "focal")[0] * 8 / 4, rtol=1e-5)


@not_on_jax
def test_matched_index_replaces_matching_and_skips_padding(backend):
    batch, index = create_batch(2), np.array([0, 4, 0, -1, -1, -1, -1, -1, -1])
    loss = compute_loss(batch, backend, class_loss="focal", matched_index=backend(index))
    expected = np.where(batch.labels[:, index] >= 0, index, -1)
    backend.assert_equal(loss.match.index, [expected, expected])
    distances = abs(batch.pred_boxes - batch.boxes[:, index]).sum(-1) * (expected >= 0)
    backend.assert_close(loss.l1, distances.sum((1, 2)) / 8)


@pytest.mark.parametrize("keep_empty", [False, True])
def test_keep_empty_matches_zero_width_object(keep_empty):
    batch = create_batch(1)
    batch.boxes[0, 1, 2] = 0
    loss = compute_loss(batch, class_loss="focal", keep_empty=keep_empty)
    assert loss.match.counts[0, 0, :3].tolist() == [1, keep_empty, 1]
    assert np.isfinite(loss[:3]).all()


def test_detr_loss_accepts_corners_lists_and_no_layer_axis():
    batch = create_batch(1)
    boxes, pred_boxes = (ac.convert(x, "cxcywh", "xyxy") for x in batch[::2])
    masks = batch.labels >= 0
    lists = [[x[mask] for x, mask in zip(y, masks, strict=True)] for y in (boxes, batch.labels)]
    loss = ac.losses.compute_detr_loss(
        pred_boxes[0], batch.pred_logits[0], *lists, class_loss="softmax"
    )
    np.testing.assert_allclose(loss[:3], compute_dense_loss(batch, "softmax")[0][:, 0], rtol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_gives_float32_loss_despite_float64_objects(dtype):
    boxes, labels, *predictions = map(torch.from_numpy, create_batch(2))
    halves = [x.to(dtype) for x in predictions]
    expected, _ = compute_gradients(
        (boxes, labels, *[x.float() for x in halves]), class_loss="varifocal"
    )
    loss, gradients = compute_gradients((boxes.double(), labels, *halves), class_loss="varifocal")
    torch.testing.assert_close(loss[:3], expected[:3])
    assert [x.dtype for x in gradients] == [dtype, dtype]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {"labels": x.labels + 1, "class_loss": "softmax"}, "labels must be below 3"),
        (lambda x: {"boxes": x.boxes * 640}, "boxes must be finite, normalized"),
        (lambda x: {"pred_boxes": x.pred_boxes * 640}, "must have the same unit"),
        (lambda x: {"boxes": -x.boxes, "keep_empty": True}, "not inverted"),
        (lambda _: {"box_format": "xyxy"}, "not inverted, .* box_format='xyxy'"),
        (lambda x: {"boxes": x.boxes[0], "labels": x.labels[0]}, r"shape \(B, G, 4\)"),
        (lambda _: {"class_loss": "bce"}, "class_loss must be one of"),
        (lambda _: {"background_weight": 0.1}, "background_weight requires class_loss 'softmax'"),
        (lambda _: {"class_loss": "softmax", "gamma": 2}, "alpha and gamma require"),
        (lambda _: {"normalizer": np.ones(3)}, "normalizer must be one number"),
        (lambda _: {"matched_index": np.arange(9)}, "matched_index must be below .* 5, got 8"),
        (lambda _: {"matched_index": np.arange(4)}, r"matched_index must have shape \(3, 9\)"),
    ],
)
def test_detr_loss_rejects_invalid_arguments(change, message):
    batch = create_batch(2)
    with pytest.raises(ValueError, match=message):
        compute_detr_loss(**batch._asdict() | {"class_loss": "focal"} | change(batch))


@each_class_loss
def test_detr_loss_launch_count(class_loss):
    from tests.engines.launches import count_launches

    batch = create_batch(7, counts=[20] * 16, query_count=300, class_count=80)
    boxes, labels, *predictions = map(KERNEL_BACKENDS[0], batch)
    predictions = [x.requires_grad_() for x in predictions]
    compute = partial(compute_detr_loss, *predictions, boxes, labels)
    gradients = [torch.ones(7, device=boxes.device)] * 3
    with ac.engine("triton"):
        count = count_launches(
            lambda: torch.autograd.grad(compute(class_loss=class_loss)[:3], predictions, gradients),
            stub=True,
        )
    assert count.total <= 16, count
    assert count.synchronizations == 0


def test_detr_loss_skips_inverted_corners_that_are_padding():
    boxes = [[[0.1, 0.1, 0.5, 0.5], [0.5, 0.5, 0.2, 0.2], [0, 0, 0, 0]]]
    pred_boxes = [[[0.1, 0.1, 0.5, 0.5]] * 3]
    loss = ac.losses.compute_detr_loss(
        pred_boxes, np.zeros((1, 3, 2)), boxes, [[0, -1, 0]], class_loss="focal"
    )
    assert loss.match.counts.tolist() == [[1, 0, 0]]


def test_detr_loss_takes_torchvision_boxes_in_box_format():
    tv_tensors = pytest.importorskip("torchvision.tv_tensors")
    boxes = tv_tensors.BoundingBoxes([[0.5, 0.5, 0.2, 0.2]], format="CXCYWH", canvas_size=(1, 1))
    arguments = torch.tensor([[[0.5, 0.5, 0.2, 0.4]]]), torch.zeros(1, 1, 2), [boxes], [[0]]
    assert compute_detr_loss(*arguments, class_loss="focal").l1.item() == pytest.approx(0.2)
    with pytest.raises(ValueError, match="format CXCYWH, and must be xywh"):
        compute_detr_loss(*arguments, class_loss="focal", box_format="xywh")
