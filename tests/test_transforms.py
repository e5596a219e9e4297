import numpy as np
import pytest
import shapely
from hypothesis import given

import anchorcore as ac
from tests import naive, strategies
from tests.marks import not_on_jax
from tests.rotated import polygons


def create_similarity(rng, count, *, angles=None):
    """Return ``(count, 3, 3)`` rotations with uniform scaling, a shift and often a reflection."""
    angles = rng.uniform(-4, 4, count) if angles is None else angles
    cos, sin = rng.uniform(0.3, 3, count) * [np.cos(angles), np.sin(angles)]
    sign, (x, y) = rng.choice([-1, 1], count), rng.uniform(-500, 500, (2, count))
    rows = [cos, -sin * sign, x], [sin, cos * sign, y], [x * 0, x * 0, x * 0 + 1]
    return np.moveaxis(np.array(rows), -1, 0)


def create_distortion(rng, count, row_count):
    """Return matrices with shear and unequal scales, and for three rows with perspective."""
    matrices = create_similarity(rng, count)
    matrices[:, :2, :2] += rng.uniform(-0.2, 0.2, (count, 2, 2))
    matrices[:, 2, :2] = rng.uniform(-1e-3, 1e-3, (count, 2))
    return matrices[:, :row_count]


def project_points(points, matrices):
    result = np.einsum("bij,bnkj->bnki", matrices[..., :2], points) + matrices[:, None, None, :, 2]
    return result[..., :2] / (result[..., 2:] if matrices.shape[1] == 3 else 1)


@not_on_jax
def test_pixel_center_matrix_does_not_shift_boxes(backend):
    box, opencv_matrix = backend([20.0, 20, 40, 40]), [[0, 1, 0], [-1, 0, 59]]
    backend.assert_equal(ac.transform_boxes(box, [[0, 1, 0], [-1, 0, 60]]), [20, 20, 40, 40])
    result = ac.transform_boxes(box, opencv_matrix, pixel_centers=True)
    backend.assert_equal(result, [20, 20, 40, 40])


@pytest.mark.parametrize("row_count", [2, 3])
def test_pixel_centers_conjugates_the_matrix_for_rotated_boxes(row_count):
    rng = np.random.default_rng(0)
    boxes, (matrix,) = polygons.random_boxes(rng, 9), create_distortion(rng, 1, 3)
    matrix[2, :2] *= row_count == 3
    shift = np.array([[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]])
    expected = ac.rotated.transform_boxes(boxes, shift @ matrix @ np.linalg.inv(shift))
    result = ac.rotated.transform_boxes(boxes, matrix[:row_count], pixel_centers=True)
    polygons.assert_same(result, expected)


def test_quarter_turn_of_non_square_image(backend):
    rotated = ac.transform_boxes(backend([20.0, 10, 60, 30]), [[0, 1, 0], [-1, 0, 200]])
    backend.assert_equal(rotated, [10, 140, 30, 180])
    backend.assert_equal(ac.transform_boxes(rotated, [[0, -1, 200], [1, 0, 0]]), [20, 10, 60, 30])


@not_on_jax
def test_reflection_keeps_corners_ordered(backend):
    flipped = ac.transform_boxes(backend([20.0, 10, 60, 30]), [[1, 0, 0], [0, -1, 100]])
    backend.assert_equal(flipped, [20, 70, 60, 90])


def test_unequal_scales_change_the_angle(backend):
    boxes = backend([[5, 5, 10, 0.01, np.pi / 4], [5, 5, 0.01, 10, -np.pi / 4]])
    result = backend.numpy(ac.rotated.transform_boxes(boxes, [[2, 0, 0], [0, 1, 0]]))
    np.testing.assert_allclose(np.degrees(result[:, 4]), [26.565, 26.565 - 90], atol=1e-3)


