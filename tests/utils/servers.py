"""Calling an OpenAI-style server that was started under `otel-llmstats run`."""

import http.client
import json

import requests

from tests.utils.otlp import attributes
from tests.utils.processes import wait_until


class Client:
    def __init__(self, program, port, collector, model):
        self.url, self._collector, self._model = f"http://127.0.0.1:{port}", collector, model
        self._port, self._calls = port, 0
        wait_until(lambda: program.poll() is not None or requests.get(f"{self.url}/health").ok, 240)
        assert program.poll() is None, program.out + program.err

    def send(self, path, **body):
        """Makes a call in a trace of its own. Returns the connection and the trace's id."""
        self._calls += 1
        headers = {
            "traceparent": f"00-{self._calls:032x}-{1:016x}-01",
            "content-type": "application/json",
        }
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=120)
        connection.request(
            "POST", f"/v1/{path}", json.dumps({"model": self._model, **body}), headers
        )
        return connection, self._calls

    def spans(self, trace_id):
        """Waits for the trace's request. Returns its attributes, and the other spans by name."""

        def ended():
            spans = [span for _, span in self._collector.spans()]
            spans = [span for span in spans if int.from_bytes(span.trace_id, "big") == trace_id]
            found = [span for span in spans if "llmstats.outcome" in attributes(span)]
            return found and (found, {span.name: span for span in spans if span not in found})

        [request], others = wait_until(ended)
        return attributes(request), others

    def check_usage(self, path, stream, **body):
        """Makes a call, and holds our counts to those that the server returns."""
        options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
        connection, trace_id = self.send(path, **body, **options)
        response = connection.getresponse()
        text = response.read().decode()
        connection.close()
        assert response.status == 200, text
        last = [line for line in text.splitlines() if '"prompt_tokens"' in line][-1]
        theirs = json.loads(last.removeprefix("data: "))["usage"]
        ours, phases = self.spans(trace_id)
        assert ours["gen_ai.usage.input_tokens"] == theirs["prompt_tokens"]
        assert ours["gen_ai.usage.output_tokens"] == theirs["completion_tokens"]
        assert ours["gen_ai.operation.name"] == ("chat" if "chat" in path else "text_completion")
        assert ours["llmstats.outcome"] == "ok"
        assert set(phases) == {"queue", "prefill", "decode"}

    def check_usage_of_each_route(self):
        for stream in (False, True):
            self.check_usage("completions", stream, prompt="abc def", max_tokens=7)
            messages = [{"role": "user", "content": "abc"}]
            self.check_usage("chat/completions", stream, messages=messages, max_tokens=40)
