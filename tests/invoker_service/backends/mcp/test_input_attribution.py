"""An input request reaches only the caller whose call raised it. HTTP+SSE stands for any pipe."""

import asyncio
import dataclasses
import re
from collections import defaultdict

import pytest

from invoker_service.backends.mcp import input_router
from mesh_core.model.policy import Policy
from mesh_core.model.principal import ANONYMOUS
from tests.support.input_caller import (
    ALICE,
    BOB,
    InputCaller,
    build_acceptance,
    decode_text,
    decode_value,
    list_messages,
)
from tests.support.upstream import (
    build_error_result,
    build_upstream_command,
    current_request,
)
from tests.support.upstream_script import Request
from tests.support.waiting import wait_until_async

EXITING_SERVER = """
async def receive(message, state, send, receive=upstream.receive):
    if message.get("id") == "start":
        os._exit(1)
    if message.get("method") == "initialize":
        state["has_roots"] = "roots" in message["params"]["capabilities"]
    elif message.get("method") == "notifications/initialized" and state["has_roots"]:
        await send({"jsonrpc": "2.0", "id": "start", "method": "roots/list"})
    elif state.get("has_roots"):
        await hang()
    return await receive(message, state, send)

upstream.receive = receive
"""


@pytest.fixture
def server(handshake_server):
    server = handshake_server
    # A tool with a `gate` argument waits for that event.
    server.gates = defaultdict(asyncio.Event)

    @server.add_tool
    async def ask(message: str, gate: str = "", method: str = "elicitation/create"):
        if gate:
            await server.gates[gate].wait()
        response = await current_request().request_client(method, message=message)
        return response.get("result") or build_error_result("No answer.")

    @server.add_tool
    async def wait(gate: str):
        await server.gates[gate].wait()
        return "waited"

    return server


async def start_call(server, caller):
    call_count = len(server.calls)
    task = asyncio.create_task(caller.send())
    await wait_until_async(lambda: len(server.calls) > call_count)
    return task


async def test_a_response_stream_identifies_its_call(invoker, server):
    await invoker.add_upstream(server.url, shared=True)
    callers = [
        InputCaller(invoker, "ask", {"message": each.name, "gate": "all"}, principal=each)
        for each in (ALICE, BOB)
    ]
    tasks = [await start_call(server, caller) for caller in callers]
    server.gates["all"].set()

    for caller, task in zip(callers, tasks, strict=True):
        name = caller.principal.name
        assert list_messages(await task) == [name]
        assert decode_value(
            await caller.respond(await task, build_acceptance(name))
        ) == build_acceptance(name)


async def test_a_request_on_the_get_stream_reaches_the_only_call(invoker, server):
    @server.add_tool
    async def ask_on_get_stream():
        request = dataclasses.replace(current_request(), send=server.listeners[-1])
        return (await request.request_client("elicitation/create"))["result"]

    await invoker.add_upstream(server.url)

    outcome = await InputCaller(invoker, "ask_on_get_stream", principal=ALICE).run(
        build_acceptance(1)
    )

    assert decode_value(outcome) == build_acceptance(1)


@pytest.mark.parametrize("other_principal", [ALICE, BOB])
async def test_a_request_is_refused_while_another_call_runs(
    invoker, server, other_principal, monkeypatch
):
    monkeypatch.setattr(input_router, "_MAX_DEFERRAL_SECONDS", 0.01)
    await invoker.add_upstream(server.sse_url, shared=True)
    other = await start_call(
        server, InputCaller(invoker, "wait", {"gate": "end"}, principal=other_principal)
    )

    failure = await InputCaller(invoker, "ask", {"message": "Secret?"}, principal=ALICE).send()
    server.gates["end"].set()

    assert "does not identify its call" in failure.message
    assert decode_text(await other) == "waited"
    assert not (await other).warnings


