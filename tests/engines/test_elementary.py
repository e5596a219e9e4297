"""The compiled engine's own exp, log and trigonometry, against NumPy's."""

import numpy as np
import pytest

import anchorcore as ac
from anchorcore_backends import primitives

pytest.importorskip("numba")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["exp", "log", "atan", "atan2", "sin", "cos", "sqrt", "round"])
def test_error_is_at_most_four_ulps(name, dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    special = np.array([0, -0.0, 1, -1, np.inf, -np.inf, np.nan, info.max, info.smallest_subnormal])
    all_magnitudes = rng.choice([-1, 1], 20_000) * 2.0 ** rng.uniform(
        info.minexp, info.maxexp - 1, 20_000
    )
    samples = np.concatenate(
        [all_magnitudes, rng.normal(0, 2, 20_000), rng.normal(0, info.maxexp, 20_000)]
    )
    samples = np.concatenate(
        [np.arange(-50, 51) * (np.pi / 2), rng.uniform(-70, 70, 20_000), samples]
    )
    x = np.concatenate([np.repeat(special, 9), samples]).astype(dtype)
    y = np.concatenate([np.tile(special, 9), samples[::-1] * 0.5]).astype(dtype)
    y[-10_000:] = x[-10_000:] * rng.normal(0, 2, 10_000)
    args = [x, y] if name == "atan2" else [x]
    with ac.engine("numba"):
        actual = primitives.map_rows(lambda xp, *args: getattr(xp, name)(*args), values=args)
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(*(arg.astype(np.float64) for arg in args)).astype(dtype)
    np.testing.assert_allclose(actual, expected, rtol=4 * info.eps, atol=info.smallest_normal)
