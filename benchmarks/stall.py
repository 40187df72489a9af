"""How much a scrape or an export lengthens a decode step, and a burst of requests an event loop."""

import asyncio
import gc
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import direct_sdk
import torch
from harness import collector, create_request_function, finish, generate_traffic, report
from opentelemetry import metrics, trace
from opentelemetry.context import Context

import otel_llmstats as llmstats
from otel_llmstats.integrations.scheduled import ScheduledRequest
from otel_llmstats.records import Labels

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.utils.processes import find_free_port

ROUNDS, MODEL_COUNT, LIMIT_MS = 7, 30, 10  # the machine alone adds 4 ms to some rounds
WEIGHTS = torch.randn(96, 96) / 10
SCRAPER = """
import sys, urllib.request
for line in sys.stdin:
    headers = {"Accept": "application/openmetrics-text", "Accept-Encoding": "gzip"}
    urllib.request.urlopen(urllib.request.Request(sys.argv[1], headers=headers)).read()
    print(flush=True)
"""


def run_step_ms(operator_count):
    """Small operators, each of which releases the GIL, as a model's do."""
    started = time.perf_counter()
    for _ in range(operator_count):
        torch.tanh(WEIGHTS @ WEIGHTS)
    return (time.perf_counter() - started) * 1e3


def measure_decode_stall(name, prepare, limit_ms=LIMIT_MS):
    """The longest step in the 1.5 s after `prepare`, less the median step."""
    results = []
    for operator_count in (40, 400):
        stalls_ms = []
        for _ in range(ROUNDS):
            prepare()
            deadline, steps_ms = time.perf_counter() + 1.5, []
            while time.perf_counter() < deadline:
                steps_ms.append(run_step_ms(operator_count))
            stalls_ms.append(max(steps_ms) - statistics.median(steps_ms))
        results.append((statistics.median(stalls_ms), statistics.median(steps_ms)))
    report(
        name,
        ", ".join(f"+{stall:.1f} ms on a step of {step:.0f}" for stall, step in results),
        limit_ms and all(stall < limit_ms for stall, _ in results),
        f"under {limit_ms} ms",
    )


def measure_scrapes():
    port = find_free_port()
    os.environ |= {
        "OTEL_EXPORTER_PROMETHEUS_HOST": "127.0.0.1",
        "OTEL_EXPORTER_PROMETHEUS_PORT": str(port),
    }
    llmstats.configure(export="prometheus")
    command = [sys.executable, "-c", SCRAPER, f"http://127.0.0.1:{port}/metrics"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as scraper:

        def request_scrape():
            generate_traffic(MODEL_COUNT)
            scraper.stdin.write(b"\n")

        measure_decode_stall(f"a scrape of {MODEL_COUNT} models", request_scrape)
        scraper.stdin.close()
        assert len(scraper.stdout.readlines()) == 2 * ROUNDS


def measure_exports():
    os.environ |= {"OTEL_METRIC_EXPORT_INTERVAL": "1000", "OTEL_BSP_SCHEDULE_DELAY": "1000"}
    llmstats.configure(export="otlp")
    request = create_request_function()

    def generate():
        generate_traffic(MODEL_COUNT)
        for _ in range(1000):
            request(256)

    measure_decode_stall(f"OTLP exports of {MODEL_COUNT} models and 1,000 requests", generate)
    del os.environ["OTEL_METRIC_EXPORT_INTERVAL"], os.environ["OTEL_BSP_SCHEDULE_DELAY"]


async def end_burst_ms():
    """The longest time for which the loop runs nothing else, while and after 256 requests end."""
    requests = [ScheduledRequest(Labels("chat", "vllm", "model")) for _ in range(256)]
    for request in requests:
        request.start(Context())
        request.input_tokens, request.scheduled_ns = 37, request.started_ns
        request.add_sequence()
    steps_ns = [time.perf_counter_ns() + step * 1000 for step in range(64)]
    for request in requests:
        for step_ns in steps_ns:
            request.deliver(0, 1, step_ns)
    await asyncio.sleep(0.02)
    started = time.perf_counter()
    for request in requests:
        request.finish(0, "length")
    blocked_s = [time.perf_counter() - started]
    while time.perf_counter() < started + 0.5:
        before = time.perf_counter()
        await asyncio.sleep(0)
        blocked_s.append(time.perf_counter() - before)
    assert llmstats.flush()
    return blocked_s[0] * 1e3, max(blocked_s[1:]) * 1e3


def measure_burst(name):
    rounds = [asyncio.run(end_burst_ms()) for _ in range(ROUNDS + 1)][1:]
    during_ms, after_ms = map(statistics.median, zip(*rounds, strict=True))
    report(
        f"256 requests end in one step, {name}",
        f"{during_ms:.1f} ms in that step, at most {after_ms:.1f} ms at a time after it",
        max(during_ms, after_ms) < LIMIT_MS,
        f"under {LIMIT_MS} ms",
    )


def main():
    torch.set_num_threads(1)
    gc.freeze()  # a full collection of torch's objects is the application's own stall
    measure_decode_stall("nothing: the machine's own noise", lambda: None, limit_ms=None)
    measure_scrapes()
    measure_exports()
    for export in ("prometheus", "otlp"):
        llmstats.configure(export=export)
        measure_burst(f"to {export}")
    tracer_provider, meter_provider = direct_sdk.create_providers()
    trace.set_tracer_provider(tracer_provider)
    metrics.set_meter_provider(meter_provider)
    llmstats.configure()
    measure_burst("the application's providers")


if __name__ == "__main__":
    with collector():
        main()
    finish()
