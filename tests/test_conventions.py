"""Conventions of all functions: dtypes, lists, one library and device, and errors."""

from functools import partial

import numpy as np
import pytest

import anchorcore as ac
from tests import strategies
from tests.marks import not_on_jax, only_on

CODER = ac.coders.Delta(weights=(1, 1, 1, 1))
A, B = [[0, 0, 4, 3]], [[1, 0, 5, 3]]

#: Calls of two sets of boxes, with a float result.
CALLS = {
    "iou": ac.iou,
    "aligned_iou": ac.aligned_iou,
    "iou_loss": lambda a, b: ac.iou_loss(a, b, kind="ciou"),
    "overlapping_pairs": lambda a, b: ac.overlapping_pairs(a, b).values,
    "encode": lambda a, b: CODER.encode(a, anchors=b),
    "max_iou": lambda a, b: ac.assign.max_iou(a, b).quality,
}


def create_typed_array(backend, values, dtype):
    if dtype == "bfloat16" and backend.library in ("torch", "cuda"):
        return backend.floats(values).bfloat16()
    if dtype == "bfloat16" and backend.library != "jax":
        pytest.skip("this library has no bfloat16")
    if (backend.library, dtype) == ("strict", "float16"):
        pytest.skip("the standard has no float16")
    return backend(values, backend.module.numpy.bfloat16 if dtype == "bfloat16" else dtype)


@pytest.mark.parametrize(
    ("dtype", "boxes", "overlap", "result"),
    [
        ("float16", [[0, 0, 400, 300], [100, 0, 500, 300]], 0.6, "float32"),
        ("bfloat16", [[0, 0, 64, 64], [8, 0, 72, 64]], 7 / 9, "float32"),
        ("uint8", [[0, 0, 200, 100], [50, 0, 250, 100]], 0.6, "float32"),
        ("int16", [[0, 0, 300, 200], [100, 0, 400, 200]], 0.5, "float32"),
        ("uint16", [[0, 0, 300, 200], [100, 0, 400, 200]], 0.5, "float32"),
        ("int32", [[0, 0, 70_000, 50_000], [35_000, 0, 105_000, 50_000]], 1 / 3, "float64"),
        ("int64", [[2**40, 0, 2**40 + 4, 3], [2**40 + 1, 0, 2**40 + 5, 3]], 0.6, "float64"),
        ("float32", A + B, 0.6, "float32"),
        ("float64", A + B, 0.6, "float64"),
    ],
)
def test_narrow_dtypes_are_promoted_before_arithmetic(backend, dtype, boxes, overlap, result):
    boxes = create_typed_array(backend, boxes, dtype)
    matrix = ac.iou(boxes, boxes)
    backend.assert_close(matrix, [[1, overlap], [overlap, 1]])
    assert backend.numpy(matrix).dtype == result
    if backend.library != "jax":  # which would compile all of suppression for each dtype
        backend.assert_equal(ac.nms(boxes, [0.9, 0.8], overlap - 0.01), [0])


@pytest.mark.parametrize("name", CALLS)
@not_on_jax
def test_lists_take_the_library_and_dtype_of_the_arrays(backend, name):
    call, expected = CALLS[name], CALLS[name](A, B)
    assert expected.dtype == np.float64
    for result in call(backend.floats(A), B), call(tuple(A), backend.floats(B)):
        backend.assert_close(result, expected)
        assert backend.numpy(result).dtype == np.float32


@not_on_jax
def test_scalar_arguments_accept_0d_arrays(backend):
    boxes, half, one = backend.floats(A + B), backend.floats(0.5), backend(1)
    backend.assert_equal(ac.nms(boxes, [0.8, 0.9], half, max_output=one), [1])
    backend.assert_equal(ac.clip(boxes, backend.floats(2)), [[0, 0, 2, 2], [1, 0, 2, 2]])
    result = ac.detect(boxes[None, ...], [[[0.4], [0.9]]], score_threshold=half, max_detections=one)
    backend.assert_equal(result.index, [[1]])


