"""The child process: loads the model and measures its cases, until one fails."""

from __future__ import annotations

import importlib
import os
from collections.abc import Iterator

import otel_llmstats
from otel_llmstats import config
from otel_llmstats.client import get_client
from otel_llmstats.records import LoadRecord, get_error_type
from otel_llmstats.tools import results
from otel_llmstats.tools.benchmark import background_load, compilation, machine
from otel_llmstats.tools.benchmark.plan import (
    BackgroundLoad,
    Case,
    Compiled,
    Described,
    Event,
    Failed,
    Plan,
    Refused,
    Sampled,
    Started,
)
from otel_llmstats.tools.benchmark.target import CaseError, Target, observed
from otel_llmstats.tools.errors import UsageError, first_line

_TARGETS = {
    "transformers": "transformers_model",
    "llama.cpp": "gguf_model",
    "executorch": "pte_model",
    "torch": "torch_module",
}


def run(plan: Plan) -> Iterator[Event]:
    target = None
    try:
        _start_telemetry(plan)
        target = importlib.import_module(f"{__package__}.{_TARGETS[plan.kind]}").Model(plan)
        origin = machine.origin(target, get_client().get_settings().identity)
        yield Described(origin, None)
        yield from _append_background_load(None, _loads(target))
        machine.keep_out_of_collections(target.device)
        for case in plan.cases:
            yield Started(case)
            yield from _append_background_load(case, _case(target, case, origin))
    except UsageError as error:
        yield Refused(str(error))
    except Exception as error:
        kind = type(error).__name__ if isinstance(error, CaseError) else get_error_type(error)
        yield Failed(kind, target.explain(error) if target else first_line(error))
    otel_llmstats.flush()  # an exit waits only a moment for a slow collector


def _start_telemetry(plan: Plan) -> None:
    if config.read_settings().routes["metrics"].exporters == ("stderr",):
        # Its summary counts warm-ups, and so would contradict the table that follows it.
        os.environ.setdefault("OTEL_METRICS_EXPORTER", "none")
    otel_llmstats.configure(**plan.telemetry)
    otel_llmstats.instrument()


def _append_background_load(case: Case | None, events: Iterator[Event]) -> Iterator[Event]:
    """The measurement restarts after a compile, whose subprocesses are not background load."""
    start, has_samples = background_load.read_cpu_times(), False
    for event in events:
        yield event
        if isinstance(event, Sampled):
            has_samples = True
        elif isinstance(event, Compiled):
            start = background_load.read_cpu_times()
    share = background_load.compute_background_load(start, background_load.read_cpu_times())
    if has_samples and share is not None:
        yield BackgroundLoad(case, share)


def _loads(target: Target) -> Iterator[Event]:
    observed(target.load)  # not a sample: it also imports, downloads and fills the page cache
    for _ in range(target.plan.loads):
        target.unload()
        machine.keep_out_of_collections(target.device)
        loads = (it for it in observed(target.load) if isinstance(it, LoadRecord))
        for time_ms in results.load_samples(loads):
            yield Sampled(None, target.plan.variants[0], {results.LOAD_TIME: time_ms})


def _case(target: Target, case: Case, origin: results.Origin) -> Iterator[Event]:
    plan = target.plan
    runners = target.runners(case)
    yield Described(origin, target.dtype)
    if plan.compile:
        yield from compilation.compile_all(target, case, runners)
    machine.release_memory(target.device)
    for runner in runners.values():
        for _ in range(plan.warmup):
            runner.sample()
    order = list(runners.items())
    for _ in range(plan.repeat):
        for variant, runner in order:
            # Two variants side by side share the memory, so neither has a peak of its own.
            peak_bytes = machine.watch_memory(target.device) if len(order) == 1 else None
            figures = runner.sample()
            if peak_bytes:
                figures[results.PEAK_MEMORY] = peak_bytes() / 2**20
            yield Sampled(case, variant, figures)
        order.reverse()  # so that a drift in the machine's speed favours neither
