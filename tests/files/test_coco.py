import json
import math

import numpy as np
import pytest

import anchorcore as ac
from anchorcore.files import InputError, SkippedWarning


def create_dataset(*extra_annotations, **changes):
    return {
        "images": [
            {"id": 9, "file_name": "café.jpg", "width": 200, "height": 100},
            {"id": 4, "file_name": "empty NaN.jpg", "width": "30", "height": 20.0},
            {"id": 0, "file_name": "c.jpg", "width": 64, "height": 48},
        ],
        "annotations": [
            {"image_id": 0, "category_id": 3, "bbox": [1, 2, 3, 4], "iscrowd": 1},
            {"image_id": 9, "category_id": 40, "bbox": [10, 20, 30, 40]} | changes,
            *extra_annotations,
        ],
        "categories": [{"id": i, "name": name} for i, name in [(40, "c"), (3, "a"), (7, "b")]],
    }


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(create_dataset()),
        json.dumps(create_dataset(), ensure_ascii=False, indent=1)
        .replace("\n", "\r\n")
        .encode("utf-8-sig"),
        json.dumps(create_dataset(bbox=[10, 20, "30.000", "40"], image_id="9", category_id=40.0)),
        json.dumps(create_dataset(iscrowd="0", category_id="40", area=math.nan, score=None)),
        json.dumps(
            create_dataset(iscrowd=False, segmentation={"counts": 'a\\"NaN', "size": [-math.inf]})
        ),
    ],
)
def test_reads_ids_boxes_and_crowds(write_files, content):
    data = ac.read_labels(write_files({"a.json": content}))
    assert data.boxes.tolist() == [[10, 20, 40, 60], [1, 2, 4, 6]]
    assert (data.labels.tolist(), data.category_ids.tolist()) == ([2, 0], [3, 7, 40])
    assert (data.image_index.tolist(), data.crowd.tolist()) == ([0, 2], [False, True])
    assert data.image_sizes.tolist() == [[100, 200], [20, 30], [48, 64]]
    assert data.image_names == ("café.jpg", "empty NaN.jpg", "c.jpg")
    assert (data.class_names, data.scores, data.notes) == (("a", "b", "c"), None, ())


def test_skipped_annotations_are_counted(write_files):
    box = {"image_id": 0, "category_id": 3, "bbox": [1, 1, 1, 1]}
    extra_annotations = (
        box | {"bbox": []},
        box | {"bbox": None},
        box | {"image_id": 5},
        box | {"category_id": 1},
    )
    with pytest.warns(SkippedWarning, match=r"without a box: 2, first .*a.json, annotations\[2\]"):
        data = ac.read_labels(
            write_files({"a.json": json.dumps(create_dataset(*extra_annotations))})
        )
    assert len(data.boxes) == 2
    assert data.skipped == {
        "annotations without a box": 2,
        "annotations of images that are not listed": 1,
        "annotations of categories that are not listed": 1,
    }


def test_reads_results_list(write_files):
    results = [{"image_id": 7, "category_id": 2**40, "bbox": [1, 2, 3, 4], "score": 0.5}]
    data = ac.read_labels(write_files({"a.json": json.dumps(results)}), image_sizes={"7": (8, 9)})
    assert (data.scores.tolist(), data.category_ids.tolist()) == ([0.5], [2**40])
    assert data.image_sizes.tolist() == [[8, 9]]


def test_image_header_supplies_missing_size(write_files, tmp_path):
    document = create_dataset()
    del document["images"][2]["width"]
    path = write_files(
        {"annotations/instances_val.json": json.dumps(document), "val/c.jpg": (7, 9)}
    )
    data = ac.read_labels(tmp_path)
    assert data.image_paths == (None, None, tmp_path / "val/c.jpg")
    assert data.sources == (path, tmp_path / "val/c.jpg")
    np.testing.assert_array_equal(data.image_sizes[2], [7, 9])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (create_dataset(bbox=[1, 2, 3]), r'annotations\[1\], "bbox": expected \[x, y'),
        (create_dataset(bbox="1234"), r"annotations\[1\].bbox"),
        (create_dataset(bbox=[1, 2, 3, math.nan]), r"annotations\[1\].*expected a number"),
        (create_dataset(bbox=[1, 2, 3, 1e39]), r"annotations\[1\].*at most 1e9"),
        (create_dataset(category_id=1.5), r'annotations\[1\], "category_id".*an integer'),
        (create_dataset(category_id=str(2**70)), "64 bits"),
        (create_dataset(image_id=[1]), r'annotations\[1\], "image_id"'),
        ({"images": [{"id": 1}, {"id": "1"}]}, r"images\[1\]: the id 1 is used twice"),
        ({"annotations": [3]}, r"not in COCO's format.*annotations\[0\]"),
        ({"shapes": []}, "LabelMe JSON, which is not supported"),
        ('{"images": [\n{"id": 1},\n]}', "line 3: this is not valid JSON"),
        ('{"images": [\n{"id": 1', "line 2: this is not valid JSON"),
        pytest.param('{"info": ' + "[" * 200_000, "nests deeper", id="deep"),
        ("{}".encode("utf-16"), "save the file as UTF-8"),
    ],
)
def test_error_names_location(write_files, content, message):
    path = write_files({"a.json": json.dumps(content) if isinstance(content, dict) else content})
    with pytest.raises(InputError, match=f"a.json.*{message}"):
        ac.read_labels(path)


