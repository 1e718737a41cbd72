"""The MCP project's reference stdio servers, imported from an `mcpServers` file."""

import json
import subprocess

import fastmcp
import pytest

from tests.support.bridge_client import wait_until_listed
from tests.support.mesh import start_tu_up
from tests.support.npm_packages import NODE_DIRECTORY, build_node_command
from tests.support.processes import Processes
from tests.support.waiting import wait_until_async

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def files_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("files")


@pytest.fixture(scope="module")
def node(tmp_path_factory, files_directory):
    program, everything_script = build_node_command("server-everything")
    _, filesystem_script = build_node_command("server-filesystem")
    servers = {
        "everything": {"command": program, "args": [everything_script]},
        "files": {"command": program, "args": [filesystem_script, str(files_directory)]},
    }
    work_directory = tmp_path_factory.mktemp("reference")
    (work_directory / "desktop.json").write_text(json.dumps({"mcpServers": servers}))
    with Processes(work_directory) as processes:
        node = start_tu_up(processes, work_directory / "desktop.json", home=work_directory / "home")
        for tool in ("everything_echo", "files_write_file"):
            wait_until_listed(node.mcp_url, tool)
        yield node


@pytest.fixture(params=["auto", "legacy"])
async def client(request, node):
    async with fastmcp.Client(node.mcp_url, mode=request.param) as client:
        yield client


async def test_server_everything_returns_text_images_links_progress_and_prompts(client):
    async def call_tool(name, progress_handler=None, **arguments):
        return await client.call_tool(
            f"everything_{name}", arguments, progress_handler=progress_handler
        )

    steps = []

    async def on_progress(progress, *_):
        steps.append(progress)

    assert "東京" in (await call_tool("echo", message="東京")).content[0].text
    assert "image" in {block.type for block in (await call_tool("get-tiny-image")).content}
    assert (await call_tool("get-structured-content", location="Chicago")).structured_content
    link = (await call_tool("get-resource-links", count=1)).content[-1]
    assert await client.read_resource(link.uri)
    await call_tool("trigger-long-running-operation", on_progress, duration=0.2, steps=2)
    await wait_until_async(lambda: steps == [1, 2])
    assert (await client.get_prompt("everything_simple-prompt")).messages


async def test_server_filesystem_writes_and_reads_inside_its_directory(client, files_directory):
    path = files_directory / "note.txt"

    await client.call_tool("files_write_file", {"path": str(path), "content": "Zürich"})
    read_result = await client.call_tool("files_read_text_file", {"path": str(path)})
    error_result = await client.call_tool_mcp("files_read_text_file", {"path": f"{path}.missing"})

    assert read_result.content[0].text == path.read_text(encoding="utf-8") == "Zürich"
    assert error_result.is_error


def run_capable_client(target, calls=(), root="file:///workspace", key=""):
    """Returns the tools and the result texts that the TypeScript SDK's client gets."""
    program, _ = build_node_command("sdk", "package.json")
    command = [program, NODE_DIRECTORY / "interact.js", target, json.dumps(calls), root, key]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=90)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_server_everything_offers_a_capable_client_the_same_tools_as_directly(node):
    direct_tools = run_capable_client(json.dumps(build_node_command("server-everything")))["tools"]

    mesh_tools = run_capable_client(node.mcp_url)["tools"]

    direct_schemas = {f"everything_{tool['name']}": tool["inputSchema"] for tool in direct_tools}
    assert "everything_trigger-url-elicitation" in direct_schemas
    assert direct_schemas == {
        tool["name"]: tool["inputSchema"]
        for tool in mesh_tools
        if tool["name"].startswith("everything_")
    }


def test_server_everything_gets_input_from_the_client_and_runs_its_task_only_tool(node):
    cases = [
        ("trigger-elicitation-request", {}, "Name: Rosalind"),
        ("trigger-url-elicitation", {"url": f"{node.url}/consent"}, "User completed"),
        ("trigger-sampling-request", {"prompt": "brca1"}, "BRCA1"),
        ("get-roots-list", {}, "file:///workspace"),
        ("simulate-research-query", {"topic": "python", "ambiguous": True}, "python (snake)"),
    ]
    calls = [(f"everything_{tool}", arguments) for tool, arguments, _ in cases]

    texts = run_capable_client(node.mcp_url, calls)["texts"]

    for (_, _, expected_text), text in zip(cases, texts, strict=True):
        assert expected_text in text


def test_server_filesystem_keeps_its_directories_whatever_roots_the_client_has(processes, tmp_path):
    allowed_directory, client_directory = tmp_path / "allowed", tmp_path / "client"
    for directory in (allowed_directory, client_directory):
        directory.mkdir()
        (directory / "note.txt").write_text(f"Text in {directory.name}")
    command = [*build_node_command("server-filesystem"), str(allowed_directory)]
    (tmp_path / "mesh.yaml").write_text(
        json.dumps({"upstreams": [{"name": "files", "command": command}]})
    )
    node = start_tu_up(processes, tmp_path / "mesh.yaml")
    wait_until_listed(node.mcp_url, "files_write_file")
    calls = [
        ("files_read_text_file", {"path": str(directory / "note.txt")})
        for directory in (allowed_directory, client_directory) * 3
    ]

    # The first caller may get the subprocess that listed the tools. The second caller's first call
    # starts one, which requests the roots while that call is pending.
    for name in ("first", "second"):
        key = node.run_tu("key", "create", name).stdout.strip()
        wait_until_listed(node.mcp_url, "files_write_file", key)
        texts = run_capable_client(node.mcp_url, calls, client_directory.as_uri(), key)["texts"]

        assert texts[::2] == ["Text in allowed"] * 3
        assert all("Access denied" in text for text in texts[1::2]), texts
