"""Settings, the job and pool that are detected, and `doctor`."""

import json
import os

import pytest
from opentelemetry.sdk.resources import Resource

import otel_llmstats
from otel_llmstats import config
from otel_llmstats.resources import identity
from tests.utils.processes import LLMSTATS, find_free_port
from tests.utils.prometheus import exporting_on

ENDPOINT = "OTEL_EXPORTER_OTLP_ENDPOINT"


@pytest.fixture
def env(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(identity, "NVIDIA_GPUS", tmp_path / "gpus")
    monkeypatch.setattr(identity, "SAGEMAKER_PROCESSING_FILE", tmp_path / "job.json")
    return os.environ


@pytest.mark.parametrize(
    ("variables", "traces", "metrics"),
    [
        ({}, "stderr", "stderr"),
        ({"OTEL_LLMSTATS_EXPORT": "", ENDPOINT: " "}, "stderr", "stderr"),
        ({"OTEL_LLMSTATS_EXPORT": " OTLP , Prometheus,otlp,"}, "otlp", "otlp prometheus"),
        ({"OTEL_LLMSTATS_EXPORT": "prometheus", ENDPOINT: "http://c"}, "", "prometheus"),
        ({ENDPOINT: "http://c"}, "otlp", "otlp"),
        ({"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "http://c"}, "otlp", "stderr"),
        ({ENDPOINT: "http://c", "OTEL_TRACES_EXPORTER": "None"}, "", "otlp"),
        ({"OTEL_METRICS_EXPORTER": "prometheus,llmstats_stderr"}, "stderr", "prometheus stderr"),
        ({"OTEL_TRACES_EXPORTER": "console"}, "console", "stderr"),
        ({"OTEL_SDK_DISABLED": " TRUE", "OTEL_LLMSTATS_EXPORT": "otlp"}, "", ""),
    ],
)
def test_where_each_signal_goes(env, variables, traces, metrics):
    env.update(variables)
    routes = config.read_settings().checked().routes
    assert [" ".join(route.exporters) for route in routes.values()] == [traces, metrics]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, ("http/protobuf", "http://localhost:4318/v1/traces")),
        ({ENDPOINT: " HTTP://c:4318/ "}, ("http/protobuf", "http://c:4318/v1/traces")),
        ({ENDPOINT: "http://c:4317"}, ("grpc", "http://c:4317")),
        ({ENDPOINT: "c:4317"}, ("grpc", "c:4317")),
        ({"OTEL_EXPORTER_OTLP_PROTOCOL": "gRPC "}, ("grpc", "http://localhost:4317")),
        (
            {ENDPOINT: "http://c:4317", "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf"},
            ("http/protobuf", "http://c:4317/v1/traces"),
        ),
        ({"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "https://c/x"}, ("http/protobuf", "https://c/x")),
    ],
)
def test_the_collectors_protocol_and_address(env, variables, expected):
    env.update(variables)
    assert config.read_settings("otlp").checked().collectors["traces"][:2] == expected


@pytest.mark.parametrize(
    ("export", "variables", "message"),
    [
        ("stderr,zipkin", {}, "unknown exporter 'zipkin' in export: choose from"),
        (None, {"OTEL_TRACES_EXPORTER": "nope"}, "'nope' in OTEL_TRACES_EXPORTER"),
        (["prometheus"], {"OTEL_EXPORTER_PROMETHEUS_PORT": "70000"}, "'70000': use a port"),
        ("otlp", {"OTEL_EXPORTER_OTLP_PROTOCOL": "http/json"}, "use grpc or http/protobuf"),
        (None, {ENDPOINT: "localhost:4318"}, "write it like http://localhost:4318"),
        (None, {ENDPOINT: "http://c:port"}, "is not a URL"),
        ("otlp", {"OTEL_METRIC_EXPORT_INTERVAL": "10s"}, "milliseconds"),
        (None, {"OTEL_LLMSTATS_HANDLE_SIGTERM": "never"}, "use true or false"),
    ],
)
def test_configure_refuses_a_wrong_setting_and_changes_nothing(
    telemetry, env, export, variables, message
):
    env.update(variables)
    with pytest.raises(otel_llmstats.SettingsError, match=message):
        otel_llmstats.configure(export=export)
    list(otel_llmstats.Model("m").stream([1]))
    assert len(telemetry.requests()) == 1


def test_in_a_started_program_a_wrong_setting_is_one_warning(programs):
    code = "import otel_llmstats as s\nfor _ in 'ab': list(s.Model('m').stream([1]))"
    done = programs.run_python(code, env=exporting_on("nine"))
    [warning] = done.get_lines("warning")
    assert "OTEL_EXPORTER_PROMETHEUS_PORT is 'nine'" in warning
    assert len(done.get_lines("summary")) == 1  # the metrics go to stderr instead


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, {}),
        (
            {
                "DEVICEFARM_RUN_ARN": "arn:run",
                "DEVICEFARM_JOB_NUMBER": "3",
                "DEVICEFARM_DEVICE_NAME": "S22",
            },
            {"job_id": "arn:run/3", "device_name": "S22"},
        ),
        ({"TRAINING_JOB_ARN": "arn:t"}, {"job_arn": "arn:t"}),
        ({"TRANSFORM_JOB_ARN": "arn:x"}, {"job_arn": "arn:x"}),
        (
            {"CODEBUILD_BUILD_ARN": "arn:c", "CODEBUILD_BUILD_ID": "p:1"},
            {"job_arn": "arn:c", "job_id": "p:1"},
        ),
        (
            {"AWS_BATCH_JOB_ID": "j", "AWS_BATCH_CE_NAME": "ce"},
            {"job_id": "j", "device_pool": "ce"},
        ),
        (
            {"SLURM_JOB_ID": "9", "SLURM_JOB_PARTITION": "gpu", "SLURM_PROCID": "1", "RANK": "5"},
            {"job_id": "9", "device_pool": "gpu", "rank": "5"},
        ),
        ({"GITHUB_RUN_ID": "1", "GITHUB_RUN_ATTEMPT": "2", "GITHUB_JOB": "b"}, {"job_id": "1/2/b"}),
        ({"RAY_JOB_ID": "r", "RAY_NODE_TYPE_NAME": "a10"}, {"job_id": "r", "device_pool": "a10"}),
        ({"ECS_CONTAINER_METADATA_FILE": "/missing", "OTEL_LLMSTATS_JOB_ARN": " "}, {}),
    ],
)
def test_platforms(env, variables, expected):
    env.update(variables)
    assert config.read_settings().tags == expected


