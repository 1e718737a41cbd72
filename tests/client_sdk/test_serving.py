"""`SMCP` and `register_mcp_tool`. A server mounted in FastAPI is in `test_remote_tools`."""

import signal
import sys

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from fastmcp import Client
from fastmcp.client.transports import StdioTransport

from tests.support.processes import find_free_port
from tests.support.sdk import build_call, build_schema, write_file
from tooluniverse import SMCP, register_mcp_tool, remote_tool, start_mcp_server
from tooluniverse.exceptions import ConfigError
from tooluniverse.mcp_tool_registry import stop_mcp_server


def mount_in_fastapi(mcp, **options):
    app = FastAPI()
    app.mount("/mcp", mcp.app)
    app.mount("/other", FastAPI())
    return TestClient(app, follow_redirects=False, **options)


def test_server_starts_empty_and_accepts_tools_after_mounting():
    remote_tool(name="run_globally")(lambda: None)
    mcp = SMCP()
    with mount_in_fastapi(mcp) as client:
        assert client.get("/mcp/tools").json() == {"tools": []}

        @mcp.tool
        def echo_number(n: int):
            return {"n": n}

        response = client.post("/mcp/tools/echo_number", json={"n": 1})
        assert response.json() == echo_number(1)
        assert client.get("/other").status_code == 307
    with pytest.raises(ValueError, match="already has a tool named 'echo_number'"):
        mcp.tool("echo_number")(echo_number)


def test_public_client_requires_the_token(monkeypatch):
    # Only the ASGI scope's client address; the request stays in-process.
    public_client = {"client": ("8.8.8.8", 1)}
    with mount_in_fastapi(SMCP(), **public_client) as client:
        assert client.get("/mcp/tools").status_code == 401
    monkeypatch.setenv("TOOLUNIVERSE_API_TOKEN", "open-sesame")
    with mount_in_fastapi(SMCP(), base_url="https://tools.example", **public_client) as client:
        assert client.get("/mcp/tools").status_code == 401
        headers = {"Authorization": "Bearer open-sesame"}
        assert client.get("/mcp/tools", headers=headers).status_code == 200


async def test_mcp_client_can_call_an_smcp_server_over_stdio(tmp_path):
    program = """
        from tooluniverse import SMCP

        mcp = SMCP("noisy")

        @mcp.tool()
        def print_line():
            print("not for the protocol")
            return {"printed": True}

        mcp.run("stdio")
    """
    script = str(write_file(tmp_path / "server.py", program))
    transport = StdioTransport(
        sys.executable, [script], keep_alive=False, log_file=tmp_path / "log"
    )
    async with Client(transport) as client:
        assert (await client.call_tool("print_line")).structured_content == {"printed": True}


def test_registered_class_is_both_a_local_and_a_served_tool(universe):
    port = find_free_port()
    config = {
        "description": "Counts letters.",
        "parameter_schema": build_schema("text", text="string"),
    }

    @register_mcp_tool("length", config, {"host": "127.0.0.1", "port": port, "auto_start": True})
    class Length:
        def run(self, arguments):
            return {"length": len(arguments["text"])}

    try:
        assert universe.load_mcp_tools()["total_tools"] == 1
        universe.load_tools()
        assert universe.tools.length(text="abc") == universe.tools.mcp_length(text="abc")
        assert universe.get_required_parameters("mcp_length") == ["text"]
        with pytest.raises(ConfigError, match=f"Port {port}"):
            SMCP().start(port=port)
    finally:
        stop_mcp_server()


def test_start_mcp_server_serves_until_ctrl_c(universe, processes, tmp_path):
    port = find_free_port()
    program = f"""
        from tooluniverse import register_mcp_tool, start_mcp_server

        @register_mcp_tool(mcp_config={{"port": {port}}})
        class Ping:
            def run(self, arguments):
                return {{"pong": True}}

        start_mcp_server()
    """
    server = processes.start(sys.executable, write_file(tmp_path / "server.py", program))
    server.wait_for_port(port)
    universe.load_mcp_tools(f"http://127.0.0.1:{port}")
    assert universe.run(build_call("mcp_Ping")) == {"pong": True}
    assert (server.stop(signal.SIGINT), server.output) == (0, "")
    with pytest.raises(ConfigError, match="No tool is registered"):
        start_mcp_server()
