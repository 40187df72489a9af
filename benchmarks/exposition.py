"""CPU time of the Prometheus exposition, against prometheus_client rendering the same series."""

import os
import statistics
import time

import prometheus_client
from harness import finish, generate_traffic, report
from prometheus_client.parser import text_string_to_metric_families

import otel_llmstats as llmstats

TARGET_MODEL_COUNT = 30


def build_reference_registry(exposition):
    """A registry of prometheus_client's own metrics, with the series of our exposition."""
    registry = prometheus_client.CollectorRegistry()
    classes = {"histogram": prometheus_client.Histogram, "counter": prometheus_client.Counter}
    for family in text_string_to_metric_families(exposition.decode()):
        label_names = sorted({name for it in family.samples for name in it.labels} - {"le"})
        options = {"registry": registry}
        if family.type == "histogram":
            bounds = {float(it.labels["le"]) for it in family.samples if "le" in it.labels}
            options["buckets"] = sorted(bounds)
        metric_class = classes.get(family.type, prometheus_client.Gauge)
        metric = metric_class(family.name, family.documentation, label_names, **options)
        for sample in family.samples:
            if "le" not in sample.labels:
                metric.labels(*(sample.labels.get(name, "") for name in label_names))
    return registry


def measure_ms(render):
    started = time.process_time()
    render()
    return (time.process_time() - started) * 1e3


def compare(model_count):
    llmstats.configure(export="prometheus", device_pool=f"{model_count} models")
    generate_traffic(model_count)
    first_ms = measure_ms(llmstats.prometheus_page)
    exposition = llmstats.prometheus_page()[0]
    registry = build_reference_registry(exposition)
    rounds = []
    for _ in range(9 if model_count <= TARGET_MODEL_COUNT else 3):
        generate_traffic(model_count)  # so that every series has changed since the last scrape
        rounds.append(
            (
                measure_ms(llmstats.prometheus_page),
                measure_ms(lambda: prometheus_client.generate_latest(registry)),
            )
        )
    our_ms, their_ms = map(statistics.median, zip(*rounds, strict=True))
    line_count = exposition.count(b"\n")
    report(
        f"{model_count} models, {line_count:,} lines",
        f"{our_ms:.2f} ms against {their_ms:.1f}, {their_ms / our_ms:.1f}× less"
        f" (first {first_ms:.0f} ms)",
        their_ms / our_ms >= 20 if model_count == TARGET_MODEL_COUNT else None,
        "20×",
    )


if __name__ == "__main__":
    os.environ["OTEL_LLMSTATS_PROMETHEUS_SERVER"] = "false"
    prometheus_client.disable_created_metrics()  # we have no such series
    for count in (1, TARGET_MODEL_COUNT, 200):
        compare(count)
    finish()
