"""Reads benchmark records and groups their samples by configuration, metric and run."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from otel_llmstats.tools import metric_names, results
from otel_llmstats.tools.compare import fields as field_names
from otel_llmstats.tools.compare import llama_bench, record_files
from otel_llmstats.tools.compare.record_header import Header, get_header_source, parse_header
from otel_llmstats.tools.compare.series import Configuration, ResultSet, Series
from otel_llmstats.tools.compare.validation import check_object, check_samples, get_string
from otel_llmstats.tools.errors import UsageError

LOAD_STATUS = "load_status"  # an error code among the metrics of ExecuTorch's Android app


@dataclass(frozen=True)
class Selection:
    """The command-line options that name metrics and fields."""

    ignored_metrics: Collection[str] = ()  # names or labels
    ignored_fields: Collection[str] = ()
    group_fields: Sequence[str] = ()  # of `--by`; these may be metadata

    def is_ignored(self, metric: str) -> bool:
        return metric in self.ignored_metrics or metric_names.label(metric) in self.ignored_metrics

    def is_matched(self, field: str) -> bool:
        is_metadata = field_names.is_metadata(field) and field not in self.group_fields
        return not is_metadata and field not in self.ignored_fields

    def validate(self, *readers: RecordReader) -> None:
        """Raises for a metric or field that none of the records has."""
        metrics = {name: None for reader in readers for name in reader.metrics}
        labels = [*map(metric_names.label, metrics)]
        known = {*metrics, *labels, *metric_names.LABELS, *metric_names.LABELS.values()}
        for name in self.ignored_metrics:
            if name.removesuffix(metric_names.TAIL_SUFFIX) not in known:
                raise UsageError(
                    f"--ignore: unknown metric {name!r}; the metrics are "
                    f"{', '.join(map(repr, labels))}"
                )
        fields = {name for reader in readers for name in reader.field_names}
        for option, names in ("--by", self.group_fields), ("--ignore-field", self.ignored_fields):
            for name in names:
                if name not in fields:
                    raise UsageError(
                        f"{option}: unknown field {name!r}; the fields are "
                        f"{', '.join(sorted(fields))}"
                    )


class RecordReader:
    """Accumulates the records of one side."""

    def __init__(self, selection: Selection | None = None) -> None:
        self.result_set: ResultSet = {}
        self.field_names: set[str] = set()
        self.metrics: dict[str, bool] = {}  # whether each is ignored
        self.failure_count = 0
        self._selection = selection or Selection()
        self._classified_names: dict[tuple[str, ...], tuple[list[str], list[str]]] = {}
        self._configurations: dict[Hashable, Configuration] = {}
        self._last_header: tuple[object, Header, Configuration] | None = None

    def read_paths(self, paths: Iterable[Path], run: Hashable = None) -> None:
        """Reads files and directories. If `run` is given, all their records belong to that run."""
        paths = list(paths)
        record_count = 0
        for file in record_files.find_files(paths):
            for number, record in enumerate(record_files.decode_records(file), 1):
                try:
                    self.add_record(record, file, run)
                except (UsageError, RecursionError) as error:
                    raise UsageError(f"{file}, record {number}: {error}") from None
                record_count += 1
        if not record_count:
            raise UsageError(f"no benchmark records in {', '.join(map(str, paths))}")

    def add_record(self, record: Any, file: Hashable, run: Hashable = None) -> None:
        record = check_object(record, "the record")
        if llama_bench.is_test(record):
            record = llama_bench.convert_test(record)
        metric = check_object(record.get("metric"), "metric")
        # The metrics of one case are consecutive records, so the last header is cached.
        source = get_header_source(record, metric)
        if not self._last_header or self._last_header[0] != source:
            header = parse_header(record, metric)
            self._last_header = source, header, self._get_configuration(header)
        _, header, configuration = self._last_header
        name = get_string(metric, "metric", "name", required=True)
        samples = []
        if name != results.FAILURE:  # ExecuTorch's failure records have a scalar 0 there
            samples = check_samples(metric.get("benchmark_values"), "metric.benchmark_values")
        if name not in self.metrics:
            self.metrics[name] = self._selection.is_ignored(name)
        if self.metrics[name]:
            return
        if name == results.FAILURE:
            fields = header.fields
            self._add_failure(header, fields.get("error_type") or fields.get("job_conclusion"))
        elif name == LOAD_STATUS:
            if any(samples):
                self._add_failure(header, f"{name} {max(samples, key=abs):g}")
        else:
            series = self._get_series(configuration, name, header)
            if samples:
                series.add_samples(run or header.run or file, samples)

    def _add_failure(self, header: Header, error_type: str | None) -> None:
        if header.is_from_log:  # the token counts of a failed request identify no case
            fields = {k: v for k, v in header.fields.items() if k not in field_names.CASE}
            header = header._replace(fields=fields)
        series = self._get_series(self._get_configuration(header), results.FAILURE, header)
        series.errors = tuple(dict.fromkeys((*series.errors, error_type or results.FAILURE)))
        self.failure_count += 1

    def _get_series(self, configuration: Configuration, metric: str, header: Header) -> Series:
        metrics = self.result_set.setdefault(configuration, {})
        series = metrics.get(metric) or metrics.setdefault(metric, Series(configuration))
        if header.job:
            series.jobs[header.job] = None
        if header.background_load > series.background_load:
            series.background_load = header.background_load
        return series

    def _get_configuration(self, header: Header) -> Configuration:
        names = tuple(header.fields)
        if names not in self._classified_names:
            self.field_names.update(names)
            self._classified_names[names] = (
                [name for name in names if self._selection.is_matched(name)],
                [name for name in names if name.endswith("_version")],
            )
        matched_names, version_names = self._classified_names[names]
        fields = {name: header.fields[name] for name in matched_names}
        key = frozenset(fields.items()), header.is_from_log
        if (configuration := self._configurations.get(key)) is None:
            versions = {name: header.fields[name] for name in version_names}
            configuration = Configuration(fields, versions, header.is_from_log)
            self._configurations[key] = configuration
        return configuration
