"""Compile spans, metrics and lines, from real runs of torch.compile."""

import asyncio
import functools
import re
import sys
import threading
import time

import pytest
import torch
import torch._dynamo
from hypothesis import given, strategies
from opentelemetry.sdk.trace import TracerProvider

import otel_llmstats
from otel_llmstats.integrations.compiler import reasons
from tests.utils import models
from tests.utils.processes import LLMSTATS, require_program
from tests.utils.spans import is_child, seconds

DURATION, FUSIONS = "llmstats.compile.duration", "llmstats.compile.fusions"
LOAD = "llmstats.model_load.duration"
SECRET = "swordfish"


@pytest.fixture(autouse=True)
def fresh_compiler(instrumented):
    torch._dynamo.reset()
    yield
    torch._dynamo.reset()


def compiled(function, **options):
    return torch.compile(function, **{"backend": "eager", **options})


def slow_backend(graph, example_inputs):
    time.sleep(0.2)
    return graph.forward


def facts(span):
    return {name.removeprefix("llmstats.compile."): it for name, it in span.attributes.items()}


def double(x):
    return x * 2


def test_a_compile_and_a_recompile(telemetry):
    function = compiled(double)
    for size in (5, 5, 7, 9):  # the third makes the size dynamic
        function(torch.ones(2, size))
    first, second = telemetry.spans("compile")
    common = {
        "function": "double",
        "location": f"test_compiles.py:{double.__code__.co_firstlineno}",
        "graph_breaks": 0,
        "fusions": "none",
    }
    assert facts(first) == {**common, "recompile": False}
    why = "x dimension 1 changed from 5 to 7"
    assert facts(second) == {**common, "recompile": True, "reason": why}
    for recompile, span in ((False, first), (True, second)):
        where = {"llmstats.compile.recompile": recompile}
        assert telemetry.count(DURATION, where) == 1
        assert telemetry.total(DURATION, where) == pytest.approx(seconds(span))


def test_it_survives_a_reset_and_stops_when_told(telemetry):
    compiled(double)(torch.ones(2))
    torch._dynamo.reset()
    compiled(double)(torch.ones(2))
    otel_llmstats.uninstrument()
    compiled(double)(torch.ones(3))
    assert [facts(span)["recompile"] for span in telemetry.spans("compile")] == [False, False]
    assert not hasattr(torch._dynamo.metrics_context.MetricsContext.__exit__, "__wrapped__")


def decorated(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)

    return wrapper


@pytest.mark.parametrize("decorator", [lambda function: function, decorated, torch.no_grad()])
def test_a_module_is_named_by_its_class(telemetry, decorator):
    class Block(torch.nn.Module):
        forward = decorator(lambda self, x: x + 1)

    compiled(Block())(torch.ones(2))
    [span] = telemetry.spans("compile")
    assert facts(span)["function"] == "Block.forward"
    assert facts(span)["location"].startswith("test_compiles.py:")


def test_a_transformers_model_is_named_by_its_class(telemetry):
    torch.compile(models.llama(num_hidden_layers=1), backend="eager")(torch.tensor([[1, 2]]))
    assert facts(telemetry.spans("compile")[0])["function"] == "LlamaForCausalLM.forward"


def test_what_torch_wraps_keeps_its_name(telemetry):
    for function in (torch.nn.Tanh(), torch.nn.ReLU().forward, torch.no_grad()(double)):
        torch._dynamo.reset()
        compiled(function)(torch.ones(2))
    names = [facts(span)["function"] for span in telemetry.spans("compile")]
    assert names == ["Tanh.forward", "ReLU.forward", "double"]


def prints(x):
    print(end="")
    return x * 2


def branches(x):
    if x.sum() > 0:
        return x * 2
    return x


@pytest.mark.parametrize("function", [prints, branches])
def test_graph_breaks(telemetry, function):
    compiled(function)(torch.ones(2))
    broken, resumed = map(facts, telemetry.spans("compile"))
    assert (broken["graph_breaks"], resumed["graph_breaks"]) == (1, 0)
    line = function.__code__.co_firstlineno + 1
    assert broken["graph_break_location"] == f"test_compiles.py:{line}"


def test_a_function_that_torch_gives_up(telemetry):
    def loops(x):
        for _ in range(2):
            x = x + 1
            print(end="")
        return x

    assert compiled(loops)(torch.zeros(1)) == 2
    [span] = telemetry.spans("compile")
    assert (facts(span)["graph_breaks"], facts(span)["abandoned"]) == (1, "Unsupported")


