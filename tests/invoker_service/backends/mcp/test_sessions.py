"""Handshakes, session expiry, and the assignment of sessions to callers."""

import asyncio
import itertools
import json
import re

import pytest
from aiohttp import web

from mesh_core.model.outcome import Failure, Reason
from mesh_core.model.policy import Policy
from mesh_core.model.principal import ANONYMOUS
from tests.support.invoker_client import NO_RETRIES
from tests.support.records import build_caller
from tests.support.upstream import STANDARD_TOOLS, MockUpstream, RpcError, Status, hang
from tests.support.waiting import wait_until_async

ALICE, BOB = build_caller("alice"), build_caller("bob")


async def test_a_call_after_a_restart_succeeds_and_runs_once(invoker, upstream):
    await invoker.add_upstream(upstream.url, policy=Policy(retries=0, recovery_timeout=0))
    await invoker.call_for_value("count", principal=ALICE)

    await upstream.stop()
    await wait_until_async(lambda: not upstream.listeners)
    # Lets the client side of the aborted connections close too.
    await asyncio.sleep(0.01)
    failure = await invoker.call("count", principal=ALICE)
    await upstream.start()

    assert failure.reason is Reason.UNAVAILABLE
    assert "Upstream 'up' cannot be reached" in failure.message
    await invoker.call_for_value("count", principal=ALICE)
    assert len(upstream.calls) == 2


@pytest.mark.parametrize("status", [404, 400, 401, 403, 409, 410, 200])
async def test_an_expired_session_is_replaced_once_for_all_its_calls(
    invoker, handshake_server, status
):
    handshake_server.expired_status = status
    await invoker.add_upstream(handshake_server.url, policy=NO_RETRIES)
    handshake_server.sessions.clear()

    counts = await asyncio.gather(*(invoker.call_for_value("count") for _ in range(10)))

    assert sorted(counts) == list(range(1, 11))
    assert handshake_server.handshakes == 2


@pytest.mark.parametrize("status", [500, 502, 503])
@pytest.mark.parametrize("repeatable", [False, True])
async def test_session_that_receives_only_server_errors_is_replaced(
    invoker, handshake_server, status, repeatable
):
    handshake_server.expired_status = status
    await invoker.add_upstream(handshake_server.url, policy=Policy(repeatable=repeatable))
    handshake_server.sessions.clear()

    outcome = await invoker.call("count")

    assert getattr(outcome, "reason", None) == (None if repeatable else Reason.OUTCOME_UNKNOWN)
    assert await invoker.call_for_value("count") == 1 + repeatable
    assert handshake_server.handshakes == 2


async def test_second_restart_during_probes_does_not_fail_the_call(invoker, handshake_server):
    async def drop_first_new_session(http):
        if http.method == "POST" and handshake_server.get_requests("notifications/initialized")[1:]:
            handshake_server.intercept = None
            handshake_server.sessions.clear()

    await invoker.add_upstream(handshake_server.url, policy=NO_RETRIES)
    await wait_until_async(lambda: handshake_server.listeners)
    handshake_server.sessions.clear()
    handshake_server.intercept = drop_first_new_session

    assert await invoker.call_for_value("count") == 1
    assert handshake_server.handshakes == 3


async def test_outage_behind_a_proxy_does_not_discard_the_session(invoker, handshake_server):
    async def respond_bad_gateway(_):
        return web.Response(status=502)

    await invoker.add_upstream(handshake_server.url)
    await invoker.call_for_value("count")
    handshake_server.intercept = respond_bad_gateway
    assert (await invoker.call("count")).reason is Reason.OUTCOME_UNKNOWN
    handshake_server.intercept = None

    assert await invoker.call_for_value("count") == 2


@pytest.mark.parametrize(
    ("status", "response"),
    [(200, {"result": {}}), (200, {"error": {"code": -32601}}), (400, {"error": {"code": -32600}})],
    ids=["accepted", "unknown", "rejected"],
)
async def test_expiry_is_detected_if_ping_response_is_identical_for_all_sessions(
    invoker, handshake_server, status, response
):
    async def respond_to_ping(http):
        if http.method == "POST" and (request := await http.json())["method"] == "ping":
            return web.json_response({"id": request["id"], **response}, status=status)
        return None

    await invoker.add_upstream(handshake_server.url, policy=NO_RETRIES)
    await invoker.call_for_value("count", principal=ALICE)
    handshake_server.intercept = respond_to_ping
    handshake_server.sessions.clear()

    assert await invoker.call_for_value("count", principal=ALICE) == 1


