import asyncio

import pytest

from tests.support.records import build_caller
from tests.support.simulation import (
    HTTP_503,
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


@use_fake_clock
async def test_duplicate_joins_running_call_or_gets_its_stored_outcome():
    mesh = SimulatedMesh(echo_arguments)
    call = {"idempotency_key": "k", "arguments": {"n": 2**70}}
    outcomes = [*await mesh.call_concurrently(3, "write", **call), await mesh.call("write", **call)]
    assert {outcome.result.json for outcome in outcomes} == {b'{"n":1180591620717411303424}'}
    assert [outcome.report.cache for outcome in outcomes] == ["off", *["replayed"] * 3]
    assert len(mesh.requests) == 1


@use_fake_clock
async def test_same_idempotency_key_with_different_arguments_is_rejected():
    mesh = SimulatedMesh(echo_arguments)
    calls = [mesh.call("write", idempotency_key="k", arguments={"n": n}) for n in (1, 2)]
    assert list(map(get_outcome_label, await asyncio.gather(*calls))) == ["ok", "invalid_arguments"]
    assert len(mesh.requests) == 1


@use_fake_clock
async def test_idempotency_key_is_scoped_to_caller_and_tool():
    mesh = SimulatedMesh(echo_arguments, shared=True)
    for tool, name in [("write", "a"), ("write", "b"), ("peek", "a"), ("write", "a")]:
        await mesh.call(tool, idempotency_key="k", principal=build_caller(name))
    assert len(mesh.requests) == 3


@pytest.mark.parametrize(
    ("first_handler", "expected"),
    [
        (script_outcomes(UNREACHABLE), "ok"),
        (script_outcomes(TOOL_ERROR), "tool_error"),
        (script_outcomes(HTTP_503), "outcome_unknown"),
        (hang_forever, "outcome_unknown"),
    ],
)
@use_fake_clock
async def test_idempotency_key_is_released_only_if_tool_cannot_have_run(first_handler, expected):
    mesh = SimulatedMesh(first_handler)
    assert get_outcome_label(await mesh.call("write", idempotency_key="k", timeout=5)) != "ok"
    mesh.handler = script_outcomes(OK)
    assert get_outcome_label(await mesh.call("write", idempotency_key="k")) == expected


@use_fake_clock
async def test_two_invokers_sharing_a_data_directory_run_a_call_once():
    meshes = [SimulatedMesh(script_outcomes(OK, latency=1)) for _ in range(2)]
    outcomes = await asyncio.gather(*(mesh.call("write", idempotency_key="k") for mesh in meshes))
    assert count_outcomes(outcomes) == {"ok": 2}
    assert sum(len(mesh.requests) for mesh in meshes) == 1


@use_fake_clock
async def test_call_is_not_sent_if_idempotency_key_cannot_be_recorded(home):
    home.mkdir()
    (home / "idempotency.db").write_text("This is not a database. " * 100)
    mesh = SimulatedMesh(echo_arguments)
    outcome = await mesh.call("write", idempotency_key="k")
    assert (get_outcome_label(outcome), mesh.requests) == ("unavailable", [])
    assert "idempotency.db" in outcome.text
    assert get_outcome_label(await mesh.call("write")) == "ok"


@use_fake_clock
async def test_timeout_of_a_cached_call_reports_that_the_tool_may_have_run():
    mesh = SimulatedMesh(hang_forever)

    failure = await mesh.call("write", timeout=1, use_cache=True, idempotency_key="k")

    assert "may have run" in failure.text
    assert failure.report.attempts == len(mesh.requests) == 1


@pytest.mark.parametrize(("tool", "expected"), [("read", "ok"), ("write", "outcome_unknown")])
@use_fake_clock
async def test_stale_cache_entry_is_not_recorded_as_the_outcome(tool, expected):
    mesh = SimulatedMesh(
        script_outcomes(OK, HTTP_503), policy={"cache": {"ttl": 1, "stale_if_error": 600}}
    )
    await mesh.call(tool)
    await asyncio.sleep(5)
    concurrent_outcomes = await mesh.call_concurrently(2, tool, idempotency_key="k")
    assert [outcome.report.cache for outcome in concurrent_outcomes] == ["stale", "stale"]

    mesh.handler = script_outcomes(OK)
    duplicate = await mesh.call(tool, idempotency_key="k")
    assert get_outcome_label(duplicate) == expected
    assert duplicate.report.attempts == (expected == "ok")


@pytest.mark.parametrize("policy", [{}, {"cache": True, "rate_limit": {"per_second": 1000}}])
@use_fake_clock
async def test_call_cancelled_at_any_step_runs_at_most_once_and_leaks_nothing(policy):
    async def handle_request(request):
        await asyncio.sleep(0)
        return OK

    mesh = SimulatedMesh(handle_request, policy=policy | {"max_concurrency": 1})
    observed_results = set()
    for steps in range(30):
        call = {"idempotency_key": f"k{steps}", "arguments": {"steps": steps}}
        await asyncio.sleep(1)
        first_call = mesh.start("write", **call)
        for _ in range(steps):
            await asyncio.sleep(0)
        first_call.cancel()
        await asyncio.wait([first_call])
        duplicate = await mesh.call("write", **call, timeout=1)
        executions = [
            request for request in mesh.requests if request.arguments == call["arguments"]
        ]
        assert len(executions) == 1
        assert get_outcome_label(duplicate) == "ok" or first_call.cancelled()
        observed_results.add((get_outcome_label(duplicate), duplicate.report.attempts))
    assert observed_results == {("ok", 1), ("outcome_unknown", 0), ("ok", 0)}
    await asyncio.sleep(1)
    assert len(asyncio.all_tasks()) == 1
