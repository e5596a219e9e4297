"""The formats made of rows of text: YOLO, DOTA and lists."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

import anchorcore as ac
from anchorcore.files import InputError


@pytest.fixture
def read_rows(write_files):
    return lambda rows, **options: ac.read_labels(
        write_files({"a.txt": rows}), image_sizes=(100, 200), **options
    )


@pytest.mark.parametrize(
    "rows",
    [
        "1 0.5 0.5 0.2 0.4",
        "1.0 0.5 0.5 0.2 0.4\n",
        "\ufeff\r\n 1\t0.5  0.5 0.2 0.4 \r\n\r\n",
        "1 0.5 0.5 0.2 0.4 0.9",
        "1.000e+00 5e-1 .5 0.2 0.4\r",
        "# a comment\n1 0.5 0.5 0.2 0.4 # another",
        "1 0,5 0,5 0,2 0,4",
        "1;0,5;0,5;0,2;0,4",
        "1,0.5,0.5,0.2,0.4",
        "1, 0.5, 0.5, 0.2, 0.4",
        "1 0.4 0.3 0.6 0.5 0.5 0.7",
        "1 0.4 0.3 0.6 0.5 0.5 0.7 0.05",
    ],
)
def test_reads_yolo_row_variants(read_rows, rows):
    data = read_rows(rows)
    assert_allclose(data.boxes, [[80, 30, 120, 70]], rtol=1e-6)
    assert (data.labels.tolist(), data.notes, data.quads) == ([1], (), None)


def test_rounding_beyond_border_is_kept(read_rows):
    data = read_rows("0 0.166666 0.5 0.333333 0.2")
    assert_allclose(data.boxes[0, 0], -1e-4, rtol=1e-3)
    assert data.notes == ()


def test_suspicious_boxes_are_kept_with_note(read_rows):
    data = read_rows("0 0.9 0.5 0.5 0.2\n0 0.5 0.5 0 0.2\n0 0.5 0.5 0.2 0.40 0.6 0.6 0.2 0.4")
    assert len(data.boxes) == 3
    assert data.notes == (
        "polygon rows among boxes: 1, first a",
        "kept boxes that are empty or inverted: 1, first a",
        "kept boxes that leave their image: 1, first a",
    )


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1.5 0.5 0.5 0.2 0.4", "an integer.*got 1.5"),
        ("-1 0.5 0.5 0.2 0.4", "an integer"),
        ("999999999 0.5 0.5 0.2 0.4", "from 0 to 99999"),
        ("cat 0.5 0.5 0.2 0.4", "expected a number, got 'cat'"),
        ("class x y w h", "a YOLO row is class cx cy w h"),
        ("1 0.5 0.5 0.2", "expected class cx cy w h"),
        ("1 0.5 0.5 nan 0.4", "finite"),
        ("1 80 30 120 70", "fractions of the image, got 120"),
        ("1 0.5 0.5 0.2 0.4 17", "confidence must be from 0 to 1"),
        ("1 0.5 0.5 0.2 0.4 0.5 0.5 2 0.5 0.5 2", "kpt_shape"),
    ],
)
def test_yolo_error_names_line(read_rows, row, message):
    with pytest.raises(InputError, match=f"a.txt, line 3: .*{message}"):
        read_rows(f"0 0.5 0.5 0.1 0.1\n\n{row}")


def test_second_column_confidence_requires_option(read_rows):
    rows = "0 0.95 0.5 0.5 0.2 0.4\n0 0.9 0.5 0.5 0.2 0.4"
    with pytest.raises(InputError, match='confidence="second"') as error:
        read_rows(rows)
    assert error.value.option == "confidence"
    data = read_rows(rows, confidence="second")
    assert_allclose(data.boxes, [[80, 30, 120, 70]] * 2, rtol=1e-6)
    assert_allclose(data.scores, [0.95, 0.9])
    assert_allclose(read_rows(rows, confidence="last").scores, [0.4, 0.4])


@pytest.mark.parametrize(
    "points",
    [
        "0.45 0.4",
        "0.45 0.5 0.55 0.5",
        "0.45 0.4 0 0 0.5 0.6",
        "0.45 0.4 1 0 0 0 0.5 0.6 1",
        "0.45 0.4 2 0.55 0.4 2 0.5 0.6 2",
    ],
)
def test_keypoints_without_config_require_option(read_rows, points):
    with pytest.raises(InputError, match="keypoints=True") as error:
        read_rows(f"1 0.5 0.5 0.2 0.4 {points}")
    assert error.value.option == "keypoints"
    data = read_rows(f"1 0.5 0.5 0.2 0.4 {points}", keypoints=True)
    assert_allclose(data.boxes, [[80, 30, 120, 70]], rtol=1e-6)
    assert data.scores is None


def test_uniform_row_length_requires_keypoints_option(read_rows):
    rows = "0 .5 .5 .6 .6 .3 .3 .7 .4 .4 .7\n" * 10
    with pytest.raises(InputError, match="keypoints=True"):
        read_rows(rows)
    assert_allclose(read_rows(rows, keypoints=False).boxes[0], [60, 30, 140, 70], rtol=1e-6)


def test_polygons_need_no_option(read_rows):
    for vertex_count in (4, 8, 40):
        for rotation in np.linspace(0, 3, 10):
            angles = rotation + np.arange(vertex_count) * 2 * np.pi / vertex_count
            points = 0.5 + 0.05 * np.stack([np.cos(angles), np.sin(angles)], axis=1)
            data = read_rows("0 " + " ".join(map(str, points.ravel())))
            assert_allclose(data.boxes[0, :2], points.min(axis=0) * (200, 100), rtol=1e-6)


def test_rejects_swapped_box_format(read_rows, write_files):
    with pytest.raises(InputError, match=r"3 of the dataset's 4 .* look like corners"):
        read_rows("0 .5 .6 .7 .9\n0 .6 .7 .9 .95\n0 .2 .3 .3 .4\n0 .7 .6 .8 .9")
    with pytest.raises(InputError, match="x,y,width,height"):
        read_rows("a.jpg 50,60,30,40,0 70,20,10,30,0 90,5,20,20,0 1,1,9,9,0")
    boxes = [{"image_id": 1, "category_id": 1, "bbox": [x, 10, x + 9, 20]} for x in (60, 70, 80)]
    with pytest.raises(InputError, match="look like corners"):
        ac.read_labels(write_files({"a.json": json.dumps(boxes)}), image_sizes=100)


def test_notes_duplicate_and_scored_rows(read_rows):
    repeats, predictions = read_rows("0 .5 .5 .2 .2\n0 .5 .5 .2 .2\n0 .5 .5 .2 .2 .9").notes
    assert repeats.startswith("label files that repeat a row")
    assert "perhaps predictions: 1," in predictions


def test_oriented_yolo_angle_is_in_pixel_space(read_rows):
    data = read_rows("0 0.1 0.4 0.2 0.2 0.4 0.6 0.3 0.8 0.75")
    assert_allclose(data.quads, [[[20, 40], [40, 20], [80, 60], [60, 80]]], rtol=1e-6)
    assert_allclose(data.boxes, [[20, 20, 80, 80]], rtol=1e-6)
    assert_allclose(data.rotated_boxes, [[50, 50, 40 * 2**0.5, 20 * 2**0.5, np.pi / 4]], rtol=1e-5)
    assert data.scores.tolist() == [0.75]


@pytest.mark.parametrize("header", ["", "imagesource:GoogleEarth\r\ngsd:null\r\n"])
def test_reads_dota_rows(read_rows, header):
    data = read_rows(f"{header}2 4 4 2 8 6 6 8.5 small vehicle 2\r\n0 0 9 0 9 3 0 3 ship")
    assert data.boxes.tolist() == [[2, 2, 8, 8.5], [0, 0, 9, 3]]
    assert data.quads[0].tolist() == [[2, 4], [4, 2], [8, 6], [6, 8.5]]
    assert (data.class_names, data.labels.tolist()) == (("ship", "small vehicle"), [1, 0])
    assert data.difficult.tolist() == [True, False]
    with pytest.raises(InputError, match="line 2: expected eight"):
        read_rows("0 0 9 0 9 3 0 3 ship 0\n0 0 9 0 ship 0")


@pytest.mark.parametrize(
    "name",
    ["a.jpg", "C:\\My Photos\\v1.2 #3/día (4).JPG", "/数据/a.png copy.png", "a, 2.jpg", "frame_12"],
)
@pytest.mark.parametrize(
    "objects", ["1,2,30,40,2 5.5,6,7,8,0", "\t1, 2, 30, 40, 2  5.5,6,7,8,0.0 "]
)
def test_reads_list_rows(read_rows, name, objects):
    data = read_rows(f"alone 2.jpg\r\n\r\n{name} {objects}")
    assert data.image_names == ("alone 2.jpg", name)
    assert data.boxes.tolist() == [[1, 2, 30, 40], [5.5, 6, 7, 8]]
    assert (data.labels.tolist(), data.image_index.tolist()) == ([2, 0], [1, 1])


@pytest.mark.parametrize(
    "line",
    [
        "b.jpg 1,2,3,4",
        "b.jpg 1,2,3,4,0 1,2",
        "b.jpg 1 2 3 4 0",
        "b.jpg,1,2,3,4,0",
        "b.jpg 1,2,3,4,0.5",
        "b.jpg 1,2,3,4,0c.jpg 1,2,3,4,0",
    ],
)
def test_rejects_malformed_list_row(read_rows, line):
    with pytest.raises(InputError, match=r"a\.txt, line 2: "):
        read_rows(f"a.jpg 1,2,3,4,0\n{line}")


def test_list_resolves_foreign_paths(write_files):
    rows = '"D:\\work\\photos\\a b.jpg" 1,2,3,4,1\nphotos/gone.jpg'
    path = write_files({"train.txt": rows, "photos/a b.jpg": (7, 9), "_classes.txt": "x\ny\n\n"})
    data = ac.read_labels(path)
    assert (data.image_sizes.tolist(), data.class_names) == ([[7, 9], [0, 0]], ("x", "y"))


@pytest.mark.parametrize("track_id", [1, 17])
@pytest.mark.parametrize("shape", ["0.5 0.5 0.2 0.2", "0.4 0.4 0.6 0.4 0.6 0.6 0.4 0.6"])
def test_tracking_rows_require_option(read_rows, shape, track_id):
    rows = f"0 {shape} 0.75 {track_id}"
    with pytest.raises(InputError, match="track_ids=True"):
        read_rows(rows)
    data = read_rows(f"{rows}\n0 {shape} 0.5", track_ids=True)
    assert_allclose(data.boxes, [[80, 40, 120, 60]] * 2, rtol=1e-6)
    assert data.scores.tolist() == [0.75, 0.5]


def test_track_ids_false_reads_polygon(read_rows):
    data = read_rows("0 0.5 0.5 0.2 0.2 0.9 1", track_ids=False)
    assert_allclose(data.boxes, [[40, 20, 180, 100]], rtol=1e-6)


def test_seven_columns_in_all_rows_require_option(read_rows):
    rows = "0 0.5 0.5 0.2 0.2 0.9 0.8\n" * 10
    with pytest.raises(InputError, match="boxes followed by two other values"):
        read_rows(rows)
    assert_allclose(read_rows(rows, keypoints=True).boxes[0], [80, 40, 120, 60], rtol=1e-6)
