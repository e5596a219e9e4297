import numpy as np
import pytest
from hypothesis import given

import anchorcore as ac
from tests import strategies
from tests.marks import not_on_jax
from tests.rotated import polygons
from tests.tile_simulation import count_recovered, load_images, simulate_detector

TWO_TILES = [[0, 0, 100, 100], [80, 0, 180, 100]]


def create_detections(convert, boxes, scores, labels=0):
    scores = np.float32(scores)
    index = np.where(scores > 0, np.arange(scores.shape[-1]) + 10, -1)
    labels = np.where(scores > 0, labels, -1)
    return ac.Detections(*map(convert, (np.float32(boxes), scores, labels, index)))


@given(rng=strategies.generators)
def test_tiles_cover_the_image_with_the_overlap(rng):
    image, tile, overlap = rng.integers(1, 300, 2), rng.integers(20, 99, 2), rng.uniform(0, 0.9)
    tiles = ac.tiles.compute_tiles(image, tile, overlap=overlap)
    coverage = np.zeros(image, bool)
    for x1, y1, x2, y2 in tiles:
        assert coverage[y1:y2, x1:x2].shape == tuple(np.minimum(tile, image))
        assert not coverage[y1:y2, x1:x2].all()
        coverage[y1:y2, x1:x2] = True
    assert coverage.all()
    for starts, side in zip(tiles.T, tile[::-1], strict=False):
        assert (side - np.diff(np.unique(starts)) >= overlap * side).all()


def test_overlap_is_not_rounded_up_by_float_error():
    assert ac.tiles.compute_tiles((100, 300), 100, overlap=0.07)[1].tolist() == [93, 0, 193, 100]


@pytest.mark.parametrize(
    ("sizes", "overlap", "message"),
    [
        ((900, 300), 64, "overlap must be a fraction .* got 64"),
        ((900, 300), 1, "overlap must be a fraction"),
        ((900, 300), -0.1, "overlap must be a fraction"),
        (((900, 900, 3), 300), 0, r"image_size must be \(height, width\)"),
        ((900, 0), 0, "tile_size must be whole, positive"),
        ((2**30, 2), 0, "at most 16,777,216 tiles"),
    ],
)
def test_invalid_tiling_raises(sizes, overlap, message):
    with pytest.raises(ValueError, match=message):
        ac.tiles.compute_tiles(*sizes, overlap=overlap)


def test_parts_merge_into_one_box_with_the_best_score(backend):
    boxes = [[[0, 50, 9, 59], [10, 10, 100, 30]], [[0, 10, 90, 30], [0, 0, 0, 0]]]
    detections = create_detections(backend, boxes, [[0.75, 0.5], [0.875, 0]], 3)
    merged, tile_index = ac.tiles.merge_detections(detections, TWO_TILES, return_tile_index=True)
    backend.assert_equal(merged.boxes, [[10, 10, 170, 30], [0, 50, 9, 59]])
    backend.assert_equal(merged.scores, [0.875, 0.75])
    backend.assert_equal(merged.labels, [3, 3])
    backend.assert_equal(merged.index, [10, 10])
    backend.assert_equal(tile_index, [1, 0])


@not_on_jax
def test_rotated_parts_merge_along_their_axis(backend):
    boxes = [[[80, 20, 40, 10, 0]], [[25, 20, 10, 50, np.pi / 2]]]
    merged = ac.tiles.merge_detections(create_detections(backend, boxes, [[1], [0.5]]), TWO_TILES)
    polygons.assert_same(backend.numpy(merged.boxes), [[95, 20, 70, 10, 0]], atol=1e-4)


@not_on_jax
@pytest.mark.parametrize("module", [ac, ac.rotated], ids=["upright", "rotated"])
def test_one_tile_changes_nothing(backend, module):
    rng = np.random.default_rng(0)
    boxes = (strategies.random_boxes if module is ac else polygons.random_boxes)(rng, 1, 60)
    scores = backend.floats(rng.integers(9, size=(1, 60, 2)) / 8)
    detections = module.detect(backend.floats(boxes), scores, iou_threshold=0.9, max_detections=70)
    merged = ac.tiles.merge_detections(detections, [[0, 0, 100, 100]])
    for name, expected in vars(detections[0]).items():
        backend.assert_equal(getattr(merged, name), backend.numpy(expected))


def test_nested_objects_in_the_overlap_stay_distinct():
    boxes = np.array([[82, 10, 98, 40], [83, 11, 97, 38]])
    detections = create_detections(
        np.asarray, [boxes, boxes[::-1] - [80, 0, 80, 0]], [[1, 0.5]] * 2
    )
    assert ac.tiles.merge_detections(detections, TWO_TILES).boxes.tolist() == boxes.tolist()


