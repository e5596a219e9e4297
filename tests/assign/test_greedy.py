import numpy as np
import pytest
from hypothesis import given

from anchorcore.assign import greedy
from tests import naive, strategies
from tests.marks import not_on_jax


def assign_densely(anchors, boxes, positive=0.5):
    iou = naive.iou(anchors, boxes)
    close = (iou.max(1) >= iou.dtype.type(positive)) & (iou.max(1) > 0)
    index = np.where(close, iou.argmax(1), -1)
    while iou.max() > 0:
        anchor, box = np.unravel_index(iou.argmax(), iou.shape)
        index[anchor], iou[anchor], iou[:, box] = box, 0, 0
    return index


@not_on_jax
@pytest.mark.parametrize("count", [4, 40])
@given(
    anchors=strategies.boxes(40, broken=True),
    boxes=strategies.boxes(2, 7, broken=True),
    positive=strategies.thresholds,
)
def test_equals_the_dense_rule(backend, count, anchors, boxes, positive):
    match = greedy(backend(anchors[:count]), backend(boxes), positive=positive)
    backend.assert_equal(
        match.index, [assign_densely(anchors[:count], item, positive) for item in boxes]
    )
    backend.assert_equal(match.quality, [naive.iou(anchors[:count], item).max(1) for item in boxes])
    is_padding = ~(naive.finite(anchors) & (naive.area(anchors) > 0))
    backend.assert_equal(match.ignored, [is_padding[:count]] * 2)


@pytest.mark.parametrize("count", [1, 30, 90])
@not_on_jax
def test_identical_objects_take_anchors_in_order(backend, count):
    anchors = np.float32([[0, 0, 10, 10 + n] for n in range(count)])
    boxes = np.float32([[0, 0, 10, 10]] * 70)
    index = greedy(backend(anchors), backend(boxes)).index
    backend.assert_equal(index, [*range(min(count, 70)), *[-1] * (count - 70)])


def test_a_displaced_object_displaces_another(backend):
    anchors = [[0.0, 0, 10, 10], [2, 0, 12, 10], [14, 0, 24, 10]]
    boxes = [[7.0, 0, 17, 10], [0.5, 0, 10.5, 10], [0, 0, 10, 10]]
    backend.assert_equal(greedy(backend(anchors), backend(boxes)).index, [2, 1, 0])


@not_on_jax
def test_padding_takes_nothing_and_crowds_replace_only_negatives(backend):
    anchors = backend([[0.0, 0, 10, 10], [6, 0, 16, 10], [20, 0, 30, 10]])
    boxes = backend([[[0.0, 0, 10, 10], [20, 0, 30, 10]]] * 2)
    crowds = backend([[[0.0, 0, 0, 0]], [[0, 0, 16, 10]]])
    match = greedy(anchors, boxes, valid=backend([[True, False], [True, True]]), ignore=crowds)
    backend.assert_equal(match.index, [[0, -1, -1], [0, -1, 1]])
    backend.assert_equal(match.ignored, [[False] * 3, [False, True, False]])


@pytest.mark.parametrize(("images", "n", "g"), [(2, 3, 0), (2, 0, 3), (2, 0, 0), (0, 3, 2)])
@not_on_jax
def test_empty_input_matches_nothing(backend, images, n, g):
    match = greedy(backend.floats(np.ones((n, 4))), backend.floats(np.ones((images, g, 4))))
    backend.assert_equal(match.index, np.full((images, n), -1))
