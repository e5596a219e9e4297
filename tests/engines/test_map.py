"""Maps and reductions with tables, ranges and every operation, on every engine."""

import math

import numpy as np
import pytest

import anchorcore as ac
from anchorcore_backends import primitives
from anchorcore_backends.primitives import Range, Table
from tests.backends import BACKENDS, KERNEL_BACKENDS


@pytest.fixture(params=list(dict.fromkeys(BACKENDS + KERNEL_BACKENDS)), ids=str)
def backend(request):
    with ac.engine(request.param.engine):
        yield request.param


def read_tables(xp, index, anchor, labels, scores, boxes):
    return {
        "label": labels[index],
        "score": scores[anchor, labels[index]],
        "box": boxes.get_row(index),
    }


@pytest.mark.parametrize(("anchor_count", "object_count"), [(37, 5), (2, 1), (3, 0)])
def test_tables_are_read_by_computed_index(backend, anchor_count, object_count):
    rng = np.random.default_rng(0)
    index = rng.integers(-1, object_count + 1, (17, anchor_count))
    labels = rng.integers(-1, 4, (17, object_count))
    scores = rng.random((17, 3, anchor_count), np.float32)
    boxes = rng.random((object_count, 4), np.float32)
    tables = [
        Table(backend(labels), 1, -1),
        Table(backend(scores).mT, 2, math.nan),
        Table(backend(boxes), 2),
    ]
    result = primitives.map_rows(read_tables, values=[backend(index), Range(anchor_count), *tables])
    label = np.take_along_axis(np.pad(labels, [(0, 0), (0, 1)], constant_values=-1), index, 1)
    scores = np.pad(scores, [(0, 0), (0, 1), (0, 0)], constant_values=np.nan)
    backend.assert_equal(result["label"], label)
    backend.assert_equal(result["score"], np.take_along_axis(scores, label[:, None], 1)[:, 0])
    backend.assert_equal(result["box"], np.pad(boxes, [(0, 1), (0, 0)])[index])


def divide_integers(xp, flat, row, divisor):
    return (flat - 20) // divisor, (flat - 20) % divisor, row


def test_ranges_count_along_their_axes_and_division_rounds_down(backend):
    divisor = np.array([3, -4, 1, 7, -1])
    values = [Range((9, 5)), Range(9, -2), backend(divisor)]
    flat, row = np.arange(45).reshape(9, 5) - 20, np.arange(9)[:, None]
    expected = np.broadcast_arrays(flat // divisor, flat % divisor, row)
    backend.assert_equal(primitives.map_rows(divide_integers, values=values), np.stack(expected, 2))


def compute_logistic_functions(xp, x):
    return xp.sigmoid(x), xp.softplus(x), xp.log1p(xp.abs(x))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_logistic_functions_are_accurate_at_extremes(backend, dtype):
    x = np.array([-80, -20, -1, -1e-9, 0, 1e-9, 0.3, 20, 200, np.inf, np.nan])
    with np.errstate(invalid="ignore"):
        expected = 1 / (1 + np.exp(-x)), np.logaddexp(x, 0), np.log1p(np.abs(x))
    actual = primitives.map_rows(compute_logistic_functions, values=[backend(x.astype(dtype))])
    backend.assert_close(actual, np.stack(expected, 1), rtol=8 * np.finfo(dtype).eps, atol=0)


def weigh_entries(xp, x, column, weights):
    return {"sum": x * weights[column], "count": xp.astype(x > 0, xp.int64)}


@pytest.mark.parametrize("axis_count", [1, 2, None])
@pytest.mark.parametrize("shape", [(3, 50, 21), (2, 1, 1), (2, 0, 3), (1, 4000, 40)], ids=str)
def test_map_reduce_sums_any_layout(backend, shape, axis_count):
    rng = np.random.default_rng(0)
    x, weights = rng.integers(-9, 9, shape).astype(np.float32), np.arange(shape[2], dtype="f")
    axes = tuple(range(-(axis_count or 3), 0))
    for operand in (backend(x), backend(x.swapaxes(1, 2).copy()).mT):
        values = [operand, Range(shape[2]), Table(backend(weights), 1)]
        sums = primitives.map_reduce(weigh_entries, values=values, axis_count=axis_count)
        backend.assert_equal(sums["sum"], (x * weights).sum(axes))
        backend.assert_equal(sums["count"], (x > 0).sum(axes))


def test_a_long_sum_keeps_float32_accuracy(backend, monkeypatch):
    if backend.engine == "triton":
        monkeypatch.setattr("anchorcore_backends.engines.triton.reduce.MAX_SERIAL_WORK", 1000)
    count = 100_001 if backend.library == "torch" and backend.engine == "triton" else 3_000_001
    total = primitives.map_reduce(lambda xp, x: x + 0.1, values=[backend(np.zeros(count, "f"))])
    backend.assert_close(total, 0.1 * count, rtol=2e-6)


def test_log_sum_exp_handles_large_and_infinite_entries(backend):
    x = np.random.default_rng(0).normal(0, 50, (2, 5, 70)).astype(np.float32)
    x[0, 0], x[0, 1, 1:], x[1, 0, 3], x[1, 1, 3] = -np.inf, -np.inf, np.inf, np.nan
    with np.errstate(invalid="ignore"):
        expected = np.logaddexp.reduce(x, axis=-1)
    for operand in (backend(x), backend(x.swapaxes(1, 2).copy()).mT):
        backend.assert_close(primitives.log_sum_exp(operand), expected)
    backend.assert_close(primitives.log_sum_exp(backend(x[1, 2])), expected[1, 2])


def test_a_replayed_plan_reads_each_calls_own_arrays(backend):
    a, b = backend.floats([[0, 0, 4, 3]]), backend.floats([[1, 0, 5, 3]])
    for first, second, expected in [(a, a, 1), (a, b, 0.6), (b, b, 1), (b, a, 0.6)]:
        backend.assert_close(ac.aligned_iou(first, second), [expected])
        backend.assert_close(ac.iou(first, second), [[expected]])
