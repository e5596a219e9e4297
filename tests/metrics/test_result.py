"""Operating points, the confusion matrix and the summary."""

import json
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from anchorcore.metrics import evaluate_detections
from tests.metrics import references
from tests.metrics.datasets import LARGE, A, B, create_labels, generate_pair

pytestmark = pytest.mark.usefixtures("host_engine")
seeds = st.integers(0, 2**32)


@given(seed=seeds)
def test_operating_point_is_the_best_of_all_score_thresholds(seed):
    pair = generate_pair(seed)
    result = evaluate_detections(*pair, protocol="voc12")
    columns = result.class_f1, result.class_score_threshold
    actual = np.column_stack([*columns, result.class_precision, result.class_recall])
    for label in range(3):
        outcomes, object_count = references.list_voc_outcomes(*pair, label)
        points = []
        for threshold in {score for score, _ in outcomes}:
            kept = [is_correct for score, is_correct in outcomes if score >= threshold]
            if hit_count := sum(kept):
                f1 = 2 * hit_count / (len(kept) + object_count)
                points.append((f1, threshold, hit_count / len(kept), hit_count / object_count))
        expected = max(points, default=(0, np.nan, 0, 0) if object_count else [np.nan] * 4)
        np.testing.assert_allclose(actual[label], expected)


def test_confusion_matrix_counts_each_kind_of_error():
    crowd = [300, 300, 400, 400]
    ground_truth = create_labels([A, B, LARGE, crowd], labels=[0, 0, 1, 1], crowd=[0, 0, 0, 1])
    boxes = [A, A, B, LARGE, [310, 310, 330, 330]]
    detections = create_labels(boxes, labels=[1, 0, 1, 1, 1], scores=[0.9, 0.5, 0.8, 0.1, 0.7])
    matrix = evaluate_detections(detections, ground_truth).compute_confusion_matrix()
    assert matrix.tolist() == [[1, 1, 0], [0, 0, 1], [0, 1, 0]]


def test_confusion_matrix_gives_an_object_to_the_higher_score():
    detections = create_labels([A, [0, 0, 20, 15]], labels=[1, 2], scores=[0.5, 0.9])
    result = evaluate_detections(detections, create_labels([A]))
    assert result.compute_confusion_matrix()[0].tolist() == [0, 0, 1, 0]
    assert result.compute_confusion_matrix(iou_threshold=0.8)[0].tolist() == [0, 1, 0, 0]


@given(seed=seeds)
def test_confusion_matrix_agrees_with_the_naive_outcomes(seed):
    pair = generate_pair(seed)
    result = evaluate_detections(*pair, protocol="voc07")
    matrix = result.compute_confusion_matrix(score_threshold=0.5)
    for label in range(3):
        outcomes, object_count = references.list_voc_outcomes(*pair, label)
        kept = [is_correct for score, is_correct in outcomes if score >= 0.5]
        actual = matrix[label, label], matrix[:, label].sum(), matrix[label].sum()
        assert actual == (sum(kept), len(kept), object_count)


def test_confusion_matrix_applies_the_detection_limit():
    detections = create_labels([B, A], scores=[0.9, 0.8])
    result = evaluate_detections(detections, create_labels([A]), max_detections=1)
    assert result.compute_confusion_matrix().tolist() == [[0, 1], [1, 0]]


@pytest.fixture
def result():
    names = {"class_names": ["cat", "dog", "bird"]}
    detections = create_labels([A, B], labels=[0, 1], scores=[0.75, 0.5], **names)
    return evaluate_detections(detections, create_labels([A, LARGE], **names))


def test_summary_shows_stats_and_classes(result):
    lines = [" ".join(line.split()) for line in str(result).splitlines()]
    assert "AP small 1.000 AP medium - AP large 0.000" in lines
    assert "cat 2 1 0.505 1.000 0.500 0.667 0.750" in lines
    assert "dog 0 1 - - - - -" in lines
    assert "bird" not in str(result)


def test_dict_is_strict_json(result):
    document = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert document["ap"] == document["stats"][0] == document["by_class"][0]["ap"] == result.ap
    assert document["stats"][4] is document["by_class"][1]["ap"] is None


def test_result_survives_pickling(result):
    copy = pickle.loads(pickle.dumps(result))
    assert copy.to_dict() == result.to_dict()
    np.testing.assert_array_equal(
        copy.compute_confusion_matrix(), result.compute_confusion_matrix()
    )
