import pickle

import numpy as np
import pytest

import anchorcore as ac
from anchorcore.files import InputError
from tests.marks import not_on_jax

FIELDS = {
    "boxes": [[10, 10, 30, 20], [0, 0, 100, 50], [50, 0, 200, 100], [20, 40, 10, 60]],
    "labels": [2, 0, 1, 0],
    "image_index": [2, 0, 0, 0],
    "image_sizes": [[100, 200], [0, 0], [50, 40]],
    "crowd": [False, False, True, False],
}


def test_optional_fields_have_defaults():
    data = ac.Labels(**FIELDS)
    assert data.boxes.dtype == np.float32
    assert data.class_names == data.image_names == ("0", "1", "2")
    assert data.category_ids.tolist() == [0, 1, 2]
    assert data.difficult.tolist() == [False] * 4
    assert (data.scores, data.quads, data.image_paths) == (None, None, (None,) * 3)


@pytest.mark.parametrize(
    "change",
    [
        {"boxes": [[0, 0, 1]]},
        {"labels": [0]},
        {"labels": [0, 0, 0, -1]},
        {"labels": [0, 0, 0, 10**12]},
        {"image_index": [0, 0, 0, 3]},
        {"labels": [0, 0, 0, 0.5]},
        {"image_ids": [1]},
        {"image_names": ["a"]},
        {"category_ids": [1]},
        {"quads": np.zeros((4, 8))},
    ],
)
def test_error_names_inconsistent_field(change):
    with pytest.raises(ValueError, match=f"^{next(iter(change))} must"):
        ac.Labels(**FIELDS | change)


def test_box_wh_follows_resize_mode():
    data = ac.Labels(**FIELDS)
    assert data.box_wh(400).tolist() == [[160, 80], [200, 100], [0, 40]]
    assert data.box_wh(400, resize="stretch").tolist() == [[200, 80], [200, 200], [0, 80]]
    assert data.box_wh((100, 400)).tolist() == [[40, 20], [100, 50], [0, 20]]
    assert data.box_wh(None).tolist() == [[20, 10], [100, 50], [0, 20]]


def test_resized_matches_letterbox():
    data = ac.Labels(**FIELDS | {"image_sizes": [[1127, 2000], [0, 0], [333, 100]]})
    for box, image, resized in zip(
        data.boxes, data.image_index, data.resized(640).boxes, strict=True
    ):
        letterbox = ac.Letterbox(image_size=data.image_sizes[image], input_size=640)
        np.testing.assert_allclose(resized, letterbox.to_input(box), rtol=1e-6)


def test_resized_rejects_unknown_size():
    data = ac.Labels(**FIELDS | {"image_index": [0, 0, 0, 1]})
    with pytest.raises(InputError, match="1 of 3 images is unknown, first '1'") as error:
        data.box_wh(640)
    assert error.value.option == "image_sizes"


@not_on_jax
def test_batches_are_valid_assigner_input(backend):
    first, last = ac.Labels(**FIELDS).batches(2, like=backend.floats([0]))
    backend.assert_equal(first.object_index, [[1, 3], [-1, -1]])
    backend.assert_equal(first.labels, [[0, 0], [-1, -1]])
    backend.assert_equal(first.ignore, [[[50, 0, 200, 100]], [[0, 0, 0, 0]]])
    backend.assert_equal(last.image_index, [2])
    assert backend.numpy(last.ignore).shape == (1, 0, 4)
    anchors = backend.floats([[0, 0, 90, 50], [150, 50, 190, 90]])
    match = ac.assign.max_iou(anchors, first.boxes, valid=first.valid, ignore=first.ignore)
    backend.assert_equal(match.index, [[0, -1], [-1, -1]])
    backend.assert_equal(match.ignored, [[False, True], [False, False]])


def test_select_renumbers_images():
    data = ac.Labels(**FIELDS, scores=[0.5, 0.25, 1, 0], image_names="abc")
    subset = data.select([2, 1, 0, 2])
    assert subset.boxes.tolist() == [FIELDS["boxes"][row] for row in (0, 1, 2, 3, 0)]
    assert (subset.image_index.tolist(), subset.image_names) == ([0, 2, 2, 2, 3], tuple("cbac"))
    assert subset.image_sizes.tolist() == [[50, 40], [0, 0], [100, 200], [50, 40]]
    assert subset.scores.tolist() == [0.5, 0.25, 1, 0, 0.5]
    assert subset.crowd.tolist() == [False, False, True, False, False]
    for images in ([True, False, False], range(1)):
        assert data.select(images).labels.tolist() == [0, 1, 0]
    for images in ([1], []):
        subset = data.select(images)
        assert (subset.num_images, len(subset.boxes)) == (len(images), 0)
        assert subset.class_names == data.class_names


