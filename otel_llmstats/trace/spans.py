"""The structure and attributes of each span, as plain data that every tracer reads."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from opentelemetry.context import Context
from opentelemetry.trace import SpanContext

from otel_llmstats import catalogue
from otel_llmstats.records import DerivedValues, LoadRecord, RequestRecord, SpanData

# Further attributes of a span, its children, and its siblings, each of which links to it.
type SpanDetails = tuple[dict[str, Any], Sequence[SpanData], Sequence[SpanData]]


class Tracer(Protocol):
    def write_span(
        self,
        span: SpanData,
        parent: Context | None,
        build_details: Callable[[], SpanDetails] | None = None,
    ) -> SpanContext:
        """The sampler sees `span`. `build_details` is called only if the span is recorded."""


def omit_none(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value is not None}


def build_load_span(record: LoadRecord) -> SpanData:
    attributes = {
        catalogue.PROVIDER: record.provider,
        catalogue.MODEL: record.model,
        catalogue.LOAD_STAGE: record.stage,
        catalogue.DEVICE: record.device,
        catalogue.DTYPE: record.dtype,
        catalogue.PARAMETERS: record.parameters,
        catalogue.ERROR_TYPE: record.error_type,
    }
    name, is_error = f"load {record.model}", record.error_type is not None
    return SpanData(name, record.started_ns, record.ended_ns, omit_none(attributes), is_error)


def build_request_span(record: RequestRecord) -> SpanData:
    operation, provider, model = record.labels
    return SpanData(
        f"{operation} {model}",
        record.started_ns,
        record.ended_ns,
        {catalogue.OPERATION: operation, catalogue.PROVIDER: provider, catalogue.MODEL: model},
        record.outcome == "error",
    )


def build_request_details(
    record: RequestRecord,
    values: DerivedValues,
    median_latency_s: float | None,
    max_latency_s: float | None,
    gpu_spans_omitted: int,
) -> SpanDetails:
    """Written as a series of tests, which is faster than filtering None out of each dict."""
    attributes: dict[str, Any] = {
        catalogue.OUTCOME: record.outcome,
        catalogue.BATCH_SIZE: record.batch_size,
    }
    if record.error_type is not None:
        attributes[catalogue.ERROR_TYPE] = record.error_type
    if record.input_tokens is not None:
        attributes[catalogue.INPUT_TOKENS] = record.input_tokens
    if values.output_tokens is not None:
        attributes[catalogue.OUTPUT_TOKENS] = values.output_tokens
    if record.cached_tokens is not None:
        attributes[catalogue.CACHED_TOKENS] = record.cached_tokens
    if record.finish_reasons:
        attributes[catalogue.FINISH_REASONS] = record.finish_reasons
    if values.time_to_first_token_s is not None:
        attributes[catalogue.TTFT] = values.time_to_first_token_s
    if values.time_per_output_token_s is not None:
        attributes[catalogue.TPOT] = values.time_per_output_token_s
    if record.device is not None:
        attributes[catalogue.DEVICE] = record.device
    if gpu_spans_omitted:
        attributes[catalogue.GPU_SPANS_OMITTED] = gpu_spans_omitted
    if record.sampling_s is not None:
        attributes[catalogue.SAMPLING_TIME] = record.sampling_s
    if record.details:
        attributes.update(record.details)

    prefill: dict[str, Any] = {}
    decode: dict[str, Any] = {}
    if values.prefill_rate is not None:
        attributes[catalogue.PREFILL_RATE] = prefill[catalogue.PREFILL_RATE] = values.prefill_rate
    if values.decode_rate is not None:
        attributes[catalogue.DECODE_RATE] = decode[catalogue.DECODE_RATE] = values.decode_rate
    if max_latency_s is not None:
        attributes[catalogue.WORST_GAP] = decode[catalogue.WORST_GAP] = max_latency_s
    if median_latency_s is not None:
        decode[catalogue.MEDIAN_GAP] = median_latency_s
    if record.timed_by_events:
        prefill[catalogue.STREAM_TIME] = values.prefill_s
        decode[catalogue.STREAM_TIME] = values.decode_s

    children = [SpanData(*phase, {}) for phase in record.phases]
    if (decode_started_ns := values.decode_started_ns) is not None:
        if record.prefill_started_ns is not None:
            children.append(
                SpanData("prefill", record.prefill_started_ns, decode_started_ns, prefill)
            )
        if record.last_token_ns is not None:
            children.append(SpanData("decode", decode_started_ns, record.last_token_ns, decode))
    return attributes, children, [SpanData(*phase, {}) for phase in record.tokenized_before]
