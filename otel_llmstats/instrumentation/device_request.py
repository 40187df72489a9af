"""A request whose phases are timed by a device's events."""

from functools import partial
from typing import override

from opentelemetry.context import Context

from otel_llmstats.client import Client, get_client
from otel_llmstats.device.devices import parse_device
from otel_llmstats.device.timeline import Timeline
from otel_llmstats.instrumentation.request import MAX_TIMESTAMPS, Request, validate_count
from otel_llmstats.records import RequestRecord
from otel_llmstats.utils import errors


class DeviceRequest(Request):
    """It uses the host's clock if the program has not started the device."""

    undone_steps = 0
    _timeline: Timeline | None = None
    _first_device_token_ns: int | None = None  # set once its timestamp has been emitted

    @errors.capture_internal_exceptions
    @override
    def token(self, count: int = 1) -> None:
        if validate_count(count) != 0:
            self._record_event(is_token=True)
            super().token(count)

    @errors.capture_internal_exceptions
    @override
    def start(self, parent: Context) -> None:
        super().start(parent)
        self._record_event(is_token=False)

    @errors.capture_internal_exceptions
    @override
    def start_prefill(self) -> None:
        super().start_prefill()
        self._record_event(is_token=False)

    @errors.capture_internal_exceptions
    def _record_event(self, *, is_token: bool) -> None:
        client = get_client()
        if self not in client.active_requests:
            return
        if self._timeline is None and not self.timestamps_ns:
            device = client.devices.find_device(*parse_device(self.device_name))
            if device is not None:
                self._timeline = client.timelines.add(Timeline(device, self._rotate_device_tokens))
        if self._timeline is not None:
            self._timeline.record(is_token=is_token)

    @override
    def _emit_timestamps(self, timestamps_ns: list[int]) -> None:
        if self._timeline is None:
            super()._emit_timestamps(timestamps_ns)

    def _rotate_device_tokens(self, timeline: Timeline) -> None:
        tokens_ns = timeline.tokens_ns
        if len(tokens_ns) > MAX_TIMESTAMPS + 1:  # the last one stays, since it may be undone
            if self._first_device_token_ns is None:
                self._first_device_token_ns = tokens_ns[0]
            timeline.tokens_ns = tokens_ns[-2:]
            get_client().pipeline.emit_timestamps(self, tokens_ns[:-1])

    @override
    def _emit(self, client: Client, record: RequestRecord) -> None:
        if self._timeline is None:
            super()._emit(client, record)
        else:
            client.timelines.finish(self._timeline, partial(self._emit_retimed, client, record))

    def _emit_retimed(self, client: Client, record: RequestRecord, timeline: Timeline) -> None:
        client.pipeline.emit_request(self._apply_device_times(record, timeline), self)

    def _apply_device_times(self, record: RequestRecord, timeline: Timeline) -> RequestRecord:
        tokens_ns = timeline.tokens_ns[: len(timeline.tokens_ns) - self.undone_steps]
        if not timeline.is_valid or not tokens_ns or record.first_token_ns is None:
            return record._replace(first_token_ns=None, last_token_ns=None, token_timestamps_ns=())
        origin_ns, start_ns = timeline.origin_ns, timeline.start_ns
        first_ns = self._first_device_token_ns
        has_decode = first_ns is not None or len(tokens_ns) > 1
        return record._replace(
            ended_ns=max(record.ended_ns, origin_ns + tokens_ns[-1]),
            prefill_started_ns=record.prefill_started_ns
            if start_ns is None
            else origin_ns + start_ns,
            first_token_ns=origin_ns + (tokens_ns[0] if first_ns is None else first_ns),
            last_token_ns=origin_ns + tokens_ns[-1] if has_decode else None,
            token_timestamps_ns=tokens_ns,
            device=timeline.device.name,
            timed_by_events=start_ns is not None,
        )
