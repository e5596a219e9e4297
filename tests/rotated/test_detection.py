import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import anchorcore as ac
from tests import naive, strategies
from tests.rotated import polygons
from tests.rotated.polygons import assigned, boxes, random_boxes, swapped

N = 40
THRESHOLD = 0.3217  # no IoU of lattice boxes is within rounding of it


@polygons.fewer
@given(x=boxes(N, broken=True), scores=strategies.scores(N, broken=True), by_class=st.booleans())
def test_nms_matches_shapely(backend, x, scores, by_class):
    labels = np.arange(N) % 3 * by_class
    kept = ac.rotated.nms(backend(x), backend(scores), THRESHOLD, labels=backend(labels))
    backend.assert_equal(kept, naive.nms(x, scores, THRESHOLD, labels, polygons.iou))


@pytest.mark.parametrize("kind", ["iou", "probiou"])
def test_detect(backend, kind):
    rng = np.random.default_rng(0)
    x, scores = random_boxes(rng, 2, N).astype(np.float32), rng.random((2, N, 3), np.float32)
    options = {"score_threshold": 0, "iou_threshold": 0.1, "max_detections": N, "kind": kind}
    found = ac.rotated.detect(backend(x), backend(scores), **options)
    overlap = polygons.iou if kind == "iou" else lambda a, b: ac.rotated.iou(a, b, kind=kind)
    for detections, rows, table in zip(found, x, scores, strict=True):
        kept = naive.nms(rows, table.max(1), 0.1, table.argmax(1), overlap)
        backend.assert_equal(detections.index, kept)
        backend.assert_equal(detections.boxes, rows[kept])


def test_anchors_keep_their_levels(backend):
    upright = ac.anchors.points((16, 32), [8, 16], like=backend(0.0))
    anchors = ac.rotated.anchors(upright, np.array([-1, 0, 1]))
    assert [level.span for level in anchors.levels] == [slice(0, 24), slice(24, 30)]
    expected = [[x, 8, 16, 16, angle] for x in (8, 24) for angle in (-1, 0, 1)]
    backend.assert_equal(anchors.boxes[24:, :], expected)
    backend.assert_equal(anchors.centers, backend.numpy(anchors.boxes)[:, :2])
    backend.assert_equal(anchors.strides, backend.numpy(anchors.boxes)[:, 2:4])
    with pytest.raises(ValueError, match=r"angles \(radians\) must be from"):
        ac.rotated.anchors(upright, [0, 45])


@polygons.fewer
@given(rng=strategies.generators)
def test_max_iou_with_padding_and_crowds(backend, rng):
    anchors, objects, crowds = (random_boxes(rng, *shape) for shape in ([N], [2, 6], [2, 1]))
    objects[0, 0, 2], objects[1, 1, 4], valid = 0, np.nan, rng.random((2, 6)) < 0.8
    match = ac.rotated.max_iou(
        *map(backend, (anchors, objects)),
        valid=backend(valid),
        ignore=backend(crowds),
        positive=0.2,
        negative=0.1,
    )
    crowded = polygons.iou(anchors, crowds, "iof")[..., 0] > 0.5
    overlaps = polygons.iou(anchors, objects) * valid[:, None]
    index, ignored = zip(*(assigned(matrix, 0.2, 0.1) for matrix in overlaps), strict=True)
    backend.assert_equal(match.index, index)
    backend.assert_equal(match.ignored, (crowded | ignored) & (np.array(index) < 0))


def test_all_anchors_around_a_small_object_tie(backend):
    anchors = random_boxes(np.random.default_rng(0), N, extent=10).astype(np.float32)
    anchors[:, 2:4] = 60, 40
    match = ac.rotated.max_iou(backend(anchors), backend.floats([[5.1, 4.7, 3.3, 1.7, 0.4]]))
    backend.assert_equal(match.counts, [N])


def test_an_image_without_objects(backend):
    anchors = backend(random_boxes(np.random.default_rng(0), N))
    objects, labels = [anchors[:1, :], anchors[:0, :]], [backend([7]), backend([7])[:0]]
    coder = ac.rotated.Delta(frame="anchor", weights=[1] * 5)
    match = ac.rotated.max_iou(anchors, objects, positive=0.99)
    targets = match.targets(objects, labels, coder=coder, background=0)
    backend.assert_equal(targets.labels, [[7] + [0] * (N - 1), [0] * N])
    backend.assert_equal(targets.boxes, np.zeros((2, N, 5)))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"frame": "anchor"}, [0.1, -0.5, 0, np.log(2), 0.2]),
        ({"frame": "image"}, [0.25, 0.2, 0, np.log(2), 0.2]),
        ({"frame": "image", "swap_sides": False}, [0.25, 0.2, 0, np.log(2), 0.2 - np.pi / 2]),
    ],
)
def test_codes_by_hand(backend, options, expected):
    coder = ac.rotated.Delta(**options, means=[0, 0, 0, 0, 1], stds=[0.1, 0.1, 0.2, 0.2, 0.5])
    anchor, box = backend.floats([0, 0, 20, 10, np.pi / 2]), backend.floats([5, 2, 20, 20, 0.2])
    expected = (np.array(expected) - [0, 0, 0, 0, 1]) * [10, 10, 5, 5, 2]
    backend.assert_close(coder.encode(box, anchors=anchor), expected)


@pytest.mark.parametrize("frame", ["anchor", "image"])
@given(x=boxes(2, N, empty=False, dtype=np.float64), swap=st.booleans())
def test_decoding_gives_the_same_rectangle(backend, frame, x, swap):
    coder = ac.rotated.Delta(frame=frame, weights=(10, 10, 5, 5, 2), swap_sides=swap)
    codes = coder.encode(backend(x[0]), anchors=backend(x[1]))
    assert abs(backend.numpy(codes)[:, 4] / 2).max() <= np.pi / (4 if swap else 2)
    decoded = backend.numpy(coder.decode(codes, anchors=backend(x[1])))
    polygons.assert_same(decoded, x[0])


@given(x=boxes(2, N, dtype=np.float64), rng=strategies.generators)
def test_a_rectangle_has_one_finite_code(backend, x, rng):
    coder, anchors = ac.rotated.Delta(frame="anchor", weights=[1] * 5), backend(x[1])
    x[0, :, 4] += rng.random(N)
    codes = backend.numpy(coder.encode(backend(x[0]), anchors=anchors))
    assert np.isfinite(codes).all()
    backend.assert_close(coder.encode(backend(swapped(x[0])), anchors=anchors), codes)
