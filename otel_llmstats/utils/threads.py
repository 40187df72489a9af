"""Native threads and locks, which gevent and eventlet do not replace with greenlets.

A greenlet would block the application for the duration of a gRPC export, and could not run while
the main thread is in a native call.
"""

import contextlib
import importlib.util
import os
import signal
import time
from collections.abc import Callable
from importlib.machinery import BuiltinImporter
from typing import Any

# A second instance of the built-in module, which monkey patching has not modified.
_native: Any = importlib.util.module_from_spec(importlib.util.find_spec("_thread"))  # type: ignore[arg-type]
BuiltinImporter.exec_module(_native)

Lock = _native.allocate_lock
RLock = _native.RLock
get_thread_id: Callable[[], int] = _native.get_ident

native_ids: set[int] = set()  # of our running threads


class Event:
    """Wakes one thread and resets itself. Unlike `threading.Event`, `set` is reentrant."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._lock.acquire()

    def set(self) -> None:
        if self._lock.locked():
            with contextlib.suppress(RuntimeError):  # another thread set it first
                self._lock.release()

    def wait(self, timeout_s: float | None) -> bool:
        return bool(self._lock.acquire(timeout=-1 if timeout_s is None else max(0, timeout_s)))


class Latch:
    """Is set once. Any number of threads and signal handlers may wait for it."""

    def __init__(self) -> None:
        self.is_set = False
        self._event = Event()

    def set(self) -> None:
        self.is_set = True
        self._event.set()

    def wait(self, timeout_s: float) -> bool:
        if not self.is_set and self._event.wait(timeout_s):
            self._event.set()  # for the next waiter
        return self.is_set


def sleep(duration_s: float) -> None:
    Event().wait(duration_s)


class Throttle:
    """Limits a long background task to a tenth of the GIL, in slices of about a millisecond.

    Each torch operator releases the GIL and waits up to 5 ms to get it back, so without this the
    whole task would be added to one decode step.
    """

    def __init__(self, is_cancelled: Callable[[], bool] = lambda: False) -> None:
        self._is_cancelled = is_cancelled
        self._resumed_s = time.perf_counter()

    def pause_if_due(self) -> None:
        if time.perf_counter() - self._resumed_s > 0.001:
            if not self._is_cancelled():
                sleep(0.009)
            self._resumed_s = time.perf_counter()


NO_THROTTLE = Throttle(is_cancelled=lambda: True)


def start_thread(target: Callable[[], object]) -> bool:
    """Starts a daemon thread. Returns false if Python refuses, as 3.12 does during exit."""

    def run() -> None:
        native_ids.add(native_id := _native.get_native_id())
        started.set()
        if hasattr(signal, "pthread_sigmask"):
            # Signals belong to the application, and our writes must not raise SIGPIPE in it.
            fatal_signals = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL}
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - fatal_signals)
        try:
            target()
        finally:
            native_ids.discard(native_id)

    started = Event()
    try:
        _native.start_new_thread(run, ())
    except RuntimeError:
        return False
    started.wait(1)  # as `Thread.start` does, so that a fork cannot come first
    return True


def register_at_fork(**callbacks: Callable[[], object]) -> None:
    """Calls `os.register_at_fork` on platforms that have it."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**callbacks)
