"""A simulated detector on tiles, and the accuracy of what is merged from it."""

import numpy as np

import anchorcore as ac


def crop_rotated_boxes(boxes, tile):
    """Return the smallest rotated box around each box's part in `tile`, in the tile's pixels."""
    import shapely

    shapes = shapely.polygons(ac.rotated.to_corners(boxes))
    parts = shapely.oriented_envelope(shapely.intersection(shapes, shapely.box(*tile)))
    valid = shapely.area(parts) > 1e-6
    corners = np.zeros((len(boxes), 4, 2))
    corners[valid] = shapely.get_coordinates(parts[valid]).reshape(-1, 5, 2)[:, :4] - tile[:2]
    return ac.rotated.from_corners(corners), valid


def simulate_detector(boxes, labels, tiles, rng, *, jitter=0.0, crop=None):
    """Return ``(T, K)`` detections of each object's visible part, with noise of `jitter` sides."""
    is_rotated = boxes.shape[1] == 5
    crop = crop or (crop_rotated_boxes if is_rotated else ac.crop_boxes)
    parts, valid = map(np.stack, zip(*(crop(boxes, tile) for tile in tiles), strict=True))
    noise = rng.normal(0, jitter, parts.shape)
    if is_rotated:
        sides = parts[..., 2:4]
        shortest = sides.min(-1, keepdims=True)
        scales = np.concatenate([shortest, shortest, sides, np.ones_like(shortest)], -1)
    else:
        scales = np.tile(parts[..., 2:] - parts[..., :2], 2)
    scores = np.where(valid, rng.uniform(0.3, 1, valid.shape), 0)
    labels, index = (np.where(valid, x, -1) for x in (labels, np.arange(len(boxes))))
    order = np.argsort(-scores, axis=1)[:, : valid.sum(1).max()]
    fields = np.float32(parts + noise * scales), np.float32(scores), labels, index
    return ac.Detections(*(x[np.arange(len(tiles))[:, None], order] for x in fields))


def count_recovered(merged, boxes, labels, min_iou=0.75):
    """Count the objects that have a merged box of their own, of their class."""
    iou = (ac.rotated.iou if boxes.shape[1] == 5 else ac.iou)(boxes, merged.boxes)
    matches, is_free = (
        (iou >= min_iou) & (labels[:, None] == merged.labels),
        np.ones(len(merged), bool),
    )
    for row, values in zip(matches, iou, strict=True):
        if (row & is_free).any():
            is_free[np.argmax(values * (row & is_free))] = False
    return np.count_nonzero(~is_free)


def load_images(path, *, rotated):
    """Yield each image's size, boxes and labels from a file of real labels."""
    data = dict(np.load(path))
    boxes = ac.rotated.from_corners(data["quads"]) if rotated else data["boxes"]
    for image, (width, height) in enumerate(data["image_wh"]):
        rows = data["image_index"] == image
        yield (height, width), np.float64(boxes[rows]), np.int64(data["labels"][rows])
