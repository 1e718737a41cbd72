import asyncio
from random import Random
from string import ascii_lowercase

import pytest

from mesh_core.model.outcome import Failure, Reason
from tests.support.records import build_caller
from tests.support.simulation import (
    HTTP_500,
    OK,
    TOOL_ERROR,
    UNREACHABLE,
    SimulatedMesh,
    build_http_429,
    count_outcomes,
    get_outcome_label,
    hang_forever,
    use_fake_clock,
)

HANDSHAKE_DENIED = Failure(Reason.TOOL_ERROR, "HTTP 401.", error_type="ToolAuthError")


class Replicas(SimulatedMesh):
    """Fail at `error_rates`, or else at `base_rate`, and much faster than they succeed."""

    def __init__(self, error_rates, count=3, base_rate=0.0, seed=0, error=TOOL_ERROR, **spec):
        self.error_rates, self.base_rate, self.error = error_rates, base_rate, error
        self.random, self.latency = Random(seed), 0.05
        super().__init__(self.handle_request, endpoints=ascii_lowercase[:count], seed=seed, **spec)

    async def handle_request(self, request):
        rate = self.error_rates.get(request.endpoint, self.base_rate)
        if request.arguments.get("invalid") or self.random.random() < rate:
            await asyncio.sleep(0.001)
            return self.error
        await asyncio.sleep(self.latency * self.random.uniform(0.6, 1.4))
        return OK

    async def measure_share(self, endpoints, call_count, tool="read", caller_count=1):
        self.requests.clear()
        await self.run_load(caller_count, call_count // caller_count, tool)
        return sum(map(self.get_traffic_share, endpoints))

    def override_endpoints(self, endpoints, outcome):
        async def handle_request(request):
            return outcome if request.endpoint in endpoints else await self.handle_request(request)

        self.handler = handle_request


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 40))]
)
@use_fake_clock
async def test_broken_replicas_lose_their_share_and_regain_it(seed):
    random = Random(seed)
    count, caller_count = random.choice([2, 3, 5, 8]), random.choice([1, 4, 20])
    tool, broken = (
        random.choice(["read", "write"]),
        ascii_lowercase[: random.randint(1, count // 2)],
    )
    mesh = Replicas({}, count, random.choice([0, 0.02]), seed)
    mesh.latency = random.choice([0.05, 1, 20])
    if random.random() < 0.5:
        await mesh.run_load(caller_count, 200 // caller_count, tool)

    mesh.error_rates = dict.fromkeys(broken, 1)
    await mesh.run_load(caller_count, 100 // caller_count, tool)
    assert await mesh.measure_share(broken, 300, tool, caller_count) < 0.05

    mesh.error_rates = {}
    await asyncio.sleep(5)
    await mesh.run_load(caller_count, 300 // caller_count, tool)
    assert await mesh.measure_share(broken, 200, tool, caller_count) > 0.6 * len(broken) / count


@pytest.mark.parametrize(
    ("count", "broken", "rate", "base_rate"),
    [(3, "a", 0.5, 0.02), (3, "a", 1, 0.3), (6, "abcde", 1, 0), (20, "abcd", 1, 0.02)],
)
@use_fake_clock
async def test_partial_failures_and_broken_majorities_are_ejected(count, broken, rate, base_rate):
    mesh = Replicas(dict.fromkeys(broken, rate), count, base_rate)
    await mesh.run_load(1, 300)
    assert await mesh.measure_share(broken, 400) < 0.05


@pytest.mark.parametrize("caller_count", [pytest.param(1, marks=pytest.mark.slow), 40])
@pytest.mark.parametrize(("count", "rate"), [(2, 0.3), (3, 0.6), (10, 0.3), (3, 1)])
@use_fake_clock
async def test_replicas_that_fail_equally_are_kept_and_errors_are_final(count, rate, caller_count):
    mesh = Replicas({}, count, rate)
    outcomes = await mesh.run_load(caller_count, 800 // caller_count)
    assert sum(bool(outcome.report.ejected) for outcome in outcomes) < 40
    assert len(mesh.requests) < 808


@use_fake_clock
async def test_invalid_arguments_of_one_caller_eject_no_replica():
    mesh = Replicas({})
    options = {"arguments": {"invalid": True}, "principal": build_caller("other")}
    valid_calls = asyncio.ensure_future(mesh.run_load(4, 100))
    for _ in range(4):
        await asyncio.sleep(1)
        await mesh.run_load(1, 100, **options)
    assert sum(bool(outcome.report.ejected) for outcome in await valid_calls) < 20


@use_fake_clock
async def test_fast_errors_attract_no_traffic_before_the_first_success():
    mesh, calls = Replicas({"a": 1}), []
    mesh.latency = 60
    for _ in range(200):
        calls.append(mesh.start("write"))
        await asyncio.sleep(0.1)
    assert count_outcomes(await asyncio.gather(*calls))["tool_error"] < 200 / 3


@use_fake_clock
async def test_errors_do_not_divert_calls_to_an_unresponsive_replica():
    mesh, calls = Replicas({}, 2, base_rate=0.3), []
    await mesh.run_load(1, 20)
    mesh.handler = lambda r: hang_forever() if r.endpoint == "a" else mesh.handle_request(r)
    for _ in range(200):
        calls.append(mesh.start())
        await asyncio.sleep(0.5)
    assert sum(not call.done() for call in calls) <= 2


@pytest.mark.parametrize(("tool", "is_repeated"), [("read", True), ("write", False)])
@use_fake_clock
async def test_only_a_repeatable_call_is_repeated_after_a_failed_trial(tool, is_repeated):
    mesh = Replicas({"a": 1})
    await mesh.run_load(1, 100, tool)
    mesh.requests.clear()
    outcomes = await mesh.run_load(1, 300, tool)
    trial_count = sum(request.endpoint == "a" for request in mesh.requests)
    assert trial_count > 0
    assert len(mesh.requests) == 300 + trial_count * is_repeated
    assert count_outcomes(outcomes)["tool_error"] == trial_count * (not is_repeated)
    assert {outcome.report.ejected for outcome in outcomes} == {("http://a",)}


@use_fake_clock
async def test_retry_that_reaches_an_ejected_replica_returns_to_a_working_one():
    mesh = Replicas({"a": 1}, 2)
    await mesh.run_load(1, 50)
    errors = [HTTP_500]

    async def fail_once(request):
        return errors.pop() if errors else await mesh.handle_request(request)

    mesh.handler = fail_once
    mesh.requests.clear()
    assert get_outcome_label(await mesh.call()) == "ok"
    assert [request.endpoint for request in mesh.requests] == ["b", "a", "b"]


@use_fake_clock
async def test_ejected_replica_is_used_when_the_others_are_down():
    mesh = Replicas({"a": 1})
    await mesh.run_load(1, 50, "write")
    mesh.error_rates = {}
    mesh.override_endpoints("bc", UNREACHABLE)
    assert count_outcomes(await mesh.run_load(1, 5, "write", timeout=1)) == {"ok": 5}


@use_fake_clock
async def test_last_replica_is_reinstated_when_its_peers_are_removed():
    mesh = Replicas({"a": 1})
    assert (await mesh.run_load(1, 50))[-1].report.ejected == ("http://a",)
    mesh.configure(endpoints="a")
    assert (await mesh.call()).report.ejected == ()
    mesh.configure(endpoints="ad")
    assert (await mesh.run_load(1, 50))[-1].report.ejected == ("http://a",)


@use_fake_clock
async def test_sibling_tool_keeps_a_replica_on_which_it_works():
    mesh = Replicas({})

    async def fail_one_tool(request):
        is_broken = (request.endpoint, request.tool) == ("a", "read")
        return TOOL_ERROR if is_broken else await mesh.handle_request(request)

    mesh.handler = fail_one_tool
    await asyncio.gather(mesh.run_load(1, 100), mesh.run_load(1, 100, "other"))
    assert await mesh.measure_share("a", 200) < 0.05
    assert await mesh.measure_share("a", 200, "other") > 0.2


@pytest.mark.parametrize("stateful", [False, True])
@use_fake_clock
async def test_call_whose_handshake_is_denied_goes_to_another_replica(stateful):
    mesh = Replicas({"a": 1, "b": 1}, error=HANDSHAKE_DENIED, stateful=stateful)
    outcomes = [await mesh.call("write", principal=build_caller(name)) for name in "stuvwxyz"]
    assert count_outcomes(outcomes) == {"ok": 8}
    assert len(mesh.requests) > 8


@use_fake_clock
async def test_credential_that_every_replica_denies_is_not_sent_to_each():
    async def deny_probe(endpoint):
        return HANDSHAKE_DENIED

    mesh = Replicas({}, 10, base_rate=1, error=HANDSHAKE_DENIED, probe=deny_probe)
    await mesh.call()
    await asyncio.sleep(0.1)
    mesh.requests.clear()
    assert count_outcomes(await mesh.run_load(1, 20)) == {"tool_error": 20}
    assert len(mesh.requests) == 20


@use_fake_clock
async def test_tool_errors_do_not_move_a_caller_of_a_stateful_upstream():
    mesh = Replicas({}, stateful=True)
    for _ in range(30):
        await asyncio.gather(*(mesh.call(principal=build_caller(name)) for name in "stuvwx"))
        await mesh.run_load(1, 5, arguments={"invalid": True})
    assert len({request.endpoint for request in mesh.requests if request.arguments}) == 1


@use_fake_clock
async def test_cancelled_hedges_eject_no_replica():
    mesh = Replicas({}, policy={"hedge": 0.1})
    mesh.handler = lambda r: hang_forever() if r.endpoint == "a" else mesh.handle_request(r)
    outcomes = []
    for _ in range(60):
        outcomes.append(await mesh.call())
        await asyncio.sleep(60)
    assert sum(request.cancelled for request in mesh.requests) > 10
    assert not any(outcome.report.ejected for outcome in outcomes)


@use_fake_clock
async def test_ejection_can_be_disabled():
    mesh = Replicas({"a": 1}, policy={"outlier_ejection": False})
    assert await mesh.measure_share("a", 200) > 0.2
    assert len(mesh.requests) == 200


@use_fake_clock
async def test_rarely_called_tool_follows_the_statistics_of_its_siblings():
    mesh = Replicas({"a": 1})
    await mesh.run_load(1, 50)
    outcomes = []
    for _ in range(20):
        await mesh.run_load(1, 10)
        outcomes.append(await mesh.call("write"))
    assert count_outcomes(outcomes) == {"ok": 20}

    mesh.error_rates = {}
    await mesh.run_load(1, 100)
    assert await mesh.measure_share("a", 60, "write") > 0.2


@use_fake_clock
async def test_failed_trial_is_not_repeated_if_retries_is_0():
    mesh = Replicas({"a": 1}, policy={"retries": 0})
    await mesh.run_load(1, 200)
    assert len(mesh.requests) == 200


@use_fake_clock
async def test_ejected_replica_is_used_when_the_others_are_paused():
    mesh = Replicas({"a": 1})
    await mesh.run_load(1, 50, "write")
    mesh.error_rates = {}
    mesh.override_endpoints("bc", build_http_429(20))
    assert count_outcomes(await mesh.run_load(1, 5, "write", timeout=1)) == {"ok": 5}


@use_fake_clock
async def test_ejection_ends_soon_after_a_short_fault_under_heavy_load():
    mesh = Replicas({"a": 1}, 2)
    load = asyncio.ensure_future(mesh.run_load(10, 40))
    await asyncio.sleep(0.4)
    assert (await mesh.call()).report.ejected == ("http://a",)
    mesh.error_rates = {}
    await asyncio.sleep(1)
    assert (await mesh.call()).report.ejected == ()
    await load
