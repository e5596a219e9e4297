"""One call of every public function whose result has a fixed shape, and its inputs."""

import collections

import numpy as np

import anchorcore as ac
from tests.strategies import random_boxes

SIZE, STRIDES, CLASS_COUNT = (32, 48), (8, 16), 3
POINTS = ac.anchors.points(SIZE, STRIDES)
YOLO_ANCHORS = ac.yolo.AnchorSet([[6, 9], [12, 8], [20, 16], [28, 30]], strides=STRIDES)
DELTA, DFL = ac.coders.Delta(weights=(10, 10, 5, 5)), ac.coders.DFL(4)
DISTANCE = ac.coders.Distance(unit="strides")
ROTATED_DELTA = ac.rotated.Delta(frame="anchor", weights=(1, 1, 1, 1, 1))
LETTERBOX = ac.Letterbox(image_size=(20, 40), input_size=SIZE)
STRETCH = ac.Stretch(image_size=(20, 40), input_size=SIZE)
ROTATED_DFL = ac.rotated.DFL(3)
LIMITS = {"max_candidates": 12, "max_detections": 5}


def create_inputs(images=2, objects=3):
    """Return the inputs of all calls as NumPy arrays, by name."""
    rng, n = np.random.default_rng(0), len(POINTS)

    def draw_uniform(*shape):
        return rng.random((images, *shape), np.float32)

    boxes = random_boxes(rng, images, objects, extent=24, largest=24) + 3
    pred = POINTS.boxes + (draw_uniform(n, 4) - [1, 1, 0, 0]).astype(np.float32) * 8
    grids = [level.grid for level in POINTS.levels]
    return {
        "boxes": boxes,
        "labels": rng.integers(CLASS_COUNT, size=(images, objects)),
        "valid": np.tile(np.arange(objects) != 1, (images, 1)),
        "crowd": np.tile(np.float32([30, 20, 48, 32]), (images, 1, 1)),
        "pred": pred,
        "probs": draw_uniform(n, CLASS_COUNT),
        "logits": draw_uniform(n, 16),
        "thresholds": np.float32([0.2, 0.5, 0.7]),
        "end_to_end_scale": np.float32([9, 9, 30, 30, 1, 0]),
        "sizes": np.tile(np.float32([30, 40]), (images, 1)),
        "masks": draw_uniform(objects, 5, 6) > 0.8,
        "rotated": np.concatenate([boxes, draw_uniform(objects, 1)], -1),
        "rotated_pred": np.concatenate(
            [pred[..., 2:], draw_uniform(n, 2) * 20, draw_uniform(n, 1)], -1
        ),
        **{f"v5_{i}": draw_uniform(2 * (5 + CLASS_COUNT), *grid) for i, grid in enumerate(grids)},
        **{f"v8_{i}": draw_uniform(16 + CLASS_COUNT, *grid) for i, grid in enumerate(grids)},
        **{f"point_{name}": getattr(POINTS, name) for name in ("boxes", "centers", "strides")},
    }


Inputs = collections.namedtuple("Scene", [*create_inputs(), "points"])


def run_call(name, inputs):
    """Run the call `name` on `inputs`, and list the arrays in its result."""
    point_arrays = inputs["point_boxes"], inputs["point_centers"], inputs["point_strides"]
    points = ac.anchors.Anchors(*point_arrays, POINTS.levels)
    return list_result_arrays(CALLS[name](Inputs(**inputs, points=points)))


def list_result_arrays(result):
    if isinstance(result, ac.assign.Match):
        masks = result.positive, result.negative, result.ignored
        return [result.index, *masks, result.quality, result.counts]
    if isinstance(result, ac.Detections):
        return [result.boxes, result.scores, result.labels, result.index, result.count]
    return (
        [y for x in result for y in list_result_arrays(x)]
        if isinstance(result, tuple)
        else [result]
    )


def bind_assigner(assign, *, uses_predictions=False, **options):
    def call(x):
        predictions = (x.labels, x.pred, x.probs) if uses_predictions else ()
        return assign(x.points, x.boxes, *predictions, valid=x.valid, ignore=x.crowd, **options)

    return call


def call_targets(x):
    boxes, labels = [x.boxes[0], x.boxes[1, :2]], [x.labels[0], x.labels[1, :2]]
    match = ac.assign.max_iou(x.points, boxes, rescue="first")
    soft = match.soft_targets(labels, num_classes=CLASS_COUNT)
    return match.targets(boxes, labels, coder=DELTA, background=-1), soft


def bind_yolo_assigner(assign):
    def call(x):
        result = assign(YOLO_ANCHORS, x.boxes, image_size=SIZE, valid=x.valid, ignore=x.crowd)
        return (
            result.index,
            result.owner,
            result.ignored,
            result.counts,
            result.positive,
            result.negative,
        )

    return call


