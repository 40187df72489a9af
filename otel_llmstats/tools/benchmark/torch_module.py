"""Any torch module, from a function of the user's that returns it with example inputs."""

from __future__ import annotations

import importlib
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, override

import torch
from torch.utils._pytree import tree_map_only

import otel_llmstats
from otel_llmstats.instrumentation.timer import Timing
from otel_llmstats.tools.benchmark import compilation, machine
from otel_llmstats.tools.benchmark.plan import Case, Plan, Variant
from otel_llmstats.tools.benchmark.target import NotMeasuredError, Runner, Target, settle
from otel_llmstats.tools.errors import UsageError
from otel_llmstats.tools.results import CALL_TIME

SAMPLE_S = 0.02  # a sample is the mean of as many calls as fill this


class Model(Target):
    distributions = ("torch",)

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        machine.set_up_torch(self)
        if self.device.type == "mps":
            raise UsageError("a module cannot be timed on mps: add --device cpu")
        self._options = compilation.inductor_options(plan)

    @override
    def load(self) -> None:
        source, _, name = self.plan.model.rpartition(":")
        directory = os.getcwd()
        if source.endswith(".py"):
            directory, source = str(Path(source).absolute().parent), Path(source).stem
        sys.path.insert(0, directory)
        try:
            self._factory = getattr(importlib.import_module(source), name)
            sizes = {"batch_size": 1} if self.plan.cases[0].batch else {}
            inspect.signature(self._factory).bind(**sizes)
        except Exception as error:
            cause = f"{type(error).__name__}: {self.explain(error)}"
            raise UsageError(f"cannot call {self.plan.model}: {cause}") from None

    @override
    def runners(self, case: Case) -> dict[Variant, Runner]:
        torch.manual_seed(0)
        match self._factory(**({"batch_size": case.batch} if case.batch else {})):
            case (torch.nn.Module() as module, inputs):
                pass
            case _:
                raise UsageError(f"{self.plan.model} must return (module, example inputs)")
        dtype = self.plan.dtype and getattr(torch, self.plan.dtype)
        module = module.to(self.device, dtype).eval()
        types = (it.dtype for it in module.parameters() if it.is_floating_point())
        self.dtype = str(next(types, "")).removeprefix("torch.") or None
        inputs = tree_map_only(
            torch.Tensor,
            lambda it: it.to(self.device, dtype if it.is_floating_point() else None),
            inputs,
        )
        return {
            variant: _Calls(
                f"{self.plan.name} {variant}".strip(),
                torch.compile(module, dynamic=False, options=options) if variant else module,
                inputs,
                self.device,
            )
            for variant, options in self._options.items()
        }


class _Calls(Runner):
    def __init__(self, name: str, module: Callable[..., Any], inputs: Any, device: Any) -> None:
        self._name, self._module, self._device = name, module, device
        self._kwargs = inputs if isinstance(inputs, Mapping) else {}
        self._args = (
            () if self._kwargs else inputs if isinstance(inputs, tuple | list) else [inputs]
        )
        self._count = 0

    @override
    def output(self) -> Any:
        # Copies, since a module may change its inputs, and both variants must get the same.
        args, kwargs = tree_map_only(torch.Tensor, torch.clone, (self._args, self._kwargs))
        return self._module(*args, **kwargs)

    @override
    def sample(self) -> dict[str, float]:
        if not self._count:
            self._time(1)  # a first call is slow
            self._count = 1
            while self._time(self._count) < SAMPLE_S:
                self._count *= 10
        return {CALL_TIME: self._time(self._count) / self._count * 1e3}

    def _time(self, count: int) -> float:
        timings: list[Timing] = []
        module, args, kwargs = self._module, self._args, self._kwargs
        name = f"{self._name} ×{count}"
        with otel_llmstats.gpu_timer(name, device=self._device, callback=timings.append):
            for _ in range(count):
                module(*args, **kwargs)
        settle()
        if not timings:
            raise NotMeasuredError(f"the timer gave no result on {self._device}")
        return timings[0].duration_s
