"""Pairs the series of two result sets, or of the groups within one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from otel_llmstats.catalogue import DEVICE_POOL, DEVICE_POOL_ID
from otel_llmstats.tools.compare import fields, lengths
from otel_llmstats.tools.compare.series import Configuration, ResultSet, Series
from otel_llmstats.tools.errors import UsageError
from otel_llmstats.tools.results import FAILURE

type _Key = frozenset[tuple[str, str]]
type _Cases = dict[_Key, dict[str, list[Series]]]  # by workload, then by metric
type _Sides = tuple[Series | None, Series | None]
type _SetupMatcher = Callable[[Sequence[Series], Sequence[Series]], Iterator[_Sides]]

_NO_WORKLOAD: _Key = frozenset()  # a load, or a failure of the whole job
_REQUIRED_FIELDS = frozenset((*fields.SUBJECT, *fields.DEVICE, *fields.CASE))
_MACHINE_FIELDS = frozenset((*fields.DEVICE, *fields.HARDWARE))


class Pair(NamedTuple):
    """One metric of a case or, if `metric` is FAILURE, a case that failed on either side."""

    metric: str
    base: Series | None
    new: Series | None

    @property
    def configuration(self) -> Configuration:
        # The other side of a job's failure may be a series of any case.
        series = self.new if self.new and self.new.errors else self.base or self.new
        assert series
        return series.configuration


def match_sides(base: ResultSet, new: ResultSet) -> list[Pair]:
    return list(_match_result_sets(base, new, frozenset(), _match_equal_setups))


def expand_pool_field(names: Sequence[str]) -> list[str]:
    """A pool is identified by its name together with its id."""
    return list(dict.fromkeys((*names, *[DEVICE_POOL_ID] * (DEVICE_POOL in names))))


def match_groups(result_set: ResultSet, group_fields: Sequence[str]) -> list[Pair]:
    """Matches each value of `group_fields` with the first value that has the same model."""
    subject_fields = [name for name in fields.SUBJECT if name not in group_fields]
    subjects: dict[object, dict[object, ResultSet]] = defaultdict(lambda: defaultdict(dict))
    for configuration, metrics in result_set.items():
        values = configuration.fields
        # A load has no value for a size such as batch_size.
        if any(name in values or name not in fields.CASE for name in group_fields):
            group = tuple(values.get(name, "") for name in group_fields)
            subjects[tuple(map(values.get, subject_fields))][group][configuration] = metrics
    if len({group for groups in subjects.values() for group in groups}) < 2:
        raise UsageError(f"--by: the records have fewer than two values of {group_fields[0]}")

    unmatched_fields = frozenset(group_fields)
    if unmatched_fields & _MACHINE_FIELDS:  # these fields depend on each other
        unmatched_fields |= _MACHINE_FIELDS
    pairs: list[Pair] = []
    for reference, *others in (groups.values() for groups in subjects.values()):
        for other in others or [{}]:
            pairs += _match_result_sets(reference, other, unmatched_fields, _match_nearest_setups)
    matched = {pair.base for pair in pairs if pair.new}
    return [pair for pair in dict.fromkeys(pairs) if pair.new or pair.base not in matched]


def _match_result_sets(
    base: ResultSet, new: ResultSet, unmatched_fields: frozenset[str], match_setups: _SetupMatcher
) -> Iterator[Pair]:
    base, new = lengths.pool_lengths(base, new, unmatched_fields)
    # A field that one side lacks entirely, such as an argument of a newer release, cannot match.
    base_names, new_names = (set[str]().union(*(it.fields for it in side)) for side in (base, new))
    excluded = unmatched_fields | {*fields.SETUP} | ((base_names ^ new_names) - _REQUIRED_FIELDS)
    base_targets, new_targets = (_index_cases(side, excluded) for side in (base, new))

    # A job that fails before it has a device reports only its model and backend.
    job_failures = {
        _get_subject(target): target
        for target, cases in new_targets.items()
        if target not in base_targets and _has_only_job_failure(cases)
    }
    matched = set()
    for target, cases in base_targets.items():
        if target not in new_targets:
            target = job_failures.get(_get_subject(target), target)
        matched.add(target)
        yield from _match_cases(cases, new_targets.get(target, {}), match_setups)
    for target, cases in new_targets.items():
        if target not in matched:
            yield from _match_cases({}, cases, match_setups)


def _index_cases(result_set: ResultSet, excluded: frozenset[str]) -> dict[_Key, _Cases]:
    """Indexes by target, which is a model on a device."""
    targets: dict[_Key, _Cases] = defaultdict(dict)
    for configuration, metrics in result_set.items():
        target: list[tuple[str, str]] = []
        workload: list[tuple[str, str]] = []
        for name, value in configuration.fields.items():
            if value and name not in excluded:
                (target if name in fields.NON_WORKLOAD else workload).append((name, value))
        case = targets[frozenset(target)].setdefault(frozenset(workload), {})
        for metric, series in metrics.items():
            case.setdefault(metric, []).append(series)
    return dict(targets)


def _get_subject(target: _Key) -> _Key:
    return frozenset(item for item in target if item[0] in fields.SUBJECT)


def _has_only_job_failure(cases: _Cases) -> bool:
    return list(cases) == [_NO_WORKLOAD] and list(cases[_NO_WORKLOAD]) == [FAILURE]


def _match_cases(base: _Cases, new: _Cases, match_setups: _SetupMatcher) -> Iterator[Pair]:
    for workload in base | new:
        base_metrics, new_metrics = base.get(workload, {}), new.get(workload, {})
        if FAILURE in base_metrics or FAILURE in new_metrics:
            yield Pair(FAILURE, _get_outcome(base, workload), _get_outcome(new, workload))
        base_failed, new_failed = _has_failed(base, workload), _has_failed(new, workload)
        for metric in base_metrics | new_metrics:
            if metric == FAILURE:
                continue
            base_series, new_series = base_metrics.get(metric, ()), new_metrics.get(metric, ())
            if len(base_series) == len(new_series) == 1:
                yield Pair(metric, base_series[0], new_series[0])
                continue
            for before, after in match_setups(base_series, new_series):
                # The failure's row accounts for the missing side.
                if (before or not base_failed) and (after or not new_failed):
                    yield Pair(metric, before, after)


def _has_failed(cases: _Cases, workload: _Key) -> bool:
    return FAILURE in cases.get(workload, {}) or FAILURE in cases.get(_NO_WORKLOAD, {})


def _get_outcome(cases: _Cases, workload: _Key) -> Series | None:
    """The case's failure if it has one, else any series that shows that it ran."""
    metrics = cases.get(workload, {})
    if not metrics and not workload:  # a case that ran implies a successful load
        metrics = next((it for it in cases.values() if FAILURE not in it), {})
    return next(iter(metrics.get(FAILURE) or next(iter(metrics.values()), ())), None)


def _match_equal_setups(base: Sequence[Series], new: Sequence[Series]) -> Iterator[_Sides]:
    setups: dict[object, tuple[list[Series], list[Series]]] = defaultdict(lambda: ([], []))
    for index, side in enumerate((base, new)):
        for series in side:
            values = series.configuration.fields
            setups[tuple(values.get(name, "") for name in fields.SETUP)][index].append(series)
    for base_series, new_series in setups.values():
        if len(base_series) == len(new_series) == 1:
            yield base_series[0], new_series[0]
        else:
            yield from ((series, None) for series in base_series)
            yield from ((None, series) for series in new_series)


def _match_nearest_setups(base: Sequence[Series], new: Sequence[Series]) -> Iterator[_Sides]:
    yield from ((series, None) for series in base)  # `match_groups` removes those that match
    for series in new:
        yield find_nearest(series, base), series


def find_nearest(series: Series, candidates: Sequence[Series]) -> Series | None:
    """The candidate that differs from `series` in the fewest fields."""
    values = series.configuration.fields
    return min(
        candidates,
        key=lambda it: len(fields.find_differences(it.configuration.fields, values)),
        default=None,
    )
