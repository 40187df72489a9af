"""Compiles a case's variants, with and without batch fusion, and checks that they agree."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterator
from time import perf_counter_ns
from typing import Any

from otel_llmstats.client import get_client
from otel_llmstats.integrations.compiler import counters
from otel_llmstats.tools.benchmark.plan import (
    Agreed,
    Case,
    Compiled,
    Event,
    Plan,
    Variant,
)
from otel_llmstats.tools.benchmark.target import CaseError, Runner, Target
from otel_llmstats.tools.errors import UsageError

# Of an output's largest value. Fusion changes the order of sums, and so their rounding.
TOLERANCE = 1e-4
HALF_TOLERANCE = 5e-2


class NotCompiledError(CaseError):
    pass


class OutputsDifferError(CaseError):
    pass


def inductor_options(plan: Plan) -> dict[Variant, dict[str, Any]]:
    options: dict[Variant, dict[str, Any]] = {variant: {} for variant in plan.variants}
    if plan.passes is None:
        return options
    from torch._inductor.fx_passes import group_batch_fusion as fusion

    # The others need kernels from FBGEMM that its public builds lack.
    stages = {
        f"{stage}_grad_fusion_options": [
            name
            for name in fusion.list_group_batch_fusions(pre_grad=stage == "pre")
            if name.startswith("batch_")
        ]
        for stage in ("pre", "post")
    }
    valid = [name for names in stages.values() for name in names]
    if unknown := [name for name in plan.passes if name not in valid]:
        raise UsageError(f"unknown fusion pass {unknown[0]!r}: choose from {', '.join(valid)}")
    options["compile"] = {stage: {} for stage in stages}
    options["compile+fusion"] = {
        stage: {name: {} for name in names if name in (plan.passes or valid)}
        for stage, names in stages.items()
    }
    return options


def compile_all(target: Target, case: Case, runners: dict[Variant, Runner]) -> Iterator[Event]:
    import torch

    if len(runners) > 1:
        # A compile that a cache serves runs no pass, and takes a fraction of the time.
        torch.compiler.config.force_disable_caches = True
        warnings.filterwarnings("ignore", "dynamo_pgo force disabled")
        _start_compiler(target.device)
    torch.compiler.reset()  # else the cases together reach the limit on recompiles
    outputs = []
    for variant, runner in runners.items():
        before, since_ns = counters.read(), perf_counter_ns()
        outputs.append(runner.output())
        took_ns = sum(
            ended_ns - started_ns
            for ended_ns, started_ns, cause, _ in list(get_client().pipeline.pauses)
            if cause == "compile" and started_ns >= since_ns
        )
        if not took_ns:
            raise NotCompiledError("torch compiled nothing for this case")
        work = counters.since(before)
        yield Compiled(case, variant, took_ns / 1e9, work.fusions)
    if len(outputs) > 1:
        half = target.dtype in ("float16", "bfloat16")
        yield Agreed(case, largest_difference(*outputs, half=half))


@functools.cache
def _start_compiler(device: Any) -> None:
    """Its first use takes many seconds more, which would all be put down to the first variant."""
    import torch

    def start_compiler(x: Any) -> Any:
        return x + 1

    torch.compile(start_compiler)(torch.ones(16, device=device))


def largest_difference(unfused: Any, fused: Any, *, half: bool = False) -> float:
    """Raises unless every tensor in the two outputs agrees."""
    import torch
    from torch.utils._pytree import tree_leaves

    sides = [[it for it in tree_leaves(side) if torch.is_tensor(it)] for side in (unfused, fused)]
    if not sides[0]:
        raise OutputsDifferError("the model returns no tensors, so there is nothing to check")
    if [it.shape for it in sides[0]] != [it.shape for it in sides[1]]:
        raise OutputsDifferError("the fused and unfused outputs have different shapes")
    largest = 0.0
    for expected, actual in zip(*sides, strict=True):
        if not expected.numel():
            continue
        allowed = 0.0
        if expected.is_floating_point() or expected.is_complex():
            share = HALF_TOLERANCE if half or expected.element_size() <= 2 else TOLERANCE
            allowed = share * float(expected.abs().nan_to_num(0, 0, 0).max())
        else:
            expected, actual = expected.long(), actual.long()
        alike = (expected == actual) | (expected.isnan() & actual.isnan())
        difference = float((expected - actual).abs().masked_fill(alike, 0).max())
        if not difference <= allowed:
            raise OutputsDifferError(
                f"fusion changes the outputs by {difference:.3g}, where {allowed:.3g} is allowed"
            )
        largest = max(largest, difference)
    return largest
