import asyncio

import pytest

from tests.support.records import build_caller
from tests.support.simulation import (
    HTTP_500,
    HTTP_503,
    OK,
    SimulatedMesh,
    count_outcomes,
    get_outcome_label,
    script_outcomes,
    use_fake_clock,
)

ALICE, BOB = build_caller("alice"), build_caller("bob")


async def run_beside_failing_calls(mesh, build_arguments, failing_caller, tool="read"):
    """Returns the outcomes of 40 valid calls by `BOB`, among ten times as many that fail."""
    failing_calls, valid_calls = [], []
    for index in range(400):
        arguments = build_arguments(index)
        failing_calls.append(mesh.start(arguments=arguments, principal=failing_caller))
        if index % 10 == 9:
            valid_calls.append(mesh.start(tool, arguments={"id": index}, principal=BOB))
        await asyncio.sleep(0.05)
    await asyncio.gather(*failing_calls)
    return await asyncio.gather(*valid_calls)


def build_mesh(failure, failure_seconds=0.005):
    async def handle_request(request):
        is_failing = "invalid" in request.arguments
        await asyncio.sleep(failure_seconds if is_failing else 0.05)
        return failure if is_failing else OK

    mesh = SimulatedMesh(handle_request)
    mesh.mark_reached()
    return mesh


@pytest.mark.parametrize("tool", ["read", "write"])
@pytest.mark.parametrize(
    ("failure", "seconds"), [(HTTP_500, 0.005), (HTTP_503, 0.005), (HTTP_503, 5)]
)
@use_fake_clock
async def test_failing_arguments_do_not_delay_another_caller(failure, seconds, tool):
    mesh = build_mesh(failure, seconds)
    outcomes = await run_beside_failing_calls(mesh, lambda index: {"invalid": index}, ALICE, tool)
    assert count_outcomes(outcomes) == {"ok": 40}
    assert max(outcome.report.waited for outcome in outcomes) < 0.3


@pytest.mark.parametrize("failure", [HTTP_500, HTTP_503])
@pytest.mark.parametrize("variant_count", [2, 400])
@use_fake_clock
async def test_failing_arguments_do_not_fail_the_same_callers_other_calls(failure, variant_count):
    mesh = build_mesh(failure)
    outcomes = await run_beside_failing_calls(mesh, lambda i: {"invalid": i % variant_count}, BOB)
    assert count_outcomes(outcomes) == {"ok": 40}
    assert max(outcome.report.waited for outcome in outcomes) < 0.3


@use_fake_clock
async def test_breaker_counts_calls_and_not_their_retries():
    mesh = SimulatedMesh(
        script_outcomes(HTTP_500), policy={"retries": 2, "breaker": {"failures": 3}}
    )
    await mesh.run_load(1, 2)
    assert (len(mesh.requests), mesh.get_status().endpoints[0].open_tools) == (6, [])
    await mesh.call()
    assert mesh.get_status().endpoints[0].open_tools == ["read"]


@use_fake_clock
async def test_breaker_covers_every_caller_once_five_have_failed():
    mesh = SimulatedMesh(script_outcomes(HTTP_500), policy={"retries": 0})
    await mesh.run_load(1, 10, principal=ALICE)
    outcomes = [await mesh.call(principal=build_caller(name)) for name in "bcdefg"]
    assert list(map(get_outcome_label, outcomes)) == ["unavailable"] * 4 + ["circuit_open"] * 2
