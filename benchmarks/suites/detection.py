"""A batch of class scores to detections: YOLO's exported output, and top-k selection."""

import numpy as np
import torch
import torchvision  # noqa: F401  (ultralytics uses its compiled NMS only once it is imported)
from ultralytics.utils.nms import non_max_suppression

import anchorcore as ac
from benchmarks import inputs
from benchmarks.harness import Case, Peer


def create_output(image_count, object_count):
    """Imitate a trained YOLOv8: low scores everywhere, and ten confident rows for each object."""
    rng = np.random.default_rng([image_count, object_count])
    boxes = inputs.generate_objects(image_count, 8400, seed=1)
    scores = rng.random((image_count, 8400, 80), np.float32) * 1e-3
    for image, objects in enumerate(inputs.generate_objects(image_count, object_count)):
        rows = rng.choice(8400, (object_count, 10), replace=False)
        sizes = np.tile(objects[:, 2:] - objects[:, :2], 2)[:, None]
        boxes[image, rows] = objects[:, None] + rng.normal(0, 0.04, (*rows.shape, 4)) * sizes
        labels = rng.integers(80, size=(object_count, 1))
        scores[image, rows, labels] = rng.uniform(0.1, 0.95, rows.shape)
    return np.concatenate([ac.convert(boxes, "xyxy", "cxcywh"), scores], -1).mT.copy()


def assert_equal_detections(found, images):
    for ours, rows in zip(found, images, strict=True):
        actual = np.column_stack([ours.boxes, ours.scores, ours.labels])
        np.testing.assert_allclose(actual, rows, rtol=1e-4, atol=1e-4)


def create_detect_case(image_count, object_count, threshold=0.25, multi_label=False):
    output = create_output(image_count, object_count)
    tensor, options = torch.from_numpy(output), {"multi_label": multi_label}
    peer = Peer(
        lambda: non_max_suppression(tensor, threshold, max_time_img=9, **options),
        assert_equal_detections,
    )
    return Case(
        f"`yolo.detect`, {output.shape}, {object_count} to find" + ", multi-label" * multi_label,
        lambda x: ac.yolo.detect(
            x, version="v8", num_classes=80, score_threshold=threshold, **options
        ),
        (output,),
        {"ultralytics": peer},
        3,
    )


def select_with_torch(boxes, scores, count):
    best, order = scores.flatten(1).topk(count)
    index = order // scores.shape[2]
    return boxes.gather(1, index[..., None].expand(-1, -1, 4)), best, order % scores.shape[2]


def create_top_k_case(row_count, class_count, count):
    boxes = inputs.generate_boxes(1, row_count)
    scores = np.random.default_rng(0).standard_normal((1, row_count, class_count), np.float32)
    tensors = torch.from_numpy(boxes), torch.from_numpy(scores)
    peer = Peer(
        lambda: select_with_torch(*tensors, count),
        lambda found, expected: np.testing.assert_array_equal(found.scores, expected[1]),
    )
    return Case(
        f"`select_top_k`, {count} of {row_count:,} x {class_count}",
        lambda boxes, scores: ac.select_top_k(boxes, scores, count=count),
        (boxes, scores),
        {"`topk` and `gather`": peer},
        2,
    )


def cases(data):
    yield create_detect_case(1, 1)
    yield create_detect_case(1, 10)
    yield create_detect_case(16, 10)
    yield create_detect_case(16, 200, threshold=0.001, multi_label=True)
    for row_count, class_count, count in (300, 91, 100), (300, 91, 300), (8400, 80, 300):
        yield create_top_k_case(row_count, class_count, count)
