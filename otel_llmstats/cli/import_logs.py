"""`import`: ExecuTorch and llama.cpp logs to telemetry and benchmark records."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from otel_llmstats.cli import options, outputs
from otel_llmstats.tools.errors import UsageError
from otel_llmstats.utils import stderr
from otel_llmstats.utils.text import escape_control_characters

if TYPE_CHECKING:
    from otel_llmstats.tools.log_import.importer import Importer
    from otel_llmstats.tools.log_import.source import Source


def add_to(commands: options.Commands) -> None:
    summary = "turn ExecuTorch and llama.cpp logs into telemetry and benchmark records"
    parser = commands.add_parser(
        "import",
        help=summary,
        description=summary,
        epilog="Job and device come from these options alone, never from this machine. "
        "Exits 1 if a log shows a crash, and 2 if one has no runs or is of an unsupported program.",
    )
    parser.add_argument("logs", nargs="+", metavar="LOG", help="a file, or - for standard input")
    parser.add_argument("--model", metavar="NAME", help="default: the file that the log names")
    parser.add_argument(
        "-o", "--output", metavar="FILE", type=outputs.records_file, help="write v3 records"
    )
    parser.add_argument(
        "--device-clock",
        action="store_true",
        help="date spans by the device's clock; by default they end at import time",
    )
    options.add_telemetry_options(parser)
    parser.set_defaults(main=main)


@options.sigterm_as_ctrl_c()
def main(args: argparse.Namespace) -> int:
    from otel_llmstats.tools.log_import.importer import Importer
    from otel_llmstats.tools.log_import.record_export import Delivery, device_settings

    chosen = device_settings(options.telemetry_arguments(args))
    sources = _sources(args.logs, args.output)
    delivery = Delivery(chosen, device_clock=args.device_clock, keep=args.output is not None)
    importer = Importer(delivery, (args.model or "").strip() or None)
    try:
        without_runs = _read(importer, sources)
    finally:
        importer.finish()
        if importer.runs or importer.failures:
            if args.output:
                delivery.write(args.output, importer.peak_memory_mib)
            delivery.catch_up()  # so that the summary follows the last run's line
            stderr.write_stderr(_summary(importer, args.output))
        delivered = delivery.catch_up()
    _raise_for_unread_logs(importer, without_runs)
    if not delivered:
        print("otel-llmstats: some runs could not be exported", file=sys.stderr)
    return 0 if delivered and not importer.failures else 1


def _raise_for_unread_logs(importer: Importer, without_runs: Sequence[str]) -> None:
    from otel_llmstats.tools.log_import.importer import EXPECTED_LINES

    messages = [
        f"cannot import the output of {program.name} in {name}: {program.reason}"
        for name, program in importer.refusals.items()
    ]
    if names := [name for name in without_runs if name not in importer.refusals]:
        messages.append(f"no runs in {', '.join(names)}: looked for {EXPECTED_LINES}")
    if messages:
        raise UsageError("; ".join(messages))


def _sources(paths: Sequence[str], output: Path | None) -> list[Source]:
    """Checks every file first, so that a wrong name leaves nothing half imported."""
    from otel_llmstats.tools import files
    from otel_llmstats.tools.log_import.source import Source

    sources = [Source(path) for path in dict.fromkeys(paths)]
    files.check_writable(output)
    if (
        output
        and output.is_file()
        and any(os.path.samestat(output.stat(), it.status) for it in sources)
    ):
        raise UsageError(f"{output} is one of the logs: give -o another file")
    return sources


def _read(importer: Importer, sources: Sequence[Source]) -> list[str]:
    """Returns the names of the logs that have no run."""
    with _progress_bar(sources) as watch:
        return [
            source.name
            for source in sources
            if not importer.read(source.name, map(watch, source.blocks()), live=source.live)
        ]


@contextlib.contextmanager
def _progress_bar(sources: Sequence[Source]) -> Iterator[Callable[[bytes], bytes]]:
    if not sys.stderr.isatty():
        yield lambda block: block
        return
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

    columns = "reading", BarColumn(), DownloadColumn(), TimeRemainingColumn()
    terminal = Console(stderr=True, soft_wrap=True)
    live = any(source.live for source in sources)
    with Progress(*columns, console=terminal, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("", total=None if live else sum(it.status.st_size for it in sources))

        def watch(block: bytes) -> bytes:
            bar.advance(task, len(block))
            return block

        yield watch


def _summary(importer: Importer, output: Path | None) -> str:
    counts = {"run": importer.runs, "load": importer.loads}
    if importer.failures:
        counts["failure"] = importer.failures
    parts = [f"{count:,} {noun}{'' if count == 1 else 's'}" for noun, count in counts.items()]
    if importer.skipped:
        parts.append(f"{importer.skipped:,} skipped")
    if peak_mib := max(map(max, importer.peak_memory_mib.values()), default=0):
        parts.append(f"peak memory {peak_mib:,.0f} MiB")
    written = f", written to {escape_control_characters(output)}" if output else ""
    return f"llmstats import   {', '.join(parts)}{written}"
