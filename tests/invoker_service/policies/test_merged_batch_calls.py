"""A batch's call keeps its own limits on waiting when it shares an execution."""

import asyncio

import pytest

from tests.support.simulation import (
    OK,
    SimulatedMesh,
    count_outcomes,
    get_outcome_label,
    script_outcomes,
    use_fake_clock,
)

ONE_PER_SECOND = {"rate_limit": {"per_second": 1}}


def start_batch(mesh, count, **options):
    calls = mesh.call_concurrently(count, waits_until_deadline=True, **options)
    return asyncio.ensure_future(calls)


@pytest.mark.parametrize("options", [{"use_cache": True}, {"idempotency_key": "k"}])
@use_fake_clock
async def test_queue_extends_the_timeout_of_a_shared_execution(options):
    mesh = SimulatedMesh(script_outcomes(OK), policy=ONE_PER_SECOND | {"timeout": 3})

    batches = start_batch(mesh, 10), start_batch(mesh, 2, **options)

    assert [count_outcomes(await batch) for batch in batches] == [{"ok": 10}, {"ok": 2}]


@use_fake_clock
async def test_batch_call_does_not_inherit_max_wait_from_an_identical_call():
    mesh = SimulatedMesh(script_outcomes(OK), policy=ONE_PER_SECOND | {"max_wait": 0})
    await mesh.call()

    single_call, batch = mesh.start(use_cache=True), start_batch(mesh, 1, use_cache=True)

    assert get_outcome_label(await single_call) == "rate_limited"
    assert count_outcomes(await batch) == {"ok": 1}
