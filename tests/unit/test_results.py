import json
import os
import stat

import pytest

from otel_llmstats.records import Labels, LoadRecord, RequestRecord
from otel_llmstats.tools import results
from otel_llmstats.tools.errors import UsageError

MS = 1_000_000
ORIGIN = results.Origin({"job_arn": "arn:1", "device_pool": "p", "device_name": "S22"}, "Android")


def request(tokens=5, **changes):
    times = {"prefill_started_ns": 10 * MS, "first_token_ns": 50 * MS, "last_token_ns": 150 * MS}
    facts = {"input_tokens": 8, "sequence_tokens": (tokens,), **times, **changes}
    return RequestRecord(Labels("chat", "engine", "m"), None, 0, 160 * MS, **facts)


def values(records):
    return {
        (it["benchmark"]["extra_info"]["case"], it["metric"]["name"]): it["metric"][
            "benchmark_values"
        ]
        for it in records
    }


def test_requests_and_loads_become_records_with_every_sample():
    measured = [
        LoadRecord("engine", "m", None, 0, 300 * MS),
        LoadRecord("engine", "m", None, 0, 100 * MS, "transfer"),
        LoadRecord("engine", "m", None, 0, 200 * MS),
        request(),
        request(),
        request(outcome="cancelled"),
        request(1, last_token_ns=None),
        request(2, outcome="error", error_type="MemoryError"),
    ]
    records = results.records_of(measured, ORIGIN)
    five, one = "prompt=8 new=5 batch=1", "prompt=8 new=1 batch=1"
    assert values(records) == {
        ("", "llm_model_load_time(ms)"): [400, 200],
        (five, "time_to_first_token(ms)"): [50, 50],
        (five, "prefill_token_per_sec"): [200, 200],
        (five, "time_per_output_token(ms)"): [25, 25],
        (five, "token_per_sec"): [40, 40],
        (five, "generate_time(ms)"): [160, 160],
        (one, "time_to_first_token(ms)"): [50],
        (one, "prefill_token_per_sec"): [200],
        (one, "generate_time(ms)"): [160],
        ("prompt=8 new=2 batch=1", "FAILURE_REPORT"): [],
    }
    for record in records:
        info = record["benchmark"]["extra_info"]
        assert {type(it) for it in info.values()} == {str}
        assert (info["job_arn"], info["device_pool"], info["llmstats_format"]) == (
            "arn:1",
            "p",
            "1",
        )
        assert record["runners"] == [{"name": "S22", "type": "Android"}]


def test_each_origin_is_a_run_of_its_own():
    def get_run_ids(origin):
        records = results.records_of([request(), request(7)], origin)
        return {record["benchmark"]["extra_info"]["run_id"] for record in records}

    assert get_run_ids(ORIGIN) == {ORIGIN.run_id} != get_run_ids(results.Origin({}))


@pytest.mark.parametrize(
    ("error", "raised"),
    [
        (OSError(28, "No space left on device"), UsageError),
        (KeyboardInterrupt(), KeyboardInterrupt),
    ],
)
def test_a_write_that_is_cut_short_leaves_the_old_file(tmp_path, monkeypatch, error, raised):
    def fail(_):
        raise error

    (path := tmp_path / "out.json").write_text("old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(raised):
        results.write(path, results.records_of([request()], ORIGIN))
    assert {it.name: it.read_text() for it in tmp_path.iterdir()} == {"out.json": "old"}


def test_a_link_and_a_mode_are_kept_and_a_pipe_is_not_replaced(tmp_path):
    (real := tmp_path / "real.json").touch(0o600)
    (link := tmp_path / "link.json").symlink_to(real)
    results.write(link, [{"a": 1}])
    assert link.is_symlink()
    assert (json.loads(real.read_text()), stat.S_IMODE(real.stat().st_mode)) == ([{"a": 1}], 0o600)

    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        results.write(pipe, [{"a": 2}])
        assert json.load(reader) == [{"a": 2}]
