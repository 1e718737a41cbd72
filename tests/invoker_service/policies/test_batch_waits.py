"""Calls with `waits_until_deadline`."""

import asyncio
from random import Random

import pytest

from invoker_service.policies import fair_semaphore
from invoker_service.policies.fair_semaphore import FairSemaphore
from mesh_core.limits import MAX_QUEUED_CALLS
from mesh_core.model.policy import DEFAULT_TIMEOUT, RateLimit
from tests.support.batch_scenarios import OUTAGES, RATE_LIMITS, BatchScenario
from tests.support.records import build_caller
from tests.support.simulation import (
    HTTP_500,
    HTTP_503,
    OK,
    UNREACHABLE,
    SimulatedMesh,
    build_http_429,
    count_outcomes,
    get_outcome_label,
    get_time,
    hang_forever,
    script_outcomes,
    use_fake_clock,
)

BATCH = {"waits_until_deadline": True}
ONE_PER_SECOND = {"rate_limit": {"per_second": 1}}


def start_batch(mesh, count, tool="read", **options):
    return asyncio.ensure_future(mesh.call_concurrently(count, tool, **BATCH, **options))


@pytest.mark.parametrize(
    ("count", "policy"),
    [
        (100, ONE_PER_SECOND),
        pytest.param(400, ONE_PER_SECOND, marks=pytest.mark.slow),
        (100, ONE_PER_SECOND | {"max_wait": 0, "timeout": 3, "learn_rate_limits": False}),
        (100, ONE_PER_SECOND | {"timeout": 3}),
        (100, {"max_concurrency": 1, "timeout": 1}),
        pytest.param(MAX_QUEUED_CALLS + 200, {}, marks=pytest.mark.slow),
    ],
)
@use_fake_clock
async def test_calls_submitted_at_once_all_succeed(count, policy):
    mesh = SimulatedMesh(script_outcomes(OK, latency=0.4), policy=policy)
    assert count_outcomes(await start_batch(mesh, count, "write")) == {"ok": count}


@use_fake_clock
async def test_queue_does_not_extend_the_callers_deadline():
    mesh, start_time = SimulatedMesh(script_outcomes(OK), policy=ONE_PER_SECOND), get_time()
    outcomes = await start_batch(mesh, 30, timeout=10)
    assert count_outcomes(outcomes) == {"ok": 10, "deadline_exceeded": 20}
    assert get_time() - start_time == pytest.approx(10, abs=0.1)


