"""Scraping our page, and a real Prometheus that scrapes it too."""

import json
import urllib.parse
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from tests.utils.processes import find_free_port, require_program, wait_until

REQUESTS = "gen_ai_server_request_duration_seconds_count"


def get(url):
    with urllib.request.urlopen(url, timeout=60) as response:
        return response.read().decode()


def exporting_on(port):
    return {
        "OTEL_LLMSTATS_EXPORT": "prometheus",
        "OTEL_EXPORTER_PROMETHEUS_HOST": "127.0.0.1",
        "OTEL_EXPORTER_PROMETHEUS_PORT": port,
    }


class Page:
    def __init__(self, text):
        self.text = text
        self.samples = [
            s for family in text_string_to_metric_families(text) for s in family.samples
        ]

    def total(self, name=REQUESTS, **labels):
        return sum(
            sample.value
            for sample in self.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )


def scrape(port):
    return Page(get(f"http://127.0.0.1:{port}/metrics"))


class Server:
    def __init__(self, programs):
        self._programs = programs
        self.url = f"http://127.0.0.1:{find_free_port()}"

    def start(self, ports, **configuration):
        targets = [{"targets": [f"127.0.0.1:{port}" for port in ports]}]
        configuration |= {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "scrape_configs": [{"job_name": "llmstats", "static_configs": targets}],
        }
        path = self._programs.write_script(json.dumps(configuration), "prometheus.yml")
        self._programs.start(
            require_program("prometheus"),
            f"--config.file={path}",
            f"--storage.tsdb.path={self._programs.directory / 'tsdb'}",
            f"--web.listen-address={self.url.removeprefix('http://')}",
        )
        wait_until(lambda: get(f"{self.url}/-/ready"))

    def query(self, expression):
        """Pairs of labels and value."""
        answer = get(f"{self.url}/api/v1/query?{urllib.parse.urlencode({'query': expression})}")
        return [
            (row["metric"], float(row["value"][1])) for row in json.loads(answer)["data"]["result"]
        ]
