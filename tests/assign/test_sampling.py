import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import anchorcore as ac
from tests import strategies
from tests.marks import not_on_jax

SHAPE = (3, 40)


def create_match(codes, convert=np.asarray):
    """Make a match from object indices, with -1 for negative and -2 for ignored anchors."""
    arrays = (
        np.maximum(codes, -1),
        codes == -2,
        np.zeros(codes.shape),
        np.zeros((codes.shape[-1], 4)),
    )
    return ac.assign.Match(*map(convert, arrays), 2)


@st.composite
def draw_codes(draw):
    rng = draw(strategies.generators)
    shares = rng.dirichlet([0.5, 1, 0.3, 0.3], SHAPE[0])
    return np.stack([rng.choice([-2, -1, 0, 1], SHAPE[1], p=p) for p in shares])


@not_on_jax
@given(
    codes=draw_codes(),
    loss=strategies.scores(*SHAPE, broken=True),
    ratio=st.sampled_from([0, 0.5, 3, 1e9]),
    at_least=st.sampled_from([0, 2, 99]),
)
def test_mining_keeps_the_hardest_negatives(backend, codes, loss, ratio, at_least):
    match = create_match(codes, backend)
    mined = ac.assign.hard_negatives(match, backend(loss), ratio=ratio, at_least=at_least)
    expected = np.zeros(SHAPE, bool)
    for image_codes, losses, kept in zip(codes, loss, expected, strict=True):
        order = [n for n in np.argsort(-losses, kind="stable") if image_codes[n] == -1]
        quota = max(int(ratio * (image_codes >= 0).sum()), at_least)
        kept[[n for n in order if np.isfinite(losses[n])][:quota]] = True
    backend.assert_equal(mined.negative, expected)
    backend.assert_equal(mined.index, np.maximum(codes, -1))


@not_on_jax
@given(codes=draw_codes(), seed=st.integers(0, 99), sizes=st.sampled_from([(16, 0.25), (99, 1.0)]))
def test_sample_is_balanced_and_equal_on_every_backend(backend, codes, seed, sizes):
    (count, fraction), options = sizes, {"count": sizes[0], "positive_fraction": sizes[1]}
    sampled = ac.assign.sample(create_match(codes, backend), seed=seed, **options)
    index, positive, negative = map(
        backend.numpy, (sampled.index, sampled.positive, sampled.negative)
    )
    positives = np.minimum((codes >= 0).sum(1), int(count * fraction))
    assert (positive.sum(1) == positives).all()
    assert (negative.sum(1) == np.minimum((codes == -1).sum(1), count - positives)).all()
    assert (index[positive] == codes[positive]).all()
    assert (codes[negative] == -1).all()
    with ac.engine("array"):
        expected = ac.assign.sample(
            create_match(codes), seed=np.random.default_rng(seed), **options
        )
    backend.assert_equal(sampled.ignored, expected.ignored)


def test_candidates_have_equal_probability():
    codes = np.tile([0, -1, -1, -2, -1, 1, -1, 0, -1, -1, -1], (4000, 1))
    sampled = ac.assign.sample(create_match(codes), seed=0, count=5, positive_fraction=0.4)
    expected = np.select([codes[0] >= 0, codes[0] == -1], [2 / 3, 3 / 7])
    np.testing.assert_allclose((~sampled.ignored).mean(0), expected, atol=0.03)


def test_sample_advances_generator():
    match, rng = create_match(np.full(1000, -1)), np.random.default_rng(0)
    first, second = (ac.assign.sample(match, seed=rng, count=20).negative for _ in range(2))
    assert (first & second).sum() < 5


@not_on_jax
@pytest.mark.parametrize("shape", [(0,), (2, 0), (0, 5), (5,)])
def test_quota_of_zero_keeps_no_negative(backend, shape):
    match, nothing = create_match(np.full(shape, -1), backend), np.zeros(shape, bool)
    backend.assert_equal(ac.assign.sample(match, seed=0, count=0).negative, nothing)
    backend.assert_equal(ac.assign.hard_negatives(match, backend(np.ones(shape))).negative, nothing)


def test_invalid_arguments_raise():
    match = create_match(np.full(5, -1))
    with pytest.raises(ValueError, match=r"loss must have shape \(5,\)"):
        ac.assign.hard_negatives(match, np.ones((5, 2)))
    with pytest.raises(TypeError, match="match must be an assigner's Match"):
        ac.assign.sample(match.index, seed=0)
    with pytest.raises(TypeError, match="seed must be an integer"):
        ac.assign.sample(match, seed=None)
    with pytest.raises(ValueError, match="positive_fraction must be from 0 to 1"):
        ac.assign.sample(match, seed=0, positive_fraction=25)


def test_anchors_have_equal_probability_across_seeds():
    match = create_match(np.full(12, -1))
    kept = [ac.assign.sample(match, seed=seed, count=3).negative for seed in range(2000)]
    np.testing.assert_allclose(np.mean(kept, 0), 0.25, atol=0.035)


def test_images_get_different_samples():
    first, second = ac.assign.sample(create_match(np.full((2, 4096), -1)), seed=0).negative
    assert (first & second).sum() < 40  # 16 are expected


def test_sample_is_equal_with_32_bit_integers():
    jax = pytest.importorskip("jax")
    codes = np.random.default_rng(0).integers(-2, 1, 3000)
    with jax.enable_x64(False):
        actual = ac.assign.sample(create_match(codes, jax.numpy.asarray), seed=3).ignored
    np.testing.assert_array_equal(actual, ac.assign.sample(create_match(codes), seed=3).ignored)


@not_on_jax
def test_diverged_loss_makes_quality_nan(backend):
    match, loss = create_match(np.full(4, -1), backend), np.array([np.nan, np.inf, -np.inf, 1])
    mined = ac.assign.hard_negatives(match, backend(loss), at_least=4)
    backend.assert_equal(mined.quality, [np.nan, np.nan, 0, 0])


def test_mined_quality_has_neither_gradient_nor_dtype_of_loss():
    torch = pytest.importorskip("torch")
    match = ac.assign.max_iou(torch.tensor([[0.0, 0, 9, 9], [20, 0, 29, 9]]), [[0, 0, 9, 9]])
    loss = torch.ones(2, dtype=torch.float64, requires_grad=True)
    quality = ac.assign.hard_negatives(match, loss).quality
    assert (quality.dtype, quality.requires_grad) == (torch.float32, False)