@not_on_jax
def test_max_output_beyond_int64_means_no_limit(backend):
    boxes, scores = backend.floats(A + B), backend.floats([0.8, 0.9])
    backend.assert_equal(ac.nms(boxes, scores, 0.7, max_output=10**30), [1, 0])
    for rescore in ac.soft_nms, ac.matrix_nms:
        result = rescore(boxes, scores, method="gaussian", max_output=10**30)
        backend.assert_equal(result.index, [1, 0])


@not_on_jax
def test_objects_broadcast_over_the_batch(backend):
    anchors, boxes = backend.floats([A, B]), backend.floats([B])
    targets = ac.assign.max_iou(anchors, boxes).targets(boxes, [[7]], coder=None, background=0)
    backend.assert_equal(targets.labels, [[7], [7]])


POINTS, ANCHOR_SET = ac.anchors.points(16, [8]), ac.yolo.AnchorSet([[4, 3]], strides=[8])
ROTATED_ANCHORS = ac.rotated.anchors(POINTS, np.float32([0, 2 * np.pi]))
PREDICTIONS = [[0]], POINTS.boxes[None], np.full((1, 4, 1), 0.5)
ASSIGNERS = {
    "max_iou": partial(ac.assign.max_iou, POINTS, [A]),
    "greedy": partial(ac.assign.greedy, POINTS, [A]),
    "atss": partial(ac.assign.atss, POINTS, [A]),
    "fcos": partial(ac.assign.fcos, POINTS, [A]),
    "task_aligned": partial(ac.assign.task_aligned, POINTS, [A], *PREDICTIONS),
    "simota": partial(ac.assign.simota, POINTS, [A], *PREDICTIONS),
    "hungarian": partial(ac.assign.hungarian, [A], *PREDICTIONS, image_size=16, class_cost="focal"),
    "v3": partial(ac.yolo.assign_v3, ANCHOR_SET, [A], image_size=16),
    "v5": partial(ac.yolo.assign_v5, ANCHOR_SET, [A], image_size=16),
    "mmdet": partial(ac.yolo.assign_mmdet, ANCHOR_SET, [A], image_size=16),
    "rotated": partial(ac.rotated.max_iou, ROTATED_ANCHORS, [[[2, 2, 4, 3, 0]]]),
}


@pytest.mark.parametrize("name", ASSIGNERS)
@pytest.mark.parametrize("empty", [[], [[]]])
def test_empty_ignore_equals_no_ignore(name, empty):
    expected, match = ASSIGNERS[name](), ASSIGNERS[name](ignore=empty)
    assert expected.positive.any()
    np.testing.assert_array_equal(match.index, expected.index)
    np.testing.assert_array_equal(match.ignored, expected.ignored)


def test_match_keeps_rotated_anchors():
    assert ASSIGNERS["rotated"]().grid is ROTATED_ANCHORS


def test_listed_valid_mask_accepts_zeros_and_ones():
    match = ac.assign.max_iou(B, [A, A], valid=[np.array([1.0]), np.array([0.0])])
    assert match.index.tolist() == [[0], [-1]]


def test_yolo_assignment_copies_its_boxes():
    boxes = np.float32([[0, 0, 8, 6]])
    assignment = ac.yolo.assign_v3(ANCHOR_SET, boxes, image_size=16)
    boxes += 5
    assert assignment.targets([1]).boxes.tolist() == [[0, 0, 8, 6]]


def test_numpy_global_settings_are_restored():
    before = np.getbufsize(), np.geterr()
    with ac.engine("array"):
        ac.iou(ac.anchors.points(16, [8]).boxes, B)
        ac.d2l.multibox_prior(np.zeros((2, 2)), [0.5], [1])
    assert (np.getbufsize(), np.geterr()) == before


def test_mixed_floats_promote_to_the_wider_dtype(backend):
    assert backend.numpy(ac.iou(backend.floats(A), backend(B, np.float64))).dtype == np.float64


@not_on_jax
def test_image_size_does_not_promote_the_dtype(backend):
    for size in backend([9, 9], np.int64), np.float64(9):
        assert backend.numpy(ac.clip(backend.floats(A), size)).dtype == np.float32


