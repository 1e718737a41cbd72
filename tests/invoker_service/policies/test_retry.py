import asyncio
from random import Random

import pytest

from invoker_service.policies.retry_budget import INITIAL_TOKENS
from tests.support.simulation import (
    EXPIRED,
    HTTP_500,
    HTTP_503,
    OK,
    TOOL_ERROR,
    UNREACHABLE,
    SimulatedMesh,
    build_http_429,
    count_outcomes,
    get_outcome_label,
    script_outcomes,
    use_fake_clock,
)


@pytest.mark.parametrize(
    ("first_response", "tool", "request_count", "expected"),
    [
        (UNREACHABLE, "write", 2, "ok"),
        (EXPIRED, "write", 2, "ok"),
        (build_http_429(), "read", 2, "ok"),
        (build_http_429(), "write", 1, "outcome_unknown"),
        (build_http_429(0), "write", 2, "ok"),
        (build_http_429(2), "write", 2, "ok"),
        (HTTP_503, "read", 2, "ok"),
        (HTTP_500, "read", 2, "ok"),
        (HTTP_503, "write", 1, "outcome_unknown"),
        (HTTP_500, "write", 1, "outcome_unknown"),
        (TOOL_ERROR, "read", 1, "tool_error"),
    ],
)
@use_fake_clock
async def test_failure_is_retried_only_when_safe(first_response, tool, request_count, expected):
    mesh = SimulatedMesh(script_outcomes(first_response, OK))
    outcome = await mesh.call(tool)
    assert (get_outcome_label(outcome), len(mesh.requests)) == (expected, request_count)
    assert outcome.report.attempts == request_count


@pytest.mark.parametrize(
    ("tool", "spec", "is_retried"),
    [
        ("write", {"policy": {"repeatable": True}}, True),
        ("write", {"tools": {"write": {"repeatable": True}}}, True),
        ("write", {"tools": {"write": {"retries": 1}}}, True),
        ("write", {"policy": {"retries": 5}}, False),
        ("read", {"policy": {"repeatable": False}}, False),
        ("read", {"tools": {"read": {"repeatable": False, "retries": 2}}}, False),
        ("peek", {}, False),
        ("peek", {"policy": {"trust_read_only": True}}, True),
    ],
)
@use_fake_clock
async def test_policy_and_hints_determine_whether_tool_is_repeatable(tool, spec, is_retried):
    outcome = await SimulatedMesh(script_outcomes(HTTP_503, OK), **spec).call(tool)
    assert get_outcome_label(outcome) == ("ok" if is_retried else "outcome_unknown")


@use_fake_clock
async def test_untrusted_read_only_hint_error_names_the_trust_flag():
    assert "--trust-read-only" in (await SimulatedMesh(script_outcomes(HTTP_503)).call("peek")).text


@use_fake_clock
async def test_retries_stop_at_the_configured_number():
    outcome = await SimulatedMesh(script_outcomes(HTTP_503), policy={"retries": 2}).call()
    assert (get_outcome_label(outcome), outcome.report.attempts) == ("unavailable", 3)


@use_fake_clock
async def test_expired_session_is_reinitialized_at_most_twice_with_retries_disabled():
    assert (
        get_outcome_label(
            await SimulatedMesh(script_outcomes(EXPIRED, OK), policy={"retries": 0}).call()
        )
        == "ok"
    )
    assert (
        await SimulatedMesh(script_outcomes(EXPIRED), policy={"retries": 0}).call()
    ).report.attempts == 3


@pytest.mark.parametrize(
    ("failure_rate", "min_success_rate"), [(0.3, 0.998), (0.5, 0.97), (0.8, 0.2)]
)
@pytest.mark.parametrize(
    ("caller_count", "success_latency"),
    [(1, 0.001), *(pytest.param(count, 0.2, marks=pytest.mark.slow) for count in (32, 200))],
)
@use_fake_clock
async def test_retries_mask_random_failures_with_bounded_amplification(
    failure_rate, min_success_rate, caller_count, success_latency
):
    random = Random(caller_count)

    async def fail_randomly(request):
        if random.random() < failure_rate:
            return HTTP_503
        await asyncio.sleep(success_latency)
        return OK

    mesh = SimulatedMesh(fail_randomly, probe=lambda _: probe_randomly())

    async def probe_randomly():
        return HTTP_503 if random.random() < failure_rate else None

    mesh.mark_reached()
    outcomes = await mesh.run_load(caller_count, 1600 // caller_count)
    assert count_outcomes(outcomes)["ok"] / len(outcomes) >= min_success_rate
    assert len(mesh.requests) + len(mesh.probe_times) < 2.5 * len(outcomes)


@use_fake_clock
async def test_the_budget_bounds_retries_even_when_no_breaker_opens():
    mesh = SimulatedMesh(
        script_outcomes(HTTP_503), policy={"retries": 6, "breaker": {"failures": 100_000}}
    )
    await mesh.run_load(1, 200)
    assert 460 <= len(mesh.requests) <= 200 + INITIAL_TOKENS + 1.3 * 200
