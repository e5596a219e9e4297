import numpy as np
import pytest
from hypothesis import given

import anchorcore as ac
from tests import naive, strategies
from tests.marks import not_on_jax
from tests.rotated import polygons
from tests.rotated.polygons import boxes, moved, random_boxes, swapped

KINDS = ["iou", "iof", "probiou"]
N = 40  # N x N is large enough for the CPU engines to prune distant pairs


def test_matches_reference(backend, reference):
    ref = reference("overlaps")
    a, b = backend(ref["rot_a"]), backend(ref["rot_b"])
    backend.assert_close(ac.rotated.iou(a, b), ref["rot_iou"], rtol=0, atol=1e-12)
    # The epsilon of ultralytics gives identical boxes 0.99955, and matters little elsewhere.
    expected = np.where(ref["probiou"] > 0.999, 1, ref["probiou"])
    backend.assert_close(ac.rotated.iou(a, b, kind="probiou"), expected, rtol=0, atol=1e-6)


@not_on_jax
def test_known_values_for_coincident_edges_and_angle_sign(backend):
    a, b, expected = zip(
        ([1274, 540, 430, 312, 18], [1274, 540, 430, 312, 18], 1),
        ([82, 33, 101, 346, 70], [82, 33, 101, 346, 70], 1),
        ([0, 0, 4, 4, 0], [0, 0, 4, 4, 45], 0.707107),
        ([0, 0, 6, 2, 0], [0, 2, 6, 2, 0], 0),
        ([0, 0, 40, 4, 45], [10, 10, 40, 4, 45], 0.477592),
        ([0, 0, 40, 4, -45], [10, 10, 40, 4, -45], 0),
        strict=True,
    )
    a, b = (backend.floats(np.array(x) * [1, 1, 1, 1, np.pi / 180]) for x in (a, b))
    backend.assert_close(ac.rotated.aligned_iou(a, b), expected, atol=0)


@polygons.fewer
@given(x=boxes(2, N))
def test_iou_matches_shapely(backend, x):
    expected, (a, b) = polygons.iou(*x), map(backend, x)
    backend.assert_close(ac.rotated.iou(a, b), expected, atol=1e-5)
    backend.assert_close(ac.rotated.iou(b, a), expected.T, atol=1e-5)
    backend.assert_close(ac.rotated.aligned_iou(a, b), expected.diagonal(), atol=1e-5)


@not_on_jax
@given(x=boxes(2, N))
def test_iof_matches_shapely(backend, x):
    result = ac.rotated.aligned_iou(*map(backend, x), kind="iof")
    backend.assert_close(result, polygons.aligned_iou(*x, "iof"), atol=1e-5)


@not_on_jax
@given(rng=strategies.generators)
def test_thin_boxes_far_from_the_origin_match_shapely(backend, rng):
    a = random_boxes(rng, N, extent=8000)
    a[:, 2] = rng.uniform(100, 2000, N)
    a[:, 3] = a[:, 2] / 1000
    shift = rng.normal(0, 0.3, (N, 2)) * a[:, 2:4] @ [1, 1j] * np.exp(1j * a[:, 4])
    b = a + np.stack([shift.real, shift.imag, *np.zeros((2, N)), rng.normal(0, 5e-4, N)], -1)
    b[::2] = swapped(b[::2])
    a, b = a.astype(np.float32), b.astype(np.float32)
    result = ac.rotated.aligned_iou(backend(a), backend(b))
    backend.assert_close(result, polygons.aligned_iou(a, b), rtol=0, atol=1e-4)


@pytest.mark.parametrize(("kind", "tolerance"), [("iou", 1e-4), ("probiou", 1e-3)])
@not_on_jax
@given(x=boxes(N))
def test_equivalent_boxes_have_overlap_one(backend, kind, tolerance, x):
    expected = (x[:, 2:4] > 0).all(-1)
    backend.assert_equal(ac.rotated.aligned_iou(backend(x), backend(x), kind=kind), expected)
    result = ac.rotated.aligned_iou(backend(x), backend(swapped(x)), kind=kind)
    backend.assert_close(result, expected, rtol=tolerance, atol=0)


@not_on_jax
@given(x=strategies.boxes(2, N))
def test_equals_upright_iou_at_angle_zero(backend, x):
    result = ac.rotated.iou(*(ac.rotated.from_xyxy(backend(boxes_xyxy)) for boxes_xyxy in x))
    backend.assert_close(result, naive.iou(*x), atol=2e-5)


