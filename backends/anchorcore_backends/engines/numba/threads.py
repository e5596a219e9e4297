"""Splits large loops over a pool of threads that survives ``fork``."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

#: Waking a thread costs about this many elementary steps (a pair evaluated, or a value copied).
STEPS_PER_THREAD = 400_000


@functools.cache
def _get_thread_count() -> int:
    """Return ``ANCHORCORE_THREADS``, or else the usable cores up to 8, where memory saturates."""
    if setting := os.environ.get("ANCHORCORE_THREADS"):
        if not setting.isdecimal() or int(setting) < 1:
            raise ValueError(f"ANCHORCORE_THREADS must be a positive integer, got {setting!r}")
        return int(setting)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, 8)


@functools.cache
def _get_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_get_thread_count() - 1, "anchorcore")


if hasattr(os, "register_at_fork"):  # a child inherits the pool but none of its threads
    os.register_at_fork(after_in_child=_get_pool.cache_clear)


def run_parallel(loop: Callable[..., Any], count: int, steps: int, *args: Any) -> list[Any]:
    """Run ``loop(start, stop, *args)`` over ``range(count)``, which takes `steps` in all.

    Returns:
        What each call of the loop returned.
    """
    if (
        steps < 2 * STEPS_PER_THREAD
        or (task_count := min(steps // STEPS_PER_THREAD, count, _get_thread_count())) < 2
    ):
        return [loop(0, count, *args)]
    first, *rest = [
        (count * n // task_count, count * (n + 1) // task_count) for n in range(task_count)
    ]
    try:
        futures = [_get_pool().submit(loop, *span, *args) for span in rest]
    except RuntimeError:  # the interpreter is exiting, and its pools take no more work
        return [loop(0, count, *args)]
    results = [loop(*first, *args)]
    for future, span in zip(futures, rest, strict=True):
        # Running a task that no thread has started is faster than waiting for it.
        results.append(loop(*span, *args) if future.cancel() else future.result())
    return results
