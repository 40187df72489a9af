"""`Model`, `Request` and `stream`, by what they export."""

import asyncio
import contextlib
import copy
import itertools
import time

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.sdk.trace import TracerProvider

import otel_llmstats as llmstats
from otel_llmstats import testing
from otel_llmstats.instrumentation.request import MAX_TIMESTAMPS
from tests.utils.spans import is_child, seconds, usage

DURATION = "gen_ai.server.request.duration"
GAPS = "llmstats.inter_token_latency"
OUTPUT = {"gen_ai.token.type": "output"}


@pytest.fixture
def model():
    return llmstats.Model("my-llama")


def test_injected_delays_land_in_their_phases(model, telemetry):
    with TracerProvider().get_tracer("app").start_as_current_span("http") as http:
        with model.load() as load:
            time.sleep(0.1)
            load.dtype, load.parameters = "int4", 7
        with model.request(input_tokens=37, cached_tokens=7, operation="chat") as request:
            with request.phase("queue"):
                assert (
                    telemetry.total(
                        "llmstats.requests.active", {"llmstats.request.state": "waiting"}
                    )
                    == 1
                )
                time.sleep(0.2)
            with request.phase("tokenize"):
                time.sleep(0.4)
            time.sleep(0.6)
            request.token()
            time.sleep(0.8)
            request.token(4)
            request.finish_reason = "stop"
    spans = {span.name: span for span in telemetry.spans()}
    whole, loading = spans.pop("chat my-llama"), spans.pop("load my-llama")
    assert is_child(whole, http)
    assert is_child(loading, http)
    assert seconds(loading) >= 0.1
    assert loading.attributes["llmstats.parameters"] == 7
    delays = {"queue": 0.2, "tokenize": 0.4, "prefill": 0.6, "decode": 0.8}
    slack = seconds(whole) - sum(delays.values())
    for name, delay in delays.items():
        assert is_child(spans[name], whole)
        assert delay <= seconds(spans[name]) <= delay + slack
        assert telemetry.total(f"llmstats.{name}.duration") == pytest.approx(seconds(spans[name]))
    assert usage(whole) == (37, 5, ("stop",))
    decode = seconds(spans["decode"])
    first_token = (spans["prefill"].end_time - whole.start_time) / 1e9
    assert telemetry.total("gen_ai.server.time_to_first_token") == pytest.approx(first_token)
    assert telemetry.total("gen_ai.server.time_per_output_token") == pytest.approx(decode / 4)
    assert (telemetry.count(GAPS), telemetry.total(GAPS)) == (1, pytest.approx(decode))
    rate = whole.attributes["llmstats.prefill.tokens_per_second"]
    assert rate == pytest.approx(30 / seconds(spans["prefill"]))
    assert http.start_time - 1e6 <= whole.start_time < whole.end_time <= http.end_time + 1e6


def test_what_was_not_measured_is_absent(model, telemetry):
    with model.request():
        pass
    [span] = telemetry.spans()
    assert usage(span) == (None, 0, None)
    assert not any("token" in name for name in span.attributes if name.startswith("llmstats"))
    for metric in ("gen_ai.server.time_to_first_token", "llmstats.request.input_tokens", GAPS):
        assert telemetry.points(metric) == []


class ClientDisconnect(Exception):  # noqa: N818
    pass


@pytest.mark.parametrize(
    ("error", "outcome", "error_type"),
    [
        (KeyError("secret"), "error", "KeyError"),
        (asyncio.InvalidStateError(), "error", "asyncio.exceptions.InvalidStateError"),
        (KeyboardInterrupt(), "cancelled", None),
        (asyncio.CancelledError(), "cancelled", None),
        (ClientDisconnect(), "cancelled", None),
    ],
)
def test_an_exception_passes_through_and_sets_the_outcome(
    model, telemetry, error, outcome, error_type
):
    def fail():
        with model.request(input_tokens=3) as request:
            request.token()
            request.token()
            raise error

    with pytest.raises(type(error)) as raised:
        fail()
    assert raised.value is error
    [span] = telemetry.requests()
    assert usage(span) == (3, 2, (outcome,))
    assert span.attributes.get("error.type") == error_type
    assert span.status.is_ok == (outcome == "cancelled")
    assert telemetry.count(DURATION, {"llmstats.outcome": outcome}) == 1
    assert telemetry.count("gen_ai.server.time_per_output_token") == (outcome == "cancelled")


