import pickle

import numpy as np
import pytest

import anchorcore as ac

UNSORTED = [
    [27, 183], [87, 31], [51, 62], [139, 95], [53, 50], [60, 54.5], [87, 55], [161, 41], [49.5, 44]
]  # fmt: skip


@pytest.mark.parametrize("strides", [(8, 16, 32), (32, 16, 8), (16, 32, 8)])
def test_levels_follow_area_in_pixels_not_in_cells(strides):
    anchors = ac.yolo.AnchorSet([[40, 40], [20, 20], [30, 30]], strides=strides)
    sides = {stride: wh[0, 0] for stride, wh in zip(strides, anchors.in_pixels, strict=True)}
    assert sides == {8: 20, 16: 30, 32: 40}


def test_explicit_masks_are_obeyed():
    masks = ((6, 7, 8), (3, 4, 5), (0, 1, 2))
    anchors = ac.yolo.AnchorSet(UNSORTED, strides=[32, 16, 8], masks=np.array(masks))
    assert anchors.masks == masks
    assert anchors.in_pixels[0].prod(1).tolist() == [4785, 6601, 2178]
    assert ac.yolo.AnchorSet(UNSORTED, strides=[32, 16, 8]).masks[0] == (0, 7, 3)


def test_grouped_anchors_keep_their_levels(backend, reference):
    ref = reference("anchors")
    anchors = ac.yolo.AnchorSet(backend(ref["yolo_wh"]), strides=ref["strides"])
    grid = anchors.on_image(ref["image_hw"], like=backend(0.0))
    backend.assert_close(grid.boxes, ref["yolo_out"])
    assert ac.yolo.AnchorSet([[[9, 9]], [[1, 1]]], strides=[8, 16]).masks == ((0,), (1,))


def test_strides_may_differ_per_axis(backend):
    anchors = ac.yolo.AnchorSet([[32, 32]], strides=[(8, 16)])
    assert (anchors.strides, anchors.grids((40, 100))) == (((8, 16),), ((5, 7),))
    np.testing.assert_array_equal(anchors.in_cells[0], [[2, 4]])
    boxes = backend.floats([[30, 10, 40, 30], [-9, 50, -1, 60], [0, 0, np.nan, 1]])
    backend.assert_equal(anchors.cells(boxes, (40, 100)), [[[2, 2]], [[4, 0]], [[-1, -1]]])


def test_equal_sets_compare_and_hash_equal():
    wh = np.array(UNSORTED)
    anchors = ac.yolo.AnchorSet(wh, strides=[32, 16, 8])
    wh[:] = 1
    assert (
        anchors == eval(repr(anchors), vars(ac.yolo).copy()) == pickle.loads(pickle.dumps(anchors))
    )
    assert anchors != anchors.rescaled(old_size=512, new_size=256)


@pytest.mark.parametrize(
    ("wh", "options", "message"),
    [
        ([1, 2, 3, 4], {}, r"wh must have shape \(n, 2\)"),
        (np.ones((0, 2)), {}, "at least one anchor"),
        ([[1, 2], [0, 4]], {}, "positive and finite, got 0"),
        ([[1, 2], [np.nan, 4]], {}, "positive and finite, got nan"),
        (np.ones((3, 2)), {}, "divide evenly among 2 strides"),
        (np.ones((2, 2)), {"masks": [[0, 1]]}, "masks must be 2 lists"),
        (np.ones((2, 2)), {"masks": [0, 1]}, "masks must be 2 lists"),
        (np.ones((2, 2)), {"masks": [[0], []]}, "none empty"),
        (np.ones((2, 2)), {"masks": [[0], [2]]}, "from 0 to 1, got 2"),
        (np.ones((2, 2)), {"masks": [[0], [-1]]}, "at least 0"),
        (np.ones((2, 2)), {"strides": 8}, "one entry per level"),
    ],
)
def test_bad_arguments_raise(wh, options, message):
    with pytest.raises(ValueError, match=message):
        ac.yolo.AnchorSet(wh, **{"strides": [8, 16], **options})
