import asyncio
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from invoker_service.context import CallContext
from invoker_service.policies.adaptive.limit import AdaptiveLimit
from mesh_core.model.call import Call
from mesh_core.model.principal import LOCAL
from tests.support.records import build_caller
from tests.support.simulation import (
    HTTP_503,
    OK,
    SimulatedMesh,
    build_http_429,
    count_outcomes,
    get_outcome_label,
    get_time,
    hang_forever,
    use_fake_clock,
)


class Server(SimulatedMesh):
    """Beyond `capacity` it returns `rejection`, or else slows down quadratically."""

    def __init__(self, capacity, latency, *, rejection=None, noise=0.03, failure_rate=0, **spec):
        super().__init__(self.handle_request, **spec)
        self.capacity, self.latency, self.rejection = capacity, latency, rejection
        self.noise, self.failure_rate, self.random = noise, failure_rate, Random(1)
        self.running_count = 0
        self.mark_reached()

    async def handle_request(self, request):
        await asyncio.sleep(0.001)
        if self.rejection and self.running_count >= self.capacity:
            return self.rejection
        if self.random.random() < self.failure_rate:
            return HTTP_503
        self.running_count += 1
        seconds = self.latency * self.random.lognormvariate(-(self.noise**2) / 2, self.noise)
        try:
            await asyncio.sleep(seconds * max(1, self.running_count / self.capacity) ** 2)
        finally:
            self.running_count -= 1
        return OK

    @property
    def limit(self):
        return self.service.snapshot.upstreams["u"].endpoints[0].semaphore.size

    async def measure_burst_seconds(self):
        started_at = get_time()
        await self.call_concurrently(60)
        return get_time() - started_at

    async def measure_utilization(self, *, is_deadline_sent=True):
        """Sends twice the capacity for 60 s, with a timeout of 10 s."""
        max_count, calls = round(60 * self.capacity / self.latency), []
        for _ in range(2 * max_count):
            calls.append(call := self.start(timeout=10 if is_deadline_sent else None))
            asyncio.get_running_loop().call_later(10.01, call.cancel)
            await asyncio.sleep(30 / max_count)
        await asyncio.wait(calls)
        return count_outcomes(c.result() for c in calls if not c.cancelled())["ok"] / max_count

    async def count_successes(self, latencies):
        """Runs 64 callers for that many times the latency."""
        ends_at, success_count = get_time() + latencies * self.latency, 0

        async def run_caller():
            nonlocal success_count
            while get_time() < ends_at:
                is_success = get_outcome_label(await self.call()) == "ok"
                success_count += is_success and get_time() < ends_at

        await asyncio.gather(*(run_caller() for _ in range(64)))
        return success_count


@pytest.mark.parametrize(("capacity", "latency"), [(4, 0.05), (4, 0.5), (4, 1), (12, 0.4)])
@use_fake_clock
async def test_burst_completes_on_a_server_that_thrashes(capacity, latency):
    mesh = Server(capacity, latency)
    assert count_outcomes(await mesh.call_concurrently(60, timeout=20 * latency)) == {"ok": 60}


@pytest.mark.parametrize("rejection", [HTTP_503, build_http_429()])
@pytest.mark.parametrize(("capacity", "latency"), [(1, 0.1), (2, 0.2), (4, 0.5), (12, 5), (30, 1)])
@use_fake_clock
async def test_burst_completes_on_a_server_that_rejects_the_excess(rejection, capacity, latency):
    mesh = Server(capacity, latency, rejection=rejection)
    outcomes = await mesh.call_concurrently(60, timeout=10 + 100 * latency / capacity)
    assert count_outcomes(outcomes) == {"ok": 60}
    assert len(mesh.requests) < 2 * 60
    assert mesh.get_status().endpoints[0].breaker == "closed"


@pytest.mark.parametrize("is_deadline_sent", [True, False])
@use_fake_clock
async def test_sustained_overload_keeps_most_of_the_capacity_in_use(is_deadline_sent):
    assert await Server(4, 0.5).measure_utilization(is_deadline_sent=is_deadline_sent) > 0.85


@use_fake_clock
async def test_slow_start_stops_on_a_server_that_queues_and_ignores_cancellation():
    workers = asyncio.Semaphore(4)

    async def run_job():
        async with workers:
            return await asyncio.sleep(1, OK)

    mesh = Server(4, 1)
    mesh.handler = lambda request: asyncio.shield(run_job())
    assert await mesh.measure_utilization() > 0.85
    assert mesh.max_in_flight <= 8


@use_fake_clock
async def test_limit_falls_to_a_capacity_below_the_initial_limit():
    mesh = Server(1, 0.4)
    assert await mesh.measure_utilization() > 0.45
    assert mesh.limit <= 2


