"""Cases worked by hand, among them those that other evaluators get wrong."""

import json

import numpy as np
import pytest

import anchorcore as ac
from anchorcore.metrics import evaluate_detections
from tests.metrics.datasets import LARGE, A, B, create_labels, create_rotated_labels

pytestmark = pytest.mark.usefixtures("host_engine")
all_protocols = pytest.mark.parametrize("protocol", ["coco", "voc07", "voc12", "dota"])


def write_coco_files(directory, annotations, results):
    """Write two images and two categories, with `annotations` and `results` in the second."""
    defaults = {"image_id": 9, "category_id": 5}
    images = [{"id": image_id, "width": 300, "height": 300} for image_id in (4, 9)]
    document = {
        "images": images,
        "categories": [{"id": 2, "name": "cat"}, {"id": 5, "name": "dog"}],
        "annotations": [defaults | row for row in annotations],
    }
    (directory / "truth.json").write_text(json.dumps(document))
    (directory / "results.json").write_text(json.dumps([defaults | row for row in results]))
    return directory / "results.json", ac.read_labels(directory / "truth.json")


def test_annotation_id_zero_is_matched(tmp_path):
    boxes = [0, 0, 20, 20], [50, 50, 20, 20]
    path, ground_truth = write_coco_files(
        tmp_path,
        [{"id": index, "bbox": box} for index, box in enumerate(boxes)],
        [{"bbox": box, "score": 0.9} for box in boxes],
    )
    detections = ac.read_detections(path, ground_truth=ground_truth)
    assert evaluate_detections(detections, ground_truth).ap == 1


@pytest.mark.parametrize(
    ("settings", "expected_ap", "expected_truncated"),
    [
        ({"max_detections": 300}, 1, 0),
        ({"max_detections": 10**30}, 1, 0),
        ({}, 67 / 101, 50),
        ({"protocol": "dota"}, 1, 0),
        ({"protocol": "voc12", "max_detections": 30}, 0.2, 120),
    ],
)
def test_detection_limit_is_applied_and_reported(settings, expected_ap, expected_truncated):
    boxes = np.array(A) + np.arange(150)[:, None] * 30
    detections = create_labels(boxes, scores=np.linspace(0.9, 0.1, 150))
    result = evaluate_detections(detections, create_labels(boxes), **settings)
    assert result.ap == result.stats[0] == pytest.approx(expected_ap)
    assert result.truncated_count == expected_truncated
    assert ("excluded by max_detections" in str(result)) == bool(expected_truncated)


def test_image_without_detections_lowers_recall():
    ground_truth = create_labels([A, A], image_index=[0, 1], image_count=2)
    detections = create_labels([A], scores=[0.9], image_count=2)
    assert evaluate_detections(detections, ground_truth).ap == pytest.approx(51 / 101)


def test_image_without_objects_lowers_precision():
    detections = create_labels([A, A], scores=[0.8, 0.9], image_index=[0, 1], image_count=2)
    assert evaluate_detections(detections, create_labels([A], image_count=2)).ap == 0.5


@all_protocols
def test_class_without_objects_is_nan_and_not_averaged(protocol):
    detections = create_labels([A, B], labels=[0, 1], scores=[0.9, 0.8])
    result = evaluate_detections(detections, create_labels([A]), protocol=protocol)
    assert result.ap == 1
    np.testing.assert_array_equal(result.class_ap, [1, np.nan])


def test_size_range_without_objects_is_nan():
    detections = create_labels([A, LARGE], scores=[0.9, 0.8])
    result = evaluate_detections(detections, create_labels([A, LARGE]))
    np.testing.assert_array_equal(result.stats[3:6], [1, np.nan, 1])


def test_annotated_area_decides_the_size_range():
    ground_truth = create_labels([LARGE], areas=[2000])
    result = evaluate_detections(create_labels([LARGE], scores=[0.9]), ground_truth)
    np.testing.assert_array_equal(result.stats[3:6], [np.nan, 1, np.nan])


@all_protocols
def test_perfect_detections_give_exactly_one(protocol):
    detections = create_labels([A, B], scores=[0.9, 0.8])
    assert evaluate_detections(detections, create_labels([A, B]), protocol=protocol).ap == 1


@all_protocols
def test_no_detections_give_zero(protocol):
    result = evaluate_detections(create_labels([]), create_labels([A]), protocol=protocol)
    assert (result.ap, result.class_f1[0]) == (0, 0)


@all_protocols
@pytest.mark.parametrize("image_count", [0, 1])
def test_no_objects_give_nan(protocol, image_count):
    empty = create_labels([], image_count=image_count)
    result = evaluate_detections(empty, empty, protocol=protocol)
    assert np.isnan([result.ap, *result.stats]).all()
    assert result.compute_confusion_matrix().tolist() == [[0]]


