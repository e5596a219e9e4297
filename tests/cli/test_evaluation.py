"""``anchorcore eval``."""

import json
from pathlib import Path

import pytest

import anchorcore as ac
from tests.cli.test_commands import MARKUP_NAMES, Page
from tests.metrics import references
from tests.metrics.datasets import generate_pair


@pytest.fixture
def run_eval(run_cli):
    """Run the command on truth.json and results.json, whose class names look like markup."""
    results, annotations = references.create_coco_documents(*generate_pair(1, class_count=4))
    for category, name in zip(annotations["categories"], MARKUP_NAMES, strict=True):
        category["name"] = name
    Path("truth.json").write_text(json.dumps(annotations))
    Path("results.json").write_text(json.dumps(results))
    return lambda options="": run_cli(f"eval truth.json results.json {options}")


def evaluate_files(**settings):
    ground_truth = ac.read_labels("truth.json")
    detections = ac.read_detections("results.json", ground_truth=ground_truth)
    return ac.metrics.evaluate_detections(detections, ground_truth, **settings)


def write_files(contents):
    for name, text in contents.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)


def test_json_equals_pycocotools(run_eval):
    documents = (json.loads(Path(name).read_text()) for name in ("results.json", "truth.json"))
    expected = references.run_pycocotools(*documents)["stats"]
    document = run_eval("--json").json
    assert document["stats"] == pytest.approx(expected, abs=1e-12)
    assert document["ap"] == document["stats"][0]
    assert [row["name"] for row in document["by_class"]] == MARKUP_NAMES


@pytest.mark.slow
def test_options_reach_the_evaluation(run_eval):
    outcome = run_eval("--protocol voc12 --iou-thresholds 0.3,0.6 --max-detections 2 --json")
    expected = evaluate_files(protocol="voc12", iou_thresholds=[0.3, 0.6], max_detections=2)
    assert outcome.json["ap"] == expected.ap
    assert "note: Detections excluded by max_detections=2" in outcome.err


def test_tables_show_names_as_text(run_eval):
    outcome = run_eval()
    assert f"AP50 {evaluate_files().stats[1]:.3f}" in " ".join(outcome.out.split())
    assert MARKUP_NAMES[0] in outcome.out
    assert "\x1b" not in outcome.out
    assert max(map(len, outcome.out.splitlines())) <= 80


def test_report_is_self_contained_and_shows_names_as_text(run_eval):
    assert run_eval("--report page.html").code == 0
    page = Page("page.html")
    tags = [tag for tag, _ in page.tags]
    assert (tags.count("polyline"), tags.count("svg"), tags.count("script")) == (5, 2, 0)
    assert not any({"href", "src"} & set(attributes) for _, attributes in page.tags)
    assert f"AP {evaluate_files().ap:.3f}" in page.text
    assert all(name in page.text for name in MARKUP_NAMES[:3])
    assert str(Path.cwd()) not in page.text


def test_empty_results_give_zero_and_a_report(run_eval):
    Path("results.json").write_text("[]")
    assert run_eval("--json --report page.html").json["ap"] == 0


def test_category_ids_map_the_results(run_eval):
    expected, results = evaluate_files().ap, json.loads(Path("results.json").read_text())
    ids = {1: 0, 2: 1, 3: 2, 4: 7}
    rows = [row | {"category_id": ids[row["category_id"]]} for row in results]
    Path("results.json").write_text(json.dumps(rows))
    assert "--category-ids" in run_eval().err
    assert run_eval("--category-ids 0-2,7 --json").json["ap"] == expected


def test_confidence_column_applies_to_the_detections(run_cli):
    write_files({"labels/a.txt": "0 0.5 0.5 0.2 0.2", "found/a.txt": "0 0.9 0.5 0.5 0.2 0.2"})
    assert run_cli("eval labels found --image-sizes 100 --confidence second --json").json["ap"] == 1


@pytest.mark.parametrize(("option", "expected"), [("", 0), ("--upright", 1)])
def test_dota_files_are_rotated_unless_upright(run_cli, option, expected):
    write_files(
        {
            "labelTxt/P1.txt": "0 5 5 0 50 45 45 50 ship 0",
            "found/Task1_ship.txt": "P1 0.9 45 0 50 5 5 50 0 45",
        }
    )
    assert run_cli(f"eval labelTxt found --protocol dota --json {option}").json["ap"] == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--report results.json", "--report must name an .html file"),
        ("--iou-thresholds 50", "--iou-thresholds must be from 0 to 1, got 50"),
        ("--category-ids 1,x", "expected at most 100,000 ids"),
        ("--category-ids 0-99999999999", "expected at most 100,000 ids"),
        ("--protocol lvis", "lvis"),
    ],
)
def test_invalid_option_exits_with_2(run_eval, options, message):
    outcome = run_eval(options)
    assert (outcome.code, outcome.out) == (2, "")
    assert message in outcome.err


def test_labels_without_objects_exit_with_2(run_eval):
    annotations = json.loads(Path("truth.json").read_text())
    Path("truth.json").write_text(json.dumps(annotations | {"annotations": []}))
    outcome = run_eval()
    assert (outcome.code, outcome.out) == (2, "")
    assert "truth.json has no objects" in outcome.err
