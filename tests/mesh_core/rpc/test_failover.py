"""Failover of the gRPC client between invokers that start, stop and crash."""

import asyncio
import itertools
import socket
import time
from collections import Counter

import pytest

from mesh_core.errors import UnavailableError
from mesh_core.model.call import Call
from mesh_core.model.outcome import Reason, Success
from mesh_core.model.principal import LOCAL
from mesh_core.model.result_values import to_plain_value
from tests.support.grpc_servers import GrpcMesh
from tests.support.processes import find_free_port
from tests.support.records import build_key_record, build_upstream_record, get_token
from tests.support.tcp_proxy import TcpProxy
from tests.support.upstream import STANDARD_TOOLS, MockUpstream, Result, build_upstream_command
from tests.support.waiting import wait_until_async

ECHO_CALL = Call("echo", {}, LOCAL)


async def call_until_routed_to(client, node):
    """Sends calls until `node` receives one."""
    initial_calls = node.calls

    async def is_routed_to_node():
        assert isinstance(await client.invoke(ECHO_CALL), Success)
        return node.calls > initial_calls

    await wait_until_async(is_routed_to_node)


async def test_calls_are_balanced_across_healthy_invokers(mesh):
    nodes = [mesh.nodes[0], await mesh.start_node()]
    closed_address = f"127.0.0.1:{find_free_port()}"
    client = mesh.create_invoker_client(
        address=f"{closed_address}, {nodes[0].address},{nodes[1].address}"
    )
    for node in nodes:
        await call_until_routed_to(client, node)
    initial_calls = [node.calls for node in nodes]

    for _ in range(20):
        await client.invoke(ECHO_CALL)

    assert [node.calls - n for node, n in zip(nodes, initial_calls, strict=True)] == [10, 10]
    assert (await client.list(LOCAL)).tools


async def test_dns_change_adds_new_replicas_and_drains_old_ones(mesh, mock):
    old_node = mesh.nodes[0]
    new_node = await mesh.start_node("::1", old_node.server.port)
    dns_records = ["127.0.0.1"]

    async def resolve_host(host):
        assert host == "invokers.test"
        if not dns_records:
            raise socket.gaierror
        return dns_records

    client = mesh.create_invoker_client(
        address=f"invokers.test:{old_node.server.port}", resolver=resolve_host
    )
    in_flight_call = asyncio.create_task(client.invoke(Call("write", {}, LOCAL)))
    await wait_until_async(lambda: mock.running)

    dns_records[:] = ["::1"]
    await call_until_routed_to(client, new_node)
    dns_records.clear()
    mock.release_event.set()

    assert isinstance(await in_flight_call, Success)
    # While DNS fails, the last resolved addresses stay in use.
    await new_node.server.stop(5)
    assert (await client.invoke(ECHO_CALL)).reason is Reason.UNAVAILABLE
    await call_until_routed_to(client, await mesh.start_node("::1", old_node.server.port))


async def test_invoker_crash_fails_only_unrepeatable_calls_and_does_not_rerun_them(mesh, mock):
    async with TcpProxy(mesh.nodes[0].server.port) as proxy:
        port = find_free_port()
        client = mesh.create_invoker_client(address=f"{proxy.address},127.0.0.1:{port}")
        # The client has neither listed these tools nor called them before.
        read_task, write_task = (
            asyncio.create_task(client.invoke(Call(name, {}, LOCAL))) for name in ("read", "write")
        )
        await wait_until_async(lambda: mock.running == 2)
        await mesh.start_node(port=port)

    assert (await write_task).reason is Reason.OUTCOME_UNKNOWN
    mock.release_event.set()
    assert isinstance(await read_task, Success)
    assert Counter(call.name for call in mock.calls) == {"read": 2, "write": 1}


async def test_without_another_invoker_only_a_repeatable_call_is_reported_retriable(mesh, mock):
    async with TcpProxy(mesh.nodes[0].server.port) as proxy:
        client = mesh.create_invoker_client(address=proxy.address)
        mock.release_event.set()
        await client.invoke(Call("read", {}, LOCAL))
        mock.release_event.clear()
        calls = [asyncio.create_task(client.invoke(Call(t, {}, LOCAL))) for t in ("read", "write")]
        await wait_until_async(lambda: mock.running == 2)

    read_outcome, write_outcome = await asyncio.gather(*calls)

    assert (read_outcome.reason, write_outcome.reason) == (
        Reason.UNAVAILABLE,
        Reason.OUTCOME_UNKNOWN,
    )
    assert proxy.address in write_outcome.message