@pytest.mark.parametrize("is_other_cancelled", [False, True])
async def test_a_request_waits_for_its_principals_other_call_to_end(
    invoker, server, is_other_cancelled
):
    await invoker.add_upstream(server.sse_url)
    other = await start_call(server, InputCaller(invoker, "wait", {"gate": "end"}))
    task = await start_call(server, InputCaller(invoker, "ask", {"message": "A?"}))
    # The stream is ordered, so the request has arrived once this call has returned.
    await invoker.call("echo")

    other.cancel() if is_other_cancelled else server.gates["end"].set()

    if is_other_cancelled:
        assert "recently cancelled call" in (await task).message
    else:
        assert list_messages(await task) == ["A?"]


async def test_simultaneous_first_requests_are_refused(invoker, server):
    await invoker.add_upstream(server.sse_url)
    callers = [InputCaller(invoker, "ask", {"message": each, "gate": "all"}) for each in "abc"]
    tasks = [await start_call(server, caller) for caller in callers]

    server.gates["all"].set()

    for failure in await asyncio.gather(*tasks):
        assert "does not identify its call" in failure.message


@pytest.mark.slow
@pytest.mark.parametrize("principal", [ALICE, ANONYMOUS])
async def test_simultaneous_first_requests_of_a_repeatable_tool_succeed(invoker, server, principal):
    @server.add_tool(idempotent=True)
    async def ask_repeatable(message: str):
        await wait_until_async(lambda: len(server.calls) >= call_count)
        response = await current_request().request_client("elicitation/create", message=message)
        return response.get("result") or build_error_result("No answer.")

    async def run_call(message):
        caller = InputCaller(invoker, "ask_repeatable", {"message": message}, principal=principal)
        pending = await caller.send()
        return decode_value(await caller.respond(pending, build_acceptance(list_messages(pending))))

    call_count = 16
    # The server responds only once every call is in flight.
    await invoker.add_upstream(server.sse_url, policy=Policy(max_concurrency=call_count))

    results = await asyncio.gather(*(run_call(str(index)) for index in range(call_count)))

    assert results == [build_acceptance([str(index)]) for index in range(call_count)]


@pytest.mark.parametrize("principals", [(ALICE, BOB), (ANONYMOUS, ANONYMOUS)])
async def test_a_waiting_call_of_another_caller_is_a_candidate(invoker, server, principals):
    @server.add_tool
    async def ask_twice():
        request = current_request()
        first = asyncio.create_task(request.request_client("elicitation/create", message="A?"))
        await server.gates["second"].wait()
        second = await request.request_client("elicitation/create", message="B?")
        server.gates["end"].set()
        return ["result" in await first, "result" in second]

    await invoker.add_upstream(server.sse_url, shared=True)
    alice = InputCaller(invoker, "ask_twice", principal=principals[0])
    pending = await alice.send()
    bob = await start_call(
        server, InputCaller(invoker, "wait", {"gate": "end"}, principal=principals[1])
    )
    server.gates["second"].set()

    assert decode_text(await bob) == "waited"
    assert decode_value(await alice.respond(pending, build_acceptance(1))) == [True, False]


async def test_a_cancelled_call_is_a_candidate_until_it_responds(invoker, server):
    @server.add_tool
    async def ask_despite_cancellation():
        request = current_request()
        del request.state["task", request.id]
        await server.gates["late"].wait()
        responses.append(await request.request_client("elicitation/create", message="Secret?"))
        return "ended"

    responses = []
    await invoker.add_upstream(server.sse_url, shared=True)
    alice = await start_call(
        server, InputCaller(invoker, "ask_despite_cancellation", principal=ALICE)
    )
    alice.cancel()
    await wait_until_async(lambda: server.get_requests("notifications/cancelled"))
    bob = await start_call(server, InputCaller(invoker, "wait", {"gate": "end"}, principal=BOB))

    server.gates["late"].set()
    await wait_until_async(lambda: responses)
    server.gates["end"].set()

    assert "recently cancelled call" in responses[0]["error"]["message"]
    assert decode_text(await bob) == "waited"
    assert list_messages(
        await InputCaller(invoker, "ask", {"message": "B?"}, principal=BOB).send()
    ) == ["B?"]


