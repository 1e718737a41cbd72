"""`tu up` rejects input over each limit quickly and in bounded memory, and then recovers."""

import asyncio
import io
import json
import subprocess
import time

import grpc
import psutil
import pytest

from mesh_core.limits import MAX_MESSAGE_BYTES, MAX_TOOLS
from tests.support.bridge_client import PROTOCOLS, RawClient
from tests.support.mesh import start_tu_up
from tests.support.misbehaving_upstream import FLAGS, MIB, gzip_repeated
from tests.support.processes import TU, Processes, find_free_port
from tests.support.recorder import Recorder
from tests.support.sdk import build_call, get_error_reason, write_file
from tests.support.upstream import MockUpstream, add, build_upstream_command, echo
from tests.support.waiting import wait_until, wait_until_async
from toolmesh.v1 import invoker_pb2, invoker_pb2_grpc
from tooluniverse import ToolUniverse

TRANSPORTS = ("http", "sse", "stdio")
DEEP_JSON = '{"a":%s}' % ("[" * 5000 + "]" * 5000)
# Growth over the initial RSS. Every unbounded body in this module is larger.
MAX_MEMORY_GROWTH_BYTES = 5 * MAX_MESSAGE_BYTES
MAX_DURATION_SECONDS = 30


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    directory = tmp_path_factory.mktemp("node")
    with Processes(directory) as processes:
        healthy_upstream = processes.enter_context(MockUpstream(add, echo))
        api = processes.enter_context(Recorder())
        stateless_port, handshake_port = find_free_port(), find_free_port()
        processes.start(*build_upstream_command(*FLAGS, "--port", stateless_port))
        processes.start(
            *build_upstream_command(*FLAGS, "--port", handshake_port, "--protocol", "legacy")
        )
        upstreams = [
            {"name": "good", "url": healthy_upstream.url},
            {"name": "http", "url": f"http://127.0.0.1:{stateless_port}/mcp"},
            {"name": "sse", "url": f"http://127.0.0.1:{handshake_port}/sse", "transport": "sse"},
            {"name": "stdio", "command": build_upstream_command(*FLAGS)},
        ]
        rest_tool = {"name": "rest", "type": "BaseRESTTool", "description": "Calls an API."}
        rest_tool |= {"parameter": {}, "fields": {"endpoint": api.url}}
        config = write_file(directory / "mesh.yaml", {"upstreams": upstreams, "tools": [rest_tool]})
        node = start_tu_up(processes, config, home=directory / "home")
        node.api, node.healthy_upstream = api, healthy_upstream
        with ToolUniverse(mesh=node.address) as node.sdk:
            wait_until(lambda: all(is_callable(node, name) for name in ("good", *TRANSPORTS)))
            yield node


def is_callable(node, upstream="good"):
    return node.sdk.run_one_function(build_call(f"{upstream}_echo", n=1), timeout=30) == {"n": 1}


@pytest.fixture(autouse=True)
async def resource_limit_check(node):
    process = psutil.Process(node.process.pid)
    sizes = [process.memory_info().rss]

    async def sample_memory():
        while True:
            await asyncio.sleep(0.01)
            sizes.append(process.memory_info().rss)

    sampler_task, start_time = asyncio.create_task(sample_memory()), time.monotonic()
    yield
    sampler_task.cancel()
    assert time.monotonic() - start_time < MAX_DURATION_SECONDS
    assert max(sizes) - sizes[0] < MAX_MEMORY_GROWTH_BYTES
    assert is_callable(node)
    assert "Traceback" not in node.output


@pytest.mark.parametrize(
    "tool", [*(f"{t}_{kind}" for t in TRANSPORTS for kind in ("endless", "deep")), "http_bomb"]
)
async def test_mcp_response_over_a_limit_is_rejected(node, tool):
    assert get_error_reason(await node.sdk.run(build_call(tool))) == "too_large"
    assert is_callable(node, tool.partition("_")[0])


def write_unbounded_body(stream):
    stream.write(b"HTTP/1.1 200 OK\r\n\r\n")
    for _ in range(1024):
        stream.write(b" " * MIB)


@pytest.mark.parametrize("kind", ["endless", "deep", "bomb"])
async def test_rest_response_over_a_limit_is_rejected(node, kind):
    if kind == "bomb":
        node.api.queue_response(gzip_repeated(b" " * MIB, 400), Content_Encoding="gzip")
    else:
        node.api.queue_response(write_unbounded_body if kind == "endless" else DEEP_JSON.encode())
    assert get_error_reason(await node.sdk.run(build_call("rest"))) == "too_large"
    assert (await node.sdk.run(build_call("rest")))["data"] == {}


async def test_slow_response_times_out_at_the_deadline(node):
    result = await node.sdk.run_one_function_async(build_call("http_trickle"), timeout=0.3)
    assert get_error_reason(result) == "deadline_exceeded"


