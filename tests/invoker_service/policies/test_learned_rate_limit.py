import asyncio
import itertools
from random import Random

import pytest

from benchmarks.simulation.quotas import LIMITERS, QuotaEnforcer
from benchmarks.simulation.scenario import Quota
from invoker_service.backends.http import build_status_failure
from invoker_service.backends.quota_headers import report_quota
from mesh_core.model.outcome import Success
from tests.support.records import build_caller
from tests.support.simulation import (
    OK,
    TOOLS,
    SimulatedMesh,
    count_outcomes,
    get_outcome_label,
    get_time,
    use_fake_clock,
)

SIGNALS = ["bare 429", "429 with Retry-After", "503 with Retry-After", "RateLimit", "X-RateLimit"]


def build_mesh(respond, latency=0.02, **spec):
    """`respond` returns the status and headers for a request."""
    random = Random(0)

    async def handle_request(request):
        await asyncio.sleep(random.uniform(0.001, 0.003))
        status, headers = respond(request)
        await asyncio.sleep(latency * random.uniform(0.7, 1.3) if status == 200 else 0.002)
        report_quota({name.lower(): value for name, value in headers.items()})
        return OK if status == 200 else build_status_failure("u", status, headers)

    return SimulatedMesh(handle_request, **spec)


def enforce_quota(algorithm, limit, window, signal):
    enforcer, started_at = QuotaEnforcer(Quota(algorithm, limit, window, signal)), get_time()
    return lambda _: enforcer.admit_request(get_time() - started_at)


def reject_if(predicate, retry_after, status=429):
    return lambda r: (status, {"Retry-After": str(retry_after)}) if predicate(r) else (200, {})


def list_learned_limits(mesh):
    [endpoint] = mesh.service.snapshot.upstreams["u"].endpoints
    return mesh.service._resources.rate_limits.list_learned_limits(endpoint)


async def send_burst(mesh, count, tool="read", **options):
    calls = (mesh.call(tool, arguments={"index": index}, **options) for index in range(count))
    return await asyncio.gather(*calls)


async def measure_throughput(mesh, worker_count, seconds, tools=("read",)):
    """Returns the successful calls per second. A worker waits 1 s after a failure."""
    end, indexes, success_count = get_time() + seconds, itertools.count(), 0

    async def run_worker():
        nonlocal success_count
        while get_time() < end:
            index = next(indexes)
            outcome = await mesh.call(tools[index % len(tools)], arguments={"index": index})
            if isinstance(outcome, Success):
                success_count += get_time() < end
            else:
                await asyncio.sleep(1)

    await asyncio.gather(*(run_worker() for _ in range(worker_count)))
    return success_count / seconds


