"""A process whose figures are known exactly, for dashboards and rules to be checked against.

Run it with how many times slower than the usual it should be. It loads a model, makes one round
of traffic, and says "ready"; for each line on its standard input it makes that many rounds more.
"""

import sys
import time

import otel_llmstats
from otel_llmstats import catalogue
from otel_llmstats.client import get_client
from otel_llmstats.records import Labels, LoadRecord, Phase, RequestRecord
from otel_llmstats.utils import errors

LABELS = Labels("chat", "vllm", "llama")
CARD = {catalogue.DEVICE: "cuda:0", catalogue.GPU_UUID: "card"}
ENGINE = {catalogue.PROVIDER: LABELS.provider, catalogue.MODEL: LABELS.model}
TABLE = {catalogue.TBE_EVENT: "cache", catalogue.TBE_TABLE: "users"}

# Seconds, before they are multiplied by the process's slowness.
LOAD_S, QUEUE_S, TOKENIZE_S, PREFILL_S, GAP_S, SAMPLING_S = 7, 0.11, 0.003, 0.29, 0.033, 0.017
TIMER_S, COMPILE_S, RECOMPILE_S, TBE_S = 0.0042, 11, 3, 0.00052
INPUT_TOKENS, CACHED_TOKENS, OUTPUT_TOKENS = 100, 35, 21
ENDINGS = {"ok": ("stop", 7), "cancelled": ("cancelled", 1), "error": ("error", 2)}  # in a round
JOULES = 70  # in a round, for the whole card

GAUGES = {
    catalogue.KV_CACHE_UTILIZATION: (0.15, ENGINE),
    catalogue.GPU_MEMORY: (2e9, {**CARD, catalogue.MEMORY_STATE: "allocated"}),
    catalogue.TBE_SIZE: (4096, TABLE),
    catalogue.TBE_ITEMS: (50, TABLE),
    catalogue.TBE_RATE: (0.125, TABLE),
}


class Process:
    def __init__(self, slowness):
        self.slowness = slowness
        self.rounds = 0
        model = otel_llmstats.Model(LABELS.model, provider=LABELS.provider)
        self.pipeline = get_client().pipeline
        self.pipeline.emit_load(
            LoadRecord(LABELS.provider, LABELS.model, None, 0, self._ns(LOAD_S))
        )
        get_client().observers.sources[Process] = self
        self.open = [model.request(operation=LABELS.operation).__enter__() for _ in range(3)]
        self.open[0].state = "waiting"

    def observe(self, metric):
        observations = {
            **{it: (value * self.slowness, labels) for it, (value, labels) in GAUGES.items()},
            catalogue.GPU_UTILIZATION: (0.6, CARD),
            catalogue.GPU_POWER: (350, CARD),
            catalogue.GPU_ENERGY: (9e6 + JOULES * self.rounds, CARD),
        }
        return [observations[metric]] if metric in observations else []

    def work(self, rounds):
        for _ in range(rounds):
            for outcome, (reason, count) in ENDINGS.items():
                for _ in range(count):
                    self.pipeline.emit_request(self._request(outcome, reason))
            timer = {catalogue.TIMER_NAME: "attention", catalogue.DEVICE: "cuda:0"}
            for metric, value, attributes in [
                (catalogue.GPU_DURATION, TIMER_S, timer),
                (catalogue.COMPILE_DURATION, COMPILE_S, {catalogue.RECOMPILE: False}),
                (catalogue.COMPILE_DURATION, RECOMPILE_S, {catalogue.RECOMPILE: True}),
                (catalogue.COMPILE_DURATION, RECOMPILE_S, {catalogue.RECOMPILE: True}),
                (catalogue.COMPILE_FUSIONS, 3, {catalogue.FUSION_PASS: "batch_linear"}),
                (catalogue.PREEMPTIONS, 1, ENGINE),
                (catalogue.TBE_DURATION, TBE_S, TABLE),
            ]:
                self.pipeline.emit_value(metric, value * self.slowness, attributes)
            errors.record_drop("gpu_overflow", self.slowness)
        self.rounds += rounds
        assert otel_llmstats.flush(120)

    def _ns(self, seconds):
        return round(seconds * self.slowness * 1e9)

    def _request(self, outcome, reason):
        started = time.perf_counter_ns()
        scheduled = started + self._ns(QUEUE_S)
        tokenized = scheduled + self._ns(TOKENIZE_S)
        first = tokenized + self._ns(PREFILL_S)
        tokens = [first + index * self._ns(GAP_S) for index in range(OUTPUT_TOKENS)]
        return RequestRecord(
            LABELS,
            None,
            started,
            tokens[-1],
            outcome,
            "RuntimeError" if outcome == "error" else None,
            INPUT_TOKENS,
            CACHED_TOKENS,
            sequence_tokens=(OUTPUT_TOKENS,),
            finish_reasons=(reason,),
            phases=(Phase("queue", started, scheduled), Phase("tokenize", scheduled, tokenized)),
            prefill_started_ns=tokenized,
            first_token_ns=first,
            last_token_ns=tokens[-1],
            token_timestamps_ns=tokens,
            sampling_s=SAMPLING_S * self.slowness,
        )


if __name__ == "__main__":
    process = Process(int(sys.argv[1]))
    process.work(1)
    print("ready")
    for line in sys.stdin:
        process.work(int(line))
        print("worked")
