"""Rotated boxes for property tests, and their overlaps by shapely."""

import numpy as np
import shapely
from hypothesis import settings
from hypothesis import strategies as st

from tests.strategies import generators

#: For tests whose matrices take shapely, or JAX's compiler, a while.
fewer = settings(max_examples=settings().max_examples // 4)


def random_boxes(rng, *shape, extent=100.0, largest=60.0):
    low, high = [0, 0, 1, 1, -7], [extent, extent, largest, largest, 7]
    return rng.uniform(low, high, (*shape, 5))


def on_lattice(rng, *shape, turns=4):
    """Draw boxes that often share edges and corners, touch or repeat."""
    low, high = [0, 0, 1, 1, -turns], [5, 5, 5, 5, turns]
    return rng.integers(low, high, (*shape, 5)) * [2, 2, 4, 4, 2 * np.pi / turns]


def moved(boxes, angle, shift):
    """Turn boxes about the origin, then shift them."""
    center = (boxes[..., 0] + 1j * boxes[..., 1]) * np.exp(1j * angle) + complex(*shift)
    columns = center.real, center.imag, boxes[..., 2], boxes[..., 3], boxes[..., 4] + angle
    return np.stack(columns, -1)


def swapped(boxes):
    """Write the same rectangles with their sides swapped and a quarter turn."""
    return boxes[..., [0, 1, 3, 2, 4]] + np.array([0, 0, 0, 0, np.pi / 2], boxes.dtype)


@st.composite
def boxes(draw, *shape, empty=True, broken=False, dtype=np.float32):
    """Draw boxes: scattered or on a lattice, perhaps turned and moved far away together."""
    rng, turns = draw(generators), draw(st.sampled_from([0, 4, 8]))
    x = on_lattice(rng, *shape, turns=turns) if turns else random_boxes(rng, *shape)
    if draw(st.booleans()):
        x = moved(x, rng.uniform(-3, 3), rng.uniform(-8000, 8000, 2))
    if empty and draw(st.booleans()):
        x[..., 2:4] *= rng.choice([1, 0, -1], (*shape, 2), p=[0.9, 0.05, 0.05])
    if broken and draw(st.booleans()):
        x = np.where(rng.random(x.shape) < 0.02, rng.choice([np.nan, np.inf, -np.inf], x.shape), x)
    return x.astype(dtype)


def corners(boxes):
    x, y, w, h, angle = np.moveaxis(np.asarray(boxes, np.float64)[..., None], -2, 0)
    offsets = np.maximum(w, 0) * [0.5, 0.5, -0.5, -0.5] + np.maximum(h, 0) * [
        0.5j,
        -0.5j,
        -0.5j,
        0.5j,
    ]
    points = x + 1j * y + offsets * np.exp(1j * angle)
    return np.stack([points.real, points.imag], -1)


def assert_same(a, b, atol=1e-9):
    """Require that boxes are the same rectangles, however they are written."""
    distances = abs(corners(a)[..., :, None, :] - corners(b)[..., None, :, :]).max(-1)
    np.testing.assert_allclose([distances.min(-1), distances.min(-2)], 0, atol=atol)


def aligned_iou(a, b, kind="iou"):
    """Return the overlaps of boxes that broadcast, with 0 for rows that are not finite."""
    a, b = (np.where(np.isfinite(x).all(-1, keepdims=True), x, 0) for x in (a, b))
    near = (a[..., 2:4] > 0).all(-1) & (b[..., 2:4] > 0).all(-1)
    a, b = corners(a), corners(b)
    near = near & ((a.min(-2) <= b.max(-2)) & (b.min(-2) <= a.max(-2))).all(-1)
    a, b = (x[near] for x in np.broadcast_arrays(shapely.polygons(a), shapely.polygons(b)))
    result = np.zeros(near.shape)
    # Without a grid, shapely too goes wrong on edges that all but coincide.
    shared = shapely.area(shapely.intersection(a, b, grid_size=1e-10))
    result[near] = shared / (shapely.area(a) + (kind == "iou") * (shapely.area(b) - shared))
    return result


def iou(a, b, kind="iou"):
    return aligned_iou(a[..., :, None, :], b[..., None, :, :], kind)


def assigned(overlaps, positive, negative):
    """Return the index and the ignored mask for an anchors x objects matrix, with rescue."""
    overlaps = overlaps.round(8)  # so that equal areas tie
    best = overlaps.max(1)
    index = np.where(best >= positive, overlaps.argmax(1), -1)
    for j, column in enumerate(overlaps.T):
        index[(column == column.max()) & (column > 0)] = j
    return index, (index < 0) & (best >= negative)
