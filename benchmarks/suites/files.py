"""Reading label files, each format at two sizes to show that time is linear."""

import contextlib
import functools
import io
import json
import shutil
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import hotcoco
import numpy as np
from PIL import Image
from pycocotools.coco import COCO
from torchvision.datasets import VOCDetection
from ultralytics.data.utils import verify_image_label

import anchorcore as ac
from benchmarks import inputs
from benchmarks.harness import Case, Peer, assert_close

OBJECTS_PER_IMAGE = 7
CORNERS = ("xmin", "ymin", "xmax", "ymax")


def cases(data):
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for images, points in [(100, 24), (2_000, 24), (20_000, 24), (2_000, 0), (20_000, 0)]:
            kind = "polygons" if points else "boxes only"
            yield create_coco_case(
                f"{images:,} images, {kind}", write_coco(directory, images, points)
            )
        yield create_results_case(directory)
        if data:
            yield create_coco_case("80 images of val2017", data / "map/coco_val2017_80/gt.json")
            yield create_voc_case("BCCD, 364 files", data / "formats/voc/bccd/Annotations")
            # A copy, since the peer rewrites image files that it finds corrupt.
            signs = shutil.copytree(data / "formats/yolo/road_signs", directory / "signs")
            yield create_yolo_case("road signs, 100 images", signs)
        for images in (200, 2_000):
            yield create_voc_case(
                f"{images:,} files", write_voc(directory / f"voc{images}", images)
            )
            yield create_yolo_case(
                f"{images:,} images", write_yolo(directory / f"yolo{images}", images)
            )


def create_coco_case(name, path):
    def run_peer():
        with contextlib.redirect_stdout(io.StringIO()):
            return COCO(path)

    def assert_equal_boxes(actual, coco):
        boxes = [item["bbox"] for image in coco.imgs for item in coco.imgToAnns[image]]
        assert_close(actual.boxes, ac.convert(boxes, "xywh", "xyxy"))

    return Case(
        f"COCO, {name}",
        ac.read_labels,
        (path,),
        {"pycocotools": Peer(run_peer, assert_equal_boxes)},
        1,
    )


def create_results_case(directory, image_count=5_000, per_image=100):
    labels_path, rng = write_coco(directory, image_count, 0), np.random.default_rng(0)
    corners = inputs.generate_objects(image_count * per_image)
    boxes = ac.convert(corners, "xyxy", "xywh").astype(float).round(3).tolist()
    scores = rng.random(len(boxes)).round(5).tolist()
    rows = [
        {"image_id": i // per_image, "category_id": i % 80 + 1, "bbox": box, "score": score}
        for i, (box, score) in enumerate(zip(boxes, scores, strict=True))
    ]
    (path := directory / "results.json").write_text(json.dumps(rows))
    peer_truth = hotcoco.COCO(str(labels_path))

    def assert_equal_boxes(actual, results):
        annotations = results.loadAnns([1, len(actual.boxes)])
        assert_close(
            actual.exact_boxes[[0, -1]], [annotation["bbox"] for annotation in annotations]
        )

    peer = Peer(lambda: peer_truth.loadRes(str(path)), assert_equal_boxes)
    read = functools.partial(ac.read_detections, ground_truth=ac.read_labels(labels_path))
    return Case(f"COCO results, {len(rows):,} detections", read, (path,), {"hotcoco": peer}, 1)


def create_voc_case(name, directory):
    def run_peer():
        roots = (ElementTree.parse(path).getroot() for path in sorted(directory.glob("*.xml")))
        documents = (VOCDetection.parse_voc_xml(root)["annotation"] for root in roots)
        return [
            [float(o["bndbox"][k]) for k in CORNERS]
            for document in documents
            for o in document["object"]
        ]

    peer = Peer(run_peer, lambda actual, boxes: assert_close(actual.boxes, boxes))
    return Case(f"VOC, {name}", ac.read_labels, (directory,), {"torchvision": peer})


def create_yolo_case(name, directory):
    def run_peer():
        return [
            verify_image_label(
                (
                    str(image_file),
                    str(directory / f"labels/{image_file.stem}.txt"),
                    "",
                    False,
                    80,
                    0,
                    0,
                    False,
                )
            )
            for image_file in sorted((directory / "images").iterdir())
        ]

    def assert_equal_boxes(actual, records):
        boxes = [ac.denormalize(ac.convert(x[1][:, 1:], "cxcywh", "xyxy"), x[2]) for x in records]
        np.testing.assert_allclose(actual.boxes, np.concatenate(boxes), atol=1e-3)

    peer = Peer(run_peer, assert_equal_boxes)
    return Case(f"YOLO, {name}", ac.read_labels, (directory / "labels",), {"ultralytics": peer})


def write_coco(directory, images, points):
    """Write the fields that COCO's own files have. Their polygons have about 24 points."""
    boxes = (
        ac.convert(inputs.generate_objects(images * OBJECTS_PER_IMAGE), "xyxy", "xywh")
        .astype(float)
        .round(2)
    )
    polygon = np.random.default_rng(0).uniform(0, 640, (1, 2 * points)).round(2).tolist()
    document = {
        "images": [
            {"id": i, "file_name": f"{i:012}.jpg", "height": 640, "width": 640, "license": 1}
            for i in range(images)
        ],
        "annotations": [
            {"id": i, "image_id": i * 7919 % images, "category_id": i % 80 + 1, "bbox": box}
            | {"area": round(box[2] * box[3], 4), "iscrowd": 0}
            | {"segmentation": polygon if points else []}
            for i, box in enumerate(boxes.tolist())
        ],
        "categories": [{"id": i + 1, "name": f"class {i}"} for i in range(80)],
    }
    (path := directory / "instances.json").write_text(json.dumps(document))
    return path


def write_voc(directory, images):
    directory.mkdir()
    for i, boxes in enumerate(inputs.generate_objects(images, OBJECTS_PER_IMAGE).astype(int)):
        lines = [f"<annotation><filename>{i:06}.jpg</filename>"]
        lines += ["<size><width>640</width><height>640</height><depth>3</depth></size>"]
        for box in boxes:
            lines += ["<object>", "<name>cat</name>", "<pose>Left</pose>"]
            lines += ["<truncated>0</truncated>", "<difficult>0</difficult>", "<bndbox>"]
            lines += [f"<{tag}>{x}</{tag}>" for tag, x in zip(CORNERS, box, strict=True)]
            lines += ["</bndbox>", "</object>"]
        (directory / f"{i:06}.xml").write_text("\n\t".join([*lines, "</annotation>"]))
    return directory


def write_yolo(directory, images):
    Image.new("RGB", (640, 480)).save(image_file := io.BytesIO(), "JPEG")
    for subdirectory in ("images", "labels"):
        (directory / subdirectory).mkdir(parents=True)
    for i, boxes in enumerate(
        ac.convert(inputs.generate_objects(images, OBJECTS_PER_IMAGE) / 640, "xyxy", "cxcywh")
    ):
        (directory / f"images/{i:06}.jpg").write_bytes(image_file.getvalue())
        rows = ["3 " + " ".join(f"{x:.6f}" for x in box) for box in boxes]
        (directory / f"labels/{i:06}.txt").write_text("\n".join(rows))
    return directory
