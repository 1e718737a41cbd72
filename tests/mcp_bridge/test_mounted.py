import asyncio
import subprocess
import sys

import aiohttp
import fastmcp
from fastapi import FastAPI
from starlette.testclient import TestClient

from mcp_bridge.bridge import Bridge, BridgeOptions
from mesh_core.runtime.http_server import HttpServer
from tests.support.bridge_client import BridgedMesh, RawClient
from tests.support.processes import find_free_port
from tests.support.upstream import STANDARD_TOOLS, MockUpstream

TOOLS_SOURCE = """
@remote_tool
def to_uppercase(text: str):
    if not text:
        raise ValueError("`text` is empty.")
    return {"text": text.upper()}
"""


def build_mounted_app(mesh, directory):
    mesh.load_functions(directory, TOOLS_SOURCE)
    options = BridgeOptions(rest_routes=True, private_callers=True)
    app = FastAPI()
    app.mount("/mcp", Bridge(mesh.service, None, options).app)
    return app


async def test_mounted_bridge_serves_mcp_and_rest_without_lifespan_events(mesh, tmp_path):
    server = HttpServer(build_mounted_app(mesh, tmp_path), "127.0.0.1", 0)
    await server.start()
    mesh.push_async_callback(server.stop, 0)
    url = f"http://127.0.0.1:{server.port}/mcp"
    http = await mesh.enter_async_context(aiohttp.ClientSession())

    async def post_tool_call(name, body):
        async with http.post(f"{url}/tools/{name}", data=body) as response:
            return response.status, await response.json()

    responses = await asyncio.gather(
        *(post_tool_call("to_uppercase", b'{"text":"hi"}') for _ in range(3))
    )
    assert responses == [(200, {"text": "HI"})] * 3
    for name, body, status, reason in [
        ("to_uppercase", b'{"text":""}', 422, "tool_error"),
        ("to_uppercase", b"", 400, "invalid_arguments"),
        ("to_uppercase", b"{", 400, "invalid_arguments"),
        ("to_uppercase", b"[]", 400, "invalid_arguments"),
        ("whisper", b"{}", 404, "unknown_tool"),
    ]:
        actual_status, error = await post_tool_call(name, body)
        assert (actual_status, error["error_details"]["details"]["reason"]) == (status, reason)
    async with http.get(f"{url}/tools") as response:
        assert [tool["name"] for tool in (await response.json())["tools"]] == ["to_uppercase"]
    for mode in ("auto", "legacy"):
        async with fastmcp.Client(url, mode=mode) as client:
            assert (await client.call_tool("to_uppercase", {"text": "a"})).data == {"text": "A"}


async def test_notification_stream_does_not_block_shutdown_of_an_external_uvicorn(processes):
    port = find_free_port()
    program = (
        "import uvicorn; from invoker_service.service import InvokerService;"
        " from mcp_bridge.bridge import Bridge;"
        f" uvicorn.run(Bridge(InvokerService()).app, port={port})"
    )
    process = processes.start(sys.executable, "-c", program).wait_for_port(port)

    async with aiohttp.ClientSession() as http:
        stream = await RawClient(http, f"http://127.0.0.1:{port}/mcp").listen()
        process.terminate()
        assert "result" in await stream.read_message()
        process.wait_for(lambda: "Finished server process" in process.output)


def test_mcp_libraries_are_not_imported_before_the_first_mcp_request():
    program = """
import asyncio, sys
from invoker_service.service import InvokerService
from mcp_bridge.bridge import Bridge

async def main():
    async with Bridge(InvokerService()).run(preload=False):
        print(sorted({"fastmcp", "mcp", "mcp_types"} & set(sys.modules)))

asyncio.run(main())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"


def test_bridge_restarts_on_each_new_event_loop(tmp_path):
    client = TestClient(build_mounted_app(BridgedMesh(), tmp_path))

    for _ in range(2):
        assert client.post("/mcp/tools/to_uppercase", json={"text": "a"}).json() == {"text": "A"}
        assert len(client.get("/mcp/tools").json()["tools"]) == 1


def test_bridge_starts_from_lifespan_events(tmp_path):
    mesh = BridgedMesh()
    mesh.load_functions(tmp_path, TOOLS_SOURCE)
    options = BridgeOptions(rest_routes=True, private_callers=True)

    with TestClient(Bridge(mesh.service, None, options).app) as client:
        assert client.post("/mcp/tools/to_uppercase", json={"text": "a"}).json() == {"text": "A"}


async def test_rest_route_returns_an_mcp_tool_value_unwrapped(mesh):
    await mesh.start_upstream(MockUpstream(*STANDARD_TOOLS))
    frontend = await mesh.start_bridge(rest_routes=True)

    async with frontend.http.post(f"{frontend.url}/tools/echo", json={"a": 1}) as response:
        assert await response.json() == {"a": 1}


async def test_rest_routes_are_disabled_by_default(mesh):
    frontend = await mesh.start_bridge()

    async with frontend.http.get(f"{frontend.url}/tools") as response:
        assert response.status == 404
