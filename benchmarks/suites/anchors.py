"""Anchor generation. Ours also computes every anchor's center and stride."""

import functools

import numpy as np
import torch
from torchvision.models.detection import faster_rcnn, retinanet
from torchvision.models.detection.anchor_utils import DefaultBoxGenerator, ImageList

import anchorcore as ac
from benchmarks.harness import Case, Peer


def create_case(name, preset, generator, image_size):
    anchors = preset(image_size, convention="torchvision")
    images = ImageList(torch.empty(1, 0, *image_size), [image_size])
    feature_maps = [torch.empty(1, 0, *level.grid) for level in anchors.levels]
    return Case(
        f"{name}, {len(anchors):,} anchors",
        lambda like: preset(image_size, convention="torchvision", like=like).boxes,
        (np.empty(0, np.float32),),
        {"torchvision": Peer(lambda: generator(images, feature_maps)[0])},
        floor=2,
    )


def cases(data):
    for size in (320, 320), (800, 1344), (2048, 2048):
        yield create_case("RetinaNet", ac.anchors.retinanet, retinanet._default_anchorgen(), size)
    rpn = faster_rcnn._default_anchorgen()
    yield create_case("Faster R-CNN", ac.anchors.faster_rcnn, rpn, (800, 1344))

    ratios, steps = [[2], [2, 3], [2, 3], [2, 3], [2], [2]], [8, 16, 32, 64, 100, 300]
    scales = [0.07, 0.15, 0.33, 0.51, 0.69, 0.87, 1.05]
    ssd300 = DefaultBoxGenerator(ratios, scales=scales, steps=steps)
    yield create_case("SSD300", ac.anchors.ssd, ssd300, (300, 300))

    scales, grids = [*np.linspace(0.2, 0.95, 6), 1], [20, 10, 5, 3, 2, 1]
    ours = functools.partial(
        ac.anchors.ssd, scales=scales, ratios=[2, 3], strides=None, grids=grids
    )
    yield create_case("SSDlite", ours, DefaultBoxGenerator([[2, 3]] * 6, 0.2, 0.95), (320, 320))
