"""Our OTLP transports: the standard variables, the specification's retry rules, and the queue."""

import email.utils
import importlib
import ssl
import time

import grpc
import pytest
import trustme
from google.protobuf.any_pb2 import Any
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.sdk.trace import TracerProvider

from otel_llmstats import config
from otel_llmstats.exporters import queue
from otel_llmstats.exporters.base import Retry
from otel_llmstats.exporters.otlp.grpc import GrpcTransport
from otel_llmstats.exporters.otlp.http import HttpTransport
from otel_llmstats.exporters.otlp.transport import Rejection
from tests.utils import otlp
from tests.utils.processes import find_free_port

IGNORED_HEADERS = {"user-agent", "content-length", "accept", "accept-encoding", "connection"}


def create_transport():
    collector = config.read_settings("otlp").checked().collectors["traces"]
    return (GrpcTransport if collector.protocol == "grpc" else HttpTransport)("traces", collector)


def set_variables(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(
            name if name.startswith("OTEL") else f"OTEL_EXPORTER_OTLP_{name}", str(value)
        )


def assert_same_request_as_the_sdk(collector, protocol):
    """Both must be accepted, at the same path and with the same headers."""
    module = importlib.import_module(f"opentelemetry.exporter.otlp.proto.{protocol}.trace_exporter")
    (span := TracerProvider().get_tracer("test").start_span("span")).end()
    (exporter := module.OTLPSpanExporter()).export([span])
    exporter.shutdown()
    [(_, _, body)] = collector.received
    assert (transport := create_transport()).send(body) == b""
    transport.close()
    expected, actual = (
        (path, {k.lower(): v for k, v in headers.items() if k.lower() not in IGNORED_HEADERS}, body)
        for path, headers, body in collector.received
    )
    assert actual == expected


COMMON_VARIABLES = [
    {},
    {"HEADERS": "Api-Key=k%3D1, other = two words"},
    {"HEADERS": "a=general", "TRACES_HEADERS": "b=specific", "METRICS_HEADERS": "c=metrics"},
    {"COMPRESSION": "gzip"},
    {"TRACES_COMPRESSION": "gzip", "TIMEOUT": "3"},
    {"ENDPOINT": "http://127.0.0.1:1", "TRACES_ENDPOINT": "{url}"},
]


@pytest.mark.parametrize(
    "variables",
    [
        *COMMON_VARIABLES,
        {"ENDPOINT": "{url}/prefix/"},
        {"TRACES_ENDPOINT": "{url}/exact?key=1"},
        {"COMPRESSION": "deflate"},
        {"COMPRESSION": "gzip", "TRACES_COMPRESSION": "none"},
    ],
    ids=str,
)
def test_http_reads_each_variable_as_the_sdk_does(monkeypatch, collector, variables):
    set_variables(monkeypatch, collector.env)
    set_variables(
        monkeypatch, {name: it.format(url=collector.url) for name, it in variables.items()}
    )
    assert_same_request_as_the_sdk(collector, "http")


@pytest.mark.parametrize(
    "variables",
    [
        *COMMON_VARIABLES,
        {"ENDPOINT": "127.0.0.1:{port}", "INSECURE": "true"},
        {"ENDPOINT": "127.0.0.1:{port}", "INSECURE": "false", "TRACES_INSECURE": "TRUE"},
    ],
    ids=str,
)
def test_grpc_reads_each_variable_as_the_sdk_does(monkeypatch, variables):
    with otlp.GrpcCollector() as collector:
        set_variables(monkeypatch, collector.env)
        values = {"url": collector.url, "port": collector.port}
        set_variables(monkeypatch, {name: it.format(**values) for name, it in variables.items()})
        assert_same_request_as_the_sdk(collector, "grpc")


@pytest.mark.parametrize("prefix", ["", "TRACES_"])
@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_mutual_tls_is_set_up_as_the_sdk_does(monkeypatch, tmp_path, protocol, prefix):
    authority = trustme.CA()
    server, client = authority.issue_cert("127.0.0.1"), authority.issue_cert("client")
    blobs = {
        "CERTIFICATE": authority.cert_pem,
        "CLIENT_KEY": client.private_key_pem,
        "CLIENT_CERTIFICATE": client.cert_chain_pems[0],
    }
    if protocol == "http":
        server.configure_cert(tls := ssl.create_default_context(ssl.Purpose.CLIENT_AUTH))
        authority.configure_trust(tls)
        tls.verify_mode = ssl.CERT_REQUIRED
        collector = otlp.Collector(tls)
    else:
        pairs = [(server.private_key_pem.bytes(), server.cert_chain_pems[0].bytes())]
        collector = otlp.GrpcCollector(
            grpc.ssl_server_credentials(pairs, authority.cert_pem.bytes(), True)
        )
    with collector:
        set_variables(monkeypatch, collector.env)
        for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):  # they override the SDK's setting
            monkeypatch.delenv(name, raising=False)
        assert create_transport().send(b"").is_unreachable  # an unknown authority is not trusted
        for name, blob in blobs.items():
            blob.write_to_path(tmp_path / name)
            set_variables(monkeypatch, {prefix + name: tmp_path / name})
        assert_same_request_as_the_sdk(collector, protocol)


