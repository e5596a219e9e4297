import html.parser
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

import anchorcore as ac

ROOT = Path(__file__).parents[2]
HARBOR = Path("harbor.json")  # in the working directory of the `run_cli` fixture
MARKUP_NAMES = ["[bold]x[/red]", "<script>alert(1)</script>", "$a_{1$ & {{ 7*7 }}", "\x1b[2J猫"]


def run_python(code, **environment):
    paths = os.pathsep.join(map(str, (ROOT, ROOT / "backends")))
    environment = {**os.environ, "PYTHONPATH": paths, **environment}
    return subprocess.run([sys.executable, *code], capture_output=True, text=True, env=environment)


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def write_markup_names():
    document = json.loads(HARBOR.read_text())
    for category, name in zip(document["categories"], MARKUP_NAMES, strict=True):
        category["name"] = name
    for image in document["images"]:
        image["file_name"] = f'[/x]"><img src=x>{image["id"]}'
    Path("odd.json").write_text(json.dumps(document))


def test_sample_is_deterministic_and_keeps_other_files(run_cli):
    assert run_cli("sample new.json").code == run_cli("sample new.json").code == 0
    assert Path("new.json").read_text() == HARBOR.read_text()
    Path("mine.json").write_text("{}")
    assert run_cli("sample mine.json").code == 2
    assert Path("mine.json").read_text() == "{}"


def test_check_matches_coverage(run_cli):
    anchors = ac.anchors.retinanet((384, 640), convention="torchvision")
    options = {"assigner": "max_iou", "input_size": (384, 640), "rescue": "anchor"}
    expected = json.loads(
        json.dumps(ac.coverage(ac.read_labels(HARBOR), anchors, **options).to_dict())
    )
    printed = run_cli("check harbor.json --anchors retinanet --size 640x384 --json").json
    assert {key: printed[key] for key in expected} == expected
    assert "add --resize shortest_edge" in printed["dataset"]["notes"][0]
    assert printed["detector"]["input_size"] == {"height": 384, "width": 640}


@pytest.mark.parametrize(
    "anchors", ["yolov5", "yolov3", "yolo11", "retinanet", "faster-rcnn", "ssd300", "atss", "fcos"]
)
def test_preset_output_fits_80_columns(run_cli, anchors):
    result = run_cli("check harbor.json --report out.html --anchors", anchors)
    assert result.code == 0
    assert "215 objects" in result.out
    assert max(map(len, result.out.splitlines())) <= 80
    assert "…" not in result.out
    assert "By class" in Page("out.html").text


def test_ssd300_is_invariant_to_size(run_cli):
    small, large = (
        run_cli("check harbor.json --anchors ssd300 --json --size", s) for s in (300, 600)
    )
    assert small.json["mean_best_iou"] == pytest.approx(large.json["mean_best_iou"])
    assert "stretched to 600x600" in large.err


def test_max_missed_sets_exit_code(run_cli):
    assert run_cli("check harbor.json --anchors yolov5 --max-missed 40%").code == 0
    failed = run_cli("check harbor.json --anchors yolov5 --max-missed 38 --json")
    assert (failed.code, json.loads(failed.out)["missed"]) == (1, 82)


@pytest.mark.parametrize(
    "command", ["check --anchors yolov5", "fit --anchors retinanet --size 320"]
)
def test_names_are_escaped(run_cli, command):
    write_markup_names()
    result, page = run_cli(f"{command} odd.json --report out.html"), Page("out.html")
    assert "\x1b" not in result.out + page.text
    for name in [*MARKUP_NAMES[:3], "\\x1b[2J猫"]:
        assert name in page.text
        assert name[:12] in result.out
    assert '[/x]"><img src=x>' in page.text
    assert not {"script", "img", "link"} & {tag for tag, _ in page.tags}
    assert not any({"href", "src"} & set(attributes) for _, attributes in page.tags)


