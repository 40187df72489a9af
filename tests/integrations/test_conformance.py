"""The same assertions over every engine, each run by `otel-llmstats run` and exporting OTLP."""

import json
import sys
from typing import NamedTuple

import pytest

from otel_llmstats import catalogue as c
from otel_llmstats.integrations import ENGINES
from tests.utils import drivers, executorch, llama_cpp, models, otlp, vllm
from tests.utils.drivers import TOKENS
from tests.utils.otlp import attributes
from tests.utils.processes import ROOT, Programs


class Engine(NamedTuple):
    provider: str
    save: object
    python: object = lambda: sys.executable
    queues: bool = False


def weights_directory(directory):
    return [models.save(directory / "tiny")]


DRIVEN = {
    "Hand": Engine("custom", lambda _: []),
    "Generate": Engine("transformers", weights_directory),
    "Batching": Engine("transformers", weights_directory, queues=True),
    "OfflineVllm": Engine("vllm", weights_directory, vllm.python, queues=True),
    "AsyncVllm": Engine("vllm", weights_directory, vllm.python, queues=True),
    "ExecuTorch": Engine("executorch", executorch.save),
    "LlamaCpp": Engine(
        "llama.cpp", lambda directory: [llama_cpp.save(directory)], llama_cpp.python
    ),
}
REQUEST_SCENES = drivers.SCENES[1:]


class Run(NamedTuple):
    engine: Engine
    exported: otlp.Collector
    counts: dict
    warnings: list

    def spans(self, scene):
        expected = drivers.trace_id(scene).to_bytes(16, "big")
        return [span for _, span in self.exported.spans() if span.trace_id == expected]

    def request(self, scene):
        [span] = [span for span in self.spans(scene) if c.OUTCOME in attributes(span)]
        return span

    def facts(self, scene):
        return attributes(self.request(scene))

    def phases(self, scene):
        children = [s for s in self.spans(scene) if s.parent_span_id == self.request(scene).span_id]
        return {span.name: span for span in children}


EXTERNAL = ("OfflineVllm", "AsyncVllm", "LlamaCpp")


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(it, marks=pytest.mark.external if it in EXTERNAL else ()) for it in DRIVEN
    ],
)
def run(request, tmp_path_factory):
    engine, directory = DRIVEN[request.param], tmp_path_factory.mktemp(drivers.PROMPT)
    python = engine.python()
    with Programs(directory) as programs, otlp.Collector() as collector:
        program = programs.run(
            *(python, "-m", "otel_llmstats", "run", "--", python, "-m", "tests.utils.drivers"),
            *(request.param, *engine.save(directory)),
            env={**vllm.environment(directory), **collector.env},
        )
        counts = program.out.partition("\ncounts:")[2].partition("\n")[0]
        assert counts, program.out + program.err
    return Run(engine, collector, json.loads(counts), program.get_lines("warning"))


def seconds(span):
    return (span.end_time_unix_nano - span.start_time_unix_nano) / 1e9


def test_every_engine_is_driven_and_in_the_table():
    table = (ROOT / "docs/engines.md").read_text()
    names = {engine.distribution for engine in ENGINES} - {"torch"}
    providers = {engine.provider for engine in DRIVEN.values()} - {"custom"}
    assert len(providers) == len(names)
    for engine in ENGINES:
        if engine.distribution in names:
            rows = [row.split("|") for row in table.lower().splitlines() if row.startswith("| ")]
            tested = [row[2] for row in rows if engine.distribution in row[1]]
            assert any(engine.oldest in versions for versions in tested), engine.distribution


def test_the_load_is_in_the_callers_trace(run):
    [(_, load)] = run.exported.spans("load")
    assert load in run.spans("load") + run.spans("several tokens")  # some engines load on first use
    assert load.name == f"load {attributes(load)[c.MODEL]}"
    assert attributes(load)[c.PROVIDER] == run.engine.provider
    assert attributes(load)[c.MODEL] == run.facts("one token")[c.MODEL]
    assert seconds(load) > 0
    assert run.exported.count(c.LOAD_DURATION.name) == 1


def test_each_call_is_one_request_under_its_caller(run):
    assert run.warnings == []
    assert run.exported.count() == len(REQUEST_SCENES)
    for scene in REQUEST_SCENES:
        request, facts = run.request(scene), run.facts(scene)
        assert int.from_bytes(request.parent_span_id, "big") == drivers.CALLER_SPAN
        assert request.name == f"text_completion {facts[c.MODEL]}"
        assert facts[c.MODEL].startswith("tiny")
        assert facts[c.PROVIDER] == run.engine.provider


@pytest.mark.parametrize(("scene", "tokens"), [("several tokens", TOKENS), ("one token", 1)])
def test_counts_are_the_engines_own(run, scene, tokens):
    facts = run.facts(scene)
    assert [facts[c.INPUT_TOKENS], facts[c.OUTPUT_TOKENS]] == run.counts[scene]
    assert facts[c.OUTPUT_TOKENS] == tokens
    assert (facts[c.OUTCOME], facts[c.FINISH_REASONS]) == ("ok", ["length"])


