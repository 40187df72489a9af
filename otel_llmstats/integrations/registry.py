"""Applies each integration's patches when its engine's modules are imported, and undoes them."""

import pkgutil
from functools import partial
from types import ModuleType

from otel_llmstats.hooks.imports import ImportHooks
from otel_llmstats.integrations import ENGINES
from otel_llmstats.utils.patching import Patches

patches = Patches()
_import_hooks = ImportHooks()


def enable() -> None:
    hooks = {name: hook for engine in ENGINES for name, hook in engine.hooks.items()}
    _import_hooks.install({name: partial(_apply_hook, hook) for name, hook in hooks.items()})


def disable() -> None:
    _import_hooks.uninstall()
    patches.undo()


def _apply_hook(hook: str, module: ModuleType) -> None:
    pkgutil.resolve_name(f"otel_llmstats.integrations.{hook}")(module)
