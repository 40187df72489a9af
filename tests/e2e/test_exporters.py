"""OTLP, Prometheus and stderr, and the application's own providers, with real processes."""

import json
import re
import signal
import ssl
import sys
from subprocess import PIPE

import pytest
import trustme
from opentelemetry.proto.metrics.v1.metrics_pb2 import AGGREGATION_TEMPORALITY_DELTA

from tests.utils import models, otlp
from tests.utils.application import APPLICATION
from tests.utils.processes import BIN, ROOT, find_free_port, require_program, wait_until
from tests.utils.prometheus import REQUESTS, Page, exporting_on, get, scrape

GAPS = "llmstats.inter_token_latency"
TAGS = {"OTEL_LLMSTATS_JOB_ARN": "arn:job", "OTEL_LLMSTATS_DEVICE_POOL": "h100"}
WORK = """
import sys, time
import otel_llmstats as llmstats
model = llmstats.Model("m")
with model.load():
    pass
def work(requests=1, delay=0):
    for _ in range(requests):
        with model.request(input_tokens=5) as request:
            time.sleep(delay)
            for _ in range(4):
                request.token()
"""


@pytest.mark.external
def test_a_receiver_written_by_others_reads_both_protocols(programs):
    http, grpc = find_free_port(), find_free_port()
    programs.start(
        require_program(str(ROOT / ".envs/receiver/bin/ddapm-test-agent")),
        *("--host", "127.0.0.1", "--port", find_free_port(), "--disable-llmobs-data-forwarding"),
        *("--otlp-http-port", http, "--otlp-grpc-port", grpc),
    )

    def received(signal_name):
        return json.loads(get(f"http://127.0.0.1:{http}/test/session/{signal_name}"))

    wait_until(lambda: received("traces") == [])
    for protocol, port in (("http/protobuf", http), ("grpc", grpc)):
        env = {
            **TAGS,
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            # As a template leaves them when it has nothing to fill in.
            **{f"OTEL_EXPORTER_OTLP_{name}": "" for name in ("TIMEOUT", "COMPRESSION", "HEADERS")},
        }
        assert programs.run_python(WORK + "work(3); assert llmstats.flush(60)", env=env).err == ""
        [traces] = received("traces")[-1]["resource_spans"]
        [metrics] = received("metrics")[-1]["resource_metrics"]
        for group in (traces, metrics):
            resource = {it["key"]: it["value"] for it in group["resource"]["attributes"]}
            assert resource["job_arn"] == {"string_value": "arn:job"}
            assert resource["device_pool"] == {"string_value": "h100"}
        names = [span["name"] for span in traces["scope_spans"][0]["spans"]]
        assert names == ["load m", *["prefill", "decode", "text_completion m"] * 3]
        counts = {
            metric["name"]: int(metric["histogram"]["data_points"][0]["count"])
            for scope in metrics["scope_metrics"]
            for metric in scope["metrics"]
            if "histogram" in metric
        }
        assert (counts[GAPS], counts["gen_ai.server.time_to_first_token"]) == (9, 3)
        get(f"http://127.0.0.1:{http}/test/session/clear")


def test_tls_headers_and_compression(programs):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(programs.directory / "ca.pem")
    with otlp.Collector(tls) as collector:
        env = {
            **collector.env,
            "OTEL_EXPORTER_OTLP_CERTIFICATE": programs.directory / "ca.pem",
            "OTEL_EXPORTER_OTLP_HEADERS": "api-key=k%3D1",
            "OTEL_EXPORTER_OTLP_COMPRESSION": "GZIP",
        }
        programs.run_python(WORK + "work(); llmstats.flush()", env=env)
    assert collector.count() == len(collector.spans("text_completion")) == 1
    sent = {
        (headers["api-key"], headers["Content-Encoding"]) for _, headers, _ in collector.received
    }
    assert sent == {("k=1", "gzip")}