@not_on_jax
@pytest.mark.parametrize("row_count", [2, 3])
@given(rng=strategies.generators)
def test_upright_result_encloses_transformed_corners(backend, row_count, rng):
    boxes = strategies.random_boxes(rng, 3, 9, dtype=np.float64)
    matrices = create_distortion(rng, 3, row_count)
    points = project_points(boxes[..., [[0, 1], [2, 1], [2, 3], [0, 3]]], matrices)
    expected = np.concatenate([points.min(-2), points.max(-2)], -1)
    backend.assert_close(ac.transform_boxes(backend(boxes), backend(matrices)), expected)


@not_on_jax
@pytest.mark.parametrize("row_count", [2, 3])
@polygons.fewer
@given(rng=strategies.generators)
def test_rotated_result_is_smallest_box_around_transformed_corners(backend, row_count, rng):
    boxes, matrices = polygons.random_boxes(rng, 3, 9), create_distortion(rng, 3, row_count)
    points = shapely.multipoints(project_points(polygons.corners(boxes), matrices))
    result = ac.rotated.transform_boxes(backend(boxes), backend(matrices))
    backend.assert_close(ac.rotated.area(result), shapely.area(shapely.oriented_envelope(points)))
    rectangles = shapely.polygons(polygons.corners(backend.numpy(result)))
    assert shapely.covers(shapely.buffer(rectangles, 1e-6), points).all()


@not_on_jax
@given(rng=strategies.generators)
def test_inverse_restores_upright_boxes(backend, rng):
    boxes = strategies.random_boxes(rng, 3, 9)
    matrices = create_similarity(rng, 3, angles=rng.integers(4, size=3) * np.pi / 2)
    result = ac.transform_boxes(backend(boxes), backend(matrices))
    backend.assert_close(
        ac.transform_boxes(result, backend(np.linalg.inv(matrices))), boxes, atol=1e-3
    )


@not_on_jax
@pytest.mark.parametrize("row_count", [2, 3])
@polygons.fewer
@given(rng=strategies.generators)
def test_inverse_restores_each_column_of_rotated_boxes(backend, row_count, rng):
    boxes, matrices = polygons.random_boxes(rng, 3, 9), create_similarity(rng, 3)
    boxes[..., 4] *= 3.1 / 7
    result = backend.floats(boxes)
    for matrix in matrices, np.linalg.inv(matrices):
        result = ac.rotated.transform_boxes(result, backend(matrix[:, :row_count]))
    backend.assert_close(result, boxes, atol=1e-3)


@not_on_jax
def test_empty_boxes_stay_empty(backend):
    matrix = backend(create_distortion(np.random.default_rng(0), 1, 2)[0])
    upright = backend.floats([[0, 0, 0, 0], [2, 5, 8, 5], [10, 0, 0, 10], [9, 9, 1, 1]])
    backend.assert_equal(ac.area(ac.transform_boxes(upright, matrix)), [0] * 4)
    rotated = backend.floats(
        [[0, 0, 0, 0, 0], [2, 5, 8, 0, 1], [2, 5, -8, 3, 1], [2, 5, -1, -1, 1]]
    )
    backend.assert_equal(ac.rotated.area(ac.rotated.transform_boxes(rotated, matrix)), [0] * 4)


@not_on_jax
@pytest.mark.parametrize("sign", [1, -1])
def test_box_across_the_horizon_becomes_nan(backend, sign):
    matrix = sign * np.array([[1, 0, 0], [0, 1, 0], [-0.01, 0, 1]])
    boxes = backend([[0.0, 0, 50, 10], [90, 0, 120, 10]])
    backend.assert_close(
        ac.transform_boxes(boxes, backend(matrix)), [[0, 0, 100, 20], [np.nan] * 4]
    )
    rotated = ac.rotated.transform_boxes(ac.rotated.from_xyxy(boxes), backend(matrix))
    backend.assert_equal(ac.rotated.is_valid(rotated), [True, False])


@pytest.mark.parametrize("module", [ac, ac.rotated], ids=["upright", "rotated"])
def test_transform_gradients_match_finite_differences(module):
    torch, rng = pytest.importorskip("torch"), np.random.default_rng(0)
    create_boxes = strategies.random_boxes if module is ac else polygons.random_boxes
    inputs = create_boxes(rng, 2, 3), create_distortion(rng, 2, 2)
    tensors = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in inputs]
    assert torch.autograd.gradcheck(module.transform_boxes, tensors, fast_mode=True)


