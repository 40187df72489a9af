"""OTLP over HTTP, with binary protobuf bodies."""

import contextlib
import gzip
import importlib
import sys
import time
import zlib
from collections.abc import Callable
from email.utils import parsedate_to_datetime

import requests

from otel_llmstats.config import Collector, Signal
from otel_llmstats.exporters.base import Retry
from otel_llmstats.exporters.otlp import transport
from otel_llmstats.exporters.otlp.transport import Rejection

_RETRYABLE_STATUSES = frozenset({429, 502, 503, 504})
_COMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    "gzip": lambda body: gzip.compress(body, compresslevel=1),
    "deflate": lambda body: zlib.compress(body, level=1),
}


class HttpTransport:
    def __init__(self, signal: Signal, collector: Collector) -> None:
        self._url = collector.endpoint
        self._session = transport.load_credential_provider(signal, "HTTP") or _create_session(
            self._url
        )
        self._timeout_s = transport.read_timeout_s(signal)
        self._headers = {
            "content-type": "application/x-protobuf",
            "user-agent": transport.USER_AGENT,
            **transport.read_headers(signal),
        }
        compression = transport.read_compression(signal)
        self._compress = _COMPRESSORS.get(compression)
        if self._compress:
            self._headers["content-encoding"] = compression
        self._verify = transport.get_setting(signal, "CERTIFICATE") or None
        certificate = transport.get_setting(signal, "CLIENT_CERTIFICATE")
        key = transport.get_setting(signal, "CLIENT_KEY")
        self._client_certificate = (
            (certificate, key) if certificate and key else certificate or None
        )

    def send(self, request: bytes) -> bytes | Retry | Rejection:
        _disable_gevent_resolver_threads()
        body = self._compress(request) if self._compress else request
        try:
            try:
                response = self._post(body)
            except requests.ConnectionError as error:
                if isinstance(error, requests.Timeout):
                    raise
                response = self._post(body)  # the receiver may have closed an idle connection
        except requests.Timeout:
            return Retry(f"no answer in {self._timeout_s:g} s")
        except (requests.ConnectionError, requests.exceptions.ChunkedEncodingError) as error:
            return Retry(_get_root_cause(error), is_unreachable=True)
        except (OSError, ValueError) as error:  # its message may quote the URL or a header
            return Rejection(type(error).__name__)

        status = response.status_code
        if response.request.method != "POST":  # requests drops the body after 301, 302 and 303
            return Rejection(f"status {response.history[0].status_code}")
        if 200 <= status < 300:
            return bytes(response.content)
        if status in _RETRYABLE_STATUSES:
            return Retry(
                f"status {status}", _parse_retry_after(response.headers.get("retry-after"))
            )
        return Rejection(f"status {status}", is_too_large=status == 413)

    def close(self) -> None:
        self._session.close()

    def _post(self, body: bytes) -> requests.Response:
        return self._session.post(
            self._url,
            data=body,
            headers=self._headers,
            timeout=self._timeout_s,
            verify=self._verify,
            cert=self._client_certificate,
        )


def _create_session(url: str) -> requests.Session:
    """Reads the proxy and CA variables and `.netrc` once, which is a third of a request's cost."""
    session = requests.Session()
    settings = session.merge_environment_settings(url, {}, None, None, None)
    session.proxies, session.verify = settings["proxies"], settings["verify"]
    session.auth, session.trust_env = requests.utils.get_netrc_auth(url), False
    return session


def _disable_gevent_resolver_threads() -> None:
    """gevent resolves host names in a thread pool, which Python 3.12 cannot start at exit.

    Each native thread has its own hub, so this changes the resolver of the exporting thread alone.
    """
    if (monkey := sys.modules.get("gevent.monkey")) and monkey.is_module_patched("socket"):
        blocking = importlib.import_module("gevent.resolver.blocking")
        sys.modules["gevent"].get_hub().resolver = blocking.Resolver()


def _get_root_cause(error: BaseException) -> str:
    """The innermost error's `strerror` or type. The outer messages quote the URL."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    return getattr(error, "strerror", None) or type(error).__name__


def _parse_retry_after(value: str | None) -> float | None:
    """The header holds either seconds or an HTTP date."""
    if value and value.strip().isdecimal():
        return float(value)
    with contextlib.suppress(ValueError):
        return max(0, parsedate_to_datetime(value or "").timestamp() - time.time())
    return None
