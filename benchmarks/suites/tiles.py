"""Merging the detections of tiles, against SAHI's default: greedy merging by IoS above 0.5."""

import numpy as np

import anchorcore as ac
from benchmarks import inputs
from benchmarks.harness import Case, Peer
from benchmarks.peers import import_peer
from tests.tile_simulation import count_recovered, load_images, simulate_detector


def create_case(name, image_size, boxes, labels):
    tiles = ac.tiles.compute_tiles(image_size, 512, overlap=0.2)
    detections = simulate_detector(boxes, labels, tiles, np.random.default_rng(0), jitter=0.02)

    prediction = import_peer("sahi.prediction").ObjectPrediction
    predictions = [
        prediction((box + tile[[0, 1, 0, 1]]).clip(0).tolist(), int(label), str(label), score=score)
        for tile, x in zip(tiles, detections, strict=True)
        for box, label, score in zip(x.boxes, x.labels, x.scores.tolist(), strict=True)
    ]
    merge = import_peer("sahi.postprocess.combine").GreedyNMMPostprocess(0.5, "IOS", False)

    def compare_recall(merged, peer_predictions):
        """The methods differ, so require ours to recover at least as many objects."""
        rows = np.array([[*x.bbox.to_xyxy(), x.category.id] for x in peer_predictions])
        corners, classes = rows[:, :4], rows[:, 4]
        peer = ac.Detections(corners, np.ones(len(rows)), classes, np.arange(len(rows)))
        counts = [count_recovered(x, boxes, labels) for x in (merged, peer)]
        assert counts[0] >= max(counts[1], 0.98 * len(boxes)), counts

    return Case(
        f"`tiles.merge_detections`, {name}, {len(predictions):,} boxes in {len(tiles)} tiles",
        lambda *fields: ac.tiles.merge_detections(ac.Detections(*fields), tiles),
        tuple(vars(detections).values()),
        {"SAHI": Peer(lambda: merge(predictions), compare_recall)},
    )


def cases(data):
    if import_peer("sahi") is None:
        return
    boxes = inputs.generate_boxes(2000, extent=3900, largest=80)
    yield create_case("scattered", 4000, boxes, np.arange(len(boxes)) % 5)
    if data:
        images = load_images(data / "gt" / "dota_rotated.npz", rotated=False)
        yield create_case("DOTA", *max(images, key=lambda image: len(image[1])))
