"""What `doctor` finds. It imports no engine, and shows no header, password or URL path."""

from __future__ import annotations

import os
import re
import socket
import sys
from collections.abc import Iterator
from importlib import metadata

from otel_llmstats import catalogue
from otel_llmstats.config import Settings, Signal
from otel_llmstats.integrations import ENGINES
from otel_llmstats.resources import identity
from otel_llmstats.version import __version__


def examine(settings: Settings) -> tuple[dict[str, list[str]], list[str]]:
    """The report's sections, and the problems."""
    problems = list(settings.problems)
    sections = {
        "Versions": [
            f"otel-llmstats {__version__} on Python {sys.version.split()[0]}",
            f"opentelemetry-sdk {_version('opentelemetry-sdk')}",
        ],
        "Engines": list(_engines(problems)),
        "Destinations": list(_destinations(settings)),
        "Job and pool": list(_identity(settings)),
    }
    problems += dict.fromkeys(_unreachable(settings))
    return sections, problems


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def _engines(problems: list[str]) -> Iterator[str]:
    for engine in ENGINES:
        name, version = engine.distribution, _version(engine.distribution)
        yield f"{name} {version}: would be instrumented" if version else f"{name}: not installed"
        if version and _release(version) < _release(engine.oldest):
            problems.append(
                f"{name} {version} may lack figures: upgrade to {engine.oldest} or later"
            )


def _place(exporter: str, signal: Signal, settings: Settings) -> str:
    if exporter == "otlp":
        return f"otlp at {settings.collectors[signal]}"
    if exporter == "prometheus" and settings.prometheus_server:
        return f"prometheus at {settings.prometheus_host}:{settings.prometheus_port}"
    return exporter


def _destinations(settings: Settings) -> Iterator[str]:
    for signal, route in settings.routes.items():
        places = ", ".join(_place(name, signal, settings) for name in route.exporters)
        yield f"{signal}: {places or 'nowhere'} ({route.why})"
    if settings.prefer_application:
        yield "An application's own tracer or meter provider would be used instead."
    if sampler := os.environ.get("OTEL_TRACES_SAMPLER", "").strip():
        yield f"Spans and stderr lines are sampled by {sampler}; metrics are not."


def _identity(settings: Settings) -> Iterator[str]:
    for attribute, found in settings.identity.items():
        yield f"{attribute}: {found.value} ({found.source})"
    for attribute in (catalogue.JOB_ARN, catalogue.DEVICE_POOL):
        if attribute not in settings.identity:
            yield f"{attribute}: not known; set {identity.variable_for(attribute)}"


def _unreachable(settings: Settings) -> Iterator[str]:
    for collector in {str(it): it for it in settings.collectors.values()}.values():
        try:
            socket.create_connection(collector.address, timeout=2).close()
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or type(error).__name__
            yield f"no collector answers at {collector} ({cause}): start one, or fix the endpoint"
    if "prometheus" in settings.routes["metrics"].exporters and settings.prometheus_server:
        host, port = settings.prometheus_host, settings.prometheus_port
        try:
            family, *_ = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            socket.create_server((host, port), family=family).close()
        except OSError as error:
            yield (
                f"cannot listen on {host}:{port} ({error.strerror}): unless your service is what "
                "holds it, set OTEL_EXPORTER_PROMETHEUS_PORT"
            )