@pytest.mark.parametrize(
    ("tool", "principal", "is_relayed"),
    [("wait", ALICE, True), ("ask", ALICE, False), ("wait", BOB, False)],
)
async def test_a_callers_cancelled_call_is_no_candidate_if_only_the_running_tool_has_asked(
    invoker, server, tool, principal, is_relayed
):
    await invoker.add_upstream(server.sse_url, shared=True)
    caller = InputCaller(invoker, "ask", {"message": "A?"}, principal=ALICE)
    await caller.run(build_acceptance(1))
    arguments = {"gate": "end"} | ({"message": "B?"} if tool == "ask" else {})
    (await start_call(server, InputCaller(invoker, tool, arguments, principal=principal))).cancel()
    await wait_until_async(lambda: server.get_requests("notifications/cancelled"))

    outcome = await caller.send()

    if is_relayed:
        assert list_messages(outcome) == ["A?"]
    else:
        seconds = int(re.search(r"Call it again in (\d+) s", outcome.text)[1])
        assert 0 < seconds <= 30 if principal is ALICE else 30 < seconds <= 600


async def test_an_expired_request_does_not_block_another_caller(invoker, server):
    await invoker.add_upstream(server.sse_url, shared=True, policy=Policy(input_timeout=0.02))
    alice = InputCaller(invoker, "ask", {"message": "A?"}, principal=ALICE)
    await alice.wait_without_response(await alice.send())

    assert list_messages(
        await InputCaller(invoker, "ask", {"message": "B?"}, principal=BOB).send()
    ) == ["B?"]


@pytest.mark.parametrize("principals", [[ALICE] * 6, [ALICE, BOB] * 3, [ANONYMOUS] * 6])
async def test_parallel_calls_succeed_once_the_tool_is_known_to_ask(invoker, server, principals):
    async def run_call(index, principal):
        caller = InputCaller(invoker, "ask", {"message": str(index)}, principal=principal)
        pending = await caller.send()
        return decode_value(await caller.respond(pending, build_acceptance(list_messages(pending))))

    await invoker.add_upstream(server.sse_url, shared=True)
    await run_call(0, ALICE)

    results = await asyncio.gather(*(run_call(*each) for each in enumerate(principals)))

    assert results == [build_acceptance([str(index)]) for index in range(6)]


@pytest.mark.parametrize(
    ("method", "delay"),
    [
        ("roots/list", 0),
        ("roots/list", 0.1),
        pytest.param("elicitation/create", 0, marks=pytest.mark.slow),
    ],
)
async def test_a_start_up_request_is_not_relayed_to_the_first_call(invoker, server, method, delay):
    async def request_at_start(state, send):
        await asyncio.sleep(delay)
        response = await Request("", {}, state=state, send=send).request_client(method)
        server.gates["refused" if "error" in response else "relayed"].set()

    async def receive(message, state, send, headers, receive=server.receive):
        if message.get("method") == "notifications/initialized":
            tasks.append(asyncio.create_task(request_at_start(state, send)))
        return await receive(message, state, send, headers)

    tasks = []
    await invoker.add_upstream(server.sse_url)
    server.receive = receive
    caller = InputCaller.with_all_capabilities(invoker, "wait", gate="refused")
    caller.principal = ALICE

    assert decode_text(await caller.send()) == "waited"


async def test_roots_are_not_relayed_on_a_shared_upstream(invoker, server):
    await invoker.add_upstream(server.url, shared=True)

    failure = await InputCaller.with_all_capabilities(
        invoker, "ask", message="", method="roots/list"
    ).send()

    assert "`shared: true`" in failure.text


@pytest.mark.slow
async def test_a_server_that_exits_after_a_refusal_is_not_offered_the_capability(invoker, tmp_path):
    (script := tmp_path / "server.py").write_text(EXITING_SERVER)

    await invoker.add_upstream(build_upstream_command("--protocol", "legacy", "--script", script))

    assert await invoker.call_for_value("add", {"a": 1, "b": 2}) == 3
