"""Input requests of handshake-based upstreams, whose request stays open during the wait."""

import asyncio
import gc

import pytest
from aiohttp import web

from invoker_service.backends.mcp.input_channel import InputChannel
from mesh_core.model.outcome import Reason
from mesh_core.model.policy import Policy
from tests.support.input_caller import (
    InputCaller,
    build_acceptance,
    decode_text,
    decode_value,
    list_messages,
)
from tests.support.invoker_client import InvokerHarness
from tests.support.upstream import Drop, build_error_result, current_request, hang
from tests.support.waiting import wait_until_async

both_transports = pytest.mark.parametrize(
    "upstream", ["handshake-events", "http-sse"], indirect=True
)


async def elicit(message="Continue?"):
    return await current_request().request_client("elicitation/create", message=message)


async def ask():
    response = await elicit()
    return response.get("result") or build_error_result(response["error"]["message"])


def get_declared_names(server):
    return server.get_requests("initialize")[-1].params["capabilities"].keys() - {"extensions"}


@both_transports
async def test_the_response_reaches_the_open_request(invoker, upstream):
    upstream.add_tool(ask)
    await invoker.add_upstream(upstream.url)

    outcome = await InputCaller(invoker, "ask").run(build_acceptance("é"))

    assert decode_value(outcome) == build_acceptance("é")
    assert len(upstream.calls) == 1


@both_transports
async def test_a_caller_without_the_capability_gets_the_next_steps(invoker, upstream):
    upstream.add_tool(ask)
    await invoker.add_upstream(upstream.url)

    for failure in (
        await invoker.call("ask"),
        await InputCaller(invoker, "ask", {}, {"sampling": {}}).send(),
    ):
        assert failure.details["data"] == {"requiredCapabilities": {"elicitation": {}}}
        assert all(word in failure.text for word in ("elicitation_handler", "`input_requests`"))


async def test_a_fallback_result_has_a_warning_and_is_not_cached(invoker, handshake_server):
    @handshake_server.add_tool
    async def ask_or_default():
        return "answered" if "result" in await elicit() else "default"

    await invoker.add_upstream(handshake_server.url, policy=Policy(cache=True))

    outcome = await invoker.call("ask_or_default")
    assert decode_text(outcome) == "default"
    assert "requested elicitation" in outcome.warnings[0]
    assert decode_text(await InputCaller(invoker, "ask_or_default").run({})) == "answered"


async def test_an_error_response_is_passed_to_the_upstream(invoker, handshake_server):
    handshake_server.add_tool(ask)
    await invoker.add_upstream(handshake_server.url)

    failure = await InputCaller(invoker, "ask").run(
        {"error": {"code": -1, "message": "No window."}}
    )

    assert "No window." in failure.message


@both_transports
async def test_a_request_during_a_round_is_queued_for_the_next(invoker, upstream):
    first_round_event = asyncio.Event()

    @upstream.add_tool
    async def ask_concurrently():
        first = asyncio.create_task(elicit("A?"))
        await first_round_event.wait()
        responses = await asyncio.gather(first, elicit("B?"))
        return [response["result"]["content"]["value"] for response in responses]

    await invoker.add_upstream(upstream.url)
    caller = InputCaller(invoker, "ask_concurrently")
    first_round = await caller.send()
    first_round_event.set()

    second_round = await caller.respond(first_round, build_acceptance("a"))

    assert list_messages(first_round) + list_messages(second_round) == ["A?", "B?"]
    assert decode_value(await caller.respond(second_round, build_acceptance("b"))) == ["a", "b"]


@both_transports
@pytest.mark.parametrize("cancels_request", [False, True])
async def test_the_wait_ends_when_the_upstream_stops_waiting(invoker, upstream, cancels_request):
    timeout_event = asyncio.Event()

    @upstream.add_tool
    async def ask_briefly():
        request = current_request()
        request.state["first"] = asyncio.get_running_loop().create_future()
        await request.send({"id": "first", "method": "elicitation/create", "params": {}})
        await timeout_event.wait()
        if cancels_request:
            await request.notify("cancelled", requestId="first")
            await elicit("Still there?")
        return "ended"

    await invoker.add_upstream(upstream.url)
    caller = InputCaller(invoker, "ask_briefly")
    pending = await caller.send()
    timeout_event.set()

    outcome = await caller.wait_without_response(pending)

    if cancels_request:
        assert list_messages(outcome) == ["Still there?"]
    else:
        assert decode_text(outcome) == "ended"


@pytest.mark.parametrize(
    "upstream",
    ["handshake-events", pytest.param("http-sse", marks=pytest.mark.slow)],
    indirect=True,
)
async def test_an_expired_request_is_rejected_and_its_call_is_cancelled(invoker, upstream):
    @upstream.add_tool
    async def ask_and_hang():
        tasks.append(task := asyncio.create_task(elicit()))
        await asyncio.shield(task)
        await hang()

    tasks = []
    await invoker.add_upstream(upstream.url, policy=Policy(input_timeout=0.02))
    caller = InputCaller(invoker, "ask_and_hang")

    failure = await caller.wait_without_response(await caller.send())

    assert "`input_timeout`" in failure.message
    assert "error" in await tasks[0]
    await wait_until_async(lambda: upstream.cancelled and not upstream.running)


