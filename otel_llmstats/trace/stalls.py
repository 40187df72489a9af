"""How much of a request or a load was spent in compiles and long garbage collections."""

from bisect import bisect_right
from collections.abc import Iterable
from operator import itemgetter

from otel_llmstats import catalogue
from otel_llmstats.records import LoadRecord, Pause, RequestRecord


def get_stall_attributes(
    pauses: Iterable[Pause], record: RequestRecord, longest_interval_ns: tuple[int, int] | None
) -> dict[str, float]:
    """`longest_interval_ns` is on the clock of `record.token_timestamps_ns`."""
    intervals = []
    if record.first_token_ns is not None:
        intervals.append((catalogue.FIRST_TOKEN_STALLS, record.started_ns, record.first_token_ns))
    if longest_interval_ns and record.last_token_ns is not None and record.token_timestamps_ns:
        offset_ns = record.last_token_ns - record.token_timestamps_ns[-1]  # 0 except on a device
        started_ns, ended_ns = longest_interval_ns
        intervals.append((catalogue.WORST_GAP_STALLS, started_ns + offset_ns, ended_ns + offset_ns))

    attributes: dict[str, float] = {}
    for (compile_name, gc_name), started_ns, ended_ns in intervals:
        found = _find_pauses(pauses, started_ns, ended_ns)
        compile_ns = _get_covered_ns((it for it in found if it.cause == "compile"), started_ns)
        # A collection during a compile is part of that compile.
        gc_ns = _get_covered_ns(found, started_ns) - compile_ns
        attributes |= {compile_name: compile_ns / 1e9, gc_name: gc_ns / 1e9}
    return {name: duration_s for name, duration_s in attributes.items() if duration_s}


def subtract_compiles(pauses: Iterable[Pause], load: LoadRecord) -> LoadRecord:
    """Shortens the load by the time that its own thread spent compiling."""
    found = _find_pauses(pauses, load.started_ns, load.ended_ns)
    compiles = (it for it in found if it.cause == "compile" and it.thread == load.thread)
    return load._replace(ended_ns=load.ended_ns - _get_covered_ns(compiles, load.started_ns))


def _find_pauses(pauses: Iterable[Pause], started_ns: int, ended_ns: int) -> list[Pause]:
    """Those that ended in the interval; one that outlasted it on another thread did no harm."""
    snapshot = list(pauses)  # a collection may append at any moment
    first, last = (bisect_right(snapshot, ns, key=itemgetter(0)) for ns in (started_ns, ended_ns))
    return list(map(Pause._make, snapshot[first:last]))


def _get_covered_ns(pauses: Iterable[Pause], since_ns: int) -> int:
    """The length of the union of `pauses`, from `since_ns` on."""
    total_ns = 0
    for pause in sorted(pauses, key=lambda it: it.started_ns):
        total_ns += max(0, pause.ended_ns - max(pause.started_ns, since_ns))
        since_ns = max(since_ns, pause.ended_ns)
    return total_ns
