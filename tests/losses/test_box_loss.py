import math

import numpy as np
import pytest

import anchorcore as ac
from anchorcore.losses import compute_box_loss
from tests.losses.inputs import POINTS, compute_with_gradient, create_inputs, with_gradients
from tests.marks import not_on_jax

torch = pytest.importorskip("torch")
functional = torch.nn.functional

INPUTS = create_inputs()
DELTA = ac.coders.Delta(weights=(10, 10, 5, 5))
ROTATED_BOXES = np.concatenate(
    [ac.convert(INPUTS.boxes, "xyxy", "cxcywh"), INPUTS.quality[:, :3, None]], -1
)
#: The kind, the coder, and the number of columns in a prediction.
CASES = {
    "l1": ("l1", DELTA, 4),
    "smooth_l1": ("smooth_l1", ac.coders.Distance(unit="strides"), 4),
    "giou": ("giou", DELTA, 4),
    "dfl": ("dfl", ac.coders.DFL(3), 12),
    "diou_of_bins": ("diou", ac.coders.DFL(3), 12),
    "probiou": ("probiou", ac.rotated.DFL(2), 9),
}
with_cases = pytest.mark.parametrize("case", CASES)


def create_pred(case):
    shape = *INPUTS.index.shape, CASES[case][2]
    return np.random.default_rng(1).normal(size=shape).astype(np.float32)


def get_boxes(case):
    return ROTATED_BOXES if case == "probiou" else INPUTS.boxes


def compute_dense_loss(pred, case):
    """Return each anchor's loss in `INPUTS`, from dense targets."""
    (kind, coder, _), anchors = CASES[case], POINTS.to(pred)
    boxes = torch.tensor(np.take_along_axis(get_boxes(case), INPUTS.index[..., None], 1)).double()
    with ac.engine("portable"):
        codes, decoded = coder.encode(boxes, anchors=anchors), coder.decode(pred, anchors=anchors)
        if kind == "l1":
            loss = (pred - codes).abs().sum(-1)
        elif kind == "smooth_l1":
            loss = functional.smooth_l1_loss(pred, codes, reduction="none").sum(-1)
        elif kind == "dfl":
            lower, lower_weight, upper_weight = coder.bin_targets(codes)
            entropy = -pred.unflatten(-1, (4, -1)).log_softmax(-1)
            left, right = (entropy.gather(-1, lower[..., None] + n)[..., 0] for n in (0, 1))
            loss = (left * lower_weight + right * upper_weight).mean(-1)
        else:
            loss = (ac.rotated if kind == "probiou" else ac).iou_loss(decoded, boxes, kind=kind)
    return loss * torch.tensor((INPUTS.index >= 0) * INPUTS.quality)


def compute_loss(backend, pred, case, inputs=INPUTS, **options):
    (kind, coder, _), match = CASES[case], inputs.create_match(backend)
    boxes, weights = backend(get_boxes(case)), backend(INPUTS.quality)
    return compute_box_loss(pred, match, boxes, kind=kind, coder=coder, weights=weights, **options)


@not_on_jax
@with_cases
def test_loss_equals_dense_loss(backend, case):
    expected = compute_dense_loss(torch.tensor(create_pred(case)).double(), case).sum()
    backend.assert_close(compute_loss(backend, backend(create_pred(case)), case), expected)


@with_gradients
@with_cases
def test_gradient_equals_dense_gradient(backend, case):
    pred = create_pred(case)
    _, expected = compute_with_gradient(
        lambda x: compute_dense_loss(x, case), torch.tensor(pred).double()
    )
    _, gradient = compute_with_gradient(lambda x: compute_loss(backend, x, case), backend(pred))
    np.testing.assert_allclose(gradient, expected, rtol=1e-4, atol=1e-6)


def test_jax_gradient_equals_dense_gradient():
    jax, pred = pytest.importorskip("jax"), create_pred("giou")
    _, expected = compute_with_gradient(
        lambda x: compute_dense_loss(x, "giou"), torch.tensor(pred).double()
    )
    differentiate = jax.jit(jax.grad(lambda x: compute_loss(jax.numpy.asarray, x, "giou")))
    np.testing.assert_allclose(differentiate(pred), expected, rtol=1e-4, atol=1e-6)


