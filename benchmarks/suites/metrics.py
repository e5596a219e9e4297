"""COCO evaluation of generated detections, from the inputs to the 12 numbers."""

import contextlib
import functools
import io
import json
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

import anchorcore as ac
from benchmarks.harness import Case, Peer
from benchmarks.peers import import_peer

IMAGE_SIZE = 640


class Workload(NamedTuple):
    """Objects and detections. Boxes are float32 corners, or rotated boxes."""

    image_count: int
    class_count: int
    object_boxes: np.ndarray
    object_labels: np.ndarray
    object_images: np.ndarray
    crowd: np.ndarray
    boxes: np.ndarray
    labels: np.ndarray
    images: np.ndarray
    scores: np.ndarray


def generate_workload(
    image_count=5000, class_count=80, objects_per_image=7.2, detections_per_image=100, rotated=False
):
    """Imitate COCO: skewed classes, and a third of the detections near an object."""
    rng = np.random.default_rng(0)
    frequencies = 1 / np.arange(1, class_count + 1)
    extent = IMAGE_SIZE * max(1, objects_per_image / 30) ** 0.5

    def draw_boxes(count):
        sides = np.exp(rng.normal(3.9, 0.9, (count, 1)) + rng.normal(0, 0.3, (count, 2)))
        centers, angles = rng.uniform(0, extent, (count, 2)), rng.uniform(-1.5, 1.5, (count, 1))
        labels = rng.choice(class_count, count, p=frequencies / frequencies.sum())
        return np.hstack([centers, sides, angles]), labels

    def convert_boxes(rows):
        return (rows if rotated else ac.convert(rows[:, :4], "cxcywh", "xyxy")).astype(np.float32)

    object_counts = 1 + rng.geometric(1 / (objects_per_image - 1), image_count)
    if objects_per_image > 100:
        object_counts[:] = objects_per_image
    object_images = np.repeat(np.arange(image_count), object_counts)
    objects, object_labels = draw_boxes(len(object_images))
    images = np.repeat(np.arange(image_count), detections_per_image)
    boxes, labels = draw_boxes(len(images))
    near = np.flatnonzero(rng.random(len(images)) < 1 / 3)
    source = object_counts.cumsum()[images[near]] - 1 - rng.integers(object_counts[images[near]])
    spread = rng.uniform(0.02, 0.3, (len(near), 1))
    noise, boxes[near] = rng.normal(0, spread, (len(near), 5)), objects[source]
    boxes[near, :2] += noise[:, :2] * objects[source, 2:4]
    boxes[near, 2:4] *= np.exp(noise[:, 2:4])
    boxes[near, 4] += noise[:, 4]
    labels[near] = np.where(rng.random(len(near)) < 0.8, object_labels[source], labels[near])
    scores = rng.random(len(images)) ** 3 * 0.5
    scores[near] = rng.random(len(near)) * (1 - 3 * spread[:, 0])
    crowd = (rng.random(len(objects)) < 0.01) & (not rotated)
    return Workload(
        *(image_count, class_count, convert_boxes(objects), object_labels, object_images, crowd),
        *(convert_boxes(boxes), labels, images, scores.astype(np.float32)),
    )


def evaluate_arrays(work, max_detections=100):
    def create_labels(boxes, **fields):
        if boxes.shape[1] == 5:
            fields["quads"], boxes = ac.rotated.to_corners(boxes), ac.rotated.enclosing_boxes(boxes)
        sizes = np.full((work.image_count, 2), IMAGE_SIZE)
        return ac.Labels(boxes=boxes, image_sizes=sizes, **fields)

    ground_truth = create_labels(
        work.object_boxes,
        labels=work.object_labels,
        image_index=work.object_images,
        crowd=work.crowd,
    )
    detections = create_labels(
        work.boxes, labels=work.labels, image_index=work.images, scores=work.scores
    )
    result = ac.metrics.evaluate_detections(detections, ground_truth, max_detections=max_detections)
    return result.stats


def evaluate_files(annotation_path, result_path):
    ground_truth = ac.read_labels(annotation_path)
    detections = ac.read_detections(result_path, ground_truth=ground_truth)
    return ac.metrics.evaluate_detections(detections, ground_truth).stats


