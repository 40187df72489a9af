"""Every panel's and rule's query, run by a real Prometheus that scrapes real processes."""

import json
import subprocess
import sys
import time
import urllib.parse

import pytest

from tests.utils import dashboards, expected, processes, prometheus, workload
from tests.utils.expected import REQUESTS, UNFAILED, Member, counted, mean, per_second
from tests.utils.processes import find_free_port, wait_until

# In order of slowness. The second pool's two ranks share a card.
FAST = [Member("fast", "arn:old", "0", slowness=1, rounds=12)]
SLOW = [Member("slow", "arn:new", "0", 4, rounds=5), Member("slow", "arn:new", "1", 6, rounds=3)]
MEMBERS = FAST + SLOW

pytestmark = [pytest.mark.timeout(900), pytest.mark.external]


class Stack:
    def __init__(self, programs):
        processes.require_program("prometheus")
        ports = {member: find_free_port() for member in MEMBERS}
        self.members = [self._start(programs, it, ports[it]) for it in MEMBERS]
        for member in self.members:
            member.wait_for_output("ready")

        rules = dashboards.read_yaml("prometheus/rules.yaml")
        for group in rules["groups"]:
            group.pop("interval", None)  # every second, then
        self._began = time.time()
        self.server = prometheus.Server(programs)
        self.server.start(
            ports.values(), rule_files=[str(programs.write_script(json.dumps(rules), "rules.json"))]
        )
        self._wait_for_first_round()
        self.first_seen_ms = expected.Between(self._began * 1000, (time.time() + 1) * 1000)

        for program, member in zip(self.members, MEMBERS, strict=True):
            program.stdin.write(b"%d\n" % member.rounds)
            program.stdin.flush()
        self.moment = wait_until(self._settled, 400)

    def ask(self, path, **parameters):
        url = f"{self.server.url}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        return json.loads(prometheus.get(url))["data"]

    def query(self, expression, moment=None):
        rows = self.ask("query", query=expression, time=moment or self.moment)["result"]
        return [(row["metric"], float(row["value"][1])) for row in rows]

    def shown(self, panel, **chosen):
        cells = [
            (dashboards.caption(panel, target, labels), value)
            for target in panel["targets"]
            for labels, value in self.query(dashboards.interpolate(target["expr"], **chosen))
        ]
        assert len(dict(cells)) == len(cells), "two lines have one legend"
        return dict(cells)

    @staticmethod
    def _start(programs, member, port):
        env = {
            **prometheus.exporting_on(port),
            "OTEL_SERVICE_NAME": "chat",
            "OTEL_LLMSTATS_DEVICE_POOL": member.pool,
            "OTEL_LLMSTATS_JOB_ARN": member.job,
            "RANK": member.rank,
        }
        command = sys.executable, workload.__file__, member.slowness
        return programs.start(*command, env=env, stdin=subprocess.PIPE)

    def _wait_for_first_round(self):
        whole = "llmstats_tbe_duration_seconds_count == 1"  # a round's last record
        wait_until(lambda: len(self.server.query(whole)) == len(MEMBERS), 120)

    def _settled(self):
        """A moment just past, with all the work in, enough samples, and the rules up to date."""
        time.sleep(0.5)
        moment = time.time() - 3
        rounds = sum(it.rounds + 1 for it in MEMBERS)
        records = {rule["record"] for rule in dashboards.RULES if "record" in rule}
        conditions = [
            "min(up) == 1",
            f"sum(llmstats_tbe_duration_seconds_count offset 3s) == {rounds}",
            f"min(count_over_time({prometheus.REQUESTS}[5m] offset 3s)) >= {expected.SAMPLES}",
            *(f"time() - timestamp({record}) < 3" for record in records),
        ]
        return all(self.query(condition, moment) for condition in conditions) and moment


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with processes.Programs(tmp_path_factory.mktemp("stack")) as programs:
        yield Stack(programs)


