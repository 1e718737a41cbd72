import asyncio
import math
from itertools import pairwise

import pytest

from mesh_core.limits import MAX_QUEUED_CALLS
from mesh_core.model.call import Notice
from mesh_core.model.outcome import Failure, Fault, Reason
from tests.support.records import build_caller
from tests.support.simulation import (
    HTTP_503,
    OK,
    UNREACHABLE,
    SimulatedMesh,
    count_outcomes,
    get_outcome_label,
    get_time,
    use_fake_clock,
)

HTTP_403 = Failure(Reason.TOOL_ERROR, "HTTP 403.", Fault.ANSWERED, error_type="ToolAuthError")


async def fail_probe(endpoint):
    return HTTP_503


class Outage(SimulatedMesh):
    """An upstream that has been reached, and returns `failure` for the next `seconds`."""

    def __init__(self, seconds, failure=UNREACHABLE, *, fails_probes=True, **spec):
        super().__init__(self.handle_request, probe=self.handle_probe, **spec)
        self.failure, self.fails_probes = failure, fails_probes
        self.started_at, self.ends_at = get_time(), get_time() + seconds
        self.success_times = []
        self.mark_reached()

    async def handle_request(self, request):
        if get_time() < self.ends_at:
            return self.failure
        self.success_times.append(get_time())
        await asyncio.sleep(0.02)
        return OK

    async def handle_probe(self, endpoint):
        return self.failure if self.fails_probes and get_time() < self.ends_at else None

    async def send_steadily(self, per_second, seconds, tool="read", caller_count=1):
        calls = []
        for index in range(int(per_second * seconds)):
            principal = build_caller(f"caller{index % caller_count}")
            calls.append(self.start(tool, arguments={"index": index}, principal=principal))
            await asyncio.sleep(1 / per_second)
        return await asyncio.gather(*calls)

    async def measure_call(self, **options):
        started_at = get_time()
        return await self.call(**options), get_time() - started_at


@pytest.mark.parametrize("tool", ["read", "write"])
@pytest.mark.parametrize(("seconds", "per_second"), [(1, 5), (5, 0.3), (20, 5), (29, 20)])
@use_fake_clock
async def test_refused_connections_fail_no_call(tool, seconds, per_second):
    mesh = Outage(seconds)
    outcomes = await mesh.send_steadily(per_second, seconds + 4, tool)
    assert set(count_outcomes(outcomes)) == {"ok"}
    assert len(mesh.success_times) == len(outcomes)
    assert mesh.success_times[0] - mesh.ends_at < 0.5
    assert outcomes[0].report.recovery_wait == pytest.approx(seconds, abs=0.5)


@pytest.mark.parametrize(
    ("seconds", "per_second", "fails_probes"),
    [(5, 0.2, True), (20, 5, True), (20, 50, True), (20, 5, False), (5, 50, False)],
)
@use_fake_clock
async def test_outage_behind_a_proxy_fails_no_repeatable_call(seconds, per_second, fails_probes):
    mesh = Outage(seconds, HTTP_503, fails_probes=fails_probes)
    outcomes = await mesh.send_steadily(per_second, seconds + 2)
    assert set(count_outcomes(outcomes)) == {"ok"}
    assert mesh.success_times[0] - mesh.ends_at < 1.2


@use_fake_clock
async def test_unrepeatable_calls_stop_being_sent_once_a_probe_fails():
    mesh = Outage(8, HTTP_503)
    outcomes = await mesh.send_steadily(5, 10, "write")
    assert count_outcomes(outcomes) == {"outcome_unknown": 3, "ok": 47}
    assert len(mesh.requests) == 50


@pytest.mark.parametrize("fails_probes", [True, False])
@pytest.mark.parametrize(
    ("per_second", "caller_count"), [(2, 1), (10, 1), pytest.param(25, 40, marks=pytest.mark.slow)]
)
@use_fake_clock
async def test_long_outage_is_not_amplified(per_second, caller_count, fails_probes):
    mesh = Outage(math.inf, HTTP_503, fails_probes=fails_probes)
    await mesh.send_steadily(per_second, 45, caller_count=caller_count)
    times = sorted([request.at for request in mesh.requests] + mesh.probe_times)
    assert max(count - (time - times[0]) for count, time in enumerate(times, 1)) <= 30


