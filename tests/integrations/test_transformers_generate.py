"""Counts, phases and finish reasons of `generate`, in every decoding mode."""

import copy
import gc
import itertools
import pickle
import weakref

import pytest
import torch
import transformers
from opentelemetry.context import Context
from transformers.generation import utils as generation

import otel_llmstats
from otel_llmstats.integrations.transformers.pending_requests import PendingRequest
from otel_llmstats.records import Labels
from tests.utils import models
from tests.utils.models import EndAfter
from tests.utils.spans import seconds, usage

pytestmark = pytest.mark.usefixtures("instrumented")

GAPS = "llmstats.inter_token_latency"
PROMPT = torch.tensor([[3, 4, 5, 6, 7]])
CACHE = "past_key_values" if transformers.__version__ < "5.27" else "cache"


@pytest.fixture
def model():
    return models.llama()


@pytest.fixture
def batch():
    return models.tokenizer()(["abcdef", "ab", "abc"], padding=True, return_tensors="pt")


def exactly(tokens):
    return {"max_new_tokens": tokens, "suppress_tokens": [models.EOS]}


def only(telemetry):
    [request] = telemetry.requests()
    return request


class StopAfter(transformers.StoppingCriteria):
    def __init__(self, *steps):
        self.steps, self.calls = torch.tensor(steps), 0

    def __call__(self, input_ids, scores, **kwargs):
        self.calls += 1
        return self.steps == self.calls  # true once only: it is the loop that remembers


MODES = {
    "greedy": dict,
    "sampled": lambda: {"do_sample": True},
    "beam": lambda: {"num_beams": 3},
    "sampled beam": lambda: {"num_beams": 2, "do_sample": True},
    "assisted": lambda: {"assistant_model": models.llama(seed=1)},
    "prompt lookup": lambda: {"prompt_lookup_num_tokens": 3},
    "static cache": lambda: {"cache_implementation": "static"},
    "no cache": lambda: {"use_cache": False},
}


@pytest.mark.parametrize("mode", MODES)
def test_each_mode_is_counted_once_and_gives_the_same_bits(model, telemetry, mode):
    def run():
        options = {**MODES[mode](), **exactly(9)}
        torch.manual_seed(0)
        return model.generate(PROMPT, output_scores=True, return_dict_in_generate=True, **options)

    on = run()
    otel_llmstats.uninstrument()
    off = run()
    assert torch.equal(on.sequences, off.sequences)
    assert torch.equal(torch.stack(on.scores), torch.stack(off.scores))
    assert usage(only(telemetry)) == (5, 9, ("length",))
    assert telemetry.total("llmstats.tokens", {"gen_ai.token.type": "output"}) == 9
    assert [span.name for span in telemetry.spans()[:2]] == ["prefill", "decode"]


@pytest.mark.parametrize("mode", ["greedy", "beam", "static cache"])
def test_injected_delays_land_in_their_phases(model, telemetry, mode):
    models.slow_down(model, [0.6, 0.05, 0.3, 0.05])
    model.generate(PROMPT, **MODES[mode](), **exactly(4))
    [prefill], [decode] = telemetry.spans("prefill"), telemetry.spans("decode")
    assert 0.6 <= seconds(prefill) < 0.9
    assert 0.4 <= seconds(decode) < 0.7
    assert 0.3 <= decode.attributes["llmstats.gap.max"] < 0.55
    assert 0.05 <= decode.attributes["llmstats.gap.median"] < 0.25
    facts = only(telemetry).attributes
    assert facts["llmstats.time_per_output_token"] == pytest.approx(seconds(decode) / 3)
    assert facts["llmstats.prefill.tokens_per_second"] == pytest.approx(5 / seconds(prefill))
    assert telemetry.count(GAPS) == 3


