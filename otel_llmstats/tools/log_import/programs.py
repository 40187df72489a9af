"""Recognizes the programs whose logs cannot be imported correctly."""

from __future__ import annotations

import re
from typing import NamedTuple

from otel_llmstats.tools.log_import.scanner import Line


class Program(NamedTuple):
    name: str
    reason: str
    # It prints llama.cpp's timing lines, which then do not describe one request.
    prints_timings: bool = True


_BATCHED = "its timings add up several sequences"
_DRAFTED = "its timings count the verification of drafted tokens as prompt evaluation"
_NO_GENERATION = "it generates no tokens"
_UNKNOWN_FORMAT = "only the logs of ExecuTorch and llama.cpp are supported"
_USE_JSON = "run it with `-o json`, and pass that file to `compare`"

_LLAMA_BENCH = Program("llama-bench", _USE_JSON, prints_timings=False)
UNTIMED = Program(
    "llama-bench or another program with llama.cpp's timers disabled",
    "every phase is 0 ms; for llama-bench, pass the output of `-o json` to `compare`",
)

# By marker: a pattern that the line must also match, and the program. The last match applies.
_SIGNATURES = {
    b" seconds, speed: ": (r"decoded +\d+ tokens in", Program("llama-speculative", _DRAFTED)),
    b"t_draft_flat": (r"t_draft_flat = ", Program("llama-lookup", _DRAFTED)),
    b"G = ": (r"(^|\s)G = +\d+$", Program("llama-lookahead", _DRAFTED)),
    b"n_kv_req = ": (r"n_parallel = \d", Program("llama-batched", _BATCHED)),
    b"is_pp_shared": (r"n_kv_max", Program("llama-batched-bench", _BATCHED)),
    b"Total gen tokens:": (r"speed: ", Program("llama-parallel", _BATCHED)),
    b": passkey = ": (r"inserted at", Program("llama-passkey", "it evaluates a prompt in parts")),
    b": tokenizing the input": (
        r"(perplexity\w*|compute_imatrix): ",
        Program("llama-perplexity or llama-imatrix", _NO_GENERATION),
    ),
    b", n_seq = ": (
        r"batch_\w+: n_tokens = ",
        Program("llama-embedding or llama-retrieval", _NO_GENERATION),
    ),
    b" t/s |": (r"\| +test \| +t/s \|", _LLAMA_BENCH),
    b"avg_ts": (r"[\",]avg_ts[\",]", _LLAMA_BENCH),
    b"t/s | Generation: ": (
        r"\[ Prompt: ",
        Program("llama-cli", "it prints rates without token counts; use llama-completion", False),
    ),
    b"whisper_print_timings:": (r"", Program("whisper.cpp", _UNKNOWN_FORMAT, False)),
    b"prompt eval duration:": (r"", Program("Ollama", _UNKNOWN_FORMAT, False)),
    b" tokens-per-sec": (r"Generation: ", Program("MLX LM", _UNKNOWN_FORMAT, False)),
    b"Avg generation throughput:": (r"", Program("vLLM", _UNKNOWN_FORMAT, False)),
}
MARKERS = tuple(_SIGNATURES)


def identify_program(line: Line) -> Program | None:
    pattern, program = _SIGNATURES[line.marker]
    return program if re.search(pattern, line.text) else None
