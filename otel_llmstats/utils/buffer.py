"""A small buffer of writes, which a reader drains first, so that it never sees stale data."""

import math
from collections import deque
from collections.abc import Callable
from time import perf_counter_ns
from typing import Any

from otel_llmstats.utils import errors, threads

BUFFER_SIZE = 32
MAX_BURST_SIZE = 1024


class WriteBuffer:
    """Between forward passes the CPU's caches are cold, and a write costs a third in a batch."""

    def __init__(self) -> None:
        self._writes: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._lock = threads.RLock()
        self._next_batch_ns = 0

    def append(self, write: Callable[..., object], *arguments: Any) -> None:
        self._writes.append((write, arguments))
        if len(self._writes) >= BUFFER_SIZE:
            self.drain(timeout_s=0)

    def append_in_burst(self, write: Callable[..., object], *arguments: Any) -> None:
        """For an event loop: below `MAX_BURST_SIZE`, writes take at most a third of its time."""
        self._writes.append((write, arguments))
        if (count := len(self._writes)) >= BUFFER_SIZE:
            started_ns = perf_counter_ns()
            if started_ns >= self._next_batch_ns or count >= MAX_BURST_SIZE:
                self.drain(timeout_s=0, max_count=2 * BUFFER_SIZE)
                ended_ns = perf_counter_ns()
                self._next_batch_ns = ended_ns + 2 * (ended_ns - started_ns)

    def drain(self, timeout_s: float = 0.2, max_count: float = math.inf) -> None:
        """Waits up to `timeout_s` for another thread, which then drains the buffer instead."""
        if not self._lock.acquire(timeout=timeout_s):
            return
        try:
            while (max_count := max_count - 1) >= 0:
                try:
                    write, arguments = self._writes.popleft()
                except IndexError:
                    return
                try:
                    write(*arguments)
                except Exception as error:
                    errors.report_internal_error(error)
        finally:
            self._lock.release()
