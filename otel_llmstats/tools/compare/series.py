"""The samples of one side of a comparison, by configuration, metric and run."""

from __future__ import annotations

from array import array
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field


@dataclass(slots=True, eq=False)
class Configuration:
    """What was measured, and on what. Records with different `fields` are never pooled."""

    fields: dict[str, str]
    versions: dict[str, str]  # of its first record; displayed, but not used for matching
    is_from_log: bool = False  # then its token counts were observed, not requested


@dataclass(slots=True, eq=False)
class Series:
    """One metric of a configuration or, for the metric FAILURE, its error types."""

    configuration: Configuration
    runs: dict[Hashable, array[float]] = field(default_factory=dict)
    jobs: dict[str, None] = field(default_factory=dict)
    errors: tuple[str, ...] = ()
    background_load: float = 0  # the maximum over its runs

    @property
    def samples(self) -> list[float]:
        return [sample for samples in self.runs.values() for sample in samples]

    @property
    def sample_count(self) -> int:
        return sum(map(len, self.runs.values()))

    def add_samples(self, run: Hashable, samples: Iterable[float]) -> None:
        if run in self.runs:
            self.runs[run].extend(samples)
        else:
            self.runs[run] = array("d", samples)

    def merge(self, other: Series) -> None:
        for run, samples in other.runs.items():
            self.add_samples(run, samples)
        self.jobs |= other.jobs


type ResultSet = dict[Configuration, dict[str, Series]]  # the inner key is the metric name
