"""The times of a request or a load, from a device's events.

Events give exact intervals, but no time of day. No event completes before it was recorded, or
while it is seen to be incomplete, so the timeline is placed as early as those times allow. That is
exact if the stream was idle at any one of them.
"""

import math
from collections import deque
from collections.abc import Callable
from time import perf_counter_ns

from otel_llmstats.device.accelerator import Event
from otel_llmstats.device.devices import Device
from otel_llmstats.device.poller import POLL_INTERVAL_S, PendingWork, Poller
from otel_llmstats.utils import errors, threads

_READ_EVERY_EVENTS = 1024  # the recording thread reads too, so a fast loop needs few events
_LOCK_TIMEOUT_S = 0.01


class Timeline:
    """Events that one thread records, and that it or the poller reads in order."""

    def __init__(
        self,
        device: Device,
        on_tokens: Callable[["Timeline"], object] | None = None,
        poll_interval_s: float = POLL_INTERVAL_S,
    ) -> None:
        self.device = device
        self.poll_interval_s = poll_interval_s
        self.created_ns = perf_counter_ns()
        self.is_valid = True  # false for good once an event is missing
        self.on_done: Callable[[Timeline], object] | None = None  # set after the last event
        self.is_done = False
        # Times are counted from the first event, which completed at `origin_ns` on the host.
        self.origin_ns = 0
        self.start_ns: int | None = None
        self.tokens_ns: list[int] = []
        self._on_tokens = on_tokens
        self._lock = threads.Lock()
        self._unread: deque[tuple[Event, int, bool]] = deque()
        self._previous_event: Event | None = None
        self._previous_ns = 0
        self._seen_incomplete_ns = 0

    def record(self, *, is_token: bool) -> None:
        event = None
        try:
            recorded_ns = perf_counter_ns()
            if self.is_valid and (event := self.device.request_events.record_event()) is not None:
                self._unread.append((event, recorded_ns, is_token))
        finally:
            if event is None:
                self.is_valid = False
        if self._unread and not len(self._unread) % _READ_EVERY_EVENTS:
            self.read(lock_timeout_s=0)

    def read(self, lock_timeout_s: float = _LOCK_TIMEOUT_S) -> None:
        """Reads the complete events, and calls `on_done` if none remains. Never waits for one."""
        if not self._lock.acquire(timeout=lock_timeout_s):
            return
        try:
            on_done = self.on_done  # read first: once it is set, no more events are recorded
            self._read_complete_events()
            if on_done is None or self._unread or self.is_done:
                return
            self.is_done, self.on_done, self._on_tokens = True, None, None
            if self._previous_event is not None:
                self.device.request_events.free_events.append(self._previous_event)
        finally:
            self._lock.release()
        on_done(self)

    def _read_complete_events(self) -> None:
        try:
            if self.is_valid and self._unread:
                with self.device.reading_events():
                    while self._unread and self._read_next_event():
                        pass
                if self._on_tokens:
                    self._on_tokens(self)
        except Exception as error:
            errors.report_internal_error(error)
            self.is_valid = False
        while not self.is_valid and self._unread:
            self.device.request_events.free_events.append(self._unread.popleft()[0])

    def _read_next_event(self) -> bool:
        event, recorded_ns, is_token = self._unread[0]
        queried_ns = perf_counter_ns()
        if not event.query():
            self._seen_incomplete_ns = queried_ns
            return False
        if self._previous_event is not None:
            self._previous_ns += max(0, round(self._previous_event.elapsed_time(event) * 1e6))
            self.device.request_events.free_events.append(self._previous_event)
        self._unread.popleft()
        self._previous_event = event
        earliest_ns = max(recorded_ns, self._seen_incomplete_ns)
        self.origin_ns = max(self.origin_ns, earliest_ns - self._previous_ns)
        if is_token:
            self.tokens_ns.append(self._previous_ns)
        else:
            self.start_ns = self._previous_ns
        return True


class TimelineReader:
    """Has the poller read each timeline until it is done."""

    def __init__(self, poller: Poller) -> None:
        self._poller = poller
        self._timelines: dict[Timeline, None] = {}
        poller.add_source(self._poll)

    def add(self, timeline: Timeline) -> Timeline:
        self._timelines[timeline] = None
        self._poller.notify()
        return timeline

    def finish(self, timeline: Timeline, on_done: Callable[[Timeline], object]) -> None:
        """Calls `on_done` at once if all events are complete, and otherwise from the poller."""
        timeline.on_done = on_done
        timeline.read()
        if timeline.is_done:
            self._timelines.pop(timeline, None)
        else:
            self._poller.notify(is_urgent=timeline.poll_interval_s < POLL_INTERVAL_S)

    def abandon_incomplete(self) -> None:
        """At exit, lets each request that has ended be emitted without its phases."""
        for timeline in list(self._timelines):
            timeline.is_valid = False
            timeline.read()

    def _poll(self) -> list[PendingWork]:
        pending = []
        for timeline in list(self._timelines):
            timeline.read()
            if timeline.is_done:
                self._timelines.pop(timeline, None)
            else:
                since_ns = timeline.created_ns if timeline.on_done else math.inf
                pending.append(PendingWork(since_ns, timeline.poll_interval_s))
        return pending