async def test_deadline_is_enforced_when_the_invoker_is_unresponsive(mesh):
    async with TcpProxy(mesh.nodes[0].server.port) as proxy:
        connected_client, connecting_client = (
            mesh.create_invoker_client(address=proxy.address) for _ in range(2)
        )
        await connected_client.invoke(ECHO_CALL)
        proxy.forwarding.clear()

        for client in (connected_client, connecting_client):
            call = Call("echo", {}, LOCAL, deadline=time.monotonic() + 0.2)
            outcome = await asyncio.wait_for(client.invoke(call), 4)
            assert outcome.reason is Reason.DEADLINE_EXCEEDED

        proxy.forwarding.set()
        assert isinstance(await connected_client.invoke(ECHO_CALL), Success)


@pytest.mark.slow
async def test_unresponsive_invoker_is_avoided_and_then_times_out(mesh, mock):
    unresponsive_node, healthy_node = mesh.nodes[0], await mesh.start_node()
    async with TcpProxy(unresponsive_node.server.port) as proxy:
        client = mesh.create_invoker_client(address=f"{proxy.address},{healthy_node.address}")
        await call_until_routed_to(client, unresponsive_node)
        await call_until_routed_to(client, healthy_node)
        proxy.forwarding.clear()
        mock.release_event.set()

        blocked_calls = asyncio.gather(*(client.invoke(Call("read", {}, LOCAL)) for _ in range(2)))
        await asyncio.sleep(5)
        burst = asyncio.gather(*(client.invoke(ECHO_CALL) for _ in range(10)))

        outcomes = [*await asyncio.wait_for(burst, 8), *await asyncio.wait_for(blocked_calls, 60)]
        assert all(isinstance(outcome, Success) for outcome in outcomes)


async def test_a_rolling_restart_loses_no_call_and_repeats_none(mesh, mock):
    nodes = [mesh.nodes[0], await mesh.start_node()]
    client, numbers, outcomes = mesh.create_invoker_client(), itertools.count(), []
    mock.release_event.set()
    is_restarting = True

    async def run_call_loop(padding):
        while is_restarting:
            arguments = {"n": next(numbers), "pad": "x" * padding}
            outcomes.append(await client.invoke(Call("write", arguments, LOCAL)))

    callers = asyncio.gather(*map(run_call_loop, [0] * 15 + [300_000]))
    for node in nodes:
        await wait_until_async(lambda node=node: node.calls > 20)
        await node.server.stop(30)
        restarted_node = await mesh.start_node(port=node.server.port)
        await wait_until_async(lambda node=restarted_node: node.calls)
    is_restarting = False
    await callers

    assert [outcome for outcome in outcomes if not isinstance(outcome, Success)] == []
    assert sorted(call.arguments["n"] for call in mock.calls) == list(range(len(outcomes)))


async def test_draining_invoker_finishes_accepted_calls_and_unread_calls_fail_over(mesh, mock):
    stopping_node, port = mesh.nodes[0], find_free_port()
    async with TcpProxy(stopping_node.server.port) as proxy:
        client = mesh.create_invoker_client(address=f"{proxy.address},127.0.0.1:{port}")
        versions = client.watch_versions()
        await anext(versions)
        accepted_call = asyncio.create_task(client.invoke(Call("write", {"n": 1}, LOCAL)))
        await wait_until_async(lambda: mock.running)
        proxy.forwarding.clear()
        unread_call = asyncio.create_task(client.invoke(Call("write", {"n": 2}, LOCAL)))
        await asyncio.sleep(0)
        other_node = await mesh.start_node(port=port)

        stop_task = asyncio.create_task(stopping_node.server.stop(60))
        await wait_until_async(stopping_node.server.drain_event.is_set)
        proxy.forwarding.set()
        await wait_until_async(lambda: mock.running == 2)
        with pytest.raises(UnavailableError, match="stopping"):
            await anext(versions)
        assert not stop_task.done()
        mock.release_event.set()

        assert isinstance(await accepted_call, Success) and isinstance(await unread_call, Success)
        await asyncio.wait_for(stop_task, 30)
    assert (stopping_node.calls, other_node.calls, len(mock.calls)) == (1, 1, 2)


async def test_stateful_upstream_pins_each_caller_to_one_invoker_on_every_route(mesh, mock):
    names = [f"caller{n}" for n in range(20)]
    await mesh.apply(
        build_upstream_record("mock", urls=[mock.url], prefix="", stateful=True),
        *map(build_key_record, names),
    )
    nodes = [mesh.nodes[0], await mesh.start_node(), await mesh.start_node()]
    bridges = [mesh.create_invoker_client("service") for _ in range(2)]

    async def get_invoker_indexes(name, has_moved=False):
        initial_calls = [node.calls for node in nodes]
        principal = nodes[0].key_store.authenticate(get_token(name))
        if has_moved:
            assert (await bridges[0].invoke(Call("count", {}, principal))).details["state_reset"]
        for bridge in bridges * 2:
            assert isinstance(await bridge.invoke(Call("count", {}, principal)), Success)
        await mesh.create_invoker_client(name).invoke(Call("count", {}, LOCAL))
        return [n for n, node in enumerate(nodes) if node.calls > initial_calls[n]]

    invokers_by_caller = {name: await get_invoker_indexes(name) for name in names}

    assert all(len(indexes) == 1 for indexes in invokers_by_caller.values())
    assert len({indexes[0] for indexes in invokers_by_caller.values()}) > 1
    # Losing one invoker remaps only its own callers.
    [stopped_index] = invokers_by_caller[names[0]]
    await nodes[stopped_index].server.stop(30)
    for name in names:
        current_indexes = await get_invoker_indexes(
            name, has_moved=invokers_by_caller[name] == [stopped_index]
        )
        assert len(current_indexes) == 1 and (current_indexes == invokers_by_caller[name]) == (
            invokers_by_caller[name] != [stopped_index]
        )


