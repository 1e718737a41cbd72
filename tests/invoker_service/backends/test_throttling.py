"""Each HTTP backend passes quota headers and pauses to the rate limit stage."""

import asyncio
import uuid

import pytest
from aiohttp import web

from mesh_core.model.outcome import Reason, Success
from mesh_core.sharing.platform import trust_origin
from tests.support.records import build_caller
from tests.support.upstream import MockUpstream, echo

KINDS = ["mcp", "rest", "platform"]


async def add_tool(invoker, kind, server, monkeypatch, responses):
    """Answers calls with the status and headers in `responses`, which it removes in order."""

    async def respond_to_call(http):
        request = await http.json() if http.method == "POST" else {}
        if kind == "mcp" and request.get("method") != "tools/call":
            return None
        status, headers = responses.pop(0)
        body = {"jsonrpc": "2.0", "id": request.get("id"), "result": {"content": []}}
        return web.json_response(body, status=status, headers=headers)

    server.intercept, origin = respond_to_call, server.url.removesuffix("/mcp")
    if kind == "mcp":
        await invoker.add_upstream(server.url)
        return
    config = {"type": "BaseRESTTool", "fields": {"endpoint": f"{origin}/echo", "method": "POST"}}
    if kind == "platform":
        monkeypatch.setenv("TU_API_KEY", "tu-sk-test")
        trust_origin(origin)
        fields = {"base_url": origin, "resource_id": str(uuid.UUID(int=7, version=4))}
        config = {"type": "PlatformTool", "fields": fields}
    invoker.service.update_overlay(tools=[{"name": "echo", **config}])


@pytest.mark.parametrize("kind", KINDS)
async def test_exhausted_quota_on_a_success_delays_the_next_call(invoker, monkeypatch, kind):
    responses = [(200, {"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": "20"}), (200, {})]
    async with MockUpstream(echo) as server:
        await add_tool(invoker, kind, server, monkeypatch, responses)
        assert isinstance(await invoker.call("echo"), Success)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(invoker.call("echo"), 0.05)

    assert len(responses) == 1


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("status", [403, 503])
async def test_retry_after_pauses_later_calls_and_resends_no_write(
    invoker, monkeypatch, kind, status
):
    responses = [(status, {"Retry-After": "100"}), (200, {})]
    async with MockUpstream(echo) as server:
        await add_tool(invoker, kind, server, monkeypatch, responses)
        reasons = [(await invoker.call("echo")).reason for _ in range(2)]

    assert reasons == [Reason.OUTCOME_UNKNOWN, Reason.RATE_LIMITED]
    assert len(responses) == 1


async def test_write_is_sent_after_a_throttled_handshake(invoker):
    async def throttle_once(_):
        server.intercept = None
        return web.Response(status=503, headers={"Retry-After": "0.1"})

    async with MockUpstream(echo) as server:
        await invoker.add_upstream(server.url)
        server.intercept = throttle_once
        outcome = await invoker.call("echo", principal=build_caller("new"), explain=True)

    assert isinstance(outcome, Success)
    assert outcome.report.rate_limit_wait > 0.05
