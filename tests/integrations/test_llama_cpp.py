"""The real llama-cpp-python and its server, in the environment that has them."""

import json
import signal
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from otel_llmstats import catalogue
from tests.utils import llama_cpp as engine_utils
from tests.utils.otlp import attributes
from tests.utils.processes import find_free_port, wait_until

pytestmark = pytest.mark.external

PRELUDE = """
import json, sys, time
import llama_cpp, otel_llmstats
from otel_llmstats import testing

{before}
otel_llmstats.instrument()
CHAT = [dict(role="user", content="hi")]
said = []

def load(**options):
    return llama_cpp.Llama(sys.argv[1], verbose=False, n_threads=1, n_threads_batch=1, **options)

def steer(*plan):
    # One item a step: seconds to sleep, a token to force, or an exception to raise.
    steps = iter(plan)
    def processor(ids, scores):
        step = next(steps, 0.0)
        if isinstance(step, Exception):
            raise step
        if isinstance(step, int):
            scores[step] = 1e4
        else:
            time.sleep(step)
        return scores
    return llama_cpp.LogitsProcessorList([processor])

with testing.capture() as telemetry:
{body}
spans = [
    dict(span.attributes, name=span.name, seconds=(span.end_time - span.start_time) / 1e9)
    for span in telemetry.spans()
]
gaps = telemetry.count("llmstats.inter_token_latency")
print(json.dumps(dict(spans=spans, said=said, gaps=gaps)))
"""


class Seen:
    def __init__(self, program):
        self.program = program
        vars(self).update(json.loads(program.out.splitlines()[-1]))
        self.requests = [span for span in self.spans if catalogue.OUTCOME in span]

    def named(self, first_word):
        return [span for span in self.spans if span["name"].split()[0] == first_word]


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    return engine_utils.save(tmp_path_factory.mktemp("secret-customer"))


@pytest.fixture
def run(programs, gguf):
    def run(body, before=""):
        code = PRELUDE.format(before=before, body=textwrap.indent(textwrap.dedent(body), "    "))
        return Seen(programs.run(engine_utils.python(), programs.write_script(code), gguf))

    return run


def usage(facts):
    names = catalogue.INPUT_TOKENS, catalogue.OUTPUT_TOKENS, catalogue.FINISH_REASONS
    return tuple(facts.get(name) for name in names)


def usage_in(reply):
    counts = reply["usage"]
    reasons = [choice["finish_reason"] for choice in reply["choices"]]
    return counts["prompt_tokens"], counts["completion_tokens"], reasons


def test_counts_equal_usage_streamed_or_not(run):
    seen = run(f"""
        llama = load(no_perf=True)
        cases = [
            lambda: dict(max_tokens=7),
            lambda: dict(max_tokens=1),
            lambda: dict(logits_processor=steer(0.0, 0.0, {engine_utils.END})),
            lambda: dict(logits_processor=steer({engine_utils.END})),
            lambda: dict(logits_processor=steer(260, 259, 261), stop="ac"),
            lambda: dict(logits_processor=steer(3 + 0xC3, 3 + 0xA9), max_tokens=3),
            lambda: dict(stopping_criteria=lambda ids, _: len(ids) > 8),
        ]
        for options in cases:
            said.append(llama("hello", **options()))
            list(llama("hello", stream=True, **options()))
        said.append(llama.create_chat_completion(CHAT, max_tokens=4))
        list(llama.create_chat_completion(CHAT, max_tokens=4, stream=True))
    """)

    expected = [usage_in(reply) for reply in seen.said]
    assert [made for _, made, _ in expected] == [7, 1, 2, 0, 3, 3, 3, 4]
    assert [usage(request) for request in seen.requests[::2]] == expected
    assert [usage(request) for request in seen.requests[1::2]] == expected
    assert [it["name"] for it in seen.requests[-3:-1]] == [
        "text_completion tiny.gguf",
        "chat tiny.gguf",
    ]
    assert all(catalogue.TTFT in request for request in seen.requests)
    assert seen.gaps == 2 * sum(max(0, made - 1) for _, made, _ in expected)


