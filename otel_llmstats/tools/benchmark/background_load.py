"""Measures the share of the machine's CPU time that other processes use."""

from __future__ import annotations

import os
import sys
import time
from pathlib import Path
from typing import NamedTuple

MIN_TICKS = 20  # over all cores; with fewer, rounding dominates the result


class CpuTimes(NamedTuple):
    """In clock ticks. `busy` includes the time that a hypervisor gave to other guests."""

    busy: int
    total: int
    own: float


def read_cpu_times() -> CpuTimes | None:
    """None on a system without Linux's /proc/stat."""
    if sys.platform != "linux":
        return None
    try:
        with Path("/proc/stat").open() as file:
            ticks = list(map(int, file.readline().split()[1:9]))
    except OSError:
        return None
    idle, iowait = ticks[3:5]
    own = time.process_time() * os.sysconf("SC_CLK_TCK")
    return CpuTimes(sum(ticks) - idle - iowait, sum(ticks), own)


def compute_background_load(start: CpuTimes | None, end: CpuTimes | None) -> float | None:
    if not start or not end or end.total - start.total < MIN_TICKS:
        return None
    other_ticks = (end.busy - start.busy) - (end.own - start.own)
    return max(0, other_ticks / (end.total - start.total))
