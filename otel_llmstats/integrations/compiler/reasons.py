"""Why a function was compiled again, in words of our own.

Torch's reason is the source of the guard that failed. It quotes the program's values, lines of
its code and whole paths, so none of it is passed on: only sizes, types and variables' names.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable

UNKNOWN = "a guard failed"
MAX_REASONS = 3
MAX_GUARD_CHARS = 2000

# Their keys and indexes are names in the code. Any other container's may be a user's data.
_NAMED_BY_CODE = frozenset({"G", "args", "kwargs", "_modules", "_parameters", "_buffers"})

_TENSOR = r"tensor '(?P<place>.+?)' "
_FROM_TO = r"\. expected (?P<was>\w+), actual (?P<now>\w+)"
_AT = r" mismatch at index (?P<index>\d+)"
_WORDINGS = {
    _TENSOR + "size" + _AT + _FROM_TO: "{place} dimension {index} changed from {was} to {now}",
    _TENSOR + "stride" + _AT + _FROM_TO: "{place} stride {index} changed from {was} to {now}",
    _TENSOR + "rank mismatch" + _FROM_TO: "{place} changed from {was} to {now} dimensions",
    _TENSOR + "dtype mismatch" + _FROM_TO: "{place} changed from {was} to {now}",
    _TENSOR + "requires_grad mismatch": "{place}.requires_grad changed",
    _TENSOR + "dispatch key set mismatch": "{place} changed its device or autograd mode",
    _TENSOR + "Tensor device index mismatch": "{place} changed its device",
    r"expected type of '(?P<place>.+?)' to be a tensor": "{place} is no longer a tensor",
    r"___check_type_id\((?P<place>.+?), \d+\)": "the type of {place} changed",
    r"Duplicate tensor": "one tensor is now passed in two places",
    r"KeyError on (?P<place>.+)": "{place} is gone",
    r"GLOBAL_STATE changed: (?P<states>[a-z_\d ]+?) *$": "torch's {states} changed",
    r"BACKEND_MATCH": "the backend changed",
    r"Cache line invalidated": "an object that it was compiled for is gone",
}


def explain(failures: Iterable[str]) -> str:
    """Takes torch's reason for passing over each of the function's earlier graphs."""
    distinct = list(dict.fromkeys(map(_explain_one, failures)))
    return "; ".join(distinct[:MAX_REASONS])


def _explain_one(reason: str) -> str:
    guard = re.sub(r"^[\d/!?-]+: ", "", reason.partition("\n")[0])[:MAX_GUARD_CHARS]
    for pattern, wording in _WORDINGS.items():
        if found := re.match(pattern, guard):
            words = found.groupdict()
            if "place" in words:
                words["place"] = _format_access_path(_parse(words["place"])) or "an input"
            return wording.format(**words)
    return _describe_expression(_parse(guard)) or UNKNOWN


def _parse(source: str) -> ast.expr | None:
    try:
        return ast.parse(source, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _describe_expression(node: ast.AST | None) -> str | None:
    """Describes the first thing that the guard looks at; what it expected there is left out."""
    match node:
        case None:
            return None
        case ast.Subscript(
            ast.Call(ast.Attribute(tensor, "size" | "stride" as what)), ast.Constant(int(index))
        ):
            axis = f"{'dimension' if what == 'size' else what} {index}"
            return (
                f"{_format_access_path(tensor) or 'an input'} {axis} is outside the compiled range"
            )
        case ast.Call(ast.Name("len"), [subject]):
            return f"the length of {_format_access_path(subject) or 'an input'} changed"
        case ast.Call(ast.Attribute(subject), []):
            return _describe_expression(subject)
        case ast.Call(_, arguments):
            return next(filter(None, map(_describe_expression, arguments)), None)
    if place := _format_access_path(node):
        return f"{place} changed"
    return next(filter(None, map(_describe_expression, ast.iter_child_nodes(node))), None)


def _format_access_path(node: ast.AST | None) -> str | None:
    """A variable and the way into it, such as `self.layers[...].weight`."""
    match node:
        case ast.Name(name):
            return name
        case ast.Attribute(owner, name) if place := _format_access_path(owner):
            return f"{place}.{name}"
        case ast.Subscript(owner, key) if place := _format_access_path(owner):
            outer, _, container = place.rpartition(".")
            if container not in _NAMED_BY_CODE or not isinstance(key, ast.Constant):
                return f"{place}[...]"
            if container == "args":
                return f"{place}[{key.value if type(key.value) is int else '...'}]"
            if outer and not container.startswith("_"):
                return f"{place}[...]"
            return f"{outer}.{key.value!s}".lstrip(".")
    return None
