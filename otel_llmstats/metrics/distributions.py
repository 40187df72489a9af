"""Many durations at once: inter-token latencies, and the results of timers."""

from array import array
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate, compress, repeat
from operator import itemgetter, mul, sub
from typing import NamedTuple

MAX_BATCHED_TIMESTAMPS = 16_384  # they are counted in one call, which holds the GIL
MIN_BATCHED_REQUESTS = 8  # fewer are faster to sort one by one


class Distribution(NamedTuple):
    """One or more sorted durations, each of which may stand for several equal ones."""

    values_ns: Sequence[int]
    sum_ns: int
    ranks: Sequence[int]  # the count before each value, followed by the total count

    def count_buckets(self, boundaries: Sequence[float], counts: list[int]) -> None:
        """Adds the durations to `counts`, whose upper `boundaries` are in seconds."""
        values_ns, _, ranks = self
        last_index = bisect_left(boundaries, values_ns[-1] / 1e9)
        counted = 0
        for index in range(bisect_left(boundaries, values_ns[0] / 1e9), last_index):
            rank = ranks[bisect_right(values_ns, round(boundaries[index] * 1e9))]
            counts[index] += rank - counted
            counted = rank
        counts[last_index] += ranks[-1] - counted


def create_distribution(sorted_ns: Sequence[int], sum_ns: int) -> Distribution:
    return Distribution(sorted_ns, sum_ns, range(len(sorted_ns) + 1))


def get_differences(timestamps_ns: Sequence[int]) -> Iterator[int]:
    return map(sub, timestamps_ns[1:], timestamps_ns)


def get_latencies(timestamps_ns: Sequence[int]) -> Distribution:
    """The inter-token latencies of two or more timestamps."""
    total_ns = timestamps_ns[-1] - timestamps_ns[0]
    return create_distribution(sorted(get_differences(timestamps_ns)), total_ns)


def find_longest_interval(timestamps_ns: Sequence[int]) -> tuple[int, int]:
    latencies_ns = list(get_differences(timestamps_ns))
    index = latencies_ns.index(max(latencies_ns))
    return timestamps_ns[index], timestamps_ns[index + 1]


class TimestampBatch:
    """Holds the timestamps of concurrent requests, to compute their latencies together."""

    def __init__(self) -> None:
        self._requests: list[array[int]] = []
        self._timestamp_count = 0

    def add(self, timestamps_ns: Sequence[int]) -> list[Distribution]:
        """Takes two or more timestamps. Returns the latencies of the requests that they evict."""
        requests = self._requests
        is_full = self._timestamp_count + len(timestamps_ns) > MAX_BATCHED_TIMESTAMPS
        evicted = (
            self.take() if requests and (is_full or timestamps_ns[0] > requests[0][-1]) else []
        )
        packed = timestamps_ns if type(timestamps_ns) is array else array("q", timestamps_ns)
        self._requests.append(packed)
        self._timestamp_count += len(timestamps_ns)
        return evicted

    def take(self) -> list[Distribution]:
        requests, self._requests, self._timestamp_count = self._requests, [], 0
        if len(requests) < MIN_BATCHED_REQUESTS:
            return list(map(get_latencies, requests))
        return list(_get_shared_latencies(requests))


def _get_shared_latencies(requests: list[array[int]]) -> Iterator[Distribution]:
    """Computes each step's latency once, weighted by the number of requests in that step."""
    steps_ns = array("q")
    size_changes: Counter[int] = Counter()  # by step index
    for timestamps_ns in sorted(requests, key=itemgetter(0)):
        known_count = len(steps_ns)
        first_index = bisect_left(steps_ns, timestamps_ns[0])
        steps_ns += timestamps_ns[known_count - first_index :]
        if steps_ns[first_index : first_index + len(timestamps_ns)] == timestamps_ns:
            size_changes[first_index] += 1
            size_changes[first_index + len(timestamps_ns) - 1] -= 1
        else:  # it skipped a step, or ran in another batch
            del steps_ns[known_count:]
            yield get_latencies(timestamps_ns)
    sizes = list(accumulate(map(size_changes.get, range(len(steps_ns) - 1), repeat(0))))
    weighted = compress(zip(get_differences(steps_ns), sizes, strict=True), sizes)
    latencies_ns, weights = zip(*sorted(weighted, key=itemgetter(0)), strict=True)
    yield Distribution(
        latencies_ns, sum(map(mul, latencies_ns, weights)), [0, *accumulate(weights)]
    )
