"""The requests that are running now, which metric collection reads from another thread."""

import contextvars
from collections import Counter

from opentelemetry.context import Context
from opentelemetry.trace import SpanContext

from otel_llmstats.records import Labels, SpanData
from otel_llmstats.utils import threads

type TokenCounts = tuple[int, int]  # input and output


class ActiveRequest:
    """The state that the pipeline keeps for a request, from its start until it has a span."""

    labels: Labels
    parent: Context
    state = "running"
    decodes_in_process = True  # false where this process's pauses cannot delay a token
    is_scheduled = False  # true where a scheduler's steps give many requests the same timestamps
    caller_context: contextvars.Context | None = None
    gpu_spans_omitted = 0

    counted_tokens: TokenCounts = (0, 0)
    # The longest inter-token interval among the timestamps that a long request emitted earlier.
    longest_emitted_interval_ns: tuple[int, int] | None = None
    span_context: SpanContext | None = None
    child_spans: list[SpanData]  # those that ended before `span_context` was known

    def get_token_counts(self) -> TokenCounts:
        """The tokens so far that cannot be discarded any more."""
        raise NotImplementedError

    def abort(self) -> None:
        """Ends the request as cancelled, at exit. It must not wait for a device."""
        raise NotImplementedError


class ActiveRequests(dict[ActiveRequest, bool]):
    """A dict, because `pop` lets exactly one of several threads end a request."""

    def __init__(self) -> None:
        self._lock = threads.RLock()

    def take_token_delta(self, request: ActiveRequest, totals: TokenCounts) -> TokenCounts:
        """Returns the part of `totals` that has not been counted yet, and marks it as counted."""
        input_tokens, output_tokens = totals
        with self._lock:  # no call in this block, so a signal handler cannot run inside it
            counted_input, counted_output = request.counted_tokens
            input_delta = input_tokens - counted_input if input_tokens > counted_input else 0
            output_delta = output_tokens - counted_output if output_tokens > counted_output else 0
            request.counted_tokens = counted_input + input_delta, counted_output + output_delta
        return input_delta, output_delta

    def take_token_deltas(self) -> dict[Labels, TokenCounts]:
        """The tokens that running requests have gained since the last call, by labels."""
        deltas: dict[Labels, TokenCounts] = {}
        for request in list(self):
            input_delta, output_delta = self.take_token_delta(request, request.get_token_counts())
            if input_delta or output_delta:
                input_total, output_total = deltas.get(request.labels, (0, 0))
                deltas[request.labels] = input_total + input_delta, output_total + output_delta
        return deltas

    def count_by_state(self) -> Counter[tuple[Labels, str]]:
        return Counter((request.labels, request.state) for request in list(self))
