import os
import re
import signal
import sys
import time

import pytest
import transformers

from otel_llmstats import catalogue, cli
from otel_llmstats.destinations import IDLE_TIMEOUT_S
from otel_llmstats.tools import results
from tests.utils import bench, llama_cpp, models, otlp
from tests.utils.bench import info, samples
from tests.utils.processes import wait_until

pytestmark = pytest.mark.engine

ARN = "arn:aws:devicefarm:us-west-2:111122223333:job:project/run/1"
QUICK = "--repeat", 3, "--warmup", 1
MEMORY = [results.PEAK_MEMORY] if sys.platform == "linux" else []

FACTORIES = """
    import os, signal, time, torch

    class Module(torch.nn.Module):
        def forward(self, x):
            time.sleep(0.02)
            if len(x) == 2:
                os.kill(os.getpid(), signal.SIGKILL)
            if len(x) == 3:
                torch.empty(2**60, dtype=torch.uint8)
            return torch.ones(2**26) if len(x) == 4 else x

    def make(batch_size):
        return Module(), {"x": torch.zeros(batch_size)}

    def wrong():
        return Module()
"""


def test_a_grid_is_measured_through_the_adapter_and_exported(programs, collector, capsys):
    directory = models.save(programs.directory / "tiny")
    # A checkpoint that would end at its first token, with beams.
    ends = list(range(len(models.VOCABULARY)))
    transformers.GenerationConfig(eos_token_id=ends, num_beams=2).save_pretrained(directory)
    grid = "--prompt-tokens", 5, 9, "--new-tokens", 1, 6, "--batch-size", 1, 3
    tags = "--job-arn", ARN, "--device-pool", "private", "--device-pool-id", "7"
    others = "--loads", 3, "--plot", "plot.png"
    done = bench.start(
        programs, directory, *grid, *QUICK, *tags, *others, env=collector.env
    ).wait_for_exit()

    cases = bench.written(programs)
    sizes = [(prompt, new, batch) for prompt in (5, 9) for new in (1, 6) for batch in (1, 3)]
    assert list(cases) == ["", *(results.case_name(*it) for it in sizes)]
    assert list(cases["prompt=9 new=6 batch=3"]) == [*results.REQUEST_METRICS, *MEMORY]
    assert results.TPOT not in cases["prompt=9 new=1 batch=3"]
    for record in (it for metrics in cases.values() for it in metrics.values()):
        assert len(samples(record)) == 3
        expected = {"job_arn": ARN, "device_pool": "private", "device_pool_id": "7", "threads": "1"}
        assert expected.items() <= info(record).items()
        assert info(record)["transformers_version"] == transformers.__version__
        assert record["model"] == {"name": "tiny", "type": "OSS model", "backend": "transformers"}
        assert record["benchmark"]["dtype"] == "float32"
        assert record["runners"][0]["name"] == record["runners"][0]["cpu_info"] != ""
    assert str(programs.directory) not in (programs.directory / "out.json").read_text()

    exported = collector.spans("text_completion")
    assert {resource["job_arn"] for resource, _ in exported} == {ARN}
    spans = [otlp.attributes(span) for _, span in exported]
    counts = [(it[catalogue.INPUT_TOKENS], it[catalogue.OUTPUT_TOKENS]) for it in spans]
    assert counts == [(prompt * rows, new * rows) for prompt, new, rows in sizes for _ in range(4)]
    # The very figures that were exported, less the warm-up's.
    last = samples(cases["prompt=9 new=6 batch=3"][results.TTFT])
    assert last == [it[catalogue.TTFT] * 1e3 for it in spans[-3:]]

    assert "case 8 of 8: prompt=9 new=6 batch=3" in done.err
    assert re.search(r"load time [\d.]+ m?s ±[\d.]+% over 3 loads", done.out)
    assert re.search(rf"\n +9 +6 +3( +[\d.,]+ \S+ +±[\d.]+%){{{4 + len(MEMORY)}}} +3\n", done.out)
    assert (programs.directory / "plot.png").read_bytes().startswith(b"\x89PNG")
    # The load and the cases ran in two processes.
    assert len({info(it)["run_id"] for metrics in cases.values() for it in metrics.values()}) == 1
    # Three samples of a tiny model can be too noisy to exclude a slowdown, which is status 3.
    assert cli.main(["compare", *[str(programs.directory / "out.json")] * 2]) in (0, 3)
    assert capsys.readouterr().out.count(ARN) == 2


def test_random_weights_need_only_a_configuration(programs):
    models.t5().config.save_pretrained(programs.directory / "t5")
    sizes = "--prompt-tokens", 4, "--new-tokens", 3, "--dtype", "bfloat16"
    done = bench.start(
        programs, "t5/config.json", "--random-weights", *sizes, *QUICK
    ).wait_for_exit()
    cases = bench.written(programs)
    record = cases["prompt=4 new=3 batch=1"][results.TPOT]
    assert (record["benchmark"]["dtype"], info(record)["weights"]) == ("bfloat16", "random")
    assert "" not in cases  # making weights up is no load
    assert len(done.get_lines("request")) == 4
    assert not done.get_lines("summary")  # a second table, which would count the warm-up


