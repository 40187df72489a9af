"""Which records are pooled and matched, and `--by`."""

import re

import pytest

from tests.utils.results import JOB, RATE, create_failure, create_record, create_runs


@pytest.mark.parametrize("key", ["device_pool", "device_pool_id"])
def test_devices_of_one_name_in_two_pools_are_not_pooled(compare, key):
    def create_side(job, **values):
        return [
            record
            for pool, value in values.items()
            for record in create_runs(value, job_arn=JOB + job + pool, **{key: pool})
        ]

    sides = create_side("1", public=100, private=100), create_side("2", public=80, private=120)
    outcome = compare(*sides)
    assert outcome.verdicts == (1, ["improvement", "regression"])
    private = outcome.rows[1]
    assert private["interval"][0] < private["change"] == pytest.approx(0.2)
    assert private["base"]["jobs"] + private["new"]["jobs"] == [JOB + "1private", JOB + "2private"]
    for output_format in ("table", "markdown"):
        text = compare(*sides, output_format=output_format).text
        order = "1private", "2private", "+20.0%", "1public", "2public", "-20.0%"
        assert re.search(".*".join(map(re.escape, order)), text, re.DOTALL)


def test_setups_are_not_pooled_but_may_differ_between_the_sides(compare):
    old, upgraded = create_runs(100), create_runs(130, system="Android 14")
    assert compare(old + upgraded, upgraded + old).verdicts == (0, ["unchanged"] * 2)
    table = compare(old, upgraded, output_format="table")
    assert table.status == 1
    assert table.text.splitlines()[1:3] == ["  base: Android 13", "  new: Android 14"]


DIFFERENCES = {
    "model": ({}, {"model": "mistral"}),
    "backend": ({}, {"backend": "xnnpack+compile"}),
    "device": ({}, {"device": "Pixel 8"}),
    "batch_size": ({}, {"case": "prompt=128 new=32 batch=32"}),
    "gpu_count": ({"runner": {"gpu_count": 1}}, {"runner": {"gpu_count": 8}}),
    "cpu_info": ({"runner": {"cpu_info": "EPYC"}}, {"runner": {"cpu_info": "Xeon"}}),
    "quantization": ({"args": {"quantization": None}}, {"args": {"quantization": "fp8"}}),
    "compile": ({"compile": False}, {"compile": True}),
}


@pytest.mark.parametrize("field", DIFFERENCES)
def test_a_differing_field_is_named_and_by_gives_the_ratio(compare, field):
    base, new = map(lambda it, options: create_runs(it, **options), (100, 50), DIFFERENCES[field])
    unmatched = compare(base, new)
    assert unmatched.verdicts == (3, ["base only", "new only"])
    assert f"differ in {field} (" in unmatched.notes
    assert f"Use --by {field} for their ratios" in unmatched.notes
    assert compare(base + new, new + base).verdicts == (0, ["unchanged"] * 2)

    for sides in (base, new), (base + new,):
        outcome = compare(*sides, options=["--by", field])
        assert outcome.verdicts == (0, ["better"])
        assert outcome.rows[0]["change"] == pytest.approx(-0.5)
    assert compare(new, base, options=["--ignore-field", field]).verdicts == (1, ["regression"])


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("dtype", {"dtype": "float32"}, {"dtype": "int8"}),
        ("torch_version", {"torch_version": "2.13"}, {"torch_version": "2.14"}),
        ("batch size", {}, {"case": "prompt=128 new=32 batch=8"}),
        ("model,backend", {}, {"model": "llama.gguf", "backend": "llama.cpp"}),
        ("device", {"runner": {"cpu_info": "A"}}, {"device": "B", "runner": {"cpu_info": "B"}}),
    ],
)
def test_by_takes_setup_fields_metadata_and_lists(compare, name, first, second):
    records = create_runs(100, **first) + create_runs(125, **second)
    assert compare(records, options=["--by", name]).verdicts == (0, ["worse"])


