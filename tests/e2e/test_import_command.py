"""`otel-llmstats import`, as a process, on our own logs and on those of the real engines."""

import json
import os
import re
import signal
import subprocess
import time

import pytest
import requests

from otel_llmstats import catalogue
from tests.utils import llama_cpp, otlp
from tests.utils.logs import EPOCH_MS, Run, format_peak_memory, format_runner_creation, llama_cli
from tests.utils.otlp import attributes
from tests.utils.processes import LLMSTATS, find_free_port, wait_until

RUN = Run()


@pytest.fixture
def log(tmp_path):
    path = tmp_path / "phone.log"
    path.write_text(RUN.json() + RUN.report())
    return path


def many(count):
    return "".join(Run(after=5000 * at).json() for at in range(count))


def request_facts(collector):
    return [attributes(span) for _, span in collector.spans("text_completion")]


def test_a_person_sees_each_run_and_what_was_skipped(programs, log):
    log.write_text(RUN.json() + RUN.json()[:50])
    done = programs.run(LLMSTATS, "import", log.name, "--model", "llama3")
    assert done.out == ""
    assert done.get_lines("request") == [
        "llmstats request  llama3  20 → 51 tok  ttft 400 ms  prefill 50.0 tok/s  "
        "decode 25.0 tok/s  total 2.40 s"
    ]
    assert "phone.log, line 2: skipped" in done.get_lines("warning")[0]
    assert done.get_lines("import") == ["llmstats import   1 run, 1 load, 1 skipped"]


def test_the_job_and_device_are_the_phones_and_spans_end_now(programs, collector, log):
    this_machine = {
        "SLURM_JOB_ID": "7",
        "CODEBUILD_BUILD_ARN": "arn:ci",
        "OTEL_LLMSTATS_DEVICE_NAME": "H100",
        "OTEL_RESOURCE_ATTRIBUTES": "device_pool_id=ci,team=perf",
        "OTEL_EXPERIMENTAL_RESOURCE_DETECTORS": "llmstats",
    }
    began_ns = time.time_ns()
    given = "--job-arn", "arn:phone", "--device-pool", "private"
    programs.run(LLMSTATS, "import", log, *given, env={**collector.env, **this_machine})

    [(resource, request)], [(_, load)] = map(collector.spans, ("text_completion", "load"))
    identity = {name: resource[name] for name in catalogue.IDENTITY if name in resource}
    assert identity == {"job_arn": "arn:phone", "device_pool": "private"}
    assert resource["team"] == "perf"
    assert all(began_ns < it.end_time_unix_nano < time.time_ns() for it in (request, load))
    assert request.end_time_unix_nano - request.start_time_unix_nano == 2_400_000_000
    assert collector.points("llmstats.model_load.duration")[0].sum == 1.5


def test_the_device_clock_is_used_where_the_log_has_it(programs, collector, log):
    log.write_text(RUN.report() + RUN.json() + llama_cli())
    done = programs.run(LLMSTATS, "import", log, "--device-clock", env=collector.env)

    dated, undated = (span for _, span in collector.spans("text_completion"))
    assert dated.start_time_unix_nano == pytest.approx(EPOCH_MS * 10**6, abs=10**6, rel=0)
    assert undated.end_time_unix_nano > time.time_ns() - 300 * 10**9
    assert len(done.get_lines("warning")) == 1


def test_a_run_with_no_stamps_puts_no_zero_in_a_histogram(programs, collector, log):
    log.write_text(Run(prefill=0, decode=0).report())
    programs.run(LLMSTATS, "import", log, env=collector.env)
    assert collector.count("llmstats.request.output_tokens") == 1
    assert collector.count() == collector.count("gen_ai.server.time_to_first_token") == 0


def test_benchmark_records(programs, log, tmp_path):
    log.write_text(RUN.json() + Run(decode=2500, after=9000).json())
    given = "--model", "llama3", "--device-name", "Galaxy S22", "--device-pool-id", "7"
    programs.run(LLMSTATS, "import", log, *given, "-o", "out.json", env={"SLURM_JOB_ID": "1"})

    records = {it["metric"]["name"]: it for it in json.loads((tmp_path / "out.json").read_text())}
    assert records["llm_model_load_time(ms)"]["metric"]["benchmark_values"] == [1500]
    rate = records["token_per_sec"]
    assert rate["metric"]["benchmark_values"] == [25, 20]
    assert (rate["model"]["name"], rate["model"]["backend"]) == ("llama3", "executorch")
    assert rate["runners"][0]["name"] == "Galaxy S22"
    assert rate["benchmark"]["extra_info"]["device_pool_id"] == "7"
    assert "job_id" not in rate["benchmark"]["extra_info"]


