import pickle

import numpy as np
import pytest

import anchorcore as ac
from tests.marks import not_on_jax

POINTS = ac.anchors.points((16, 32), [8, 16])


def create_boxes():
    rng = np.random.default_rng(0)
    columns = rng.uniform([0, 0, 4, 4, -3], [32, 16, 40, 40, 3], (len(POINTS), 5))
    return columns.astype(np.float32)


def test_distances_are_measured_along_the_axes_of_the_box(backend):
    box = backend([8, 10, 12, 4, np.pi / 2])
    codes = ac.rotated.Distance(unit="pixels").encode(box, anchors=backend([9.0, 8.0]))
    backend.assert_close(codes, [4, 1, 8, 3, np.pi / 2])


@not_on_jax
@pytest.mark.parametrize("unit", ["pixels", "strides", "anchors"])
def test_decode_inverts_encode(backend, unit):
    coder, boxes = ac.rotated.Distance(unit=unit), backend(create_boxes())
    points = POINTS.to(boxes)
    decoded = coder.decode(coder.encode(boxes, anchors=points), anchors=points)
    backend.assert_close(decoded, create_boxes(), atol=1e-4)


def test_dfl_limits_the_distances_but_not_the_angle():
    codes = ac.rotated.DFL(2, unit="pixels").encode([0, 0, 20, 1, -np.pi], anchors=[0, 0])
    np.testing.assert_allclose(codes, [0.99, 0.5, 0.99, 0.5, -np.pi])


@not_on_jax
def test_dfl_decodes_the_expected_distances(backend):
    deltas = np.random.default_rng(0).normal(size=(len(POINTS), 13)).astype(np.float32)
    weights = np.exp(deltas[:, :12].reshape(-1, 4, 3))
    codes = np.c_[weights @ np.arange(3) / weights.sum(-1), deltas[:, 12]]
    expected = ac.rotated.Distance(unit="strides").decode(codes, anchors=POINTS)
    decoded = ac.rotated.DFL(3).decode(backend(deltas), anchors=POINTS.to(backend(deltas)))
    backend.assert_close(decoded, expected, atol=1e-4)


def test_dfl_rejects_logits_without_an_angle():
    with pytest.raises(ValueError, match=r"logits must have shape \(\.\.\., 13\)"):
        ac.rotated.DFL(3).decode(np.zeros((len(POINTS), 12)), anchors=POINTS)


def test_coder_can_be_pickled():
    coder = ac.rotated.DFL(16)
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(coder)).encode(create_boxes(), anchors=POINTS),
        coder.encode(create_boxes(), anchors=POINTS),
    )
