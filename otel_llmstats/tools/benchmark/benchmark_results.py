"""All that a benchmark has measured so far, and its records."""

from __future__ import annotations

import dataclasses
import json
from collections import defaultdict
from collections.abc import Iterator

from otel_llmstats.tools import results
from otel_llmstats.tools.benchmark.plan import (
    Agreed,
    BackgroundLoad,
    Case,
    Compiled,
    Described,
    Event,
    Failed,
    Plan,
    Sampled,
    Variant,
)
from otel_llmstats.tools.metric_names import LABELS


class BenchmarkResults:
    def __init__(self, plan: Plan, origin: results.Origin) -> None:
        self.plan, self.origin = plan, origin
        self.dtype: str | None = None
        self.samples: dict[tuple[Case | None, Variant], dict[str, list[float]]] = {}
        self.compiles: dict[tuple[Case | None, Variant], Compiled] = {}
        self.differences: dict[Case, float] = {}
        self.background_loads: dict[Case | None, float] = {}
        self.failures: dict[Case | None, Failed] = {}

    def add(self, event: Event) -> None:
        match event:
            case Described(origin, dtype):
                # One `bench` is one run, although it has several processes.
                self.origin = dataclasses.replace(origin, run_id=self.origin.run_id)
                self.dtype = dtype or self.dtype
            case Sampled(case, variant, figures):
                series = self.samples.setdefault((case, variant), defaultdict(list))
                for metric, value in figures.items():
                    series[metric].append(value)
            case Compiled(case, variant):
                self.compiles[case, variant] = event
            case Agreed(case, difference):
                self.differences[case] = difference
            case BackgroundLoad(case, share):
                self.background_loads[case] = share
            case Failed():
                self.failures.setdefault(event.case, event)

    @property
    def metrics(self) -> list[str]:
        """Those that the cases have, in the order in which they are shown."""
        seen = {name for (case, _), series in self.samples.items() if case for name in series}
        return [metric for metric in LABELS if metric in seen]

    @property
    def load_times(self) -> list[float]:
        return self.samples.get((None, self.plan.variants[0]), {}).get(results.LOAD_TIME, [])

    def records(self) -> Iterator[results.Result]:
        for (case, variant), series in self.samples.items():
            subject, origin = self._subject(case, variant), self._origin(case, variant)
            for metric, values in series.items():
                yield results.measurement(subject, metric, values, origin)
        for case, failure in self.failures.items():
            for variant in self.plan.variants:
                yield results.failure(self._subject(case, variant), failure.error_type, self.origin)

    def _subject(self, case: Case | None, variant: Variant) -> results.Subject:
        backend = "+".join(filter(None, (self.plan.kind, variant)))
        return results.Subject(self.plan.name, backend, case.name if case else "", self.dtype)

    def _origin(self, case: Case | None, variant: Variant) -> results.Origin:
        """A compile happens once, so its time is a note and not a metric for `compare`."""
        details = dict(self.origin.details)
        if case in self.background_loads:
            details[results.BACKGROUND_LOAD_KEY] = f"{self.background_loads[case]:.2f}"
        if compiled := self.compiles.get((case, variant)):
            fusions = "unknown" if compiled.fusions is None else json.dumps(compiled.fusions)
            details.update(compile_time_s=f"{compiled.seconds:.3f}", fusions=fusions)
        return dataclasses.replace(self.origin, details=details)
