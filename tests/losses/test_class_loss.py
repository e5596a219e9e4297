import math

import numpy as np
import pytest

import anchorcore as ac
from anchorcore.losses import compute_class_loss
from tests.losses.inputs import CLASS_COUNT, compute_with_gradient, create_inputs, with_gradients
from tests.marks import not_on_jax

torch = pytest.importorskip("torch")
functional = torch.nn.functional

INPUTS = create_inputs()
CLASS_WEIGHTS = np.linspace(0.5, 2, CLASS_COUNT, dtype=np.float32)
OPTIONS = [
    {"kind": "bce", "quality": INPUTS.quality, "class_weights": CLASS_WEIGHTS},
    {"kind": "focal"},
    {"kind": "focal", "quality": INPUTS.quality, "alpha": 0.4, "gamma": 0.5},
    {"kind": "quality_focal", "quality": INPUTS.quality},
    {"kind": "varifocal", "quality": INPUTS.quality},
    {"kind": "varifocal", "quality": INPUTS.quality, "detach_modulation": True},
    {"kind": "softmax", "background": 0},
    {"kind": "softmax", "background": 0, "class_weights": CLASS_WEIGHTS},
]
with_options = pytest.mark.parametrize("options", OPTIONS, ids=lambda x: "-".join([x["kind"], *x]))


def compute_dense_loss(logits, kind, quality=1.0, class_weights=None, **options):
    """Return each anchor's loss in `INPUTS`, from dense targets and torch's own functions."""
    labels = np.where(INPUTS.index >= 0, np.take_along_axis(INPUTS.labels, INPUTS.index, 1), -1)
    weights = torch.tensor(np.ones(CLASS_COUNT) if class_weights is None else class_weights)
    mask = torch.tensor(~INPUTS.ignored)
    if kind == "softmax":
        classes = torch.tensor(labels).clamp(min=0)
        return mask * functional.cross_entropy(
            logits.mT, classes, weights.double(), reduction="none"
        )
    is_label = torch.tensor(labels[..., None] == np.arange(CLASS_COUNT))
    t, p = is_label * torch.tensor(quality).double()[..., None], logits.sigmoid()
    gamma, alpha = options.get("gamma", 2), options.get("alpha", 0.25)
    modulation = p.detach() if options.get("detach_modulation") else p
    factor = {
        "bce": 1,
        "focal": (t * (1 - p) + (1 - t) * p) ** gamma * (alpha * t + (1 - alpha) * (1 - t)),
        "quality_focal": (t - p).abs() ** gamma,
        "varifocal": torch.where(is_label, t, 0.75 * modulation**gamma),
    }[kind]
    entropy = functional.binary_cross_entropy_with_logits(logits, t, reduction="none")
    return mask * (factor * entropy * weights).sum(-1)


def compute_loss(backend, logits, inputs=INPUTS, **options):
    options = {key: backend(x) if isinstance(x, np.ndarray) else x for key, x in options.items()}
    return compute_class_loss(
        logits, inputs.create_match(backend), backend(inputs.labels), **options
    )


def create_match(backend, index):
    """Return a match of one image with one object."""
    index = np.array(index)
    quality = backend(np.zeros(index.shape, np.float32))
    anchors = backend(np.zeros((len(index), 4), np.float32))
    return ac.assign.Match(backend(index), backend(index < -1), quality, anchors, 1)


@not_on_jax
@with_options
def test_loss_equals_dense_loss(backend, options):
    expected = compute_dense_loss(torch.tensor(INPUTS.logits).double(), **options).sum()
    backend.assert_close(compute_loss(backend, backend(INPUTS.logits), **options), expected)