@pytest.mark.parametrize("transport", ["stdio", "session ids", "sse"])
async def test_caller_is_pinned_to_its_state_and_warned_when_it_is_lost(transport):
    async with (
        GrpcMesh() as mesh,
        MockUpstream(*STANDARD_TOOLS, protocol="legacy") as stateful_mock,
    ):
        address = {
            "stdio": {"command": build_upstream_command()},
            "session ids": {"urls": [stateful_mock.url]},
            "sse": {"urls": [stateful_mock.sse_url], "transport": "sse"},
        }[transport]
        await mesh.apply(build_upstream_record("db", prefix="", **address))
        nodes = [await mesh.start_node(), await mesh.start_node()]
        client = mesh.create_invoker_client()

        outcomes = [await client.invoke(Call("count", {}, LOCAL)) for _ in range(6)]
        assert [(to_plain_value(o.result), o.warnings) for o in outcomes] == [
            (n, ()) for n in range(1, 7)
        ]

        await next(node for node in nodes if node.calls).server.stop(30)
        # The client has never called this sibling tool.
        failover_outcome = await client.invoke(Call("echo", {}, LOCAL))
        next_outcome = await client.invoke(Call("count", {}, LOCAL))

    assert "has lost the state" in failover_outcome.warnings[0]
    assert (to_plain_value(next_outcome.result), next_outcome.warnings) == (1, ())


async def test_calls_before_the_first_discovery_are_pinned_to_one_invoker():
    options = {"protocol": "legacy", "handshake_delay": 0.2}
    async with GrpcMesh() as mesh, MockUpstream(*STANDARD_TOOLS, **options) as stateful_mock:
        await mesh.start_node(), await mesh.start_node()
        client = mesh.create_invoker_client()
        # Opens the streams to both invokers.
        for _ in range(5):
            await client.invoke(ECHO_CALL)
        await mesh.apply(build_upstream_record("db", urls=[stateful_mock.url]))

        calls = (client.invoke(Call("db_count", {}, LOCAL)) for _ in range(4))
        outcomes = await asyncio.gather(*calls)

    assert sorted(to_plain_value(outcome.result) for outcome in outcomes) == [1, 2, 3, 4]


@pytest.mark.parametrize("outage_seconds", [0, pytest.param(60, marks=pytest.mark.slow)])
async def test_first_call_after_an_outage_succeeds(mesh, outage_seconds):
    client, node = mesh.create_invoker_client(), mesh.nodes[0]
    await client.invoke(ECHO_CALL)
    await node.server.stop(30)

    outage_end = time.monotonic() + outage_seconds
    while True:
        failure = await client.invoke(ECHO_CALL)
        assert failure.reason is Reason.UNAVAILABLE
        assert f"Cannot reach the invoker at {node.address}" in failure.message
        if time.monotonic() > outage_end:
            break
    await mesh.start_node(port=node.server.port)

    assert isinstance(await client.invoke(ECHO_CALL), Success)


async def test_resource_link_from_any_invoker_is_readable(mesh, mock):
    @mock.add_tool
    async def return_link(uri: str):
        return Result({"content": [{"type": "resource_link", "name": "report", "uri": uri}]})

    async def read_resource(params):
        return {"contents": [{"uri": params["uri"], "text": "report"}]}

    mock.handlers["resources/read"] = read_resource
    await mesh.nodes[0].invoker.discover()
    await mesh.start_node()
    client = mesh.create_invoker_client()

    while not all(node.calls for node in mesh.nodes):
        uri = f"reports://{len(mock.calls)}"
        await client.invoke(Call("return_link", {"uri": uri}, LOCAL))
        assert isinstance(await client.forward("resources/read", {"uri": uri}, LOCAL), Success)


async def test_only_w3c_trace_context_is_forwarded(mesh, mock):
    trace = {"tracestate": "a=1", "io.modelcontextprotocol/logLevel": "debug"}

    await mesh.create_invoker_client().invoke(Call("echo", {}, LOCAL, trace=trace))

    assert mock.calls[0].meta.keys() & trace.keys() == {"tracestate"}
