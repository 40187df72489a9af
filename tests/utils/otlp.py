"""An OTLP receiver, over HTTP and gRPC, that records what it accepts and can be made to fail."""

import contextlib
import gzip
import http.server
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
    ExportMetricsServiceRequest,
)
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

_DECOMPRESSORS = {"gzip": gzip.decompress, "deflate": zlib.decompress, None: bytes}


def attributes(message):
    def convert(value):
        found = getattr(value, value.WhichOneof("value"))
        return [convert(item) for item in found.values] if hasattr(found, "values") else found

    return {pair.key: convert(pair.value) for pair in message.attributes}


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        collector = self.server.collector
        body = self.rfile.read(int(self.headers["Content-Length"]))
        body = _DECOMPRESSORS[self.headers["Content-Encoding"]](body)
        collector.attempts += 1
        if (status := collector.status) == "hang":
            collector.closing.wait(60)
            return
        collector.closing.wait(collector.delay_s)
        if len(body) > collector.max_request_bytes:
            status = 413
        if status == 200:
            collector.received.append((self.path, self.headers, body))
        response = collector.responses.get(self.path, b"")
        self.send_response(status)
        for name, value in {**collector.response_headers, "Content-Length": len(response)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(response)

    def log_message(self, *_):
        pass


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *_):
        """A client may exit in the middle of a request."""


class Recording(contextlib.AbstractContextManager):
    def __init__(self):
        self.attempts = 0
        self.received = []  # the path, headers and body of each accepted request
        self.closing = threading.Event()

    def parse_messages(self, path, message_class):
        return [message_class.FromString(body) for at, _, body in list(self.received) if at == path]

    def spans(self, first_word=None):
        """Pairs of a span's resource attributes and the span."""
        return [
            (resource, span)
            for message in self.parse_messages("/v1/traces", ExportTraceServiceRequest)
            for group in message.resource_spans
            for resource in [attributes(group.resource)]
            for scope in group.scope_spans
            for span in scope.spans
            if first_word in (None, span.name.partition(" ")[0])
        ]

    def exports(self, name):
        """Each export of a metric, as its resource attributes and its data."""
        return [
            (attributes(group.resource), getattr(metric, metric.WhichOneof("data")))
            for message in self.parse_messages("/v1/metrics", ExportMetricsServiceRequest)
            for group in message.resource_metrics
            for scope in group.scope_metrics
            for metric in scope.metrics
            if metric.name == name
        ]

    def points(self, name, where=None):
        """The latest point of each cumulative series, and every point of a delta series."""
        latest = {}
        for resource, data in self.exports(name):
            is_delta = getattr(data, "aggregation_temporality", None) == 1
            for point in data.data_points:
                labels = attributes(point)
                if (where or {}).items() <= labels.items():
                    interval = is_delta and point.time_unix_nano
                    instance = resource.get("service.instance.id")
                    latest[instance, frozenset(labels.items()), interval] = point
        return list(latest.values())

    def count(self, name="gen_ai.server.request.duration", where=None):
        return sum(point.count for point in self.points(name, where))

    def count_dropped(self, reason):
        return sum(
            it.as_int for it in self.points("llmstats.dropped", {"llmstats.drop.reason": reason})
        )


class Collector(Recording):
    def __init__(self, tls=None):
        super().__init__()
        self.status = 200  # or "hang"
        self.delay_s = 0
        self.max_request_bytes = float("inf")
        self.response_headers = {}
        self.responses = {}  # bodies, by path
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.collector = self
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._server.server_port}"
        self.env = {"OTEL_EXPORTER_OTLP_ENDPOINT": self.url}
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.closing.set()
        self._server.shutdown()
        self._server.server_close()


class GrpcCollector(Recording):
    """It has gRPC's default limit of 4 MiB for a message, unless `max_request_bytes` is given."""

    def __init__(self, credentials=None, max_request_bytes=4 * 2**20):
        import grpc

        super().__init__()
        self.on_request = lambda context: None  # may abort the call, or block

        class Handler(grpc.GenericRpcHandler):
            def service(_, call):  # noqa: N805
                path = "/v1/traces" if "Trace" in call.method else "/v1/metrics"
                return grpc.unary_unary_rpc_method_handler(lambda *args: self._receive(path, *args))

        options = [("grpc.max_receive_message_length", max_request_bytes)]
        self._server = grpc.server(ThreadPoolExecutor(8), [Handler()], options=options)
        if credentials:
            self.port = self._server.add_secure_port("127.0.0.1:0", credentials)
        else:
            self.port = self._server.add_insecure_port("127.0.0.1:0")
        self.url = f"{'https' if credentials else 'http'}://127.0.0.1:{self.port}"
        self.env = {"OTEL_EXPORTER_OTLP_ENDPOINT": self.url, "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}
        self._server.start()

    def _receive(self, path, body, context):
        self.attempts += 1
        self.on_request(context)
        self.received.append((path, dict(context.invocation_metadata()), body))
        return b""

    def __exit__(self, *_):
        self.closing.set()
        self._server.stop(0).wait()
