"""The tracer for our own exporters. It samples as the SDK does, but creates no SDK span."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from opentelemetry.attributes import BoundedAttributes
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import SpanLimits, TracerProvider
from opentelemetry.sdk.trace.sampling import Decision
from opentelemetry.trace import SpanContext, SpanKind, TraceFlags, get_current_span

from otel_llmstats.records import SpanData
from otel_llmstats.trace.clock import get_unix_offset_ns
from otel_llmstats.trace.ids import PrivateIdGenerator
from otel_llmstats.trace.spans import SpanDetails

_SAMPLED, _NOT_SAMPLED = TraceFlags(TraceFlags.SAMPLED), TraceFlags(TraceFlags.DEFAULT)
_EMPTY_CONTEXT = Context()
_KIND, _RECORD_AND_SAMPLE = SpanKind.INTERNAL, Decision.RECORD_AND_SAMPLE


class SpanGroup(NamedTuple):
    """A sampled span and its children."""

    span: SpanData
    context: SpanContext
    parent: SpanContext | None
    link: SpanContext | None
    children: Mapping[int, SpanData]  # by span id
    unix_offset_ns: int


class SpanConsumer(Protocol):
    def consume_spans(self, group: SpanGroup) -> None:
        """Runs on the caller's thread: it must be reentrant, and must not block."""


class AttributeLimits:
    """Applies `OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT` and the related variables."""

    def __init__(self) -> None:
        limits = SpanLimits()
        self._max_count = limits.max_span_attributes
        self._max_length = limits.max_span_attribute_length
        self.allows_links = limits.max_links != 0
        # No span of ours has this many attributes, and the default limit is higher.
        self.is_restrictive = self._max_length is not None or self._max_count in range(64)

    def apply(self, attributes: dict[str, Any]) -> Any:
        """Returns `attributes`, or a `BoundedAttributes` if a limit may apply."""
        if not self.is_restrictive:
            return attributes
        return BoundedAttributes(self._max_count, attributes, max_value_len=self._max_length)


class DirectTracer:
    def __init__(self, consumers: Sequence[SpanConsumer]) -> None:
        self._consumers = consumers
        # The only public way to get the sampler that OTEL_TRACES_SAMPLER selects.
        provider = TracerProvider(resource=Resource.get_empty(), shutdown_on_exit=False)
        self._should_sample = provider.sampler.should_sample
        self._ids = PrivateIdGenerator()

    def write_span(
        self,
        span: SpanData,
        parent: Context | None,
        build_details: Callable[[], SpanDetails] | None = None,
        link: SpanContext | None = None,
    ) -> SpanContext:
        parent_span = None
        if not parent:
            parent = _EMPTY_CONTEXT  # None would make the sampler use the current context
        elif (current := get_current_span(parent).get_span_context()).is_valid:
            parent_span = current
        trace_id = parent_span.trace_id if parent_span else self._ids.generate_trace_id()
        result = self._should_sample(parent, trace_id, span.name, _KIND, span.attributes)
        is_sampled = result.decision is _RECORD_AND_SAMPLE
        generate_span_id = self._ids.generate_span_id
        flags = _SAMPLED if is_sampled else _NOT_SAMPLED
        context = SpanContext(trace_id, generate_span_id(), False, flags, result.trace_state)
        if not is_sampled:
            return context

        children = {}
        if build_details is not None:
            attributes, child_spans, siblings = build_details()
            span.attributes.update(attributes)
            # Each sampler that a variable can select gives a child the decision of its parent.
            children = {generate_span_id(): child for child in child_spans}
            for sibling in siblings:
                self.write_span(sibling, parent, link=context)
        group = SpanGroup(span, context, parent_span, link, children, get_unix_offset_ns())
        for consumer in self._consumers:
            consumer.consume_spans(group)
        return context