@pytest.mark.parametrize(
    ("policy", "key"),
    [
        ({"timeout": 40}, ""),
        pytest.param({"recovery_timeout": 0}, "", marks=pytest.mark.slow),
        pytest.param({}, "k", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize(
    "failure",
    [
        pytest.param(UNREACHABLE, marks=pytest.mark.slow),
        HTTP_503,
        build_http_429(1),
        build_http_429(),
    ],
)
@use_fake_clock
async def test_endless_outage_ends_at_the_timeout(failure, policy, key):
    async def probe(endpoint):
        return failure

    mesh = SimulatedMesh(script_outcomes(failure, latency=0.01), probe=probe, policy=policy)
    mesh.mark_reached()
    start_time, timeout = get_time(), policy.get("timeout", DEFAULT_TIMEOUT)
    outcomes = await start_batch(mesh, 3, idempotency_key=key)
    assert "ok" not in count_outcomes(outcomes)
    assert timeout - 11 < get_time() - start_time < timeout + 3


@use_fake_clock
async def test_stalled_queue_ends_at_the_timeout():
    mesh = SimulatedMesh(hang_forever, policy={"max_concurrency": 2, "timeout": 5})
    start_time = get_time()
    assert "ok" not in count_outcomes(await start_batch(mesh, 50))
    assert get_time() - start_time == pytest.approx(5, abs=0.1)


@pytest.mark.parametrize("worker_count", [1, 4, 8])
@pytest.mark.parametrize("failure", [UNREACHABLE, HTTP_503])
@use_fake_clock
async def test_upstream_that_was_never_reached_fails_quickly(failure, worker_count):
    async def probe(endpoint):
        return failure

    mesh, start_time = SimulatedMesh(script_outcomes(failure), probe=probe), get_time()
    assert "ok" not in count_outcomes(await mesh.run_load(worker_count, 10, **BATCH))
    assert get_time() - start_time < 4


@pytest.mark.parametrize(("failure", "worker_count"), [(HTTP_500, 1), (HTTP_500, 8), (HTTP_503, 8)])
@use_fake_clock
async def test_row_that_always_fails_does_not_wait_for_its_deadline(failure, worker_count):
    async def handle_request(request):
        await asyncio.sleep(0.05)
        return failure if request.arguments["index"] % 20 == 7 else OK

    mesh, indexes = SimulatedMesh(handle_request), iter(range(100))

    async def run_worker():
        return [await mesh.call(arguments={"index": index}, **BATCH) for index in indexes]

    outcome_lists = await asyncio.gather(*(run_worker() for _ in range(worker_count)))
    outcomes = [outcome for outcomes in outcome_lists for outcome in outcomes]
    assert count_outcomes(outcomes) == {"ok": 95, "unavailable": 5}
    assert max(outcome.report.waited for outcome in outcomes) < 20


@pytest.mark.slow
@pytest.mark.parametrize("policy", [ONE_PER_SECOND, {"max_concurrency": 1}])
@use_fake_clock
async def test_batch_does_not_delay_the_same_callers_other_calls(policy):
    mesh = SimulatedMesh(script_outcomes(OK, latency=1), policy=policy)
    batch = start_batch(mesh, MAX_QUEUED_CALLS + 100)
    await asyncio.sleep(10)
    outcome = await mesh.call()
    assert (get_outcome_label(outcome), outcome.report.waited < 4) == ("ok", True)
    batch.cancel()


@use_fake_clock
async def test_batch_waits_for_its_quota_and_shares_it():
    mesh, caller = SimulatedMesh(script_outcomes(OK)), build_caller("ann", quota=RateLimit(1))
    batch = start_batch(mesh, 400, principal=caller)
    for _ in range(5):
        await asyncio.sleep(10)
        outcome = await mesh.call(principal=caller)
        assert (get_outcome_label(outcome), outcome.report.waited < 4) == ("ok", True)
    assert get_outcome_label(await mesh.call(principal=caller, timeout=0.1)) == "rate_limited"
    assert count_outcomes(await batch) == {"ok": 400}
    assert mesh.requests[-1].at - mesh.requests[0].at >= 404
    await asyncio.sleep(5)
    outcomes = await mesh.call_concurrently(2, principal=caller)
    assert count_outcomes(outcomes) == {"ok": 1, "rate_limited": 1}


@use_fake_clock
async def test_queued_batch_calls_are_bounded_and_leave_space_for_others(monkeypatch):
    monkeypatch.setattr(fair_semaphore, "MAX_QUEUED_BATCH_CALLS", 10)
    semaphore = FairSemaphore(0)
    callers = ["ann"] * 30 + ["bob"] * 30
    tasks = [asyncio.ensure_future(semaphore.acquire(each, is_batch=True)) for each in callers]
    await asyncio.sleep(1)
    assert [semaphore.count_waiters(name) for name in ("ann", "bob")] == [10, 5]
    assert [task.result() for task in tasks if task.done()] == [False] * 45


async def assert_no_row_is_lost(scenario):
    assert count_outcomes(await scenario.run()) == {"ok": scenario.row_count}
    assert len(scenario.mesh.requests) < 2.5 * scenario.row_count
    assert scenario.get_excess_outage_requests() <= 30


@pytest.mark.parametrize(
    "outage", [pytest.param(name, marks=[pytest.mark.slow] * (name != "503")) for name in OUTAGES]
)
@use_fake_clock
async def test_repeatable_batch_loses_no_row_in_an_outage(outage):
    await assert_no_row_is_lost(BatchScenario(outage, row_count=150))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
@use_fake_clock
async def test_repeatable_batch_loses_no_row_with_random_parameters(seed):
    choose = Random(seed).choice
    scenario = BatchScenario(
        choose(list(OUTAGES)),
        choose(RATE_LIMITS),
        row_count=300,
        worker_count=choose([1, 2, 3, 8, 32, 200]),
        rate=choose([3, 10, 50, 200]),
        error_rate=choose([0, 0.1, 0.2]),
        latency=choose([0.005, 0.05, 0.5, 3]),
        outage_seconds=choose([3, 60, 120]),
        seed=seed,
    )
    await assert_no_row_is_lost(scenario)


@pytest.mark.slow
@pytest.mark.parametrize("outage", ["refused", "503", "hangs"])
@use_fake_clock
async def test_unrepeatable_batch_loses_only_calls_that_may_have_run(outage):
    scenario = BatchScenario(outage, tool="write", row_count=150)
    outcomes = await scenario.run()
    assert set(count_outcomes(outcomes)) == {"ok", "outcome_unknown"}
    assert all(outcome.report.possible_executions == 1 for outcome in outcomes)
    assert max(scenario.execution_counts.values()) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("outage", "options"),
    [
        ("503_behind_a_healthy_proxy", {"error_rate": 0, "latency": 3, "seed": 5073}),
        ("503", {"error_rate": 0.2, "seed": 1}),
    ],
)
@use_fake_clock
async def test_exhausted_retry_budget_loses_no_throttled_row(outage, options):
    options = options | {"worker_count": 200, "rate": 1, "endpoints": "ab"}
    scenario = BatchScenario(outage, "bare_429", row_count=400, **options)
    assert count_outcomes(await scenario.run()) == {"ok": 400}
