"""Where spans and metrics go: for each signal, an application's provider or our own exporters.

The global providers are never set: the application may set them later, and the API refuses a
second one. The SDK is imported only when a destination is connected.
"""

import math
import os
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from opentelemetry.metrics import MeterProvider
from opentelemetry.trace import SpanContext, TracerProvider

from otel_llmstats import sdk_compat
from otel_llmstats.config import Settings
from otel_llmstats.exporters.application import ProviderFlusher
from otel_llmstats.exporters.base import Exporter
from otel_llmstats.metrics.application import get_application_meter
from otel_llmstats.metrics.observers import Observers
from otel_llmstats.metrics.reader import MetricStore
from otel_llmstats.metrics.recorder import MetricRecorder
from otel_llmstats.provider_calls import is_provider_call_safe
from otel_llmstats.records import LoadRecord
from otel_llmstats.trace.spans import Tracer, build_load_span
from otel_llmstats.utils import errors, threads
from otel_llmstats.utils.buffer import WriteBuffer

if TYPE_CHECKING:
    from otel_llmstats.trace.direct import SpanConsumer

IDLE_TIMEOUT_S = 1.8  # at exit, for an exporter that makes no progress


class Providers(NamedTuple):
    """Providers that were passed to `instrument`. They take precedence over every setting."""

    tracer_provider: TracerProvider | None = None
    meter_provider: MeterProvider | None = None


