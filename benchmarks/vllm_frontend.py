"""Our CPU time in vLLM's frontend against its own telemetry, at 256 concurrent requests.

To Prometheus we are compared with its Prometheus logger; over OTLP, with that logger plus its own
tracing. All get the same steps through vLLM's real output processor; only the core's outputs are
synthetic. They come at a GPU's pace, since a hot loop would hide cold caches. It runs in the
environment that `scripts/test --all` creates for vLLM.
"""

import functools
import gc
import itertools
import os
import random
import subprocess
import sys
import tempfile
import time
import types
from collections import Counter
from pathlib import Path

import harness

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.utils import vllm as engine_utils

CONCURRENT, STEPS = 256, int(os.environ.get("STEPS", 1000))
TARGETS = {64: 1, 256: 0.5, 1024: 0.5}  # by mean tokens a request
HOOKED = ("add_request", "process_outputs", "_update_stats_from_finished", "update_scheduler_stats")


class Accounts:
    """Charges this thread's CPU time to whoever's code is innermost."""

    def __init__(self):
        self.spent_ns, self._owner, self._since_ns = Counter(), None, 0

    def _switch(self, owner):
        now_ns = time.thread_time_ns()
        self.spent_ns[self._owner] += now_ns - self._since_ns
        before, self._owner, self._since_ns = self._owner, owner, now_ns
        return before

    def charged(self, owner, function):
        @functools.wraps(function)
        def call(*args, **kwargs):
            before = self._switch(owner)
            try:
                return function(*args, **kwargs)
            finally:
                self._switch(before)

        return call


