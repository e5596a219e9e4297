"""Delivers Ctrl-C between compiler passes.

Python discards a `KeyboardInterrupt` that is raised inside one of LLVM's callbacks or destructors.
"""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

from numba.core import event


class _InterruptListener(event.Listener):  # type: ignore[misc]
    def __init__(self, handler: Any) -> None:
        self._handler, self._pending = handler, False

    def record_signal(self, *_: Any) -> None:
        self._pending = True

    def deliver_signal(self) -> None:
        if self._pending and threading.current_thread() is threading.main_thread():
            self._pending = False
            self._handler(signal.SIGINT, None)

    def on_start(self, _: Any) -> None:
        self.deliver_signal()

    def on_end(self, _: Any) -> None:
        pass


@contextlib.contextmanager
def defer_interrupts() -> Iterator[None]:
    """Run the SIGINT handler only when a compiler pass starts, or when the block ends."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    listener = _InterruptListener(handler)
    signal.signal(signal.SIGINT, listener.record_signal)
    try:
        with event.install_listener("numba:run_pass", listener):
            yield
    finally:
        signal.signal(signal.SIGINT, handler)
        listener.deliver_signal()
