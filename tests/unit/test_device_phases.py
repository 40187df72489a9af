"""Load, prefill and decode on a device that the host runs ahead of, here a simulated one."""

import itertools
import time

import pytest
import torch
import transformers

import otel_llmstats as llmstats
from otel_llmstats.client import get_client
from otel_llmstats.device import devices
from otel_llmstats.instrumentation.request import MAX_TIMESTAMPS
from tests.utils import models
from tests.utils.spans import seconds, usage

GAPS = "llmstats.inter_token_latency"


def about(seconds):
    """The device's own time, and whatever a busy host adds to it before the first launch."""
    return pytest.approx(seconds + 0.09, abs=0.15)


def phases(telemetry):
    [prefill], [decode] = telemetry.spans("prefill"), telemetry.spans("decode")
    for span in (prefill, decode):
        assert span.attributes["llmstats.stream_time"] == pytest.approx(seconds(span))
    return seconds(prefill), seconds(decode)


def engine(gpu, *steps_s):
    for token, busy_s in enumerate(steps_s):
        gpu.launch(busy_s)
        yield token


def test_a_loop_that_never_waits_still_has_true_phases(gpu, telemetry):
    list(llmstats.Model("m", device="cuda").stream(engine(gpu, 0.5, 0.1, 0.2), input_tokens=4))
    assert phases(telemetry) == (about(0.5), pytest.approx(0.3))
    [request] = telemetry.requests()
    assert request.attributes["llmstats.time_to_first_token"] == about(0.5)
    assert request.attributes["llmstats.gap.max"] == pytest.approx(0.2)
    assert request.attributes["llmstats.device"] == "cuda:0"
    assert seconds(request) == about(0.8)
    assert (
        gpu.events_made
        == len(get_client().devices.find_device("cuda", 0).request_events.free_events)
        == 4
    )


def test_waiting_for_earlier_work_is_in_ttft_but_not_in_prefill(gpu, telemetry):
    gpu.launch(0.6)
    with llmstats.Model("m", device="cuda").request() as request:
        with request.phase("tokenize"):
            pass
        for _ in engine(gpu, 0.2, 0.1):
            request.token()
    assert phases(telemetry) == pytest.approx((0.2, 0.1))
    assert telemetry.total("gen_ai.server.time_to_first_token") == pytest.approx(0.8, abs=0.15)


def test_a_load_ends_when_its_copies_do_even_if_it_started_the_device(gpu, telemetry):
    gpu.contexts = []
    with llmstats.Model("m", device="cuda").load():
        gpu.contexts = [0]
        gpu.launch(0.5)
    assert telemetry.total("llmstats.model_load.duration") == about(0.5)


def test_a_long_request_keeps_every_gap(gpu, telemetry):
    tokens = 2 * MAX_TIMESTAMPS + 7
    list(llmstats.Model("m", device="cuda").stream(engine(gpu, 0.3, *[0] * (tokens - 1))))
    assert telemetry.count(GAPS) == tokens - 1
    assert phases(telemetry) == (about(0.3), pytest.approx(telemetry.total(GAPS)))


def test_the_poller_may_read_while_an_event_is_being_recorded(gpu, telemetry, monkeypatch):
    def record(event, index, record=gpu.record):
        llmstats.flush()
        return record(event, index)

    monkeypatch.setattr(gpu, "record", record)
    list(llmstats.Model("m", device="cuda").stream(engine(gpu, 0.3, 0.1, 0.2)))
    assert telemetry.count(GAPS) == 2
    assert phases(telemetry) == (about(0.3), about(0.3))


def test_a_mark_that_fails_leaves_counts_but_no_phases(
    gpu, telemetry, monkeypatch, internal_errors
):
    with llmstats.Model("m", device="cuda").request(input_tokens=2) as request:
        request.token()
        with monkeypatch.context() as broken:
            broken.setattr(gpu, "record", None)
            request.token()
        request.token()
    [span] = telemetry.spans()
    assert usage(span) == (2, 3, None)
    assert internal_errors
    internal_errors.clear()


def test_with_an_event_missing_there_are_counts_but_no_phases(gpu, telemetry, monkeypatch):
    monkeypatch.setattr(devices, "MAX_EVENTS", 3)
    gpu.stuck.add("default")
    list(llmstats.Model("m", device="cuda").stream(range(9), input_tokens=2))
    [request] = telemetry.spans()
    assert usage(request) == (2, 9, None)
    assert "llmstats.time_to_first_token" not in request.attributes


def test_the_same_code_runs_where_there_is_no_device(telemetry):
    list(llmstats.Model("m", device="cuda").stream(range(3)))
    assert "llmstats.stream_time" not in telemetry.spans("decode")[0].attributes


@pytest.mark.parametrize("deferred", [False, True])
@pytest.mark.engine
def test_transformers(gpu, telemetry, instrumented, monkeypatch, deferred):
    model, steps_s = models.llama(), itertools.chain([0.5], itertools.repeat(0.2))
    ready_ns = []

    def launch(*_):
        gpu.launch(next(steps_s))
        ready_ns.append(gpu._free_at_ns())

    def wait(input_ids, scores):  # as the eager loop does, on reading whether to stop
        gpu.wait_for(ready_ns[-1])
        return torch.zeros(1, dtype=torch.bool)

    model.generate(torch.tensor([[3]]), max_new_tokens=2)  # warms up, on the host's clock
    model.register_forward_hook(launch)
    gpu.kind = "cpu"  # where the model's tensors really are
    options = {"stopping_criteria": [wait]}
    if deferred:
        if not hasattr(transformers.generation.utils, "DeferredStopCheck"):
            pytest.skip("came with transformers 5")
        models.defer_stop_check(monkeypatch, lambda: gpu.wait_for([0, *ready_ns][-2]))
        options = {}
    with llmstats.testing.capture() as telemetry:
        began = time.perf_counter()
        model.generate(
            torch.tensor([[3, 4]]),
            max_new_tokens=9,
            logits_processor=[models.EndAfter(3)],
            **options,
        )
        slack = time.perf_counter() - began - 0.9
    assert len(ready_ns) == 3 + deferred
    assert usage(telemetry.requests()[0]) == (2, 3, ("stop",))
    prefill, decode = phases(telemetry)
    assert 0.5 <= prefill <= 0.5 + max(slack, 0.1)
    assert decode == pytest.approx(0.4) if deferred else 0.4 <= decode <= 0.4 + slack
    assert telemetry.count(GAPS) == 2
