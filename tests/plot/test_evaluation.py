"""The precision-recall curves and the confusion matrix."""

import numpy as np
import pytest

import anchorcore as ac
from tests.metrics.datasets import A, B, create_labels, generate_pair

pyplot = pytest.importorskip("matplotlib.pyplot")


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


@pytest.fixture(scope="module")
def result():
    return ac.metrics.evaluate_detections(*generate_pair(1))


def get_texts(artists):
    return [artist.get_text() for artist in artists]


def test_curves_are_those_of_the_selected_classes_and_threshold(result):
    ax = ac.plot.draw_precision_recall(result, classes=["class 2", 0], iou_threshold=0.75)
    precision = result.precision[5, :, :, 0, -1]
    expected = [precision.mean(axis=1), precision[:, 2], precision[:, 0]]
    np.testing.assert_allclose([line.get_ydata() for line in ax.lines], expected)
    assert get_texts(ax.get_legend().get_texts())[0] == f"all classes  {result.stats[2]:.3f}"


def test_matrix_sums_the_classes_that_are_not_selected(result):
    ax, matrix = (
        ac.plot.draw_confusion_matrix(result, classes=[1]),
        result.compute_confusion_matrix(),
    )
    groups = [[1], [0, 2], [3]]
    expected = [matrix[np.ix_(rows, columns)].sum() for rows in groups for columns in groups]
    assert get_texts(ax.get_yticklabels()) == ["class 1", "other classes", "background"]
    assert get_texts(ax.texts) == [str(count) for count in expected if count]


def test_class_names_are_drawn_as_text():
    fields = {"labels": [0, 1], "class_names": ["$a_{1$", "_hidden"]}
    detections = create_labels([A, B], scores=[0.9, 0.8], **fields)
    result = ac.metrics.evaluate_detections(detections, create_labels([A, B], **fields))
    _, (left, right) = pyplot.subplots(1, 2)
    ac.plot.draw_precision_recall(result, ax=left)
    ac.plot.draw_confusion_matrix(result, ax=right).figure.canvas.draw()  # invalid math raises
    assert get_texts(left.get_legend().get_texts())[1:] == ["$a_{1$  1.000", "_hidden  1.000"]


def test_result_without_objects_has_no_curves():
    result = ac.metrics.Evaluator(2).compute()
    assert not ac.plot.draw_precision_recall(result).lines
    assert get_texts(ac.plot.draw_confusion_matrix(result).get_xticklabels()) == ["background"]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"classes": ["cat"]}, ValueError, "classes must be class names or indices, got 'cat'"),
        ({"classes": "class 1"}, TypeError, "classes must be a list"),
        ({"iou_threshold": 0.3}, ValueError, "iou_threshold must be one of 0.5, 0.55.*got 0.3"),
        ({"result": {}}, TypeError, "result must be an EvaluationResult, got a dict"),
    ],
)
def test_invalid_argument_is_named(result, arguments, error, message):
    with pytest.raises(error, match=message):
        ac.plot.draw_precision_recall(**{"result": result} | arguments)
