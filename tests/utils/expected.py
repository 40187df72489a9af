"""The expected value of every panel for the synthetic workload, computed without PromQL."""

import dataclasses
import itertools
import statistics
from bisect import bisect_left
from operator import attrgetter
from typing import NamedTuple, get_args

import pytest

from otel_llmstats import catalogue
from otel_llmstats.utils import errors
from tests.utils import workload
from tests.utils.dashboards import RATE_INTERVAL_S

SAMPLES = 31  # of each series; Prometheus extrapolates by up to 2.2 of the gaps between them
TTFT_S = workload.QUEUE_S + workload.TOKENIZE_S + workload.PREFILL_S
GAPS = workload.OUTPUT_TOKENS - 1
DECODE_S = GAPS * workload.GAP_S
REQUESTS = sum(count for _, count in workload.ENDINGS.values())  # in a round
UNFAILED = REQUESTS - workload.ENDINGS["error"][1]


class Member(NamedTuple):
    pool: str
    job: str
    rank: str
    slowness: int
    rounds: int  # after the one that came before the first scrape


@dataclasses.dataclass(eq=False)
class Between:
    low: float
    high: float

    def __eq__(self, value):
        return self.low * (1 - 1e-9) <= value <= self.high * (1 + 1e-9)


def counted(amount):
    return Between(amount, amount * (1 + 2.2 / (SAMPLES - 1)))


def per_second(members, in_a_round):
    return counted(sum(it.rounds for it in members) * in_a_round / RATE_INTERVAL_S)


def mean(members, seconds):
    slowness = sum(it.slowness * it.rounds for it in members) / sum(it.rounds for it in members)
    return pytest.approx(seconds * slowness, rel=0.04)


def _bucket(metric, value):
    above = bisect_left(metric.buckets, value)
    return Between(*metric.buckets[above - 1 : above + 1])


