"""How the metrics in result files are shown, and which way is better for each."""

from __future__ import annotations

import functools
import re

from otel_llmstats.tools import results
from otel_llmstats.utils.units import format_duration, format_number

# In the order in which they are shown.
LABELS = {
    results.LOAD_TIME: "load time",
    results.TTFT: "TTFT",
    results.PREFILL_RATE: "prefill rate",
    results.TPOT: "TPOT",
    results.DECODE_RATE: "decode rate",
    results.TOTAL_RATE: "total rate",
    results.GENERATE_TIME: "request time",
    results.CALL_TIME: "call time",
    results.PEAK_MEMORY: "peak memory",
}

TAIL_SUFFIX = " p95"

_MEMORY = re.compile(r"(?<![a-z])mem(ory)?(?![a-z])|\([kmg]i?b\)", re.I)
_HIGHER = re.compile(r"per_sec|/s\b|throughput|speedup|bandwidth|utilization|\btps\b", re.I)
_LOWER = re.compile(r"time|latency|duration|mem|ttft|tpot|\((m?s|[kmg]i?b)\)|_ms\b", re.I)


def label(metric: str) -> str:
    return LABELS.get(metric, metric)


@functools.lru_cache(maxsize=1024)
def higher_is_better(metric: str) -> bool | None:
    """None if the name does not say."""
    return True if _HIGHER.search(metric) else False if _LOWER.search(metric) else None


@functools.lru_cache(maxsize=1024)
def is_memory(metric: str) -> bool:
    return higher_is_better(metric) is False and bool(_MEMORY.search(metric))


def is_latency(metric: str) -> bool:
    return higher_is_better(metric) is False and not is_memory(metric)


def unit(metric: str) -> str:
    if metric.endswith(("token_per_sec", "tokens_per_second", "tok/s")):
        return "tok/s"
    if metric.endswith("_ms"):
        return "ms"
    return {"(ms)": "ms", "(mb)": "MiB"}.get(metric[-4:], "")


def shown(metric: str, value: float) -> str:
    if value > 0 and unit(metric) == "ms":
        return format_duration(value / 1e3)
    return f"{'-' * (value < 0)}{format_number(abs(value))} {unit(metric)}".strip()