def test_large_objects_that_cover_one_corner_stay_distinct():
    boxes, labels = np.array([[70, 60, 110, 170], [10, 72, 175, 108]]), np.zeros(2, int)
    tiles = ac.tiles.compute_tiles(180, 100, overlap=0.2)
    for seed in range(5):
        detections = simulate_detector(boxes, labels, tiles, np.random.default_rng(seed))
        assert sorted(ac.tiles.merge_detections(detections, tiles).boxes.tolist()) == sorted(
            boxes.tolist()
        )


def test_classes_merge_only_if_class_agnostic():
    boxes = [[[60, 10, 100, 30]], [[0, 10, 50, 30]]]
    detections = create_detections(
        np.asarray, boxes, [[0.5], [1]], np.array([[2**40], [2**40 + 1]])
    )
    assert len(ac.tiles.merge_detections(detections, TWO_TILES)) == 2
    merged = ac.tiles.merge_detections(detections, TWO_TILES, class_agnostic=True)
    assert merged.labels.tolist() == [2**40 + 1]


def test_tiles_that_only_touch_merge_within_the_tolerance():
    detections = create_detections(np.asarray, [[[60, 10, 99, 30]], [[1, 10, 50, 30]]], [[1], [1]])
    tiles = [[0, 0, 100, 100], [100, 0, 200, 100]]
    assert ac.tiles.merge_detections(detections, tiles).boxes.tolist() == [[60, 10, 150, 30]]
    assert len(ac.tiles.merge_detections(detections, tiles, tolerance=0.5)) == 2


def test_list_of_batches_and_single_tiles_equals_one_batch():
    rng, tiles = np.random.default_rng(0), ac.tiles.compute_tiles((120, 40), 60, overlap=0.3)
    detections = simulate_detector(strategies.random_boxes(rng, 20), np.zeros(20, int), tiles, rng)
    batch = ac.Detections(*(x[1:] for x in vars(detections).values()))
    merged = ac.tiles.merge_detections([detections[0], batch], tiles)
    np.testing.assert_equal(vars(merged), vars(ac.tiles.merge_detections(detections, tiles)))


@not_on_jax
@pytest.mark.parametrize("width", [4, 5])
def test_no_detections_give_an_empty_result(backend, width):
    detections = create_detections(backend, np.zeros((2, 3, width)), np.zeros((2, 3)))
    backend.assert_equal(
        ac.tiles.merge_detections(detections, TWO_TILES).boxes, np.zeros((0, width))
    )


def test_invalid_merge_arguments_raise():
    detections = create_detections(np.asarray, [[[150, 10, 170, 30]] * 3] * 2, [[0] * 3, [1] * 3])
    with pytest.raises(ValueError, match="in each tile's own pixels"):
        ac.tiles.merge_detections(detections, TWO_TILES)
    with pytest.raises(ValueError, match=r"tiles must have shape \(2, 4\)"):
        ac.tiles.merge_detections(detections, TWO_TILES[:1])
    with pytest.raises(ValueError, match="tiles must be finite corners"):
        ac.tiles.merge_detections(detections, [[0, 0, 64, 64], [80, 0, 64, 64]])
    with pytest.raises(TypeError, match="detections must be Detections"):
        ac.tiles.merge_detections(detections.boxes, TWO_TILES)


@pytest.mark.slow
@pytest.mark.parametrize(("jitter", "min_recall"), [(0, 0.99), (0.02, 0.98)])
@pytest.mark.parametrize("tile_size", [320, 480, 640])
@pytest.mark.parametrize(
    ("name", "rotated"), [("coco_val", False), ("dota_rotated", False), ("dota_rotated", True)]
)
def test_real_objects_are_recovered(data, name, rotated, tile_size, jitter, min_recall):
    rng, counts = np.random.default_rng(0), []
    for size, boxes, labels in load_images(data / "gt" / f"{name}.npz", rotated=rotated):
        tiles = ac.tiles.compute_tiles(size, tile_size, overlap=0.2)
        detections = simulate_detector(boxes, labels, tiles, rng, jitter=jitter)
        merged = ac.tiles.merge_detections(detections, tiles)
        counts.append([len(boxes), len(merged), count_recovered(merged, boxes, labels)])
    object_count, box_count, recovered_count = np.sum(counts, axis=0)
    assert recovered_count >= min_recall * object_count
    assert box_count - recovered_count <= 0.02 * object_count
