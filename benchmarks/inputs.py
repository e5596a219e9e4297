"""Seeded synthetic inputs."""

import numpy as np


def generate_boxes(*shape, extent=1000.0, largest=150.0, seed=0):
    """Scatter float32 boxes uniformly over a square."""
    rng = np.random.default_rng([seed, *shape])
    low = rng.uniform(0, extent, (*shape, 2))
    wh = rng.uniform(largest / 20, largest, low.shape)
    return np.concatenate([low, low + wh], -1).astype(np.float32)


def generate_objects(*shape, image_size=(640, 640), seed=0):
    """Draw objects inside an image, with sides from 2% to 60% of it, log-uniformly."""
    rng, limits = np.random.default_rng([seed, *shape]), np.array(image_size[::-1])
    scale = np.exp(rng.uniform(np.log(0.03), np.log(0.42), (*shape, 1)))
    wh = scale * np.exp(rng.uniform(-0.35, 0.35, (*shape, 2))) * limits
    low = rng.random(wh.shape) * (limits - wh)
    return np.concatenate([low, low + wh], -1).astype(np.float32)


def generate_clustered_boxes(n, per_object=20, seed=0):
    """Simulate a detector's candidates: jittered copies of some objects, with distinct scores."""
    rng = np.random.default_rng([seed, n])
    base = generate_boxes(max(n // per_object, 1), seed=seed)
    base = base[rng.integers(len(base), size=n)]
    jitter = rng.normal(0, 0.08, (n, 4)) * np.tile(base[:, 2:] - base[:, :2], 2)
    return (base + jitter).astype(np.float32), ((rng.permutation(n) + 1) / n).astype(np.float32)
