"""Telemetry is current under load, and complete after a slow collector or an outage."""

import random
import subprocess
import sys
import time

import pytest
import requests
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from tests.utils import otlp
from tests.utils.processes import find_free_port, wait_until
from tests.utils.prometheus import exporting_on, scrape

DELTA = {"OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE": "delta"}
FREQUENT = {"OTEL_METRIC_EXPORT_INTERVAL": 100, "OTEL_BSP_SCHEDULE_DELAY": 50}
# Evaluates each line of its input, and prints the result.
PROGRAM = """
import os, sys, time
import otel_llmstats as llmstats
from otel_llmstats import flush
model = llmstats.Model("m")

def generate(request_count, token_count=2):
    for _ in range(request_count):
        list(model.stream(range(token_count), input_tokens=2))

def generate_models(model_count):
    for index in range(model_count):
        list(llmstats.Model(f"model {index} {'x' * 200}").stream(range(2), input_tokens=2))

def fork(request_count, flush_timeout_s):
    if not (pid := os.fork()):
        generate(request_count)
        flush(flush_timeout_s)
        os._exit(0)
    return pid

for line in iter(sys.stdin.readline, ""):
    print(repr(eval(line)))
"""


class Driver:
    def __init__(self, programs, env):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.program = programs.start(
            sys.executable, programs.write_script(PROGRAM), env=env, **pipes
        )

    def evaluate(self, expression):
        print(expression, file=self.program.stdin, flush=True)
        assert (line := self.program.stdout.readline()), self.program.err
        return eval(line)

    def exit(self):
        """Returns the seconds that the exit took."""
        started = time.monotonic()
        self.program.stdin.close()
        self.program.wait_for_exit()
        return time.monotonic() - started


def test_every_scrape_is_current_even_while_the_collector_hangs(programs, collector):
    collector.status = "hang"
    env = {**collector.env, **exporting_on(port := find_free_port()), **FREQUENT}
    driver = Driver(programs, {**env, "OTEL_LLMSTATS_EXPORT": "otlp,prometheus"})
    for burst in range(1, 11):
        driver.evaluate("generate(900, 20)")
        assert scrape(port).total() == 900 * burst


def test_a_slow_collector_gets_everything_and_delays_exit_little(programs, collector):
    collector.delay_s = 0.3
    driver = Driver(programs, collector.env)
    for _ in range(9):
        driver.evaluate("generate(1000), time.sleep(0.1)")
    assert driver.exit() < 3
    assert (collector.count(), len(collector.spans())) == (9000, 27_000)


def test_a_backlog_at_exit_is_delivered_for_as_long_as_the_collector_accepts_it(
    programs, collector
):
    collector.delay_s = 0.1
    driver = Driver(programs, {**collector.env, "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": 128})
    driver.evaluate("generate(1000)")
    driver.exit()
    assert (len(collector.spans()), driver.program.err) == (3000, "")


@pytest.mark.parametrize("temporality", [{}, DELTA], ids=["cumulative", "delta"])
def test_an_outage_loses_nothing(programs, collector, temporality):
    collector.status = 503
    driver = Driver(programs, {**collector.env, **temporality, **FREQUENT})
    for _ in range(8):
        assert driver.evaluate("generate(200), flush(0.15)") == (None, False)
    collector.status = 200
    wait_until(
        lambda: len(collector.spans()) == 4800 and collector.count() == 1600
    )  # with no flush
    assert driver.evaluate("flush()")
    driver.exit()
    assert (len(collector.spans()), collector.count()) == (4800, 1600)
    assert collector.count_dropped("span_export") == collector.count_dropped("metric_export") == 0
    assert all("(status 503)" in line for line in driver.program.get_lines("warning"))


def test_retry_after_is_honoured_even_by_a_flush(programs, collector):
    collector.status, collector.response_headers = 429, {"Retry-After": 2}
    driver = Driver(programs, {**collector.env, **FREQUENT, "OTEL_METRICS_EXPORTER": "none"})
    started = time.monotonic()
    assert driver.evaluate("generate(10), flush(0.5)") == (None, False)
    collector.status = 200
    assert driver.evaluate("generate(10), flush(10)") == (None, True)
    assert time.monotonic() - started >= 2
    assert (collector.attempts, len(collector.spans())) == (2, 60)
    assert "(status 429)" in driver.program.get_lines("warning")[0]


def test_past_32_mb_the_oldest_spans_are_dropped_and_counted(programs, collector):
    collector.status = 503
    driver = Driver(programs, collector.env)
    driver.evaluate("generate(50_000), list(llmstats.Model('last').stream([1, 2]))")
    collector.status = 200
    assert not driver.evaluate("flush(60)")
    driver.exit()
    sizes = [len(body) for path, _, body in collector.received if path == "/v1/traces"]
    spans = collector.spans()
    assert 31_900_000 < sum(sizes) < 32_100_000
    assert len(spans) + collector.count_dropped("span_export") == 3 * collector.count() == 150_003
    assert spans[-1][1].name == "text_completion last"


def test_a_partial_success_is_counted_with_a_warning(programs, collector):
    response = ExportTraceServiceResponse(
        partial_success={"rejected_spans": 2, "error_message": "too old"}
    )
    collector.responses["/v1/traces"] = response.SerializeToString()
    driver = Driver(programs, collector.env)
    assert driver.evaluate("generate(1), flush()") == (None, False)
    driver.evaluate("generate(1)")
    driver.exit()
    assert collector.count_dropped("span_export") == 4
    [warning] = driver.program.get_lines("warning")
    assert warning.endswith("too old")


