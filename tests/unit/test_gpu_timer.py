"""`gpu_timer`, on the host's clock and against a simulated device."""

import asyncio
import contextlib
import copy
import pickle
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from opentelemetry.sdk.trace import TracerProvider

import otel_llmstats as llmstats
from otel_llmstats import gpu_timer
from otel_llmstats.client import get_client
from otel_llmstats.device import devices, gauges
from otel_llmstats.instrumentation.timer import MAX_SPANS_PER_PARENT
from tests.utils.processes import wait_until
from tests.utils.spans import is_child, seconds

DURATION = "llmstats.gpu.duration"
OMITTED = "llmstats.gpu.spans_omitted"
BACKLOG_S = 0.8  # with the device this far behind, its times are exact whatever the host does
span_named = TracerProvider().get_tracer("app").start_as_current_span


def on(device):
    return {"llmstats.device": device}


def dropped(telemetry, reason):
    return telemetry.total("llmstats.dropped", {"llmstats.drop.reason": reason})


class Results(list):
    def timer(self, name="region", **options):
        return gpu_timer(name, callback=self.append, **options)

    def seconds(self):
        llmstats.flush()
        return [timing.duration_s for timing in self]


@pytest.fixture
def results():
    return Results()


@pytest.mark.parametrize("device", [None, "cpu", "cuda", torch.device("cuda", 1)])
def test_without_an_accelerator_it_is_the_hosts_clock_and_says_so(telemetry, device):
    with gpu_timer("attention", device=device):
        time.sleep(0.05)
    assert telemetry.total(DURATION, {"llmstats.timer.name": "attention", **on("cpu")}) >= 0.05
    assert telemetry.spans() == []


def test_it_reports_the_devices_time_without_waiting_for_it(gpu, telemetry, results):
    gpu.stuck.add("default")
    gpu.launch(BACKLOG_S)  # earlier work, which is no part of the region
    with results.timer():
        gpu.launch(0.2)
    time.sleep(0.25)
    assert results == []
    gpu.stuck.clear()
    wait_until(lambda: results)  # with no further call
    assert results == [("region", "cuda:0", pytest.approx(0.2))]
    assert telemetry.count(DURATION, on("cuda:0")) == 1


def test_flush_waits_for_the_device_but_only_so_long(gpu, results):
    with results.timer():
        gpu.launch(0.5)
    assert len(results.seconds()) == 1
    gpu.stuck.add("default")
    with results.timer():
        pass
    assert not llmstats.flush(0.4)


def test_each_stream_is_in_order_and_a_stuck_one_holds_up_no_other(gpu, results):
    gpu.stuck.add("slow")
    for name in ("slow 1", "fast 1", "slow 2", "fast 2"):
        gpu.stream = name[:4]
        with results.timer(name):
            gpu.launch(0.01)
    wait_until(lambda: len(results) == 2)
    gpu.stuck.clear()
    llmstats.flush()
    assert [timing.name for timing in results] == ["fast 1", "fast 2", "slow 1", "slow 2"]


@settings(max_examples=25, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 3), st.booleans()), max_size=30))
def test_any_work_is_reported_once_and_in_its_streams_order(gpu, work):
    results = Results()
    for position, (stream, milliseconds, look) in enumerate(work):
        gpu.stream = stream
        with results.timer(f"{stream} {position}"):
            gpu.launch(milliseconds / 1000)
        if look:
            get_client().poller.notify(is_urgent=True)
            time.sleep(0.001)
    llmstats.flush()
    order = [int(timing.name[2:]) for timing in results]
    assert sorted(order) == list(range(len(work)))
    for stream in "abc":
        assert (some := [at for at in order if work[at][0] == stream]) == sorted(some)
    assert all(it.duration_s >= work[at][1] / 1000 for at, it in zip(order, results, strict=True))


def test_events_are_reused(gpu, telemetry):
    timer = gpu_timer("region")
    for _ in range(20):
        with timer, timer:
            pass
        llmstats.flush()
    assert (gpu.events_made, telemetry.count(DURATION)) == (4, 40)


def test_pending_work_is_bounded_and_overflow_counted(gpu, telemetry, monkeypatch):
    monkeypatch.setattr(devices, "MAX_EVENTS", 21)
    gpu.stuck.add("default")
    for _ in range(50):
        with gpu_timer("region"):
            pass
    gpu.stuck.clear()
    assert (telemetry.count(DURATION), dropped(telemetry, "gpu_overflow")) == (10, 40)
    with gpu_timer("region"):
        pass
    assert (telemetry.count(DURATION), gpu.events_made) == (11, 21)


def test_inside_a_capture_it_records_nothing_while_other_threads_go_on(gpu, telemetry):
    timed = gpu_timer("region")(lambda: None)
    gpu.capturing_thread = threading.get_ident()
    timed()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(timed).result()
    assert (telemetry.count(DURATION), dropped(telemetry, "gpu_graph_capture")) == (1, 1)


