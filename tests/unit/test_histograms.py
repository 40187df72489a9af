"""The buckets, and our own aggregations compared with the SDK's."""

import dataclasses
from array import array
from itertools import accumulate, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.resources import Resource

from otel_llmstats import catalogue, sdk_compat
from otel_llmstats.exporters.console.summary import estimate_quantile
from otel_llmstats.exporters.prometheus.merging import label_points, merge_points
from otel_llmstats.metrics import distributions
from otel_llmstats.metrics.aggregations import Aggregations
from otel_llmstats.metrics.application import ApplicationMeter
from otel_llmstats.metrics.points import Snapshot, group_by_metric
from otel_llmstats.metrics.sdk_data import build_metrics_data, iterate_data_points
from otel_llmstats.utils.threads import NO_THROTTLE

LATENCY, ATTRIBUTES = catalogue.INTER_TOKEN_LATENCY, {"a": "b"}
BOUNDARIES_NS = st.sampled_from([round(bound * 1e9) for bound in LATENCY.buckets])
BATCHES = st.lists(
    st.lists(st.integers(0, 10**11) | BOUNDARIES_NS, min_size=1), min_size=1, max_size=4
)


def create_series(backend_name):
    """Returns a series of our aggregations or of an application's meter, and its collector."""
    if backend_name == "application":
        reader = InMemoryMetricReader()
        backend = ApplicationMeter(MeterProvider([reader], shutdown_on_exit=False))
        return backend.bind(LATENCY, ATTRIBUTES), lambda: get_only_point(reader.get_metrics_data())
    aggregations = Aggregations()

    def collect():
        snapshot = Snapshot(group_by_metric(aggregations.collect(NO_THROTTLE)), 0, 0)
        return get_only_point(build_metrics_data(snapshot, Resource.get_empty()))

    return aggregations.bind(LATENCY, ATTRIBUTES), collect


def record_batches(series, batches):
    for batch in batches:
        if len(batch) > 1:
            series.record_distribution(distributions.create_distribution(sorted(batch), sum(batch)))
        else:
            series.record(batch[0] / 1e9)


def collect_from_sdk(batches):
    reader = InMemoryMetricReader()
    meter = MeterProvider([reader], shutdown_on_exit=False).get_meter(catalogue.SCOPE)
    histogram = sdk_compat.create_histogram(meter, LATENCY.name, "s", "", LATENCY.buckets)
    for batch in batches:
        for value_ns in batch:
            histogram.record(value_ns / 1e9, ATTRIBUTES)
    return get_only_point(reader.get_metrics_data())


def get_only_point(data):
    [(_, point)] = iterate_data_points(data)
    return point


def assert_equal_points(actual, expected):
    assert actual.sum == pytest.approx(expected.sum)
    ignored = {"sum": 0, "start_time_unix_nano": 0, "time_unix_nano": 0}
    assert dataclasses.replace(actual, **ignored) == dataclasses.replace(expected, **ignored)


@pytest.mark.parametrize("backend_name", ["ours", "application"])
@given(BATCHES)
def test_bulk_counting_agrees_with_the_sdk(backend_name, batches):
    series, collect = create_series(backend_name)
    record_batches(series, batches)
    assert_equal_points(collect(), collect_from_sdk(batches))


@st.composite
def draw_scheduled_timestamps(draw):
    """Requests that take part in a run of one engine's steps. Some of them skip a step."""
    latency_ns = st.integers(0, 10**10) | BOUNDARIES_NS
    steps_ns = list(accumulate(draw(st.lists(latency_ns, min_size=2, max_size=20))))
    requests = []
    for _ in range(draw(st.integers(1, 4 * distributions.MIN_BATCHED_REQUESTS))):
        first_index = draw(st.integers(0, len(steps_ns) - 2))
        timestamps_ns = steps_ns[first_index : draw(st.integers(first_index + 2, len(steps_ns)))]
        if len(timestamps_ns) > 2 and not draw(st.integers(0, 3)):
            del timestamps_ns[draw(st.integers(1, len(timestamps_ns) - 2))]
        requests.append(array("q", timestamps_ns) if draw(st.booleans()) else timestamps_ns)
    # With the longest-lived first, all of them are batched together.
    return sorted(requests, key=lambda it: -it[-1]) if draw(st.booleans()) else requests


@pytest.mark.parametrize("backend_name", ["ours", "application"])
@given(draw_scheduled_timestamps())
def test_latencies_that_are_counted_together_are_those_of_each_request(backend_name, requests):
    series, collect = create_series(backend_name)
    for timestamps_ns in requests:
        series.record_shared_timestamps(timestamps_ns)
    latencies = [[later - earlier for earlier, later in pairwise(it)] for it in requests]
    expected = collect_from_sdk(latencies)
    for _ in range(2):  # a collection counts nothing twice
        assert_equal_points(collect(), expected)


@pytest.mark.parametrize(
    ("stride", "max_held"), [(0, distributions.MAX_BATCHED_TIMESTAMPS), (100, 100)]
)
def test_timestamps_are_held_only_while_they_overlap_and_fit(stride, max_held):
    batch, counted = distributions.TimestampBatch(), 0
    for number in range(1, 1000):
        start = number * stride
        counted += sum(it.ranks[-1] for it in batch.add(list(range(start, start + 100))))
        assert 0 < number * 99 - counted <= max_held


@given(BATCHES, st.randoms())
def test_workers_add_up_to_the_same_total_in_any_order(batches, random):
    workers = []
    for batch in batches:
        record_batches((aggregations := Aggregations()).bind(LATENCY, ATTRIBUTES), [batch])
        workers.append(label_points(aggregations.collect(NO_THROTTLE), ()))
    total = merge_points(workers)
    random.shuffle(workers)
    assert merge_points([merge_points(workers[:1]), merge_points(workers[1:])]) == total
    assert tuple(total[0].bucket_counts) == collect_from_sdk(batches).bucket_counts


@given(st.lists(st.integers(10**5, 6 * 10**10), min_size=1), st.sampled_from([50, 95, 100]))
def test_a_quantile_is_within_its_bucket_of_the_true_one(values_ns, percent):
    expected = sorted(values_ns)[-(-percent * len(values_ns) // 100) - 1] / 1e9
    estimate = estimate_quantile([collect_from_sdk([values_ns])], percent / 100)
    assert expected / 1.501 <= estimate <= expected * 1.501
    assert estimate <= max(values_ns) / 1e9 * (1 + 1e-9)


@pytest.mark.parametrize(
    "metric", [it for it in catalogue.METRICS.values() if it.buckets], ids=lambda it: it.name
)
def test_neighbouring_buckets_are_close(metric):
    usual = [bound for bound in metric.buckets if metric.unit == "s" or 2 <= bound <= 2**20]
    assert all(1 < high / low <= 1.5 + 1e-9 for low, high in pairwise(usual))


def test_buckets_span_their_ranges_and_keep_the_advised_boundaries():
    assert {1e-6, 10} < set(catalogue.GPU_DURATION.buckets)
    assert {1e-4, 0.025, 0.15, 2.5, 60} < set(LATENCY.buckets)
    assert {0.001, 0.01, 0.64, 81.92, 1800} < set(catalogue.REQUEST_DURATION.buckets)
    assert {0.001, 0.06, 7.5, 1800} < set(catalogue.TIME_TO_FIRST_TOKEN.buckets)
    assert {1, 4, 1024, 67108864} < set(catalogue.REQUEST_INPUT_TOKENS.buckets)