def test_loads(run):
    seen = run("""
        load(), load(vocab_only=True)
        try:
            llama_cpp.Llama("secret/missing.gguf")
        except ValueError:
            pass
    """)

    good, failed = seen.spans
    facts = [good[name] for name in ("name", catalogue.PROVIDER, catalogue.DEVICE, catalogue.DTYPE)]
    assert facts == ["load tiny.gguf", "llama.cpp", "cpu", "f32"]
    assert good[catalogue.PARAMETERS] == 32 * (2 * len(engine_utils.VOCABULARY) + 3 + 7 * 32)
    assert (failed["name"], failed[catalogue.ERROR_TYPE]) == ("load missing.gguf", "ValueError")


def test_cached_tokens_are_reported_and_left_out_of_the_prefill_rate(run):
    seen = run("""
        llama = load()
        llama.set_cache(llama_cpp.LlamaRAMCache())
        for prompt in ("hello", "hello", "hello there", "xyz", "hello there"):
            llama(prompt, max_tokens=1)
    """)

    assert [it[catalogue.CACHED_TOKENS] for it in seen.requests] == [0, 5, 6, 1, 11]
    computed = [it[catalogue.PREFILL_RATE] * it["seconds"] for it in seen.named("prefill")]
    assert computed == pytest.approx([6, 1, 6, 3, 1])


def test_delays_come_out_in_the_right_phase_and_an_unread_stream_costs_nothing(run):
    seen = run("""
        llama = load(no_perf=True)
        stream = llama.create_chat_completion(
            CHAT, max_tokens=4, stream=True, logits_processor=steer(0.2, 0.0, 0.1)
        )
        time.sleep(0.3)
        began = time.perf_counter()
        list(stream)
        said.append(time.perf_counter() - began)
    """)

    [request], [tokenize], [prefill], [decode] = map(
        seen.named, ("chat", "tokenize", "prefill", "decode")
    )
    assert prefill["seconds"] >= 0.2
    assert decode["seconds"] >= decode[catalogue.WORST_GAP] >= 0.1
    assert request[catalogue.TTFT] >= tokenize["seconds"] + prefill["seconds"]
    assert request[catalogue.TPOT] == pytest.approx(decode["seconds"] / 3)
    assert request["seconds"] < seen.said[0] + 0.3


def test_each_way_to_end_gives_one_outcome(run):
    seen = run("""
        llama = load()
        stream = llama("hello", stream=True)
        next(stream), next(stream)
        stream.close()
        llama("never read", stream=True)
        for chunk in llama("hello", max_tokens=2, stream=True):
            if chunk["choices"][0]["finish_reason"]:
                break

        def fail(ids, _):
            if len(ids) > 8:
                raise KeyError("secret")

        for call in (
            lambda: llama("hello", stopping_criteria=fail),
            lambda: list(llama("hello", stopping_criteria=fail, stream=True)),
            lambda: llama.create_chat_completion([dict(role="user", content="a" * 600)]),
        ):
            try:
                call()
            except Exception as error:
                said.append(type(error).__name__)
    """)

    assert [usage(request) for request in seen.requests] == [
        (6, 2, ["cancelled"]),
        (None, None, ["cancelled"]),
        (6, 2, ["length"]),
        (6, 3, ["error"]),
        (6, 3, ["error"]),
        (601, None, ["error"]),
    ]
    assert seen.said == ["KeyError", "KeyError", "ValueError"]
    assert [request[catalogue.ERROR_TYPE] for request in seen.requests[3:]] == seen.said
    assert "secret" not in json.dumps(seen.spans)


def test_drafts_and_a_handlers_own_calls_are_part_of_one_request(run):
    seen = run("""
        from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

        drafting = load(draft_model=LlamaPromptLookupDecoding(num_pred_tokens=3))
        said.append(drafting("abcabcabc", max_tokens=20))

        def twice(llama, **_):
            replies = [llama(prompt, max_tokens=3) for prompt in ("abc", "abd")]
            return dict(replies[1], usage=dict(prompt_tokens=8, completion_tokens=6))

        def as_for_images(llama, **_):
            llama.reset()
            llama.eval([1, 260, 261, 262])
            return llama([1, 260, 261, 262], max_tokens=2)

        for handler in (twice, as_for_images):
            said.append(load(chat_handler=handler).create_chat_completion(CHAT))
    """)

    assert [usage(request) for request in seen.requests] == [usage_in(it) for it in seen.said]
    _, twice, with_images = seen.requests
    assert not {catalogue.TPOT, catalogue.DECODE_RATE} & twice.keys()
    assert with_images[catalogue.CACHED_TOKENS] == 0
    prefill = seen.named("prefill")[2]
    assert prefill[catalogue.PREFILL_RATE] * prefill["seconds"] == pytest.approx(4)