def test_it_touches_only_devices_that_the_program_uses(gpu, telemetry):
    gpu.contexts = [1]
    for device in (None, "cuda", "cuda:1", "cuda:0", "cpu"):
        with gpu_timer("region", device=device):
            pass
    assert [telemetry.count(DURATION, on(name)) for name in ("cuda:0", "cuda:1", "cpu")] == [
        0,
        3,
        1,
    ]
    assert dropped(telemetry, "gpu_untimed") == 1


def test_a_region_in_which_the_device_starts_is_dropped_not_called_cpu(gpu, telemetry):
    gpu.contexts = []
    with gpu_timer("region"):
        gpu.contexts = [0]
    assert (telemetry.count(DURATION), dropped(telemetry, "gpu_untimed")) == (0, 1)


def test_a_program_that_only_asked_about_a_card_is_timed_on_the_host(gpu, telemetry):
    gpu.contexts, gpu.is_started = [], lambda: True
    with gpu_timer("region"):
        pass
    assert telemetry.count(DURATION, on("cpu")) == 1


def test_without_a_safe_way_to_read_events_none_is_read(gpu, telemetry, internal_errors):
    gpu.reading_events = lambda index: 1 / 0
    for _ in range(3):
        with gpu_timer("region"):
            pass
    assert telemetry.count(DURATION) == 0
    assert internal_errors.pop().startswith("ZeroDivisionError")


def test_an_exception_passes_through_and_a_bad_callback_loses_nothing(
    gpu, telemetry, read_warnings
):
    with pytest.raises(KeyError), gpu_timer("region", callback=lambda timing: 1 / 0):
        raise KeyError
    assert telemetry.count(DURATION) == 1
    assert read_warnings() == ["llmstats warning  a gpu_timer callback raised ZeroDivisionError"]


def test_one_timer_nests(gpu, results):
    gpu.launch(BACKLOG_S)
    timer = results.timer()
    with timer:
        gpu.launch(0.2)
        with timer:
            gpu.launch(0.1)
    assert results.seconds() == pytest.approx([0.1, 0.3])


def test_one_timer_serves_overlapping_generators(gpu, results):
    gpu.launch(BACKLOG_S)
    timer = results.timer()

    def region():
        with timer:
            yield

    first, second = region(), region()
    for step, busy_s in ((first, 0.2), (second, 0.1), (first, 0.4), (second, 0)):
        next(step, None)
        gpu.launch(busy_s)
    assert results.seconds() == pytest.approx([0.3, 0.5])


def test_one_timer_serves_overlapping_tasks(telemetry, results):
    @results.timer()
    async def region(seconds):
        await asyncio.sleep(seconds)
        return seconds

    async def overlapping():
        first = asyncio.ensure_future(region(0.4))
        await asyncio.sleep(0.3)
        return await asyncio.gather(first, region(0.4))

    assert asyncio.run(overlapping()) == [0.4, 0.4]
    assert min(results.seconds()) >= 0.399


def test_one_timer_serves_many_threads(gpu, telemetry):
    timed = gpu_timer("region")(lambda _: time.sleep(0))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(timed, range(2000)))
    assert telemetry.count(DURATION) == 2000


def test_it_may_be_entered_and_left_from_different_functions(gpu, results):
    gpu.launch(BACKLOG_S)
    with contextlib.ExitStack() as stack:
        timer = stack.enter_context(results.timer())
        gpu.launch(0.2)
        stack.enter_context(timer)
        gpu.launch(0.1)
    assert results.seconds() == pytest.approx([0.1, 0.3])


def test_it_copies_and_refuses_what_it_cannot_time(telemetry):
    with gpu_timer("region") as timer:
        assert copy.deepcopy(timer).name == pickle.loads(pickle.dumps(timer)).name == "region"
    with pytest.raises(TypeError, match="generator"):
        timer(lambda: (yield))
    with pytest.raises(ValueError, match="name"):
        gpu_timer(print)


def test_spans_go_under_their_request_up_to_a_limit(gpu, telemetry):
    gpu.launch(BACKLOG_S)
    with llmstats.Model("m").request():
        with gpu_timer("quiet", spans=False):
            pass
        for count in range(MAX_SPANS_PER_PARENT + 5):
            with gpu_timer("region"):
                gpu.launch(0.3 * (count == 0))
            if count == 10:
                llmstats.flush()  # so that some are ready before the request's span exists
        gpu.stuck.add("default")
    wait_until(
        lambda: any(span.parent is None for span in telemetry._spans)
    )  # and others only after it
    gpu.stuck.clear()
    [request], spans = telemetry.requests(), telemetry.spans("gpu")
    assert [span.name for span in spans] == ["gpu region"] * MAX_SPANS_PER_PARENT
    assert all(is_child(span, request) for span in spans)
    assert seconds(spans[0]) == pytest.approx(0.3)
    assert request.attributes[OMITTED] == 5
    assert telemetry.count(DURATION) == MAX_SPANS_PER_PARENT + 6


