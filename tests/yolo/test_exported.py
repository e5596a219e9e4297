import numpy as np
import pytest
from hypothesis import given

import anchorcore as ac
from tests import strategies
from tests.marks import not_on_jax


def assert_same(backend, found, expected):
    backend.assert_equal(found.index, expected.index)
    backend.assert_equal(found.labels, expected.labels)
    backend.assert_close(found.scores, expected.scores)
    backend.assert_close(found.boxes, expected.boxes, atol=1e-4)


@pytest.mark.parametrize("mode", ["single", "multi", "agnostic"])
@not_on_jax
def test_matches_ultralytics(backend, reference, mode):
    ref = reference("suppress")
    (score, iou, limit), output = ref["ul_params"], ref["ul_pred"]
    found = ac.yolo.detect(
        backend(output),
        max_candidates=600,
        version="v8",
        num_classes=output.shape[1] - 4,
        score_threshold=score,
        iou_threshold=iou,
        max_detections=int(limit),
        multi_label=mode == "multi",
        class_agnostic=mode == "agnostic",
    )
    backend.assert_equal(found.count, ref[f"ul_{mode}_count"])
    parts = [backend.numpy(x)[backend.numpy(found.valid)] for x in vars(found).values()]
    np.testing.assert_allclose(np.column_stack(parts[:3]), ref[f"ul_{mode}"], atol=1e-4)


@not_on_jax
@pytest.mark.parametrize("version", ["v5", "v8"])
@given(boxes=strategies.boxes(2, 40, broken=True), rest=strategies.scores(2, 40, 6))
def test_equals_detect_on_converted_rows(backend, version, boxes, rest):
    """The last two of the six other channels are extra, and may exceed every class score."""
    rows = np.concatenate([ac.convert(boxes, "xyxy", "cxcywh"), rest], axis=-1)
    output, scores = (rows.mT.copy(), rest[..., :4])
    if version == "v5":
        output, scores = rows, rest[..., :1] * rest[..., 1:4]
    head = {"version": version, "num_classes": scores.shape[-1], "extra": 2}
    options = {"max_detections": 20, "score_threshold": [0.2, 0.5, 0.1, 0.3][: scores.shape[-1]]}
    found = ac.yolo.detect(backend(output), **head, **options)
    boxes = ac.convert(rows[..., :4], "cxcywh", "xyxy")
    assert_same(backend, found, ac.detect(boxes, scores, **options))


@not_on_jax
@pytest.mark.parametrize("kind", ["iou", "probiou"])
def test_oriented_output_keeps_angle(backend, kind):
    rows = [[50, 50, 40, 4, 0.9, 0.8], [50, 50, 40, 4, 0.8, -0.7], [50, 50, 4, 40, 0.7, 2.37]]
    output = backend.floats([np.transpose(rows)])
    head = {"version": "v11", "num_classes": 1, "oriented": True, "kind": kind}
    found = ac.yolo.detect(output, max_detections=3, **head)
    backend.assert_close(found.boxes, [[[50, 50, 40, 4, 0.8], [50, 50, 40, 4, -0.7], [0] * 5]])


@not_on_jax
def test_yolox_decodes_the_rows_that_pass(backend):
    logits = np.random.default_rng(0).normal(size=(2, 40, 10)).astype(np.float32)
    levels = [logits[:, :32].reshape(2, 4, 8, 10), logits[:, 32:].reshape(2, 2, 4, 10)]
    head = {"version": "yolox", "strides": (8, 16)}
    expected = ac.detect(*ac.yolo.decode(levels, layout="nhwc", **head), max_detections=20)
    output = np.concatenate([logits[..., :4], 1 / (1 + np.exp(-logits[..., 4:]))], axis=-1)
    found = ac.yolo.detect(
        backend(output), num_classes=5, input_size=(32, 64), max_detections=20, **head
    )
    assert_same(backend, found, expected)


@not_on_jax
@pytest.mark.parametrize("shape", [(1, 6, 0), (0, 6, 5), (1, 6, 5)])
def test_output_without_objects_gives_padding(backend, shape):
    found = ac.yolo.detect(
        backend(np.zeros(shape, np.float16 if backend.library == "numpy" else np.float32)),
        version="v8",
        num_classes=2,
    )
    backend.assert_equal(found.boxes, np.zeros((shape[0], 300, 4)))


