"""Trace and span ids that do not draw from the application's `random` sequence."""

import random
from typing import override

from opentelemetry.sdk.trace.id_generator import RandomIdGenerator


class PrivateIdGenerator(RandomIdGenerator):
    """Seeded by the operating system, so workers that share a `random.seed` get distinct ids."""

    def __init__(self) -> None:
        self._getrandbits = random.Random().getrandbits

    @override
    def generate_span_id(self) -> int:
        return self._getrandbits(64) or 1  # 0 is invalid

    @override
    def generate_trace_id(self) -> int:
        return self._getrandbits(128) or 1
