"""Follows the outputs that one frontend receives from vLLM's engine core."""

import functools
from array import array
from itertools import islice
from time import perf_counter_ns, time
from typing import Any, override

from otel_llmstats.active_requests import TokenCounts
from otel_llmstats.integrations.naming import model_name
from otel_llmstats.integrations.scheduled import Schedule, ScheduledRequest, Sequence, Times
from otel_llmstats.integrations.vllm.lockstep import LockstepBatch
from otel_llmstats.records import Labels, Phase

PROVIDER = "vllm"

_SWEEP_STEPS = 2048  # how often long requests are checked for a full list of timestamps


def get_model_name(config: Any) -> str:
    return model_name(config.model_config.served_model_name)


def convert_wall_time(wall_time_s: float) -> int:
    """vLLM's frontend uses the wall clock. None of its timestamps is in the future."""
    return perf_counter_ns() - max(0, round((time() - wall_time_s) * 1e9))


@functools.cache
def _convert_finish_reason(reason: object) -> str:
    return "cancelled" if str(reason) == "abort" else str(reason)


class CoreRequest(ScheduledRequest):
    """Its timestamps are on the core's clock, which may be another machine's, until it ends."""

    decodes_in_process = False
    sequence_id = ""  # vLLM's own string, which its lookup leaves in the CPU's cache for ours
    first_seen_ns: int | None = None
    first_shared_step: int | None = None
    _queued_ns: int | None = None

    def __init__(self, frontend: "Frontend", labels: Labels) -> None:
        super().__init__(labels, frontend.device)
        self.frontend = frontend
        self.timestamps_ns = array("q")  # type: ignore[assignment]

    @property
    @override
    @override
    def state(self) -> str:  # type: ignore[override]  # only the core can change it
        running = self.frontend.get_running_requests()
        is_running = self.first_seen_ns is not None if running is None else self in running
        return "running" if is_running else "waiting"

    @override
    def get_token_counts(self) -> TokenCounts:
        input_tokens, output_tokens = super().get_token_counts()
        step_count = self.frontend.lockstep.step_count  # read first: the request may leave
        if (first_step := self.first_shared_step) is not None:
            output_tokens += max(0, step_count - first_step - 1)  # it may miss the open step
        return input_tokens, output_tokens

    @override
    def abort(self) -> None:
        self.frontend.lockstep.remove(self.sequence_id)
        super().abort()

    def record_events(self, events: list[Any]) -> None:
        for event in events:
            event_ns, kind = round(event.timestamp * 1e9), event.type._name_  # `name` is slow
            if kind == "QUEUED":
                self._queued_ns = min(event_ns, self._queued_ns or event_ns)
            elif kind == "SCHEDULED":
                self.scheduled_ns = min(event_ns, self.scheduled_ns or event_ns)

    @override
    def _get_times(self, first_ns: int | None, last_ns: int | None, ended_ns: int) -> Times:
        if first_ns is None or self.first_seen_ns is None:
            return (), None, None, first_ns, last_ns
        # No output is seen before it is produced, so the smallest delay is closest to the offset.
        offset_ns = min(self.first_seen_ns - first_ns, ended_ns - (last_ns or first_ns))
        phases: tuple[Phase, ...] = ()
        prefill_started_ns = None
        if self._queued_ns and self.scheduled_ns:
            prefill_started_ns = self.scheduled_ns + offset_ns
            phases = (Phase("queue", self._queued_ns + offset_ns, prefill_started_ns),)
        last_ns = last_ns and last_ns + offset_ns
        return phases, prefill_started_ns, first_ns + offset_ns, self.first_seen_ns, last_ns


