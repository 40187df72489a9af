"""The committed dashboards and rules, and their queries as Grafana would send them."""

import json
import re

import yaml

from tests.utils.processes import ROOT

COLLECTOR = ROOT / "collector"
RATE_INTERVAL_S = 300

DASHBOARDS = {
    path.stem: json.loads(path.read_text(encoding="utf-8"))
    for path in sorted((COLLECTOR / "grafana" / "dashboards").glob("*.json"))
}
PANELS = [
    panel for board in DASHBOARDS.values() for panel in board["panels"] if panel["type"] != "row"
]
VARIABLES = {
    variable["name"]: variable
    for variable in DASHBOARDS["serving"]["templating"]["list"]
    if variable["type"] == "query"
}


def read_yaml(name):
    return yaml.safe_load((COLLECTOR / name).read_text(encoding="utf-8"))


RULES = [rule for group in read_yaml("prometheus/rules.yaml")["groups"] for rule in group["rules"]]


def panel(title):
    [found] = [panel for panel in PANELS if panel["title"] == title]
    return found


def interpolate(expression, **chosen):
    values = {
        "__rate_interval": f"{RATE_INTERVAL_S}s",
        "__rate_interval_ms": f"{RATE_INTERVAL_S * 1000}",
        "__interval": "1s",
        "__range": "600s",
        **{name: variable["allValue"] for name, variable in VARIABLES.items()},
        **chosen,
    }
    return re.sub(r"\$([a-z_]+)", lambda match: values[match[1]], expression)


def caption(panel, target, labels):
    """A line's legend; for a table's cell, the column's heading and then the row's names."""
    if panel["type"] == "table":
        headings = panel["transformations"][-1]["options"]["renameByName"]
        assert labels.keys() <= headings.keys()
        names = [labels[label] for label in headings if label in labels]
        return " ".join([headings[f"Value #{target['refId']}"] + ":", *names])
    legend = re.sub(r"{{(\w+)}}", lambda match: labels.get(match[1], ""), target["legendFormat"])
    return " ".join(legend.split())
