"""The YOLO loss against its parts. `tests/integrations` compares it with ultralytics."""

import math

import numpy as np
import pytest

import anchorcore as ac
from anchorcore.losses import compute_box_loss, compute_class_loss, compute_yolo_loss
from tests.backends import KERNEL_BACKENDS
from tests.losses.inputs import POINTS, compute_with_gradient, create_inputs, with_gradients
from tests.marks import not_on_jax

INPUTS, BINS = create_inputs(), 3
BOX_LOGITS = np.random.default_rng(2).normal(size=(3, len(POINTS), 4 * BINS)).astype(np.float32)
REGIONS = np.tile(np.float32([24, 0, 40, 24]), (3, 1, 1))


def compute_loss(backend, box_logits, class_logits, **options):
    points, boxes, labels = POINTS.to(box_logits), backend(INPUTS.boxes), backend(INPUTS.labels)
    return compute_yolo_loss(box_logits, class_logits, points, boxes, labels, **options)


def compose_loss(box_logits, **options):
    """Return the three terms from the public assigner and the two general losses."""
    coder, probabilities = ac.coders.DFL(BINS), 1 / (1 + np.exp(-INPUTS.logits))
    pred_boxes = coder.decode(box_logits, anchors=POINTS)
    match = ac.assign.task_aligned(
        POINTS, INPUTS.boxes, INPUTS.labels, pred_boxes, probabilities, **options
    )
    assert match.quality.sum() > 1
    shared = {"normalizer": match.quality.sum(), "weights": match.quality, "coder": coder}
    class_loss = compute_class_loss(
        INPUTS.logits, match, INPUTS.labels, kind="bce", quality=match.quality
    )
    return (
        compute_box_loss(box_logits, match, INPUTS.boxes, kind="ciou", **shared),
        class_loss / match.quality.sum(),
        compute_box_loss(box_logits, match, INPUTS.boxes, kind="dfl", **shared),
    )


@not_on_jax
@pytest.mark.parametrize(
    "options",
    [{}, {"top_k": 3, "max_positives": 1}, {"ignore": REGIONS, "valid": INPUTS.labels > 1}],
    ids=["default", "one_to_one", "ignore"],
)
def test_terms_equal_the_composition_of_general_losses(backend, options):
    converted = {key: backend(x) if isinstance(x, np.ndarray) else x for key, x in options.items()}
    loss = compute_loss(backend, backend(BOX_LOGITS), backend(INPUTS.logits), **converted)
    with ac.engine("array"):
        expected = compose_loss(BOX_LOGITS, **options)
    for term, expected_term in zip(loss, expected, strict=False):
        backend.assert_close(term, expected_term, rtol=1e-4)
    assert loss.angle is None


@pytest.mark.slow
def test_jax_gradient_equals_torch_gradient():
    jax, torch = pytest.importorskip("jax"), pytest.importorskip("torch")

    def compute_total(backend, x):
        return sum(compute_loss(backend, x, backend(INPUTS.logits))[:3])

    _, expected = compute_with_gradient(
        lambda x: compute_total(torch.tensor, x), torch.tensor(BOX_LOGITS)
    )
    gradient = jax.jit(jax.grad(lambda x: compute_total(jax.numpy.asarray, x)))(BOX_LOGITS)
    np.testing.assert_allclose(gradient, expected, rtol=1e-3, atol=1e-6)


@with_gradients
def test_batch_without_objects_has_zero_box_terms_and_gradients(backend):
    box_logits = backend(np.zeros((1, 4, 4 * BINS), np.float32)).requires_grad_()
    class_logits = backend(np.zeros((1, 4, 1), np.float32))
    boxes, labels = backend(np.zeros((1, 0, 4), np.float32)), backend(np.zeros((1, 0), np.int64))
    points = ac.anchors.points(16, [8], like=boxes)
    loss = compute_yolo_loss(box_logits, class_logits, points, boxes, labels)
    (loss.box + loss.distribution).backward()
    np.testing.assert_allclose([term.item() for term in loss[:3]], [0, 4 * math.log(2), 0])
    assert not box_logits.grad.any()


@with_gradients
def test_half_precision_heads_give_the_loss_of_their_float32_values(backend):
    heads = [backend(x.astype(np.float16)) for x in (BOX_LOGITS, INPUTS.logits)]
    expected = compute_loss(backend, *(x.float() for x in heads))
    for term, expected_term in zip(compute_loss(backend, *heads)[:3], expected, strict=False):
        assert term.dtype == expected_term.dtype
        backend.assert_close(term, expected_term.item())


@with_gradients
@pytest.mark.parametrize("head", [0, 1], ids=["box_logits", "class_logits"])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_non_finite_prediction_gives_nan_loss_and_gradient(backend, head, value):
    heads = [backend(BOX_LOGITS), backend(INPUTS.logits)]
    heads[head][0, 4, 0] = value

    def compute_total(x):
        return sum(compute_loss(backend, *heads[:head], x, *heads[head + 1 :])[:3])

    loss, gradient = compute_with_gradient(compute_total, heads[head])
    assert np.isnan(loss)
    assert np.isnan(gradient).any()


@pytest.mark.slow
@pytest.mark.parametrize("backend", KERNEL_BACKENDS[:1], ids=str, indirect=True)
@pytest.mark.parametrize(("bins", "max_positives"), [(16, None), (1, 1)], ids=["yolo11", "yolo26"])
def test_loss_and_gradient_take_at_most_16_gpu_operations(backend, bins, max_positives):
    import torch

    from tests.engines.launches import count_launches

    boxes, labels = backend(np.zeros((4, 200, 4), np.float32)), backend(np.zeros((4, 200), int))
    points, one = ac.anchors.points(640, [8, 16, 32], like=boxes), boxes.new_ones(())
    heads = [boxes.new_empty(4, n, 8400).half().requires_grad_() for n in (4 * bins, 80)]

    def run_step():
        views = (head.mT for head in heads)
        loss = compute_yolo_loss(*views, points, boxes, labels, max_positives=max_positives)
        torch.autograd.grad(loss[:3], heads, [one] * 3)

    count = count_launches(run_step, stub=True)
    assert count.total <= 16, count
    assert count.synchronizations == 0


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"points": POINTS.centers}, TypeError, "points must be Anchors"),
        ({"box_logits": BOX_LOGITS.mT}, ValueError, r"box_logits must have shape \(B, 21, "),
        ({"box_logits": np.zeros((3, 21, 260))}, ValueError, "at most 64 bins, got 65"),
        ({"class_logits": INPUTS.logits[:2]}, ValueError, r"class_logits must have shape \(3, 21"),
        ({"angles": INPUTS.logits}, ValueError, r"angles must have shape \(3, 21\)"),
        ({"angles": INPUTS.quality}, ValueError, r"boxes must have shape \(\.\.\., N, 5\)"),
        ({"boxes": INPUTS.boxes[:2]}, ValueError, r"boxes must have shape \(3, 3, 4\)"),
        ({"labels": INPUTS.labels + 1}, ValueError, "labels must"),
    ],
)
def test_invalid_argument_is_rejected(arguments, error, message):
    heads = {"box_logits": BOX_LOGITS, "class_logits": INPUTS.logits}
    objects = {"points": POINTS, "boxes": INPUTS.boxes, "labels": INPUTS.labels}
    with pytest.raises(error, match=message):
        compute_yolo_loss(**heads | objects | arguments)
