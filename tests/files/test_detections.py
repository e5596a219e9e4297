import dataclasses
import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import anchorcore as ac
from anchorcore.files import InputError

RESULT = {"image_id": 9, "category_id": 40, "bbox": [0.1, 0.2, 30.3, 40.7], "score": 0.3}
QUAD = "10 0 20 10 10 20 0 10"


@pytest.fixture
def truth():
    return ac.Labels(
        boxes=[[0, 0, 10, 10]],
        labels=[0],
        image_index=[0],
        image_sizes=[[100, 200], [50, 50], [10, 20]],
        image_names=["val/a.jpg", "val/b.jpg", "val/a.jpg.png"],
        image_ids=[17, 4, 9],
        class_names=["ship", "small vehicle", "plane"],
        category_ids=[3, 7, 40],
    )


@pytest.fixture
def read_results(write_files, truth):
    def read_results(rows, **options):
        path = write_files(
            {"results.json": rows if isinstance(rows, str | bytes) else json.dumps(rows)}
        )
        return ac.read_detections(path, **{"ground_truth": truth} | options)

    return read_results


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"image_id": "9"},
        {"image_id": "a.jpg.png"},
        {"image_id": 9.0, "category_id": "40", "score": "0.3"},
        {"segmentation": {"counts": "},{"}, "area": 5},
    ],
)
def test_coco_results_use_ground_truth_numbering(read_results, truth, changes):
    detections = read_results([RESULT | changes, RESULT | {"image_id": 17, "category_id": 7}])
    assert (detections.image_index.tolist(), detections.labels.tolist()) == ([0, 2], [1, 2])
    assert detections.exact_boxes.tolist() == [RESULT["bbox"]] * 2
    assert detections.exact_scores.tolist() == [0.3, 0.3]
    assert detections.areas.tolist() == [30.3 * 40.7] * 2
    assert detections.has_same_numbering(truth)


@pytest.mark.parametrize("extra", [{}, {"note": "},{" * 30}, {"parts": [{"a": 1}, {"b": 2}] * 9}])
@pytest.mark.parametrize("indent", [None, 1])
def test_long_results_keep_file_order_within_image(read_results, extra, indent):
    rows = [
        RESULT | extra | {"image_id": [9, 17][i % 2], "bbox": [i, 0, 1, 1]} for i in range(2000)
    ]
    detections = read_results(json.dumps(rows, indent=indent).encode("utf-8-sig"))
    assert detections.boxes[:, 0].tolist() == [*range(1, 2000, 2), *range(0, 2000, 2)]


def test_no_detections_keep_all_images(read_results, truth, tmp_path):
    (tmp_path / "empty").mkdir()
    for detections in read_results([]), ac.read_detections(tmp_path / "empty", ground_truth=truth):
        assert (detections.num_images, detections.scores.shape) == (3, (0,))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"image_id": 5}, "entry 1: image_id 5 is not in the ground truth"),
        ({"image_id": 9.5}, "expected an integer"),
        ({"category_id": 40.5}, "expected an integer"),
        ({"image_id": "c"}, "entry 1: image_id 'c' is not"),
        ({"category_id": 41}, "entry 1: category_id 41 is not in the ground truth"),
        ({"category_id": -1}, "category_id -1 is not"),
        ({"score": None}, r'\[1\]: expected a finite "score"'),
        ({"score": float("nan")}, 'expected a finite "score"'),
        ({"bbox": [1, 2, 3]}, r'\[1\], "bbox": expected \[x, y'),
        ({"bbox": [1, 2, 3, 1e39]}, "at most 1e9"),
    ],
)
def test_invalid_result_is_located(read_results, changes, message):
    with pytest.raises(InputError, match=message):
        read_results([RESULT, RESULT | changes])


def test_normalized_results_are_rejected(read_results):
    with pytest.raises(InputError, match="must be in pixels"):
        read_results([RESULT | {"bbox": [0.1, 0.1, 0.5, 0.5]}])


def test_one_based_ultralytics_classes_need_category_ids(read_results, write_files):
    files = {"labels/0007.txt": "0 .5 .5 .5 .5\n1 .5 .5 .2 .2", "images/0007.jpg": (20, 20)}
    truth = ac.read_labels(write_files(files))
    rows = [RESULT | {"image_id": 7, "file_name": "0007.jpg", "category_id": 1}]
    with pytest.raises(InputError, match="numbers classes from 1"):
        read_results(rows, ground_truth=truth)
    assert read_results(rows, ground_truth=truth, category_ids=[1, 2]).labels.tolist() == [0]


def test_yolo_results_use_ground_truth_sizes(write_files, truth):
    path = write_files({"out/a.jpg.txt": "2 .5 .5 .5 .2 .25", "out/a.txt": "1 .5 .5 .2 .4 .75"})
    detections = ac.read_detections(path.parent, ground_truth=truth)
    assert_allclose(detections.boxes, [[80, 30, 120, 70], [5, 4, 15, 6]])
    assert (detections.image_index.tolist(), detections.labels.tolist()) == ([0, 2], [1, 2])
    assert detections.scores.tolist() == [0.75, 0.25]