def test_a_failed_load_is_kept_apart(model, telemetry):
    with pytest.raises(MemoryError), model.load():
        raise MemoryError
    assert telemetry.count("llmstats.model_load.duration", {"error.type": "MemoryError"}) == 1


@pytest.mark.parametrize("bad", [-1, 2.5, "3", None])
def test_a_bad_count_is_left_out_and_fails_nothing(model, telemetry, read_warnings, bad):
    with model.request(input_tokens=bad) as request:
        request.token(bad)
        request.token()
    assert usage(telemetry.requests()[0]) == (None, None, None)
    assert len(read_warnings()) == (bad is not None)


def test_counts_may_be_any_integer_type_and_zero_is_no_delivery(model, telemetry):
    with model.request(input_tokens=numpy.int64(4)) as request:
        for count in (0, numpy.int32(2), 0, 3):
            request.token(count)
    assert usage(telemetry.requests()[0])[:2] == (4, 5)
    assert telemetry.count(GAPS) == 1


def test_mistakes_in_the_calling_code_name_their_cause(model):
    with pytest.raises(ValueError, match="name"):
        llmstats.Model("")
    with pytest.raises(ValueError, match="unknown device 'cuda:x'"):
        llmstats.Model("m", device="cuda:x")
    with pytest.raises(ValueError, match="'queue' or 'tokenize'"), model.request() as request:
        request.phase("decode").__enter__()
    with pytest.raises(RuntimeError, match="used once"):
        request.__enter__()


def test_a_model_can_be_copied(model, telemetry):
    assert list(copy.deepcopy(model).stream("ab", count=len)) == ["a", "b"]
    assert usage(telemetry.requests()[0])[1] == 2


@pytest.mark.parametrize("streamed", [False, True])
def test_a_long_request_keeps_every_gap_and_its_worst(model, telemetry, streamed):
    tokens = 3 * MAX_TIMESTAMPS + 1

    def engine():
        for token in range(tokens):
            if token == 5:
                time.sleep(0.3)
            yield token

    if streamed:
        assert sum(1 for _ in model.stream(engine())) == tokens
    else:
        with model.request() as request:
            for _ in engine():
                request.token()
    [decode] = telemetry.spans("decode")
    assert telemetry.count(GAPS) == tokens - 1
    assert telemetry.total(GAPS) == pytest.approx(seconds(decode))
    assert telemetry.total("llmstats.tokens", OUTPUT) == tokens
    assert decode.attributes["llmstats.gap.max"] >= 0.3
    assert "llmstats.gap.median" not in decode.attributes


class Engine:
    """Yields three items, as a generator or an asynchronous one, and notes being closed."""

    def __init__(self, items=(7, 8, 9), error=None):
        self.items, self.error, self.closed = items, error, False

    def sync(self):
        try:
            yield from self.items
            if self.error:
                raise self.error
        finally:
            self.closed = True

    async def asynchronous(self):
        with contextlib.closing(self.sync()) as items:
            for item in items:
                yield item


def consume(model, engine, asynchronous, take=None, **options):
    if not asynchronous:
        with contextlib.closing(model.stream(engine.sync(), **options)) as stream:
            return list(itertools.islice(stream, take))

    async def run():
        got = []
        async with contextlib.aclosing(model.stream(engine.asynchronous(), **options)) as stream:
            async for item in stream:
                got.append(item)
                if len(got) == take:
                    break
        return got

    return asyncio.run(run())


