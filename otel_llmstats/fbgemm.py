"""Sends the statistics of FBGEMM's embedding (TBE) modules to our exporters.

SplitTableBatchedEmbeddingBagsCodegen(..., stats_reporter_config=ReporterConfig(interval=100))
"""

from __future__ import annotations

import functools
import math
import re
import weakref
from collections.abc import Iterator
from dataclasses import dataclass

from otel_llmstats import catalogue
from otel_llmstats.client import get_started_client
from otel_llmstats.records import Attributes
from otel_llmstats.utils import errors
from otel_llmstats.utils.text import sanitize_text

__all__ = ["ReporterConfig"]

MAX_SERIES = 4000

_SECONDS = {"s": 1, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
# FBGEMM sends bytes, counts and percentages alike as `data_bytes`; only the name tells which.
_PERCENT = re.compile(r"(_pct|_rate)$")
_BYTES = re.compile(
    r"^tbe\.(hbm|uvm)\.|_(hbm|uvm)_usage$|\.mem_usage\.|_bytes$|_by_data_size\.|^tbe\.\w+_size$"
)

_Key = tuple[str, str, str]  # metric, event and table


@dataclass(frozen=True)
class ReporterConfig:
    """Pass as `stats_reporter_config=`. The module then reports every `interval` steps."""

    interval: int = 100

    def __post_init__(self) -> None:
        if not isinstance(self.interval, int) or self.interval < 1:
            raise ValueError(
                f"interval must be a number of steps, 1 or more, not {self.interval!r}"
            )

    def create_reporter(self) -> Reporter:
        return Reporter(self.interval)


class Reporter:
    """One module's reporter. FBGEMM's releases add keyword arguments, which are let through."""

    def __init__(self, report_interval: int) -> None:
        self.report_interval = report_interval

    def should_report(self, iteration_step: int) -> bool:
        return iteration_step % self.report_interval == 0

    def register_stats(self, stats_name: str, amplifier: int = 1, **_: object) -> None:
        """Nothing needs declaring beforehand."""

    @errors.capture_internal_exceptions
    def report_duration(
        self,
        iteration_step: int,
        event_name: str,
        duration_ms: float,
        embedding_id: str = "",
        tbe_id: str = "",
        time_unit: str = "ms",
        **_: object,
    ) -> None:
        seconds = float(duration_ms) * _SECONDS[time_unit]
        if not 0 <= seconds < math.inf:
            return
        attributes = _build_attributes(event_name, embedding_id)
        get_started_client().pipeline.emit_value(catalogue.TBE_DURATION, seconds, attributes)

    @errors.capture_internal_exceptions
    def report_data_amount(
        self,
        iteration_step: int,
        event_name: str,
        data_bytes: float,
        embedding_id: str = "",
        tbe_id: str = "",
        **_: object,
    ) -> None:
        metric, scale = _classify_event(event_name)
        if math.isfinite(value := float(data_bytes) * scale):
            observer = get_started_client().get_observer(_AmountObserver)
            observer.record(self, (metric, event_name, embedding_id), value)


class _AmountObserver:
    """Modules with the same tables, or with none named, share a series."""

    def __init__(self) -> None:
        self._by_reporter: weakref.WeakKeyDictionary[Reporter, dict[_Key, float]]
        self._by_reporter = weakref.WeakKeyDictionary()
        # A script's modules are often gone before its only export, so the last value is kept.
        self._last_values: dict[_Key, float] = {}

    def record(self, reporter: Reporter, key: _Key, value: float) -> None:
        if key in self._last_values or len(self._last_values) < MAX_SERIES:
            self._last_values[key] = self._by_reporter.setdefault(reporter, {})[key] = value
        else:
            errors.warn_once(f"FBGEMM reports over {MAX_SERIES} amounts; the rest are omitted")

    def observe(self, metric: catalogue.Metric) -> Iterator[tuple[float, Attributes]]:
        """Sizes and counts are added, and rates are averaged."""
        reporters = list(self._by_reporter.values())
        for key, last_value in list(self._last_values.items()):
            if key[0] == metric.name:
                values = [latest[key] for latest in reporters if key in latest] or [last_value]
                divisor = len(values) if metric is catalogue.TBE_RATE else 1
                yield sum(values) / divisor, _build_attributes(*key[1:])


@functools.lru_cache(MAX_SERIES)
def _classify_event(event: str) -> tuple[str, float]:
    """The metric's name, and the factor that converts to its unit."""
    if _PERCENT.search(event):
        return catalogue.TBE_RATE.name, 0.01
    return (catalogue.TBE_SIZE if _BYTES.search(event) else catalogue.TBE_ITEMS).name, 1


def _build_attributes(event: str, table: str) -> Attributes:
    return {
        catalogue.TBE_EVENT: sanitize_text(event),
        catalogue.TBE_TABLE: sanitize_text(table or "<Unknown>"),
    }
