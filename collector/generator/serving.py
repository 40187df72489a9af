"""The Serving dashboard: how requests are doing, and which phase takes the time."""

from __future__ import annotations

from grafana_foundation_sdk.models.dashboard import Dashboard

from collector.generator import panels, promql
from collector.generator.panels import Column, Line, Panel, gauge, graph, percentiles, summed
from collector.generator.promql import event_rate, rate, series, since_start, total
from otel_llmstats import catalogue
from otel_llmstats.catalogue import MODEL

_PHASES = {
    "queue": catalogue.QUEUE_DURATION,
    "tokenize": catalogue.TOKENIZE_DURATION,
    "prefill": catalogue.PREFILL_DURATION,
    "decode": catalogue.DECODE_DURATION,
}
_LATENCIES = {
    "Request duration": catalogue.REQUEST_DURATION,
    "Time to first token": catalogue.TIME_TO_FIRST_TOKEN,
    "Time per output token": catalogue.TIME_PER_OUTPUT_TOKEN,
    "Gap between tokens": catalogue.INTER_TOKEN_LATENCY,
}
_REQUESTS = series(catalogue.REQUEST_DURATION, "_count")


def _outcomes() -> Panel:
    line = summed(event_rate(_REQUESTS), catalogue.OUTCOME, catalogue.ERROR_TYPE)
    about = "Requests that ended, a second; a client that leaves is cancelled, not an error."
    return graph("Requests by outcome", about, "reqps", line, stacked=True)


def _time_by_phase() -> Panel:
    lines = [
        Line(f"{total(rate(series(metric, '_sum')))} / ({total(rate(_REQUESTS))} > 0)", phase)
        for phase, metric in _PHASES.items()
    ]
    return graph("Time by phase", "Where a mean request's time goes.", "s", *lines, stacked=True)


def _slow_phases() -> Panel:
    phases = {**_PHASES, "sampling": catalogue.SAMPLING_DURATION}
    lines = [Line(promql.quantile(0.95, metric, ()), phase) for phase, metric in phases.items()]
    about = "Each phase's 95th percentile; sampling is a part of prefill and decode."
    return graph("Phases at p95", about, "s", *lines)


def _throughput() -> Panel:
    line = summed(rate(series(catalogue.TOKENS)), MODEL, catalogue.TOKEN_TYPE)
    return graph("Token throughput", "Tokens read and produced, a second.", "suffix: tok/s", line)


def _finish_reasons() -> Panel:
    line = summed(event_rate(series(catalogue.SEQUENCES)), catalogue.FINISH_REASON)
    return graph("Finish reasons", "Sequences that ended, a second.", "cps", line, stacked=True)


def _cache_hits() -> Panel:
    cached = rate(series(catalogue.CACHED_INPUT_TOKENS))
    read = f"{rate(series(catalogue.REQUEST_INPUT_TOKENS, '_sum'))} and {cached}"
    line = Line(f"{total(cached, [MODEL])} / ({total(read, [MODEL])} > 0)", panels.legend(MODEL))
    about = "Share of prompt tokens served from a cache, in the engines that report it."
    return graph("Prompt cache hits", about, "percentunit", line)


def _preemptions() -> Panel:
    line = summed(event_rate(series(catalogue.PREEMPTIONS)), MODEL)
    return graph("Preemptions", catalogue.PREEMPTIONS.description, "cps", line)


def _loads() -> Panel:
    metric = catalogue.LOAD_DURATION
    rows = (MODEL, catalogue.LOAD_STAGE, *promql.POOL, *promql.JOB, catalogue.ERROR_TYPE)
    return panels.table(
        "Model loads",
        "Every load by the processes in this time range, even one before their first sample.",
        rows,
        Column("Mean time", "s", promql.mean(metric, rows, since_start)),
        Column("Loads", "short", total(since_start(series(metric, "_count")), rows)),
    )


def build() -> Dashboard:
    return panels.assemble(
        "serving",
        "LLM serving",
        "How requests are doing, and which phase takes the time.",
        {
            "Requests": [[_outcomes(), _time_by_phase(), _slow_phases()]],
            "Latency": [
                [percentiles(title, metric, MODEL), panels.heatmap(f"{title}, spread", metric)]
                for title, metric in _LATENCIES.items()
            ],
            "Tokens": [
                [_throughput(), _finish_reasons()],
                [
                    percentiles("Prompt length", catalogue.REQUEST_INPUT_TOKENS, MODEL),
                    percentiles("Output length", catalogue.REQUEST_OUTPUT_TOKENS, MODEL),
                ],
            ],
            "Engine": [
                [
                    gauge(
                        "Running and waiting", catalogue.REQUESTS_ACTIVE, catalogue.REQUEST_STATE
                    ),
                    gauge("Fullest KV cache", catalogue.KV_CACHE_UTILIZATION, MODEL, *promql.POOL),
                    _cache_hits(),
                    _preemptions(),
                ],
                [_loads()],
            ],
        },
    )