def test_delta_temporality(programs, collector):
    env = {**collector.env, "OTEL_EXPORTER_OTLP_METRICS_TEMPORALITY_PREFERENCE": "Delta"}
    programs.run_python(WORK + "work(2); llmstats.flush(); llmstats.flush(); work(1)", env=env)
    first, second = (data for _, data in collector.exports(GAPS))
    assert first.aggregation_temporality == AGGREGATION_TEMPORALITY_DELTA
    assert [data.data_points[0].count for data in (first, second)] == [6, 3]
    assert first.data_points[0].time_unix_nano <= second.data_points[0].start_time_unix_nano
    tokens = [
        sum(p.as_int for p in data.data_points) for _, data in collector.exports("llmstats.tokens")
    ]
    assert tokens == [18, 9]


def test_sampled_traces_leave_metrics_exact_and_exemplars_point_at_real_spans(programs, collector):
    env = {**collector.env, "OTEL_TRACES_SAMPLER": "traceidratio", "OTEL_TRACES_SAMPLER_ARG": "0.2"}
    programs.run_python(WORK + "work(300)", env=env)
    spans = {(span.trace_id, span.span_id) for _, span in collector.spans("text_completion")}
    assert 10 < len(spans) < 150
    assert (collector.count(), collector.count(GAPS)) == (300, 900)
    for name in ("gen_ai.server.request.duration", "gen_ai.server.time_to_first_token"):
        [point] = collector.points(name)
        assert point.exemplars
        assert {(exemplar.trace_id, exemplar.span_id) for exemplar in point.exemplars} <= spans


def test_metrics_are_exported_periodically(programs, collector):
    env = {**collector.env, "OTEL_METRIC_EXPORT_INTERVAL": "200"}
    code = WORK + "work()\nwith model.request(): time.sleep(120)"
    programs.start(sys.executable, programs.write_script(code), env=env)
    wait_until(lambda: collector.count() == 1, 30)
    wait_until(lambda: sum(p.as_int for p in collector.points("llmstats.requests.active")) == 1, 30)


def test_a_disabled_sdk_does_nothing(programs, collector):
    env = {**collector.env, "OTEL_SDK_DISABLED": "true", "OTEL_LLMSTATS_EXPORT": "otlp,stderr"}
    assert programs.run_python(WORK + "work(); assert llmstats.flush()", env=env).err == ""
    assert collector.attempts == 0


def test_the_hosts_random_numbers_are_its_own(programs, collector):
    code = WORK + "import random; random.seed(1); work(3); llmstats.flush(); print(random.random())"
    for _ in range(2):
        assert programs.run_python(code, env=collector.env).out == "0.13436424411240122\n"
    assert len({span.trace_id for _, span in collector.spans("text_completion")}) == 6


def test_all_three_together(programs, collector):
    env = {**collector.env, **exporting_on(port := find_free_port())}
    code = WORK + "llmstats.configure(export=['stderr', 'otlp', 'prometheus']); work(2)\n"
    program = programs.start(
        sys.executable, programs.write_script(code + "time.sleep(120)"), env=env
    )
    wait_until(lambda: scrape(port).total() == 2 and len(program.get_lines("request")) == 2)
    program.terminate()
    program.wait_for_exit(-signal.SIGTERM)
    assert collector.count() == 2


@pytest.mark.external
def test_real_prometheus_answers_a_ttft_quantile_by_pool(programs, prometheus_server):
    delays, ports = {"fast": 0.02, "slow": 0.6}, [find_free_port(), find_free_port()]
    for (pool, delay), port in zip(delays.items(), ports, strict=True):
        code = (
            WORK
            + f"work(5, {delay})\n"
            + ("try:\n    with model.request(): 1 / 0\nexcept ZeroDivisionError: time.sleep(120)")
        )
        env = {**exporting_on(port), **TAGS, "OTEL_LLMSTATS_DEVICE_POOL": pool}
        programs.start(sys.executable, programs.write_script(code), env=env)
    prometheus_server.start(ports)
    failures = 'gen_ai_server_request_duration_seconds_count{error_type="ZeroDivisionError"}'
    wait_until(lambda: len(prometheus_server.query(failures)) == 2)
    rows = prometheus_server.query(
        "histogram_quantile(0.5, sum by (le, device_pool) "
        '(gen_ai_server_time_to_first_token_seconds_bucket{job_arn="arn:job"}))'
    )
    medians = {labels["device_pool"]: value for labels, value in rows}
    assert 0.02 / 1.5 <= medians["fast"] < 0.2
    assert 0.6 / 1.5 <= medians["slow"] < 1

    page = scrape(ports[0])
    assert all(s.labels["job_arn"] == "arn:job" and s.labels["device_pool"] for s in page.samples)
    [(_, ok_count)] = prometheus_server.query(f'{REQUESTS}{{error_type="",device_pool="fast"}}')
    assert page.total(llmstats_outcome="ok") == ok_count == 5
    with programs.write_script(page.text, "page.txt").open() as text:
        programs.run(require_program("promtool"), "check", "metrics", stdin=text)


