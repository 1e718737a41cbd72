"""Benchmarks the other client and upstream transports, with small and large results."""

import asyncio
import sys
from dataclasses import replace
from functools import partial, reduce
from operator import getitem
from pathlib import Path

import grpc
import uvloop
from msgspec.json import decode, encode

from benchmarks.environment import FASTMCP_PROXY, PROGRAMS, Server
from benchmarks.load import StdioClient, generate_load
from benchmarks.report import Row, measure_interleaved
from benchmarks.speed.probes import CALLERS, get_expected_blob, run_warmed_load, run_with_client
from benchmarks.upstream import TOOLS
from mesh_core.model.call import Call
from mesh_core.model.principal import LOCAL
from mesh_core.rpc.invoker_client import InvokerClient
from mesh_core.rpc.invoker_messages import read_outcome
from tests.support.processes import ROOT, TU, find_free_port
from tests.support.redis import RedisServer
from toolmesh.v1.invoker_pb2 import InvokeRequest
from toolmesh.v1.invoker_pb2_grpc import InvokerStub

_RESULT_BYTES = 1_000_000
_COLUMNS = {"1 caller": "ms", f"{CALLERS} callers": "calls/s", "1 MB result": "ms"}


def run_benchmark(testbed):
    upstream = testbed.start_upstream()
    spec = {"name": "up", "url": upstream.url}
    default_mesh, redis = testbed.start_mesh(spec), ("--redis", RedisServer(testbed).url)
    rate_limited_spec = spec | {"policy": {"rate_limit": {"per_second": 1e6, "burst": 1_000_000}}}
    command = [sys.executable, str(ROOT / "benchmarks/upstream.py")]
    # gRPC may complete an RPC later, on the event loop that started it.
    run = testbed.enter_context(asyncio.Runner(loop_factory=uvloop.new_event_loop)).run
    connected_env = testbed.create_home()
    testbed.run_command(TU, "connect", upstream.url, "--name", "up", env=connected_env)
    stdio_command = [Path(TU).with_name("tooluniverse-smcp-stdio")]
    proxy = [*FASTMCP_PROXY, "stdio", "legacy", f"up={upstream.url}"]
    variants = {
        "MCP over HTTP, client and upstream": _build_mcp_measurement(default_mesh),
        "The same, with fastmcp serving `tools/call`": _build_mcp_measurement(
            _start_slow_path(testbed, upstream)
        ),
        "The same, with Redis": _build_mcp_measurement(testbed.start_mesh(spec, flags=redis)),
        "The same, with a rate limit in Redis": _build_mcp_measurement(
            testbed.start_mesh(rate_limited_spec, flags=redis)
        ),
        "A stdio upstream": _build_mcp_measurement(
            testbed.start_mesh({"name": "up", "command": command})
        ),
        "A REST tool": _build_mcp_measurement(
            testbed.start_mesh(tools=_build_rest_tools(upstream)), "data", "text"
        ),
        "A shared computer, through its tunnel": _build_mcp_measurement(
            _start_tunnel(testbed, upstream)
        ),
        "`tu serve FILE`": _build_mcp_measurement(_start_tu_serve(testbed), "result"),
        "gRPC client, shared stream": lambda: run(
            _measure_grpc(_run_with_stream, default_mesh.service.address)
        ),
        "gRPC client, unary": lambda: run(
            _measure_grpc(_run_with_unary, default_mesh.service.address)
        ),
        "stdio client, `tooluniverse-smcp-stdio`": lambda: run(
            _measure_stdio(stdio_command, connected_env, "up_")
        ),
        "stdio client, FastMCP proxy": lambda: run(
            _measure_stdio(proxy, testbed.create_home(), "")
        ),
    }
    for name, rounds in measure_interleaved(variants, 3).items():
        for index, (column, unit) in enumerate(_COLUMNS.items()):
            yield Row(name, unit, [values[index] for values in rounds], column=column)


