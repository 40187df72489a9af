"""Pools the rates of logged requests whose token counts differ."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Hashable

from otel_llmstats.tools import results
from otel_llmstats.tools.compare.fields import LENGTHS, NON_WORKLOAD, SETUP
from otel_llmstats.tools.compare.series import Configuration, ResultSet, Series

POOLED_CASE = "any length"
MIN_REPEATS = 3  # requests of one length, for that length to be a case of its own
MAX_LENGTH_RATIO = 2  # between the sides' median lengths; beyond it the workloads differ

_PER_TOKEN_METRICS = (results.PREFILL_RATE, results.DECODE_RATE, results.TPOT)


def pool_lengths(
    base: ResultSet, new: ResultSet, unmatched_fields: frozenset[str]
) -> tuple[ResultSet, ResultSet]:
    """Replaces the cases from logs, unless both sides repeat the same lengths."""
    groups: dict[Hashable, tuple[ResultSet, ResultSet]] = defaultdict(lambda: ({}, {}))
    excluded = unmatched_fields | {*LENGTHS, *SETUP}
    for index, side in enumerate((base, new)):
        for configuration, metrics in side.items():
            if configuration.is_from_log and configuration.fields.keys() - NON_WORKLOAD:
                groups[_get_key(configuration, excluded)][index][configuration] = metrics
    if not groups:
        return base, new
    base, new = dict(base), dict(new)
    for group in groups.values():
        if not all(group) or not _are_lengths_similar(*group):
            continue
        lengths = {_get_lengths(configuration) for side in group for configuration in side}
        repeated = _find_repeated_lengths(group[0]) & _find_repeated_lengths(group[1])
        if len(lengths) > 1 and lengths != repeated:
            for side, cases in zip((base, new), group, strict=True):
                for configuration in cases:
                    del side[configuration]
                side.update(_pool_rates(cases, repeated))
    return base, new


def _get_key(configuration: Configuration, excluded: frozenset[str]) -> Hashable:
    return frozenset(item for item in configuration.fields.items() if item[0] not in excluded)


def _get_lengths(configuration: Configuration) -> tuple[str | None, ...]:
    return tuple(map(configuration.fields.get, LENGTHS))


def _count_requests(metrics: dict[str, Series]) -> int:
    return max(series.sample_count for series in metrics.values())


def _find_repeated_lengths(cases: ResultSet) -> set[tuple[str | None, ...]]:
    return {_get_lengths(it) for it in cases if _count_requests(cases[it]) >= MIN_REPEATS}


def _list_lengths(cases: ResultSet, name: str) -> list[int]:
    """One value for each request."""
    return [
        int(configuration.fields[name])
        for configuration, metrics in cases.items()
        if configuration.fields.get(name, "").isdecimal()
        for _ in range(_count_requests(metrics))
    ]


def _are_lengths_similar(base: ResultSet, new: ResultSet) -> bool:
    for name in LENGTHS:
        sides = _list_lengths(base, name), _list_lengths(new, name)
        if all(sides):
            shorter, longer = sorted(statistics.median(side) for side in sides)
            if longer > MAX_LENGTH_RATIO * shorter:
                return False
    return True


def _pool_rates(cases: ResultSet, repeated: set[tuple[str | None, ...]]) -> ResultSet:
    """Durations depend on the lengths, so they remain only for the `repeated` lengths."""
    pooled: dict[Hashable, Configuration] = {}
    output: ResultSet = {}
    for configuration, metrics in cases.items():
        fields = {k: v for k, v in configuration.fields.items() if k not in LENGTHS}
        target = pooled.setdefault(
            frozenset(fields.items()),
            Configuration({**fields, "case": POOLED_CASE}, configuration.versions),
        )
        for metric, series in metrics.items():
            if metric in _PER_TOKEN_METRICS:
                output.setdefault(target, {}).setdefault(metric, Series(target)).merge(series)
            elif _get_lengths(configuration) in repeated:
                output.setdefault(configuration, {})[metric] = series
    return output
