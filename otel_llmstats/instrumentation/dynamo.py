"""Has torch.compile treat a timer as `contextlib.nullcontext`.

Dynamo breaks its graph at any user-defined context manager that was created outside the compiled
code. There is no public way to prevent that; if this private one disappears, the break returns.
"""

import sys
from typing import Any

from otel_llmstats.hooks.imports import ImportHooks
from otel_llmstats.utils.patching import Function, Patches

_patches = Patches()
_import_hooks = ImportHooks()


def is_compiling() -> bool:
    """True in code that torch.compile is tracing."""
    return "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()


def install(context_manager_class: type) -> None:
    def patch_builder(builder: Any) -> None:
        def wrap(wrap_user_defined: Function) -> Function:
            def wrapper(self: Any, value: object) -> Any:
                if type(value) is not context_manager_class:
                    return wrap_user_defined(self, value)
                self.install_guards(builder.GuardBuilder.TYPE_MATCH)
                return builder.NullContextVariable(source=self.source)

            return wrapper

        if hasattr(builder, "NullContextVariable"):
            _patches.apply(builder, "VariableBuilder.wrap_user_defined", wrap)

    _import_hooks.install({"torch._dynamo.variables.builder": patch_builder})


def is_installed() -> bool:
    return _import_hooks.is_installed


def uninstall() -> None:
    _import_hooks.uninstall()
    _patches.undo()
