"""5,000 requests a second of 256 tokens from 8 threads, with 5% of traces and with scrapes."""

import argparse
import os
import resource
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import collector, create_request_function, finish, report, report_drops

import otel_llmstats as llmstats

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.utils.processes import find_free_port
from tests.utils.prometheus import scrape

RATE, THREAD_COUNT, TOKEN_COUNT = 5000, 8, 256


def get_peak_mb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # Linux counts kilobytes


def main(seconds):
    os.environ.update(
        OTEL_TRACES_SAMPLER="parentbased_traceidratio",
        OTEL_TRACES_SAMPLER_ARG="0.05",
        OTEL_LLMSTATS_EXPORT="otlp,prometheus",
        OTEL_EXPORTER_PROMETHEUS_HOST="127.0.0.1",
        OTEL_EXPORTER_PROMETHEUS_PORT=str(port := find_free_port()),
    )
    request, completed = create_request_function(), [0] * THREAD_COUNT

    def serve(thread_index):
        for index in range(seconds * RATE // THREAD_COUNT):
            if (early_s := started + index * THREAD_COUNT / RATE - time.perf_counter()) > 0:
                time.sleep(early_s)
            request(TOKEN_COUNT)
            completed[thread_index] += 1

    scrape(port)
    started, cpu_started, stale_count, peaks_mb = time.perf_counter(), time.process_time(), 0, []
    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        futures = [pool.submit(serve, index) for index in range(THREAD_COUNT)]
        while time.perf_counter() < started + seconds - 3:
            time.sleep(2)
            expected_minimum = sum(completed)
            stale_count += scrape(port).total() < expected_minimum
            peaks_mb.append(get_peak_mb())
        for future in futures:
            future.result()
    rate = sum(completed) / (time.perf_counter() - started)
    assert llmstats.flush()
    report("requests a second", f"{rate:,.0f}", rate > RATE * 0.995, f"{RATE:,}")
    report(
        "share of one core, callers included",
        f"{(time.process_time() - cpu_started) / seconds:.0%}",
    )
    exposition = scrape(port)
    counts = exposition.total(), exposition.total("llmstats_inter_token_latency_seconds_count")
    expected = sum(completed), sum(completed) * (TOKEN_COUNT - 1)
    report(
        "requests; inter-token latencies",
        "{:,.0f}; {:,.0f}".format(*counts),
        counts == expected,
        "exact",
    )
    report("stale scrapes", f"{stale_count} of {len(peaks_mb)}", not stale_count, "none")
    growth_mb = get_peak_mb() - peaks_mb[len(peaks_mb) // 6]
    report(
        "growth in peak memory after the first sixth",
        f"{growth_mb:.1f} MB",
        growth_mb < 5,
        "under 5 MB",
    )
    report_drops()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=60)
    with collector():
        main(**vars(parser.parse_args()))
    finish()