@pytest.mark.parametrize("name", CALLS)
@only_on("numpy", "torch", "cuda", "cupy")
def test_strided_inputs_give_equal_results_and_stay_unmodified(backend, name):
    a, b = strategies.random_boxes(np.random.default_rng(0), 2, 30)
    column_major, strided = backend(a.T.copy()).T, backend(np.repeat(b, 2, axis=1))[:, ::2]
    expected = backend.numpy(CALLS[name](backend(a), backend(b)))
    backend.assert_close(CALLS[name](column_major, strided), expected)
    backend.assert_equal(column_major, a)
    backend.assert_equal(strided, b)


@pytest.mark.parametrize("name", CALLS)
def test_reversed_and_byte_swapped_arrays_are_accepted(name):
    a, b = strategies.random_boxes(np.random.default_rng(0), 2, 30)
    actual = CALLS[name](a[::-1].copy()[::-1], b.astype(">f4"))
    np.testing.assert_allclose(actual, CALLS[name](a, b), atol=1e-6)


@not_on_jax
def test_results_share_no_memory_with_inputs(backend):
    boxes = backend.floats(A)
    result = ac.convert(boxes, "xyxy", "xyxy")
    assert not np.shares_memory(backend.numpy(result), backend.numpy(boxes))


@pytest.mark.parametrize("name", CALLS)
def test_mixed_libraries_are_rejected(backend, name):
    if backend.library == "numpy":
        pytest.skip("NumPy is the other library")
    for a, b in (backend.floats(A), np.float32(B)), (np.float32(A), backend.floats(B)):
        with pytest.raises(TypeError, match=r"must be a \w+ array like \w+, got a \w+ array"):
            CALLS[name](a, b)


@pytest.mark.parametrize("name", CALLS)
def test_mixed_devices_are_rejected(name):
    xp = pytest.importorskip("array_api_strict")
    with pytest.raises(ValueError, match="must be on device"):
        CALLS[name](xp.asarray(A), xp.asarray(B, device=xp.Device("device1")))


def test_labels_and_masks_of_another_library_are_rejected():
    torch = pytest.importorskip("torch")
    with pytest.raises(TypeError, match="labels must be a torch array"):
        ac.nms(torch.tensor(A), [1], 0.5, labels=np.array([0]))
    with pytest.raises(TypeError, match="valid must be a torch array"):
        ac.assign.max_iou(torch.tensor(A), B, valid=np.array([True]))
    with pytest.raises(TypeError, match="score_threshold must be a torch array"):
        ac.yolo.detect(torch.ones(1, 5, 1), version="v8", num_classes=1, score_threshold=np.ones(1))


