"""The linear assignment solver, against SciPy."""

import math

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

import anchorcore as ac
from anchorcore_backends import primitives
from tests.backends import BACKENDS, KERNEL_BACKENDS
from tests.marks import not_on_jax

solve = ac.assign.solve_linear_assignment
#: The `backend` fixture without JAX, and with Triton's interpreter where there is no GPU.
on_every_engine = pytest.mark.parametrize(
    "backend",
    [x for x in dict.fromkeys([*BACKENDS, *KERNEL_BACKENDS]) if x.library != "jax"],
    ids=str,
    indirect=True,
)


def solve_with_scipy(cost, valid):
    """Return each row's column. A penalty on forbidden pairs puts the pair count first."""
    allowed = np.isfinite(cost) & valid[:, None]
    rows, columns = linear_sum_assignment(np.where(allowed, cost.astype(np.float64), 1e6))
    result = np.full(len(cost), -1)
    result[rows] = np.where(allowed[rows, columns], columns, -1)
    return result


def get_pair_costs(cost, columns):
    rows = np.flatnonzero(columns >= 0)
    return cost[rows, columns[rows]]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(1, 1), (7, 40), (40, 7), (9, 9), (3, 140)])
@on_every_engine
def test_solver_gives_scipy_pairs_for_unique_optimum(backend, shape, dtype):
    cost = np.random.default_rng(0).normal(size=(2, *shape)).astype(dtype)
    expected = [solve_with_scipy(x, np.ones(shape[0], bool)) for x in cost]
    backend.assert_equal(solve(backend(cost)), expected)


@pytest.mark.parametrize("shape", [(6, 9), (9, 6), (7, 7)])
@pytest.mark.parametrize("forbidden_fraction", [0, 0.5, 0.8])
@on_every_engine
def test_solver_gives_scipy_total_with_ties_and_forbidden_pairs(backend, shape, forbidden_fraction):
    rng = np.random.default_rng(1)
    problem_count = 4 if backend == KERNEL_BACKENDS[0] else 150
    cost = rng.integers(-3, 4, (problem_count, *shape)).astype(np.float32)
    forbidden = rng.random(cost.shape) < forbidden_fraction
    cost[forbidden] = rng.choice([math.nan, math.inf, -math.inf], forbidden.sum())
    valid = rng.random(cost.shape[:2]) < 0.85
    result = primitives.solve_assignment(backend(cost), backend(valid))
    columns, rows = map(backend.numpy, result)
    for problem, matrix in enumerate(cost):
        actual = get_pair_costs(matrix, columns[problem])
        expected = get_pair_costs(matrix, solve_with_scipy(matrix, valid[problem]))
        assert (len(actual), actual.sum()) == (len(expected), expected.sum())
        assigned_rows = np.flatnonzero(columns[problem] >= 0)
        assert valid[problem, assigned_rows].all()
        assert rows[problem, columns[problem, assigned_rows]].tolist() == assigned_rows.tolist()
        assert (rows[problem] >= 0).sum() == len(assigned_rows)
    with ac.engine("array"):
        np.testing.assert_array_equal(columns, solve(cost, valid=valid))


@not_on_jax
def test_solver_handles_long_augmenting_paths(backend):
    rng = np.random.default_rng(2)
    cost = np.outer(rng.random(70), rng.random(1100)) + rng.random((70, 1100)) * 1e-3
    backend.assert_equal(solve(backend(cost)), linear_sum_assignment(cost)[1])


def test_solver_takes_row_count_per_problem(backend):
    cost = np.tile(np.float32([[1, 2], [1, 9], [0, 8]]), (2, 2, 1, 1))
    valid = np.arange(3) < np.array([[0, 1], [2, 3]])[..., None]
    expected = [[[-1, -1, -1], [0, -1, -1]], [[1, 0, -1], [1, -1, 0]]]
    backend.assert_equal(solve(backend(cost), valid=backend(valid)), expected)


@on_every_engine
def test_solver_reads_transposed_cost(backend):
    cost = np.random.default_rng(3).random((9, 4), np.float32)
    backend.assert_equal(solve(backend(cost).mT), linear_sum_assignment(cost.T)[1])


@on_every_engine
def test_solver_assigns_diagonal_for_constant_cost(backend):
    backend.assert_equal(solve(backend(np.ones((4, 5), np.float32))), range(4))


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (0, 0), (2, 0, 3), (0, 2, 3)])
@on_every_engine
def test_solver_accepts_empty_axes(backend, shape):
    backend.assert_equal(solve(backend(np.zeros(shape, np.float32))), np.full(shape[:-1], -1))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@on_every_engine
def test_solver_terminates_on_extreme_costs(backend, dtype):
    largest = np.finfo(dtype).max
    values = [largest, -largest, 0, 1, math.nan, math.inf, -math.inf]
    cost = np.random.default_rng(4).choice(values, (4, 6, 6)).astype(dtype)
    for matrix, columns in zip(cost, backend.numpy(solve(backend(cost))), strict=True):
        assert np.isfinite(get_pair_costs(matrix, columns)).all()
        assert len(set(columns[columns >= 0])) == (columns >= 0).sum() > 0


@pytest.mark.parametrize("mode", ["real", "symbolic"])
def test_traced_solver_solves_new_costs(mode):
    torch = pytest.importorskip("torch")
    from torch.fx.experimental.proxy_tensor import make_fx

    example, cost = torch.from_numpy(np.random.default_rng(5).random((2, 3, 4, 6)))
    traced = make_fx(lambda x: solve(x), tracing_mode=mode)(example)
    assert traced(cost).tolist() == solve(cost).tolist() != solve(example).tolist()


@pytest.mark.parametrize("axes", [(0, 0), (0, None), (None, 0)], ids=str)
def test_solver_runs_under_vmap(axes):
    torch, rng = pytest.importorskip("torch"), np.random.default_rng(6)
    arrays = (
        torch.from_numpy(rng.random((2, 3, 4, 6))),
        torch.from_numpy(rng.random((2, 3, 4)) < 0.7),
    )
    arguments = [x[0] if axis is None else x for x, axis in zip(arrays, axes, strict=True)]
    actual = torch.vmap(lambda cost, valid: solve(cost, valid=valid), axes)(*arguments)
    cost, valid = (x.expand_as(full) for x, full in zip(arguments, arrays, strict=True))
    assert torch.equal(actual, solve(cost, valid=valid))


def test_solver_runs_under_jax_jit():
    jax = pytest.importorskip("jax")
    cost = jax.numpy.asarray([[[1.0, 2], [1, 9]], [[1, 9], [1, 2]]])
    assert jax.jit(solve)(cost).tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize(
    ("cost", "valid", "message"),
    [
        ([1, 2], None, r"cost must have shape \(\.\.\., G, Q\), got \(2,\)"),
        ([[1, 2]], [True, False], r"valid must have shape \(1,\)"),
        ([[1, 2], [3, 4], [5, 6]], [0, 1, 2], "valid must be a mask of booleans.* got 2"),
    ],
)
def test_solver_rejects_invalid_arguments(cost, valid, message):
    with pytest.raises(ValueError, match=message):
        solve(cost, valid=valid)
