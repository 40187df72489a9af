"""Reads the values that are known only at collection time: gauges and running requests."""

from collections.abc import Iterable, Sequence
from typing import Protocol, get_args

from otel_llmstats import catalogue
from otel_llmstats.active_requests import ActiveRequests
from otel_llmstats.metrics.points import Observation
from otel_llmstats.metrics.recorder import MetricRecorder
from otel_llmstats.utils import errors


class Observer(Protocol):
    def observe(self, metric: catalogue.Metric) -> Iterable[Observation]:
        """Called on an exporter's thread for each observed metric, whether it has it or not."""


class Observers:
    def __init__(self, active_requests: ActiveRequests) -> None:
        self.active_requests = active_requests
        self.sources: dict[object, Observer] = {}

    def count_running_tokens(self, recorders: Sequence[MetricRecorder]) -> None:
        """Adds the tokens that running requests have gained, so that counters rise meanwhile."""
        for labels, token_delta in self.active_requests.take_token_deltas().items():
            for recorder in recorders:
                recorder.record_tokens(labels, token_delta)

    def observe(self, metric: catalogue.Metric, recorder: MetricRecorder) -> list[Observation]:
        if metric is catalogue.REQUESTS_ACTIVE:
            return list(recorder.observe_active_requests(self.active_requests.count_by_state()))
        observations: list[Observation] = []
        if metric is catalogue.DROPPED:  # zeros too, so that the first drop shows as an increase
            counts = errors.get_drop_counts()
            reasons = get_args(errors.DropReason)
            observations += [(counts.get(it, 0), {catalogue.DROP_REASON: it}) for it in reasons]
        for source in list(self.sources.values()):
            try:
                observations += source.observe(metric)
            except Exception as error:
                errors.report_internal_error(error)
        return recorder.add_tags(observations)
