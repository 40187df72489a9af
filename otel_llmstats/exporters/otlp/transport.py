"""What the HTTP and gRPC transports share: their results, and the standard variables."""

import logging
import math
import os
from importlib.metadata import entry_points
from typing import Any, NamedTuple, Protocol

from opentelemetry.util.re import parse_env_headers

from otel_llmstats.config import Signal, get_otlp_variable
from otel_llmstats.exporters.base import Retry
from otel_llmstats.utils import errors
from otel_llmstats.version import __version__

USER_AGENT = f"otel-llmstats/{__version__}"
DEFAULT_TIMEOUT_S = 10.0


class Rejection(NamedTuple):
    """A failure that the OTLP specification forbids retrying."""

    cause: str
    is_too_large: bool = False


class Transport(Protocol):
    def send(self, request: bytes) -> bytes | Retry | Rejection:
        """Returns the serialized response if the receiver accepted the request."""

    def close(self) -> None: ...


def get_setting(signal: Signal, suffix: str) -> str:
    return get_otlp_variable(signal, suffix)[1]


def read_headers(signal: Signal) -> dict[str, str]:
    variable, text = get_otlp_variable(signal, "HEADERS")

    def replace_log_record(_: logging.LogRecord) -> bool:  # it would quote the header's value
        errors.warn_once(f"a header in {variable} is not written as name=value, and is ignored")
        return False

    logger = logging.getLogger(parse_env_headers.__module__)
    logger.addFilter(replace_log_record)
    try:
        return dict(parse_env_headers(text, liberal=True))
    finally:
        logger.removeFilter(replace_log_record)


def read_timeout_s(signal: Signal) -> float | None:
    """The SDK reads this variable in seconds, although the specification says milliseconds."""
    variable, text = get_otlp_variable(signal, "TIMEOUT")
    try:
        timeout_s = float(text or DEFAULT_TIMEOUT_S)
    except ValueError:
        timeout_s = math.nan
    if not timeout_s > 0:
        errors.warn_once(f"{variable} is {text!r}: use a number of seconds above 0")
        return DEFAULT_TIMEOUT_S
    return None if math.isinf(timeout_s) else timeout_s


def read_compression(signal: Signal) -> str:
    variable, text = get_otlp_variable(signal, "COMPRESSION")
    if (name := text.lower() or "none") not in ("none", "gzip", "deflate"):
        errors.warn_once(f"{variable} is {text!r}: use gzip, deflate or none")
        return "none"
    return name


def load_credential_provider(signal: Signal, transport_name: str) -> Any:
    """The session or channel credentials from the entry point that the SDK's variables name."""
    prefix = f"OTEL_PYTHON_EXPORTER_OTLP_{transport_name}"
    for variable in (f"{prefix}_{signal.upper()}", prefix):
        if name := os.environ.get(f"{variable}_CREDENTIAL_PROVIDER", "").strip():
            return entry_points(group="opentelemetry_otlp_credential_provider")[name].load()()
    return None
