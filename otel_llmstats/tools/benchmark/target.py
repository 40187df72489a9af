"""What a session needs of a model, whatever runs it. All timing is by the engines' adapters."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, override

from otel_llmstats.client import get_client
from otel_llmstats.records import LoadRecord, RequestRecord
from otel_llmstats.tools import results
from otel_llmstats.tools.benchmark.plan import Case, Plan, Variant
from otel_llmstats.tools.errors import first_line

FLUSH_S = 60


class CaseError(Exception):
    """The case ran, but its figures would not be those that were asked for."""


class WrongLengthError(CaseError):
    pass


class NotMeasuredError(CaseError):
    pass


def observed(work: Callable[[], object]) -> list[RequestRecord | LoadRecord]:
    """The requests and loads that the adapters report."""
    seen: list[RequestRecord | LoadRecord] = []
    settle()
    get_client().pipeline.listeners.append(seen.append)
    try:
        work()
        settle()
    finally:
        get_client().pipeline.listeners.remove(seen.append)
    return seen


def settle() -> None:
    """Waits for device work, so that it takes no time from the next sample."""
    get_client().poller.drain(FLUSH_S, FLUSH_S)


class Runner:
    """One variant of one case."""

    def sample(self) -> dict[str, float]:
        raise NotImplementedError

    def output(self) -> Any:
        """Runs once, and returns tensors that every compiled variant should agree on."""
        raise NotImplementedError


class Requests(Runner):
    def __init__(self, case: Case, request: Callable[[], object]) -> None:
        self._case, self._request = case, request

    @override
    def sample(self) -> dict[str, float]:
        prompt, new, batch = (size or 1 for size in self._case)
        found = [it for it in observed(self._request) if isinstance(it, RequestRecord)]
        if len(found) != 1 or found[0].sequence_tokens is None:
            raise NotMeasuredError("the adapter did not follow the request: see `doctor`")
        [request] = found
        computed = (request.input_tokens or 0) - (request.cached_tokens or 0)
        if (computed, request.sequence_tokens) != (prompt * batch, (new,) * batch):
            raise WrongLengthError(
                f"the model read {computed} tokens and wrote {request.output_tokens}, "
                f"not {prompt * batch} and {new * batch}"
            )
        return {metric: value for metric, [value] in results.request_samples(found).items()}


class Target:
    distributions: tuple[str, ...] = ()  # whose versions matter
    device: Any = "cpu"  # a torch.device where torch runs the model
    dtype: str | None = None
    threads: int | None = None

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    def load(self) -> None:
        raise NotImplementedError

    def unload(self) -> None:
        raise NotImplementedError

    def runners(self, case: Case) -> dict[Variant, Runner]:
        raise NotImplementedError

    def explain(self, error: BaseException) -> str:
        return first_line(error)
