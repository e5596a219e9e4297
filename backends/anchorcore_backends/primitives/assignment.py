"""Linear assignment: one-to-one pairs of rows and columns with the minimum total cost."""

from anchorcore_backends.arrays import Array
from anchorcore_backends.primitives.batching import prepare_batch
from anchorcore_backends.results import Assignment


def solve_assignment(cost: Array, valid: Array | None = None) -> Assignment:
    """Solve each ``(..., G, Q)`` problem, using the rows that are true in ``(..., G)`` `valid`.

    A pair whose cost is not finite is forbidden. The result has as many pairs as possible, and the
    minimum total among such results. `engines.array.assignment` states the algorithm. All engines
    do the same float64 arithmetic, so they also agree on ties.
    """
    engine, (cost, valid), batch = prepare_batch((cost, valid), (2, 1))
    return Assignment(*map(batch.restore, engine.solve_assignment(cost, valid)))