def test_spans_go_under_the_current_span_up_to_a_limit(telemetry):
    with span_named("step") as step:
        for _ in range(MAX_SPANS_PER_PARENT + 2):
            with gpu_timer("region"):
                pass
    assert [is_child(span, step) for span in telemetry.spans()] == [True] * MAX_SPANS_PER_PARENT
    assert step.attributes[OMITTED] == 2


def test_a_streams_engine_has_its_timers_under_its_own_request(telemetry):
    def engine(name):
        for token in range(3):
            with gpu_timer(name):
                pass
            yield token

    streams = [llmstats.Model(name).stream(engine(name)) for name in "ab"]
    assert len(list(zip(*streams, strict=True))) == 3
    for name, request in zip("ab", telemetry.requests(), strict=True):
        assert [is_child(span, request) for span in telemetry.spans(f"gpu {name}")] == [True] * 3


@pytest.mark.engine
def test_inside_torch_compile_it_adds_no_break_and_records_nothing(telemetry):
    timer, graphs = gpu_timer("outer"), []

    @gpu_timer("decorated")
    def double(x):
        return x * 2

    def function(x):
        with timer, llmstats.gpu_timer("made inside", device="cuda:0"):
            return double(x.sin())

    compiled = torch.compile(function, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    for _ in range(3):
        with gpu_timer("around"):
            assert torch.equal(compiled(torch.ones(2)), torch.ones(2).sin() * 2)
    assert len(graphs) == 1
    assert (
        telemetry.count(DURATION)
        == telemetry.count(DURATION, {"llmstats.timer.name": "around"})
        == 3
    )


@pytest.mark.engine
def test_a_graph_break_of_the_users_own_inside_a_region_changes_nothing(telemetry):
    def operators(made_outside, make):
        def function(x):
            with made_outside, make("made inside"):
                x = x.sin()
                torch._dynamo.graph_break()
                return x.cos()

        graphs = []
        torch._dynamo.reset()
        torch.compile(function, backend=lambda g, _: graphs.append(g) or g)(torch.ones(2))
        return [len(graph.graph.nodes) for graph in graphs]

    without = operators(contextlib.nullcontext(), lambda _: contextlib.nullcontext())
    assert operators(gpu_timer("outer"), gpu_timer) == without == [3, 3]
    assert telemetry.count(DURATION) == 0


def test_gauges_cover_the_devices_in_use_and_find_each_card_by_uuid(gpu, telemetry, monkeypatch):
    class NVMLError(Exception):
        pass

    def energy(card):
        raise NVMLError

    nvml = types.SimpleNamespace(
        NVMLError=NVMLError,
        nvmlDeviceGetHandleByUUID={"GPU-card-1": "the card"}.__getitem__,
        nvmlDeviceGetUtilizationRates=lambda card: types.SimpleNamespace(gpu=40),
        nvmlDeviceGetPowerUsage={"the card": 250_000}.__getitem__,
        nvmlDeviceGetTotalEnergyConsumption=energy,
    )
    monkeypatch.setattr(gauges, "_load_nvml", lambda: nvml)
    gpu.contexts = []
    assert telemetry.points("llmstats.gpu.memory.usage") == []
    gpu.contexts = [1]
    memory = telemetry.points("llmstats.gpu.memory.usage", on("cuda:1"))
    assert {
        p.attributes["llmstats.gpu.memory.state"]: p.value for p in memory
    } == gpu.get_memory_bytes(1)
    assert telemetry.total("llmstats.gpu.utilization") == 0.4
    assert telemetry.total("llmstats.gpu.power", on("cuda:1")) == 250
    assert telemetry.points("llmstats.gpu.energy") == []
    nvml.nvmlDeviceGetTotalEnergyConsumption = lambda card: 5500
    assert telemetry.total("llmstats.gpu.energy") == 5.5


def test_the_last_result_arrives_at_exit_and_a_child_does_not_repeat_it(programs, collector):
    code = """
    import os
    import otel_llmstats as llmstats
    from otel_llmstats.client import get_client
    from tests.utils.gpu import SimulatedGpu
    get_client().devices.accelerator = gpu = SimulatedGpu()
    with llmstats.gpu_timer("last"):
        gpu.launch(0.3)
    if not os.fork():
        with llmstats.gpu_timer("child", device="cpu"):
            pass
    """
    programs.run_python(code, env={**collector.env, "PYTHONPATH": ":".join(sys.path)})
    wait_until(lambda: collector.count(DURATION, on("cpu")) == 1)
    assert collector.count(DURATION, on("cuda:0")) == 1
