"""Takes a run's own share out of a runner's running totals, where a log shows no `reset()`."""

from __future__ import annotations

from typing import NamedTuple

from otel_llmstats.integrations.executorch.stats import Stats, Totals
from otel_llmstats.tools.log_import.reader import MAX_HELD


class _Previous(NamedTuple):
    totals: Totals
    ns_per_token: float | None  # of its own share
    adjacent: bool = True  # false once a run may have been missed since


class Shares:
    def __init__(self) -> None:
        self._of_runner: dict[tuple[int, int], _Previous] = {}

    def miss_a_run(self) -> None:
        for runner, previous in self._of_runner.items():
            self._of_runner[runner] = previous._replace(adjacent=False)

    def own(self, stats: Stats) -> Totals | None:
        runner = stats.load_started_ns, stats.load_ended_ns
        previous = self._of_runner.pop(runner, None)
        own = stats.totals if previous is None else _share(stats, previous)
        known = own is not None and max(own) <= (stats.duration_ns or 0)
        per_token = sum(own or ()) / max(1, stats.generated_tokens) if known else None
        self._of_runner[runner] = _Previous(stats.totals, per_token)
        if len(self._of_runner) > MAX_HELD:
            del self._of_runner[next(iter(self._of_runner))]
        return own


def _share(stats: Stats, previous: _Previous) -> Totals | None:
    """All of the totals if the runner was reset, else their rise; None if either may be so."""
    whole, rise = stats.totals, stats.totals.since(previous.totals)
    if min(rise) < 0:
        return whole
    if not previous.adjacent:
        return None
    if rise == whole or max(whole) > (stats.duration_ns or 0):
        return rise
    if previous.ns_per_token is None:
        return None
    expected_ns = previous.ns_per_token * stats.generated_tokens
    return min(whole, rise, key=lambda share: abs(sum(share) - expected_ns))