def call_box_functions(x):
    transformed = ac.clip(x.boxes, x.sizes), ac.flip(x.boxes, SIZE), ac.normalize(x.boxes, SIZE)
    measures = ac.area(x.boxes), ac.is_valid(x.boxes), ac.boxes_from_masks(x.masks)
    return transformed, measures, ac.convert(ac.denormalize(x.boxes, SIZE), "xyxy", "cxcywh")


def call_yolox(x):
    head = {"version": "yolox", "strides": STRIDES}
    result = ac.yolo.detect(
        x.logits[..., : 5 + CLASS_COUNT], num_classes=CLASS_COUNT, input_size=SIZE, **head, **LIMITS
    )
    return result, ac.yolo.encode(x.pred, image_size=SIZE, **head)


def call_rotated_box_functions(x):
    converted = ac.rotated.convert(x.rotated, "torchvision", "le90"), ac.rotated.from_xyxy(x.boxes)
    return converted, ac.rotated.to_corners(x.rotated), ac.rotated.enclosing_boxes(x.rotated)


def encode_and_decode(coder, boxes, anchors):
    return coder.decode(coder.encode(boxes, anchors=anchors) * 0.5, anchors=anchors)


def call_transforms(x):
    matrices, regions = x.probs[:, :3] + 0.1, x.crowd[:, 0] - 20
    stretched = STRETCH.to_original(STRETCH.to_input(x.rotated, rotated=True), rotated=True)
    upright = ac.transform_boxes(x.boxes, matrices), ac.crop_boxes(x.boxes, regions)
    rotated = ac.rotated.transform_boxes(x.rotated, matrices[:, :2])
    cropped = ac.rotated.crop_boxes(x.rotated, regions)
    return stretched, upright, rotated, cropped, ac.rotated.flip(x.rotated, SIZE)


def decode_v26_pose(x):
    levels, head = [x.v8_0, x.v8_1], {"version": "v26", "strides": STRIDES}
    boxes, scores = ac.yolo.decode(levels, num_classes=CLASS_COUNT, activated=True, **head)
    options = {"raw_version": "v26", "input_size": SIZE, "strides": STRIDES, "resize": LETTERBOX}
    values, detections = ac.yolo.flatten(levels, **head), ac.select_top_k(boxes, scores, count=5)
    return ac.yolo.decode_keypoints(values[..., -12:], detections, num_keypoints=4, **options)


def call_losses(x):
    match = ac.assign.fcos(x.points, x.boxes)
    class_loss = ac.losses.compute_class_loss(x.probs, match, x.labels, kind="focal")
    return class_loss, ac.losses.compute_box_loss(x.pred, match, x.boxes, kind="giou")


def call_yolo_loss(x):
    loss = ac.losses.compute_yolo_loss(
        x.logits, x.probs, x.points, x.boxes, x.labels, valid=x.valid, top_k=3
    )
    return tuple(term for term in loss if term is not None)


def call_yolo_v5_head(x):
    levels, head = [x.v5_0, x.v5_1], {"version": "v5", "anchors": YOLO_ANCHORS}
    boxes, rows = ac.yolo.decode_boxes(levels, **head), ac.yolo.flatten(levels, **head)
    return ac.yolo.decode(levels, **head), boxes, rows, YOLO_ANCHORS.cells(x.boxes, SIZE)


def call_rotated_measures(x):
    loss = ac.rotated.iou_loss(x.rotated, x.rotated[:, :1], kind="probiou")
    overlap = ac.rotated.aligned_iou(x.rotated, x.rotated[:, 1:2], kind="probiou")
    return loss, overlap, ac.rotated.area(x.rotated), ac.rotated.is_valid(x.rotated)


def call_rotated_task_aligned(x):
    return ac.rotated.task_aligned(
        x.points, x.rotated, x.labels, x.rotated_pred, x.probs, top_k=3, max_positives=2
    )


def call_d2l_box_functions(x):
    anchors, boxes = x.points.boxes, x.pred[0]
    offsets = ac.d2l.offset_boxes(anchors, boxes)
    converted = ac.d2l.box_center_to_corner(ac.d2l.box_corner_to_center(boxes))
    return converted, ac.d2l.box_iou(anchors, boxes), ac.d2l.offset_inverse(anchors, offsets)


