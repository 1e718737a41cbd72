"""Scenarios in which one caller, tool or upstream could block the others."""

import asyncio
import time
from statistics import median

from benchmarks.chaos.harness import count_failures, count_successes
from benchmarks.chaos.scenario import FASTMCP, HAPROXY, Batch, Scenario, ScenarioResult
from benchmarks.load import CallFailedError
from benchmarks.report import format_number


async def measure_failing_arguments(trial, status):
    other_caller = trial.scenario.callers - 1
    async with trial.send_calls_in_background(20, status=status, timeout=5):
        await asyncio.sleep(2)
        records = await trial.send_calls(40, rate=2, caller=other_caller, timeout=10)
    failure_count, max_seconds = count_failures(records), max(r.seconds for r in records)
    yield ScenarioResult(
        f"One caller's arguments cause {status}s" + ("" if other_caller else "; no API keys"),
        "another caller loses no call",
        not failure_count,
        f"another loses {failure_count} of {len(records)}; slowest {max_seconds:.1f} s",
    )


async def measure_slow_sibling(trial):
    slow_calls = asyncio.create_task(trial.send_calls(70, seconds=30))
    await asyncio.sleep(3)
    records = await trial.send_calls(10, rate=1, tool="echo_sibling", caller=1, timeout=10)
    slow_calls.cancel()
    await asyncio.wait([slow_calls])
    max_seconds = max(record.seconds for record in records)
    yield ScenarioResult(
        "70 slow calls in flight; another caller uses a fast tool",
        "all succeed within 1 s",
        not count_failures(records) and max_seconds < 1,
        f"{count_successes(records)} of {len(records)} succeed; slowest {max_seconds:.2f} s",
    )


async def measure_long_retry_after(trial):
    await trial.replica.set_faults(retry_after_once=86400, **trial.scenario.faults)
    for _ in range(20):
        await trial.send_calls(4, timeout=5)
        if await trial.replica.get_count("throttled"):
            break
    assert await trial.replica.get_count("throttled"), "no call reached the throttling replica"
    await asyncio.sleep(2)
    records = await trial.send_calls(40, rate=20, timeout=5)
    records += await trial.send_calls(40, rate=20, tool="echo_sibling", timeout=5)
    sibling_count = await trial.replica.get_count("echo_sibling")
    yield ScenarioResult(
        "One tool on one of two replicas sends `Retry-After: 86400` once",
        "other tools and replicas work",
        not count_failures(records) and sibling_count > 0,
        f"{count_successes(records)} of {len(records)} succeed;"
        f" it serves {sibling_count} of another tool's 40",
    )


async def measure_hung(trial):
    async def call_other_upstream():
        await trial.echo(0, upstream=1)

    async def measure_latencies():
        return [
            await _measure_median_latency(request)
            for request in (call_other_upstream, trial.client.list_tools)
        ]

    await trial.replica.set_faults(seconds=600)
    baseline_latencies = await measure_latencies()
    calls = [asyncio.create_task(trial.try_echo(n, upstream=0, timeout=60)) for n in range(500)]
    await asyncio.sleep(3)
    loaded_latencies = await measure_latencies()
    is_still_hung = not any(task.done() for task in calls)
    for task in calls:
        task.cancel()
    await asyncio.wait(calls)
    for operation, baseline_ms, loaded_ms in zip(
        ("a call to another", "a listing"), baseline_latencies, loaded_latencies, strict=True
    ):
        loaded_text = f"{format_number(loaded_ms)} ms" if loaded_ms else "no response in 3 s"
        yield ScenarioResult(
            f"500 calls hang on one upstream: {operation}",
            "no delay",
            # The threshold of twice the baseline median allows for measurement noise.
            is_still_hung and loaded_ms is not None and loaded_ms < 2 * baseline_ms,
            f"{format_number(baseline_ms)} ms, then {loaded_text}",
        )


async def _measure_median_latency(request):
    """Returns the median in ms over 200 requests or 1 s, or None if a request fails or hangs."""
    samples = []
    while len(samples) < 200 and sum(samples) < 1000:
        start_time = time.perf_counter()
        try:
            await asyncio.wait_for(request(), 3)
        except TimeoutError, CallFailedError:
            return None
        samples.append(1000 * (time.perf_counter() - start_time))
    return median(samples)


SCENARIOS = [
    *(
        Scenario(
            measure_failing_arguments,
            Batch.ISOLATION,
            variant=f"{status}{suffix}",
            parameters={"status": status},
            faults={"seconds": 0.02},
            callers=callers,
            # The peers have no API keys, so their two variants would be identical.
            unsupported_gateways=(FASTMCP, HAPROXY) if suffix else (),
        )
        for callers, suffix in ((2, ""), (1, "_anonymous"))
        for status in (500, 504)
    ),
    Scenario(measure_slow_sibling, Batch.ISOLATION, callers=2),
    Scenario(measure_long_retry_after, Batch.ISOLATION, replicas=2, faults={"seconds": 0.1}),
    Scenario(measure_hung, Batch.EXCLUSIVE, replicas=2, distinct_upstreams=True),
]
