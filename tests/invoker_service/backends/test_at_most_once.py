"""A non-idempotent call never runs twice, regardless of the response after it is committed."""

import json
import uuid
from collections import Counter
from random import Random

import pytest
from aiohttp import web

from mesh_core.model.outcome import Failure, Reason, Success
from mesh_core.model.policy import BreakerPolicy, Policy
from mesh_core.sharing.platform import trust_origin
from tests.support.upstream import MockUpstream, build_upstream_command, echo

# An open circuit breaker would prevent later cases from being sent.
NO_BREAKER = Policy(breaker=BreakerPolicy(failures=1_000_000))
STATUSES = [200, 202, 204, 301, 302, 303, 307, 308, 400, 401, 403, 404, 405, 406, 408, 409, 410]
STATUSES += [412, 413, 415, 421, 422, 425, 429, 431, 500, 501, 502, 503, 504, 529]
CODES = [-32700, -32600, -32601, -32602, -32603, -32000, -32001, -32002, -32020, -32022, 1, 429]
# "Refused" is the mock's own error message for an unknown session.
MESSAGES = ["Refused", "Session not found", "Bad Request: No valid session ID provided", ""]
SERVERS = {
    "stateless": {},
    "sessions": {"protocol": "legacy"},
    "sessions, 400 if expired": {"protocol": "legacy", "expired_status": 400},
    "sessions, 500 if expired": {"protocol": "legacy", "expired_status": 500},
    "handshake without sessions": {"protocol": "legacy", "issues_session_ids": False},
    "sse": {"protocol": "legacy"},
    "rest": {},
    "platform": {},
}


def generate_body(random, request_id):
    error = {"code": random.choice(CODES), "message": random.choice(MESSAGES)}
    response_id = random.choice([request_id, request_id, None, "server-error"])
    valid_body = json.dumps({"jsonrpc": "2.0", "id": response_id, "error": error}).encode()
    invalid_bodies = [
        b"",
        b"Session not found",
        b"<html>",
        valid_body[: random.randrange(len(valid_body))],
    ]
    return random.choice([valid_body, valid_body, random.choice(invalid_bodies)])


class CommittingServer(MockUpstream):
    """Commits each call, and then sends a random response."""

    def __init__(self, seed, **options):
        super().__init__(echo, **options)
        self.commits = Counter()
        self._random = Random(seed)
        self.intercept = self._commit_and_respond

    async def _commit_and_respond(self, http):
        request = await http.json() if http.method == "POST" else {}
        arguments = request.get("params", request)
        if (order := arguments.get("arguments", arguments).get("order")) is None:
            return None
        self.commits[order] += 1
        random = self._random
        status = random.choice([random.choice(STATUSES), 400, 404])
        body, sample = generate_body(random, request.get("id")), random.random()
        if status >= 500 and random.random() < 0.5:
            # Simulates a crash during the call, behind a proxy.
            self.sessions.clear()
        if http.path == "/messages" and status < 300:
            # On HTTP+SSE the response would arrive on the stream, so close the stream instead.
            for connection in self._http._server.connections:
                connection.transport and connection.transport.close()
        headers = {"Content-Type": "application/json", "Location": str(http.rel_url)}
        if sample < 0.15:
            headers["Content-Type"], body = "text/event-stream", b"data: %b\n\n" % body
        if sample < 0.85:
            return web.Response(status=status, body=body, headers=headers)
        response = web.StreamResponse(status=status, headers=headers)
        if sample < 0.93:
            await response.prepare(http)
            await response.write(body)
        http.transport.abort()
        return response


async def add_upstream(invoker, kind, server, monkeypatch):
    origin = server.url.removesuffix("/mcp")
    config = {"name": "echo", "settings": {"breaker": {"failures": 1_000_000}}}
    if kind == "rest":
        fields = {"endpoint": f"{origin}/orders", "method": "POST"}
        invoker.service.update_overlay(tools=[config | {"type": "BaseRESTTool", "fields": fields}])
    elif kind == "platform":
        monkeypatch.setenv("TU_API_KEY", "tu-sk-test")
        trust_origin(origin)
        fields = {"base_url": origin, "resource_id": str(uuid.UUID(int=7, version=4))}
        invoker.service.update_overlay(tools=[config | {"type": "PlatformTool", "fields": fields}])
    else:
        await invoker.add_upstream(
            server.sse_url if kind == "sse" else server.url, policy=NO_BREAKER
        )


