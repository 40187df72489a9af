"""OTLP over HTTP and gRPC, from opentelemetry-proto's messages and without the SDK's exporters.

Those hide the response, retry internally, draw from the global `random` and pin the SDK's version.
"""

import importlib

# A generated module imports its dependencies only to register them, which a lazy import never does.
for _name in ("common.v1.common", "resource.v1.resource", "trace.v1.trace", "metrics.v1.metrics"):
    importlib.import_module(f"opentelemetry.proto.{_name}_pb2")
