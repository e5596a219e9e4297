"""Anchor generation on the device."""

import torch
from torchvision.models.detection import retinanet
from torchvision.models.detection.anchor_utils import ImageList

import anchorcore as ac
from benchmarks.gpu_harness import Case
from benchmarks.gpu_suites.overlaps import are_close
from benchmarks.peers import load_book


def cases(device):
    size, like = (800, 1344), torch.empty(0, device=device)
    anchors, generator = (
        ac.anchors.retinanet(size, convention="torchvision"),
        retinanet._default_anchorgen(),
    )
    images = ImageList(like.new_empty(1, 0, *size), [size])
    maps = [like.new_empty(1, 0, *level.grid) for level in anchors.levels]
    yield Case(
        f"`anchors.retinanet`, {len(anchors):,} anchors",
        lambda: ac.anchors.retinanet(size, convention="torchvision", like=like).boxes,
        "torchvision",
        lambda: generator(images, maps)[0],
        are_close,
        2,
    )
    if book := load_book():
        arguments = like.new_empty(1, 3, 561, 728), [0.75, 0.5, 0.25], [1, 2, 0.5]
        yield Case(
            "`d2l.multibox_prior`, 2,042,040 anchors",
            lambda: ac.d2l.multibox_prior(*arguments),
            "d2l",
            lambda: book.multibox_prior(*arguments),
            are_close,
            2,
        )
