"""One request, timed by the host's clock."""

import contextlib
import operator
from collections.abc import Callable, Iterator
from contextvars import ContextVar, copy_context
from time import perf_counter_ns
from typing import Any, Literal, Self, override

from opentelemetry.context import Context, get_current

from otel_llmstats.active_requests import ActiveRequest, TokenCounts
from otel_llmstats.client import Client, get_client, get_started_client
from otel_llmstats.records import Labels, Outcome, Phase, RequestRecord, get_outcome
from otel_llmstats.sdk_compat import is_suppressed
from otel_llmstats.utils import errors
from otel_llmstats.utils.text import sanitize_text

MAX_TIMESTAMPS = 8192  # a request emits a full list early, so that its memory stays constant
MAX_PHASES = 256
MAX_COUNT = 2**48  # far above any real count, and far below the limit of a sum in OTLP

_ONE = 1  # compared by identity, which unlike `==` cannot raise for an array

current_request: ContextVar["Request | None"] = ContextVar("llmstats_request", default=None)


def validate_count(value: Any) -> int | None:
    """Returns a count as a plain int. An invalid one must not fail a request, so it is omitted."""
    if value is None or (type(value) is int and 0 <= value <= MAX_COUNT):
        return value
    with contextlib.suppress(Exception):
        if 0 <= (count := int(operator.index(value))) <= MAX_COUNT:
            return count
    errors.warn_once(
        f"a token or parameter count must be an integer from 0 to 2**48; this "
        f"{type(value).__name__} is not, so it is omitted"
    )
    return None


