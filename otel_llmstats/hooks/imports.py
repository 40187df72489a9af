"""Calls back when a module has been imported."""

import sys
from collections.abc import Callable, Mapping
from types import ModuleType

import wrapt

from otel_llmstats.utils import errors

type Callback = Callable[[ModuleType], object]


class ImportHooks:
    """wrapt cannot remove a post-import hook, so after `uninstall` it stays and does nothing."""

    def __init__(self) -> None:
        self.is_installed = False
        self._callbacks: Mapping[str, Callback] = {}
        self._registered: set[str] = set()

    def install(self, callbacks: Mapping[str, Callback]) -> None:
        """`callbacks` are by module name. Those of modules already imported are called at once."""
        self.is_installed, self._callbacks = True, callbacks
        for name in callbacks:
            if name in sys.modules or name not in self._registered:
                self._registered.add(name)
                wrapt.register_post_import_hook(self._on_import, name)

    def uninstall(self) -> None:
        self.is_installed, self._callbacks = False, {}

    @errors.capture_internal_exceptions  # an exception would fail the application's import
    def _on_import(self, module: ModuleType) -> None:
        if callback := self._callbacks.get(module.__name__):
            callback(module)
