"""Counts a `generate` call's prompt tokens: without padding, and each prompt once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

_MEDIA = ("pixel_values", "pixel_values_videos", "input_features", "input_values")
_PLACEHOLDERS = [
    f"{medium}_token_{name}" for medium in ("image", "video", "audio") for name in ("id", "index")
]
_CROSS_ATTENDED = ("encoder_hidden_states", "cross_attention_mask", "image_attention_mask")


def _has_placeholders(config: Any) -> bool:
    """Whether the model's prompts hold a token for each position that an image or sound takes."""
    return any(getattr(config, name, None) is not None for name in _PLACEHOLDERS)


def _find_first_tensor(*values: Any) -> Any:
    for value in values:
        if hasattr(value, "shape"):
            return value
    return None


class Prompt:
    def __init__(self, model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        given = {name for name, value in kwargs.items() if value is not None}
        main = _find_first_tensor(
            *args[:1], kwargs.get("inputs"), kwargs.get(model.main_input_name)
        )
        is_text = model.main_input_name == "input_ids"  # else it is sound or an image
        self.ids = main if is_text and main is not None and main.ndim == 2 else None
        self._mask = kwargs.get("attention_mask") if is_text else None
        if getattr(self._mask, "ndim", 2) != 2:
            self._mask = None

        first = _find_first_tensor(kwargs.get("inputs_embeds"), main, self._mask)
        shape: Sequence[int] = () if first is None else first.shape
        self.rows = shape[0] if len(shape) > 1 else 1
        self._length = shape[1] if is_text and len(shape) > 1 else None

        self.has_media = not given.isdisjoint(_MEDIA)
        unplaced = self.has_media and not _has_placeholders(model.config)
        if unplaced or not given.isdisjoint(_CROSS_ATTENDED):
            self._mask = self._length = None  # the ids are only a part of what is read

        self._cached_length = None
        cache = kwargs.get("cache", kwargs.get("past_key_values"))
        if hasattr(cache, "get_seq_length") and not model.config.is_encoder_decoder:
            self._cached_length = int(cache.get_seq_length())

    def use_inferred_mask(self, mask: Any) -> None:
        """Without a mask, transformers makes one from the pad id, with a row for each beam."""
        if self._mask is None and self._length is not None and getattr(mask, "ndim", 0) == 2:
            self._mask = mask[:: max(1, mask.shape[0] // self.rows)]

    @property
    def is_on_host(self) -> bool:
        """Whether `count` can be called without waiting for a device."""
        return self._mask is None or self._mask.device.type == "cpu"

    def count(self) -> tuple[int | None, int | None]:
        """Input tokens, and how many of them the cache that the caller passed in held."""
        cached = self._cached_length
        if self._mask is not None:
            read = int(self._mask.count_nonzero())
            return read, cached and int(self._mask[:, :cached].count_nonzero())
        if self._length is None:
            return None, None
        return self.rows * self._length, cached and self.rows * min(cached, self._length)
