import math

import numpy as np
import pytest

import anchorcore as ac
from anchorcore.files import InputError, SkippedWarning


def format_object(name="cat", corners=(1, 1, 200, 100), extra_xml=""):
    tags = zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=False)
    box = "".join(f"\n<{tag}>{value}</{tag}>" for tag, value in tags)
    return f"\n<object>{extra_xml}<name>{name}</name><bndbox>{box}</bndbox></object>"


def format_annotation(*objects, width=200, filename="a.jpg"):
    size = f"<size><width>{width}</width><height>100</height></size>"
    return f"<annotation><filename>{filename}</filename>{size}{''.join(objects)}</annotation>"


def test_voc_shift_subtracts_one_from_minima(write_files):
    path = write_files(
        {
            "a.xml": format_annotation(
                format_object(), format_object("ant", (11.5, 21, "60,25", " 80 "))
            )
        }
    )
    assert ac.read_labels(path).boxes.tolist() == [[1, 1, 200, 100], [11.5, 21, 60.25, 80]]
    data = ac.read_labels(path, voc_shift=True)
    assert data.boxes.tolist() == [[0, 0, 200, 100], [10.5, 20, 60.25, 80]]
    assert (data.class_names, data.labels.tolist()) == (("ant", "cat"), [1, 0])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_xml_declaration_sets_encoding(write_files, encoding):
    declaration = '<?xml version="1.0" encoding="windows-1252"?>' * (encoding == "cp1252")
    path = write_files(
        {"a.xml": (declaration + format_annotation(format_object("é &amp; è"))).encode(encoding)}
    )
    assert ac.read_labels(path).class_names == ("é & è",)


def test_reads_difficult_flag_variants(write_files):
    flags = ["1", "0", "", "True", "Unspecified"]
    path = write_files(
        {
            "a.xml": format_annotation(
                *(format_object(extra_xml=f"<difficult>{x}</difficult>") for x in flags)
            )
        }
    )
    assert ac.read_labels(path).difficult.tolist() == [True, False, False, True, False]


def test_skipped_elements_are_counted(write_files):
    part = format_object("head", (2, 2, 3, 3)).replace("object", "part")
    path = write_files(
        {
            "a.xml": format_annotation(
                format_object(extra_xml=part), "<object><polygon/></object>"
            ),
            "b.xml": "<b/>",
        }
    )
    with pytest.warns(SkippedWarning):
        data = ac.read_labels(path.parent)
    assert (data.boxes.tolist(), data.class_names) == ([[1, 1, 200, 100]], ("cat",))
    assert list(data.skipped.values()) == [1, 1, 1]


def test_reads_devkit_layout(write_files, tmp_path):
    write_files(
        {
            "Annotations/a.xml": format_annotation(format_object(), width=0, filename="stale.jpg"),
            "Annotations/b.xml": format_annotation(filename="C:\\photos\\b.png"),
            "Annotations/._a.xml": b"\0\5",
            "JPEGImages/a.JPG": (120, 250),
            "ImageSets/Main/val.txt": "b\r\n",
            "ImageSets/Main/cat_val.txt": "b -1\n",
        }
    )
    calls = []
    data = ac.read_labels(tmp_path, class_names=["dog", "cat"], progress=lambda *x: calls.append(x))
    assert (data.image_names, data.labels.tolist()) == (("a.JPG", "b.png"), [1])
    assert data.image_sizes.tolist() == [[120, 250], [100, 200]]
    assert calls == [(1, 2), (2, 2), (1, 1)]
    assert ac.read_labels(tmp_path, split="val").image_names == ("b.png",)
    with pytest.raises(InputError, match=r"train\.txt"):
        ac.read_labels(tmp_path, split="train")
    with pytest.raises(InputError, match=r"class_names lacks 1 .*'cat'"):
        ac.read_labels(tmp_path, class_names=["dog"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            format_annotation(format_object(corners=(1, "one", 3, 4))),
            "line 4: <ymin>: expected a number, got 'one'",
        ),
        (format_annotation(format_object(corners=(1, 2, "1,234", 4))), "line 5: <xmax>"),
        (format_annotation(format_object(corners=(1, 2, "inf", 4))), "line 5: <xmax>.*finite"),
        (format_annotation(format_object(corners=(1, 2, 3))), "line 2: <ymax>"),
        (format_annotation(format_object("")), "line 2: <name>"),
        (format_annotation(format_object("a & b")), "line 2: this is not valid XML"),
        (
            '<!DOCTYPE a [<!ENTITY e "x">]>' + format_annotation(format_object("&e;")),
            "line 1: declarations",
        ),
        (
            ('<!DOCTYPE a [<!ENTITY e "x">]>' + format_annotation()).encode("utf-16"),
            "line 1: declarations",
        ),
        (
            '<!DOCTYPE a SYSTEM "a.dtd">' + format_annotation(format_object("&e;")),
            "line 2: .*undefined entity",
        ),
        ('<?xml version="1.0" encoding="gbk"?>' + format_annotation(), 'encoding="gbk"'),
    ],
)
def test_error_names_line(write_files, content, message):
    with pytest.raises(InputError, match=f"a.xml.*{message}"):
        ac.read_labels(write_files({"a.xml": content}))


def test_reads_deeply_nested_xml(write_files):
    path = write_files(
        {"a.xml": format_annotation("<a>" * 100_000 + "</a>" * 100_000, format_object())}
    )
    assert ac.read_labels(path).boxes.tolist() == [[1, 1, 200, 100]]


ROTATED_OBJECTS = [
    "<object><name>a</name><robndbox><cx>70</cx><cy>25</cy><w>60</w><h>10</h>"
    f"<angle>{math.pi / 6}</angle></robndbox></object>",
    format_object(
        corners=(40, 20, 100, 30),
        extra_xml="<attributes><attribute><name>rotation</name><value>30.0</value></attribute>"
        "</attributes>",
    ),
]


@pytest.mark.parametrize("rotated_object", ROTATED_OBJECTS, ids=["rolabelimg", "cvat"])
def test_rotated_object_gives_quads(write_files, rotated_object):
    path = write_files({"a.xml": format_annotation(rotated_object, format_object())})
    expected = [[70, 25, 60, 10, math.pi / 6], [100.5, 50.5, 199, 99, 0]]
    np.testing.assert_allclose(ac.read_labels(path).rotated_boxes, expected, atol=1e-4)


def test_per_class_split_lists_all_its_images(write_files, tmp_path):
    files = {
        f"Annotations/{name}.xml": format_annotation(filename="") for name in ("a", "b 1", "c", "d")
    }
    write_files(files | {"ImageSets/Main/cat_val.txt": "a  1\nb 1 -1\nc.jpg  0\n"})
    assert ac.read_labels(tmp_path, split="cat_val").image_names == ("a", "b 1", "c")


def test_stale_filename_does_not_take_another_image(write_files, tmp_path):
    files = {"a.xml": format_annotation(filename="x.jpg"), "b.xml": format_annotation(width=0)}
    write_files(files | {"a.jpg": (100, 200)})
    assert ac.read_labels(tmp_path).image_sizes.tolist() == [[100, 200], [0, 0]]


@pytest.mark.parametrize("declaration", ["", '<?xml version="1.0" encoding="gbk"?>'])
def test_encoding_option_decodes_xml(write_files, declaration):
    content = (declaration + format_annotation(format_object("汽车"))).encode("gbk")
    with pytest.raises(InputError, match='encoding="gbk"') as error:
        ac.read_labels(path := write_files({"a.xml": content}))
    assert error.value.option == "encoding"
    assert ac.read_labels(path, encoding="gbk").class_names == ("汽车",)
