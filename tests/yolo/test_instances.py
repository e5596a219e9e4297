import numpy as np
import pytest

import anchorcore as ac
from tests.marks import not_on_jax
from tests.strategies import random_boxes

INPUT_SIZE = (32, 48)
IMAGE_SIZES = [(64, 48), (20, 96)]


def create_detections(convert, boxes, index):
    boxes, index = np.float32(boxes), np.int64(index)
    scores = np.float32(index >= 0)
    return ac.Detections(*map(convert, (boxes, scores, np.minimum(index, 0), index)))


@pytest.mark.parametrize("dimensions", [2, 3])
def test_keypoints_follow_the_index_and_keep_padding_zero(backend, dimensions):
    values = np.random.default_rng(0).uniform(0, 32, (2, 5, 4, dimensions)).astype(np.float32)
    detections = create_detections(backend, np.zeros((2, 2, 4)), [[3, 0], [4, -1]])
    letterbox = ac.Letterbox(image_size=IMAGE_SIZES, input_size=INPUT_SIZE)
    expected = letterbox.to_original(values)[[[0], [1]], [[3, 0], [4, 0]]]
    expected[1, 1] = 0
    rows = backend(values.reshape(2, 5, -1))
    result = ac.yolo.decode_keypoints(rows, detections, num_keypoints=4, resize=letterbox)
    backend.assert_close(result, expected)


@not_on_jax
@pytest.mark.parametrize(("version", "expected"), [("v8", [24, 4, 0.5]), ("v26", [20, 6, 0.5])])
def test_raw_keypoints_are_relative_to_their_cell(backend, version, expected):
    values = backend.floats([[0, 0, 0], [1, 0.25, 0]])
    detections = create_detections(backend, np.zeros((2, 4)), [1, -1])
    options = {"raw_version": version, "input_size": (8, 16), "strides": [8]}
    result = ac.yolo.decode_keypoints(values, detections, num_keypoints=1, **options)
    backend.assert_close(result, [[expected], [[0, 0, 0]]])


def create_mask_inputs():
    rng = np.random.default_rng(0)
    boxes = random_boxes(rng, 2, 4, extent=30, largest=30)
    boxes[0, 0], boxes[0, 1] = [-5, -5, 60, 60], [70, 0, 80, 9]
    arrays = rng.normal(size=(2, 6, 3)), rng.normal(size=(2, 3, 8, 12))
    return *map(np.float32, arrays), boxes, np.array([[5, 1, 0, 2], [2, 3, -1, -1]])


def compute_dense_masks(coefficients, prototypes, boxes, resize):
    """Sample every pixel of one image with torch."""
    torch = pytest.importorskip("torch")
    y, x = np.indices(resize.image_size)
    scale = np.divide(resize.resized_wh, resize.image_size[::-1])
    points = (np.stack([x, y], -1) + 0.5) * scale + [resize.left, resize.top]
    grid = torch.tensor(points / INPUT_SIZE[::-1] * 2 - 1)[None]
    logits = torch.tensor(np.tensordot(coefficients, prototypes, 1)).double()[None]
    options = {"padding_mode": "border", "align_corners": False}
    positive = torch.nn.functional.grid_sample(logits, grid, **options)[0].numpy() > 0
    x1, y1, x2, y2 = resize.to_original(boxes).T[..., None, None]
    return positive & (x >= x1) & (x < x2) & (y >= y1) & (y < y2)


@pytest.mark.parametrize("resize_class", [None, ac.Letterbox, ac.Stretch])
def test_masks_equal_dense_interpolation(backend, resize_class):
    coefficients, prototypes, boxes, index = create_mask_inputs()
    options, sizes = {"input_size": INPUT_SIZE}, [INPUT_SIZE] * 2
    if resize_class:
        options, sizes = {"resize": resize_class(image_size=IMAGE_SIZES, **options)}, IMAGE_SIZES
    detections = create_detections(backend, boxes, index)
    masks = ac.yolo.decode_masks(backend(coefficients), backend(prototypes), detections, **options)
    for i, (size, valid) in enumerate(zip(sizes, index >= 0, strict=True)):
        resize = (resize_class or ac.Letterbox)(image_size=size, input_size=INPUT_SIZE)
        rows = coefficients[i, index[i, valid]]
        expected = compute_dense_masks(rows, prototypes[i], boxes[i, valid], resize)
        assert expected.any()
        backend.assert_equal(masks[i], expected)


def test_masks_of_one_image_equal_those_of_the_batch():
    coefficients, prototypes, boxes, index = create_mask_inputs()
    detections = create_detections(np.asarray, boxes, index)
    resize = ac.Letterbox(image_size=(50, 20), input_size=INPUT_SIZE)
    batch = ac.yolo.decode_masks(coefficients, prototypes, detections, resize=resize)
    single = ac.yolo.decode_masks(coefficients[0], prototypes[0], detections[0], resize=resize)
    assert single.any()
    np.testing.assert_array_equal(single, batch[0])


def test_image_without_detections_has_no_masks():
    coefficients, prototypes, boxes, index = create_mask_inputs()
    detections = create_detections(np.asarray, boxes, index * 0 - 1)
    masks = ac.yolo.decode_masks(coefficients, prototypes, detections, input_size=INPUT_SIZE)
    assert [x.shape for x in masks] == [(0, *INPUT_SIZE)] * 2


COEFFICIENTS, PROTOTYPES, *_ROWS = create_mask_inputs()
DETECTIONS = create_detections(np.asarray, *_ROWS)
SIZE = {"input_size": INPUT_SIZE}


@pytest.mark.parametrize(
    ("coefficients", "prototypes", "options", "message"),
    [
        (COEFFICIENTS.mT, PROTOTYPES, SIZE, r"coefficients must have shape \(2, N, 3\)"),
        (COEFFICIENTS[:, :4], PROTOTYPES, SIZE, "up to 5, got 4 rows"),
        (COEFFICIENTS, np.int8(PROTOTYPES), SIZE, "prototypes must hold floats.*dequantize"),
        (COEFFICIENTS, PROTOTYPES[0], SIZE, r"prototypes must have shape \(2, M, h, w\)"),
        (COEFFICIENTS, PROTOTYPES, {"input_size": 48}, "proportions of the input"),
        (COEFFICIENTS, PROTOTYPES, {}, "exactly one of input_size and resize"),
        (COEFFICIENTS, PROTOTYPES, {"resize": (32, 48)}, "resize must be a Letterbox"),
    ],
)
def test_invalid_mask_arguments_raise(coefficients, prototypes, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ac.yolo.decode_masks(coefficients, prototypes, DETECTIONS, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_keypoints": 17}, r"values must have shape \(2, N, 34 or 51\)"),
        ({"raw_version": "v8"}, "must be given together"),
        ({"raw_version": "v5", **SIZE}, "raw_version must be one of 'v8'"),
        ({"raw_version": "v8", **SIZE}, "values must have 32 rows"),
    ],
)
def test_invalid_keypoint_arguments_raise(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ac.yolo.decode_keypoints(COEFFICIENTS, DETECTIONS, **{"num_keypoints": 1, **options})
