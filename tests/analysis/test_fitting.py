import itertools

import numpy as np
import pytest

import anchorcore as ac

THREE_SIZES = [[10, 20], [30, 30], [60, 40]]
STRIDES = (8, 16, 32, 64, 128)


def compute_ratio_fitness(wh, anchors, limit=4):
    with np.errstate(divide="ignore"):
        ratios = wh[:, None] / anchors
        best = np.minimum(ratios, 1 / ratios).min(axis=2).max(axis=1)
    return np.mean(best * (best > 1 / limit))


def compute_iou_fitness(wh, anchors):
    intersection = np.minimum(wh[:, None], anchors).prod(axis=2)
    return np.mean(
        np.max(intersection / (wh.prod(1)[:, None] + anchors.prod(1) - intersection), axis=1)
    )


FITNESS = {"ratio": compute_ratio_fitness, "iou": compute_iou_fitness}


def sample_sizes(count, seed=0):
    rng = np.random.default_rng(seed)
    return np.exp(rng.normal(4, 0.8, (count, 1)) + rng.normal(0, 0.3, (count, 2)))


@pytest.mark.parametrize("metric", FITNESS)
def test_recovers_distinct_sizes(backend, metric):
    wh = backend.floats(THREE_SIZES[::-1] * 50)
    backend.assert_equal(ac.fit_anchors(wh, 3, metric=metric), THREE_SIZES)


def test_rejects_more_anchors_than_sizes():
    with pytest.raises(ValueError, match="distinct box sizes, 3, got 9"):
        ac.fit_anchors(THREE_SIZES * 50, 9)


def test_nearly_equal_sizes_give_requested_count():
    wh = 32 + np.random.default_rng(0).random((50_000, 2)) * 1e-4
    np.testing.assert_allclose(ac.fit_anchors(wh, 9), np.full((9, 2), 32), atol=1e-3)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_preserves_dtype(dtype):
    assert ac.fit_anchors(np.array(THREE_SIZES, dtype), 2).dtype == dtype


def test_ignores_empty_and_non_finite_rows():
    invalid_rows = [[0, 5], [-3, -3], [np.nan, 4], [np.inf, np.inf]]
    np.testing.assert_array_equal(ac.fit_anchors(invalid_rows * 99 + THREE_SIZES, 3), THREE_SIZES)


@pytest.mark.parametrize("metric", FITNESS)
@pytest.mark.parametrize("seed", range(4))
def test_matches_exhaustive_search(metric, seed):
    wh, fitness = sample_sizes(14, seed), FITNESS[metric]
    best = max(fitness(wh, np.array(rows)) for rows in itertools.combinations(wh, 3))
    assert fitness(wh, ac.fit_anchors(wh, 3, metric=metric)) >= best - 1e-6


def test_maximizes_requested_metric():
    wh = sample_sizes(3000)
    by_ratio, by_iou = (ac.fit_anchors(wh, 4, metric=metric) for metric in FITNESS)
    assert compute_ratio_fitness(wh, by_ratio) > compute_ratio_fitness(wh, by_iou)
    assert compute_iou_fitness(wh, by_iou) > compute_iou_fitness(wh, by_ratio)
    tight = ac.fit_anchors(wh, 4, max_ratio=1.3)
    assert compute_ratio_fitness(wh, tight, 1.3) > compute_ratio_fitness(wh, by_ratio, 1.3)


def test_result_is_invariant_to_order_and_unit():
    wh = sample_sizes(20_000)
    anchors = ac.fit_anchors(wh, 9, seed=3)
    np.testing.assert_array_equal(ac.fit_anchors(wh[::-1], 9, seed=3), anchors)
    assert (np.diff(anchors.prod(axis=1)) > 0).all()
    normalized = ac.fit_anchors(wh / 640, 9, seed=3) * 640
    assert compute_ratio_fitness(wh, normalized) == pytest.approx(
        compute_ratio_fitness(wh, anchors), abs=2e-3
    )


@pytest.mark.parametrize(
    ("name", "autoanchor"),
    [
        ("voc0712_trainval", 0.749),
        ("widerface_val", 0.8153),
        ("bccd", 0.9123),
        ("coco_val", 0.7004),
    ],
)
def test_fitness_exceeds_autoanchor(data, name, autoanchor):
    gt = np.load(data / "gt" / f"{name}.npz")
    scale = 640 / gt["image_wh"].max(axis=1)[gt["image_index"], None]
    wh = (gt["boxes"][:, 2:] - gt["boxes"][:, :2]) * scale
    assert compute_ratio_fitness(wh, ac.fit_anchors(wh, 9)) > autoanchor


@pytest.mark.parametrize(
    ("wh", "options", "message"),
    [
        ([], {}, "wh must have a box of positive, finite size"),
        ([[0, 0]], {}, "got none among 1 rows"),
        ([[0, 0, 4, 4]], {}, r"wh must have shape \(N, 2\)"),
        (THREE_SIZES, {"count": 0}, "count must be at least 1"),
        (THREE_SIZES, {"count": 129}, "count must be at most 128"),
        (THREE_SIZES, {"metric": "kmeans"}, "metric must be one of 'ratio', 'iou'"),
        (THREE_SIZES, {"max_ratio": 0.25}, "max_ratio must be above 1"),
    ],
)
def test_error_names_invalid_argument(wh, options, message):
    with pytest.raises(ValueError, match=message):
        ac.fit_anchors(wh, **{"count": 1, **options})


def test_pyramid_recovers_exact_shapes(backend):
    wh = backend.floats([[32, 128], [128, 32], [64, 256], [256, 64]])
    fit = ac.fit_pyramid(wh, strides=[2, 4], num_sizes=1, num_ratios=2)
    backend.assert_equal(fit.sizes, [[64], [128]])
    backend.assert_equal(fit.ratios, [0.25, 4])
    backend.assert_equal(fit.scales, [32])


def test_fitted_pyramid_matches_more_small_boxes():
    wh = sample_sizes(300) / 4
    low = np.random.default_rng(1).uniform(0, 200, wh.shape)
    boxes = np.concatenate([low, low + wh], axis=1).astype(np.float32)
    fit = ac.fit_pyramid(wh, strides=STRIDES)
    np.testing.assert_array_equal(ac.fit_pyramid(wh, strides=STRIDES).sizes, fit.sizes)
    fitted = ac.anchors.pyramid(
        256, sizes=fit.sizes, ratios=fit.ratios, strides=STRIDES, convention="mmdet"
    )
    default = ac.anchors.retinanet(256, convention="mmdet")
    before, after = (np.mean(ac.iou(boxes, a.boxes).max(axis=1) >= 0.5) for a in (default, fitted))
    assert before < 0.35 < 0.5 < after


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strides": []}, "strides must hold at least 1"),
        ({"strides": [8, 0]}, "strides must be positive"),
        ({"num_sizes": 17}, "num_sizes must be at most 16"),
        ({"num_ratios": 0}, "num_ratios must be at least 1"),
        ({"positive": 50}, "positive must be from 0 to 1"),
    ],
)
def test_pyramid_error_names_invalid_argument(options, message):
    with pytest.raises(ValueError, match=message):
        ac.fit_pyramid(THREE_SIZES, **{"strides": STRIDES, **options})


def test_recall_weight_keeps_rare_shapes_matched():
    wh = np.array([[10, 10]] * 50 + [[14, 14]] * 49 + [[200, 200]])
    np.testing.assert_array_equal(ac.fit_anchors(wh, 2), [[10, 10], [14, 14]])
    np.testing.assert_array_equal(ac.fit_anchors(wh, 2, recall_weight=20), [[10, 10], [200, 200]])