@pytest.mark.parametrize(
    ("protocol", "expected"), [("voc07", 1), ("voc12", 1), ("dota", 1), ("coco", 51 / 101)]
)
def test_difficult_object_is_ignored_except_by_coco(protocol, expected):
    ground_truth = create_labels([A, B], difficult=[False, True])
    result = evaluate_detections(create_labels([A], scores=[0.9]), ground_truth, protocol=protocol)
    assert result.ap == pytest.approx(expected)


def test_voc_does_not_add_one_to_sides():
    detections = create_labels([[0, 0, 20, 9.5]], scores=[0.9])  # IoU 0.475, or 0.5 with +1
    assert evaluate_detections(detections, create_labels([A]), protocol="voc12").ap == 0


@pytest.mark.parametrize(("protocol", "expected"), [("voc07", 1), ("voc12", 1), ("dota", 0)])
def test_only_dota_rejects_an_iou_equal_to_the_threshold(protocol, expected):
    detections = create_labels([[0, 0, 20, 10]], scores=[0.9])
    assert evaluate_detections(detections, create_labels([A]), protocol=protocol).ap == expected


@pytest.mark.parametrize(
    ("image_ids", "expected"), [([1, 2], 1), ([10, 2], 0.5), (["b", "a"], 0.5), (["a", 7], 0.5)]
)
def test_tied_scores_are_ordered_by_image_id(image_ids, expected):
    shared = {"image_count": 2, "image_ids": image_ids}
    detections = create_labels([A, A], scores=[0.5, 0.5], image_index=[0, 1], **shared)
    assert evaluate_detections(detections, create_labels([A], **shared)).ap == expected


def test_inverted_detection_is_a_false_positive():
    detections = create_labels([[20, 0, 0, 20], A], scores=[0.9, 0.8])
    assert evaluate_detections(detections, create_labels([A])).ap == 0.5


@pytest.mark.parametrize(("rotated", "expected"), [(None, 0), (True, 0), (False, 1)])
def test_quads_select_rotated_overlap(rotated, expected):
    ground_truth = create_rotated_labels([[50, 50, 60, 6, np.pi / 4]])
    detections = create_rotated_labels([[50, 50, 60, 6, -np.pi / 4]], scores=[0.9])
    assert evaluate_detections(detections, ground_truth, rotated=rotated).ap == expected


def test_results_file_read_as_labels_is_refused(tmp_path):
    rows = [{"bbox": [0, 0, 20, 20], "score": 0.9, "image_id": image_id} for image_id in (4, 9)]
    path, ground_truth = write_coco_files(tmp_path, rows, rows)
    with pytest.raises(ValueError, match=r"classes differently.*read_detections"):
        evaluate_detections(ac.read_labels(path), ground_truth)


def test_unnamed_classes_with_other_category_ids_are_refused():
    ground_truth = create_labels([A, B], labels=[0, 1], sources=["labels"])
    detections = create_labels([B], scores=[0.9], category_ids=[1], sources=["results.json"])
    with pytest.raises(ValueError, match="classes differently"):
        evaluate_detections(detections, ground_truth)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"protocol": "lvis"}, ValueError, "protocol must be one of 'coco'.*got 'lvis'"),
        ({"max_detections": 0}, ValueError, "max_detections must be at least 1, got 0"),
        ({"iou_thresholds": [50]}, ValueError, "iou_thresholds must be from 0 to 1, got 50"),
        ({"iou_thresholds": []}, ValueError, "iou_thresholds must have from 1 to 1001 values"),
        ({"iou_thresholds": "0.5"}, TypeError, "iou_thresholds must be a number, got '0.5'"),
        ({"rotated": True}, ValueError, "rotated=True requires ground_truth.quads"),
        ({"detections": "results.json"}, TypeError, "detections must be a Labels, got a str"),
        ({"detections": create_labels([A])}, ValueError, "detections must have scores"),
        ({"detections": create_labels([A], scores=[np.nan])}, ValueError, "scores must be finite"),
        ({"ground_truth": create_labels([[0, 0, 1, np.inf]])}, ValueError, "boxes must be finite"),
        ({"ground_truth": create_labels([A], image_count=2)}, ValueError, "images or classes"),
    ],
)
def test_invalid_argument_is_named(arguments, error, message):
    defaults = {"detections": create_labels([A], scores=[0.9]), "ground_truth": create_labels([A])}
    with pytest.raises(error, match=message):
        evaluate_detections(**(defaults | arguments))


def test_progress_counts_up_to_the_total():
    calls, pair = [], (create_labels([A], scores=[0.9]), create_labels([A]))
    thresholds = np.linspace(0.1, 0.9, 20)
    evaluate_detections(*pair, iou_thresholds=thresholds, progress=lambda *x: calls.append(x))
    assert len(calls) > 2
    assert calls == [(step + 1, len(calls)) for step in range(len(calls))]
