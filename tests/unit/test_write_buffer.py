import random

import pytest

from otel_llmstats.utils import buffer
from otel_llmstats.utils.buffer import BUFFER_SIZE, MAX_BURST_SIZE, WriteBuffer


@pytest.fixture
def clock(monkeypatch):
    """A list whose only item is the time in nanoseconds."""
    now_ns = [0]
    monkeypatch.setattr(buffer, "perf_counter_ns", lambda: now_ns[0])
    return now_ns


def test_a_burst_writes_one_batch_and_a_reader_gets_the_rest(clock):
    writes, written = WriteBuffer(), []

    def write(index):
        clock[0] += 50_000
        written.append(index)

    for index in range(256):
        clock[0] += 10_000
        writes.append_in_burst(write, index)
    assert len(written) == BUFFER_SIZE
    writes.drain()
    assert written == list(range(256))


@pytest.mark.parametrize("seed", range(5))
def test_every_write_runs_once_in_order_and_the_backlog_is_bounded(clock, seed):
    generator, writes, written = random.Random(seed), WriteBuffer(), []

    def write(index):
        clock[0] += 10**6
        written.append(index)

    for index in range(5000):
        clock[0] += generator.choices([0, 10**9], [2000, 1])[0]
        count_before = len(written)
        writes.append_in_burst(write, index)
        assert len(written) - count_before <= 2 * BUFFER_SIZE
        assert index + 1 - len(written) < MAX_BURST_SIZE
    writes.drain()
    assert written == list(range(5000))
