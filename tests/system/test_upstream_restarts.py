"""Calls succeed and run exactly once after a real MCP server restarts."""

import signal
import sys

import fastmcp
import pytest

from tests.support.mesh import start_tu_up
from tests.support.npm_packages import NODE_DIRECTORY, build_node_command
from tests.support.processes import ROOT, find_free_port
from tests.support.sdk import build_call, write_file
from tooluniverse import ToolUniverse

pytestmark = pytest.mark.slow

FASTMCP_SERVER = """
    import sys
    from tests.support.fastmcp_upstream import serve_http, server

    @server.tool
    def commit() -> str:
        with open(sys.argv[2], "a") as log:
            print("run", file=log)
        return "done"

    serve_http(int(sys.argv[1]))
"""


@pytest.mark.filterwarnings("ignore::tooluniverse.ResultWarning")
@pytest.mark.parametrize("path", ["/both/mcp", "/legacy/mcp", "/old/sse", "/typescript"])
async def test_calls_after_a_restart_succeed_and_run_once(processes, tmp_path, path):
    port, log = find_free_port(), tmp_path / "runs"
    if path == "/typescript":
        command = [
            build_node_command("sdk", "package.json")[0],
            NODE_DIRECTORY / "counter_server.js",
        ]
    else:
        command = [sys.executable, write_file(tmp_path / "server.py", FASTMCP_SERVER)]

    def start_server():
        return processes.start(*command, port, log, env={"PYTHONPATH": str(ROOT)}).wait_for_port(
            port
        )

    server = start_server()
    upstream = {"name": "up", "url": f"http://127.0.0.1:{port}{path}"}
    upstream |= {"transport": "sse"} if path.endswith("sse") else {}
    node = start_tu_up(processes, write_file(tmp_path / "mesh.yaml", {"upstreams": [upstream]}))
    # An API key's session has no notification stream that would detect the restart.
    key = node.run_tu("key", "create", "agent").stdout.strip()
    # An embedded SDK has its own sessions, and nothing watches them.
    with ToolUniverse() as embedded_sdk:
        embedded_sdk.load_tools()
        async with fastmcp.Client(node.mcp_url, auth=key) as client:
            for restart_count in range(3):
                mcp_result = await client.call_tool_mcp("up_commit", {})
                sdk_result = await embedded_sdk.run_one_function_async(
                    build_call("up_commit"), explain=True
                )

                assert (mcp_result.content[0].text, sdk_result.ok) == ("done", True)
                is_reset = restart_count > 0 and path != "/both/mcp"
                assert (len(mcp_result.content), len(sdk_result.warnings)) == (
                    1 + is_reset,
                    is_reset,
                )
                server.stop(signal.SIGKILL)
                server = start_server()

    assert len(log.read_text().split()) == 6
