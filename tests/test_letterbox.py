import numpy as np
import pytest
from hypothesis import given

import anchorcore as ac
from tests import strategies
from tests.marks import not_on_jax

TALL_AND_WIDE = ac.Letterbox(image_size=[(200, 100), (25, 50)], input_size=100)


def test_matches_ultralytics(backend, reference):
    ref = reference("suppress")
    for i, (h, w, height, width, auto, scale_up) in enumerate(ref["lb_cases"]):
        letterbox = ac.Letterbox(
            image_size=(h, w),
            input_size=(height, width),
            stride=32 if auto else None,
            scale_up=bool(scale_up),
        )
        pads = letterbox.left, letterbox.top, letterbox.right, letterbox.bottom
        assert [*letterbox.input_size, *letterbox.resized_wh[::-1], *pads] == ref["lb_geometry"][
            i
        ].tolist()
        assert letterbox.gain == pytest.approx(ref["lb_gain"][i])
        backend.assert_close(letterbox.to_input(backend(ref["lb_boxes"][i])), ref["lb_forward"][i])
        restored = letterbox.to_original(backend(ref["lb_forward"][i]), clip=True)
        backend.assert_close(restored, ref["lb_back_exact"][i], atol=1e-3)


@not_on_jax
def test_to_original_removes_the_applied_padding(backend):
    letterbox = ac.Letterbox(image_size=(1127, 2000), input_size=640)
    backend.assert_close(
        letterbox.to_original(backend([64.0, 171, 320, 331])), [200, 100, 1000, 600]
    )


@pytest.mark.parametrize(
    ("row", "tall", "wide"),
    [
        ([10, 20], [30, 10], [20, 65]),
        ([10, 20, 0.5], [30, 10, 0.5], [20, 65, 0.5]),
        ([10, 20, 30, 24], [30, 10, 40, 12], [20, 65, 60, 73]),
        ([10, 20, 8, 4, 0.5], [30, 10, 4, 2, 0.5], [20, 65, 16, 8, 0.5]),
    ],
)
@not_on_jax
def test_gain_differs_per_image(backend, row, tall, wide):
    mapped = TALL_AND_WIDE.to_input(backend.floats([[row], [row]]), rotated=len(row) == 5)
    backend.assert_equal(mapped, [[tall], [wide]])
    backend.assert_equal(TALL_AND_WIDE.to_original(mapped, rotated=len(row) == 5), [[row], [row]])


@given(rng=strategies.generators, boxes=strategies.boxes(3, 5))
@not_on_jax
def test_batch_equals_single_images(backend, rng, boxes):
    sizes, options = rng.integers(1, 3000, (3, 2)), {"input_size": (384, 640)}
    batch = ac.Letterbox(image_size=backend(sizes), **options)
    mapped = batch.to_input(backend(boxes))
    singles = [ac.Letterbox(image_size=size, **options) for size in sizes]
    backend.assert_close(mapped, [x.to_input(b) for x, b in zip(singles, boxes, strict=True)])
    backend.assert_close(batch.to_original(mapped), boxes, atol=1e-3)
    assert (batch.left + batch.resized_wh[:, 0] + batch.right == 640).all()


@not_on_jax
def test_detections_keep_their_padding(backend):
    boxes, scores = backend.floats([[[20, 10, 40, 12]]] * 2), backend.floats([[[0.9]], [[0.1]]])
    detections = ac.detect(boxes, scores, max_detections=2)
    restored = TALL_AND_WIDE.to_original(detections, clip=True)
    backend.assert_equal(restored.boxes, [[[0, 20, 30, 24], [0] * 4], [[0] * 4] * 2])
    assert restored.index is detections.index
    with pytest.raises(ValueError, match="2 images of image_size along its first axis"):
        TALL_AND_WIDE.to_original(detections[0])


@not_on_jax
def test_clipping_leaves_rotated_boxes_and_confidences(backend):
    letterbox = ac.Letterbox(image_size=(10, 10), input_size=10)
    backend.assert_equal(letterbox.to_original(backend([-1.0, 12, 20]), clip=True), [0, 10, 20])
    rotated = [-1.0, 12, 20, 30, -1]
    backend.assert_equal(letterbox.to_original(backend(rotated), clip=True, rotated=True), rotated)


