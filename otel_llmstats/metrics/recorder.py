"""Decides which series each measurement goes to, within the cardinality limits."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import AbstractContextManager
from typing import Any, Protocol

from otel_llmstats import catalogue
from otel_llmstats.active_requests import TokenCounts
from otel_llmstats.metrics.distributions import Distribution
from otel_llmstats.metrics.points import ExemplarSource, Observation
from otel_llmstats.records import Attributes, DerivedValues, Labels, LoadRecord, RequestRecord
from otel_llmstats.utils import errors

MAX_NAMES = 1000  # attribute sets for each of requests, loads, timers and the rest
_MAX_CACHED_SERIES = 256  # outcomes and finish reasons, for each model


class Backend(Protocol):
    """`Aggregations`, or an application's meter."""

    lock: AbstractContextManager[Any]

    def bind(self, metric: catalogue.Metric, attributes: Attributes) -> Any:
        """Returns a series with the `record` methods of `HistogramSeries`."""


class _RequestSeries:
    """The series of one model and operation, looked up once."""

    def __init__(self, backend: Backend, attributes: Attributes) -> None:
        self.attributes = attributes
        self._bind = bind = backend.bind
        self.phases = {
            "queue": bind(catalogue.QUEUE_DURATION, attributes),
            "tokenize": bind(catalogue.TOKENIZE_DURATION, attributes),
        }
        self.prefill = bind(catalogue.PREFILL_DURATION, attributes)
        self.decode = bind(catalogue.DECODE_DURATION, attributes)
        self.sampling = bind(catalogue.SAMPLING_DURATION, attributes)
        self.time_to_first_token = bind(catalogue.TIME_TO_FIRST_TOKEN, attributes)
        self.time_per_output_token = bind(catalogue.TIME_PER_OUTPUT_TOKEN, attributes)
        self.inter_token_latency = bind(catalogue.INTER_TOKEN_LATENCY, attributes)
        self.request_input_tokens = bind(catalogue.REQUEST_INPUT_TOKENS, attributes)
        self.request_output_tokens = bind(catalogue.REQUEST_OUTPUT_TOKENS, attributes)
        self.cached_tokens = bind(catalogue.CACHED_INPUT_TOKENS, attributes)
        self.input_tokens = bind(catalogue.TOKENS, {**attributes, catalogue.TOKEN_TYPE: "input"})
        self.output_tokens = bind(catalogue.TOKENS, {**attributes, catalogue.TOKEN_TYPE: "output"})
        self.durations: dict[tuple[str, str | None], Any] = {}  # by outcome and error type
        self.sequences: dict[str | None, Any] = {}  # by finish reason

    def bind_duration(self, outcome: str, error_type: str | None) -> Any:
        attributes = {**self.attributes, catalogue.OUTCOME: outcome}
        if error_type:
            attributes[catalogue.ERROR_TYPE] = error_type
        series = self._bind(catalogue.REQUEST_DURATION, attributes)
        if len(self.durations) < _MAX_CACHED_SERIES:
            self.durations[outcome, error_type] = series
        return series

    def bind_sequences(self, reason: str | None) -> Any:
        attributes = self.attributes
        if reason is not None:
            attributes = {**attributes, catalogue.FINISH_REASON: reason}
        series = self._bind(catalogue.SEQUENCES, attributes)
        if len(self.sequences) < _MAX_CACHED_SERIES:
            self.sequences[reason] = series
        return series

    def record_tokens(self, token_delta: TokenCounts) -> None:
        input_delta, output_delta = token_delta
        if input_delta:
            self.input_tokens.record(input_delta)
        if output_delta:
            self.output_tokens.record(output_delta)