CALLS = {
    "boxes": call_box_functions,
    "iou": lambda x: ac.iou(x.points.boxes, x.boxes),
    "transforms": call_transforms,
    "iou_loss": lambda x: (
        ac.iou_loss(x.pred, x.points.boxes, kind="ciou", reduction="mean"),
        ac.aligned_iou(x.pred, x.points.boxes),
    ),
    "valid_mask": lambda x: tuple(
        ac.anchors.valid_mask(x.points, size) for size in (x.sizes, (9, 20))
    ),
    "delta": lambda x: encode_and_decode(DELTA, x.pred, x.points),
    "distance": lambda x: encode_and_decode(DISTANCE, x.pred, x.points),
    "dfl": lambda x: (DFL.decode(x.logits, anchors=x.points), DFL.bin_targets(x.logits[..., :4])),
    "letterbox": lambda x: LETTERBOX.to_original(LETTERBOX.to_input(x.pred), clip=True),
    "max_iou": bind_assigner(ac.assign.max_iou, min_iou=0.1),
    "targets": call_targets,
    "atss": bind_assigner(ac.assign.atss, top_k=3),
    "fcos": bind_assigner(ac.assign.fcos),
    "task_aligned": bind_assigner(ac.assign.task_aligned, uses_predictions=True, top_k=3),
    "simota": bind_assigner(ac.assign.simota, uses_predictions=True, top_k=3),
    "greedy": bind_assigner(ac.assign.greedy),
    "hard_negatives": lambda x: ac.assign.hard_negatives(
        ac.assign.fcos(x.points, x.boxes), x.probs[..., 0]
    ),
    "losses": call_losses,
    "yolo_loss": call_yolo_loss,
    "detect": lambda x: ac.detect(x.pred, x.probs, **LIMITS),
    "detect_multi_label": lambda x: ac.detect(
        x.pred,
        x.probs,
        score_threshold=x.thresholds,
        multi_label=True,
        class_agnostic=True,
        **LIMITS,
    ),
    "select_top_k": lambda x: ac.select_top_k(x.pred, x.probs, count=5),
    "yolo.parse_detections": lambda x: ac.yolo.parse_detections(
        x.logits[..., :6] * x.end_to_end_scale, score_threshold=x.thresholds
    ),
    "matrix_nms": lambda x: ac.matrix_nms(x.pred[0], x.probs[0, :, 0], method="gaussian"),
    "yolo.assign_v3": bind_yolo_assigner(ac.yolo.assign_v3),
    "yolo.assign_v5": bind_yolo_assigner(ac.yolo.assign_v5),
    "yolo.assign_mmdet": lambda x: ac.yolo.assign_mmdet(YOLO_ANCHORS, x.boxes, image_size=SIZE),
    "yolo.decode_v5": call_yolo_v5_head,
    "yolo.decode_v8": lambda x: ac.yolo.decode(
        [x.v8_0, x.v8_1], version="v8", strides=STRIDES, reg_max=4
    ),
    "yolo.decode_v26": decode_v26_pose,
    "yolo.detect": lambda x: ac.yolo.detect(
        x.logits[..., : 5 + CLASS_COUNT], version="v5", num_classes=CLASS_COUNT, **LIMITS
    ),
    "yolo.yolox": call_yolox,
    "rotated.boxes": call_rotated_box_functions,
    "rotated.from_corners": lambda x: ac.rotated.from_corners(ac.rotated.to_corners(x.rotated)),
    "rotated.measures": call_rotated_measures,
    "rotated.dfl": lambda x: ROTATED_DFL.decode(x.logits[..., :13], anchors=x.points),
    "rotated.task_aligned": call_rotated_task_aligned,
    "rotated.iou": lambda x: ac.rotated.iou(x.rotated_pred, x.rotated),
    "rotated.delta": lambda x: encode_and_decode(ROTATED_DELTA, x.rotated, x.rotated[:, :1]),
    "rotated.max_iou": lambda x: ac.rotated.max_iou(x.rotated_pred, x.rotated, kind="probiou"),
    "rotated.detect": lambda x: ac.rotated.detect(
        x.rotated_pred, x.probs, kind="probiou", **LIMITS
    ),
    "d2l.boxes": call_d2l_box_functions,
    "d2l.targets": lambda x: (
        ac.d2l.multibox_target(x.points.boxes, x.logits[:, :3, :5] * 20),
        ac.d2l.assign_anchor_to_bbox(x.boxes[0], x.points.boxes),
    ),
    "d2l.detect": lambda x: ac.d2l.multibox_detection(
        x.probs.mT, x.logits[..., :4], x.points.boxes
    ),
}


def assert_matches_numpy(backend, name, results):
    """Compare a call's results with the array engine's on NumPy."""
    with ac.engine("array"):
        expected = run_call(name, create_inputs())
    for actual, expected_array in zip(results, expected, strict=True):
        if expected_array.dtype.kind == "f":
            backend.assert_close(actual, expected_array, rtol=1e-4, atol=1e-4)
        else:
            backend.assert_equal(actual, expected_array)


def create_backend_inputs(backend):
    return {name: backend(x) for name, x in create_inputs().items()}