class Traffic:
    """Keeps 256 requests going, whose lengths are spread around `length` tokens."""

    def __init__(self, engine, record, length):
        from vllm.v1.engine import EngineCoreOutputs
        from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

        self.engine, self.record, self.length = engine, record, length
        self.encoder, self.decoder = MsgpackEncoder(), MsgpackDecoder(EngineCoreOutputs)
        self.left, self.now_s, self.random = {}, 1.0, random.Random(0)
        for _ in range(3 * length):  # until requests end at an even rate
            self.step()

    def step(self):
        from vllm.v1.metrics.stats import IterationStats

        self.now_s += self.random.uniform(0.015, 0.025)
        sent = self.decoder.decode(self.encoder.encode(self._outputs(self._admit())))
        processor, iteration = self.engine.output_processor, IterationStats()
        for start in range(0, len(sent.outputs), 128):  # in slices, as AsyncLLM does it
            processor.process_outputs(sent.outputs[start : start + 128], sent.timestamp, iteration)
        processor.update_scheduler_stats(sent.scheduler_stats)
        self.record(sent.scheduler_stats, iteration)

    def at_real_pace(self, steps):
        offset_s = time.monotonic() - self.now_s
        for _ in range(steps):
            self.step()
            time.sleep(max(0, self.now_s + offset_s - time.monotonic()))

    def close(self):
        self.engine.output_processor.abort_requests(list(self.left), internal=True)

    def _admit(self):
        from vllm import SamplingParams

        admitted = set()
        while len(self.left) < CONCURRENT:
            prompt = {"type": "token", "prompt_token_ids": [1] * 8}
            params = SamplingParams(max_tokens=9, detokenize=False)
            admitted.add(name := self.engine.add_request("request", prompt, params))
            self.left[name] = self.random.randint(self.length // 2, self.length * 3 // 2)
        return admitted

    def _outputs(self, admitted):
        from vllm.v1 import engine as core
        from vllm.v1.metrics.stats import PrefillStats, SchedulerStats

        outputs, kinds = [], (core.EngineCoreEventType.QUEUED, core.EngineCoreEventType.SCHEDULED)
        for name in list(self.left):
            outputs.append(output := core.EngineCoreOutput(name, [1]))
            if name in admitted:
                output.events = [core.EngineCoreEvent(kind, self.now_s - 0.01) for kind in kinds]
                output.prefill_stats = PrefillStats(8, 8)
            self.left[name] -= 1
            if not self.left[name]:
                output.finish_reason = core.FinishReason.LENGTH
                del self.left[name]
        stats = SchedulerStats(num_running_reqs=len(self.left))
        return core.EngineCoreOutputs(outputs=outputs, scheduler_stats=stats, timestamp=self.now_s)


def main(directory):
    from opentelemetry import trace
    from vllm import LLM
    from vllm.tracing import init_tracer
    from vllm.v1.metrics.loggers import PrometheusStatLogger

    import otel_llmstats
    from tests.utils import models
    from tests.utils.processes import find_free_port

    engine = LLM(
        str(models.save(directory / "tiny")), disable_log_stats=False, **engine_utils.OPTIONS
    ).llm_engine
    engine.get_supported_tasks()
    engine.engine_core.shutdown()
    engine.engine_core = types.SimpleNamespace(add_request=id)

    accounts = Accounts()
    hooked = [(type(engine), "add_request"), *((type(engine.output_processor), n) for n in HOOKED)]
    record = accounts.charged("logger", PrometheusStatLogger(engine.vllm_config).record)

    def charge(*owners):
        for owner, (kind, name) in itertools.product(owners, hooked):
            setattr(kind, name, accounts.charged(owner, getattr(kind, name)))

    def per_token_ns(length):
        """The time of the logger, vLLM's tracing, our hooks, and all other threads."""
        gc.collect()
        traffic = Traffic(engine, record, length)
        otel_llmstats.flush(60)
        traffic.at_real_pace(100)  # so that the run inherits as much work as it leaves
        accounts.spent_ns.clear()
        others_ns = time.process_time_ns() - time.thread_time_ns()
        traffic.at_real_pace(STEPS)
        others_ns = time.process_time_ns() - time.thread_time_ns() - others_ns
        loop_ns = accounts.spent_ns["ours"] - accounts.spent_ns["empty"]
        traffic.close()
        totals_ns = accounts.spent_ns["logger"], accounts.spent_ns["tracing"], loop_ns, others_ns
        return [ns / STEPS / CONCURRENT for ns in totals_ns]

    gc.disable()  # a collection of vLLM's objects would be charged to whoever set it off
    # Layers, from the inside out. The empty one shows what the accounting itself costs a layer,
    # and the pads take its cache misses.
    charge("vllm", "pad", "empty")
    otel_llmstats.instrument()
    charge("ours", "pad")

    os.environ |= {
        "OTEL_EXPORTER_PROMETHEUS_HOST": "127.0.0.1",
        "OTEL_EXPORTER_PROMETHEUS_PORT": str(find_free_port()),
        "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf",  # for vLLM too
    }
    # Its exporter's thread cannot be told from ours, so its tracing is measured first, by itself.
    otel_llmstats.configure(export="none")
    init_tracer("vllm", f"{os.environ['OTEL_EXPORTER_OTLP_ENDPOINT']}/v1/traces")
    processor = engine.output_processor
    processor.do_tracing = accounts.charged("tracing", processor.do_tracing)
    processor.tracing_enabled, tracing_ns = True, {}
    for length in TARGETS:
        _, loop_ns, _, others_ns = per_token_ns(length)
        tracing_ns[length] = loop_ns + others_ns
    processor.tracing_enabled = False
    trace.get_tracer_provider().shutdown()

    for export in ("prometheus", "otlp"):
        otel_llmstats.configure(export=export)
        for length, target in TARGETS.items():
            their_ns, _, loop_ns, others_ns = per_token_ns(length)
            their_ns += tracing_ns[length] if export == "otlp" else 0
            ratio = (loop_ns + others_ns) / their_ns
            harness.report(
                f"{export}, {length} tokens a request",
                f"{loop_ns + others_ns:.0f} ns a token ({loop_ns:.0f} on the event loop) against "
                f"{their_ns:.0f}: {ratio:.2f}×",
                ratio <= target,
                f"at most {target}×",
            )


if __name__ == "__main__":
    if sys.argv[1:]:
        with harness.collector():
            main(Path(sys.argv[1]))
        harness.finish()
    with tempfile.TemporaryDirectory() as name:
        env = {
            **os.environ,
            **engine_utils.environment(Path(name)),
            "VLLM_LOGGING_LEVEL": "CRITICAL",
        }
        sys.exit(subprocess.run([engine_utils.PYTHON, __file__, name], env=env).returncode)
