import numpy as np
import pytest
from hypothesis import given

import anchorcore as ac
from tests import strategies
from tests.marks import not_on_jax
from tests.yolo.jit import call

STRIDES = (8, 16, 32)
# Anchors that are not square, strides that differ per axis, and levels of different anchor counts.
ANCHORS = ac.yolo.AnchorSet(
    [[10, 13], [30, 20], [40, 70]], strides=[32, (8, 16)], masks=[[2], [0, 1]]
)
SIZE, GRIDS, ROWS = (60, 90), [(2, 3), (8, 6)], 6 + 96
HEADS = {
    "v3": {"anchors": ANCHORS},
    "v4": {"anchors": ANCHORS, "scale_xy": [1.05, 1.2]},
    "v5": {"anchors": ANCHORS},
    "yolox": {"strides": ANCHORS.strides},
    "v26": {"strides": ANCHORS.strides},
}


def to_corners(rows):
    return ac.convert(rows[..., :4], "cxcywh", "xyxy")


def load_levels(backend, ref):
    anchors = ac.yolo.AnchorSet(ref["yolo_wh"], strides=ref["strides"])
    return [backend(ref[f"yolo_raw{i}"]) for i in range(3)], anchors


def split_levels(rows, image_size, strides=STRIDES):
    """Cut (B, F, N) into NCHW levels."""
    grids = [(-(-image_size[0] // t), -(-image_size[1] // t)) for t in strides]
    parts = np.split(rows, np.cumsum(np.prod(grids, axis=1))[:-1], axis=2)
    return [x.reshape(*x.shape[:2], *grid) for x, grid in zip(parts, grids, strict=True)]


def random_levels(rng, version, fields=4, scale=1.5):
    counts = (1, 2) if version in ("v3", "v4", "v5") else (1, 1)
    shapes = [(2, a * fields, *grid) for a, grid in zip(counts, GRIDS, strict=True)]
    return [rng.uniform(-scale, scale, shape).astype(np.float32) for shape in shapes]


@pytest.mark.parametrize("version", ["v3", "v4"])
def test_matches_darknet(backend, reference, version):
    ref = reference("coders")
    (levels, anchors), expected = load_levels(backend, ref), ref[f"{version}_darknet"]
    scale = float(ref["v4_scale_xy"]) if version == "v4" else None
    boxes, scores = call(
        backend, ac.yolo.decode, levels, version=version, anchors=anchors, scale_xy=scale
    )
    backend.assert_close(boxes, ac.denormalize(to_corners(expected), ref["image_hw"]), atol=1e-3)
    backend.assert_close(scores, expected[..., 5:])


def test_v3_matches_mmdet_both_ways(backend, reference):
    ref = reference("coders")
    levels, anchors = load_levels(backend, ref)
    head = {"version": "v3", "anchors": anchors}
    backend.assert_close(
        call(backend, ac.yolo.decode_boxes, levels, **head), ref["v3_decode"], atol=1e-4
    )
    boxes = backend(ref["v3_decode"][0])
    codes = ac.yolo.encode(boxes, image_size=ref["image_hw"], activated=True, **head)
    backend.assert_close(codes, ref["v3_encode"], atol=1e-4)


@pytest.mark.parametrize("version", ["v5", "v7"])
def test_matches_yolov5(backend, reference, version):
    ref = reference("coders")
    (levels, anchors), expected = load_levels(backend, ref), ref["v5_decode"]
    boxes, scores = call(backend, ac.yolo.decode, levels, version=version, anchors=anchors)
    backend.assert_close(boxes, to_corners(expected), atol=1e-4)
    backend.assert_close(scores, expected[..., 4:5] * expected[..., 5:])


def test_matches_yolox(backend, reference):
    ref = reference("coders")
    levels = [backend(x) for x in split_levels(ref["yolox_raw"].mT, ref["image_hw"])]
    boxes = call(backend, ac.yolo.decode_boxes, levels, version="yolox", strides=ref["strides"])
    backend.assert_close(boxes, ref["yolox_decode"], atol=1e-4)


@pytest.mark.parametrize("version", ["v8", "v9", "v10", "v11", "v12"])
@not_on_jax
def test_matches_ultralytics(backend, reference, version):
    ref = reference("coders")
    levels = [backend(x) for x in split_levels(ref["v8_raw"], ref["image_hw"])]
    head = {"version": version, "strides": ref["strides"], "reg_max": int(ref["v8_reg_max"])}
    boxes, scores = call(backend, ac.yolo.decode, levels, **head)
    backend.assert_close(boxes, to_corners(ref["v8_decode"].mT), atol=1e-4)
    backend.assert_close(scores, ref["v8_decode"].mT[..., 4:])
    backend.assert_close(
        call(backend, ac.yolo.decode, levels, num_classes=2, **head)[1],
        ref["v8_decode"].mT[..., 4:6],
    )


@not_on_jax
def test_oriented_boxes_rotate_about_their_cell(backend):
    raw = np.full((1, 4 * 4 + 2, 1, 1), -50, np.float32)
    raw[0, [1, 4 + 1, 8 + 3, 12 + 1, 16, 17]] = np.reshape([50] * 4 + [0, np.log(3)], (-1, 1, 1))
    head = {"version": "v8", "strides": [8], "reg_max": 4, "oriented": True}
    boxes, scores = ac.yolo.decode([backend(raw)], **head)
    backend.assert_close(boxes, [[[4, 12, 32, 16, np.pi / 2]]], atol=1e-5)
    backend.assert_close(scores, [[[0.5]]])


@not_on_jax
@pytest.mark.parametrize("version", ["v3", "v5"])
def test_layouts_agree(backend, version):
    levels = random_levels(np.random.default_rng(0), version, fields=7)
    expected = ac.yolo.decode(levels, version=version, anchors=ANCHORS)
    layouts = {
        "nhwc": [np.moveaxis(x, 1, -1) for x in levels],
        "nahwc": [np.moveaxis(x.reshape(2, -1, 7, *x.shape[2:]), 2, -1) for x in levels],
    }
    for layout, arrays in layouts.items():
        result = ac.yolo.decode(
            list(map(backend, arrays)), version=version, anchors=ANCHORS, layout=layout
        )
        for pair in zip(result, expected, strict=True):
            backend.assert_close(*pair, atol=1e-4)


@not_on_jax
@pytest.mark.parametrize("version", HEADS)
@given(rng=strategies.generators)
def test_encode_inverts_decode(backend, version, rng):
    levels, head = random_levels(rng, version), {"version": version, **HEADS[version]}
    boxes = ac.yolo.decode_boxes(list(map(backend, levels)), **head)
    raw = ac.yolo.flatten(levels, **{k: x for k, x in head.items() if k != "scale_xy"})
    backend.assert_close(ac.yolo.encode(boxes, image_size=SIZE, **head), raw, atol=1e-4)


@pytest.mark.parametrize("version", ["v3", "v4", "v5"])
def test_target_index_and_cell_refer_to_the_same_prediction(version):
    head = {"version": version, **HEADS[version]}
    objects = np.array([[[3, 5, 16, 20], [30, 3, 75, 58]], [[41, 30, 70, 49], [1, 41, 9, 58]]])
    assign = ac.yolo.assign_v5 if version == "v5" else ac.yolo.assign_v3
    targets = assign(ANCHORS, objects, image_size=SIZE).targets([[0, 1], [2, 3]])
    codes = ac.yolo.encode(targets.boxes, index=targets.index, image_size=SIZE, **head)
    for image, (level, anchor, row, column), index, code, box in zip(
        targets.image, targets.cell, targets.index, codes, targets.boxes, strict=True
    ):
        levels = random_levels(np.random.default_rng(0), version)
        levels[level][image, 4 * anchor : 4 * anchor + 4, row, column] = code
        decoded = ac.yolo.decode_boxes(levels, **head)[image, index]
        np.testing.assert_allclose(decoded, box, atol=1e-3)
    assert set(targets.labels) == {0, 1, 2, 3}


@not_on_jax
@pytest.mark.parametrize("version", HEADS)
def test_extreme_values_stay_finite(backend, version):
    head = {"version": version, **HEADS[version]}
    levels = random_levels(np.random.default_rng(0), version, scale=1000)
    boxes = ac.yolo.decode_boxes(list(map(backend, levels)), **head)
    assert np.isfinite(ac.area(backend.numpy(boxes))).all()
    degenerate = np.resize([[4, 4, 4, 12], [30, 40, 20, 10], [-900, 0, 5000, 1]], boxes.shape)
    codes = ac.yolo.encode(backend.floats(degenerate), image_size=SIZE, **head)
    assert np.isfinite(backend.numpy(codes)).all()


@pytest.mark.parametrize("version", [*HEADS, "v8"])
def test_gradients_match_finite_differences(version):
    torch = pytest.importorskip("torch")
    oriented = {"strides": ANCHORS.strides, "reg_max": 2, "oriented": True}

    def decode(*levels):
        return ac.yolo.decode(levels, version=version, **HEADS.get(version, oriented))

    levels = [torch.tensor(x) for x in random_levels(np.random.default_rng(0), version, 10)]
    assert torch.autograd.gradcheck(
        decode, [x.double().requires_grad_() for x in levels], fast_mode=True
    )
    large = [(x * 1000).requires_grad_() for x in levels]
    sum(x.sum() for x in decode(*large)).backward()
    assert all(x.grad.isfinite().all() for x in large)
    assert decode(*(x.to("meta") for x in levels))[0].shape[1] in (ROWS, 54)


@not_on_jax
def test_empty_batch_gives_empty_results(backend):
    levels = [backend(x[:0]) for x in random_levels(np.random.default_rng(0), "v5", 7)]
    boxes, scores = ac.yolo.decode(levels, version="v5", anchors=ANCHORS)
    assert (boxes.shape, scores.shape) == ((0, ROWS, 4), (0, ROWS, 2))


@not_on_jax
def test_matches_fastestv2_detections(backend, data):
    saved = np.load(data / "heads/yolo_fastestv2_352.npz")
    reg, obj, cls = ([saved[f"{name}_s{t}"] for t in (16, 32)] for name in ("reg", "obj", "cls"))
    head = {"version": "v5", "anchors": ac.yolo.AnchorSet(saved["anchors"], strides=[16, 32])}
    boxes = ac.yolo.decode_boxes([backend(x) for x in reg], **head)
    classes = np.exp(ac.yolo.flatten([np.tile(x, (1, 3, 1, 1)) for x in cls], **head))
    scores = classes / classes.sum(-1, keepdims=True) / (1 + np.exp(-ac.yolo.flatten(obj, **head)))
    detections = ac.detect(boxes, backend(scores), score_threshold=0.3, iou_threshold=0.4)

    backend.assert_equal(detections.count, [3, 1, 3, 9])
    valid = backend.numpy(detections.valid)
    np.testing.assert_allclose(
        backend.numpy(detections.boxes)[valid], saved["det_boxes"], atol=1e-3
    )
    np.testing.assert_allclose(
        backend.numpy(detections.scores)[valid], saved["det_scores"], atol=1e-5
    )
    np.testing.assert_array_equal(backend.numpy(detections.labels)[valid], saved["det_labels"])


LEVELS = random_levels(np.random.default_rng(0), "v5", 7)
V5 = {"version": "v5", "anchors": ANCHORS}


@pytest.mark.parametrize(
    ("levels", "options", "message"),
    [
        (LEVELS, {"version": "v6"}, "version must be one of 'v3'"),
        (LEVELS, {"version": "v5", "strides": STRIDES}, r"takes anchors as a yolo\.AnchorSet"),
        (LEVELS, {**V5, "version": "v8"}, "takes strides"),
        (LEVELS, {**V5, "version": "v4"}, "requires scale_xy"),
        (LEVELS, {**V5, "version": "v3", "scale_xy": 1.1}, "scale_xy=1.1 requires version"),
        (LEVELS, {**V5, "version": "v4", "scale_xy": [1, 1, 1]}, "scale_xy must be 1 or 2"),
        (LEVELS, {**V5, "oriented": True}, "oriented=True requires version"),
        (LEVELS, {**V5, "activated": True}, "activated=True requires .* got -"),
        (LEVELS, {**V5, "num_classes": 3}, "at least 8 channels.*got 7"),
        (LEVELS, {**V5, "layout": "nahwc"}, r"levels\[0\] must have shape \(B, 1, H, W, F\)"),
        ([x.astype(np.int8) for x in LEVELS], V5, r"levels\[0\] must hold floats.*dequantize"),
        (LEVELS[:1], V5, "a list of 2 raw heads"),
        (LEVELS[0], V5, "yolo.detect takes"),
        ([LEVELS[0], LEVELS[1][:1]], V5, "the same B and F"),
        ([np.moveaxis(x, 1, -1) for x in LEVELS], V5, "the same B and F"),
        ([LEVELS[0], LEVELS[1][..., :4]], V5, "agree on the image size"),
        ([LEVELS[1][:, :7], LEVELS[0]], {"version": "yolox", "strides": (32, 8)}, "heads' order"),
        (LEVELS[:1], {"version": "v8", "strides": [32]}, "at least 65 channels.*version 'v26'"),
    ],
)
def test_invalid_levels_or_options_raise(levels, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ac.yolo.decode(levels, **options)


def apply_sigmoid(levels, channel_count, channels):
    """Apply the sigmoid to these channels of each anchor, as an export for an NPU does."""
    levels = [x.reshape(2, -1, channel_count, *x.shape[2:]).copy() for x in levels]
    for x in levels:
        x[:, :, channels] = 1 / (1 + np.exp(-x[:, :, channels]))
    return [x.reshape(2, -1, *x.shape[3:]) for x in levels]


@not_on_jax
@pytest.mark.parametrize(
    ("version", "options", "channels"),
    [
        ("v3", HEADS["v3"], [0, 1, *range(4, 10)]),
        ("v4", HEADS["v4"], [0, 1, *range(4, 10)]),
        ("v5", HEADS["v5"], [*range(10)]),
        ("yolox", HEADS["yolox"], [*range(4, 10)]),
        ("v8", {**HEADS["v26"], "reg_max": 2}, [8, 9]),
        ("v8", {**HEADS["v26"], "reg_max": 2, "oriented": True}, [8, 9]),
        ("v26", HEADS["v26"], [*range(4, 10)]),
        ("v26", {**HEADS["v26"], "oriented": True}, [*range(4, 9)]),
    ],
)
def test_activated_levels_decode_like_their_logits(backend, version, options, channels):
    levels = random_levels(np.random.default_rng(0), version, 10)
    boxes, scores = ac.yolo.decode(levels, version=version, **options)
    levels = [backend(x) for x in apply_sigmoid(levels, 10, channels)]
    options = {"version": version, "activated": True, **options}
    result = ac.yolo.decode(levels, **options)
    backend.assert_close(result[0], boxes, atol=1e-4)
    backend.assert_close(result[1], scores)
    backend.assert_close(ac.yolo.decode_boxes(levels, **options), boxes, atol=1e-4)


def test_v26_predicts_distances_and_radians(backend):
    raw = backend.floats(np.reshape([1, 1, 3, 1, 0, np.pi / 2], (1, 6, 1, 1)))
    boxes, scores = call(backend, ac.yolo.decode, [raw], version="v26", strides=[8])
    backend.assert_close(boxes, [[[-4, -4, 28, 12]]])
    assert scores.shape == (1, 1, 2)
    boxes, scores = call(backend, ac.yolo.decode, [raw], version="v26", strides=[8], oriented=True)
    backend.assert_close(boxes, [[[4, 12, 32, 16, np.pi / 2]]])
    backend.assert_close(scores, [[[0.5]]])


def test_darknet_new_coords_with_any_scale():
    anchors = ac.yolo.AnchorSet([[20, 10]], strides=[32])
    level = np.reshape([0.75, 0.25, 0.25, 1, 0.5, 0.5], (1, 6, 1, 1))
    boxes = ac.yolo.decode_boxes(
        [level], version="v5", anchors=anchors, scale_xy=1.5, activated=True
    )
    assert ac.convert(boxes, "xyxy", "cxcywh").tolist() == [[[28, 4, 5, 40]]]
