import pickle

import numpy as np
import pytest

import anchorcore as ac
from anchorcore.anchors.grid import create_grid_anchors
from tests.marks import not_on_jax
from tests.strategies import random_boxes

PIXEL_CODER = ac.coders.Distance(unit="pixels")


def test_pixel_distances_match_mmdet(backend, reference):
    ref = reference("coders")
    boxes, points = backend(ref["boxes"]), backend(ref["ltrb_points"])
    clamping_coder = ac.coders.Distance(unit="pixels", max_distance=float(ref["ltrb_max"]) - 0.1)
    backend.assert_close(PIXEL_CODER.encode(boxes, anchors=points), ref["ltrb_encode"], atol=1e-4)
    backend.assert_close(
        clamping_coder.encode(boxes, anchors=points), ref["ltrb_encode_clamp"], atol=1e-4
    )
    decoded = clamping_coder.decode(backend(ref["ltrb_dist"]), anchors=points)
    backend.assert_close(decoded, ref["ltrb_decode"], atol=1e-4)


@not_on_jax
def test_anchor_size_distances_match_torchvision(backend, reference):
    ref, coder = reference("coders"), ac.coders.Distance(unit="anchors")
    codes = coder.encode(backend(ref["boxes"]), anchors=backend(ref["anchors"]))
    backend.assert_close(codes, ref["ltrb_norm_encode"], atol=1e-4)
    backend.assert_close(coder.decode(codes, anchors=backend(ref["anchors"])), ref["boxes"], 1e-4)


@pytest.mark.parametrize(
    ("unit", "expected"),
    [("pixels", [8, 4, 24, 12]), ("strides", [0.5, 0.5, 1.5, 1.5]), ("anchors", [2, 2, 6, 6])],
)
@not_on_jax
def test_unit_is_per_axis(backend, unit, expected):
    anchors = create_grid_anchors([(1, 1)], [(8, 16)], [[(4, 2)]], offset=0.5, like=backend(0.0))
    coder, boxes = ac.coders.Distance(unit=unit), [[0.0, 0, 32, 16]]
    backend.assert_equal(coder.encode(backend(boxes), anchors=anchors), [expected])
    backend.assert_equal(coder.decode([expected], anchors=anchors), boxes)


@not_on_jax
def test_empty_anchor_gives_finite_codes(backend):
    coder = ac.coders.Distance(unit="anchors")
    codes = coder.encode(backend([0.0, 0, 4, 4]), anchors=backend([1.0, 1, 1, 1]))
    backend.assert_equal(codes, [1, 1, 3, 3])


@pytest.mark.parametrize("channels_first", [False, True])
def test_dfl_decode_matches_ultralytics(backend, reference, channels_first):
    ref = reference("coders")
    coder = ac.coders.DFL(int(ref["v8_reg_max"]))
    raw = ref["v8_raw"][:, : 4 * coder.bins]
    logits = backend(raw).mT if channels_first else backend(np.ascontiguousarray(raw.mT))
    points = ac.anchors.points(ref["image_hw"].tolist(), ref["strides"].tolist(), like=logits)
    backend.assert_close(coder.distances(logits), ref["v8_dist"].mT, atol=1e-4)
    boxes = ac.convert(coder.decode(logits, anchors=points), "xyxy", "cxcywh")
    backend.assert_close(boxes, ref["v8_decode"][:, :4].mT, atol=1e-3)


@not_on_jax
def test_dfl_handles_extreme_logits(backend):
    coder = ac.coders.DFL(2)
    logits = backend([1e30, 0, -1e30, 1e30, -np.inf, 0, np.nan, 0])
    backend.assert_equal(coder.distances(logits), [0, 1, 1, np.nan])


@not_on_jax
def test_dfl_accepts_zero_rows(backend):
    logits = backend.floats(np.zeros((3, 0, 8)))
    backend.assert_equal(ac.coders.DFL(2).distances(logits), np.zeros((3, 0, 4)))


def test_bin_targets_stay_inside_the_bins(backend):
    targets = ac.coders.DFL(4).bin_targets(backend([[-1, 0, 1.25, 2], [2.5, 3, np.inf, np.nan]]))
    backend.assert_equal(targets.lower, [[0, 0, 1, 2], [2, 2, 2, 0]])
    backend.assert_equal(targets.upper_weight, [[0, 0, 0.25, 0], [0.5, 1, 1, np.nan]])
    backend.assert_equal(targets.lower_weight, [[1, 1, 0.75, 1], [0.5, 0, 0, np.nan]])


def test_logits_equal_to_bin_targets_decode_to_the_box():
    coder, rng = ac.coders.DFL(16), np.random.default_rng(0)
    points = ac.anchors.points(64, [16, 32])
    boxes = np.tile(points.centers, 2) + rng.uniform(0, 200, (20, 4)) * [-1, -1, 1, 1]
    lower, *weights = (x[..., None] for x in coder.bin_targets(coder.encode(boxes, anchors=points)))
    probs = sum(weight * (np.arange(16) == lower + n) for n, weight in enumerate(weights))
    decoded = coder.decode(np.log(probs + 1e-30).reshape(20, 64), anchors=points)
    np.testing.assert_allclose(decoded, boxes, atol=1e-9)


def test_coder_survives_pickling():
    coder = pickle.loads(pickle.dumps(ac.coders.DFL(4, unit="pixels")))
    np.testing.assert_array_equal(coder.encode([0, 0, 2, 9], anchors=[1, 1]), [1, 1, 1, 2.99])


def test_dfl_gradient_matches_finite_differences():
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    logits = torch.tensor(rng.normal(0, 3, (2, 20, 5)), requires_grad=True)
    anchors, coder = torch.tensor(random_boxes(rng, 5)), ac.coders.DFL(5, unit="anchors")
    assert torch.autograd.gradcheck(
        lambda x: coder.decode(x.mT, anchors=anchors), logits, fast_mode=True
    )


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ac.coders.Distance(unit="cells"), ValueError, "unit must be one of"),
        (lambda: ac.coders.Distance(unit="pixels", max_distance=0), ValueError, "max_distance"),
        (lambda: ac.coders.DFL(1), ValueError, "bins must be at least 2"),
        (lambda: ac.coders.DFL(10**6), ValueError, "bins must be at most 256"),
        (lambda: ac.coders.DFL(16).distances(np.zeros((64, 9))), ValueError, r"\(\.\.\., 64\)"),
        (lambda: ac.coders.DFL(2).encode([0, 0, 1, 1], anchors=[0, 0]), TypeError, "be Anchors"),
        (lambda: PIXEL_CODER.encode([0, 0, 1, 1], anchors=[0, 0, 1]), ValueError, "anchors must"),
        (
            lambda: PIXEL_CODER.decode(np.ones((3, 4)), anchors=np.ones((2, 2))),
            ValueError,
            "broadcast",
        ),
    ],
)
def test_invalid_arguments_are_rejected(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_dfl_encode_clamps_below_the_last_bin():
    codes = ac.coders.DFL(16, unit="pixels").encode([1, -14, 15, 99], anchors=[0, 0])
    np.testing.assert_allclose(codes, [0, 14, 14.99, 14.99])
