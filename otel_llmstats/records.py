"""The measurements that an integration or the manual API collects, and the derived values.

Records are immutable, and hold no tensor and no user text. Times are `time.perf_counter_ns`
values. A value that was not measured is None.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    from opentelemetry.context import Context

type Outcome = Literal["ok", "error", "cancelled"]
type LoadStage = Literal["read", "transfer"]
type Attributes = Mapping[str, str | bool]

# Matched by name, so that no web framework has to be imported.
_DISCONNECT_ERRORS = frozenset(
    {
        "BrokenPipeError",
        "CancelledError",
        "ClientDisconnect",
        "ClientDisconnected",
        "WebSocketDisconnect",
    }
)


def get_outcome(error: BaseException) -> tuple[Outcome, str | None]:
    """The outcome and `error.type` of work that ended with `error`."""
    if not isinstance(error, Exception) or type(error).__name__ in _DISCONNECT_ERRORS:
        return "cancelled", None
    return "error", get_error_type(error)


def get_error_type(error: BaseException) -> str:
    error_class = type(error)
    if error_class.__module__ == "builtins":
        return error_class.__qualname__
    return f"{error_class.__module__}.{error_class.__qualname__}"


class Labels(NamedTuple):
    """The attributes by which a request's metrics are grouped."""

    operation: str
    provider: str
    model: str


class Phase(NamedTuple):
    name: str
    started_ns: int
    ended_ns: int


class RequestRecord(NamedTuple):
    """One call that a caller waited for."""

    labels: Labels
    parent: "Context | None"
    started_ns: int
    ended_ns: int
    outcome: Outcome = "ok"
    error_type: str | None = None
    input_tokens: int | None = None
    cached_tokens: int | None = None
    sequence_tokens: tuple[int, ...] | None = None  # output tokens of each returned sequence
    finish_reasons: tuple[str, ...] = ()
    batch_size: int = 1
    phases: tuple[Phase, ...] = ()  # queue and tokenize, inside the request
    prefill_started_ns: int | None = None
    first_token_ns: int | None = None
    last_token_ns: int | None = None  # None with fewer than two token timestamps
    token_timestamps_ns: Sequence[int] = ()  # except those that a long request emitted earlier
    tokenized_before: tuple[Phase, ...] = ()  # separate calls, so siblings of the request
    device: str | None = None
    timed_by_events: bool = False
    prefill_ended_ns: int | None = None  # where an engine reports it apart from the first token
    sampling_s: float | None = None
    details: Mapping[str, str | int | float] | None = None  # an engine's own span attributes
    # For engines whose phases hold other tokens than the counts imply; 0 where that is unknown.
    prefill_tokens: int | None = None
    decode_steps: int | None = None
    timed: bool = True  # false for a run from a log that has counts but no timestamps

    @property
    def duration_s(self) -> float:
        return (self.ended_ns - self.started_ns) / 1e9

    @property
    def phases_s(self) -> dict[str, float]:
        """The total time in `queue` and in `tokenize`, each of which may have several parts."""
        totals_s: dict[str, float] = {}
        for name, started_ns, ended_ns in self.tokenized_before + self.phases:
            totals_s[name] = totals_s.get(name, 0) + (ended_ns - started_ns) / 1e9
        return totals_s

    @property
    def output_tokens(self) -> int | None:
        return None if self.sequence_tokens is None else sum(self.sequence_tokens)

    @property
    def derived(self) -> "DerivedValues":
        return DerivedValues(self)


class DerivedValues:
    """The one definition of each value derived from a request. All are computed in one call."""

    __slots__ = (
        "decode_rate",
        "decode_s",
        "decode_started_ns",
        "output_tokens",
        "prefill_rate",
        "prefill_s",
        "time_per_output_token_s",
        "time_to_first_token_s",
    )

    def __init__(self, record: RequestRecord) -> None:
        lengths, first_ns = record.sequence_tokens, record.first_token_ns
        self.output_tokens = None if lengths is None else sum(lengths)
        self.time_to_first_token_s = (
            None if first_ns is None else (first_ns - record.started_ns) / 1e9
        )
        boundary_ns = first_ns if record.prefill_ended_ns is None else record.prefill_ended_ns
        self.decode_started_ns = boundary_ns
        self.prefill_s = self.prefill_rate = None
        self.decode_s = self.decode_rate = self.time_per_output_token_s = None
        if boundary_ns is None:
            return

        if record.prefill_started_ns is not None:
            self.prefill_s = prefill_s = (boundary_ns - record.prefill_started_ns) / 1e9
            computed_count = record.prefill_tokens  # tokens served from a cache do not count
            if computed_count is None:
                computed_count = (record.input_tokens or 0) - (record.cached_tokens or 0)
            if prefill_s and computed_count > 0:
                self.prefill_rate = computed_count / prefill_s

        if record.last_token_ns is not None:
            self.decode_s = decode_s = (record.last_token_ns - boundary_ns) / 1e9
            step_count = decoded_count = record.decode_steps or 0
            if record.decode_steps is None and lengths:  # each sequence's first token is prefill's
                step_count = max(lengths) - 1
                decoded_count = sum(lengths) - len(lengths) + lengths.count(0)
            if decode_s and step_count > 0:
                self.time_per_output_token_s = decode_s / step_count
                self.decode_rate = decoded_count / decode_s


class LoadRecord(NamedTuple):
    provider: str
    model: str
    parent: "Context | None"
    started_ns: int
    ended_ns: int
    stage: LoadStage = "read"
    error_type: str | None = None
    device: str | None = None
    dtype: str | None = None
    parameters: int | None = None
    thread: int | None = None  # compiles on this thread are subtracted from the load

    @property
    def duration_s(self) -> float:
        return (self.ended_ns - self.started_ns) / 1e9


class SpanData(NamedTuple):
    """A span without its ids and parent. No attribute is None."""

    name: str
    started_ns: int
    ended_ns: int
    attributes: dict[str, Any]
    is_error: bool = False


class Pause(NamedTuple):
    """A compile or a long garbage collection. The gc hook creates plain tuples of this shape."""

    ended_ns: int
    started_ns: int
    cause: Literal["compile", "gc"]
    thread: int | None  # of a compile
