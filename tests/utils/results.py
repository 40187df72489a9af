"""v3 benchmark records, written out here so that the reader is not tested against our writer."""

import json

TTFT, RATE = "time_to_first_token(ms)", "token_per_sec"
CASE = "prompt=128 new=32 batch=1"
JOB = "arn:aws:devicefarm:us-west-2:111122223333:job:project/run/"


def create_samples(value, count=12):
    """Evenly spaced within 1% of `value`."""
    return [value * (1 + 0.01 * (2 * index / max(1, count - 1) - 1)) for index in range(count)]


def create_record(
    values, metric=TTFT, model="llama", device="Galaxy S22", system="Android 13", **info
):
    benchmark = {"name": "b", "mode": "inference", "dtype": info.pop("dtype", None)}
    backend, runner = info.pop("backend", "xnnpack"), info.pop("runner", {})
    return {
        "benchmark": {**benchmark, "extra_info": {"case": CASE, **info}},
        "model": {"name": model, "type": "OSS model", "backend": backend},
        "metric": {"name": metric, "benchmark_values": values, "target_value": 0},
        "runners": [{"name": device, "type": system, **runner}],
    }


def create_runs(values, metric=TTFT, **options):
    """A record for each run. A single value stands for three runs that differ by 0.2%."""
    if not isinstance(values, list):
        values = [values * factor for factor in (0.998, 1, 1.002)]
    return [
        create_record(create_samples(value), metric, run_id=f"run {index}", **options)
        for index, value in enumerate(values)
    ]


def create_failure(**options):
    return create_record(0, "FAILURE_REPORT", **options)


def save_records(path, records):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(records))
    return str(path)