def test_a_crash_exits_1_and_is_written_beside_the_runs_and_the_memory(programs, log, tmp_path):
    text = format_runner_creation("small.pte") + format_peak_memory(1200) + RUN.json() + "Aborted\n"
    log.write_text(text, encoding="utf-16")
    process = programs.run(LLMSTATS, "import", log, "-o", "out.json", status=1)

    assert "1 run, 1 load, 1 failure, peak memory 1,200 MiB" in process.get_lines("import")[0]
    records = {it["metric"]["name"]: it for it in json.loads((tmp_path / "out.json").read_text())}
    assert {record["model"]["name"] for record in records.values()} == {"small"}
    assert records["token_per_sec"]["metric"]["benchmark_values"] == [25]
    assert records["peak_inference_mem_usage(mb)"]["metric"]["benchmark_values"] == [1200]
    assert records["FAILURE_REPORT"]["benchmark"]["extra_info"]["error_type"] == "SIGABRT"


def test_logs_of_varying_length_can_be_compared(programs, log):
    for name, lengths, step_ms in ("base", (50, 61, 70), 25), ("new", (55, 64, 58), 50):
        runs = (Run(generated=it, decode=it * step_ms, after=9000 * it) for it in lengths)
        log.write_text("".join(run.json() for run in runs))
        programs.run(LLMSTATS, "import", log, "-o", f"{name}.json")
    table = programs.run(LLMSTATS, "compare", "base.json", "new.json", status=1).out
    assert re.search(r"decode rate +40.0 tok/s +20.0 tok/s +-50.0%.*regression", table)


def test_a_refused_log_does_not_lose_the_others(programs, log, tmp_path):
    (tmp_path / "bench.log").write_text(llama_cli(prompt=(0, 64), decode=(0, 1)))
    process = programs.run(LLMSTATS, "import", "bench.log", log, status=2)
    assert "cannot import the output of llama-bench" in process.err
    assert (len(process.get_lines("request")), len(process.get_lines("load"))) == (1, 1)


def test_records_for_standard_output_are_added_to_the_file_behind_it(programs, log, tmp_path):
    (kept := tmp_path / "all.jsonl").write_text("earlier results\n")
    with kept.open("a") as appending:
        programs.run(LLMSTATS, "import", log, "-o", "/dev/stdout", stdout=appending)
    earlier, added = kept.read_text().split("\n", 1)
    assert (earlier, len(json.loads(added))) == ("earlier results", 6)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_a_live_pipe_reports_at_once_and_an_interrupt_keeps_it_all(programs, tmp_path, ending):
    live = programs.start(LLMSTATS, "import", "-", "-o", "out.json", stdin=subprocess.PIPE)
    with live.stdin as pipe:
        for count, text in enumerate((RUN.report(), RUN.json() + Run(prompt=5).json()), 1):
            pipe.write(text.encode())
            pipe.flush()
            wait_until(lambda count=count: len(live.get_lines("request")) == count)
        live.send_signal(ending)
        live.wait_for_exit(130)

    assert live.get_lines("import") == ["llmstats import   2 runs, 1 load, written to out.json"]
    records = json.loads((tmp_path / "out.json").read_text())
    assert [it["metric"]["name"] for it in records].count("token_per_sec") == 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["empty.log", "-o", "out.json"], "no runs in empty.log: looked for ExecuTorch's 'PyTorch"),
        (["-"], "no runs in standard input"),
        (["phone.log", "missing.log"], "cannot read missing.log: No such file"),
        (["."], "cannot read .: Is a directory"),
        (["phone.log", "-o", "no/out.json"], "cannot write no/out.json: No such file"),
        (["phone.log", "-o", "./phone.log"], "is one of the logs"),
        (["phone.log", "-o", "-"], "give a file's name, or /dev/stdout"),
        (["phone.log", "-o", ""], "Is a directory"),
        (["phone.log", "--export", "jaeger"], "unknown exporter 'jaeger'"),
    ],
)
def test_bad_input_is_one_line_and_nothing_else(programs, log, tmp_path, arguments, cause):
    (tmp_path / "empty.log").write_text("no runs here\n")
    [line] = programs.run(LLMSTATS, "import", *arguments, status=2).err.splitlines()
    assert cause in line
    assert not (tmp_path / "out.json").exists()


def test_a_log_with_no_runs_does_not_lose_the_others(programs, log, tmp_path):
    (tmp_path / "copy.log").write_text(log.read_text())
    done = programs.run(LLMSTATS, "import", os.devnull, log, "copy.log", "-o", "out.json", status=2)
    assert f"no runs in {os.devnull}: looked" in done.err
    assert len(done.get_lines("request")) == 1
    assert json.loads((tmp_path / "out.json").read_text())