def test_the_page_can_be_served_from_the_applications_own_route(programs):
    env = {**exporting_on(port := find_free_port()), "OTEL_LLMSTATS_PROMETHEUS_SERVER": "false"}
    code = (
        WORK + "work(2); llmstats.flush(); print(llmstats.prometheus_page()[0].decode(), '# end')"
    )
    program = programs.start(
        sys.executable, programs.write_script(code + "; time.sleep(120)"), env=env
    )
    assert Page(program.wait_for_output("# end").out).total() == 2
    with pytest.raises(OSError, match="refused"):
        scrape(port)


def test_among_many_running_requests_nothing_waits_for_a_flush(programs):
    code = f"""{WORK}
for _ in range(64):
    model.request(input_tokens=100).__enter__()
work(2)
sys.stdin.readline()
with llmstats.gpu_timer("late", callback=print):
    pass
time.sleep(120)
"""
    env = exporting_on(port := find_free_port())
    program = programs.start(sys.executable, programs.write_script(code), env=env, stdin=PIPE)
    wait_until(lambda: scrape(port).total() == 2)
    read = {"name": "llmstats_tokens_total", "gen_ai_token_type": "input"}
    wait_until(lambda: scrape(port).total(**read) == 64 * 100 + 2 * 5)
    program.stdin.close()
    program.wait_for_output("name='late'")


def test_stderr_has_a_line_at_once_and_a_table_at_exit(programs):
    code = WORK + "with llmstats.gpu_timer('attention'): work(3, 0.01)\ntime.sleep(120)"
    program = programs.start(sys.executable, programs.write_script(code), env=TAGS)
    wait_until(lambda: len(program.get_lines("request")) == 3)
    program.terminate()
    figure = r"[\d.,]+"
    time = rf"{figure} (µs|ms|s)"
    assert re.fullmatch(
        rf"llmstats request  m  5 → 4 tok  ttft {time}  prefill {figure} tok/s  "
        rf"decode {figure} tok/s \(worst gap {time}\)  total {time}",
        program.wait_for_exit(-signal.SIGTERM).get_lines("request")[0],
    )
    assert program.get_lines("summary") == ["llmstats summary  job_arn=arn:job  device_pool=h100"]
    for row in ("m +load +1", "first token +3", "token gap +9", "attention cpu +timer +1"):
        assert re.search(rf"{row}( +{time}){{3}}\n", program.err)
    assert program.out == ""


def test_control_characters_cannot_forge_a_line(programs):
    code = r"""
    import otel_llmstats as llmstats
    name = "m\nllmstats request  forged\r\x1b[2J\u2028[bold]"
    llmstats.configure(device_pool=name)
    with llmstats.gpu_timer(name):
        list(llmstats.Model(name).stream([1, 2]))
    """
    done = programs.run_python(code)
    assert len(done.get_lines("request")) == 1
    assert done.err.count(r"m\nllmstats request  forged\r\x1b[2J\u2028[bold]") == 4


def test_a_name_that_is_not_utf8_fails_no_export(programs, collector):
    code = r"import otel_llmstats as s; list(s.Model('caf\udce9').stream([1]))"
    programs.run_python(code, env={**collector.env, "OTEL_LLMSTATS_DEVICE_POOL": "p\udce9"})
    [(resource, span)] = collector.spans("text_completion")
    assert (span.name, resource["device_pool"]) == ("text_completion caf?", "p?")
    assert collector.count() == 1


