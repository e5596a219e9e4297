"""`Evaluator` equals `evaluate_detections`, however the images arrive."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import anchorcore as ac
from anchorcore.metrics import Evaluator, evaluate_detections
from anchorcore_backends.arrays import transfer
from tests.marks import not_on_jax
from tests.metrics.datasets import A, B, generate_pair, split_images

seeds = st.integers(0, 2**32)


def create_detections(boxes, scores, labels, convert=np.asarray):
    return ac.Detections(*map(convert, (boxes, scores, labels, labels)))


def create_evaluator(pair, *batches, with_ids=True, **settings):
    evaluator = Evaluator(3, **settings)
    for images in batches:
        evaluator.update(**split_images(*pair, images) | ({} if with_ids else {"image_ids": None}))
    return evaluator


def assert_same_scores(actual, expected):
    for name in ("stats", "precision", "recall", "class_f1"):
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name))


@not_on_jax
@pytest.mark.parametrize("protocol", ["coco", "voc12"])
def test_lists_equal_evaluate_detections(backend, protocol):
    pair, evaluator = generate_pair(1), Evaluator(3, protocol=protocol)
    for images in ([3, 0], [4, 1, 2]):
        evaluator.update(**split_images(*pair, images, backend))
    assert_same_scores(evaluator.compute(), evaluate_detections(*pair, protocol=protocol))


def test_padding_is_skipped(backend):
    boxes = backend.floats([[A, B, B, [0, 0, 0, 0], [np.nan] * 4]])
    detections = create_detections(backend.floats([[B, A]]), [[0.9, 0.8]], [[-1, 0]], lambda x: x)
    evaluator = Evaluator(1)
    valid = backend([[True, False, True, True, False]])
    evaluator.update(detections, boxes, backend([[0, 0, -1, 0, 0]]), valid=valid)
    result = evaluator.compute()
    assert (result.ap, result.object_counts[0], result.detection_counts[0]) == (1, 1, 1)


@not_on_jax
def test_device_arrays_take_one_transfer(backend, monkeypatch):
    if backend.library == "strict":
        pytest.skip("array-api-strict has no device memory")
    pair, evaluator, transfers = generate_pair(1), Evaluator(3), []
    arguments = split_images(*pair, range(5), backend)
    arguments["image_ids"] = backend(np.array(arguments["image_ids"]) + 2**60)
    to_numpy = transfer.to_numpy
    monkeypatch.setattr(transfer, "is_host_readable", lambda x: False)
    monkeypatch.setattr(transfer, "to_numpy", lambda x: transfers.append(x) or to_numpy(x))
    evaluator.update(**arguments)
    assert len(transfers) == 1
    assert_same_scores(evaluator.compute(), evaluate_detections(*pair))


def test_packed_transfer_keeps_dtypes_shapes_and_values(monkeypatch):
    torch = pytest.importorskip("torch")
    rows = torch.arange(12.0, requires_grad=True).reshape(3, 4)
    tensors = [rows[:, 1] > 2, rows[:, 1], rows.T.half(), rows.bfloat16(), rows[:0].long()]
    tensors.append(torch.tensor(2**62 + 1))
    expected = transfer.copy_to_host(tensors)
    monkeypatch.setattr(transfer, "is_host_readable", lambda x: False)
    for actual, x in zip(transfer.copy_to_host(tensors), expected, strict=True):
        np.testing.assert_array_equal(actual, x, strict=True)


def test_detection_with_a_negative_index_is_padding():
    evaluator = Evaluator(1)
    evaluator.update(ac.Detections([[B, A]], [[0.9, 0.8]], [[0, 0]], [[-1, 3]]), [[A]], [[0]])
    assert evaluator.compute().ap == 1


def test_update_copies_its_arguments():
    boxes, evaluator = np.array([[A]], np.float64), Evaluator(1)
    evaluator.update(create_detections([[A]], [[0.9]], [[0]]), boxes, [[0]])
    boxes += 100
    assert evaluator.compute().ap == 1


@pytest.mark.parametrize("with_ids", [True, False])
@given(seed=seeds)
def test_result_is_independent_of_the_split(with_ids, seed):
    pair, order = generate_pair(seed), np.random.default_rng(seed).permutation(5)
    first = create_evaluator(pair, order[:1], order[1:3], with_ids=with_ids)
    second = pickle.loads(pickle.dumps(create_evaluator(pair, order[3:], with_ids=with_ids)))
    unsplit = create_evaluator(pair, range(5), with_ids=with_ids)
    assert_same_scores(first.merge(second).compute(), unsplit.compute())


def test_repeated_image_counts_once():
    pair = generate_pair(1)
    merged = create_evaluator(pair, [0, 2, 4, 2]).merge(create_evaluator(pair, [1, 3], [0]))
    result = merged.compute()
    assert_same_scores(result, evaluate_detections(*pair))
    assert (result.image_count, result.repeated_image_count) == (5, 2)


def test_identical_images_without_ids_all_count():
    assert create_evaluator(generate_pair(1), [0, 0], with_ids=False).compute().image_count == 2


def test_merge_leaves_the_other_evaluator_unchanged():
    pair = generate_pair(1)
    other, evaluator = create_evaluator(pair, [0]), Evaluator(3)
    evaluator.merge(other).update(**split_images(*pair, [1]))
    assert (evaluator.compute().image_count, other.compute().image_count) == (2, 1)


def test_reset_removes_all_images():
    evaluator = create_evaluator(generate_pair(1), range(5))
    evaluator.reset()
    result = evaluator.compute()
    assert result.image_count == 0
    assert np.isnan(result.ap)


def test_five_columns_are_rotated_boxes():
    evaluator, box = Evaluator(2, protocol="dota"), [50, 50, 60, 6, 0.8]
    evaluator.update([create_detections([], [], [])], [[]], [[]])
    detections = create_detections([[box, [50, 50, 60, 6, -0.8]]], [[0.9, 0.9]], [[0, 1]])
    evaluator.update(detections, [[box, box]], [[0, 1]])
    assert evaluator.compute().class_ap.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"detections": {"boxes": []}}, TypeError, "detections must be a Detections"),
        ({"detections": create_detections([A], [1], [0])}, ValueError, r"got shape \(1, 4\)"),
        ({"detections": create_detections([[A]], [[np.nan]], [[0]])}, ValueError, "scores must be"),
        ({"detections": create_detections([[A]], [[1]], [[2]])}, ValueError, "detections.labels"),
        ({"boxes": [[A], [A]]}, ValueError, "boxes must have 1 images like detections, got 2"),
        ({"boxes": [[[*A, 0]]]}, ValueError, r"boxes must be a \(B, N, 4\) array.*\(1, 5\)"),
        ({"boxes": [[[0, 0, 9, np.nan]]]}, ValueError, "boxes must be finite"),
        ({"labels": [[2]]}, ValueError, "labels must be integers below num_classes=2, got 2"),
        ({"labels": [[0.5]]}, ValueError, "labels must be integers.*got 0.5"),
        ({"labels": [["cat"]]}, TypeError, "labels must be .* numbers"),
        ({"labels": None}, ValueError, "labels must be a"),
        ({"crowd": [[0, 1]]}, ValueError, "crowd must have one entry per box, got 2 for the 1"),
        ({"areas": [[-1]]}, ValueError, "areas must be finite and not negative, got -1"),
        ({"image_ids": [1, 2]}, ValueError, "image_ids must have 1 entries"),
        ({"image_ids": [1.5]}, TypeError, "image_ids must be integers or strings, got 1.5"),
        ({"image_ids": None}, ValueError, "image_ids must be given for all batches or for none"),
        (
            {"detections": create_detections([[[*A, 0]]], [[1]], [[0]]), "boxes": [[[*A, 0]]]},
            ValueError,
            "boxes must have 4 columns like those of earlier batches, got 5",
        ),
    ],
)
def test_invalid_batch_is_refused_and_not_stored(arguments, error, message):
    detections, evaluator = create_detections([[A]], [[0.9]], [[0]]), Evaluator(2)
    defaults = {"detections": detections, "boxes": [[A]], "labels": [[0]], "image_ids": [1]}
    evaluator.update(**defaults | {"image_ids": [0]})
    with pytest.raises(error, match=message):
        evaluator.update(**defaults | arguments)
    assert evaluator.compute().image_count == 1


@pytest.mark.parametrize(
    "settings", [{"num_classes": 3}, {"protocol": "dota"}, {"max_detections": 300}]
)
def test_merge_names_the_setting_that_differs(settings):
    with pytest.raises(ValueError, match=f"other must have {next(iter(settings))}="):
        Evaluator(2).merge(Evaluator(**{"num_classes": 2} | settings))


def test_indices_as_valid_are_refused():
    detections = create_detections([[A]], [[0.9]], [[0]])
    with pytest.raises(ValueError, match=r"valid must be a mask .* got 2"):
        Evaluator(1).update(detections, [[A, B, A]], [[0, 0, 0]], valid=[[0, 1, 2]])


@pytest.mark.parametrize(("object_scale", "detection_scale"), [(1, 0.01), (0.01, 1)])
def test_mixed_units_are_refused(object_scale, detection_scale):
    evaluator, boxes = Evaluator(1), np.array([[B]])
    detections = create_detections(boxes * detection_scale, [[0.9]], [[0]])
    evaluator.update(detections, boxes * object_scale, [[0]])
    with pytest.raises(ValueError, match="must have the same unit"):
        evaluator.compute()


def test_normalized_objects_and_detections_are_evaluated():
    evaluator, boxes = Evaluator(1), np.array([[B]]) / 100
    evaluator.update(create_detections(boxes, [[0.9]], [[0]]), boxes, [[0]])
    assert evaluator.compute().ap == pytest.approx(1)


def test_confusion_matrix_refuses_a_percentage_as_score_threshold():
    evaluator = Evaluator(1)
    evaluator.update(create_detections([[A]], [[0.9]], [[0]]), [[A]], [[0]])
    with pytest.raises(ValueError, match=r"score_threshold must be at most 1 .* got 25"):
        evaluator.compute().compute_confusion_matrix(score_threshold=25)
