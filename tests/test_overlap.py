import numpy as np
import pytest
from hypothesis import given

import anchorcore as ac
from tests import naive, strategies
from tests.marks import not_on_jax

KINDS = ["iou", "giou", "diou", "ciou", "iof", "ios"]
LOWER_BOUNDS = {"giou": -1, "diou": -1, "ciou": -1.5}
BOXES = strategies.boxes(19)


@pytest.mark.parametrize("kind", KINDS[:5])
def test_equals_the_reference(backend, reference, kind):
    ref = reference("overlaps")
    actual = ac.iou(backend(ref["a"]), backend(ref["b"]), kind=kind)
    backend.assert_close(actual, ref[kind], rtol=1e-6, atol=1e-7)


def test_crowd_columns_of_pycocotools_are_iof(reference):
    ref = reference("overlaps")
    iof, iou = (ac.iou(ref["a"], ref["b"], kind=kind) for kind in ("iof", "iou"))
    np.testing.assert_allclose(np.where(ref["crowd"], iof, iou), ref["crowd_iou"], atol=1e-7)


@not_on_jax
def test_edge_cases_match_finite_torchvision_results(backend, reference):
    ref = reference("overlaps")
    a, b = backend(ref["edge_a"]), backend(ref["edge_b"])
    actual = np.array([backend.numpy(ac.aligned_iou(a, b, kind=kind)) for kind in KINDS[:4]])
    is_finite = np.isfinite(ref["edge_tv"])
    assert np.isfinite(actual).all()
    np.testing.assert_allclose(actual[is_finite], ref["edge_tv"][is_finite], atol=1e-6)
    np.testing.assert_allclose(actual[0], ref["edge_mm_iou"], atol=1e-6)


@given(a=BOXES, b=BOXES)
def test_iou_is_bitwise_equal_on_every_engine(backend, a, b):
    # Only JAX may replace a division by a multiplication with the reciprocal.
    tolerance = 2e-7 * (backend.library == "jax")
    backend.assert_close(ac.iou(backend(a), backend(b)), naive.iou(a, b), tolerance, 0)


@pytest.mark.parametrize("kind", KINDS)
@given(a=BOXES, b=BOXES)
def test_pairwise_matches_aligned_formula(backend, kind, a, b):
    with ac.engine("portable"):
        expected = ac.aligned_iou(a[:, None], b, kind=kind)
    backend.assert_close(ac.iou(backend(a), backend(b), kind=kind), expected)
    backend.assert_close(ac.aligned_iou(backend(a[:, None]), backend(b), kind=kind), expected)


@pytest.mark.parametrize("kind", KINDS)
@given(a=BOXES, b=BOXES)
def test_overlap_is_within_bounds(kind, a, b):
    matrix = ac.iou(a, b, kind=kind)
    assert ((matrix >= LOWER_BOUNDS.get(kind, 0) - 1e-6) & (matrix <= 1 + 1e-6)).all()


@pytest.mark.parametrize("kind", ["iou", "giou", "diou", "ciou", "ios"])
@given(a=BOXES, b=BOXES)
def test_overlap_is_symmetric(kind, a, b):
    np.testing.assert_allclose(ac.iou(b, a, kind=kind), ac.iou(a, b, kind=kind).T, atol=1e-6)


@pytest.mark.parametrize("kind", KINDS)
@not_on_jax
@given(a=BOXES, b=BOXES)
def test_overlap_is_invariant_to_shift_and_scale(backend, kind, a, b):
    a, b = np.round(a * 8) / 8, np.round(b * 8) / 8  # so that the shifted coordinates are exact
    expected = ac.iou(a, b, kind=kind)
    for scale, shift in (2**-20, 0), (2**20, 0), (1, np.float32([-4096, 512] * 2)):
        transformed = backend(a * scale + shift), backend(b * scale + shift)
        backend.assert_close(ac.iou(*transformed, kind=kind), expected)


@not_on_jax
@given(boxes=strategies.boxes(19, empty=False))
def test_overlap_of_identical_boxes_is_one(backend, boxes):
    for kind in KINDS:
        backend.assert_close(ac.aligned_iou(backend(boxes), backend(boxes), kind=kind), np.ones(19))


@not_on_jax
def test_iof_and_ios_use_first_and_smaller_area(backend):
    a, b = backend([[0.0, 0, 4, 4], [3, 0, 5, 1]]), backend([[2.0, 0, 4, 2]])
    backend.assert_close(ac.iou(a, b, kind="iof"), [[0.25], [0.5]])
    backend.assert_close(ac.iou(a, b, kind="ios"), [[1], [0.5]])


