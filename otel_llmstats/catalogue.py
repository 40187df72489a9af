"""Every metric, attribute, span and bucket set that users see."""

from __future__ import annotations

import math
from collections.abc import Iterable
from itertools import pairwise
from typing import Literal, NamedTuple

SCOPE = "otel_llmstats"

# Attributes

ATTRIBUTES: dict[str, str] = {}


def _attribute(name: str, meaning: str) -> str:
    ATTRIBUTES[name] = meaning
    return name


JOB_ARN = _attribute("job_arn", "The job's ARN, as given or as the platform states it.")
JOB_ID = _attribute("job_id", "The scheduler's own id for the job.")
DEVICE_POOL = _attribute("device_pool", "The pool that the device belongs to.")
DEVICE_POOL_ID = _attribute("device_pool_id", "Tells apart pools of the same name.")
DEVICE_NAME = _attribute("device_name", "The accelerator or phone model.")
RANK = _attribute("rank", "The process's rank under torchrun and the like.")
IDENTITY = (JOB_ARN, JOB_ID, DEVICE_POOL, DEVICE_POOL_ID, DEVICE_NAME, RANK)

OPERATION = _attribute("gen_ai.operation.name", "`chat` where known, else `text_completion`.")
PROVIDER = _attribute("gen_ai.provider.name", "The engine, such as `transformers`.")
MODEL = _attribute("gen_ai.request.model", "The hub name, or the name of the model's directory.")
INPUT_TOKENS = _attribute("gen_ai.usage.input_tokens", "Prompt tokens, cached ones included.")
OUTPUT_TOKENS = _attribute("gen_ai.usage.output_tokens", "Tokens over all returned sequences.")
CACHED_TOKENS = _attribute(
    "gen_ai.usage.cache_read.input_tokens", "Prompt tokens served from a cache."
)
FINISH_REASONS = _attribute("gen_ai.response.finish_reasons", "One per returned sequence.")
TOKEN_TYPE = _attribute("gen_ai.token.type", "`input` or `output`.")
ERROR_TYPE = _attribute(
    "error.type", "The exception's class, never its message; `_OTHER` without one."
)
OVERFLOW = _attribute("otel.metric.overflow", "True on the series that holds names past the limit.")
OUTCOME = _attribute("llmstats.outcome", "`ok`, `error` or `cancelled`.")
FINISH_REASON = _attribute(
    "llmstats.finish_reason", "`stop`, `length`, `timeout`, `repetition`, `error` or `cancelled`."
)
BATCH_SIZE = _attribute("llmstats.batch_size", "Prompts in the request.")
TTFT = _attribute("llmstats.time_to_first_token", "Seconds.")
TPOT = _attribute("llmstats.time_per_output_token", "Seconds.")
PREFILL_RATE = _attribute("llmstats.prefill.tokens_per_second", "The prefill rate.")
DECODE_RATE = _attribute("llmstats.decode.tokens_per_second", "The decode rate.")
PRINTED_DECODE_RATE = _attribute(
    "llmstats.decode.printed_tokens_per_second",
    "The rate that llama.cpp's server printed, which counts the first token too.",
)
MEDIAN_GAP = _attribute("llmstats.gap.median", "The median gap between deliveries, in seconds.")
WORST_GAP = _attribute("llmstats.gap.max", "The longest gap between deliveries, in seconds.")
STREAM_TIME = _attribute("llmstats.stream_time", "Seconds on the device's stream, by its events.")
SAMPLING_TIME = _attribute("llmstats.sampling_time", "Seconds spent choosing tokens.")
EXECUTION_TIME = _attribute(
    "llmstats.model_execution_time", "Seconds in the model's forward calls."
)
GPU_TOTAL = _attribute("llmstats.gpu.memory.total", "The GPU's bytes, as ExecuTorch reports them.")
GPU_FREE_BEFORE_LOAD = _attribute("llmstats.gpu.memory.free_before_load", "Bytes.")
GPU_FREE_AFTER_LOAD = _attribute("llmstats.gpu.memory.free_after_load", "Bytes.")
GPU_FREE_AFTER_GENERATE = _attribute("llmstats.gpu.memory.free_after_generate", "Bytes.")
GPU_PEAK = _attribute("llmstats.gpu.memory.peak", "Bytes.")
RECOMPILE = _attribute("llmstats.compile.recompile", "Whether the function was compiled before.")
FUSION_PASS = _attribute("llmstats.compile.pass", "Inductor's name for a fusion pass.")
COMPILE_FUNCTION = _attribute("llmstats.compile.function", "The function that was compiled.")
COMPILE_LOCATION = _attribute("llmstats.compile.location", "Its file's name and first line.")
COMPILE_REASON = _attribute(
    "llmstats.compile.reason", "Why it was compiled again: names, shapes and types, never values."
)
COMPILE_CACHE = _attribute(
    "llmstats.compile.cache", "`hit`, `miss` or `partial`; absent if no cache was asked."
)
FUSIONS = _attribute(
    "llmstats.compile.fusions",
    "Fused groups by pass, as `batch_linear=2, batch_tanh=1`, or `none`; absent after a cache hit.",
)
GRAPH_BREAKS = _attribute("llmstats.compile.graph_breaks", "Places at which the graph was cut.")
GRAPH_BREAK_LOCATION = _attribute("llmstats.compile.graph_break_location", "File name and line.")
COMPILE_BACKWARD = _attribute("llmstats.compile.backward", "True for a backward graph.")
COMPILE_ABANDONED = _attribute(
    "llmstats.compile.abandoned", "The exception's class, if torch gave the compile up."
)
FIRST_TOKEN_STALLS = (
    _attribute("llmstats.stall.first_token.compile", "Seconds of TTFT lost to compiles."),
    _attribute("llmstats.stall.first_token.gc", "Seconds of TTFT lost to garbage collection."),
)
WORST_GAP_STALLS = (
    _attribute("llmstats.stall.worst_gap.compile", "Seconds of the worst gap lost to compiles."),
    _attribute("llmstats.stall.worst_gap.gc", "Seconds of that gap lost to garbage collection."),
)
REQUEST_STATE = _attribute("llmstats.request.state", "`running` or `waiting`.")
LOAD_STAGE = _attribute("llmstats.load.stage", "`read`, or `transfer` for the move to a device.")
DEVICE = _attribute("llmstats.device", "As torch names it: `cpu`, `cuda:0`.")
DTYPE = _attribute("llmstats.dtype", "The weights' type, such as `bfloat16`.")
PARAMETERS = _attribute("llmstats.parameters", "The model's parameter count.")
TIMER_NAME = _attribute("llmstats.timer.name", "The name given to `gpu_timer`.")
GPU_SPANS_OMITTED = _attribute("llmstats.gpu.spans_omitted", "Timed regions past the span limit.")
GPU_UUID = _attribute("llmstats.gpu.uuid", "The GPU, whatever index a process knows it by.")
MEMORY_STATE = _attribute("llmstats.gpu.memory.state", "`allocated`, `reserved` or `peak`.")
TBE_EVENT = _attribute("llmstats.tbe.event", "FBGEMM's name for the figure.")
TBE_TABLE = _attribute("llmstats.tbe.table", "The embedding table or tables, where named.")
DROP_REASON = _attribute("llmstats.drop.reason", "Why something was not recorded.")