def test_replies_and_pickles_are_unchanged_and_uninstrument_undoes_it_all(run):
    seen = run("""
        import pickle

        said.append(pickle.loads(pickle.dumps(load()))("hello", seed=1)["choices"])
        otel_llmstats.uninstrument()
        said.append(load()("hello", seed=1)["choices"])
        names = ("__init__", "create_completion", "create_chat_completion", "eval", "generate")
        assert not any(hasattr(getattr(llama_cpp.Llama, name), "__wrapped__") for name in names)
    """)
    assert seen.said[0] == seen.said[1]
    assert len(seen.requests) == 1


def test_an_unknown_version_gives_counts_without_phases_and_one_warning(run):
    seen = run(
        """
        llama_cpp.llama_cpp.llama_vocab_is_eog = hidden
        llama = load()
        said += [llama("hello", max_tokens=3) for _ in range(2)]
        """,
        before='hidden = vars(llama_cpp.llama_cpp).pop("llama_vocab_is_eog")',
    )
    assert [usage(request) for request in seen.requests] == [usage_in(it) for it in seen.said]
    assert [span["name"].split()[0] for span in seen.spans] == ["load", *["text_completion"] * 2]
    assert len(seen.program.get_lines("warning")) == 1


def test_the_server(programs, collector, gguf):
    port = find_free_port()
    url = f"http://127.0.0.1:{port}/v1"
    server = programs.start(
        *(
            engine_utils.program("otel-llmstats"),
            "run",
            "--",
            engine_utils.python(),
            "-m",
            "llama_cpp.server",
        ),
        *("--model", gguf, "--host", "127.0.0.1", "--port", port, "--interrupt_requests", "false"),
        *("--n_threads", 1, "--n_threads_batch", 1, "--n_ctx", 20_000),
        env={**collector.env, "OTEL_BSP_SCHEDULE_DELAY": 50},
    )
    wait_until(lambda: requests.get(f"{url}/models").ok)

    def post(path, **body):
        return requests.post(f"{url}/{path}", json=body, stream=body.get("stream"))

    def reported(count):
        def spans():
            return [it for _, it in collector.spans() if catalogue.OUTCOME in attributes(it)]

        wait_until(lambda: len(spans()) >= count)
        return spans()

    chat = [{"role": "user", "content": "hi"}]
    replies = [
        post("completions", prompt="hello", max_tokens=5).json(),
        post("chat/completions", messages=chat, max_tokens=6).json(),
    ]
    assert "[DONE]" in post("chat/completions", messages=chat, max_tokens=6, stream=True).text
    served = [usage(attributes(span)) for span in reported(3)]
    assert served == [usage_in(reply) for reply in (*replies, replies[1])]

    # One client holds the model and then leaves, while another waits for it.
    with ThreadPoolExecutor() as pool:
        with post("completions", prompt="a", max_tokens=19_000, stream=True) as holding:
            next(holding.iter_lines())
            waiting = pool.submit(post, "completions", prompt="b", max_tokens=2)
        assert waiting.result().ok
    left, waited = reported(5)[3:]
    assert attributes(left)[catalogue.OUTCOME] == "cancelled"
    assert 0 < attributes(left)[catalogue.OUTPUT_TOKENS] < 19_000
    [queue] = [it for _, it in collector.spans("queue") if it.parent_span_id == waited.span_id]
    assert queue.start_time_unix_nano == waited.start_time_unix_nano
    assert queue.end_time_unix_nano >= left.end_time_unix_nano

    server.send_signal(signal.SIGINT)
    server.wait(60)
    assert collector.count() == collector.count("llmstats.queue.duration") == 5
    assert collector.count("llmstats.model_load.duration") == 1
