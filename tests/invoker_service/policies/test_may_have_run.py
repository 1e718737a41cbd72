"""Calls that their caller repeats after it lost their outcome."""

import asyncio

import pytest

from tests.support.records import build_caller
from tests.support.simulation import (
    OK,
    TOOL_ERROR,
    SimulatedMesh,
    get_outcome_label,
    hang_forever,
    script_outcomes,
    use_fake_clock,
)


@pytest.mark.parametrize("key", ["", "unused"])
@pytest.mark.parametrize(("tool", "expected"), [("read", "ok"), ("write", "outcome_unknown")])
@use_fake_clock
async def test_call_without_a_record_runs_only_if_repeatable(tool, expected, key):
    mesh = SimulatedMesh(script_outcomes(OK))
    outcome = await mesh.call(tool, may_have_run=True, idempotency_key=key)
    assert (get_outcome_label(outcome), len(mesh.requests)) == (expected, expected == "ok")
    assert get_outcome_label(await mesh.call(tool, idempotency_key=key)) == "ok"


@pytest.mark.parametrize(("result", "expected"), [(OK, "ok"), (TOOL_ERROR, "tool_error")])
@use_fake_clock
async def test_call_collects_the_outcome_of_a_running_or_finished_call(result, expected):
    mesh, other_mesh = (SimulatedMesh(script_outcomes(result, latency=1)) for _ in range(2))
    first_call = mesh.start("write", idempotency_key="k")
    await asyncio.sleep(0.5)
    options = {"idempotency_key": "k", "may_have_run": True}
    repeats = [each.start("write", **options) for each in (mesh, other_mesh)]
    outcomes = [*await asyncio.gather(first_call, *repeats), await mesh.call("write", **options)]
    assert list(map(get_outcome_label, outcomes)) == [expected] * 4
    assert (len(mesh.requests), len(other_mesh.requests)) == (1, 0)


@use_fake_clock
async def test_rejection_does_not_imply_that_the_call_never_ran():
    mesh = SimulatedMesh(hang_forever)
    calls = [
        mesh.call("missing", may_have_run=True),
        mesh.call("write", may_have_run=True, arguments=b"[]"),
        mesh.call("read", may_have_run=True, principal=build_caller("ann", allow=["none"])),
    ]
    assert {get_outcome_label(await call) for call in calls} == {"outcome_unknown"}
    assert not mesh.requests


@pytest.mark.parametrize(("tool", "expected"), [("read", "ok"), ("write", "outcome_unknown")])
@use_fake_clock
async def test_record_of_a_dead_owner_runs_again_only_if_repeatable(tool, expected):
    dead_mesh, mesh = SimulatedMesh(hang_forever), SimulatedMesh(script_outcomes(OK))
    dead_mesh.start(tool, idempotency_key="k")
    await asyncio.sleep(0.5)
    database = dead_mesh.service.stores.idempotency.database
    database.execute_statement("UPDATE claims SET seen_at = seen_at - 10")
    outcomes = [await mesh.call(tool, idempotency_key="k") for _ in range(2)]
    assert list(map(get_outcome_label, outcomes)) == [expected] * 2
    assert len(mesh.requests) == (expected == "ok")
