"""The linear assignment problem, for any cost matrix."""

from anchorcore import _checks as check
from anchorcore.assign.inputs import as_flags
from anchorcore.assign.validation import validate_flags
from anchorcore_backends import primitives
from anchorcore_backends.arrays import Array, as_floats, as_mask, to_numpy
from anchorcore_backends.dispatch import can_read_values


def solve_linear_assignment(cost: Array, *, valid: Array | None = None) -> Array:
    """Pair rows and columns one to one at the minimum total cost, in each problem of a batch.

    The total is that of SciPy's ``linear_sum_assignment``. A pair whose cost is NaN or infinite is
    forbidden: the result has as many pairs as possible, and the minimum total among such results.
    Among equal totals the choice is deterministic and the same on every engine.

    Args:
        cost: ``(..., G, Q)``. Either side may be the longer. Negate it to maximize.
        valid: ``(..., G)``: false for rows that are padding.

    Returns:
        ``(..., G)`` integers: each row's column, or -1.

    Examples:
        >>> ac.assign.solve_linear_assignment([[1, 2], [1, 9], [7, 8]])
        array([ 1,  0, -1])
    """
    (cost,) = as_floats(valid, cost=cost)
    if cost.ndim < 2:
        raise ValueError(f"cost must have shape (..., G, Q), got {tuple(cost.shape)}")
    if valid is not None:
        valid = as_flags("valid", valid, cost)
        check.validate_shape("valid", valid, cost.shape[:-1], "one per row of cost")
        if valid.dtype == cost.dtype and can_read_values(valid):
            validate_flags(to_numpy(valid))
        valid = as_mask("valid", valid, cost)
    return primitives.solve_assignment(cost, valid).column_of_row
