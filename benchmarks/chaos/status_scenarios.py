"""Scenarios that compare the reported health of an upstream with its real state."""

import asyncio
import json
import time

from benchmarks.chaos.haproxy import fetch_server_status
from benchmarks.chaos.harness import measure_time_until
from benchmarks.chaos.outage_scenarios import run_outage
from benchmarks.chaos.scenario import (
    FASTMCP,
    HAPROXY,
    Batch,
    Scenario,
    ScenarioResult,
    format_delay,
)
from tests.support.processes import TU

_STATUS_TIMEOUT = 30


async def _fetch_health(trial):
    """Returns the upstream's health, such as "up" or "down", and the text that gives its cause."""
    if trial.gateway == HAPROXY:
        row = await fetch_server_status(trial.server)
        return row["status"].split()[0].lower(), row["check_code"]
    command = (TU, "status", "--json")
    output = await asyncio.to_thread(trial.run_command, *command, env=trial.server.env)
    [upstream] = json.loads(output)["upstreams"]
    return upstream["health"], upstream["cause"] + upstream["cause_detail"]


async def _measure_time_to_health(trial, expected_health, start_time):
    async def has_expected_health():
        health, _ = await _fetch_health(trial)
        return health == expected_health

    return await measure_time_until(has_expected_health, start_time, _STATUS_TIMEOUT, interval=1)


async def measure_expired_credential(trial):
    async with trial.send_calls_in_background(5, timeout=5):
        await asyncio.sleep(10)
        await trial.replica.set_faults(failures=1, fails_probes=True, status=401)
        seconds = await _measure_time_to_health(trial, "down", time.monotonic())
        _, cause = await _fetch_health(trial)
    has_cause = "401" in cause
    yield ScenarioResult(
        "Its credential expires, so every request gets 401",
        "shown as down, with the cause",
        seconds is not None and has_cause,
        f"{format_delay('shown as down', seconds, _STATUS_TIMEOUT)}"
        + (", with the cause" if has_cause else ""),
    )


async def measure_idle_recovery(trial, kind):
    await trial.echo(0)
    outage = asyncio.create_task(run_outage(trial, kind, 120))
    await asyncio.sleep(0.1)
    await trial.send_calls(50, rate=5, timeout=1)
    down_seconds = await _measure_time_to_health(trial, "down", time.monotonic())
    seconds = await _measure_time_to_health(trial, "up", await outage)
    text = f"{format_delay('shown as up', seconds, _STATUS_TIMEOUT)}"
    yield ScenarioResult(
        f"It recovers from {'a kill' if kind == 'kill' else '503s'} while no one calls",
        "shown as up within 15 s",
        down_seconds is not None and seconds is not None and seconds <= 15,
        "never shown as down" if down_seconds is None else text,
    )


SCENARIOS = [
    Scenario(measure_expired_credential, Batch.RECOVERY, unsupported_gateways=(FASTMCP,)),
    *(
        Scenario(
            measure_idle_recovery,
            Batch.BACKGROUND,
            variant=kind,
            parameters={"kind": kind},
            unsupported_gateways=(FASTMCP,),
        )
        for kind in ("kill", "503")
    ),
]
