"""Finding a dataset's files, images, sizes and class names."""

import os
import struct
import zlib

import pytest
from PIL import Image

import anchorcore as ac
from anchorcore.files import InputError, SkippedWarning, text

ROW = "1 0.5 0.5 0.5 0.5\n"
NAMES = "names: [no, 007]\n"


def create_ultralytics_files(config):
    return {
        "data.yaml": config + NAMES,
        "labels/train/a.txt": ROW,
        "labels/val/a.txt": ROW * 2,
        "images/train/a.jpg": (10, 20),
        "images/val/a.jpg": (30, 40),
    }


LAYOUTS = {
    "ultralytics": create_ultralytics_files("train: images/train\nval: images/val\ntest: # none\n"),
    "moved": create_ultralytics_files(
        "path: C:\\Old Place\ntrain: [images\\train]\nval: /old/images/val\n"
    ),
    "repeated": create_ultralytics_files("train: images\nval: images/val\n"),
    "pasted": create_ultralytics_files("train:\xa0images/train\r\nval:\xa0images/val\r\n"),
    "no splits": create_ultralytics_files(""),
    "lists": create_ultralytics_files("train: train.txt\nval: val.txt\n")
    | {"train.txt": "./images/train/a.jpg", "val.txt": "/old/images/val/a.jpg\r\n"},
    "roboflow": {
        "data.yaml": "train: ../train/images\nval: ../valid/images\nnames: {1: '007', 0: no}",
        "README.roboflow.txt": "1 2 3",
        "train/labels/a.txt": ROW,
        "valid/labels/a.txt": ROW * 2,
        "train/images/a.jpg": (10, 20),
        "valid/images/a.jpg": (30, 40),
    },
    "darknet": {
        "obj.data": "train = data/train.txt\nnames = data/obj.names",
        "obj.names": "no\n007\n",
        "train.txt": "data/obj/a.jpg\ndata/obj/b.1.jpg",
        "obj/a.txt": ROW,
        "obj/b.1.txt": ROW * 2,
        "obj/a.jpg": (10, 20),
        "obj/b.1.jpg": (30, 40),
    },
    "capitals": {
        "classes.txt": "no\n007",
        "LICENSE.txt": "Version 3, 29 June 2007",
        "Labels/a.txt": ROW,
        "Labels/b.txt": ROW * 2,
        "Images/a.jpg": (10, 20),
        "Images/b.jpg": (30, 40),
    },
    "labelimg": {
        "classes.txt": "\ufeffno\r\n007",
        "a.txt": ROW,
        "b.txt": ROW * 2,
        "a.jpg": (10, 20),
        "b.JPEG": (30, 40),
        "notes.json": "{}",
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_reads_standard_layouts(write_files, tmp_path, layout):
    first = write_files(LAYOUTS[layout])
    for path in {tmp_path, first, tmp_path / "labels", tmp_path / "images", tmp_path / "obj"}:
        if path.exists() and path.suffix != ".txt":
            data = ac.read_labels(path)
            assert data.boxes.tolist() == [[5, 2.5, 15, 7.5], *[[10, 7.5, 30, 22.5]] * 2]
            assert (data.class_names, data.skipped) == (("no", "007"), {})
            assert len(set(data.image_names)) == 2
            assert set(data.image_paths) < set(data.sources)


def test_split_selects_config_entry(write_files):
    path = write_files(
        create_ultralytics_files("train: images/train\nval: images/val\ntest: images/test\n")
    )
    assert ac.read_labels(path, split="val").image_sizes.tolist() == [[30, 40]]
    with pytest.warns(SkippedWarning, match="images/test"):
        assert ac.read_labels(path).image_names == ("train/a.jpg", "val/a.jpg")
    with pytest.raises(InputError, match="found no labels for test"):
        ac.read_labels(path, split="test")
    with pytest.raises(InputError, match="has no split 'dev'"):
        ac.read_labels(path, split="dev")


def test_config_ignores_sibling_datasets(write_files, tmp_path):
    write_files({"train/labels/x.txt": ROW, "train/images/x.jpg": (1, 1)})
    export = write_files({f"export/{name}": x for name, x in LAYOUTS["roboflow"].items()})
    assert ac.read_labels(export, split="train").image_sizes.tolist() == [[10, 20]]

    path = write_files({"mine.yaml": f"path: mine\nval: images/val\n{NAMES}"})
    with pytest.raises(InputError, match="found no labels for val"):
        ac.read_labels(path)
    write_files({f"datasets/mine/{name}": x for name, x in create_ultralytics_files("").items()})
    assert ac.read_labels(path).image_sizes.tolist() == [[30, 40]]


def test_keeps_background_images_and_counts_orphan_files(write_files):
    extra_files = {
        "labels/train/empty.txt": "",
        "labels/train/orphan.txt": ROW,
        "labels/train/broken.txt": ROW,
        "labels/train/todo.txt": "check photos 1 to 20",
        "images/train/broken.jpg": b"\xff\xd8\xff",
        "images/train/sky/unlabeled.jpg": (5, 5),
    }
    with pytest.warns(SkippedWarning):
        data = ac.read_labels(
            write_files(create_ultralytics_files("train: images/train\n") | extra_files)
        )
    assert [name.rpartition("/")[2] for name in data.image_names] == [
        "a.jpg",
        "empty",
        "unlabeled.jpg",
    ]
    assert data.skipped == {
        "text files that hold no labels": 1,
        "label files whose image size is unknown": 2,
    }


def test_kpt_shape_selects_pose_rows(write_files):
    files = create_ultralytics_files("train: images/train\nkpt_shape: [1, 3]\n")
    data = ac.read_labels(
        write_files(files | {"labels/train/a.txt": "1 0.5 0.5 0.5 0.5 0.1 0.1 2"})
    )
    assert (data.boxes.tolist(), data.scores) == ([[5, 2.5, 15, 7.5]], None)


def test_yolo_requires_image_sizes(write_files, tmp_path):
    xml = "<annotation><size><width>20</width><height>10</height></size></annotation>"
    path = write_files({"one/a.1.txt": ROW, "photos/a.1.png": (10, 20), "voc/a.1.xml": xml})
    with pytest.raises(InputError, match="image_sizes=") as error:
        ac.read_labels(path)
    assert error.value.option == "image_sizes"
    for image_sizes in [
        (10, 20),
        {"x/a.1.jpg": (10, 20)},
        tmp_path / "voc",
        ac.read_labels(tmp_path / "voc"),
    ]:
        assert ac.read_labels(path, image_sizes=image_sizes).boxes.tolist() == [[5, 2.5, 15, 7.5]]
    assert ac.read_labels(path, images=tmp_path / "photos").image_sizes.tolist() == [[10, 20]]
    with pytest.raises(InputError, match="image_sizes="):
        ac.read_labels(path, image_sizes={"x/a.1.jpg": (10, 20), "y/a.1.jpg": (5, 5)})


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize(("orientation", "size"), [(1, [10, 20]), (3, [10, 20]), (6, [20, 10])])
def test_exif_orientation_transposes_size(write_files, suffix, orientation, size):
    path, exif = write_files({"a.txt": ROW}), Image.Exif()
    exif[0x112] = orientation
    Image.new("RGB", (20, 10)).save(path.with_suffix(f".{suffix}"), exif=exif)
    assert ac.read_labels(path).image_sizes.tolist() == [size]


def test_large_image_size_comes_from_header(write_files):
    header = b"IHDR" + struct.pack(">IIBBBBB", 30_000, 20_000, 8, 0, 0, 0, 0)
    png = b"\x89PNG\r\n\x1a\n\0\0\0\r" + header + struct.pack(">I", zlib.crc32(header))
    path = write_files(
        {"labelTxt/a.txt": "0 0 9 0 9 3 0 3 4 0", "images/a.png": png + b"\0\0\0\0IDAT"}
    )
    assert ac.read_labels(path.parent).image_sizes.tolist() == [[20_000, 30_000]]


def test_symlinked_directory_is_read_once(write_files, tmp_path):
    write_files({"store/a.txt": ROW, "set/images/a.jpg": (10, 20)})
    (tmp_path / "set/labels").symlink_to(tmp_path / "store")
    (tmp_path / "store/loop").symlink_to(tmp_path / "store")
    assert ac.read_labels(tmp_path / "set").image_sizes.tolist() == [[10, 20]]


ALIAS_EXPANSION = "a0: &a0 [x]\n" + "".join(
    f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(12)
)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.txt": ROW, "a.xml": "<annotation/>"}, 'format="voc" or format="yolo"'),
        ({"a.json": "{}", "b.json": "{}"}, "pass one"),
        ({"a.jpg": (5, 5)}, "found no COCO"),
        ({"a.xml": "<annotations/>"}, "found no images.*root is not <annotation>"),
        ({"a.txt": ROW, "classes.txt": "x"}, "line 1: class 1 has no name"),
        ({"a.txt": ROW, "classes.txt": "x\n\ny"}, "line 2: a blank line"),
        ({"a.txt": ROW, "classes.txt": "x\né".encode("cp1252")}, "line 2: .*as UTF-8"),
        ({"a.txt": ROW.encode("utf-16")}, "as UTF-8"),
        ({"a.txt": ROW, "data.yaml": "names: {99999999999: x}"}, "from 0 to 99999"),
        ({"a.txt": ROW, "data.yaml": "names: [[x]]"}, "must be text"),
        ({"data.yaml": "nc: 1\nnames: [x"}, r"line \d: this is not valid YAML"),
        ({"data.yaml": "names:\n\t0: x"}, "line 2: .*not tabs"),
        ({"a.txt": ROW, "classes.txt": "\n"}, "classes.txt .* is empty"),
        ({"data.yaml": ALIAS_EXPANSION}, "aliases expanded"),
        ({"data.yaml": "[" * 40 + "]" * 40}, "32 levels"),
        ({"data.yaml": "#" * (3 << 20)}, "limit of 2 MiB"),
    ],
)
def test_error_names_cause(write_files, tmp_path, files, message):
    write_files(files)
    with pytest.raises(InputError, match=message):
        ac.read_labels(tmp_path, image_sizes=10)