async def test_expiry_is_detected_if_each_rejection_has_a_unique_message(invoker, handshake_server):
    async def reject_unknown_session(http):
        if http.headers.get("Mcp-Session-Id") in (None, *handshake_server.sessions):
            return None
        error = {"code": -32001, "message": f"Session not found (request {next(request_ids)})"}
        return web.json_response({"id": None, "error": error}, status=404)

    request_ids = itertools.count()
    await invoker.add_upstream(handshake_server.url, policy=NO_RETRIES)
    await invoker.call_for_value("count", principal=ALICE)
    handshake_server.intercept = reject_unknown_session
    handshake_server.sessions.clear()

    assert await invoker.call_for_value("count", principal=ALICE) == 1


@pytest.mark.parametrize("status", [200, 404])
@pytest.mark.parametrize("message", ["Declined", "Order {} was declined"])
async def test_probes_are_rate_limited_for_a_failing_tool(
    invoker, handshake_server, status, message
):
    @handshake_server.add_tool
    async def place_order(number: int):
        error = {"code": -32603, "message": message.format(number)}
        raise Status(status, body=json.dumps({"id": None, "error": error}).encode())

    await invoker.add_upstream(handshake_server.url)
    handshake_server.requests.clear()

    for number in range(30):
        await invoker.call("place_order", {"number": number})

    assert (
        1
        <= len(handshake_server.get_requests("ping") + handshake_server.get_requests("tools/list"))
        < 15
    )


async def test_bad_request_does_not_discard_the_session(invoker, handshake_server):
    @handshake_server.add_tool
    async def reject_params():
        raise Status(400, body=b'{"id":null,"error":{"code":-32602,"message":"Bad gene"}}')

    await invoker.add_upstream(handshake_server.url)
    await invoker.call_for_value("count")

    assert "Bad gene" in (await invoker.call("reject_params")).message
    assert await invoker.call_for_value("count") == 2


@pytest.mark.parametrize(
    ("old_protocol", "new_protocol"), [("legacy", "modern"), ("modern", "legacy")]
)
async def test_upstream_may_change_protocol_version(invoker, old_protocol, new_protocol):
    async with MockUpstream(*STANDARD_TOOLS, protocol=old_protocol) as upstream:
        await invoker.add_upstream(upstream.url, policy=NO_RETRIES)
        upstream.protocol = new_protocol

        assert await invoker.call_for_value("count") == 1


async def test_each_api_key_has_a_session_and_anonymous_callers_share_one_with_discovery(
    invoker, handshake_server
):
    await invoker.add_upstream(handshake_server.url)

    callers = [ALICE, ALICE, BOB, ANONYMOUS, ALICE, ANONYMOUS]
    assert [
        await invoker.call_for_value("count", principal=principal) for principal in callers
    ] == [1, 2, 1, 1, 3, 2]
    assert handshake_server.handshakes == 3


async def test_a_shared_upstream_has_one_session(invoker, handshake_server):
    await invoker.add_upstream(handshake_server.url, shared=True)

    assert [
        await invoker.call_for_value("count", principal=principal) for principal in (ALICE, BOB)
    ] == [1, 2]
    assert handshake_server.handshakes == 1


@pytest.mark.parametrize("upstream", ["stateless-events", "handshake-events"], indirect=True)
async def test_cancelling_the_call_that_started_a_handshake_does_not_fail_others(invoker, upstream):
    @upstream.add_tool
    async def fail_periodically(n: int):
        if n % 40 == 0:
            raise Status(500)

    await invoker.add_upstream(upstream.url, policy=NO_RETRIES)
    upstream.handshake_delay, request_count = 0.2, len(upstream.requests)
    first_call = asyncio.create_task(invoker.call("count", principal=ALICE))
    await wait_until_async(lambda: len(upstream.requests) > request_count)

    calls = asyncio.gather(
        *(invoker.call("fail_periodically", {"n": n}, principal=ALICE) for n in range(200))
    )
    first_call.cancel()

    failed_indexes = [n for n, outcome in enumerate(await calls) if isinstance(outcome, Failure)]
    assert failed_indexes == [0, 40, 80, 120, 160]
    assert upstream.handshakes == 2


async def test_idle_session_is_closed_but_not_during_a_call(invoker, handshake_server):
    await invoker.add_upstream(handshake_server.url, idle_timeout=0.1)

    assert await invoker.call_for_value("sleep", {"seconds": 0.4}, principal=ALICE) == "slept"

    (delete_request,) = await wait_until_async(lambda: handshake_server.get_requests("DELETE"))
    assert (
        delete_request.headers["Mcp-Session-Id"]
        == handshake_server.calls[0].headers["Mcp-Session-Id"]
    )
    assert await invoker.call_for_value("count", principal=ALICE) == 1


async def test_close_terminates_every_session(invoker, handshake_server):
    await invoker.add_upstream(handshake_server.url)
    await invoker.call_for_value("count", principal=ALICE)

    await invoker.service.close()

    assert not handshake_server.sessions


