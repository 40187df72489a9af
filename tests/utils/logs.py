"""Logs in the layouts of ExecuTorch and llama.cpp, with figures of our own."""

import json
from typing import NamedTuple

EPOCH_MS = 1_750_000_000_000


class Run(NamedTuple):
    """An ExecuTorch run. Lengths are in milliseconds."""

    prompt: int = 20
    generated: int = 50
    prefill: int = 400
    decode: int = 2000
    sampling: int = 30
    load: int = 1500
    loaded_at: int = EPOCH_MS
    after: int = 0  # from the end of the load to this run's start

    def json(self, **changes):
        start = self.loaded_at + self.after
        fields = {
            "prompt_tokens": self.prompt,
            "generated_tokens": self.generated,
            "model_load_start_ms": self.loaded_at - self.load,
            "model_load_end_ms": self.loaded_at,
            "inference_start_ms": start,
            "inference_end_ms": start + self.prefill + self.decode,
            "prompt_eval_end_ms": start + self.prefill,
            "first_token_ms": start + self.prefill,
            "aggregate_sampling_time_ms": self.sampling,
            "SCALING_FACTOR_UNITS_PER_SECOND": 1000,
        }
        return f"PyTorchObserver {json.dumps(fields | changes, separators=(',', ':'))}\n"

    def report(self):
        def figure(label, milliseconds, tokens=None):
            text = f"{label}:\t{milliseconds / 1000:f} (seconds)"
            if tokens is None:
                return text
            rate = tokens / milliseconds * 1000 if milliseconds else float("inf")
            return f"{text}\t\t Rate: \t{rate:f} (tokens/second)"

        lines = [
            f"Prompt Tokens: {self.prompt}    Generated Tokens: {self.generated}",
            figure("Model Load Time", self.load),
            figure("Total inference time", self.prefill + self.decode, self.generated),
            figure("\tPrompt evaluation", self.prefill, self.prompt),
            figure(f"\tGenerated {self.generated} tokens", self.decode, self.generated),
            figure("Time to first generated token", self.prefill),
            figure(f"Sampling time over {self.prompt + self.generated} tokens", self.sampling),
        ]
        stamp = f"05-01 10:00:00.{self.after:03}"
        return "".join(f"{stamp}  4000  4001 I ExecuTorch: \t{line}\n" for line in lines)


def _timing(label, milliseconds, count, unit):
    rate = count / milliseconds * 1000 if milliseconds else float("inf")
    figures = f"{milliseconds:10.2f} ms / {count:5} {unit} ({rate:8.2f} tokens per second)"
    return f"{label:>11} time = {figures}"


def llama_cli(prompt=(200, 8), decode=(1000, 25), load=700):
    """Phases are milliseconds and a count."""
    lines = [
        f"       load time = {load:10.2f} ms",
        _timing("prompt eval", *prompt, "tokens"),
        _timing("eval", *decode, "runs  "),
        f"      total time = {prompt[0] + decode[0] + 10:10.2f} ms",
    ]
    return "".join(f"llama_perf_context_print: {line}\n" for line in lines)


def llama_task(task, prompt=(200, 8), decode=(1000, 26), cached=0):
    """A recent server's lines for one request."""
    slot = f"id  0 | task {task} |"
    return (
        f"0.05.000.000 I slot launch_slot_: {slot} processing task, is_child = 0\n"
        f"0.06.200.000 I slot print_timing: {slot} \n"
        f"{_timing('prompt eval', *prompt, 'tokens')}\n"
        f"{_timing('eval', *decode, 'tokens')}\n"
        f"      total time = {prompt[0] + decode[0]:10.2f} ms / {prompt[1] + decode[1]:5} tokens\n"
        f"0.06.200.100 I slot      release: {slot} stop processing: "
        f"n_tokens = {cached + prompt[1] + decode[1] - 1}, truncated = 0\n"
    )


def format_runner_creation(model_path):
    paths = f"model_path={model_path}, tokenizer_path=tokenizer.json"
    return f"I 00:00:00.000700 executorch:runner.cpp:50] Creating LLaMa runner: {paths}\n"


def format_peak_memory(mib):
    message = f"RSS after finishing text generation: {mib:f} MiB (0 if unsupported)"
    return f"I 00:00:08.000000 executorch:runner.cpp:294] {message}\n"