@not_on_jax
@pytest.mark.parametrize(("reduction", "axes"), [("anchor", ()), ("image", -1)])
def test_reduction_keeps_the_leading_axes(backend, reduction, axes):
    pred = create_pred("l1")
    expected = compute_dense_loss(torch.tensor(pred).double(), "l1").numpy().sum(axes)
    loss = compute_loss(backend, backend(pred), "l1", reduction=reduction, normalizer=4)
    backend.assert_close(loss, expected / 4)


def test_pred_is_a_box_without_a_coder(backend):
    boxes, pred = backend([[0.0, 0, 4, 3]]), backend([[1.0, 0, 5, 3], [0, 0, 1, 1]])
    match = ac.assign.max_iou(pred, boxes)
    backend.assert_close(compute_box_loss(pred, match, boxes, kind="iou"), 0.4)


def test_beta_sets_where_smooth_l1_turns_linear():
    match = ac.assign.max_iou(boxes := [[0, 0, 4, 4]], boxes)
    loss = compute_box_loss([[0.25, 0, 4, 6]], match, boxes, kind="smooth_l1", beta=0.5)
    np.testing.assert_allclose(loss, 0.25**2 + 1.75)


def test_kind_may_be_a_formula():
    def compute_squared_iou(xp, a, b):
        return ac.formulas.iou(xp, a, b) ** 2

    match = ac.assign.max_iou(boxes := [[0, 0, 4, 3]], boxes)
    loss = compute_box_loss([[1, 0, 5, 3]], match, boxes, kind=compute_squared_iou)
    np.testing.assert_allclose(loss, 1 - 0.6**2)


@with_gradients
def test_image_without_objects_has_zero_loss_and_gradient(backend):
    boxes, anchors = backend(np.zeros((0, 4), np.float32)), backend(POINTS.boxes)
    match = ac.assign.max_iou(anchors, boxes)
    loss, gradient = compute_with_gradient(
        lambda x: compute_box_loss(x, match, boxes, kind="giou", coder=DELTA), anchors
    )
    assert loss == 0
    assert not gradient.any()


@with_gradients
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("is_ignored", [False, True])
def test_non_finite_pred_gives_nan_unless_ignored(backend, value, is_ignored):
    image, anchor = np.argwhere((INPUTS.index < 0) & (INPUTS.ignored == is_ignored))[0]
    pred = create_pred("giou")
    pred[image, anchor] = value
    loss, gradient = compute_with_gradient(
        lambda x: compute_loss(backend, x, "giou"), backend(pred)
    )
    assert np.isfinite(loss) == np.isfinite(gradient).all() == is_ignored


@with_gradients
def test_nan_match_quality_gives_nan_in_that_image(backend):
    inputs = create_inputs()
    inputs.quality[1] = math.nan
    loss, gradient = compute_with_gradient(
        lambda x: compute_loss(backend, x, "l1", inputs, reduction="image"),
        backend(create_pred("l1")),
    )
    assert np.isnan(loss).tolist() == np.isnan(gradient).any((1, 2)).tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"kind": "probiou"}, ValueError, "kind must be one of 'l1'"),
        ({"kind": "dfl", "coder": DELTA}, TypeError, "requires a coder such as"),
        ({"coder": "delta"}, TypeError, "coder must be None or a Coder"),
        ({"coder": ac.coders.DFL(4)}, ValueError, r"pred must have shape \(\.\.\., 16\)"),
        ({"coder": ac.coders.DFL(65)}, ValueError, "at most 64 bins, got 65"),
        ({"pred": [[0, 0]]}, ValueError, "pred must have 4 columns"),
        ({"boxes": [[0, 0, 4, 4]] * 2}, ValueError, r"boxes must have shape \(1, 4\)"),
        ({"beta": 1}, ValueError, "beta requires kind 'smooth_l1'"),
        ({"weights": [1, 1]}, ValueError, r"weights must have shape \(1,\)"),
    ],
)
def test_invalid_argument_is_rejected(arguments, error, message):
    boxes = [[0, 0, 4, 4]]
    valid = {"pred": boxes, "match": ac.assign.max_iou(boxes, boxes), "boxes": boxes, "kind": "l1"}
    with pytest.raises(error, match=message):
        compute_box_loss(**valid | arguments)
