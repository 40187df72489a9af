"""Explains what a comparison could not decide, and how to decide it."""

from __future__ import annotations

import shlex
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from otel_llmstats.tools.compare import fields, lengths, matching
from otel_llmstats.tools.compare.changes import DEFAULT_RUN_DEVIATION
from otel_llmstats.tools.compare.series import Series
from otel_llmstats.tools.compare.verdicts import BUSY_LOAD, Comparison, Verdict
from otel_llmstats.tools.tables import plain

MAX_CANDIDATES = 100  # unmatched series that are searched for a counterpart
MAX_MISMATCH_NOTES = 3

_RUN_COMMAND = "`compare --run BASE_COMMAND NEW_COMMAND`"

type Escape = Callable[[str], str]


def create_notes(comparison: Comparison, escape: Escape = plain) -> list[str]:
    """`escape` is applied to all text that comes from records or paths."""
    notes = [*_describe_mismatches(comparison, escape), *_describe_uncertainty(comparison)]
    cases = {it.fields.get("case") for it in comparison.configurations}
    if lengths.POOLED_CASE in cases:
        notes.append(
            "The logged requests differ in length, so their rates are pooled. Durations are "
            f"compared only for lengths that each side has {lengths.MIN_REPEATS} times."
        )
    if run := comparison.run_summary:
        notes.append(
            f"Stopped after {run.pair_count} pair{'s' * (run.pair_count != 1)} of runs: "
            f"{run.stop_reason}. The records are in {escape(str(run.directory))}"
        )
    return notes


def _describe_uncertainty(comparison: Comparison) -> Iterator[str]:
    assumed = [row for row in comparison.rows if row.change and row.change.is_variance_assumed]
    load = max((row.pair.new.background_load for row in assumed if row.pair.new), default=0)
    if load >= BUSY_LOAD:
        yield f"Other processes used up to {load:.0%} of the CPU time during a run."
    if comparison.run_summary:
        remedy = "raise --time-budget"
    elif comparison.group_fields:
        remedy = "add files until each value has three runs or more"
    else:
        remedy = f"use {_RUN_COMMAND}, or give each side a directory of three runs or more"
    if assumed:
        yield (
            "There are too few runs to measure the variation between runs, so "
            f"{DEFAULT_RUN_DEVIATION:.0%} is assumed, and only a large change is significant. "
            f"To decide a smaller one, {remedy}."
        )
    elif any(row.verdict is Verdict.INCONCLUSIVE and row.change for row in comparison.rows):
        if not comparison.run_summary:
            remedy = f"add runs, or use {_RUN_COMMAND}"
        yield f"To narrow the intervals, {remedy}."


def _describe_mismatches(comparison: Comparison, escape: Escape) -> list[str]:
    """Names the fields in which each unmatched series differs from its nearest counterpart."""
    unmatched = [row.pair for row in comparison.rows if not (row.pair.base and row.pair.new)]
    base_only = [pair for pair in unmatched if pair.base]
    # `--by` leaves a model that has a single group on the base side.
    others = unmatched if comparison.group_fields else [it for it in unmatched if it.new]
    candidates: dict[str, list[Series]] = defaultdict(list)
    for pair in others:
        if (series := pair.new or pair.base) and len(candidates[pair.metric]) < MAX_CANDIDATES:
            candidates[pair.metric].append(series)
    notes: dict[tuple[str, ...], str] = {}
    for metric, base, _ in base_only[:MAX_CANDIDATES]:
        assert base
        eligible = [it for it in candidates[metric] if _is_other_group(base, it, comparison)]
        if nearest := matching.find_nearest(base, eligible):
            names = _find_blocking_fields(base, nearest, comparison.group_fields)
            if names and names not in notes:
                notes[names] = _format_mismatch(
                    names, base, nearest, comparison.group_fields, escape
                )
    return list(notes.values())[:MAX_MISMATCH_NOTES]


def _is_other_group(first: Series, second: Series, comparison: Comparison) -> bool:
    names = fields.find_differences(first.configuration.fields, second.configuration.fields)
    return not comparison.group_fields or any(name in names for name in comparison.group_fields)


def _find_blocking_fields(
    base: Series, new: Series, group_fields: Sequence[str]
) -> tuple[str, ...]:
    names = fields.find_differences(base.configuration.fields, new.configuration.fields)
    names = [name for name in names if name not in group_fields]
    if "device" in names:  # `--by device` covers the hardware fields
        names = [name for name in names if name not in fields.HARDWARE]
    return tuple([name for name in names if name not in fields.SETUP] or names)


def _format_mismatch(
    names: Sequence[str], base: Series, new: Series, group_fields: Sequence[str], escape: Escape
) -> str:
    def format_value(series: Series, name: str) -> str:
        return escape(series.configuration.fields.get(name) or "none")

    def format_option(option: str, values: Sequence[str]) -> str:
        return escape(shlex.join((option, ",".join(values))))

    differences = ", ".join(
        f"{escape(name)} ({format_value(base, name)} against {format_value(new, name)})"
        for name in names
    )
    return (
        f"Some records have no match because they differ in {differences}. "
        f"Use {format_option('--by', (*group_fields, *names))} for their ratios, "
        f"or {format_option('--ignore-field', names)} to match them regardless."
    )
