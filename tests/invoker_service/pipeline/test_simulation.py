"""Random faults, cancellations and config changes against the real pipeline, on a fake clock."""

import asyncio
from collections import Counter
from random import Random

import pytest

from invoker_service.policies.retry_budget import INITIAL_TOKENS
from tests.support.records import build_caller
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
    get_time,
    hang_forever,
    script_outcomes,
    use_fake_clock,
)

CALL_COUNT = 600
UNEXECUTED_RESPONSES = (UNREACHABLE, EXPIRED, build_http_429(), build_http_429(0.5))
POSSIBLY_EXECUTED_RESPONSES = (OK, TOOL_ERROR, HTTP_500, HTTP_503, hang_forever)
# Retrying one of these consumes no retry budget, at least on some paths.
BUDGET_EXEMPT_RESPONSES = (UNREACHABLE, EXPIRED, build_http_429(0.5))


def generate_policy(random):
    choices = {
        "timeout": [2, 20],
        "attempt_timeout": [None, 0.5],
        "hedge": [None, True, 0.05],
        "max_concurrency": [None, None, 2, 64],
        "recovery_timeout": [None, 0, 1],
        "rate_limit": [None, None, {"per_second": 50, "burst": 3}],
        "breaker": [None, {"failures": 3}, {"failures": 1000}],
    }
    return {key: random.choice(values) for key, values in choices.items()}


class FaultSimulation:
    def __init__(self, seed):
        self.random = Random(seed)
        self.endpoints = "abc"[: self.random.randint(1, 3)]
        self.policy = generate_policy(self.random)
        self.mesh = SimulatedMesh(
            self.handle_request, endpoints=self.endpoints, seed=seed, policy=self.policy
        )
        self.fault_rates = dict.fromkeys(self.endpoints, 0.3)
        self.execution_counts, self.responses, self.overruns = Counter(), [], []

    async def handle_request(self, request):
        random = self.random
        is_faulty = random.random() < self.fault_rates[request.endpoint]
        response = (
            random.choice(UNEXECUTED_RESPONSES + POSSIBLY_EXECUTED_RESPONSES[1:])
            if is_faulty
            else OK
        )
        self.responses.append(response)
        if request.tool == "write" and response in POSSIBLY_EXECUTED_RESPONSES:
            self.execution_counts[request.arguments["id"]] += 1
        await (
            hang_forever() if response is hang_forever else asyncio.sleep(random.expovariate(30))
        )
        return response

    async def send_call(self, number):
        random = self.random
        timeout = random.choice([None, 0.05, 0.3, 3])
        options = random.choice(
            [
                {"tool": "write", "arguments": {"id": number}},
                {"tool": "read"},
                {"tool": "read"},
                {"tool": "other", "use_cache": True, "arguments": {"id": number // 20}},
            ]
        )
        key = number // 30
        if random.random() < 0.03:
            options = {
                "tool": "write",
                "arguments": {"id": f"k{key}"},
                "idempotency_key": f"k{key}",
            }
        principal = build_caller("a" if "idempotency_key" in options else random.choice("ab"))
        deadline = get_time() + min(timeout or 1e9, self.policy["timeout"])
        try:
            return await self.mesh.call(timeout=timeout, principal=principal, **options)
        finally:
            self.overruns.append(get_time() - deadline)

    async def run(self):
        random, calls = self.random, []
        for number in range(CALL_COUNT):
            calls.append(call := asyncio.ensure_future(self.send_call(number)))
            if random.random() < 0.15:
                asyncio.get_running_loop().call_later(random.expovariate(20), call.cancel)
            if random.random() < 0.02:
                self.fault_rates[random.choice(self.endpoints)] = random.choice([0, 0.3, 1])
            if random.random() < 0.01:
                changed_policy = self.policy | {"max_concurrency": random.choice([None, 1, 4, 64])}
                self.mesh.configure(endpoints=self.endpoints, policy=changed_policy)
            await asyncio.sleep(random.expovariate(40))
        await asyncio.wait(calls)
        await asyncio.sleep(0.01)
        return [call.result() for call in calls if not call.cancelled()]


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 25))]
)
@use_fake_clock
async def test_guarantees_hold_under_random_faults(seed):
    simulation = FaultSimulation(seed)
    mesh = simulation.mesh
    outcomes = await simulation.run()

    assert not [o for o in outcomes if "internal error" in getattr(o, "message", "")]
    assert max(simulation.overruns) < 0.001
    assert max(simulation.execution_counts.values()) == 1

    retry_count = len(mesh.requests) - len({id(request.context) for request in mesh.requests})
    exempt_count = sum(response in BUDGET_EXEMPT_RESPONSES for response in simulation.responses)
    assert retry_count - exempt_count <= INITIAL_TOKENS + 1.3 * CALL_COUNT

    assert mesh.in_flight == 0
    await asyncio.sleep(2)  # for the last health probes
    assert len(asyncio.all_tasks()) == 1
    upstream = mesh.service.snapshot.upstreams["u"]
    assert upstream.budget.calls_in_flight == upstream.recovery_queue.waiting_count == 0
    for endpoint in upstream.endpoints:
        assert (
            endpoint.load.calls,
            endpoint.semaphore.acquired_count,
            endpoint.semaphore.queued_count,
            endpoint.semaphore.reserve.borrowed_count,
        ) == (0, 0, 0, 0)

    mesh.handler = script_outcomes(OK, latency=0.01)
    await asyncio.sleep(10)
    for tool in ("read", "other", "write"):
        assert get_outcome_label(await mesh.call(tool)) == "ok"
    for _ in range(60):
        await asyncio.gather(
            *(mesh.call_concurrently(3, tool) for tool in ("read", "other", "write"))
        )
        await asyncio.sleep(1)
    assert count_outcomes(await mesh.call_concurrently(8)) == {"ok": 8}
    assert {(e.breaker, *e.open_tools) for e in mesh.get_status().endpoints} == {("closed",)}