@pytest.mark.parametrize(
    "algorithm",
    [
        "sliding window",
        pytest.param("fixed window", marks=pytest.mark.slow),
        pytest.param("token bucket", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("signal", SIGNALS)
@use_fake_clock
async def test_burst_above_a_quota_completes(algorithm, signal):
    mesh, started_at = build_mesh(enforce_quota(algorithm, 10, 1, signal)), get_time()
    outcomes = await send_burst(mesh, 60)
    assert count_outcomes(outcomes) == {"ok": 60}
    assert get_time() - started_at < 9
    assert len(mesh.requests) < 2.5 * 60
    assert any(outcome.report.learned_rate for outcome in outcomes)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", LIMITERS)
@pytest.mark.parametrize("signal", SIGNALS)
@pytest.mark.parametrize(
    ("limit", "window", "latency", "seconds"),
    [(30, 60, 0.1, 900), (40, 10, 1, 120), (7, 1, 5, 120), (60, 1, 0.2, 30), (500, 1, 0.005, 12)],
)
@use_fake_clock
async def test_sustained_load_uses_most_of_a_quota(
    algorithm, signal, limit, window, latency, seconds
):
    mesh, rate = (
        build_mesh(enforce_quota(algorithm, limit, window, signal), latency),
        limit / window,
    )
    # Measures pacing alone: the adaptive concurrency limit rises slowly for a slow tool.
    mesh.configure(policy={"max_concurrency": 64})
    worker_count = min(64, max(4, int(2 * rate * max(latency, 1))))
    throughput = await measure_throughput(mesh, worker_count, seconds)
    assert throughput > 0.75 * rate
    assert len(mesh.requests) < 2.5 * throughput * seconds


@use_fake_clock
async def test_tools_that_share_a_quota_are_paced_together():
    mesh = build_mesh(
        enforce_quota("sliding window", 10, 1, "bare 429"), policy={"repeatable": True}
    )
    bursts = await asyncio.gather(*(send_burst(mesh, 15, tool) for tool in TOOLS))
    assert count_outcomes(itertools.chain(*bursts)) == {"ok": 60}
    assert len({limit.rate for limit in list_learned_limits(mesh)}) == 1


@use_fake_clock
async def test_tools_with_separate_quotas_get_separate_rates():
    limits = {"read": 3, "other": 12}
    quotas = {tool: enforce_quota("token bucket", n, 1, "bare 429") for tool, n in limits.items()}
    mesh = build_mesh(lambda request: quotas[request.tool](request))
    await asyncio.gather(*(measure_throughput(mesh, 4, 20, [tool]) for tool in limits))
    rates = {limit.tool: limit.rate for limit in list_learned_limits(mesh)}
    assert rates == pytest.approx(limits, rel=0.4)


@pytest.mark.parametrize("signal", ["RateLimit", "X-RateLimit"])
@use_fake_clock
async def test_headers_on_successes_prevent_every_rejection(signal):
    mesh = build_mesh(enforce_quota("fixed window", 5, 10, signal))
    assert count_outcomes(await mesh.run_load(1, 20, "write")) == {"ok": 20}
    assert len(mesh.requests) == 20


@use_fake_clock
async def test_large_quota_does_not_delay_a_burst_that_fits():
    mesh = build_mesh(enforce_quota("fixed window", 5000, 3600, "RateLimit"))
    outcomes = await send_burst(mesh, 100)
    assert {outcome.report.rate_limit_wait for outcome in outcomes} == {0}


@pytest.mark.parametrize("reset", ["1", "20", "86400", "9e15", "-1", "nan"])
@use_fake_clock
async def test_exhausted_quota_that_is_not_enforced_is_ignored(reset):
    headers = {"X-RateLimit-Remaining": "0", "X-RateLimit-Limit": "1", "X-RateLimit-Reset": reset}
    mesh = build_mesh(lambda _: (200, headers))
    assert count_outcomes(await mesh.run_load(1, 2)) == {"ok": 2}
    outcomes = await mesh.run_load(4, 10)
    assert sum(outcome.report.rate_limit_wait for outcome in outcomes) == 0


@pytest.mark.parametrize("fraction", [0.1, 0.3])
@use_fake_clock
async def test_random_rejections_do_not_reduce_throughput(fraction):
    def measure(**policy):
        random = Random(1)
        mesh = build_mesh(lambda _: (429 if random.random() < fraction else 200, {}), 0.5, **policy)
        return measure_throughput(mesh, 4, 40)

    assert await measure() > 0.85 * await measure(policy={"learn_rate_limits": False})


@pytest.mark.parametrize("headers", [{}, {"Retry-After": "1"}])
@use_fake_clock
async def test_rejection_of_excess_concurrency_leaves_the_capacity_in_use(headers):
    random = Random(0)

    async def handle_request(_):
        if mesh.in_flight > 3:
            return build_status_failure("u", 429, headers)
        await asyncio.sleep(random.uniform(0.1, 0.9))
        return OK

    mesh, started_at = SimulatedMesh(handle_request), get_time()
    assert count_outcomes(await send_burst(mesh, 90)) == {"ok": 90}
    assert get_time() - started_at < 1.4 * 90 * 0.5 / 3


@use_fake_clock
async def test_learned_rate_rises_with_the_quota_and_is_forgotten():
    enforce, is_enforced = enforce_quota("token bucket", 5, 1, "bare 429"), True
    mesh = build_mesh(lambda request: enforce(request) if is_enforced else (200, {}))
    await measure_throughput(mesh, 4, 20)
    [limit] = list_learned_limits(mesh)
    assert (limit.tool, limit.rate) == ("read", pytest.approx(5, rel=0.4))
    is_enforced = False
    await send_burst(mesh, 100)
    assert list_learned_limits(mesh)[0].rate > 25
    await asyncio.sleep(130)
    assert list_learned_limits(mesh) == []


@use_fake_clock
async def test_long_pause_covers_only_its_tool_on_its_replica():
    mesh = build_mesh(reject_if(lambda r: (r.endpoint, r.tool) == ("a", "read"), 86400))
    mesh.configure(endpoints="ab")
    outcomes = await mesh.run_load(1, 30) + await mesh.run_load(8, 3, "other")
    assert count_outcomes(outcomes) == {"ok": 54}
    tools = [request.tool for request in mesh.requests if request.endpoint == "a"]
    assert tools.count("read") == 1
    assert "other" in tools


@use_fake_clock
async def test_long_pause_is_probed_by_one_call_every_300_s_and_ends_gradually():
    is_paused = True
    mesh = build_mesh(reject_if(lambda _: is_paused, 86400))
    assert (await mesh.call()).retry_after == pytest.approx(86400, abs=1)
    assert list_learned_limits(mesh)[0].pause_seconds == pytest.approx(300, abs=1)
    for seconds, request_count in [(200, 1), (100, 2), (1000, 3)]:
        await asyncio.sleep(seconds)
        assert count_outcomes(await mesh.call_concurrently(20)) == {"rate_limited": 20}
        assert len(mesh.requests) == request_count
    is_paused = False
    await asyncio.sleep(290)
    assert count_outcomes(await mesh.call_concurrently(40)) == {"ok": 40}
    times = [request.at for request in mesh.requests[3:]]
    assert times[3] - times[0] > 0.2
    assert times[-1] - times[0] < 5


@use_fake_clock
async def test_pause_from_an_invoker_that_does_not_learn_applies_for_300_s():
    mesh = build_mesh(lambda _: (200, {}))
    mesh.service._resources.stores.retry_after_store.extend(["upstream:u"], 86400)
    assert get_outcome_label(await mesh.call()) == "rate_limited"
    await asyncio.sleep(300)
    assert count_outcomes(await mesh.call_concurrently(5)) == {"ok": 5}


@use_fake_clock
async def test_pause_of_one_caller_does_not_block_another():
    first, second = build_caller("first"), build_caller("second")
    mesh = build_mesh(reject_if(lambda r: r.context.call.principal is first, 200))
    await mesh.call(principal=first)
    assert count_outcomes(await send_burst(mesh, 10, principal=second)) == {"ok": 10}
    assert count_outcomes(await send_burst(mesh, 10, principal=first)) == {"rate_limited": 10}
    assert len(mesh.requests) == 11


@use_fake_clock
async def test_pause_for_one_argument_does_not_block_others_for_long():
    mesh = build_mesh(reject_if(lambda r: r.arguments.get("gene") == "TP53", 200))
    await mesh.call(arguments={"gene": "TP53"})
    await asyncio.sleep(10)
    assert count_outcomes(await send_burst(mesh, 10)) == {"ok": 10}
    assert get_outcome_label(await mesh.call(arguments={"gene": "TP53"})) == "rate_limited"
    assert len(mesh.requests) == 11


@use_fake_clock
async def test_pause_widens_to_all_callers_and_then_all_tools():
    mesh = build_mesh(reject_if(lambda _: True, 200))
    for name in "abcdefgh":
        await mesh.call(principal=build_caller(name))
    assert len(mesh.requests) == 3
    for tool in ("other", "write", "peek"):
        assert get_outcome_label(await mesh.call(tool)) == "rate_limited"
    assert [request.tool for request in mesh.requests[3:]] == ["other", "write"]


@pytest.mark.parametrize("status", [429, 503, 403])
@pytest.mark.parametrize("tools", [("read",), ("read", "other")])
@use_fake_clock
async def test_upstream_that_rejects_everything_gets_one_request_per_interval(status, tools):
    mesh, started_at = build_mesh(reject_if(lambda _: True, 2, status)), get_time()
    await measure_throughput(mesh, 12, 25, tools)
    assert 8 <= sum(5 <= request.at - started_at < 25 for request in mesh.requests) <= 11


@use_fake_clock
async def test_calls_stop_waiting_once_503_outlasts_the_recovery_timeout():
    is_down = True
    mesh = build_mesh(reject_if(lambda _: is_down, 1, 503), policy={"recovery_timeout": 5})
    await mesh.call()
    outcome = await mesh.call()
    assert (get_outcome_label(outcome), round(outcome.report.waited, 2)) == ("unavailable", 0)
    is_down = False
    await asyncio.sleep(1)
    assert count_outcomes(await send_burst(mesh, 5)) == {"ok": 5}


@pytest.mark.parametrize(
    ("status", "headers"),
    [
        (503, {"Retry-After": "2"}),
        (403, {"Retry-After": "2"}),
        (403, {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": "2"}),
        (429, {"RateLimit": '"default";r=0;t=2'}),
    ],
)
@use_fake_clock
async def test_call_that_may_have_run_is_not_resent_but_delays_the_next(status, headers):
    mesh = build_mesh(lambda _: (status, headers) if len(mesh.requests) == 1 else (200, {}))
    assert get_outcome_label(await mesh.call("write")) == "outcome_unknown"
    outcome = await mesh.call("write")
    assert (get_outcome_label(outcome), round(outcome.report.waited)) == ("ok", 2)
    assert len(mesh.requests) == 2


@pytest.mark.parametrize(("policy", "timeout"), [({"max_wait": 3}, None), ({}, 3)])
@use_fake_clock
async def test_paced_calls_fail_within_max_wait_and_their_deadline(policy, timeout):
    mesh = build_mesh(enforce_quota("token bucket", 2, 1, "RateLimit"), policy=policy)
    outcomes = await send_burst(mesh, 20, timeout=timeout)
    assert count_outcomes(outcomes)["rate_limited"] >= 8
    assert count_outcomes(outcomes)["ok"] >= 6
    assert max(outcome.report.rate_limit_wait for outcome in outcomes) < 3.01


@pytest.mark.parametrize(
    ("status", "policy", "timeout", "expected"),
    [
        (503, {}, 100, "ok"),
        (503, {}, None, "rate_limited"),
        (503, {"max_wait": 30}, 100, "rate_limited"),
        (429, {}, 100, "rate_limited"),
    ],
)
@use_fake_clock
async def test_callers_deadline_replaces_the_default_max_wait_except_for_429_with_retry_after(
    status, policy, timeout, expected
):
    mesh = build_mesh(reject_if(lambda _: len(mesh.requests) == 1, 50, status), policy=policy)
    assert get_outcome_label(await mesh.call(timeout=timeout)) == expected


@use_fake_clock
async def test_configured_limit_still_applies_after_a_pause():
    limit = {"rate_limit": {"per_second": 2}}
    mesh = build_mesh(reject_if(lambda _: len(mesh.requests) == 2, 3), policy=limit)
    assert count_outcomes(await send_burst(mesh, 10)) == {"ok": 10}
    gaps = [b.at - a.at for a, b in itertools.pairwise(mesh.requests)]
    assert min(gaps) > 0.5
    assert gaps[1] > 3


@use_fake_clock
async def test_without_learning_only_429_with_retry_after_pauses_and_covers_the_upstream():
    responses = [(403, {"Retry-After": "9"}), (200, {"RateLimit": "a;r=0;t=9"})]
    responses += [(429, {"Retry-After": "3600"})]
    mesh = build_mesh(lambda _: responses.pop(0), policy={"learn_rate_limits": False})
    outcomes = [await mesh.call(tool) for tool in ("read", "read", "read", "other")]
    assert outcomes[0].error_type == "ToolAuthError"
    assert [get_outcome_label(each) for each in outcomes[1:]] == ["ok", *["rate_limited"] * 2]
    assert sum(outcome.report.waited for outcome in outcomes) < 0.01


@pytest.mark.parametrize("algorithm", LIMITERS)
@pytest.mark.parametrize("caller_count", [1, 2])
@use_fake_clock
async def test_no_call_is_sent_during_a_short_retry_after_on_a_429(algorithm, caller_count):
    enforce, pauses = enforce_quota(algorithm, 3, 1, "429 with Retry-After"), []

    def respond(request):
        status, headers = enforce(request)
        if status == 429:
            # The response takes 2 ms to arrive.
            pauses.append((get_time() + 0.003, get_time() + int(headers["retry-after"])))
        return status, headers

    mesh = build_mesh(respond, latency=2)
    callers = [build_caller(str(index)) for index in range(caller_count)]
    await asyncio.gather(*(mesh.run_load(12 // caller_count, 6, principal=c) for c in callers))
    assert pauses
    assert not [r for r in mesh.requests if any(start < r.at < end for start, end in pauses)]


@use_fake_clock
async def test_random_429_with_retry_after_pauses_calls_but_does_not_pace_them():
    random = Random(1)
    mesh = build_mesh(reject_if(lambda _: random.random() < 0.3, 1), 0.3)
    await measure_throughput(mesh, 10, 20)
    assert not any(limit.rate for limit in list_learned_limits(mesh))


@pytest.mark.parametrize(("rate", "count"), [(10, 60), (25, 150)])
@use_fake_clock
async def test_burst_completes_where_the_limiter_allows_no_burst(rate, count):
    accepted_at = 0

    def is_too_early(_):
        nonlocal accepted_at
        if get_time() - accepted_at < 1 / rate:
            return True
        accepted_at = get_time()
        return False

    mesh, started_at = build_mesh(reject_if(is_too_early, 1)), get_time()
    assert count_outcomes(await send_burst(mesh, count)) == {"ok": count}
    assert get_time() - started_at < 2.6 * count / rate


@use_fake_clock
async def test_idle_time_after_a_rejection_does_not_lower_the_learned_rate():
    mesh = build_mesh(enforce_quota("sliding window", 10, 1, "bare 429"))
    await send_burst(mesh, 30, timeout=0.5)
    await asyncio.sleep(50)
    started_at = get_time()
    assert count_outcomes(await send_burst(mesh, 20)) == {"ok": 20}
    assert get_time() - started_at < 4


@use_fake_clock
async def test_learned_rate_is_forgotten_with_a_configured_limit():
    enforce, is_enforced = enforce_quota("token bucket", 2, 1, "bare 429"), True
    policy = {"rate_limit": {"per_second": 100}}
    mesh = build_mesh(lambda request: enforce(request) if is_enforced else (200, {}), policy=policy)
    await measure_throughput(mesh, 4, 20)
    is_enforced = False
    await asyncio.sleep(130)
    started_at = get_time()
    assert count_outcomes(await send_burst(mesh, 40)) == {"ok": 40}
    assert get_time() - started_at < 1


@use_fake_clock
async def test_burst_after_idle_time_completes_where_replicas_share_a_quota():
    mesh = build_mesh(enforce_quota("sliding window", 50, 1, "RateLimit"), endpoints="ab")
    for _ in range(2):
        assert count_outcomes(await send_burst(mesh, 200, timeout=10)) == {"ok": 200}
        await asyncio.sleep(10)