def test_phases_follow_each_other_and_give_the_figures(run):
    request, facts = run.request("several tokens"), run.facts("several tokens")
    phases = run.phases("several tokens")
    order = ["queue"] * run.engine.queues + ["prefill", "decode"]
    assert set(phases) - {"tokenize"} == set(order)
    times = [
        at
        for name in order
        for at in (phases[name].start_time_unix_nano, phases[name].end_time_unix_nano)
    ]
    times = [request.start_time_unix_nano, *times, request.end_time_unix_nano]
    assert times == sorted(times)
    prefill_s, decode_s = seconds(phases["prefill"]), seconds(phases["decode"])
    computed = facts[c.INPUT_TOKENS] - facts.get(c.CACHED_TOKENS, 0)
    assert prefill_s <= facts[c.TTFT] <= seconds(request)
    assert facts[c.PREFILL_RATE] == pytest.approx(computed / prefill_s)
    assert facts[c.TPOT] == pytest.approx(decode_s / (TOKENS - 1))
    assert facts[c.DECODE_RATE] == pytest.approx((TOKENS - 1) / decode_s)
    assert facts[c.TPOT] <= facts[c.WORST_GAP] <= decode_s


def test_one_token_has_no_decode(run):
    assert "decode" not in run.phases("one token")
    assert run.facts("one token").keys() & {c.TTFT, c.TPOT, c.DECODE_RATE, c.WORST_GAP} == {c.TTFT}


def test_a_caller_that_leaves_is_no_error(run):
    facts = run.facts("cancelled")
    assert (facts[c.OUTCOME], facts[c.FINISH_REASONS]) == ("cancelled", ["cancelled"])
    assert facts[c.INPUT_TOKENS] == run.counts["one token"][0]
    assert facts[c.OUTPUT_TOKENS] >= 1
    assert c.ERROR_TYPE not in facts
    assert run.request("cancelled").status.code == 0


def test_a_failure_gives_its_type(run):
    facts, status = run.facts("failed"), run.request("failed").status
    assert (facts[c.OUTCOME], facts[c.FINISH_REASONS]) == ("error", ["error"])
    assert facts[c.ERROR_TYPE].endswith("Error")
    assert (status.code, status.message) == (status.STATUS_CODE_ERROR, "")
    assert run.exported.count(where={c.ERROR_TYPE: facts[c.ERROR_TYPE]}) == 1


def test_histograms_hold_what_the_spans_say(run):
    def agree(metric, values):
        points = run.exported.points(metric.name)
        assert sum(point.count for point in points) == len(values), metric.name
        assert sum(point.sum for point in points) == pytest.approx(sum(values)), metric.name
        assert all(tuple(point.explicit_bounds) == metric.buckets for point in points)

    def each(attribute, scenes=REQUEST_SCENES):
        return [run.facts(scene)[attribute] for scene in scenes if attribute in run.facts(scene)]

    def lengths(phase):
        return [seconds(span) for _, span in run.exported.spans(phase)]

    agree(c.REQUEST_DURATION, lengths("text_completion"))
    agree(c.QUEUE_DURATION, lengths("queue"))
    agree(c.PREFILL_DURATION, lengths("prefill"))
    agree(c.DECODE_DURATION, lengths("decode"))
    agree(c.TIME_TO_FIRST_TOKEN, each(c.TTFT, REQUEST_SCENES[:-1]))
    agree(c.TIME_PER_OUTPUT_TOKEN, each(c.TPOT, REQUEST_SCENES[:-1]))
    agree(c.REQUEST_INPUT_TOKENS, each(c.INPUT_TOKENS))
    agree(c.REQUEST_OUTPUT_TOKENS, each(c.OUTPUT_TOKENS))
    [gaps] = run.exported.points(c.INTER_TOKEN_LATENCY.name)
    assert gaps.count == sum(max(0, made - 1) for made in each(c.OUTPUT_TOKENS))
    assert gaps.sum == pytest.approx(sum(lengths("decode")))
    for kind, attribute in (("input", c.INPUT_TOKENS), ("output", c.OUTPUT_TOKENS)):
        [point] = run.exported.points(c.TOKENS.name, {c.TOKEN_TYPE: kind})
        assert point.as_int + point.as_double == sum(each(attribute))
    assert not any(point.as_int for point in run.exported.points(c.REQUESTS_ACTIVE.name))


def test_only_the_catalogues_names_and_no_text_are_exported(run):
    for _, span in run.exported.spans():
        assert attributes(span).keys() <= c.ATTRIBUTES.keys()
    assert not any(drivers.PROMPT.encode() in body for _, _, body in run.exported.received)
