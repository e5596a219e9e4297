"""Gather and scatter, where index -1 means none."""

from anchorcore_backends.arrays import Array, Reduction
from anchorcore_backends.primitives.batching import prepare_batch


def gather_values(table: Array, index: Array, fill: float = 0) -> Array:
    """Take ``(..., L)`` values of ``(..., N)``, with `fill` at index -1. Has gradients."""
    return gather_rows(table[..., None], index, fill)[..., 0]


def gather_rows(table: Array, index: Array, fill: float = 0) -> Array:
    """Take ``(..., L, K)`` rows of ``(..., N, K)``, with `fill` at index -1. Has gradients."""
    engine, (table, index), batch = prepare_batch((table, index), (2, 1), differentiable=True)
    return batch.restore(engine.gather_rows(table, index, fill))


def scatter_reduce(
    values: Array, index: Array, size: int, reduction: Reduction, start: float
) -> Array:
    """Reduce ``(..., L)`` values into ``(..., size)`` places, which begin at `start`.

    Index -1 is left out. Floats are added in no fixed order on a GPU.
    """
    engine, (values, index), batch = prepare_batch((values, index), (1, 1))
    return batch.restore(engine.scatter_reduce(values, index, size, reduction, start))