def test_keeps_image_ids_areas_and_float64_boxes(write_files):
    document = create_dataset(bbox=[0.1, 0.2, 30.3, 40.7], area=1024.0000001)
    data = ac.read_labels(write_files({"a.json": json.dumps(document)}))
    assert (data.image_ids, data.areas.tolist()) == ((9, 4, 0), [1024.0000001, 12])
    assert data.exact_boxes.tolist() == [[0.1, 0.2, 30.3, 40.7], [1, 2, 3, 4]]
    assert data.select([2, 0]).exact_boxes[1].tolist() == [0.1, 0.2, 30.3, 40.7]


def test_cvat_rotation_gives_quads(write_files):
    document = create_dataset(bbox=[40, 20, 60, 10], attributes={"rotation": 90, "occluded": False})
    data = ac.read_labels(write_files({"a.json": json.dumps(document)}))
    assert data.boxes.tolist() == [[65, -5, 75, 55], [1, 2, 4, 6]]
    assert sorted(data.quads[0].tolist()) == [[65, -5], [65, 55], [75, -5], [75, 55]]


def test_cvat_rotation_is_clockwise(write_files):
    document = create_dataset(bbox=[40, 20, 60, 10], attributes={"rotation": "30"})
    data = ac.read_labels(write_files({"a.json": json.dumps(document)}))
    np.testing.assert_allclose(data.rotated_boxes[0], [70, 25, 60, 10, math.pi / 6], rtol=1e-5)


@pytest.mark.parametrize("attributes", [{"rotation": 0.0}, {"color": "red"}, ["tall"], "", None])
def test_attributes_without_rotation_give_no_quads(write_files, attributes):
    path = write_files({"a.json": json.dumps(create_dataset(attributes=attributes))})
    assert ac.read_labels(path).quads is None


def test_angle_of_unknown_unit_is_reported(write_files):
    with pytest.warns(SkippedWarning, match='"angle" values of unknown unit: 1'):
        ac.read_labels(write_files({"a.json": json.dumps(create_dataset(angle=30))}))


def test_annotation_of_another_task_is_counted(write_files):
    document = create_dataset({"image_id": 9, "caption": "a cup"}, {"id": 3})
    with pytest.warns(SkippedWarning):
        data = ac.read_labels(write_files({"a.json": json.dumps(document)}))
    assert (len(data.boxes), data.skipped) == (2, {"annotations without a box": 2})


@pytest.fixture
def roboflow_export(write_files, tmp_path):
    validation = create_dataset(bbox=[5, 5, 5, 5], attributes={"rotation": 180})
    del validation["categories"][2]
    files = {
        "train/_annotations.coco.json": create_dataset(),
        "valid/_annotations.coco.json": validation,
    }
    write_files({name: json.dumps(document) for name, document in files.items()})
    write_files({"README.roboflow.txt": "exported", "valid/c.jpg": (48, 64)})
    return tmp_path


def test_roboflow_splits_are_concatenated(roboflow_export):
    data = ac.read_labels(roboflow_export)
    assert (data.splits, data.class_names) == (("train", "valid"), ("a", "b", "c"))
    assert (data.image_index.tolist(), data.labels.tolist()) == ([0, 2, 3, 5], [2, 0, 2, 0])
    assert data.image_ids[::3] == ("train/9", "valid/9")
    assert data.image_paths[2::3] == (None, roboflow_export / "valid/c.jpg")
    assert data.quads.shape == (4, 4, 2)


@pytest.mark.parametrize("split", ["valid", "val"])
def test_roboflow_split_keeps_ids(roboflow_export, split):
    data = ac.read_labels(roboflow_export, split=split)
    assert (data.splits, data.image_ids) == (("valid",), (9, 4, 0))
    assert data.boxes[0].tolist() == [5, 5, 10, 10]


def test_roboflow_rejects_unknown_split(roboflow_export):
    with pytest.raises(InputError, match=r"no split 'test', only \['train', 'valid'\]"):
        ac.read_labels(roboflow_export, split="test")


def test_roboflow_rejects_conflicting_categories(roboflow_export, write_files):
    document = create_dataset() | {"categories": [{"id": 3, "name": "z"}, {"id": 40, "name": "c"}]}
    write_files({"test/_annotations.coco.json": json.dumps(document)})
    with pytest.raises(InputError, match="category 3 is 'z', but 'a' in another split"):
        ac.read_labels(roboflow_export)
