"""The request of an engine with a scheduler, under any interleaving of its sequences."""

from time import perf_counter_ns

from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.context import Context

from otel_llmstats import testing
from otel_llmstats.integrations.scheduled import ScheduledRequest
from otel_llmstats.records import Labels
from tests.utils.spans import usage


@st.composite
def runs(draw):
    """For each step the tokens that each sequence gets, and how each sequence ends."""
    endings = draw(
        st.lists(st.sampled_from(["stop", "length", "cancelled"]), min_size=1, max_size=3)
    )
    return draw(st.lists(st.tuples(*[st.integers(0, 3)] * len(endings)), max_size=8)), endings


@given(runs())
def test_tokens_add_up_and_a_step_is_one_delivery(run):
    steps, endings = run
    with testing.capture() as telemetry:
        request = ScheduledRequest(Labels("chat", "engine", "model"))
        request.start(Context())
        indexes = [request.add_sequence() for _ in endings]
        for number, step in enumerate(steps):
            step_ns = perf_counter_ns() + number
            for index in indexes:
                if step[index]:
                    request.deliver(index, step[index], step_ns)
        for index in reversed(indexes):
            assert telemetry.total("llmstats.requests.active") == 1
            request.finish(index, endings[index])
    [span] = telemetry.requests()
    made = sum(map(sum, steps))
    assert usage(span) == (None, made, tuple(endings))
    assert span.attributes["llmstats.outcome"] == ("cancelled" if "cancelled" in endings else "ok")
    assert telemetry.total("llmstats.tokens") == made
    assert telemetry.count("llmstats.inter_token_latency") == max(0, sum(map(any, steps)) - 1)
