"""What engines with a scheduler share: a request waits in a queue, and ends in another call."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any, override

from otel_llmstats import catalogue
from otel_llmstats.client import get_client
from otel_llmstats.instrumentation.request import MAX_TIMESTAMPS, Request
from otel_llmstats.integrations.registry import patches
from otel_llmstats.records import Attributes, Labels, Phase, RequestRecord, get_outcome
from otel_llmstats.utils import errors

UNNAMED_ERROR = "_OTHER"  # OpenTelemetry's `error.type` for a failure that has no exception

# The phases, the start and the end of prefill, and the first and the last token.
type Times = tuple[tuple[Phase, ...], int | None, int | None, int | None, int | None]


class ScheduledRequest(Request):
    """One prompt, and the one or more sequences sampled from it."""

    state = "waiting"
    is_scheduled = True
    scheduled_ns: int | None = None
    tokenized_before: tuple[Phase, ...] = ()
    _unnamed_error = False

    def __init__(self, labels: Labels, device: str | None = None) -> None:
        super().__init__(labels, device=device)
        self.produced: list[int] = []
        self._reasons: list[str | None] = []

    def add_sequence(self) -> int:
        self.produced.append(0)
        self._reasons.append(None)
        return len(self.produced) - 1

    def record_cached_tokens(self, tokens: int) -> None:
        """Sequences of one prompt also share with each other, so the least is the prompt's."""
        if self.cached_tokens is None or tokens < self.cached_tokens:
            self.cached_tokens = tokens

    def deliver(self, index: int, count: int, step_ns: int) -> None:
        """What one step gives to several sequences is one delivery."""
        self.produced[index] += count
        timestamps_ns = self.timestamps_ns
        if not timestamps_ns or timestamps_ns[-1] != step_ns:
            timestamps_ns.append(step_ns)
            count -= 1
        if count:
            self.add_tokens(count)
        if len(timestamps_ns) > MAX_TIMESTAMPS:
            self.rotate_timestamps()

    def finish(self, index: int, reason: str) -> None:
        self._reasons[index] = reason
        if reason == "error":
            self.fail()
        elif None in self._reasons:
            return
        elif "cancelled" in self._reasons:
            self.cancel()
        else:
            self.end()

    @errors.capture_internal_exceptions
    def fail(self, error: BaseException | None = None) -> None:
        self._unnamed_error = error is None
        self.end(RuntimeError() if error is None else error)

    @errors.capture_internal_exceptions
    def forget(self) -> bool:
        """Ends it without a report; false if it had ended already."""
        return get_client().active_requests.pop(self, False)

    @override
    def _build_record(
        self, timestamps_ns: list[int], ended_ns: int, error: BaseException | None
    ) -> RequestRecord:
        """Builds it in one step, since a scheduler may end hundreds of requests at once."""
        outcome, error_type = ("ok", None) if error is None else get_outcome(error)
        first_ns = self._first_token_ns or (timestamps_ns[0] if timestamps_ns else None)
        last_ns = timestamps_ns[-1] if len(timestamps_ns) > 1 or self._first_token_ns else None
        phases, prefill_started_ns, prefill_ended_ns, first_ns, last_ns = self._get_times(
            first_ns, last_ns, ended_ns
        )
        lengths = tuple(self.produced) or None
        if len(self.produced) == 1 and self._extra_tokens is not None:  # not all went via `deliver`
            lengths = (self._extra_tokens + len(timestamps_ns),)
        return RequestRecord(
            self.labels,
            self.parent,
            self.started_ns,
            ended_ns,
            outcome,
            UNNAMED_ERROR if self._unnamed_error else error_type,
            self.input_tokens,
            self.cached_tokens,
            lengths,
            tuple([reason or outcome for reason in self._reasons or [None]]),
            1,
            phases,
            prefill_started_ns,
            first_ns,
            last_ns,
            timestamps_ns,
            self.tokenized_before,
            self.device_name,
            False,
            prefill_ended_ns,
        )

    def _get_times(self, first_ns: int | None, last_ns: int | None, ended_ns: int) -> Times:
        scheduled_ns = self.scheduled_ns
        phases = () if scheduled_ns is None else (Phase("queue", self.started_ns, scheduled_ns),)
        return phases, scheduled_ns, None, first_ns, last_ns


Sequence = tuple[Any, int]  # a request, and the index of one of its sequences


class Schedule:
    """The unfinished sequences of one engine, by the engine's own ids."""

    def __init__(self, engine: object, provider: str, model: str) -> None:
        self.provider, self.model = provider, model
        self.sequences: dict[str, Sequence] = {}
        self.is_enabled = True
        get_client().get_observer(CacheObserver).schedules.add(self)
        weakref.finalize(engine, self.fail_all, GeneratorExit()).atexit = False

    def add(self, sequence_id: str, request: ScheduledRequest) -> None:
        if sequence_id in self.sequences:  # an id that is used again replaces its namesake
            self.finish(sequence_id, "cancelled")
        self.sequences[sequence_id] = request, request.add_sequence()

    def finish(self, sequence_id: str, reason: str) -> None:
        if sequence := self._remove(sequence_id):
            sequence[0].finish(sequence[1], reason)

    def fail(self, sequence_id: str, error: BaseException) -> None:
        if sequence := self._remove(sequence_id):
            sequence[0].fail(error)

    @errors.capture_internal_exceptions
    def fail_all(self, error: BaseException) -> None:
        for sequence_id in list(self.sequences):
            self.fail(sequence_id, error)

    def count_preemptions(self, count: int) -> None:
        get_client().pipeline.emit_value(catalogue.PREEMPTIONS, count, self.attributes())

    def attributes(self) -> dict[str, str | bool]:
        return {catalogue.PROVIDER: self.provider, catalogue.MODEL: self.model}

    def get_cache_utilization(self) -> float | None:
        """The share of cache blocks that requests hold; called on an exporter's thread."""
        raise NotImplementedError

    @errors.capture_internal_exceptions
    def disable(self, error: Exception | None = None) -> None:
        """With a step missed, any figure could be wrong, so this engine reports no more."""
        self.is_enabled = False
        if error is not None:
            errors.report_internal_error(error)
        sequences, self.sequences = self.sequences, {}
        for request, _ in list(sequences.values()):
            request.forget()

    def _remove(self, sequence_id: str) -> Sequence | None:
        return self.sequences.pop(sequence_id, None)


class CacheObserver:
    """Reports the KV cache utilization of this process's engines; the highest, for each model."""

    def __init__(self) -> None:
        self.schedules: weakref.WeakSet[Schedule] = weakref.WeakSet()
        if _release_schedules not in patches.on_undo:
            patches.on_undo.insert(0, _release_schedules)  # while the integrations still hold them

    def observe(self, metric: catalogue.Metric) -> Iterator[tuple[float, Attributes]]:
        if metric is not catalogue.KV_CACHE_UTILIZATION:
            return
        highest: dict[tuple[str, str], tuple[float, Attributes]] = {}
        for schedule in list(self.schedules):
            if (
                schedule.is_enabled
                and (utilization := schedule.get_cache_utilization()) is not None
            ):
                key = schedule.provider, schedule.model
                if key not in highest or utilization > highest[key][0]:
                    highest[key] = utilization, schedule.attributes()
        yield from highest.values()


def _release_schedules() -> None:
    for schedule in list(get_client().get_observer(CacheObserver).schedules):
        schedule.disable()
