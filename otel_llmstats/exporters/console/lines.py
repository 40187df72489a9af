"""One line on stderr for each load, request and compile."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, override

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

from otel_llmstats import catalogue
from otel_llmstats.trace.direct import SpanGroup
from otel_llmstats.utils import errors, stderr
from otel_llmstats.utils.text import escape_control_characters
from otel_llmstats.utils.units import format_duration, format_number

type SpanAttributes = Mapping[str, Any]


class LinePrinter:
    """Its queue and thread are those of `utils.stderr`."""

    def consume_spans(self, group: SpanGroup) -> None:
        _print_line(group.span.attributes, group.span.ended_ns - group.span.started_ns)


class StderrSpanExporter(SpanExporter):
    """The same lines for an SDK `TracerProvider`. It ignores spans of other instrumentations."""

    def __init__(self) -> None:
        stderr.start_writer_thread()

    @override
    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        for span in spans:
            if span.instrumentation_scope and span.instrumentation_scope.name == catalogue.SCOPE:
                _print_line(span.attributes or {}, (span.end_time or 0) - (span.start_time or 0))
        return SpanExportResult.SUCCESS

    @override
    def force_flush(self, timeout_millis: int = 1000) -> bool:
        return stderr.flush_stderr(timeout_millis / 1000)

    @override
    def shutdown(self) -> None:
        self.force_flush(200)


def _print_line(attributes: SpanAttributes, duration_ns: int) -> None:
    if catalogue.MODEL in attributes:
        subject = str(attributes[catalogue.MODEL]).rpartition("/")[2]
        is_load = catalogue.LOAD_STAGE in attributes
        kind, describe = ("load", _describe_load) if is_load else ("request", _describe_request)
    elif catalogue.RECOMPILE in attributes:
        subject = str(attributes.get(catalogue.COMPILE_FUNCTION, ""))
        kind, describe = "compile", _describe_compile
    else:
        return
    duration = format_duration(duration_ns / 1e9) if duration_ns else ""  # a log may have no times
    parts = [subject, *describe(attributes, duration)]
    if catalogue.ERROR_TYPE in attributes:
        parts.append(f"error {attributes[catalogue.ERROR_TYPE]!s}")
    text = escape_control_characters("  ".join(filter(None, parts)))
    if not stderr.write_stderr(f"llmstats {kind:<8} {text}"):
        errors.record_drop("stderr_full")


def _describe_load(attributes: SpanAttributes, duration: str) -> Iterator[str]:
    yield duration
    transfer = "transfer to" if attributes[catalogue.LOAD_STAGE] == "transfer" else None
    yield " ".join(
        filter(None, (transfer, attributes.get(catalogue.DEVICE), attributes.get(catalogue.DTYPE)))
    )


def _describe_compile(attributes: SpanAttributes, duration: str) -> Iterator[str]:
    yield attributes.get(catalogue.COMPILE_LOCATION, "")
    if attributes.get(catalogue.COMPILE_BACKWARD):
        yield "backward"
    yield duration
    if attributes[catalogue.RECOMPILE]:
        yield ": ".join(filter(None, ("recompile", attributes.get(catalogue.COMPILE_REASON))))
    if attributes.get(catalogue.GRAPH_BREAKS):
        yield " at ".join(
            filter(None, ("graph break", attributes.get(catalogue.GRAPH_BREAK_LOCATION)))
        )
    if catalogue.COMPILE_CACHE in attributes:
        yield f"cache {attributes[catalogue.COMPILE_CACHE]}"
    if attributes.get(catalogue.FUSIONS, "none") != "none":
        yield f"fused {attributes[catalogue.FUSIONS]}"
    if catalogue.COMPILE_ABANDONED in attributes:
        yield f"abandoned ({attributes[catalogue.COMPILE_ABANDONED]})"


def _describe_stalls(attributes: SpanAttributes, names: Sequence[str]) -> list[str]:
    causes = zip(names, ("compiling", "in garbage collection"), strict=True)
    return [
        f"{format_duration(attributes[name])} {cause}"
        for name, cause in causes
        if name in attributes
    ]


def _describe_request(attributes: SpanAttributes, duration: str) -> Iterator[str]:
    if attributes.get(catalogue.BATCH_SIZE, 1) > 1:
        yield f"batch {attributes[catalogue.BATCH_SIZE]}"
    input_tokens, output_tokens = (
        attributes.get(catalogue.INPUT_TOKENS, "?"),
        attributes.get(catalogue.OUTPUT_TOKENS, "?"),
    )
    cached = attributes.get(catalogue.CACHED_TOKENS)
    yield f"{input_tokens}{f' ({cached} cached)' if cached else ''} → {output_tokens} tok"
    if catalogue.TTFT in attributes:
        stalls = ", ".join(_describe_stalls(attributes, catalogue.FIRST_TOKEN_STALLS))
        yield f"ttft {format_duration(attributes[catalogue.TTFT])}" + (stalls and f" ({stalls})")
    if catalogue.PREFILL_RATE in attributes:
        yield f"prefill {format_number(attributes[catalogue.PREFILL_RATE])} tok/s"
    decode = []
    if catalogue.DECODE_RATE in attributes:
        decode.append(f"decode {format_number(attributes[catalogue.DECODE_RATE])} tok/s")
    if catalogue.WORST_GAP in attributes:
        worst = (
            format_duration(attributes[catalogue.WORST_GAP]),
            *_describe_stalls(attributes, catalogue.WORST_GAP_STALLS),
        )
        decode.append(f"(worst gap {', '.join(worst)})")
    yield " ".join(decode)
    yield duration and f"total {duration}"
    if catalogue.ERROR_TYPE not in attributes:
        reasons: Counter[str] = Counter(attributes.get(catalogue.FINISH_REASONS, ()))
        yield ", ".join(f"{n} {reason}" if n > 1 else reason for reason, n in reasons.items())
