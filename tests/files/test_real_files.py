"""Label files as other people saved them."""

import numpy as np
import pytest

import anchorcore as ac
from anchorcore.files import InputError, read_anchor_sizes

pytestmark = pytest.mark.filterwarnings("ignore::anchorcore.files.SkippedWarning")
SIZED = {"image_sizes": (480, 640)}


@pytest.mark.parametrize(
    ("name", "options", "counts"),
    [
        ("coco/cvat_voc100.json", {}, (100, 273, 20)),
        ("coco/labelme.json", {}, (3, 12, 21)),
        ("coco/roboflow_stitch.json", {}, (50, 265, 2)),
        ("voc/bccd", {}, (364, 4888, 3)),
        ("voc/voc100", {}, (100, 273, 20)),
        ("voc/labelme_floats", {}, (3, 9, 3)),
        ("voc/odd/with_parts.xml", {}, (1, 1, 1)),
        ("voc/odd/zero_size.xml", {}, (1, 1, 1)),
        ("voc/odd/verified_windows_path.xml", {}, (1, 2, 2)),
        ("yolo/cvat_voc100", SIZED, (100, 273, 20)),
        ("yolo/road_signs", {}, (100, 104, 10)),
        ("yolo/road_signs/labels", {}, (100, 104, 10)),
        ("yolo/road_signs/roboflow_data.yaml", {}, (100, 104, 10)),
        ("yolo/stitch_polygons/data.yaml", SIZED, (45, 147, 1)),
        ("yolo/confidence_last", SIZED, (1, 6, 12)),
        ("yolo/confidence_second", SIZED | {"confidence": "second"}, (10, 22, 20)),
        ("lists/gesture_train.txt", {}, (1440, 1350, 8)),
        ("lists/rice_windows_spaces.txt", {}, (18, 40, 3)),
        ("lists/insects_windows.txt", {}, (5, 28, 1)),
        ("dota", {}, (2, 600, 4)),
    ],
)
def test_counts_match_published_values(data, name, options, counts):
    labels = ac.read_labels(data / "formats" / name, **options)
    assert (labels.num_images, len(labels.boxes), len(labels.class_names)) == counts


def test_second_column_confidence_is_detected(data):
    with pytest.raises(InputError, match='confidence="second"'):
        ac.read_labels(data / "formats/yolo/confidence_second")


def test_three_exports_agree(data):
    def list_objects(labels):
        images = [labels.image_names[i].removesuffix(".jpg") for i in labels.image_index]
        classes = [labels.class_names[i] for i in labels.labels]
        return sorted(zip(images, classes, labels.boxes.round(2).tolist(), strict=True))

    coco = ac.read_labels(data / "formats/coco/cvat_voc100.json")
    voc = ac.read_labels(data / "formats/voc/voc100")
    yolo = ac.read_labels(data / "formats/yolo/cvat_voc100", image_sizes=coco)
    assert list_objects(coco) == list_objects(voc) == list_objects(yolo)
    assert voc.difficult.sum() == 38


@pytest.mark.parametrize(("name", "truth"), [("voc/bccd", "bccd"), ("dota", "dota_rotated")])
def test_arrays_match_ground_truth(data, name, truth):
    labels, truth = ac.read_labels(data / "formats" / name), np.load(data / f"gt/{truth}.npz")
    for field in {"boxes", "image_index", "quads", "difficult"} & set(truth):
        np.testing.assert_array_equal(getattr(labels, field), truth[field])
    classes = np.array(labels.class_names)[labels.labels]
    np.testing.assert_array_equal(classes, truth["class_names"][truth["labels"]])


def test_reads_anchor_files(data):
    directory = data / "formats/anchors"
    tiny, v5 = (ac.read_anchors(directory / name) for name in ("yolov3-tiny.cfg", "yolov5s.yaml"))
    assert (tiny.strides, tiny.masks, len(tiny.wh)) == ((32, 16), ((3, 4, 5), (1, 2, 3)), 6)
    assert (v5.strides, v5.in_pixels[2][2].tolist()) == ((8, 16, 32), [373, 326])
    assert read_anchor_sizes(directory / "yolo_anchors.txt")[8].tolist() == [459, 401]
    assert read_anchor_sizes(directory / "gesture_fitted_anchors.txt").shape == (9, 2)
