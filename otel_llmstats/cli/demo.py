"""`demo`: load a real model, generate, and show the breakdown."""

from __future__ import annotations

import argparse

import otel_llmstats
from otel_llmstats.cli import options, outputs

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def add_to(commands: options.Commands) -> None:
    summary = "load a real model, generate, and show where the time went"
    parser = commands.add_parser("demo", help=summary, description=summary)
    parser.add_argument(
        "--model", default=DEFAULT_MODEL, help="a hub name or a directory (default: %(default)s)"
    )
    parser.add_argument(
        "--keep-going",
        action="store_true",
        help="then make varied requests until Ctrl-C, to fill the dashboards",
    )
    options.add_telemetry_options(parser)
    parser.set_defaults(main=main)


def main(args: argparse.Namespace) -> int:
    options.require("transformers", "transformers", "torch")
    otel_llmstats.configure(**options.telemetry_arguments(args))
    otel_llmstats.instrument()
    from otel_llmstats.tools import demo, pretrained

    model, tokenizer = pretrained.load(args.model)
    for prompt, new_tokens in demo.PROMPTS:
        outputs.show(f"> {prompt}\n{demo.reply(model, tokenizer, prompt, new_tokens)}")
        otel_llmstats.flush(1)  # so that each line follows its reply
    if args.keep_going:
        outputs.show("\nMaking varied requests until Ctrl-C; a few are broken off on purpose.")
        for summary in demo.traffic(model, tokenizer):
            outputs.show(summary)
    return 0
