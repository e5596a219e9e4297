import numpy as np
import pytest
from hypothesis import given

import anchorcore as ac
from anchorcore.coders import Coder, Delta
from tests import strategies
from tests.marks import not_on_jax

UNIT_CODER = Delta(weights=(1, 1, 1, 1))


@pytest.mark.parametrize("case", [0, 1])
def test_equals_torchvision(backend, reference, case):
    ref = reference("coders")
    coder, anchors = Delta(weights=ref["tv_weights"][case]), backend(ref["anchors"])
    encoded = coder.encode(backend(ref["boxes"]), anchors=anchors)
    backend.assert_close(encoded, ref["tv_encode"][case], atol=1e-4)
    decoded = coder.decode(backend(ref["deltas"]), anchors=anchors)
    backend.assert_close(decoded, ref["tv_decode"][case], atol=1e-4)


@not_on_jax
def test_equals_mmdet(backend, reference):
    ref = reference("coders")
    coder, anchors = Delta(means=ref["mm_means"], stds=ref["mm_stds"]), backend(ref["anchors"])
    encoded = coder.encode(backend(ref["boxes"]), anchors=anchors)
    backend.assert_close(encoded, ref["mm_encode"], atol=1e-4)
    decoded = coder.decode(backend(ref["deltas"]), anchors=anchors)
    backend.assert_close(decoded, ref["mm_decode"], atol=1e-4)
    backend.assert_close(
        ac.clip(decoded, ref["image_hw"].tolist()), ref["mm_decode_clip"], atol=1e-4
    )


@pytest.mark.parametrize(
    "options", [{"weights": (10, 10, 5, 5)}, {"means": (0.1, -0.2, 0, 1), "stds": (1, 2, 0.1, 0.2)}]
)
@given(boxes=strategies.boxes(2, 20, empty=False), anchors=strategies.boxes(20, empty=False))
def test_decode_inverts_encode(backend, options, boxes, anchors):
    coder = Delta(**options, max_log_ratio=10)
    encoded = coder.encode(backend(boxes), anchors=backend(anchors))
    backend.assert_close(coder.decode(encoded, anchors=backend(anchors)), boxes, atol=2e-4)


@not_on_jax
@given(boxes=strategies.boxes(2, 20), anchors=strategies.boxes(20))
def test_empty_boxes_and_anchors_have_finite_codes(backend, boxes, anchors):
    assert np.isfinite(
        backend.numpy(UNIT_CODER.encode(backend(boxes), anchors=backend(anchors)))
    ).all()


@not_on_jax
def test_zero_length_side_encodes_to_zero(backend):
    encoded = UNIT_CODER.encode(
        backend([[4.0, 4, 4, 12], [30, 40, 20, 10]]), anchors=[0, 0, 16, 16]
    )
    backend.assert_close(encoded, [[-0.25, 0, 0, np.log(0.5)], [17 / 16, 17 / 16, 0, 0]])


def test_nan_propagates_only_to_its_row(backend):
    rows = backend([[0.0, 0, np.nan, 1], [0, 0, 1, 1]])
    for result in (
        method(rows, anchors=[0, 0, 16, 16]) for method in (UNIT_CODER.encode, UNIT_CODER.decode)
    ):
        assert np.isnan(backend.numpy(result)).any(axis=1).tolist() == [True, False]


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@not_on_jax
def test_decode_clamps_log_ratios(backend, dtype):
    if (backend.library, dtype) == ("strict", "float16"):
        pytest.skip("the standard has no float16")
    deltas, anchor = backend([[0, 0, 100, 100], [0, 0, -100, -100]], dtype), [0, 0, 16, 16]
    backend.assert_close(
        UNIT_CODER.decode(deltas, anchors=anchor), [[-492, -492, 508, 508], [8] * 4]
    )
    symmetric = Delta(stds=(1, 1, 1, 1)).decode(deltas, anchors=anchor)
    backend.assert_close(symmetric, [[-492, -492, 508, 508], [7.872, 7.872, 8.128, 8.128]])


def test_decode_gradient_is_correct_beyond_the_clamp():
    torch = pytest.importorskip("torch")
    deltas = torch.tensor([[0.1, -0.2, 0.3, 0.4], [0, 0, 900, -900]]).double().requires_grad_()
    assert torch.autograd.gradcheck(lambda x: UNIT_CODER.decode(x, anchors=[0, 0, 16, 9]), [deltas])


@not_on_jax
def test_decode_accepts_anchors_object(backend):
    anchors = ac.anchors.points((8, 16), [8], like=backend(0.0))
    decoded = UNIT_CODER.decode(backend([1.0, 0, 0, 0]), anchors=anchors)
    backend.assert_equal(decoded, [[8, 0, 16, 8], [16, 0, 24, 8]])


@not_on_jax
def test_empty_input_gives_empty_output(backend):
    empty = backend.floats(np.zeros((0, 4)))
    backend.assert_equal(
        UNIT_CODER.decode(UNIT_CODER.encode(empty, anchors=empty), anchors=empty), np.zeros((0, 4))
    )


@not_on_jax
def test_custom_coder_applies_its_formulas(backend):
    coder = Coder(
        lambda xp, box, anchor, unit: ((box[0] - anchor[0]) / unit,),
        lambda xp, code, anchor, unit: (anchor[0] + code[0] * unit, *anchor[1:]),
        [4],
        code_width=1,
    )
    encoded = coder.encode(backend([[2.0, 0, 9, 9]]), anchors=[0, 0, 9, 9])
    backend.assert_equal(encoded, [[0.5]])
    backend.assert_equal(coder.decode(encoded, anchors=[0, 0, 9, 9]), [[2, 0, 9, 9]])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, TypeError, "give either weights"),
        ({"weights": [1] * 4, "stds": [1] * 4}, TypeError, "give either weights"),
        ({"weights": [1] * 4, "means": [0] * 4}, TypeError, "give either weights"),
        ({"weights": (10, 5)}, ValueError, "weights must be 4 numbers"),
        ({"stds": (1, 1, 0, 1)}, ValueError, "stds must be positive"),
        ({"stds": [1] * 4, "means": [np.nan] * 4}, ValueError, "means must be"),
        ({"weights": [1] * 4, "max_log_ratio": -1}, ValueError, "max_log_ratio must be"),
    ],
)
def test_invalid_arguments_are_rejected(options, error, message):
    with pytest.raises(error, match=message):
        Delta(**options)


def test_zero_length_anchor_side_gives_zero_log_ratio():
    encoded = UNIT_CODER.encode([0, 0, 8, 8], anchors=[4, 0, 4, 4])
    np.testing.assert_allclose(encoded[2:], [0, np.log(2)])
