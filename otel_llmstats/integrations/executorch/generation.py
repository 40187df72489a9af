"""One call of a runner's `generate`, and what is remembered of the runner between calls."""

from __future__ import annotations

import json
import time
from dataclasses import dataclass
from typing import Any

from otel_llmstats.client import get_started_client
from otel_llmstats.hooks import context_propagation
from otel_llmstats.instrumentation.request import Request
from otel_llmstats.integrations.executorch import stats
from otel_llmstats.records import LoadRecord, RequestRecord
from otel_llmstats.utils import errors

_RESOLUTION_NS = 1_000_000


@dataclass
class Runner:
    """`position` and `totals` are None after work for which the runner gave no `Stats`."""

    model: str
    multimodal: bool
    position: int | None = None  # tokens in its context
    totals: stats.Totals | None = None
    loaded: bool = False
    stopped: bool = False

    def clear(self) -> None:
        self.position, self.totals = 0, stats.Totals()

    def invalidate_position(self) -> None:
        self.position = self.totals = None


class Generation:
    def __init__(self, runner: Runner, prompt: Any, config: Any, sees_tokens: bool) -> None:
        self._runner = runner
        self._sees_tokens = sees_tokens
        self._position, self._totals = runner.position, runner.totals
        self._prefilled = not runner.multimodal and not prompt  # by an earlier `prefill()`
        self._max_new_tokens, self._seq_len = config.max_new_tokens, config.seq_len
        self._stats: stats.Stats | None = None
        # Whether the first token callback will be the prompt.
        self.echoes = bool(config.echo and prompt) and (
            not runner.multimodal or prompt[-1].is_text()
        )
        runner.stopped = False
        runner.invalidate_position()

        self._parent = context_propagation.get_parent_context()
        self.request = Request(stats.labels(runner.model))
        self.request.amend_record = self._complete_record
        self._wall_offset_ns = time.time_ns() - time.perf_counter_ns()
        if not config.warming:  # a warm-up is no request, but it loads the model and adds to totals
            self.request.start(self._parent)

    @errors.capture_internal_exceptions
    def on_stats(self, reported: Any) -> None:
        try:
            fields = json.loads(reported.to_json_string())
            encoded_ms = getattr(reported, "token_encode_end_ms", 0)
            seen = self._stats = stats.parse({"token_encode_end_ms": encoded_ms, **fields})
        except (AttributeError, ValueError):
            errors.warn_once(
                "this version of ExecuTorch has Stats of another shape, so what they hold is "
                "left out"
            )
            return
        runner = self._runner
        runner.totals = seen.totals
        if self._prefilled:
            runner.position = seen.prompt_tokens
        elif runner.multimodal:
            runner.position = seen.prompt_tokens + seen.generated_tokens
        elif self._position is not None:
            runner.position = self._position + seen.prompt_tokens + seen.generated_tokens
        if not runner.loaded and seen.load_ns is not None:
            started_ns = seen.load_started_ns - self._wall_offset_ns
            times_ns = started_ns, started_ns + seen.load_ns
            load = LoadRecord(stats.PROVIDER, runner.model, self._parent, *times_ns)
            get_started_client().pipeline.emit_load(load)
        runner.loaded = True

    def _complete_record(self, record: RequestRecord) -> RequestRecord:
        if not self._sees_tokens:
            record = record._replace(sequence_tokens=None)
        if self._prefilled:
            record = record._replace(prefill_tokens=0)
        seen = self._stats
        if seen is None:  # the first call also loads the model, which only `Stats` tells apart
            return record if self._runner.loaded else record._replace(prefill_started_ns=None)

        loaded_ns = seen.load_ended_ns - self._wall_offset_ns
        if record.started_ns < loaded_ns < (record.first_token_ns or record.ended_ns):
            record = record._replace(started_ns=loaded_ns, prefill_started_ns=loaded_ns)
        # The stamps are from the wall clock, which may have been set in the meantime.
        plausible = (seen.duration_ns or 0) <= record.duration_s * 1e9 + 2 * _RESOLUTION_NS
        if plausible:
            if not self._sees_tokens:
                record = stats.with_phases(record, seen)
            record = stats.with_details(
                record, seen, self._totals and seen.totals.since(self._totals)
            )
        return self._with_ending(self._with_counts(record, seen), seen)

    def _with_counts(self, record: RequestRecord, seen: stats.Stats) -> RequestRecord:
        record = record._replace(
            input_tokens=seen.prompt_tokens, sequence_tokens=(seen.generated_tokens + 1,)
        )
        if self._prefilled:  # the runner then gives its position at the end
            context = seen.prompt_tokens - seen.generated_tokens
            return record._replace(input_tokens=context, cached_tokens=context)
        if not self._runner.multimodal:
            return record
        # This runner's prompt is its whole context, of which only the new part was computed.
        if self._position is None:
            return record._replace(prefill_tokens=0)
        return record._replace(cached_tokens=self._position)

    def _with_ending(self, record: RequestRecord, seen: stats.Stats) -> RequestRecord:
        """The runner does not tell an end token from a full context, so those get no reason."""
        if record.outcome != "ok":
            return record
        position = self._runner.position
        at_limit = position is not None and position + 1 == self._seq_len
        if at_limit or seen.generated_tokens + 1 == self._max_new_tokens:
            return record._replace(finish_reasons=("length",))
        if self._runner.stopped:
            return record._replace(outcome="cancelled", finish_reasons=("cancelled",))
        return record