def create_session():
    import requests

    (session := requests.Session()).headers["authorization"] = "from the provider"
    return session


def test_a_credential_provider_is_used(monkeypatch, tmp_path, collector):
    (metadata := tmp_path / "provider-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: provider\nVersion: 1\n")
    entry_point = f"[opentelemetry_otlp_credential_provider]\nmine = {__name__}:create_session\n"
    (metadata / "entry_points.txt").write_text(entry_point)
    monkeypatch.syspath_prepend(tmp_path)
    set_variables(
        monkeypatch, {**collector.env, "OTEL_PYTHON_EXPORTER_OTLP_HTTP_CREDENTIAL_PROVIDER": "mine"}
    )
    assert create_transport().send(b"") == b""
    assert collector.received[0][1]["authorization"] == "from the provider"


@pytest.mark.parametrize(
    ("status", "headers", "expected"),
    [
        *((status, {}, Retry(f"status {status}")) for status in (429, 502, 503, 504)),
        *((status, {}, Rejection(f"status {status}")) for status in (400, 401, 404, 408, 500)),
        (413, {}, Rejection("status 413", is_too_large=True)),
        (429, {"Retry-After": "15"}, Retry("status 429", 15)),
        (503, {"Retry-After": "soon"}, Retry("status 503")),
        (503, {"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"}, Retry("status 503", 0)),
        (302, {"Location": "/login"}, Rejection("status 302")),
    ],
)
def test_http_statuses(monkeypatch, collector, status, headers, expected):
    set_variables(monkeypatch, collector.env)
    collector.status, collector.response_headers = status, headers
    assert create_transport().send(b"") == expected


def test_http_retry_after_as_a_date_a_timeout_and_a_refusal(monkeypatch, collector):
    set_variables(monkeypatch, {**collector.env, "TIMEOUT": "0.2"})
    collector.status = 503
    collector.response_headers = {
        "Retry-After": email.utils.formatdate(time.time() + 60, usegmt=True)
    }
    assert 50 < create_transport().send(b"").retry_after_s <= 60
    collector.status = "hang"
    assert create_transport().send(b"") == Retry("no answer in 0.2 s")
    set_variables(
        monkeypatch, {"ENDPOINT": f"http://me:secret@127.0.0.1:{find_free_port()}/secret"}
    )
    assert create_transport().send(b"") == Retry("Connection refused", is_unreachable=True)


@pytest.mark.parametrize("has_retry_info", [False, True])
def test_grpc_statuses(monkeypatch, has_retry_info):
    (detail := Any()).Pack(RetryInfo(retry_delay={"seconds": 15}))
    trailers = [("grpc-status-details-bin", Status(details=[detail]).SerializeToString())]
    retryable = {
        "CANCELLED",
        "DEADLINE_EXCEEDED",
        "ABORTED",
        "OUT_OF_RANGE",
        "UNAVAILABLE",
        "DATA_LOSS",
    }
    if has_retry_info:
        retryable.add("RESOURCE_EXHAUSTED")
    with otlp.GrpcCollector() as collector:
        set_variables(monkeypatch, collector.env)
        for code in set(grpc.StatusCode) - {grpc.StatusCode.OK}:

            def abort(context, code=code):
                context.set_trailing_metadata(trailers if has_retry_info else [])
                context.abort(code, "secret")

            collector.on_request = abort
            result = create_transport().send(b"")
            if code.name in retryable:
                assert (type(result), *result[:2]) == (
                    Retry,
                    code.name,
                    15 if has_retry_info else None,
                )
            else:
                assert result == Rejection(
                    code.name, is_too_large=code.name == "RESOURCE_EXHAUSTED"
                )


@given(st.lists(st.tuples(st.sampled_from(["put", "send", "retry"]), st.integers(1, 60))))
def test_the_queue_keeps_its_order_and_bound_and_accounts_for_every_entry(operations):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(queue, "MAX_QUEUE_BYTES", 100)
        export_queue, sent, put_count, dropped_count = queue.ExportQueue(), [], 0, 0
        for operation, size in operations:
            if operation == "put":
                dropped_count += export_queue.put((put_count := put_count + 1, size, 1))
                continue
            batch = export_queue.take(size)
            assert len(batch) <= 1 or queue.count_bytes(batch) <= size
            if operation == "retry":
                dropped_count += export_queue.put_back(batch)
            else:
                sent += batch
        assert queue.count_bytes(remaining := export_queue.take()) <= 100
    numbers = [number for number, _, _ in sent + remaining]
    assert numbers == sorted(set(numbers))
    assert len(numbers) + dropped_count == put_count
    assert not put_count or numbers[-1] == put_count  # only older entries are dropped
