"""Makes ``fork`` wait for compilers, whose locks would stay locked forever in the child."""

import contextlib
import importlib
import os
import threading
from typing import Any

#: Held while an engine is imported, and while a loop is loaded or compiled.
COMPILER_LOCK = threading.RLock()

#: The reentrant locks that ``fork`` acquires, in this order. Engines append their libraries' locks.
FORK_LOCKS: list[Any] = [COMPILER_LOCK]

_acquired = threading.local()


def _acquire_locks() -> None:
    _acquired.stack = contextlib.ExitStack()
    for lock in FORK_LOCKS:  # the list may grow while this waits for COMPILER_LOCK
        _acquired.stack.enter_context(lock)


def _release_locks() -> None:
    _acquired.stack.close()


if hasattr(os, "register_at_fork"):
    # Handlers run in reverse order of registration. That of `logging` must run after this one,
    # because it acquires a lock that the compiling thread needs in order to finish.
    importlib.import_module("logging")
    os.register_at_fork(
        before=_acquire_locks, after_in_parent=_release_locks, after_in_child=_release_locks
    )