# Spans


class Span(NamedTuple):
    name: str
    parent: str
    attributes: tuple[str, ...]


REQUEST_LABELS = (OPERATION, PROVIDER, MODEL)
_USAGE = (INPUT_TOKENS, OUTPUT_TOKENS, CACHED_TOKENS, FINISH_REASONS, BATCH_SIZE)
_FIGURES = (TTFT, TPOT, PREFILL_RATE, DECODE_RATE, WORST_GAP)
_STALLS = (*FIRST_TOKEN_STALLS, *WORST_GAP_STALLS)

SPANS = (
    Span(
        "{operation} {model}",
        "the span current at the call",
        (
            *REQUEST_LABELS,
            OUTCOME,
            ERROR_TYPE,
            *_USAGE,
            *_FIGURES,
            *_STALLS,
            DEVICE,
            GPU_SPANS_OMITTED,
        ),
    ),
    Span("queue", "the request", ()),
    Span("tokenize", "the request; its parent, if a separate call came first", ()),
    Span("prefill", "the request", (PREFILL_RATE, STREAM_TIME)),
    Span("decode", "the request", (DECODE_RATE, MEDIAN_GAP, WORST_GAP, STREAM_TIME)),
    Span(
        "load {model}",
        "the current span",
        (PROVIDER, MODEL, LOAD_STAGE, DEVICE, DTYPE, PARAMETERS, ERROR_TYPE),
    ),
    Span(
        "compile",
        "the request that it delayed, else the current span",
        (
            COMPILE_FUNCTION,
            COMPILE_LOCATION,
            RECOMPILE,
            COMPILE_REASON,
            GRAPH_BREAKS,
            GRAPH_BREAK_LOCATION,
            COMPILE_CACHE,
            FUSIONS,
            COMPILE_BACKWARD,
            COMPILE_ABANDONED,
        ),
    ),
    Span("gpu {timer name}", "the request, else the current span", (TIMER_NAME, DEVICE)),
)

