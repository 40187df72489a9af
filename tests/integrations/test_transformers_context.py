"""What surrounds `generate`: loading, tokenizing, pipelines and threads."""

import os
import queue
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from opentelemetry.sdk.trace import TracerProvider

import otel_llmstats
from otel_llmstats.integrations.naming import model_name
from tests.utils import models
from tests.utils.processes import ROOT, require_program
from tests.utils.spans import is_child, seconds, usage

pytestmark = pytest.mark.usefixtures("instrumented")

THREE = {"max_new_tokens": 3, "min_new_tokens": 3}
PROMPT = torch.tensor([[3, 4, 5]])
CHAT = [{"role": "user", "content": "hello"}]
LOAD = "llmstats.model_load.duration"
span_named = TracerProvider().get_tracer("app").start_as_current_span


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return models.save(tmp_path_factory.mktemp("private") / "tiny-llama")


@pytest.fixture
def model():
    return models.llama()


@pytest.fixture
def tokenizer():
    return models.tokenizer()


def test_a_load_is_one_span_named_by_its_directory(directory, telemetry):
    model = transformers.AutoModelForCausalLM.from_pretrained(directory)
    model.generate(PROMPT, **THREE)
    [load] = telemetry.spans("load")
    assert dict(load.attributes) == {
        "gen_ai.provider.name": "transformers",
        "gen_ai.request.model": "tiny-llama",
        "llmstats.load.stage": "read",
        "llmstats.device": "cpu",
        "llmstats.dtype": "float32",
        "llmstats.parameters": sum(weights.numel() for weights in model.parameters()),
    }
    assert telemetry.total(LOAD) == pytest.approx(seconds(load))
    assert telemetry.requests()[0].name == "text_completion tiny-llama"


def test_only_the_first_move_to_another_device_is_a_transfer(directory, telemetry):
    model, _ = transformers.LlamaForCausalLM.from_pretrained(directory, output_loading_info=True)
    assert model.to("cpu").to(torch.float64).to("meta").to("meta") is model
    models.llama().to("meta")  # was never loaded
    stages = [
        (s.attributes["llmstats.load.stage"], s.attributes["llmstats.device"])
        for s in telemetry.spans()
    ]
    assert stages == [("read", "cpu"), ("transfer", "meta")]


def test_a_failed_load_raises_as_ever(tmp_path, telemetry):
    models.llama().config.save_pretrained(tmp_path)
    with pytest.raises(OSError, match="no file named"):
        transformers.LlamaForCausalLM.from_pretrained(tmp_path)
    assert telemetry.count(LOAD, {"error.type": "OSError"}) == 1


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ("org/model-1.5b", "org/model-1.5b"),
        ("gpt2", "gpt2"),
        ("/srv/customer/llama/", "llama"),
        ("customer/llama", "llama"),
        ("./missing/llama", "llama"),
        ("~/a/b/model.gguf", "model.gguf"),
        ("/cache/hub/models--org--model/snapshots/0a1b", "org/model"),
    ],
)
def test_model_names(tmp_path, monkeypatch, given, name):
    monkeypatch.chdir(tmp_path)
    os.makedirs("customer/llama")
    assert model_name(given) == name


def test_only_the_tokenizing_that_led_to_the_request_is_reported(model, tokenizer, telemetry):
    with span_named("http") as http:
        tokenizer("other", return_tensors="pt")
        began = time.time_ns()
        inputs = tokenizer("hello", return_tensors="pt")
        ended = time.time_ns()
        time.sleep(0.01)
        tokenizer("later", return_tensors="pt")
        model.generate(**inputs, **THREE, streamer=transformers.TextIteratorStreamer(tokenizer))
    [tokenize], [request] = telemetry.spans("tokenize"), telemetry.requests()
    assert began - 1e6 <= tokenize.start_time <= tokenize.end_time <= ended + 1e6
    assert is_child(tokenize, http)
    assert is_child(request, http)
    assert tokenize.end_time < request.start_time
    assert tokenize.links[0].context.span_id == request.context.span_id
    assert telemetry.total("llmstats.tokenize.duration") == pytest.approx(seconds(tokenize))


def test_tokenizing_is_reported_once_and_only_with_its_own_request(model, tokenizer, telemetry):
    tokenizer("xyz")  # the same shape as the prompt
    tokenizer(["a", "bc"], return_tensors="np")
    model.generate(PROMPT, **THREE)
    assert telemetry.spans("tokenize") == []
    ids = torch.tensor([tokenizer.encode("hello")])
    for _ in range(2):
        model.generate(ids, **THREE)
    assert len(telemetry.spans("tokenize")) == 1