def test_reads_no_values_with_a_fixed_number_of_candidates():
    torch = pytest.importorskip("torch")
    output = torch.empty(2, 40, 9, device="meta")
    found = ac.yolo.detect(output, version="v5", num_classes=4, max_candidates=8, max_detections=5)
    assert found.boxes.shape == (2, 5, 4)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((1, 84, 8400), {"version": "v5"}, r"shape \(B, N, 85\) for version 'v5'"),
        ((1, 8400, 84), {"version": "v8"}, r"shape \(B, 84, N\).*got \(1, 8400, 84\)"),
        ((1, 116, 8400), {"version": "v8"}, r"shape \(B, 84, N\).*extra=0"),
        ((84, 8400), {"version": "v8"}, r"shape \(B, 84, N\)"),
        ((1, 84, 9), {"version": "v8", "oriented": True}, r"\(B, 85, N\).*the angle"),
        (
            (1, 9, 86),
            {"version": "v5", "oriented": True},
            "oriented=True requires version 'v8' or later, got 'v5'",
        ),
        ((1, 9, 85), {"version": "yolox"}, "'yolox' requires input_size"),
        ((1, 84, 9), {"version": "v8", "normalized": True}, "input_size is required"),
        ((1, 84, 9), {"version": "v8", "input_size": 640}, "unused otherwise"),
        ((1, 300, 6), {"version": "v26"}, "go to yolo.parse_detections"),
        ((1, 8400, 85), {"version": "yolox", "input_size": 416}, "must have 3549 rows"),
        ((1, 9, 85), {"version": "v3"}, "version must be one of"),
    ],
)
def test_output_of_wrong_shape_raises(shape, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ac.yolo.detect(np.zeros(shape, np.float32), num_classes=80, **options)


def create_output(score=0.9, dtype=np.float32):
    return np.array([[[20, 30, 10, 20, score, 0]]]).mT.astype(dtype)


@pytest.mark.parametrize("version", ["v9", "v10", "v12", "v26"])
def test_later_versions_have_layout_of_v8(version):
    found = ac.yolo.detect(create_output(), version=version, num_classes=2)
    assert found[0].boxes.tolist() == [[15, 20, 25, 40]]


@not_on_jax
def test_normalized_boxes_are_scaled_before_suppression(backend):
    output = backend.floats([np.transpose([[0.5, 0.25, 0.25, 0.125, 0.9, 0.5]])])
    head = {"version": "v8", "num_classes": 1, "normalized": True, "input_size": (64, 128)}
    upright = ac.yolo.detect(output, extra=1, **head)
    backend.assert_equal(upright[0].boxes, [[48, 12, 80, 20]])
    backend.assert_equal(
        ac.yolo.detect(output, oriented=True, **head)[0].boxes, [[64, 16, 32, 8, 0.5]]
    )


@pytest.mark.parametrize(
    ("output", "options", "message"),
    [
        (create_output(100, np.int8), {}, "got dtype int8: dequantize"),
        (create_output(230, np.uint8), {}, "got dtype uint8: dequantize"),
        (create_output(230), {}, "scores from 0 to 1, got 230. Dequantize"),
        (create_output(), {"score_threshold": 25}, "score_threshold must be at most 1"),
        (create_output(), {"score_threshold": [0.2, 25]}, "score_threshold must be at most 1"),
        (
            create_output(),
            {"normalized": True, "input_size": 64},
            "from 0 to 1 in output, got x=20",
        ),
    ],
)
@not_on_jax
def test_value_on_wrong_scale_raises(backend, output, options, message):
    is_gpu = backend.library in ("cuda", "cupy") or backend.engine == "triton"
    if is_gpu and output.dtype.kind == "f" and "got" in message:
        pytest.skip("values on a GPU are not read")
    with pytest.raises(ValueError, match=message):
        ac.yolo.detect(backend(output), version="v8", num_classes=2, **options)


@pytest.mark.parametrize(("row_count", "label"), [(300, 0), (300, 1), (100, 0), (100, 17)])
def test_end_to_end_rows_as_v5_raise(row_count, label):
    rows = np.zeros((1, row_count, 6), np.float32)
    rows[0, 0] = [10, 10, 50, 50, 0.9, label]
    with pytest.raises(ValueError, match=r"use yolo\.parse_detections"):
        ac.yolo.detect(rows, version="v5", num_classes=1)


@pytest.mark.parametrize(("row_count", "probability"), [(300, 0.99), (63, 1)])
def test_v5_with_one_class_is_accepted(row_count, probability):
    rows = np.tile(np.float32([10, 10, 50, 50, 0.9, probability]), (1, row_count, 1))
    assert ac.yolo.detect(rows, version="v5", num_classes=1).count.tolist() == [1]


def test_parse_detections_filters_and_sorts_rows(backend):
    rows = [[1, 2, 3, 4, 0.5, 7], [0, 0, 9, 9, 0.25, 1], [5, 6, 7, 8, 0.75, 0], [np.nan] * 6]
    found = ac.yolo.parse_detections(backend.floats([rows]))
    backend.assert_equal(found.boxes, [[[5, 6, 7, 8], [1, 2, 3, 4], [0] * 4, [0] * 4]])
    backend.assert_equal(found.scores, [[0.75, 0.5, 0, 0]])
    backend.assert_equal(found.labels, [[0, 7, -1, -1]])
    backend.assert_equal(found.index, [[2, 0, -1, -1]])


@not_on_jax
def test_parse_detections_reads_oriented_normalized_rows(backend):
    rows = backend.floats([[[0.5, 0.25, 0.25, 0.125, 0.9, 3, -0.5]]])
    found = ac.yolo.parse_detections(rows, oriented=True, normalized=True, input_size=(64, 128))
    backend.assert_equal(found.boxes, [[[64, 16, 32, 8, -0.5]]])
    backend.assert_equal(found.labels, [[3]])


@not_on_jax
def test_parse_detections_applies_class_thresholds_beside_extra_columns(backend):
    rows = backend.floats([[[0, 0, 1, 1, 0.5, label, 9, np.nan] for label in (0, 1)]])
    found = ac.yolo.parse_detections(rows, score_threshold=[0.6, 0.4], extra=2)
    backend.assert_equal(found.index, [[1, -1]])


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ([0, 0, 1, 1, 0.9, 3, 0.5], {}, r"rows must have shape \(B, K, 6\)"),
        ([0, 0, 1, 1, 0.9, 0.8], {}, "class indices in column 5, got 0.8"),
        ([0, 0, 1, 1, 230, 3], {}, "scores from 0 to 1, got 230"),
        ([0, 0, 1, 1, 0.9, 3], {"score_threshold": 25}, "score_threshold must be at most 1"),
        ([0, 0, 1, 1, 0.9, 3], {"score_threshold": [0.5] * 3}, "3 entries for rows with class 3"),
    ],
)
def test_parse_detections_rejects_invalid_rows(row, options, message):
    with pytest.raises(ValueError, match=message):
        ac.yolo.parse_detections(np.float32([[row]]), **options)