def test_pose_results_keep_confidence(write_files, truth):
    path = write_files({"b.txt": "0 .5 .5 .2 .4 .5 .5 .9 .45 .4 .8 .75"})
    assert ac.read_detections(path, ground_truth=truth, keypoints=True).scores.tolist() == [0.75]


def test_dota_results_are_oriented(write_files, truth):
    files = {"Task1_plane.txt": f"b 0.5 {QUAD}", "Task1_small-vehicle.txt": f"a 0.25 {QUAD}\r\n"}
    detections = ac.read_detections(write_files(files).parent, ground_truth=truth)
    assert (detections.image_index.tolist(), detections.labels.tolist()) == ([0, 1], [1, 2])
    assert detections.quads[0].tolist() == [[10, 0], [20, 10], [10, 20], [0, 10]]
    assert (detections.boxes[0].tolist(), detections.areas[0]) == ([0, 0, 20, 20], 200)


@pytest.mark.parametrize("name", ["Task2_ship.txt", "comp4_det_val_ship.txt", "ship.txt"])
def test_upright_per_class_results(write_files, truth, name):
    detections = ac.read_detections(write_files({name: "b 0.5 1 2 3 4"}), ground_truth=truth)
    assert (detections.boxes.tolist(), detections.quads) == ([[1, 2, 3, 4]], None)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"c.txt": "0 .5 .5 .2 .2 .9"}, r"c\.txt: the name .* does not identify one image"),
        ({"b.txt": "3 .5 .5 .2 .2 .9"}, r"b\.txt: class 3 is not in the ground truth"),
        ({"b.txt": "0 .5 .5 .2 .2"}, r"b\.txt, line 1: expected a confidence"),
        ({"Task1_ship.txt": f"c 0.5 {QUAD}"}, "the name 'c' does not identify"),
        ({"Task1_tank.txt": f"b 0.5 {QUAD}"}, "the class 'tank' is not in the ground truth"),
        ({"Task1_ship.txt": f"b 0.5 {QUAD}\nb 0.5 1 2 3 4"}, "line 2: expected an image name"),
        ({"Task1_ship.txt": f"b 0.5 {QUAD}", "ship.txt": f"b 0.5 {QUAD}"}, "the same class"),
        ({"b.jpg": (5, 5)}, "must hold text files"),
    ],
)
def test_invalid_text_results_name_cause(write_files, truth, files, message):
    with pytest.raises(InputError, match=message):
        ac.read_detections(write_files(files).parent, ground_truth=truth)


def test_written_results_equal_read_results(read_results, truth, tmp_path):
    ac.write_detections(tmp_path / "out.json", read_results([RESULT]), ground_truth=truth)
    assert json.loads((tmp_path / "out.json").read_text()) == [RESULT]


def test_oriented_detections_round_trip(write_files, truth, tmp_path):
    original = ac.read_detections(
        write_files({"Task1_ship.txt": f"b 0.5 {QUAD}"}), ground_truth=truth
    )
    ac.write_detections(tmp_path / "out.json", original, ground_truth=truth)
    restored = ac.read_detections(tmp_path / "out.json", ground_truth=truth)
    assert_array_equal(restored.quads, original.quads)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"image_ids": [4, 17, 9]}, "same order"),
        ({"scores": None}, "must have scores"),
        ({"scores": [np.nan]}, "must be finite, got score nan in row 0"),
    ],
)
def test_write_detections_rejects_invalid_input(read_results, truth, tmp_path, changes, message):
    detections = dataclasses.replace(read_results([RESULT]), **changes)
    with pytest.raises(ValueError, match=message):
        ac.write_detections(tmp_path / "out.json", detections, ground_truth=truth)


def test_pycocotools_loads_written_results(write_files, tmp_path):
    coco = pytest.importorskip("pycocotools.coco")
    images, categories = [{"id": 9, "height": 99, "width": 99}], [{"id": 40, "name": "a"}]
    document = {"images": images, "categories": categories, "annotations": [RESULT | {"id": 1}]}
    truth = ac.read_labels(path := write_files({"gt.json": json.dumps(document)}))
    with pytest.raises(InputError, match="one of the inputs"):
        ac.write_detections(path, truth, ground_truth=truth)
    ac.write_detections(tmp_path / "out.json", truth, ground_truth=truth)
    results = coco.COCO(path).loadRes(str(tmp_path / "out.json"))
    assert RESULT.items() <= results.anns[1].items()


def test_results_with_corner_boxes_are_rejected(read_results):
    with pytest.raises(InputError, match="look like corners"):
        read_results([RESULT | {"bbox": [12, 6, 18, 9]}] * 3)


def test_large_category_ids_are_indexed(read_results):
    rows = [RESULT | {"category_id": 2**40}, RESULT | {"category_id": -5}]
    assert read_results(rows, category_ids=[7, 2**40, -5]).labels.tolist() == [1, 2]
