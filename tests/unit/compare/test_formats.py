"""The result files of other programs, encodings, and invalid input."""

import codecs
import json
from pathlib import Path

import pytest

from otel_llmstats.tools import results
from tests.utils import llama_cpp
from tests.utils.results import (
    JOB,
    RATE,
    create_failure,
    create_record,
    create_runs,
    save_records,
)

RAN = create_runs(100)
FORMAT_1 = Path(__file__).parents[2] / "data/results/format-1.json"


def test_every_record_of_format_1_is_read(compare):
    load, *measured, failure = compare(FORMAT_1, FORMAT_1).rows
    assert (load["case"], load["metric"], load["base"]["samples"]) == ("", results.LOAD_TIME, 5)
    assert [row["metric"] for row in measured] == [*results.REQUEST_METRICS, results.PEAK_MEMORY]
    assert {(row["case"], row["base"]["samples"]) for row in measured} == {
        ("prompt=16 new=4 batch=1", 6)
    }
    assert (load["model"], load["backend"]) == (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "transformers",
    )
    assert measured[0]["base"] == {
        "value": pytest.approx(110, abs=0.1),
        "runs": 1,
        "samples": 6,
        "errors": [],
        "jobs": [JOB + "00001"],
        "device": "AMD EPYC",
        "device_pool": "cpu-public",
        "device_pool_id": "pool-7",
        "system": "Linux x86_64",
        "dtype": "float32",
        "threads": "1",
        "weights": "",
    }
    assert (failure["case"], failure["base"]["errors"]) == (
        "prompt=8192 new=4 batch=64",
        ["SIGKILL"],
    )


def test_a_baseline_of_format_1_matches_records_with_the_newer_keys(compare):
    *base, _ = json.loads(FORMAT_1.read_text())
    new = json.loads(json.dumps(base))
    for record in new:
        added = {"run_id": "a", "background_load": "0.01", "otel_llmstats_version": "0.2.0"}
        record["benchmark"]["extra_info"].update(added)
    assert compare(base, new).verdicts == (0, ["within noise"] * 6 + ["unchanged"])


def save_executorch_job(directory, job, rate, status=0):
    """Its CI writes a file for each job, with one value in each record, and no case or pool."""
    records = [
        create_record([value], metric, device=device, case=None, job_arn=f"{JOB}{job}")
        for device, speed in (("Galaxy S22", 30 + job / 10), ("Galaxy S22 (private)", rate))
        for metric, value in ((RATE, speed), ("load_status", status))
    ]
    save_records(directory / f"android-artifacts-{job}.json", records)


def test_directories_of_executorch_jobs(compare, tmp_path):
    base, new = tmp_path / "base", tmp_path / "new"
    for job in range(4):
        save_executorch_job(base, job, 24 + job / 10)
        save_executorch_job(new, job, 20 + job / 10)
    (new / "latest.json").symlink_to("android-artifacts-3.json")
    save_executorch_job(new / ".ipynb_checkpoints", 3, 20.3)
    (new / "notes.txt").write_text("not records")
    outcome = compare(base, new)
    assert outcome.verdicts == (1, ["unchanged", "regression"])
    private = outcome.rows[1]["new"]
    assert (private["device_pool"], private["runs"], private["samples"]) == ("private", 4, 4)
    assert private["jobs"] == [f"{JOB}{job}" for job in range(4)]

    save_executorch_job(new, 4, 20, status=35)
    assert compare(base, new).rows[0]["new"]["errors"] == ["load_status 35"]

    report = json.dumps({"arn": JOB + "9"})
    outcome = compare(
        base, [create_failure(case=None, job_conclusion="ERRORED", job_report=report)]
    )
    assert (outcome.status, outcome.rows[0]["new"]["jobs"]) == (1, [JOB + "9"])
    not_started = create_failure(case=None, device="samsung_galaxy_s22", failure_level="GIT_JOB")
    assert compare(base, [not_started]).verdicts == (1, ["now fails"] * 2)


