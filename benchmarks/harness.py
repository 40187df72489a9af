"""What the benchmarks share: a collector that discards, and a way to report against targets."""

import contextlib
import http.server
import multiprocessing
import os
import platform
import threading

import otel_llmstats
from otel_llmstats.utils import errors

missed = []


class _Discard(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *args):
        pass


def _serve(pipe):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Discard)
    pipe.send(server.server_port)
    server.serve_forever()


@contextlib.contextmanager
def collector():
    """Points the OTLP exporters at another process, so that receiving is not counted."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=_serve, args=(theirs,))
    process.start()
    os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://127.0.0.1:{ours.recv()}"
    print(f"Python {platform.python_version()}, {os.cpu_count()} cores, {platform.machine()}")
    try:
        yield
    finally:
        otel_llmstats.configure(export="none")  # the last export, while someone still listens
        process.kill()


def create_request_function(name="model"):
    """A function that makes one request, of so many tokens, through the manual API."""
    model = otel_llmstats.Model(name)

    def request(tokens):
        with model.request(input_tokens=37) as running:
            for _ in range(tokens):
                running.token()

    return request


def generate_traffic(model_count):
    """Gives each model a load and 20 requests of varied lengths, with every phase."""
    for index in range(model_count):
        model = otel_llmstats.Model(f"model {index}")
        with model.load():
            pass
        for length in range(2, 62, 3):
            with model.request(input_tokens=length**2, cached_tokens=1) as request:
                for name in ("queue", "tokenize"):
                    with request.phase(name):
                        pass
                for _ in range(length):
                    request.token()
                request.finish_reason = "stop"


def run_on_threads(count, work):
    team = [threading.Thread(target=work) for _ in range(count)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, team))


def report(what, figure, met=None, target=""):
    verdict = "" if met is None else f"  [{'met' if met else 'MISSED'}: {target}]"
    print(f"{what:<58} {figure}{verdict}", flush=True)
    if met is False:
        missed.append(what)


def report_drops():
    drop_counts = errors.get_drop_counts()
    report("dropped", drop_counts or "nothing", not drop_counts, "nothing")


def finish():
    raise SystemExit(f"missed: {'; '.join(missed)}" if missed else 0)
