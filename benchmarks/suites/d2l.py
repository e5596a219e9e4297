"""The functions of "Dive into Deep Learning", against the book's own package."""

import numpy as np

import anchorcore as ac
from benchmarks import inputs
from benchmarks.harness import Case, Peer, as_tensors, assert_close
from benchmarks.peers import load_book

SIZES, RATIOS = [0.75, 0.5, 0.25], [1, 2, 0.5]


def priors(height, width, sizes=SIZES):
    return ac.d2l.multibox_prior(np.empty((height, width), np.float32), sizes, RATIOS)


def labels(images, count):
    boxes = inputs.generate_objects(images, count, image_size=(1, 1))
    classes = np.random.default_rng(0).integers(0, 5, (images, count, 1))
    return np.concatenate([classes, boxes], -1, dtype=np.float32)


def cases(data):
    if (book := load_book()) is None:
        return

    def case(function, size, *arguments, floor=2, check=assert_close):
        tensors = as_tensors(arguments)
        peer = Peer(lambda: getattr(book, function)(*tensors), check)
        return Case(
            f"`{function}`, {size}", getattr(ac.d2l, function), arguments, {"d2l": peer}, floor
        )

    image, large, small = np.empty((1, 3, 561, 728), np.float32), priors(561, 728), priors(32, 32)
    yield case("multibox_prior", "2,042,040 anchors", image, SIZES, RATIOS)
    yield case("multibox_prior", "5,120 anchors", image[..., :32, :32], SIZES, RATIOS)

    # With 9 objects or more, the book's indices go wrong on this many anchors.
    for count in 2, 8:
        size = f"2,042,040 anchors, {count} objects"
        yield case("multibox_target", size, large, labels(1, count), floor=5)
    for count in 1, 20:
        yield case("multibox_target", f"32 x 5,120 anchors, {count} each", small, labels(32, count))
    yield case("multibox_target", "5,120 anchors, 300 objects", small, labels(1, 300))

    objects, rng = labels(1, 8)[0, :, 1:], np.random.default_rng(0)
    yield case("box_iou", "5,120 x 8", small[0], objects)
    yield case("assign_anchor_to_bbox", "5,120 x 8", objects, small[0], "cpu")
    assigned = inputs.generate_objects(small.shape[1], image_size=(1, 1))
    codes = rng.normal(0, 1, small.shape).astype(np.float32)
    yield case("box_corner_to_center", "5,120 boxes", assigned)
    yield case("offset_boxes", "5,120 boxes", small[0], assigned)
    yield case("offset_inverse", "5,120 boxes", small[0], codes[0])
    yield case("nms", "1,000 boxes", *inputs.generate_clustered_boxes(1000), 0.5)
    probs = (rng.permutation(3 * small.shape[1]).reshape(1, 3, -1) / 20_000).astype(np.float32)
    yield case("multibox_detection", "5,120 anchors", probs, codes.reshape(1, -1), small)