class Frontend(Schedule):
    def __init__(self, engine: Any) -> None:
        config = engine.vllm_config
        super().__init__(engine.output_processor, PROVIDER, get_model_name(config))
        self.chat_labels = Labels("chat", PROVIDER, self.model)
        self.completion_labels = Labels("text_completion", PROVIDER, self.model)
        self.device = config.device_config.device_type
        # Otherwise the scheduler's statistics come from several cores, or go to other frontends.
        self._has_all_stats = (
            config.parallel_config.data_parallel_size == 1
            and getattr(engine, "_client_count", 1) == 1
        )
        self.lockstep = LockstepBatch()
        self.endings: list[tuple[str, object]] = []  # those of the slice being processed
        # Single sequences that have left the lockstep batch, as under data parallelism.
        self._unshared: dict[str, CoreRequest] = {}
        self._next_sweep_step = _SWEEP_STEPS
        self._unswept_ids: list[str] = []
        self._stats: Any = None
        self._running: tuple[Any, set[CoreRequest]] = None, set()

    def on_outputs(
        self,
        seen_ns: int,
        engine_core_outputs: list[Any],
        engine_core_timestamp: float,
        iteration_stats: Any = None,
        *_: Any,
        **__: Any,
    ) -> None:
        """After `seen_ns`, it takes the arguments of vLLM's `process_outputs`."""
        step_ns = round(engine_core_timestamp * 1e9)
        others, departed_ids = self.lockstep.split_outputs(engine_core_outputs, step_ns)
        if departed_ids:
            self._unshare(departed_ids)
        unshared = self._unshared
        for output in others:
            if (request := unshared.get(output.request_id)) and (
                count := len(output.new_token_ids)
            ):
                request.timestamps_ns.append(step_ns)
                if count > 1:  # speculative decoding
                    request.add_tokens(count - 1)
            else:
                self._on_other_output(output, step_ns, seen_ns, iteration_stats)
        if self.endings:
            endings, self.endings = self.endings, []
            for sequence_id, reason in endings:
                self.lockstep.remove(sequence_id, is_in_open_step=True)
                self.finish(sequence_id, _convert_finish_reason(reason))

    def _on_other_output(self, output: Any, step_ns: int, seen_ns: int, stats: Any) -> None:
        if (sequence := self.sequences.get(output.request_id)) is None:
            return
        request, index = sequence
        if request.first_shared_step is not None:  # no token, or several
            self.lockstep.remove(output.request_id, is_in_open_step=False)
            self._unshare([output.request_id])
        if output.events:
            request.record_events(output.events)
        if output.prefill_stats is not None and not request.produced[index]:
            request.record_cached_tokens(output.prefill_stats.num_cached_tokens)
        if output.new_token_ids:
            is_first = request.first_seen_ns is None
            if is_first:
                if stats:  # it has the time at which the whole step arrived, not this slice of it
                    seen_ns = min(seen_ns, convert_wall_time(stats.iteration_timestamp))
                request.first_seen_ns = max(seen_ns, request.started_ns)
            request.deliver(index, len(output.new_token_ids), step_ns)
            if is_first and len(request.produced) == 1:
                self.lockstep.add(request.sequence_id, request)
        if output.error is not None:
            self.fail(output.request_id, output.error.to_exception())

    def on_stats(self, _: None, __: Any, scheduler_stats: Any) -> None:
        """Takes the result and the arguments of `update_scheduler_stats`, which ends a step."""
        if departed_ids := self.lockstep.close_step():
            self._unshare(departed_ids)
        if self._unswept_ids or self.lockstep.step_count >= self._next_sweep_step:
            self._sweep()
        if scheduler_stats is not None:
            self._stats = scheduler_stats
            if scheduler_stats.num_preempted_reqs:
                self.count_preemptions(scheduler_stats.num_preempted_reqs)

    def get_running_requests(self) -> set[CoreRequest] | None:
        """The oldest requests, as many as the scheduler reported; it does not report which."""
        stats = self._stats
        if stats is None or not self._has_all_stats:
            return None
        if self._running[0] is not stats:
            oldest = islice(list(self.sequences.values()), stats.num_running_reqs)
            self._running = stats, {request for request, _ in oldest}
        return self._running[1]

    @override
    def get_cache_utilization(self) -> float | None:
        if self._stats is None or not self._has_all_stats:
            return None
        # After an abort the offline engine is not stepped again, so its last value is stale.
        return float(self._stats.kv_cache_usage) if self.sequences else 0.0

    def _unshare(self, sequence_ids: list[str]) -> None:
        for sequence_id in sequence_ids:
            if sequence := self.sequences.get(sequence_id):
                self._unshared[sequence_id] = sequence[0]

    def _sweep(self) -> None:
        """Keeps memory constant. Emitting a full list takes a millisecond, so one in each step."""
        if not self._unswept_ids:
            self._next_sweep_step = self.lockstep.step_count + _SWEEP_STEPS
            self._unswept_ids = [*self.lockstep.members, *self._unshared]
        for _ in range(min(len(self._unswept_ids), 16)):
            if sequence := self.sequences.get(sequence_id := self._unswept_ids.pop()):
                request = sequence[0]
                if request.first_shared_step is not None:
                    self.lockstep.remove(sequence_id)
                    self.lockstep.add(sequence_id, request)
                if request.timestamps_ns is not request.rotate_timestamps():
                    break
        if not self._unswept_ids:
            self.lockstep.trim()

    @override
    def _remove(self, sequence_id: str) -> Sequence | None:
        self.lockstep.remove(sequence_id)
        self._unshared.pop(sequence_id, None)
        return self.sequences.pop(sequence_id, None)
