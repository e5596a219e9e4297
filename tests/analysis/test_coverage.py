import dataclasses
import functools
import json

import numpy as np
import pytest

import anchorcore as ac
from tests.marks import not_on_jax

SIZE = (96, 128)
YOLO = [[10, 13], [16, 30], [33, 23], [62, 45]]


def create_random_dataset(seed, images=9, objects=70):
    """Crowded and shuffled, with tiny, empty, repeated and non-finite boxes, and empty images."""
    rng = np.random.default_rng(seed)
    wh = np.exp(rng.uniform(0, 4.3, (objects, 1)) + rng.normal(0, 0.3, (objects, 2))).round()
    low = (rng.random((objects, 2)) * (SIZE[::-1] - wh / 2)).round()
    boxes, index = np.concatenate([low, low + wh], axis=1), rng.integers(images - 2, size=objects)
    boxes[:4] = [5, 5, 5, 9], [30, 30, 10, 10], [np.nan, 0, 9, 9], [0, 0, np.inf, 9]
    boxes[4], index[4] = boxes[5], index[5]
    return ac.Labels(
        boxes=boxes,
        labels=rng.integers(3, size=objects),
        image_index=index,
        image_sizes=[SIZE] * images,
        class_names=["a", "b", "c", "never"],
        crowd=(np.arange(objects) > 5) & (rng.random(objects) < 0.06),
    )


def create_single_image(boxes, size=64, **fields):
    zeros = [0] * len(boxes)
    return ac.Labels(
        boxes=boxes, labels=zeros, image_index=zeros, image_sizes=[[size] * 2], **fields
    )


def create_pyramid():
    options = {"sizes": [16, 40], "ratios": [0.5, 1], "strides": [8, 16], "convention": "mmdet"}
    return ac.anchors.pyramid(SIZE, **options)


def iterate_images(data):
    """Yield each image's mask over the objects, and its boxes."""
    for image in range(data.num_images):
        mask = data.image_index == image
        yield mask[~data.crowd], data.boxes[mask & ~data.crowd]


@pytest.fixture(params=["array", "numba"])
def engine(request):
    if request.param == "numba":
        pytest.importorskip("numba")
    with ac.engine(request.param):
        yield


@pytest.mark.usefixtures("engine")
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("assigner", "options"),
    [
        ("max_iou", {}),
        ("max_iou", {"rescue": "anchor", "positive": 0.6}),
        ("max_iou", {"rescue": "first", "min_iou": 0.1}),
        ("max_iou", {"rescue": None}),
        ("atss", {"top_k": 5}),
        ("fcos", {}),
        ("fcos", {"rescue": False}),
    ],
)
def test_counts_match_per_image_assignment(assigner, options, seed):
    data, anchors, assign = (
        create_random_dataset(seed),
        create_pyramid(),
        getattr(ac.assign, assigner),
    )
    result = ac.coverage(
        data, anchors, assigner=assigner, input_size=SIZE, crowds="ignore", **options
    )
    anchor_counts = np.zeros(len(anchors), int)
    for mask, boxes in iterate_images(data):
        match = assign(anchors, boxes, **options)
        anchor_counts += match.positive
        is_assigned = match.index == np.arange(len(boxes))[:, None]
        by_level = np.stack(
            [is_assigned[:, level.span].sum(axis=1) for level in anchors.levels], axis=1
        )
        np.testing.assert_array_equal(result.level_positives[mask], by_level)
        ious = np.nan_to_num(ac.iou(boxes, anchors.boxes))
        np.testing.assert_allclose(result.best_iou[mask], ious.max(axis=1), atol=1e-6)
        if assigner == "max_iou":
            is_regular = ious >= options.get("positive", 0.5)
        else:
            strict = assign(anchors, boxes, **{**options, "rescue": False})
            is_regular = strict.index == match.index
        rescued = is_assigned.any(axis=1) & ~(is_assigned & is_regular).any(axis=1)
        np.testing.assert_array_equal(result.rescued[mask], rescued)
    np.testing.assert_array_equal(result.anchor_positives, anchor_counts)
    assert result.missed[:4].all()
    assert result.rescued.any() == bool(options.get("rescue", True))


