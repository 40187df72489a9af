"""Publishes this process's metrics, and serves the whole service's if it holds the port."""

import contextlib
import os
from typing import TYPE_CHECKING, override

from opentelemetry.sdk.resources import SERVICE_INSTANCE_ID, SERVICE_NAME, Resource

from otel_llmstats import catalogue
from otel_llmstats.config import Settings
from otel_llmstats.exporters.base import Exporter
from otel_llmstats.exporters.console.summary import print_summary
from otel_llmstats.exporters.prometheus import merging
from otel_llmstats.exporters.prometheus.exposition import Format, render_exposition
from otel_llmstats.exporters.prometheus.server import MetricsServer
from otel_llmstats.metrics.points import Point, Snapshot, group_by_metric
from otel_llmstats.metrics.reader import MetricReader
from otel_llmstats.metrics.sdk_data import build_metrics_data
from otel_llmstats.utils import errors, threads

if TYPE_CHECKING:
    from otel_llmstats.exporters.prometheus.multiprocess import MultiProcessStore

PUBLISH_INTERVAL_S = 1.0
SERIES_LABELS = (SERVICE_NAME, *catalogue.IDENTITY)  # resource attributes on every series


class PrometheusExporter(Exporter):
    has_metrics = True

    def __init__(
        self,
        settings: Settings,
        resource: Resource,
        reader: MetricReader,
        *,
        is_only_exporter: bool,
    ) -> None:
        super().__init__("metrics for Prometheus", PUBLISH_INTERVAL_S)
        self._settings, self._resource, self._reader = settings, resource, reader
        self._is_only_exporter = is_only_exporter
        attributes = resource.attributes
        self._labels = tuple((key, attributes[key]) for key in SERIES_LABELS if key in attributes)
        per_process = (SERVICE_INSTANCE_ID, catalogue.RANK)
        self._target = {key: it for key, it in attributes.items() if key not in per_process}
        self._address = f"{settings.prometheus_host}:{settings.prometheus_port}"
        self._lock = threads.RLock()
        self._server: MetricsServer | None = None
        self._store: MultiProcessStore | None = None
        self._published_write_count: int | None = None
        self._published_observed: object = None
        self._was_scraped = self._has_exited = False

    @override
    def start(self) -> None:
        self._store = _join_service(f"{self._address} {self._target.get(SERVICE_NAME)!s}")
        super().start()
        self.request_flush(0).wait(1)  # so that the port is open when the first request ends

    def render(self, output_format: Format, throttle: threads.Throttle) -> list[bytes]:
        with self._lock:
            if self._store and not self._was_scraped:
                with contextlib.suppress(OSError):
                    self._store.mark_scraped()
            self._was_scraped = True
            points = self._collect_service(throttle)
        return render_exposition(group_by_metric(points), self._target, output_format, throttle)

    @override
    def collect(self, *, is_flush: bool) -> None:
        with self._lock:
            self._start_server()
            # The first write announces this member. A process that is alone needs no other.
            is_first = self._published_write_count is None
            if self._store and (is_flush or is_first or self._store.has_other_members()):
                self._publish(threads.Throttle(lambda: is_flush or self.has_flush_request()))

    @override
    def close(self) -> None:
        with self._lock:
            if self._server:
                self._server.stop()
                self._server = None
            if self._store:
                self._store.leave()
                self._store = None

    @override
    def on_exit(self) -> None:
        has_exited, self._has_exited = self._has_exited, True
        if not has_exited and self._lock.acquire(timeout=0.2):
            try:
                self._print_summary_if_never_scraped()
                self.close()
            finally:
                self._lock.release()

    @override
    def _at_fork_reinit(self) -> None:
        """The child's copy of the socket would keep the port in use after the parent has ended."""
        if self._server:
            self._server.socket.close()

    def _collect_service(self, throttle: threads.Throttle) -> list[Point]:
        write_count = self._reader.get_write_count()
        recorded = merging.label_points(self._reader.collect_recorded(throttle), self._labels)
        observed = merging.label_points(self._reader.collect_observed(), self._labels)
        points = recorded + observed
        if self._store:
            if self._store.has_other_members():  # the port's next holder must show no less
                self._publish(throttle, (write_count, recorded))
            if any(others := self._store.read_other_members(throttle)):
                points = merging.merge_points([points, *others], throttle)
        return merging.unscale_points(points)

    def _publish(
        self, throttle: threads.Throttle, recorded: tuple[int, list[Point]] | None = None
    ) -> None:
        """Rewrites only the files whose points have changed, so an idle process does no work."""
        assert self._store is not None
        try:
            if self._store.refresh():
                self._published_write_count = self._published_observed = None
            write_count = recorded[0] if recorded else self._reader.get_write_count()
            if write_count != self._published_write_count:
                points = (
                    recorded[1]
                    if recorded
                    else merging.label_points(self._reader.collect_recorded(throttle), self._labels)
                )
                self._store.publish("recorded", points, throttle)
                self._published_write_count = write_count
            if (observed_state := self._reader.get_observed_state()) != self._published_observed:
                points = merging.label_points(self._reader.collect_observed(), self._labels)
                self._store.publish("observed", points, throttle)
                self._published_observed = observed_state
        except OSError as error:
            errors.warn_once(
                f"cannot write this process's metrics under TMPDIR ({error.strerror}); a scrape "
                "shows the last values that the other workers could write"
            )

    def _start_server(self) -> None:
        if self._server or self._has_exited or not self._settings.prometheus_server:
            return
        if self._store and not self._store.claim_port():
            return
        host, port = self._settings.prometheus_host, self._settings.prometheus_port
        try:
            self._server = MetricsServer(host, port, lambda it: self.render(it, threads.Throttle()))
        except OSError as error:
            errors.warn_once(
                f"cannot serve Prometheus metrics on {self._address} ({error.strerror}); will keep "
                "trying. OTEL_EXPORTER_PROMETHEUS_PORT and _HOST choose another address"
            )

    def _print_summary_if_never_scraped(self) -> None:
        if self._was_scraped or not self._is_only_exporter:
            return
        if self._store and (self._store.was_scraped() or not self._store.is_last_member()):
            return
        points = group_by_metric(self._collect_service(threads.NO_THROTTLE))
        if any(catalogue.METRICS[name].buckets for name in points):
            errors.warn_once(
                "the process is exiting and Prometheus never scraped it, so its metrics are "
                "printed here. For a short job, export to otlp"
            )
            print_summary(build_metrics_data(Snapshot(points, 0, 0), self._resource))


def _join_service(key: str) -> "MultiProcessStore | None":
    if os.name != "posix":
        return None
    from otel_llmstats.exporters.prometheus.multiprocess import MultiProcessStore

    try:
        return MultiProcessStore(key)
    except OSError as error:
        errors.warn_once(
            f"Prometheus will see this process alone, without the service's other workers "
            f"({error}). Set TMPDIR to a directory that they can all write to"
        )
        return None