def test_platforms_that_use_files(env, tmp_path):
    env["ECS_CONTAINER_METADATA_FILE"] = str(task := tmp_path / "task.json")
    task.write_text(json.dumps({"TaskARN": "arn:task", "Cluster": "gpus"}))
    (card := tmp_path / "gpus/0000:01:00.0").mkdir(parents=True)
    (card / "information").write_text("Model: \t\t NVIDIA H100\nIRQ: 1\n")
    expected = {"job_arn": "arn:task", "device_pool": "gpus", "device_name": "NVIDIA H100"}
    assert config.read_settings().tags == expected
    task.write_text("{half a file")
    (tmp_path / "job.json").write_text('{"ProcessingJobArn": "arn:p"}')
    env["CUDA_VISIBLE_DEVICES"] = ""
    assert config.read_settings().tags == {"job_arn": "arn:p"}


def test_an_argument_beats_a_variable_beats_the_resource_beats_the_platform(env):
    sources = {
        "SLURM_JOB_PARTITION": ("platform", "platform"),
        "OTEL_RESOURCE_ATTRIBUTES": ("a=b, device_pool=re%20source", "re source"),
        "OTEL_LLMSTATS_DEVICE_POOL": (" ours ", "ours"),
    }
    for variable, (value, expected) in sources.items():
        env[variable] = value
        assert config.read_settings().tags == {"device_pool": expected}
    assert config.read_settings(device_pool="given").tags == {"device_pool": "given"}


def test_the_detector_is_selectable_in_any_sdk_resource(monkeypatch):
    monkeypatch.setenv("OTEL_EXPERIMENTAL_RESOURCE_DETECTORS", "llmstats")
    monkeypatch.setenv("TRAINING_JOB_ARN", "arn:t")
    assert Resource.create().attributes["job_arn"] == "arn:t"


def test_doctor_says_what_would_happen_and_why(programs, collector):
    report = programs.run(
        LLMSTATS, "doctor", env={**collector.env, "TRAINING_JOB_ARN": "arn:t"}
    ).out
    assert "would be instrumented" in next(
        line for line in report.splitlines() if "transformers" in line
    )
    assert f"traces: otlp at {collector.url[7:]} over http/protobuf ({ENDPOINT})" in report
    assert "job_arn: arn:t (TRAINING_JOB_ARN)" in report
    assert report.endswith("Problems\n  none\n")


def test_doctor_says_what_is_wrong(programs, collector):
    env = {
        **exporting_on(collector.url.rpartition(":")[2]),
        ENDPOINT: f"http://127.0.0.1:{find_free_port()}",
    }
    done = programs.run(LLMSTATS, "doctor", "--export", "otlp,prometheus,statsd", env=env, status=1)
    unknown, unanswered, taken = done.out.partition("Problems\n")[2].splitlines()
    assert "'statsd'" in unknown
    assert "no collector answers" in unanswered
    assert "cannot listen" in taken