@pytest.mark.usefixtures("engine")
@pytest.mark.parametrize("version", ["v3", "v5"])
def test_yolo_counts_match_per_image_assignment(version):
    anchors = ac.yolo.AnchorSet(YOLO, strides=[32, 8], masks=[[3], [2, 0, 1]])
    data, assign = create_random_dataset(0), getattr(ac.yolo, f"assign_{version}")
    result = ac.coverage(data, anchors, assigner=f"yolo{version}", input_size=SIZE, crowds="ignore")
    slots = np.zeros((len(result.wh), 4), int)
    for mask, boxes in iterate_images(data):
        slots[mask] = assign(anchors, boxes, image_size=SIZE).slot_counts
    np.testing.assert_array_equal(result.level_positives.T, [slots[:, 0], slots[:, 1:].sum(axis=1)])
    expected = [(0, 62, 45), (1, 33, 23), (1, 10, 13), (1, 16, 30)]
    assert result.by_shape() == [(*s, n) for s, n in zip(expected, slots.sum(axis=0), strict=True)]
    assert not result.rescued.any()


def test_yolo_positive_is_in_center_cell():
    anchors = ac.yolo.AnchorSet([[8, 8], [20, 10]], strides=[16])
    result = ac.coverage(
        create_single_image([[41, 18, 61, 26]]), anchors, assigner="yolov3", input_size=64
    )
    (used,) = np.flatnonzero(result.anchor_positives)
    assert anchors.on_image(64).boxes[used].tolist() == [46, 19, 66, 29]
    assert result.best_iou == pytest.approx([0.8])


def test_metrics_match_autoanchor(reference):
    expected = reference("suppress")
    data = create_single_image(
        np.concatenate([0 * expected["auto_wh"], expected["auto_wh"]], axis=1), 640
    )
    anchors = ac.yolo.AnchorSet(expected["auto_anchors"], strides=[8, 16, 32])
    limit = float(expected["auto_thr"])
    result = ac.coverage(data, anchors, assigner="yolov5", input_size=640, max_ratio=limit)
    assert result.best_possible_recall == pytest.approx(expected["auto_bpr"])
    assert result.anchors_above_threshold == pytest.approx(expected["auto_aat"])
    assert result.fitness == pytest.approx(expected["auto_fitness"])
    assert result.missed.mean() == pytest.approx(1 - expected["auto_bpr"], abs=1e-6)


def test_aggregates_match_hand_computed_values():
    anchors = ac.anchors.pyramid(
        32, sizes=[16, 100], ratios=[1], strides=[16, 32], convention="mmdet", offset=0.5
    )
    # In image 1, two objects share a best anchor and the later gets it. Image 2 has only a crowd.
    data = ac.Labels(
        boxes=[[0, 0, 32, 32], [0, 0, 4, 4], [8, 8, 12, 12], [0, 0, 64, 64]],
        labels=[0, 1, 1, 0],
        image_index=[0, 1, 1, 2],
        image_sizes=[[64, 64]] * 3,
        image_names=["big", "tiny", "crowd"],
        class_names=["ship", "buoy", "none"],
        crowd=[0, 0, 0, 1],
    )
    result = ac.coverage(data, anchors, assigner="max_iou", input_size=32)
    assert repr(result) == "Coverage(objects=3, missed=1, rescued=1)"
    assert result.by_class() == [
        ("ship", 1, 0, 0, 1.0, 1.0),
        ("buoy", 2, 1, 1, 0.5, 4 / 256),
        ("none", 0, 0, 0, 0.0, 0.0),
    ]
    assert [group[:3] for group in result.by_size([2, 16])] == [
        ("under 2", 0, 0),
        ("2 to 16", 2, 1),
        ("16 and up", 1, 0),
    ]
    assert result.by_level() == [(0, (16, 16), 2, 2, 4, 3), (1, (32, 32), 0, 0, 1, 1)]
    assert result.by_shape() == [(0, 16, 16, 2), (1, 100, 100, 0)]
    assert result.worst_images() == [(1, "tiny", 2, 1, 1)]
    assert json.loads(json.dumps(result.to_dict()))["worst_images"][0]["name"] == "tiny"