def test_a_failed_compile_raises_as_before(telemetry):
    def broken_backend(graph, example_inputs):
        raise ValueError(SECRET)

    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=SECRET):
        compiled(double, backend=broken_backend)(torch.ones(2))
    [span] = telemetry.spans("compile")
    assert facts(span)["abandoned"] == "BackendCompilerFailed"
    assert SECRET not in span.to_json()


def test_past_the_recompile_limit_nothing_is_compiled(telemetry):
    function = compiled(double, dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=2):
        for size in range(2, 6):
            function(torch.ones(size))
    assert telemetry.count(DURATION) == 2


def test_a_backward_graph(telemetry):
    compiled(double, backend="aot_eager")(torch.ones(2, requires_grad=True)).sum().backward()
    forward, backward = map(facts, telemetry.spans("compile"))
    assert "backward" not in forward
    assert (backward["function"], backward["backward"]) == ("double", True)


@pytest.mark.external
def test_graph_and_recompile_counts_are_unchanged(programs):
    script = programs.write_script("""
        import gc, torch
        from torch._dynamo.utils import counters

        @torch.compile(backend="aot_eager")
        def step(x):
            loss = (x * 2).sum()
            loss.backward()  # compiled while Dynamo is looking for frames
            gc.collect(0)
            return loss + 1

        for size in (2, 3, 4):
            step(torch.ones(size, requires_grad=True))
        print(counters["frames"], counters["stats"], counters["graph_break"].total())
    """)
    plain = programs.run(sys.executable, script)
    watched = programs.run(LLMSTATS, "run", "--", sys.executable, script)
    assert watched.out == plain.out
    assert "unique_graphs" in plain.out
    lines = "\n".join(watched.get_lines("compile"))
    assert "recompile: x dimension 0 changed from 2 to 3  graph break at script_0.py:8" in lines
    assert "step  script_0.py:5  backward" in lines
    assert re.search(r"torch.compile +compile .*\n +recompile ", watched.err)


def test_the_parent_is_the_request_else_the_current_span(telemetry):
    function = compiled(double, dynamic=False)
    with TracerProvider().get_tracer("app").start_as_current_span("handler") as handler:
        function(torch.ones(2))
        with otel_llmstats.Model("m").request():
            function(torch.ones(3))
    outside, inside = telemetry.spans("compile")
    assert is_child(outside, handler)
    assert is_child(inside, *telemetry.requests())


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_a_compile_late_in_a_stream(telemetry, monkeypatch, kind):
    monkeypatch.setattr("otel_llmstats.instrumentation.timer.is_in_use", False)
    model = otel_llmstats.Model("m")

    def tokens():
        yield from (1, 2)
        yield compiled(double)(torch.ones(2))

    async def async_tokens():
        for token in tokens():
            yield token

    async def consume():
        return [token async for token in model.stream(async_tokens())]

    assert len(asyncio.run(consume()) if kind == "async" else list(model.stream(tokens()))) == 3
    [request], [span] = telemetry.requests(), telemetry.spans("compile")
    assert is_child(span, request)
    assert request.attributes["llmstats.stall.worst_gap.compile"] == pytest.approx(seconds(span))


def test_compile_time_is_not_load_time(telemetry):
    started = time.perf_counter()
    with otel_llmstats.Model("m").load():
        time.sleep(0.05)
        compiled(double, backend=slow_backend)(torch.ones(2))
    elapsed_s = time.perf_counter() - started
    [load], [span] = telemetry.spans("load"), telemetry.spans("compile")
    assert seconds(span) >= 0.2
    assert 0.05 <= seconds(load) <= elapsed_s - seconds(span)
    assert telemetry.total(LOAD) == pytest.approx(seconds(load))


def test_another_threads_compile_is_not_taken_from_a_load(telemetry):
    thread = threading.Thread(target=compiled(double, backend=slow_backend), args=[torch.ones(2)])
    with otel_llmstats.Model("m").load():
        thread.start()
        thread.join()
    [load], [span] = telemetry.spans("load"), telemetry.spans("compile")
    assert seconds(load) >= seconds(span)


def takes_anything(x, option=None, **kwargs):
    if isinstance(option, dict):
        return x + sum(option.values())
    return x + len(option or ()) + sum(kwargs.values())


ONES = torch.ones(2, 3)