# Buckets

_STEP = 1.47  # under 1.5, so that rounding cannot push two neighbours past it


def _ladder(*rungs: Iterable[float]) -> tuple[float, ...]:
    """The given boundaries, with enough between them that neighbours differ by at most 1.5x."""
    fixed = sorted({float(bound) for group in rungs for bound in group})
    bounds = fixed[:1]
    for low, high in pairwise(fixed):
        steps = 1 if high / low <= 1.5 else math.ceil(math.log(high / low, _STEP))
        between = (low * (high / low) ** (step / steps) for step in range(1, steps))
        bounds += [*(float(f"{bound:.3g}") for bound in between), high]
    return tuple(bounds)


# The boundaries that the GenAI semantic conventions advise.
_ADVISED_DURATION = [0.01 * 2**power for power in range(14)]
_ADVISED_TTFT = [
    0.001,
    0.005,
    0.01,
    0.02,
    0.04,
    0.06,
    0.08,
    0.1,
    0.25,
    0.5,
    0.75,
    1,
    2.5,
    5,
    7.5,
    10,
]
_ADVISED_TPOT = [0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5]
_ADVISED_TOKENS = [4**power for power in range(14)]

REQUEST_BUCKETS = _ladder(_ADVISED_DURATION, [0.001, 1800])
TTFT_BUCKETS = _ladder(_ADVISED_TTFT, [1800])
GAP_BUCKETS = _ladder(_ADVISED_TPOT, [0.0001, 0.001, 60])
SHORT_BUCKETS = _ladder([0.00001, 0.0001, 0.001, 0.01, 0.1, 1, 10, 60])
GPU_BUCKETS = _ladder([0.000001, 0.00001, 0.0001, 0.001, 0.01, 0.1, 1, 10])
TOKEN_BUCKETS = _ladder([2**power for power in range(1, 21)], [3 * 2**power for power in range(19)])
TOKEN_BUCKETS = tuple(sorted({*TOKEN_BUCKETS, *map(float, _ADVISED_TOKENS)}))

# Metrics

Kind = Literal["histogram", "counter", "up-down counter", "gauge"]


class Metric(NamedTuple):
    name: str
    kind: Kind
    unit: str
    description: str
    attributes: tuple[str, ...] = ()
    buckets: tuple[float, ...] = ()
    observed: bool = False  # read at collection time, not recorded as it happens
    shared: bool = False  # several processes' values do not add up; the greatest stands for all


METRICS: dict[str, Metric] = {}


def _declare(metric: Metric) -> Metric:
    METRICS[metric.name] = metric
    return metric


def _histogram(
    name: str,
    description: str,
    buckets: tuple[float, ...],
    attributes: tuple[str, ...] = REQUEST_LABELS,
    unit: str = "s",
) -> Metric:
    return _declare(Metric(name, "histogram", unit, description, attributes, buckets))


def _counter(name: str, unit: str, description: str, *attributes: str) -> Metric:
    return _declare(Metric(name, "counter", unit, description, attributes))


def _observed(
    name: str, kind: Kind, unit: str, description: str, *attributes: str, shared: bool = False
) -> Metric:
    return _declare(Metric(name, kind, unit, description, attributes, observed=True, shared=shared))


