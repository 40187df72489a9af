"""What a hook can do to the call that it wraps, and what it cannot."""

import asyncio
import gc
import weakref

import pytest

from otel_llmstats.integrations.registry import patches
from otel_llmstats.integrations.wrappers import around, call_after


@pytest.fixture(autouse=True)
def _active(monkeypatch):
    monkeypatch.setattr(patches, "active", True)


def plain(owner, value):
    if isinstance(value, BaseException):
        raise value
    return value


async def coroutine(owner, value):
    await asyncio.sleep(0)
    return plain(owner, value)


@pytest.fixture(params=[plain, coroutine], ids=["plain", "coroutine"])
def call_under(request):
    def call(hook, *args, **kwargs):
        result = around(hook)(request.param)(None, *args, **kwargs)
        return asyncio.run(result) if request.param is coroutine else result

    return call


def test_a_hook_sees_the_call_and_may_replace_its_arguments_and_result(call_under):
    def hook(call):
        call.args, call.kwargs = (call.owner, call.named("value") + call.first("value")), {}
        yield
        call.result += 1

    assert call_under(hook, 3) == call_under(hook, value=3) == 7


@pytest.mark.parametrize("error", [ValueError(), KeyboardInterrupt()], ids=repr)
def test_the_hosts_exception_is_shown_to_the_hook_but_never_passes_through_it(call_under, error):
    seen = []

    def hook(call):
        try:
            yield
        except BaseException:
            seen.append("thrown in")
        seen.append(call.error)

    with pytest.raises(type(error)) as raised:
        call_under(hook, error)
    assert seen == [raised.value] == [error]


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_failing_hook_changes_neither_result_nor_exception(call_under, internal_errors, when):
    def hook(call):
        assert when != "before"
        yield
        assert when != "after"

    assert call_under(hook, 3) == 3
    with pytest.raises(KeyError):
        call_under(hook, KeyError())
    assert len(internal_errors) == 2
    internal_errors.clear()


def test_a_failed_call_frees_its_memory_without_a_collection():
    class Tensor:
        pass

    held = weakref.WeakSet()

    def run_out_of_memory():
        held.add(tensor := Tensor())
        raise MemoryError(id(tensor))

    def hook(call):
        yield

    gc.disable()
    try:
        try:
            around(hook)(run_out_of_memory)()
        except MemoryError:
            assert len(held) == 1
        assert len(held) == 0
    finally:
        gc.enable()


def test_a_follower_is_told_of_a_step_that_it_missed():
    class Tracker:
        def disable(self, error):
            self.error = error

    follower = Tracker()
    wrap = call_after(lambda args: args[0], lambda _, result, *args: 1 / result)
    assert wrap(plain)(None, 0) == wrap(plain)(follower, 0) == 0
    assert isinstance(follower.error, ZeroDivisionError)
