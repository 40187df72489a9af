"""The files for programs that the tests do not run: Grafana, the Collector, Docker, Kubernetes."""

import configparser
import json
import re
import shutil
import subprocess
import sys

import pytest
import yaml

from otel_llmstats import catalogue
from tests.utils import dashboards, otlp, prometheus, workload
from tests.utils.dashboards import COLLECTOR, DASHBOARDS, PANELS, read_yaml
from tests.utils.processes import ROOT, find_free_port, require_program

ENVS = ROOT / ".envs"
CONFIGURATION = read_yaml("otel-collector.yaml")


def client(name):
    return shutil.which(name) or require_program(str(ENVS / "container-clients/bin" / name))


def test_the_committed_dashboards_are_what_the_catalogue_gives(programs, tmp_path):
    programs.run(sys.executable, "-m", "collector.generator", tmp_path, cwd=ROOT)
    built = {path.stem: json.loads(path.read_bytes()) for path in tmp_path.glob("*.json")}
    assert built == DASHBOARDS, "run: python -m collector.generator"
    assert sorted(built) == ["devices", "pools", "serving"]


@pytest.mark.parametrize("name", catalogue.METRICS)
def test_every_metric_has_a_panel(name):
    queries = [target["expr"] for panel in PANELS for target in panel["targets"]]
    assert any(name.replace(".", "_") in query for query in queries)


@pytest.mark.parametrize("panel", PANELS, ids=lambda panel: panel["title"])
def test_a_panel_has_units_a_legend_and_one_line_of_description(panel):
    assert re.fullmatch(r".{10,99}\.", panel["description"])
    options, fields = panel["options"], panel["fieldConfig"]
    if panel["type"] == "table":
        # Grafana would name a lone column differently.
        assert len(fields["overrides"]) == len(panel["targets"]) > 1
    elif panel["type"] == "heatmap":
        assert options["legend"]["show"]
        assert options["yAxis"]["unit"]
    else:
        assert options["legend"]["showLegend"]
        assert fields["defaults"]["unit"]


TYPES = """
import type { Dashboard, Panel, RowPanel } from "@grafana/schema";
import type * as heatmap from "%(raw)s/heatmap/panelcfg/x/HeatmapPanelCfg_types.gen";
import type * as table from "%(raw)s/table/panelcfg/x/TablePanelCfg_types.gen";
import type * as timeseries from "%(raw)s/timeseries/panelcfg/x/TimeSeriesPanelCfg_types.gen";

// In JSON, a member of an enumeration is its string.
type Json<T> = unknown extends T ? T : T extends string ? `${T}`
  : T extends object ? { [K in keyof T]: Json<T[K]> } : T;
""" % {"raw": "@grafana/schema/dist/esm/raw/composable"}  # noqa: UP031


@pytest.mark.external
def test_the_dashboards_pass_grafanas_schema(programs):
    modules = ENVS / "grafana-schema/node_modules"
    compiler = require_program(str(modules / ".bin/tsc"))
    (programs.directory / "node_modules").symlink_to(modules)
    typed = [("Dashboard", board) for board in DASHBOARDS.values()]
    for panel in PANELS:
        typed.append((f"{panel['type']}.Options", panel["options"]))
        custom = panel["fieldConfig"]["defaults"].get("custom", {})
        typed.append((f"{panel['type']}.FieldConfig", custom))
    typed.append(("Dashboard", {"schemaVersion": 42, "mistake": 1}))  # to see that it can fail
    lines = [f"({json.dumps(value)}) satisfies Json<{kind}>;" for kind, value in typed]

    source = programs.write_script(TYPES + "\n".join(lines), "dashboards.ts")
    options = "--noEmit --strict --skipLibCheck --module esnext --moduleResolution bundler"
    said = programs.run(compiler, *options.split(), source, status=2).out
    assert said.count("error TS") == 1, said
    assert "mistake" in said


def composed(programs, password):
    command = client("docker-compose"), "-f", COLLECTOR / "compose.yaml", "config", "--format=json"
    resolved = programs.run(*command, env={"GRAFANA_ADMIN_PASSWORD": password})
    assert not resolved.err
    return json.loads(resolved.out)["services"]


def test_compose_pins_its_images_and_publishes_on_loopback_only(programs):
    services = composed(programs, "")
    assert sorted(services) == ["collector", "grafana", "jaeger", "prometheus"]
    for service in services.values():
        assert re.search(r":v?\d+\.\d+\.\d+$", service["image"])
        assert {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}
        for volume in service.get("volumes", ()):
            if volume["type"] == "bind":
                assert (ROOT / volume["source"]).exists()
                assert volume["read_only"]


@pytest.mark.parametrize("password", ["", "secret"])
def test_grafana_has_an_administrator_only_if_given_a_password(programs, password):
    settings = configparser.ConfigParser()
    settings.read(COLLECTOR / "grafana/grafana.ini")
    assert settings["auth.anonymous"]["org_role"] == "Viewer"
    assert settings["security"].getboolean("disable_initial_admin_creation")
    assert composed(programs, password)["grafana"]["environment"] == {
        "GF_SECURITY_ADMIN_PASSWORD": password,
        "GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION": "false" if password else "",
    }


def test_exemplars_lead_to_the_trace_store():
    metrics, traces = read_yaml("grafana/provisioning/datasources/llmstats.yaml")["datasources"]
    outside, inside = metrics["jsonData"]["exemplarTraceIdDestinations"]
    assert outside["name"] == inside["name"] == "trace_id"
    assert inside["datasourceUid"] == traces["uid"]
    assert any(target["exemplar"] for target in dashboards.panel("Time to first token")["targets"])