@pytest.mark.parametrize("failure", [UNREACHABLE, HTTP_503])
@use_fake_clock
async def test_timeout_counts_from_the_start_of_the_outage(failure):
    mesh = Outage(math.inf, failure)
    first_call = asyncio.ensure_future(mesh.measure_call())
    await asyncio.sleep(20)
    outcome, seconds = await mesh.measure_call()
    assert (round(seconds), round((await first_call)[1])) == (10, 30)
    assert failure.message in outcome.message
    assert "did not recover" in outcome.message
    await asyncio.sleep(1)
    for _ in range(30):
        assert (await mesh.measure_call())[1] < 0.05
        await asyncio.sleep(0.2)


@use_fake_clock
async def test_failed_trial_call_after_the_timeout_returns_its_own_error_at_once():
    mesh = Outage(math.inf, HTTP_503)
    await mesh.call()
    await asyncio.sleep(1)
    results = []
    for _ in range(30):
        results.append(await mesh.measure_call())
        await asyncio.sleep(1)
    trials = [(o.message, seconds < 0.001) for o, seconds in results if o.report.attempts]
    assert set(trials) == {("HTTP 503.", True)}


@use_fake_clock
async def test_wait_ends_before_the_deadline_with_the_cause():
    outcome, seconds = await Outage(math.inf).measure_call(timeout=2)
    assert get_outcome_label(outcome) == "unavailable"
    assert 1.9 < seconds < 2


@use_fake_clock
async def test_call_does_not_wait_if_disabled_or_never_reached():
    disabled_mesh = Outage(5, policy={"recovery_timeout": 0})
    unreached_mesh = Outage(5)
    unreached_mesh.configure(endpoints="b")
    for mesh in disabled_mesh, unreached_mesh:
        outcome, seconds = await mesh.measure_call()
        assert (get_outcome_label(outcome), seconds < 0.2) == ("unavailable", True)


@use_fake_clock
async def test_call_does_not_wait_for_a_breaker_that_cannot_close_in_time():
    policy = {"retries": 0, "breaker": {"failures": 2, "cooldown": 600}}
    mesh = Outage(math.inf, HTTP_503, fails_probes=False, policy=policy)
    await mesh.run_load(1, 2)
    outcome, seconds = await mesh.measure_call()
    assert (get_outcome_label(outcome), seconds < 0.01) == ("circuit_open", True)


@use_fake_clock
async def test_stale_entry_is_served_without_waiting():
    mesh = Outage(0, policy={"cache": {"ttl": 1, "stale_if_error": 60}})
    await mesh.call()
    await asyncio.sleep(2)
    mesh.ends_at = math.inf
    outcome, seconds = await mesh.measure_call()
    assert (outcome.report.cache, seconds < 0.2) == ("stale", True)


@use_fake_clock
async def test_waiting_call_gets_increasing_progress_also_across_the_tools_own():
    mesh, notices = Outage(5), []

    async def report_progress(request):
        if get_time() > mesh.ends_at:
            for progress in range(3):
                request.context.notify(Notice("progress", {"progress": progress}))
        return await mesh.handle_request(request)

    mesh.handler = report_progress
    await mesh.call(listener=notices.append)
    values = [notice.params["progress"] for notice in notices]
    assert (len(values), values[-2:]) == (5, [1, 2])
    assert all(earlier < later for earlier, later in pairwise(values))
    assert "recover" in notices[0].params["message"]


@use_fake_clock
async def test_waiting_calls_are_bounded_per_caller_and_released_gradually():
    mesh = Outage(3, policy={"max_concurrency": 2000})
    bulk_calls = asyncio.ensure_future(mesh.call_concurrently(1100, principal=build_caller("bulk")))
    await asyncio.sleep(1)
    assert get_outcome_label(await mesh.call(principal=build_caller("other"))) == "ok"
    assert count_outcomes(await bulk_calls)["ok"] == MAX_QUEUED_CALLS
    assert sum(time < mesh.success_times[0] + 0.25 for time in mesh.success_times) == 4 + 8 + 16