def test_the_stderr_exporters_are_selectable_by_entry_point(programs):
    code = """
from opentelemetry.sdk._configuration import _OTelSDKConfigurator
_OTelSDKConfigurator().configure()
"""
    env = {"OTEL_TRACES_EXPORTER": "llmstats_stderr", "OTEL_METRICS_EXPORTER": "llmstats_stderr"}
    done = programs.run_python(code + WORK + "work(2)", env={**env, **TAGS})
    assert len(done.get_lines("request")) == 2
    assert done.get_lines("summary") == ["llmstats summary  job_arn=arn:job  device_pool=h100"]


@pytest.mark.parametrize(
    "code",
    [
        pytest.param(APPLICATION + WORK + "work(2)", id="set up first"),
        pytest.param(WORK + "llmstats.flush()" + APPLICATION + "work(2)", id="after the load"),
        pytest.param(
            APPLICATION + WORK + "work(2); tracing.shutdown(); metering.shutdown()", id="shut down"
        ),
    ],
)
def test_the_applications_providers_get_everything(programs, collector, code):
    done = programs.run_python(code, env={**TAGS, "COLLECTOR": collector.url})
    assert done.get_lines("request") == done.get_lines("summary") == []
    tags = {"job_arn": "arn:job", "device_pool": "h100"}
    assert len(collector.spans()) == 7
    assert all(tags.items() <= otlp.attributes(span).items() for _, span in collector.spans())
    counts = [collector.count(name, tags) for name in ("llmstats.model_load.duration", GAPS)]
    assert counts == [1, 6]
    exports = collector.exports("gen_ai.server.request.duration")
    assert any(data.data_points[0].exemplars for _, data in exports)


def test_each_signal_chooses_its_provider_apart(programs, collector):
    env = {"COLLECTOR": collector.url, "TRACES_ONLY": "1"}
    done = programs.run_python(APPLICATION + WORK + "work()", env=env)
    assert (len(collector.spans()), len(done.get_lines("summary"))) == (4, 1)


def test_named_exporters_are_exactly_those(programs, collector):
    env = {"COLLECTOR": collector.url, "OTEL_LLMSTATS_EXPORT": "stderr"}
    assert (
        len(programs.run_python(APPLICATION + WORK + "work()", env=env).get_lines("request")) == 1
    )
    assert (collector.spans(), collector.count()) == ([], 0)


@pytest.mark.engine
def test_the_example_service_has_our_spans_under_its_http_spans(programs, collector):
    # This stands for opentelemetry-distro, which would set up the SDK in every other test too.
    (info := programs.directory / "distro-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: distro\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[opentelemetry_configurator]\n"
        "sdk = opentelemetry.sdk._configuration:_OTelSDKConfigurator\n"
    )
    env = {
        **collector.env,
        "OTEL_TRACES_EXPORTER": "otlp_proto_http",
        "OTEL_METRICS_EXPORTER": "otlp_proto_http",
        "MODEL": models.save(programs.directory / "tiny"),
    }
    port = find_free_port()
    server = programs.start(
        *(BIN / "opentelemetry-instrument", BIN / "uvicorn", "service:app"),
        *("--app-dir", ROOT / "examples", "--port", port),
        env=env,
    )
    wait_until(lambda: get(f"http://127.0.0.1:{port}/docs"), 200)
    for route in ("generate", "stream"):
        get(f"http://127.0.0.1:{port}/{route}?prompt=hello&tokens=4")
    wait_until(lambda: len(collector.spans("chat")) == 2)
    server.terminate()
    server.wait_for_exit(-signal.SIGTERM)

    spans = {span.span_id: span for _, span in collector.spans()}

    def root(span):
        return root(spans[span.parent_span_id]) if span.parent_span_id else span.name

    for ours in ("tokenize", "chat", "prefill"):
        assert [root(span) for _, span in collector.spans(ours)] == ["GET /generate", "GET /stream"]
    assert collector.count() == 2