def save_vllm_job(directory, job, ttft_by_rate):
    records = [
        {
            "benchmark": {
                "name": "vLLM benchmark",
                "extra_info": {
                    "args": {
                        "model": "org/model",
                        "backend": "vllm",
                        "request_rate": rate,
                        "goodput": None,
                        "compilation_config": {"mode": 3, "sizes": [1, 2]},
                        "port": 8000 + job,
                        "request_id_prefix": f"bench-{directory.name}{job}-",
                        "result_filename": f"{directory.name}{job}.json",
                    },
                    "use_compile": True,
                },
            },
            "model": {"name": "org/model"},
            "metric": {
                "name": "median_ttft_ms",
                "benchmark_values": [ttft * (1 + job / 200)],
                "extra_info": {"date": f"2026010{job}", "duration": ttft, "request_rate": rate},
            },
        }
        for rate, ttft in ttft_by_rate.items()
    ]
    save_records(directory / f"{job}.pytorch.json", records)
    save_records(directory / f"{job}.json", {"median_ttft_ms": 1})


def test_vllm_request_rates_are_separate_cases(compare, tmp_path):
    for job in range(3):
        save_vllm_job(tmp_path / "base", job, {1: 30, 2.5: 40, "inf": 900})
        save_vllm_job(tmp_path / "new", job, {1: 30, 2.5: 40, "inf": 1800})
    outcome = compare(tmp_path / "base", tmp_path / "new")
    assert outcome.verdicts == (1, ["unchanged", "unchanged", "regression"])
    assert [row["case"] for row in outcome.rows] == [f"request_rate={it}" for it in (1, 2.5, "inf")]
    assert (outcome.rows[2]["change"], outcome.rows[2]["new"]["runs"]) == (pytest.approx(1), 3)


def create_torchao_record(rate, dtype="int8wo", arch="NVIDIA A100", **info):
    info = {"device": "cuda", "arch": arch, "min_sqnr": None, "compile": True, **info}
    return {
        "benchmark": {"name": "TorchAO benchmark", "dtype": dtype, "extra_info": info},
        "model": {"name": "Llama-2-7b", "type": "model", "origins": ["torchao"]},
        "metric": {"name": "tok/s", "benchmark_values": [rate], "target_value": None},
    }


def test_torchao_records(compare):
    others = [create_torchao_record(30, compile=False), create_torchao_record(90, "noquant")]
    base, new = ([create_torchao_record(rate), *others] for rate in (150, 75))
    outcome = compare(base, new)
    assert outcome.verdicts == (1, ["regression", "within noise", "within noise"])
    assert (outcome.rows[0]["case"], outcome.rows[0]["new"]["device"]) == (
        "compile=true",
        "NVIDIA A100",
    )
    outcome = compare(base[:1], [create_torchao_record(75, arch="NVIDIA H100")])
    assert outcome.status == 3
    assert "device (NVIDIA A100 against NVIDIA H100)" in outcome.notes


def create_llama_bench_test(prompt, new, rate, **parameters):
    return {
        "build_commit": str(rate),
        "cpu_info": "Test CPU",
        "gpu_info": "",
        "model_filename": "C:\\models\\small.gguf",
        "model_type": "llama 1B Q4_0",
        "n_threads": 2,
        "n_prompt": prompt,
        "n_gen": new,
        "n_depth": 0,
        "test_time": str(rate),
        "avg_ts": rate,
        "samples_ts": [rate / 1.01, rate, rate * 1.01],
        **parameters,
    }


def test_llama_bench_json(compare):
    def create_side(rate, flash_attention):
        tests = (64, 0, 300), (0, 16, rate), (64, 16, 90)
        side = [create_llama_bench_test(*it, flash_attn=flash_attention) for it in tests]
        return [*side, create_llama_bench_test(0, 16, 5, n_depth=4096, flash_attn=flash_attention)]

    outcome = compare(create_side(30, False), create_side(15, 0))
    assert [(it["case"], it["metric"], round(it["new"]["value"], 6)) for it in outcome.rows] == [
        ("prompt=64 n_depth=0", results.PREFILL_RATE, 300),
        ("new=16 n_depth=0", results.DECODE_RATE, 15),
        ("prompt=64 new=16 n_depth=0", results.TOTAL_RATE, 90),
        ("new=16 n_depth=4096", results.DECODE_RATE, 5),
    ]
    row = outcome.rows[1]
    assert (row["verdict"], row["model"], row["new"]["device"]) == (
        "regression",
        "small.gguf",
        "Test CPU",
    )


