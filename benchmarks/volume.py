"""How many series and bytes a process sends, and what Prometheus needs to hold many processes.

These are counts, not timings, so the machine's load does not matter.
"""

import gzip
import http.server
import json
import os
import shutil
import socket
import subprocess
import tempfile
import threading
import time
import urllib.parse
import urllib.request
from pathlib import Path

from harness import report

import otel_llmstats

REQUESTS = 200
PROCESSES = 200

received = {"/v1/metrics": [], "/v1/traces": []}


class Handler(http.server.BaseHTTPRequestHandler):
    """Keeps what is exported, and serves one page to stand for many processes."""

    page = b""

    def do_POST(self):
        received[self.path].append(self.rfile.read(int(self.headers["Content-Length"])))
        self._answer(b"")

    def do_GET(self):
        self._answer(self.page)

    def _answer(self, body):
        self.send_response(200)
        self.send_header("Content-Type", "text/plain; version=0.0.4")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


def serve(model, requests=REQUESTS):
    with model.load():
        pass
    for number in range(requests):
        with model.request(input_tokens=10 + 7 * number) as request:
            with request.phase("tokenize"):
                pass
            for _ in range(2 + number % 64):
                request.token()


def fail(model):
    try:
        with model.request(input_tokens=10):
            raise RuntimeError
    except RuntimeError:
        pass


def sizes(body):
    return f"{len(body) / 1e3:.1f} kB ({len(gzip.compress(body)) / 1e3:.1f} gzipped)"


def show(what):
    otel_llmstats.flush()
    page, _ = otel_llmstats.prometheus_page()
    series = sum(not line.startswith(b"#") for line in page.splitlines())
    report(what, f"{series} series; page {sizes(page)}; OTLP {sizes(received['/v1/metrics'][-1])}")
    return page


def held(port, processes):
    """Prometheus's series and resident bytes once it has scraped that many processes twice."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"

    def query(expression):
        url = f"http://{address}/api/v1/query?query={urllib.parse.quote(expression)}"
        with urllib.request.urlopen(url) as response:
            return sum(float(row["value"][1]) for row in json.load(response)["data"]["result"])

    copies = [
        {"targets": [f"127.0.0.1:{port}"], "labels": {"instance": f"process-{number}"}}
        for number in range(processes)
    ]
    jobs = [
        {"job_name": "llmstats", "static_configs": copies},
        {"job_name": "self", "static_configs": [{"targets": [address]}]},
    ]
    with tempfile.TemporaryDirectory() as directory:
        configuration = {"global": {"scrape_interval": "10s"}, "scrape_configs": jobs}
        Path(directory, "prometheus.yml").write_text(json.dumps(configuration))
        command = [
            "prometheus",
            f"--config.file={directory}/prometheus.yml",
            f"--storage.tsdb.path={directory}/data",
            f"--web.listen-address={address}",
            "--log.level=error",
        ]
        with subprocess.Popen(command) as server:
            try:
                time.sleep(40)
                up = query('up{job="llmstats"}')
                assert up == processes, f"{up} of {processes} were scraped"
                return query("prometheus_tsdb_head_series"), query("process_resident_memory_bytes")
            finally:
                server.terminate()


def main():
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    os.environ |= {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "OTEL_LLMSTATS_PROMETHEUS_SERVER": "false",
        "OTEL_SERVICE_NAME": "chat",
    }
    otel_llmstats.configure(
        export="otlp,prometheus",
        job_arn="arn:aws:sagemaker:us-east-1:123456789012:training-job/nightly-0042",
        device_pool="h100-private",
        device_name="NVIDIA H100 80GB HBM3",
    )
    model = otel_llmstats.Model("meta-llama/Llama-3.1-8B-Instruct")
    show("no model yet")
    serve(model)
    Handler.page = show("one model")
    spans = b"".join(received["/v1/traces"])
    per_request = (
        f"{len(spans) / REQUESTS:.0f} B ({len(gzip.compress(spans)) / REQUESTS:.0f} gzipped)"
    )
    report("a request's four spans", per_request)
    fail(model)
    show("and one type of error")
    with otel_llmstats.gpu_timer("attention"):
        pass
    show("and one timer")
    serve(otel_llmstats.Model("meta-llama/Llama-3.2-1B-Instruct"))
    show("and a second model")
    otel_llmstats.configure(export="none")

    if shutil.which("prometheus"):
        (few, least), (many, most) = (held(server.server_port, count) for count in (1, PROCESSES))
        figure = (
            f"{many:.0f} series, {most / 1e6:.0f} MB; {(most - least) / (many - few):.0f} B each"
        )
        report(f"Prometheus, with {PROCESSES} processes of one model", figure)


if __name__ == "__main__":
    main()
