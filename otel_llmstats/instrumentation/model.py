"""The manual API, for engines that have no integration."""

from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterable
from typing import Any, overload

from opentelemetry.context import get_current

from otel_llmstats.client import get_started_client
from otel_llmstats.device.devices import parse_device
from otel_llmstats.instrumentation.device_request import DeviceRequest
from otel_llmstats.instrumentation.load import Load
from otel_llmstats.instrumentation.request import Request
from otel_llmstats.instrumentation.stream import async_stream, stream
from otel_llmstats.records import Labels, LoadStage
from otel_llmstats.utils.text import sanitize_text

COMPLETION = "text_completion"


class Model:
    """A model whose loads and requests you mark yourself.

    With a GPU `device`, phases are stamped with its events, so they are true even where your
    loop never waits for the device.
    """

    def __init__(self, name: str, *, provider: str = "custom", device: object = None) -> None:
        if not isinstance(name, str) or not name:
            raise ValueError("a model's name must be a string that is not empty")
        self.name = sanitize_text(name)
        self._labels = Labels(COMPLETION, sanitize_text(provider), self.name)
        self._device = None
        self._request_class: type[Request] = Request
        if device is not None:
            kind, index = parse_device(device)
            self._device = kind if index is None else f"{kind}:{index}"
            self._request_class = Request if kind == "cpu" else DeviceRequest
        get_started_client()

    def load(self, stage: LoadStage = "read") -> Load:
        """Times reading the model or, with `"transfer"`, moving it to its device."""
        if stage not in ("read", "transfer"):
            raise ValueError(f"unknown load stage {stage!r}: use 'read' or 'transfer'")
        return Load(
            self._labels.provider,
            self.name,
            "read" if stage == "read" else "transfer",
            self._device,
        )

    def request(
        self,
        *,
        input_tokens: int | None = None,
        cached_tokens: int | None = None,
        operation: str = COMPLETION,
    ) -> Request:
        """Times a `with` block, in which you call `token()` as tokens arrive."""
        labels = self._labels
        if operation is not COMPLETION:
            labels = Labels(sanitize_text(operation), labels.provider, labels.model)
        return self._request_class(labels, input_tokens, cached_tokens, self._device)

    @overload
    def stream[T](
        self,
        items: AsyncIterable[T],
        *,
        input_tokens: int | None = ...,
        cached_tokens: int | None = ...,
        operation: str = ...,
        count: Callable[[T], int] | None = ...,
    ) -> AsyncGenerator[T, None]: ...

    @overload
    def stream[T](
        self,
        items: Iterable[T],
        *,
        input_tokens: int | None = ...,
        cached_tokens: int | None = ...,
        operation: str = ...,
        count: Callable[[T], int] | None = ...,
    ) -> Generator[T, None, None]: ...

    def stream(
        self,
        items: Any,
        *,
        input_tokens: int | None = None,
        cached_tokens: int | None = None,
        operation: str = COMPLETION,
        count: Callable[[Any], int] | None = None,
    ) -> Any:
        """Passes `items` through as one request, whose clock starts at the first `next`.

        An item is one token. Text may hold several, so it needs `count`, a function of the item;
        without it the request has its times but no token figures.
        """
        request = self.request(
            input_tokens=input_tokens, cached_tokens=cached_tokens, operation=operation
        )
        wrap = async_stream if hasattr(items, "__aiter__") else stream
        return wrap(request, get_current(), items, count)
