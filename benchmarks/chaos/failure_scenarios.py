"""Scenarios in which requests fail at random, or connections close."""

import asyncio
from random import Random

from benchmarks.chaos.harness import count_failures, count_successes
from benchmarks.chaos.scenario import FASTMCP, Batch, Scenario, ScenarioResult
from benchmarks.load import generate_load

# By the percentage of requests that fail. At 80, the target is the rate of direct calls.
_MIN_SUCCESS_PERCENT = {30: 99.8, 50: 97, 80: 20}
_IDLE_TIMEOUT = 2


async def _build_flaky_result(trial, title_suffix, success_count, call_count):
    failure_percent = round(100 * trial.scenario.faults["failures"])
    percent, min_percent = 100 * success_count / call_count, _MIN_SUCCESS_PERCENT[failure_percent]
    requests_per_call = await trial.replica.get_count("requests") / call_count
    return ScenarioResult(
        f"{failure_percent}% of requests get 503{title_suffix}",
        f"{min_percent}% succeed; under 2.5 requests per call",
        percent >= min_percent and requests_per_call < 2.5,
        f"{percent:.1f}% of {call_count:,} succeed; {requests_per_call:.1f} requests per call",
    )


async def measure_flaky(trial):
    # FastMCP would saturate the CPU at the full rate.
    rate = 15 if trial.gateway == FASTMCP else 50
    records = await trial.send_calls(40 * rate, rate)
    suffix = ", probes included" if trial.scenario.faults.get("fails_probes") else ""
    yield await _build_flaky_result(trial, suffix, count_successes(records), len(records))


async def measure_flaky_callers(trial, caller_count, seconds):
    run = await generate_load(trial.echo, caller_count, seconds, 2000, allow_failures=True)
    suffix = f"; {caller_count} caller{'s' * (caller_count > 1)}"
    call_count = len(run.latencies) + len(run.failures)
    yield await _build_flaky_result(trial, suffix, len(run.latencies), call_count)


async def measure_lost_responses(trial):
    records = await trial.send_calls(100, rate=5, tool="echo_once")
    duplicate_count = trial.count_duplicate_executions()
    yield ScenarioResult(
        "20% of calls run and then get 504; tool not repeatable",
        "none runs twice",
        not duplicate_count,
        f"{duplicate_count} of {len(records)} run twice; {count_failures(records)} fail",
        ("20% of non-repeatable calls get 504: run twice", duplicate_count, str(duplicate_count)),
    )


async def measure_idle_connections(trial):
    # The gateway first observes the upstream close a connection.
    await trial.send_calls(4, tool="echo_once")
    await asyncio.sleep(_IDLE_TIMEOUT + 1)
    records, random = [], Random(0)
    for _ in range(140):
        records += await trial.send_calls(4, tool="echo_once")
        await asyncio.sleep(_IDLE_TIMEOUT + random.uniform(-0.1, 0.1))
    percent = 100 * count_failures(records) / len(records)
    duplicate_count = trial.count_duplicate_executions()
    yield ScenarioResult(
        f"Idle connections close after {_IDLE_TIMEOUT} s; tool not repeatable",
        "under 0.5% fail; none runs twice",
        percent < 0.5 and not duplicate_count,
        f"{percent:.1f}% of {len(records)} fail; {duplicate_count} run twice",
    )


SCENARIOS = [
    *(
        Scenario(
            measure_flaky,
            Batch.RANDOM_FAILURES,
            variant=str(percent),
            faults={"failures": percent / 100, "seconds": 0.2},
        )
        for percent in _MIN_SUCCESS_PERCENT
    ),
    Scenario(
        measure_flaky,
        Batch.RANDOM_FAILURES,
        variant="50_with_probes",
        faults={"failures": 0.5, "seconds": 0.2, "fails_probes": True},
    ),
    Scenario(
        measure_flaky_callers,
        Batch.BACKGROUND,
        variant="1",
        parameters={"caller_count": 1, "seconds": 280},
        faults={"failures": 0.3, "seconds": 0.1},
    ),
    Scenario(
        measure_flaky_callers,
        Batch.EXCLUSIVE,
        variant="200",
        parameters={"caller_count": 200, "seconds": 5},
        faults={"failures": 0.3},
    ),
    Scenario(measure_lost_responses, Batch.ISOLATION, faults={"lost_responses": 0.2}),
    Scenario(
        measure_idle_connections,
        Batch.BACKGROUND,
        faults={"idle_timeout": _IDLE_TIMEOUT, "seconds": 0.02},
        middleware_options={"reconnect": True},
    ),
]
