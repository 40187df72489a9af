"""Under transformers we keep no model or tensor alive, break no pickle, and delay no exit."""

import gc
import pickle
import signal
import sys
import time
import weakref

import cloudpickle
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from otel_llmstats.integrations.transformers import sequences
from tests.utils import models
from tests.utils.processes import ROOT
from tests.utils.spans import usage

pytestmark = pytest.mark.usefixtures("instrumented")


def test_a_criterion_class_that_holds_the_model_does_not_keep_it_alive(telemetry):
    def generate():
        model = models.llama()

        class Criterion(transformers.StoppingCriteria):
            def __call__(self, input_ids, scores):
                return torch.zeros(1, dtype=torch.bool, device=model.device)

        model.generate(torch.tensor([[3]]), max_new_tokens=2, stopping_criteria=[Criterion()])
        return weakref.ref(model)

    references = [generate() for _ in range(3)]
    gc.collect()
    assert [reference() for reference in references] == [None] * 3
    assert len(telemetry.requests()) == 3


@pytest.mark.parametrize("options", [{}, {"max_time": 600}], ids=str)
def test_a_running_batch_holds_no_more_tensors_as_it_grows(telemetry, options):
    references, live_counts = [], []

    def track_tensors(input_ids, scores):
        done = torch.zeros(len(input_ids), dtype=torch.bool)
        references.extend(map(weakref.ref, (input_ids, done)))
        live_counts.append(sum(reference() is not None for reference in references))
        return done

    lengths = (5, 100, 250, 300)
    models.llama().generate(
        torch.full((4, 1), 3),
        max_new_tokens=299,
        stopping_criteria=[track_tensors],
        logits_processor=[models.EndAfter(*lengths)],
        **options,
    )
    assert max(live_counts) <= sequences.MAX_HELD_STEPS + 4
    assert usage(*telemetry.requests()) == (4, 5 + 100 + 250 + 299, ("stop",) * 3 + ("length",))


@given(
    st.lists(st.tuples(st.integers(1, 30), st.booleans()), min_size=2, max_size=4), st.booleans()
)
def test_reducing_old_steps_does_not_change_the_endings(rows, is_undone):
    """Each row ends at a step, by a stop criterion or else by a time limit."""
    step_count, limits = 25, sequences.Limits(start_length=10, max_length=None, pads=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sequences, "MAX_HELD_STEPS", 4)
        log = sequences.StepLog(is_last_only=False)
        for step in range(1, step_count + 1 + is_undone):
            done = torch.tensor([step >= end for end, _ in rows])
            stopped = torch.tensor([step == end and is_stop for end, is_stop in rows])
            log.append((10 + step, done, [stopped], None))
    if is_undone:
        log.steps.pop()
    assert log.get_row_endings(limits) == [
        (end, "stop" if is_stop else "timeout") if end <= step_count else (step_count, None)
        for end, is_stop in rows
    ]


def test_patched_methods_still_pickle_with_cloudpickle(telemetry, tmp_path):
    model, tokenizer = models.llama(), models.tokenizer()
    from_pretrained, to, generate, tokenize = pickle.loads(
        cloudpickle.dumps(
            (type(model).from_pretrained, model.to, model.generate, tokenizer.__call__)
        )
    )
    assert from_pretrained(models.save(tmp_path)).config.hidden_size == 32
    assert to(torch.float64).dtype == torch.float64
    assert generate(**tokenize("ab", return_tensors="pt"), max_new_tokens=1).shape == (1, 3)


@pytest.mark.parametrize("batch_size", [1, 2])
def test_sigterm_while_generate_waits_for_a_hung_device(programs, collector, batch_size):
    code = f"""
    import time, torch, otel_llmstats
    from otel_llmstats.client import get_client
    from tests.utils import gpu, models
    otel_llmstats.instrument()
    get_client().devices.accelerator = device = gpu.SimulatedGpu()
    device.kind = "cpu"  # where the model's tensors really are

    def hang(input_ids, scores):
        if input_ids.shape[1] == 5:
            torch.Tensor.tolist = torch.Tensor.cpu = lambda _: time.sleep(200)
            print("hung")
            time.sleep(200)
        return scores

    device.stuck.add("default")
    ids = torch.full(({batch_size}, 2), 3)
    models.llama().generate(ids, min_new_tokens=9, max_new_tokens=9, logits_processor=[hang])
    """
    env = {**collector.env, "PYTHONPATH": ROOT}
    program = programs.start(sys.executable, programs.write_script(code), env=env).wait_for_output(
        "hung"
    )
    started = time.monotonic()
    program.terminate()
    program.wait_for_exit(-signal.SIGTERM)
    assert time.monotonic() - started < 3
    assert collector.count(where={"llmstats.outcome": "cancelled"}) == 1
    assert collector.count("gen_ai.server.time_to_first_token") == 0
