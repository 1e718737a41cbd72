"""Calls through a tunnel, and their outcomes when the server, agent or bridge stops."""

import asyncio
import time
from types import SimpleNamespace

import pytest
from starlette.routing import Mount, Router

from mcp_bridge.bridge import Bridge
from mcp_bridge.relay.tunnel_response import TunnelResponse
from mesh_core.interfaces.registry import Kind, Ref
from mesh_core.model.outcome import Reason, Success
from mesh_core.runtime.http_server import HttpServer
from tests.support.bridge_client import BridgedMesh
from tests.support.records import build_record, build_upstream_record
from tests.support.sharing import build_auth_header
from tests.support.tcp_proxy import build_forwarder
from tests.support.upstream import STANDARD_TOOLS, MockUpstream, Status, current_request, hang
from tests.support.waiting import wait_until_async


def add_blocking_tool(server):
    """Registers a tool that blocks until the returned event is set."""
    release_event = asyncio.Event()

    @server.add_tool
    async def block(n: int = 0):
        await current_request().report_progress(1, total=2)
        await release_event.wait()
        return n

    return release_event


@pytest.mark.parametrize("protocol", ["modern", "legacy"])
async def test_tunnel_forwards_concurrent_calls_progress_and_cancellation(mesh, protocol):
    async with MockUpstream(protocol=protocol, sse=True) as server:
        release_event = add_blocking_tool(server)
        await mesh.share(server)
        notifications = []
        calls = [
            asyncio.create_task(
                mesh.call_for_value("gpu_block", {"n": n}, listener=notifications.append)
            )
            for n in range(40)
        ]
        await wait_until_async(lambda: server.running == 40 and len(notifications) == 40)

        calls.pop().cancel()
        await wait_until_async(lambda: server.cancelled)
        release_event.set()

        assert await asyncio.gather(*calls) == list(range(39))
        assert [request.arguments for request in server.cancelled] == [{"n": 39}]


async def test_mounted_server_is_shared_by_its_url_without_the_trailing_slash(mesh, tmp_path):
    local_mesh = await mesh.enter_async_context(BridgedMesh())
    local_mesh.load_functions(tmp_path, "@remote_tool\ndef double(n: int): return {'n': 2 * n}")
    bridge = Bridge(local_mesh.service)
    mesh.push_async_callback(bridge.close)
    server = HttpServer(Router([Mount("/mcp", bridge.app)]), "127.0.0.1", 0)
    await server.start()
    mesh.push_async_callback(server.stop, 0)

    await mesh.share(SimpleNamespace(url=f"http://127.0.0.1:{server.port}/mcp"))

    assert await mesh.call_for_value("gpu_double", {"n": 2}) == {"n": 4}


async def test_disconnect_after_the_response_has_started_sends_no_second_response(
    mesh, monkeypatch
):
    # uvicorn drops messages sent after a disconnect, so record them before they reach it.
    original_call, status_lists = TunnelResponse.__call__, []

    async def record_statuses(response, scope, receive, send):
        sent_events = []
        await original_call(
            response, scope, receive, lambda event: sent_events.append(event) or send(event)
        )
        if (b"mcp-name", b"block") in scope["headers"]:
            status_lists.append([event["status"] for event in sent_events if "status" in event])

    monkeypatch.setattr(TunnelResponse, "__call__", record_statuses)
    async with MockUpstream(sse=True) as server:
        add_blocking_tool(server)
        await mesh.share(server)
        notifications = []
        call = asyncio.create_task(mesh.invoke("gpu_block", listener=notifications.append))
        await wait_until_async(lambda: notifications)

        call.cancel()

        await wait_until_async(lambda: status_lists)
        assert status_lists == [[200]]


async def test_large_arguments_and_results_are_not_truncated(mesh, server):
    await mesh.share(server)
    arguments = {"text": "é" + "x" * 10_000_000, "id": 9007199254740993}

    assert await mesh.call_for_value("gpu_echo", arguments) == arguments


@pytest.mark.slow
async def test_stalled_reader_applies_backpressure_without_blocking_other_calls(mesh, server):
    sent_chunks = []

    @server.add_tool
    async def stream_large_body():
        raise Status(200, body=(sent_chunks.append(1) or b"x" * 2**20 for _ in range(200)))

    await mesh.share(server)
    call = {
        "jsonrpc": "2.0",
        "id": 1,
        "method": "tools/call",
        "params": {"name": "stream_large_body"},
    }
    headers = build_auth_header("service") | {
        "Mcp-Method": "tools/call",
        "Mcp-Name": "stream_large_body",
    }
    headers["MCP-Protocol-Version"] = "2026-07-28"
    async with mesh.http.post(mesh.get_endpoints()[0], json=call, headers=headers) as response:
        for n in range(300):
            assert await mesh.call_for_value("gpu_add", {"a": n, "b": 1}) == n + 1
        # At most the capacity of the socket buffers.
        assert 0 < len(sent_chunks) < 60
        assert sum([len(chunk) async for chunk in response.content.iter_any()]) == 200 * 2**20


async def test_two_computers_under_one_name_and_key_are_replicas_on_any_bridge(mesh, server):
    second_bridge = await mesh.add_bridge()
    async with MockUpstream(*STANDARD_TOOLS) as replica_server:
        await mesh.share(server)
        await mesh.share(replica_server, service=second_bridge.url)
        await asyncio.gather(
            *(mesh.call_for_value("gpu_sleep", {"seconds": 0.01}) for _ in range(60))
        )
        assert server.calls and replica_server.calls

    # `add` is not idempotent, so it fails over only if the call was undelivered.
    server.requests.clear()
    sums = await asyncio.gather(
        *(mesh.call_for_value("gpu_add", {"a": n, "b": 0}) for n in range(10))
    )
    assert sums == list(range(10))
    assert len(server.calls) == 10


