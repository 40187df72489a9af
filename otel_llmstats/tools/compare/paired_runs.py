"""`compare --run`: runs two commands in shuffled pairs, and compares their records."""

from __future__ import annotations

import datetime
import random
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, override

from rich import progress
from rich.console import Console
from rich.progress_bar import ProgressBar

from otel_llmstats.tools import results
from otel_llmstats.tools.compare import commands, sequential
from otel_llmstats.tools.compare.analysis import Criteria
from otel_llmstats.tools.compare.record_reader import RecordReader
from otel_llmstats.tools.compare.verdicts import Comparison, Row, RunSummary
from otel_llmstats.tools.errors import UsageError, trying_to
from otel_llmstats.tools.tables import plain

DEFAULT_PARENT_DIRECTORY = Path("llmstats-runs")
INTERRUPTED = "interrupted"
# A command may exceed the time budget by this multiple of the longest pair before it is ended.
OVERRUN_FACTOR = 5
MIN_OVERRUN_S = 30
LOG_TAIL_LINES = 20


class _Side(NamedTuple):
    name: str
    command: str
    reader: RecordReader

    @property
    def argument_name(self) -> str:
        return f"{self.name.upper()}_COMMAND"


class PairedRuns:
    def __init__(
        self,
        command_lines: Sequence[str],
        criteria: Criteria,
        time_budget_s: float,
        directory: Path | None,
    ) -> None:
        self._base, self._new = sides = [
            _Side(name, command, RecordReader(criteria.selection))
            for name, command in zip(("base", "new"), command_lines, strict=True)
        ]
        for side in sides:
            if commands.PLACEHOLDER not in side.command:
                raise UsageError(
                    f"{side.argument_name} must contain {commands.PLACEHOLDER}, which is replaced "
                    "by the path that it writes its records to"
                )
        self._criteria, self._time_budget_s = criteria, time_budget_s
        self._directory = _create_directory(directory)
        self._pair_count = 0
        self._console = Console(
            stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True
        )

    def compare(self) -> Comparison:
        """After Ctrl-C, returns the comparison of the completed pairs, if there are any."""
        self._print(f"writing records and logs to {self._directory}")
        try:
            with commands.create_shell_safe_path(self._directory) as shell_directory:
                rows, stop_reason = self._run_pairs(shell_directory)
        except KeyboardInterrupt:
            if not self._pair_count:
                raise
            rows, stop_reason = self._analyze_final(), INTERRUPTED
        summary = RunSummary(self._pair_count, stop_reason, self._directory)
        return Comparison(rows, self._criteria.threshold, run_summary=summary)

    def _run_pairs(self, shell_directory: Path) -> tuple[list[Row], str]:
        deadline = time.monotonic() + self._time_budget_s
        longest_pair_s = 0.0
        with _create_progress_bar(self._console, self._time_budget_s) as bar:
            task = bar.add_task("", total=self._time_budget_s)
            for number in range(1, sequential.MAX_PAIRS + 1):
                started = time.monotonic()
                if number > 1 and started + longest_pair_s > deadline:
                    return self._analyze_final(), "the time budget ended"
                bar.update(task, description=f"pair {number}")
                overrun_s = max(MIN_OVERRUN_S, OVERRUN_FACTOR * longest_pair_s) * (number > 1)
                self._run_pair(number, shell_directory, deadline + overrun_s)
                longest_pair_s = max(longest_pair_s, time.monotonic() - started)
                if not self._console.is_terminal:
                    self._print(f"pair {number}, {max(0, deadline - time.monotonic()):.0f} s left")
                sides = self._base.reader.result_set, self._new.reader.result_set
                if outcome := sequential.analyze_interim(*sides, self._criteria, number):
                    return outcome
        return self._analyze_final(), "that is the maximum"

    def _analyze_final(self) -> list[Row]:
        sides = self._base.reader.result_set, self._new.reader.result_set
        return sequential.analyze_final(*sides, self._criteria)

    def _run_pair(self, number: int, shell_directory: Path, deadline: float) -> None:
        statuses = {}
        for side in random.sample((self._base, self._new), 2):
            output = self._get_output_path(side, number)
            shell_output = shell_directory / output.relative_to(self._directory)
            log, timeout_s = output.with_suffix(".log"), deadline - time.monotonic()
            statuses[side.name] = commands.run_command(side.command, shell_output, log, timeout_s)
            if statuses[side.name] is None:
                if number == 1:
                    raise UsageError(
                        f"the first pair did not finish within --time-budget "
                        f"({self._time_budget_s:g} s); {side.argument_name} was terminated"
                    )
                break
        for side in self._base, self._new:
            if side.name in statuses:
                self._read_output(side, number, statuses[side.name])
        self._criteria.selection.validate(self._base.reader, self._new.reader)
        self._pair_count = number

    def _get_output_path(self, side: _Side, number: int) -> Path:
        return self._directory / side.name / f"{number:03}.json"

    def _read_output(self, side: _Side, number: int, status: int | None) -> None:
        output = self._get_output_path(side, number)
        log = output.with_suffix(".log")
        if status == 0:
            if not output.exists():
                raise UsageError(f"{side.argument_name} did not write {output}; see {log}")
            side.reader.read_paths([output], run=number)
            return
        if status and _has_failure_record(output):  # as when a case of `bench` fails
            side.reader.read_paths([output], run=number)
            return
        cause = "timeout" if status is None else f"exit status {status}"
        self._print(f"{side.argument_name} failed ({cause}); {log} ends with:")
        for line in log.read_text(errors="replace").splitlines()[-LOG_TAIL_LINES:]:
            self._console.print(f"  {plain(line)}")
        if side is self._base:
            raise UsageError(f"{side.argument_name} failed ({cause}); see {log}")
        subject = results.Subject(side.argument_name, "")
        failure_file = output.with_suffix(".failure.json")
        results.write(failure_file, [results.failure(subject, cause, results.Origin({}))])
        side.reader.read_paths([failure_file], run=number)

    def _print(self, message: str) -> None:
        self._console.print(f"llmstats compare  {plain(message, 1000)}")


