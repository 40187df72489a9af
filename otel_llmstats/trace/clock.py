"""Converts `perf_counter_ns` values to Unix time."""

from time import get_clock_info, perf_counter_ns, time_ns

# Before Python 3.13, Windows' wall clock ticks only every 16 ms.
_TOLERANCE_NS = max(100_000, 2e9 * get_clock_info("time").resolution)

_offset_ns = time_ns() - perf_counter_ns()


def get_unix_offset_ns() -> int:
    """The offset changes only when the wall clock is adjusted, so that spans nest exactly."""
    global _offset_ns
    before_ns = perf_counter_ns()
    offset_ns = time_ns() - before_ns
    if abs(offset_ns - _offset_ns) > _TOLERANCE_NS and perf_counter_ns() - before_ns < 10_000:
        _offset_ns = offset_ns  # the second test rules out a thread switch between the two clocks
    return _offset_ns
