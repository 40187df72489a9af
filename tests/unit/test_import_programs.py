"""Model names, memory, crashes, old formats, and logs of programs that are refused."""

import pytest

from otel_llmstats.records import LoadRecord, RequestRecord
from otel_llmstats.tools.log_import.importer import Importer
from tests.utils.logs import Run, format_peak_memory, format_runner_creation, llama_cli

RUN = Run()
NOISE = "05-01 10:00:00.000   300   301 D Other: an unrelated line\n" * 6000
LOADER = "llama_model_loader: loaded meta data with 9 tensors from /m/{}.gguf (version GGUF V3)\n"


class RecordingImporter(Importer):
    def __init__(self, *logs, model=None, encoding="utf-8"):
        records = []
        super().__init__(lambda record, dated: records.append(record), model)
        for log in logs:
            data = log.encode(encoding)
            self.read("log", (data[at : at + 999] for at in range(0, len(data), 999)))
        self.finish()
        self.records = records
        self.requests = [it for it in records if isinstance(it, RequestRecord)]
        self.outcomes = [(it.labels.model, it.error_type) for it in self.requests]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("format_run", [Run.json, Run.report])
def test_executorch_model_names_and_peak_memory(encoding, format_run):
    log = (
        "\ufeff" * (encoding == "utf-16-be")
        + NOISE
        + format_runner_creation("/data/local/tmp/small 1b.pte")
        + NOISE
        + (format_peak_memory(900) + format_run(RUN))
        + (format_peak_memory(850) + format_run(Run(after=5000)))
        + format_runner_creation("C:\\models\\large.pte")
        + (format_peak_memory(0) + format_run(Run(prompt=5, load=7)))
        + format_runner_creation("small 1b.pte")
        + (format_peak_memory(800) + format_run(Run(prompt=6)))
    )
    importer = RecordingImporter(log, encoding=encoding)
    assert [model for model, _ in importer.outcomes] == [
        "small 1b",
        "small 1b",
        "large",
        "small 1b",
    ]
    assert [(it.model, peaks) for it, peaks in importer.peak_memory_mib.items()] == [
        ("small 1b", [900, 800])
    ]
    assert set(RecordingImporter(log, model="given", encoding=encoding).outcomes) == {
        ("given", None)
    }


def test_a_model_name_applies_only_to_the_runs_of_its_log():
    stderr = format_runner_creation("small.pte") + RUN.report()
    importer = RecordingImporter(stderr, RUN.json(), Run(prompt=3).json())
    assert importer.outcomes == [("small", None), ("unknown", None)]


ASSERTION = "F 00:00:09.000000 executorch:runner.cpp:88] In function step(), assert failed: ok\n"


@pytest.mark.parametrize(
    ("run", "ending", "error_type"),
    [
        (RUN.json(), ASSERTION + "Aborted\n", "assertion_failure"),
        (RUN.report(), NOISE + ASSERTION + NOISE, "assertion_failure"),
        (RUN.json(), "Segmentation fault (core dumped)\n", "SIGSEGV"),
        (RUN.json(), "2026-05-01T10:00:00.1234567Z Killed\r\n", "SIGKILL"),
        (RUN.json(), "libc++abi: terminating due to uncaught exception\n", "uncaught_exception"),
        (llama_cli(), NOISE + "run.sh: line 3:  4021 Killed     ./llama-cli -m m\n", "SIGKILL"),
        (llama_cli(), "ggml.c:77: GGML_ASSERT(n > 0) failed\n" + NOISE, "assertion_failure"),
        (llama_cli(), "GGML_ASSERT: ggml.c:77: n > 0\nAbort trap: 6\n", "assertion_failure"),
    ],
    ids=range(8),
)
def test_a_crash_is_one_failure_beside_the_runs(run, ending, error_type):
    importer = RecordingImporter(run + ending)
    assert (importer.runs, importer.failures) == (1, 1)
    assert set(importer.outcomes) == {("unknown", None), ("unknown", error_type)}


@pytest.mark.parametrize(
    "text",
    ["The dragon was Killed\n", "Aborted missions are rare.\n", "GGML_ASSERT is a macro.\n"],
)
def test_generated_text_is_not_a_crash(text):
    assert RecordingImporter(RUN.json() + text + Run(prompt=3).json()).failures == 0


