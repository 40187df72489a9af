"""CPU time of one timed region, histogram included and without a span.

On a GPU it is set against FBGEMM's AsyncSeriesTimer or, without that package, against the same
method written out: two new events a region, polled at each start and stop.

Many threads and names are timed on the host's clock, against a histogram of the SDK's.
"""

import functools
import itertools
import statistics
import time
from collections import deque

import direct_sdk
import torch
from harness import collector, finish, report, report_drops, run_on_threads

import otel_llmstats as llmstats
from otel_llmstats import catalogue

REGIONS, ROUNDS = 4000, 15


class NewEventsTimer:
    def __init__(self, callback):
        self._callback, self._pairs = callback, deque()

    def _poll(self):
        while self._pairs and self._pairs[0][1].query():
            start, end = self._pairs.popleft()
            self._callback(None, start.elapsed_time(end))

    def start(self):
        self._start = torch.cuda.Event(enable_timing=True)
        self._start.record()
        self._poll()

    def stop(self, context):
        end = torch.cuda.Event(enable_timing=True)
        end.record()
        self._pairs.append((self._start, end))
        self._poll()


def baseline():
    try:
        from fbgemm_gpu.tbe.monitoring import AsyncSeriesTimer as Timer
    except ImportError:
        Timer = NewEventsTimer  # noqa: N806
    timer = Timer(lambda context, milliseconds: None)

    def run():
        for _ in range(REGIONS):
            timer.start()
            timer.stop(None)

    return Timer.__name__, run


def ours():
    timer = llmstats.gpu_timer("region", spans=False)
    for _ in range(REGIONS):
        with timer:
            pass
    assert llmstats.flush()


def cost_us(run):
    started = time.process_time()
    run()
    return (time.process_time() - started) / REGIONS * 1e6


def crowded(threads, names, regions=64_000):
    """Our cost and the SDK's, with each thread going round all the names, and one export."""
    metric, (_, metering) = catalogue.GPU_DURATION, direct_sdk.create_providers()
    histogram = metering.get_meter("direct SDK").create_histogram(
        metric.name, explicit_bucket_boundaries_advisory=metric.buckets
    )
    labels = [f"region {number}" for number in range(names)]
    timers = [llmstats.gpu_timer(name, device="cpu", spans=False) for name in labels]
    series = [{catalogue.TIMER_NAME: name, catalogue.DEVICE: "cpu"} for name in labels]

    def with_timers():
        for timer in itertools.islice(itertools.cycle(timers), regions // threads):
            with timer:
                pass

    def with_the_sdk():
        for attributes in itertools.islice(itertools.cycle(series), regions // threads):
            started = time.perf_counter()
            histogram.record(time.perf_counter() - started, attributes)

    def process_us(work, flush):
        started = time.process_time()
        run_on_threads(threads, work)
        assert flush()
        return (time.process_time() - started) / regions * 1e6

    ways = (
        (with_timers, functools.partial(llmstats.flush, 60)),
        (with_the_sdk, metering.force_flush),
    )
    rounds = [[process_us(*way) for way in ways] for _ in range(3)]
    our_us, their_us = map(statistics.median, zip(*rounds, strict=True))
    figure = f"{our_us:.1f} µs, {their_us / our_us:.1f}× less than direct SDK calls"
    report(f"threads: {threads}, names: {names:,}", figure)


def against_a_gpu_timer():
    torch.zeros(1, device="cuda")
    name, theirs = baseline()
    rounds = [(cost_us(theirs), cost_us(ours)) for _ in range(ROUNDS + 1)][1:]
    their_us, our_us = map(statistics.median, zip(*rounds, strict=True))
    report(f"{name} on {torch.cuda.get_device_name()}", f"{their_us:.1f} µs")
    ratio = our_us / their_us
    report("gpu_timer", f"{our_us:.1f} µs, {ratio:.2f} of that", ratio <= 1 / 3, "a third")


def main():
    if torch.cuda.is_available():
        against_a_gpu_timer()
    else:
        cost = statistics.median(cost_us(ours) for _ in range(ROUNDS))
        report("no GPU, so no ratio; a region on the host's clock", f"{cost:.2f} µs")
    for names in (1, 1000):
        llmstats.configure(export="otlp", device_pool=f"{names} names")  # to start afresh
        for threads in (1, 64):
            crowded(threads, names)
    report_drops()


if __name__ == "__main__":
    with collector():
        main()
    finish()
