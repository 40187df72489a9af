"""The state of one `generate` call, fed by the hooks in its decoding loop."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from otel_llmstats.client import get_client
from otel_llmstats.device.devices import parse_device
from otel_llmstats.hooks import context_propagation
from otel_llmstats.instrumentation.device_request import DeviceRequest
from otel_llmstats.instrumentation.request import Request
from otel_llmstats.integrations.transformers import pending_requests, sequences, tokenization
from otel_llmstats.integrations.transformers.loading import PROVIDER, get_loaded_model_name
from otel_llmstats.integrations.transformers.prompt import Prompt
from otel_llmstats.integrations.transformers.sequences import Ending, Limits, Step, StepLog
from otel_llmstats.records import Labels, Phase, RequestRecord
from otel_llmstats.utils import errors

_LIMITS = {"MaxLengthCriteria": "length", "MaxTimeCriteria": "time"}


# Weak, because a class defined in a function may hold the model in a closure.
_limits_by_class: weakref.WeakKeyDictionary[type, str | None] = weakref.WeakKeyDictionary()


def _get_limit(criterion: object) -> str | None:
    """Which limit a stopping criterion stands for, if any."""
    criterion_class = criterion.__class__
    try:
        return _limits_by_class[criterion_class]
    except KeyError:
        names = (base.__name__ for base in criterion_class.__mro__)
        limit = _limits_by_class[criterion_class] = next(
            filter(None, map(_LIMITS.get, names)), None
        )
        return limit


class Generation:
    criteria: Any = None  # this call's own list; None until known, and again after a fault
    step: Step | None = None  # the loop's latest check, until the end of its turn
    deferred = False
    is_idle = False
    between_loops = False  # true where the call is a series of the common `generate`s
    finished_beams: Any = None
    _start_length: int | None = None
    _limits: Limits | None = None
    _is_token_pending = False
    _pending_request: pending_requests.PendingRequest | None = None

    def __init__(self, model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        self._prompt = Prompt(model, args, kwargs)
        self._tokenized = [] if self._prompt.ids is None else tokenization.claim(self._prompt.ids)
        self.is_enabled = kwargs.get("custom_generate") is None  # else its loop is unknown to us
        # An encoder runs in the midst of `generate`'s set-up, and is part of prefill.
        self._encodes = model.config.is_encoder_decoder or self._prompt.has_media
        chat = any(call.chat for call in self._tokenized)
        operation = pending_requests.operation("chat" if chat else "text_completion")
        device = str(model.device)
        devices = get_client().devices
        self._on_events = bool(
            devices.get_started_accelerator() and devices.find_device(*parse_device(device))
        )
        kind = DeviceRequest if self._on_events else Request
        self.request = kind(
            Labels(operation, PROVIDER, get_loaded_model_name(model)), device=device
        )
        self.request.amend_record = self._complete_record
        self.request.start(context_propagation.get_parent_context())
        dequeued_ns = self.request.started_ns
        self._pending_request = pending_requests.claim_pending_request(self.request)
        if self._pending_request:
            self.request.phases = (Phase("queue", self.request.started_ns, dequeued_ns),)

    @errors.capture_internal_exceptions
    def restart_loop(self) -> None:
        self._start_length = self._limits = self.criteria = None
        self.between_loops = self.deferred = self.is_idle = self._is_token_pending = False

    @errors.capture_internal_exceptions
    def end(self, error: BaseException | None) -> None:
        # The server stops for a client that has left by a criterion, or by an exception.
        self.request.end(
            GeneratorExit()
            if self._pending_request and self._pending_request.client_left
            else error
        )

    @errors.capture_internal_exceptions
    def disable(self, error: Exception) -> None:
        """With a step missed, the phases and counts would be wrong, so there are none."""
        self.criteria = self.step = None
        self.is_enabled = False
        errors.report_internal_error(error)

    def record_start(self, config: Any, start_length: int, model_kwargs: Any) -> None:
        if self._start_length is None:
            self._start_length = start_length
            returned = config.num_return_sequences or 1
            self._beams_kept = returned if (config.num_beams or 1) > 1 else 0
            self._rows = self._prompt.rows * returned if self._prompt.ids is not None else None
            self.request.has_final_tokens = not self._beams_kept
            self._prompt.use_inferred_mask((model_kwargs or {}).get("attention_mask"))
            if self._prompt.is_on_host:
                self.request.input_tokens = self._prompt.count()[0]

    def record_criteria(self, criteria: Any) -> None:
        """The last thing that `generate` prepares before it runs the model."""
        if self._start_length is None or self._limits is not None or not self.is_enabled:
            return
        max_length, pads, timed = None, False, False
        for criterion in criteria:
            limit = _get_limit(criterion)
            if limit == "length" and (max_length is None or criterion.max_length < max_length):
                max_length = criterion.max_length
            timed |= limit == "time"
            pads |= hasattr(criterion, "eos_token_id")
        self._limits = Limits(self._start_length, max_length, pads)
        self.limit_from = 0 if timed else math.inf if max_length is None else max_length
        self.has_beams = bool(self._beams_kept)
        self._step_log = StepLog(is_last_only=self.has_beams or self._rows == 1)
        self.criteria = criteria
        if not self._encodes:
            self.request.start_prefill()

    def wrap_criteria(self, verdicts: list[Any]) -> list[Callable[..., Any]]:
        """The criteria, each called once as ever, but with its own verdict put in `verdicts`."""

        def wrap_criterion(criterion: Any) -> Any:
            def call(*args: Any, **kwargs: Any) -> Any:
                verdicts.append(criterion(*args, **kwargs))
                return verdicts[-1]

            return criterion if _get_limit(criterion) else call

        return list(map(wrap_criterion, self.criteria))

    def end_step(self, step: Step) -> None:
        """The loop has waited for this step's token or, where the check is deferred, the last's."""
        self.step = None
        self._step_log.append(step)
        if self.deferred and not self._on_events and not self._is_token_pending:
            self._is_token_pending = True
        else:
            self.request.token()

    def finish_stop_check(self, undone_steps: int) -> None:
        """The deferred check has caught up, and may have run a step too many."""
        for _ in range(undone_steps):
            self._step_log.steps.pop()
        if isinstance(self.request, DeviceRequest):
            self.request.undone_steps = undone_steps
        elif not undone_steps:
            self.request.token()

    def _complete_record(self, record: RequestRecord) -> RequestRecord:
        # After a device's own error its tensors cannot be read; the request is still reported.
        read, cached = errors.call_safely(self._count_prompt) or (None, None)
        endings = None
        if self.criteria is None or (record.outcome == "ok" and not self._step_log.steps):
            record = record._replace(
                first_token_ns=None, last_token_ns=None, token_timestamps_ns=()
            )
        else:
            endings = errors.call_safely(self._get_endings, record.outcome == "ok")
        left = self._pending_request and self._pending_request.client_left
        reasons = [(None if left else it.reason) or record.outcome for it in endings or ()]
        return record._replace(
            input_tokens=read,
            cached_tokens=cached,
            batch_size=self._prompt.rows,
            tokenized_before=tuple([call.phase for call in self._tokenized]),
            sequence_tokens=None if endings is None else tuple([it.tokens for it in endings]),
            finish_reasons=() if "ok" in reasons else tuple(reasons) or record.finish_reasons,
        )

    def _count_prompt(self) -> tuple[int | None, int | None]:
        if self.request.is_aborted and not self._prompt.is_on_host:
            return None, None
        return self._prompt.count()

    def _get_endings(self, completed: bool) -> list[Ending] | None:
        assert self._limits is not None
        if not (steps := self._step_log.steps[:]):
            return [Ending(0, None)] * self._prompt.rows
        if self.has_beams:
            if not completed or self.finished_beams is None:
                return None  # which beams would have been returned is not known
            return sequences.get_beam_endings(
                self.finished_beams, self._beams_kept, steps[-1], self._limits
            )
        length, done, *_ = steps[-1]
        if self.request.is_aborted and (self._on_events or done.device.type != "cpu"):
            # The device may hang. Only a single row's length is known without reading from it.
            return [Ending(length - self._limits.start_length, None)] if self._rows == 1 else None
        return self._step_log.get_row_endings(self._limits)
