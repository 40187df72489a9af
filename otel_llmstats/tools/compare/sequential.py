"""The stopping rule of `compare --run`.

Testing after every pair would multiply the false positive rate. Instead the error probability is
divided in advance (Bonferroni) between a fixed list of interim analyses and the final one.
"""

from __future__ import annotations

import dataclasses

from otel_llmstats.tools import metric_names
from otel_llmstats.tools.compare import analysis, matching, verdicts
from otel_llmstats.tools.compare.series import ResultSet
from otel_llmstats.tools.compare.verdicts import Row, Verdict

INTERIM_PAIR_COUNTS = (5, 7, 10, 15, 20, 30, 45, 70, 100, 150)
MAX_PAIRS = 250
# The shares add up to one half, because at such small p-values the trimmed t test rejects about
# twice as often as its nominal level.
FINAL_ALPHA_SHARE = 0.25
_INTERIM_ALPHA_SHARE = 0.25 / len(INTERIM_PAIR_COUNTS)


def analyze_interim(
    base: ResultSet, new: ResultSet, criteria: analysis.Criteria, pair_count: int
) -> tuple[list[Row], str] | None:
    """Returns the rows and the reason to stop, or None if more pairs are needed."""
    is_scheduled = pair_count in INTERIM_PAIR_COUNTS
    rows = _analyze(base, new, criteria, _INTERIM_ALPHA_SHARE if is_scheduled else 0)
    if any(row.verdict is Verdict.NOW_FAILS for row in rows):
        return rows, "a case failed"
    if not any(row.change for row in rows):
        return rows, "no metric is on both sides"
    has_regression = any(row.verdict is Verdict.REGRESSION for row in rows)
    if is_scheduled and (has_regression or all(_is_decided(it, criteria.threshold) for it in rows)):
        return rows, "the verdict is clear"
    return None


def analyze_final(base: ResultSet, new: ResultSet, criteria: analysis.Criteria) -> list[Row]:
    return _analyze(base, new, criteria, FINAL_ALPHA_SHARE)


def _analyze(
    base: ResultSet, new: ResultSet, criteria: analysis.Criteria, alpha_share: float
) -> list[Row]:
    criteria = dataclasses.replace(criteria, paired=True, alpha_share=alpha_share)
    return analysis.analyze_pairs(matching.match_sides(base, new), criteria)


def _is_decided(row: Row, threshold: float) -> bool:
    """True if more pairs are unlikely to turn the row into a regression."""
    if not row.change:
        return True
    if row.is_tail:  # its interval narrows too slowly to wait for the threshold
        return row.verdict is not Verdict.INCONCLUSIVE and row.change.low <= 0
    higher_is_better = metric_names.higher_is_better(row.pair.metric)
    bounds = row.change.low, row.change.high
    return all(abs(it) <= threshold for it in bounds if verdicts.is_worse(higher_is_better, it))