@pytest.mark.parametrize("error", [Status(503), Status(500), RpcError(-32603)])
async def test_a_failed_handshake_is_retried_for_any_tool(invoker, handshake_server, error):
    await invoker.add_upstream(handshake_server.url)

    async def fail_once(_):
        del handshake_server.handlers["initialize"]
        raise error

    handshake_server.handlers["initialize"] = fail_once

    assert await invoker.call_for_value("count", principal=ALICE) == 1
    assert not handshake_server.handlers


async def test_rejected_credential_is_reported_without_retry(invoker, stateless_server):
    await invoker.add_upstream(stateless_server.url)
    request_count = len(stateless_server.requests)

    async def reject_credential(_):
        raise Status(401)

    stateless_server.handlers["server/discover"] = reject_credential
    failure = await invoker.call("count", principal=ALICE)

    assert failure.to_dict()["error_details"]["type"] == "ToolAuthError"
    assert len(stateless_server.requests) == request_count + 1


@pytest.mark.parametrize("rejection", [401, 403, 302, 405, 500, 502, "disconnect", "no response"])
async def test_handshake_falls_back_to_initialize_if_discovery_is_rejected(
    invoker, handshake_server, rejection
):
    async def reject_discovery(http):
        if http.headers.get("Mcp-Method") != "server/discover":
            return None
        if rejection == "no response":
            await hang()
        if rejection == "disconnect":
            http.transport.close()
        return web.Response(status=rejection if isinstance(rejection, int) else 200)

    handshake_server.intercept = reject_discovery
    await invoker.add_upstream(handshake_server.url, handshake_timeout=3)

    assert await invoker.call_for_value("count") == 1


async def test_full_handshake_timeout_applies_to_a_slow_stateless_server(invoker, stateless_server):
    async def delay_first_request(_):
        stateless_server.intercept = None
        await hang()

    stateless_server.intercept = delay_first_request
    await invoker.add_upstream(stateless_server.url, handshake_timeout=3)

    assert await invoker.call_for_value("count") == 1


@pytest.mark.parametrize("upstream", ["handshake-json", "stateless-json"], indirect=True)
async def test_cookies_are_stored_per_session(invoker, upstream):
    """Simulates a load balancer, which routes a request without its cookie to a new node."""
    nodes = itertools.count()

    async def assign_node(http):
        is_new = "node" not in http.cookies
        cookie = f"node={next(nodes)}/a+b==; Path=/; HttpOnly"
        upstream.response_headers = {"Set-Cookie": cookie} if is_new else {}
        return web.Response(status=404) if is_new and "Mcp-Session-Id" in http.headers else None

    upstream.intercept = assign_node
    await invoker.add_upstream(upstream.url, headers={"Cookie": "plan=pro"})
    for principal in (ALICE, BOB, ALICE):
        await invoker.call_for_value("count", principal=principal)

    first_cookie, second_cookie, third_cookie = (call.headers["Cookie"] for call in upstream.calls)
    assert first_cookie == third_cookie != second_cookie
    assert re.fullmatch(r"node=\d+/a\+b==; plan=pro", first_cookie)


async def test_a_header_mismatch_is_retried_with_the_current_schema(invoker, stateless_server):
    async def require_region_header(http):
        if http.headers["Mcp-Method"] == "tools/call" and "Mcp-Param-Region" not in http.headers:
            return web.json_response({"id": None, "error": {"code": -32020}}, status=400)
        return None

    await invoker.add_upstream(stateless_server.url)
    region = {"type": "string", "x-mcp-header": "Region"}
    stateless_server.definitions["echo"]["inputSchema"]["properties"] = {"region": region}
    stateless_server.intercept = require_region_header

    for _ in range(2):
        assert await invoker.call_for_value("echo", {"region": "eu"}) == {"region": "eu"}
    assert (len(stateless_server.calls), len(stateless_server.get_requests("tools/list"))) == (2, 2)


async def test_handshake_times_out(invoker, upstream):
    upstream.handshake_delay = 60

    error = await invoker.discover(upstream.url, handshake_timeout=0.1, policy=Policy(retries=0))

    assert "did not finish its handshake within 0.1 s" in error


async def test_trailing_slash_redirect_is_followed(invoker, handshake_server):
    await invoker.add_upstream(f"{handshake_server.url}/")

    assert [await invoker.call_for_value("count") for _ in range(2)] == [1, 2]


async def test_non_mcp_url_error_suggests_the_path(invoker, stateless_server):
    error = await invoker.discover(stateless_server.url.replace("/mcp", "/api"))

    assert "HTTP 404" in error
    assert "most end in /mcp" in error


async def test_unsupported_protocol_version_is_reported(invoker, handshake_server):
    async def initialize_session(_):
        return {"protocolVersion": "2099-01-01"}

    handshake_server.handlers["initialize"] = initialize_session

    assert "2099-01-01" in await invoker.discover(handshake_server.url)
