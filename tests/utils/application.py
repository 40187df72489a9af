"""The set-up code of an application that has its own providers, which export to $COLLECTOR."""

APPLICATION = """
from opentelemetry import metrics, trace
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
import os
url = os.environ["COLLECTOR"]
tracing = TracerProvider()
tracing.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url + "/v1/traces")))
metering = MeterProvider([PeriodicExportingMetricReader(OTLPMetricExporter(url + "/v1/metrics"))])
trace.set_tracer_provider(tracing)
if "TRACES_ONLY" not in os.environ:
    metrics.set_meter_provider(metering)
assert trace.get_tracer_provider() is tracing
"""
