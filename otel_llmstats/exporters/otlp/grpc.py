"""OTLP over gRPC."""

import os
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import grpc
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status

from otel_llmstats.config import Collector, Signal
from otel_llmstats.exporters.base import Retry
from otel_llmstats.exporters.otlp import transport
from otel_llmstats.exporters.otlp.transport import Rejection

_METHODS = {
    "traces": "/opentelemetry.proto.collector.trace.v1.TraceService/Export",
    "metrics": "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export",
}
# RESOURCE_EXHAUSTED is retryable only with a RetryInfo.
_RETRYABLE_CODES = "CANCELLED,DEADLINE_EXCEEDED,ABORTED,OUT_OF_RANGE,UNAVAILABLE,DATA_LOSS"
_COMPRESSIONS = {"gzip": grpc.Compression.Gzip, "deflate": grpc.Compression.Deflate}
_CHANNEL_OPTIONS = (
    ("grpc.primary_user_agent", transport.USER_AGENT),
    ("grpc.use_local_subchannel_pool", 1),  # so that a new channel has no reconnect backoff
)


class GrpcTransport:
    def __init__(self, signal: Signal, collector: Collector) -> None:
        url = urlsplit(collector.endpoint)
        self._target = url.netloc.rpartition("@")[2] or collector.endpoint
        self._method = _METHODS[signal]
        self._metadata = tuple(transport.read_headers(signal).items())
        self._timeout_s = transport.read_timeout_s(signal)
        self._compression = _COMPRESSIONS.get(transport.read_compression(signal))
        insecure = transport.get_setting(signal, "INSECURE").lower()
        is_insecure = insecure == "true" if insecure else url.scheme == "http"
        is_tls = url.scheme in ("https", "grpcs", "tls") or not is_insecure
        self._credentials = _load_credentials(signal) if is_tls else None
        codes = os.environ.get("OTEL_PYTHON_EXPORTER_OTLP_GRPC_RETRYABLE_ERROR_CODES")
        self._retryable_codes = (codes or _RETRYABLE_CODES).upper().replace(" ", "").split(",")
        self._channel: Any = None

    def send(self, request: bytes) -> bytes | Retry | Rejection:
        self._channel = self._channel or self._open_channel()
        export = self._channel.unary_unary(self._method)
        try:
            return bytes(export(request, timeout=self._timeout_s, metadata=self._metadata))
        except grpc.RpcError as error:
            return self._classify_error(error)
        except ValueError:  # its message quotes the header
            return Rejection("a header is not valid gRPC metadata")

    def close(self) -> None:
        channel, self._channel = self._channel, None
        if channel is not None:
            channel.close()

    def _open_channel(self) -> Any:
        if self._credentials is None:
            return grpc.insecure_channel(self._target, _CHANNEL_OPTIONS, self._compression)
        return grpc.secure_channel(
            self._target, self._credentials, _CHANNEL_OPTIONS, self._compression
        )

    def _classify_error(self, error: Any) -> Retry | Rejection:
        code, retry_after_s = error.code().name, _get_retry_after_s(error)
        if code == "UNAVAILABLE" and retry_after_s is None:
            self.close()
            return Retry(code, is_unreachable=True)
        is_exhausted = code == "RESOURCE_EXHAUSTED"
        if code in self._retryable_codes or (is_exhausted and retry_after_s is not None):
            return Retry(code, retry_after_s)
        return Rejection(code, is_too_large=is_exhausted)


def _load_credentials(signal: Signal) -> Any:
    paths = (
        transport.get_setting(signal, suffix)
        for suffix in ("CERTIFICATE", "CLIENT_KEY", "CLIENT_CERTIFICATE")
    )
    return transport.load_credential_provider(signal, "GRPC") or grpc.ssl_channel_credentials(
        *(Path(path).read_bytes() if path else None for path in paths)
    )


def _get_retry_after_s(error: Any) -> float | None:
    """Servers send a `RetryInfo` in the status details, or in a trailer of its own."""
    trailers, info = dict(error.trailing_metadata() or ()), RetryInfo()
    if serialized := trailers.get("google.rpc.retryinfo-bin"):
        info.ParseFromString(serialized)
    else:
        details = Status.FromString(trailers.get("grpc-status-details-bin", b"")).details
        if not any(detail.Unpack(info) for detail in details):
            return None
    return float(info.retry_delay.ToTimedelta().total_seconds())
