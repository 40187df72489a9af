"""Serializes spans by refilling a message that already has their attribute names.

Creating an attribute's message costs four times as much as setting its value.
"""

from collections import deque
from typing import Any

from opentelemetry.proto.trace.v1.trace_pb2 import ScopeSpans, Span, SpanFlags, Status

from otel_llmstats.exporters.otlp.encoding import get_scalar_field, set_value
from otel_llmstats.records import SpanData
from otel_llmstats.trace.direct import AttributeLimits, SpanGroup

MAX_TEMPLATES = 256
MAX_TEMPLATE_USES = 256  # a message's arena keeps each string that was ever assigned to it

_LOCAL_PARENT = SpanFlags.SPAN_FLAGS_CONTEXT_HAS_IS_REMOTE_MASK
_REMOTE_PARENT = _LOCAL_PARENT | SpanFlags.SPAN_FLAGS_CONTEXT_IS_REMOTE_MASK
_consume = deque[object](maxlen=0).extend


class _SequenceValue:
    """Lets `setattr` fill an attribute that is a sequence, as it fills a scalar."""

    def __init__(self, message: Any) -> None:
        self._message, self._items = message, None

    def _set_items(self, items: Any) -> None:
        if items != self._items:
            set_value(self._message, items)
            self._items = items

    items = property(fset=_set_items)


class _Template:
    """A message for all span groups that have the same names, attribute names and value types."""

    __slots__ = ("fields", "message", "remaining_uses", "spans", "values")

    def __init__(self, group: SpanGroup, spans: list[SpanData], allows_links: bool) -> None:
        self.remaining_uses = MAX_TEMPLATE_USES
        self.message = ScopeSpans()
        self.values: list[Any] = []  # the `AnyValue` of each attribute of each span
        self.fields: list[str] = []
        self.spans = [self._add_span(data) for data in spans]
        root = self.spans[-1]
        if group.parent and group.parent.is_remote:
            root.flags = _REMOTE_PARENT
        if group.link and allows_links:
            root.links.add(flags=_LOCAL_PARENT)
        elif group.link:
            root.dropped_links_count = 1

    def _add_span(self, data: SpanData) -> Any:
        span = self.message.spans.add(
            name=data.name, kind=Span.SPAN_KIND_INTERNAL, flags=_LOCAL_PARENT
        )
        span.status.code = Status.STATUS_CODE_ERROR if data.is_error else Status.STATUS_CODE_UNSET
        span.dropped_attributes_count = getattr(data.attributes, "dropped", 0)
        for key, value in data.attributes.items():
            message, field = span.attributes.add(key=key).value, get_scalar_field(value)
            self.values.append(message if field else _SequenceValue(message))
            self.fields.append(field or "items")
        return span


class SpanEncoder:
    def __init__(self) -> None:
        self._limits = AttributeLimits()
        self._templates: dict[tuple[Any, ...], _Template] = {}

    def encode(self, group: SpanGroup) -> bytes:
        """Returns a serialized `ScopeSpans` with the children and then their parent."""
        root, context, parent, link, children, offset_ns = group
        state = context.trace_state.to_header() if context.trace_state else ""
        spans = [*children.values(), root]
        shape: list[Any] = [root.is_error, parent and parent.is_remote, link is None, bool(state)]
        for data in spans:
            shape += data.name, *data.attributes
        if self._limits.is_restrictive:
            spans = [it._replace(attributes=self._limits.apply(it.attributes)) for it in spans]
        values: list[Any] = []
        for data in spans:
            values += data.attributes.values()
        key = *shape, *map(type, values)

        # Removed while in use, so that another thread or a reentrant call builds its own.
        template = self._templates.pop(key, None) or self._build_template(group, spans)
        _consume(map(setattr, template.values, template.fields, values))
        trace_id, root_id = context.trace_id.to_bytes(16), context.span_id.to_bytes(8)
        for span, data in zip(template.spans, spans, strict=True):
            span.trace_id = trace_id
            if state:
                span.trace_state = state
            span.start_time_unix_nano = data.started_ns + offset_ns
            span.end_time_unix_nano = data.ended_ns + offset_ns
        for span, span_id in zip(template.spans, children, strict=False):
            span.span_id, span.parent_span_id = span_id.to_bytes(8), root_id
        span = template.spans[-1]
        span.span_id = root_id
        if parent:
            span.parent_span_id = parent.span_id.to_bytes(8)
        if link and self._limits.allows_links:
            span.links[0].trace_id = link.trace_id.to_bytes(16)
            span.links[0].span_id = link.span_id.to_bytes(8)
        serialized: bytes = template.message.SerializeToString()
        template.remaining_uses -= 1
        if template.remaining_uses:
            self._templates[key] = template
        return serialized

    def _build_template(self, group: SpanGroup, spans: list[SpanData]) -> _Template:
        if len(self._templates) >= MAX_TEMPLATES:
            self._templates.clear()
        return _Template(group, spans, self._limits.allows_links)
