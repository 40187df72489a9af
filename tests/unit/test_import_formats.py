"""What each kind of log line means."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from otel_llmstats import catalogue
from otel_llmstats.records import LoadRecord, RequestRecord
from otel_llmstats.tools.log_import.importer import Importer
from tests.utils.logs import EPOCH_MS, Run, llama_cli, llama_task

RUN = Run()
NOISE = "05-01 10:00:00.000   300   301 D Other: nothing to see\n"


class Read(Importer):
    def __init__(self, *logs, block=1 << 18):
        self.records, self.skipped_lines = [], []
        super().__init__(lambda record, dated: self.records.append(record))
        for log in logs:
            data = log if isinstance(log, bytes) else log.encode()
            self.read("log", (data[at : at + block] for at in range(0, len(data), block)))
        self.finish()
        self.requests = [it for it in self.records if isinstance(it, RequestRecord)]
        self.loads_s = [it.duration_s for it in self.records if isinstance(it, LoadRecord)]

    def skip(self, line_number, what):
        self.skipped_lines.append(line_number)


def figures(request):
    found = (
        request.input_tokens,
        request.output_tokens,
        request.derived.prefill_rate,
        request.derived.decode_rate,
    )
    return tuple(it and round(it, 6) for it in found)


def lines(text, start=None, stop=None):
    return "".join(text.splitlines(True)[start:stop])


@pytest.mark.parametrize(
    "logs",
    [
        [RUN.json()],
        [RUN.report()],
        [RUN.json() + RUN.report()],
        [RUN.report() + RUN.json()],
        [RUN.report(), RUN.json()],
        [lines(RUN.report(), 0, 3) + RUN.json() + lines(RUN.report(), 3)],
        [RUN.json() + lines(RUN.report(), 0, 3)],
        [(RUN.json() + RUN.report()) * 2],
        [RUN.report(), RUN.report()],
        ["".join(line * 2 for line in RUN.report().splitlines(True))],
        [RUN.report().replace("\n", "\n" + NOISE * 20)],
        [f"The end.{RUN.json().strip()}' and more"],
        [RUN.json(prefill_token_per_sec=50, decode_token_per_sec=25, a_later_key=[1])],
        ["+ grep PyTorchObserver out\n" + 'PyTorchObserver {"type": "NET"}\n' + RUN.json()],
    ],
    ids=range(14),
)
def test_an_executorch_run_and_its_load_count_once(logs):
    read = Read(*logs)
    [request] = read.requests
    assert figures(request) == (20, 51, 50, 25)
    assert (request.duration_s, request.derived.time_to_first_token_s) == (2.4, 0.4)
    assert (request.derived.time_per_output_token_s, request.sampling_s) == (0.04, 0.03)
    assert (read.loads_s, read.skipped_lines) == ([1.5], [])


@pytest.mark.parametrize("form", [Run.json, Run.report])
def test_runs_with_the_same_figures_are_apart_and_a_new_runner_is_a_new_load(form):
    runs = RUN, Run(after=5000), Run(load=1400, loaded_at=EPOCH_MS + 60_000, after=7)
    read = Read("".join(map(form, runs)))
    assert (len(read.requests), read.loads_s) == (3, [1.5, 1.4])


def test_a_late_first_token_stamp_leaves_the_runners_rates():
    [request] = Read(RUN.json(first_token_ms=EPOCH_MS + 440)).requests
    assert (figures(request), request.derived.time_to_first_token_s) == ((20, 51, 50, 25), 0.44)


def test_a_speech_runner_counts_every_token_and_no_prompt():
    assert figures(*Read(Run(prompt=0).json()).requests) == (None, 50, None, 25)


@pytest.mark.parametrize(
    "log",
    [
        Run(prefill=0, decode=0, load=0).report(),
        RUN.json(inference_start_ms=0, model_load_start_ms=0),
        RUN.json(inference_end_ms=0, model_load_end_ms=0),
        RUN.json(inference_start_ms=None, model_load_end_ms=1e300),
        Run(prefill=EPOCH_MS, load=-EPOCH_MS).report(),
    ],
    ids=range(5),
)
def test_unset_stamps_give_counts_and_no_times(log):
    [request] = Read(log).records
    assert figures(request) == (20, 51, None, None)
    assert not request.timed
    assert (
        request.derived.prefill_s,
        request.derived.time_to_first_token_s,
        request.sampling_s,
    ) == (None,) * 3


def test_a_phase_under_a_millisecond_is_absent():
    log = Run(prefill=0).json() + Run(decode=0).json() + Run(generated=0, decode=1).json()
    assert [(it.derived.prefill_s, it.derived.decode_s) for it in Read(log).requests] == [
        (None, 2),
        (0.4, None),
        (0.4, None),
    ]


@pytest.mark.parametrize("form", [Run.json, Run.report])
@pytest.mark.parametrize(
    ("printed", "own"),
    [
        ([30, 61, 90], [30, 31, 29]),
        ([30, 31, 29], [30, 31, 29]),
        ([30, 61, 28, 60], [30, 31, 28, 32]),
        ([2**38, 2**38 + 30], [None, 30]),
    ],
)
def test_sampling_totals_become_each_runs_own(form, printed, own):
    log = "".join(form(Run(sampling=total, after=5000 * at)) for at, total in enumerate(printed))
    assert [it.sampling_s for it in Read(log).requests] == [ms and ms / 1e3 for ms in own]


def test_a_total_that_includes_a_lost_run_is_left_out():
    first, lost, third = (Run(sampling=30 * n, after=5000 * n) for n in (1, 2, 3))
    read = Read(first.json() + lost.json()[:60] + "\n" + lost.report() + third.json())
    assert [it.sampling_s for it in read.requests] == [0.03, None, None]
    assert read.loads_s == [1.5]


def test_gpu_memory_and_model_execution():
    extra = {"gpu_total_bytes": 2**34, "gpu_free_after_load_bytes": 2**64 - 1}
    log = RUN.json(**extra, gpu_peak_usage_mb=2.5, aggregate_model_execution_time_ms=2300)
    assert Read(RUN.report() + log).requests[0].details == {
        catalogue.GPU_TOTAL: 2**34,
        catalogue.GPU_PEAK: 5 * 2**19,
        catalogue.EXECUTION_TIME: 2.3,
    }


@pytest.mark.parametrize(
    "cut",
    [
        Run(prompt=7).json()[:70] + "\n",
        Run(prompt=7).json()[:22] + "\n",
        Run().json(prompt_tokens=-1),
        lines(Run(prompt=7).report(), 0, 4),
        lines(Run(prompt=7).report(), 2),
        lines(Run(prompt=7).report(), 0, 2) + lines(Run(prompt=7).report(), 3),
        lines(llama_cli(load=9), 0, 2),
        lines(llama_cli(load=9), 2),
    ],
    ids=range(8),
)
@pytest.mark.parametrize("whole", [RUN.report(), llama_cli()], ids=["executorch", "llama.cpp"])
def test_a_cut_off_run_is_skipped_with_its_line_number(cut, whole):
    first, last = Read(NOISE + cut + whole), Read(whole + NOISE * 10_000 + cut)
    assert (len(first.requests), first.skipped_lines) == (1, [2])
    assert (len(last.requests), last.skipped_lines) == (1, [whole.count("\n") + 10_001])


@pytest.mark.parametrize(
    "whole", [RUN.report() + RUN.json(), RUN.json() + RUN.report()], ids=range(2)
)
def test_a_cut_off_run_is_not_taken_for_the_like_one_before_it(whole):
    assert Read(whole + lines(Run(after=5000).report(), 0, 2)).skipped_lines == [9]


def test_the_command_line_leaves_out_the_first_token_and_the_server_does_not():
    for log in (llama_cli(), llama_cli().replace(".", ","), llama_task(0)):
        [request] = Read(log, log).requests
        assert figures(request) == (8, 26, 40, 25)
    assert request.details == {"llmstats.decode.printed_tokens_per_second": 26}


def test_a_one_token_reply_has_no_decode_rate():
    for log in (llama_cli(decode=(0, 1)), llama_task(0, decode=(0, 1))):
        assert figures(*Read(log).requests) == (8, 1, 40, None)


def test_cached_prompts():
    read = Read(
        llama_task(0, cached=30)
        + "Llama.generate: 5 prefix-match hit, remaining 8 prompt tokens to eval\n"
        + llama_cli()
        + "Llama.generate: 9 prefix-match hit, remaining 1 prompt tokens to eval\n"
        + llama_cli(prompt=(0, 1))
        + "Llama.generate: full prompt already cached, skipping reset\n"
        + llama_cli(prompt=(0, 1), decode=(500, 25))
        + llama_task(1).replace("truncated = 0", "truncated = 1")
    )
    assert [(it.cached_tokens, *figures(it)) for it in read.requests] == [
        (30, 38, 26, 40, 25),
        (5, 13, 26, 40, 25),
        (9, 10, 25, None, 25),
        (None, None, 26, None, 50),
        (None, None, 26, 40, 25),
    ]
    assert read.loads_s == [0.7]


def test_a_first_prefill_called_load_time_is_no_load():
    assert Read(llama_cli(load=201) + llama_cli(prompt=(50, 2), load=201)).loads_s == []


def test_a_servers_load_name_failure_and_unfinished_request():
    read = Read(
        "0.00.100.000 I srv    load_model: loading model 'C:\\Users\\secret\\big.gguf'\n"
        "llama_model_loader: loaded meta data with 2 tensors from draft.gguf (version 3)\n"
        "0.01.350.000 I srv          main: model loaded\n"
        + lines(llama_task(1), 0, 1)
        + "0.05.002.000 E srv    send_error: task id = 1, error: secret\n"
        + lines(llama_task(2), 0, 1)
    )
    [failed] = read.requests
    assert (failed.labels.model, failed.outcome, failed.duration_s) == ("big.gguf", "error", 0.002)
    assert (read.loads_s, read.skipped_lines) == ([1.25], [6])
    assert "secret" not in repr(read.records)


MIXED = RUN.json() + Run(prompt=3, load=900).report() + llama_cli() + llama_task(4, cached=2)
DISGUISES = {
    "crlf": lambda log: log.replace(b"\n", b"\r\n"),
    "byte-order mark": lambda log: b"\xef\xbb\xbf" + log,
    "colours": lambda log: re.sub(rb"(?m)^(.*?)(\r?)$", rb"\033[1;32m\1\033[0m\2", log),
    "coloured json": lambda log: log.replace(b" {", b" \033[34m{\033[0m"),
    "CI timestamps": lambda log: re.sub(rb"(?m)^", b"2026-05-01T10:00:00.1234567Z ", log),
    "broken bytes": lambda log: log.replace(b"PyTorchObs", b"\xff\xc3\x00PyTorchObs"),
    "a long reply": lambda log: log.replace(b"PyTorchObs", b"word " * 5000 + b"PyTorchObs"),
    "noise": lambda log: NOISE.encode() * 300 + log + b"\n" + NOISE.encode() * 300,
    "no-break spaces": lambda log: log.replace(b" ", b"\xc2\xa0"),
    "no last newline": bytes.rstrip,
}


@given(st.lists(st.sampled_from(sorted(DISGUISES)), unique=True), st.integers(7, 9000))
def test_neither_disguises_nor_block_sizes_change_anything(disguises, block):
    log = MIXED.encode()
    for name in disguises:
        log = DISGUISES[name](log)
    read, plain = Read(log, block=block), Read(MIXED)
    assert (read.records, read.skipped_lines) == (plain.records, [])
    assert len(plain.records) == 4 + 3


@given(st.integers(0, len(MIXED)), st.integers(0, 120))
def test_a_hole_anywhere_in_a_log_never_adds_a_run(at, size):
    assert len(Read(MIXED[:at] + MIXED[at + size :]).requests) <= 4


PEAK_MEMORY = """
    import json, sys, tracemalloc
    from otel_llmstats.tools.log_import import reader
    from otel_llmstats.tools.log_import.importer import Importer

    reader.MAX_REMEMBERED = 300
    importer = Importer(lambda record, dated: None)
    with open(sys.argv[1], "rb") as log:
        tracemalloc.start()
        importer.read("log", iter(lambda: log.readline(100_000), b""))
    print(json.dumps([tracemalloc.get_traced_memory()[1], importer.runs, importer.loads]))
"""


def test_memory_stays_flat(programs):
    def peak_bytes(log):  # in a process of its own, since every thread's allocations count
        return json.loads(programs.run_python(PEAK_MEMORY, programs.write_script(log, "log")).out)

    one_endless_line = "x" * 30_000_000
    assert peak_bytes(one_endless_line)[0] < 1e6
    peak, *counts = peak_bytes("".join(Run(after=5000 * at).json() for at in range(4000)))
    assert (peak < 3e5, counts) == (True, [4000, 1])
