"""Compiles loops in a child process, while the NumPy engine serves the calls that need them.

Numba needs about ten seconds for the loops of `detect`. A thread would hold the GIL for much of
that time, and delay ``fork`` and exit.
"""

import contextlib
import functools
import importlib
import os
import queue
import subprocess
import sys
import threading
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np

from anchorcore_backends.arrays import DType
from anchorcore_backends.engines.numba.cache import find_output_directory

_IDLE_TIMEOUT = 2.0  # seconds without a request, after which the child process exits

_has_fallback: ContextVar[bool] = ContextVar("has_fallback", default=False)
_requests: dict[str, subprocess.Popen[bytes]] = {}  # each request's process, oldest first

if hasattr(os, "register_at_fork"):  # a forked process cannot wait for its parent's children
    os.register_at_fork(after_in_child=_requests.clear)


class LoopPendingError(Exception):
    """The child process has not finished compiling a loop."""


def add_fallback(method: Callable[..., Any], fallback: Callable[..., Any]) -> Callable[..., Any]:
    """Return an engine's `method`, which calls `fallback` until its loops are in the cache."""

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        token = _has_fallback.set(True)
        try:
            return method(*args, **kwargs)
        except LoopPendingError:
            pass
        finally:
            _has_fallback.reset(token)
        return fallback(*args, **kwargs)

    return call


def request_compilation(function: Callable[..., Any], dtype: DType) -> bool:
    """Ask the child process to compile a loop. Return False if the caller must compile it."""
    # In a frozen or embedding application, `sys.executable` is the application or is empty.
    is_interpreter = Path(sys.executable or "").name.lower().startswith("python")
    if not _has_fallback.get() or not is_interpreter or getattr(sys, "frozen", False):
        return False
    request = f"{function.__module__} {function.__name__} {dtype}\n"
    if request not in _requests:
        if (directory := find_output_directory()) is None:
            return False
        try:
            process = next(reversed(_requests.values()), None)
            if process is None or process.poll() is not None:
                process = _start_process(directory)
            assert process.stdin is not None
            process.stdin.write(request.encode())
        except OSError:
            return False
        _requests[request] = process
    return _requests[request].poll() is None


def _start_process(directory: Path) -> subprocess.Popen[bytes]:
    code = f"from {__name__} import serve_requests; serve_requests()"
    return subprocess.Popen(
        [sys.executable, "-P", "-c", code, directory],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )


def serve_requests() -> None:
    """In the child process: compile each requested loop, even if the parent has exited."""
    requests: queue.SimpleQueue[str] = queue.SimpleQueue()

    def read_requests() -> None:
        for line in sys.stdin:
            requests.put(line)
        requests.put("")

    threading.Thread(target=read_requests, daemon=True).start()
    with contextlib.suppress(queue.Empty):
        while request := requests.get(timeout=_IDLE_TIMEOUT):
            module_name, loop_name, dtype = request.split()
            loop = getattr(importlib.import_module(module_name), loop_name)
            loop.store_in_cache(np.dtype(dtype), Path(sys.argv[1]))
    os._exit(0)  # a normal exit would wait for the lock of `sys.stdin`