@pytest.mark.external
@pytest.mark.parametrize("output_format", ["json", "jsonl"])
def test_the_real_llama_bench(compare, programs, tmp_path, output_format):
    options = "-m", llama_cpp.save(tmp_path), "-p", 16, "-n", 8, "-t", 1, "-r", 3, "-o"
    text = programs.run(llama_cpp.program("llama-bench"), *options, output_format).out
    (path := tmp_path / "llama-bench.out").write_text(text)
    rows = compare(path, path).rows
    tests = json.loads(text) if output_format == "json" else map(json.loads, text.splitlines())
    assert [row["metric"] for row in rows] == [results.PREFILL_RATE, results.DECODE_RATE]
    for row, test in zip(rows, tests, strict=True):
        assert min(test["samples_ts"]) <= row["base"]["value"] <= max(test["samples_ts"])


@pytest.mark.parametrize(
    "encode",
    [
        lambda records: "".join(json.dumps(it) + "\r\n" for it in records).encode("utf-8-sig"),
        lambda records: codecs.BOM_UTF8 + json.dumps(records, indent=2).encode(),
        lambda records: json.dumps(records).encode("utf-16"),
        lambda records: "[]\n\n".join(json.dumps([it]) for it in records).encode(),
    ],
)
def test_json_lines_crlf_and_byte_order_marks(compare, tmp_path, encode):
    (path := tmp_path / "saved.jsonl").write_bytes(encode(RAN))
    assert compare(RAN, path) == compare(RAN, RAN)


@pytest.mark.parametrize(
    ("invalid", "message"),
    [
        (create_record([1, float("nan")]), "metric.benchmark_values[1] is NaN, not a finite"),
        (create_record([float("inf")]), "metric.benchmark_values[0] is Infinity"),
        (create_record([10**400]), "metric.benchmark_values[0] is Infinity"),
        (create_record(["12"]), 'metric.benchmark_values[0] is "12"'),
        (create_record([True]), "metric.benchmark_values[0] is true"),
        (create_record([None]), "metric.benchmark_values[0] is missing or null"),
        (create_record(12), "metric.benchmark_values is 12, not a list"),
        (create_record([1], model=""), 'model.name is ""'),
        (create_record([1], device_pool=["a"]), "benchmark.extra_info.device_pool is a list"),
        (create_record([1], llmstats_format="2"), "benchmark.extra_info.llmstats_format is '2'"),
        (create_record([1], background_load="x"), 'benchmark.extra_info.background_load is "x"'),
        (create_llama_bench_test(-1, 0, 1), "n_prompt is -1, not a token count"),
        ({**RAN[0], "runners": {}}, "runners is an object"),
        ({"metric": "v2", "actual": 1}, 'metric is "v2", not an object'),
        ({"metric": {}}, "benchmark is missing"),
        ("text", 'the record is "text"'),
    ],
)
def test_an_invalid_record_is_reported_with_its_file_and_field(compare, invalid, message):
    outcome = compare(RAN, [RAN[0], invalid])
    assert outcome.status == 2
    assert f"new.json, record 2: {message}" in outcome.text


@pytest.mark.parametrize(
    "content", [b"", b"[]", b"a,b\n1,2", b'[{"a": ', b"\xff\xd8", b"[" * 10**5], ids=range(6)
)
def test_a_file_without_records_is_named(compare, tmp_path, content):
    (path := tmp_path / "other.json").write_bytes(content)
    outcome = compare(path, RAN)
    assert (outcome.status, str(path) in outcome.text) == (2, True)


@pytest.mark.parametrize("ending", ["", ",", ",]"])
def test_a_list_that_is_truncated_after_a_record_is_an_error(compare, tmp_path, ending):
    (path := tmp_path / "truncated.json").write_text(json.dumps(RAN)[:-1] + ending)
    assert "is not valid JSON" in compare(RAN, path).text


def test_invalid_arguments(compare, tmp_path):
    assert "No such file" in compare(RAN, tmp_path / "absent.json").text
    assert "name too long" in compare(RAN, tmp_path / ("a" * 300)).text
    assert "takes BASE and NEW" in compare(RAN).text
    for options, message in {
        ("--threshold", "nan"): "not a percentage",
        ("--plot", "a.txt"): "must end in",
        ("--plot", tmp_path / "absent" / "a.png"): "cannot write",
        ("--time-budget", "1m"): "require --run",
        ("--time-budget", "soon"): "not a duration",
        ("--run", "a {output}", "b {output}"): "neither result files nor --by",
        ("--ignore-field", "sped"): "unknown field 'sped'",
    }.items():
        assert message in compare(RAN, RAN, options=options).text