class Destinations:
    def __init__(self, observers: Observers) -> None:
        self.settings: Settings | None = None
        self.tracer: Tracer | None = None
        self.recorders: Sequence[MetricRecorder] = ()
        self.application_tracer: Tracer | None = None
        self.application_recorder: MetricRecorder | None = None
        self.exporters: list[Exporter] = []
        # Requests may wait here only if every destination drains it before it reads or sends.
        self.buffer = WriteBuffer()
        self.is_buffered = False
        self._recent_loads: deque[LoadRecord] = deque(maxlen=64)  # for a provider that is set later
        self._observers = observers
        self._metric_exporters: Sequence[Exporter] = ()
        self._meter_provider: MeterProvider | None = None
        self._awaits_tracer_provider = self._awaits_meter_provider = False
        self._on_adopt: Callable[[], object] = lambda: None
        self._exemplar_filter = os.environ.get("OTEL_METRICS_EXEMPLAR_FILTER", "").strip().lower()
        self._lock = threads.RLock()

    def connect(
        self, settings: Settings, providers: Providers, on_adopt: Callable[[], object]
    ) -> None:
        """Follows the settings. `on_adopt` is called when an application's provider is taken."""
        self.settings, self._on_adopt = settings, on_adopt
        if settings.disabled:
            return
        from otel_llmstats.exporters import factory
        from otel_llmstats.resources.resource import build_resource

        tracer_provider, meter_provider = providers
        if settings.prefer_application:
            tracer_provider = tracer_provider or sdk_compat.get_global_tracer_provider()
            meter_provider = meter_provider or sdk_compat.get_global_meter_provider()
            self._awaits_tracer_provider = tracer_provider is None
            self._awaits_meter_provider = meter_provider is None
        resource, store = build_resource(settings.tags), MetricStore(self._observers, self.buffer)
        consumers = (
            []
            if tracer_provider
            else factory.create_span_consumers(settings, resource, self.buffer)
        )
        if not meter_provider:
            self._metric_exporters = factory.create_metric_exporters(settings, resource, store)
        self.use_exporters(consumers, store)
        if tracer_provider:
            self._adopt_tracer_provider(tracer_provider, settings)
        if meter_provider:
            self._adopt_meter_provider(meter_provider, settings)
        has_only_otlp_spans = set(settings.routes["traces"].exporters) <= {"otlp"}
        self.is_buffered = has_only_otlp_spans and not (tracer_provider or meter_provider)

    def use_exporters(self, span_consumers: "Sequence[SpanConsumer]", store: MetricStore) -> None:
        from otel_llmstats.trace.direct import DirectTracer

        self.tracer = DirectTracer(span_consumers) if span_consumers else None
        self.recorders = store.recorders
        self.exporters += [it for it in span_consumers if isinstance(it, Exporter)]
        self.exporters += self._metric_exporters

    def keeps_exemplar(self, span: SpanContext) -> bool:
        if self._exemplar_filter == "always_on":
            return span.is_valid
        return self._exemplar_filter != "always_off" and span.trace_flags.sampled

    def start(self) -> None:
        for exporter in list(self.exporters):
            exporter.start()

    def adopt_new_providers(self) -> None:
        """Switches to a global provider that the application has set since the last call."""
        if (self._awaits_tracer_provider and sdk_compat.get_global_tracer_provider()) or (
            self._awaits_meter_provider and sdk_compat.get_global_meter_provider()
        ):
            errors.call_safely(self._adopt_global_providers)

    def on_load(self, load: LoadRecord) -> None:
        # A server's master process may load the model, and later end without any exit hook.
        if not self._recent_loads:
            for exporter in self.exporters:
                exporter.export_within(1)
        self._recent_loads.append(load)

    def flush(self, deadline: float) -> bool:
        requests = [exporter.request_flush(deadline) for exporter in self.exporters]
        return all(it.wait(deadline - time.monotonic()) and it.is_accepted for it in requests)

    def flush_until_idle(self, idle_timeout_s: float) -> bool:
        """Flushes for as long as each exporter makes progress."""
        return not self._flush_finally(self.exporters, math.inf, idle_timeout_s)

    def close(self) -> None:
        """Delivers the remaining data and stops the threads, when others take over."""
        self._flush_finally(self.exporters, time.monotonic() + IDLE_TIMEOUT_S, closes=True)
        if self._meter_provider and self.application_recorder:
            get_application_meter(self._meter_provider).detach(self.application_recorder)

    def exit(self, deadline: float, *, flushes_providers: bool) -> None:
        """At a normal exit, the SDK's own hooks flush the application's providers."""
        exporters = [
            it for it in self.exporters if flushes_providers or not isinstance(it, ProviderFlusher)
        ]
        drop_counts = errors.get_drop_counts()
        incomplete = self._flush_finally(exporters, deadline)
        for exporter in incomplete:
            exporter.abandon()
        if errors.get_drop_counts() != drop_counts:  # so that `llmstats.dropped` includes these
            healthy = [it for it in exporters if it.has_metrics and it not in incomplete]
            self._flush_finally(healthy, deadline)
        if incomplete:
            names = ", ".join(dict.fromkeys(exporter.name for exporter in incomplete))
            errors.warn_once(f"exiting before all data was delivered: {names}")
        for exporter in exporters:
            errors.call_safely(exporter.on_exit)

    def _flush_finally(
        self,
        exporters: Sequence[Exporter],
        deadline: float,
        idle_timeout_s: float = IDLE_TIMEOUT_S,
        *,
        closes: bool = False,
    ) -> list[Exporter]:
        """Waits for each exporter while it makes progress. Returns those with unsent data."""
        started = time.monotonic()
        retry_deadline = min(deadline, started + idle_timeout_s)
        requests = {
            it: it.request_flush(retry_deadline, is_final=True, closes=closes) for it in exporters
        }
        for exporter, request in requests.items():
            while not request.is_set:
                idle_deadline = max(started, exporter.last_progress_time) + idle_timeout_s
                if (timeout_s := min(deadline, idle_deadline) - time.monotonic()) <= 0:
                    break
                request.wait(timeout_s)
        return [exporter for exporter, request in requests.items() if not request.is_sent]

    def _adopt_global_providers(self) -> None:
        if self.settings is None or not is_provider_call_safe():
            return
        with self._lock:  # another thread must not emit to the old destination meanwhile
            self.is_buffered = False
            self.buffer.drain()
            provider: Any = sdk_compat.get_global_tracer_provider()
            if provider and self._awaits_tracer_provider:
                try:
                    self._adopt_tracer_provider(provider, self.settings).start()
                finally:
                    self._awaits_tracer_provider = False
            provider = sdk_compat.get_global_meter_provider()
            if provider and self._awaits_meter_provider:
                try:
                    self._adopt_meter_provider(provider, self.settings).start()
                finally:
                    self._awaits_meter_provider = False

    def _adopt_tracer_provider(self, provider: TracerProvider, settings: Settings) -> Exporter:
        from otel_llmstats.trace.application import ApplicationTracer

        tracer = ApplicationTracer(provider, settings.tags)
        self.application_tracer, self.tracer = tracer, None
        if settings.routes["traces"].exporters == ("stderr",):  # no backend has seen these
            for load in list(self._recent_loads):
                tracer.write_span(build_load_span(load), load.parent)
        return self._add_flusher(provider)

    def _adopt_meter_provider(self, provider: MeterProvider, settings: Settings) -> Exporter:
        recorder = get_application_meter(provider).attach(self._observers, settings.tags)
        self._meter_provider, self.application_recorder, self.recorders = provider, recorder, ()
        for exporter in self._metric_exporters:
            exporter.retire()
        if settings.routes["metrics"].exporters == ("stderr",):
            for load in list(self._recent_loads):
                recorder.record_load(load, None)
        return self._add_flusher(provider)

    def _add_flusher(self, provider: object) -> Exporter:
        self.exporters = [*self.exporters, flusher := ProviderFlusher(provider)]
        self._on_adopt()
        return flusher