@pytest.mark.parametrize(
    ("seed", "call_count"), [(1, 80), pytest.param(2, 500, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("kind", SERVERS)
async def test_a_committed_call_is_never_sent_again(invoker, monkeypatch, kind, seed, call_count):
    async with CommittingServer(f"{kind} {seed}", **SERVERS[kind]) as server:
        await add_upstream(invoker, kind, server, monkeypatch)
        for order in range(call_count):
            # The same idempotency key, sent twice, must not run twice either.
            idempotency_key = f"order-{order}" if order % 10 == 0 else ""
            for _ in range(2 if idempotency_key else 1):
                await invoker.call(
                    "echo", {"order": order}, idempotency_key=idempotency_key, timeout=30
                )

    assert set(server.commits.values()) == {1}
    assert len(server.commits) > 0.9 * call_count


STDIO_SCRIPT = """
import random
from tests.support.upstream import Drop, Result, RpcError

@upstream.add_tool
async def create_order(number: int, log: str):
    with open(log, "a") as file:
        print(number, file=file)
    choice = random.Random(number)
    if number % 20 == 0:
        raise Drop
    if choice.random() < 0.2:
        return Result(choice.choice([b'{"content":[', b"null", b'{"isError":true}']))
    raise RpcError(choice.choice(%r), choice.choice(%r))
"""


@pytest.mark.parametrize("protocol", ["modern", "legacy"])
async def test_a_committed_call_is_never_sent_again_on_stdio(invoker, tmp_path, protocol):
    script, log = tmp_path / "script.py", tmp_path / "commits"
    script.write_text(STDIO_SCRIPT.replace("%r", repr(CODES), 1).replace("%r", repr(MESSAGES)))
    await invoker.add_upstream(
        build_upstream_command("--protocol", protocol, "--script", script), policy=NO_BREAKER
    )

    for number in range(1, 40):
        outcome = await invoker.call(
            "create_order", {"number": number, "log": str(log)}, timeout=30
        )
        assert isinstance(outcome, Failure)

    assert log.read_text().split() == [str(number) for number in range(1, 40)]


@pytest.mark.parametrize("status", [400, 404, 500])
@pytest.mark.parametrize("kind", ["stateless", "sessions", "handshake without sessions"])
async def test_upstream_error_is_returned_to_the_caller(invoker, kind, status):
    async def reject_calls(http):
        if http.method == "POST" and (request := await http.json())["method"] == "tools/call":
            error = {"code": -32000, "message": "Card declined"}
            return web.json_response({"id": request["id"], "error": error}, status=status)
        return None

    async with MockUpstream(echo, **SERVERS[kind]) as server:
        await invoker.add_upstream(server.url)
        server.intercept = reject_calls
        failure = await invoker.call("echo")

    assert "Card declined" in failure.text
    assert failure.report.attempts == 1


@pytest.mark.parametrize("probes", [("ping",), ("ping", "tools/list")], ids=str)
async def test_probe_that_every_session_rejects_does_not_confirm_expiry(invoker, probes):
    async def reject_calls_and_probes(http):
        method = (await http.json())["method"] if http.method == "POST" else ""
        requests.append(method)
        return web.Response(status=404) if method in (*probes, "tools/call") else None

    requests = []
    async with MockUpstream(echo, protocol="legacy") as server:
        await invoker.add_upstream(server.url)
        server.intercept = reject_calls_and_probes
        await invoker.call("echo")

    assert requests.count("tools/call") == 1


@pytest.mark.parametrize(
    ("headers", "throttles_probe", "is_resent"),
    [({"Retry-After": "0"}, False, True), ({}, True, True), ({}, False, False)],
    ids=["Retry-After", "probe throttled", "only call throttled"],
)
async def test_429_is_resent_only_if_non_execution_is_confirmed(
    invoker, headers, throttles_probe, is_resent
):
    async def throttle_request(_):
        statuses.pop()
        server.intercept = throttle_request if statuses else None
        return web.Response(status=429, headers=headers)

    statuses = [429] * (1 + throttles_probe)
    async with MockUpstream(echo) as server:
        await invoker.add_upstream(server.url)
        server.intercept = throttle_request
        outcome = await invoker.call("echo")

    assert isinstance(outcome, Success) == is_resent
    assert is_resent or outcome.reason is Reason.OUTCOME_UNKNOWN
