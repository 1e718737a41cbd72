"""A call is sent in the kind of session in which its tool's input requests work."""

import asyncio
import json
import sys

import pytest
from aiohttp import web

from invoker_service.backends.mcp import session_variants
from invoker_service.backends.mcp.messages import STATELESS_VERSION
from tests.support.input_caller import InputCaller, build_acceptance, decode_text, decode_value
from tests.support.processes import ROOT, Processes, find_free_port
from tests.support.upstream import build_error_result, current_request, hang
from tests.support.upstream_script import ScriptedServer

COMMAND = (sys.executable, str(ROOT / "tests/support/dual_generation_server.py"))
ACCEPTANCE = build_acceptance("yes")


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    port = find_free_port()
    with Processes(tmp_path_factory.mktemp("server")) as processes:
        processes.start(*COMMAND, port).wait_for_port(port)
        yield f"http://127.0.0.1:{port}"


@pytest.fixture
def journal(tmp_path):
    return tmp_path / "journal"


@pytest.fixture
def create_caller(invoker, journal):
    return lambda tool, **options: InputCaller(invoker, tool, {"path": str(journal)}, **options)


async def fail_for_generation():
    return build_error_result("There is no back-channel for server-initiated requests.")


def count_starts(journal):
    return len(journal.read_text().splitlines())


@pytest.mark.slow
class TestBothGenerations:
    async def test_the_other_generation_is_learned_and_only_a_repeatable_call_is_retried(
        self, invoker, origin, create_caller, journal
    ):
        await invoker.add_upstream(f"{origin}/sessions/mcp")
        caller = create_caller("elicit")

        failure = await caller.send()

        assert "Call it again" in failure.text
        assert (failure.result, count_starts(journal)) == (None, 1)
        assert decode_text(await caller.run(ACCEPTANCE)) == "accept"
        caller.tool += "_repeatable"
        assert decode_text(await caller.run(ACCEPTANCE)) == "accept"
        assert decode_text(await create_caller("require_input").run(ACCEPTANCE)) == "accept"
        assert (await invoker.call_for_value("describe_session"))["version"] == STATELESS_VERSION

    async def test_concurrent_first_calls_of_a_repeatable_tool_succeed(
        self, invoker, origin, create_caller
    ):
        await invoker.add_upstream(f"{origin}/sessions/mcp")

        outcomes = await asyncio.gather(
            *(create_caller("elicit_repeatable").run(ACCEPTANCE) for _ in range(40))
        )

        assert set(map(decode_text, outcomes)) == {"accept"}

    async def test_a_second_subprocess_leaves_plain_calls_in_the_first(
        self, invoker, create_caller
    ):
        await invoker.add_upstream(COMMAND)
        session = await invoker.call_for_value("describe_session")

        outcome = await create_caller("require_input_repeatable").run(ACCEPTANCE)

        assert decode_text(outcome) == "accept"
        assert "`protocol: stateless`" in outcome.warnings[0]
        assert not (await create_caller("elicit").run(ACCEPTANCE)).warnings
        assert decode_value(await InputCaller(invoker, "describe_session").send()) == session

    async def test_a_server_without_session_ids_stays_stateless(
        self, invoker, origin, create_caller
    ):
        await invoker.add_upstream(f"{origin}/sessionless/mcp")

        failure = await create_caller("elicit_repeatable").send()

        assert failure.next_steps == ("Set `protocol: handshake` on the upstream.",)

    @pytest.mark.parametrize("fields", [{"protocol": "stateless"}, {"stateful": True}])
    async def test_a_pinned_upstream_keeps_one_session(
        self, invoker, origin, create_caller, journal, fields
    ):
        await invoker.add_upstream(f"{origin}/sessions/mcp", **fields)

        failure = await create_caller("elicit_repeatable").send()

        assert failure.next_steps == ("Set `protocol: handshake` on the upstream.",)
        assert count_starts(journal) == 1

    async def test_a_plain_caller_is_told_that_it_needs_elicitation(self, invoker, origin, journal):
        await invoker.add_upstream(f"{origin}/sessions/mcp")

        assert "elicitation_handler" in (await invoker.call("elicit", {"path": str(journal)})).text


async def test_a_stateless_server_is_offered_the_handshake_once_per_backoff(
    invoker, stateless_server, monkeypatch
):
    async def record_version(request):
        versions.append(request.headers.get("MCP-Protocol-Version"))

    versions, now = [], 0
    monkeypatch.setattr(session_variants, "monotonic", lambda: now)
    stateless_server.add_tool(fail_for_generation)
    await invoker.add_upstream(stateless_server.url)
    stateless_server.intercept = record_version
    caller = InputCaller(invoker, "fail_for_generation")

    for seconds, expected_count in [(0, 1), (4, 1), (5, 2), (14, 2), (15, 3)]:
        now = seconds
        for _ in range(2):
            await caller.send()
        assert versions.count(None) == expected_count


@pytest.fixture
def fallback_server(handshake_server):
    async def receive(message, state, send, headers, receive=handshake_server.receive):
        if message.get("method") == "initialize":
            state["can_elicit"] = "elicitation" in message["params"]["capabilities"]
        return await receive(message, state, send, headers)

    async def ask(has_fallback: bool = True):
        if not current_request().state["can_elicit"]:
            return "fallback" if has_fallback else build_error_result("Unsupported.")
        response = await current_request().request_client("elicitation/create", message="?")
        return "answered" if "result" in response else build_error_result("No answer.")

    handshake_server.receive = receive
    handshake_server.add_tool(ask)
    handshake_server.add_tool(ask, name="ask_repeatable", idempotent=True)
    return handshake_server


async def test_a_plain_caller_gets_the_fallback_of_a_tool(invoker, fallback_server):
    await invoker.add_upstream(fallback_server.url)
    assert await invoker.call_for_value("count") == 1

    assert "`input_requests`" in (await invoker.call("ask")).text
    assert len(fallback_server.calls) == 2
    assert await invoker.call_for_value("ask") == "fallback"
    assert await invoker.call_for_value("ask_repeatable") == "fallback"

    assert "Unsupported." in (await invoker.call("ask", {"has_fallback": False})).text
    assert await invoker.call_for_value("ask") == "fallback"
    assert decode_text(await InputCaller(invoker, "ask").run(ACCEPTANCE)) == "answered"
    assert await invoker.call_for_value("count") == 2


async def test_a_tool_without_a_fallback_is_tried_once(invoker, fallback_server):
    await invoker.add_upstream(fallback_server.url)

    failures = [await invoker.call("ask", {"has_fallback": False}) for _ in range(4)]

    assert all("elicitation_handler" in failure.text for failure in failures)
    assert ["Unsupported." in failure.text for failure in failures] == [False, True, False, False]


async def test_a_session_that_a_replica_does_not_know_is_not_used_again(invoker, handshake_server):
    async def respond(request):
        message = json.loads(await request.read() or "{}")
        if "Mcp-Method" in request.headers:
            result = await stateless_server.receive(message, {}, None)
            return web.Response(body=result, content_type="application/json")
        return web.Response(status=404) if message.get("method") == "tools/call" else None

    stateless_server = ScriptedServer(fail_for_generation)
    stateless_server.handlers["subscriptions/listen"] = lambda _: hang()
    handshake_server.intercept = respond
    await invoker.add_upstream(handshake_server.url)
    caller = InputCaller(invoker, "fail_for_generation")

    assert "Call it again" in (await caller.send()).text
    assert (await caller.send()).details["status_code"] == 404
    assert "Set `protocol: handshake`" in (await caller.send()).text