@pytest.mark.slow
@both_transports
async def test_the_wait_counts_against_no_timeout(invoker, upstream):
    upstream.add_tool(ask)
    policy = Policy(timeout=1, attempt_timeout=1, max_concurrency=1)
    await invoker.add_upstream(upstream.url, idle_timeout=0.1, handshake_timeout=1, policy=policy)
    caller = InputCaller(invoker, "ask")
    pending = await caller.send()

    await asyncio.sleep(1.5)

    assert await invoker.call_for_value("add", {"a": 1, "b": 2}) == 3
    assert decode_value(await caller.respond(pending, build_acceptance(1))) == build_acceptance(1)


@both_transports
@pytest.mark.parametrize("is_repeatable", [False, True])
async def test_only_a_repeatable_call_restarts_after_a_disconnect(invoker, upstream, is_repeatable):
    crash_event = asyncio.Event()

    @upstream.add_tool(idempotent=is_repeatable)
    async def ask_and_crash():
        if crash_event.is_set():
            return await elicit("Again?")
        await current_request().send({"id": 1, "method": "elicitation/create", "params": {}})
        await crash_event.wait()
        raise Drop

    await invoker.add_upstream(upstream.url)
    caller = InputCaller(invoker, "ask_and_crash")
    pending = await caller.send()
    crash_event.set()

    outcome = await caller.wait_without_response(pending)

    if is_repeatable:
        assert list_messages(outcome) == ["Again?"]
        assert decode_value(await caller.respond(outcome, {"action": "decline"}))["result"] == {
            "action": "decline"
        }
    else:
        assert outcome.reason is Reason.OUTCOME_UNKNOWN
        assert len(upstream.calls) == 1


@both_transports
async def test_a_waiting_call_survives_a_config_change(invoker, upstream):
    upstream.add_tool(ask)
    await invoker.add_upstream(upstream.url)
    caller = InputCaller(invoker, "ask")
    pending = await caller.send()

    await invoker.add_upstream(upstream.url, headers={"X-Version": "2"})

    assert decode_value(await caller.respond(pending, build_acceptance(1))) == build_acceptance(1)


async def test_protocol_handshake_skips_the_stateless_version(invoker, handshake_server):
    await invoker.add_upstream(handshake_server.url, protocol="handshake")

    assert handshake_server.requests[0].method == "initialize"
    assert not handshake_server.get_requests("server/discover")


async def test_a_response_is_sent_again_after_a_failure(invoker, handshake_server):
    async def reject_once(request):
        handshake_server.intercept = None
        return web.Response(status=503)

    handshake_server.add_tool(ask)
    await invoker.add_upstream(handshake_server.url)
    caller = InputCaller(invoker, "ask")
    pending = await caller.send()
    handshake_server.intercept = reject_once

    assert decode_value(await caller.respond(pending, build_acceptance(1))) == build_acceptance(1)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, {"elicitation", "sampling", "roots"}),
        ({"shared": True}, {"elicitation", "sampling"}),
        ({"input_requests": ("sampling",)}, {"sampling"}),
        ({"input_requests": False}, set()),
    ],
)
async def test_the_handshake_declares_the_configured_capabilities(
    invoker, handshake_server, fields, expected
):
    await invoker.add_upstream(handshake_server.url, **fields)

    assert get_declared_names(handshake_server) == expected


async def test_the_handshake_declares_only_what_the_invoker_serves(handshake_server):
    invoker = InvokerHarness(input_capabilities={"elicitation": {}})
    await invoker.add_upstream(handshake_server.url)
    await invoker.service.close()

    assert get_declared_names(handshake_server) == {"elicitation"}


async def test_a_request_that_the_config_excludes_is_refused(invoker, handshake_server):
    handshake_server.add_tool(ask)
    await invoker.add_upstream(handshake_server.url, input_requests=("sampling",))

    failure = await InputCaller(invoker, "ask").send()

    assert failure.next_steps == ("Add `elicitation` to the upstream's `input_requests`.",)


async def test_an_expired_request_is_freed_without_garbage_collection(invoker, handshake_server):
    def count_channels():
        return sum(type(each) is InputChannel for each in gc.get_objects())

    handshake_server.add_tool(ask)
    await invoker.add_upstream(handshake_server.url, policy=Policy(input_timeout=0.05))
    caller = InputCaller(invoker, "ask")
    gc.disable()
    try:
        initial_count = count_channels()
        failure = await caller.wait_without_response(await caller.send())

        assert failure.reason is Reason.DEADLINE_EXCEEDED
        await wait_until_async(lambda: count_channels() == initial_count)
    finally:
        gc.enable()