def test_yaml_tags_construct_no_objects(write_files):
    assert text.read_yaml(write_files({"a.yaml": "a: !!python/object/apply:len [x]"}), "utf-8") == {
        "a": ["x"]
    }


def test_rejects_invalid_arguments(write_files, tmp_path):
    path = write_files({"a.txt": ROW, "paths.txt": "b.jpg", "empty.txt": ""})
    for argument, options, message in [
        (tmp_path / "gone", {}, "there is no file"),
        (write_files({"a.zip": b"PK\xff"}), {}, "unpack it"),
        (write_files({"photo.jpg": (5, 5)}), {}, "pass its labels"),
        (write_files({"a.json": ""}), {}, "is empty$"),
        (os.devnull, {}, "not a regular file"),
        (tmp_path / "paths.txt", {}, 'format="list"'),
        (tmp_path / "empty.txt", {}, "is empty"),
        (path, {"voc_shift": True}, "voc_shift does not apply"),
        (path, {"split": "val"}, "split needs"),
        (path, {"images": path}, "images must be a directory"),
        (path, {"encoding": "hex"}, "encoding must be a text encoding"),
        (path, {"format": "csv"}, "format must be one of"),
        (path, {"image_sizes": (0, 4)}, "image_sizes must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            ac.read_labels(argument, **options)


def test_config_path_is_relative_to_working_directory(write_files, tmp_path, monkeypatch):
    write_files({f"data/pets/{name}": x for name, x in create_ultralytics_files("").items()})
    path = write_files({"configs/v1/pets.yaml": f"path: data/pets\nval: images/val\n{NAMES}"})
    monkeypatch.chdir(tmp_path)
    assert ac.read_labels(path).image_sizes.tolist() == [[30, 40]]


def test_dot_path_prefers_config_directory(write_files, tmp_path, monkeypatch):
    write_files({"other/labels/val/b.txt": ROW, "other/images/val/b.jpg": (1, 1)})
    path = write_files(create_ultralytics_files("path: .\nval: images/val\n"))
    monkeypatch.chdir(tmp_path / "other")
    assert ac.read_labels(path).image_sizes.tolist() == [[30, 40]]


@pytest.mark.parametrize(("key", "split"), [("validation", "val"), ("minival", "minival")])
def test_reads_alternative_split_keys(write_files, key, split):
    path = write_files(create_ultralytics_files(f"train: images/train\n{key}: images/val\n"))
    assert ac.read_labels(path).splits == ("train", key)
    assert ac.read_labels(path, split=split).image_sizes.tolist() == [[30, 40]]


def test_background_only_split_is_read(write_files):
    files = create_ultralytics_files("train: images/train\ntest: images/test\n")
    path = write_files(files | {"images/test/sky.jpg": (5, 5)})
    assert ac.read_labels(path).image_names == ("train/a.jpg", "test/sky.jpg")
    assert ac.read_labels(path, split="test").image_sizes.tolist() == [[5, 5]]


def test_inconsistent_class_count_gets_note(write_files):
    note, _ = ac.read_labels(
        write_files(create_ultralytics_files("nc: 80\nval: images/val\n"))
    ).notes
    assert note.startswith("nc is 80, but the 2 names were used")


@pytest.mark.parametrize(("encoding", "name"), [("gbk", "汽车"), ("cp1252", "café")])
def test_encoding_option_decodes_class_names(write_files, encoding, name):
    path = write_files(
        {"a.txt": ROW, "a.jpg": (5, 5), "classes.txt": f"x\n{name}".encode(encoding)}
    )
    with pytest.raises(InputError, match=f'encoding="{encoding}"'):
        ac.read_labels(path)
    assert ac.read_labels(path, encoding=encoding).class_names == ("x", name)


LABELME = '{"version": "5.0", "flags": {}, "shapes": [], "imagePath": "a.jpg"}'


@pytest.mark.parametrize("is_directory", [False, True])
@pytest.mark.parametrize(
    ("files", "description"),
    [
        ({"a.json": LABELME, "b.json": LABELME}, "LabelMe JSON"),
        ({"a.xml": '<annotations><image name="a.jpg"><box/></image></annotations>'}, "CVAT XML"),
        ({"a.json": '{"annotations": [{"image_id": 1, "segments_info": []}]}'}, "COCO panoptic"),
        ({"a.txt": "684,8,273,116,0,0,0,0\n406,119,265,70,1,4,0,0"}, "VisDrone"),
        ({"Task1_plane.txt": "P0001 0.9 1 1 9 1 9 9 1 9"}, "DOTA result"),
        ({"a.txt": "Car 0.0 0 -1.5 587 173 614 200 1.6 1.6 3.6 -0.6 1.7 46.7 -1.5"}, "KITTI"),
        ({"Task1_ship.txt": "P0001 0.9 10 10 20 10 20 20 10 20"}, "DOTA result file"),
        ({"Task2_ship.txt": "0001 0.9 10 10 20 20"}, "DOTA result file"),
    ],
)
def test_unsupported_format_is_named(write_files, files, description, is_directory):
    path = write_files(files)
    with pytest.raises(InputError, match=f"{description}.*not supported.*COCO detection JSON"):
        ac.read_labels(path.parent if is_directory else path)


def test_tracking_rows_under_config_require_option(write_files):
    files = create_ultralytics_files("train: images/train\n")
    with pytest.raises(InputError, match="track_ids=True"):
        ac.read_labels(write_files(files | {"labels/train/a.txt": "0 0.5 0.5 0.2 0.2 0.9 1"}))
