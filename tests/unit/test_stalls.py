"""What a request says when a garbage collection or a compile held it up."""

import gc
import re
import sys
import time
from collections import deque
from itertools import pairwise

import pytest
from hypothesis import given, strategies

import otel_llmstats
from otel_llmstats.client import get_client
from otel_llmstats.hooks import garbage_collection
from otel_llmstats.instrumentation.request import MAX_TIMESTAMPS
from otel_llmstats.metrics.distributions import find_longest_interval
from otel_llmstats.records import Labels, RequestRecord
from otel_llmstats.trace.stalls import get_stall_attributes
from tests.utils.processes import LLMSTATS

LABELS = Labels("chat", "custom", "m")


@pytest.fixture(autouse=True)
def no_other_collections():
    gc.collect()
    gc.freeze()  # so that a collection's length is the one that the test gives it
    gc.disable()
    yield
    gc.enable()
    gc.unfreeze()


def collect_for(duration_s):
    """A real collection, which a finalizer draws out. Returns the time around it."""

    class Slow:
        def __del__(self):
            time.sleep(duration_s)

    cycle = Slow()
    cycle.itself = cycle
    del cycle
    started = time.perf_counter()
    gc.collect()
    return time.perf_counter() - started


def lost(span):
    prefix = "llmstats.stall."
    return {name[len(prefix) :]: s for name, s in span.attributes.items() if prefix in name}


def test_collections_before_the_first_token_and_in_the_worst_gap(telemetry):
    with otel_llmstats.Model("m").request() as request:
        around_first_s = collect_for(0.03) + collect_for(0.03)
        request.token()
        around_gap_s = collect_for(0.05)
        request.token()
        collect_for(0.1)  # after the last token, so in neither
    stalled = lost(*telemetry.requests())
    assert stalled.keys() == {"first_token.gc", "worst_gap.gc"}
    assert 0.06 <= stalled["first_token.gc"] <= around_first_s
    assert 0.05 <= stalled["worst_gap.gc"] <= around_gap_s


def test_a_gap_in_another_process_is_not_blamed_on_a_collection_in_this_one(telemetry):
    with otel_llmstats.Model("m").request() as request:
        request.decodes_in_process = False  # as for vLLM, whose engine core stamps the tokens
        request.token()
        collect_for(0.05)
        request.token()
    assert lost(*telemetry.requests()) == {}


def test_with_no_evidence_it_says_nothing(telemetry):
    collect_for(0.02)
    with otel_llmstats.Model("m").request() as request:
        time.sleep(0.02)
        request.token()
        around_s = collect_for(0.02)
        request.token()
        time.sleep(around_s + 0.5)  # the worst gap, with no pause in it
        request.token()
    assert lost(*telemetry.requests()) == {}


def test_a_short_collection_is_not_kept(monkeypatch):
    monkeypatch.setattr(garbage_collection, "LONG_COLLECTION_NS", 60 * 10**9)
    callback = garbage_collection.create_callback(pauses := deque())
    callback("start", {})
    assert garbage_collection.is_collecting_on_this_thread()
    callback("stop", {})
    assert not garbage_collection.is_collecting_on_this_thread()
    assert not pauses


def test_a_worst_gap_that_went_ahead(telemetry):
    with otel_llmstats.Model("m").request() as request:
        request.token()
        collect_for(1)
        for _ in range(2 * MAX_TIMESTAMPS + 5):
            request.token()
    [span] = telemetry.requests()
    assert 1 <= lost(span)["worst_gap.gc"] <= span.attributes["llmstats.gap.max"]


def test_a_request_timed_by_a_devices_events(telemetry, gpu):
    with otel_llmstats.Model("m", device="cuda").request() as request:
        request.token()
        collect_for(0.05)
        request.token()
    [span] = telemetry.requests()
    assert lost(span).keys() == {"worst_gap.gc"}
    assert 0.05 <= lost(span)["worst_gap.gc"] <= span.attributes["llmstats.gap.max"]


def test_a_record_from_a_log_is_not_blamed_on_this_process(telemetry):
    otel_llmstats.Model("m")  # installs the gc hook
    started_ns = time.perf_counter_ns()
    collect_for(0.02)
    now_ns = time.perf_counter_ns()
    get_client().pipeline.emit_request(
        RequestRecord(LABELS, None, started_ns, now_ns, first_token_ns=now_ns)
    )
    assert lost(*telemetry.requests()) == {}


SPANS_NS = strategies.tuples(strategies.integers(0, 60), strategies.integers(1, 20))


@given(
    strategies.lists(strategies.tuples(SPANS_NS, strategies.sampled_from(["compile", "gc"]))),
    strategies.lists(strategies.integers(11, 70), min_size=2, unique=True).map(sorted),
    strategies.sampled_from([0, 11]),  # where a device began to count
)
def test_time_lost_is_what_counting_each_nanosecond_gives(drawn, tokens_ns, origin_ns):
    pauses = sorted((start + length, start, cause, 1) for (start, length), cause in drawn)
    record = RequestRecord(LABELS, None, 10, 80)._replace(
        first_token_ns=tokens_ns[0],
        last_token_ns=tokens_ns[-1],
        token_timestamps_ns=[at - origin_ns for at in tokens_ns],
    )
    worst = max(pairwise(tokens_ns), key=lambda gap: gap[1] - gap[0])
    expected = {}
    for wait, (since, until) in {"first_token": (10, tokens_ns[0]), "worst_gap": worst}.items():
        for at in range(since, until):
            if causes := [cause for end, start, cause, _ in pauses if start <= at < end <= until]:
                name = f"llmstats.stall.{wait}.{min(causes)}"  # a compile comes before a collection
                expected[name] = expected.get(name, 0) + 1e-9
    interval_ns = find_longest_interval(record.token_timestamps_ns)
    assert get_stall_attributes(pauses, record, interval_ns) == pytest.approx(expected)


def test_the_line_says_so_and_ctrl_c_in_a_collection_is_not_lost(programs):
    script = programs.write_script("""
        import _thread, gc, time, otel_llmstats

        def collect(finalizer):
            cycle = type("Garbage", (), {"__del__": finalizer})()
            cycle.itself = cycle
            del cycle
            gc.collect()

        with otel_llmstats.Model("m").request() as request:
            for _ in range(2):
                collect(lambda _: time.sleep(0.05))
                request.token()
        try:
            collect(staticmethod(_thread.interrupt_main))  # raised by the next line of Python
            time.sleep(0.1)
        except KeyboardInterrupt:
            print("interrupted")
    """)
    program = programs.run(LLMSTATS, "run", "--", sys.executable, script)
    [line] = program.get_lines("request")
    assert re.search(r"ttft \S+ m?s \(\S+ m?s in garbage collection\)", line)
    assert re.search(r"\(worst gap \S+ m?s, \S+ m?s in garbage collection\)", line)
    assert program.out == "interrupted\n"