def _has_failure_record(output: Path) -> bool:
    reader = RecordReader()
    try:
        reader.read_paths([output])
    except UsageError:
        return False
    return reader.failure_count > 0


def _create_directory(directory: Path | None) -> Path:
    with trying_to("create", directory or DEFAULT_PARENT_DIRECTORY):
        if directory is None:
            DEFAULT_PARENT_DIRECTORY.mkdir(exist_ok=True)
            prefix = time.strftime("%Y%m%d-%H%M%S-")
            name = Path(tempfile.mkdtemp(prefix=prefix, dir=DEFAULT_PARENT_DIRECTORY)).name
            directory = DEFAULT_PARENT_DIRECTORY / name
        for side in "base", "new":
            if (directory / side).exists() and any((directory / side).iterdir()):
                raise UsageError(
                    f"{directory / side} is not empty; pass another --output-directory"
                )
        for side in "base", "new":
            (directory / side).mkdir(parents=True, exist_ok=True)
    return directory


class _TimeBarColumn(progress.BarColumn):
    """Advances with the clock, also while a long command runs."""

    @override
    def render(self, task: progress.Task) -> ProgressBar:
        bar = super().render(task)
        bar.update(task.elapsed or 0)
        return bar


def _create_progress_bar(console: Console, time_budget_s: float) -> progress.Progress:
    columns = "{task.description}", _TimeBarColumn(), progress.TimeElapsedColumn()
    return progress.Progress(
        *columns,
        f"of at most {datetime.timedelta(seconds=round(time_budget_s))}",
        console=console,
        transient=True,
        refresh_per_second=1,  # drawing takes CPU time from the commands
        disable=not console.is_terminal,
    )