REGIONS = np.float32([[20, 30, 80, 70], [-10, 0, 45, 200]])


@given(boxes=strategies.boxes(2, 9, broken=True))
@not_on_jax
def test_crop_equals_shift_clip_and_filter(backend, boxes):
    result = ac.crop_boxes(backend(boxes), backend(REGIONS), min_visibility=0.3, min_size=4)
    expected = ac.clip(boxes - np.tile(REGIONS[:, None, :2], 2), [[40, 60], [200, 55]])
    is_visible = naive.area(expected) >= np.float32(0.3) * naive.area(boxes)
    backend.assert_close(result.boxes, expected, atol=1e-5)
    backend.assert_equal(
        result.valid, naive.finite(boxes) & is_visible & ac.is_valid(expected, min_size=4)
    )


@not_on_jax
def test_crop_limits_are_inclusive_and_touching_is_not_visible(backend):
    boxes = backend.floats([[0, 0, 20, 10], [0, 0, 10, 10], [12, 1, 19, 9]])
    _, valid = ac.crop_boxes(boxes, [10, 0, 50, 50], min_visibility=0.5, min_size=10)
    backend.assert_equal(valid, [True, False, False])
    backend.assert_equal(ac.crop_boxes(boxes, [10, 0, 50, 50]).valid, [True, False, True])
    rotated = ac.rotated.crop_boxes(ac.rotated.from_xyxy(boxes), [10, 0, 50, 50], min_size=8)
    backend.assert_equal(rotated.valid, [True, False, False])


@pytest.mark.parametrize("min_visibility", [0, 0.4, 1])
@not_on_jax
def test_rotated_crop_uses_the_exact_visible_area(backend, min_visibility):
    boxes = polygons.random_boxes(np.random.default_rng(0), 2, 60, largest=25)
    shapes = shapely.polygons(polygons.corners(boxes))
    visible_area = shapely.area(shapely.intersection(shapes, shapely.box(*REGIONS.T)[:, None]))
    visibility = (visible_area / shapely.area(shapes)).round(9)
    result = ac.rotated.crop_boxes(backend(boxes), backend(REGIONS), min_visibility=min_visibility)
    backend.assert_equal(result.valid, (visibility > 0) & (visibility >= min_visibility))
    backend.assert_close(
        result.boxes, boxes - np.pad(REGIONS[:, None, :2], [(0, 0), (0, 0), (0, 3)])
    )


@pytest.mark.parametrize(
    ("function", "argument", "message"),
    [
        (ac.transform_boxes, np.eye(2), r"matrix must have shape .* got \(2, 2\)"),
        (ac.transform_boxes, np.ones((3, 2, 3)), "matrix must be one for all boxes"),
        (ac.transform_boxes, np.full((2, 3), np.nan), "matrix must be finite"),
        (ac.crop_boxes, [50, 50, 20, 20], r"region must be .* got \[50"),
        (ac.crop_boxes, [0, 0, np.nan, 20], "region must be finite"),
        (ac.crop_boxes, [[0, 0, 9, 9]] * 3, "region must be one for all boxes"),
        (ac.rotated.crop_boxes, [0, 0, 9, 9], r"boxes must have shape \(..., 5\)"),
    ],
)
def test_invalid_argument_raises(function, argument, message):
    with pytest.raises(ValueError, match=message):
        function(np.ones((3, 4)), argument)


def test_singular_matrix_gives_empty_boxes():
    matrix = [[0, 0, 3], [0, 0, 5]]
    assert ac.transform_boxes([0, 0, 4, 4], matrix).tolist() == [3, 5, 3, 5]
    assert ac.rotated.transform_boxes([0, 0, 4, 4, 1], matrix).tolist() == [3, 5, 0, 0, 0]


def test_no_boxes_give_empty_results():
    assert ac.transform_boxes([], np.eye(3)).shape == (0, 4)
    assert ac.rotated.crop_boxes([], [0, 0, 9, 9]).valid.shape == (0,)