def test_report_embeds_thumbnail_and_marks_missed(run_cli):
    for directory in ("set/images", "set/labels"):
        Path(directory).mkdir(parents=True)
    Image.new("RGB", (640, 320), "navy").save("set/images/a.jpg")
    Path("set/labels/a.txt").write_text("0 .5 .5 .1 .1\n0 .2 .2 .002 .002\n")
    assert run_cli("check set --anchors yolov5 --report out.html").code == 0
    tags = Page("out.html").tags
    (thumbnail,) = (attributes for tag, attributes in tags if tag == "image")
    assert thumbnail["href"].startswith("data:image/jpeg;base64,")
    assert [attributes["class"] for tag, attributes in tags if tag == "g"] == ["matched", "missed"]


def test_reader_errors_name_cli_options(run_cli):
    Path("a.txt").write_text("1 0.9 0.5 0.5 0.2 0.4\n")
    Path("kinds.names").write_text("cat\ndog\n")
    assert "--confidence second or --confidence last" in run_cli("fit a.txt --image-sizes 9").err
    rejected = run_cli("check a.txt --anchors yolov5 --confidence second")
    assert rejected.code == 2
    assert "WIDTHxHEIGHT as --image-sizes" in rejected.err
    options = "--image-sizes 200x100 --confidence second --class-names kinds.names --format yolo"
    result = run_cli(f"check a.txt --anchors yolov5 --json {options}").json
    assert [group["objects"] for group in result["by_class"]] == [0, 1]
    assert result["by_size"][-2] == {**result["by_size"][-2], "name": "128 to 256", "objects": 1}


def test_keypoints_error_names_cli_options(run_cli):
    Path("a.txt").write_text("0 .7 .7 .2 .2 .65 .7 .75 .7 .7 .75")
    line = "check a.txt --anchors yolov5 --image-sizes 640 --json"
    assert "--keypoints or --polygons" in run_cli(line).err
    assert run_cli(line, "--keypoints").json["by_size"][-1]["objects"] == 0
    assert run_cli(line, "--polygons").json["by_size"][-1]["objects"] == 1


def test_cfg_sets_default_size(run_cli):
    head = "[maxpool]\nstride=32\n[yolo]\nanchors=9,9"
    Path("a.cfg").write_text(f"[net]\nwidth=416\nheight=256\n{head}")
    declared, explicit = (
        run_cli(f"check harbor.json --anchors a.cfg --json {x}") for x in ("", "--size 64")
    )
    assert declared.json["detector"]["input_size"] == {"height": 256, "width": 416}
    assert explicit.json["detector"]["input_size"] == {"height": 64, "width": 64}


def test_skipped_annotations_are_reported(run_cli):
    document = json.loads(HARBOR.read_text())
    document["annotations"][0]["image_id"] = 999
    Path("stray.json").write_text(json.dumps(document))
    result = run_cli("check stray.json --anchors yolov5 --json")
    assert result.err.count("left out") == 1
    assert (result.json["objects"], sum(result.json["dataset"]["skipped"].values())) == (214, 1)


