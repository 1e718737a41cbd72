"""Input requests reach a client in the form that its protocol version defines."""

import asyncio
import hmac
import json
import subprocess
import sys
import time

import fastmcp
import pytest
from fastmcp.client.transports import StdioTransport

from invoker_service.rpc.servicer import add_invoker
from mesh_core.model.input_requests import CallerInput
from mesh_core.model.outcome import Failure, Fault, Reason
from mesh_core.model.principal import ANONYMOUS, Role
from mesh_core.rpc.invoker_client import InvokerClient
from mesh_core.rpc.server import RpcServer
from tests.support.asking_mesh import (
    ACCEPT,
    QUESTION,
    ROOTS,
    ROOTS_REQUEST,
    AskingMesh,
    CapableClient,
    open_capable_client,
)
from tests.support.bridge_client import Stream
from tests.support.npm_packages import NODE_DIRECTORY, build_node_command
from tests.support.processes import ROOT, find_free_port
from tests.support.simulation import OK, hang_forever
from tests.support.waiting import wait_until_async

REQUESTS = {
    "tools/call": {"name": "u_write"},
    "prompts/get": {"name": "u_ask"},
    "resources/read": {"uri": "ask://question"},
}
STDIO_ARGUMENTS = ["-m", "tests.support.asking_mesh"]
ALL_CAPABILITIES = {
    "elicitation": {"form": {}, "url": {}},
    "sampling": {"context": {}, "tools": {}},
    "roots": {},
}
parametrize_path = pytest.mark.parametrize(
    "fast_path", [True, pytest.param(False, marks=pytest.mark.slow)]
)


@pytest.fixture
async def asking(mesh):
    asking_mesh = AskingMesh()
    mesh.push_async_callback(asking_mesh.service.close)
    return asking_mesh


@pytest.fixture
async def bridge(mesh, asking):
    return await mesh.start_bridge(asking.service)


async def start_grpc_bridge(mesh, asking):
    server = RpcServer("127.0.0.1", find_free_port(), None)
    add_invoker(server, asking.service, mesh.authenticator)
    await server.start()
    mesh.push_async_callback(server.stop, 0)
    client = InvokerClient(f"127.0.0.1:{server.port}", mesh.create_key("service", Role.SERVICE))
    mesh.push_async_callback(client.close)
    return await mesh.start_bridge(client)


def read_responses(result):
    """Returns each round's responses, from the result of any of `REQUESTS`."""
    [item] = result.get("content") or result.get("contents") or result["messages"]
    return json.loads(item.get("content", item)["text"])


async def read_result(stream):
    """Requires the next message to be the response."""
    return (await stream.read_message())["result"]


def fail_with(failure):
    async def return_failure(_):
        return failure

    return return_failure


@pytest.mark.slow
@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize("mode", ["auto", "legacy"])
@pytest.mark.parametrize("transport", ["http", "stdio"])
async def test_fastmcp_client_responds(mesh, asking, transport, mode, fast_path):
    if transport == "http":
        target = (await mesh.start_bridge(asking.service, fast_path=fast_path)).url
    else:
        arguments = [*STDIO_ARGUMENTS, str(fast_path)]
        target = StdioTransport(sys.executable, arguments, cwd=str(ROOT), keep_alive=False)

    async def enter_name(*_):
        return ACCEPT["content"]

    options = {"mode": mode, "elicitation_handler": enter_name, "roots": ["file:///data"]}
    async with fastmcp.Client(target, **options) as client:
        rounds = [{"a": QUESTION, "b:c": ROOTS_REQUEST}, {"a": QUESTION}]
        result = await client.call_tool("u_write", {"rounds": rounds})
        prompt = await client.get_prompt("u_ask")
        [contents] = await client.read_resource("ask://question")

    assert json.loads(result.content[0].text) == [{"a": ACCEPT, "b:c": ROOTS}, {"a": ACCEPT}]
    for text in (prompt.messages[0].content.text, contents.text):
        assert json.loads(text) == [{"q": ACCEPT}]


def start_stdio_session(processes):
    """Returns the server's process, and a function that sends a message and reads the next one."""
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    env = {"PYTHONPATH": str(ROOT)}
    process = processes.start(sys.executable, *STDIO_ARGUMENTS, True, env=env, **streams)
    client = CapableClient(None, "", "legacy", {"elicitation": {}})

    def send_message(method, params, request_id=None):
        message, _ = client.build_request(method, params, request_id)
        process.stdin.write(json.dumps(message).encode() + b"\n")
        process.stdin.flush()
        return json.loads(process.stdout.readline())

    info = {"name": "raw", "version": "1"}
    send_message("initialize", {"protocolVersion": "2025-11-25", "clientInfo": info})
    return process, send_message


