"""vLLM's frontend gives each request its own steps, however the engine slices and skips them."""

from time import monotonic
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.context import Context

from otel_llmstats import testing
from otel_llmstats.client import get_client
from otel_llmstats.integrations.vllm import frontend as frontend_module
from otel_llmstats.integrations.vllm.frontend import CoreRequest, Frontend

LATENCY = "llmstats.inter_token_latency"
# For each of four requests: its tokens in the step (None for no output), and what else happens.
EVENTS = st.tuples(
    st.sampled_from([1, 1, 1, 1, 1, 1, None, 0, 3]),
    st.sampled_from([None] * 12 + ["finish", "abort before its slice", "abort after its slice"]),
)
STEPS = st.lists(st.tuples(st.tuples(*[EVENTS] * 4), st.booleans()), max_size=25)


class OutputProcessor:
    pass


def create_frontend(processor):
    config = SimpleNamespace(
        model_config=SimpleNamespace(served_model_name="m"),
        device_config=SimpleNamespace(device_type="cpu"),
        parallel_config=SimpleNamespace(data_parallel_size=1),
    )
    return Frontend(SimpleNamespace(vllm_config=config, output_processor=processor))


@given(STEPS)
def test_counts_and_latencies_equal_those_of_recording_each_token(steps):
    with pytest.MonkeyPatch.context() as patch, testing.capture() as telemetry:
        patch.setattr(frontend_module, "_SWEEP_STEPS", 3)
        patch.setattr("otel_llmstats.instrumentation.request.MAX_TIMESTAMPS", 4)
        frontend = create_frontend(processor := OutputProcessor())
        deliveries, current_ids, started_s = {}, [None] * 4, monotonic() - 1000

        def process(outputs, timestamp_s):
            frontend.on_outputs(0, outputs, timestamp_s)

        for step, (events, has_stats) in enumerate(steps):
            timestamp_s = started_s + step**2 / 8  # every latency differs
            for slot, (token_count, event) in enumerate(events):
                if current_ids[slot] not in frontend.sequences:
                    current_ids[slot] = sequence_id = str(len(deliveries))
                    request = CoreRequest(frontend, frontend.completion_labels)
                    request.sequence_id = sequence_id
                    request.input_tokens, deliveries[sequence_id] = len(deliveries), []
                    request.start(Context())
                    frontend.add(sequence_id, request)
                sequence_id = current_ids[slot]
                if event == "abort before its slice":
                    frontend.finish(sequence_id, "cancelled")
                elif token_count:
                    deliveries[sequence_id].append((timestamp_s, token_count))
                if token_count is not None:
                    if event == "finish":
                        frontend.endings.append((sequence_id, "stop"))
                    empty = dict.fromkeys(("events", "prefill_stats", "error"))
                    tokens = [1] * token_count
                    process(
                        [SimpleNamespace(request_id=sequence_id, new_token_ids=tokens, **empty)],
                        timestamp_s,
                    )
                if event == "abort after its slice":
                    frontend.finish(sequence_id, "cancelled")
                produced = sum(count for it in deliveries.values() for _, count in it)
                assert (
                    telemetry.total("llmstats.tokens", {"gen_ai.token.type": "output"}) <= produced
                )
            if has_stats:
                frontend.on_stats(None, processor, None)
        for request in list(get_client().active_requests):
            request.abort()

    usages = {
        span.attributes["gen_ai.usage.input_tokens"]: span.attributes["gen_ai.usage.output_tokens"]
        for span in telemetry.requests()
    }
    assert usages == {int(it): sum(count for _, count in got) for it, got in deliveries.items()}
    delivered = [it for it in deliveries.values() if it]
    assert telemetry.count(LATENCY) == sum(len(it) - 1 for it in delivered)
    assert telemetry.total(LATENCY) == pytest.approx(sum(it[-1][0] - it[0][0] for it in delivered))
