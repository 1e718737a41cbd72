"""HTTP upstreams that restart, or that reject every request."""

import asyncio
import signal
import sys
import time
from collections import Counter

import pytest
from aiohttp import web

# Otherwise the first failure imports it, which blocks the loop and distorts the timing.
import invoker_service.policies.breaker_states  # noqa: F401
from mesh_core.model.outcome import Reason, Success
from mesh_core.model.policy import Policy
from mesh_core.model.principal import LOCAL
from tests.support.open_loop import run_open_loop
from tests.support.processes import ROOT, find_free_port
from tests.support.records import build_caller
from tests.support.upstream import STANDARD_TOOLS, MockUpstream
from tests.support.waiting import wait_until_async

pytestmark = pytest.mark.slow

SERVER_CODE = """
import asyncio, sys
from starlette.responses import JSONResponse
from tests.support.fastmcp_upstream import serve_http, server

async def run(name: str) -> str:
    with open(sys.argv[2], "a") as log:
        log.write(name + "\\n")
    await asyncio.sleep(0.1)
    return name

@server.custom_route("/api/{name}", methods=["GET", "POST"])
async def handle_request(request):
    return JSONResponse({"name": await run(request.path_params["name"])})

server.tool(run, name="read", annotations={"idempotentHint": True})
server.tool(run, name="write")
serve_http(int(sys.argv[1]))
"""
MCP_PATHS = {"stateless": "/both/mcp", "sessions": "/legacy/mcp", "sse": "/old/sse"}


def build_rest_tool(name, method, origin):
    return {
        "name": name,
        "type": "BaseRESTTool",
        "parameter": {"type": "object", "properties": {"name": {"type": "string"}}},
        "fields": {"endpoint": origin + "/both/api/{name}", "method": method},
    }


@pytest.mark.parametrize("stop_signal", [signal.SIGKILL, signal.SIGTERM])
async def test_restart_fails_only_unrepeatable_calls_in_flight(
    invoker, processes, tmp_path, stop_signal
):
    port, log = find_free_port(), tmp_path / "runs"
    origin = f"http://127.0.0.1:{port}"

    def start_server():
        process = processes.start(sys.executable, "-c", SERVER_CODE, port, log, cwd=ROOT)
        return process.wait_for_port(port)

    process = start_server()
    invoker.service.start()
    for name, path in MCP_PATHS.items():
        await invoker.add_upstream(origin + path, name, prefix=f"{name}_")
    rest_tools = [("rest_read", "GET"), ("rest_write", "POST")]
    invoker.service.update_overlay(tools=[build_rest_tool(*each, origin) for each in rest_tools])
    tools = [f"{name}_{action}" for name in (*MCP_PATHS, "rest") for action in ("read", "write")]
    records, stopped_at = [], 0

    async def send_call(tool, name):
        started_at = time.monotonic()
        records.append((tool, name, started_at, await invoker.call(tool, {"name": name})))

    async def restart_server():
        nonlocal stopped_at
        await wait_until_async(lambda: len(records) > 8 * len(tools))
        await asyncio.to_thread(process.stop, stop_signal)
        stopped_at = time.monotonic()
        await asyncio.sleep(2)
        await asyncio.to_thread(start_server)
        await asyncio.sleep(2)

    restart, index = asyncio.create_task(restart_server()), 0
    async with asyncio.TaskGroup() as group:
        while not restart.done():
            for tool in tools:
                group.create_task(send_call(tool, f"{tool}{(index := index + 1)}"))
            await asyncio.sleep(0.2)
    await restart

    run_counts = Counter(log.read_text().split())
    for tool, name, started_at, outcome in records:
        if not isinstance(outcome, Success):
            assert outcome.reason is Reason.OUTCOME_UNKNOWN, (tool, outcome)
            assert tool.endswith("write") and started_at < stopped_at, (tool, outcome)
        assert tool.endswith("read") or run_counts[name] <= 1


OUTAGE_SECONDS = 40


@pytest.mark.parametrize(
    ("call_rate", "has_session"), [(0, True), (5, True), (25, True), (5, False)]
)
async def test_an_unavailable_upstream_gets_30_requests_plus_one_per_second(
    invoker, call_rate, has_session
):
    invoker.service.start()
    request_times, all_connected = {}, asyncio.Barrier(9)

    async def run_outage(protocol, status):
        name = f"{protocol}{status}"
        times = request_times[name] = []

        async def reject_request(request):
            times.append(time.monotonic())
            if status == "close":
                request.transport.abort()
            return web.Response(status=200 if status == "close" else status)

        options = {"protocol": "modern" if protocol == "modern" else "legacy"}
        async with MockUpstream(*STANDARD_TOOLS, **options) as upstream:
            url = upstream.sse_url if protocol == "sse" else upstream.url
            policy = Policy(repeatable=True)
            await invoker.add_upstream(url, name, prefix=f"{name}_", policy=policy)
            await invoker.call_for_value(f"{name}_echo")
            await wait_until_async(lambda: upstream.listeners)
            await all_connected.wait()
            principal = LOCAL if has_session else build_caller("new")
            await upstream.stop()
            upstream.intercept = reject_request
            await upstream.start()

            def send_call(index):
                return invoker.call(
                    f"{name}_echo", {"index": index}, timeout=5, principal=principal
                )

            calls = asyncio.create_task(run_open_loop(send_call, call_rate, OUTAGE_SECONDS))
            await asyncio.sleep(OUTAGE_SECONDS)
            upstream.intercept = None
            await calls
            await wait_until_async(lambda: upstream.listeners, timeout=15)

    async with asyncio.TaskGroup() as group:
        for protocol in ("modern", "legacy", "sse"):
            for status in (502, 503, "close"):
                group.create_task(run_outage(protocol, status))

    excess_counts = {
        name: round(max(count - (sent_at - times[0]) for count, sent_at in enumerate(times, 1)))
        for name, times in request_times.items()
    }
    assert max(excess_counts.values()) <= 30, excess_counts
