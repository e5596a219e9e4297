"""Each protocol equals its reference."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import anchorcore as ac
from anchorcore.metrics import evaluate_detections
from tests.metrics import references
from tests.metrics.datasets import create_labels, create_rotated_labels, generate_pair

pytestmark = pytest.mark.usefixtures("host_engine")
seeds = st.integers(0, 2**32)


def assert_equals_reference(result, expected, names=("stats", "precision", "recall")):
    for name in names:
        np.testing.assert_allclose(getattr(result, name), expected[name], 0, 1e-12, strict=True)


@given(seed=seeds)
def test_coco_equals_pycocotools(seed):
    pair = generate_pair(seed)
    expected = references.run_pycocotools(*references.create_coco_documents(*pair))
    assert_equals_reference(evaluate_detections(*pair), expected)


@pytest.mark.parametrize(
    ("thresholds", "limit"),
    [([0.0, 0.3, 1.0], 3), ([0.75, 0.25, 0.5], 12), (np.linspace(0.05, 1, 35), 1000)],
)
def test_coco_equals_pycocotools_at_other_settings(thresholds, limit):
    pair = generate_pair(2, image_count=2)
    expected = references.run_pycocotools(
        *references.create_coco_documents(*pair),
        iouThrs=np.array(thresholds),
        maxDets=[1, min(10, limit), limit],
    )
    result = evaluate_detections(*pair, iou_thresholds=thresholds, max_detections=limit)
    assert_equals_reference(result, expected, ("precision", "recall"))


@pytest.mark.parametrize("seed", range(4))
def test_coco_equals_pycocotools_on_files_with_decimals(seed, tmp_path):
    """With sides such as 0.3, rounding decides the overlaps that equal a threshold."""
    results, annotations = references.create_coco_documents(*generate_pair(seed, step=7.3), 1)
    for index, row in enumerate(results):
        row["score"] += index * 1e-12  # equal in float32
    for name, document in {"results.json": results, "truth.json": annotations}.items():
        (tmp_path / name).write_text(json.dumps(document))
    ground_truth = ac.read_labels(tmp_path / "truth.json")
    detections = ac.read_detections(tmp_path / "results.json", ground_truth=ground_truth)
    expected = references.run_pycocotools(results, annotations)
    assert_equals_reference(evaluate_detections(detections, ground_truth), expected)


@pytest.mark.parametrize("name", ["coco_val2014_100", "coco_val2017_80", "voc2012_100"])
def test_coco_equals_recorded_values_on_real_data(name, data):
    directory = data / "map" / name
    expected = json.loads((directory / "expected.json").read_text())
    ground_truth = ac.read_labels(directory / "gt.json")
    detections = ac.read_detections(directory / "detections.json", ground_truth=ground_truth)
    result = evaluate_detections(detections, ground_truth)
    np.testing.assert_allclose(result.stats, list(expected["stats"].values()), 0, 1e-12)
    class_ap = dict(zip(ground_truth.category_ids.tolist(), result.class_ap, strict=True))
    for category_id, ap in expected["ap_per_category_id"].items():
        assert class_ap[int(category_id)] == pytest.approx(ap, abs=1e-12)


@pytest.mark.parametrize("protocol", ["voc07", "voc12", "dota"])
@given(seed=seeds)
def test_voc_and_dota_equal_naive_rules(protocol, seed):
    pair = generate_pair(seed)
    result = evaluate_detections(*pair, protocol=protocol, iou_thresholds=[0.5, 0.75])
    expected = [
        [references.compute_voc_ap(*pair, label, protocol, threshold) for label in range(3)]
        for threshold in (0.5, 0.75)
    ]
    np.testing.assert_allclose(result.threshold_ap, expected, 0, 1e-12)


@pytest.mark.parametrize("seed", range(3))
def test_rotated_dota_equals_naive_rules_on_polygons(seed):
    rng = np.random.default_rng(seed)
    boxes = rng.uniform([0, 0, 20, 5, -3], [80, 80, 60, 20, 3], (40, 5))
    labels, source = rng.integers(0, 2, 40), rng.integers(0, 40, 90)
    ground_truth = create_rotated_labels(boxes, labels=labels, difficult=rng.random(40) < 0.2)
    noisy = boxes[source] + rng.normal(0, [2, 2, 2, 1, 0.15], (90, 5))
    detections = create_rotated_labels(noisy, labels=labels[source], scores=rng.random(90))
    result = evaluate_detections(detections, ground_truth, protocol="dota")
    expected = [references.compute_voc_ap(detections, ground_truth, x, "dota") for x in range(2)]
    assert result.rotated
    assert 0.1 < result.ap < 0.9
    np.testing.assert_allclose(result.class_ap, expected, 0, 1e-12)


def test_rotated_coco_equals_upright_coco_after_rotating_the_images():
    rng, turn = np.random.default_rng(0), np.array([[0.6, 0.8], [-0.8, 0.6]])
    upright, rotated = [], []
    for data in generate_pair(3):
        boxes = data.boxes + rng.uniform(-1, 1, data.boxes.shape)
        fields = {
            name: getattr(data, name) for name in ("labels", "image_index", "scores", "crowd")
        }
        quads = boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]] @ turn
        upright.append(create_labels(boxes, image_count=5, **fields))
        rotated.append(create_labels(boxes * 0, image_count=5, quads=quads, **fields))
    expected = vars(evaluate_detections(*upright))
    assert_equals_reference(evaluate_detections(*rotated), expected)


def test_dense_image_equals_pycocotools():
    rng = np.random.default_rng(0)
    corners = rng.integers(0, 150, (200, 2))
    boxes = np.hstack([corners, corners + rng.integers(20, 40, (200, 2))])
    noisy = boxes + rng.integers(-3, 4, boxes.shape)
    pair = create_labels(noisy, scores=rng.random(200)), create_labels(boxes)
    expected = references.run_pycocotools(
        *references.create_coco_documents(*pair), iouThrs=np.array([0.5]), maxDets=[1, 10, 200]
    )
    result = evaluate_detections(*pair, iou_thresholds=0.5, max_detections=200)
    assert_equals_reference(result, expected, ("precision", "recall"))
