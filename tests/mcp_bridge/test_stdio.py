import itertools
import json
import signal
import subprocess
import sys
import time

import pytest

from mesh_core.encoding import jsonio
from mesh_core.limits import MAX_MESSAGE_BYTES
from tests.support.bridge_client import RawClient
from tests.support.malformed_requests import (
    EDGE_CASE_VALUES,
    KEY_PATHS,
    META_PREFIX,
    RAW_ARGUMENTS,
    mutate_message,
)
from tests.support.processes import TU, run_tu
from tests.support.upstream import MockUpstream, current_request
from tests.support.upstream_script import HANDSHAKE_VERSION, STATELESS_VERSION

PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
# Each case starts one or two servers, so `make test` runs only one protocol version.
parametrize_protocol = pytest.mark.parametrize(
    "protocol", ["legacy", pytest.param("modern", marks=pytest.mark.slow)]
)
SERVER_SOURCE = """
import asyncio, logging, sys
from mcp_bridge.protocol.stdio import claim_stdio
claim_stdio()
logging.basicConfig(level="DEBUG", stream=sys.stdout)
from invoker_service.service import InvokerService
from mcp_bridge.bridge import Bridge, BridgeOptions
from tooluniverse.authoring.tool_discovery import load_python_files
service = InvokerService()
service.update_overlay(local=load_python_files([sys.argv[1]]))
asyncio.run(Bridge(service, None, BridgeOptions(fast_path=sys.argv[2] == "True")).serve_stdio())
"""
TOOLS_SOURCE = """
import asyncio, os, subprocess, sys
import __main__
from tooluniverse import remote_tool
print("noise on import")

@remote_tool
def print_noise(value: dict):
    print("noise in a call")
    print("noise on the first stdout", file=sys.__stdout__, flush=True)
    os.write(1, b"noise on the descriptor")
    subprocess.run([sys.executable, "-c", "open(0).read(); print('noise of a subprocess')"])
    return value

@remote_tool
async def hang():
    print("hanging")
    try:
        await asyncio.sleep(600)
    finally:
        print("was cancelled")

@remote_tool
def remove_tool():
    __main__.service.update_overlay(remove=["hang"])
    return {}
"""
EXTRA_TOOLS_SOURCE = """
import traceback

@remote_tool
async def echo(a: object = None):
    return {"a": a}

@remote_tool
async def is_on_fast_path():
    return any("stdio_endpoint" in frame.filename for frame in traceback.extract_stack())
"""


class StdioClient:
    def __init__(self, process, protocol):
        self.process, self.build_request = process, RawClient(None, "", protocol).build_request
        self.notifications, self.messages, self.ids = [], [], itertools.count(10)

    def send_message(self, method, /, **params):
        message, _ = self.build_request(method, params, next(self.ids))
        self.write_line(json.dumps(message).encode())
        return message.get("id")

    def write_line(self, line):
        self.process.stdin.write(line + b"\n")
        self.process.stdin.flush()

    def read_message(self):
        message = json.loads(self.process.stdout.readline())
        assert message["jsonrpc"] == "2.0"
        self.messages.append(message)
        if "method" in message:
            self.notifications.append(message["method"])
        return message

    def request(self, method, /, **params):
        request_id = self.send_message(method, **params)
        while (message := self.read_message()).get("id") != request_id:
            pass
        return message["result"]


def start_client(
    processes, tmp_path, protocol, tools=TOOLS_SOURCE + EXTRA_TOOLS_SOURCE, use_fast_path=True
):
    (tmp_path / "tools.py").write_text(tools)
    process = processes.start(
        sys.executable, "-c", SERVER_SOURCE, tmp_path / "tools.py", use_fast_path, **PIPES
    )
    return initialize_client(process, protocol)


def initialize_client(process, protocol):
    client = StdioClient(process, protocol)
    if (version := RawClient(None, "", protocol).version) != STATELESS_VERSION:
        info = {"name": "raw", "version": "1"}
        client.request("initialize", protocolVersion=version, capabilities={}, clientInfo=info)
        client.send_message("notifications/initialized")
    else:
        client.send_message("subscriptions/listen", notifications={"toolsListChanged": True})
    return client


def test_stdout_contains_only_protocol_messages(processes, tmp_path, protocol):
    client = start_client(processes, tmp_path, protocol, TOOLS_SOURCE)
    process = client.process
    value = {"n": [1.0, 9007199254740993, 2**70, None], "s": "東京"}

    result = client.request("tools/call", name="print_noise", arguments={"value": value})
    assert repr(result["structuredContent"]) == repr(value)

    process.stdin.write(b"x" * (MAX_MESSAGE_BYTES + 10) + b"\nnot JSON\n")
    process.stdin.flush()
    assert "64 MiB" in client.read_message()["error"]["message"]

    request_id = client.send_message("tools/call", name="hang")
    process.wait_for(lambda: "\nhanging" in process.output)
    client.send_message("notifications/cancelled", requestId=request_id)
    process.wait_for(lambda: "\nwas cancelled" in process.output)

    client.request("tools/call", name="remove_tool")
    while "notifications/tools/list_changed" not in client.notifications:
        client.read_message()
    assert {tool["name"] for tool in client.request("tools/list")["tools"]} == {
        "print_noise",
        "remove_tool",
    }

    # The handshake-based client closes stdin. The stateless one sends SIGINT with stdin open.
    if protocol == "legacy":
        process.stdin.close()
        assert process.wait(30) == 0
    else:
        assert process.stop(signal.SIGINT) == -signal.SIGINT
    assert all(json.loads(line)["jsonrpc"] == "2.0" for line in process.stdout)
    assert process.output.count("noise o") + process.output.count("noise in") == 5


