import asyncio

import pytest

from tests.support.records import build_caller
from tests.support.simulation import (
    OK,
    TOOL_ERROR,
    UNREACHABLE,
    SimulatedMesh,
    count_outcomes,
    echo_arguments,
    get_outcome_label,
    hang_forever,
    script_outcomes,
    use_fake_clock,
)

CACHE_POLICY = {"cache": {"ttl": 10, "stale_if_error": 100}}


async def get_cache_states(mesh, *calls):
    return [(await mesh.call(**options)).report.cache for options in calls]


@use_fake_clock
async def test_nothing_is_cached_or_merged_by_default():
    mesh = SimulatedMesh(echo_arguments)
    await mesh.call_concurrently(3)
    assert len(mesh.requests) == 3
    cache_options = {"use_cache": True}
    assert await get_cache_states(mesh, cache_options, cache_options, {}) == ["miss", "hit", "off"]


@use_fake_clock
async def test_entry_is_served_for_equal_arguments_until_it_expires():
    mesh = SimulatedMesh(echo_arguments, policy=CACHE_POLICY)
    argument_sets = [{"a": 1, "b": 2}, {"b": 2, "a": 1}, {"a": 1.0, "b": 2}]
    assert await get_cache_states(mesh, *({"arguments": a} for a in argument_sets)) == [
        "miss",
        "hit",
        "miss",
    ]
    await asyncio.sleep(10)
    assert await get_cache_states(mesh, {"arguments": argument_sets[0]}) == ["miss"]


@use_fake_clock
async def test_an_error_is_never_stored():
    mesh = SimulatedMesh(script_outcomes(TOOL_ERROR, OK), policy=CACHE_POLICY)
    assert list(map(get_outcome_label, await mesh.run_load(1, 3))) == ["tool_error", "ok", "ok"]
    assert len(mesh.requests) == 2


@pytest.mark.parametrize(("shared", "expected_state"), [(False, "miss"), (True, "hit")])
@use_fake_clock
async def test_entry_is_scoped_to_one_api_key_unless_upstream_is_shared(shared, expected_state):
    mesh = SimulatedMesh(echo_arguments, policy=CACHE_POLICY, shared=shared)
    assert await get_cache_states(
        mesh, {"principal": build_caller("a")}, {"principal": build_caller("b")}
    ) == ["miss", expected_state]
    assert (
        get_outcome_label(await mesh.call(principal=build_caller("c", deny=("u_read",))))
        == "forbidden"
    )


@use_fake_clock
async def test_changing_upstream_url_invalidates_its_entries():
    mesh = SimulatedMesh(echo_arguments, policy=CACHE_POLICY)
    await mesh.call()
    mesh.configure(endpoints="ab", policy=CACHE_POLICY)
    assert await get_cache_states(mesh, {}) == ["hit"]
    mesh.configure(endpoints="c", policy=CACHE_POLICY)
    assert await get_cache_states(mesh, {}) == ["miss"]


@use_fake_clock
async def test_identical_calls_share_one_request():
    mesh = SimulatedMesh(echo_arguments, policy=CACHE_POLICY)
    outcomes = await mesh.call_concurrently(1000)
    assert (count_outcomes(outcomes), len(mesh.requests)) == ({"ok": 1000}, 1)
    assert [outcome.report.cache for outcome in outcomes[:2]] == ["miss", "merged"]


@use_fake_clock
async def test_shared_request_is_cancelled_only_when_last_waiter_exits():
    mesh = SimulatedMesh(script_outcomes(OK, latency=5), policy=CACHE_POLICY)
    cancelled_call, short_timeout_call, no_timeout_call = (
        mesh.start(),
        mesh.start(timeout=1),
        mesh.start(),
    )
    await asyncio.sleep(0.5)
    cancelled_call.cancel()
    assert [
        get_outcome_label(await short_timeout_call),
        get_outcome_label(await no_timeout_call),
    ] == ["deadline_exceeded", "ok"]
    await mesh.call_concurrently(2, "other", timeout=1)
    await asyncio.sleep(0.01)
    assert [request.cancelled for request in mesh.requests] == [False, True]


@use_fake_clock
async def test_new_callers_do_not_keep_a_hung_request_alive():
    mesh, calls = SimulatedMesh(hang_forever, policy=CACHE_POLICY), []
    for _ in range(30):
        calls.append(mesh.start(timeout=1))
        await asyncio.sleep(0.1)
        mesh.handler = echo_arguments
    assert get_outcome_label(await calls[-1]) == "ok"


@pytest.mark.parametrize("outage", [script_outcomes(UNREACHABLE), hang_forever])
@use_fake_clock
async def test_outage_is_served_from_expired_entry_marked_stale(outage):
    mesh = SimulatedMesh(script_outcomes(OK), policy=CACHE_POLICY | {"timeout": 2})
    await mesh.call()
    mesh.handler = outage
    await asyncio.sleep(20)
    for outcome in await mesh.run_load(2, 10):
        assert (outcome.result, outcome.report.cache) == (OK.result, "stale")
        assert outcome.report.age >= 20
    await asyncio.sleep(100)
    assert get_outcome_label(await mesh.call()) != "ok"


@use_fake_clock
async def test_tool_error_is_not_masked_by_stale_entry():
    mesh = SimulatedMesh(script_outcomes(OK, TOOL_ERROR), policy=CACHE_POLICY)
    await mesh.call()
    await asyncio.sleep(20)
    assert get_outcome_label(await mesh.call()) == "tool_error"
