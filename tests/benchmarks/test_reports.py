"""The tools that compare and publish saved benchmark results."""

import csv

import pytest

from benchmarks import compare
from benchmarks.results import SUITE_NAMES, Result, write_results


def create_result(name, numpy=1.0, torch=1.0, floor=None, **variants):
    return Result(name, numpy, torch, {"slow": 9.0, "fast": 3.0}, floor, variants)


def test_compare_lists_only_times_over_the_tolerance(tmp_path, capsys):
    before, after = tmp_path / "before.json", tmp_path / "after.json"
    write_results(before, {"old": [create_result(name) for name in ("equal", "worse", "removed")]})
    write_results(after, {"new": [create_result("equal", 1.09), create_result("worse", 0.5, 1.2)]})
    assert compare.main([str(before), str(after)]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert lines[2:4] == ["| worse | torch | 1,000 | 1,200 | +20% | +0% |", ""]
    assert lines[-1] == "- removed"
    assert compare.main([str(before), str(after), "--tolerance", "0.25"]) == 0


@pytest.mark.slow
def test_publish_writes_a_row_for_every_suite(tmp_path):
    publish = pytest.importorskip("benchmarks.publish")
    results = {
        suite: [create_result("`iou`, 10", 2.0, floor=2, float64=4)] for suite in SUITE_NAMES
    }
    write_results(tmp_path / "times.json", results)
    publish.main([str(tmp_path / "times.json"), "--docs", str(tmp_path)])
    rows = list(csv.DictReader((tmp_path / "data" / "speed.csv").read_text().splitlines()))
    assert sorted(row.pop("suite") for row in rows) == SUITE_NAMES
    assert rows[0] == {
        "case": "iou, 10",
        "numpy_ms": "2000.0",
        "torch_ms": "1000.0",
        "fastest_peer": "fast",
        "peer_ms": "3000.0",
        "ratio": "1.5",
        "target_ratio": "2",
        "target_met": "False",
        "float64_ms": "4000.0",
    }
    assert (tmp_path / "images" / "speed.png").read_bytes().startswith(b"\x89PNG")


def test_publish_names_a_missing_suite(tmp_path, capsys):
    publish = pytest.importorskip("benchmarks.publish")
    write_results(tmp_path / "times.json", {"overlap": [create_result("iou")]})
    with pytest.raises(SystemExit):
        publish.main([str(tmp_path / "times.json"), "--docs", str(tmp_path)])
    assert "no results of these suites: anchors, " in capsys.readouterr().err