def test_object_inside_crowd_keeps_anchors():
    data = create_single_image([[20, 20, 30, 30], [0, 0, 64, 64]], crowd=[0, 1])
    options = {"assigner": "yolov5", "input_size": 64}
    anchors = ac.yolo.AnchorSet([[10, 10]], strides=[8])
    assert ac.coverage(data, anchors, **options).positives.tolist() == [3]
    assert ac.coverage(data, anchors, crowds="ignore", **options).positives.tolist() == [3]


def test_resize_mode_sets_object_shape():
    data = ac.Labels(boxes=[[0, 0, 20, 20]], labels=[0], image_index=[0], image_sizes=[[25, 200]])
    anchors, options = ac.yolo.AnchorSet([[10, 10]], strides=[10]), {"input_size": 100}
    letterboxed = ac.coverage(data, anchors, assigner="yolov5", **options)
    stretched = ac.coverage(data, anchors, assigner="yolov5", resize="stretch", **options)
    assert (letterboxed.wh.tolist(), letterboxed.missed.tolist()) == ([[10, 10]], [False])
    assert (stretched.wh.tolist(), stretched.missed.tolist()) == ([[10, 80]], [True])


@not_on_jax
def test_anchor_container_does_not_change_counts(backend):
    data, anchors, options = (
        create_random_dataset(0),
        create_pyramid(),
        {"assigner": "max_iou", "input_size": SIZE},
    )
    expected = ac.coverage(data, anchors, **options)
    for argument in (anchors.to(backend.floats([0])), backend(anchors.boxes)):
        result = ac.coverage(data, argument, **options)
        np.testing.assert_array_equal(result.positives, expected.positives)
        np.testing.assert_allclose(result.best_iou, expected.best_iou, atol=1e-6)
        assert len(result.by_shape()) == 4
    assert result.by_level()[0][:2] == (0, None)


def test_best_iou_handles_clipped_anchors():
    data, anchors = create_random_dataset(1), create_pyramid()
    clipped = dataclasses.replace(anchors, boxes=ac.clip(anchors.boxes, SIZE))
    result = ac.coverage(data, clipped, assigner="max_iou", input_size=SIZE)
    ious = np.nan_to_num(ac.iou(data.boxes[~data.crowd], clipped.boxes))
    np.testing.assert_allclose(result.best_iou, ious.max(axis=1), atol=1e-6)


def test_progress_counts_images_with_objects():
    anchors, calls = ac.anchors.retinanet(1024, convention="mmdet"), []
    result = ac.coverage(
        create_random_dataset(0),
        anchors,
        assigner="max_iou",
        input_size=1024,
        progress=lambda *c: calls.append(c),
    )
    assert calls == [(2, 7), (4, 7), (6, 7), (7, 7)]
    assert len(set(result.image_index[~result.missed])) == 7


@pytest.mark.parametrize("assigner", ["max_iou", "atss", "fcos", "yolov3", "yolov5"])
def test_no_objects_give_zeros(assigner):
    anchors = ac.yolo.AnchorSet(YOLO, strides=[8, 16])
    result = ac.coverage(create_single_image([]), anchors, assigner=assigner, input_size=64)
    assert result.summary() == ("all", 0, 0, 0, 0, 0)
    assert (result.fitness, result.worst_images()) == (0, [])


