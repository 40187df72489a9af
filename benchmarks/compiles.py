"""What watching costs: for each garbage collection, and for each torch.compile compilation."""

import gc
import statistics
import time
import timeit
from collections import deque

import harness
import torch

import otel_llmstats
from otel_llmstats.hooks import garbage_collection

ROUNDS = 30


def collection_ns(watched):
    gc.callbacks.clear()
    if watched:
        garbage_collection.install(deque(maxlen=1))
    return min(timeit.repeat(lambda: gc.collect(0), number=10_000, repeat=5)) * 1e5


def compile_s(watched):
    (otel_llmstats.instrument if watched else otel_llmstats.uninstrument)()
    torch._dynamo.reset()
    function = torch.compile(lambda x: x * 2, backend="eager")  # the shortest that there is
    started = time.perf_counter()
    function(torch.ones(2))
    return time.perf_counter() - started


def main():
    with harness.collector():
        added_ns = collection_ns(True) - collection_ns(False)
        harness.report("added to a garbage collection", f"{added_ns:.0f} ns")
        compile_s(True)
        pairs = [(compile_s(False), compile_s(True)) for _ in range(ROUNDS)]
        plain_ms = statistics.median(plain for plain, _ in pairs) * 1e3
        ratio = statistics.median(watched / plain for plain, watched in pairs)
        harness.report(f"a compile of {plain_ms:.0f} ms, watched against not", f"{ratio:.3f}×")
    harness.finish()


if __name__ == "__main__":
    main()
