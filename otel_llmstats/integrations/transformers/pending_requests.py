"""Represents a request from its arrival at `transformers serve` until the model starts it."""

from __future__ import annotations

from contextvars import ContextVar
from typing import override

from otel_llmstats.instrumentation.request import Request
from otel_llmstats.integrations.scheduled import ScheduledRequest
from otel_llmstats.utils import errors


class PendingRequest(ScheduledRequest):
    """Reported itself only if the request ends before it reaches the model."""

    client_left = False

    @override
    def get_token_counts(self) -> tuple[int, int]:
        return 0, 0  # the request that claims this one counts them

    @errors.capture_internal_exceptions
    def discard(self) -> None:
        if self.client_left:
            self.cancel()
        else:
            self.fail()


current: ContextVar[PendingRequest | None] = ContextVar("llmstats_pending_request", default=None)


def operation(otherwise: str) -> str:
    return pending_request.labels.operation if (pending_request := current.get()) else otherwise


def claim_pending_request(request: Request) -> PendingRequest | None:
    """Gives a request that has just started the pending request's arrival time and trace."""
    pending_request = current.get()
    if pending_request is None or not pending_request.forget():
        return None
    request.started_ns, request.parent = pending_request.started_ns, pending_request.parent
    return pending_request
