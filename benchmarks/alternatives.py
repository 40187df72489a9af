"""What each tool reports for a real model, and what it costs with the model call stubbed.

openlit and genai-otel-instrument each get an environment of their own under .envs.
"""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

from harness import collector, finish, report

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent))
from tests.utils.otlp import Collector, attributes  # noqa: E402

OTHERS = {"openlit": "1.45.0", "genai-otel-instrument": "1.42.0"}
OURS = ("otel-llmstats, manual API", "otel-llmstats, transformers")
RIVALS = ("direct SDK calls", *OTHERS)
FLOOR = "floor: a hook that only reads the clock"


def python_for(tool):
    if tool not in OTHERS:
        return sys.executable
    python = HERE.parent / ".envs" / tool / "bin/python"
    uv = sys.executable, "-m", "uv", "--quiet"
    subprocess.run([*uv, "venv", "--allow-existing", python.parents[1]], check=True)
    subprocess.run([*uv, "pip", "install", "-p", python, f"{tool}=={OTHERS[tool]}"], check=True)
    return python


def ask(tool, question, **env):
    # Their own packages come first; only torch and transformers are borrowed from here.
    command = [
        python_for(tool),
        HERE / "alternative.py",
        tool,
        question,
        sysconfig.get_path("purelib"),
    ]
    done = subprocess.run(command, env={**os.environ, **env}, capture_output=True, text=True)
    if done.returncode:
        return {"raises": done.stderr.strip().splitlines()[-1][:70]}
    return json.loads(done.stdout.splitlines()[-1])


def findings(tool, call):
    with Collector() as recording:
        truth = ask(tool, call, **recording.env)
    if "raises" in truth:
        return f"raises {truth['raises']}"
    spans = [attributes(span) for _, span in recording.spans()]
    facts = next((span for span in spans if "gen_ai.usage.output_tokens" in span), None)
    if facts is None:
        return "not seen"
    ttft = next((value for name, value in facts.items() if "time_to_first_token" in name), None)
    leaked = any(truth["prompt"].encode() in body for _, _, body in recording.received)
    return (
        f"{facts['gen_ai.usage.input_tokens']} → {facts['gen_ai.usage.output_tokens']} tokens "
        f"(truly {truth['input']} → {truth['output']}); "
        f"TTFT {f'{ttft * 1e3:.0f} ms' if ttft else 'none'} (truly {truth['ttft'] * 1e3:.0f}); "
        f"prompt {'exported' if leaked else 'not exported'}"
    )


def main():
    for tool in (OURS[1], *OTHERS):
        for call in ("generate", "pipeline"):
            report(f"{tool}: {call}", findings(tool, call))
    costs = {tool: ask(tool, "cost") for tool in (*RIVALS, FLOOR, *OURS)}
    for tokens in ("1", "256"):
        cheapest_us = min(costs[tool][tokens][1] for tool in RIVALS)
        for tool, cost in costs.items():
            caller_us, process_us = cost[tokens]
            result = (
                f"{process_us:,.0f} µs (caller {caller_us:,.0f}), {process_us / cheapest_us:.2f}×"
            )
            is_met = process_us <= cheapest_us / 2 if tool in OURS and tokens == "1" else None
            report(f"{tokens} tokens, {tool}", result, is_met, "0.5× the cheapest alternative")


if __name__ == "__main__":
    with collector():
        main()
    finish()