async def _measure_columns(call_tool):
    """Returns one value per column. `call_tool(name, arguments)` returns the tool's text."""

    async def call_echo(number):
        assert await call_tool("echo", {"text": f"<{number}>"}) == f"<{number}>"

    async def call_blob(_number):
        assert await call_tool("blob", {"size": _RESULT_BYTES}) == get_expected_blob(_RESULT_BYTES)

    serial_run, concurrent_run = (
        await run_warmed_load(call_echo, 1, 0.3),
        await run_warmed_load(call_echo, CALLERS, 0.7),
    )
    return (
        serial_run.median * 1e3,
        concurrent_run.per_second,
        (await generate_load(call_blob, 1, calls=9)).median * 1e3,
    )


def _build_mcp_measurement(server, *path):
    """`path` is the sequence of keys to the text, if the result is a JSON object."""

    async def call_tool(client, name, arguments):
        text = await client.call_for_text(server.prefix + name, arguments)
        return reduce(getitem, path, decode(text)) if path else text

    return partial(
        run_with_client, server, lambda client: _measure_columns(partial(call_tool, client))
    )


async def _measure_stdio(command, env, prefix):
    async with StdioClient(command, env) as client:
        return await _measure_columns(
            lambda name, arguments: client.call_for_text(prefix + name, arguments)
        )


async def _measure_grpc(transport, address):
    async def measure_transport(invoke):
        async def call_tool(name, arguments):
            outcome = await invoke(f"up_{name}", encode(arguments))
            return decode(outcome.result.json)["content"][0]["text"]

        return await _measure_columns(call_tool)

    return await transport(address, measure_transport)


async def _run_with_stream(address, probe):
    client = InvokerClient(address)
    try:
        return await probe(lambda tool, arguments: client.invoke(Call(tool, arguments, LOCAL)))
    finally:
        await client.close()


async def _run_with_unary(address, probe):
    async def invoke_tool(tool, arguments):
        return read_outcome(await stub.Invoke(InvokeRequest(tool=tool, arguments=arguments)))

    async with grpc.aio.insecure_channel(address) as channel:
        stub = InvokerStub(channel)
        return await probe(invoke_tool)


def _build_rest_tools(upstream):
    return [
        {
            "name": tool["name"],
            "type": "BaseRESTTool",
            "description": tool["description"],
            "parameter": tool["inputSchema"],
            "fields": {"endpoint": f"{upstream.origin}/rest/{tool['name']}"},
        }
        for tool in TOOLS
    ]


def _start_server(testbed, build_command, prefix=""):
    port, env = find_free_port(), testbed.create_home() | {"PYTHONPATH": str(ROOT)}
    process = testbed.start(*build_command(port), env=env, cwd=env["HOME"]).wait_for_port(port)
    return Server("Mesh", f"http://127.0.0.1:{port}/mcp", [process], prefix)


def _start_slow_path(testbed, upstream):
    script = PROGRAMS / "slow_path.py"
    return _start_server(testbed, lambda port: (sys.executable, script, port, upstream.url), "up_")


def _start_tu_serve(testbed):
    return _start_server(
        testbed, lambda port: (TU, "serve", PROGRAMS / "served_tools.py", "--port", port)
    )


def _start_tunnel(testbed, upstream):
    mesh = testbed.start_mesh()
    computer_key = testbed.run_command(
        TU, "key", "create", "lab", "--role", "computer", env=mesh.env
    ).strip()
    caller_key = testbed.run_command(
        TU, "key", "create", "caller", "--allow", "gpu_*", env=mesh.env
    ).strip()
    mesh = replace(mesh, prefix="gpu_", key=caller_key).wait_for_tools()
    share_arguments = (
        "serve",
        "--forward",
        upstream.url,
        "--name",
        "gpu",
        "--service",
        mesh.origin,
    )
    testbed.start(
        TU, *share_arguments, env=testbed.create_home() | {"TOOLUNIVERSE_SERVICE_KEY": computer_key}
    )
    return mesh.wait_for_tools("gpu_")
