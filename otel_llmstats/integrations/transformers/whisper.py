"""Whisper, whose `generate` runs the common one for each 30 s window, and again for each retry."""

from __future__ import annotations

from collections.abc import Mapping
from types import ModuleType
from typing import Any, override

from otel_llmstats.integrations.registry import patches
from otel_llmstats.integrations.transformers.generate import current, wrap_generate
from otel_llmstats.integrations.transformers.generation import Generation
from otel_llmstats.integrations.transformers.sequences import Ending
from otel_llmstats.integrations.wrappers import call_after
from otel_llmstats.utils import errors


class Transcription(Generation):
    """One request. Its output is the text that is kept, and one end token for each sequence."""

    _windows_seen = False

    def __init__(self, model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        super().__init__(model, args, kwargs)
        self.between_loops = True
        self._kept: dict[int, int] = {}
        self._last_reasons: dict[int, str | None] = {}

    @override
    def record_start(self, config: Any, start_length: int, model_kwargs: Any) -> None:
        super().record_start(config, start_length, model_kwargs)
        self.request.has_final_tokens = False  # a window's tokens may yet be thrown away

    def record_window(self, segments: list[dict[str, Any]], given: Mapping[str, Any]) -> None:
        row, output = int(given["prev_idx"]), given["seek_outputs"][given["idx"]]
        self._kept[row] = self._kept.get(row, 0) + sum(len(part["tokens"]) for part in segments)
        length = given["decoder_input_ids"].shape[-1] + len(given["seek_sequence"])
        whole = output["sequences"] if isinstance(output, Mapping) else output
        if len(whole) > length:  # what has been taken off begins with the end token
            self._last_reasons[row] = "stop"
        else:
            at_limit = self._limits is not None and self._limits.get_reason(length) == "length"
            self._last_reasons[row] = "length" if at_limit else None

    @override
    def _get_endings(self, completed: bool) -> list[Ending] | None:
        if not completed or not self._windows_seen:
            return None
        endings = []
        for row in range(max(self._prompt.rows, max(self._kept, default=0) + 1)):
            reason = self._last_reasons.get(row, "stop")  # where all of it was silence
            end_token = row in self._kept and reason == "stop"
            endings.append(Ending(self._kept.get(row, 0) + end_token, reason))
        return endings


def _on_window(generation: Generation, result: Any, /, *_: Any, **given: Any) -> None:
    if isinstance(generation, Transcription):
        generation.record_window(result[0], given)


def patch(module: ModuleType) -> None:
    patches.apply(
        module, "WhisperGenerationMixin.generate", lambda call: wrap_generate(call, Transcription)
    )
    path = "WhisperGenerationMixin._retrieve_segment"
    Transcription._windows_seen = patches.apply(module, path, call_after(current, _on_window))
    if not Transcription._windows_seen:
        errors.warn_once(
            f"this version of transformers has no {path}, so Whisper's requests are reported "
            "without their output tokens"
        )