REQUEST_DURATION = _histogram(
    "gen_ai.server.request.duration",
    "Duration of every request.",
    REQUEST_BUCKETS,
    (*REQUEST_LABELS, OUTCOME, ERROR_TYPE),
)
TIME_TO_FIRST_TOKEN = _histogram(
    "gen_ai.server.time_to_first_token",
    "Start of a request that did not fail to its first token.",
    TTFT_BUCKETS,
)
TIME_PER_OUTPUT_TOKEN = _histogram(
    "gen_ai.server.time_per_output_token",
    "Decode time per token after the first; one value per request that did not fail.",
    GAP_BUCKETS,
)
LOAD_DURATION = _histogram(
    "llmstats.model_load.duration",
    "Reading a model, or its first move to a device.",
    REQUEST_BUCKETS,
    (PROVIDER, MODEL, LOAD_STAGE, ERROR_TYPE),
)
QUEUE_DURATION = _histogram(
    "llmstats.queue.duration", "Arrival to first scheduling.", REQUEST_BUCKETS
)
TOKENIZE_DURATION = _histogram(
    "llmstats.tokenize.duration", "Tokenizing that led to a request.", SHORT_BUCKETS
)
PREFILL_DURATION = _histogram(
    "llmstats.prefill.duration", "Start of prompt processing to the first token.", REQUEST_BUCKETS
)
DECODE_DURATION = _histogram(
    "llmstats.decode.duration", "First token to last token.", REQUEST_BUCKETS
)
SAMPLING_DURATION = _histogram(
    "llmstats.sampling.duration", "Choosing tokens, summed over a request.", SHORT_BUCKETS
)
INTER_TOKEN_LATENCY = _histogram(
    "llmstats.inter_token_latency", "Every gap between two deliveries of tokens.", GAP_BUCKETS
)
REQUEST_INPUT_TOKENS = _histogram(
    "llmstats.request.input_tokens", "Input tokens per request.", TOKEN_BUCKETS, unit="{token}"
)
REQUEST_OUTPUT_TOKENS = _histogram(
    "llmstats.request.output_tokens", "Output tokens per request.", TOKEN_BUCKETS, unit="{token}"
)
TOKENS = _counter(
    "llmstats.tokens",
    "{token}",
    "Tokens read and produced; rises during a long generation.",
    *REQUEST_LABELS,
    TOKEN_TYPE,
)
CACHED_INPUT_TOKENS = _counter(
    "llmstats.cached_tokens",
    "{token}",
    "Prompt tokens served from a cache, counted when a request ends.",
    *REQUEST_LABELS,
)
SEQUENCES = _counter(
    "llmstats.sequences", "{sequence}", "Sequences ended.", *REQUEST_LABELS, FINISH_REASON
)
REQUESTS_ACTIVE = _observed(
    "llmstats.requests.active",
    "up-down counter",
    "{request}",
    "Requests running or waiting now.",
    *REQUEST_LABELS,
    REQUEST_STATE,
)
KV_CACHE_UTILIZATION = _observed(
    "llmstats.kv_cache.utilization",
    "gauge",
    "1",
    "Share of a paged cache's blocks in use.",
    PROVIDER,
    MODEL,
    shared=True,
)
PREEMPTIONS = _counter(
    "llmstats.preemptions", "{preemption}", "Requests put back in the queue.", PROVIDER, MODEL
)
COMPILE_DURATION = _histogram(
    "llmstats.compile.duration", "One torch.compile compilation.", REQUEST_BUCKETS, (RECOMPILE,)
)
COMPILE_FUSIONS = _counter(
    "llmstats.compile.fusions", "{fusion}", "Groups of operators fused.", FUSION_PASS
)
GPU_DURATION = _histogram(
    "llmstats.gpu.duration",
    "A timed region's elapsed time on its stream.",
    GPU_BUCKETS,
    (TIMER_NAME, DEVICE),
)
GPU_MEMORY = _observed(
    "llmstats.gpu.memory.usage",
    "gauge",
    "By",
    "Device memory in torch's allocator.",
    DEVICE,
    GPU_UUID,
    MEMORY_STATE,
)
GPU_UTILIZATION = _observed(
    "llmstats.gpu.utilization",
    "gauge",
    "1",
    "Share of recent time in which the GPU ran a kernel.",
    DEVICE,
    GPU_UUID,
    shared=True,
)
GPU_POWER = _observed(
    "llmstats.gpu.power", "gauge", "W", "The GPU's power draw.", DEVICE, GPU_UUID, shared=True
)
GPU_ENERGY = _observed(
    "llmstats.gpu.energy",
    "counter",
    "J",
    "The GPU's energy use since its driver loaded.",
    DEVICE,
    GPU_UUID,
    shared=True,
)
_TBE = (TBE_EVENT, TBE_TABLE)
TBE_DURATION = _histogram(
    "llmstats.tbe.duration", "Durations that FBGEMM reports.", GPU_BUCKETS, _TBE
)
TBE_SIZE = _observed("llmstats.tbe.size", "gauge", "By", "FBGEMM's latest sizes.", *_TBE)
TBE_ITEMS = _observed("llmstats.tbe.items", "gauge", "{item}", "FBGEMM's latest counts.", *_TBE)
TBE_RATE = _observed(
    "llmstats.tbe.rate", "gauge", "1", "FBGEMM's latest rates, 0 to 1.", *_TBE, shared=True
)
DROPPED = _observed(
    "llmstats.dropped", "counter", "{item}", "What could not be recorded.", DROP_REASON
)