def test_no_run_is_lost_to_a_slow_collector(programs, collector, log, monkeypatch):
    delays_s, answer = iter([1, 1]), otlp._Handler.do_POST
    monkeypatch.setattr(
        otlp._Handler, "do_POST", lambda self: time.sleep(next(delays_s, 0)) or answer(self)
    )
    log.write_text(many(1500))
    done = programs.run(LLMSTATS, "import", log, "--export", "otlp,stderr", env=collector.env)
    assert len(collector.spans()) == 3 * 1500 + 1
    assert collector.count() == len(done.get_lines("request")) == 1500


def test_a_collector_that_refuses_fails_the_import_but_not_its_file(programs, collector, log):
    collector.status = 400
    done = programs.run(LLMSTATS, "import", log, "-o", "out.json", env=collector.env, status=1)
    assert "some runs could not be exported" in done.err
    assert json.loads(log.with_name("out.json").read_text())


def test_a_terminal_gets_a_progress_bar(programs, log):
    shown = programs.run_with_terminal(LLMSTATS, "import", log)
    assert b"1.1/1.1 kB" in shown
    assert "20 → 51 tok".encode() in shown


@pytest.mark.external
def test_the_real_llama_cli(programs, collector, tmp_path):
    options = "-m", llama_cpp.save(tmp_path), "-p", "hello", "-n", 300, "-no-cnv", "-t", 1
    printed = programs.run(llama_cpp.program("llama-cli"), *options).err
    (tmp_path / "cli.log").write_text(printed)
    programs.run(LLMSTATS, "import", "cli.log", env=collector.env)

    [facts] = request_facts(collector)
    assert facts[catalogue.MODEL] == "tiny.gguf"
    assert (facts[catalogue.INPUT_TOKENS], facts[catalogue.OUTPUT_TOKENS]) == (6, 300)
    [line] = (line for line in printed.splitlines() if "   eval time" in line)
    assert facts[catalogue.DECODE_RATE] == pytest.approx(float(line.split()[-4]), rel=0.01)


@pytest.mark.external
def test_the_real_llama_server(programs, collector, tmp_path):
    port = find_free_port()
    options = "-m", llama_cpp.save(tmp_path), "-t", 1, "--host", "127.0.0.1", "--port", port
    server = programs.start(llama_cpp.program("llama-server"), *options)
    url = f"http://127.0.0.1:{port}"
    wait_until(lambda: requests.get(f"{url}/health").ok)
    replies = [
        requests.post(f"{url}/completion", json={"prompt": prompt, "n_predict": tokens}).json()
        for prompt, tokens in (("hello", 9), ("hello there", 1))
    ]
    wait_until(lambda: server.err.count("total time") == server.err.count("stop processing") == 2)
    (tmp_path / "server.log").write_text(server.err)
    programs.run(LLMSTATS, "import", "server.log", env=collector.env)

    for facts, reply in zip(request_facts(collector), replies, strict=True):
        assert facts[catalogue.INPUT_TOKENS] == reply["tokens_evaluated"]
        assert facts[catalogue.OUTPUT_TOKENS] == reply["tokens_predicted"]
        computed = facts[catalogue.INPUT_TOKENS] - facts[catalogue.CACHED_TOKENS]
        assert computed == reply["timings"]["prompt_n"]


@pytest.mark.external
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama-bench", "-p 16 -n 8 -r 1 -v"),
        ("llama-speculative", "-md tiny.gguf -p hello -n 8"),
        ("llama-lookup", "-p hello -n 8"),
        ("llama-batched", "-p hello -n 16 -np 2 -kvu"),
        ("llama-batched-bench", "-npp 8 -ntg 8 -npl 1,2"),
        ("llama-embedding", "-p hello --pooling mean"),
        ("llama-passkey", "--junk 2"),
        ("llama-perplexity", "-f text.txt -c 64"),
    ],
)
def test_real_programs_with_other_timings_are_refused(programs, tmp_path, name, options):
    (tmp_path / "text.txt").write_text("some words " * 30)
    command = llama_cpp.program(name), "-m", llama_cpp.save(tmp_path), "-t", 1, *options.split()
    (tmp_path / "real.log").write_text(programs.run(*command, stderr=subprocess.STDOUT).out)
    [line] = programs.run(LLMSTATS, "import", "real.log", status=2).err.splitlines()
    assert f"cannot import the output of {name} " in line
