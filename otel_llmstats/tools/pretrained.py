"""Loads a transformers model that the user named."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from otel_llmstats.tools.errors import UsageError, first_line


def load(name: str) -> tuple[Any, Any]:
    """The model, on the accelerator if there is one, and its tokenizer."""
    import transformers

    _configuration(name)  # first, as it gives the clearest error
    with _explained(name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    return load_model(name), tokenizer


def default_device() -> Any:
    import torch

    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def load_model(
    name: str, device: Any = None, dtype: str | None = None, *, random_weights: bool = False
) -> Any:
    """With `random_weights`, only the model's configuration is read."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    device = device or default_device()
    # Most processors have no fast arithmetic for the 16-bit types that checkpoints use.
    chosen = getattr(torch, dtype) if dtype else torch.float32 if device.type == "cpu" else None
    config = _configuration(name, alone=random_weights)
    with _explained(name):
        kind: Any = transformers.AutoModelForCausalLM
        if config.is_encoder_decoder:
            kind = transformers.AutoModelForSeq2SeqLM
        if random_weights:
            torch.manual_seed(0)
            with device:
                made = kind.from_config(
                    config, dtype=chosen or config.dtype, trust_remote_code=False
                )
            return made.eval()
        model = kind.from_pretrained(name, dtype=chosen or "auto", trust_remote_code=False)
    return model.to(device)


def _configuration(name: str, *, alone: bool = False) -> Any:
    import transformers

    # Else a file of weights would be read whole, and called bad JSON.
    if os.path.isfile(name) and not (alone and name.endswith(".json")):
        raise UsageError(f"{name} is a file: give a transformers model's directory or hub name")
    with _explained(name):
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    from safetensors import SafetensorError

    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        raise UsageError(f"cannot load the model {name!r}: {first_line(error)}") from error