@pytest.mark.parametrize("asynchronous", [False, True])
class TestStream:
    def test_exhausted(self, model, telemetry, asynchronous):
        assert consume(model, Engine(), asynchronous, input_tokens=2) == [7, 8, 9]
        assert [usage(span) for span in telemetry.requests()] == [(2, 3, None)]
        assert telemetry.count(DURATION, {"llmstats.outcome": "ok"}) == 1

    @pytest.mark.parametrize("take", [1, 2])
    def test_closed_early(self, model, telemetry, asynchronous, take):
        engine = Engine()
        consume(model, engine, asynchronous, take)
        assert engine.closed
        assert [usage(span) for span in telemetry.requests()] == [(None, take, ("cancelled",))]

    def test_failed(self, model, telemetry, asynchronous):
        with pytest.raises(OSError, match="gone"):
            consume(model, Engine(error=OSError("gone")), asynchronous)
        assert [usage(span) for span in telemetry.requests()] == [(None, 3, ("error",))]

    def test_text_has_times_but_no_token_figures(self, model, telemetry, asynchronous):
        assert consume(model, Engine(["", "a b", "", "c"]), asynchronous) == ["", "a b", "", "c"]
        [span] = telemetry.requests()
        assert usage(span)[1] is None
        assert "llmstats.time_per_output_token" not in span.attributes
        assert telemetry.count(GAPS) == telemetry.count("gen_ai.server.time_to_first_token") == 1
        assert telemetry.points("llmstats.tokens") == []

    def test_text_with_a_count(self, model, telemetry, asynchronous):
        consume(model, Engine(["a b", "", "c"]), asynchronous, count=lambda text: len(text.split()))
        assert usage(telemetry.requests()[0])[1] == 3

    def test_a_count_that_raises_fails_nothing(self, model, telemetry, asynchronous):
        assert consume(model, Engine(), asynchronous, count=len) == [7, 8, 9]
        assert usage(telemetry.requests()[0])[1] is None


def test_a_stream_starts_at_the_first_next_and_a_break_cancels_it(model, telemetry):
    stream = model.stream(range(5))
    model.stream(range(5))  # never started, so never a request
    before = time.time_ns()
    for _ in stream:
        break
    del stream
    [span] = telemetry.requests()
    assert span.start_time >= before - 1e6
    assert usage(span) == (None, 1, ("cancelled",))


def test_a_cancelled_task_is_a_cancelled_request(model, telemetry):
    async def engine():
        yield 1
        await asyncio.sleep(60)

    async def client():
        return [token async for token in model.stream(engine())]

    with pytest.raises(asyncio.TimeoutError):
        asyncio.run(asyncio.wait_for(client(), 0.2))
    assert usage(telemetry.requests()[0]) == (None, 1, ("cancelled",))


CALLS = ["start", "token", "tokens", "nothing", "begin", "end", "finish", "fail", "cancel", "flush"]


@given(st.lists(st.tuples(st.sampled_from(CALLS), st.integers(0, 2)), max_size=40))
def test_any_order_of_calls_gives_one_outcome_and_phases_that_fit(calls):
    model, requests, phases, tokens = llmstats.Model("m"), [], [], []
    with testing.capture() as telemetry:
        for call, which in calls:
            if call == "start" or not requests:
                requests.append(model.request(input_tokens=len(requests)).__enter__())
                tokens.append([0, True])
            index = which % len(requests)
            request, tally = requests[index], tokens[index]
            if call in ("token", "tokens", "nothing"):
                count = {"token": 1, "tokens": 3, "nothing": 0}[call]
                request.token(count)
                tally[0] += count * tally[1]
            elif call == "begin":
                phases.append(request.phase(("queue", "tokenize")[which % 2]))
                phases[-1].__enter__()
            elif call == "end" and phases:
                phases.pop(which % len(phases)).__exit__(None, None, None)
            elif call == "cancel":
                request.cancel()
            elif call in ("finish", "fail"):
                request.__exit__(None, OSError() if call == "fail" else None, None)
            elif call == "flush":
                llmstats.flush()
            tally[1] &= call not in ("cancel", "finish", "fail")
        for request in reversed(requests):
            request.__exit__(None, None, None)

    wholes = {span.context.span_id: span for span in telemetry.requests()}
    assert sorted(usage(span)[:2] for span in wholes.values()) == [
        (index, count) for index, (count, _) in enumerate(tokens)
    ]
    assert telemetry.count(DURATION) == len(requests)
    assert telemetry.total("llmstats.tokens", OUTPUT) == sum(count for count, _ in tokens)
    assert telemetry.total("llmstats.requests.active") == 0
    for span in telemetry.spans():
        whole = wholes[(span.parent or span.context).span_id]
        assert whole.start_time <= span.start_time <= span.end_time <= whole.end_time
