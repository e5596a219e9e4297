"""Calls that use each stored object. They use only the API that all stored releases have."""

import pickle

import numpy as np

import anchorcore as ac

BOXES = np.float32([[2, 3, 28, 30], [10, 4, 20, 18]])
ROTATED_BOXES = np.float32([[15, 16, 26, 12, 0.4], [12, 9, 6, 14, -1.2]])
LABELS = np.array([1, 0])
POINTS = ac.anchors.points(32, [8, 16])
DELTA = ac.coders.Delta(weights=(10, 10, 5, 5))


def load_objects(directory):
    """Return the objects of all pickles in `directory`, by name."""
    paths = sorted(directory.glob("*.pickle"))
    return {name: x for path in paths for name, x in pickle.loads(path.read_bytes()).items()}


def compute_results(stored):
    """Use the `stored` object, and list the resulting numbers as float64 arrays."""
    return list(_flatten(_use_object(stored)))


def _flatten(result):
    if isinstance(result, dict):
        result = list(result.values())
    if isinstance(result, tuple | list):
        for item in result:
            yield from _flatten(item)
    elif not isinstance(result, str | None):
        yield np.asarray(result, np.float64)


def _use_object(x):
    match x:
        case ac.anchors.Anchors():
            match = ac.assign.max_iou(x, BOXES)
            return match.index, ac.anchors.valid_mask(x, 20), x.to(np.zeros(1)).centers, x.strides
        case ac.anchors.Level():
            return x.span.start, x.span.stop, x.stride
        case ac.coders.DFL():
            codes = x.encode(BOXES[:, None], anchors=POINTS)
            logits = np.sin(np.arange(len(POINTS) * 4 * x.bins)).reshape(len(POINTS), -1)
            return codes, x.bin_targets(codes), x.decode(logits, anchors=POINTS)
        case ac.coders.Coder():
            boxes, anchors = BOXES[:, None], POINTS
            if isinstance(x, ac.rotated.Delta):
                boxes, anchors = ROTATED_BOXES[:, None], ac.rotated.anchors(POINTS, [0.3])
            codes = x.encode(boxes, anchors=anchors)
            return codes, x.decode(codes * 0.5, anchors=anchors)
        case ac.yolo.AnchorSet():
            assignment = ac.yolo.assign_v5(x, BOXES, image_size=64)
            is_equal = x == ac.yolo.AnchorSet(x.wh, strides=x.strides, masks=x.masks)
            return assignment.index, x.on_image(64).boxes, x.in_cells, is_equal, len({x, x})
        case ac.yolo.Assignment():
            return x.counts, x.owner, x.negative, x.ignored, x.targets(LABELS)
        case ac.Letterbox():
            return x.to_input(BOXES), x.to_original(BOXES * 20, clip=True), x.gain, x.input_size
        case ac.assign.Match():
            boxes, labels = BOXES[: x.num_objects], LABELS[: x.num_objects]
            targets = x.targets(boxes, labels, coder=DELTA, background=-1)
            return targets, x.counts, x.negative, x.soft_targets(labels, num_classes=2)
        case ac.Detections():
            restored = ac.Letterbox(image_size=(20, 40), input_size=32).to_original(x)
            return x.count, restored.boxes, [(image.scores, image.labels) for image in x]
        case ac.Labels():
            subset = x.select([0]).resized(64)
            return subset.boxes, x.box_wh(64), x.batch([0]), x.num_images
        case ac.Coverage():
            return x.summary(), x.by_class(), x.by_level(), x.by_shape(), x.data.box_wh(64)
        case ac.files.InputError():
            return len(str(x)), len(x.option)
    return [getattr(x, name) for name in x._fields]  # a named tuple of results
