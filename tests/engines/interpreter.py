"""Makes Triton's interpreter as unforgiving as a GPU: any program order, and dirty memory."""

import functools
import itertools

import numpy as np
from torch.utils._python_dispatch import _disable_current_modes
from triton.runtime.interpreter import InterpreterBuilder

from anchorcore_backends.frameworks import torch as framework

#: Larger allocations are only made with stubbed kernels, and are left untouched.
MAX_FILLED_SIZE = 1 << 22


def install():
    """Run programs in reversed and shuffled order by turns, and fill outputs with garbage."""
    set_grid_dim, create_allocator = InterpreterBuilder.set_grid_dim, framework.create_allocator
    launch_numbers = itertools.count()

    def set_program_order(builder, count, *others):
        set_grid_dim(builder, count, *others)
        shuffled = np.random.default_rng(count).permutation(count).tolist()
        builder.program_order = shuffled if next(launch_numbers) % 2 else range(count)[::-1]

    def set_program_index(builder, index, *others):
        builder.grid_idx = (builder.program_order[index], *others)

    def allocate_garbage(allocator):
        x = allocator()
        if x.numel() <= MAX_FILLED_SIZE:
            with _disable_current_modes():
                x.fill_(float("nan") if x.is_floating_point() else 0x5A)
        return x

    InterpreterBuilder.set_grid_dim = set_program_order
    InterpreterBuilder.set_grid_idx = set_program_index
    framework.create_allocator = lambda *args: functools.partial(
        allocate_garbage, create_allocator(*args)
    )
