"""Every loop shape, on every backend, against the dense matrix."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import anchorcore as ac
from anchorcore import formulas
from anchorcore_backends import primitives
from anchorcore_backends.results import Lookup
from tests import naive, strategies
from tests.engines.test_select import check_suppression
from tests.engines.tiling import patch_tile_size
from tests.marks import not_on_jax


def nearness(xp, a, b, scale):
    return -scale * (xp.abs(a[0] - b[0]) + xp.abs(a[1] - b[1]))


@ac.bounded(formulas.corners, formulas.corners)
def weighted_iou(xp, a, b, weight):
    return formulas.iou(xp, a, b) * weight


@np.errstate(all="ignore")
def case(name, a, b, backend):
    """Return a loop's arguments, and the matrix with the outside value where none is chosen."""
    rng = np.random.default_rng(0)
    if name == "dense":
        matrix = -2 * np.abs(a[:, None, :2] - b[:, None, :, :2]).sum(-1)
        usable = naive.finite(a)[:, None] & naive.finite(b)[:, None]
        return (
            (nearness, backend(a), backend(b), 2.0),
            {},
            np.where(usable, matrix, -np.inf),
            -np.inf,
        )
    matrix = np.stack([naive.iou(a, own) for own in b])
    if name == "bounded":
        return (formulas.iou, backend(a), backend(b)), {}, matrix, 0
    table = rng.integers(0, 3, (len(b), len(a), 5)).astype(a.dtype)
    keys = rng.integers(-1, 6, b.shape[:2])
    weights = np.take_along_axis(np.pad(table, [(0, 0), (0, 0), (0, 1)]), keys[:, None], 2)
    lookup = Lookup(backend(table), backend(keys))
    return (weighted_iou, backend(a), backend(b)), {"lookup": lookup}, matrix * weights, 0


CASES = pytest.mark.parametrize("name", ["bounded", "dense", "lookup"])
MANY, FEW = strategies.boxes(530, broken=True), strategies.boxes(2, 9, broken=True)


def check_best(backend, name, a, b):
    args, options, matrix, outside = case(name, a, b, backend)
    best = primitives.find_best_pairs(*args, **options, mark="all")
    for axis, value, index in ((2, *best[:2]), (1, *best[2:4])):
        backend.assert_equal(value, matrix.max(axis))
        backend.assert_equal(index, np.where(matrix.max(axis) > outside, matrix.argmax(axis), -1))
    attained = (matrix == matrix.max(1, keepdims=True)) & (matrix > outside)
    backend.assert_equal(best.marked_column, np.where(attained, np.arange(b.shape[1]), -1).max(2))


def check_top_k(backend, name, a, b, k):
    args, options, matrix, outside = case(name, a, b, backend)
    top = primitives.find_top_k(*args, **options, k=k)
    matrix = np.pad(matrix.swapaxes(1, 2), [(0, 0), (0, 0), (0, k)], constant_values=outside)
    order = np.argsort(-matrix, kind="stable")[..., :k]
    values = np.take_along_axis(matrix, order, 2)
    backend.assert_equal(top.values, values)
    backend.assert_equal(top.index, np.where(values > outside, order, -1))


def check_pairs(backend, a, b, threshold):
    found = primitives.find_pairs_above(formulas.iou, backend(a), backend(b), threshold=threshold)
    matrix = naive.iou(a, b)
    first, second = np.nonzero(matrix > np.float32(threshold))
    for actual, expected in zip(found, (first, second, matrix[first, second]), strict=True):
        backend.assert_equal(actual, expected)


@CASES
@given(a=MANY, b=FEW)
def test_best(backend, name, a, b):
    check_best(backend, name, a, b)


@CASES
@given(a=MANY, b=FEW, k=st.sampled_from([3, 20]))
def test_top_k(backend, name, a, b, k):
    check_top_k(backend, name, a, b, k)


@not_on_jax  # it would recompile for each result length
@given(a=MANY, b=strategies.boxes(40, broken=True), threshold=strategies.thresholds)
def test_pairs_above(backend, a, b, threshold):
    check_pairs(backend, a, b, threshold)


def test_pairs_above_excludes_overlap_equal_to_threshold(backend):
    a = backend([[0.0, 0, 4, 2], [9, 9, 10, 10], [0, 0, 2, 2]])
    b = backend([[0.0, 0, 2, 2], [0, 0, 3, 2]])
    pairs = primitives.find_pairs_above(formulas.iou, a, b, threshold=0.5)
    backend.assert_equal(pairs.first, [0, 2, 2])
    backend.assert_equal(pairs.second, [1, 0, 1])
    backend.assert_close(pairs.values, [3 / 4, 1, 2 / 3])


@not_on_jax
def test_results_do_not_depend_on_the_tile_size(backend, monkeypatch):
    if backend.engine in ("numba", "triton"):
        pytest.skip("compiled kernels do not use get_tile_size")
    queries = patch_tile_size(monkeypatch, 400)
    rng = np.random.default_rng(1)
    a, b = (np.round(strategies.random_boxes(rng, *shape), -1) for shape in ([300], [2, 9]))
    check_best(backend, "lookup", a, b)
    check_top_k(backend, "bounded", a, b, 3)
    check_pairs(backend, a, b[0], 0.1)
    check_suppression(
        backend, a[None], rng.random((1, 300), np.float32), np.zeros(300, int), 0.3, 300
    )
    backend.assert_equal(
        primitives.map_pairs(formulas.iou, backend(a), backend(b[0])), naive.iou(a, b[0])
    )
    assert queries


