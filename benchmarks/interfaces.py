"""The other interfaces, on small and large inputs, each against direct SDK calls."""

import contextlib
import functools
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import grpc
import torch
from direct_sdk import DirectSdk
from harness import collector, create_request_function, finish, report, report_drops, run_on_threads
from opentelemetry.exporter.otlp.proto.grpc.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from overhead import BARE, compare, cost_us, report_ratios

import otel_llmstats as llmstats
from otel_llmstats import catalogue


def median_cost(request, tokens, flush, count, threads=1):
    def run(count):
        def work():
            for _ in range(count // threads):
                request(tokens)

        if threads == 1:
            return work()
        run_on_threads(threads, work)

    return statistics.median([cost_us(run, flush, count)[1] for _ in range(6)][1:])


def side_by_side(what, sdk, tokens, count, threads=1):
    theirs = median_cost(sdk.request, tokens, sdk.flush, count, threads)
    ours = median_cost(
        create_request_function(), tokens, functools.partial(llmstats.flush, 60), count, threads
    )
    report(
        what, f"process {ours:,.0f} µs, {theirs / ours:.1f}× less than direct SDK calls over OTLP"
    )


def between_forward_passes(sdk):
    """A real operator between tokens leaves the caches cold; only our own calls are timed."""
    weights, spent = torch.randn(1200, 1200), {"nothing": [], "ours": [], "direct SDK": []}
    record_gap = sdk._record[catalogue.INTER_TOKEN_LATENCY.name]
    labels = dict.fromkeys(catalogue.REQUEST_LABELS, "x")
    with llmstats.Model("model").request() as request:
        calls = {
            "nothing": lambda: None,
            "ours": request.token,
            "direct SDK": lambda: record_gap(0.02, labels),
        }
        for _ in range(500):
            for name, call in calls.items():
                weights @ weights[:, :8]
                started = time.perf_counter_ns()
                call()
                spent[name].append(time.perf_counter_ns() - started)
    nothing, ours, theirs = (statistics.median(values) / 1e3 for values in spent.values())
    figure = f"{ours - nothing:.2f} µs, against {theirs - nothing:.1f} by direct SDK calls"
    report("a token between forward passes, caller", figure)


class _DiscardGrpc(grpc.GenericRpcHandler):
    def service(self, details):
        return grpc.unary_unary_rpc_method_handler(lambda body, context: b"")


def _serve_grpc(pipe):
    server = grpc.server(ThreadPoolExecutor(2), [_DiscardGrpc()])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    pipe.send(port)
    server.wait_for_termination()


def over_grpc():
    ours, theirs = multiprocessing.Pipe()
    context = multiprocessing.get_context("spawn")
    receiver = context.Process(target=_serve_grpc, args=(theirs,), daemon=True)
    receiver.start()
    variables = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{ours.recv()}",
        "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc",
    }
    exporters = {"OTLPSpanExporter": OTLPSpanExporter, "OTLPMetricExporter": OTLPMetricExporter}
    with mock.patch.dict(os.environ, variables), mock.patch.multiple("direct_sdk", **exporters):
        llmstats.configure(export="otlp")
        sdk = DirectSdk()
    for tokens, count in ((1, 300), (3000, 20)):
        side_by_side(f"{tokens:,} tokens, both over gRPC", sdk, tokens, count)
    llmstats.configure(export="none")  # the last export, while someone still listens
    receiver.kill()


def under_opentelemetry_instrument():
    """Without a distro, which would set up providers: overhead.py has that case."""
    command = [Path(sys.executable).with_name("opentelemetry-instrument"), sys.executable]

    def start_ms(disabled):
        variables = os.environ | {"OTEL_PYTHON_DISABLED_INSTRUMENTATIONS": disabled}
        started = time.perf_counter()
        subprocess.run([*command, "-c", "pass"], env=variables, check=True)
        return (time.perf_counter() - started) * 1e3

    rounds = [(start_ms("llmstats"), start_ms("")) for _ in range(7)]
    without, with_us = map(statistics.median, zip(*rounds, strict=True))
    figure = f"{with_us - without:+.0f} ms on its own {without:.0f}, {with_us / without:.2f}×"
    report("starting under opentelemetry-instrument", figure)
    subprocess.run([*command, __file__, "under opentelemetry-instrument"], check=True)


def main():
    torch.set_num_threads(1)
    os.environ["OTEL_LLMSTATS_PROMETHEUS_SERVER"] = "false"
    sdk = DirectSdk()
    for tokens, count in ((1, 500), (17, 500), (3000, 20), (100_000, 1)):
        side_by_side(f"{tokens:,} tokens", sdk, tokens, count)
    for threads in (8, 64):
        side_by_side(f"100 tokens from {threads} threads", sdk, 100, 320, threads)
    for tokens, count in ((17, 300), (100_000, 1)):  # overhead.py has 1, 256 and 4,096
        report_ratios(
            tokens, compare(tokens, count, ("direct SDK", "stream", "async stream", BARE))
        )
    between_forward_passes(sdk)
    under_opentelemetry_instrument()
    over_grpc()
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stderr(nowhere):
        for export in ("stderr", "prometheus", "stderr,otlp,prometheus"):
            llmstats.configure(export=export)
            side_by_side(f"100 tokens to {export}", sdk, 100, 200)
        llmstats.configure(export="none")
    report_drops()


if __name__ == "__main__":
    with collector():
        if where := " ".join(sys.argv[1:]):
            side_by_side(f"100 tokens {where}", DirectSdk(), 100, 200)
        else:
            main()
    finish()
