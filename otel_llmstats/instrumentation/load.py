"""One model load, or one move of a model to a device."""

import contextlib
from contextvars import copy_context
from threading import get_ident
from time import perf_counter_ns
from typing import Self

from opentelemetry.context import Context, get_current

from otel_llmstats.client import Client, get_client, get_started_client
from otel_llmstats.device.devices import Device, parse_device
from otel_llmstats.device.timeline import Timeline
from otel_llmstats.instrumentation.request import validate_count
from otel_llmstats.records import LoadRecord, LoadStage, get_error_type
from otel_llmstats.sdk_compat import is_suppressed
from otel_llmstats.utils import errors
from otel_llmstats.utils.text import sanitize_text

_POLL_INTERVAL_S = 0.002  # a load has one event, so only polling tells when it completed


class Load:
    """Times a `with` block. `device`, `dtype` and `parameters` may be set before it ends."""

    dtype: object = None
    parameters: int | None = None

    def __init__(
        self, provider: str, model: str, stage: LoadStage = "read", device: str | None = None
    ) -> None:
        self.device: object = device
        self.model = model
        self._provider = provider
        self._stage = stage

    def __enter__(self) -> Self:
        errors.call_safely(self.start, get_current())
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self.end(error)

    def start(self, parent: Context) -> Self:
        self._parent = parent
        self._client = get_started_client()
        self._thread = get_ident()
        self._started_ns = perf_counter_ns()
        return self

    @errors.capture_internal_exceptions
    def end(self, error: BaseException | None = None) -> None:
        ended_ns, client = perf_counter_ns(), get_client()
        if client is not self._client or client.is_disabled or is_suppressed(self._parent):
            return  # a load that spans a fork is the parent's to report
        record = LoadRecord(
            self._provider,
            self.model,
            self._parent,
            self._started_ns,
            ended_ns,
            self._stage,
            None if error is None else sanitize_text(get_error_type(error)),
            None if self.device is None else sanitize_text(self.device),
            None if self.dtype is None else sanitize_text(self.dtype).removeprefix("torch."),
            validate_count(self.parameters),
            thread=self._thread,
        )
        if error is not None or (device := _find_device(client, record.device)) is None:
            client.pipeline.emit_load(record)
            return
        # The load ends when the copies that it left on the device's stream are complete.
        timeline = client.timelines.add(Timeline(device, poll_interval_s=_POLL_INTERVAL_S))
        errors.call_safely(timeline.record, is_token=False)
        context = copy_context()
        client.timelines.finish(timeline, lambda it: context.run(_emit_load, client, record, it))


def _find_device(client: Client, name: str | None) -> Device | None:
    with contextlib.suppress(ValueError):  # a description such as "cuda:0,1" is kept as it is
        return client.devices.find_device(*parse_device(name)) if name else None
    return None


def _emit_load(client: Client, record: LoadRecord, timeline: Timeline) -> None:
    client.pipeline.emit_load(record._replace(ended_ns=max(record.ended_ns, timeline.origin_ns)))
