"""An upstream's health, through the real pipeline on a fake clock."""

import asyncio
import gc
import weakref
from random import Random

import pytest
from msgspec.structs import replace

from invoker_service.backends.http import build_status_failure
from invoker_service.health.call_window import CallWindow
from invoker_service.health.causes import Cause
from mesh_core.model.outcome import Failure, Fault, Reason
from mesh_core.model.policy import RateLimit
from tests.support.records import build_caller
from tests.support.simulation import (
    HTTP_500,
    HTTP_503,
    OK,
    TOOL_ERROR,
    UNREACHABLE,
    SimulatedMesh,
    hang_forever,
    script_outcomes,
    use_fake_clock,
)

HTTP_401, HTTP_404, HTTP_422 = (build_status_failure("u", code, {}) for code in (401, 404, 422))
ADA, BOB = (replace(build_caller(name), id=name) for name in ("ada", "bob"))


def get_health(mesh):
    status = mesh.get_status()
    return status.health, status.cause


async def send_calls(mesh, count, outcome=None, *, interval=0.1, tool="write", **options):
    if outcome:
        mesh.handler = script_outcomes(outcome)
    for _ in range(count):
        await asyncio.sleep(interval)
        await mesh.call(tool, **options)


async def create_healthy_mesh(**options):
    mesh = SimulatedMesh(script_outcomes(OK), **options)
    await send_calls(mesh, 60)
    return mesh


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        (HTTP_401, "unauthorized"),
        (HTTP_404, "tool_error"),
        (TOOL_ERROR, "tool_error"),
        (replace(TOOL_ERROR, details={"status_code": []}), "tool_error"),
        (HTTP_500, "server_error"),
        (HTTP_503, "server_error"),
    ],
)
@use_fake_clock
async def test_upstream_is_down_if_every_call_fails_but_not_for_one_failure(failure, cause):
    mesh = await create_healthy_mesh(policy={"recovery_timeout": 0})
    await send_calls(mesh, 1, failure)
    assert get_health(mesh) == ("up", "")
    await send_calls(mesh, 14)
    assert get_health(mesh) == ("down", cause)
    assert failure.message in mesh.get_status().cause_detail
    await asyncio.sleep(10)
    await send_calls(mesh, 1, OK)
    assert get_health(mesh) == ("up", "")
    await send_calls(mesh, 1, failure)
    assert get_health(mesh) == ("up", "")


@use_fake_clock
async def test_timeouts_and_late_cancellations_count_but_early_cancellations_do_not():
    async def cancel_calls(mesh, seconds):
        tasks = [mesh.start() for _ in range(6)]
        await asyncio.wait(tasks, timeout=seconds)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)

    mesh = SimulatedMesh(hang_forever)
    await mesh.call_concurrently(3, timeout=0.5)
    assert get_health(mesh) == ("down", "timeout")
    mesh = await create_healthy_mesh()
    mesh.handler = hang_forever
    await cancel_calls(mesh, 0.2)
    assert get_health(mesh) == ("up", "")
    await cancel_calls(mesh, 3)
    assert get_health(mesh) == ("down", "timeout")


@use_fake_clock
async def test_callers_own_errors_do_not_count():
    invalid_params = Failure(
        Reason.TOOL_ERROR, "", Fault.ANSWERED, error_type="ToolValidationError"
    )
    mesh = await create_healthy_mesh()
    cases = [
        (HTTP_422, {}),
        (invalid_params, {}),
        (OK, {"arguments": b"[]"}),
        (OK, {"principal": replace(ADA, deny=("*",))}),
        (OK, {"principal": replace(ADA, quota=RateLimit(0.001))}),
        (OK, {"timeout": -1}),
    ]
    for outcome, options in cases:
        failure_count = mesh.get_status().failures
        await send_calls(mesh, 20, outcome, **options)
        assert mesh.get_status().failures >= failure_count + 19
        assert get_health(mesh) == ("up", "")


@use_fake_clock
async def test_successes_between_failures_are_recorded_at_any_call_rate():
    mesh = await create_healthy_mesh()
    mesh.handler = script_outcomes(*[OK, OK, TOOL_ERROR] * 20)
    await send_calls(mesh, 60, interval=0)
    assert get_health(mesh) == ("up", "")


@use_fake_clock
async def test_cache_does_not_hide_failures():
    cache = {"ttl": 100, "stale_if_error": 1000}
    mesh = SimulatedMesh(script_outcomes(OK, HTTP_401), tools={"read": {"cache": cache}})
    for _ in range(3):
        await send_calls(mesh, 9, tool="read")
        await send_calls(mesh, 1)
    assert get_health(mesh) == ("down", "unauthorized")
    await send_calls(mesh, 1, OK)
    await asyncio.sleep(100)
    await send_calls(mesh, 5, HTTP_500, tool="read")
    assert get_health(mesh) == ("down", "stale_cache")


@pytest.mark.parametrize("failure", [TOOL_ERROR, HTTP_401, HTTP_500, HTTP_503])
@use_fake_clock
async def test_upstream_is_not_down_while_only_one_callers_calls_fail(failure):
    async def fail_one_caller(request):
        return failure if request.context.call.principal is ADA else OK

    mesh, states = SimulatedMesh(fail_one_caller), set()
    for index in range(300):
        if index % 100 in (0, 2):
            await mesh.call("write", principal=BOB)
        mesh.start("write", principal=ADA)
        await asyncio.sleep(0.05)
        states.add(mesh.get_status().health)
    assert "degraded" in states
    assert "down" not in states