@pytest.mark.slow
def test_a_keyed_call_that_waits_for_input_does_not_outlive_stdin(processes):
    process, send_message = start_stdio_session(processes)
    params = {"name": "u_write", "_meta": {"toolmesh/idempotencyKey": "k"}}
    assert send_message("tools/call", params)["method"] == "elicitation/create"

    process.stdin.close()

    assert process.wait(30) == 0


@pytest.mark.slow
def test_cancelling_a_request_on_stdio_cancels_its_input_request(processes):
    _, send_message = start_stdio_session(processes)

    for method, params in REQUESTS.items():
        request = send_message(method, params, request_id=method)
        notification = send_message("notifications/cancelled", {"requestId": method})

        assert notification["method"] == "notifications/cancelled"
        assert notification["params"]["requestId"] == request["id"]


@pytest.mark.slow
async def test_typescript_client_responds_to_a_stateless_upstreams_requests(bridge):
    node, _ = build_node_command("sdk", "package.json")
    url_params = {"mode": "url", "message": "Sign in", "url": "https://example.com/"}
    rounds = [{"a": QUESTION, "b": ROOTS_REQUEST}, {"c": QUESTION | {"params": url_params}}]
    calls = json.dumps([["u_write", {"rounds": rounds}]])
    command = [node, NODE_DIRECTORY / "interact.js", bridge.url, calls, "file:///data"]

    output = await asyncio.to_thread(subprocess.check_output, command, timeout=60)

    [text] = json.loads(output)["texts"]
    assert json.loads(text) == [{"a": ACCEPT, "b": ROOTS}, {"c": {"action": "accept"}}]


async def test_listings_do_not_require_experimental_tasks(bridge, protocol):
    client = await bridge.open_client(protocol)
    compact_client = await bridge.open_client(protocol, path="/compact")

    info = await compact_client.call("get_tool_info", {"tool_names": "u_write"})

    assert "execution" not in (await client.list_tools())["u_write"]
    assert info.value["name"] == "u_write"
    assert b"taskSupport" not in info.body


class TestStatelessClient:
    @parametrize_path
    async def test_any_bridge_continues_a_request(self, mesh, asking, fast_path):
        bridges = [await mesh.start_bridge(asking.service, fast_path=fast_path) for _ in range(2)]
        first, second = [await open_capable_client(bridge, "modern") for bridge in bridges]

        for method, params in REQUESTS.items():
            pending = (await first.request(method, **params)).result
            assert pending.keys() == {"resultType", "inputRequests", "requestState", "_meta"}
            assert pending["resultType"] == "input_required"
            assert pending["inputRequests"] == {"q": QUESTION}

            retry = {"requestState": pending["requestState"], "inputResponses": {"q": ACCEPT}}
            result = (await second.request(method, **params, **retry)).result
            assert result["resultType"] == "complete"
            assert read_responses(result) == [{"q": ACCEPT}]

            replay = await first.request(method, **params, **retry)
            assert (replay.status, replay.error["code"]) == (200, -32602)

    async def test_compact_mode(self, bridge):
        client = await open_capable_client(bridge, "modern", path="/compact")
        request = "execute_tool", {"tool_name": "u_write"}

        state = (await client.call(*request)).result["requestState"]
        retry = {"requestState": state, "inputResponses": {"q": ACCEPT}}

        assert (await client.call(*request, **retry)).value == [{"q": ACCEPT}]
        assert (await client.call(*request, **retry)).error["code"] == -32602

    async def test_missing_or_invalid_responses_keep_the_call_waiting(self, bridge):
        client = await open_capable_client(bridge, "modern")
        state = (await client.call("u_write")).result["requestState"]

        for responses in ({"q": 7}, {"q": {"action": "maybe"}}, []):
            response = await client.call("u_write", requestState=state, inputResponses=responses)
            assert response.error["code"] == -32602
        pending = (await client.call("u_write", requestState=state)).result
        retry = {"requestState": pending["requestState"], "inputResponses": {"q": ACCEPT}}

        assert pending["inputRequests"] == {"q": QUESTION}
        assert (await client.call("u_write", **retry)).value == [{"q": ACCEPT}]

    async def test_an_undelivered_continuation_has_an_unknown_outcome(self, bridge):
        client = await open_capable_client(bridge, "modern")
        state = (await client.call("u_write")).result["requestState"]
        retry = {"requestState": state, "inputResponses": {"q": ACCEPT}}

        bridge.bridge.calls.is_accepting = False
        error = (await client.call("u_write", **retry)).result["_meta"]["toolmesh/error"]
        bridge.bridge.calls.is_accepting = True

        assert (error["details"]["reason"], error["retriable"]) == ("outcome_unknown", False)
        assert (await client.call("u_write", **retry)).value == [{"q": ACCEPT}]

    async def test_only_declarations_and_responses_reach_the_invoker(self, bridge, asking):
        cases = [
            ({}, {}, None),
            ({"experimental": {"x": {}}}, {"requestState": "", "inputResponses": {}}, None),
            ({"roots": {}, "experimental": {}}, {}, CallerInput({"roots": {}})),
            ({}, {"inputResponses": {"q": ACCEPT}}, CallerInput({}, "", {"q": ACCEPT})),
        ]
        for capabilities, params, expected_input in cases:
            client = await open_capable_client(bridge, "modern", capabilities)
            await client.call("u_write", {"rounds": []}, **params)
            assert asking.requests[-1].context.call.input == expected_input


