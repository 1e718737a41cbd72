"""Health and its cause in `tu status` and the metrics, for real MCP and REST upstreams."""

import contextlib
import json
import os
import pty
import subprocess
import time
from types import SimpleNamespace

import pytest
from aiohttp import web
from playwright.sync_api import expect

from tests.support.browser import get_button, launch_chromium, sign_in
from tests.support.mesh import start_tu_up
from tests.support.processes import TU, Processes
from tests.support.telemetry import Scrape
from tests.support.throttling_upstream import build_throttling_upstream
from tests.support.upstream import MockUpstream, build_upstream_command, echo, fail, hang
from tests.support.waiting import wait_until
from tooluniverse import ToolUniverse

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    """The upstreams `mcp`, `sub` (stdio), and one for the REST tool `lookup`."""
    directory = tmp_path_factory.mktemp("health")
    with Processes(directory) as processes:
        mcp, rest = (processes.enter_context(MockUpstream(echo)) for _ in range(2))
        upstreams = [
            {"name": "mcp", "url": mcp.url},
            {"name": "sub", "command": build_upstream_command()},
        ]
        lookup = {"name": "lookup", "type": "BaseRESTTool", "fields": {"endpoint": rest.url}}
        (directory / "mesh.yaml").write_text(json.dumps({"upstreams": upstreams}))
        (directory / "tools.json").write_text(json.dumps([lookup]))
        files = directory / "mesh.yaml", directory / "tools.json"
        node = start_tu_up(processes, *files, home=directory / "home")
        admin_key = (directory / "home/admin.key").read_text().strip()
        with ToolUniverse(mesh=node.address, token=admin_key) as universe:
            wait_until(lambda: all(each["tools"] for each in universe.status()["upstreams"]))
            yield SimpleNamespace(node=node, universe=universe, mcp=mcp, rest=rest)


def build_responder(status):
    async def send_response(request):
        return web.json_response({"note": "response body"}, status=status)

    return send_response


def send_calls(mesh, tool, count, **options):
    return mesh.universe.run([{"name": tool, "arguments": {}}] * count, **options)


def get_status(mesh, transport):
    return next(u for u in mesh.universe.status()["upstreams"] if u["transport"] == transport)


def assert_is_down(mesh, transport, cause, error):
    name = get_status(mesh, transport)["name"]
    upstreams = json.loads(mesh.node.run_tu("status", "--json").stdout)["upstreams"]
    (status,) = (each for each in upstreams if each["name"] == name)
    assert (status["health"], status["cause"]) == ("down", cause)
    assert error in status["cause_detail"]
    assert f"{name}:\n  {cause}: " in mesh.node.run_tu("status").stdout
    scrape = Scrape.from_port(mesh.node.ops_port)
    assert scrape.get_total("upstream_health", upstream=name, health="down", cause=cause) == 1
    assert scrape.get_total("upstream_failures_total", upstream=name) >= 10
    assert error not in scrape.text


def test_mcp_upstream_that_rejects_its_credential_is_down_until_it_accepts_it(mesh):
    send_calls(mesh, "mcp_echo", 20)
    mesh.mcp.intercept = build_responder(401)
    send_calls(mesh, "mcp_echo", 10)
    assert_is_down(mesh, "http", "unauthorized", "HTTP 401")
    mesh.mcp.intercept = None
    wait_until(lambda: get_status(mesh, "http")["health"] == "up", timeout=15)


def test_rest_upstream_that_rejects_its_credential_is_down_until_a_call_succeeds(mesh):
    mesh.rest.intercept = build_responder(401)
    send_calls(mesh, "lookup", 10)
    assert_is_down(mesh, "rest", "unauthorized", "response body")
    mesh.rest.intercept = build_responder(200)
    send_calls(mesh, "lookup", 1)
    assert get_status(mesh, "rest")["health"] == "up"


def test_subprocess_that_returns_only_errors_is_down(mesh):
    send_calls(mesh, "sub_fail", 10)
    assert_is_down(mesh, "stdio", "tool_error", "It failed.")


@pytest.mark.parametrize(("transport", "tool"), [("http", "mcp_echo"), ("rest", "lookup")])
def test_stopped_upstream_is_up_after_a_restart_without_calls(mesh, transport, tool):
    mesh.rest.intercept = build_responder(200)
    server = mesh.mcp if transport == "http" else mesh.rest
    send_calls(mesh, tool, 1)
    server.run(server.stop())
    send_calls(mesh, tool, 5, timeout=0.2)
    wait_until(lambda: get_status(mesh, transport)["health"] == "down")
    assert get_status(mesh, transport)["cause"] == "unreachable"
    server.run(server.start())
    wait_until(lambda: get_status(mesh, transport)["health"] == "up", timeout=15)


