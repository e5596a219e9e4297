"""Detect on an image with more candidates than one machine holds: a Dask task for each tile.

Each task suppresses its own tile's candidates. Only the detections are sent back, to be merged
across the seams. Pass a scheduler's address to use a cluster of your own.
"""

import sys

import numpy as np
from distributed import Client

import anchorcore as ac

IMAGE_SIZE, TILE_SIZE, SPACING, OBJECT_SIZE = 12_000, 2000, 40, 24  # pixels


def predict_candidates(tile):
    """Simulate a network: five candidates for each object of a lattice, cut off by the tile."""
    x1, y1, x2, y2 = tile // SPACING
    centers = np.stack(np.meshgrid(range(x1, x2 + 1), range(y1, y2 + 1)), -1).reshape(-1, 2)
    corners = np.hstack([centers * SPACING, centers * SPACING + OBJECT_SIZE])
    boxes, valid = ac.crop_boxes(corners, tile, min_size=8)
    rng = np.random.default_rng(tile)
    boxes = np.repeat(boxes[valid], 5, axis=0)
    return boxes + rng.uniform(-0.5, 0.5, boxes.shape), rng.uniform(0.5, 1, (len(boxes), 1))


def detect_tile(tile):
    boxes, scores = predict_candidates(tile)
    return ac.detect(boxes[None], scores[None], max_detections=len(boxes))[0]


def detect_image(client):
    tiles = ac.tiles.compute_tiles(IMAGE_SIZE, TILE_SIZE, overlap=0.05)
    detections = client.gather(client.map(detect_tile, list(tiles)))
    return ac.tiles.merge_detections(detections, tiles)


if __name__ == "__main__":
    local_options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with Client(sys.argv[1]) if len(sys.argv) > 1 else Client(**local_options) as client:
        print(f"{len(detect_image(client)):,} objects")
