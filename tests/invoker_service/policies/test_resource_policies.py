"""Resources, prompts and completions pass through the same policies as tool calls."""

import asyncio
from itertools import pairwise

import pytest

from mesh_core.model.outcome import Failure, Fault, McpResult, Reason, Success
from mesh_core.model.policy import BreakerPolicy, Policy, RateLimit
from mesh_core.model.principal import LOCAL
from mesh_core.model.upstream import Manifest
from tests.support.records import build_caller
from tests.support.simulation import (
    HTTP_500,
    HTTP_503,
    UNREACHABLE,
    SimulatedMesh,
    count_outcomes,
    get_time,
    use_fake_clock,
)

REQUESTS = {
    "resources/read": {"uri": "file://a"},
    "prompts/get": {"name": "u_review"},
    "completion/complete": {"ref": {"type": "ref/prompt", "name": "u_review"}, "argument": {}},
}
RESPONSE = Success(McpResult(b"{}"))
NOT_FOUND = Failure(Reason.INVALID_ARGUMENTS, "Not found.", Fault.ANSWERED)

parametrize_methods = pytest.mark.parametrize("method", REQUESTS)


class ResourceMesh(SimulatedMesh):
    def __init__(self, respond=lambda request: RESPONSE, capabilities=("completions",), **options):
        self.send_times = []

        async def handle_request(request):
            self.send_times.append(get_time())
            return respond(request)

        super().__init__(handle_request, **options)
        snapshot = self.service.snapshot
        upstream = snapshot.upstreams["u"]
        manifest = Manifest(
            source=upstream.manifest.source,
            tools=upstream.manifest.tools,
            resources=[{"uri": "file://a", "name": "a"}],
            prompts=[{"name": "review"}],
            capabilities={name: {} for name in capabilities},
        )
        snapshot.set_manifest(upstream, manifest)

    async def forward(self, method, principal=LOCAL):
        return await self.service.forward(method, REQUESTS[method], principal)


@parametrize_methods
@use_fake_clock
async def test_concurrent_requests_share_the_rate_limit_with_tool_calls(method):
    mesh = ResourceMesh(policy=Policy(rate_limit=RateLimit(2)))

    calls = [mesh.forward(method) for _ in range(30)] + [mesh.call() for _ in range(5)]

    assert count_outcomes(await asyncio.gather(*calls)) == {"ok": 35}
    assert min(later - earlier for earlier, later in pairwise(mesh.send_times)) > 0.499


@parametrize_methods
@use_fake_clock
async def test_breaker_opened_by_tool_calls_rejects_the_request(method):
    policy = Policy(retries=0, recovery_timeout=0, breaker=BreakerPolicy(failures=3))
    mesh = ResourceMesh(lambda request: UNREACHABLE, policy=policy)
    await mesh.run_load(1, 3)

    outcomes = await asyncio.gather(*(mesh.forward(method) for _ in range(30)))

    assert count_outcomes(outcomes) == {"circuit_open": 30}
    assert len(mesh.send_times) == 3


@parametrize_methods
@use_fake_clock
async def test_request_is_charged_to_the_quota(method):
    mesh, caller = ResourceMesh(), build_caller("agent", quota=RateLimit(1))

    outcomes = [await mesh.forward(method, caller), await mesh.call(principal=caller)]

    assert count_outcomes(outcomes[:1]) == {"ok": 1}
    assert outcomes[1].reason is Reason.RATE_LIMITED


@use_fake_clock
async def test_read_is_retried_but_never_cached_regardless_of_tool_policy():
    responses = iter([Failure(Reason.UNAVAILABLE, "503", Fault.ENDPOINT_FAILED), *[RESPONSE] * 2])
    mesh = ResourceMesh(
        lambda request: next(responses), policy=Policy(repeatable=False, cache=True)
    )

    assert count_outcomes([await mesh.forward("resources/read") for _ in range(2)]) == {"ok": 2}
    assert len(mesh.send_times) == 3


@parametrize_methods
@use_fake_clock
async def test_failing_requests_open_their_own_breaker_but_do_not_block_tool_calls(method):
    mesh = ResourceMesh(lambda request: HTTP_503 if request.tool == method else RESPONSE)

    outcomes = [await mesh.forward(method) for _ in range(12)]

    assert outcomes[-1].reason is Reason.CIRCUIT_OPEN
    assert count_outcomes([await mesh.call("write")]) == {"ok": 1}


@pytest.mark.parametrize("failure", [HTTP_500, HTTP_503, NOT_FOUND])
@use_fake_clock
async def test_undeclared_completion_is_empty_after_a_failure_and_is_not_retried(failure):
    mesh = ResourceMesh(lambda request: failure, capabilities=())

    outcomes = [await mesh.forward("completion/complete")]
    assert len(mesh.send_times) == 1
    outcomes += [await mesh.forward("completion/complete") for _ in range(10)]

    assert outcomes == [Success(McpResult(b'{"completion":{"values":[]}}'))] * 11


@pytest.mark.parametrize(
    ("replica", "expected"), [*((each, "ok") for each in "abcde"), ("", "invalid_arguments")]
)
@use_fake_clock
async def test_resource_is_requested_once_from_each_replica(replica, expected):
    mesh = ResourceMesh(
        lambda r: RESPONSE if r.endpoint == replica else NOT_FOUND, endpoints="abcde"
    )

    assert count_outcomes([await mesh.forward("resources/read")]) == {expected: 1}
    assert len(mesh.send_times) <= 5
