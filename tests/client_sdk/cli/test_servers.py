import json
import shlex
import signal
import socket
import subprocess
from pathlib import Path

import pytest
import trustme
from fastmcp import Client
from fastmcp.client.transports import StdioTransport

from tests.support.bridge_client import RawClient
from tests.support.certificates import write_identity
from tests.support.mesh import start_cluster, start_tu_up
from tests.support.processes import ROOT, TU, find_free_port, run_tu
from tests.support.upstream import MockUpstream, Status, echo, sleep
from tests.support.waiting import wait_until_async

EXAMPLES = ROOT / "examples/tools.py"


async def test_up_banner_examples_work_and_sigint_stops_it_cleanly(processes):
    node = start_tu_up(processes, EXAMPLES, "--audit", "off", "--log-level", "warning")
    lines = [line.strip() for line in node.output.splitlines()]
    config = json.loads(next(line for line in lines if "mcpServers" in line))
    async with Client(config) as client:
        assert len(await client.list_tools()) == 4
    call = shlex.split(next(line for line in lines if " run " in line))
    assert json.loads(subprocess.check_output(call))["reverse_complement"] == "TACAATGGCCAT"
    assert f"--mesh {node.address}" in run_tu("run", "analyse_dna").stderr
    initial_output = node.output
    assert (node.stop(signal.SIGINT), node.output) == (0, initial_output)


def test_exposed_mesh_does_not_log_a_sign_in_link(processes):
    node = start_tu_up(processes, "--public-url", "https://mesh.example")
    assert "https://mesh.example/console/" in node.output
    assert "sign-in" not in node.output


@pytest.mark.slow
async def test_running_node_applies_connections_and_api_keys_and_reports_failures(processes, http):
    node = start_tu_up(processes)
    client = RawClient(http, node.mcp_url)
    with MockUpstream(echo) as upstream:

        @upstream.add_tool
        async def fail_request():
            raise Status(500)

        run_tu("connect", upstream.url, "--name", "up")
        await wait_until_async(client.list_tools, timeout=2)
        await client.call("up_fail_request")
        assert (
            "up_fail_request\toutcome_unknown\tUpstream 'up' returned HTTP 500"
            in run_tu("status").stdout
        )

        authenticated_client = RawClient(
            http, node.mcp_url, token=run_tu("key", "create", "k").stdout.strip()
        )

        async def has_statuses(*expected):
            responses = [await caller.call("up_echo") for caller in (client, authenticated_client)]
            return tuple(response.status for response in responses) == expected

        await wait_until_async(lambda: has_statuses(401, 200), timeout=2)
        run_tu("key", "revoke", "k")
        await wait_until_async(lambda: has_statuses(401, 401), timeout=2)


@pytest.mark.slow
async def test_sigterm_fails_readiness_and_drains_a_call(processes, http):
    with MockUpstream(sleep) as upstream:
        run_tu("connect", upstream.url, "--name", "up")
        node = start_tu_up(processes)
        stream = await RawClient(http, node.mcp_url).open_stream(
            "tools/call",
            name="up_sleep",
            arguments={"seconds": 1.5, "steps": 2},
            _meta={"progressToken": 1},
        )
        node.process.terminate()
        await wait_until_async(lambda: not node.is_ready())
        while "result" not in (message := await stream.read_message()):
            pass
    assert message["result"]["content"][0]["text"] == "slept"
    assert node.process.wait(30) == 0


@pytest.mark.parametrize(
    "command",
    [
        ("up", ROOT / "examples/mesh.yaml", "--port"),
        ("registry", "--grpc-port"),
        ("serve", EXAMPLES, "--port"),
    ],
    ids=lambda command: command[0],
)
def test_port_in_use_prints_one_line_and_stores_nothing(home, command):
    ports = {f"TOOLUNIVERSE_PORT_{name}": str(find_free_port()) for name in ("GRPC", "OPS")}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        result = run_tu(*command, port, env=ports)
    [line] = result.stderr.splitlines()
    assert (result.returncode, str(port) in line, home.exists()) == (2, True, False)


def test_non_loopback_host_requires_tls_or_allow_plaintext():
    result = run_tu("up", "--host", "0.0.0.0")
    assert (result.returncode, "--allow-plaintext" in result.stderr) == (2, True)


async def test_promise_3_the_last_valid_config_is_served_while_the_registry_is_down(
    processes, http
):
    cluster = start_cluster(processes)
    with MockUpstream(echo) as upstream:
        cluster.run_tu("connect", upstream.url, "--name", "up")
        client = RawClient(
            http, cluster.mcp_url, token=cluster.run_tu("key", "create", "k").stdout.strip()
        )

        async def can_call_tool():
            response = await client.call("up_echo", {"n": 1})
            return response.status == 200 and b'"structuredContent":{"n":1}' in response.body

        await wait_until_async(can_call_tool)
        cluster.registry.stop(signal.SIGKILL)
        connect_result = cluster.run_tu("connect", upstream.url, "--name", "other")
        assert (connect_result.returncode, cluster.registry.address in connect_result.stderr) == (
            1,
            True,
        )
        assert await can_call_tool() and "up_echo" in await client.list_tools()
        assert cluster.invoker.is_ready() and cluster.bridge.is_ready()

        cluster.registry.start()
        cluster.run_tu("disconnect", "up")

        async def is_tool_removed():
            return not await client.list_tools()

        await wait_until_async(is_tool_removed)


