"""Deferred maps, marks and conflict resolution, against loops over the dense matrix."""

import numpy as np
import pytest

import anchorcore as ac
from anchorcore import formulas
from anchorcore_backends import primitives
from anchorcore_backends.results import Lookup
from tests import naive, strategies
from tests.backends import BACKENDS, KERNEL_BACKENDS

pytestmark = pytest.mark.parametrize(
    "backend",
    [x for x in dict.fromkeys([*BACKENDS, *KERNEL_BACKENDS]) if x.library != "jax"],
    ids=str,
    indirect=True,
)


def create_boxes(*shape, seed=0):
    """Return boxes on a coarse lattice, so that many overlaps tie."""
    boxes = strategies.random_boxes(np.random.default_rng(seed), *shape, extent=30, largest=40)
    return np.round(boxes, -1) + np.float32([0, 0, 10, 10])


@ac.bounded(formulas.corners, formulas.corners)
def compute_iou(xp, a, b, _entry):
    return formulas.iou(xp, a, b)


def return_entry(xp, a, b, entry):
    return entry + 0 * (a[0] + b[0])


def shift_box(xp, box, index, flag, step):
    shift = xp.where(flag, xp.astype(index, step.dtype) * step, 0.0)
    return tuple(x + shift for x in box)


@pytest.mark.parametrize("shape", [(), (2,), (2, 2)], ids=str)
def test_deferred_map_equals_evaluated_map(backend, shape):
    a, b, flags = create_boxes(20), create_boxes(*shape, 3, seed=1), np.arange(20) % 3 == 0
    values = primitives.Range(20), backend(flags), 0.5
    rows = primitives.defer_map(shift_box, backend(a), values=values)
    best = primitives.find_best_columns(formulas.iou, rows, backend(b))
    matrix = ac.iou(a + np.float32(flags * np.arange(20) * 0.5)[:, None], b)
    backend.assert_equal(best.value, matrix.max(-1))
    backend.assert_equal(best.index, np.where(matrix.max(-1) > 0, matrix.argmax(-1), -1))


@pytest.mark.parametrize("mark", ["all", "first"])
def test_only_maxima_that_reach_the_minimum_mark_rows(backend, mark):
    a, b = np.tile(create_boxes(12), (50, 1)), create_boxes(6, seed=1) + np.float32(1)
    matrix = naive.iou(a, b)
    minimum = float(np.sort(matrix.max(0))[3])
    best = primitives.find_best_pairs(
        formulas.iou, backend(a), backend(b), mark=mark, min_marked=minimum
    )
    expected = np.full(len(a), -1)
    for column, values in enumerate(matrix.T):
        if values.max() >= minimum:
            expected[np.flatnonzero(values == values.max())[: 1 if mark == "first" else None]] = (
                column
            )
    backend.assert_equal(best.marked_column, expected)


def test_dynamic_k_truncates_each_list(backend):
    a = np.tile(np.float32([0, 0, 10, 10]), (600, 1))
    b = np.float32([[0, 0, 10, 10, k] for k in (0, 2, 9)])
    top = primitives.find_top_k(formulas.iou, backend(a), backend(b), k=3, dynamic_k=True)
    backend.assert_equal(top.index, [[-1, -1, -1], [0, 1, -1], [0, 1, 2]])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("column_count", "k", "listed_only", "limit"),
    [(5, 4, False, None), (5, 18, True, 2), (34, 2, False, 1)],
)
def test_resolve_conflicts_equals_the_dense_rule(backend, column_count, k, listed_only, limit):
    rng = np.random.default_rng(k)
    a, b = create_boxes(40), create_boxes(2, column_count, seed=1)
    table = rng.integers(-1, 3, (2, 40, 3)).astype(np.float32)
    keys = rng.integers(3, size=(2, column_count))
    candidates = rng.permuted(np.tile(np.arange(-8, 40), (2, column_count, 1)), axis=2)[
        ..., :k
    ].clip(-1)
    result = primitives.resolve_conflicts(
        compute_iou,
        return_entry,
        backend(a),
        backend(b),
        candidates=backend(candidates),
        lookup=Lookup(backend(table), backend(keys)),
        listed_only=listed_only,
        limit=limit,
    )
    for image in range(2):
        priority, score = naive.iou(a, b[image]), table[image][:, keys[image]].clip(0)
        is_listed = (candidates[image] == np.arange(40)[:, None, None]).any(2)
        contest = priority * is_listed if listed_only else priority
        winner = np.where(contest.max(1) > 0, contest.argmax(1), -1)
        counts = is_listed.sum(1)
        owner = np.select(
            [counts == 0, (counts == 1) & (not listed_only)], [-1, is_listed.argmax(1)], winner
        )
        for column in range(column_count if limit else 0):
            rows = np.flatnonzero(owner == column)
            owner[rows[np.argsort(-score[rows, column], kind="stable")[limit:]]] = -1
        is_owned = owner[:, None] == np.arange(column_count)
        backend.assert_equal(result.row_index[image, :], owner)
        backend.assert_equal(result.row_score[image, :], (score * is_owned).sum(1))
        maxima = np.stack([(x * is_owned).max(0) for x in (priority, score)], axis=1)
        backend.assert_equal(result.column_maxima[image, ...], maxima)


@pytest.mark.parametrize("column_count", [7, 130])
def test_match_one_to_one_equals_the_dense_rule(backend, column_count):
    a, b = create_boxes(9), create_boxes(column_count, seed=1)
    top = primitives.find_top_k(formulas.iou, a, b, k=9)
    result = primitives.match_one_to_one(type(top)(*map(backend, top)), 9)
    matrix, columns, rows = naive.iou(a, b), np.full(9, -1), np.full(column_count, -1)
    while matrix.max() > 0:
        row, column = np.unravel_index(matrix.argmax(), matrix.shape)
        columns[row], rows[column], matrix[row], matrix[:, column] = column, row, 0, 0
    backend.assert_equal(result.column_of_row, columns)
    backend.assert_equal(result.row_of_column, rows)
