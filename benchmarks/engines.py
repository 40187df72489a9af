"""The CPU time that we add to a real engine's call, against the same telemetry by direct SDK calls.

Calls with us on and off come in pairs, in random order; the figure is their median difference.
The tiny models make it visible: on a real model it is a far smaller share. *Caller* includes the
engine's own loop thread, if it has one. By sdk runs after each pair, so it starts with cold
caches as we do, but records its tokens in a hot loop, which flatters it.
"""

import gc
import os
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import real_engines
from direct_sdk import DirectSdk
from harness import collector, finish, report

import otel_llmstats as llmstats
from otel_llmstats import testing

sys.path.insert(0, str(Path(__file__).parents[1]))

LENGTHS = 4, 128
SECONDS_A_CASE, FEWEST_PAIRS = 7, 12


def other_threads():
    return set(threading.enumerate()) - {threading.current_thread()}


def cpu_s(threads):
    return sum(time.clock_gettime(time.pthread_getcpuclockid(it.ident)) for it in threads)


def cost_s(work):
    started = time.process_time()
    work()
    return time.process_time() - started


def median_and_width(values):
    """The median, and half the width of its 95% interval, whatever the distribution."""
    ordered = sorted(values)
    outside = max(0, round(len(ordered) / 2 - 0.98 * len(ordered) ** 0.5) - 1)
    return statistics.median(ordered), (ordered[-1 - outside] - ordered[outside]) / 2


class Bench:
    def __init__(self, engine):
        self._engine = engine
        before = other_threads()
        self._hand = DirectSdk()
        self._hand_threads = other_threads() - before

    def _call(self, call, tokens, on):
        """The call's CPU time, and the part of it in forward passes."""
        # Both ways in either arm, since patching a class discards what Python had cached of it.
        for switch in (llmstats.instrument, llmstats.uninstrument)[:: -1 if on else 1]:
            switch()
        background, forward = other_threads(), self._engine.forward_s
        started = -cpu_s(background) + time.process_time()
        produced = call(tokens)
        spent = time.process_time() - cpu_s(background) - started
        assert produced == tokens, produced
        return spent, self._engine.forward_s - forward

    def _by_hand(self, requests, tokens):
        started = time.thread_time()
        for _ in range(requests):
            self._hand.request(tokens)
        return time.thread_time() - started

    def _background_s(self):
        """CPU time so far off the caller's thread: ours, and by direct SDK calls."""
        return [cpu_s(other_threads() - self._hand_threads), cpu_s(self._hand_threads)]

    def _flush_s(self):
        """Less an empty flush, since metrics are exported by the minute and not by the call."""
        flushes = lambda: llmstats.flush(60), self._hand.flush
        return [cost_s(flush) - cost_s(flush) for flush in flushes]

    def compare(self, what, requests, call, tokens):
        order, alone, added, direct_sdk = random.Random(0), [], [], []

        def one_round():
            pair = {on: self._call(call, tokens, on) for on in order.sample((False, True), 2)}
            (off, off_forward), (on, on_forward) = pair[False], pair[True]
            alone.append(off)
            # The forward passes are the same work in both, so they show how the CPU's speed moved.
            added.append(on * (off_forward / on_forward if on_forward else 1) - off)
            direct_sdk.append(self._by_hand(requests, tokens))

        with testing.capture() as telemetry:  # an adapter that saw nothing would look cheap
            self._call(call, tokens, on=True)
            assert len(telemetry.requests()) == requests
        one_round()  # to warm up
        self._flush_s()
        gc.freeze()  # continuous batching collects at every call, which is slow with torch loaded
        before, deadline = self._background_s(), time.monotonic() + SECONDS_A_CASE
        while len(added) <= FEWEST_PAIRS or time.monotonic() < deadline:
            one_round()
        our_rest, their_rest = (
            (after - start + flush) / len(added[1:])
            for start, after, flush in zip(
                before, self._background_s(), self._flush_s(), strict=True
            )
        )
        ours, width = median_and_width(added[1:])
        whole, theirs = statistics.median(alone[1:]), statistics.median(direct_sdk[1:])
        report(f"{what}, {tokens} tokens", f"{whole * 1e6:,.0f} µs alone, {len(added) - 1} pairs")
        for side, cost, baseline in (
            ("caller", ours, theirs),
            ("process", ours + our_rest, theirs + their_rest),
        ):
            figure = f"{cost * 1e6:+,.0f} ± {width * 1e6:,.0f} µs, {cost / whole:+.1%}"
            report(
                f"  {side}",
                f"{figure}; {cost / baseline:.2f} of {baseline * 1e6:,.0f} by direct SDK calls",
            )


def time_engine(name, *files):
    llmstats.instrument()
    engine = getattr(real_engines, name)(*files)
    bench = Bench(engine)
    for case in engine.cases():
        for tokens in LENGTHS:
            bench.compare(*case, tokens)


def main(directory):
    """Each engine in a process of its own; llama-cpp-python in the tests' environment for it."""
    from tests.utils import executorch, llama_cpp

    commands = [
        [sys.executable, __file__, "Generate"],
        [sys.executable, __file__, "Batching"],
        [sys.executable, __file__, "ExecuTorch", *executorch.save_multimodal(directory)],
        [llama_cpp.python(), __file__, "LlamaCpp", llama_cpp.save(directory)],
    ]
    for command in commands:
        done = subprocess.run(command, stderr=subprocess.PIPE, text=True)
        if done.returncode or "llmstats warning" in done.stderr:
            report(command[2], done.stderr, False, "no error or warning")


if __name__ == "__main__":
    if sys.argv[1:]:
        sys.stdout = os.fdopen(os.dup(1), "w")
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # ExecuTorch prints every token
        with collector():
            time_engine(*sys.argv[1:])
    else:
        with tempfile.TemporaryDirectory() as name:
            main(Path(name))
    finish()
