"""Scenarios in which replicas crash, fail or slow down, or calls stall."""

import asyncio
import time
from collections import deque
from functools import partial

from benchmarks.chaos.harness import count_failures, measure_time_until
from benchmarks.chaos.scenario import MESH, Batch, Scenario, ScenarioResult, format_delay
from benchmarks.load import CallFailedError, generate_load

_CALLS_PER_SECOND = 15
_READMISSION_TIMEOUT = 60
# The title and the faults of each way in which a replica is broken.
_BROKEN_VARIANTS = {
    "401": ("401", {"failures": 1, "fails_probes": True, "status": 401}),
    "404": ("404", {"failures": 1, "fails_probes": True, "status": 404}),
    "tool_error": ("`isError`", {"tool_errors": True}),
}


async def _measure_readmission_time(trial):
    """Returns the seconds until the replica has served 20% of the last 5 s of calls."""
    call_counts = deque([0], maxlen=6)

    async def has_regained_share():
        call_counts.append(await trial.replica.get_count("calls"))
        return call_counts[-1] - call_counts[0] >= 0.2 * 5 * _CALLS_PER_SECOND

    await trial.replica.set_faults(**trial.scenario.faults)
    async with trial.send_calls_in_background(_CALLS_PER_SECOND):
        return await measure_time_until(
            has_regained_share, time.monotonic(), _READMISSION_TIMEOUT, interval=1
        )


async def measure_broken_replica(trial):
    error_name, faults = _BROKEN_VARIANTS[trial.scenario.variant]
    await trial.replica.set_faults(**faults)
    await trial.send_calls(100, _CALLS_PER_SECOND)
    initial_count = await trial.replica.get_count("calls")
    records = await trial.send_calls(400, _CALLS_PER_SECOND)
    call_count = await trial.replica.get_count("calls") - initial_count
    percent, failure_percent = (
        100 * n / len(records) for n in (call_count, count_failures(records))
    )
    seconds = await _measure_readmission_time(trial)
    title = f"One of three replicas fails fast with {error_name}"
    chart = (f"{title.replace('`', '')}: failed calls", failure_percent, f"{failure_percent:.1f}%")
    yield ScenarioResult(
        title,
        "it gets under 5% of calls, and its share once it recovers",
        percent < 5 and seconds is not None,
        f"it gets {percent:.1f}%; {failure_percent:.1f}% fail;"
        f" {format_delay('in use', seconds, _READMISSION_TIMEOUT)}",
        chart if trial.scenario.variant == "tool_error" else None,
    )


async def _kill_replica_under_load(trial, tool):
    """Returns the call count, and for each failed call's text whether it started after the kill."""
    is_killed, failures = False, {}

    async def send_call(number):
        started_after_kill = is_killed
        try:
            await trial.echo(number, tool, timeout=5)
        except CallFailedError:
            failures[f"<call {number}>"] = started_after_kill
            raise

    for replica in trial.replicas:
        await replica.set_faults(seconds=0.02)
    load = asyncio.create_task(generate_load(send_call, 32, seconds=4, allow_failures=True))
    await asyncio.sleep(2)
    trial.replica.kill()
    is_killed = True
    run = await load
    return len(run.latencies) + len(run.failures), failures


async def measure_kill(trial):
    calls, failures = await _kill_replica_under_load(trial, "echo")
    yield ScenarioResult(
        "`kill -9` one of two replicas; 32 callers; repeatable tool",
        "no failed call",
        not failures,
        f"{len(failures):,} of {calls:,} fail",
    )


async def measure_kill_unrepeatable(trial):
    calls, failures = await _kill_replica_under_load(trial, "echo_once")
    surviving_executions = trial.replicas[1].read_executions()
    duplicate_count = trial.count_duplicate_executions()
    # A call was in flight on the killed replica if it predates the kill and ran on no other.
    other_failures = {
        text for text, started_after_kill in failures.items() if started_after_kill
    } | (failures.keys() & set(surviving_executions))
    yield ScenarioResult(
        "The same; tool not repeatable",
        "none runs twice; only calls in flight there fail",
        not duplicate_count and not other_failures,
        f"{duplicate_count} run twice; of {calls:,},"
        f" {len(failures) - len(other_failures)} in flight"
        f" and {len(other_failures):,} others fail",
    )


async def measure_slow_replica(trial):
    for replica, seconds in zip(trial.replicas, (0.2, 0.01, 0.01), strict=True):
        await replica.set_faults(seconds=seconds)
    await generate_load(trial.echo, 32, seconds=3)
    counts = [await replica.get_count("calls") for replica in trial.replicas]
    percent = 100 * counts[0] / sum(counts)
    yield ScenarioResult(
        "One of three replicas is 20x slower",
        "it gets under 5% of calls",
        percent < 5,
        f"{percent:.1f}% of {sum(counts):,}",
    )


async def _measure_tail_latency(trial, tool):
    """Returns the 99th percentile in milliseconds, and the percentage of extra requests."""
    await trial.replica.set_faults(seconds=0.01, jitter=0.01, stalls=0.03)
    run = await generate_load(partial(trial.echo, tool=tool), 16, seconds=5)
    extra_requests = await trial.replica.get_count("calls") / len(run.latencies) - 1
    return 1000 * run.percentile(99), 100 * extra_requests


async def measure_stalls(trial):
    p99, extra_requests = await _measure_tail_latency(trial, "echo")
    text, meets_target = f"p99 {p99:,.0f} ms; {extra_requests:.1f}% more requests", False
    if trial.gateway == MESH:
        # This tool is not repeatable, and so is never hedged.
        unhedged_p99, _ = await _measure_tail_latency(trial, "echo_once")
        text += f"; unhedged {unhedged_p99:,.0f} ms"
        meets_target = unhedged_p99 >= 10 * p99 and extra_requests < 10
    yield ScenarioResult(
        "3% of requests stall for 1 s; hedging configured",
        "p99 10x lower, for under 10% more requests",
        meets_target,
        text,
    )


SCENARIOS = [
    *(
        Scenario(
            measure_broken_replica,
            Batch.BACKGROUND,
            variant=variant,
            replicas=3,
            faults={"seconds": 0.05, "jitter": 0.02},
        )
        for variant in _BROKEN_VARIANTS
    ),
    *(
        Scenario(measure, Batch.EXCLUSIVE, replicas=2, middleware_options={"reconnect": True})
        for measure in (measure_kill, measure_kill_unrepeatable)
    ),
    Scenario(measure_slow_replica, Batch.EXCLUSIVE, replicas=3),
    Scenario(measure_stalls, Batch.EXCLUSIVE, policy={"hedge": True}),
]
