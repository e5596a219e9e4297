"""float32 results keep their accuracy far from the origin, as in mosaics and map coordinates."""

import numpy as np
import pytest

import anchorcore as ac
from tests.marks import not_on_jax

#: float32 has a resolution of 0.25 here, so the center of a box may not be representable.
OFFSET = 4e6
_rng = np.random.default_rng(0)
_low = _rng.integers(0, 40, (2, 30, 2)) / 4
BOXES, ANCHORS = np.concatenate([_low, _low + _rng.integers(4, 40, _low.shape) / 4], -1)
ROTATED_BOXES, ROTATED_ANCHORS = (
    np.column_stack([x, _rng.integers(-8, 8, len(x)) / 4]) for x in (BOXES, ANCHORS)
)


def assert_shift_invariant(backend, function, *boxes):
    """Compare `function` of shifted float32 `boxes` with its float64 value near the origin."""
    shifts = {4: [OFFSET] * 4, 5: [OFFSET, OFFSET, 0, 0, 0]}
    shifted = [backend.floats(x + shifts[x.shape[-1]]) for x in boxes]
    with ac.engine("array"):
        expected = function(*boxes)
    backend.assert_close(function(*shifted), expected, atol=1e-5)


@not_on_jax
def test_diou_has_its_exact_value(backend):
    a, b = np.array([[0, 0, 2.25, 2], [1, 0, 3, 2]]) + OFFSET
    expected = 2.5 / 6 - 0.875**2 / (3**2 + 2**2)
    backend.assert_close(
        ac.aligned_iou(backend.floats(a), backend.floats(b), kind="diou"), expected
    )


@not_on_jax
@pytest.mark.parametrize("kind", ac.formulas.OVERLAPS)
def test_overlap_is_shift_invariant(backend, kind):
    assert_shift_invariant(backend, lambda a, b: ac.iou(a, b, kind=kind), BOXES, ANCHORS)


@not_on_jax
@pytest.mark.parametrize("kind", ac.rotated.formulas.OVERLAPS)
def test_rotated_overlap_is_shift_invariant(backend, kind):
    assert_shift_invariant(
        backend, lambda a, b: ac.rotated.iou(a, b, kind=kind), ROTATED_BOXES, ROTATED_ANCHORS
    )


CODERS = {
    "delta": (ac.coders.Delta(weights=(10, 10, 5, 5)), BOXES, ANCHORS),
    "pixel_distance": (ac.coders.Distance(unit="pixels"), BOXES, ANCHORS),
    "anchor_distance": (ac.coders.Distance(unit="anchors"), BOXES, ANCHORS),
    "rotated_distance": (ac.rotated.Distance(unit="anchors"), ROTATED_BOXES, ANCHORS),
    "rotated_delta": (
        ac.rotated.Delta(frame="anchor", weights=[1] * 5),
        ROTATED_BOXES,
        ROTATED_ANCHORS,
    ),
}


@not_on_jax
@pytest.mark.parametrize("name", CODERS)
def test_encoding_is_shift_invariant(backend, name):
    coder, boxes, anchors = CODERS[name]
    assert_shift_invariant(backend, lambda x, y: coder.encode(x, anchors=y), boxes, anchors)
