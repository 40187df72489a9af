"""The Pools and jobs dashboard: which phase got slower, on which pool, since which job."""

from __future__ import annotations

from collections.abc import Sequence

from grafana_foundation_sdk.models.dashboard import Dashboard

from collector.generator import panels, promql
from collector.generator.panels import Column, Line, Panel, graph
from collector.generator.promql import JOB, POOL, Reading, mean, quantile, series, total
from otel_llmstats import catalogue
from otel_llmstats.catalogue import MODEL, RANK, Metric

_PHASES = {
    "Queue": catalogue.QUEUE_DURATION,
    "Tokenize": catalogue.TOKENIZE_DURATION,
    "Prefill": catalogue.PREFILL_DURATION,
    "Decode per token": catalogue.TIME_PER_OUTPUT_TOKEN,
}
_REQUESTS = series(catalogue.REQUEST_DURATION, "_count")
_RANKED = {RANK: ".+"}


def _columns(rows: Sequence[str], read: Reading) -> list[Column]:
    return [
        Column("Requests", "short", total(read(_REQUESTS), rows)),
        Column("Mean prompt", "short", mean(catalogue.REQUEST_INPUT_TOKENS, rows, read)),
        *(Column(phase, "s", mean(metric, rows, read)) for phase, metric in _PHASES.items()),
        Column("TTFT p95", "s", quantile(0.95, catalogue.TIME_TO_FIRST_TOKEN, rows, read)),
    ]


def _pools() -> Panel:
    rows = (MODEL, *POOL)
    about = "Each phase's mean over this time range."
    return panels.table("Pools", about, rows, *_columns(rows, promql.over_range))


def _jobs() -> Panel:
    rows = (MODEL, *JOB, *POOL)
    stamps = f"min_over_time(timestamp({_REQUESTS})[$__range:$__interval])"
    first_seen = f"min by ({promql.labels(rows)}) ({stamps}) * 1000"
    return panels.table(
        "Jobs",
        "Each phase's mean since the job's processes started, newest job first.",
        rows,
        Column("First seen in range", "dateTimeAsLocal", first_seen),
        *_columns(rows, promql.since_start),
    )


def _side_by_side(kind: str, attributes: Sequence[str]) -> list[list[Panel]]:
    by = (MODEL, *attributes)

    def compared(title: str, about: str, unit: str, expression: str) -> Panel:
        return graph(f"{title} by {kind}", about, unit, Line(expression, panels.legend(*by)))

    first_token = quantile(0.95, catalogue.TIME_TO_FIRST_TOKEN, by)
    tokens = total(promql.OUTPUT_TOKEN_RATE, by)
    return [
        [
            compared(phase, f"The mean. {it.description}", "s", mean(it, by))
            for phase, it in _PHASES.items()
        ],
        [
            compared("Time to first token", "The 95th percentile.", "s", first_token),
            compared("Output tokens", "Tokens produced, a second.", "suffix: tok/s", tokens),
        ],
    ]


def _slowest_rank(title: str, metric: Metric, what: str) -> Panel:
    group = (what, *JOB)
    means = mean(metric, (*group, RANK), promql.over_range, _RANKED)
    by = promql.labels(group)
    slowest = f"topk by ({by}) (1, {means})"
    lead = f"{slowest} / on ({by}) group_left () quantile by ({by}) (0.5, {means})"
    return panels.table(
        title,
        "The rank with the highest mean in each job over this time range, against the median rank.",
        (*group, RANK),
        Column("Times the median", "suffix:×", lead),
        Column("Mean", "s", slowest),
    )


def _by_rank() -> Panel:
    by = (MODEL, *JOB, RANK)
    line = Line(mean(catalogue.TIME_PER_OUTPUT_TOKEN, by, where=_RANKED), panels.legend(*by))
    return graph("Decode per token by rank", "The mean; a straggler stands apart.", "s", line)


def build() -> Dashboard:
    return panels.assemble(
        "pools",
        "LLM pools and jobs",
        "Which phase got slower, on which pool, since which job.",
        {
            "By pool": [[_pools()], *_side_by_side("pool", POOL)],
            "By job": [[_jobs()], *_side_by_side("job", JOB)],
            "By rank": [
                [
                    _slowest_rank(
                        "Slowest rank, per token", catalogue.TIME_PER_OUTPUT_TOKEN, MODEL
                    ),
                    _slowest_rank(
                        "Slowest rank, per timer", catalogue.GPU_DURATION, catalogue.TIMER_NAME
                    ),
                ],
                [_by_rank()],
            ],
        },
    )
