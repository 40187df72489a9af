"""The block of `… time = … ms` lines that llama.cpp prints for a run, and what it means."""

from __future__ import annotations

import re
from typing import NamedTuple

from otel_llmstats import catalogue
from otel_llmstats.records import Labels, RequestRecord

_LINE = re.compile(
    r"\b(prompt eval|generation eval|eval|load|total|sampling|sample) time +=\s*"
    r"(\d{1,12}[.,]\d+) ms(?:\s*/\s*(\d{1,12}) (tokens|runs))?"
)
_NAMES = {"prompt eval": "prompt", "generation eval": "eval", "sample": "sampling"}
ORDER = {"load": 0, "sampling": 0, "prompt": 1, "eval": 2, "total": 3}


class Timing(NamedTuple):
    length_ns: int
    tokens: int = 0
    from_server: bool = False


Timings = dict[str, Timing]


def parse(text: str) -> tuple[str, Timing] | None:
    if not (found := _LINE.search(text)):
        return None
    label, milliseconds, count, unit = found.groups()
    name = _NAMES.get(label, label)
    if name in ("prompt", "eval") and count is None:
        return None
    length_ns = round(float(milliseconds.replace(",", ".")) * 1e6)  # printed in the user's locale
    return name, Timing(length_ns, int(count or 0), unit == "tokens" or label == "generation eval")


def load_ns(timings: Timings) -> int:
    """0 if there is none. Without a warm-up, llama.cpp calls the first prefill its load time."""
    load_ns = timings["load"].length_ns if "load" in timings else 0
    prompt_ns = timings["prompt"].length_ns
    inside_the_run = load_ns + timings["eval"].length_ns <= timings["total"].length_ns
    return 0 if inside_the_run and prompt_ns <= load_ns < 1.5 * prompt_ns + 5e6 else load_ns


def request(labels: Labels, timings: Timings, input_tokens: int | None) -> RequestRecord:
    prompt, decode = timings["prompt"], timings["eval"]
    decoded_ns = prompt.length_ns + decode.length_ns
    ended_ns = max(decoded_ns, timings["total"].length_ns)
    if not decoded_ns:  # its timers were off, and with them its counters
        return RequestRecord(labels, None, 0, ended_ns, timed=bool(ended_ns))
    if decode.from_server:  # it counts the first token, which prefill made
        made, steps = decode.tokens, max(0, decode.tokens - 1)
    else:
        # A count of 0 is printed as 1, and a prompt of one token is taken for a decode step.
        steps = decode.tokens if decode.length_ns else 0
        made = steps + bool(prompt.length_ns)
    printed = None
    if decode.from_server and steps and decode.length_ns:
        printed = {catalogue.PRINTED_DECODE_RATE: made * 1e9 / decode.length_ns}
    known = input_tokens is not None and input_tokens >= prompt.tokens
    return RequestRecord(
        labels,
        None,
        0,
        ended_ns,
        input_tokens=input_tokens if known else None,
        cached_tokens=(input_tokens or 0) - prompt.tokens if known else None,
        sequence_tokens=(made,),
        prefill_started_ns=0 if prompt.length_ns else None,
        prefill_ended_ns=prompt.length_ns,
        first_token_ns=prompt.length_ns or None,
        last_token_ns=decoded_ns if steps and decode.length_ns else None,
        sampling_s=timings.get("sampling", Timing(0)).length_ns / 1e9 or None,
        prefill_tokens=prompt.tokens,
        decode_steps=steps,
        details=printed,
    )
