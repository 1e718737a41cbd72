import asyncio

import pytest

from invoker_service.policies.retry_budget import INITIAL_TOKENS
from mesh_core.model.policy import RateLimit
from tests.support.records import build_caller
from tests.support.simulation import (
    HTTP_503,
    OK,
    SimulatedMesh,
    build_http_429,
    count_outcomes,
    get_outcome_label,
    get_time,
    script_outcomes,
    use_fake_clock,
)


def measure_peak_rate(requests):
    return max(sum(0 <= other.at - first.at <= 1 for other in requests) for first in requests)


@use_fake_clock
async def test_tools_share_their_upstreams_quota_and_retries_count():
    mesh = SimulatedMesh(
        script_outcomes(HTTP_503, HTTP_503, OK), policy={"rate_limit": {"per_second": 3}}
    )
    outcomes = await asyncio.gather(*(mesh.call(tool) for tool in ["read", "other"] * 6))
    assert count_outcomes(outcomes) == {"ok": 12}
    assert (len(mesh.requests), measure_peak_rate(mesh.requests)) == (14, 3)


@use_fake_clock
async def test_nearly_all_of_a_quota_is_used():
    mesh, started_at = (
        SimulatedMesh(script_outcomes(OK), policy={"rate_limit": {"per_second": 20}}),
        get_time(),
    )
    await mesh.run_load(32, 10)
    assert 320 / (get_time() - started_at) >= 19
    assert measure_peak_rate(mesh.requests) == 20


@use_fake_clock
async def test_burst_is_sent_without_delay():
    mesh = SimulatedMesh(
        script_outcomes(OK), policy={"rate_limit": {"per_second": 0.5, "burst": 4}}
    )
    waits = [round(outcome.report.waited) for outcome in await mesh.call_concurrently(6)]
    assert waits == [0, 0, 0, 0, 2, 4]


@use_fake_clock
async def test_a_group_spans_upstreams_at_its_strictest_rate():
    mesh = SimulatedMesh(
        script_outcomes(OK), policy={"rate_limit": {"per_second": 50, "group": "ncbi"}}
    )
    mesh.configure("v", "b", tools={"read": {"rate_limit": {"per_second": 2, "group": "ncbi"}}})
    await asyncio.gather(mesh.call_concurrently(5), mesh.call_concurrently(5, upstream="v"))
    assert (len(mesh.requests), measure_peak_rate(mesh.requests)) == (10, 2)


@use_fake_clock
async def test_call_exceeding_max_wait_fails_immediately_with_retry_after():
    mesh = SimulatedMesh(
        script_outcomes(OK), policy={"rate_limit": {"per_second": 1}, "max_wait": 3.5}
    )
    outcomes = await mesh.call_concurrently(10)
    assert count_outcomes(outcomes) == {"ok": 4, "rate_limited": 6}
    assert (round(outcomes[-1].report.waited), outcomes[-1].retry_after) == (0, 4)


@use_fake_clock
async def test_retry_after_delays_upstream_and_group_and_consumes_no_retries():
    limit = {"per_second": 100, "group": "ncbi"}
    mesh = SimulatedMesh(
        script_outcomes(build_http_429(2), OK), policy={"retries": 0, "rate_limit": limit}
    )
    mesh.configure("v", "b", policy={"rate_limit": limit})
    mesh.configure("w", "c")
    first_call = mesh.start()
    await asyncio.sleep(0.5)
    outcomes = await asyncio.gather(first_call, mesh.call(upstream="v"), mesh.call(upstream="w"))
    assert count_outcomes(outcomes) == {"ok": 3}
    assert [round(outcome.report.waited, 1) for outcome in outcomes] == [2, 1.5, 0]
    assert mesh.get_status().retry_budget >= INITIAL_TOKENS


@pytest.mark.parametrize(("retry_after", "timeout"), [(3600, None), (10, 5)])
@use_fake_clock
async def test_retry_after_beyond_max_wait_or_deadline_fails_immediately(retry_after, timeout):
    mesh, started_at = SimulatedMesh(script_outcomes(build_http_429(retry_after))), get_time()
    outcome = await mesh.call(timeout=timeout)
    assert (get_outcome_label(outcome), len(mesh.requests)) == ("rate_limited", 1)
    assert outcome.retry_after == pytest.approx(retry_after, abs=0.01)
    assert get_time() - started_at < 0.01


@use_fake_clock
async def test_repeated_short_retry_after_stops_at_max_wait():
    mesh = SimulatedMesh(script_outcomes(build_http_429(1e-6)), policy={"max_wait": 2})
    assert get_outcome_label(await mesh.call()) == "rate_limited"
    assert len(mesh.requests) <= 21


@use_fake_clock
async def test_high_volume_caller_does_not_starve_another_caller():
    mesh = SimulatedMesh(script_outcomes(OK), policy={"rate_limit": {"per_second": 2}})
    bulk_calls = asyncio.ensure_future(mesh.call_concurrently(50, principal=build_caller("flood")))
    await asyncio.sleep(0.1)
    assert (await mesh.call(principal=build_caller("quiet"))).report.waited < 2
    await bulk_calls


@use_fake_clock
async def test_api_key_over_quota_is_rejected_without_affecting_other_keys():
    mesh = SimulatedMesh(script_outcomes(OK))
    limited_caller = build_caller("limited", quota=RateLimit(1, burst=3))
    assert count_outcomes(await mesh.call_concurrently(5, principal=limited_caller)) == {
        "ok": 3,
        "rate_limited": 2,
    }
    assert get_outcome_label(await mesh.call(principal=build_caller("free"))) == "ok"
    await asyncio.sleep(1.1)
    assert get_outcome_label(await mesh.call(principal=limited_caller)) == "ok"
