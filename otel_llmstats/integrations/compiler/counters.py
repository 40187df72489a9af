"""What inductor did, read from torch's counters. Nothing here imports the compiler."""

from __future__ import annotations

import sys
from collections import Counter
from typing import Literal, NamedTuple

_FUSION_PREFIXES = ("batch_", "group_")  # each such counter is named after its pass


class Work(NamedTuple):
    """What the compiles between two readings did."""

    cache: Literal["hit", "miss", "partial"] | None  # None if no cache was asked
    # Fused groups by pass. None after any cache hit: a cached compile does not run the passes,
    # so that is "unknown", whereas an empty dict says that none fired.
    fusions: dict[str, int] | None


def read() -> Counter[str]:
    """The counters as they stand, to be given to `since` later."""
    utils = sys.modules.get("torch._dynamo.utils")
    return Counter(utils.counters.get("inductor") if utils else None)


def since(before: Counter[str]) -> Work:
    added = read() - before
    missed = added["fxgraph_cache_miss"] or added["fxgraph_cache_bypass"]
    if added["fxgraph_cache_hit"]:
        return Work("partial" if missed else "hit", None)
    fusions = {name: added[name] for name in sorted(added) if name.startswith(_FUSION_PREFIXES)}
    return Work("miss" if missed else None, fusions)
