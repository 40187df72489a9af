"""What only a real GPU can show."""

import threading
import time

import pytest
import torch

import otel_llmstats as llmstats
from tests.utils import models
from tests.utils.spans import seconds, usage

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

DURATION = "llmstats.gpu.duration"


@pytest.fixture
def work():
    """Queues some tens of milliseconds of matrix products."""
    matrix = torch.randn(4096, 4096, device="cuda")

    def launch():
        for _ in range(20):
            matrix @ matrix

    launch()
    torch.cuda.synchronize()
    return launch


def test_a_timer_agrees_with_synchronised_timing_and_does_not_wait(work, telemetry):
    timer = llmstats.gpu_timer("products")
    with llmstats.gpu_timer("warm-up"):
        work()
    torch.cuda.synchronize()
    began = time.perf_counter()
    with timer:
        work()
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()
    true_s = time.perf_counter() - began
    where = {"llmstats.timer.name": "products", "llmstats.device": "cuda:0"}
    assert telemetry.total(DURATION, where) == pytest.approx(true_s, rel=0.02)


def test_a_timer_follows_the_current_stream(work, telemetry):
    work()
    with torch.cuda.stream(torch.cuda.Stream()), llmstats.gpu_timer("side"):
        work()
    assert telemetry.total(DURATION) > 0.005


def test_a_graph_capture_survives_the_worker_and_other_threads_timers(work, telemetry):
    def elsewhere():
        with torch.cuda.stream(side), llmstats.gpu_timer("elsewhere"):
            pass

    side, graph, x = torch.cuda.Stream(), torch.cuda.CUDAGraph(), torch.ones(8, device="cuda")
    with torch.cuda.graph(graph):
        with llmstats.gpu_timer("captured"):
            y = x * 2
        (thread := threading.Thread(target=elsewhere)).start()
        thread.join()
        assert telemetry.count(DURATION) == 1  # read while the capture is going on
    graph.replay()
    assert y.sum().item() == 16
    assert telemetry.total("llmstats.dropped", {"llmstats.drop.reason": "gpu_graph_capture"}) == 1


def test_it_does_not_start_cuda(programs):
    code = """
    import torch, otel_llmstats as llmstats
    with llmstats.gpu_timer("region", device="cuda"):
        list(llmstats.Model("m", device="cuda").stream(range(3)))
    llmstats.flush()
    print(torch.cuda.is_initialized())
    """
    assert programs.run_python(code).out == "False\n"


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_it_opens_no_context_on_an_unused_device(programs):
    code = """
    import torch, otel_llmstats as llmstats
    x = torch.ones(8, device="cuda:1")
    before = torch._C._cuda_hasPrimaryContext(0)
    with llmstats.gpu_timer("region"), llmstats.gpu_timer("named", device="cuda:1"):
        x * 2
    llmstats.flush()
    print(before, torch._C._cuda_hasPrimaryContext(0))
    """
    assert programs.run_python(code).out == "False False\n"


def test_the_hand_api_is_true_without_synchronising(work, telemetry):
    model = llmstats.Model("m", device="cuda")
    began = time.perf_counter()
    list(model.stream(work() for _ in range(4)))
    torch.cuda.synchronize()
    step_s = (time.perf_counter() - began) / 4
    assert seconds(telemetry.spans("prefill")[0]) == pytest.approx(step_s, rel=0.1)
    assert seconds(telemetry.spans("decode")[0]) == pytest.approx(3 * step_s, rel=0.1)


@pytest.mark.parametrize(
    "options", [{}, {"cache_implementation": "static"}], ids=["eager", "compiled"]
)
def test_transformers(telemetry, instrumented, tmp_path, options):
    model = type(models.llama()).from_pretrained(models.save(tmp_path)).to("cuda")
    ids = torch.tensor([[3, 4, 5]], device="cuda")
    for _ in range(3):
        model.generate(ids, max_new_tokens=9, logits_processor=[models.EndAfter(6)], **options)
    assert [usage(span) for span in telemetry.requests()] == [(3, 6, ("stop",))] * 3
    assert telemetry.count("llmstats.inter_token_latency") == 15
    assert all("llmstats.stream_time" in span.attributes for span in telemetry.spans("decode"))
    assert telemetry.count("llmstats.model_load.duration", {"llmstats.load.stage": "transfer"}) == 1


def test_gauges(work, telemetry):
    allocated = {"llmstats.gpu.memory.state": "allocated", "llmstats.device": "cuda:0"}
    assert telemetry.total("llmstats.gpu.memory.usage", allocated) == torch.cuda.memory_allocated()
    pytest.importorskip("pynvml")
    assert 5 < telemetry.total("llmstats.gpu.power", {"llmstats.device": "cuda:0"}) < 2000