@pytest.mark.parametrize("kind", KINDS)
@not_on_jax
@given(x=boxes(2, N, dtype=np.float64), rng=strategies.generators)
def test_overlap_is_invariant_to_similarity_transforms(backend, kind, x, rng):
    y = moved(x, rng.uniform(-7, 7), rng.uniform(-500, 500, 2)) * [
        *[10 ** rng.uniform(-6, 3)] * 4,
        1,
    ]
    before, after = (ac.rotated.aligned_iou(*map(backend, z), kind=kind) for z in (x, y))
    backend.assert_close(after, backend.numpy(before), atol=1e-7)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("extent", [30, 2000])
@not_on_jax
def test_pruned_matrix_equals_dense_with_non_finite_rows(backend, kind, extent):
    a, b = random_boxes(np.random.default_rng(0), 2, N, extent=extent).astype(np.float32)
    a[3, 0], a[4, 4], a[5, 2], b[6, 1], b[7, 3], b[8, 4] = (
        np.nan,
        np.inf,
        0,
        -np.inf,
        np.inf,
        np.nan,
    )
    result = ac.rotated.iou(backend(a), backend(b), kind=kind)
    dense = ac.rotated.aligned_iou(backend(a[:, None]), backend(b), kind=kind)
    backend.assert_close(result, backend.numpy(dense))
    is_finite = naive.finite(a)[:, None] & naive.finite(b)
    np.testing.assert_array_equal(np.isfinite(backend.numpy(result)), is_finite)
    np.testing.assert_array_equal(backend.numpy(result) == 0, backend.numpy(dense) == 0)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["array", "numba"])
def test_large_batch_matches_shapely(engine):
    if engine == "numba":
        pytest.importorskip("numba")
    rng = np.random.default_rng(0)
    a, b = random_boxes(rng, 3, 1500, extent=900), random_boxes(rng, 800, extent=900)
    with ac.engine(engine):
        result = ac.rotated.iou(a, b)
    np.testing.assert_allclose(result[:, ::97], polygons.iou(a[:, ::97], b), atol=1e-8)


@not_on_jax
def test_overlapping_pairs_match_shapely(backend):
    x = polygons.on_lattice(np.random.default_rng(0), 2, N, turns=8).astype(np.float32)
    x[0, 0, 0], x[1, 1, 4], x[1, 2, 2] = np.nan, np.inf, 0
    pairs, expected = (
        ac.rotated.overlapping_pairs(*map(backend, x), threshold=0.123),
        polygons.iou(*x),
    )
    first, second = np.nonzero(expected > 0.123)
    backend.assert_equal(pairs.first, first)
    backend.assert_equal(pairs.second, second)
    backend.assert_close(pairs.values, expected[first, second], atol=1e-5)


@not_on_jax
def test_disjoint_boxes_have_exactly_zero_iou(backend):
    a, b = random_boxes(np.random.default_rng(1), 2, N).astype(np.float32)
    result = backend.numpy(ac.rotated.iou(backend(a), backend(b)))
    np.testing.assert_array_equal(result == 0, polygons.iou(a, b) == 0)


@not_on_jax
def test_empty_input_gives_empty_output(backend):
    empty, non_empty = backend.floats(np.zeros((0, 5))), backend.floats(np.ones((N, 5)))
    assert ac.rotated.iou(empty, non_empty).shape == (0, N)
    assert ac.rotated.iou(non_empty, empty).shape == (N, 0)
    backend.assert_equal(ac.rotated.iou_loss(empty, empty, kind="iou", reduction="mean"), 0)


def test_errors_name_the_argument():
    with pytest.raises(ValueError, match=r"b must have shape \(..., N, 5\), got \(1, 4\)"):
        ac.rotated.iou(np.ones((1, 5)), np.ones((1, 4)))
    with pytest.raises(ValueError, match="kind must be one of 'iou', 'iof', 'probiou', got 'giou'"):
        ac.rotated.iou_loss(np.ones(5), np.ones(5), kind="giou")


@not_on_jax
def test_nested_box_has_iof_exactly_one(backend):
    inner = random_boxes(np.random.default_rng(0), N, extent=10, largest=8)
    outer = backend.floats([5, 5, 90, 70, 0.3])
    backend.assert_equal(ac.rotated.aligned_iou(backend.floats(inner), outer, kind="iof"), [1] * N)


@not_on_jax
def test_probiou_prunes_no_pair_with_a_nonzero_value(backend):
    spaced = np.tile([0, 0, 12**0.5, 12**0.5, 0], (N, 1))  # a standard deviation of 1
    spaced[:, 0] = 15 * np.arange(N)
    matrix = backend.numpy(ac.rotated.iou(backend(spaced), backend(spaced), kind="probiou"))
    np.testing.assert_allclose(matrix.diagonal(1), np.exp(-(15**2) / 8) / 2, rtol=1e-2)
