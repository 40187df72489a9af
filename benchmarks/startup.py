"""What starting costs: a process under `run` that imports no engine, our import, and --help."""

import ast
import os
import statistics
import subprocess
import sys
import time

from harness import finish, report

ROUNDS = 21


def main():
    dump = "import os; print(repr(dict(os.environ)))"
    command = [sys.executable, "-m", "otel_llmstats", "run", "--", sys.executable, "-c", dump]
    under_run = ast.literal_eval(subprocess.check_output(command, text=True))
    ways = {
        "bare": (["-c", "pass"], os.environ),
        "under run": (["-c", "pass"], under_run),
        "sdk": (["-c", "import opentelemetry.sdk.trace, opentelemetry.sdk.metrics"], os.environ),
        "import otel_llmstats": (["-c", "import otel_llmstats"], os.environ),
        "otel-llmstats --help": (["-m", "otel_llmstats", "--help"], os.environ),
    }
    times = {name: [] for name in ways}
    for _ in range(ROUNDS):
        for name, (arguments, environment) in ways.items():
            started = time.perf_counter()
            subprocess.check_output([sys.executable, *arguments], env=environment)
            times[name].append((time.perf_counter() - started) * 1e3)
    bare = statistics.median(times.pop("bare"))
    extra = {name: statistics.median(values) - bare for name, values in times.items()}
    hook, sdk = extra.pop("under run"), extra.pop("sdk")
    report("a process under run that imports no engine", f"{hook:.1f} ms", hook < 10, "under 10 ms")
    report("importing the SDK's trace and metrics", f"{sdk:.0f} ms")
    for name, cost in extra.items():
        report(name, f"{cost:.1f} ms", cost < sdk, "less than that")


if __name__ == "__main__":
    main()
    finish()
