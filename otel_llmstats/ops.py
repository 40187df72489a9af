"""Which operators a model uses, how often, and for how long.

from otel_llmstats.ops import count_operators

print(count_operators(module, args=(example,)))
print(count_operators({"exported": program, "edge": edge, "final": "model.pte"}))
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from otel_llmstats.tools.operators import profile, pt2, pte
from otel_llmstats.tools.operators.counts import OperatorCounts, OperatorsError, Tally
from otel_llmstats.tools.operators.profile import OperatorProfile

if TYPE_CHECKING:
    from otel_llmstats.tools.operators.steps import Steps

__all__ = [
    "OperatorCounts",
    "OperatorProfile",
    "OperatorsError",
    "count_operators",
    "profile_operators",
]

_Name = str | os.PathLike[str]


def count_operators(
    subject: object,
    args: tuple[Any, ...] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    prompt_tokens: int | None = None,
) -> OperatorCounts:
    """Operators and their frequency. Raises `OperatorsError` for what cannot be read.

    `subject` is an `nn.Module` (with example inputs in `args` and `kwargs`), an FX graph, an
    exported, edge or ExecuTorch program, the path of a .pt2 or .pte file, or the name or directory
    of a transformers model (run on `prompt_tokens` tokens). A dict of these, but for the last kind,
    holds the stages of one model in order.
    """
    if not isinstance(args, tuple):
        raise OperatorsError("args must be a tuple of example inputs, such as (x,)")
    if isinstance(subject, (str, os.PathLike)) and not _is_file(subject):
        return OperatorCounts(_steps(subject, prompt_tokens).count(), staged=False)
    if prompt_tokens is not None:
        raise OperatorsError("a prompt's length applies only to a transformers model given by name")
    if not isinstance(subject, Mapping):
        methods = _methods(subject, args, kwargs or {})
        if len(methods) == 1:
            methods = {"count": methods.popitem()[1]}
        return OperatorCounts(methods, staged=False)
    if not subject:
        raise OperatorsError("there are no stages to count")
    stages = {
        str(name): sum(_methods(stage, args, kwargs or {}).values(), Tally())
        for name, stage in subject.items()
    }
    return OperatorCounts(stages, staged=len(stages) > 1)


def profile_operators(model: _Name, *, prompt_tokens: int | None = None) -> OperatorProfile:
    """Calls and self time per operator, for a transformers model's prefill and one decode step.

    Torch's profiler leaves a process slower on a GPU, so don't call this in one that serves.
    """
    if not isinstance(model, (str, os.PathLike)) or _is_file(model):
        raise OperatorsError(
            "profiling runs the model: give a transformers model's name or directory"
        )
    return profile.measure(_steps(model, prompt_tokens))


def _is_file(name: _Name) -> bool:
    """A missing file must be reported as one, not looked for on a hub."""
    if os.path.exists(name):
        return not os.path.isdir(name)
    return Path(name).suffix.lower() in (".pt2", ".pte")


def _steps(model: _Name, prompt_tokens: int | None) -> Steps:
    if prompt_tokens is not None and prompt_tokens < 1:
        raise OperatorsError("a prompt has at least one token")
    if not (find_spec("torch") and find_spec("transformers")):
        raise OperatorsError(f"{model} is no file, and a model needs the 'transformers' extra")
    from otel_llmstats.tools.operators.steps import Steps

    return Steps(os.fspath(model), prompt_tokens)


def _methods(subject: object, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Tally]:
    if not isinstance(subject, (str, os.PathLike)):
        from otel_llmstats.tools.operators import graphs

        return graphs.count(subject, args, kwargs)
    path = Path(subject)
    if not _is_file(path):
        raise OperatorsError(f"{path} is no file: several stages must be .pt2 or .pte files")
    try:
        with path.open("rb") as file:
            start = file.read(6)
        if start.startswith(b"PK"):
            return pt2.count(path)
        if start[4:] == b"ET":
            return pte.count(path)
    except OSError as error:
        raise OperatorsError(f"cannot read {path}: {error.strerror or error}") from None
    raise OperatorsError(f"{path} is neither a .pt2 nor a .pte file")
