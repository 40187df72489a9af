"""Exports a log's records as the device's, and no faster than the exporters take them."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from otel_llmstats import catalogue, config
from otel_llmstats.client import get_client
from otel_llmstats.records import Labels, LoadRecord, Phase, RequestRecord
from otel_llmstats.resources import identity
from otel_llmstats.tools import results
from otel_llmstats.trace.clock import get_unix_offset_ns
from otel_llmstats.utils import errors, stderr

BATCH = 4096  # runs, whose spans and lines fit in the exporters' queues
IDLE_TIMEOUT_S = 15  # longer than one export's default timeout

_TIMES = (
    "started_ns",
    "ended_ns",
    "prefill_started_ns",
    "prefill_ended_ns",
    "first_token_ns",
    "last_token_ns",
)


def device_settings(given: Mapping[str, str]) -> config.Settings:
    """Tagged with what was given and nothing else: this machine's job is not the device's."""
    chosen = config.read_settings(given.get("export")).checked()
    chosen.identity = {
        name: identity.Found(given[name].strip(), "an argument")
        for name in identity.SETTABLE
        if name in given
    }
    chosen.prefer_application = False
    # The SDK reads these two itself.
    os.environ.pop("OTEL_EXPERIMENTAL_RESOURCE_DETECTORS", None)
    pairs = os.environ.get("OTEL_RESOURCE_ATTRIBUTES", "").split(",")
    others = (pair for pair in pairs if pair.partition("=")[0].strip() not in catalogue.IDENTITY)
    os.environ["OTEL_RESOURCE_ATTRIBUTES"] = ",".join(others)
    return chosen


class Delivery:
    def __init__(self, chosen: config.Settings, *, device_clock: bool, keep: bool) -> None:
        self._origin = results.Origin(chosen.tags, details={results.SOURCE_KEY: results.LOG_SOURCE})
        self._device_clock = device_clock
        self._kept: list[RequestRecord | LoadRecord] | None = [] if keep else None
        self._waiting = 0
        self._is_delivered = True
        self._client = get_client()
        self._client.configure(chosen)

    def __call__(self, record: RequestRecord | LoadRecord, *, dated: bool) -> None:
        if self._kept is not None:
            self._kept.append(record)
        if self._device_clock and dated:
            shift_ns = -get_unix_offset_ns()
        else:
            shift_ns = time.perf_counter_ns() - record.ended_ns
            if self._device_clock:
                errors.warn_once("some runs have no device time in the log, and end at import time")
        if isinstance(shifted := _shifted(record, shift_ns), RequestRecord):
            self._client.pipeline.emit_request(shifted)
        else:
            self._client.pipeline.emit_load(shifted)
        self._waiting += 1
        if self._waiting >= BATCH:
            self.catch_up()

    def catch_up(self) -> bool:
        """Waits for a slow exporter, but not for one that has failed; false if one has."""
        self._waiting = 0
        if self._is_delivered:
            self._is_delivered = self._client.pipeline.destinations.flush_until_idle(IDLE_TIMEOUT_S)
        while not stderr.flush_stderr(10):
            pass
        return self._is_delivered and not errors.get_drop_counts()

    def write(self, path: Path, peak_memory_mib: Mapping[Labels, list[float]]) -> None:
        records = results.records_of(self._kept or (), self._origin)
        for labels, peaks in peak_memory_mib.items():
            subject = results.Subject(labels.model, labels.provider)
            records.append(results.measurement(subject, results.PEAK_MEMORY, peaks, self._origin))
        results.write(path, records)


def _shifted(record: RequestRecord | LoadRecord, by_ns: int) -> RequestRecord | LoadRecord:
    times = {name: getattr(record, name, None) for name in _TIMES}
    moved: dict[str, Any] = {name: ns + by_ns for name, ns in times.items() if ns is not None}
    if isinstance(record, RequestRecord):
        moved["phases"] = tuple(
            Phase(name, started_ns + by_ns, ended_ns + by_ns)
            for name, started_ns, ended_ns in record.phases
        )
    return record._replace(**moved)
