"""Scenarios that measure the cost of adaptive concurrency where no limit is needed."""

import time
from functools import partial

from benchmarks.chaos.harness import count_failures
from benchmarks.chaos.scenario import Batch, Scenario, ScenarioResult
from benchmarks.load import generate_load

_FIXED_LIMIT = 64
_WARM_UP_SECONDS, _MEASURED_SECONDS = 10, 25


async def _measure_steady_throughput(trial, upstream):
    """Returns the successful calls per second after the warm-up."""
    records, start_time = [], time.monotonic() + _WARM_UP_SECONDS
    end_time = start_time + _MEASURED_SECONDS

    async def send_call(_number):
        timeout = end_time + 0.1 - time.monotonic()
        records.append(await trial.record_call(upstream=upstream, timeout=timeout))

    await generate_load(send_call, _FIXED_LIMIT, _WARM_UP_SECONDS + _MEASURED_SECONDS)
    return (
        sum(r.succeeded and start_time < r.end_time <= end_time for r in records)
        / _MEASURED_SECONDS
    )


async def measure_throughput(trial, title):
    rate, baseline_rate = await trial.run_with_baseline(partial(_measure_steady_throughput, trial))
    yield ScenarioResult(
        f"{title}; {_FIXED_LIMIT} callers",
        "85% of the fixed limit's throughput",
        bool(baseline_rate) and rate >= 0.85 * baseline_rate,
        f"{rate:.0f} calls/s"
        + (f"; {baseline_rate:.0f} at a fixed limit of {_FIXED_LIMIT}" if baseline_rate else ""),
    )


async def measure_cold_burst(trial):
    records, baseline_records = await trial.run_with_baseline(partial(trial.send_calls, 60))
    seconds = max(record.seconds for record in records)
    baseline_seconds = max((record.seconds for record in baseline_records or ()), default=0)
    text = f"ends in {seconds:.1f} s"
    text += f"; {count_failures(records)} fail" if count_failures(records) else ""
    text += f"; {baseline_seconds:.1f} s at a fixed limit of {_FIXED_LIMIT}" * bool(
        baseline_seconds
    )
    yield ScenarioResult(
        f"Healthy; a cold burst of 60 calls of {trial.scenario.faults['seconds']:g} s",
        "at most 3 s later",
        not count_failures(records) and seconds <= baseline_seconds + 3,
        text,
    )


SCENARIOS = [
    *(
        Scenario(
            measure_throughput,
            Batch.THROUGHPUT,
            variant=variant,
            parameters={"title": title},
            faults=faults,
            baseline_limit=_FIXED_LIMIT,
        )
        for variant, title, faults in (
            ("healthy", "Healthy", {"seconds": 1, "jitter": 0.1}),
            ("noisy", "Healthy, with very noisy latency", {"seconds": 0.5, "sigma": 1.2}),
            ("flaky", "30% of requests get 503", {"seconds": 1, "jitter": 0.1, "failures": 0.3}),
        )
    ),
    *(
        Scenario(
            measure_cold_burst,
            Batch.BURSTS,
            variant=variant,
            faults={"seconds": seconds},
            baseline_limit=_FIXED_LIMIT,
        )
        for variant, seconds in (("fast", 0.5), ("slow", 5))
    ),
]
