import asyncio

import pytest

from mesh_core.model.call import Notice
from tests.support.simulation import (
    OK,
    SimulatedMesh,
    get_outcome_label,
    get_time,
    hang_forever,
    script_outcomes,
    use_fake_clock,
)


async def report_progress(request):
    for step in range(10):
        await asyncio.sleep(100)
        request.context.notify(Notice("progress", {"progress": step}))
    return OK


@pytest.mark.parametrize(
    ("policy", "timeout", "seconds"),
    [({}, None, 300), ({"timeout": 7}, None, 7), ({"timeout": 7}, 2, 2), ({"timeout": 7}, 60, 7)],
)
@use_fake_clock
async def test_earlier_deadline_ends_the_call_and_cancels_the_request(policy, timeout, seconds):
    mesh, started_at = SimulatedMesh(hang_forever, policy=policy), get_time()
    assert get_outcome_label(await mesh.call(timeout=timeout)) == "deadline_exceeded"
    assert get_time() - started_at == pytest.approx(seconds, abs=0.001)
    assert [request.cancelled for request in mesh.requests] == [True]


@pytest.mark.parametrize(
    ("policy", "timeout", "expected"),
    [
        ({}, None, "ok"),
        ({"timeout": 300}, None, "deadline_exceeded"),
        ({}, 500, "deadline_exceeded"),
    ],
)
@use_fake_clock
async def test_progress_restarts_only_the_default_timeout(policy, timeout, expected):
    assert (
        get_outcome_label(await SimulatedMesh(report_progress, policy=policy).call(timeout=timeout))
        == expected
    )


@use_fake_clock
async def test_expired_deadline_sends_nothing():
    mesh = SimulatedMesh(script_outcomes(OK))
    assert get_outcome_label(await mesh.call(timeout=-1)) == "deadline_exceeded"
    assert mesh.requests == []


@use_fake_clock
async def test_timed_out_write_is_not_retriable():
    error = (await SimulatedMesh(hang_forever).call("write", timeout=1)).to_dict()
    assert error["error_details"]["retriable"] is False
    assert "may have run" in error["error"]


@pytest.mark.parametrize(("tool", "expected"), [("read", "ok"), ("write", "outcome_unknown")])
@use_fake_clock
async def test_stalled_attempt_is_retried_on_another_endpoint_if_repeatable(tool, expected):
    async def stall_first_request(request):
        return await hang_forever() if request is mesh.requests[0] else OK

    mesh = SimulatedMesh(stall_first_request, endpoints="ab", policy={"attempt_timeout": 1})
    assert get_outcome_label(await mesh.call(tool)) == expected
    assert len({request.endpoint for request in mesh.requests}) == len(mesh.requests)