@pytest.mark.parametrize(
    ("anchors", "options", "error", "message"),
    [
        (create_pyramid(), {"assigner": "simota"}, ValueError, "assigner must be one of"),
        (create_pyramid(), {"input_size": 640}, ValueError, "640 x 640, got a grid of 96 x 128"),
        (create_pyramid(), {"assigner": "yolov5"}, TypeError, "anchors must be a yolo.AnchorSet"),
        (create_pyramid(), {"positive": 2}, ValueError, "positive must be from 0 to 1"),
        (create_pyramid(), {"topk": 2}, TypeError, "topk"),
        (create_pyramid(), {"resize": "shortest_edge"}, TypeError, "must be a function"),
        (create_pyramid(), {"assigner": "task_aligned"}, TypeError, "one point per cell"),
        ([[0, 0, 9, 9]], {"assigner": "atss"}, TypeError, "anchors must be"),
        (YOLO, {}, ValueError, r"anchors must have shape \(N, 4\)"),
        ([], {}, ValueError, "at least one box"),
    ],
)
def test_error_names_invalid_argument(anchors, options, error, message):
    with pytest.raises(error, match=message):
        ac.coverage(
            create_single_image([]), anchors, **{"assigner": "max_iou", "input_size": 64, **options}
        )


@pytest.mark.parametrize("min_size", [0, 16])
def test_task_aligned_counts_points_inside_objects(min_size):
    data, points = create_random_dataset(0), ac.anchors.points(SIZE, [8, 16, 32])
    result = ac.coverage(data, points, assigner="task_aligned", input_size=SIZE, min_size=min_size)
    point_counts = np.zeros(len(points), int)
    for row, box in enumerate(data.boxes[~data.crowd]):
        # With exact predictions and no limit, every candidate of a single object is positive.
        predictions = np.tile(np.nan_to_num(box, posinf=0), (len(points), 1))
        probs, options = np.ones((len(points), 1)), {"top_k": len(points), "min_size": min_size}
        with ac.engine("array"):
            match = ac.assign.task_aligned(points, box[None], [0], predictions, probs, **options)
        expected = [match.positive[level.span].sum() for level in points.levels]
        assert result.level_positives[row].tolist() == expected
        point_counts += match.positive
    np.testing.assert_array_equal(result.anchor_positives, point_counts)
    assert result.rescued.any() == bool(min_size)


@pytest.mark.slow
def test_shortest_edge_matches_torchvision():
    torch = pytest.importorskip("torch")
    detection = pytest.importorskip("torchvision.models.detection")
    sizes = [[96, 128], [150, 100], [70, 400]]
    data = dataclasses.replace(create_random_dataset(1), image_sizes=sizes * 3)
    transform = detection.transform.GeneralizedRCNNTransform(160, 266, [0], [1])
    generator = detection.anchor_utils.AnchorGenerator(((32,), (96,)), ((0.5, 1),) * 2)

    def create_anchors(size):
        options = {"sizes": [32, 96], "ratios": [0.5, 1], "strides": [16, 64]}
        return ac.anchors.pyramid(size, convention="torchvision", **options)

    result = ac.coverage(
        data, create_anchors, assigner="max_iou", input_size=(160, 266), resize="shortest_edge"
    )
    for size, (mask, boxes) in zip(sizes * 3, iterate_images(data), strict=True):
        images, (target,) = transform([torch.zeros(1, *size)], [{"boxes": torch.tensor(boxes)}])
        features = [images.tensors[..., ::stride, ::stride] for stride in (16, 64)]
        anchors, boxes = generator(images, features)[0].numpy(), target["boxes"].numpy()
        np.testing.assert_allclose(result.data.boxes[result.object_index[mask]], boxes, rtol=1e-6)
        best_iou = np.nan_to_num(ac.iou(boxes, anchors)).max(axis=1)
        np.testing.assert_allclose(result.best_iou[mask], best_iou, atol=1e-5)
    assert [level.positives for level in result.by_level()] == [
        result.anchor_positives[level.span].sum() for level in result.layout.levels
    ]


def test_shortest_edge_counts_anchors_by_cell():
    boxes, sizes = [[32, 32, 64, 64]] * 2, [[64, 64], [64, 128]]
    data = ac.Labels(boxes=boxes, labels=[0, 0], image_index=[0, 1], image_sizes=sizes)
    create_points = functools.partial(ac.anchors.points, strides=[32])
    options = {"assigner": "task_aligned", "input_size": (64, 128), "min_size": 0}
    result = ac.coverage(data, create_points, resize="shortest_edge", **options)
    assert result.anchor_positives.reshape(2, 4).tolist() == [[0, 0, 0, 0], [0, 2, 0, 0]]
