"""Time per token of a real model with us on and off, beside the noise of off against off."""

import argparse
import random
import statistics
import time

import torch
import transformers
from harness import collector, finish, report

import otel_llmstats as llmstats

TOKENS = 32


def distilgpt2():
    torch.set_num_threads(1)
    return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), {}


def compiled_llama():
    config = transformers.LlamaConfig(
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=128_256,
        tie_word_embeddings=True,
    )
    with torch.device("cuda"):
        model = transformers.LlamaForCausalLM(config).to(torch.bfloat16).eval()
    return model, {"cache_implementation": "static"}  # which has `generate` compile the model


def change(pairs):
    """The mean change in percent, and half the width of its 95% interval."""
    changes = [(after / before - 1) * 100 for before, after in pairs]
    return statistics.fmean(changes), 1.96 * statistics.stdev(changes) / len(changes) ** 0.5


def main(cuda, rounds):
    model, options = compiled_llama() if cuda else distilgpt2()
    ids = torch.arange(100, 132, device=model.device)[None]
    options |= {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS, "pad_token_id": 0}

    def seconds(arm):
        (llmstats.instrument if arm == "on" else llmstats.uninstrument)()
        # The first call's export falls within the second, as in a busy service.
        model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        started = time.perf_counter()
        model.generate(ids, attention_mask=torch.ones_like(ids), **options).cpu()
        elapsed = time.perf_counter() - started
        llmstats.flush()
        return elapsed

    order, arms = random.Random(0), ["off", "off again", "on"]
    for arm in arms:
        seconds(arm)
    runs = [{arm: seconds(arm) for arm in order.sample(arms, 3)} for _ in range(rounds)]
    report(
        "per token, off", f"{statistics.median(run['off'] for run in runs) / TOKENS * 1e3:.2f} ms"
    )
    noise, noise_width = change((run["off"], run["off again"]) for run in runs)
    report("off against off", f"{noise:+.2f}% ± {noise_width:.2f}")
    ours, width = change((run["off"], run["on"]) for run in runs)
    limit = 0.5 if cuda else abs(noise) + noise_width
    report("on against off", f"{ours:+.2f}% ± {width:.2f}", ours <= limit, f"within {limit:.2f}%")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cuda", action="store_true", help="a compiled 1B Llama, random weights")
    parser.add_argument("--rounds", type=int, default=30)
    with collector():
        main(**vars(parser.parse_args()))
    finish()