@pytest.mark.slow
@use_fake_clock
async def test_latency_that_drifts_does_not_lower_throughput():
    async def count_successes(seed, policy):
        mesh, random = Server(1000, 1, policy=policy), Random(seed)
        factors, started_at = [random.lognormvariate(0, 0.4) for _ in range(100)], get_time()
        mesh.handler = lambda request: asyncio.sleep(factors[int(request.at - started_at) // 2], OK)
        await mesh.count_successes(15)
        return await mesh.count_successes(60)

    fixed_count = sum([await count_successes(seed, {"max_concurrency": 64}) for seed in range(6)])
    assert sum([await count_successes(seed, {}) for seed in range(6)]) > 0.85 * fixed_count


@pytest.mark.parametrize("rejection", [None, HTTP_503])
@use_fake_clock
async def test_limit_follows_a_capacity_that_falls_and_rises(rejection):
    mesh = Server(100, 0.2, rejection=rejection)
    await mesh.count_successes(10)
    for capacity in 6, 30:
        mesh.capacity = capacity
        await mesh.count_successes(150 if capacity == 6 else 50)
        assert await mesh.count_successes(20) > 0.7 * 20 * capacity


@pytest.mark.parametrize(("noise", "failure_rate"), [(0.03, 0), (1.3, 0), (0.3, 0.3)])
@use_fake_clock
async def test_noise_and_random_failures_do_not_lower_throughput(noise, failure_rate):
    counts = []
    for policy in {}, {"max_concurrency": 64}:
        mesh = Server(1000, 0.5, noise=noise, failure_rate=failure_rate, policy=policy)
        await mesh.count_successes(6)
        counts.append(await mesh.count_successes(25))
    assert counts[0] >= 0.85 * counts[1]


@use_fake_clock
async def test_latency_that_rises_for_another_reason_does_not_keep_the_limit_low():
    mesh = Server(1000, 0.1)
    await mesh.count_successes(10)
    mesh.latency = 1
    await mesh.count_successes(10)
    assert mesh.limit == 60


@pytest.mark.parametrize("noise", [0, 1])
@pytest.mark.parametrize("latency", [0.05, 0.9, 1.4, 2.5, 60])
@use_fake_clock
async def test_cold_burst_on_a_healthy_server_ends_at_most_3_seconds_later(latency, noise):
    fixed_mesh = Server(1000, latency, noise=noise, policy={"max_concurrency": 64})
    fixed_seconds = await fixed_mesh.measure_burst_seconds()
    assert await Server(1000, latency, noise=noise).measure_burst_seconds() < fixed_seconds + 3


@use_fake_clock
async def test_cancelled_batch_does_not_slow_the_next_one():
    mesh = Server(1000, 60)
    calls = [mesh.start() for _ in range(60)]
    await asyncio.sleep(5)
    for call in calls:
        call.cancel()
    await asyncio.sleep(1)
    assert await mesh.measure_burst_seconds() < 70


@pytest.mark.parametrize("delay", [0.1, 10])
@pytest.mark.parametrize(
    ("caller", "tool"), [("bob", "other"), ("alice", "other"), ("bob", "read")]
)
@use_fake_clock
async def test_slow_calls_do_not_block_another_caller_or_tool(caller, tool, delay):
    async def handle_request(request):
        return await (hang_forever() if request.arguments else asyncio.sleep(0.1, OK))

    mesh = SimulatedMesh(handle_request)
    for _ in range(70):
        mesh.start(arguments={"slow": True}, principal=build_caller("alice"))
    await asyncio.sleep(delay)
    outcomes = await mesh.call_concurrently(10, tool, principal=build_caller(caller), timeout=1)
    assert count_outcomes(outcomes) == {"ok": 10}
    assert mesh.max_in_flight <= 64


@use_fake_clock
async def test_hung_calls_do_not_hold_every_permit_of_a_low_limit():
    mesh = Server(4, 0.1)
    await mesh.call_concurrently(60)
    mesh.handler = hang_forever
    hung_calls = [mesh.start() for _ in range(6)]
    await asyncio.sleep(0.1)
    mesh.handler = mesh.handle_request
    assert get_outcome_label(await mesh.call(timeout=10)) == "ok"
    assert not hung_calls[0].done()


@use_fake_clock
async def test_hung_calls_do_not_block_their_tool_while_another_tool_responds():
    mesh = Server(2, 0.02)
    await mesh.call_concurrently(200)
    mesh.handler = lambda r: hang_forever() if r.arguments else asyncio.sleep(0.02, OK)
    load = asyncio.ensure_future(mesh.run_load(1, 1000, "other"))
    for _ in range(12):
        mesh.start(arguments={"hang": True})
    assert get_outcome_label(await mesh.call(timeout=15)) == "ok"
    load.cancel()


@use_fake_clock
async def test_configured_limit_stays_fixed_and_can_be_unset():
    mesh = Server(4, 0.1, policy={"max_concurrency": 20})
    await mesh.call_concurrently(200)
    assert (mesh.limit, mesh.max_in_flight) == (20, 20)
    mesh.configure()
    await mesh.call_concurrently(200)
    assert mesh.limit < 8


@settings(max_examples=25)
@given(st.integers(), st.lists(st.integers(0, 5), min_size=4, max_size=4).filter(any))
def test_limit_stays_in_range_for_any_sequence_of_events(seed, state_weights):
    random, now, samples = Random(seed), 0.0, []
    limit = AdaptiveLimit(60, lambda: now)
    context = CallContext(Call("tool", {}, LOCAL), {}, "")
    for _ in range(600):
        now += random.choice([0, 0, 0.001, 0.1, 5])
        if random.random() < 0.02:
            limit.record_long_wait(random.randint(1, 100))
        elif not samples or random.random() < 0.8 - 0.6 * (len(samples) >= limit.search.limit):
            samples.append(limit.record_start(random.choice("ab")))
        else:
            [state] = random.choices(
                ["succeeded", "rejected", "abandoned", "ignored"], state_weights
            )
            sample = samples.pop(random.choice([0, random.randrange(len(samples))]))
            limit.record_end(sample, state, context, has_waiters=random.random() < 0.5)
        assert 1 <= limit.search.limit <= 60