@pytest.mark.parametrize(
    "line",
    [
        "fit harbor.json -o harbor.json",
        "fit harbor.json -o link.html",
        "fit harbor.json --report link.html",
        "check harbor.json --anchors yolov5 --report harbor.json",
        "fit harbor.json --anchors old.txt -o ./old.txt",
        "fit harbor.json -o model.yaml",
        "fit harbor.json -o notes.txt",
        "fit harbor.json -o other_labels.txt",
        "fit harbor.json -o same.html --report same.html",
        "fit harbor.json -o new.txt --report nowhere/out.html",
    ],
)
def test_rejected_output_changes_no_file(run_cli, line):
    Path("link.html").symlink_to("harbor.json")
    Path("old.txt").write_text(
        "10,13, 16,30, 33,23, 30,61, 62,45, 59,119, 116,90, 156,198, 373,326"
    )
    Path("model.yaml").write_text("nc: 80\nanchors:\n  - [10,13]\n")
    Path("notes.txt").write_text("to do\n")
    Path("other_labels.txt").write_text("1 0.5 0.5 0.2 0.2\n2 0.5 0.5 0.1 0.1\n")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert run_cli(line).code == 2
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("check missing.json --anchors yolov5", "there is no file or directory missing.json"),
        ("check broken.json --anchors yolov5", "broken.json"),
        ("check empty.json --anchors yolov5", "has no objects in 1 image"),
        ("check harbor.json", "--anchors"),
        ("check harbor.json --anchors yolov8", "--anchors must be a file or one of yolov5,"),
        ("check harbor.json --anchors harbor.json", "harbor.json"),
        ("check harbor.json --anchors two.txt", "as in --strides 8,16,32"),
        ("check harbor.json --anchors yolov5 --size big", "WIDTHxHEIGHT"),
        ("check harbor.json --anchors yolov5 --size 99999", "from 1 to 4096"),
        ("check harbor.json --anchors yolov5 --strides 0.001", "over the limit of 8,000,000"),
        ("check harbor.json --anchors yolov5 --strides 8,x", "numbers from 0.001"),
        ("check harbor.json --anchors yolov5 --positive 0.4", "--positive does not apply to"),
        ("check harbor.json --anchors yolov5 --max-missed nan", "percentage"),
        ("check harbor.json --anchors yolov5 --split val", "split does not apply"),
        ("check harbor.json --anchors retinanet --assigner yolov5", "--assigner does not apply"),
        ("check harbor.json --anchors retinanet --positive 50", "positive must be from 0 to 1"),
        ("check ~nobody9/a.json --anchors yolov5", "there is no file or directory ~nobody9"),
        ("check harbor.json --anchors ~nobody9/a.txt", "--anchors must be a file"),
        ("check harbor.json --anchors retinanet --strides 1e300", "to 4096"),
        ("check harbor.json --anchors yolov5 --image-sizes 640,480", "WIDTHxHEIGHT"),
        ("fit harbor.json --recall-weight -1", "--recall-weight must be"),
        ("fit flat.txt --image-sizes 9", "no box with an area"),
        ("fit harbor.json -n 0", "-n"),
        ("fit harbor.json -n 2", "--strides 32"),
        ("fit harbor.json -n 500", "at most 128"),
        ("fit harbor.json --anchors yolo26", "yolo26 is anchor-free"),
        ("check harbor.json --anchors yolov5 --resize shortest_edge", "--resize does not apply"),
        ("fit harbor.json --anchors fcos", "fcos can only be checked"),
        ("fit harbor.json --anchors retinanet -n 17", "sizes times ratios"),
        ("fit harbor.json --anchors retinanet --metric iou", "--metric is for YOLO anchors"),
    ],
)
def test_invalid_input_exits_with_code_2(run_cli, line, message):
    Path("broken.json").write_text('{"images": [')
    Path("flat.txt").write_text("a.jpg 2,2,2,8,0")
    Path("two.txt").write_text("10,13, 62,45")
    image = {"id": 1, "file_name": "a.jpg", "width": 9, "height": 9}
    Path("empty.json").write_text(json.dumps({"images": [image], "annotations": []}))
    result = run_cli(line)
    assert (result.code, result.out) == (2, "")
    assert message in result.err


@pytest.mark.slow
def test_help_imports_no_optional_dependency():
    result = run_python(["-X", "importtime", "-m", "anchorcore", "check", "--help"])
    loaded = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "--anchors" in result.stdout
    assert "typer" in loaded
    assert not loaded & {"numba", "torch", "matplotlib", "jinja2", "PIL", "anchorcore.analysis"}