def test_a_rejected_request_is_not_retried_and_is_counted(programs, collector):
    collector.status = 400
    driver = Driver(programs, collector.env)
    assert driver.evaluate("generate(1), flush()") == (None, False)
    collector.status = 200
    driver.exit()
    assert (collector.spans(), collector.count_dropped("span_export"), collector.count()) == (
        [],
        3,
        1,
    )


@pytest.mark.parametrize("max_request_bytes", [4 * 2**20, 200_000])
@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_requests_are_split_under_the_receivers_limit(programs, protocol, max_request_bytes):
    is_grpc = protocol == "grpc"
    with otlp.GrpcCollector(None, max_request_bytes) if is_grpc else otlp.Collector() as collector:
        collector.max_request_bytes = max_request_bytes
        driver = Driver(programs, collector.env)
        assert driver.evaluate("generate_models(600), flush(60)") == (None, True)
        assert sum(len(body) for _, _, body in collector.received) > 4 * 2**20
        assert (collector.count(), len(collector.spans())) == (600, 1800)
        driver.exit()
    assert driver.program.err == ""


@pytest.mark.parametrize("seed", range(3))
def test_random_requests_forks_flushes_and_outages_deliver_or_count_everything_once(
    programs, collector, seed
):
    generator, request_count, children = random.Random(seed), 0, []
    env = {
        **collector.env,
        **FREQUENT,
        "OTEL_BSP_MAX_QUEUE_SIZE": 300,
        **(DELTA if seed % 2 else {}),
    }
    driver = Driver(programs, env)
    for _ in range(60):
        count = generator.randint(1, 60)
        match generator.choice(["requests", "requests", "fork", "flush", "outage", "recovery"]):
            case "requests":
                driver.evaluate(f"generate({count})")
                request_count += count
            case "fork":  # a child's flush outlasts any outage
                children.append(driver.evaluate(f"fork({2 * count}, 100)"))
                request_count += 2 * count
            case "flush":
                driver.evaluate("flush(0.05)")
            case "outage":
                collector.status = generator.choice([429, 503])
            case "recovery":
                collector.status = 200
    collector.status = 200
    assert driver.evaluate(f"[os.waitpid(pid, 0)[1] for pid in {children}]") == [0] * len(children)
    driver.exit()
    span_ids = [span.span_id for _, span in collector.spans()]
    assert len(set(span_ids)) == len(span_ids)
    assert len(span_ids) + collector.count_dropped("span_export") == 3 * request_count
    assert collector.count() == request_count


def test_openmetrics_carries_exemplars_of_exported_spans(programs, collector):
    env = {**collector.env, **exporting_on(port := find_free_port())}
    driver = Driver(programs, {**env, "OTEL_LLMSTATS_EXPORT": "otlp,prometheus"})
    assert driver.evaluate("generate(5), flush()") == (None, True)
    driver.evaluate("os.waitpid(fork(5, 10), 0)")
    accept = "application/openmetrics-text;version=1.0.0,text/plain;version=0.0.4;q=0.5"
    response = requests.get(f"http://127.0.0.1:{port}/metrics", headers={"Accept": accept})
    assert response.headers["Content-Type"].startswith("application/openmetrics-text")
    assert response.headers["Content-Encoding"] == "gzip"
    samples = [
        it for family in text_string_to_metric_families(response.text) for it in family.samples
    ]
    exemplars = [it.exemplar for it in samples if it.exemplar]
    exported = {
        (it.trace_id.hex(), it.span_id.hex()) for _, it in collector.spans("text_completion")
    }
    assert exemplars
    assert {(it.labels["trace_id"], it.labels["span_id"]) for it in exemplars} <= exported
    assert all(it.exemplar.value <= float(it.labels["le"]) for it in samples if it.exemplar)


def test_an_idle_worker_rewrites_nothing(programs):
    env = {**exporting_on(port := find_free_port()), "OTEL_LLMSTATS_ROOT_PID": 1}
    Driver(programs, env).evaluate("generate(1)")
    Driver(programs, env).evaluate("generate_models(30)")
    wait_until(lambda: scrape(port).total() == 31)

    def get_modification_times():
        return {path: path.stat().st_mtime_ns for path in programs.tmp.glob("*/[0-9]*")}

    before = get_modification_times()
    time.sleep(2.2)
    assert get_modification_times() == before != {}


def test_with_a_full_temporary_directory_a_scrape_has_the_last_known_values(programs):
    env = {**exporting_on(port := find_free_port()), "OTEL_LLMSTATS_ROOT_PID": 1}
    (holder := Driver(programs, env)).evaluate("generate(1)")
    (worker := Driver(programs, env)).evaluate("generate(10), flush()")
    for driver in (holder, worker):  # no file can grow past 1,000 bytes
        driver.evaluate(
            "(resource := __import__('resource')).setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))"
        )
        driver.evaluate("generate(100), flush()")
    assert scrape(port).total() == 101 + 10
    for driver in (holder, worker):
        [warning] = driver.program.get_lines("warning")
        assert "under TMPDIR (File too large)" in warning


@pytest.mark.parametrize("is_scraped", [False, True])
def test_a_job_that_prometheus_never_scraped_prints_its_summary(programs, is_scraped):
    driver = Driver(programs, exporting_on(port := find_free_port()))
    driver.evaluate("generate(2), os.waitpid(fork(3, 10), 0)")
    if is_scraped:
        scrape(port)
    driver.exit()
    if is_scraped:
        assert driver.program.err == ""
    else:
        [warning], [_] = driver.program.get_lines("warning"), driver.program.get_lines("summary")
        assert "never scraped" in warning
        assert ["request", "5"] in [line.split()[:2] for line in driver.program.err.splitlines()]