async def test_a_stopped_server_is_unavailable_and_not_an_unknown_outcome(mesh, server):
    await mesh.set_policy(recovery_timeout=0.2)
    await mesh.share(server)
    await server.stop()

    failure = await mesh.invoke("gpu_add", {"a": 1, "b": 2})

    assert failure.reason is Reason.UNAVAILABLE
    assert "cannot connect to the server that it shares" in failure.text


@pytest.mark.parametrize("sse", [False, True])
async def test_call_is_not_retried_after_its_tunnel_disconnects(mesh, sse):
    async with MockUpstream(sse=sse) as server:
        add_blocking_tool(server)
        agent = await mesh.share(server)
        call = asyncio.create_task(mesh.invoke("gpu_block", listener=lambda _: None))
        await wait_until_async(lambda: server.running)
        await mesh.share(server)

        agent.task.cancel()

        assert (await call).reason is Reason.OUTCOME_UNKNOWN
        assert len(server.calls) == 1


async def test_server_disconnect_during_a_call_returns_outcome_unknown(mesh, server):
    await mesh.share(server)

    assert (await mesh.invoke("gpu_drop")).reason is Reason.OUTCOME_UNKNOWN
    assert len(server.calls) == 1


async def test_stopped_agent_drains_its_calls(mesh, server):
    await mesh.set_policy(recovery_timeout=0)
    release_event = add_blocking_tool(server)
    agent = await mesh.share(server)
    call = asyncio.create_task(mesh.call_for_value("gpu_block", {"n": 7}))
    await wait_until_async(lambda: server.running)

    agent.stop.set()
    await wait_until_async(lambda: not mesh.get_endpoints())
    release_event.set()

    assert await call == 7
    await agent.task
    assert "gpu_block" in mesh.get_tool_names("admin")
    assert (await mesh.invoke("gpu_block")).reason is Reason.UNAVAILABLE


async def test_idle_agent_that_ignores_the_drain_signal_does_not_block_draining(mesh, monkeypatch):
    monkeypatch.setattr("mcp_bridge.relay.relay.RECONNECT_TIMEOUT_SECONDS", 0.05)
    async with mesh.open_socket() as socket:
        await mesh.invoker.close()

        await asyncio.wait_for(mesh.bridge.relay.drain(), 10)

        await asyncio.wait_for(socket.wait_closed(), 10)


async def test_agent_of_a_draining_bridge_reconnects_to_another_and_loses_no_call(mesh, server):
    release_event = add_blocking_tool(server)
    bridges = [mesh.bridge, await mesh.add_bridge()]

    proxy_connection = build_forwarder(
        lambda: asyncio.open_connection("127.0.0.1", bridges[0].server.port)
    )
    balancer = await asyncio.start_server(proxy_connection, "127.0.0.1", 0)
    mesh.callback(balancer.close)
    await mesh.share(server, service=f"http://127.0.0.1:{balancer.sockets[0].getsockname()[1]}")
    blocked_call = asyncio.create_task(mesh.call_for_value("gpu_block", {"n": 7}))
    await wait_until_async(lambda: server.running)

    drain_task = asyncio.create_task(bridges.pop(0).relay.drain())
    while [url.startswith(bridges[0].url) for url in mesh.get_endpoints()] != [True]:
        assert await mesh.call_for_value("gpu_add", {"a": 1, "b": 2}) == 3
    assert not drain_task.done()
    release_event.set()

    assert await blocked_call == 7
    await drain_task


async def test_an_admins_policy_applies_and_survives_a_reconnection(mesh, server):
    server.add_tool(hang)
    first_agent = await mesh.share(server)
    await mesh.apply([build_upstream_record("gpu", owner="lab", tools={"hang": {"timeout": 0.05}})])
    first_agent.stop.set()
    await first_agent.task
    await mesh.share(server)

    assert (await mesh.invoke("gpu_hang")).reason is Reason.DEADLINE_EXCEEDED


async def test_leases_are_renewed_restored_and_deleted_when_expired(mesh, server):
    bridge = await mesh.add_bridge(lease_seconds=0.3)
    await mesh.share(server, service=bridge.url)
    ((name, first_lease),) = mesh.sharing_index.leases.items()
    expired_lease = {"upstream": "gpu", "url": f"{mesh.url}/gone", "expires": time.time() - 1}

    await mesh.apply([build_record(Kind.LEASE, "dead", **expired_lease)], [Ref(Kind.LEASE, name)])

    await wait_until_async(lambda: list(mesh.sharing_index.leases) == [name])
    await wait_until_async(
        lambda: mesh.sharing_index.leases[name].expires > first_lease.expires + 0.3
    )
    assert isinstance(await mesh.invoke("gpu_echo"), Success)


async def test_reconnecting_agent_replaces_its_tunnel_at_the_same_url(mesh):
    async with mesh.open_socket() as old_socket, mesh.open_socket(instance="other") as replica:
        await wait_until_async(lambda: len(mesh.get_endpoints()) == 2)
        endpoints_before = mesh.get_endpoints()

        async with mesh.open_socket():
            await old_socket.wait_closed()
            await mesh.apply()

            assert mesh.get_endpoints() == endpoints_before
            assert replica.close_code is None