def test_speculation_gives_fewer_gaps_than_tokens(model, telemetry):
    draft = copy.deepcopy(model)
    draft.generation_config.assistant_confidence_threshold = 0
    draft.generation_config.num_assistant_tokens = 3
    passes = []
    model.register_forward_hook(lambda *_: passes.append(1))
    model.generate(PROMPT, assistant_model=draft, **exactly(16))
    assert usage(only(telemetry))[1] == 16
    assert telemetry.count(GAPS) == len(passes) - 1 < 10
    [decode] = telemetry.spans("decode")
    tpot = only(telemetry).attributes["llmstats.time_per_output_token"]
    assert tpot == pytest.approx(seconds(decode) / 15)


def test_padding_is_not_counted_when_pad_is_the_end_token(model, batch, telemetry):
    model.generate(**batch, max_new_tokens=8, logits_processor=[EndAfter(3, 99, 1)])
    request, [decode] = only(telemetry), telemetry.spans("decode")
    assert usage(request) == (11, 12, ("stop", "length", "stop"))
    assert request.attributes["llmstats.batch_size"] == 3
    assert request.attributes["llmstats.time_per_output_token"] == pytest.approx(
        seconds(decode) / 7
    )
    assert decode.attributes["llmstats.decode.tokens_per_second"] == pytest.approx(
        9 / seconds(decode)
    )
    assert telemetry.total("llmstats.sequences", {"llmstats.finish_reason": "stop"}) == 2


def test_padding_is_not_counted_when_the_mask_is_inferred(model, telemetry):
    model.generate(torch.tensor([[2, 2, 5], [4, 5, 6]]), pad_token_id=2, num_beams=2, **exactly(2))
    assert usage(only(telemetry))[0] == 4


def test_several_returned_sequences_count_the_prompt_once(model, telemetry):
    ends = [EndAfter(2, 4, 6)]
    model.generate(
        PROMPT, do_sample=True, num_return_sequences=3, max_new_tokens=9, logits_processor=ends
    )
    assert usage(only(telemetry)) == (5, 12, ("stop",) * 3)
    assert telemetry.total("llmstats.tokens", {"gen_ai.token.type": "input"}) == 5


@pytest.mark.parametrize("seed", range(6))
def test_beams_count_only_the_sequences_returned(batch, telemetry, seed):
    output = models.llama(seed).generate(
        **batch,
        num_beams=4,
        num_return_sequences=2,
        max_new_tokens=6,
        sequence_bias=[[[5], 5.0]],
        eos_token_id=5,
        length_penalty=seed / 2,
    )
    rows = [row[6:] for row in output.tolist()]
    lengths = [row.index(5) + 1 if 5 in row else 6 for row in rows]
    reasons = tuple("stop" if 5 in row else "length" for row in rows)
    assert usage(only(telemetry)) == (11, sum(lengths), reasons)


@pytest.mark.parametrize("mode", ["greedy", "beam", "prompt lookup"])
@pytest.mark.parametrize(("ends_at", "expected"), [(3, "stop"), (4, "stop"), (5, "length")])
def test_an_end_token_at_the_limit_is_a_stop(model, telemetry, mode, ends_at, expected):
    model.generate(PROMPT, max_new_tokens=4, logits_processor=[EndAfter(ends_at)], **MODES[mode]())
    assert usage(only(telemetry)) == (5, min(ends_at, 4), (expected,))


def test_the_users_criteria_run_once_a_step_and_end_their_rows(model, batch, telemetry):
    criterion = StopAfter(2, 5, 99)
    model.generate(**batch, stopping_criteria=[criterion], **exactly(5))
    assert usage(only(telemetry)) == (11, 12, ("stop", "stop", "length"))
    assert criterion.calls == 5


def test_without_an_end_token_a_stopped_row_goes_on_producing(model, batch, telemetry):
    model.generation_config.eos_token_id = model.config.eos_token_id = None
    output = model.generate(**batch, stopping_criteria=[StopAfter(2, 4, 4)], max_new_tokens=9)
    assert usage(only(telemetry)) == (11, output[:, 6:].numel(), ("stop",) * 3)


