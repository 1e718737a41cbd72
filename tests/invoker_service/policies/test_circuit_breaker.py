import asyncio
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from invoker_service.policies.breaker import Breaker
from mesh_core.model.policy import BreakerPolicy
from tests.support.records import build_caller
from tests.support.simulation import (
    HTTP_500,
    HTTP_503,
    OK,
    TOOL_ERROR,
    SimulatedMesh,
    build_http_429,
    count_outcomes,
    get_outcome_label,
    get_time,
    hang_forever,
    script_outcomes,
    use_fake_clock,
)

NO_RETRIES = {"retries": 0, "breaker": {"failures": 3}}


@given(st.lists(st.sampled_from("sfd"), max_size=30), st.randoms(use_true_random=False))
def test_breaker_opens_only_on_consecutive_failures_in_send_order(results, random):
    breaker = Breaker(BreakerPolicy(failures=3), lambda: 1.0)
    attempts = [(breaker.acquire_permit(), result) for result in results]
    random.shuffle(attempts)
    for permit, result in attempts:
        if result == "f":
            breaker.record_failure(permit, "no")
        else:
            (breaker.record_success if result == "s" else breaker.release_permit)(permit)
    send_order = "".join(results).replace("d", "")
    if "fff" not in send_order:
        assert breaker.state == "closed"
    elif send_order.endswith("fff") and "d" not in results:
        assert breaker.state == "open"


@use_fake_clock
async def test_open_breaker_sends_nothing_and_reports_last_error():
    mesh = SimulatedMesh(script_outcomes(HTTP_503), policy=NO_RETRIES)
    outcomes = await mesh.run_load(1, 5)
    assert len(mesh.requests) == 3
    assert count_outcomes(outcomes) == {"unavailable": 3, "circuit_open": 2}
    assert "HTTP 503" in outcomes[-1].text
    assert outcomes[-1].retry_after == pytest.approx(1, abs=0.01)
    assert mesh.get_status().health == "down"


@pytest.mark.parametrize("response", [TOOL_ERROR, build_http_429()])
@use_fake_clock
async def test_tool_errors_and_throttling_do_not_open_breaker(response):
    mesh = SimulatedMesh(script_outcomes(*[response] * 10, OK), policy=NO_RETRIES)
    assert [outcome.message for outcome in await mesh.run_load(1, 10)] == [response.message] * 10
    assert get_outcome_label(await mesh.call()) == "ok"


@use_fake_clock
async def test_failing_tool_does_not_affect_other_tools():
    async def handle_request(request):
        return HTTP_500 if request.tool == "read" else OK

    mesh = SimulatedMesh(handle_request, policy=NO_RETRIES)
    assert count_outcomes(await mesh.run_load(1, 5))["circuit_open"] == 2
    assert get_outcome_label(await mesh.call("other")) == "ok"
    assert mesh.get_status().endpoints[0].open_tools == ["read"]


@use_fake_clock
async def test_long_call_in_flight_does_not_keep_breaker_closed():
    mesh = SimulatedMesh(hang_forever, policy=NO_RETRIES)
    long_call = mesh.start()
    await asyncio.sleep(1)
    mesh.handler = script_outcomes(HTTP_503)
    assert count_outcomes(await mesh.run_load(1, 5))["circuit_open"] == 2
    long_call.cancel()


@use_fake_clock
async def test_policy_timeout_counts_as_failure_but_caller_deadline_does_not():
    mesh = SimulatedMesh(hang_forever, policy=NO_RETRIES | {"timeout": 5})
    assert count_outcomes(await mesh.run_load(1, 5, timeout=1)) == {"deadline_exceeded": 5}
    assert count_outcomes(await mesh.run_load(1, 5)) == {"deadline_exceeded": 3, "circuit_open": 2}


@use_fake_clock
async def test_probes_back_off_and_breaker_closes_within_max_cooldown():
    mesh = SimulatedMesh(script_outcomes(HTTP_503), policy=NO_RETRIES)
    for _ in range(600):
        await mesh.call()
        await asyncio.sleep(0.1)
    intervals = [round(b.at - a.at) for a, b in pairwise(mesh.requests[2:])]
    assert intervals[:6] == [1, 2, 4, 8, 10, 10]
    mesh.handler, recovered_at = script_outcomes(OK), get_time()
    while get_outcome_label(await mesh.call()) != "ok":
        await asyncio.sleep(0.1)
    assert get_time() - recovered_at <= 10
    assert count_outcomes(await mesh.call_concurrently(20)) == {"ok": 20}


@use_fake_clock
async def test_single_probe_is_replaced_if_it_hangs_or_is_cancelled():
    mesh = SimulatedMesh(script_outcomes(HTTP_503), policy=NO_RETRIES)
    await mesh.run_load(1, 3)
    mesh.handler = hang_forever
    await asyncio.sleep(1.1)
    calls = [mesh.start() for _ in range(20)]
    await asyncio.sleep(10.1)
    assert len(mesh.requests) == 4
    second_probe = mesh.start()
    await asyncio.sleep(0.1)
    assert len(mesh.requests) == 5
    second_probe.cancel()
    await asyncio.sleep(0.1)
    assert mesh.get_status().endpoints[0].breaker == "half-open"
    mesh.handler = script_outcomes(OK)
    assert get_outcome_label(await mesh.call()) == "ok"
    calls[0].cancel()


@pytest.mark.timeout(60, method="thread")
def test_failures_on_many_threads_are_each_counted_once():
    """A synchronous Python tool's breaker is used from its callers' own threads."""
    thread_count, failures_per_thread = 8, 10_000
    breaker = Breaker(
        BreakerPolicy(failures=thread_count * failures_per_thread + 1), time.monotonic
    )

    def record_failures(count):
        for _ in range(count):
            breaker.record_failure(breaker.acquire_permit(), "Down.")

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(thread_count) as pool:
            list(pool.map(record_failures, [failures_per_thread] * thread_count))
    finally:
        sys.setswitchinterval(interval)
    assert breaker.state == "closed"
    record_failures(1)
    assert breaker.state == "open"


@use_fake_clock
async def test_open_breaker_does_not_leak_one_callers_error_to_another():
    failure = replace(HTTP_500, message="HTTP 500. Response: no record for patient 4711.")
    mesh = SimulatedMesh(script_outcomes(failure), policy=NO_RETRIES | {"caller_isolation": False})
    alice, bob = build_caller("alice"), build_caller("bob")
    await mesh.run_load(1, 3, principal=alice)

    alice_outcome, bob_outcome = await mesh.call(principal=alice), await mesh.call(principal=bob)

    assert count_outcomes([alice_outcome, bob_outcome]) == {"circuit_open": 2}
    assert ("4711" in alice_outcome.text, "4711" in bob_outcome.text) == (True, False)
