import numpy as np
import pytest

import anchorcore as ac
from tests.marks import not_on_jax

pyplot = pytest.importorskip("matplotlib.pyplot")

ANCHORS = ac.yolo.AnchorSet([[10, 14], [20, 8], [60, 30], [30, 60]], strides=[32, (8, 16)])
IMAGE, OBJECT = np.zeros((64, 160)), [100, 10, 158, 42]


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


def get_outlines(ax):
    """Return the boxes of each group of outlines, in drawing order."""
    groups = [x.get_paths() for x in ax.collections if type(x).__name__ == "PolyCollection"]
    return [[path.get_extents().extents.tolist() for path in group] for group in groups]


@not_on_jax
def test_anchors_are_centered_on_objects(backend):
    objects = backend.floats([OBJECT, [np.nan] * 4, [0] * 4])
    ax = ac.plot.yolo_anchors(backend(IMAGE), ANCHORS, objects)
    assert get_outlines(ax) == [
        [[99, 11, 159, 41], [114, -4, 144, 56]],
        [[124, 19, 134, 33], [119, 22, 139, 30]],
        [OBJECT],
    ]
    assert list(ax.collections[0].get_linewidths()) == [3, 1]


@pytest.mark.parametrize("version", ["v3", "v5"])
def test_levels_show_anchors_and_predictions_of_center_cell(version):
    levels = [np.zeros((1, 8, *grid)) for grid in ANCHORS.grids(IMAGE.shape)]
    predictions = ac.yolo.decode_boxes(levels, version=version, anchors=ANCHORS)[0] + 1
    axes = ac.plot.yolo_levels(
        None, ANCHORS, [OBJECT], predictions, version=version, image_size=(64, 160)
    )
    expected = [[114, 1, 174, 31], [129, -14, 159, 46]], [[131, 21, 141, 35], [126, 24, 146, 32]]
    for (before, after), anchors in zip(axes.T, expected, strict=True):
        np.testing.assert_allclose(get_outlines(before)[0], anchors)
        np.testing.assert_allclose(get_outlines(after)[0], np.add(anchors, 1))
        assert (after.get_xlim(), after.get_ylim()) == ((0, 160), (64, 0))
    assert axes[0, 1].patches[0].get_path().get_extents().extents.tolist() == [128, 24, 144, 32]


def test_no_objects_draw_no_outlines():
    assert get_outlines(ac.plot.yolo_anchors(IMAGE, ANCHORS, [])) == [[], [], []]
    axes = ac.plot.yolo_levels(IMAGE, ANCHORS, [], np.zeros((180, 4)), version="v3")
    assert get_outlines(axes[1, 1]) == [[], []]


def test_error_names_invalid_argument():
    with pytest.raises(TypeError, match="image_size"):
        ac.plot.yolo_anchors(None, ANCHORS, [OBJECT])
    with pytest.raises(ValueError, match=r"pred_boxes must have shape \(180, 4\)"):
        ac.plot.yolo_levels(IMAGE, ANCHORS, [OBJECT], np.zeros((1, 180, 4)), version="v3")