@pytest.mark.parametrize("failure", [UNREACHABLE, HTTP_503])
@use_fake_clock
async def test_breaker_closes_without_calls_and_probes_then_stop(failure):
    mesh = Outage(200, failure)
    await mesh.call_concurrently(20)
    assert mesh.get_status().endpoints[0].breaker == "open"
    await asyncio.sleep(mesh.ends_at + 6 - get_time())
    assert mesh.get_status().endpoints[0].breaker == "closed"
    assert len(asyncio.all_tasks()) == 1


@use_fake_clock
async def test_calls_detect_the_recovery_if_probes_are_disabled():
    mesh = Outage(5, policy={"health_probes": False})
    assert count_outcomes(await mesh.send_steadily(5, 6)) == {"ok": 30}
    assert mesh.probe_times == []


@use_fake_clock
async def test_waiting_call_uses_a_newly_added_replica():
    mesh = Outage(math.inf)
    call = mesh.start("write")
    await asyncio.sleep(2)
    mesh.handler = lambda r: asyncio.sleep(0, OK if r.endpoint == "b" else UNREACHABLE)
    mesh.configure(endpoints="ab")
    assert (await call).report.endpoint == "http://b"


@use_fake_clock
async def test_probe_that_always_fails_blocks_no_call_after_a_403():
    mesh = SimulatedMesh(lambda r: asyncio.sleep(0, HTTP_403 if r.arguments else OK))
    mesh.probe = fail_probe
    await mesh.call()
    await mesh.call(arguments={"is_forbidden": True})
    await asyncio.sleep(5)
    assert get_outcome_label(await mesh.call("write", timeout=0.1)) == "ok"
    assert len(mesh.probe_times) == 1


@use_fake_clock
async def test_probe_that_always_fails_delays_only_the_first_recovery():
    mesh = Outage(0)
    mesh.probe = lambda _: asyncio.sleep(0, UNREACHABLE if get_time() < mesh.ends_at else HTTP_503)
    for tool, max_seconds in ("read", 13), ("read", 2.5), ("write", 2.5):
        mesh.ends_at = get_time() + 2
        outcome, seconds = await mesh.measure_call(tool=tool)
        assert (get_outcome_label(outcome), seconds < max_seconds) == ("ok", True)
        await mesh.send_steadily(5, 3)


@use_fake_clock
async def test_late_response_to_an_earlier_call_does_not_stop_the_probes():
    mesh = Outage(3, HTTP_503)
    mesh.handler = lambda r: mesh.handle_request(r) if r.arguments else asyncio.sleep(2, OK)
    slow_call = mesh.start()
    await mesh.send_steadily(5, 4)
    assert get_outcome_label(await slow_call) == "ok"
    assert mesh.success_times[0] - mesh.ends_at < 1.2


@use_fake_clock
async def test_mistyped_url_behind_a_proxy_fails_quickly():
    mesh = Outage(math.inf, HTTP_503)
    mesh.configure(endpoints="b")
    assert max([(await mesh.measure_call())[1] for _ in range(15)]) < 0.4


@pytest.mark.parametrize("is_removed", [False, True])
@use_fake_clock
async def test_wait_ends_when_the_upstream_is_removed_or_the_invoker_closes(is_removed):
    mesh = Outage(math.inf)
    call = asyncio.ensure_future(mesh.measure_call(use_cache=True))
    await asyncio.sleep(1)
    if is_removed:
        mesh.service.update_overlay(remove_upstreams=["u"])
    else:
        await mesh.service.close()
    outcome, seconds = await call
    assert (get_outcome_label(outcome), seconds < 1.2) == ("unavailable", True)
    assert len(mesh.requests) == 1


@use_fake_clock
async def test_call_keeps_waiting_when_the_credentials_change():
    mesh = Outage(3)
    call = mesh.start("write")
    await asyncio.sleep(1)
    mesh.configure(headers={"X-Key": "new"})
    assert get_outcome_label(await call) == "ok"
