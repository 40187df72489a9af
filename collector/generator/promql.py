"""PromQL for the catalogue's metrics, narrowed by the dashboards' variables."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

from otel_llmstats import catalogue
from otel_llmstats.catalogue import Metric

SERVICE = "service.name"
POOL = (catalogue.DEVICE_POOL, catalogue.DEVICE_POOL_ID)
JOB = (catalogue.JOB_ARN, catalogue.JOB_ID)  # a scheduler gives one or the other

VARIABLES = {
    "service": SERVICE,
    "model": catalogue.MODEL,
    "pool": catalogue.DEVICE_POOL,
    "job_arn": catalogue.JOB_ARN,
    "job_id": catalogue.JOB_ID,
}

_UNIT_SUFFIXES = {"s": "_seconds", "By": "_bytes", "W": "_watts", "J": "_joules"}

Attributes = Iterable[str]
Reading = Callable[[str], str]  # what to make of a series over time, such as `rate`


def label(attribute: str) -> str:
    return attribute.replace(".", "_")


def labels(attributes: Attributes) -> str:
    return ", ".join(map(label, attributes))


def name(metric: Metric) -> str:
    suffix = "_total" if metric.kind == "counter" else ""
    return label(metric.name) + _UNIT_SUFFIXES.get(metric.unit, "") + suffix


def series(metric: Metric, part: str = "", where: Mapping[str, str] | None = None) -> str:
    """`part` is a histogram's `_sum`, `_count` or `_bucket`; `where` holds regular expressions."""
    carried = (SERVICE, *catalogue.IDENTITY, *metric.attributes)
    chosen = [(attribute, f"${it}") for it, attribute in VARIABLES.items() if attribute in carried]
    pairs = [*chosen, *(where or {}).items()]
    matchers = ", ".join(f'{label(attribute)}=~"{pattern}"' for attribute, pattern in pairs)
    return f"{name(metric)}{part}{{{matchers}}}"


def rate(selector: str) -> str:
    return f"rate({selector}[$__rate_interval])"


def event_rate(selector: str) -> str:
    """A rate that sees a rare event: `rate` misses what a series holds at its first sample.

    A series that appeared within the window counts in full, if its process was reporting before.
    """
    reporting = f"{name(catalogue.DROPPED)} offset $__rate_interval"
    new = f"{selector} unless {selector} offset $__rate_interval and on (job, instance) {reporting}"
    return f"({new}) / ($__rate_interval_ms / 1000) or {rate(selector)}"


def over_range(selector: str) -> str:
    return f"increase({selector}[$__range])"


def since_start(selector: str) -> str:
    """All that each process in the time range has counted, before its first sample too."""
    return f"last_over_time({selector}[$__range])"


def current(selector: str) -> str:
    """Prometheus would show a pushed value for five minutes after its process has gone."""
    return f"{selector} and present_over_time({selector}[90s])"


def total(expression: str, by: Attributes = ()) -> str:
    return f"sum by ({labels(by)}) ({expression})"


def greatest(expression: str, by: Attributes) -> str:
    return f"max by ({labels(by)}) ({expression})"


def mean(
    metric: Metric, by: Attributes, read: Reading = rate, where: Mapping[str, str] | None = None
) -> str:
    amount, count = (total(read(series(metric, part, where)), by) for part in ("_sum", "_count"))
    return f"{amount} / ({count} > 0)"


def quantile(share: float, metric: Metric, by: Attributes, read: Reading = rate) -> str:
    return f"histogram_quantile({share}, {total(read(series(metric, '_bucket')), ['le', *by])})"


def buckets(metric: Metric) -> str:
    """A whole boundary is 1.0 in a scrape and 1 by OTLP; a heatmap needs them in one row."""
    spelled_alike = (
        f'label_replace({rate(series(metric, "_bucket"))}, "le", "$1", "le", "(.*)[.]0")'
    )
    return total(spelled_alike, ["le"])


OUTPUT_TOKEN_RATE = rate(series(catalogue.TOKENS, where={catalogue.TOKEN_TYPE: "output"}))

# Few series, which between them name every process from its start and every model from its load.
PRESENT = '{{__name__=~"{}|{}|{}_count"}}'.format(
    *map(name, (catalogue.DROPPED, catalogue.REQUESTS_ACTIVE, catalogue.LOAD_DURATION))
)
