"""Three clients call a real FastMCP server through a registry, an invoker and a bridge."""

import json
import subprocess
import sys

import fastmcp
import pytest

from tests.support.bridge_client import wait_until_listed
from tests.support.mesh import start_cluster
from tests.support.npm_packages import NODE_DIRECTORY, build_node_command
from tests.support.processes import ROOT, Processes, find_free_port
from tooluniverse import ToolUniverse

VALUE = {"id": 9007199254740993, "ratio": 1.0, "nested": [{"one": 1}], "text": "Zürich 東京 🧬"}
BLOB_BYTES = 10_000_000


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    directory, port = tmp_path_factory.mktemp("clients"), find_free_port()
    with Processes(directory) as processes:
        upstream = processes.start(sys.executable, ROOT / "tests/support/fastmcp_upstream.py", port)
        cluster = start_cluster(processes, home=directory / "home")
        upstream.wait_for_port(port)
        connect_result = cluster.run_tu(
            "connect", f"http://127.0.0.1:{port}/both/mcp", "--name", "real"
        )
        assert connect_result.returncode == 0, connect_result.stderr
        wait_until_listed(cluster.mcp_url, "real_echo")
        yield cluster


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_the_fastmcp_client_gets_values_unchanged(cluster, mode):
    async with fastmcp.Client(cluster.mcp_url, mode=mode) as client:
        echo_result = await client.call_tool_mcp("real_echo", {"value": VALUE})
        blob = await client.call_tool_mcp("real_blob", {"size": BLOB_BYTES})

    assert repr(echo_result.structured_content) == repr(VALUE)
    assert blob.content[0].text == "x" * BLOB_BYTES


def test_the_typescript_sdk_gets_values_unchanged(cluster):
    node, _ = build_node_command("sdk", "package.json")
    command = [
        node,
        NODE_DIRECTORY / "call.js",
        cluster.mcp_url,
        json.dumps(VALUE),
        str(BLOB_BYTES),
    ]

    result = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=90)

    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert "real_echo" in report["tools"]
    assert repr(json.loads(report["echoed"])) == repr(VALUE)
    assert report["whole"]


def test_python_sdk_gets_values_unchanged(cluster):
    with ToolUniverse(mesh=cluster.invoker.address) as tu:
        echo_result = tu.run_one_function({"name": "real_echo", "arguments": {"value": VALUE}})
        blob = tu.run_one_function({"name": "real_blob", "arguments": {"size": BLOB_BYTES}})

    assert repr(echo_result) == repr(VALUE)
    assert blob == {"result": "x" * BLOB_BYTES}
