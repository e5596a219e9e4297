"""Inputs for property tests.

Hypothesis draws a seed and a distribution, and NumPy fills the array, which is fast for hundreds
of boxes. Callers fix the shape, since JAX recompiles for each.
"""

import numpy as np
from hypothesis import strategies as st

generators = st.integers(0, 2**32 - 1).map(np.random.default_rng)
thresholds = st.sampled_from([0.0, 0.25, 1 / 3, 0.5, 1.0]) | st.floats(
    0, 1, width=32, allow_subnormal=False
)


def random_boxes(rng, *shape, extent=100.0, largest=40.0, dtype=np.float32):
    low = rng.uniform(-0.1 * extent, extent, (*shape, 2))
    return np.concatenate([low, low + rng.uniform(0.02, 1, low.shape) * largest], -1).astype(dtype)


@st.composite
def boxes(draw, *shape, empty=True, broken=False, dtype=np.float32):
    """Draw boxes, often on a coarse lattice so that they tie, touch and repeat.

    `empty` allows lines, points and inverted boxes; `broken` allows NaN and infinity.
    """
    rng = draw(generators)
    x = random_boxes(rng, *shape, largest=draw(st.sampled_from([10, 40, 120])), dtype=dtype)
    if step := draw(st.sampled_from([0, 5, 20])):
        x = np.concatenate([np.floor(x[..., :2] / step), np.ceil(x[..., 2:] / step)], -1) * step
    if empty and draw(st.booleans()):
        for source in ([0, 1, 0, 3], [0, 1, 0, 1], [2, 1, 0, 3], [2, 3, 0, 1]):
            x = np.where(rng.random((*shape, 1)) < 0.05, x[..., source], x)
    if broken and draw(st.booleans()):
        x = np.where(rng.random(x.shape) < 0.03, rng.choice([np.nan, np.inf, -np.inf], x.shape), x)
    return x.astype(dtype)


@st.composite
def scores(draw, *shape, broken=False, dtype=np.float32):
    """Draw scores from 0 to 1, often with many ties."""
    rng = draw(generators)
    x = rng.random(shape)
    if levels := draw(st.sampled_from([0, 3, 20])):
        x = np.ceil(x * levels) / levels
    if broken and draw(st.booleans()):
        x = np.where(rng.random(shape) < 0.03, rng.choice([np.nan, np.inf, -np.inf], shape), x)
    return x.astype(dtype)
