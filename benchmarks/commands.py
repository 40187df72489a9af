"""Each subcommand, on a small and a large input, beside a bare script that does the same work.

The rest are in startup.py (`run`), import_log.py and compare_scale.py (their largest inputs).
Given the names of subcommands, it times only those.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import harness
import torch
from compare_scale import side

sys.path.insert(0, str(Path(__file__).parents[1]))
from otel_llmstats.cli.demo import DEFAULT_MODEL
from otel_llmstats.integrations import ENGINES
from otel_llmstats.tools import pretrained
from otel_llmstats.tools.demo import PROMPTS
from tests.utils import models
from tests.utils.logs import Run

LARGE_MODEL = "distilbert/distilgpt2"
SHORT_S, SHORT_ROUNDS = 3, 3  # a pair that is done sooner than this is run so many times

MODEL = """
import sys, torch, transformers
name, *sizes = sys.argv[1:]
load = lambda: transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
model = load()
def generate(prompt, new):
    ids = torch.ones(1, prompt, dtype=torch.long)
    model.generate(ids, attention_mask=ids, min_new_tokens=new, max_new_tokens=new)
"""
BENCH = f"""{MODEL}
prompt, new = map(int, sizes)
for _ in range(5):
    model = load()
for _ in range(2 + 12):
    generate(prompt, new)
"""
DEMO = f"""{MODEL}
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
for prompt, new in {PROMPTS}:
    chat = [dict(role="user", content=prompt)]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    print(tokenizer.decode(model.generate(**inputs, max_new_tokens=new)[0]))
"""
PROFILE = f"""{MODEL}
for _ in range(int(sizes[0])):
    generate(128, 2)
with torch.profiler.profile() as profiler:
    generate(128, 2)
print(profiler.key_averages().table())
"""
COUNT_PT2 = """
import collections, sys, torch
print(collections.Counter(node.target for node in torch.export.load(sys.argv[1]).graph.nodes))
"""
DOCTOR = f"""
import importlib.metadata as metadata, sys
for name in {[engine.distribution for engine in ENGINES]}:
    print([it.version for it in metadata.distributions(name=name)])
if sys.argv[1:]:
    import os, socket
    socket.create_connection(os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"][7:].split(":")).close()
    socket.create_server(("127.0.0.1", 0)).close()
"""
# Two tokens a run, since a log has no gaps between tokens to record.
IMPORT = """
import direct_sdk, json, sys
sdk = direct_sdk.DirectSdk()
for line in open(sys.argv[1]):
    json.loads(line.removeprefix("PyTorchObserver"))
    sdk.request(2)
sdk.flush()
"""
COMPARE = """
import json, sys, numpy, scipy.stats
base, new = (
    numpy.log([it["metric"]["benchmark_values"] for it in json.load(open(path))])
    for path in sys.argv[1:]
)
print(scipy.stats.ttest_ind(base, new, axis=1, equal_var=False, trim=0.2).confidence_interval())
"""


def cases(directory):
    """What it is, our arguments, and the bare script with its own."""
    yield "doctor", ["doctor", "--export", "stderr"], [DOCTOR]
    yield "doctor, trying a collector", ["doctor", "--export", "otlp"], [DOCTOR, "otlp"]

    for runs in (1, 10_000):
        log = directory / f"{runs}.log"
        log.write_text("".join(Run(after=5000 * at).json() for at in range(runs)))
        yield f"import, a log that is all runs: {runs:,}", ["import", log], [IMPORT, log]

    for count in (5, 5000):
        files = [side(directory, name, count) for name in ("base.json", "new.json")]
        yield f"compare, {count:,} records a side", ["compare", *files], [COMPARE, *files]

    for layers in (2, 500):
        module = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(layers)))
        torch.export.save(
            torch.export.export(module, (torch.ones(1, 4),)), pt2 := directory / "m.pt2"
        )
        yield f"ops, a .pt2 of {layers} layers", ["ops", pt2], [COUNT_PT2, pt2]

    tiny = models.save(directory / "tiny")
    for model, demo_model in ((tiny, tiny), (LARGE_MODEL, DEFAULT_MODEL)):
        name, sizes = Path(model).name, ("--prompt-tokens", 32, "--new-tokens", 8)
        yield f"ops, {name}", ["ops", model], [PROFILE, model, 0]
        yield f"ops --profile, {name}", ["ops", "--profile", model], [PROFILE, model, 6]
        yield f"bench, {name}", ["bench", model, *sizes], [BENCH, model, 32, 8]
        yield f"demo, {Path(demo_model).name}", ["demo", "--model", demo_model], [DEMO, demo_model]


def cpu_s():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def measure(*arguments):
    """Seconds on the clock and on the processors, its own children's included."""
    began, used = time.perf_counter(), cpu_s()
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return time.perf_counter() - began, cpu_s() - used


def main(directory, expected):
    for what, ours, bare in cases(directory):
        if expected and ours[0] not in expected:
            continue
        rounds = []
        while not rounds or (len(rounds) < SHORT_ROUNDS and rounds[0][0] + rounds[0][2] < SHORT_S):
            rounds.append((*measure("-m", "otel_llmstats", *ours), *measure("-c", *bare)))
        took, used, bare_took, bare_used = map(min, zip(*rounds, strict=True))
        ratios = f"{took / bare_took:.2f}×, in CPU time {used / bare_used:.2f}×"
        harness.report(what, f"{took:.2f} s against {bare_took:.2f} s: {ratios}")


if __name__ == "__main__":
    for model in (LARGE_MODEL, DEFAULT_MODEL):
        pretrained.load(model)
    os.environ["HF_HUB_OFFLINE"] = "1"  # they are fetched now, and a hub's delay is noise
    os.environ["OMP_NUM_THREADS"] = "1"  # more would spin, which counts as CPU time
    with tempfile.TemporaryDirectory() as temporary, harness.collector():
        main(Path(temporary), sys.argv[1:])
