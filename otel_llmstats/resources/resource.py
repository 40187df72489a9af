"""The resource of our own exporters, and a detector for an application's providers."""

from __future__ import annotations

import os
import uuid
from collections.abc import Mapping
from typing import override

from opentelemetry.sdk.resources import (
    SERVICE_INSTANCE_ID,
    SERVICE_NAME,
    OTELResourceDetector,
    Resource,
    ResourceDetector,
)

from otel_llmstats.resources import identity, service


class JobResourceDetector(ResourceDetector):
    """Adds job and device pool; `OTEL_EXPERIMENTAL_RESOURCE_DETECTORS=llmstats` selects it."""

    @override
    def detect(self) -> Resource:
        return Resource({name: found.value for name, found in identity.detect().items()})


def build_resource(tags: Mapping[str, str]) -> Resource:
    try:
        resource = Resource.create(dict(tags))
    except RuntimeError:  # it runs detectors in a thread pool, which cannot start during exit
        resource = Resource({SERVICE_NAME: "unknown_service"}).merge(
            OTELResourceDetector().detect()
        )
        resource = resource.merge(Resource(dict(tags)))
    # The series of several workers collide unless each has its own instance id.
    instance_id = resource.attributes.get(SERVICE_INSTANCE_ID)
    is_inherited = SERVICE_INSTANCE_ID in os.environ.get("OTEL_RESOURCE_ATTRIBUTES", "")
    if instance_id is None:  # older SDKs set none
        instance_id = str(uuid.uuid4())
    elif is_inherited and service.get_root_pid() != os.getpid():
        instance_id = f"{instance_id!s}-{os.getpid()}"
    return resource.merge(Resource({SERVICE_INSTANCE_ID: instance_id}))
