"""One completion or chat call, timed by our own clock.

llama.cpp's counters reset or accumulate with `verbose`, read 0 with `no_perf`, and take a cached
prompt for a decode step, so they are never read.
"""

from __future__ import annotations

import os
from collections.abc import Generator, Iterator
from contextvars import ContextVar
from time import perf_counter_ns
from typing import Any

from otel_llmstats.hooks import context_propagation
from otel_llmstats.instrumentation import request
from otel_llmstats.integrations.llama_cpp import server
from otel_llmstats.integrations.naming import model_name
from otel_llmstats.records import Labels, Phase, RequestRecord
from otel_llmstats.utils import errors

PROVIDER = "llama.cpp"
_END = object()

# Set only while the engine runs: a server takes each chunk of a stream on another thread.
current: ContextVar[Completion | None] = ContextVar("llmstats_completion", default=None)


def get_loaded_model_name(model_path: object) -> str:
    return model_name(os.path.abspath(str(model_path)))


class Completion:
    """Current inside a `with` block.

    A chat handler may generate several times for one call, as it does to choose a tool.
    """

    def __init__(self, llama: Any, operation: str) -> None:
        self.llama = llama
        self.request = request.Request(
            Labels(operation, PROVIDER, get_loaded_model_name(llama.model_path))
        )
        self.request.amend_record = self._complete_record
        self.prefill_seen = False  # for the prompt now being read
        self.end_token_ns: int | None = None
        self._prompts = 0
        self._prefill_started_ns: int | None = None
        self._prefill_tokens = 0
        self._usage: dict[str, Any] = {}
        self._turn = server.turn.get()
        self.request.start(context_propagation.get_parent_context())
        if self._turn:
            self._turn.requests.append(self.request)

    def __enter__(self) -> None:
        self._outer = current.set(self), request.current_request.set(self.request)

    def __exit__(self, *_: object) -> None:
        current.reset(self._outer[0])
        request.current_request.reset(self._outer[1])

    def follow(self, chunks: Iterator[Any]) -> Generator[Any, None, None]:
        """Take its first item at once: a generator that never started cannot see itself closed."""
        try:
            returned_ns = perf_counter_ns()
            yield None
            if self._prefill_started_ns is None and not self._turn:
                self._exclude_unread_time(perf_counter_ns() - returned_ns)
            while True:
                with self:
                    chunk = next(chunks, _END)
                if chunk is _END:
                    break
                self.record_reply(chunk)
                yield chunk
        except GeneratorExit as left:
            # Leaving at the chunk that gives the finish reason is leaving at the end.
            self.request.end(None if self.request.finish_reason else left)
            if hasattr(chunks, "close"):
                chunks.close()
            raise
        except BaseException as error:
            self.request.end(error)
            raise
        self.request.end()

    def record_tokenized(self, started_ns: int) -> None:
        if self._prefill_started_ns is None:
            self.request.add_phase("tokenize", started_ns)

    @errors.capture_internal_exceptions
    def record_submitted_tokens(self, tokens: int) -> None:
        """The prompt's length, should it be refused before it is read."""
        if not self._prompts:
            self.request.input_tokens = tokens

    def record_prompt(self, tokens: int) -> None:
        earlier = self.request.input_tokens if self._prompts else 0
        self.request.input_tokens = (earlier or 0) + tokens
        if self._prompts:
            self.prefill_seen = False
        else:
            self._prefill_tokens += tokens
        self._prompts += 1

    @errors.capture_internal_exceptions
    def record_prefill(self) -> None:
        """A prompt's first evaluation: what is in the context by now came from the cache.

        A vision handler evaluates its prompt itself, before `record_prompt`.
        """
        self.prefill_seen = True
        cached = int(self.llama.n_tokens)
        self.request.cached_tokens = (self.request.cached_tokens or 0) + cached
        if self._prefill_started_ns is None:
            self._prefill_started_ns = perf_counter_ns()
            self._prefill_tokens -= cached

    @errors.capture_internal_exceptions
    def record_reply(self, reply: Any) -> None:
        if not isinstance(reply, dict):  # a chat handler of the user's may return anything
            return
        self._usage = reply.get("usage") or self._usage
        for choice in reply.get("choices") or ():
            if reason := choice.get("finish_reason"):
                self.request.finish_reason = "length" if reason == "length" else "stop"

    @errors.capture_internal_exceptions
    def _exclude_unread_time(self, unread_ns: int) -> None:
        """A stream does nothing until it is read, so what came before moves up to that moment."""
        self.request.started_ns += unread_ns
        self.request.phases = tuple(
            Phase(name, started_ns + unread_ns, ended_ns + unread_ns)
            for name, started_ns, ended_ns in self.request.phases
        )

    def _complete_record(self, record: RequestRecord) -> RequestRecord:
        delivered = record.output_tokens if self._prompts else None
        read = request.validate_count(self._usage.get("prompt_tokens", record.input_tokens))
        made = request.validate_count(self._usage.get("completion_tokens", delivered))
        record = record._replace(
            input_tokens=read,
            sequence_tokens=None if made is None else (made,),
            prefill_started_ns=self._prefill_started_ns,
            prefill_tokens=self._prefill_tokens,
            first_token_ns=record.first_token_ns or self.end_token_ns,
            decode_steps=max(0, (delivered or 0) - 1),
        )
        if self._prompts > 1:  # there are prefills among its tokens
            cached = record.cached_tokens if (record.cached_tokens or 0) <= (read or 0) else None
            record = record._replace(last_token_ns=None, cached_tokens=cached)
        if self._turn:
            queue = Phase("queue", self._turn.arrived_ns, self._turn.granted_ns)
            return record._replace(started_ns=queue.started_ns, phases=(queue, *record.phases))
        return record