@pytest.mark.parametrize(
    ("before", "after", "reason"),
    [
        ({"x": ONES}, {"x": ONES[0]}, "x changed from 2 to 1 dimensions"),
        ({"x": ONES}, {"x": ONES.double()}, "x changed from Float to Double"),
        ({"x": ONES}, {"x": torch.ones(3, 2).T}, "x stride 0 changed from 3 to 1"),
        ({"x": ONES}, {"x": ONES.clone().requires_grad_()}, "x.requires_grad changed"),
        ({"option": SECRET}, {"option": SECRET * 2}, "option changed"),
        ({"option": [1]}, {"option": [1, 2]}, "the length of option changed"),
        ({"option": [1]}, {"option": (1,)}, "the type of option changed"),
        ({"mask": ONES + 1}, {"mask": ONES[:1]}, "mask dimension 0 changed from 2 to 1"),
        (
            {"option": {SECRET: ONES}},
            {"option": {SECRET: ONES[:1]}},
            "option[...] dimension 0 changed from 2 to 1",
        ),
    ],
)
def test_reasons_give_shapes_and_never_values(telemetry, before, after, reason):
    for arguments in (before, after):
        compiled(takes_anything)(**{"x": ONES, **arguments})
    span = telemetry.spans("compile")[-1]
    assert facts(span)["reason"] == reason
    assert SECRET not in span.to_json()


def test_a_reason_for_each_earlier_graph_up_to_three(telemetry):
    for size in range(2, 7):
        compiled(double, dynamic=False)(torch.ones(size))
    reason = facts(telemetry.spans("compile")[-1])["reason"]
    assert reason.split("; ") == [f"x dimension 0 changed from {was} to 6" for was in (5, 4, 3)]


def test_reasons_for_a_dynamic_size_and_for_global_state(telemetry):
    function = compiled(double, dynamic=True)
    function(torch.ones(4))
    function(torch.ones(1))
    with torch.no_grad():
        function(torch.ones(1))
    assert [facts(span).get("reason") for span in telemetry.spans("compile")] == [
        None,
        "x dimension 0 is outside the compiled range",
        "torch's grad_mode changed",
    ]


GUARDS = [
    "text == {}  # {}",
    "{} == text",
    "not ___dict_contains({}, table)",
    "table[{}].field == {}",
    "self.args[{}] == 1",
    "self.kwargs[{}] == 1",
    "len(table[{}]) == 2",
    "tensor 'table[{}]' size mismatch at index 0. expected 1, actual 2",
    "KeyError on table[{}]",
    "list(dict.keys(table))[0] == {}",
    "something new from torch: {}",
]


@given(strategies.sampled_from(GUARDS), strategies.text(), strategies.text())
def test_no_value_in_any_guard_gets_through(guard, before, after):
    value = repr(before + SECRET + after)
    assert SECRET not in reasons.explain(["0/0: " + guard.format(value, value)])


class Towers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.towers = torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(6))

    def forward(self, inputs):
        return [tower(x) for tower, x in zip(self.towers, inputs, strict=True)]


@pytest.mark.external
def test_inductor_fuses_and_a_cached_compile_does_not_say_none(telemetry, monkeypatch, tmp_path):
    require_program("g++" if sys.platform == "linux" else "clang++")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    options = {"pre_grad_fusion_options": {"batch_linear": {}}, "compile_threads": 1}
    model, inputs = Towers(), [torch.randn(4, 8) for _ in range(6)]
    for _ in range(2):
        torch._dynamo.reset()
        with torch.no_grad():
            torch.compile(model, options=options)(inputs)
    cold, cached = map(facts, telemetry.spans("compile"))
    assert (cold["cache"], cold["fusions"]) == ("miss", "batch_linear=1")
    assert (cached["cache"], cached.get("fusions")) == ("hit", None)
    assert telemetry.total(FUSIONS, {"llmstats.compile.pass": "batch_linear"}) == 1


def test_under_run_the_compiler_is_left_unimported_and_then_silent(programs):
    script = programs.write_script("""
        import sys, torch, otel_llmstats
        assert "torch._dynamo" not in sys.modules
        import torch._dynamo
        assert "torch._inductor.compile_fx" not in sys.modules
        assert "otel_llmstats.integrations.compiler.hooks" in sys.modules
        assert otel_llmstats.flush()
    """)
    assert programs.run(LLMSTATS, "run", "--", sys.executable, script).err == ""
