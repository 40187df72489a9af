"""ExecuTorch's runs, each once, though it may be printed as JSON, as a report, or twice."""

from __future__ import annotations

import json
import re
import time
from collections import deque
from pathlib import PureWindowsPath
from typing import ClassVar, override

from otel_llmstats.integrations.executorch import stats as runner_stats
from otel_llmstats.integrations.executorch.stats import LONGEST_NS, Stats, Totals
from otel_llmstats.records import Labels, LoadRecord, RequestRecord
from otel_llmstats.tools.log_import import crashes, executorch_report
from otel_llmstats.tools.log_import.executorch_report import Report
from otel_llmstats.tools.log_import.executorch_totals import Shares
from otel_llmstats.tools.log_import.reader import MAX_HELD, UNKNOWN_MODEL, Reader, Sink
from otel_llmstats.tools.log_import.scanner import Line

_FIRST_KEYS = ('{"prompt_tokens"', '{"prefill_token_per_sec"', '{"decode_token_per_sec"')
_DECODER = json.JSONDecoder()
_RUNNER_CREATED = b"Creating LLaMa runner: model_path="
_ASSERTION_FAILED = b"(), assert failed"
_PEAK_MEMORY = re.compile(r"(\d{1,12}\.\d+) MiB")


def _figures(stats: Stats) -> tuple[int, ...]:
    """What the JSON and the report of one run have in common."""
    prefill_ns = stats.prefilled_ns - stats.started_ns if stats.duration_ns else 0
    sampling_ns = stats.totals.sampling_ns
    sampling_ns = sampling_ns if 0 < sampling_ns < LONGEST_NS else 0  # garbage prints in two ways
    counts = stats.prompt_tokens, stats.generated_tokens
    return *counts, stats.duration_ns or 0, prefill_ns, sampling_ns


