"""The thread behind an exporter: periodic exports, retries with backoff, flush and shutdown."""

import math
import random
import time
from collections import deque
from typing import NamedTuple

from otel_llmstats import sdk_compat
from otel_llmstats.utils import errors, threads

INITIAL_BACKOFF_S = 0.25
MAX_BACKOFF_S = 5.0
MAX_RETRY_AFTER_S = 600.0


class Retry(NamedTuple):
    """Says that unsent data remains after a temporary failure."""

    cause: str
    retry_after_s: float | None = None  # as the receiver asked
    is_unreachable: bool = False


class FlushRequest(threads.Latch):
    def __init__(self, deadline: float, *, is_final: bool, closes: bool = False) -> None:
        super().__init__()
        self.deadline = deadline  # in `time.monotonic` seconds
        self.is_final = is_final  # at exit, when an unreachable receiver is not tried again
        self.closes = closes
        self.is_sent = False  # nothing remains queued
        self.is_accepted = False  # and nothing was dropped or rejected since the last flush


class Exporter:
    """Subclasses implement `collect`, `send` and `close`, which run on the exporter's thread."""

    has_metrics = False

    def __init__(self, name: str, interval_s: float = math.inf) -> None:
        self.name = name
        self.last_progress_time = 0.0
        self.has_lost_data = False  # since the last flush
        self._interval_s = interval_s
        self._due_time = time.monotonic() + interval_s
        self._retry_time = self._retry_after_time = 0.0
        self._failure_count = 0
        self._random = random.Random()  # the application's sequence must not advance
        self._new_requests: deque[FlushRequest] = deque()
        self._waiting_requests: list[FlushRequest] = []
        self._wakeup = threads.Event()
        self._has_thread = self._is_woken = self._is_closed = False

    def collect(self, *, is_flush: bool) -> None:
        """Gathers data, at each interval and for each flush."""

    def send(self) -> Retry | None:
        """Sends all that has been gathered."""
        return None

    def close(self) -> None:
        """Releases ports, files and connections."""

    def abandon(self) -> None:
        """Called at exit if the last flush did not complete."""

    def retire(self) -> None:
        """Called when an application's provider takes over. It does not wait."""
        self.request_flush(0, is_final=True, closes=True)

    def on_exit(self) -> None:
        """Called on the exiting thread, after the last flush."""

    def _at_fork_reinit(self) -> None:
        """Called in a forked child, which will never use this exporter."""

    def start(self) -> None:
        self._has_thread = threads.start_thread(self._run)

    def wake(self) -> None:
        """Has `send` run now, unless it is waiting to retry."""
        if not self._failure_count and not self._is_woken:
            self._is_woken = True
            self._wakeup.set()

    def export_within(self, delay_s: float) -> None:
        if self._interval_s < math.inf:
            self._due_time = min(self._due_time, time.monotonic() + delay_s)
            self._wakeup.set()

    def has_flush_request(self) -> bool:
        return bool(self._new_requests)

    def request_flush(
        self, deadline: float, *, is_final: bool = False, closes: bool = False
    ) -> FlushRequest:
        request = FlushRequest(deadline, is_final=is_final, closes=closes)
        self._new_requests.append(request)
        self._wakeup.set()
        if self._is_closed:
            request.is_sent = request.is_accepted = True
            request.set()
        elif not self._has_thread:
            self._process()
        return request

    def _run(self) -> None:
        sdk_compat.suppress_instrumentation_on_this_thread()
        while not self._is_closed:
            next_time = min(self._due_time, self._retry_time if self._failure_count else math.inf)
            self._wakeup.wait(min(next_time - time.monotonic(), 3600))
            self._process()
        while self._new_requests:
            self._complete(self._new_requests.popleft(), is_sent=True)

    def _process(self) -> None:
        now = time.monotonic()
        requests = [self._new_requests.popleft() for _ in range(len(self._new_requests))]
        self._waiting_requests += requests
        if requests:  # a flush skips our own backoff, but not the delay that the receiver asked for
            self._retry_time = self._retry_after_time
        retry = None
        try:
            if is_due := bool(requests) or now >= self._due_time:
                self._due_time = now + self._interval_s
                self.collect(is_flush=bool(requests))
            if now >= self._retry_time and (is_due or self._is_woken or self._failure_count):
                self._is_woken = False
                retry = self.send()
                self._schedule_retry(retry, is_flush=bool(requests))
        except Exception as error:
            errors.report_internal_error(error)
            self.has_lost_data = True
            self._schedule_retry(None, is_flush=False)

        is_unreachable = retry is not None and retry.is_unreachable
        for request in list(self._waiting_requests):
            is_expired = request.deadline < self._retry_time or (
                request.is_final and is_unreachable
            )
            if not self._failure_count or is_expired:
                self._waiting_requests.remove(request)
                self._complete(request, is_sent=not self._failure_count)

    def _schedule_retry(self, retry: Retry | None, *, is_flush: bool) -> None:
        if retry is None:
            self._failure_count, self._retry_time, self._retry_after_time = 0, 0, 0
            return
        self._failure_count = 1 if is_flush else self._failure_count + 1
        backoff_s = min(MAX_BACKOFF_S, INITIAL_BACKOFF_S * 2 ** min(self._failure_count - 1, 16))
        now = time.monotonic()
        self._retry_after_time = now + min(retry.retry_after_s or 0, MAX_RETRY_AFTER_S)
        jittered_s = backoff_s * self._random.uniform(0.8, 1.2)
        self._retry_time = max(now + jittered_s, self._retry_after_time)

    def _complete(self, request: FlushRequest, *, is_sent: bool) -> None:
        request.is_sent = is_sent
        request.is_accepted = is_sent and not self.has_lost_data
        self.has_lost_data = False
        if request.closes and not self._is_closed:
            self._is_closed = True
            errors.call_safely(self.close)
        request.set()