class MetricRecorder:
    """Writes to one backend. `tags` are added to every series."""

    def __init__(self, backend: Backend, tags: Attributes) -> None:
        self.write_count = 0  # lets an exporter skip a collection when nothing has changed
        self._backend = backend
        self._tags = tags
        self._overflow = {catalogue.OVERFLOW: True, **tags}
        self._requests: dict[Labels | None, _RequestSeries] = {}  # None is the overflow series
        self._timers: dict[tuple[str, str], Any] = {}
        self._loads: set[tuple[str, str]] = set()
        self._others: set[tuple[Any, ...]] = set()

    def record_request(
        self,
        record: RequestRecord,
        values: DerivedValues,
        latencies: Distribution | None,
        token_delta: TokenCounts,
        exemplar: ExemplarSource | None,
    ) -> None:
        """Without `latencies`, the record's timestamps are counted with those of its batch."""
        series = self._requests.get(record.labels) or self._bind_request(record.labels)
        outcome, error_type, reasons = record.outcome, record.error_type, record.finish_reasons
        with self._backend.lock:
            self.write_count += 1
            if record.timed:
                duration = series.durations.get((outcome, error_type))
                duration = duration or series.bind_duration(outcome, error_type)
                duration.record(record.duration_s, exemplar)
            if record.phases or record.tokenized_before:
                for name, duration_s in record.phases_s.items():
                    series.phases[name].record(duration_s, exemplar)
            if (value := values.prefill_s) is not None:
                series.prefill.record(value, exemplar)
            if (value := values.decode_s) is not None:
                series.decode.record(value, exemplar)
            if (value := record.sampling_s) is not None:
                series.sampling.record(value, exemplar)
            if outcome != "error":
                if (value := values.time_to_first_token_s) is not None:
                    series.time_to_first_token.record(value, exemplar)
                if (value := values.time_per_output_token_s) is not None:
                    series.time_per_output_token.record(value, exemplar)
            if (value := record.input_tokens) is not None:
                series.request_input_tokens.record(value, exemplar)
            if (value := record.cached_tokens) is not None:
                series.cached_tokens.record(value)
            if (value := values.output_tokens) is not None:
                series.request_output_tokens.record(value, exemplar)
            series.record_tokens(token_delta)
            for reason in dict.fromkeys(reasons):
                sequences = series.sequences.get(reason) or series.bind_sequences(reason)
                sequences.record(reasons.count(reason))
            if not reasons and record.sequence_tokens:
                sequences = series.sequences.get(None) or series.bind_sequences(None)
                sequences.record(len(record.sequence_tokens))
            if latencies is not None:
                series.inter_token_latency.record_distribution(latencies)
            elif len(record.token_timestamps_ns) > 1:
                series.inter_token_latency.record_shared_timestamps(record.token_timestamps_ns)

    def record_tokens(self, labels: Labels, token_delta: TokenCounts) -> None:
        with self._backend.lock:
            self.write_count += 1
            self._bind_request(labels).record_tokens(token_delta)

    def record_latencies(self, labels: Labels, latencies: Distribution) -> None:
        with self._backend.lock:
            self.write_count += 1
            self._bind_request(labels).inter_token_latency.record_distribution(latencies)

    def record_load(self, record: LoadRecord, exemplar: ExemplarSource | None) -> None:
        names = {catalogue.PROVIDER: record.provider, catalogue.MODEL: record.model}
        attributes = {**self._limit(self._loads, names), catalogue.LOAD_STAGE: record.stage}
        if record.error_type:
            attributes[catalogue.ERROR_TYPE] = record.error_type
        self._record(catalogue.LOAD_DURATION, attributes, record.duration_s, exemplar)

    def record_value(self, metric: catalogue.Metric, value: float, attributes: Attributes) -> None:
        self._record(metric, self._limit(self._others, attributes), value, None)

    def record_timings(self, name: str, device: str, durations: Distribution | int) -> None:
        """`durations` may be a single duration in nanoseconds."""
        series = self._timers.get((name, device)) or self._bind_timer(name, device)
        with self._backend.lock:
            self.write_count += 1
            if isinstance(durations, int):
                series.record(durations / 1e9)
            else:
                series.record_distribution(durations)

    def observe_active_requests(
        self, counts: Mapping[tuple[Labels, str], int]
    ) -> Iterator[Observation]:
        """Every model seen so far reads zero when idle, so that its series does not disappear."""
        totals: dict[tuple[_RequestSeries, str], int] = {}
        for (labels, state), count in counts.items():
            key = self._bind_request(labels), state
            totals[key] = totals.get(key, 0) + count
        for series in list(self._requests.values()):
            for state in ("running", "waiting"):
                attributes = {**series.attributes, catalogue.REQUEST_STATE: state}
                yield totals.get((series, state), 0), attributes

    def add_tags(self, observations: Iterable[Observation]) -> list[Observation]:
        return [(value, {**attributes, **self._tags}) for value, attributes in observations]

    def _record(
        self,
        metric: catalogue.Metric,
        attributes: Attributes,
        value: float,
        exemplar: ExemplarSource | None,
    ) -> None:
        with self._backend.lock:
            self.write_count += 1
            self._backend.bind(metric, attributes).record(value, exemplar)

    def _bind_request(self, labels: Labels) -> _RequestSeries:
        key = labels if labels in self._requests or _has_capacity(self._requests) else None
        if key not in self._requests:
            names = dict(zip(catalogue.REQUEST_LABELS, labels, strict=True))
            attributes = self._overflow if key is None else {**names, **self._tags}
            self._requests.setdefault(key, _RequestSeries(self._backend, attributes))
        return self._requests[key]

    def _bind_timer(self, name: str, device: str) -> Any:
        if not _has_capacity(self._timers):
            return self._backend.bind(catalogue.GPU_DURATION, self._overflow)
        attributes = {catalogue.TIMER_NAME: name, catalogue.DEVICE: device, **self._tags}
        series = self._timers[name, device] = self._backend.bind(catalogue.GPU_DURATION, attributes)
        return series

    def _limit(self, known: set[Any], attributes: Attributes) -> Attributes:
        key = tuple(attributes.values())
        if key not in known and not _has_capacity(known):
            return self._overflow
        known.add(key)
        return {**attributes, **self._tags}


def _has_capacity(known: Sized) -> bool:
    if len(known) >= MAX_NAMES:
        errors.warn_once(f"over {MAX_NAMES} distinct names; the rest share one series")
    return len(known) < MAX_NAMES