@pytest.mark.parametrize(
    ("upstream", "arguments"),
    [
        ("http", {"method": "progress"}),
        ("stdio", {"method": "progress"}),
        pytest.param("sse", {"method": "progress"}, marks=pytest.mark.slow),
        pytest.param("http", {"method": "tools/list_changed"}, marks=pytest.mark.slow),
        pytest.param("http", {"method": "progress", "compressed": True}, marks=pytest.mark.slow),
    ],
    ids=str,
)
async def test_promise_7_a_notification_flood_does_not_starve_other_calls(
    node, http, upstream, arguments
):
    client, process = RawClient(http, node.mcp_url), psutil.Process(node.process.pid)
    initial_cpu_time = sum(process.cpu_times()[:2])
    flood_task = asyncio.ensure_future(client.call(f"{upstream}_flood", arguments))
    await wait_until_async(lambda: sum(process.cpu_times()[:2]) > initial_cpu_time + 0.1)

    async def is_throttled():
        """Polled, since the initial burst or a GC pause can saturate one sampling interval."""
        process.cpu_percent()
        await asyncio.sleep(0.5)
        return process.cpu_percent() < 85

    await wait_until_async(is_throttled, timeout=3)
    for n in range(10):
        assert (await client.call("good_echo", {"n": n})).value == {"n": n}

    assert not flood_task.done()
    flood_task.cancel()
    assert await asyncio.to_thread(is_callable, node, upstream)


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_http_request_over_a_limit_is_rejected(node, http, protocol):
    client = await RawClient(http, node.mcp_url, protocol).open()
    message, headers = client.build_request("tools/call", {"name": "good_echo", "arguments": "?"})

    async def generate_unbounded_body():
        for _ in range(1024):
            yield b" " * MIB
            await asyncio.sleep(0)

    assert (await client.send(json.dumps(message).replace('"?"', DEEP_JSON), headers)).status == 413
    assert (await client.send(generate_unbounded_body(), headers)).status == 413
    gzip_bomb = io.BytesIO(gzip_repeated(b" " * MIB, 100))
    assert (
        400 <= (await client.send(gzip_bomb, headers | {"Content-Encoding": "gzip"})).status < 500
    )


@pytest.mark.parametrize(
    "compression",
    [grpc.Compression.NoCompression, pytest.param(grpc.Compression.Gzip, marks=pytest.mark.slow)],
)
async def test_grpc_request_over_a_limit_is_rejected(node, compression):
    async with grpc.aio.insecure_channel(node.address, compression=compression) as channel:
        invoke = invoker_pb2_grpc.InvokerStub(channel).Invoke
        response = await invoke(
            invoker_pb2.InvokeRequest(tool="good_echo", arguments=DEEP_JSON.encode())
        )
        assert "128 levels" in response.failure.message
        size = MAX_MESSAGE_BYTES + 8 * MIB
        with pytest.raises(grpc.RpcError) as exc_info:
            await invoke(invoker_pb2.InvokeRequest(tool="good_echo", arguments=b" " * size))
    assert exc_info.value.code() is grpc.StatusCode.RESOURCE_EXHAUSTED


async def test_sdk_and_cli_reject_arguments_over_a_limit(node):
    nested_list = []
    for _ in range(5000):
        nested_list = [nested_list]
    for value in (nested_list, "x" * MAX_MESSAGE_BYTES):
        assert get_error_reason(await node.sdk.run(build_call("good_echo", a=value))) == "too_large"
    result = node.run_tu("run", "good_echo", DEEP_JSON, env={"TOOLUNIVERSE_MESH": node.address})
    assert result.returncode == 1
    assert "128 levels" in result.stderr
    assert "Traceback" not in result.stderr


def test_stdio_request_nested_too_deeply_gets_an_error_response(node, processes):
    server = processes.start(TU, "serve", stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    build_request = RawClient(None, "").build_request
    nested_request, _ = build_request("tools/call", {"name": "list_tools", "arguments": {"a": "?"}})
    for message in (nested_request, build_request("tools/list", {})[0]):
        line = json.dumps(message).replace('"?"', DEEP_JSON)
        server.stdin.write(line.encode() + b"\n")
        server.stdin.flush()
    assert "128 levels" in json.loads(server.stdout.readline())["error"]["message"]
    assert json.loads(server.stdout.readline())["result"]["tools"]


async def test_upstream_with_too_many_tools_is_reported_and_skipped(node):
    async def list_too_many_tools(params):
        return {"tools": [{"name": f"t{n}", "inputSchema": {}} for n in range(MAX_TOOLS + 1)]}

    with MockUpstream() as upstream:
        upstream.handlers["tools/list"] = list_too_many_tools
        assert node.run_tu("connect", upstream.url, "--name", "many").returncode == 0
        await wait_until_async(lambda: "limit of 100,000" in node.output)
        assert node.run_tu("disconnect", "many").returncode == 0


@pytest.mark.slow
async def test_slow_clients_block_no_other_and_are_disconnected(node):
    partial_requests = [b"", b"POST /mcp HTTP/1.1\r\nHost: loc"]
    partial_requests += [b"POST /mcp HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9999\r\n\r\n{"]
    connections = [await asyncio.open_connection("127.0.0.1", node.port) for _ in range(150)]
    for (_, writer), partial_request in zip(connections, partial_requests * 50, strict=True):
        writer.write(partial_request)
    assert await asyncio.to_thread(is_callable, node)
    async with asyncio.timeout(MAX_DURATION_SECONDS):
        for reader, writer in connections:
            await reader.read()
            writer.close()