@pytest.mark.parametrize("limit", [4, 9])
def test_stop_strings(model, telemetry, limit):
    tokenizer = models.tokenizer()

    def spell(input_ids, scores):
        scores[:, tokenizer.convert_tokens_to_ids("wxyz"[(input_ids.shape[1] - 5) % 4])] = 1e9
        return scores

    model.generate(
        PROMPT,
        stop_strings="yz",
        tokenizer=tokenizer,
        logits_processor=[spell],
        max_new_tokens=limit,
    )
    assert usage(only(telemetry)) == (5, 4, ("stop",))


def test_a_time_limit_is_a_timeout(model, telemetry):
    models.slow_down(model, itertools.repeat(0.05))
    output = model.generate(PROMPT, max_time=0.12, **exactly(50))
    assert usage(only(telemetry)) == (5, output.shape[1] - 5, ("timeout",))


def test_one_token_has_no_decode(model, telemetry):
    model.generate(PROMPT, **exactly(1))
    assert "llmstats.time_per_output_token" not in only(telemetry).attributes
    assert telemetry.spans("decode") == []
    assert telemetry.count("gen_ai.server.time_to_first_token") == 1


def test_inputs_embeds(model, batch, telemetry):
    embeds = model.get_input_embeddings()(batch["input_ids"])
    model.generate(inputs_embeds=embeds, attention_mask=batch["attention_mask"], **exactly(4))
    model.generate(inputs_embeds=embeds[:1], **exactly(4))
    assert [usage(request)[:2] for request in telemetry.requests()] == [(11, 12), (6, 4)]


@pytest.mark.parametrize("static", [False, True])
def test_a_prefilled_cache(model, telemetry, static):
    cache = transformers.DynamicCache(config=model.config)
    if static:
        cache = transformers.StaticCache(config=model.config, max_cache_len=32)
    with torch.no_grad():
        model(PROMPT[:, :3], **{CACHE: cache})
    model.generate(PROMPT, **{CACHE: cache}, **exactly(4))
    request, [prefill] = only(telemetry), telemetry.spans("prefill")
    assert usage(request)[:2] == (5, 4)
    assert request.attributes["gen_ai.usage.cache_read.input_tokens"] == 3
    assert prefill.attributes["llmstats.prefill.tokens_per_second"] == pytest.approx(
        2 / seconds(prefill)
    )


@pytest.mark.parametrize("beams", [1, 2])
def test_an_encoder_is_prefill_and_the_start_token_is_not_output(batch, telemetry, beams):
    model = models.t5()
    models.slow_down(model.encoder, [0.2])
    model.generate(**batch, num_beams=beams, max_new_tokens=5, logits_processor=[EndAfter(2, 3, 9)])
    assert usage(only(telemetry)) == (11, 10, ("stop", "stop", "length"))
    assert seconds(telemetry.spans("prefill")[0]) >= 0.2


@pytest.mark.parametrize(
    ("error", "outcome", "error_type"),
    [(ValueError("x"), "error", "ValueError"), (KeyboardInterrupt(), "cancelled", None)],
)
def test_a_failure_passes_through_with_the_tokens_so_far(
    model, batch, telemetry, error, outcome, error_type
):
    def fail(input_ids, scores):
        if input_ids.shape[1] == 9:
            raise error
        return scores

    with pytest.raises(type(error)) as raised:
        model.generate(**batch, max_new_tokens=9, logits_processor=[EndAfter(1, 9, 9), fail])
    assert raised.value is error
    request = only(telemetry)
    assert usage(request) == (11, 7, ("stop", outcome, outcome))
    assert request.attributes["llmstats.outcome"] == outcome
    assert request.attributes.get("error.type") == error_type
    assert telemetry.count("gen_ai.server.time_to_first_token") == (outcome != "error")


def test_a_call_that_is_refused_still_has_its_input_tokens(model, telemetry):
    with pytest.raises(ValueError, match="no_such_option"):
        model.generate(PROMPT, no_such_option=1)
    assert usage(only(telemetry)) == (5, None, ("error",))


def test_a_custom_loop_has_no_invented_figures(model, telemetry):
    model.generate(PROMPT, custom_generate=lambda model, input_ids, **_: input_ids, **exactly(3))
    assert usage(only(telemetry)) == (5, None, None)
    assert len(telemetry.spans()) == 1