class ExecuTorchReader(Reader):
    TRIGGERS: ClassVar = {
        b"PyTorchObserver": 4096,
        b"Generated Tokens:": 32_768,
        _RUNNER_CREATED: 4096,
        _ASSERTION_FAILED: 0,
    }

    def __init__(self, sink: Sink, model: str | None) -> None:
        super().__init__(sink, model)
        self.handlers = {
            b"PyTorchObserver": self._json,
            b"Generated Tokens:": self._report_header,
            b"(seconds)": self._report_figure,
            b"RSS after finishing text generation: ": self._on_peak_memory,
            _RUNNER_CREATED: self._on_runner_created,
            _ASSERTION_FAILED: self._on_assertion_failed,
        }
        self.peak_memory_mib: dict[Labels, list[float]] = {}
        self._has_process_peak = False
        self._model = model or UNKNOWN_MODEL
        # By `_figures`. The JSON is on stdout, which may be a log that does not name the model.
        self._report_models: dict[tuple[int, ...], str] = {}
        self._shares = Shares()
        self._report: Report | None = None
        self._held: deque[tuple[float, Stats, str]] = deque()  # reports that wait for their JSON
        self._awaited_counts: tuple[int, ...] | None = None  # of a JSON whose report is to come
        self._last_reported_load_ns = 0

    @override
    def end_log(self, unbroken_from: int) -> None:
        self._abandon_report()
        self._awaited_counts = None
        self._model, self._has_process_peak = self._given_model or UNKNOWN_MODEL, False

    @override
    def release(self, held_before: float) -> None:
        while self._held and (self._held[0][0] < held_before or len(self._held) > MAX_HELD):
            _, stats, model = self._held.popleft()
            self._report_models.pop(_figures(stats), None)
            if ("json", _figures(stats)) not in self._seen:
                self._seen.add("report without json", _figures(stats))
                # A runner whose other runs came as JSON has its earlier totals there.
                stray = ("load in json", stats.load_ns) in self._seen
                if not stray:
                    self._add_reported_load(stats, model)
                self._add_run(stats, model, None if stray else self._shares.own(stats), dated=False)

    def _on_runner_created(self, line: Line) -> None:
        # PureWindowsPath splits at both kinds of separator.
        path = PureWindowsPath(line.after.partition(", tokenizer_path=")[0].strip())
        self._model = self._given_model or path.name.removesuffix(".pte") or UNKNOWN_MODEL
        self._has_process_peak = False
        self._sink.start_process(runner_stats.labels(self._model))

    def _on_assertion_failed(self, line: Line) -> None:
        if "In function " in line.before:
            self._sink.add_failure(runner_stats.labels(self._model), crashes.ASSERTION_FAILURE)

    def _on_peak_memory(self, line: Line) -> None:
        """After each request the runner prints its peak RSS or, in later releases, its RSS."""
        if (match := _PEAK_MEMORY.match(line.after)) and (peak_mib := float(match[1])):
            peaks = self.peak_memory_mib.setdefault(runner_stats.labels(self._model), [])
            if self._has_process_peak:
                peak_mib = max(peak_mib, peaks.pop())
            peaks.append(peak_mib)
            self._has_process_peak = True

    def _count_run(self) -> None:
        self._sink.runs_seen += 1
        self._sink.active_labels = runner_stats.labels(self._model)

    def _json(self, line: Line) -> None:
        text = line.after.lstrip()
        try:
            stats = runner_stats.parse(_DECODER.raw_decode(text)[0]) if text[:1] == "{" else None
        except (ValueError, RecursionError):
            # Another tool prints the same marker, with other keys.
            if '"prompt_tokens"' in text or any(
                text.startswith(key) or key.startswith(text) for key in _FIRST_KEYS
            ):
                self._skip(line.number, "a PyTorchObserver line that is cut off or broken")
            return
        if stats is None:
            return
        self._count_run()
        if self._seen.add("run", stats):
            model = self._model
            if model == UNKNOWN_MODEL:
                model = self._report_models.get(_figures(stats), model)
            reported = self._held and _figures(self._held[-1][1]) == _figures(stats)
            self._awaited_counts = None if reported else _figures(stats)[:2]
            self._seen.add("json", _figures(stats))
            self._add_load(stats, model)
            own = self._shares.own(stats)
            if not self._seen.take("report without json", _figures(stats)):
                self._add_run(stats, model, own, dated=True)

    def _report_header(self, line: Line) -> None:
        report = executorch_report.begin(line.number, line.text)
        earlier = self._report
        repeated = report and earlier and earlier.counts == report.counts and not earlier.lengths_ns
        if report and not repeated:  # iOS prints every line twice
            self._abandon_report()
            self._report = report

    def _report_figure(self, line: Line) -> None:
        if not (figure := executorch_report.figure(line.before)):
            return
        name, length_ns = figure
        if self._report and self._report.lengths_ns.get(name, length_ns) != length_ns:
            self._abandon_report()
        if self._report is None:
            if name == "sampling":
                return
            self._report = Report(line.number)
        report = self._report
        report.lengths_ns[name] = length_ns
        if name != "sampling":  # the last line
            return
        if (stats := report.stats()) is None:
            self._abandon_report()
            return
        self._report = self._awaited_counts = None
        self._count_run()
        if self._seen.add("report", stats, report.stamp):
            self._held.append((time.monotonic(), stats, self._model))
            self._report_models[_figures(stats)] = self._model
            self.release(0)

    def _abandon_report(self) -> None:
        report, self._report = self._report, None
        if report and (report.counts is None or report.counts != self._awaited_counts):
            self._skip(report.line_number, "an ExecuTorch report that is cut off")

    def _skip(self, line_number: int, what: str) -> None:
        self._shares.miss_a_run()
        self._sink.skip(line_number, what)

    def _add_load(self, stats: Stats, model: str) -> None:
        """Every run of a runner repeats its load stamps."""
        if stats.load_ns is None:
            return
        self._seen.add("load in json", stats.load_ns)
        new = self._seen.add("load", stats.load_started_ns, stats.load_ns)
        if new and not self._seen.take("load without json", stats.load_ns):
            self._sink.add(self._load(stats, model), dated=True)

    def _add_reported_load(self, stats: Stats, model: str) -> None:
        """A report has only the load's length, so a new length is a new load."""
        if stats.load_ns and stats.load_ns != self._last_reported_load_ns:
            self._last_reported_load_ns = stats.load_ns
            self._seen.add("load without json", stats.load_ns)
            self._sink.add(self._load(stats, model))

    def _load(self, stats: Stats, model: str) -> LoadRecord:
        times_ns = stats.load_started_ns, stats.load_ended_ns
        return LoadRecord(runner_stats.PROVIDER, model, None, *times_ns)

    def _add_run(self, stats: Stats, model: str, own: Totals | None, *, dated: bool) -> None:
        speech = not stats.prompt_tokens  # those runners count every token, and no prompt
        timed = stats.duration_ns is not None
        record = RequestRecord(
            runner_stats.labels(model),
            None,
            stats.started_ns,
            stats.started_ns,
            input_tokens=stats.prompt_tokens or None,
            sequence_tokens=(stats.generated_tokens + (not speech),),
            decode_steps=stats.generated_tokens,
            timed=timed,
        )
        record = runner_stats.with_phases(record, stats)
        record = runner_stats.with_details(record, stats, own)
        self._sink.add(record, dated=dated and timed)
