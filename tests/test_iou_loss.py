import numpy as np
import pytest
from hypothesis import given

import anchorcore as ac
from tests import strategies
from tests.marks import not_on_jax

KINDS = ["iou", "giou", "diou", "ciou"]


@pytest.fixture
def compute_gradients(backend):
    """A function that returns the summed loss's gradients with respect to both arguments."""
    if backend.library not in ("torch", "cuda", "jax"):
        pytest.skip("this library has no gradients")

    def compute(pred, target, kind):
        def compute_loss(*boxes):
            return ac.iou_loss(*boxes, kind=kind, reduction="sum")

        arguments = backend(pred), backend(target)
        if backend.library == "jax":
            return backend.module.grad(compute_loss, (0, 1))(*arguments)
        return backend.module.autograd.grad(
            compute_loss(*(x.requires_grad_() for x in arguments)), arguments
        )

    return compute


@pytest.mark.parametrize("kind", KINDS)
def test_values_equal_torchvision(backend, reference, kind):
    ref = reference("overlaps")
    pred, target, expected = backend(ref["pred"]), backend(ref["target"]), ref[f"{kind}_loss"]
    for reduction, reduce in ("none", np.array), ("sum", np.sum), ("mean", np.mean):
        loss = ac.iou_loss(pred, target, kind=kind, reduction=reduction)
        backend.assert_close(loss, reduce(expected), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("kind", KINDS)
def test_gradients_equal_torchvision(backend, compute_gradients, reference, kind):
    ref = reference("overlaps")
    pred_gradient, target_gradient = compute_gradients(ref["pred"], ref["target"], kind)
    backend.assert_close(pred_gradient, ref[f"{kind}_grad_pred"], rtol=1e-6, atol=1e-7)
    backend.assert_close(target_gradient, ref[f"{kind}_grad_target"], rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("kind", [*KINDS, "iof", "ios"])
def test_gradients_are_finite_for_degenerate_boxes(backend, compute_gradients, kind):
    lattice = np.indices([3] * 8).reshape(8, -1).T  # points, lines, inverted, equal, touching
    boxes = np.concatenate([lattice * unit for unit in (1e-4, 1, 1e4)], dtype=np.float32)
    for gradient in compute_gradients(boxes[:, :4], boxes[:, 4:], kind):
        assert np.isfinite(backend.numpy(gradient)).all()


@not_on_jax
@given(pred=strategies.boxes(19), target=strategies.boxes(19))
def test_losses_are_finite_and_not_negative(backend, pred, target):
    for kind in KINDS:
        loss = backend.numpy(ac.iou_loss(backend(pred), backend(target), kind=kind))
        assert ((loss > -1e-6) & (loss <= 2.5)).all()


@not_on_jax
def test_ciou_values_for_degenerate_predictions(backend):
    pred = backend([[2.0, 5, 8, 5], [4, 5, 4, 5], [2, 3, 12, 9]])
    target = backend([[0.0, 0, 10, 10], [0, 0, 10, 10], [2, 3, 12, 9]])
    backend.assert_close(ac.iou_loss(pred, target, kind="ciou"), [1.05, 1.055, 0])


@pytest.mark.parametrize("reduction", ["sum", "mean"])
@not_on_jax
def test_empty_input_gives_zero_loss(backend, reduction):
    empty = backend.floats(np.zeros((0, 4)))
    backend.assert_equal(ac.iou_loss(empty, empty, kind="giou", reduction=reduction), 0)


@not_on_jax
def test_empty_input_is_differentiable(backend, compute_gradients):
    empty = np.zeros((0, 4), np.float32)
    backend.assert_equal(compute_gradients(empty, empty, "ciou")[0], empty)


@pytest.mark.parametrize("kind", ["iou", "giou", "diou", "iof", "ios"])
def test_pairwise_gradient_matches_finite_differences(kind):
    torch = pytest.importorskip("torch")
    boxes = strategies.random_boxes(np.random.default_rng(0), 2, 3, extent=20, dtype=np.float64)
    arguments = [torch.tensor(x, requires_grad=True) for x in boxes]
    assert torch.autograd.gradcheck(lambda a, b: ac.iou(a, b, kind=kind), arguments)


def test_float16_predictions_receive_a_gradient():
    torch = pytest.importorskip("torch")
    pred = torch.tensor([[0, 0, 400, 300]], dtype=torch.float16, requires_grad=True)
    ac.iou_loss(pred, [[100, -100, 500, 400]], kind="iou", reduction="sum").backward()
    assert pred.grad[0, 2].item() == pytest.approx(-300 / 230_000, rel=1e-3)
