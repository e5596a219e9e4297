import itertools

import numpy as np
import pytest
from hypothesis import given

import anchorcore as ac
from tests import naive, strategies
from tests.marks import not_on_jax

ONE_BOX = {
    "xyxy": [1, 2, 4, 7],
    "yxyx": [2, 1, 7, 4],
    "xywh": [1, 2, 3, 5],
    "cxcywh": [2.5, 4.5, 3, 5],
}


@not_on_jax
def test_convert_between_all_formats(backend):
    for src, dst in itertools.product(ONE_BOX, repeat=2):
        backend.assert_equal(ac.convert(backend.floats(ONE_BOX[src]), src, dst), ONE_BOX[dst])


def test_integers_keep_the_half_pixel(backend):
    centers = ac.convert(backend([1, 2, 4, 7]), "xyxy", "cxcywh")
    backend.assert_equal(centers, [2.5, 4.5, 3, 5])
    backend.assert_equal(ac.convert(centers, "cxcywh", "xyxy"), [1, 2, 4, 7])


@given(boxes=strategies.boxes(2, 9))
@not_on_jax
def test_conversions_round_trip(backend, boxes):
    for box_format in ONE_BOX:
        converted = ac.convert(backend(boxes), "xyxy", box_format)
        backend.assert_close(ac.convert(converted, box_format, "xyxy"), boxes, atol=2e-5)
        backend.assert_equal(ac.convert(backend(boxes), box_format, box_format), boxes)


@given(boxes=strategies.boxes(2, 9, broken=True))
def test_area_and_validity(backend, boxes):
    backend.assert_equal(ac.area(backend(boxes)), naive.area(boxes))
    expected = naive.finite(boxes) & (naive.area(boxes) > 0)
    backend.assert_equal(ac.is_valid(backend(boxes)), expected)


@not_on_jax
def test_min_size_includes_its_limit(backend):
    boxes = backend([[0.0, 0, 2, 9], [0, 0, 9, 1.9], [9, 9, 0, 0]])
    backend.assert_equal(ac.is_valid(boxes, min_size=2), [True, False, False])


@pytest.mark.parametrize(
    ("function", "options", "expected"),
    [
        (ac.clip, {}, [0, 25, 150, 100]),
        (ac.flip, {}, [50, 25, 250, 125]),
        (ac.flip, {"direction": "vertical"}, [-50, -25, 150, 75]),
        (ac.normalize, {}, [-0.25, 0.25, 0.75, 1.25]),
        (ac.denormalize, {}, [-10_000, 2500, 30_000, 12_500]),
    ],
)
def test_sizes_are_height_then_width(backend, function, options, expected):
    box = backend([-50.0, 25, 150, 125])
    for size in (100, 200), backend([100, 200]):
        backend.assert_close(function(box, size, **options), expected)
    backend.assert_equal(function(box, 64), backend.numpy(function(box, (64, 64))))


@pytest.mark.parametrize("function", [ac.clip, ac.flip, ac.normalize, ac.denormalize])
@not_on_jax
def test_image_size_may_differ_per_image(backend, function):
    boxes = strategies.random_boxes(np.random.default_rng(0), 2, 9)
    sizes = [(40, 90), (70, 30)]
    expected = [function(rows, size) for rows, size in zip(boxes, sizes, strict=True)]
    for image_size in sizes, backend(sizes), [backend(size) for size in sizes]:
        backend.assert_close(function(backend(boxes), image_size), expected)


@given(boxes=strategies.boxes(2, 9))
@not_on_jax
def test_flip_and_normalize_round_trip(backend, boxes):
    size, x = (70, 130), backend(boxes)
    backend.assert_close(ac.flip(ac.flip(x, size), size), boxes, atol=2e-5)
    backend.assert_close(ac.denormalize(ac.normalize(x, size), size), boxes)


@given(boxes=strategies.boxes(2, 9))
@not_on_jax
def test_clipping_keeps_the_part_inside(backend, boxes):
    expected = naive.intersection(boxes.reshape(-1, 4), np.float32([[0, 0, 90, 60]]))
    backend.assert_equal(ac.area(ac.clip(backend(boxes), (60, 90))), expected.reshape(2, 9))


def test_clip_keeps_nan(backend):
    backend.assert_equal(ac.clip(backend([np.nan, -np.inf, np.inf, 5]), 9), [np.nan, 0, 9, 5])


@pytest.mark.parametrize("height", [6, 300])  # tall masks are searched in strips
@not_on_jax
@given(rng=strategies.generators)
def test_boxes_from_masks(backend, height, rng):
    masks = rng.random((4, height, 9)) < np.array([0, 0.12, 0.6, height])[:, None, None] / height
    expected = [
        [x.min(), y.min(), x.max() + 1, y.max() + 1] if len(x) else [0] * 4
        for y, x in map(np.nonzero, masks)
    ]
    for dtype in bool, np.uint8:
        backend.assert_equal(ac.boxes_from_masks(backend(masks, dtype)), expected)


@not_on_jax
def test_no_boxes_give_empty_results(backend):
    empty = backend.floats(np.zeros((0, 4)))
    for result in ac.convert(empty, "xyxy", "xywh"), ac.clip(empty, 5), ac.flip(empty, 5):
        backend.assert_equal(result, np.zeros((0, 4)))
    backend.assert_equal(ac.area(empty), [])
    backend.assert_equal(ac.boxes_from_masks(backend(np.zeros((0, 3, 3), bool))), np.zeros((0, 4)))
    backend.assert_equal(ac.boxes_from_masks(backend(np.zeros((2, 0, 3), bool))), np.zeros((2, 4)))


@pytest.mark.parametrize("side", [0, -1, np.nan, np.inf])
@pytest.mark.parametrize("function", [ac.clip, ac.flip, ac.normalize, ac.denormalize])
def test_invalid_size_of_one_image_raises(function, side):
    with pytest.raises(ValueError, match="image_size must be positive and finite"):
        function(np.ones((2, 3, 4)), np.array([[10, 10], [10, side]]))