@pytest.mark.external
def test_a_slow_collector_gets_every_run(programs, collector, monkeypatch):
    # The first batch is answered later than an exit would wait, with more queued behind it.
    delays_s, answer = iter([IDLE_TIMEOUT_S + 2]), otlp._Handler.do_POST
    monkeypatch.setattr(
        otlp._Handler, "do_POST", lambda self: time.sleep(next(delays_s, 0)) or answer(self)
    )
    sizes = "--prompt-tokens", 4, "--new-tokens", 2, "--loads", 0, "--repeat", 48
    bench.start(
        programs, models.save(programs.directory / "m"), *sizes, env=collector.env
    ).wait_for_exit()
    assert len(collector.spans("text_completion")) == collector.count() == 50


@pytest.mark.external
def test_cases_go_on_after_one_is_killed_or_runs_out_of_memory(programs):
    programs.write_script(FACTORIES, "factories.py")
    sizes = "--batch-size", 2, 3, 4, 1
    done = bench.start(programs, "factories:make", *sizes, *QUICK).wait_for_exit(1)
    cases = bench.written(programs)
    assert bench.error_types(cases) == {"batch=2": "SIGKILL", "batch=3": "RuntimeError"}
    assert re.search("failed: batch=3: RuntimeError: .*allocate", done.out)
    assert "allocate" not in (programs.directory / "out.json").read_text()
    assert min(samples(cases["batch=1"][results.CALL_TIME])) >= 20
    for metric in MEMORY:  # the large case's peak is its own
        large, small = (samples(cases[it][metric]) for it in ("batch=4", "batch=1"))
        assert large[0] - small[0] == pytest.approx(256, abs=16)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_stopping_keeps_what_was_measured(programs, stop):
    path = programs.write_script(FACTORIES, "factories.py")
    running = bench.start(programs, f"{path}:make", "--batch-size", 1, *range(5, 999), *QUICK)
    wait_until(lambda: "case 2 of" in running.err, 120)
    (os.killpg if stop == signal.SIGINT else os.kill)(running.pid, stop)
    running.wait_for_exit(130)
    record = bench.written(programs)["batch=1"][results.CALL_TIME]
    assert (len(samples(record)), record["model"]["name"]) == (3, "factories.py:make")
    assert "not run" in running.out
    assert "Traceback" not in running.err
    assert not bench.error_types(bench.written(programs))


@pytest.mark.external
def test_a_pte(programs):
    from tests.utils import executorch

    path, _ = executorch.save(programs.directory)
    sizes = "--prompt-tokens", 8, 101, "--new-tokens", 16, 450
    done = bench.start(programs, path, *sizes, *QUICK, "--loads", 0).wait_for_exit(1)
    cases = bench.written(programs, "executorch")
    assert bench.error_types(cases) == {"prompt=101 new=450 batch=1": "WrongLengthError"}
    for case in (
        "prompt=8 new=16 batch=1",
        "prompt=8 new=450 batch=1",
        "prompt=101 new=16 batch=1",
    ):
        assert len(samples(cases[case][results.DECODE_RATE])) == 3
    assert "101 → 16 tok" in done.err
    assert "PyTorchObserver" not in done.out + done.err


@pytest.mark.external
def test_a_gguf(programs):
    command, path = llama_cpp.program("otel-llmstats"), llama_cpp.save(programs.directory)
    sizes = "--prompt-tokens", 8, 600, "--new-tokens", 40, "--threads", 1
    done = bench.start(programs, path, *sizes, *QUICK, command=command).wait_for_exit()
    cases = bench.written(programs, "llama.cpp")
    assert len(samples(cases[""][results.LOAD_TIME])) == 5
    record = cases["prompt=600 new=40 batch=1"][results.PREFILL_RATE]
    assert (len(samples(record)), record["benchmark"]["dtype"]) == (3, "f32")
    assert done.err.count("600 → 40 tok") == 4

    path.write_text("not a model")
    refused = programs.run(command, "bench", path, "--export", "none", status=2)
    assert "cannot load" in refused.err.splitlines()[-1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("m --repeat 0", "'0' is not a whole number from 1"),
        ("m --new-tokens 1.5", "'1.5' is not a whole number"),
        ("./absent", "there is no file or directory './absent'"),
        ("absent.gguf", "there is no file or directory"),
        ("a.gguf --batch-size 2", "--batch-size does not apply to a GGUF"),
        ("a.pte --compile", "--compile does not apply to a .pte"),
        ("a:b --new-tokens 4", "--new-tokens does not apply to module:factory"),
        ("m -o absent/out.json", "cannot write absent/out.json"),
        ("m -o .", "Is a directory"),
        ("m --export nowhere", "nowhere"),
        ("m" + " --batch-size " + " ".join(map(str, range(1, 1002))), "more than 1000 cases"),
        ("a.pte", "found no tokenizer"),
        ("factories:absent", "cannot call factories:absent: AttributeError"),
        ("factories:wrong", "must return (module, example inputs)"),
        ("factories:make --device cuda:99", "torch finds no device 'cuda:99'"),
        ("factories.py", "factories.py is a file: give a transformers model's directory"),
        ("m -o -", "give a file's name, or /dev/stdout"),
        ("empty", "cannot load the model 'empty'"),
    ],
    ids=lambda it: it[:24],
)
def test_a_wrong_call_is_one_line_and_loses_no_file(
    programs, monkeypatch, capsys, arguments, message
):
    monkeypatch.chdir(programs.directory)
    monkeypatch.setenv("OTEL_LLMSTATS_EXPORT", "none")
    programs.write_script(FACTORIES, "factories.py")
    (programs.directory / "a.pte").touch()
    (programs.directory / "empty").mkdir()
    (kept := programs.directory / "out.json").write_text("earlier results")
    assert cli.main(["bench", "-o", "out.json", *arguments.split()]) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert kept.read_text() == "earlier results"
