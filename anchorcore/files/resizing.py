"""The resize modes of `Labels.resized`, as a scale and a shift for each image."""

from typing import NamedTuple

import numpy as np

from anchorcore.letterbox import Letterbox
from anchorcore_backends.arrays import Array


class Transform(NamedTuple):
    """The resizing of M images."""

    scale: Array  # (M, 2), x first, or (M, 1)
    shift: Array  # (M, 2), x first
    size: Array  # (M, 2) or (2,): the resulting height and width


def _compute_letterbox(sizes: Array, height: int, width: int) -> Transform:
    box = Letterbox(image_size=sizes, input_size=(height, width))
    return Transform(box.gain[:, None], np.stack([box.left, box.top], axis=1), (height, width))


def _compute_stretch(sizes: Array, height: int, width: int) -> Transform:
    return Transform((width, height) / sizes[:, ::-1], np.zeros(sizes.shape), (height, width))


def _compute_shortest_edge(sizes: Array, height: int, width: int) -> Transform:
    gain = (np.sort([height, width]) / np.sort(sizes, axis=1)).min(axis=1, keepdims=True)
    resized = np.maximum(sizes * gain, 1).astype(np.int64)  # rounded down, as in torchvision
    return Transform((resized / sizes)[:, ::-1], np.zeros(sizes.shape), resized)


RESIZE_TRANSFORMS = {
    "letterbox": _compute_letterbox,
    "stretch": _compute_stretch,
    "shortest_edge": _compute_shortest_edge,
}
