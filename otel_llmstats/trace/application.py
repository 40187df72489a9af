"""Writes spans to an application's `TracerProvider`."""

from collections.abc import Callable, Mapping, Sequence

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator

from otel_llmstats import catalogue
from otel_llmstats.records import SpanData
from otel_llmstats.trace.clock import get_unix_offset_ns
from otel_llmstats.trace.ids import PrivateIdGenerator
from otel_llmstats.trace.spans import SpanDetails
from otel_llmstats.version import __version__


class ApplicationTracer:
    def __init__(self, provider: trace.TracerProvider, tags: Mapping[str, str]) -> None:
        self._tracer = provider.get_tracer(catalogue.SCOPE, __version__)
        # The default generator would advance a seeded `random`. This tracer is ours alone.
        if type(getattr(self._tracer, "id_generator", None)) in (
            RandomIdGenerator,
            PrivateIdGenerator,
        ):
            self._tracer.id_generator = PrivateIdGenerator()  # type: ignore[attr-defined]
        resource_attributes = getattr(getattr(provider, "resource", None), "attributes", {})
        self._tags = {name: it for name, it in tags.items() if name not in resource_attributes}

    def write_span(
        self,
        span: SpanData,
        parent: Context | None,
        build_details: Callable[[], SpanDetails] | None = None,
    ) -> trace.SpanContext:
        offset_ns = get_unix_offset_ns()
        return self._write(span, parent, offset_ns, build_details).get_span_context()

    def _write(
        self,
        data: SpanData,
        parent: Context | None,
        offset_ns: int,
        build_details: Callable[[], SpanDetails] | None = None,
        links: Sequence[trace.Link] = (),
    ) -> trace.Span:
        span = self._tracer.start_span(
            data.name,
            parent,
            attributes={**data.attributes, **self._tags},
            links=links,
            start_time=data.started_ns + offset_ns,
        )
        if build_details is not None and span.is_recording():
            attributes, children, siblings = build_details()
            span.set_attributes(attributes)
            for sibling in siblings:  # without a parent, only the link joins the two traces
                self._write(sibling, parent, offset_ns, links=[trace.Link(span.get_span_context())])
            context = trace.set_span_in_context(span, parent)
            for child in children:
                self._write(child, context, offset_ns)
        if data.is_error:
            span.set_status(trace.StatusCode.ERROR)
        span.end(data.ended_ns + offset_ns)
        return span
