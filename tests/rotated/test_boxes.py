import numpy as np
import pytest
import shapely
from hypothesis import given

import anchorcore as ac
from tests import strategies
from tests.marks import not_on_jax
from tests.rotated import polygons
from tests.rotated.polygons import boxes

N = 40
SQUARE = 4  # the reference's row that two forms in one range describe


def test_corners_match_the_reference(backend, reference):
    r = reference("overlaps")
    a, corners = backend(r["rot_a"]), r["rot_corners"]
    backend.assert_close(ac.rotated.to_corners(a), corners)
    expected = np.concatenate([corners.min(1), corners.max(1)], -1)
    backend.assert_close(ac.rotated.enclosing_boxes(a), expected)
    result = backend.numpy(ac.rotated.from_corners(backend(corners)))
    np.testing.assert_allclose(*(np.delete(x, SQUARE, 0) for x in (result, r["rot_a_le90"])))


@given(rng=strategies.generators)
@not_on_jax
def test_smallest_box_of_any_four_points(backend, rng):
    quads = rng.uniform(0, 4, (N, 4, 2))
    quads[::2] = np.floor(quads[::2])  # repeated points, and points on one line
    quads[0], quads[1] = 1, [[0, 0], [2, 2], [1, 1], [3, 3]]
    quads += rng.uniform(-5000, 5000, 2).round()
    result, points = (
        backend.numpy(ac.rotated.from_corners(backend(quads))),
        shapely.multipoints(quads),
    )
    width, height, angle = result[:, 2:].T
    np.testing.assert_allclose(
        width * height, shapely.area(shapely.oriented_envelope(points)), atol=1e-4
    )
    offsets = (quads - result[:, None, :2]) @ [1, 1j] * np.exp(-1j * angle[:, None])
    np.testing.assert_allclose(abs(offsets.real).max(1), width / 2, atol=1e-9)
    np.testing.assert_allclose(abs(offsets.imag).max(1), height / 2, atol=1e-9)
    assert ((width >= height) & (angle >= -np.pi / 2) & (angle < np.pi / 2)).all()


@not_on_jax
def test_non_finite_corner_affects_only_its_box(backend):
    quads = polygons.corners(polygons.random_boxes(np.random.default_rng(0), N))
    for k in range(16):
        quads[k, k // 2 % 4, k % 2] = np.nan if k < 8 else np.inf
    result = backend.numpy(ac.rotated.from_corners(backend(quads)))
    np.testing.assert_array_equal(np.isfinite(result).all(-1), np.arange(N) >= 16)


@pytest.mark.parametrize(
    ("convention", "name"),
    [
        ("torchvision", "tv"),
        ("detectron2", "tv"),
        ("le90", "le90"),
        ("ultralytics", "ul"),
        ("opencv", "cv"),
    ],
)
def test_conventions_match_their_libraries(backend, reference, convention, name):
    native, foreign = (
        np.delete(reference("overlaps")[key], SQUARE, 0) for key in ("rot_a", f"rot_a_{name}")
    )
    backend.assert_close(
        ac.rotated.convert(backend(native), "anchorcore", convention), foreign, atol=1e-4
    )
    restored = backend.numpy(ac.rotated.convert(backend(foreign), convention, "anchorcore"))
    polygons.assert_same(restored, native, 1e-4)


@pytest.mark.parametrize(
    ("convention", "low", "high"),
    [
        ("le90", -np.pi / 2, np.pi / 2),
        ("le135", -np.pi / 4, 3 * np.pi / 4),
        ("ultralytics", 0, np.pi / 2),
        ("opencv", -90, 0),
        ("opencv4", 0, 90),
    ],
)
@given(x=boxes(N, empty=False))
@not_on_jax
def test_angles_stay_in_range_at_its_limits(backend, convention, low, high, x):
    x[:4, 4] = -1e-9, 1e-9, -1e-30, np.nextafter(np.float32(np.pi / 2), 0)
    result = ac.rotated.convert(backend(x), "anchorcore", convention)
    width, height, angle = backend.numpy(result)[:, 2:].T
    assert ((low <= angle) & (angle <= high)).all()
    assert (angle != (low if convention == "opencv4" else high)).all()
    assert not convention.startswith("le") or (width >= height).all()
    restored = backend.numpy(ac.rotated.convert(result, convention, "anchorcore"))
    polygons.assert_same(restored, x, 1e-4)


@not_on_jax
def test_no_boxes_and_wrong_shapes(backend):
    empty = backend.floats(np.zeros((2, 0, 5)))
    assert ac.rotated.from_corners(ac.rotated.to_corners(empty)).shape == (2, 0, 5)
    assert ac.rotated.from_corners([]).shape == (0, 5)
    with pytest.raises(ValueError, match=r"quads must have shape \(..., 4, 2\), got \(2, 0, 5\)"):
        ac.rotated.from_corners(empty)
    with pytest.raises(ValueError, match="dst must be one of 'anchorcore'"):
        ac.rotated.convert(empty, "le90", "mmrotate")


def test_area_and_validity(backend):
    x = backend([[5, 5, 4, 2, 1], [5, 5, 4, 1, 1], [5, 5, -4, -2, 0], [np.nan, 5, 4, 2, 0]])
    backend.assert_equal(ac.rotated.area(x), [8, 4, 0, np.nan])
    backend.assert_equal(ac.rotated.is_valid(x), [True, True, False, False])
    backend.assert_equal(ac.rotated.is_valid(x, min_size=2), [True, False, False, False])


@pytest.mark.parametrize(("direction", "axis"), [("horizontal", 0), ("vertical", 1)])
def test_flip_mirrors_the_corners(backend, direction, axis):
    x, sizes = polygons.random_boxes(np.random.default_rng(0), 2, 5), np.array([[90, 70], [30, 50]])
    expected = polygons.corners(x)
    expected[..., axis] = sizes[:, 1 - axis, None, None] - expected[..., axis]
    flipped = ac.rotated.flip(backend(x), backend(sizes), direction=direction)
    polygons.assert_same(backend.numpy(flipped), ac.rotated.from_corners(expected))
