import numpy as np
import pytest

import anchorcore as ac
from tests.rotated.polygons import moved, on_lattice, random_boxes

torch = pytest.importorskip("torch")


def compute_loss(pairs, kind):
    return ac.rotated.iou_loss(pairs[..., :5], pairs[..., 5:], kind=kind)


def compute_torch_gradient(pairs, kind):
    pairs = torch.tensor(pairs, requires_grad=True)
    compute_loss(pairs, kind).sum().backward()
    return pairs.grad.numpy()


def compute_jax_gradient(pairs, kind):
    jax = pytest.importorskip("jax")
    return np.asarray(jax.grad(lambda x: compute_loss(x, kind).sum())(jax.numpy.asarray(pairs)))


def generate_degenerate_pairs(n=500):
    """Pair boxes at random, with shared edges and corners, and with nearly parallel edges."""
    rng = np.random.default_rng(0)
    parts = [random_boxes(rng, n, 2, extent=40)]
    for turns in (1, 4, 8):
        parts += [moved(on_lattice(rng, n, 2, turns=turns), angle, (0, 0)) for angle in (0, 0.7)]
    parts.append(random_boxes(rng, n, 2, extent=40))
    parts[-1][..., 4] = rng.choice([0, 1e-30, 1e-14, 1e-9, 1e-7, -1e-7], (n, 2))
    return np.concatenate(parts).reshape(-1, 10)


@pytest.mark.parametrize(
    ("compute_gradient", "dtype", "kind"),
    [
        (compute_torch_gradient, np.float32, "iou"),
        (compute_torch_gradient, np.float64, "iou"),
        (compute_torch_gradient, np.float32, "probiou"),
        (compute_torch_gradient, np.float64, "probiou"),
        pytest.param(compute_jax_gradient, np.float32, "iou", marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_gradients_lie_between_the_one_sided_differences(compute_gradient, kind, dtype):
    pairs, step = generate_degenerate_pairs(), 1e-5
    if kind == "probiou":  # its square root amplifies rounding errors for equal Gaussians
        pairs[compute_loss(pairs, kind) < 1e-3, 0] += 1
    points = pairs[:, None]
    differences = [
        (compute_loss(points + h * np.eye(10), kind) - compute_loss(points, kind)) / h
        for h in (step, -step)
    ]
    result = compute_gradient(pairs.astype(dtype), kind)
    np.testing.assert_allclose(result, np.clip(result, *np.sort(differences, axis=0)), atol=1e-4)
    assert np.isfinite(result).all()


@pytest.mark.parametrize("kind", ["iou", "probiou"])
def test_gradient_is_zero_for_identical_boxes(kind):
    pairs = generate_degenerate_pairs().astype(np.float32)
    np.testing.assert_allclose(compute_torch_gradient(np.tile(pairs[:, :5], 2), kind), 0, atol=1e-6)


@pytest.mark.parametrize("kind", ["iou", "probiou"])
def test_gradient_is_finite_for_empty_boxes(kind):
    pairs, rng = generate_degenerate_pairs().astype(np.float32), np.random.default_rng(1)
    pairs[:, [2, 3, 7, 8]] *= rng.choice([1, 0, -1], (len(pairs), 4))
    pairs[::2, [0, 1, 5, 6]] = 0
    assert np.isfinite(compute_torch_gradient(pairs, kind)).all()


@pytest.mark.parametrize("kind", ["iou", "probiou"])
def test_gradient_descent_through_the_coder_converges(kind):
    anchors, target = torch.tensor([[20, 20, 30, 10, 0.0]]), torch.tensor([[24, 17, 22, 8, 0.6]])
    coder = ac.rotated.Delta(frame="anchor", weights=[1] * 5)
    deltas = torch.zeros(1, 5, requires_grad=True)
    for step in range(120):
        boxes = coder.decode(deltas, anchors=anchors)
        value = ac.rotated.iou_loss(boxes, target, kind=kind, reduction="sum")
        deltas = deltas - 0.1 * 0.96**step * torch.autograd.grad(value, deltas)[0]
    assert ac.rotated.aligned_iou(boxes, target) > 0.95


@pytest.mark.slow
def test_fixed_shape_functions_run_on_meta_tensors():
    boxes, scores = torch.empty(2, 6, 5, device="meta"), torch.empty(2, 6, 3, device="meta")
    anchors = ac.rotated.anchors(ac.anchors.points(16, [8], like=boxes), [0, 1])
    match = ac.rotated.max_iou(anchors, boxes, ignore=boxes)
    coder = ac.rotated.Delta(frame="anchor", weights=[1] * 5)
    assert match.targets(boxes, scores[..., 0], coder=coder, background=0).boxes.shape == (2, 8, 5)
    assert ac.rotated.from_corners(ac.rotated.to_corners(boxes)).shape == (2, 6, 5)
    assert ac.rotated.iou(boxes, boxes).shape == (2, 6, 6)
    assert ac.rotated.detect(boxes, scores, max_candidates=4).boxes.shape == (2, 300, 5)
