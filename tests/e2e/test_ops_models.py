"""`ops` on transformers models: prefill and decode apart, counted and profiled."""

import json
import re

import pytest
import torch
from torch.autograd import DeviceType
from torch.autograd.profiler_util import EventList, FunctionEvent

from otel_llmstats import cli
from otel_llmstats.ops import OperatorsError, count_operators, profile_operators
from otel_llmstats.tools.operators import profile
from tests.utils import models

pytestmark = pytest.mark.engine

LINEARS = 2 * 7 + 1  # seven in each layer, and the head


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return models.save(tmp_path_factory.mktemp("llama"))


def test_prefill_and_decode_are_counted_apart(llama):
    counted = count_operators(llama, prompt_tokens=8)
    prefill, decode = counted.counts["prefill"], counted.counts["decode"]
    assert prefill["aten::linear"] == decode["aten::linear"] == LINEARS
    assert prefill["aten::embedding"] == decode["aten::embedding"] == 1
    assert list(decode.values()) == sorted(decode.values(), reverse=True)
    assert counted.removed == []
    assert str(counted).split()[:3] == ["operator", "prefill", "decode"]


def test_an_encoder_runs_in_prefill_only(tmp_path):
    models.t5().save_pretrained(tmp_path)  # with no tokenizer, since none is needed
    counts = count_operators(tmp_path).counts
    # The encoder has six; cross-attention's keys and values are computed once, and then cached.
    assert counts["decode"]["aten::linear"] == 4 + 2 + 2 + 1
    assert counts["prefill"]["aten::linear"] == counts["decode"]["aten::linear"] + 6 + 2


def test_a_prompt_that_does_not_fit(llama):
    with pytest.raises(OperatorsError, match="2,046 tokens at most"):
        count_operators(llama, prompt_tokens=10**12)


def test_the_profile(llama, capsys):
    assert cli.main(["ops", str(llama), "--profile", "--json", "--prompt-tokens", "8"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert (printed["prompt_tokens"], list(printed["phases"])) == (8, ["prefill", "decode"])
    for phase in printed["phases"].values():
        calls = {row["operator"]: row["calls"] for row in phase["operators"]}
        assert calls["aten::linear"] == LINEARS
        assert phase["elapsed_s"] > 0
        if printed["device"] == "cpu":
            times_s = [row["self_host_s"] for row in phase["operators"]]
            assert times_s == sorted(times_s, reverse=True)
            assert times_s[0] > 0
            assert phase["verdict"] is phase["kernel_s"] is None
    assert not torch.autograd.profiler._is_profiler_enabled


def test_the_profile_as_a_table(llama, capsys):
    assert cli.main(["ops", str(llama), "--profile"]) == 0
    prefill, decode = capsys.readouterr().out.split("\n\n")
    assert prefill.startswith("prefill of 128 tokens on ")
    assert decode.startswith("decode step on ")
    assert re.search(rf"aten::linear +{LINEARS} ", decode)


def gpu_events():
    """Two calls of one operator, each launching a 1 ms kernel, as torch's profiler lists them."""

    def event(name, start_us, end_us, **more):
        return FunctionEvent(0, name, 1, start_us, end_us, stack=[], use_device="cuda", **more)

    events = [event("region", 0, 4000, device_type=DeviceType.CUDA, is_user_annotation=True)]
    for at in (0, 2000):
        operator = event("aten::mm", at, at + 30)
        operator.append_kernel("cutlass::gemm", 0, 1000)
        kernel = event("cutlass::gemm", at + 40, at + 1040, device_type=DeviceType.CUDA)
        events += [operator, event("cudaLaunchKernel", at + 10, at + 20), kernel]
    events = EventList(events, use_device="cuda")
    events._build_tree()
    return events


@pytest.mark.parametrize(
    ("elapsed_s", "busy", "verdict"),
    [(0.01, 0.2, "launch-bound"), (0.0025, 0.8, "device-bound"), (0.0019, 1, "device-bound")],
)
def test_the_verdict_from_made_up_kernels(elapsed_s, busy, verdict):
    phase = profile.summarize(gpu_events(), elapsed_s)
    assert phase.operators == [profile.OperatorTime("aten::mm", 2, 40e-6, 0.002)]
    assert (phase.kernels, phase.kernel_s, phase.verdict) == (2, 0.002, verdict)
    assert phase.busy == pytest.approx(busy)
    text = str(profile.OperatorProfile("cuda:0", 8, {"decode": phase}))
    assert f"2.00 ms in 2 kernels\n{verdict}: the device is busy {busy:.0%} of the time" in text


def test_no_kernels_give_no_verdict():
    events = EventList([event for event in gpu_events() if event.name == "aten::mm"])
    events._tree_built = True
    phase = profile.summarize(events, 0.01)
    assert "no verdict" in str(profile.OperatorProfile("cuda:0", 8, {"decode": phase}))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_the_profile_on_a_real_gpu(llama):
    decode = profile_operators(llama).phases["decode"]
    assert decode.kernels >= LINEARS
    assert 0 < decode.kernel_s <= decode.elapsed_s
    assert decode.verdict == "launch-bound"
    assert sum(it.self_device_s for it in decode.operators) == pytest.approx(decode.kernel_s, 0.1)
