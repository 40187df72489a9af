"""The thread for the work that cannot be done where a measurement ends.

It reads device events once they are complete, and makes the deferred calls. It starts with the
first such work, and sleeps while there is none.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from otel_llmstats.utils import errors, threads

POLL_INTERVAL_S = 0.1  # waking the thread for each item would cost more than the item
MAX_DEFERRED_CALLS = 20_000
_WAKE_CALL_COUNT = 1024
_GIL_SLICE_S = 0.0005


class PendingWork(NamedTuple):
    """Work that a device has not completed."""

    since_ns: float  # a flush waits only for work from before it was called
    poll_interval_s: float = POLL_INTERVAL_S


type Poll = Callable[[], Iterable[PendingWork]]


class _DrainRequest(threads.Latch):
    def __init__(self, device_timeout_s: float) -> None:
        super().__init__()
        self.requested_ns = time.perf_counter_ns()
        self.device_deadline = time.monotonic() + device_timeout_s
        self.is_complete = False


class Poller:
    def __init__(self) -> None:
        self._sources: list[Poll] = []
        self._calls: deque[Callable[[], object]] = deque()
        self._drain_requests: deque[_DrainRequest] = deque()
        self._wakeup = threads.Event()
        self._unstarted = threads.Lock()
        self._thread_id: int | None = None
        self._has_thread = self._has_new_work = False
        self._is_idle = True

    def add_source(self, poll: Poll) -> None:
        self._sources.append(poll)

    def defer(self, call: Callable[[], object]) -> None:
        if len(self._calls) >= MAX_DEFERRED_CALLS:
            errors.record_drop("queue_full")
            errors.warn_once(f"over {MAX_DEFERRED_CALLS} deferred calls are waiting; dropping some")
            return
        self._calls.append(call)
        self.notify(is_urgent=len(self._calls) >= _WAKE_CALL_COUNT)

    def notify(self, *, is_urgent: bool = False) -> None:
        """Says that there is new work, which is seen within `POLL_INTERVAL_S` unless urgent."""
        self._has_new_work = True
        if self._is_idle or is_urgent:
            self._is_idle = False
            if self._unstarted.acquire(blocking=False):
                self._has_thread = True
                self._has_thread = threads.start_thread(self._run)
            self._wakeup.set()

    def drain(self, timeout_s: float, device_timeout_s: float) -> bool:
        """Waits for the deferred calls and for the device work from before this call."""
        if not self._unstarted.locked() or threads.get_thread_id() == self._thread_id:
            return True
        self._drain_requests.append(request := _DrainRequest(device_timeout_s))
        if not self._has_thread:
            self._poll()
            return request.is_complete
        self._wakeup.set()
        return request.wait(timeout_s) and request.is_complete

    def _run(self) -> None:
        self._thread_id = threads.get_thread_id()
        while True:
            had_new_work, self._has_new_work = self._has_new_work, False
            interval_s = errors.call_safely(self._poll)
            if interval_s is None and not had_new_work:
                self._is_idle = True
                if not self._has_new_work:
                    self._wakeup.wait(None)
                self._is_idle = False
            else:
                self._wakeup.wait(interval_s or POLL_INTERVAL_S)

    def _poll(self) -> float | None:
        """Returns the time until the next poll, or None if no work is pending."""
        request_count = len(self._drain_requests)  # these came before all that this poll sees
        pending = [work for poll in self._sources for work in errors.call_safely(poll) or ()]
        self._make_deferred_calls()
        for _ in range(request_count):
            request = self._drain_requests.popleft()
            request.is_complete = all(work.since_ns > request.requested_ns for work in pending)
            if request.is_complete or time.monotonic() >= request.device_deadline:
                request.set()
            else:
                self._drain_requests.append(request)
        if self._drain_requests:
            return 0.001
        return min((work.poll_interval_s for work in pending), default=None)

    def _make_deferred_calls(self) -> None:
        slice_end = time.perf_counter() + _GIL_SLICE_S
        for _ in range(len(self._calls)):
            errors.call_safely(self._calls.popleft())
            if time.perf_counter() > slice_end:
                threads.sleep(0.00005)  # lets an event loop that waits for the GIL take it
                slice_end = time.perf_counter() + _GIL_SLICE_S
