"""Compiled backward passes against torch's own differentiation of the array engine."""

import functools

import numpy as np
import pytest
from hypothesis import given, settings

import anchorcore as ac
from anchorcore_backends import primitives
from anchorcore_backends.compiler.ops import OPS
from tests import strategies

torch = pytest.importorskip("torch")
pytest.importorskip("numba")

BOXES = strategies.boxes(70, dtype=np.float64)
compute_ciou_loss = functools.partial(ac.iou_loss, kind="ciou")


def create_leaves(*arrays):
    return [torch.tensor(x, requires_grad=True) for x in arrays]


def generate_box_pair(*shape):
    rng = np.random.default_rng(0)
    return [strategies.random_boxes(rng, *shape, extent=10, dtype=np.float64) for _ in range(2)]


def is_compiled(result):
    """Return whether the autograd graph of `result` contains a compiled map."""
    nodes = [result.grad_fn]
    for node in nodes:
        nodes += [parent for parent, _ in node.next_functions if parent is not None]
    return any(node.name() == "_MapBackward" for node in nodes)


def assert_engines_agree(compute_results, tolerance=1e-9):
    results = []
    for engine in ("numba", "portable"):
        with ac.engine(engine):
            results.append(compute_results())
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance, equal_nan=True)


def assert_same_gradients(function, *arrays, tolerance=1e-9):
    def compute_results():
        result = function(*(inputs := create_leaves(*arrays)))
        compiled.append(is_compiled(result))
        weights = torch.linspace(-1, 2, result.numel(), dtype=result.dtype).reshape(result.shape)
        return result, torch.autograd.grad(result, inputs, weights, allow_unused=True)

    compiled = []
    assert_engines_agree(compute_results, tolerance)
    assert compiled == [True, False]


OPERATIONS = {
    "arithmetic": lambda xp, a, b: -(a * b - a / b) + a**2 + 3 / a,
    "powers": lambda xp, a, b: a**3 + 2.0**b + a**0,
    "where": lambda xp, a, b: xp.where(a < b, a * b, 1.0) + xp.where(a == 0, b, a),
    "isfinite": lambda xp, a, b: xp.where(xp.isfinite(a), a, b),
    "astype": lambda xp, a, b: xp.astype(a, b.dtype) * xp.astype(a < b, b.dtype),
    "stop_gradient": lambda xp, a, b: xp.stop_gradient(a * b) * a,
}
for _name in ("pow", "atan2", "minimum", "maximum"):
    OPERATIONS[_name] = lambda xp, a, b, name=_name: getattr(xp, name)(a, b)
for _name in sorted(set(OPS) - set(OPERATIONS)):
    if OPS[_name].arity == 1 and OPS[_name].derivative:
        OPERATIONS[_name] = lambda xp, a, b, name=_name: getattr(xp, name)(a) * b


@pytest.mark.parametrize("name", OPERATIONS)
def test_operation_derivative_matches_torch(name):
    a, b = np.meshgrid(*[[-2.0, -0.5, 0.0, 0.5, 1.0, 3.0, np.nan]] * 2)
    assert_same_gradients(lambda *x: primitives.map_rows(OPERATIONS[name], values=x), a, b)


@pytest.mark.parametrize("kind", ac.formulas.OVERLAPS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-9), (np.float32, 1e-4)])
@settings(max_examples=8)
@given(BOXES, BOXES)
def test_iou_loss_gradients_match_torch(kind, dtype, tolerance, pred, target):
    target[:10] = pred[:10]
    loss = functools.partial(ac.iou_loss, kind=kind)
    assert_same_gradients(loss, pred.astype(dtype), target.astype(dtype), tolerance=tolerance)


@pytest.mark.parametrize("kind", ["iou", "iof", "probiou"])
@settings(max_examples=8)
@given(BOXES, BOXES, strategies.generators)
def test_rotated_iou_loss_gradients_match_torch(kind, pred, target, rng):
    # Angle 0 makes exact ties. At other angles, the last bit of a sine would break them.
    angles = rng.uniform(-3, 3, (2, 70, 1)) * (rng.random((70, 1)) < 0.7)
    target[:10], angles[:, :10] = pred[:10], 0
    boxes = np.concatenate([ac.convert(np.stack([pred, target]), "xyxy", "cxcywh"), angles], -1)
    assert_same_gradients(functools.partial(ac.rotated.iou_loss, kind=kind), *boxes, tolerance=1e-7)


@pytest.mark.parametrize(
    "coder", [ac.coders.Delta(weights=(10, 10, 5, 5)), ac.coders.Distance(unit="anchors")]
)
@settings(max_examples=8)
@given(strategies.boxes(2, 70, dtype=np.float64), BOXES)
def test_coder_gradients_match_torch(coder, rows, anchors):
    assert_same_gradients(lambda x, y: coder.encode(x, anchors=y), rows, anchors)
    assert_same_gradients(lambda x, y: coder.decode(x, anchors=y), rows - 50, anchors)


