"""Creates the exporter that each name in the settings stands for, importing only what it needs."""

from collections.abc import Callable
from importlib.metadata import entry_points
from typing import Any

from opentelemetry.sdk.resources import Resource

from otel_llmstats import sdk_compat
from otel_llmstats.config import Settings, Signal
from otel_llmstats.exporters.base import Exporter
from otel_llmstats.metrics.reader import MetricStore
from otel_llmstats.trace.direct import SpanConsumer
from otel_llmstats.utils import errors
from otel_llmstats.utils.buffer import WriteBuffer


def create_span_consumers(
    settings: Settings, resource: Resource, buffer: WriteBuffer
) -> list[SpanConsumer]:
    def create(name: str) -> SpanConsumer:
        if name == "stderr":
            from otel_llmstats.exporters.console.lines import LinePrinter

            return LinePrinter()
        if name == "otlp":
            from otel_llmstats.exporters.otlp.exporters import OtlpSpanExporter

            return OtlpSpanExporter(settings, resource, buffer)
        from otel_llmstats.exporters.sdk import SdkSpanExporter

        exporter = _load_entry_point(name, "traces")
        return SdkSpanExporter(name, exporter, settings.span_batching, resource)

    return _create_each(settings, "traces", create)


def create_metric_exporters(
    settings: Settings, resource: Resource, store: MetricStore
) -> list[Exporter]:
    def create(name: str) -> Exporter:
        if name == "stderr":
            from otel_llmstats.exporters.console.summary import SummaryPrinter

            return SummaryPrinter(resource, store.create_reader())
        if name == "otlp":
            from otel_llmstats.exporters.otlp.exporters import OtlpMetricExporter

            return OtlpMetricExporter(
                settings, resource, store.create_reader(is_delta=settings.delta)
            )
        if name == "prometheus":
            from otel_llmstats.exporters.prometheus.exporter import PrometheusExporter

            is_only = len(settings.routes["metrics"].exporters) == 1
            return PrometheusExporter(
                settings, resource, store.create_reader(), is_only_exporter=is_only
            )
        from otel_llmstats.exporters.sdk import SdkMetricExporter

        exporter = _load_entry_point(name, "metrics")
        reader = store.create_reader(is_delta=sdk_compat.prefers_delta(exporter))
        return SdkMetricExporter(name, exporter, settings.export_interval_s, resource, reader)

    return _create_each(settings, "metrics", create)


def _load_entry_point(name: str, signal: Signal) -> Any:
    return entry_points(group=f"opentelemetry_{signal}_exporter")[name].load()()


def _create_each[T](settings: Settings, signal: Signal, create: Callable[[str], T]) -> list[T]:
    exporters = []
    for name in settings.routes[signal].exporters:
        try:
            exporters.append(create(name))
        except Exception as error:  # its message could quote a header
            errors.warn_once(
                f"cannot set up the {name} exporter ({type(error).__name__}): check its OTEL_* "
                "variables and the files that they name"
            )
    return exporters