def test_the_collector_has_what_its_pipelines_name_and_is_given_its_variables(programs):
    for pipeline in CONFIGURATION["service"]["pipelines"].values():
        assert pipeline["processors"][0] == "memory_limiter"
        assert pipeline["processors"][-1] == "batch"
        for kind, names in pipeline.items():
            assert set(names) <= CONFIGURATION[kind].keys()
    variables = set(re.findall(r"\${env:(\w+)", json.dumps(CONFIGURATION)))
    assert variables | {"GOMEMLIMIT"} == composed(programs, "")["collector"]["environment"].keys()


def _through_the_collector(resource, metric):
    """The names and labels that come of our transforms, then of Prometheus's OTLP translation."""
    groups = CONFIGURATION["processors"]["transform/prometheus_names"]["metric_statements"]
    assert all(it["conditions"] == [f'scope.name == "{catalogue.SCOPE}"'] for it in groups)
    copies, units = (group["statements"] for group in groups)
    copy = r'set\(datapoint\.(attributes\["(\S+)"]), resource\.\1\) where resource\.\1 != nil and datapoint\.\1 == nil'  # noqa: E501
    copied = [re.fullmatch(copy, statement)[2] for statement in copies]
    assert units == ['set(metric.unit, "") where metric.unit == "1"']

    words = re.split(r"[._]", metric.name)
    unit = {"s": "seconds", "By": "bytes", "W": "watts", "J": "joules"}.get(metric.unit)
    assert unit or re.fullmatch(r"1|{\w+}", metric.unit)
    words += [unit] * bool(unit and unit not in words) + ["total"] * metric.sum.is_monotonic
    kind = metric.WhichOneof("data")
    for point in getattr(metric, kind).data_points:
        attributes = {key: resource[key] for key in copied} | otlp.attributes(point)
        labels = {
            key.replace(".", "_"): value if isinstance(value, str) else json.dumps(value)
            for key, value in attributes.items()
        }
        for part in ("_count", "_sum") if kind == "histogram" else ("",):
            yield "_".join(words) + part, frozenset(labels.items())


def test_series_are_named_and_labelled_alike_by_scrape_and_by_otlp(programs, collector):
    port = find_free_port()
    env = {
        **prometheus.exporting_on(port),
        **collector.env,
        "OTEL_LLMSTATS_EXPORT": "prometheus,otlp",
        "OTEL_RESOURCE_ATTRIBUTES": ",".join(f"{name}=some-{name}" for name in catalogue.IDENTITY),
    }
    programs.start(
        sys.executable, workload.__file__, 1, env=env, stdin=subprocess.PIPE
    ).wait_for_output("ready")

    scraped = {
        (sample.name, frozenset(pair for pair in sample.labels.items() if pair[1]))
        for sample in prometheus.scrape(port).samples
        if sample.name != "target_info" and "le" not in sample.labels
    }
    [*_, message] = collector.parse_messages("/v1/metrics", otlp.ExportMetricsServiceRequest)
    [group] = message.resource_metrics
    metrics = [metric for scope in group.scope_metrics for metric in scope.metrics]
    assert {metric.name for metric in metrics} == catalogue.METRICS.keys()
    resource = otlp.attributes(group.resource)
    assert {it for metric in metrics for it in _through_the_collector(resource, metric)} == scraped


@pytest.mark.external
def test_the_manifests_pass_kubernetes_schema_and_fit_together(programs):
    built = programs.run(client("kubectl"), "kustomize", COLLECTOR).out
    validator = require_program(str(ENVS / "kubernetes-schema/bin/kubernetes-validate"))
    files = programs.write_script(built, "gateway.yaml"), COLLECTOR / "kubernetes/workload.yaml"
    assert programs.run(validator, "--strict", *files).out.count("passed") == 6

    gateway = {it["kind"]: it for it in yaml.safe_load_all(built)}
    [container] = gateway["Deployment"]["spec"]["template"]["spec"]["containers"]
    assert container["image"] == read_yaml("compose.yaml")["services"]["collector"]["image"]
    service = gateway["Service"]
    address = "{name}.{namespace}".format(**service["metadata"])
    port = service["spec"]["ports"][0]["port"]
    assert _workload_environment()["OTEL_EXPORTER_OTLP_ENDPOINT"] == f"http://{address}:{port}"


def _workload_environment():
    """As the kubelet would fill it in for the job's second pod."""
    job = read_yaml("kubernetes/workload.yaml")
    pod = job["spec"]["template"]
    fields = {
        "metadata.name": "generate-1-abcde",
        "metadata.labels['batch.kubernetes.io/job-name']": job["metadata"]["name"],
        "metadata.annotations['batch.kubernetes.io/job-completion-index']": "1",
        **{
            f"metadata.{kind}['{key}']": value
            for kind, pairs in pod["metadata"].items()
            for key, value in pairs.items()
        },
    }
    env = {}
    for it in pod["spec"]["containers"][0]["env"]:
        value = it.get("value") or fields[it["valueFrom"]["fieldRef"]["fieldPath"]]
        env[it["name"]] = re.sub(r"\$\((\w+)\)", lambda match: env[match[1]], value)
    return env


def test_the_workloads_variables_give_its_telemetry_a_job_a_pool_and_a_rank(programs, collector):
    env = _workload_environment() | collector.env
    programs.run(sys.executable, workload.__file__, 1, env=env)
    [*_, (resource, _)] = collector.exports(catalogue.REQUEST_DURATION.name)
    tags = {key: resource.get(key) for key in ("job_arn", "job_id", "device_pool", "rank")}
    assert tags == {
        "job_arn": None,
        "job_id": "generate",
        "device_pool": "h100-private",
        "rank": "1",
    }
