import io
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

import anchorcore as ac
from tests.marks import not_on_jax

pyplot = pytest.importorskip("matplotlib.pyplot")

IMAGE = np.random.default_rng(0).integers(0, 256, (40, 60, 3), np.uint8)
BOXES = [[5.0, 6, 30, 25], [35, 10, 55, 38]]


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


def get_outlines(ax, index=0):
    """Return the boxes around the outlines of one artist."""
    return [path.get_extents().extents.tolist() for path in ax.collections[index].get_paths()]


def get_captions(ax):
    return [text.get_text() for text in ax.texts]


def test_draws_boxes_on_channels_first_image(backend):
    ax = ac.plot.boxes(
        backend(IMAGE.transpose(2, 0, 1)),
        backend(BOXES),
        labels=backend([1, 5]),
        scores=backend([0.9, 0.25]),
        class_names=["dog", "cat"],
    )
    np.testing.assert_array_equal(ax.images[0].get_array(), IMAGE)
    assert (ax.get_xlim(), ax.get_ylim()) == ((0, 60), (40, 0))
    assert get_outlines(ax) == BOXES
    assert get_captions(ax) == ["cat 0.90", "5 0.25"]


def test_accepts_half_precision_tensors_with_gradients():
    torch = pytest.importorskip("torch")
    boxes = torch.tensor(BOXES, dtype=torch.bfloat16, requires_grad=True)
    assert get_outlines(ac.plot.boxes(torch.rand(3, 40, 60, requires_grad=True), boxes)) == BOXES


def test_box_aligns_with_pixel_edges():
    image = np.zeros((8, 8))
    image[2:6, 1:4] = 1
    ax = ac.plot.boxes(image, ac.boxes_from_masks(image))
    assert get_outlines(ax) == [[1, 2, 4, 6]]
    assert list(ax.images[0].get_extent()) == [0, 8, 8, 0]


@pytest.mark.parametrize(
    ("values", "expected"), [([0.25, 0.5], [0.25, 0.5]), ([0, 255], [0, 1]), ([-2, 2], [0, 1])]
)
def test_image_values_are_rescaled(values, expected):
    ax = ac.plot.boxes(np.array([values], float), [])
    assert ax.images[0].get_array()[0].tolist() == [[value] * 3 for value in expected]


def test_rotated_boxes_are_polygons():
    ax = ac.plot.boxes(
        IMAGE, [[30, 20, 8**0.5, 8**0.5, np.pi / 4]], labels=["tilted"], rotated=True
    )
    corners = ax.collections[0].get_paths()[0].vertices[:4].round(6).tolist()
    assert sorted(corners) == [[28, 20], [30, 18], [30, 22], [32, 20]]
    assert ax.texts[0].get_position() == pytest.approx((30, 18))


def test_equal_labels_share_color():
    ax = ac.plot.boxes(IMAGE, [*BOXES, BOXES[0]], labels=["a", "b", "a"])
    first, second, third = ax.collections[0].get_edgecolor().tolist()
    assert first == third != second
    assert get_captions(ac.plot.boxes(IMAGE, BOXES, labels=[1, 2], captions=False)) == []


def test_captions_are_not_parsed_as_math():
    ax = ac.plot.boxes(IMAGE, BOXES, labels=[r"$\notmath{$", "$5 or $6"])
    ax.figure.canvas.draw()  # which would fail on the first as math
    assert get_captions(ax) == [r"$\notmath{$", "$5 or $6"]


def test_outlying_boxes_do_not_change_axis_limits():
    boxes = [[-20, -20, 10, 10], [np.nan, 0, 5, 5], [100, 100, 900, 900]]
    ax = ac.plot.boxes(IMAGE, boxes, labels=[0, 1, 2])
    assert get_outlines(ax) == [boxes[0], boxes[2]]
    assert [text.get_position() for text in ax.texts] == [(0, 0)]
    assert ax.get_xlim() == (0, 60)


def test_axis_limits_fit_boxes_without_image():
    ax = ac.plot.boxes(None, BOXES)
    bottom, top = ax.get_ylim()
    assert top <= 6 < 38 <= bottom < 50
    assert ac.plot.boxes(None, [1, 2, 3, 4], ax=ax) is ax
    assert ax.yaxis_inverted()