@not_on_jax
def test_empty_boxes_have_zero_overlap(backend):
    empty = backend([[7.0, 7, 7, 7], [10, 0, 0, 10], [10, 10, 0, 0], [0, 5, 10, 5]])
    for other in empty, backend([[0.0, 0, 10, 10]] * 4):
        for kind in "iou", "iof", "ios":
            backend.assert_equal(ac.iou(empty, other, kind=kind), np.zeros((4, 4)))
            backend.assert_equal(ac.iou(other, empty, kind=kind), np.zeros((4, 4)))


@pytest.mark.parametrize("kind", KINDS)
def test_nan_propagates_only_to_its_row_and_column(backend, kind):
    boxes = strategies.random_boxes(np.random.default_rng(0), 19)
    boxes[range(4), range(4)] = np.nan
    matrix, broken = ac.iou(backend(boxes), backend(boxes), kind=kind), np.arange(19) < 4
    np.testing.assert_array_equal(np.isnan(backend.numpy(matrix)), broken[:, None] | broken)


@not_on_jax
def test_batches_broadcast(backend):
    rng = np.random.default_rng(0)
    a, b = strategies.random_boxes(rng, 2, 1, 5), strategies.random_boxes(rng, 3, 4)
    expected = np.array([[naive.iou(image[0], other) for other in b] for image in a])
    backend.assert_close(ac.iou(backend(a), backend(b)), expected)
    backend.assert_close(ac.iou(backend(a[0, 0]), backend(b)), expected[0])


@not_on_jax
def test_empty_input_gives_empty_output(backend):
    empty, three = backend.floats(np.zeros((0, 4))), backend.floats(np.ones((3, 4)))
    backend.assert_equal(ac.iou(empty, three), np.zeros((0, 3)))
    backend.assert_equal(ac.iou(three, []), np.zeros((3, 0)))
    backend.assert_equal(ac.aligned_iou(empty, empty), [])
    for array in (*ac.overlapping_pairs(empty, three), *ac.overlapping_pairs(three, empty)):
        backend.assert_equal(array, [])


@not_on_jax
def test_kind_accepts_a_custom_formula(backend):
    def compute_dice(xp, a, b):
        total = ac.formulas.area(xp, a) + ac.formulas.area(xp, b)
        return 2 * ac.formulas.intersection(xp, a, b) / total

    backend.assert_close(
        ac.iou(backend([[0.0, 0, 4, 3]]), [[1, 0, 5, 3]], kind=compute_dice), [[0.75]]
    )


@pytest.mark.parametrize("kind", ["iou", "giou"])
@not_on_jax
@given(
    a=strategies.boxes(150, broken=True),
    b=strategies.boxes(70, broken=True),
    threshold=strategies.thresholds,
)
def test_pairs_match_thresholded_matrix(backend, kind, a, b, threshold):
    threshold -= 0.5 * (kind == "giou")
    matrix = ac.iou(a, b, kind=kind)
    first, second = np.nonzero((matrix > threshold) & naive.finite(a)[:, None] & naive.finite(b))
    pairs = ac.overlapping_pairs(backend(a), backend(b), threshold=threshold, kind=kind)
    for actual, expected in zip(pairs, (first, second, matrix[first, second]), strict=True):
        backend.assert_equal(actual, expected)


@not_on_jax
def test_pairs_exclude_touching_boxes(backend):
    pairs = ac.overlapping_pairs(backend([[0.0, 0, 4, 3]]), [[4, 0, 8, 3], [1, 0, 5, 3]])
    backend.assert_equal(pairs.second, [1])


@pytest.mark.parametrize("columns", [0, 1, 3, 8, 9])
@pytest.mark.parametrize(("images", "sets"), [((), ()), ((2,), ()), ((), (2,)), ((), (0,))])
def test_engines_agree_on_very_tall_matrices(columns, images, sets):
    pytest.importorskip("numba")
    rng = np.random.default_rng(0)
    a = strategies.random_boxes(rng, *images, 40_003)
    b = strategies.random_boxes(rng, *sets, columns)
    a[..., 5, 1] = b[..., 1:2, 2] = np.nan
    with ac.engine("array"):
        expected = ac.iou(a, b)
    with ac.engine("numba"):
        np.testing.assert_array_equal(ac.iou(a, b), expected, strict=True)