def test_by_does_not_call_a_possible_large_gain_noise(compare):
    records = create_runs(100) + create_runs([30, 50, 80], model="mistral")
    assert compare(records, options=["--by", "model"]).verdicts == (0, ["inconclusive"])


def test_by_never_matches_different_workloads(compare):
    records = create_runs(100) + create_runs(50, model="mistral", case="prompt=128 new=32 batch=8")
    outcome = compare(records, options=["--by", "model"])
    assert outcome.verdicts == (0, ["first only", "second only"])
    assert "--by model,batch_size" in outcome.notes


def test_by_pool(compare):
    options = ["--by", "device_pool"]
    public = create_runs(100, device_pool="public")
    records = [
        *public,
        *create_runs(125, device_pool="private"),
        *create_runs(50, device="Pixel 8", device_pool="lab"),
        create_failure(device_pool="broken"),
    ]
    assert compare(records, options=options).verdicts == (0, ["worse", "better", "fails"])
    text = compare(records, options=options, output_format="table").text
    assert re.search(r"public +private +change.*\n.*\n +TTFT +100 ms +125 ms +\+25.0%", text)
    assert "lab: Pixel 8" in text
    assert "fewer than two values of device_pool" in compare(public, options=options).text
    assert "unknown field 'modle'; the fields are" in compare(public, options=["--by=modle"]).text


def test_a_field_that_one_side_lacks_is_shown_but_does_not_prevent_a_match(compare):
    base, new = create_runs(100, args={"n": 1}), create_runs(120, args={"n": 1, "added": True})
    table = compare(base, new, output_format="table")
    assert (table.status, table.text.splitlines()[1]) == (1, "  new: added=true")


def create_log_records(lengths, rate, **info):
    """As `import -o` writes them: one case for each output length."""
    info = info or {"source": "log"}
    return [
        create_record([value], metric, case=f"prompt=20 new={length} batch=1", **info)
        for length in lengths
        for metric, value in {RATE: rate, "generate_time(ms)": 1e3 * length / rate}.items()
    ]


@pytest.mark.parametrize("info", [{}, {"llmstats_format": "1", "backend": "executorch"}])
def test_logged_requests_of_varying_length_are_pooled_for_their_rates_only(compare, info):
    base, new = (
        create_log_records([90, 97, 103], 40, **info),
        create_log_records([97, 99], 20, **info),
    )
    outcome = compare(base, new)
    [row] = outcome.rows
    assert (outcome.status, row["metric"], row["case"]) == (1, RATE, "any length batch=1")
    assert (row["base"]["value"], row["new"]["value"]) == pytest.approx((40, 20))
    assert (row["base"]["samples"], row["new"]["samples"]) == (3, 2)
    assert "rates are pooled" in outcome.notes


def test_logged_lengths_that_both_sides_repeat_remain_cases(compare):
    lengths = [10, 100] * 3
    rows = compare(create_log_records(lengths, 40), create_log_records(lengths, 40)).rows
    assert [row["case"] for row in rows[::2]] == [f"prompt=20 new={it} batch=1" for it in (10, 100)]
    rows = compare(create_log_records([*lengths, 50], 40), create_log_records(lengths, 40)).rows
    assert [row["base"]["samples"] for row in rows] == [7, 3, 3]


def test_requested_or_very_different_lengths_are_not_pooled(compare):
    for base, new in (
        (create_log_records([90, 97], 40), create_log_records([900, 970], 20)),
        (create_log_records([90], 40, warmup="2"), create_log_records([97], 20, warmup="2")),
    ):
        outcome = compare(base, new)
        assert {row["verdict"] for row in outcome.rows} == {"base only", "new only"}
        assert "differ in new_tokens" in outcome.notes


def test_a_crash_in_a_log_is_a_failure_beside_its_runs(compare):
    runs = create_log_records([90, 97], 40)
    crashed = [*runs, create_failure(case="batch=1", source="log", error_type="SIGABRT")]
    assert compare(runs, crashed).verdicts == (1, ["within noise", "now fails"])
    assert sorted(compare(crashed, runs).verdicts[1]) == ["fixed", "within noise"]
