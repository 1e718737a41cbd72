import asyncio
from random import Random

from tests.support.records import build_caller
from tests.support.simulation import (
    OK,
    SimulatedMesh,
    count_outcomes,
    get_outcome_label,
    hang_forever,
    script_outcomes,
    use_fake_clock,
)


@use_fake_clock
async def test_calls_beyond_concurrency_and_queue_limits_are_rejected_immediately():
    mesh = SimulatedMesh(script_outcomes(OK, latency=1), policy={"max_concurrency": 64})
    outcomes = await mesh.call_concurrently(1200)
    assert count_outcomes(outcomes) == {"ok": 64 + 1024, "overloaded": 112}
    assert (mesh.max_in_flight, round(outcomes[-1].report.waited)) == (64, 0)


@use_fake_clock
async def test_tool_can_have_its_own_concurrency_limit():
    mesh = SimulatedMesh(script_outcomes(OK, latency=1), tools={"read": {"max_concurrency": 2}})
    await mesh.call_concurrently(10)
    assert mesh.max_in_flight == 2
    await mesh.call_concurrently(4, "other")
    assert mesh.max_in_flight == 4


@use_fake_clock
async def test_caller_that_fills_the_queue_does_not_starve_another_caller():
    mesh = SimulatedMesh(script_outcomes(OK, latency=0.1), policy={"max_concurrency": 1})
    bulk_calls = asyncio.ensure_future(
        mesh.call_concurrently(1100, principal=build_caller("flood"))
    )
    await asyncio.sleep(0.01)
    outcome = await mesh.call(principal=build_caller("quiet"))
    assert get_outcome_label(outcome) == "ok"
    assert outcome.report.waited < 0.25
    await bulk_calls


@use_fake_clock
async def test_overload_sheds_calls_that_would_miss_their_deadline():
    random = Random(1)

    async def handle_request(request):
        await asyncio.sleep(random.uniform(0.08, 0.12))
        return OK

    mesh, calls = SimulatedMesh(handle_request, policy={"max_concurrency": 4}), []
    for _ in range(4000):
        calls.append(mesh.start(timeout=1))
        await asyncio.sleep(1 / 200)
    assert count_outcomes(await asyncio.gather(*calls))["ok"] >= 0.98 * 40 * 20
    assert sum(request.cancelled for request in mesh.requests) <= 4


@use_fake_clock
async def test_increased_limit_applies_while_all_permits_are_held():
    mesh = SimulatedMesh(hang_forever, policy={"max_concurrency": 1})
    calls = [mesh.start() for _ in range(2)]
    await asyncio.sleep(1)
    mesh.configure(policy={"max_concurrency": 3})
    calls.append(mesh.start())
    await asyncio.sleep(1)
    assert mesh.in_flight == 3