def test_tokens_rise_during_a_generation(model, telemetry):
    seen = []

    def look(input_ids, scores):
        seen.append(telemetry.total("llmstats.tokens", {"gen_ai.token.type": "output"}))
        assert telemetry.total("llmstats.requests.active") == 1
        return scores

    model.generate(PROMPT, logits_processor=[look], **exactly(6))
    assert seen == [0, 0, 1, 2, 3, 4]
    assert telemetry.total("llmstats.requests.active") == 0


def test_compiling_makes_the_same_graphs_with_us_on_and_off(telemetry):
    def graphs():
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()
        model, made = models.llama(num_hidden_layers=1), []
        model.forward = torch.compile(model.forward, backend=lambda g, _: made.append(1) or g)
        output = model.generate(PROMPT, cache_implementation="static", **exactly(5))
        return len(made), dict(torch._dynamo.utils.counters["graph_break"]), output.tolist()

    on = graphs()
    otel_llmstats.uninstrument()
    assert on == graphs()
    assert on[0] > 0
    assert usage(only(telemetry)) == (5, 5, ("length",))


def test_models_still_copy_and_pickle_and_are_not_kept_alive(telemetry):
    model, prompt = models.llama(), PROMPT.clone()
    for twin in (copy.deepcopy(model).generate, pickle.loads(pickle.dumps(model.generate))):
        twin(prompt, **exactly(2))
    gc.disable()
    try:
        output = model.generate(prompt, **exactly(2))
        tensors = [weakref.ref(prompt), weakref.ref(output)]
        del prompt, output
        assert [tensor() for tensor in tensors] == [None, None]
    finally:
        gc.enable()
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None
    assert len(telemetry.requests()) == 3


def test_instrumenting_twice_counts_once_and_undoing_restores(model, telemetry):
    otel_llmstats.instrument()
    model.generate(PROMPT, **exactly(3))
    ours = vars(transformers.GenerationMixin)["generate"]
    otel_llmstats.uninstrument()
    assert vars(transformers.GenerationMixin)["generate"] is ours.__wrapped__
    model.generate(PROMPT, **exactly(3))
    assert telemetry.count(GAPS) == 2


def test_a_missing_private_hook_gives_a_request_without_phases(
    model, telemetry, monkeypatch, read_warnings
):
    otel_llmstats.uninstrument()
    monkeypatch.delattr(transformers.GenerationMixin, "_update_finished_beams")
    otel_llmstats.instrument()
    for _ in range(2):
        model.generate(PROMPT, **exactly(3))
    assert [usage(span) for span in telemetry.spans()] == [(5, None, None)] * 2
    [warning] = read_warnings()
    assert "_update_finished_beams" in warning


@pytest.mark.skipif(not hasattr(generation, "DeferredStopCheck"), reason="came with transformers 5")
@pytest.mark.parametrize(
    ("ends_at", "expected"),
    [(1, (1, "stop")), (4, (4, "stop")), (5, (5, "stop")), (9, (6, "length"))],
)
def test_the_deferred_stop_check_does_not_count_its_extra_step(
    model, telemetry, monkeypatch, ends_at, expected
):
    models.defer_stop_check(monkeypatch)
    output = model.generate(PROMPT, max_new_tokens=6, logits_processor=[EndAfter(ends_at)])
    tokens = output.shape[1] - 5
    assert usage(only(telemetry)) == (5, expected[0], (expected[1],))
    assert telemetry.count(GAPS) == expected[0] - 1
    assert tokens in (expected[0], expected[0] + 1)


def test_a_pending_request_leaves_its_tokens_to_the_request_that_claims_it(telemetry):
    pending_request = PendingRequest(Labels("chat", "transformers", "tiny"))
    pending_request.start(Context())
    pending_request.input_tokens = 3
    assert telemetry.total("llmstats.requests.active") == 1
    assert telemetry.total("llmstats.tokens") == 0
    assert pending_request.forget()