MATCH = ac.assign.max_iou(A, B)
VALUE_ERRORS = {
    r"a must have shape \(..., N, 4\), got \(4,\)": lambda: ac.iou(A[0], B),
    r"boxes must have shape \(..., 4\), got \(1, 5\)": lambda: ac.area([[1] * 5]),
    "b must be an array or evenly nested lists": lambda: ac.iou(A, [[1, 2, 3, 4], [1]]),
    "leading axes of a and b must broadcast": lambda: ac.iou([A] * 2, [B] * 3),
    "leading axes of pred and target": lambda: ac.iou_loss(A * 2, B * 3, kind="iou"),
    "leading axes of deltas and anchors": lambda: CODER.decode(A * 2, anchors=B * 3),
    "kind must be one of 'iou', .* got 'IoU'": lambda: ac.iou(A, B, kind="IoU"),
    "reduction must be one of": lambda: ac.iou_loss(A, B, kind="iou", reduction="max"),
    "dst must be one of": lambda: ac.convert(A, "xyxy", "ltrb"),
    "direction must be one of": lambda: ac.flip(A, 9, direction="x"),
    r"image_size must be \(height, width\)": lambda: ac.clip(A, (480, 640, 3)),
    "image_size must be positive": lambda: ac.normalize(A, (0, 5)),
    "a row for each image": lambda: ac.clip([A] * 2, [(5, 5)] * 3),
    "masks must have shape": lambda: ac.boxes_from_masks([0, 1]),
    r"scores must have shape \(1,\), one per box": lambda: ac.nms(A, [[0.5]], 0.5),
    r"labels must have shape \(1,\), one per box": lambda: ac.nms(A, [1], 0.5, labels=[1, 2]),
    "iou_threshold must be from 0 to 1, got 45": lambda: ac.nms(A, [1], 45),
    "iou_threshold must be from 0 to 1, got nan": lambda: ac.nms(A, [1], np.nan),
    "max_output must be at least 0": lambda: ac.nms(A, [1], 0.5, max_output=-1),
    r"boxes must have shape \(B, N, 4\)": lambda: ac.detect(A, [[0.5]]),
    r"scores must have shape \(1, 1, C\)": lambda: ac.detect([A], [[0.5]]),
    "one per class": lambda: ac.detect([A], [[[0.5]]], score_threshold=[0.1, 0.2]),
    "negative must be at most positive": lambda: ac.assign.max_iou(A, B, positive=0.3),
    "rescue must be one of": lambda: ac.assign.max_iou(A, B, rescue=True),
    "valid must have shape": lambda: ac.assign.max_iou(A, B, valid=[True, False]),
    "as the assigner got them": lambda: MATCH.targets(B * 2, [1, 2], coder=None, background=0),
    "labels must have shape": lambda: MATCH.targets(B, [1, 2], coder=None, background=0),
    "max_detections must be at most": lambda: ac.detect([A], [[[1]]], max_detections=10**9),
    "default strides": lambda: ac.anchors.ssd(512, convention="mmdet", grids=[64, 32, 16, 8, 4, 2]),
    r"labels\[1\] must have length 1": lambda: ac.yolo.assign_v5(
        ac.yolo.AnchorSet([[4, 3]], strides=[8]), [A * 2, B], image_size=16
    ).targets([[1, 2], [1, 2]]),
    "weights must be 4 numbers": lambda: ac.coders.Delta(weights=np.array(1.0)),
    "limits must be 0 numbers": lambda: ac.assign.fcos(POINTS, A, limits=np.array(8.0)),
    "angles must be a list": lambda: ac.rotated.anchors(POINTS, np.array(0.5)),
    r"anchors must have shape \(..., N, 4\)": lambda: ac.assign.atss(ROTATED_ANCHORS, A),
    "engine must be one of": lambda: ac.engine("cuda").__enter__(),
}
TYPE_ERRORS = {
    "boxes must be an array or evenly nested lists of numbers, got None": lambda: ac.area(None),
    "a must be an array or evenly nested lists of numbers": lambda: ac.iou([["1"] * 4], B),
    "boxes must hold real numbers, got dtype bool": lambda: ac.area(np.ones(4, bool)),
    "boxes must hold real numbers, got dtype complex": lambda: ac.area(np.ones(4, complex)),
    "iou_threshold must be a number, got '0.5'": lambda: ac.nms(A, [1], "0.5"),
    "coder must be None or a Coder": lambda: MATCH.targets(B, [1], coder="delta", background=0),
    "max_detections must be an integer": lambda: ac.detect([A], [[[1]]], max_detections=1.5),
}


@pytest.mark.parametrize("message", VALUE_ERRORS | TYPE_ERRORS)
def test_error_message_names_the_argument(message):
    with pytest.raises(TypeError if message in TYPE_ERRORS else ValueError, match=message):
        (VALUE_ERRORS | TYPE_ERRORS)[message]()


@pytest.mark.parametrize("library", ["list", "numpy", "torch"])
def test_fractional_labels_raise(library):
    convert = {"list": list, "numpy": np.float32}.get(library) or pytest.importorskip(
        "torch"
    ).tensor
    boxes, scores = convert([[0.0, 0, 4, 3]] * 2), convert([0.9, 0.8])
    assert ac.nms(boxes, scores, 0.5, labels=convert([1.0, 2.0])).tolist() == [0, 1]
    with pytest.raises(ValueError, match=r"labels must be whole numbers, got 0\.9"):
        ac.nms(boxes, scores, 0.5, labels=scores)
