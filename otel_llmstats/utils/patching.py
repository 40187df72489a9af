"""Replaces functions of other libraries, and restores them."""

import functools
import types
from collections.abc import Callable, Mapping
from typing import Any, override

import wrapt

type Function = Callable[..., Any]
type Wrap = Callable[[Function], Function]


class Patches:
    """A set of replacements that is undone together.

    Replacements are plain functions, not proxies, so that bound methods still pickle, torch's
    compiler sees what it expects, and a per-token hook costs one call.
    """

    def __init__(self) -> None:
        self.active = False
        self.on_undo: list[Callable[[], object]] = []
        self._applied: dict[tuple[Any, str], tuple[Any, Any]] = {}

    @override
    def __reduce__(self) -> tuple[type["Patches"], tuple[()]]:
        """cloudpickle copies some wrappers by value. Such a copy only calls the original."""
        return Patches, ()

    def apply(self, target: object, path: str, wrap: Wrap) -> bool:
        """Replaces `Class.method` or `function` with `wrap(original)`; false if it is missing."""
        try:
            owner, name, original = wrapt.resolve_path(target, path)
        except AttributeError:
            return False
        self.active = True
        if (owner, name) not in self._applied:
            replacement: Any
            if isinstance(original, (classmethod, staticmethod)):
                function = original.__func__
                replacement = type(original)(functools.wraps(function)(wrap(function)))
            else:
                replacement = functools.wraps(original)(wrap(original))
                if isinstance(owner, types.ModuleType):  # pickle looks it up in this module
                    replacement.__module__ = owner.__name__
            self._applied[owner, name] = original, replacement
            wrapt.apply_patch(owner, name, replacement)
        return True

    def apply_all(self, target: object, required: Mapping[str, Wrap]) -> str | None:
        """Applies every patch in `required`, or none if a path is missing; returns that path."""
        for path in required:
            try:
                wrapt.resolve_path(target, path)
            except AttributeError:
                return path
        for path, wrap in required.items():
            self.apply(target, path, wrap)
        return None

    def undo(self) -> None:
        """A replacement that other code has wrapped must stay; it sees `active` become false."""
        self.active = False
        for (owner, name), (original, replacement) in list(self._applied.items()):
            if vars(owner).get(name) is replacement:
                wrapt.apply_patch(owner, name, original)
                del self._applied[owner, name]
        for callback in self.on_undo:
            callback()
