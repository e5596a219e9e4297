import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import anchorcore as ac
from tests.marks import only_on

pyplot = pytest.importorskip("matplotlib.pyplot")
EXAMPLES = Path(__file__).parents[2] / "examples"


def run_without_torch(script, output_directory):
    code = (
        f"import runpy, sys; sys.path = {[str(EXAMPLES), *sys.path]!r};"
        f"runpy.run_path({str(EXAMPLES / script)!r}, run_name='__main__');"
        "assert 'torch' not in sys.modules"
    )
    return subprocess.check_output([sys.executable, "-c", code, output_directory], text=True)


@only_on("numpy", "torch", "cuda", "cupy")
def test_quickstart_results_match_numpy(backend):
    quickstart = runpy.run_path(str(EXAMPLES / "quickstart.py"))
    match, targets, boxes, detections = quickstart["detect_objects"](backend)
    with ac.engine("array"):
        expected_match, expected_targets, expected_boxes, expected = quickstart["detect_objects"]()
    backend.assert_equal(match.index, expected_match.index)
    backend.assert_close(targets.boxes, expected_targets.boxes)
    backend.assert_close(boxes, expected_boxes, atol=1e-3)
    backend.assert_equal(detections.index, expected.index)
    backend.assert_close(detections.scores, expected.scores)
    assert sorted(expected.labels) == [0, 1, 2]
    assert np.all(ac.aligned_iou(expected.boxes, quickstart["OBJECTS"][expected.labels]) > 0.9)


@pytest.mark.slow
def test_quickstart_saves_its_image_without_torch(tmp_path):
    assert "saucer" in run_without_torch("quickstart.py", tmp_path / "new")
    assert pyplot.imread(tmp_path / "new" / "quickstart.png").std() > 0.1


@pytest.mark.slow
def test_examples_generate_every_image_of_the_manual(tmp_path):
    pytest.importorskip("msgspec")
    for script in "tutorial_pictures", "yolo_anchors", "rotated", "choosing_anchors", "evaluation":
        run_without_torch(f"{script}.py", tmp_path)
    image_names = {path.name for path in (EXAMPLES.parent / "docs" / "images").iterdir()}
    assert {path.name for path in tmp_path.iterdir()} == image_names - {"speed.png"}
