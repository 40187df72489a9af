"""Reads and checks the settings: argument, then environment, then default. Imports no SDK."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, override
from urllib.parse import urlsplit

from otel_llmstats.resources import identity

Signal = Literal["traces", "metrics"]

EXPORT = "OTEL_LLMSTATS_EXPORT"
EXPORTERS = ("stderr", "otlp", "prometheus")
STDERR_ENTRY_POINT = "llmstats_stderr"


class SettingsError(ValueError):
    """A setting is wrong. The message is one line, with the cause and the fix."""


class Route(NamedTuple):
    """Where one signal goes, unless the application has a provider that may be used."""

    exporters: tuple[str, ...]
    why: str


class Collector(NamedTuple):
    protocol: Literal["grpc", "http/protobuf"]
    endpoint: str

    @property
    def address(self) -> tuple[str, int]:
        url = urlsplit(self.endpoint if "://" in self.endpoint else f"https://{self.endpoint}")
        return url.hostname or "", url.port or (80 if url.scheme == "http" else 443)

    @override
    def __str__(self) -> str:
        """Without a path, query or password, any of which may be a secret."""
        return "{}:{} over {}".format(*self.address, self.protocol)


class SpanBatching(NamedTuple):
    """The `OTEL_BSP_*` variables. Without them, only the limits in bytes apply."""

    delay_s: float = 5
    max_queue_size: float = math.inf
    max_batch_size: float = math.inf


@dataclass
class Settings:
    routes: dict[Signal, Route] = field(default_factory=dict)
    collectors: dict[Signal, Collector] = field(default_factory=dict)
    identity: dict[str, identity.Found] = field(default_factory=dict)
    prefer_application: bool = True
    disabled: bool = False
    delta: bool = False
    export_interval_s: float = 60
    span_batching: SpanBatching = field(default_factory=SpanBatching)
    # The SDK reads these itself. They are here so that `configure` notices a change.
    other_variables: dict[str, str] = field(default_factory=dict, repr=False)
    prometheus_host: str = "localhost"
    prometheus_port: int = 9464
    prometheus_server: bool = True
    handle_sigterm: bool = True
    problems: list[str] = field(default_factory=list)  # what was wrong, and so was left out

    @property
    def tags(self) -> dict[str, str]:
        return {attribute: found.value for attribute, found in self.identity.items()}

    def checked(self) -> Settings:
        if self.problems:
            raise SettingsError(self.problems[0])
        return self


def is_sdk_disabled() -> bool:
    return _get_variable("OTEL_SDK_DISABLED").lower() == "true"


def read_settings(export: str | Iterable[str] | None = None, **given: str | None) -> Settings:
    """Never raises: a wrong setting is noted in `problems`, and the rest still applies."""
    settings = Settings(identity=identity.detect(given), disabled=is_sdk_disabled())
    if settings.disabled:
        settings.prefer_application = settings.handle_sigterm = False
        nowhere = Route((), "OTEL_SDK_DISABLED is true")
        settings.routes = {"traces": nowhere, "metrics": nowhere}
        return settings

    if export is not None and not isinstance(export, str):
        export = ",".join(map(str, export))
    source = "export" if _parse_names(export or "") else EXPORT
    named = _parse_names(export or "") or _parse_names(_get_variable(EXPORT))
    settings.prefer_application = not named
    signal: Signal
    for signal in ("traces", "metrics"):
        requested = (
            _build_named_route(signal, named, source) if named else _read_standard_route(signal)
        )
        usable = tuple(
            name
            for name in requested.exporters
            if _read_exporter_settings(name, signal, requested, settings)
        )
        if requested.exporters and not usable:
            settings.routes[signal] = Route(("stderr",), f"{requested.why} cannot be followed")
        else:
            settings.routes[signal] = Route(usable, requested.why)
    settings.span_batching = SpanBatching(
        _read_positive_integer("OTEL_BSP_SCHEDULE_DELAY", 5000) / 1000,
        _read_positive_integer("OTEL_BSP_MAX_QUEUE_SIZE", math.inf),
        _read_positive_integer("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", math.inf),
    )
    settings.other_variables = {
        name: value
        for name, value in os.environ.items()
        if name.startswith("OTEL_") and not name.startswith("OTEL_LLMSTATS_")
    }
    settings.handle_sigterm = _read_boolean("OTEL_LLMSTATS_HANDLE_SIGTERM", settings)
    settings.problems = list(dict.fromkeys(settings.problems))
    return settings


def _get_variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _read_positive_integer(variable: str, default: float) -> float:
    value = _get_variable(variable)
    return (value.isdecimal() and int(value[:18])) or default


def _parse_names(text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(re.findall(r"[^,\s]+", text.lower())))


def _read_boolean(variable: str, settings: Settings) -> bool:
    value = _get_variable(variable).lower()
    if value in ("false", "0", "no", "off"):
        return False
    if value not in ("", "true", "1", "yes", "on"):
        settings.problems.append(f"{variable} is {value!r}: use true or false")
    return True


def _build_named_route(signal: Signal, names: tuple[str, ...], source: str) -> Route:
    skipped = ("none", "prometheus") if signal == "traces" else ("none",)
    return Route(tuple(name for name in names if name not in skipped), source)


def _read_standard_route(signal: Signal) -> Route:
    variable = f"OTEL_{signal.upper()}_EXPORTER"
    if names := _parse_names(_get_variable(variable)):
        ours = ("stderr" if name == STDERR_ENTRY_POINT else name for name in names)
        return _build_named_route(signal, tuple(ours), variable)
    variable, endpoint = get_otlp_variable(signal, "ENDPOINT")
    return Route(("otlp",), variable) if endpoint else Route(("stderr",), "the default")


def _read_exporter_settings(name: str, signal: Signal, route: Route, settings: Settings) -> bool:
    try:
        if name == "prometheus":
            _read_prometheus(settings)
        elif name == "otlp":
            settings.collectors[signal] = _read_collector(signal)
        elif name != "stderr" and not (settings.prefer_application and _is_installed(name, signal)):
            choices = ", ".join(EXPORTERS)
            raise SettingsError(f"unknown exporter {name!r} in {route.why}: choose from {choices}")
        if signal == "metrics" and name != "prometheus":
            _read_metric_export(settings)
    except SettingsError as problem:
        settings.problems.append(str(problem))
        return False
    return True


def _is_installed(name: str, signal: Signal) -> bool:
    from importlib.metadata import entry_points

    return bool(entry_points(group=f"opentelemetry_{signal}_exporter", name=name))


def _read_prometheus(settings: Settings) -> None:
    port = _get_variable("OTEL_EXPORTER_PROMETHEUS_PORT") or "9464"
    if not (port.isdecimal() and len(port) < 6 and 0 < int(port) < 65536):
        raise SettingsError(
            f"OTEL_EXPORTER_PROMETHEUS_PORT is {port!r}: use a port number from 1 to 65535"
        )
    settings.prometheus_port = int(port)
    settings.prometheus_host = _get_variable("OTEL_EXPORTER_PROMETHEUS_HOST").lower() or "localhost"
    settings.prometheus_server = _read_boolean("OTEL_LLMSTATS_PROMETHEUS_SERVER", settings)


def _read_metric_export(settings: Settings) -> None:
    preference = _get_variable("OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE").lower()
    settings.delta = preference in ("delta", "lowmemory")
    interval = _get_variable("OTEL_METRIC_EXPORT_INTERVAL") or "60000"
    try:
        interval_s = float(interval) / 1000
    except ValueError:
        interval_s = math.nan
    if interval_s > 0:
        settings.export_interval_s = min(interval_s, 1e6)
    else:
        settings.problems.append(
            f"OTEL_METRIC_EXPORT_INTERVAL is {interval!r}: use a number of milliseconds above 0"
        )


def get_otlp_variable(signal: Signal, suffix: str) -> tuple[str, str]:
    """The name and value of the signal's own variable if that is set, else of the general one."""
    own = f"OTEL_EXPORTER_OTLP_{signal.upper()}_{suffix}"
    variable = own if _get_variable(own) else f"OTEL_EXPORTER_OTLP_{suffix}"
    return variable, _get_variable(variable)


def _read_collector(signal: Signal) -> Collector:
    variable, endpoint = get_otlp_variable(signal, "ENDPOINT")
    endpoint = re.sub(r"(?i)^https?://", lambda scheme: scheme[0].lower(), endpoint)
    no_url = SettingsError(f"{variable} is not a URL: write it like http://localhost:4318")
    try:
        host, port = Collector("grpc", endpoint).address
    except ValueError:
        raise no_url from None

    protocol_variable, protocol = get_otlp_variable(signal, "PROTOCOL")
    protocol = protocol.lower() or ("grpc" if port == 4317 else "http/protobuf")
    if protocol == "grpc":
        return Collector("grpc", endpoint or "http://localhost:4317")
    if protocol not in ("http/protobuf", "http"):
        raise SettingsError(f"{protocol_variable} is {protocol!r}: use grpc or http/protobuf")
    if endpoint and not (host and endpoint.startswith(("http://", "https://"))):
        raise no_url
    if variable == "OTEL_EXPORTER_OTLP_ENDPOINT":
        endpoint = f"{(endpoint or 'http://localhost:4318').removesuffix('/')}/v1/{signal}"
    return Collector("http/protobuf", endpoint)