def test_dfl_gradient_matches_torch():
    logits = np.random.default_rng(0).integers(-3, 3, (2, 21, 64)).astype(np.float64)
    assert_same_gradients(ac.coders.DFL(16).distances, logits)


@pytest.mark.parametrize(
    "shapes", [((), ()), ((0,), (1,)), ((3, 1), (5,)), ((), (2, 20)), ((2, 1, 3), (1, 4, 1))]
)
def test_broadcast_gradients_match_torch(shapes):
    assert_same_gradients(
        compute_ciou_loss, generate_box_pair(*shapes[0])[0], generate_box_pair(*shapes[1])[1]
    )


def compute_multiple_results(xp, row, scale, count, flag, number):
    return {
        "row": (row[1] * scale, 1.0, row[0] * number),
        "column": xp.where(flag, row[0], scale) * xp.astype(count, scale.dtype),
        "constant": xp.stop_gradient(row[0]) + number,
        "index": count + 1,
    }


@pytest.mark.parametrize("used", [["row"], ["column"], ["column", "row"]])
def test_multiple_results_with_mixed_arguments_match_torch(used):
    def compute_results():
        rows, scale = create_leaves(generate_box_pair(6)[0].T.copy(), np.array(1.5))
        count = torch.arange(6)
        results = primitives.map_rows(
            compute_multiple_results, rows.T, values=[scale, count, count > 2, 0.25]
        )
        assert [x.requires_grad for x in results.values()] == [True, True, False, False]
        sum(results[name].square().sum() for name in used).backward()
        return results, rows.grad, scale.grad

    assert_engines_agree(compute_results)


def test_tensor_in_formula_closure_is_rejected():
    weight, pred, target = create_leaves(np.array(2.0), *generate_box_pair(5))
    for boxes in (pred, pred.detach()):
        with pytest.raises(TypeError, match="constants must be Python numbers"):
            ac.aligned_iou(boxes, target.detach(), kind=lambda xp, a, b: a[0] * weight)


def test_in_place_updates_keep_gradients_correct():
    def compute_results():
        (leaf,) = create_leaves(generate_box_pair(5)[0])
        boxes = leaf * 2
        boxes[:] = ac.convert(boxes, "cxcywh", "xyxy")
        ac.convert(boxes, "xyxy", "xywh").mul_(3).square().sum().backward()
        return leaf.grad

    assert_engines_agree(compute_results)


@pytest.mark.parametrize("dependent", [False, True])
def test_double_backward_matches_torch(dependent):
    def compute_results():
        pred, target = create_leaves(*generate_box_pair(9))
        loss = (
            compute_ciou_loss(pred, pred.flip(0) * target / 20 if dependent else target)
            .square()
            .sum()
        )
        first = torch.autograd.grad(loss, [pred, target], create_graph=True)
        return first, torch.autograd.grad(sum(g.square().sum() for g in first), [pred, target])

    assert_engines_agree(compute_results)
    assert_same_gradients(lambda x: compute_ciou_loss(x, x), generate_box_pair(9)[0])


def test_gradients_match_finite_differences():
    diou, inputs = functools.partial(ac.iou_loss, kind="diou"), create_leaves(*generate_box_pair(3))
    assert torch.autograd.gradcheck(diou, inputs, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(diou, inputs, check_fwd_over_rev=True)


def test_function_transforms_match_torch():
    def compute_results():
        pred, target = create_leaves(*generate_box_pair(4))
        loss = compute_ciou_loss(pred, target)
        return (
            torch.func.vmap(torch.func.grad(compute_ciou_loss))(pred, target),
            torch.func.hessian(lambda x: compute_ciou_loss(x, target).sum())(pred),
            torch.func.vmap(lambda scale: scale * compute_ciou_loss(pred, target))(torch.ones(2)),
            torch.func.vmap(lambda g: torch.autograd.grad(loss, pred, g))(torch.eye(4).double()),
        )

    assert_engines_agree(compute_results)


def test_checkpointed_gradients_match_torch():
    from torch.utils.checkpoint import checkpoint

    assert_same_gradients(
        functools.partial(checkpoint, compute_ciou_loss, use_reentrant=False), *generate_box_pair(5)
    )


@pytest.mark.slow
def test_torch_compile_gives_eager_gradients():
    compiled = torch.compile(
        lambda a, b: compute_ciou_loss(a, b).sum(), backend="aot_eager", fullgraph=True
    )
    inputs = create_leaves(*generate_box_pair(5))
    expected = torch.autograd.grad(compute_ciou_loss(*inputs).sum(), inputs)
    torch.testing.assert_close(torch.autograd.grad(compiled(*inputs), inputs), expected)