@use_fake_clock
async def test_another_callers_earlier_success_does_not_hide_a_rejected_credential():
    mesh = await create_healthy_mesh()
    await send_calls(mesh, 3, HTTP_401, principal=ADA)
    assert get_health(mesh) == ("down", "unauthorized")
    (status,) = mesh.service.get_status_snapshot(BOB).upstreams
    assert (status.health, status.cause, status.cause_detail) == ("down", "unauthorized", "")


@pytest.mark.parametrize("failure", [UNREACHABLE, HTTP_503, HTTP_401])
@pytest.mark.parametrize("outage_seconds", [40, 3600])
@use_fake_clock
async def test_probe_detects_a_recovery_without_calls(failure, outage_seconds):
    mesh = await create_healthy_mesh()
    mesh.handler = mesh.probe = script_outcomes(failure)
    await mesh.call_concurrently(20)
    await asyncio.sleep(outage_seconds)
    assert mesh.get_status().health == "down"
    mesh.probe = None
    await asyncio.sleep(6)
    assert get_health(mesh) == ("up", "")


@pytest.mark.parametrize("probe", [script_outcomes(HTTP_503), None])
@use_fake_clock
async def test_upstream_is_down_while_calls_wait_for_recovery(probe):
    mesh = await create_healthy_mesh()
    mesh.handler, mesh.probe = script_outcomes(HTTP_503), probe
    tasks = [mesh.start() for _ in range(40)]
    await asyncio.sleep(12)
    status = mesh.get_status()
    assert status.health == "down"
    assert "HTTP 503" in status.cause_detail
    assert 0 < status.waiting_calls <= sum(not task.done() for task in tasks)


@use_fake_clock
async def test_one_unreachable_replica_degrades_the_upstream():
    async def fail_one_replica(target):
        return UNREACHABLE if getattr(target, "endpoint", target) == "a" else OK

    mesh = SimulatedMesh(fail_one_replica, endpoints="ab", probe=fail_one_replica)
    await send_calls(mesh, 30)
    assert get_health(mesh) == ("degraded", "unreachable")


@pytest.mark.parametrize(
    ("failure", "ttl", "health"),
    [(HTTP_500, 10, "up"), (TOOL_ERROR, 60, "up"), (HTTP_401, 300, "degraded")],
)
@use_fake_clock
async def test_failures_that_no_probe_detects_expire_until_the_next_one(failure, ttl, health):
    mesh = await create_healthy_mesh()
    await send_calls(mesh, 12, failure)
    await asyncio.sleep(ttl - 1)
    assert mesh.get_status().health == "down"
    await asyncio.sleep(2)
    assert mesh.get_status().health == health
    assert "no call since" in mesh.get_status().cause_detail
    await send_calls(mesh, 1)
    assert mesh.get_status().health == "down"


@pytest.mark.parametrize("interval", [20, 170, 590, 7200])
@use_fake_clock
async def test_upstream_with_infrequent_failing_calls_stays_down_between_them(interval):
    mesh = await create_healthy_mesh()
    await send_calls(mesh, 5, HTTP_500, interval=interval)
    await asyncio.sleep(min(interval, 599))
    assert mesh.get_status().health == "down"


@use_fake_clock
async def test_status_shows_whether_the_concurrency_limit_is_learned():
    async def reject_excess(request):
        if mesh.in_flight > 6:
            return HTTP_503
        await asyncio.sleep(1)
        return OK

    def get_limit():
        (endpoint,) = mesh.get_status().endpoints
        return endpoint.concurrency_mode, endpoint.concurrency_limit

    mesh = SimulatedMesh(reject_excess)
    assert get_limit()[0] == "adaptive"
    await mesh.run_load(40, 5)
    assert get_limit() == ("learned", pytest.approx(6, abs=3))
    mesh.configure(policy={"max_concurrency": 20})
    assert get_limit() == ("fixed", 20)


@use_fake_clock
async def test_new_connection_settings_discard_the_failures():
    mesh = await create_healthy_mesh()
    await send_calls(mesh, 5, HTTP_401)
    mesh.configure(policy={"timeout": 5})
    assert mesh.get_status().health == "down"
    mesh.configure(endpoints="b")
    assert mesh.get_status().health == "up"


@pytest.mark.parametrize(
    ("cause", "failure_rate", "min_share", "max_share"),
    [
        (Cause.TOOL_ERROR, 0.2, 0, 0.005),
        (Cause.SERVER_ERROR, 0.1, 0, 0.005),
        (Cause.TOOL_ERROR, 0.7, 0.7, 1),
        (Cause.SERVER_ERROR, 0.65, 0.6, 1),
        (Cause.UNAUTHORIZED, 0.7, 0.6, 1),
        (Cause.SERVER_ERROR, 0.95, 0.8, 1),
    ],
)
def test_share_of_time_down_under_random_failures(cause, failure_rate, min_share, max_share):
    """The alert fires at a share of 0.5."""
    random, window, states = Random(7), CallWindow(), []
    for now in range(4000):
        if random.random() < failure_rate:
            window.record_failure(now, "", cause, "", -1)
        else:
            window.record_success(now, "")
        if now > 50 and now % 10 == 0:
            states.append(window.assess_health(now, -1).health)
    assert min_share <= states.count("down") / len(states) <= max_share


@use_fake_clock
async def test_history_does_not_retain_a_removed_upstream():
    mesh = SimulatedMesh(script_outcomes(OK))
    await send_calls(mesh, 1)
    reference = weakref.ref(mesh.service.snapshot.upstreams["u"])

    mesh.service.update_overlay(remove_upstreams=["u"])
    mesh.configure("other")
    mesh.get_status("other")
    mesh.requests.clear()
    await asyncio.sleep(60)
    gc.collect()

    assert reference() is None
