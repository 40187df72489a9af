"""What an application's own providers receive, when, and in which context."""

import contextvars
import gc
import random
import signal
import threading
import time

import pytest
from opentelemetry import context
from opentelemetry.instrumentation.utils import suppress_instrumentation
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

import otel_llmstats as llmstats
from otel_llmstats.auto_instrumentation.instrumentor import LLMStatsInstrumentor
from otel_llmstats.integrations.scheduled import ScheduledRequest
from otel_llmstats.metrics.sdk_data import iterate_data_points
from otel_llmstats.records import Labels

DURATION = "gen_ai.server.request.duration"
USER = contextvars.ContextVar("user", default=None)


class Application(SpanProcessor):
    def __init__(self):
        self.ended, self.threads, self.contexts = [], [], []
        self.on_span_end = lambda span: None
        self.tracer_provider = TracerProvider(shutdown_on_exit=False)
        self.tracer_provider.add_span_processor(self)
        self.tracer = self.tracer_provider.get_tracer("application")
        self.reader = InMemoryMetricReader()
        self.meter_provider = MeterProvider([self.reader], shutdown_on_exit=False)

    def on_start(self, span, parent_context=None):
        self.contexts.append((context.get_value("tenant"), USER.get()))

    def on_end(self, span):
        self.ended.append(span)
        self.threads.append(threading.get_ident())
        self.on_span_end(span)

    def force_flush(self, timeout_millis=0):
        return True

    def get_points(self, name):
        return [
            it for found, it in iterate_data_points(self.reader.get_metrics_data()) if found == name
        ]

    def count(self, name=DURATION):
        return sum(point.count for point in self.get_points(name))

    def get_requests(self):
        return [span for span in self.ended if "llmstats.outcome" in span.attributes]


@pytest.fixture
def application():
    application, instrumentor = Application(), LLMStatsInstrumentor()
    instrumentor.instrument(
        tracer_provider=application.tracer_provider, meter_provider=application.meter_provider
    )
    yield application
    instrumentor.uninstrument()


def generate(token_count=3):
    return list(llmstats.Model("m").stream(range(token_count), input_tokens=2))


def test_they_have_each_request_when_its_call_returns(application):
    for count in range(1, 401):
        generate(1000)
        assert len(application.ended) == 3 * count
        assert count % 20 or application.count() == count
    assert application.count("llmstats.inter_token_latency") == 400 * 999
    assert set(application.threads) == {threading.get_ident()}


def test_our_spans_end_before_their_parent_and_exemplars_name_them(application):
    with application.tracer.start_as_current_span("handler"):
        generate()
    names = [span.name for span in application.ended]
    assert names == ["prefill", "decode", "text_completion m", "handler"]
    [exemplar] = application.get_points(DURATION)[0].exemplars
    assert exemplar.span_id == application.ended[2].context.span_id


def test_a_processor_sees_the_callers_context_wherever_the_request_ends(application):
    def start_stream():
        context.attach(context.set_value("tenant", "blue"))
        USER.set("ada")
        next(stream := llmstats.Model("m").stream(range(3)))
        return stream

    stream = contextvars.copy_context().run(start_stream)
    (thread := threading.Thread(target=list, args=(stream,))).start()
    thread.join()
    assert application.contexts == [("blue", "ada")] * 3
    assert context.get_value("tenant") is None


def test_counters_rise_while_a_request_runs(application):
    with llmstats.Model("m").request(input_tokens=5) as request:
        for _ in range(10):
            request.token()
        assert sorted(point.value for point in application.get_points("llmstats.tokens")) == [5, 9]
        assert sum(it.value for it in application.get_points("llmstats.requests.active")) == 1
    assert sorted(point.value for point in application.get_points("llmstats.tokens")) == [5, 10]