@pytest.fixture
def client_pair(processes, tmp_path, protocol):
    """Two clients: one of a server with the fast path, and one of a server without it."""
    clients = [
        start_client(processes, tmp_path, protocol, use_fast_path=use_fast_path)
        for use_fast_path in (True, False)
    ]
    for client, use_fast_path in zip(clients, (True, False), strict=True):
        client.request("tools/list")
        result = client.request("tools/call", name="is_on_fast_path")
        assert result["structuredContent"] == {"result": use_fast_path}
        client.messages.pop()
    return clients


def read_all_messages(client):
    """Closes stdin and returns all messages, sorted because responses may arrive in any order."""
    client.process.stdin.close()
    messages = [*client.messages, *map(json.loads, client.process.stdout)]
    assert client.process.wait(30) == 0
    return sorted(json.dumps(message, sort_keys=True) for message in messages)


@parametrize_protocol
def test_valid_and_invalid_requests_get_identical_responses_with_and_without_the_fast_path(
    client_pair,
):
    message, _ = client_pair[0].build_request(
        "tools/call", {"name": "echo", "arguments": {"a": 1}}, "ID"
    )
    variants = [
        mutate_message(message, path, value) for path in KEY_PATHS for value in EDGE_CASE_VALUES
    ]
    for version in (HANDSHAKE_VERSION, STATELESS_VERSION, "1999-01-01"):
        meta = {f"{META_PREFIX}/protocolVersion": version, f"{META_PREFIX}/clientCapabilities": {}}
        variants.append(mutate_message(message, ("params", "_meta"), meta))
    valid_line = jsonio.encode(message)
    lines = [
        *map(jsonio.encode, variants),
        valid_line[:-1],
        valid_line + b"\r",
        b"[%b]" % valid_line,
        b"",
    ]
    lines += (valid_line.replace(b'{"a":1}', arguments) for arguments in RAW_ARGUMENTS)

    for client in client_pair:
        for number, line in enumerate(lines, 1000):
            client.write_line(line.replace(b'"ID"', b"%d" % number))
            # fastmcp handles this request, which takes longer than the preceding line.
            client.request("resources/list")

    fast_messages, slow_messages = map(read_all_messages, client_pair)
    assert fast_messages == slow_messages
    assert sum('"structuredContent"' in message for message in fast_messages) > 50
    assert sum('"error"' in message for message in fast_messages) > 50


@parametrize_protocol
def test_cancelled_call_gets_no_response_and_call_aborted_by_stdin_eof_gets_an_error(client_pair):
    for client in client_pair:
        cancelled_id, aborted_id = (
            client.send_message("tools/call", name="hang") for _ in range(2)
        )
        client.process.wait_for(lambda p=client.process: p.output.count("hanging") == 2)
        client.send_message("notifications/cancelled", requestId=str(cancelled_id))
        client.process.wait_for(lambda p=client.process: "was cancelled" in p.output)

    fast_responses, slow_responses = (
        {message.get("id"): message for message in map(json.loads, read_all_messages(client))}
        for client in client_pair
    )
    assert "may have run" in fast_responses[aborted_id]["error"].pop("message")
    assert slow_responses[aborted_id]["error"].pop("message") == "Connection closed"
    assert fast_responses == slow_responses
    assert cancelled_id not in fast_responses


def test_pipelined_cancellation_cancels_only_the_call_with_the_exact_id(processes, tmp_path):
    client = start_client(processes, tmp_path, "legacy")
    client.request("tools/list")
    requests = [
        ("tools/call", {"name": "hang"}, "7"),
        ("tools/call", {"name": "hang"}, 7),
        ("notifications/cancelled", {"requestId": 7}),
    ]

    client.write_line(
        b"\n".join(jsonio.encode(client.build_request(*request)[0]) for request in requests)
    )

    # Closing stdin aborts the remaining call with an error.
    response_ids = {json.loads(message).get("id") for message in read_all_messages(client)}
    assert response_ids & {7, "7"} == {"7"}


@parametrize_protocol
def test_concurrent_large_and_small_responses_are_not_interleaved(processes, tmp_path, protocol):
    client = start_client(processes, tmp_path, protocol)
    client.request("tools/list")
    texts = [f"{number}\n" * (150_000 if number % 10 == 0 else 1) for number in range(60)]

    texts_by_id = {
        client.send_message("tools/call", name="echo", arguments={"a": t}): t for t in texts
    }

    while texts_by_id:
        if "result" in (response := client.read_message()):
            assert response["result"]["structuredContent"] == {"a": texts_by_id.pop(response["id"])}