@pytest.mark.parametrize("method", ["select", "batch"])
@pytest.mark.parametrize("images", [[3], [-1], [0.5], ["a"], [True], [[0]], 0])
def test_rejects_invalid_image_indices(method, images):
    with pytest.raises((TypeError, ValueError), match=r"^images must"):
        getattr(ac.Labels(**FIELDS), method)(images)


def test_batch_accepts_mask():
    assert ac.Labels(**FIELDS).batch([False, False, True]).image_index.tolist() == [2]


def test_empty_dataset_gives_empty_batch():
    data = ac.Labels(boxes=[], labels=[], image_index=[], image_sizes=[[5, 5]])
    assert data.box_wh(64).shape == (0, 2)
    assert next(data.batches(4, input_size=64)).boxes.shape == (1, 0, 4)


def test_rotated_batch_fits_quads():
    quad = [[2, 4], [8, 4], [8, 6], [2, 6]]
    fields = {"boxes": [[2, 4, 8, 6]], "labels": [0], "image_index": [0], "image_sizes": [[10, 20]]}
    (batch,) = ac.Labels(**fields, quads=[quad]).batches(1, input_size=40, rotated=True)
    np.testing.assert_allclose(batch.boxes, [[[10, 20, 12, 4, 0]]], atol=1e-5)
    with pytest.raises(InputError, match="not oriented"):
        ac.Labels(**fields).batch([0], rotated=True)


def test_shortest_edge_limits_both_sides():
    data = ac.Labels(**FIELDS | {"image_sizes": [[100, 200], [640, 480], [50, 40]]})
    resized = data.resized((800, 1333), resize="shortest_edge")
    assert resized.image_sizes.tolist() == [[666, 1333], [1066, 800], [1000, 800]]
    assert resized.boxes[:2].tolist() == [[200, 200, 600, 400], [0, 0, 666.5, 333]]


def test_resized_scales_areas():
    data = ac.Labels(**FIELDS, areas=[1, 2, 3, 4])
    assert data.resized(400).areas.tolist() == [64, 8, 12, 16]
    assert data.resized(400, resize="stretch").areas.tolist() == [80, 16, 24, 32]


def test_edited_boxes_override_exact_boxes():
    data = ac.Labels(**FIELDS | {"boxes": np.full((4, 4), 0.1)}, scores=[0.1] * 4)
    data.boxes[0], data.scores[0] = [1, 2, 4, 8], 0.5
    assert data.exact_boxes[:2].tolist() == [[1, 2, 3, 6], [0.1, 0.1, 0, 0]]
    assert data.exact_scores[:2].tolist() == [0.5, 0.1]


def test_pickle_without_new_fields_gets_defaults():
    data = ac.Labels(**FIELDS)
    for name in ("image_ids", "areas", "splits", "_exact_boxes", "_exact_scores"):
        del vars(data)[name]
    restored = pickle.loads(pickle.dumps(data)).select([2])
    assert (restored.image_ids, restored.areas.tolist()) == ((2,), [200])


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, True),
        ({"image_ids": (), "class_names": ()}, True),
        ({"image_ids": [8, 7, 9]}, False),
        ({"class_names": "bac"}, False),
        ({"image_ids": (), "image_sizes": [[9, 9]] * 4}, False),
    ],
)
def test_has_same_numbering_compares_ids_and_names(changes, expected):
    fields = FIELDS | {"image_ids": [7, 8, 9], "class_names": "abc"}
    assert ac.Labels(**fields).has_same_numbering(ac.Labels(**fields | changes)) is expected


def test_rejects_torchvision_boxes_in_another_format():
    tv_tensors = pytest.importorskip("torchvision.tv_tensors")
    boxes = tv_tensors.BoundingBoxes(FIELDS["boxes"], format="XYWH", canvas_size=(100, 200))
    with pytest.raises(ValueError, match="XYWH"):
        ac.Labels(**FIELDS | {"boxes": boxes})
