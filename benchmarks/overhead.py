"""CPU time of a request in a hot loop, export included, against direct SDK calls."""

import asyncio
import statistics
import time
from collections import defaultdict

import direct_sdk
import prometheus_client
from harness import collector, create_request_function, finish, report, report_drops
from opentelemetry import metrics, trace

import otel_llmstats as llmstats
from otel_llmstats import catalogue

ROUNDS = 7
BARE = "the asynchronous generator alone"  # the baseline has none, so its cost is taken off ours


def cost_us(run, flush, count):
    """The caller's thread's CPU time and the whole process's, for each of `count` requests."""
    thread, process = time.thread_time(), time.process_time()
    run(count)
    caller = time.thread_time() - thread
    flush()
    return caller / count * 1e6, (time.process_time() - process) / count * 1e6


def interfaces(tokens):
    model, ours, sdk = llmstats.Model("model"), create_request_function(), direct_sdk.DirectSdk()

    def plain_sdk(count):
        for _ in range(count):
            sdk.request(tokens)

    def request(count):
        for _ in range(count):
            ours(tokens)

    def stream(count):
        for _ in range(count):
            for _ in model.stream(range(tokens), input_tokens=37):
                pass

    async def engine():
        for token in range(tokens):
            yield token

    async def consume(count):
        for _ in range(count):
            async for _ in model.stream(engine(), input_tokens=37):
                pass

    async def bare(count):
        for _ in range(count):
            async for _ in engine():
                pass

    def flush():
        assert llmstats.flush(60)

    return {
        "direct SDK": (plain_sdk, sdk.flush),
        "request": (request, flush),
        "stream": (stream, flush),
        "async stream": (lambda count: asyncio.run(consume(count)), flush),
        BARE: (lambda count: asyncio.run(bare(count)), lambda: None),
    }


def compare(tokens, count, only=None):
    """Medians over interleaved rounds, after one that warms up."""
    ways = {name: way for name, way in interfaces(tokens).items() if not only or name in only}
    costs = defaultdict(list)
    for _ in range(ROUNDS + 1):
        for name, way in ways.items():
            costs[name].append(cost_us(*way, count))
    medians = {
        name: [statistics.median(column) for column in zip(*rounds[1:], strict=True)]
        for name, rounds in costs.items()
    }
    if bare := medians.pop(BARE, None):
        medians["async stream"] = [cost - bare[0] for cost in medians["async stream"]]
    return medians


def report_ratios(tokens, costs, target=None):
    """The target is for the process. The caller's share is reported beside it."""
    sdk_caller_us, sdk_process_us = costs.pop("direct SDK")
    report(
        f"{tokens} tokens, direct SDK", f"{sdk_process_us:,.0f} µs (caller {sdk_caller_us:,.0f})"
    )
    for name, (caller_us, process_us) in costs.items():
        ratio = sdk_process_us / process_us
        result = f"{process_us:,.1f} µs (caller {caller_us:,.1f}), {ratio:.1f}× less"
        report(f"{tokens} tokens, {name}", result, target and ratio >= target, f"{target}×")


def observe_us():
    buckets = catalogue.GAP_BUCKETS
    histogram = prometheus_client.Histogram("gap", "", ["model"], buckets=buckets, registry=None)
    observe = histogram.labels("model").observe

    def run(count):
        for _ in range(count):
            observe(0.00001)  # the first bucket, which is its cheapest

    return statistics.median(cost_us(run, lambda: None, 100_000)[1] for _ in range(ROUNDS))


def main():
    report_ratios(1, compare(1, 1000), target=5)
    report_ratios(256, compare(256, 300), target=20)
    theirs = observe_us()
    report("prometheus_client observe", f"{theirs:.2f} µs")
    for name, (_, process) in compare(
        4096, 100, ("request", "stream", "async stream", BARE)
    ).items():
        token = process / 4096
        figure = f"{token:.2f} µs, {token / theirs:.2f} of an observe"
        report(f"a token all in, {name} of 4,096", figure, token < theirs / 2, "under 0.5")

    print("With the application's own providers:")
    tracing, metering = direct_sdk.create_providers()
    trace.set_tracer_provider(tracing)
    metrics.set_meter_provider(metering)
    report_ratios(256, compare(256, 200, ("direct SDK", "request")), target=5)
    report_ratios(1, compare(1, 500, ("direct SDK", "request")))
    report_drops()


if __name__ == "__main__":
    with collector():
        main()
    finish()
