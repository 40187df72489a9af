"""The public functions."""

from collections.abc import Iterable

from opentelemetry.metrics import MeterProvider
from opentelemetry.trace import TracerProvider

from otel_llmstats import config
from otel_llmstats.client import get_client, get_started_client
from otel_llmstats.config import SettingsError
from otel_llmstats.destinations import Providers
from otel_llmstats.hooks import context_propagation
from otel_llmstats.instrumentation import dynamo
from otel_llmstats.instrumentation.model import Model
from otel_llmstats.instrumentation.request import Request
from otel_llmstats.instrumentation.timer import gpu_timer
from otel_llmstats.integrations import registry
from otel_llmstats.utils.threads import NO_THROTTLE

__all__ = [
    "Model",
    "Request",
    "SettingsError",
    "configure",
    "flush",
    "gpu_timer",
    "instrument",
    "prometheus_page",
    "uninstrument",
]


def configure(
    *,
    export: str | Iterable[str] | None = None,
    job_arn: str | None = None,
    device_pool: str | None = None,
    device_pool_id: str | None = None,
    device_name: str | None = None,
) -> None:
    """Sets where telemetry goes and how it is tagged. Each argument has a variable and a default.

    `export` is any of `"stderr"`, `"otlp"` and `"prometheus"`, as a list or with commas. A later
    call replaces an earlier one. Raises `SettingsError` for a wrong setting, and changes nothing.
    """
    settings = config.read_settings(
        export,
        job_arn=job_arn,
        device_pool=device_pool,
        device_pool_id=device_pool_id,
        device_name=device_name,
    )
    get_client().configure(settings.checked())


def instrument(
    *, tracer_provider: TracerProvider | None = None, meter_provider: MeterProvider | None = None
) -> None:
    """Measures every supported engine, whether it is imported already or later.

    A provider passed here receives its signal, whatever the settings and the global providers are.
    """
    if config.is_sdk_disabled():
        return
    if tracer_provider or meter_provider:
        get_client().set_providers(Providers(tracer_provider, meter_provider))
    registry.enable()


def uninstrument() -> None:
    """Undoes every patch, and forgets the providers that were passed to `instrument`."""
    registry.disable()
    context_propagation.uninstall()
    dynamo.uninstall()
    client = get_client()
    client.set_providers(Providers())
    client.uninstall_hooks()


def flush(timeout_s: float = 10) -> bool:
    """Exports everything measured so far. Returns true only if all of it was accepted in time."""
    return get_client().flush(timeout_s)


def prometheus_page(accept: str | None = None) -> tuple[bytes, str]:
    """Returns the body and content type for your own `/metrics` route, covering every worker.

    Pass the request's `Accept` header as `accept` to serve OpenMetrics, which carries exemplars.
    """
    from otel_llmstats.exporters.prometheus.exporter import PrometheusExporter
    from otel_llmstats.exporters.prometheus.exposition import TEXT, choose_format

    output_format = choose_format(accept)
    for exporter in get_started_client().pipeline.destinations.exporters:
        if isinstance(exporter, PrometheusExporter):
            return b"".join(exporter.render(output_format, NO_THROTTLE)), output_format.content_type
    if config.is_sdk_disabled():
        return b"", TEXT.content_type
    raise SettingsError(f"Prometheus export is off: add prometheus to {config.EXPORT}")
