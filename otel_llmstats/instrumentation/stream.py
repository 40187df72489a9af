"""A request whose tokens are the items of an iterator."""

from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterable
from time import perf_counter_ns
from typing import Any, TypeVar

from opentelemetry.context import Context

from otel_llmstats.instrumentation import timer
from otel_llmstats.instrumentation.request import MAX_TIMESTAMPS, Request, current_request
from otel_llmstats.utils import errors

T = TypeVar("T")
Count = Callable[[Any], int]


@errors.capture_internal_exceptions
def _record_item(request: Request, item: object, count: Count | None) -> bool:
    """Returns true if later items need only a timestamp, which saves a call for each."""
    if count is not None:
        try:
            tokens = count(item)
        except Exception as error:
            errors.warn_once(f"count= raised {type(error).__name__}, so token counts are left out")
            request.discard_token_count()
            tokens = 1
        request.token(tokens)
        return False
    if isinstance(item, (str, bytes)):
        request.discard_token_count()  # text may hold several tokens
        if item:
            request.token()
        return False
    request.token()
    return type(request) is Request and not timer.is_in_use


def stream[T](
    request: Request, parent: Context, items: Iterable[T], count: Count | None
) -> Generator[T, None, None]:
    request.start(parent)
    iterator: Any = None
    try:
        iterator = iter(items)
        while True:
            # Current only while the engine runs, so that its GPU timers find their parent.
            outer = current_request.set(request)
            try:
                item = next(iterator)
            except StopIteration:
                break
            finally:
                current_request.reset(outer)
            is_fast_path = _record_item(request, item, count)
            yield item
            if is_fast_path:
                timestamps_ns, now, limit = request.timestamps_ns, perf_counter_ns, MAX_TIMESTAMPS
                for item in iterator:
                    timestamps_ns.append(now())
                    if len(timestamps_ns) > limit:
                        timestamps_ns = request.rotate_timestamps()
                    yield item
                break
    except BaseException as error:
        request.end(error)
        if isinstance(error, GeneratorExit) and hasattr(iterator, "close"):
            iterator.close()
        raise
    request.end()


async def async_stream[T](
    request: Request, parent: Context, items: AsyncIterable[T], count: Count | None
) -> AsyncGenerator[T, None]:
    request.start(parent)
    iterator: Any = None
    try:
        iterator = aiter(items)
        while True:
            outer = current_request.get()
            current_request.set(request)
            try:
                item = await anext(iterator)
            except StopAsyncIteration:
                break
            finally:
                current_request.set(
                    outer
                )  # not `reset`: the loop may close us from another context
            is_fast_path = _record_item(request, item, count)
            yield item
            if is_fast_path:
                timestamps_ns, now, limit = request.timestamps_ns, perf_counter_ns, MAX_TIMESTAMPS
                async for item in iterator:
                    timestamps_ns.append(now())
                    if len(timestamps_ns) > limit:
                        timestamps_ns = request.rotate_timestamps()
                    yield item
                break
    except BaseException as error:
        request.end(error)
        if isinstance(error, GeneratorExit) and hasattr(iterator, "aclose"):
            await iterator.aclose()
        raise
    request.end()