@pytest.mark.parametrize(
    ("chosen", "members"),
    [({}, MEMBERS), ({"pool": "slow"}, SLOW), ({"job_arn": "arn:old"}, FAST)],
    ids=["all", "one pool", "one job"],
)
@pytest.mark.parametrize("title", [panel["title"] for panel in dashboards.PANELS])
def test_a_panel_shows_the_true_figures(stack, title, chosen, members):
    figures = {
        **expected.serving(members),
        **expected.devices(members),
        **expected.pools(members, stack.first_seen_ms),
    }
    assert stack.shown(dashboards.panel(title), **chosen) == figures[title]


@pytest.mark.parametrize("variable", dashboards.VARIABLES)
def test_every_panel_obeys_a_variable(stack, variable):
    shown = {it["title"] for it in dashboards.PANELS if stack.shown(it, **{variable: "another"})}
    of_no_model = expected.devices(MEMBERS).keys() - {"Tokens per joule"}
    assert shown == ({*of_no_model, "Slowest rank, per timer"} if variable == "model" else set())


def test_the_variables_offer_what_is_running(stack):
    def offered(variable):
        selector, label = variable["query"].removeprefix("label_values(")[:-1].rsplit(", ", 1)
        return stack.ask(f"label/{label}/values", **{"match[]": selector})

    assert {name: offered(variable) for name, variable in dashboards.VARIABLES.items()} == {
        "service": ["chat"],
        "model": ["llama"],
        "pool": ["fast", "slow"],
        "job_arn": ["arn:new", "arn:old"],
        "job_id": [],
    }


def _rule_figures():
    served = {"fast": per_second(FAST, UNFAILED), "slow": per_second(SLOW, UNFAILED)}
    missed = {"slow ttft": 1, "slow tpot": 1}
    return {
        "llmstats:objective_requests:rate5m": served,
        "llmstats:objective_met:rate5m": {"fast": served["fast"], "slow": 0},
        "llmstats:objective_missed:rate5m": {
            **dict.fromkeys(("fast ttft", "fast tpot"), 0),
            **dict.fromkeys(missed, served["slow"]),
        },
        "LLMStatsLatencyBudgetFastBurn": pytest.approx(missed),
        "LLMStatsLatencyBudgetSlowBurn": pytest.approx(missed),
        "llmstats:requests:rate5m": {
            f"{members[0].pool} {outcome}": per_second(members, count)
            for members in (FAST, SLOW)
            for outcome, (_, count) in workload.ENDINGS.items()
        },
        "LLMStatsErrorRate": dict.fromkeys(served, pytest.approx(1 - UNFAILED / REQUESTS, 0.04)),
        "LLMStatsRecompileStorm": {"fast": counted(24), "slow": counted(10)},
        "llmstats:time_per_output_token_seconds:mean15m": {
            "fast": mean(FAST, workload.GAP_S),
            "slow": mean(SLOW, workload.GAP_S),
        },
        "LLMStatsPoolSlow": {"slow": mean(SLOW, 1)},
        "LLMStatsTelemetryDropped": {"fast": 13, "slow": 4 * 6 + 6 * 4},
        "LLMStatsServiceSilent": {},
        "LLMStatsNoTelemetry": {},
    }


def _named(rows):
    names = "device_pool", "objective", "llmstats_outcome"
    return {" ".join(filter(None, map(labels.get, names))): value for labels, value in rows}


@pytest.mark.parametrize("rule", dashboards.RULES, ids=lambda it: it.get("record") or it["alert"])
def test_a_rule_gives_the_true_figures(stack, rule):
    name = rule.get("record") or rule["alert"]
    assert _named(stack.query(rule["expr"])) == _rule_figures()[name]


def test_silence_is_noticed_and_a_finished_job_stays_in_its_table(stack):
    for member in stack.members:
        member.stdin.close()
        member.wait_for_exit()
    alerts = {rule.get("alert"): rule["expr"] for rule in dashboards.RULES}

    assert wait_until(lambda: stack.server.query(alerts["LLMStatsNoTelemetry"])) == [({}, 1)]
    assert _named(stack.server.query(alerts["LLMStatsServiceSilent"])) == {"fast": 1, "slow": 1}
    requests = dashboards.interpolate(dashboards.panel("Jobs")["targets"][1]["expr"])
    # A last scrape may have caught the three open requests, which are cancelled at exit.
    assert _named(stack.server.query(requests))["fast"] - 13 * REQUESTS in range(4)
