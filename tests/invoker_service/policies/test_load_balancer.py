import asyncio
from random import Random

import pytest

from tests.support.records import build_caller
from tests.support.simulation import (
    HTTP_503,
    OK,
    UNREACHABLE,
    SimulatedMesh,
    count_outcomes,
    get_outcome_label,
    get_time,
    hang_forever,
    script_outcomes,
    use_fake_clock,
)


def build_endpoint_handler(**handlers):
    return lambda request: handlers.get(request.endpoint, script_outcomes(OK, latency=0.01))(
        request
    )


@pytest.mark.parametrize("caller_count", [1, 32])
@use_fake_clock
async def test_slow_replica_receives_few_calls_and_equal_replicas_share_the_rest(caller_count):
    mesh = SimulatedMesh(
        build_endpoint_handler(c=script_outcomes(OK, latency=0.2)), endpoints="abc"
    )
    await mesh.run_load(caller_count, 1600 // caller_count)
    assert mesh.get_traffic_share("c") < 0.05
    assert min(mesh.get_traffic_share("a"), mesh.get_traffic_share("b")) > 0.3


@use_fake_clock
async def test_fast_failing_replica_is_not_preferred():
    mesh = SimulatedMesh(
        build_endpoint_handler(a=script_outcomes(HTTP_503)),
        endpoints="ab",
        policy={"breaker": {"failures": 999}},
    )
    assert count_outcomes(await mesh.run_load(8, 200)) == {"ok": 1600}
    assert mesh.get_traffic_share("a") < 0.02


@use_fake_clock
async def test_unresponsive_replica_is_not_selected():
    mesh = SimulatedMesh(build_endpoint_handler(), endpoints="ab")
    await mesh.run_load(2, 20)
    mesh.handler, calls = build_endpoint_handler(a=hang_forever), []
    for _ in range(600):
        calls.append(mesh.start())
        await asyncio.sleep(0.1)
    assert sum(not call.done() for call in calls) <= 2


@use_fake_clock
async def test_failover_is_instant_and_needs_no_budget():
    mesh, started_at = (
        SimulatedMesh(
            build_endpoint_handler(a=script_outcomes(UNREACHABLE)),
            endpoints="ab",
            policy={"max_concurrency": 64},
        ),
        get_time(),
    )
    assert count_outcomes(await mesh.call_concurrently(60, "write")) == {"ok": 60}
    assert get_time() - started_at < 0.02


@use_fake_clock
async def test_recovered_replica_is_used_again():
    mesh = SimulatedMesh(build_endpoint_handler(a=script_outcomes(UNREACHABLE)), endpoints="ab")
    await mesh.run_load(2, 3000)
    mesh.handler = build_endpoint_handler()
    await mesh.run_load(2, 1100)
    mesh.requests.clear()
    await mesh.run_load(2, 100)
    assert mesh.get_traffic_share("a") > 0.3


@use_fake_clock
async def test_a_stateful_upstream_keeps_each_caller_on_one_endpoint_through_retries():
    mesh = SimulatedMesh(script_outcomes(HTTP_503, OK), endpoints="abc", stateful=True)
    for name in "stuvwxyz":
        await mesh.run_load(3, 5, principal=build_caller(name))
    pairs = {(request.context.call.principal.name, request.endpoint) for request in mesh.requests}
    assert len(pairs) == 8
    assert len({endpoint for _, endpoint in pairs}) > 1


@use_fake_clock
async def test_hedging_reduces_tail_latency_and_cancels_the_slower_attempt():
    random = Random(3)

    async def stall_randomly(request):
        await asyncio.sleep(1 if random.random() < 0.03 else random.uniform(0.004, 0.006))
        return OK

    mesh, latencies = SimulatedMesh(stall_randomly, endpoints="ab", policy={"hedge": True}), []
    for _ in range(2000):
        started_at = get_time()
        assert get_outcome_label(await mesh.call()) == "ok"
        latencies.append(get_time() - started_at)
    await asyncio.sleep(0.001)
    assert sorted(latencies)[1980] < 0.02
    assert 2000 < len(mesh.requests) < 2200
    assert sum(request.cancelled for request in mesh.requests) == len(mesh.requests) - 2000


@pytest.mark.parametrize(("tool", "request_count"), [("read", 2), ("write", 1)])
@use_fake_clock
async def test_only_a_repeatable_tool_is_hedged(tool, request_count):
    mesh = SimulatedMesh(script_outcomes(OK, latency=1), endpoints="ab", policy={"hedge": 0.1})
    await mesh.call(tool)
    assert (
        len({request.endpoint for request in mesh.requests}) == len(mesh.requests) == request_count
    )
