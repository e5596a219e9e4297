"""The host solver as a torch operator, which tracers record and ``vmap`` batches.

This module imports torch, so it is imported only for tensors whose values cannot be read.
"""

from typing import Any

import torch
from torch import Tensor

from anchorcore_backends.engines.array.assignment import solve_on_host


@torch.library.custom_op("anchorcore::solve_assignment", mutates_args=())
def solve_assignment(cost: Tensor, valid: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the fields of `results.Assignment`."""
    columns, rows = (torch.from_numpy(x).to(cost.device) for x in solve_on_host(cost, valid))
    return columns, rows


@solve_assignment.register_fake
def _allocate_results(cost: Tensor, _valid: Tensor | None) -> tuple[Tensor, ...]:
    return tuple(cost.new_empty((cost.shape[0], n), dtype=torch.int64) for n in cost.shape[1:])


@solve_assignment.register_vmap
def _solve_mapped(info: Any, axes: Any, cost: Tensor, valid: Tensor | None) -> Any:
    """Merge the mapped axis into the batch axis."""
    cost = cost[None] if axes[0] is None else cost.movedim(axes[0], 0)
    batch_shape = info.batch_size, cost.shape[1]
    if valid is not None:
        valid = valid if axes[1] is None else valid.movedim(axes[1], 0)
        valid = valid.expand(*batch_shape, -1).flatten(0, 1)
    results = solve_assignment(cost.expand(*batch_shape, -1, -1).flatten(0, 1), valid)
    return tuple(x.unflatten(0, batch_shape) for x in results), (0, 0)
