"""An exception in any function of ours never reaches the host, nor makes a count wrong."""

import inspect
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers

import otel_llmstats as llmstats
from otel_llmstats.client import get_client
from otel_llmstats.trace import spans
from tests.utils import models
from tests.utils.faults import break_function
from tests.utils.spans import usage

# The guard is the boundary itself. The entries are what the caller calls: they check arguments,
# note a clock reading, and hold the guards.
BOUNDARY = ("otel_llmstats.utils.", "otel_llmstats.api", "otel_llmstats.instrumentation.model")
ENTRIES = {"Request.__init__", "Request.__enter__", "Request.__exit__", "Request.token"}
ENTRIES |= {"Request.phase", "Load.__init__", "Load.__enter__", "Load.__exit__"}
ENTRIES |= {
    "is_compiling",
    "stream",
    "gpu_timer",
    "Timer.__init__",
    "Timer.__enter__",
    "Timer.__exit__",
}


def functions_called(work):
    """Each of our functions that `work` calls on its own thread."""
    codes = set()
    sys.setprofile(lambda frame, event, _: event == "call" and codes.add(frame.f_code))
    try:
        work()
    finally:
        sys.setprofile(None)
    codes = {code for code in codes if code.co_filename.startswith(llmstats.__path__[0])}
    ours = [module for name, module in sys.modules.items() if name.startswith("otel_llmstats.")]
    classes = [it for module in ours for it in vars(module).values() if inspect.isclass(it)]
    values = [it for owner in (*ours, *classes) for it in vars(owner).values()]
    functions = {inspect.unwrap(it) for it in values if inspect.isfunction(it)}
    return {
        it for it in functions if it.__code__ in codes and not it.__module__.startswith(BOUNDARY)
    }


@pytest.mark.engine
def test_transformers_returns_the_same_with_each_function_broken_in_turn(
    tmp_path, instrumented, telemetry, internal_errors
):
    directory, tokenizer = models.save(tmp_path), models.tokenizer()

    def work():
        model = transformers.LlamaForCausalLM.from_pretrained(directory).to("cpu")
        inputs = tokenizer(["abc", "a"], padding=True, return_tensors="pt")
        with ThreadPoolExecutor(1) as pool:
            pool.submit(int).result()
        (thread := threading.Thread()).start()
        thread.join()
        outputs = [
            model.generate(
                **inputs,
                max_new_tokens=4,
                num_beams=beams,
                logits_processor=[models.EndAfter(2, 9)],
            )
            for beams in (1, 2)
        ]
        return [output.tolist() for output in outputs]

    expected = work()
    functions = {it for it in functions_called(work) if it.__qualname__ != "is_compiling"}
    assert len(functions) > 30
    harmed = []
    for function in sorted(functions, key=lambda it: it.__qualname__):
        llmstats.flush()
        internal_errors.clear()
        try:
            with break_function(function):
                assert work() == expected
        except ZeroDivisionError:
            harmed.append(function.__qualname__)
        else:
            assert internal_errors, function
        get_client().active_requests.clear()
    assert harmed == []
    for request in telemetry.requests():
        read, made, _ = usage(request)
        assert (read or 4, made or 6) == (4, 6)
    internal_errors.clear()


def test_the_hand_api_goes_on_with_each_function_broken_in_turn(gpu, internal_errors):
    model = llmstats.Model("m", device="cuda")

    def work():
        with model.load():
            pass
        with model.request(input_tokens=1) as request:
            with request.phase("tokenize"), llmstats.gpu_timer("region"):
                pass
            request.token(2)
        return list(model.stream(["a", "bc"], count=len))

    harmed = []
    for function in functions_called(work):
        if function.__qualname__ not in ENTRIES:
            try:
                with break_function(function):
                    assert work() == ["a", "bc"]
            except ZeroDivisionError:
                harmed.append(function.__qualname__)
            for request in list(get_client().active_requests):
                request.cancel()
    llmstats.flush()
    internal_errors.clear()
    assert harmed == []


def test_an_error_in_a_span_is_logged_once_and_counted_and_spares_the_metrics(
    telemetry, internal_errors, read_warnings
):
    model = llmstats.Model("m")
    with break_function(spans.build_request_details):
        for _ in range(3):
            list(model.stream(range(2)))
        [warning] = read_warnings()
    assert "internal error" in warning
    list(model.stream(range(2)))
    assert len(telemetry.requests()) == 1
    assert telemetry.count("gen_ai.server.request.duration") == 4
    assert telemetry.total("llmstats.dropped", {"llmstats.drop.reason": "internal_error"}) == 3
    internal_errors.clear()


def test_the_suite_fails_a_test_that_swallows_an_error(programs):
    test = """
    from tests.conftest import *
    def test_swallowing():
        errors.call_safely(lambda: 1 / 0)
        otel_llmstats.flush()  # so that pytest captures the warning
    """
    env = {"PYTHONPATH": ":".join(sys.path)}
    done = programs.run(
        sys.executable, "-m", "pytest", programs.write_script(test, "test_it.py"), env=env, status=1
    )
    assert "1 passed, 1 error" in done.out