def test_padding_options():
    corner = ac.Letterbox(image_size=(300, 451), input_size=416, center=False)
    assert (corner.top, corner.bottom) == (0, 139)
    tight = ac.Letterbox(image_size=[(300, 640), (400, 640)], input_size=640, stride=32)
    assert (tight.input_size, tight.top.tolist()) == ((416, 640), [58, 8])
    assert ac.Letterbox(image_size=(1, 5000), input_size=64).resized_wh == (64, 1)
    assert corner.to_input([]).shape == (0, 4)


@pytest.mark.parametrize("size", [(480, 640, 3), (0, 640), (480.5, 640), (np.nan, 1), []])
def test_invalid_image_size_raises(size):
    with pytest.raises(ValueError, match="image_size must be"):
        ac.Letterbox(image_size=size, input_size=640)


@pytest.mark.parametrize("resize_class", [ac.Letterbox, ac.Stretch])
@pytest.mark.parametrize("method", ["to_input", "to_original"])
@pytest.mark.parametrize("row", [[42, 74, 113, 289, 0], [42, 74, 113, 289, 0.9, 0]])
def test_corners_with_class_or_score_raise(resize_class, method, row):
    with pytest.raises(ValueError, match=r"x\[\.\.\., :4\].*rotated=True"):
        getattr(resize_class(image_size=300, input_size=640), method)([row])


def test_rotated_requires_five_columns():
    with pytest.raises(ValueError, match=r"rotated=True must have shape \(..., 5\)"):
        TALL_AND_WIDE.to_input(np.zeros((2, 3, 4)), rotated=True)


def test_rotated_detections_need_no_flag():
    detections = ac.rotated.detect([[[30, 10, 4, 2, 0.5]]], [[[0.9]]])
    letterbox = ac.Letterbox(image_size=(200, 100), input_size=100)
    assert letterbox.to_original(detections)[0].boxes.tolist() == [[10, 20, 8, 4, 0.5]]


@pytest.mark.parametrize("input_size", [500, (512, 500), (500, 512)])
def test_stride_must_divide_input_size(input_size):
    with pytest.raises(ValueError, match="input_size must be a multiple of stride=32, got"):
        ac.Letterbox(image_size=(1080, 1920), input_size=input_size, stride=32)


@pytest.mark.parametrize("resize_class", [ac.Letterbox, ac.Stretch])
def test_image_size_is_kept(resize_class):
    assert resize_class(image_size=(30, 70), input_size=64).image_size == (30, 70)
    batch = resize_class(image_size=[(30, 70), (5, 9)], input_size=64)
    assert batch.image_size.tolist() == [[30, 70], [5, 9]]


def test_stretch_scales_each_axis(backend):
    stretch = ac.Stretch(image_size=[(200, 100), (25, 400)], input_size=(100, 200))
    boxes = [[[10, 20, 30, 24]]] * 2
    mapped = stretch.to_input(backend.floats(boxes))
    backend.assert_equal(mapped, [[[20, 10, 60, 12]], [[5, 80, 15, 96]]])
    backend.assert_equal(stretch.to_original(mapped), boxes)
    assert stretch.resized_wh.tolist() == [[200, 100]] * 2


@not_on_jax
def test_stretch_clips_keypoints_to_the_original(backend):
    stretch = ac.Stretch(image_size=(50, 400), input_size=100)
    restored = stretch.to_original(backend([[110.0, 120, 7], [50, -2, 0.5]]), clip=True)
    backend.assert_equal(restored, [[400, 50, 7], [200, 0, 0.5]])


@not_on_jax
def test_stretch_refits_rotated_boxes(backend):
    stretch = ac.Stretch(image_size=(100, 50), input_size=100)
    mapped = stretch.to_input(backend([10, 20, 8, 0, np.pi / 4]), rotated=True)
    backend.assert_close(mapped, [20, 20, 8 * 2.5**0.5, 0, np.arctan(0.5)])
    backend.assert_close(stretch.to_original(mapped, rotated=True), [10, 20, 8, 0, np.pi / 4])
