"""The guarantees about calls, with registry, invoker and bridge as three processes."""

import asyncio
import json
import time
from collections import Counter
from random import Random

import aiohttp
import pytest

from mesh_core.model.policy import DEFAULT_MAX_CONCURRENCY, RESERVED_PERMITS
from tests.support.bridge_client import RawClient
from tests.support.mesh import start_cluster
from tests.support.processes import Processes
from tests.support.upstream import Drop, MockUpstream, Status, echo, hang
from tests.support.waiting import wait_until, wait_until_async


async def fail_randomly(call: str, duration: float):
    """Fails 30% of requests, seeded by `call` so that the test is deterministic."""
    _attempts[call] += 1
    if Random(f"{call}:{_attempts[call]}").random() < 0.3:
        raise Status(503)
    await asyncio.sleep(duration)
    return call


async def charge_card():
    raise Drop


async def block_call():
    await hang()


async def simulate_outage():
    if not _recovery_flag:
        raise Status(503)
    return "back"


_attempts, _recovery_flag = Counter(), set()
UPSTREAMS = ("flaky", "dead", "dropping", "hanging", "stuck", "healthy")
POLICIES = {"dead": {"recovery_timeout": 1}}


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mesh")
    with Processes(directory) as processes:
        upstreams = {
            name: processes.enter_context(MockUpstream(echo, charge_card)) for name in UPSTREAMS
        }
        for upstream in upstreams.values():
            for tool in (fail_randomly, block_call, simulate_outage):
                upstream.add_tool(tool, idempotent=True)
        cluster = start_cluster(processes, home=directory / "home")
        config = [
            {"name": name, "url": upstream.url, "policy": POLICIES.get(name, {})}
            for name, upstream in upstreams.items()
        ]
        (directory / "mesh.yaml").write_text(json.dumps({"upstreams": config}))
        assert cluster.run_tu("apply", directory / "mesh.yaml").returncode == 0
        wait_until(lambda: all(u.get_requests("tools/list") for u in upstreams.values()))
        cluster.upstreams = upstreams
        yield cluster


@pytest.fixture
async def client(mesh):
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        yield RawClient(http, mesh.mcp_url)


def get_reason(response):
    return (
        response.result.get("_meta", {}).get("toolmesh/error", {}).get("details", {}).get("reason")
    )


@pytest.mark.parametrize(
    ("caller_count", "calls_per_caller", "duration"),
    [
        (32, 20, 0),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [(1, 200, 0), (200, 4, 0), (32, 16, 0.2), (200, 4, 0.2)]
        ),
    ],
)
async def test_a_flaky_tool_succeeds_with_no_policy_configured(
    client, caller_count, calls_per_caller, duration
):
    async def run_caller(number):
        calls = [f"{caller_count}-{duration}-{number}-{n}" for n in range(calls_per_caller)]
        responses = [
            await client.call("flaky_fail_randomly", {"call": c, "duration": duration})
            for c in calls
        ]
        return sum(
            a.result["content"][0]["text"] == c for a, c in zip(responses, calls, strict=True)
        )

    assert (
        sum(await asyncio.gather(*map(run_caller, range(caller_count))))
        >= 0.985 * caller_count * calls_per_caller
    )


async def test_promise_4_no_call_exceeds_its_deadline(mesh, client):
    upstream, start_time = mesh.upstreams["hanging"], time.monotonic()
    # More than the endpoint's concurrency limit, so that some calls are queued.
    calls = [client.call("hanging_block_call", _meta={"toolmesh/timeout": 1}) for _ in range(100)]
    assert set(map(get_reason, await asyncio.gather(*calls))) <= {"deadline_exceeded", "overloaded"}
    assert 1 <= time.monotonic() - start_time < 5
    await wait_until_async(lambda: upstream.calls and not upstream.running)


async def test_promise_5_a_call_that_may_have_run_is_not_sent_again(mesh, client):
    assert get_reason(await client.call("dropping_charge_card")) == "outcome_unknown"
    assert len(mesh.upstreams["dropping"].calls) == 1


async def test_promise_6_an_outage_is_not_amplified_and_ends_within_the_cooldown(mesh, client):
    upstream, start_time = mesh.upstreams["dead"], time.monotonic()
    initial_count = len(upstream.requests)

    async def run_caller():
        return [get_reason(await client.call("dead_simulate_outage")) for _ in range(20)]

    reasons = await asyncio.gather(*(run_caller() for _ in range(10)))
    assert {"circuit_open"} <= set().union(*reasons) <= {"unavailable", "circuit_open"}
    # Health probes count too.
    assert len(upstream.requests) - initial_count <= 30 + time.monotonic() - start_time
    _recovery_flag.add(True)

    async def has_recovered():
        return get_reason(await client.call("dead_simulate_outage")) is None

    await wait_until_async(has_recovered, timeout=11)


async def test_promise_7_hung_calls_delay_neither_another_upstream_nor_a_listing(mesh, client):
    blocked_calls = [asyncio.ensure_future(client.call("stuck_block_call")) for _ in range(500)]
    permit_count = DEFAULT_MAX_CONCURRENCY - RESERVED_PERMITS
    await wait_until_async(lambda: mesh.upstreams["stuck"].running == permit_count)
    async with asyncio.timeout(10):
        for n in range(50):
            assert (await client.call("healthy_echo", {"n": n})).value == {"n": n}
        assert "healthy_echo" in await client.list_tools()
    assert not any(call.done() for call in blocked_calls)
    for call in blocked_calls:
        call.cancel()
    await wait_until_async(lambda: not mesh.upstreams["stuck"].running)