@pytest.mark.parametrize("module", ["typer", "rich", "jinja2"])
@pytest.mark.slow
def test_missing_extra_names_install_command(run_cli, module):
    arguments = ["check", str(HARBOR), "--anchors", "yolov5", "--report", "out.html"]
    code = f"import sys; sys.modules[{module!r}] = None; from anchorcore.cli import main"
    code += f"; main({arguments})"
    result = run_python(["-c", code], ANCHORCORE_ENGINE="array")
    assert result.returncode == 2
    assert result.stderr.endswith('pip install "anchorcore[cli]"\n')
    assert "Traceback" not in result.stderr


@pytest.mark.slow
def test_ascii_terminal_gets_escaped_names(run_cli):
    write_markup_names()
    arguments = ["-m", "anchorcore", "check", "odd.json", "--anchors", "yolov5"]
    result = run_python(arguments, PYTHONIOENCODING="ascii", ANCHORCORE_ENGINE="array")
    assert result.returncode == 0, result.stderr
    assert "\\u732b" in result.stdout


@pytest.mark.parametrize("preset", ["retinanet", "faster-rcnn", "atss", "fcos"])
def test_pyramid_presets_default_to_shortest_edge(run_cli, preset):
    Path("a.txt").write_text("a.jpg 0,0,30,30,0")
    result = run_cli("check a.txt --image-sizes 200x150 --json --anchors", preset).json
    assert result["detector"]["resize"] == "shortest_edge"
    assert [x["name"] for x in result["by_size"] if x["objects"]] == ["128 to 256"]  # 160 pixels


@pytest.mark.parametrize("preset", ["yolo11", "yolo26"])
def test_anchor_free_yolo_counts_candidate_points(run_cli, preset):
    Path("a.txt").write_text(
        "a.jpg 0,0,32,32,0 29,29,35,35,0"
    )  # 16 + 4 + 1 points, and 4 by rescue
    result = run_cli("check a.txt --image-sizes 640 --json --anchors", preset).json
    assert [level["positives"] for level in result["by_level"]] == [20, 4, 1]
    assert (result["missed"], result["rescued"], result["below_top_k"]) == (0, 1, 1)


def test_report_has_no_absolute_paths(run_cli, tmp_path):
    Path("my set").mkdir()
    Path("other dir").mkdir()
    Path("other dir/b.jpg").write_text("not an image")
    names = [tmp_path / "other dir/b.jpg", r"C:\Users\Jo Doe\c.jpg", tmp_path / "my set/x/a.jpg"]
    Path("my set/train.txt").write_text("\n".join(f"{name} 1,1,1,1,0" for name in names))
    command = "check --anchors yolov5 --image-sizes 640 --report out.html"
    assert str(tmp_path) in run_cli(command, "my set").err
    page = Path("out.html").read_text()
    assert not any(part in page for part in (tmp_path.name, "other dir", "Jo Doe"))
    assert all(text in page for text in ("cannot be read: 1, first b.jpg", ">x/a.jpg<", ">c.jpg<"))


def test_encoding_error_names_cli_option(run_cli):
    Path("a.txt").write_bytes("汽车.jpg 0,0,32,32,0".encode("gbk"))
    command = "check a.txt --anchors yolov5 --image-sizes 64 --json"
    assert "--encoding gbk" in run_cli(command).err
    assert run_cli(command, "--encoding", "gbk").json["objects"] == 1


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
def test_memory_exhaustion_exits_with_code_2(run_cli):
    with Path("large.json").open("wb") as file:
        file.truncate(2 << 30)  # a sparse file
    code = (
        "import resource, anchorcore.cli as cli, anchorcore.cli.commands;"
        "resource.setrlimit(resource.RLIMIT_AS, (2 << 30,) * 2);"
        "cli.main(['check', 'large.json', '--anchors', 'yolov5'])"
    )
    result = run_python(["-c", code], ANCHORCORE_ENGINE="array", OPENBLAS_NUM_THREADS="1")
    assert result.returncode == 2
    assert result.stderr.startswith("error: out of memory while reading large.json")