@with_gradients
@with_options
def test_gradient_equals_dense_gradient(backend, options):
    logits = torch.tensor(INPUTS.logits).double()
    _, expected = compute_with_gradient(lambda x: compute_dense_loss(x, **options), logits)
    _, gradient = compute_with_gradient(
        lambda x: compute_loss(backend, x, **options), backend(INPUTS.logits)
    )
    np.testing.assert_allclose(gradient, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("options", [OPTIONS[1], OPTIONS[6]], ids=["focal", "softmax"])
def test_jax_gradient_equals_dense_gradient(options):
    jax = pytest.importorskip("jax")
    logits = torch.tensor(INPUTS.logits).double()
    _, expected = compute_with_gradient(lambda x: compute_dense_loss(x, **options), logits)
    differentiate = jax.jit(jax.grad(lambda x: compute_loss(jax.numpy.asarray, x, **options)))
    np.testing.assert_allclose(differentiate(INPUTS.logits), expected, rtol=1e-4, atol=1e-6)


@not_on_jax
@pytest.mark.parametrize(("reduction", "axes"), [("anchor", ()), ("image", -1)])
def test_reduction_keeps_the_leading_axes(backend, reduction, axes):
    expected = compute_dense_loss(torch.tensor(INPUTS.logits).double(), "focal").numpy().sum(axes)
    loss = compute_loss(backend, backend(INPUTS.logits), kind="focal", reduction=reduction)
    backend.assert_close(loss, expected)


@not_on_jax
def test_normalizer_divides_each_image_by_at_least_one(backend):
    sums = compute_dense_loss(torch.tensor(INPUTS.logits).double(), "focal").numpy().sum(-1)
    normalizer = np.float32([4, 0, 0.5])
    loss = compute_loss(backend, backend(INPUTS.logits), kind="focal", normalizer=normalizer)
    backend.assert_close(loss, sums @ [0.25, 1, 1])


@with_gradients
def test_transposed_logits_give_the_same_gradient(backend):
    def compute_focal(x):
        return compute_loss(backend, x, kind="focal")

    channels_first = backend(INPUTS.logits).mT.contiguous()
    loss, gradient = compute_with_gradient(lambda x: compute_focal(x.mT), channels_first)
    expected_loss, expected = compute_with_gradient(compute_focal, backend(INPUTS.logits))
    np.testing.assert_allclose(loss, expected_loss, rtol=1e-6)
    np.testing.assert_allclose(gradient.mT, expected, rtol=1e-5, atol=1e-7)


@with_gradients
@pytest.mark.parametrize("logit", [25.0, 200.0, -200.0])
def test_focal_gradient_is_finite_for_gamma_below_one(backend, logit):
    match, labels = create_match(backend, [0]), backend([0])
    loss, gradient = compute_with_gradient(
        lambda x: compute_class_loss(x, match, labels, kind="focal", gamma=0.5), backend([[logit]])
    )
    np.testing.assert_allclose(loss, 0.25 * max(-logit, 0), atol=1e-12)
    np.testing.assert_allclose(gradient, [[-0.25 * (logit < 0)]], atol=1e-12)


@with_gradients
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_logit_gives_float32_focal_loss(backend, dtype):
    match, labels = create_match(backend, [-1]), backend([0])
    loss, gradient = compute_with_gradient(
        lambda x: compute_class_loss(x, match, labels, kind="focal"), backend([[12.0]]).to(dtype)
    )
    assert loss.dtype == np.float32
    np.testing.assert_allclose([loss, gradient[0, 0]], [9.0, 0.75], rtol=2e-4)


@with_gradients
def test_sum_of_half_precision_logits_does_not_overflow(backend):
    logits, match = backend(np.zeros((8400, 80), np.float16)), create_match(backend, [-1] * 8400)
    loss = compute_class_loss(logits, match, backend([0]), kind="bce")
    backend.assert_close(loss, 8400 * 80 * math.log(2))


def test_image_without_objects_has_only_negatives(backend):
    anchors = backend(ac.anchors.points(16, [8]).boxes)
    match = ac.assign.max_iou(anchors, backend(np.zeros((0, 4), np.float32)))
    logits, labels = backend(np.zeros((4, 1), np.float32)), backend(np.zeros(0, np.int64))
    backend.assert_close(compute_class_loss(logits, match, labels, kind="bce"), 4 * math.log(2))


def test_float64_objects_do_not_widen_the_loss():
    match = ac.assign.max_iou([[0, 0, 4, 4]], [[0, 0, 4, 4]])
    loss = compute_class_loss(np.zeros((1, 2), np.float32), match, [1], kind="bce")
    assert loss.dtype == np.float32


def test_labels_may_be_a_list_per_image():
    match = ac.assign.max_iou([[0, 0, 4, 4]], [np.float32([[0, 0, 4, 4]]), np.zeros((0, 4))])
    labels = [np.array([1]), np.zeros(0, int)]
    loss = compute_class_loss([[[-99, 99]]] * 2, match, labels, kind="bce", reduction="image")
    np.testing.assert_allclose(loss, [0, 99], atol=1e-9)


def test_anchor_of_a_padding_label_is_negative():
    loss = compute_class_loss([[3.0]], create_match(np.asarray, [0]), [-1], kind="bce")
    np.testing.assert_allclose(loss, math.log1p(math.exp(3)), rtol=1e-6)


@with_gradients
@pytest.mark.parametrize("options", [OPTIONS[1], OPTIONS[6]], ids=["focal", "softmax"])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("is_ignored", [False, True])
def test_non_finite_logit_gives_nan_unless_ignored(backend, options, value, is_ignored):
    image, anchor = np.argwhere((INPUTS.index < 0) & (INPUTS.ignored == is_ignored))[0]
    logits = INPUTS.logits.copy()
    logits[image, anchor, 2] = value
    loss, gradient = compute_with_gradient(
        lambda x: compute_loss(backend, x, **options), backend(logits)
    )
    assert np.isfinite(loss) == np.isfinite(gradient).all() == is_ignored


@with_gradients
def test_nan_match_quality_gives_nan_in_that_image(backend):
    inputs = create_inputs()
    inputs.quality[1] = math.nan
    loss, gradient = compute_with_gradient(
        lambda x: compute_loss(backend, x, inputs, kind="focal", reduction="image"),
        backend(inputs.logits),
    )
    assert np.isnan(loss).tolist() == np.isnan(gradient).any((1, 2)).tolist() == [0, 1, 0]


def test_traced_label_out_of_range_gives_nan_in_that_image():
    jax = pytest.importorskip("jax")
    match, labels = INPUTS.create_match(jax.numpy.asarray), INPUTS.labels.copy()
    labels[2] = CLASS_COUNT
    compute = jax.jit(lambda x, y: compute_class_loss(x, match, y, kind="bce", reduction="image"))
    assert np.isnan(compute(INPUTS.logits, labels)).tolist() == [False, False, True]


def test_label_of_an_unmatched_object_is_not_validated():
    loss = compute_class_loss([[0, 0]], create_match(np.asarray, [-1]), [0], **OPTIONS[6])
    np.testing.assert_allclose(loss, math.log(2))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"kind": "hinge"}, ValueError, "kind must be one of 'bce'"),
        ({"reduction": "mean"}, ValueError, "reduction must be one of"),
        ({"labels": [2]}, ValueError, "labels must be below 2.* got 2"),
        ({"labels": [0, 1]}, ValueError, r"labels must have shape \(1,\)"),
        ({"logits": [[0, 0]] * 2}, ValueError, r"logits must have shape \(1, K\)"),
        ({"match": [0]}, TypeError, "match must be an assigner's Match"),
        ({"gamma": 2}, ValueError, "gamma requires kind 'focal' or"),
        ({"kind": "focal", "alpha": -1}, ValueError, "alpha must be from 0 to 1"),
        ({"quality": [7]}, ValueError, "quality must be from 0 to 1 .* got 7"),
        ({"class_weights": [1]}, ValueError, r"class_weights must have shape \(2,\)"),
        ({"normalizer": [1, 2]}, ValueError, "normalizer must be one number"),
        ({"kind": "softmax"}, TypeError, "requires background"),
        ({"kind": "softmax", "background": 2}, ValueError, "background must be below"),
        ({"kind": "softmax", "background": 1}, ValueError, "labels must differ from background"),
    ],
)
def test_invalid_argument_is_rejected(arguments, error, message):
    valid = {"logits": [[0, 0]], "match": create_match(np.asarray, [0]), "labels": [1]}
    with pytest.raises(error, match=message):
        compute_class_loss(**valid | {"kind": "bce"} | arguments)
