import pytest

import anchorcore as ac
from anchorcore.files import InputError, format_anchors, read_anchor_sizes

WH = [[10, 13], [16, 30.5], [62, 45], [59, 119]]
NUMBERS = "10,13, 16,30.5, 62,45, 59,119"
CFG = f"""[net]
[convolutional]
stride=2
[maxpool]
stride = 4
[convolutional]
stride=4
[shortcut]
from=-1
[yolo]
mask = 2,3
anchors = {NUMBERS}
[route]
layers = -2, 1
; stride=8
[upsample]
[yolo]
mask=0,1  # the small ones
anchors={NUMBERS},
"""
MODEL = """anchors:
  - [10,13, 16,30.5]
  - [[62, 45], [59, 119]]
backbone: [[-1, 1, Focus, [8, 3]], [-1, 1, Conv, [8, 3, 2]], [-1, 3, C3, [8]], [-1, 1, MP, []]]
head:
  - [-1, 1, nn.MaxPool2d, [2]]
  - [-1, 1, nn.Upsample, [None, 4, nearest]]
  - [[-1, 2], 1, Concat, [1]]
  - [[6, 4], 1, Detect, [nc, anchors]]
"""


@pytest.mark.parametrize(
    "content",
    [
        NUMBERS,
        f"\ufeffanchors = {NUMBERS},\r\n",
        str(WH),
        "# fitted\n10 13\n16\t30.5\n\n62;45\n(59, 119)  # large",
        "width,height\n10,13\n16,30.5\n62,45\n59,119",
        f"anchors: {WH}",
    ],
)
def test_lists_need_strides(write_files, content):
    path = write_files({"a.txt": content})
    assert read_anchor_sizes(path).tolist() == WH
    assert ac.read_anchors(path, strides=(8, 16)) == ac.yolo.AnchorSet(WH, strides=(8, 16))
    with pytest.raises(InputError, match="does not determine the strides") as error:
        ac.read_anchors(path)
    assert error.value.option == "strides"
    with pytest.raises(InputError, match="strides do not fit"):
        ac.read_anchors(path, strides=(8, 16, 32))


def test_strides_are_derived_from_layers(write_files):
    darknet = ac.yolo.AnchorSet(WH, strides=(32, 16), masks=[[2, 3], [0, 1]])
    assert ac.read_anchors(write_files({"a.cfg": CFG})) == darknet
    assert ac.read_anchors(write_files({"a.yaml": MODEL})) == ac.yolo.AnchorSet(WH, strides=(4, 16))
    assert ac.read_anchors(write_files({"a.yaml": MODEL}), strides=(8, 32)).strides == (8, 32)


def test_region_anchors_are_in_cells(write_files):
    path = write_files({"a.cfg": "[net]\n[maxpool]\nstride=32\n[region]\nanchors = 1.5,2, 3,4"})
    assert (
        ac.read_anchors(path).wh.tolist()
        == read_anchor_sizes(path).tolist()
        == [[48, 64], [96, 128]]
    )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.cfg", CFG.replace("shortcut", "crop"), "does not determine"),
        ("a.cfg", CFG.replace("-2, 1", "99"), "does not determine"),
        ("a.yaml", MODEL.replace("C3", "MyBlock"), "does not determine"),
        ("a.cfg", CFG.replace("2,3\n", "2,4\n"), "line 11: mask: expected numbers from 0 to 3"),
        ("a.cfg", CFG.replace("30.5", "x"), "line 12: anchors: expected a number"),
        ("a.cfg", "[net]", r"no \[yolo\]"),
        ("a.yaml", "nc: 1\nanchors: [[1, 2, 3]]", "line 2: anchors: expected pairs"),
        ("a.yaml", "anchors: 3", "a list for each level"),
        ("a.txt", "0.1,0.2, 0.5,0.9", "must be in pixels"),
        ("a.txt", "10,13\n0,5", "must be positive"),
        ("a.txt", "10,13\n1O,5", "line 2: expected a number"),
        ("a.txt", "10,5;13,25", "decimal commas"),
        ("a.txt", "", "got 0 numbers"),
    ],
)
def test_error_names_cause(write_files, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        ac.read_anchors(write_files({name: content}))


@pytest.mark.parametrize("name", ["a.cfg", "a.yaml", "a.txt"])
@pytest.mark.parametrize("strides", [(8, 16), (12, 20.5)])
def test_written_anchors_read_back_equal(tmp_path, name, strides):
    anchors = ac.yolo.AnchorSet(WH, strides=strides)
    for _ in range(2):  # the second time replaces the first file
        ac.write_anchors(tmp_path / name, anchors)
    assert ac.read_anchors(tmp_path / name, strides=strides if name == "a.txt" else None) == anchors


def test_format_anchors_uses_framework_syntax():
    anchors = ac.yolo.AnchorSet(WH, strides=(32, 16))
    assert format_anchors(WH, "list") == f"{NUMBERS}\n"
    assert format_anchors(anchors, "yolov5") == (
        "anchors:\n  - [10,13, 16,30.5]  # P4/16\n  - [62,45, 59,119]  # P5/32\n"
    )
    head = f"# stride 32\n[yolo]\nmask = 2,3\nanchors = {NUMBERS}\nnum = 4\n"
    assert format_anchors(anchors, "darknet").startswith(head)
    with pytest.raises(InputError, match="AnchorSet"):
        format_anchors(WH, "darknet")
    with pytest.raises(InputError, match="as many anchors"):
        format_anchors(ac.yolo.AnchorSet(WH, strides=(8, 16), masks=[[0], [1, 2]]), "yolov5")


@pytest.mark.parametrize(("name", "content"), [("a.cfg", CFG), ("a.yaml", MODEL)])
def test_write_anchors_keeps_model_file(write_files, name, content):
    path = write_files({name: content})
    with pytest.raises(InputError, match="more than anchors"):
        ac.write_anchors(path, ac.read_anchors(path))
    assert path.read_text() == content
