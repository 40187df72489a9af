"""ExecuTorch's seven-line report for people, which is all that an Android app's log has."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from otel_llmstats.integrations.executorch.stats import Stats, Totals

_HEADER = re.compile(r"Prompt Tokens:\s*(\d{1,12})\s+Generated Tokens:\s*(\d{1,12})")
_FIGURE = re.compile(
    r"(?:(?P<load>Model Load Time)|(?P<total>Total inference time)|(?P<prefill>Prompt evaluation)"
    r"|Generated (?P<decode>\d+) tokens|(?P<first>Time to first generated token)"
    r"|(?P<sampling>Sampling time) over \d+ tokens):\s*(?P<seconds>-?\d{1,20}\.\d+)\s*$"
)
_NAMES = ("load", "total", "prefill", "decode", "first", "sampling")
# The runner's or logcat's. A CI system's is an ISO date and time, with a T between the two.
_STAMP = re.compile(r"(?<![\dT])\d\d:\d\d:\d\d\.\d+")
_START_NS = 1  # the report has lengths and no stamps, and a stamp of 0 is one not taken


@dataclass
class Report:
    line_number: int
    counts: tuple[int, int] | None = None  # None if the first line is missing
    stamp: str = ""  # tells a run printed again from another with the same figures
    lengths_ns: dict[str, int] = field(default_factory=dict)

    def stats(self) -> Stats | None:
        """None if a line is missing, or belongs to another run."""
        if self.counts is None or len(self.lengths_ns) < len(_NAMES):
            return None
        load_ns, total_ns, prefill_ns, decode_ns, first_ns, sampling_ns = (
            self.lengths_ns[name] for name in _NAMES
        )
        if abs(prefill_ns + decode_ns - total_ns) > 2_000_000:
            return None
        stamps_ns = (0, load_ns, 0, prefill_ns, first_ns, total_ns)
        load_started, load_ended, started, prefilled, first, ended = (
            _START_NS + stamp_ns for stamp_ns in stamps_ns
        )
        if not total_ns:
            started = 0
        return Stats(
            *self.counts,
            load_started,
            load_ended,
            started,
            prefilled,
            first,
            ended,
            Totals(sampling_ns),
        )


def begin(line_number: int, text: str) -> Report | None:
    if not (header := _HEADER.search(text)):
        return None
    stamp = "".join(_STAMP.findall(text)[-1:])
    return Report(line_number, (int(header[1]), int(header[2])), stamp)


def figure(text: str) -> tuple[str, int] | None:
    """The name and nanoseconds in a line, given up to its `(seconds)`."""
    if not (found := _FIGURE.search(text)):
        return None
    [name] = (name for name in _NAMES if found[name])
    return name, round(float(found["seconds"]) * 1e6) * 1000
