"""The HTTP server of the Prometheus exporter. prometheus_client's cannot serve a ready body."""

import _socket
import contextlib
import http.server
import os
import socket
import socketserver
import zlib
from collections.abc import Callable
from typing import override

from otel_llmstats.exporters.prometheus.exposition import Format, choose_format
from otel_llmstats.utils import errors, threads

type Render = Callable[[Format], list[bytes]]


class _Handler(http.server.BaseHTTPRequestHandler):
    server: "MetricsServer"
    timeout = 60

    def do_GET(self) -> None:
        output_format = choose_format(self.headers["Accept"])
        if (parts := errors.call_safely(self.server.render, output_format)) is None:
            self.send_error(500)
            return
        body = b"".join(parts)
        self.send_response(200)
        if "gzip" in self.headers.get("Accept-Encoding", ""):
            body = zlib.compress(body, level=1, wbits=31)  # the gzip container; releases the GIL
            self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Type", output_format.content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    @override
    def log_message(self, format: str, *args: object) -> None:
        pass


class MetricsServer(socketserver.ThreadingTCPServer):
    """Unlike `http.server.HTTPServer`, it looks up no host name when it binds."""

    daemon_threads = True
    allow_reuse_address = os.name != "nt"  # there, the option would share a port that is in use

    def __init__(self, host: str, port: int, render: Render) -> None:
        # Not from `socket`: gevent replaces that function with one that starts a thread.
        self.address_family, *_ = _socket.getaddrinfo(host, port, 0, socket.SOCK_STREAM)[0]
        super().__init__((host, port), _Handler)
        self.render = render
        self._is_stopped = False
        threads.start_thread(self._serve)

    def stop(self) -> None:
        self._is_stopped = True
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)  # wakes the serving thread
        self.socket.close()

    @override
    def handle_error(self, request: object, client_address: object) -> None:
        """A scraper that disconnects must not print a traceback in the application's stderr."""

    def _serve(self) -> None:
        with contextlib.suppress(OSError, ValueError):  # raised once the socket is closed
            while not self._is_stopped:
                self.handle_request()