class Request(ActiveRequest):
    """One call that a caller waits for. `Model.request` creates it, for use in a `with` block.

    `input_tokens`, `cached_tokens` and `finish_reason` may be set at any time before it ends.
    Besides those, programs use `token`, `phase` and `cancel`; the rest is for integrations.
    """

    finish_reason: str | None = None

    # Corrects the record with what only the engine knows.
    amend_record: Callable[[RequestRecord], RequestRecord] | None = None
    has_final_tokens = True  # false where a step's tokens may still be discarded
    is_aborted = False  # true at exit, when `amend_record` must not wait for a device

    started_ns = 0
    phases: tuple[Phase, ...] = ()
    gpu_span_count = 0
    _prefill_started_ns = 0
    _first_token_ns: int | None = None  # set once its timestamp has been emitted
    _extra_tokens: int | None = 0  # those beyond one for each timestamp held; None if unknown
    _outer_request: "Request | None" = None

    def __init__(
        self,
        labels: Labels,
        input_tokens: int | None = None,
        cached_tokens: int | None = None,
        device: str | None = None,
    ) -> None:
        self.labels = labels
        self.input_tokens = input_tokens
        self.cached_tokens = cached_tokens
        self.device_name = device
        self.timestamps_ns: list[int] = []

    def __enter__(self) -> Self:
        if self.started_ns:
            raise RuntimeError("a request is used once: call Model.request() for each")
        self.start(get_current())
        self._outer_request = current_request.get()
        current_request.set(self)
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self.end(error)
        if current_request.get() is self:  # not `reset`: a generator may end in another context
            current_request.set(self._outer_request)
        self._outer_request = None

    def token(self, count: int = 1) -> None:
        """Records that `count` tokens were delivered just now. The first call ends prefill."""
        timestamps_ns = self.timestamps_ns
        timestamps_ns.append(perf_counter_ns())
        if count is not _ONE or len(timestamps_ns) > MAX_TIMESTAMPS:
            self._apply_count(count)

    @contextlib.contextmanager
    def phase(self, name: Literal["queue", "tokenize"]) -> Iterator[None]:
        """Times a phase that comes before prefill; prefill starts when it ends."""
        if name not in ("queue", "tokenize"):
            raise ValueError(f"unknown phase {name!r}: use 'queue' or 'tokenize'")
        self.state = "waiting" if name == "queue" else "running"
        started_ns = perf_counter_ns()
        try:
            yield
        finally:
            self.state = "running"
            if (
                self.add_phase("queue" if name == "queue" else "tokenize", started_ns)
                and not self.timestamps_ns
            ):
                self.start_prefill()

    def cancel(self) -> None:
        """Ends the request now as cancelled, for example because the client has disconnected."""
        self.end(GeneratorExit())

    @override
    def abort(self) -> None:
        self.is_aborted = True
        self.cancel()

    @errors.capture_internal_exceptions
    def start(self, parent: Context) -> None:
        client = get_started_client()
        client.pipeline.destinations.adopt_new_providers()
        self.parent = parent
        self.caller_context = copy_context()
        self.child_spans = []
        del self.timestamps_ns[:]
        self.started_ns = self._prefill_started_ns = perf_counter_ns()
        if not (client.is_disabled or (parent and is_suppressed(parent))):
            client.active_requests[self] = True

    def is_active(self) -> bool:
        return self in get_client().active_requests

    @errors.capture_internal_exceptions
    def start_prefill(self) -> None:
        self._prefill_started_ns = perf_counter_ns()

    @errors.capture_internal_exceptions
    def add_phase(self, name: str, started_ns: int) -> bool:
        """Records a phase that has just ended; false before the start and past `MAX_PHASES`."""
        if not self.started_ns or len(self.phases) >= MAX_PHASES:
            return False
        self.phases += (Phase(name, max(started_ns, self.started_ns), perf_counter_ns()),)
        return True

    def add_tokens(self, count: int) -> None:
        """Counts tokens that have no timestamp of their own."""
        if self._extra_tokens is not None:
            self._extra_tokens += count
            if self._extra_tokens > MAX_COUNT:
                self._extra_tokens = validate_count(self._extra_tokens)

    def discard_token_count(self) -> None:
        """Omits the output token count, after a delivery of unknown size."""
        self._extra_tokens = None

    @errors.capture_internal_exceptions
    def _apply_count(self, count: int) -> None:
        token_count = validate_count(count)
        if token_count == 0:
            self.timestamps_ns.pop()
        elif token_count is None:
            self.discard_token_count()
        else:
            self.add_tokens(token_count - 1)
        self.rotate_timestamps()

    def rotate_timestamps(self) -> list[int]:
        """Emits the list of timestamps if it is full, and returns the list to append to."""
        timestamps_ns = self.timestamps_ns
        if len(timestamps_ns) > MAX_TIMESTAMPS:
            self.timestamps_ns = timestamps_ns[-1:]
            self._first_token_ns = self._first_token_ns or timestamps_ns[0]
            self.add_tokens(len(timestamps_ns) - 1)
            errors.call_safely(self._emit_timestamps, timestamps_ns)
        return self.timestamps_ns

    def _emit_timestamps(self, timestamps_ns: list[int]) -> None:
        if self.is_active():
            get_client().pipeline.emit_timestamps(self, timestamps_ns)

    @override
    def get_token_counts(self) -> TokenCounts:
        input_tokens = self.input_tokens
        if type(input_tokens) is not int or input_tokens > MAX_COUNT:
            input_tokens = 0
        extra_tokens = self._extra_tokens  # read first: a race with `token` can only undercount
        if extra_tokens is None or not self.has_final_tokens:
            return input_tokens, 0
        return input_tokens, extra_tokens + len(self.timestamps_ns) - 1  # the last may be undone

    @errors.capture_internal_exceptions
    def end(self, error: BaseException | None = None) -> None:
        ended_ns, client = perf_counter_ns(), get_client()
        if client.active_requests.pop(self, False):
            # After an error it is copied, because another thread may still be appending to it.
            timestamps_ns = self.timestamps_ns if error is None else self.timestamps_ns[:]
            self.timestamps_ns = []
            self._emit(client, self._build_record(timestamps_ns, ended_ns, error))

    def _build_record(
        self, timestamps_ns: list[int], ended_ns: int, error: BaseException | None
    ) -> RequestRecord:
        outcome: Outcome = "ok"
        error_type, reason = None, self.finish_reason
        if error is not None:
            outcome, error_type = get_outcome(error)
            reason, error_type = outcome, error_type and sanitize_text(error_type)
        extra_tokens, first_token_ns = self._extra_tokens, self._first_token_ns
        record = RequestRecord(
            self.labels,
            self.parent,
            self.started_ns,
            max(ended_ns, timestamps_ns[-1]) if timestamps_ns else ended_ns,
            outcome,
            error_type,
            validate_count(self.input_tokens),
            validate_count(self.cached_tokens),
            None if extra_tokens is None else (extra_tokens + len(timestamps_ns),),
            () if reason is None else (sanitize_text(reason),),
            1,
            self.phases,
            self._prefill_started_ns,
            first_token_ns or (timestamps_ns[0] if timestamps_ns else None),
            timestamps_ns[-1] if len(timestamps_ns) > 1 or first_token_ns else None,
            timestamps_ns,
            (),
            self.device_name,
        )
        amend_record, self.amend_record = self.amend_record, None
        return record if amend_record is None else amend_record(record)

    def _emit(self, client: Client, record: RequestRecord) -> None:
        client.pipeline.emit_request(record, self)
