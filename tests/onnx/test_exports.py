"""Real exports in ONNX Runtime, against ultralytics' own results. scripts/test-onnx runs these."""

import functools
import os
from pathlib import Path

import numpy as np
import pytest

import anchorcore as ac
from tests.onnx.models import (
    CLASS_COUNT,
    IMAGE_SIZE,
    INPUT_SIZE,
    IOU_THRESHOLD,
    MODELS,
    POSTPROCESSORS,
    STRIDES,
    create_candidates,
    run_postprocessor,
)

if "ANCHORCORE_ONNX_MODELS" not in os.environ:
    pytest.skip("run scripts/test-onnx", allow_module_level=True)

import onnxruntime

MODEL_DIRECTORY = Path(os.environ["ANCHORCORE_ONNX_MODELS"])
LETTERBOX = ac.Letterbox(image_size=IMAGE_SIZE, input_size=INPUT_SIZE)


def parametrize_models(*tasks):
    models = [model for model in MODELS if not tasks or model.task in tasks]
    return pytest.mark.parametrize("model", models, ids=lambda model: model.name)


@functools.cache
def load_expected(name):
    return dict(np.load(MODEL_DIRECTORY / f"{name}.npz"))


@functools.cache
def create_session(name):
    path = MODEL_DIRECTORY / f"{name}.onnx"
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])


def run_model(model):
    """Return the detections, each row's extra channels, and any prototypes."""
    inputs = {"images": load_expected(model.name)["input"]}
    output, *prototypes = create_session(model.name).run(None, inputs)
    options = {"extra": model.extra_count, "oriented": model.task == "obb"}
    if model.is_end_to_end:
        detections, rows = ac.yolo.parse_detections(output, **options), output
    else:
        options |= {"version": model.version, "num_classes": CLASS_COUNT}
        options |= {"kind": "probiou"} if model.task == "obb" else {}
        detections, rows = ac.yolo.detect(output, iou_threshold=IOU_THRESHOLD, **options), output.mT
    return detections, rows[..., rows.shape[-1] - model.extra_count :], *prototypes


def match_rows(detections, expected_rows):
    """Return the index of the detection that equals each of ultralytics' rows."""
    assert len(expected_rows) >= 5
    restored = LETTERBOX.to_original(detections, clip=True)[0]
    rows = np.column_stack([restored.boxes, restored.scores * 10, restored.labels])
    scale = np.ones(rows.shape[1])
    scale[-2] = 10
    distances = abs(rows - (expected_rows * scale)[:, None]).max(-1)
    np.testing.assert_allclose(distances.min(1), 0, atol=0.02)
    return distances.argmin(1)


@parametrize_models("detect", "pose", "obb")
def test_detections_equal_ultralytics(model):
    detections, expected = run_model(model)[0], load_expected(model.name)["rows"]
    index = match_rows(detections, expected)
    assert len(set(index)) == len(expected)
    # In ultralytics' oriented NMS a suppressed box still suppresses others, so it keeps fewer.
    assert (model.task == "obb" and not model.is_end_to_end) or len(index) == detections.count[0]


@parametrize_models("pose")
def test_keypoints_equal_ultralytics(model):
    (detections, values), expected = run_model(model), load_expected(model.name)
    keypoints = ac.yolo.decode_keypoints(values, detections, num_keypoints=17)
    keypoints = LETTERBOX.to_original(keypoints, clip=True)[0]
    index = match_rows(detections, expected["rows"])
    np.testing.assert_allclose(keypoints[index], expected["keypoints"], atol=0.02)


@parametrize_models("segment")
@pytest.mark.parametrize(
    ("prefix", "options", "min_iou"),
    [("", {"input_size": INPUT_SIZE}, 0.999), ("native_", {"resize": LETTERBOX}, 0.98)],
    ids=["input", "original"],
)
def test_masks_equal_ultralytics(model, prefix, options, min_iou):
    (detections, coefficients, prototypes), expected = run_model(model), load_expected(model.name)
    (masks,) = ac.yolo.decode_masks(coefficients, prototypes, detections, **options)
    index, expected = (
        match_rows(detections, expected[f"{prefix}rows"]),
        expected[f"{prefix}masks"] > 0,
    )
    assert (masks[index] & expected).sum() > min_iou * (masks[index] | expected).sum()
    assert np.delete(masks, index, 0).sum() <= 10  # ultralytics drops detections without a mask


@parametrize_models()
def test_raw_heads_decode_like_ultralytics(model):
    expected, oriented = load_expected(model.name), model.task == "obb"
    levels, rows = [expected[f"level_{i}"] for i in range(3)], expected["decoded"].mT
    head = {"version": model.version, "strides": STRIDES}
    boxes, scores = ac.yolo.decode(levels, oriented=oriented, num_classes=CLASS_COUNT, **head)
    centers = boxes if oriented else ac.convert(boxes, "xyxy", "cxcywh")
    np.testing.assert_allclose(centers, rows[..., [0, 1, 2, 3, *[-1] * oriented]], atol=1e-3)
    np.testing.assert_allclose(scores, rows[..., 4 : 4 + CLASS_COUNT], atol=1e-6)


@parametrize_models("pose")
def test_raw_keypoints_decode_like_ultralytics(model):
    expected, head = load_expected(model.name), {"version": model.version, "strides": STRIDES}
    levels = [expected[f"level_{i}"] for i in range(3)]
    detections = ac.detect(*ac.yolo.decode(levels, num_classes=CLASS_COUNT, **head))[0]
    keypoints = ac.yolo.decode_keypoints(
        ac.yolo.flatten(levels, **head)[0, :, -51:],
        detections,
        num_keypoints=17,
        raw_version=model.version,
        input_size=INPUT_SIZE,
    )
    assert len(detections) >= 5
    rows = expected["decoded"][0].T[detections.index, -51:]
    np.testing.assert_allclose(keypoints, rows.reshape(-1, 17, 3), atol=1e-3)


@pytest.mark.parametrize("name", POSTPROCESSORS)
@pytest.mark.parametrize("seed", [1, 2])
def test_exported_postprocessing_equals_numpy(name, seed):
    boxes, scores = create_candidates(seed)
    outputs = create_session(name).run(None, {"boxes": boxes, "scores": scores})
    np.testing.assert_equal(outputs, list(run_postprocessor(name, boxes, scores)))
