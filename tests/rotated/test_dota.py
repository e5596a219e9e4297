"""Real aerial labels, from their files to final detections, beside a version built on shapely."""

from types import SimpleNamespace

import numpy as np
import pytest
import shapely

import anchorcore as ac
from tests import naive
from tests.rotated import polygons


@pytest.fixture(scope="module", params=[(0, 536), (1, 64)], ids=["harbor", "parking"])
def reference(data, request):
    """One image's labels and anchors, with what shapely makes of them."""
    dota, (image, count) = ac.read_labels(data / "formats" / "dota"), request.param
    in_image = dota.image_index == image
    quads, labels = dota.quads[in_image].astype(np.float64), dota.labels[in_image]
    assert len(quads) == count
    objects = ac.rotated.from_corners(quads)
    smallest = shapely.area(shapely.oriented_envelope(shapely.multipoints(quads)))
    np.testing.assert_allclose(objects[:, 2] * objects[:, 3], smallest)

    size = quads.max((0, 1))[::-1].tolist()
    upright = ac.anchors.pyramid(
        size, sizes=[23.3, 150], ratios=[0.31], strides=[24, 128], convention="mmdet", like=quads
    )
    anchors = ac.rotated.anchors(upright, [-0.8, 0.1, 0.8]).boxes
    overlaps = polygons.iou(anchors, objects)
    index, ignored = polygons.assigned(overlaps, 0.5, 0.4)
    # Parallel anchors that an object crosses alike tie only on paper: rounding picks among them.
    tied = (index >= 0) & (overlaps.max(1) < 0.5) & (np.bincount(index + 1)[index + 1] > 1)
    shares = polygons.aligned_iou(objects[index[tied]], anchors[tied], "iof")
    tied[tied] = shares < 1 - 1e-8
    assert tied.sum() < 0.1 * count

    # Each positive anchor predicts its object, and each object has a jittered copy.
    rng, positive = np.random.default_rng(0), (index >= 0) & ~tied
    scale = np.insert(objects[:, [3, 3, 2, 3]], 4, 1, axis=1)
    copies = objects + rng.normal(0, 0.15, objects.shape) * scale
    found = np.concatenate([objects[index[positive]], copies])
    classes, scores = np.append(labels[index[positive]], labels), rng.random(len(found))
    kept = naive.nms(found, scores, 0.5, classes, polygons.iou)
    assert count < len(kept) < len(found)
    return SimpleNamespace(**locals())


@pytest.mark.slow
def test_from_labels_to_detections(backend, reference):
    if backend.library == "jax":
        pytest.skip("JAX would compile every operation anew for each of these shapes")
    boxes, anchors = ac.rotated.from_corners(backend(reference.quads)), backend(reference.anchors)
    match, clear = ac.rotated.max_iou(anchors, boxes), ~reference.tied
    index, ignored = backend.numpy(match.index), backend.numpy(match.ignored)
    np.testing.assert_array_equal(index[clear], reference.index[clear])
    np.testing.assert_array_equal(ignored[clear], reference.ignored[clear])
    assert set(index) >= set(reference.index)
    (rescued,) = np.nonzero(
        reference.tied & (index >= 0)
    )  # each goes to an object that it suits best
    best = reference.overlaps.max(0)[index[rescued]]
    np.testing.assert_allclose(reference.overlaps[rescued, index[rescued]], best, atol=1e-8)

    coder = ac.rotated.Delta(frame="anchor", weights=(10, 10, 5, 5, 1))
    targets = match.targets(boxes, backend(reference.labels), coder=coder, background=-1)
    decoded = backend.numpy(coder.decode(targets.boxes, anchors=anchors))
    found = np.concatenate([decoded[reference.positive], reference.copies])
    polygons.assert_same(found, reference.found)

    classes = np.append(backend.numpy(targets.labels)[reference.positive], reference.labels)
    kept = ac.rotated.nms(backend(found), backend(reference.scores), 0.5, labels=backend(classes))
    backend.assert_equal(kept, reference.kept)
