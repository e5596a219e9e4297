"""Time anchor fitting and coverage on real datasets, and print the results as Markdown.

``python -m benchmarks.datasets --data DIRECTORY``. Without real data, generated boxes are timed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np

import anchorcore as ac
from benchmarks import inputs
from benchmarks.tables import format_number

#: The fitness of YOLOv5's autoanchor, as the best of three seeds, for 9 anchors at 640. It is
#: under the AGPL, so its results are quoted here and its code is not run.
AUTOANCHOR = {
    "voc0712_trainval": 0.7490,
    "widerface_val": 0.8153,
    "bccd": 0.9123,
    "coco_val": 0.7004,
}
DEFAULT_ANCHORS = [10, 13, 16, 30, 33, 23, 30, 61, 62, 45, 59, 119, 116, 90, 156, 198, 373, 326]
STRIDES = (8, 16, 32, 64, 128)


def load_labels(path):
    gt = np.load(path)
    fields = {
        key: gt[key] for key in ("boxes", "labels", "image_index", "image_names", "class_names")
    }
    return ac.Labels(**fields, image_sizes=gt["image_wh"][:, ::-1], crowd=gt.get("iscrowd"))


def generate_labels(images=16_551, objects=40_058):
    """As many images and objects as VOC has."""
    index = np.sort(np.random.default_rng(0).integers(images, size=objects))
    sizes = np.full((images, 2), 640)
    return ac.Labels(
        boxes=inputs.generate_objects(objects),
        labels=index % 20,
        image_index=index,
        image_sizes=sizes,
    )


def repeat_labels(data, times):
    shifts = np.arange(times)[:, None] * data.num_images
    return ac.Labels(
        boxes=np.tile(data.boxes, (times, 1)),
        labels=np.tile(data.labels, times),
        image_index=(data.image_index + shifts).ravel(),
        image_sizes=np.tile(data.image_sizes, (times, 1)),
    )


def write_coco(data, path):
    sizes = zip(data.image_names, data.image_sizes.tolist(), strict=True)
    boxes = ac.convert(data.boxes, "xyxy", "xywh").astype(float).round(3)
    columns = (x.tolist() for x in (data.image_index, data.labels, boxes, data.crowd.astype(int)))
    document = {
        "images": [
            {"id": i, "file_name": name, "height": height, "width": width}
            for i, (name, (height, width)) in enumerate(sizes)
        ],
        "annotations": [
            {"id": i, "image_id": image, "category_id": label, "bbox": box, "iscrowd": crowd}
            for i, (image, label, box, crowd) in enumerate(zip(*columns, strict=True))
        ],
        "categories": [{"id": i, "name": name} for i, name in enumerate(data.class_names)],
    }
    Path(path).write_text(json.dumps(document))


def measure_seconds(function, *args, rounds=3, **options):
    """Return the result, and the minimum wall time of `rounds` calls as text."""
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        result = function(*args, **options)
        times.append(time.perf_counter() - start)
    return result, format_number(min(times), 2)


def measure_peak_megabytes(function, *args, **options):
    tracemalloc.start()
    function(*args, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return format_number(peak / 1e6, 2)


def print_table_header(title, *header):
    print(f"\n### {title}\n")
    print_row(*header)
    print("|---" + "|--:" * (len(header) - 1) + "|")


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def benchmark_fitting(datasets):
    print_table_header(
        "Fitting 9 anchors", "Boxes", "Count", "Fitness", "Autoanchor's", "s", "Pyramid, s"
    )
    for name, data in datasets.items():
        wh = data.box_wh(640)
        fitted_wh, seconds = measure_seconds(ac.fit_anchors, wh, 9)
        anchors = ac.yolo.AnchorSet(fitted_wh, strides=STRIDES[:3])
        fitness = ac.coverage(data, anchors, assigner="yolov5", input_size=640).fitness
        autoanchor_fitness = AUTOANCHOR.get(name, 0)
        fitness_text = f"{fitness:.4f}" + ("" if fitness > autoanchor_fitness else " **missed**")
        pyramid = measure_seconds(ac.fit_pyramid, wh, strides=STRIDES)[1]
        print_row(
            name,
            f"{len(wh):,}",
            fitness_text,
            f"{autoanchor_fitness:.4f}" if autoanchor_fitness else "",
            seconds,
            pyramid,
        )
    rng, wh = np.random.default_rng(0), next(iter(datasets.values())).box_wh(640)
    for count, rounds in ((10**6, 3), (10**7, 1)):
        jittered = (rng.choice(wh, count) * rng.lognormal(0, 0.05, (count, 2))).astype(np.float32)
        seconds = measure_seconds(ac.fit_anchors, jittered, 9, rounds=rounds)[1]
        pyramid = measure_seconds(ac.fit_pyramid, jittered, strides=STRIDES, rounds=rounds)[1]
        print_row("the first, jittered", f"{count:,}", "", "", seconds, pyramid)


def benchmark_coverage(name, data):
    print_table_header(
        f"Coverage of {name} at 640", "Anchors, assigner", "Images", "Engine", "s", "Peak MB"
    )
    retinanet = ac.anchors.retinanet(640, convention="torchvision")
    squares = ac.anchors.pyramid(
        640, sizes=np.multiply(STRIDES, 8), ratios=[1], strides=STRIDES, convention="mmdet"
    )
    yolo = ac.yolo.AnchorSet(np.reshape(DEFAULT_ANCHORS, (9, 2)), strides=STRIDES[:3])
    single_image = ac.Labels(
        boxes=data.boxes[:1], labels=[0], image_index=[0], image_sizes=[[640, 640]]
    )
    for title, anchors, assigner, times, engine in [
        ("RetinaNet", retinanet, "max_iou", 1, "numba"),
        ("RetinaNet", retinanet, "max_iou", 10, "numba"),
        ("RetinaNet", retinanet, "max_iou", 1, "array"),
        ("One square per cell", squares, "atss", 1, "numba"),
        ("Points", ac.anchors.points(640, STRIDES), "fcos", 1, "numba"),
        ("YOLO", yolo, "yolov3", 1, "numba"),
        ("YOLO", yolo, "yolov5", 1, "numba"),
    ]:
        labels, options = repeat_labels(data, times), {"assigner": assigner, "input_size": 640}
        with ac.engine(engine):
            ac.coverage(single_image, anchors, **options)  # loads the compiled loops
            seconds = measure_seconds(ac.coverage, labels, anchors, **options, rounds=1)[1]
            traced = (assigner, engine) == ("max_iou", "numba")
            peak = measure_peak_megabytes(ac.coverage, labels, anchors, **options) if traced else ""
        print_row(f"{title}, {assigner}", f"{labels.num_images:,}", engine, seconds, peak)


def benchmark_cli(name, data):
    print_table_header(f"The command line on {name}, from start to exit", "Command", "s")
    with tempfile.TemporaryDirectory() as directory:
        labels, report = Path(directory, "labels.json"), Path(directory, "report.html")
        write_coco(data, labels)
        for arguments in [
            ["--help"],
            ["check", labels, "--anchors", "yolov5"],
            ["check", labels, "--anchors", "retinanet"],
            ["fit", labels],
            ["fit", labels, "--report", report],
        ]:
            command = [sys.executable, "-m", "anchorcore", *arguments]
            seconds = measure_seconds(
                subprocess.run, command, check=True, capture_output=True, rounds=2
            )[1]
            print_row(f"`anchorcore {' '.join(getattr(w, 'name', w) for w in arguments)}`", seconds)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.datasets", description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("ANCHORCORE_DATA"))
    parser.add_argument("--only", choices=["fitting", "coverage", "cli"], help="print one table")
    args = parser.parse_args()
    if args.data:
        datasets = {name: load_labels(args.data / "gt" / f"{name}.npz") for name in AUTOANCHOR}
    else:
        datasets = {"generated boxes": generate_labels()}
    if args.only in (None, "fitting"):
        benchmark_fitting(datasets)
    if args.only in (None, "coverage"):
        benchmark_coverage(*next(iter(datasets.items())))
    if args.only in (None, "cli"):
        benchmark_cli(*next(iter(datasets.items())))


if __name__ == "__main__":
    main()