def test_a_chat_template_makes_the_operation_chat(model, tokenizer, telemetry):
    model.generate(
        **tokenizer.apply_chat_template(CHAT, return_dict=True, return_tensors="pt"), **THREE
    )
    text = tokenizer.apply_chat_template(CHAT, tokenize=False)
    model.generate(**tokenizer([text], return_tensors="pt"), **THREE)
    model.generate(**tokenizer("plain", return_tensors="pt"), **THREE)
    operations = [span.attributes["gen_ai.operation.name"] for span in telemetry.requests()]
    assert operations == ["chat", "chat", "text_completion"]
    assert len(telemetry.spans("tokenize")) == 3


def test_pipelines(directory, telemetry):
    pipe = transformers.pipeline("text-generation", str(directory), device="cpu")
    pipe.tokenizer.padding_side = "left"
    pipe("hello", **THREE)
    pipe(CHAT, **THREE)
    pipe(["ab", "abcd"], batch_size=2, **THREE)
    assert [(span.name, *usage(span)[:2]) for span in telemetry.requests()] == [
        ("text_completion tiny-llama", 5, 3),
        ("chat tiny-llama", 6, 3),
        ("text_completion tiny-llama", 6, 6),
    ]
    assert telemetry.count(LOAD) == 1
    assert telemetry.count("llmstats.tokenize.duration") == 3


def test_streaming_from_a_thread_stays_in_the_callers_trace(model, tokenizer, telemetry):
    streamer = transformers.TextIteratorStreamer(tokenizer, timeout=60)
    with span_named("http") as http:
        options = {**tokenizer("hello", return_tensors="pt"), **THREE, "streamer": streamer}
        thread = threading.Thread(target=model.generate, kwargs=options)
        thread.start()
    assert "".join(streamer).startswith("hello")
    thread.join()
    assert [span.name for span in telemetry.spans() if is_child(span, http)] == [
        "tokenize",
        "text_completion LlamaForCausalLM",
    ]


def test_each_call_through_an_executor_has_its_own_caller(model, telemetry):
    callers = []
    with ThreadPoolExecutor(1) as pool:
        for name in ("first", "second"):
            with span_named(name) as caller:
                callers.append(caller)
                pool.submit(model.generate, PROMPT, **THREE).result()
        pool.submit(model.generate, PROMPT, **THREE).result()
    first, second, third = telemetry.requests()
    assert is_child(first, callers[0])
    assert is_child(second, callers[1])
    assert third.parent is None


def test_a_lasting_thread_does_not_keep_the_trace_that_started_it(model, telemetry):
    jobs = queue.Queue()

    def serve():
        while jobs.get():
            model.generate(PROMPT, **THREE)
            jobs.task_done()

    thread = threading.Thread(target=serve)
    with span_named("first") as first:
        thread.start()
        jobs.put(True)
        jobs.join()
    jobs.put(True)
    jobs.put(False)
    thread.join()
    assert [is_child(span, first) for span in telemetry.requests()] == [True, False]


def test_concurrent_requests_do_not_mix(model, telemetry):
    def generate(tokens):
        model.generate(PROMPT.repeat(1, tokens), max_new_tokens=tokens, min_new_tokens=tokens)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(generate, range(1, 13)))
    assert sorted(usage(span)[:2] for span in telemetry.requests()) == [
        (3 * n, n) for n in range(1, 13)
    ]


def test_undoing_restores_every_function():
    def functions():
        owners = (
            transformers.PreTrainedModel,
            transformers.PreTrainedTokenizerBase,
            threading.Thread,
        )
        return [dict(vars(owner)) for owner in (*owners, ThreadPoolExecutor)]

    otel_llmstats.uninstrument()
    before = functions()
    otel_llmstats.instrument()
    assert all(old != new for old, new in zip(before, functions(), strict=True))
    otel_llmstats.uninstrument()
    assert functions() == before


@pytest.mark.skipif(transformers.__version__ < "5", reason="this is the run that it starts")
@pytest.mark.external
def test_all_of_this_holds_on_the_oldest_transformers(programs):
    oldest = require_program(str(ROOT / ".envs/oldest-transformers"))
    env = {"PYTHONPATH": oldest, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    assert (
        programs.run_python("import transformers as t; print(t.__version__)", env=env).out[:4]
        == "4.57"
    )
    files = (
        ROOT / f"tests/integrations/test_transformers_{name}.py"
        for name in ("generate", "media", "context")
    )
    run = programs.start(
        sys.executable, "-m", "pytest", "-q", "-p", "pytest_timeout", *files, env=env
    )
    assert run.wait() == 0, run.out[-5000:]
