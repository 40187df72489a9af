"""`bench`: measure a model over a grid of sizes, and write benchmark records."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from otel_llmstats.cli import options, outputs
from otel_llmstats.tools.errors import UsageError

if TYPE_CHECKING:
    from otel_llmstats.tools.benchmark.benchmark_results import BenchmarkResults
    from otel_llmstats.tools.benchmark.plan import Kind, Plan

MAX_CASES = 1000
MAX_NUMBER = 2**31 - 1

_TOKENS = ("prompt_tokens", "new_tokens")
_TORCH = ("batch_size", "dtype", "compile", "batch_fusion", "device", "threads")
# What each kind of model is called, and the options that it takes among those that not all do.
_KINDS = {
    "transformers": ("a transformers model", (*_TOKENS, *_TORCH, "loads", "random_weights")),
    "llama.cpp": ("a GGUF", (*_TOKENS, "loads", "device", "threads")),
    "executorch": ("a .pte", (*_TOKENS, "loads", "tokenizer")),
    "torch": ("module:factory", _TORCH),
}


def _at_least(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= MAX_NUMBER):
            raise argparse.ArgumentTypeError(
                f"{text!r} is not a whole number from {least} to {MAX_NUMBER}"
            )
        return int(text)

    return parse


def add_to(commands: options.Commands) -> None:
    summary = "measure a model over a grid of sizes, and write benchmark records"
    parser = commands.add_parser(
        "bench", help=summary, description=summary, epilog="Exits 1 if a case fails."
    )
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="a transformers hub name or directory, a .gguf, a .pte, or module:factory, a function "
        "that returns a torch module and example inputs",
    )
    add = parser.add_argument_group("cases").add_argument
    for name, default in (("prompt-tokens", 128), ("new-tokens", 32), ("batch-size", 1)):
        add(f"--{name}", metavar="N", nargs="+", type=_at_least(1), help=f"default: {default}")
    add("--repeat", metavar="N", type=_at_least(1), default=12, help="runs of each (default: 12)")
    add("--warmup", metavar="N", type=_at_least(0), default=2, help="runs before (default: 2)")
    add("--loads", metavar="N", type=_at_least(0), help="timed loads, after a first (default: 5)")

    add = parser.add_argument_group("model").add_argument
    add("--device", help="such as cpu or cuda:1 (default: the accelerator, if there is one)")
    add("--dtype", choices=["float32", "bfloat16", "float16"])
    add("--threads", metavar="N", type=_at_least(1), help="default: the engine's")
    add("--random-weights", action="store_const", const=True, help="read only the configuration")
    add("--tokenizer", metavar="FILE", help="for a .pte (default: the tokenizer.* beside it)")
    add("--compile", action="store_const", const=True, help="run under torch.compile")
    add(
        "--batch-fusion",
        metavar="PASS,...",
        nargs="?",
        const="",
        help="compile with and without inductor's batch fusion passes (default: all of them)",
    )

    add = parser.add_argument_group("results").add_argument
    add("-o", "--output", metavar="FILE", type=outputs.records_file, help="write v3 records")
    add("--plot", metavar="FILE", type=outputs.plot_file, help="draw them, as .png, .svg or .pdf")
    options.add_telemetry_options(parser)
    parser.set_defaults(main=main)


def _check(args: argparse.Namespace, kind: Kind) -> None:
    called, taken = _KINDS[kind]
    for name in dict.fromkeys(name for _, names in _KINDS.values() for name in names):
        value = getattr(args, name)
        if value is not None and name not in taken and (name, value) != ("batch_size", [1]):
            raise UsageError(f"--{name.replace('_', '-')} does not apply to {called}")
    is_path = kind in ("llama.cpp", "executorch") or args.model.startswith(("/", "./", "../"))
    if is_path and kind != "torch" and not os.path.exists(args.model):
        raise UsageError(f"there is no file or directory {args.model!r}")
    if kind == "transformers":
        options.require("transformers", "transformers", "torch")
    elif kind == "torch":
        options.require("torch", "torch")
    if args.batch_fusion is not None:
        options.require("bench", "scipy")
    if args.plot:
        options.require("bench", "matplotlib")


def _plan(args: argparse.Namespace) -> Plan:
    from otel_llmstats.tools.benchmark.plan import Case, Plan, kind_of

    kind = kind_of(args.model)
    _check(args, kind)
    defaults = (None, None, None) if kind == "torch" else (128, 32, 1)
    given = args.prompt_tokens, args.new_tokens, args.batch_size
    axes = [dict.fromkeys(sizes or [usual]) for sizes, usual in zip(given, defaults, strict=True)]
    if math.prod(map(len, axes)) > MAX_CASES:
        raise UsageError(f"the grid has more than {MAX_CASES} cases")
    passes = None if args.batch_fusion is None else args.batch_fusion.replace(",", " ").split()
    loads = 5 if args.loads is None else args.loads
    return Plan(
        args.model,
        kind,
        tuple(itertools.starmap(Case, itertools.product(*axes))),
        repeat=args.repeat,
        warmup=args.warmup,
        loads=0 if args.random_weights or kind == "torch" else loads,
        device=args.device,
        dtype=args.dtype,
        threads=args.threads,
        tokenizer=args.tokenizer,
        random_weights=bool(args.random_weights),
        compile=bool(args.compile) or passes is not None,
        passes=None if passes is None else tuple(passes),
        telemetry=options.telemetry_arguments(args),
    )


def main(args: argparse.Namespace) -> int:
    from otel_llmstats.tools import files
    from otel_llmstats.tools.benchmark import progress, supervisor
    from otel_llmstats.tools.benchmark.benchmark_results import BenchmarkResults
    from otel_llmstats.tools.results import Origin

    settings = options.read_settings(args).checked()
    if settings.disabled:
        raise UsageError("bench cannot measure while OTEL_SDK_DISABLED is true")
    plan = _plan(args)
    files.check_writable(args.output, args.plot)
    findings = BenchmarkResults(plan, Origin(settings.tags))
    bar = "stderr" not in settings.routes["traces"].exporters  # else each run prints its line
    try:
        with options.sigterm_as_ctrl_c(), contextlib.closing(supervisor.run(plan)) as events:
            for event in progress.shown(events, plan, bar=bar):
                findings.add(event)
    finally:
        if findings.samples or findings.failures:
            _deliver(findings, args.output, args.plot)
    return 1 if findings.failures else 0


def _deliver(findings: BenchmarkResults, output: Path | None, picture: Path | None) -> None:
    from otel_llmstats.tools import results
    from otel_llmstats.tools.benchmark import plot, report

    try:
        if output:
            results.write(output, findings.records())
    finally:
        outputs.show(report.text(findings))
    if picture and findings.metrics:
        plot.draw(findings, picture)