@not_on_jax
def test_anchors_at_selects_nearest_cell(backend):
    anchors = ac.anchors.per_pixel((40, 60), sizes=[0.5, 0.3], ratios=[1, 2], like=backend(0.0))
    expected = backend.numpy(anchors.boxes).reshape(40, 60, 3, 4)[10, 45].tolist()
    for argument in anchors, anchors.boxes:
        ax = ac.plot.anchors_at(IMAGE, argument, x=45.3, y=10.6)
        np.testing.assert_allclose(get_outlines(ax), expected)
        assert get_captions(ax) == ["20 x 20", "12 x 12", "28 x 14"]


def test_anchors_at_shows_one_cell_of_each_level():
    ax = ac.plot.anchors_at(IMAGE, ac.anchors.retinanet((40, 60), convention="mmdet"), x=4, y=4)
    assert [len(artist.get_paths()) for artist in ax.collections] == [9] * 5


@not_on_jax
def test_assignment_draws_positive_anchors(backend):
    anchors = [[5.0, 5, 30, 25], [0, 0, 2, 2], [6, 6, 30, 26]]
    match = ac.assign.max_iou(backend(anchors), [backend(BOXES[1:]), backend(BOXES)])
    ax = ac.plot.assignment(IMAGE, match, backend(BOXES), labels=["a", "b"], image_index=1)
    assert get_outlines(ax, 0) == [anchors[0], anchors[2]]
    assert get_outlines(ax, -1) == BOXES
    assert get_captions(ax) == ["a: 2 anchors", "b: 0 anchors"]
    assert get_outlines(ac.plot.assignment(IMAGE, match, BOXES[1:], image_index=0)) == []


def test_error_names_invalid_argument():
    match = ac.assign.max_iou(BOXES, [BOXES])
    for message, call in {
        "image must be": lambda: ac.plot.boxes(IMAGE[None], BOXES),
        "got str": lambda: ac.plot.boxes("photo.jpg", BOXES),
        "boxes must have shape": lambda: ac.plot.boxes(IMAGE, [BOXES]),
        "labels must have shape": lambda: ac.plot.boxes(IMAGE, BOXES, labels=[1]),
        "level must be one of 0,": lambda: ac.plot.anchors_at(IMAGE, BOXES, x=0, y=0, level=1),
        "with image_index": lambda: ac.plot.assignment(IMAGE, match, BOXES),
        "must be below 1": lambda: ac.plot.assignment(IMAGE, match, BOXES, image_index=1),
        "match's 2 objects": lambda: ac.plot.assignment(IMAGE, match, BOXES[:1], image_index=0),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.slow
def test_missing_matplotlib_names_extra():
    code = "import sys; sys.modules['matplotlib'] = None; import anchorcore as ac; ac.plot"
    code = f"import sys; sys.path = {sys.path!r}; {code}"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'pip install "anchorcore[plot]"' in result.stderr


@pytest.mark.parametrize("boxes", [[[42, 74, 113, 289, 0]], [42, 74, 113, 289, 0]])
def test_five_columns_require_rotated(boxes):
    match = ac.assign.max_iou(BOXES, BOXES[:1])
    with pytest.raises(ValueError, match="pass rotated=True"):
        ac.plot.boxes(IMAGE, boxes)
    with pytest.raises(ValueError, match="pass rotated=True"):
        ac.plot.assignment(IMAGE, match, boxes)
    assert len(get_outlines(ac.plot.assignment(IMAGE, match, boxes, rotated=True), -1)) == 1


def test_rotated_rejects_four_columns():
    with pytest.raises(ValueError, match=r"\(N, 5\) if rotated=True, got \(2, 4\)"):
        ac.plot.boxes(IMAGE, BOXES, rotated=True)


@pytest.mark.parametrize("function", ["draw_precision_recall", "draw_confusion_matrix"])
def test_control_characters_in_class_names_give_valid_svg(function):
    fields = {"labels": [0, 1], "image_index": [0, 0], "image_sizes": [[40, 60]]}
    data = ac.Labels(boxes=BOXES, **fields, class_names=["a\x1b", "b\x08"], scores=[0.5, 0.5])
    ax = getattr(ac.plot, function)(ac.metrics.evaluate_detections(data, data))
    ax.figure.savefig(svg := io.BytesIO(), format="svg")
    assert ElementTree.fromstring(svg.getvalue()).tag.endswith("svg")


def test_control_characters_give_valid_svg():
    ax = ac.plot.boxes(IMAGE, BOXES, labels=["a\x1b[2J--b", "<c>\x08\ud800"])
    ax.figure.savefig(svg := io.BytesIO(), format="svg")
    assert ElementTree.fromstring(svg.getvalue()).tag.endswith("svg")
    assert get_captions(ax) == [r"a\x1b[2J--b", r"<c>\x08\ud800"]
