"""Counts the GPU operations of a call on tensors, on a GPU or in Triton's interpreter.

Each Triton launch is one, as is each torch operation that is not a view or an allocation.
"""

import collections
import contextlib
import dataclasses
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from triton.backends.nvidia.driver import CudaLauncher
from triton.runtime.interpreter import GridExecutor

FREE = {
    *("empty", "new_empty", "empty_like", "empty_strided", "new_empty_strided"),
    *("_unsafe_view", "lift_fresh"),
}
SYNCHRONIZING = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "equal"}


@dataclasses.dataclass
class LaunchCount:
    kernels: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    torch_operations: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    synchronizations: int = 0

    @property
    def total(self):
        return self.kernels.total() + self.torch_operations.total()


class CountingMode(TorchDispatchMode):
    def __init__(self, count):
        super().__init__()
        self.count = count

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name, result = function.overloadpacket.__name__, function(*args, **(kwargs or {}))
        is_download = name == "_to_copy" and args[0].is_cuda and result.is_cpu
        self.count.synchronizations += name in SYNCHRONIZING
        if not (function.is_view or name in FREE or is_download):
            self.count.torch_operations[name] += 1
        return result


def count_launches(call, *, stub=False):
    """Run `call` once to fill caches, then again to count.

    With `stub`, the interpreter skips the kernels, so that real batch sizes take no time.
    """
    count, is_in_kernel = LaunchCount(), False
    interpret, launch = GridExecutor.__call__, CudaLauncher.__call__

    def count_interpreted(executor, *args, **kwargs):
        nonlocal is_in_kernel
        count.kernels[executor.fn.__name__] += 1
        is_in_kernel = True
        try:
            with _disable_current_modes():
                return None if stub else interpret(executor, *args, **kwargs)
        finally:
            is_in_kernel = False

    def count_compiled(launcher, *args):
        count.kernels["compiled"] += 1
        return launch(launcher, *args)

    def count_host_reads(name):
        read = getattr(torch.Tensor, name)

        def read_and_count(tensor, *args, **kwargs):
            count.synchronizations += not is_in_kernel
            return read(tensor, *args, **kwargs)

        return mock.patch.object(torch.Tensor, name, read_and_count)

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(GridExecutor, "__call__", count_interpreted))
        stack.enter_context(mock.patch.object(CudaLauncher, "__call__", count_compiled))
        call()
        count = LaunchCount()
        for context in (count_host_reads("numpy"), count_host_reads("tolist"), CountingMode(count)):
            stack.enter_context(context)
        call()
    return count