@pytest.mark.parametrize(("row_count", "column_count"), [(50, 6), (6, 50)])
def test_broadcast_map_is_evaluated_in_tiles(backend, monkeypatch, row_count, column_count):
    if backend.engine in ("numba", "triton"):
        pytest.skip("compiled kernels do not use get_tile_size")
    patch_tile_size(monkeypatch, 100)
    tile_sizes = []

    def combine_values(xp, a, b):
        tile_sizes.append(a.shape[0] * b.shape[0])
        return {"sum": a + b, "pair": (a * b, a)}

    a, b = np.float32(range(row_count))[:, None], np.float32(range(column_count))
    result = primitives.map_rows(combine_values, values=(backend(a), backend(b)))
    assert max(tile_sizes) <= 100
    backend.assert_equal(result["sum"], a + b)
    backend.assert_equal(result["pair"], np.stack([a * b, a + 0 * b], axis=-1))


@pytest.mark.parametrize("shape", [(0, 5, 3), (2, 0, 3), (2, 5, 0)], ids=str)
def test_empty_input(backend, shape):
    count, n, m = shape
    a, b = backend.floats(np.ones((n, 4))), backend.floats(np.ones((count, m, 4)))
    backend.assert_equal(primitives.map_pairs(formulas.iou, a, b), np.zeros(shape))
    best = primitives.find_best_pairs(formulas.iou, a, b, mark="all")
    backend.assert_equal(best.marked_column, np.full((count, n), -1))
    backend.assert_equal(best.column_value, np.zeros((count, m)))
    backend.assert_equal(
        primitives.find_top_k(formulas.iou, a, b, k=2).index, np.full((count, m, 2), -1)
    )
    kept = primitives.suppress_rows(formulas.iou, b, b[..., 0], threshold=0.5, limit=4, padded=True)
    assert kept.shape == (count, 4)
    assert primitives.select_candidates(b, b, 0.5).index.shape[0] == count
    assert primitives.gather_rows(b, kept).shape == (count, 4, 4)


def test_gather_and_scatter(backend):
    index = backend([[2, -1, 0, 2], [1, 1, -1, -1]])
    backend.assert_equal(
        primitives.gather_values(backend([5, 6, 7]), index, -9), [[7, -9, 5, 7], [6, 6, -9, -9]]
    )
    wide = np.arange(120.0).reshape(2, 3, 20)
    backend.assert_equal(
        primitives.gather_rows(backend(wide), index)[1, 1:3, :], [wide[1, 1], [0] * 20]
    )
    values = backend([1, 2, 3, 4])
    backend.assert_equal(
        primitives.scatter_reduce(values, index, 3, "add", 0), [[3, 0, 5], [0, 3, 0]]
    )
    backend.assert_equal(
        primitives.scatter_reduce(values, index, 3, "max", -1), [[3, -1, 4], [-1, 2, -1]]
    )
    backend.assert_equal(
        primitives.scatter_reduce(values, index, 3, "min", 9), [[3, 9, 1], [9, 1, 9]]
    )


def mixed(xp, row, count, flag, scale):
    total = sum(row[1:], row[0]) * scale + xp.astype(count, row[0].dtype)
    return {
        "row": (total, *row[::-1], 1.0),
        "count": xp.where(flag, count * 2, xp.astype(xp.floor(row[0]), xp.int64)),
        "flag": ~flag | (count > 3),
    }


@pytest.mark.parametrize(("n", "width"), [(1, 1), (37, 3), (16, 11), (70_001, 4)])
def test_map_broadcasts_mixes_dtypes_and_reads_any_layout(backend, n, width):
    rng = np.random.default_rng(0)
    rows = rng.integers(-9, 9, (2, 1, n, width)).astype(np.float32)
    count, flag = rng.integers(0, 9, (3, 1)), rng.random(n) < 0.5
    layouts = [backend(rows), backend(rows.swapaxes(2, 3).copy()).mT]
    layouts.append(backend(np.repeat(rows, 2, axis=3))[..., ::2])
    for x in layouts:
        result = primitives.map_rows(mixed, x, values=[backend(count), backend(flag), 0.5])
        columns = np.broadcast_arrays(rows.sum(3) / 2 + count, *np.unstack(rows, axis=3)[::-1], 1)
        backend.assert_equal(result["row"], np.stack(columns, 3))
        backend.assert_equal(result["count"], np.where(flag, count * 2, rows[..., 0]))
        backend.assert_equal(result["flag"], np.broadcast_to(~flag | (count > 3), (2, 3, n)))


@ac.bounded(formulas.corners, formulas.corners)
def costly(xp, a, b):
    value = formulas.iof(xp, a, b)
    for _ in range(50):
        value = value * 0.5 + value * 0.25
    return value


@given(a=strategies.boxes(2, 70), b=strategies.boxes(200))
def test_a_costly_formula_skips_pairs_and_keeps_nan(backend, a, b):
    a[0, 3, 1] = b[5, 2] = np.nan
    with ac.engine("portable"):
        expected = primitives.map_pairs(costly, a, b)
    backend.assert_close(primitives.map_pairs(costly, backend(a), backend(b)), expected, atol=0)


@ac.bounded(formulas.corners, formulas.corners)
def scaled_iou(xp, a, b, scale):
    return formulas.iou(xp, a, b) * scale


def test_parameters_reach_the_formula(backend):
    rows, scores = backend.floats([[0, 0, 4, 2], [0, 0, 2, 2]]), backend.floats([0.9, 0.8])
    backend.assert_equal(primitives.map_pairs(scaled_iou, rows, rows, 4.0), [[4, 2], [2, 4]])
    assert primitives.find_pairs_above(scaled_iou, rows, rows, 4.0, threshold=1.0).values.shape == (
        4,
    )
    for scale, kept in (4.0, [0]), (1.0, [0, 1]):
        backend.assert_equal(
            primitives.suppress_rows(scaled_iou, rows, scores, scale, threshold=0.6), kept
        )
