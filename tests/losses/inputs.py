"""Matches and predictions for the tests of losses, and gradients on any backend."""

import dataclasses

import numpy as np
import pytest

import anchorcore as ac
from anchorcore_backends.arrays import to_numpy
from tests.backends import BACKENDS

POINTS = ac.anchors.points((24, 40), [8, 16])
CLASS_COUNT = 5

with_gradients = pytest.mark.parametrize(
    "backend",
    [backend for backend in BACKENDS if backend.library in ("torch", "cuda")],
    ids=str,
    indirect=True,
)


@dataclasses.dataclass
class LossInputs:
    """Three images of three objects, with positive, negative and ignored anchors."""

    index: np.ndarray
    ignored: np.ndarray
    quality: np.ndarray
    boxes: np.ndarray
    labels: np.ndarray
    logits: np.ndarray

    def create_match(self, backend):
        index, ignored, quality = map(backend, (self.index, self.ignored, self.quality))
        points = POINTS.to(quality)
        return ac.assign.Match(index, ignored, quality, points.boxes, 3, points)


def create_inputs():
    rng, shape = np.random.default_rng(0), (3, len(POINTS))
    index = np.maximum(rng.integers(-4, 3, shape), -1)
    index[1] = -1
    corners = rng.uniform(0, 20, (3, 3, 2))
    boxes = np.concatenate([corners, corners + rng.uniform(4, 20, (3, 3, 2))], -1)
    return LossInputs(
        index=index,
        ignored=(index < 0) & (rng.random(shape) < 0.3),
        quality=rng.random(shape, np.float32),
        boxes=boxes.astype(np.float32),
        labels=rng.integers(1, CLASS_COUNT, (3, 3)),
        logits=rng.normal(0, 3, (*shape, CLASS_COUNT)).astype(np.float32),
    )


def compute_with_gradient(function, x):
    """Return ``function(x)`` and the gradient of its sum, in NumPy, for a tensor `x`."""
    x = x.detach().requires_grad_()
    loss = function(x)
    loss.sum().backward()
    return to_numpy(loss), to_numpy(x.grad.double())
