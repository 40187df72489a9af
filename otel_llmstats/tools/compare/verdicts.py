"""The verdict for each pair of series, and the exit status of a comparison."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from otel_llmstats.tools import metric_names
from otel_llmstats.tools.compare.changes import Change
from otel_llmstats.tools.compare.matching import Pair
from otel_llmstats.tools.compare.series import Configuration
from otel_llmstats.tools.results import FAILURE

LARGE_SLOWDOWN = 0.25  # an interval that reaches it is inconclusive
BUSY_LOAD = 0.2  # the share of CPU time used by other processes that makes a single run unreliable

_ROUNDING_ERROR = 1e-9


class Verdict(StrEnum):
    """In order of severity."""

    NOW_FAILS = "now fails"
    REGRESSION = "regression"
    STILL_FAILS = "still fails"
    BASE_ONLY = "base only"
    INCONCLUSIVE = "inconclusive"
    NEW_ONLY = "new only"
    FIXED = "fixed"
    IMPROVEMENT = "improvement"
    NOISE = "within noise"
    UNCHANGED = "unchanged"


FAILING = (Verdict.NOW_FAILS, Verdict.REGRESSION)
UNDECIDED = (Verdict.STILL_FAILS, Verdict.BASE_ONLY, Verdict.INCONCLUSIVE)


class Row(NamedTuple):
    pair: Pair
    verdict: Verdict
    change: Change | None = None
    reason: str = ""
    is_tail: bool = False
    is_significant: bool = False  # after the correction for the number of rows

    @property
    def label(self) -> str:
        return metric_names.label(self.pair.metric) + metric_names.TAIL_SUFFIX * self.is_tail


class RunSummary(NamedTuple):
    """How `--run` ended."""

    pair_count: int
    stop_reason: str
    directory: Path


@dataclass
class Comparison:
    rows: list[Row]
    threshold: float
    group_fields: Sequence[str] = ()  # of `--by`, which reports and never fails
    run_summary: RunSummary | None = None

    @cached_property
    def counts(self) -> dict[Verdict, int]:
        counts = Counter(row.verdict for row in self.rows)
        return {verdict: counts[verdict] for verdict in Verdict if counts[verdict]}

    @cached_property
    def configurations(self) -> set[Configuration]:
        return {row.pair.configuration for row in self.rows}

    @property
    def exit_status(self) -> int:
        if self.group_fields:
            return 0
        if any(verdict in self.counts for verdict in FAILING):
            return 1
        return 3 if any(verdict in self.counts for verdict in UNDECIDED) else 0


def classify_unmeasured(pair: Pair) -> Row:
    """For a failure, or a pair that lacks samples on one side."""
    base, new = pair.base, pair.new
    if pair.metric == FAILURE and new and new.errors:
        return Row(pair, Verdict.STILL_FAILS if base and base.errors else Verdict.NOW_FAILS)
    if not base or not new:
        return Row(pair, Verdict.BASE_ONLY if base else Verdict.NEW_ONLY)
    if pair.metric == FAILURE:
        return Row(pair, Verdict.FIXED)
    return Row(pair, Verdict.INCONCLUSIVE, reason="no samples")


def is_worse(higher_is_better: bool | None, ratio: float) -> bool:
    """If the direction is None, every change counts as worse."""
    return higher_is_better != (ratio > 0)


def is_large_slowdown(higher_is_better: bool | None, ratio: float) -> bool:
    """A time that is 25% longer is a rate that is 20% lower."""
    is_large = ratio >= LARGE_SLOWDOWN or ratio <= 1 / (1 + LARGE_SLOWDOWN) - 1
    return is_large and is_worse(higher_is_better, ratio)


def is_interval_large_slowdown(higher_is_better: bool | None, change: Change) -> bool:
    return all(is_large_slowdown(higher_is_better, it) for it in (change.low, change.high))


def classify_change(
    pair: Pair, change: Change | None, threshold: float, *, is_significant: bool
) -> tuple[Verdict, str]:
    """Returns the verdict and its reason."""
    if change is None:
        return Verdict.INCONCLUSIVE, "no finite ratio"
    limit = threshold + _ROUNDING_ERROR
    if -limit <= change.low and change.high <= limit:
        return Verdict.UNCHANGED, ""
    higher_is_better = metric_names.higher_is_better(pair.metric)
    if is_significant and abs(change.ratio) > limit:
        if higher_is_better is None:
            return Verdict.INCONCLUSIVE, "unknown whether higher or lower is better"
        if not is_worse(higher_is_better, change.ratio):
            return Verdict.IMPROVEMENT, ""
        if not change.is_variance_assumed or metric_names.is_memory(pair.metric):
            return Verdict.REGRESSION, ""
        if pair.new and pair.new.background_load >= BUSY_LOAD:
            return Verdict.INCONCLUSIVE, "busy machine"
        if is_interval_large_slowdown(higher_is_better, change):
            return Verdict.REGRESSION, ""
    return classify_insignificant_change(higher_is_better, change, threshold)


def classify_insignificant_change(
    higher_is_better: bool | None, change: Change, threshold: float
) -> tuple[Verdict, str]:
    for bound in change.low, change.high:
        if is_large_slowdown(higher_is_better, bound) and abs(bound) > threshold:
            reason = "too few runs" if change.is_variance_assumed else "too noisy"
            return Verdict.INCONCLUSIVE, reason
    is_beyond_threshold = change.low > threshold or change.high < -threshold
    if is_beyond_threshold and is_worse(higher_is_better, change.ratio):
        # The interval alone shows a regression, but the corrected test does not confirm it.
        return Verdict.INCONCLUSIVE, "too few runs"
    return Verdict.NOISE, ""
