"""The rules, and the panels in the cases that take minutes to arise, in promtool's made-up time."""

import json
import re

import pytest

from otel_llmstats import catalogue
from tests.utils import dashboards
from tests.utils.dashboards import COLLECTOR, RULES
from tests.utils.processes import require_program

pytestmark = pytest.mark.external


def test_prometheus_accepts_its_configuration(programs):
    checked = programs.run(
        require_program("promtool"), "check", "config", COLLECTOR / "prometheus/prometheus.yaml"
    )
    assert f"{len(RULES)} rules found" in checked.out


def test_the_rules_pass_their_own_tests(programs):
    programs.run(
        require_program("promtool"), "test", "rules", COLLECTOR / "prometheus/rules.test.yaml"
    )


def test_each_alert_is_tested_both_firing_and_quiet():
    cases = {
        (case["alertname"], "exp_alerts" in case)
        for test in dashboards.read_yaml("prometheus/rules.test.yaml")["tests"]
        for case in test.get("alert_rule_test", ())
    }
    alerts = [rule["alert"] for rule in RULES if "alert" in rule]
    assert cases == {(alert, fires) for alert in alerts for fires in (True, False)}


@pytest.mark.parametrize("metric", [catalogue.TIME_TO_FIRST_TOKEN, catalogue.TIME_PER_OUTPUT_TOKEN])
def test_a_threshold_picks_one_boundary_however_it_is_spelled(metric):
    selector = metric.name.replace(".", "_") + r'_seconds_bucket{le=~?(".*?")}'
    [pattern] = map(json.loads, re.findall(selector, "".join(rule["expr"] for rule in RULES)))
    scraped = [bound for bound in metric.buckets if re.fullmatch(pattern, str(bound))]
    pushed = [bound for bound in metric.buckets if re.fullmatch(pattern, f"{bound:g}")]
    assert len(scraped) == 1
    assert pushed == scraped


@pytest.fixture
def shows(programs):
    """Checks a panel's first query ten minutes into series whose samples are a minute apart."""

    def check(title, series, samples):
        expression = dashboards.interpolate(dashboards.panel(title)["targets"][0]["expr"])
        case = {
            "expr": f"round(1000 * ({expression})) / 1000",
            "eval_time": "10m",
            "exp_samples": [{"labels": labels, "value": it} for labels, it in samples.items()],
        }
        inputs = [{"series": name, "values": values} for name, values in series.items()]
        tests = [{"interval": "1m", "input_series": inputs, "promql_expr_test": [case]}]
        path = programs.write_script(json.dumps({"tests": tests}), "panel.json")
        programs.run(require_program("promtool"), "test", "rules", path)

    return check


def test_a_first_error_shows_but_a_newly_scraped_process_makes_no_spike(shows):
    requests = 'gen_ai_server_request_duration_seconds_count{instance="%s", llmstats_outcome="%s"}'
    shows(
        "Requests by outcome",
        {
            'llmstats_dropped_total{instance="known"}': "0+0x10",
            requests % ("known", "error"): "_x9 3 3",
            'llmstats_dropped_total{instance="new"}': "_x9 0 0",
            requests % ("new", "ok"): "_x9 9000 9000",
        },
        {'{llmstats_outcome="error"}': 3 / 300, '{llmstats_outcome="ok"}': 0},
    )


def test_memory_is_not_counted_twice_after_a_restart(shows):
    memory = 'llmstats_gpu_memory_usage_bytes{instance="%s"}'
    shows("Memory", {memory % "ended": "8+0x7", memory % "next": "_x8 8 8 8"}, {"{}": 8})


def test_a_heatmap_joins_scraped_and_pushed_boundaries(shows):
    bucket = 'gen_ai_server_time_to_first_token_seconds_bucket{instance="%s", le="%s"}'
    shows(
        "Time to first token, spread",
        {bucket % ("scraped", "10.0"): "0+60x10", bucket % ("pushed", "10"): "0+120x10"},
        {'{le="10"}': 3},
    )


def test_tokens_made_without_an_energy_reading_are_not_free(shows):
    tokens = 'llmstats_tokens_total{instance="%s", gen_ai_token_type="output"}'
    shows(
        "Tokens per joule",
        {
            tokens % "metered": "0+100x10",
            tokens % "unmetered": "0+900x10",
            'llmstats_gpu_energy_joules_total{instance="metered"}': "9000000+400x10",
        },
        {"{}": 0.25},
    )


def test_a_load_shows_though_its_process_sent_one_sample_and_ended(shows):
    load = "llmstats_model_load_duration_seconds"
    shows("Model loads", {f"{load}_sum": "_ 42", f"{load}_count": "_ 1"}, {"{}": 42})
