"""What `bench` is asked to do, and what the process that does it reports back."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from otel_llmstats.integrations.naming import model_name
from otel_llmstats.tools import results

Kind = Literal["transformers", "llama.cpp", "executorch", "torch"]
Variant = Literal["", "compile", "compile+fusion"]

_BY_SUFFIX: dict[str, Kind] = {".gguf": "llama.cpp", ".pte": "executorch"}


class Case(NamedTuple):
    prompt: int | None  # a plain module has no tokens
    new: int | None
    batch: int | None  # nor a batch size, unless its factory is given one

    @property
    def name(self) -> str:
        return results.case_name(*self) or "example inputs"


def kind_of(model: str) -> Kind:
    if re.fullmatch(r".+:[^\W\d]\w*", model) and not os.path.exists(model):
        return "torch"
    if os.path.isdir(model):
        return "transformers"
    return _BY_SUFFIX.get(Path(model).suffix.lower(), "transformers")


@dataclass(frozen=True)
class Plan:
    model: str
    kind: Kind
    cases: tuple[Case, ...]
    repeat: int = 12
    warmup: int = 2
    loads: int = 5
    device: str | None = None
    dtype: str | None = None
    threads: int | None = None
    tokenizer: str | None = None
    random_weights: bool = False
    compile: bool = False
    passes: tuple[str, ...] | None = None  # of batch fusion; empty for all of them
    telemetry: dict[str, str] = field(default_factory=dict)  # for `configure`

    @property
    def name(self) -> str:
        return os.path.basename(self.model) if self.kind == "torch" else model_name(self.model)

    @property
    def variants(self) -> tuple[Variant, ...]:
        if self.passes is not None:
            return "compile", "compile+fusion"
        return ("compile",) if self.compile else ("",)


class Described(NamedTuple):
    origin: results.Origin
    dtype: str | None


class Started(NamedTuple):
    case: Case


class Sampled(NamedTuple):
    case: Case | None  # None for the load
    variant: Variant
    figures: dict[str, float]  # by metric


class Compiled(NamedTuple):
    case: Case
    variant: Variant
    seconds: float
    fusions: dict[str, int] | None  # None if a cache served it, so that no pass ran


class Agreed(NamedTuple):
    case: Case
    largest_difference: float


class BackgroundLoad(NamedTuple):
    case: Case | None  # None for the load
    share: float  # of the machine's CPU time, used by other processes


class Failed(NamedTuple):
    error_type: str
    message: str  # for the person at the terminal; never written to a file or exported
    case: Case | None = None  # None for the load


class Refused(NamedTuple):
    """The model or an option is wrong, so nothing can run."""

    message: str


Event = Described | Started | Sampled | Compiled | Agreed | BackgroundLoad | Failed | Refused
