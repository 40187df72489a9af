"""Calls and self time per operator, and on a GPU how much of the elapsed time it was busy."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, Literal, override

from otel_llmstats.tools import tables
from otel_llmstats.utils.units import format_duration

if TYPE_CHECKING:
    from otel_llmstats.tools.operators.steps import Steps

TIMED_RUNS = 5
DEVICE_BOUND_FROM = 0.5

_MEANINGS = {
    "launch-bound": "it mostly waits for the host, so try CUDA graphs or a larger batch",
    "device-bound": "only fewer or faster kernels will help much",
}


@dataclass(frozen=True)
class OperatorTime:
    operator: str
    calls: int
    self_host_s: float
    self_device_s: float | None


@dataclass(frozen=True)
class PhaseProfile:
    """The device's figures are None on a CPU, and where the profiler saw no kernel."""

    elapsed_s: float  # without the profiler
    operators: list[OperatorTime]  # the costliest first
    kernels: int | None = None
    kernel_s: float | None = None
    busy: float | None = None
    verdict: Literal["launch-bound", "device-bound"] | None = None


@dataclass(frozen=True, repr=False)
class OperatorProfile:
    """Prints as a table for each phase."""

    device: str
    prompt_tokens: int
    phases: dict[str, PhaseProfile]

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    @override
    def __repr__(self) -> str:
        titles = {"prefill": f"prefill of {self.prompt_tokens:,} tokens", "decode": "decode step"}
        return "\n\n".join(
            f"{titles[name]} on {self.device}: {format_duration(phase.elapsed_s)}"
            f"{self._verdict(phase)}\n{_table(phase)}"
            for name, phase in self.phases.items()
        )

    def _verdict(self, phase: PhaseProfile) -> str:
        if phase.verdict and phase.kernel_s:
            return (
                f", of which {format_duration(phase.kernel_s)} in {phase.kernels:,} kernels\n"
                f"{phase.verdict}: the device is busy {phase.busy:.0%} of the time; "
                f"{_MEANINGS[phase.verdict]}"
            )
        return "" if self.device == "cpu" else "\nno verdict: the profiler saw no kernel"


def measure(steps: Steps) -> OperatorProfile:
    import torch

    device = steps.model.device
    elapsed_s: dict[str, list[float]] = {}
    profilers: dict[str, Any] = {}

    def settle() -> None:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)

    @contextlib.contextmanager
    def timed(phase: str) -> Iterator[None]:
        settle()
        started = time.perf_counter()
        yield
        settle()
        elapsed_s.setdefault(phase, []).append(time.perf_counter() - started)

    @contextlib.contextmanager
    def profiled(phase: str) -> Iterator[None]:
        settle()
        with torch.profiler.profile(acc_events=True) as profilers[phase]:
            yield
            settle()

    # The clock comes first: the profiler slows launches, and goes on doing so after it ends.
    for _ in range(1 + TIMED_RUNS):
        steps.run(timed)
    for _ in range(2):  # its first use pays for setting itself up
        steps.run(profiled)
    phases = {
        phase: summarize(profiler.events(), statistics.median(elapsed_s[phase][1:]))
        for phase, profiler in profilers.items()
    }
    return OperatorProfile(str(device), steps.prompt_tokens, phases)


def summarize(events: Any, elapsed_s: float) -> PhaseProfile:
    """`events` is the profiler's `EventList`, whose times are in microseconds."""
    on_device = [it for it in events if it.device_type.name != "CPU" and not it.is_user_annotation]
    kernel_s = sum(event.time_range.elapsed_us() for event in on_device) / 1e6
    operators = [
        OperatorTime(
            row.key,
            row.count,
            row.self_cpu_time_total / 1e6,
            row.self_device_time_total / 1e6 if kernel_s else None,
        )
        for row in events.key_averages()
        if row.device_type.name == "CPU" and "::" in row.key  # the rest are calls to the driver
    ]
    operators.sort(key=lambda it: (it.self_device_s or 0, it.self_host_s), reverse=True)
    if not kernel_s:
        return PhaseProfile(elapsed_s, operators)
    busy = min(1, kernel_s / elapsed_s)  # the two come from different runs
    verdict: Any = "device-bound" if busy >= DEVICE_BOUND_FROM else "launch-bound"
    return PhaseProfile(elapsed_s, operators, len(on_device), kernel_s, busy, verdict)


def _table(phase: PhaseProfile) -> str:
    columns = {"self time": [it.self_host_s for it in phase.operators]}
    if phase.kernel_s:
        on_device = [it.self_device_s or 0 for it in phase.operators]
        columns = {"on device": on_device, "on host": columns["self time"]}
    headers = ["operator", "calls"]
    rows = [[tables.plain(it.operator), f"{it.calls:,}"] for it in phase.operators]
    for header, times_s in columns.items():
        headers += [header, "share"]
        total_s = sum(times_s)
        for row, time_s in zip(rows, times_s, strict=True):
            row += [format_duration(time_s), f"{time_s / total_s:.1%}"] if time_s else ["", ""]
    return tables.terminal_table(headers, rows)