@parametrize_protocol
def test_server_exits_when_its_stdout_pipe_is_closed(processes, tmp_path, protocol):
    client = start_client(processes, tmp_path, protocol)
    client.request("tools/list")
    client.process.stdout.close()

    client.send_message("tools/call", name="echo")

    assert client.process.wait(30) != 0


@parametrize_protocol
def test_calls_sent_just_before_stdin_eof_each_get_one_response(processes, tmp_path, protocol):
    client = start_client(processes, tmp_path, protocol)
    client.request("tools/list")

    request_ids = [client.send_message("tools/call", name="echo") for _ in range(20)]

    ids = [json.loads(message).get("id") for message in read_all_messages(client)]
    assert [ids.count(request_id) for request_id in request_ids] == [1] * 20


@pytest.fixture
def serve_client(processes):
    """A client of `tu serve`, with the fast path enabled."""
    upstream = MockUpstream()

    @upstream.add_tool
    async def emit_log(size: int = 1):
        await current_request().log("log message", "info")
        return "x" * size

    assert run_tu("connect", processes.enter_context(upstream).url, "--name", "up").returncode == 0
    client = initialize_client(processes.start(TU, "serve", **PIPES), "legacy")
    client.request("tools/list")
    return client


def test_call_immediately_after_set_level_uses_the_new_level(serve_client):
    call_params = {"name": "execute_tool", "arguments": {"tool_name": "up_emit_log"}}
    for level, expected_count in [("error", 0), ("debug", 1)] * 3:
        serve_client.notifications.clear()
        set_level_request, _ = serve_client.build_request(
            "logging/setLevel", {"level": level}, next(serve_client.ids)
        )
        call, _ = serve_client.build_request("tools/call", call_params, next(serve_client.ids))

        serve_client.write_line(b"\n".join(map(jsonio.encode, (set_level_request, call))))

        while serve_client.read_message().get("id") != call["id"]:
            pass
        assert serve_client.notifications.count("notifications/message") == expected_count


def test_partially_read_response_is_flushed_after_a_signal(serve_client):
    serve_client.request("logging/setLevel", level="error")
    arguments = {"tool_name": "up_emit_log", "arguments": {"size": 1_000_000}}
    serve_client.send_message("tools/call", name="execute_tool", arguments=arguments)
    stdout = serve_client.process.stdout
    while b'"result"' not in stdout.peek(1):
        stdout.readline()

    serve_client.process.send_signal(signal.SIGTERM)
    time.sleep(0.5)  # simulates a slow reader

    assert len(serve_client.read_message()["result"]["content"][0]["text"]) == 1_000_000
    assert serve_client.process.wait(30) == 0


def test_a_batch_gets_one_array_without_its_cancelled_member(processes, tmp_path):
    client = start_client(processes, tmp_path, "2025-03-26")
    client.request("tools/list")
    requests = [
        ("tools/call", {"name": "echo", "arguments": {"a": 1}}, 1),
        ("tools/call", {"name": "hang"}, 2),
        ("ping", {}, "1"),
        ("no/such/method", {}, 3),
    ]

    client.write_line(
        jsonio.encode([*(client.build_request(*request)[0] for request in requests), 7])
    )
    client.process.wait_for(lambda: "\nhanging" in client.process.output)
    assert client.request("ping") == {}
    client.write_line(
        jsonio.encode([client.build_request("notifications/cancelled", {"requestId": 2})[0]])
    )

    responses = {
        response["id"]: response for response in json.loads(client.process.stdout.readline())
    }
    assert responses.keys() == {1, "1", 3, None}
    assert responses[1]["result"]["structuredContent"] == {"a": 1}
    assert [responses[key]["error"]["code"] for key in (3, None)] == [-32601, -32600]
    client.write_line(b"[]")
    assert "1 to 100" in client.read_message()["error"]["message"]


@pytest.mark.slow
@pytest.mark.parametrize("use_fast_path", [True, False])
def test_keyed_call_ends_before_the_server_exits(processes, tmp_path, use_fast_path):
    release_path = tmp_path / "release"
    tools = f"""{TOOLS_SOURCE}
@remote_tool
async def wait_for_release():
    print("started", flush=True)
    while not os.path.exists({str(release_path)!r}):
        await asyncio.sleep(0.02)
    print("finished", flush=True)
"""
    client = start_client(processes, tmp_path, "legacy", tools, use_fast_path)
    client.request("tools/list")
    meta = {"toolmesh/idempotencyKey": "k"}
    client.send_message("tools/call", name="wait_for_release", _meta=meta)
    client.process.wait_for(lambda: "\nstarted" in client.process.output)
    client.process.stdin.close()
    while "error" not in client.read_message():
        pass
    release_path.touch()
    assert client.process.wait(30) == 0
    assert "\nfinished" in client.process.output