def list_rows(boxes, **columns):
    """Return COCO's annotations or results. Ids start at 1."""
    boxes = boxes.astype(np.float64)
    if boxes.shape[1] == 5:
        columns["obb"], boxes = boxes, ac.rotated.enclosing_boxes(boxes)
    columns["bbox"] = ac.convert(boxes, "xyxy", "xywh")
    columns["area"] = columns.get("obb", columns["bbox"])[:, 2:4].prod(axis=1)
    rows = zip(*(x.tolist() for x in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]


def create_annotations(work):
    size = {"height": IMAGE_SIZE, "width": IMAGE_SIZE}
    return {
        "images": [{"id": x + 1, "file_name": f"{x}.jpg", **size} for x in range(work.image_count)],
        "categories": [{"id": x + 1, "name": f"class {x}"} for x in range(work.class_count)],
        "annotations": list_rows(
            work.object_boxes,
            id=np.arange(len(work.crowd)) + 1,
            image_id=work.object_images + 1,
            category_id=work.object_labels + 1,
            iscrowd=work.crowd.astype(int),
        ),
    }


def create_result_array(work):
    """Return the (N, 7) array that `loadRes` takes."""
    boxes = ac.convert(work.boxes.astype(np.float64), "xyxy", "xywh")
    return np.column_stack([work.images + 1, boxes, work.scores, work.labels + 1])


def run_peer(module, annotations, results, kind="bbox", max_detections=100):
    """Run an evaluator with pycocotools' interface. `annotations` may be loaded already."""
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        ground_truth = module.COCO(annotations) if isinstance(annotations, str) else annotations
        create = getattr(module, "COCOeval_faster", None) or module.COCOeval
        evaluation = create(ground_truth, ground_truth.loadRes(results), kind)
        evaluation.params.maxDets = [1, 10, max_detections]
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return evaluation.stats[:12]


def check_stats(ours, theirs):
    is_defined = np.asarray(theirs) != -1  # AP is -1 at a limit other than 100
    np.testing.assert_allclose(ours[is_defined], np.asarray(theirs)[is_defined], 0, 1e-12)


def check_rotated_stats(ours, theirs):
    """Skip AP by size: hotcoco sizes a detection by its upright box. Our quads are float32."""
    np.testing.assert_allclose(*(np.delete(x, [3, 4, 5]) for x in (ours, theirs)), 0, 1e-4)


def create_peers(names, annotations, *arguments, check=check_stats, **settings):
    """Bind the installed peers. Annotations in a dict are loaded here, outside the timing."""
    peers = {}
    for name in names:
        if module := import_peer(name):
            with contextlib.redirect_stdout(io.StringIO()):
                loaded = annotations if isinstance(annotations, str) else module.COCO(annotations)
            call = functools.partial(run_peer, module, loaded, *arguments, **settings)
            peers[name.replace("_", "-")] = Peer(call, check)
    return peers


RUST_PEERS = ("hotcoco", "ultrafast_pycocotools")


def create_array_case(name, work, peer_names=RUST_PEERS, max_detections=100, **fields):
    inputs = create_annotations(work), create_result_array(work)
    peers = create_peers(peer_names, *inputs, max_detections=max_detections)
    return Case(name, functools.partial(evaluate_arrays, work, max_detections), (), peers, **fields)


def generate_cases():
    work = generate_workload()
    name = "COCO AP, 5,000 images and 500,000 detections"
    yield create_array_case(f"{name}, from arrays", work, floor=3)
    yield create_array_case(
        f"{name}, without Numba", work, ["faster_coco_eval"], floor=1, engine="array"
    )
    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory, name) for name in ("instances.json", "results.json")]
        results = [
            {
                "image_id": int(image_id),
                "category_id": int(category_id),
                "bbox": [round(x, 2) for x in box],
                "score": round(score, 5),
            }
            for image_id, *box, score, category_id in create_result_array(work).tolist()
        ]
        for path, document in zip(paths, (create_annotations(work), results), strict=True):
            path.write_text(json.dumps(document))
        del results
        peers = create_peers(RUST_PEERS, *map(str, paths))
        yield Case(f"{name}, from JSON", functools.partial(evaluate_files, *paths), (), peers, 1)

    work = generate_workload(rotated=True)
    ids = {"image_id": work.images + 1, "category_id": work.labels + 1}
    inputs = create_annotations(work), list_rows(work.boxes, score=work.scores, **ids)
    peers = create_peers(["hotcoco"], *inputs, "obb", check=check_rotated_stats)
    yield Case(f"{name}, rotated", functools.partial(evaluate_arrays, work), (), peers, floor=3)
    del inputs, peers

    yield create_array_case(f"{name}, 1,203 classes", generate_workload(class_count=1203))
    yield create_array_case(
        "COCO AP, 2 images with 2,000 objects and 6,000 detections each",
        generate_workload(2, 1, 2000, 6000),
        max_detections=6000,
    )


def cases(data):
    return (case for case in generate_cases() if case.peers)
