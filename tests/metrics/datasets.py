"""Small datasets for the evaluation tests."""

import numpy as np

import anchorcore as ac

A, B, LARGE = [0, 0, 20, 20], [50, 50, 70, 70], [100, 100, 220, 220]


def create_labels(boxes, *, image_count=1, **fields):
    """Return `Labels` whose boxes are in class 0 and image 0 unless `fields` say otherwise."""
    zeros = [0] * len(boxes)
    fields = {"labels": zeros, "image_index": zeros} | fields
    return ac.Labels(boxes=boxes, image_sizes=[[999, 999]] * image_count, **fields)


def create_rotated_labels(boxes, **fields):
    boxes = np.asarray(boxes, np.float64)
    quads = ac.rotated.to_corners(boxes)
    return create_labels(ac.rotated.enclosing_boxes(boxes), quads=quads, **fields)


def generate_pair(seed, *, step=8.0, image_count=5, class_count=3):
    """Return detections and ground truth on a grid of `step`, with many ties of every kind."""
    rng = np.random.default_rng(seed)
    object_count, detection_count = rng.integers(1, 40), rng.integers(1, 160)
    cells = np.hstack(
        [rng.integers(0, 4, (object_count, 2)), rng.integers(2, 15, (object_count, 2))]
    )
    labels, image_index = (rng.integers(0, n, object_count) for n in (class_count, image_count))
    source = rng.integers(0, object_count, detection_count)
    jitter = rng.choice([-1, 0, 0, 0, 1], (detection_count, 4))

    def create_from_cells(cells, **fields):
        corners = ac.convert(cells * step, "xywh", "xyxy")
        return create_labels(corners, image_count=image_count, **shared, **fields)

    def replace_some(values, count):
        is_replaced = rng.random(len(values)) < 0.15
        return np.where(is_replaced, rng.integers(0, count, len(values)), values)

    shared = {
        "image_ids": rng.permutation(image_count * 3)[:image_count] + 1,
        "class_names": [f"class {label}" for label in range(class_count)],
    }
    box_areas = cells[:, 2] * cells[:, 3] * step**2
    ground_truth = create_from_cells(
        cells,
        labels=labels,
        image_index=image_index,
        crowd=rng.random(object_count) < 0.15,
        difficult=rng.random(object_count) < 0.15,
        areas=box_areas * rng.choice([0.5, 1, 1], object_count),
    )
    detections = create_from_cells(
        cells[source] + jitter,
        labels=replace_some(labels[source], class_count),
        image_index=replace_some(image_index[source], image_count),
        scores=rng.integers(0, 12, detection_count) / 12,
    )
    return detections, ground_truth


def split_images(detections, ground_truth, images, convert=np.asarray):
    """Return the arguments of `Evaluator.update` for some `images`, as lists."""

    def split_column(data, values):
        return [convert(values[data.image_index == image]) for image in images]

    columns = detections.boxes, detections.scores, detections.labels, detections.labels
    found = map(ac.Detections, *(split_column(detections, x) for x in columns))
    names = ("boxes", "labels", "crowd", "difficult", "areas")
    return {
        "detections": list(found),
        **{name: split_column(ground_truth, getattr(ground_truth, name)) for name in names},
        "image_ids": [ground_truth.image_ids[image] for image in images],
    }