async def test_serve_exposes_only_its_files_and_stores_nothing(processes, http, home):
    port, env = find_free_port(), {"TOOLUNIVERSE_API_TOKEN": "open-sesame"}
    processes.start(TU, "serve", EXAMPLES, "--port", port, "--workers", 2, env=env).wait_for_port(
        port
    )
    url = f"http://127.0.0.1:{port}/mcp"
    assert (await RawClient(http, url).request("tools/list")).status == 401
    assert len(await RawClient(http, url, token="open-sesame").list_tools()) == 4
    assert not home.exists()


@pytest.mark.parametrize(
    ("command", "tool_count"),
    [
        (["tu", "serve"], 5),
        pytest.param(["tooluniverse"], 5, marks=pytest.mark.slow),
        (["tooluniverse-smcp-stdio", "--exclude-tools", "up_sleep", "--max-workers", "5"], 1),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
async def test_the_stdio_commands_serve_saved_connections(home, command, tool_count):
    program, *arguments = command
    env = {"TOOLUNIVERSE_HOME": str(home)}
    transport = StdioTransport(str(Path(TU).with_name(program)), arguments, env, keep_alive=False)
    with MockUpstream(echo, sleep) as upstream:
        run_tu("connect", upstream.url, "--name", "up")
        async with Client(transport) as client:
            assert len(await client.list_tools()) == tool_count
            call = ("up_echo", {"n": 1})
            if tool_count == 5:
                call = ("execute_tool", {"tool_name": call[0], "arguments": call[1]})
            assert json.loads((await client.call_tool(*call)).content[0].text) == {"n": 1}


async def test_stdout_contains_only_json_rpc_when_tools_print(processes, home):
    (home / "tools").mkdir(parents=True)
    (home / "tools/printing_tool.py").write_text(
        "import os, tooluniverse\nprint('on import')\n"
        "@tooluniverse.remote_tool\ndef print_text() -> int:\n"
        "    print('on call')\n    return os.system('echo from a child')\n"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    server = processes.start(TU, "-v", "serve", "--full", **pipes)
    message, _ = RawClient(None, "").build_request("tools/call", {"name": "print_text"})
    server.stdin.write(json.dumps(message).encode() + b"\n")
    server.stdin.flush()
    assert json.loads(server.stdout.readline())["result"]["structuredContent"] == {"result": 0}
    server.stdin.close()
    assert (server.stdout.read(), server.wait(30)) == (b"", 0)
    assert all(text in server.output for text in ("on import", "on call", "from a child"))


async def test_the_http_launcher_serves_compact_mode_at_mcp(processes, http):
    port = find_free_port()
    program = Path(TU).with_name("tooluniverse-smcp")
    processes.start(program, "--port", port, "--compact-mode").wait_for_port(port)
    assert "find_tools" in await RawClient(http, f"http://127.0.0.1:{port}/mcp").list_tools()


def test_local_commands_use_the_local_nodes_tls_settings_and_api_key(processes, tmp_path):
    tls_env = write_identity(tmp_path / "tls", trustme.CA(), "mesh.example.org")
    node = start_tu_up(processes, EXAMPLES, "--require-key", "--mutual-tls", env=tls_env)
    assert json.loads(run_tu("status", "--json").stdout)["total_tools"] == 4
    assert "analyse_dna" in run_tu("list", "--mesh", node.address).stdout
    other_env = tls_env | {"TOOLUNIVERSE_HOME": str(tmp_path / "other")}
    other_env["TOOLUNIVERSE_TLS_SERVER_NAME"] = "mesh.example.org"
    assert "needs an API key" in run_tu("list", "--mesh", node.address, env=other_env).stderr


async def test_serve_logs_the_line_at_which_a_tool_failed(processes, http, tmp_path):
    (file := tmp_path / "model.py").write_text(
        "import tooluniverse\n@tooluniverse.remote_tool\ndef get_score():\n    return 1 / 0\n"
    )
    server = processes.start(TU, "serve", file, "--port", port := find_free_port())
    server.wait_for_port(port)
    response = await RawClient(http, f"http://127.0.0.1:{port}/mcp").call("get_score")
    assert b"ZeroDivisionError" in response.body and b"model.py" not in response.body
    await wait_until_async(lambda: 'model.py", line 4' in server.output)


async def test_serve_on_a_wildcard_host_needs_no_token_and_prints_a_warning(processes, http):
    server = processes.start(
        TU, "serve", EXAMPLES, "--host", "0.0.0.0", "--port", port := find_free_port()
    )
    server.wait_for_port(port)
    assert len(await RawClient(http, f"http://127.0.0.1:{port}/mcp").list_tools()) == 4
    await wait_until_async(lambda: "Any other host with a private address" in server.output)