def test_a_crash_belongs_to_its_own_model():
    log = LOADER.format("a") + "Killed\n" + LOADER.format("b") + llama_cli()
    assert RecordingImporter(log).outcomes == [("a.gguf", "SIGKILL"), ("b.gguf", None)]
    assert RecordingImporter("Killed\n").failures == 0


def test_a_failed_llama_cpp_load():
    error = "llama_model_load: error loading model: missing tensor\n"
    [load] = RecordingImporter(LOADER.format("a") + error).records
    assert (type(load), load.model, load.error_type) == (LoadRecord, "a.gguf", "load_error")


def format_legacy_server_task(task, cached_tokens=None):
    tail = f'| tid="7" timestamp=1718000000 id_slot=0 id_task={task}'
    cache = f"INFO [update_slots] kv cache rm [p0, end) {tail} p0={cached_tokens}\n"
    return cache * (cached_tokens is not None) + (
        f"INFO [print_timings] prompt eval time     =     300.00 ms /    30 tokens {tail}\n"
        f"INFO [print_timings] generation eval time =    {1000 + task}.00 ms /    21 runs {tail}\n"
        f"INFO [print_timings]           total time =    {1300 + task}.00 ms {tail}\n"
    )


def test_the_server_of_2024():
    log = format_legacy_server_task(0) + NOISE + format_legacy_server_task(1, cached_tokens=12)
    first, second = RecordingImporter(log).requests
    assert (first.input_tokens, first.output_tokens) == (30, 21)
    assert (first.derived.prefill_rate, first.derived.decode_rate) == (100, 20)
    assert (second.input_tokens, second.cached_tokens, second.derived.prefill_rate) == (42, 12, 100)


def test_the_models_in_a_log_of_2023_are_separate():
    log = (
        f"llama.cpp: loading model from models/a-f16.bin\n{NOISE}{llama_cli()}"
        f"llama_model_load: loading model from 'b.bin' - please wait ...\n{llama_cli(load=900)}"
    )
    assert RecordingImporter(log).outcomes == [("a-f16.bin", None), ("b.bin", None)]


DECODED = "decoded   24 tokens in    1.200 seconds, speed:   20.000 t/s\n"


@pytest.mark.parametrize(
    ("name", "log"),
    [
        ("llama-speculative", DECODED + llama_cli() + llama_cli(load=900)),
        ("llama-lookup", DECODED + "t_draft_flat = 0.01 ms\n" + llama_cli()),
        ("llama-lookahead", DECODED + "W = 15\nN =  5\nG = 15\n" + llama_cli()),
        ("llama-bench", llama_cli(prompt=(0, 64), decode=(0, 1))),
        ("llama-batched", "main: n_parallel = 2, n_kv_req = 34\n" + NOISE + llama_cli()),
        ("llama-parallel", "Total gen tokens:  80, speed: 9.00 t/s\n" + llama_cli()),
    ],
    ids=range(6),
)
def test_timings_that_are_not_of_one_request_are_refused(name, log):
    importer = RecordingImporter(LOADER.format("a") + log)
    assert importer.records == []
    assert importer.refusals["log"].name.startswith(name)
    mixed = RecordingImporter(LOADER.format("a") + log + LOADER.format("b") + llama_cli(load=5000))
    assert (mixed.outcomes, list(mixed.refusals)) == ([("b.gguf", None)], ["log"])


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("llama-bench", "| model | size | backend |   test |      t/s |"),
        ("llama-bench", '    "avg_ts": 25.0,'),
        ("llama-cli", "[ Prompt: 120.5 t/s | Generation: 30.1 t/s ]"),
        ("Ollama", "prompt eval duration: 120ms"),
        ("MLX LM", "Generation: 100 tokens, 45.2 tokens-per-sec"),
        ("vLLM", "INFO Avg prompt throughput: 9.1 tokens/s, Avg generation throughput: 4.0"),
        ("whisper.cpp", "whisper_print_timings:    total time =  900.00 ms"),
    ],
)
def test_another_program_is_named_if_the_log_has_no_runs(name, line):
    assert RecordingImporter(f"{line}\n").refusals["log"].name == name
    assert RecordingImporter(f"{line}\n{RUN.json()}").refusals == {}