def test_suppression_silences_every_kind_of_measurement(application):
    model = llmstats.Model("m")
    with suppress_instrumentation(), model.load(), llmstats.gpu_timer("region"):
        assert generate() == [0, 1, 2]
    assert llmstats.flush()
    names = {name for name, _ in iterate_data_points(application.reader.get_metrics_data())}
    assert (application.ended, names) == ([], {"llmstats.dropped"})


def test_after_uninstrument_the_passed_providers_receive_nothing(application):
    generate()
    LLMStatsInstrumentor().uninstrument()
    generate()
    assert (len(application.get_requests()), application.count()) == (1, 1)
    LLMStatsInstrumentor().instrument(meter_provider=application.meter_provider)
    generate()
    assert (len(application.get_requests()), application.count()) == (1, 2)
    assert application.get_points("llmstats.requests.active")


def test_the_sdks_flush_and_shutdown_are_not_patched(application):
    generate()
    for provider_class in (TracerProvider, MeterProvider):
        for method in (provider_class.force_flush, provider_class.shutdown):
            assert "opentelemetry" in method.__code__.co_filename


def test_the_random_sequence_does_not_advance(application):
    state = random.getstate()
    for _ in range(50):
        generate(9)
    assert random.getstate() == state
    assert application.get_requests()


def test_a_request_that_ends_inside_the_sdk_is_deferred(application):
    inner = llmstats.Model("inner").request().__enter__()
    application.on_span_end = lambda _: inner.cancel()
    generate()
    assert llmstats.flush()
    threads = {it.name: id for it, id in zip(application.ended, application.threads, strict=True)}
    assert threads["text_completion m"] == threading.get_ident() != threads["text_completion inner"]
    assert application.count() == 2


def test_a_request_that_the_garbage_collector_ends_is_deferred(application):
    cycle = [llmstats.Model("m").stream(range(3))]
    next(cycle[0])
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert llmstats.flush()
    [span] = application.get_requests()
    assert span.attributes["llmstats.outcome"] == "cancelled"
    assert threading.get_ident() not in application.threads


@pytest.mark.timeout(60, method="thread")
@pytest.mark.parametrize("destination", ["application", "telemetry"])
def test_requests_in_a_signal_handler_never_deadlock_and_all_count(destination, request):
    destination, handled = request.getfixturevalue(destination), []

    def handle(*_):
        handled.append(generate(8))
        signal.setitimer(signal.ITIMER_REAL, 0.0007)

    previous = signal.signal(signal.SIGALRM, handle)
    request_count = 0
    try:
        handle()
        while len(handled) < 300:
            generate(8)
            request_count += 1
    finally:
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert llmstats.flush(30)
    expected = request_count + len(handled)
    assert destination.count(DURATION) == expected
    assert destination.count("llmstats.inter_token_latency") == 7 * expected


def test_one_scheduler_step_spends_a_bounded_time_on_the_providers(application):
    application.on_span_end = lambda _: time.sleep(0.0004)  # so that three use up the budget

    def end_step(request_count):
        requests = [ScheduledRequest(Labels("chat", "engine", "m")) for _ in range(request_count)]
        USER.set("ada")
        for request in requests:
            request.start(context.Context())
            request.add_sequence()
        USER.set(None)
        for request in requests:
            request.finish(0, "stop")

    gc.disable()
    try:
        end_step(256)
    finally:
        gc.enable()
    assert llmstats.flush()
    # The thread may lose the CPU for a millisecond now and then, which starts a new budget.
    assert 1 <= application.threads.count(threading.get_ident()) < 64
    assert (application.count(), set(application.contexts)) == (256, {(None, "ada")})
    time.sleep(0.002)
    end_step(1)
    assert application.threads[-1] == threading.get_ident()


def test_a_processor_that_raises_fails_no_request_and_loses_no_metric(application, internal_errors):
    application.on_span_end = lambda _: 1 / 0
    assert generate() == [0, 1, 2]
    assert application.count() == 1
    assert all(it.startswith("ZeroDivisionError") for it in internal_errors)  # newer SDKs catch it
    internal_errors.clear()
