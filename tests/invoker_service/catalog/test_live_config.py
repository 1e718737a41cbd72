import asyncio
import gc

from tests.support.simulation import (
    HTTP_503,
    OK,
    SimulatedMesh,
    count_outcomes,
    get_outcome_label,
    script_outcomes,
    use_fake_clock,
)


@use_fake_clock
async def test_policy_change_applies_to_next_call_without_resetting_breaker():
    mesh = SimulatedMesh(
        script_outcomes(HTTP_503), policy={"breaker": {"failures": 2, "cooldown": 9}}
    )
    await mesh.run_load(1, 2)
    mesh.configure(policy={"timeout": 1})
    assert get_outcome_label(await mesh.call()) == "circuit_open"
    await asyncio.sleep(9)
    mesh.handler = script_outcomes(OK, latency=2)
    assert get_outcome_label(await mesh.call()) == "deadline_exceeded"


@use_fake_clock
async def test_change_to_another_tool_does_not_reset_rate_limit():
    policy = {"rate_limit": {"per_second": 0.1}}
    mesh = SimulatedMesh(script_outcomes(OK), policy=policy)
    await mesh.call()
    mesh.configure(policy=policy, tools={"other": {"timeout": 20}})
    assert (await mesh.call()).report.waited > 9


@use_fake_clock
async def test_upstream_policy_change_does_not_reset_rate_limit():
    policy = {"rate_limit": {"per_second": 0.1}}
    mesh = SimulatedMesh(script_outcomes(OK), policy=policy)
    await mesh.call()
    mesh.configure(policy=policy | {"timeout": 20})
    await asyncio.sleep(0.1)
    mesh.get_status()
    gc.collect()
    assert (await mesh.call()).report.waited > 9


@use_fake_clock
async def test_removed_endpoint_is_drained_before_it_is_closed():
    mesh = SimulatedMesh(script_outcomes(OK, latency=1), policy={"max_concurrency": 2})
    calls = asyncio.ensure_future(mesh.call_concurrently(4))
    await asyncio.sleep(0.5)
    mesh.configure(endpoints="b")
    assert (await mesh.call()).report.endpoint == "http://b"
    assert mesh.closed == []
    assert count_outcomes(await calls) == {"ok": 4}
    await asyncio.sleep(0.1)
    assert mesh.closed == ["a"]


@use_fake_clock
async def test_changing_one_tool_does_not_rebuild_the_others():
    mesh = SimulatedMesh(script_outcomes(OK))
    old_tools = dict(mesh.service.snapshot.tools)
    mesh.configure(tools={"write": {"timeout": 1}})
    new_tools = mesh.service.snapshot.tools
    assert [name for name in old_tools if old_tools[name] is not new_tools[name]] == ["u_write"]
