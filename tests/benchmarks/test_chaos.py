"""Tests that the fault benchmark injects the faults that it describes, and reports them."""

import asyncio
import subprocess
import sys
import time

import aiohttp
import pytest

from benchmarks.chaos.__main__ import build_rows, format_table, render_chart
from benchmarks.chaos.replica import Replica
from benchmarks.chaos.scenario import GATEWAYS, HAPROXY, MESH, ScenarioResult
from benchmarks.chaos.upstream_limits import Quota, ThrashingProcessor
from benchmarks.environment import Testbed
from benchmarks.load import CallFailedError, McpClient
from tests.support.processes import ROOT, find_program


@pytest.fixture
def replica():
    with Testbed() as testbed:
        yield Replica(testbed)


def test_quota_reports_remaining_calls_and_rejects_the_excess():
    quota = Quota(2, "`RateLimit`")
    assert quota.try_acquire()
    assert quota.build_headers()["RateLimit"] == '"default";r=1;t=1'
    assert [quota.try_acquire(), quota.try_acquire()] == [True, False]
    assert quota.build_rejection() == (429, {})
    assert Quota(2, "503 with `Retry-After`").build_rejection() == (503, {"Retry-After": "1"})


async def test_thrashing_halves_throughput_at_four_times_the_capacity():
    processor, start_time = ThrashingProcessor(capacity=2), time.monotonic()
    await asyncio.gather(*(processor.run_job(0.01) for _ in range(8)))
    # At full throughput the jobs would take 0.04 s.
    assert time.monotonic() - start_time > 0.07


def test_gateway_without_results_is_not_applicable_and_not_charted():
    result = ScenarioResult("title", "target", False, "3 fail", ("panel", 3, "3"))
    rows = build_rows(
        {("a", MESH): [result, result], ("a", HAPROXY): [result] * 2}, ["a"], GATEWAYS
    )
    expected_row = "| title | 3 fail | n/a | 3 fail | target: **missed** |"
    assert format_table(rows).splitlines()[2:] == [expected_row] * 2
    assert render_chart(rows).count("<rect") == 2


@pytest.mark.slow
async def test_request_count_includes_probes(replica):
    await replica.set_faults(failures=1, fails_probes=True)
    async with McpClient(replica.url, "modern") as client:
        for request in (client.request("ping", {}), client.echo("echo", 1)):
            with pytest.raises(CallFailedError, match="HTTP 503"):
                await request
    stats = await replica.get_stats()
    assert (stats["requests"], stats["calls"]) == (2, 1)


@pytest.mark.slow
async def test_call_that_crosses_an_idle_close_fails_without_running(replica):
    await replica.set_faults(idle_timeout=0.1)
    failed_texts = set()
    async with McpClient(replica.url, "modern") as client:
        for number in range(10):
            try:
                await client.echo("echo_once", number)
            except aiohttp.ClientError:
                failed_texts.add(f"<call {number}>")
            await asyncio.sleep(0.11)
    assert failed_texts
    assert failed_texts.isdisjoint(replica.read_executions())


@pytest.mark.slow
def test_haproxy_runs_unrepeatable_calls_twice_and_mesh_does_not():
    find_program("haproxy")
    command = [sys.executable, "-m", "benchmarks.chaos", "lost_responses", "--peer", "haproxy"]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert process.returncode == 0, process.stdout + process.stderr
    _, _, mesh_cell, haproxy_cell, *_ = process.stdout.splitlines()[-1].split("|")
    assert int(mesh_cell.split()[0]) == 0
    assert int(haproxy_cell.split()[0]) > 0