def test_run_shows_the_recovery_wait_on_a_terminal_and_in_its_report(mesh):
    send_calls(mesh, "mcp_echo", 1)
    mesh.mcp.run(mesh.mcp.stop())
    primary, secondary = pty.openpty()
    command = [TU, "run", "mcp_echo", "--explain", "--mesh", mesh.node.address]
    env = os.environ | mesh.node.env | {"TERM": "xterm"}
    with (
        os.fdopen(primary, "rb", buffering=0) as terminal,
        subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=secondary) as process,
    ):
        os.close(secondary)
        output = b""
        while b"Waiting for upstream 'mcp' to recover." not in output:
            output += terminal.read(4096)
        assert "1 call waiting for recovery" in mesh.node.run_tu("status").stdout
        mesh.mcp.run(mesh.mcp.start())
        # On Linux, a read fails with EIO once the other end is closed.
        with contextlib.suppress(OSError):
            while chunk := terminal.read(4096):
                output += chunk
    assert process.returncode == 0
    assert b" ms (recovery " in output.rpartition(b"\r\x1b[K")[2]
    scrape = Scrape.from_port(mesh.node.ops_port)
    assert scrape.get_total("recovery_wait_seconds_count", upstream="mcp") >= 1


def test_status_metrics_and_console_show_limits_and_ejections(processes, tmp_path):
    limited = processes.enter_context(build_throttling_upstream())
    working, broken = (processes.enter_context(MockUpstream()) for _ in range(2))
    expired = processes.enter_context(MockUpstream(echo))
    working.add_tool(echo)
    broken.add_tool(fail, name="echo")
    upstreams = [
        {"name": "limited", "url": limited.url, "policy": {"max_concurrency": 7}},
        {"name": "pool", "urls": [working.url, broken.url]},
        {"name": "expired", "url": expired.url},
    ]
    (tmp_path / "mesh.yaml").write_text(json.dumps({"upstreams": upstreams}))
    node = start_tu_up(processes, tmp_path / "mesh.yaml", home=tmp_path / "home")
    admin_key = (tmp_path / "home/admin.key").read_text().strip()
    with ToolUniverse(mesh=node.address, token=admin_key) as universe:
        universe.run([{"name": f"limited_{name}"} for name in ["metered"] * 4 + ["paused"]])
        universe.run({"name": "expired_echo"})
        expired.intercept = build_responder(401)
        universe.run([{"name": "expired_echo"}] * 3)
        wait_until(
            lambda: universe.run({"name": "pool_echo"}, explain=True).report.ejected, timeout=60
        )
    text = node.run_tu("status").stdout
    assert "7 (fixed)" in text
    assert f"{limited.url}: metered: learned rate limit 1/s" in text
    assert f"{limited.url}: paused: paused for " in text
    assert f"{broken.url}: ejected for echo" in text
    report = node.run_tu("run", "pool_echo", "--explain", "--mesh", node.address).stderr
    assert f"ejected: {broken.url}" in report
    scrape = Scrape.from_port(node.ops_port)
    assert scrape.get_total("learned_rate", upstream="limited", endpoint="0") == 1
    assert 100 < scrape.get_total("pause_seconds", upstream="limited") <= 300
    assert scrape.get_total("ejected_tools", upstream="pool") == 1
    with launch_chromium() as browser:
        page = browser.new_page(base_url=f"{node.url}/console/")
        sign_in(page, admin_key)
        for note in ("fixed limit 7", "limit 1/s", "paused: paused for", "Ejected for echo"):
            expect(page.locator("table").first).to_contain_text(note, timeout=30_000)
        expect(page.locator(".cause.danger")).to_contain_text("HTTP 401")
        page.goto("#/tools/pool_echo")
        get_button(page, "Run").click()
        expect(page.locator(".result")).to_contain_text(f"ejected: {broken.url}", timeout=30_000)


def test_embedded_status_does_not_keep_a_discovery_error_after_a_recovery():
    upstream = MockUpstream(echo)
    with ToolUniverse() as universe:
        universe.load_mcp_tools([upstream.url])
        (status,) = universe.status()["upstreams"]
        assert (status["health"], status["cause"]) == ("down", "discovery_failed")
        with upstream:
            (status,) = universe.status()["upstreams"]
    assert (status["health"], status["problems"], status["tools"]) == ("up", [], 1)


def test_embedded_status_does_not_wait_for_an_upstream_that_hangs():
    upstream = MockUpstream(echo)
    with ToolUniverse() as universe:
        universe.load_mcp_tools([upstream.url])
        upstream.intercept = lambda request: hang()
        with upstream:
            started_at = time.monotonic()
            (status,) = universe.status()["upstreams"]
            assert time.monotonic() - started_at < 6
    assert (status["health"], status["cause"]) == ("down", "discovery_failed")


STREAMING_TOOL = """
from tooluniverse import BaseTool, register_tool

@register_tool("Generator", config={"name": "generate", "description": "Generates text."})
class Generator(BaseTool):
    def run(self, arguments, stream_callback=None):
        return {"is_streamed": stream_callback is not None}
"""


@pytest.mark.parametrize("is_embedded", [True, False])
def test_run_on_a_terminal_does_not_enable_a_tools_streaming(processes, tmp_path, is_embedded):
    (path := tmp_path / "home/tools/generate_tool.py").parent.mkdir(parents=True)
    path.write_text(STREAMING_TOOL)
    command, env = [TU, "run", "generate"], os.environ | {"TERM": "xterm"}
    if not is_embedded:
        node = start_tu_up(processes, path, home=tmp_path / "node")
        command, env = [*command, "--mesh", node.address], env | node.env
    primary, secondary = pty.openpty()
    with os.fdopen(primary, "rb"), os.fdopen(secondary, "wb") as terminal:
        output = subprocess.check_output(command, env=env, stderr=terminal)
    assert json.loads(output) == {"is_streamed": False}