def _percentile(members, rank, metric, value):
    slownesses = sorted(it.slowness for it in members for _ in range(it.rounds))
    slowness = slownesses[len(slownesses) * rank // 100] if metric.unit == "s" else 1
    return _bucket(metric, value * slowness)


def _percentiles(members, metric, value, name="llama"):
    return {f"p{rank} {name}": _percentile(members, rank, metric, value) for rank in (50, 95, 99)}


def _spread(members, metric, seconds, in_a_round):
    return {
        f"{bound:g}".replace("inf", "+Inf"): per_second(
            [it for it in members if seconds * it.slowness <= bound], in_a_round
        )
        for bound in (*metric.buckets, float("inf"))
    }


def _groups(members, *fields):
    for _, group in itertools.groupby(members, attrgetter(*fields)):
        alike = list(group)
        yield " ".join(getattr(alike[0], field) for field in fields), alike


def _each(members, fields, caption, value):
    return {caption.format(name): value(group) for name, group in _groups(members, *fields)}


def _slowness(members):
    return sum(it.slowness for it in members)


def serving(members):
    phases = {
        "queue": (catalogue.QUEUE_DURATION, workload.QUEUE_S),
        "tokenize": (catalogue.TOKENIZE_DURATION, workload.TOKENIZE_S),
        "prefill": (catalogue.PREFILL_DURATION, workload.PREFILL_S),
        "decode": (catalogue.DECODE_DURATION, DECODE_S),
    }
    with_sampling = {**phases, "sampling": (catalogue.SAMPLING_DURATION, workload.SAMPLING_S)}
    latencies = {
        "Request duration": (catalogue.REQUEST_DURATION, TTFT_S + DECODE_S, REQUESTS),
        "Time to first token": (catalogue.TIME_TO_FIRST_TOKEN, TTFT_S, UNFAILED),
        "Time per output token": (catalogue.TIME_PER_OUTPUT_TOKEN, workload.GAP_S, UNFAILED),
        "Gap between tokens": (catalogue.INTER_TOKEN_LATENCY, workload.GAP_S, REQUESTS * GAPS),
    }
    load = ("pool", "job")

    def load_s(group):
        return pytest.approx(workload.LOAD_S * _slowness(group) / len(group))

    return {
        "Requests by outcome": {
            outcome.replace("error", "error RuntimeError"): per_second(members, count)
            for outcome, (_, count) in workload.ENDINGS.items()
        },
        "Time by phase": {name: mean(members, seconds) for name, (_, seconds) in phases.items()},
        "Phases at p95": {
            name: _percentile(members, 95, *it) for name, it in with_sampling.items()
        },
        **{title: _percentiles(members, *it[:2]) for title, it in latencies.items()},
        **{f"{title}, spread": _spread(members, *it) for title, it in latencies.items()},
        "Token throughput": {
            "llama input": per_second(members, REQUESTS * workload.INPUT_TOKENS),
            "llama output": per_second(members, REQUESTS * workload.OUTPUT_TOKENS),
        },
        "Finish reasons": {
            why: per_second(members, count) for why, count in workload.ENDINGS.values()
        },
        "Prompt length": _percentiles(
            members, catalogue.REQUEST_INPUT_TOKENS, workload.INPUT_TOKENS
        ),
        "Output length": _percentiles(
            members, catalogue.REQUEST_OUTPUT_TOKENS, workload.OUTPUT_TOKENS
        ),
        "Running and waiting": {"running": 2 * len(members), "waiting": len(members)},
        "Fullest KV cache": _each(
            members, ["pool"], "llama {}", lambda group: pytest.approx(0.15 * group[-1].slowness)
        ),
        "Prompt cache hits": {
            "llama": pytest.approx(workload.CACHED_TOKENS / workload.INPUT_TOKENS)
        },
        "Preemptions": {
            "llama": counted(sum(it.rounds * it.slowness for it in members) / RATE_INTERVAL_S)
        },
        "Model loads": {
            **_each(members, load, "Mean time: llama read {}", load_s),
            **_each(members, load, "Loads: llama read {}", len),
        },
    }


def devices(members):
    rounds = sum(it.rounds + 1 for it in members)
    slow_rounds = sum((it.rounds + 1) * it.slowness for it in members)
    timed_s = sum(it.rounds * it.slowness for it in members) * workload.TIMER_S

    def tokens_per_joule(group):
        tokens = sum(it.rounds for it in group) * REQUESTS * workload.OUTPUT_TOKENS
        return pytest.approx(tokens / (max(it.rounds for it in group) * workload.JOULES), rel=0.04)

    return {
        "Timed regions": _percentiles(
            members, catalogue.GPU_DURATION, workload.TIMER_S, "attention cuda:0"
        ),
        "Time in timed regions": {"attention cuda:0": counted(timed_s / RATE_INTERVAL_S)},
        # A pool's processes share one card: their memory adds up, and nothing else does.
        "Memory": _each(members, ["pool"], "{} card allocated", lambda it: 2e9 * _slowness(it)),
        "Utilisation": _each(members, ["pool"], "{} card", lambda _: 0.6),
        "Power": _each(members, ["pool"], "{} card", lambda _: 350),
        "Tokens per joule": _each(members, ["pool"], "{}", tokens_per_joule),
        "Compiles and recompiles": {"recompile: false": rounds, "recompile: true": 2 * rounds},
        "Compile time": {
            "recompile: false": slow_rounds * workload.COMPILE_S,
            "recompile: true": slow_rounds * 2 * workload.RECOMPILE_S,
        },
        "Fusions": {"batch_linear": 3 * slow_rounds},
        "Dropped": {**dict.fromkeys(get_args(errors.DropReason), 0), "gpu_overflow": slow_rounds},
        "Table durations": _percentiles(
            members, catalogue.TBE_DURATION, workload.TBE_S, "cache users"
        ),
        "Table sizes": {"cache users": 4096 * _slowness(members)},
        "Table counts": {"cache users": 50 * _slowness(members)},
        "Table rates": {"cache users": 0.125 * members[-1].slowness},
    }


def pools(members, first_seen_ms):
    phases = {
        "Queue": workload.QUEUE_S,
        "Tokenize": workload.TOKENIZE_S,
        "Prefill": workload.PREFILL_S,
        "Decode per token": workload.GAP_S,
    }
    figures = {name: lambda group, it=it: mean(group, it) for name, it in phases.items()}

    def first_token(group):
        return _percentile(group, 95, catalogue.TIME_TO_FIRST_TOKEN, TTFT_S)

    def table(fields, columns):
        return {
            caption: value
            for heading, figure in columns.items()
            for caption, value in _each(members, fields, f"{heading}: llama {{}}", figure).items()
        }

    def slowest(name, seconds):
        cells = {}
        for job, ranks in _groups(members, "job"):
            row, median = ranks[-1], statistics.median(it.slowness for it in ranks)
            cells[f"Mean: {name} {job} {row.rank}"] = pytest.approx(seconds * row.slowness)
            lead = pytest.approx(row.slowness / median)
            cells[f"Times the median: {name} {job} {row.rank}"] = lead
        return cells

    prompt = pytest.approx(workload.INPUT_TOKENS)
    columns = {**figures, "TTFT p95": first_token, "Mean prompt": lambda _: prompt}
    in_range = {"Requests": lambda group: counted(REQUESTS * sum(it.rounds for it in group))}
    since_start = {
        "First seen in range": lambda _: first_seen_ms,
        "Requests": lambda group: REQUESTS * sum(it.rounds + 1 for it in group),
    }
    graphs = {
        **figures,
        "Time to first token": first_token,
        "Output tokens": lambda group: per_second(group, REQUESTS * workload.OUTPUT_TOKENS),
    }
    return {
        "Pools": table(["pool"], columns | in_range),
        "Jobs": table(["job", "pool"], columns | since_start),
        **{
            f"{title} by {field}": _each(members, [field], "llama {}", figure)
            for title, figure in graphs.items()
            for field in ("pool", "job")
        },
        "Slowest rank, per token": slowest("llama", workload.GAP_S),
        "Slowest rank, per timer": slowest("attention", workload.TIMER_S),
        "Decode per token by rank": _each(
            members, ["job", "rank"], "llama {}", figures["Decode per token"]
        ),
    }
