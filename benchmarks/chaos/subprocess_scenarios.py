"""Scenarios in which a stdio server freezes, blocks or crashes."""

import asyncio
import time

from benchmarks.chaos.harness import count_failures, measure_time_to_success
from benchmarks.chaos.scenario import HAPROXY, Batch, Scenario, ScenarioResult, format_delay

_CALLER_TIMEOUT = 3
_REPLACEMENT_TIMEOUT = 60
_BUSY_SECONDS = 60


async def measure_stdio_freeze(trial):
    await trial.echo(0)
    for process in trial.list_subprocesses():
        process.suspend()
    freeze_time = time.monotonic()
    async with trial.send_calls_in_background(1, timeout=_CALLER_TIMEOUT) as records:
        seconds = await measure_time_to_success(records, freeze_time, _REPLACEMENT_TIMEOUT)
    yield ScenarioResult(
        f"A stdio server freezes; callers disconnect after {_CALLER_TIMEOUT} s",
        "replaced within 45 s",
        seconds is not None and seconds <= 45,
        f"{format_delay('in use', seconds, _REPLACEMENT_TIMEOUT)}",
    )


async def measure_stdio_busy(trial):
    await trial.echo(0)
    subprocesses = trial.list_subprocesses()
    blocking_call = asyncio.create_task(
        trial.record_call(tool="echo_once", block=_BUSY_SECONDS, timeout=_BUSY_SECONDS + 5)
    )
    await asyncio.sleep(1)
    async with trial.send_calls_in_background(1, timeout=_CALLER_TIMEOUT):
        record = await blocking_call
    is_running = all(process.is_running() for process in subprocesses)
    yield ScenarioResult(
        f"The same, but one call blocks it for {_BUSY_SECONDS} s and its caller waits",
        "not replaced",
        record.succeeded and is_running,
        f"the call {'succeeds' if record.succeeded else 'fails'};"
        f" {'not replaced' if is_running else 'replaced'}",
    )


async def measure_stdio_crash(trial):
    async with (
        trial.send_calls_in_background(5, timeout=10) as records,
        asyncio.TaskGroup() as group,
    ):
        await asyncio.sleep(2)
        for _ in range(6):
            group.create_task(trial.try_echo(-1, crash=True, timeout=10))
            await asyncio.sleep(10)
    percent = 100 * count_failures(records) / len(records)
    yield ScenarioResult(
        "One argument crashes a stdio server every 10 s",
        "under 2% of valid calls fail",
        percent < 2,
        f"{percent:.1f}% of {len(records)} valid calls fail",
    )


SCENARIOS = [
    Scenario(
        measure,
        Batch.BACKGROUND,
        uses_stdio=True,
        faults={"seconds": 0.1},
        middleware_options={"reconnect": True},
        unsupported_gateways=(HAPROXY,),
    )
    for measure in (measure_stdio_freeze, measure_stdio_busy, measure_stdio_crash)
]
