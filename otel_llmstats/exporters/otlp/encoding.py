"""What the span and metric encoders share: attributes, and the envelope of a request."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from google.protobuf.any_pb2 import Any as AnyMessage
from google.protobuf.wrappers_pb2 import BytesValue
from opentelemetry.proto.common.v1.common_pb2 import InstrumentationScope
from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans, ScopeSpans
from opentelemetry.sdk.resources import Resource

from otel_llmstats import catalogue
from otel_llmstats.version import __version__

_SCALAR_FIELDS = {
    bool: "bool_value",  # before int, of which it is a subclass
    str: "string_value",
    int: "int_value",
    float: "double_value",
    bytes: "bytes_value",
}


def get_scalar_field(value: object) -> str | None:
    """The field of `AnyValue` that holds `value`, or None for a sequence."""
    return next((name for kind, name in _SCALAR_FIELDS.items() if isinstance(value, kind)), None)


def set_value(message: Any, value: Any) -> None:
    if field := get_scalar_field(value):
        setattr(message, field, value.encode(errors="replace") if isinstance(value, str) else value)
    elif isinstance(value, Mapping):
        add_attributes(message.kvlist_value.values, value.items())
    elif isinstance(value, Sequence):
        message.array_value.Clear()
        message.array_value.SetInParent()
        for item in value:
            set_value(message.array_value.values.add(), item)


def add_attributes(field: Any, attributes: Iterable[tuple[str, Any]]) -> None:
    for key, value in attributes:
        set_value(field.add(key=key).value, value)


class Envelope:
    """Wraps serialized `ScopeSpans` or `ScopeMetrics` in an export request, without parsing them.

    Protobuf defines the concatenation of two messages as their merge, and serializes a nested
    message exactly as a bytes field. Both signals number the envelope's fields alike.
    """

    def __init__(self, resource: Resource) -> None:
        header = ResourceSpans(schema_url=resource.schema_url)
        header.resource.SetInParent()
        add_attributes(header.resource.attributes, resource.attributes.items())
        self._resource = header.SerializeToString()
        scope = ScopeSpans(scope=InstrumentationScope(name=catalogue.SCOPE, version=__version__))
        self._scope = scope.SerializeToString()

    def wrap(self, fragments: Iterable[bytes]) -> bytes:
        scope = b"".join([self._scope, *fragments])
        resource = self._resource + AnyMessage(value=scope).SerializeToString()  # as field 2
        return bytes(BytesValue(value=resource).SerializeToString())  # as field 1