async def test_an_error_is_passed_on_only_to_a_client_that_can_act_on_it(bridge, asking):
    data = {"requiredCapabilities": {"sampling": {}}}
    cases = [
        (-32021, "modern", {}, "", 400),
        (-32021, "legacy", {}, "", None),
        (-32021, "modern", {}, "ToolServerError", None),
        (-32042, "legacy", ALL_CAPABILITIES, "", 200),
        (-32042, "legacy", {"elicitation": {}}, "", None),
        (-32042, "modern", ALL_CAPABILITIES, "", None),
    ]
    for code, protocol, capabilities, error_type, expected_status in cases:
        fields = {"details": {"code": code, "data": data}, "error_type": error_type}
        asking.finish = fail_with(Failure(Reason.TOOL_ERROR, "Cause.", Fault.ANSWERED, **fields))
        client = await open_capable_client(bridge, protocol, capabilities)

        response = await client.call("u_write", {"rounds": []})

        if expected_status is None:
            assert response.result["isError"]
        else:
            assert response.status == expected_status
            assert response.error == {"code": code, "message": "Cause.", "data": data}


class TestHandshakeBasedClient:
    @parametrize_path
    async def test_any_bridge_receives_the_response(self, mesh, asking, fast_path):
        first, second = [
            await mesh.start_bridge(asking.service, fast_path=fast_path) for _ in range(2)
        ]
        responder = await open_capable_client(first, "legacy")
        caller = CapableClient(second.http, second.url, "legacy", {})
        caller.headers = responder.headers

        for method, params in REQUESTS.items():
            stream = await caller.open_stream(method, **params)
            request = await stream.read_message()
            assert {key: request[key] for key in QUESTION} == QUESTION

            assert await responder.respond(request, result=ACCEPT) == 202

            while "result" not in (message := await stream.read_message()):
                pass
            assert read_responses(message["result"]) == [{"q": ACCEPT}]
            assert await responder.respond(request, result=ACCEPT) == 202

    async def test_compact_mode(self, bridge):
        client = await open_capable_client(bridge, "legacy", path="/compact")
        arguments = {"tool_name": "u_write"}
        stream = await client.open_stream("tools/call", name="execute_tool", arguments=arguments)

        await client.respond(await stream.read_message(), result=ACCEPT)

        assert read_responses(await read_result(stream)) == [{"q": ACCEPT}]

    async def test_capabilities_are_limited_to_the_protocol_version(self, bridge, asking):
        expected_by_version = {
            "2025-11-25": ALL_CAPABILITIES,
            "2025-06-18": {"elicitation": {}, "sampling": {}, "roots": {}},
            "2025-03-26": {"sampling": {}, "roots": {}},
        }
        declared = ALL_CAPABILITIES | {"roots": {"listChanged": True}}
        for version, expected in expected_by_version.items():
            client = await open_capable_client(bridge, version, declared)
            await client.call("u_write", {"rounds": []})
            assert asking.requests[-1].context.call.input == CallerInput(expected)

    async def test_an_earlier_releases_session_id_declares_nothing(self, bridge, asking):
        client = await bridge.open_client("legacy")
        for nonce in ("cef0" * 10, f"{'efusctr0' * 3}efusc.2025-11-25"):
            signature = hmac.digest(ANONYMOUS.id.encode(), nonce.encode(), "sha256")[:16].hex()
            headers = {"Mcp-Session-Id": nonce + signature}

            assert (await client.call("u_write", {"rounds": []}, headers=headers)).value == []
            assert asking.requests[-1].context.call.input is None

    async def test_an_error_or_an_invalid_response_reaches_the_tool_as_an_error(self, bridge):
        client = await open_capable_client(bridge, "legacy")
        error = {"code": -1, "message": "User rejected"}
        stream = await client.start_call(dict.fromkeys("abc", QUESTION))

        for fields in ({"error": error}, {"result": 7}, {"error": "no"}):
            await client.respond(await stream.read_message(), **fields)

        [responses] = read_responses(await read_result(stream))
        assert responses["a"] == {"error": error}
        assert [responses[key]["error"]["code"] for key in "bc"] == [-32603] * 2

    async def test_a_response_may_be_truncated_inside_a_surrogate_pair(self, bridge):
        client = await open_capable_client(bridge, "legacy")
        stream = await client.start_call()
        result = {"action": "accept", "content": {"name": "a\ud83d"}}
        response = {"jsonrpc": "2.0", "id": (await stream.read_message())["id"], "result": result}

        assert (await client.send(json.dumps(response), client.headers)).status == 202

        [responses] = read_responses(await read_result(stream))
        assert responses["q"]["content"] == {"name": "a\ufffd"}

    async def test_another_principals_response_is_ignored(self, mesh, bridge):
        alice, bob = [
            await open_capable_client(bridge, "legacy", token=mesh.create_key(name))
            for name in ("alice", "bob")
        ]
        stream = await alice.start_call()
        request = await stream.read_message()

        await bob.respond(request, result=ACCEPT)
        await alice.respond(request, result={"action": "decline"})

        assert read_responses(await read_result(stream)) == [{"q": {"action": "decline"}}]

    async def test_batches_carry_calls_and_responses(self, bridge):
        client = await open_capable_client(bridge, "2025-03-26")
        params = {"name": "u_write", "arguments": {"rounds": [{"r": ROOTS_REQUEST}]}}
        calls = [client.build_request("tools/call", params)[0] for _ in range(2)]
        stream = Stream(await client.http.post(client.url, json=calls, headers=client.headers))
        requests = [await stream.read_message() for _ in calls]

        batch = [{"jsonrpc": "2.0", "id": request["id"], "result": ROOTS} for request in requests]

        assert (await client.send(batch, client.headers)).status == 202
        for _ in calls:
            assert read_responses(await read_result(stream)) == [{"r": ROOTS}]

    async def test_a_client_that_accepts_no_event_stream_starts_no_call(self, bridge, asking):
        client = await open_capable_client(bridge, "legacy")

        response = await client.call("u_write", headers={"Accept": "application/json"})

        assert (response.status, asking.requests) == (406, [])

    @pytest.mark.slow
    async def test_the_callers_timeout_excludes_the_wait(self, mesh, asking):
        asking.finish = hang_forever
        bridge = await start_grpc_bridge(mesh, asking)
        client = await open_capable_client(bridge, "legacy", token=mesh.create_key("alice"))
        await client.list_tools()
        stream = await client.start_call(_meta={"toolmesh/timeout": 1})
        request = await stream.read_message()
        deadline = asking.requests[0].context.call.deadline
        await wait_until_async(lambda: time.monotonic() > deadline + 0.3)

        await client.respond(request, result=ACCEPT)

        error = (await read_result(stream))["_meta"]["toolmesh/error"]
        assert error["details"]["reason"] == "deadline_exceeded"
        assert len(asking.requests) == 2

    @pytest.mark.slow
    @pytest.mark.parametrize("method", REQUESTS)
    async def test_responses_and_cancellations_cross_grpc(self, mesh, asking, method):
        bridge = await start_grpc_bridge(mesh, asking)
        client = await open_capable_client(bridge, "legacy", token=mesh.create_key("alice"))
        stream = await client.open_stream(method, **REQUESTS[method])
        await client.respond(await stream.read_message(), result=ACCEPT)
        assert read_responses(await read_result(stream)) == [{"q": ACCEPT}]

        await (await client.open_stream(method, **REQUESTS[method])).read_message()
        await client.send({}, client.headers, "DELETE")
        await wait_until_async(lambda: asking.abandoned_count == 2)

        asking.finish = hang_forever
        client = await open_capable_client(bridge, "legacy", token=mesh.create_key("alice"))
        stream = await client.open_stream(method, **REQUESTS[method])
        await client.respond(await stream.read_message(), result=ACCEPT)
        await wait_until_async(lambda: asking.in_flight)
        await client.send({}, client.headers, "DELETE")
        await wait_until_async(lambda: asking.requests[-1].cancelled)

    async def test_an_expired_request_is_cancelled(self, mesh):
        asking = AskingMesh(policy={"input_timeout": 0.05})
        client = await open_capable_client(await mesh.start_bridge(asking.service), "legacy")
        stream = await client.start_call()

        request, notification = await stream.read_message(), await stream.read_message()

        assert notification["method"] == "notifications/cancelled"
        assert notification["params"]["requestId"] == request["id"]
        assert "input_timeout" in (await read_result(stream))["content"][0]["text"]

    async def test_a_withdrawn_request_is_cancelled_while_the_tool_runs(self, bridge, asking):
        asking.withdrawal, release = asyncio.Future(), asyncio.Future()
        asking.finish = lambda _: release
        client = await open_capable_client(bridge, "legacy")
        stream = await client.start_call(dict.fromkeys("ab", QUESTION))
        answered, withdrawn = await stream.read_message(), await stream.read_message()
        await client.respond(answered, result=ACCEPT)

        asking.withdrawal.set_result(None)

        assert (await stream.read_message())["params"]["requestId"] == withdrawn["id"]
        release.set_result(OK)
        assert not (await read_result(stream))["isError"]

    async def test_cancelling_the_call_cancels_its_request(self, bridge, asking):
        client = await open_capable_client(bridge, "legacy")
        stream = await client.start_call(request_id="call")
        request = await stream.read_message()

        await client.request("notifications/cancelled", requestId="call")

        assert (await stream.read_message())["params"]["requestId"] == request["id"]
        assert await stream.read_message() is None
        await wait_until_async(lambda: asking.abandoned_count)
        assert len(asking.requests) == 1

    @parametrize_path
    async def test_a_disconnect_frees_a_waiting_call(self, mesh, asking, fast_path):
        bridge = await mesh.start_bridge(asking.service, fast_path=fast_path)
        stream = await (await open_capable_client(bridge, "legacy")).start_call()
        await stream.read_message()

        stream.response.close()

        await wait_until_async(lambda: asking.abandoned_count)
        for request in asking.requests[1:]:
            assert request.context.continuation.responses["q"].keys() == {"error"}

    async def test_a_disconnect_does_not_cancel_a_call_that_has_its_responses(self, bridge, asking):
        release = asyncio.Future()
        asking.finish = lambda _: release
        client = await open_capable_client(bridge, "legacy")
        stream = await client.start_call()
        await client.respond(await stream.read_message(), result=ACCEPT)
        await wait_until_async(lambda: len(asking.requests) == 2)

        stream.response.close()
        await client.request("ping")
        release.set_result(OK)

        await wait_until_async(lambda: not len(bridge.bridge.calls))
        assert not asking.requests[1].cancelled

    @parametrize_path
    async def test_a_repeat_of_a_keyed_call_receives_its_request(self, mesh, asking, fast_path):
        bridge = await mesh.start_bridge(asking.service, fast_path=fast_path)
        client = await open_capable_client(bridge, "legacy")
        meta = {"toolmesh/idempotencyKey": "k"}
        lost_stream = await client.start_call(_meta=meta)
        await lost_stream.read_message()
        lost_stream.response.close()
        await client.request("ping")

        stream = await client.start_call(_meta=meta)
        await client.respond(await stream.read_message(), result=ACCEPT)

        assert read_responses(await read_result(stream)) == [{"q": ACCEPT}]
        assert len(asking.requests) == 2

    async def test_a_call_that_cannot_continue_has_an_unknown_outcome(self, bridge, asking):
        client = await open_capable_client(bridge, "legacy")
        stream = await client.start_call({"a": QUESTION}, {"b": QUESTION})
        request = await stream.read_message()
        bridge.bridge.calls.is_accepting = False

        await client.respond(request, result=ACCEPT)

        await stream.read_until("notifications/cancelled")
        result = await read_result(stream)
        assert result["_meta"]["toolmesh/error"]["details"]["reason"] == "outcome_unknown"
        assert "not sent" not in result["content"][0]["text"]
        assert not asking.service.held_calls.is_waiting_for_input()
