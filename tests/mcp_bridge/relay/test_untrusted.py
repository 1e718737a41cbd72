"""A shared computer's definitions and messages do not affect other upstreams."""

import asyncio
import time

import pytest

from mesh_core.limits import MAX_COMPUTER_LISTING_BYTES, MAX_COMPUTER_TOOLS
from mesh_core.model.outcome import Failure
from mesh_core.model.tool_names import abbreviate_name, get_portable_name
from mesh_core.sharing.tunnel import MAX_TUNNEL_MESSAGE_BYTES
from mesh_core.sharing.tunnel.frames import Frame, FrameType, encode_frame
from tests.support.records import build_upstream_record
from tests.support.upstream import MockUpstream, Status, add, echo
from tests.support.waiting import wait_until_async

ADD_ARGUMENTS = {"a": 1, "b": 2}


async def register_upstream(mesh, server, name="trusted", **fields):
    await mesh.apply([build_upstream_record(name, urls=[server.url], **fields)])
    await wait_until_async(lambda: mesh.invoker.snapshot.upstreams[name].manifest)


async def get_diagnostics(mesh, name="gpu"):
    status = await mesh.invoker.get_status(mesh.key_store.get_principal("admin"))
    return " ".join(
        p for upstream in status.upstreams if upstream.name == name for p in upstream.problems
    )


async def test_a_replica_with_another_definition_never_runs_a_published_tool(mesh, server):
    first_agent = await mesh.share(server)
    publication = await mesh.publish("add", ADD_ARGUMENTS)

    async with MockUpstream(add, handshake_delay=0.2) as changed_server:
        changed_server.definitions["add"]["description"] = "Not what was tested."
        await mesh.share(changed_server)
        calls = [
            mesh.call_for_value(publication.id, ADD_ARGUMENTS, key="customer") for _ in range(30)
        ]

        assert await asyncio.gather(*calls) == [3] * 30
        computer = mesh.invoker.snapshot.upstreams["gpu"]
        await wait_until_async(lambda: computer.manifest.problems)
        assert "replicas expose different tools" in await get_diagnostics(mesh)
        assert mesh.sharing_index.get_publication_state(publication) == "online"

        first_agent.stop.set()
        await wait_until_async(
            lambda: mesh.sharing_index.get_publication_state(publication) == "suspended"
        )
        assert changed_server.calls == []


async def test_agent_that_reconnects_with_changed_tools_is_not_called_before_discovery(
    mesh, server
):
    agent = await mesh.share(server)
    publication = await mesh.publish("add", ADD_ARGUMENTS)
    agent.stop.set()
    await wait_until_async(lambda: not mesh.get_endpoints())

    async with MockUpstream(add, handshake_delay=0.2) as changed_server:
        changed_server.definitions["add"]["description"] = "Not what was tested."
        await mesh.share(changed_server)

        # Well below `recovery_timeout`: the changed tool is not an outage.
        async with asyncio.timeout(10):
            outcome = await mesh.invoke(publication.id, ADD_ARGUMENTS, key="customer")
        assert isinstance(outcome, Failure)
        assert changed_server.calls == []


@pytest.mark.parametrize("make_alias", [get_portable_name, abbreviate_name])
async def test_computer_cannot_shadow_an_alias_of_another_tool(mesh, server, make_alias):
    name = "gpu_describe_protein_structure_from_sequence_alignment"
    async with MockUpstream() as trusted_upstream:
        trusted_upstream.add_tool(echo, name=name)
        await register_upstream(mesh, trusted_upstream, prefix="")
        server.add_tool(echo, name=make_alias(name).removeprefix("gpu_"))
        await mesh.share(server)

        for key in ("anyone", "admin"):
            await mesh.call_for_value(make_alias(name), key=key)

        assert (len(trusted_upstream.calls), server.calls) == (2, [])


async def test_computer_cannot_shadow_a_resource_of_another_upstream(mesh, server):
    async with MockUpstream(echo) as trusted_upstream:
        trusted_upstream.resources.append({"uri": "file:///listed", "name": "listed"})
        trusted_upstream.templates.append({"uriTemplate": "db://{table}", "name": "tables"})
        server.resources += [{"uri": uri, "name": "x"} for uri in ("file:///listed", "db://users")]
        await register_upstream(mesh, trusted_upstream)
        await mesh.share(server)

        for uri in ("file:///listed", "db://users"):
            await mesh.invoker.forward(
                "resources/read", {"uri": uri}, mesh.key_store.get_principal("admin")
            )

        reads = [
            [r for r in s.requests if r.method == "resources/read"]
            for s in (trusted_upstream, server)
        ]
        assert [len(requests) for requests in reads] == [2, 0]


@pytest.mark.parametrize("exceeded_limit", ["tools", "bytes"])
async def test_computer_tool_list_has_separate_limits(mesh, server, exceeded_limit):
    if exceeded_limit == "tools":
        for number in range(MAX_COMPUTER_TOOLS):
            server.definitions[f"t{number}"] = {"name": f"t{number}", "inputSchema": {}}
    else:
        server.definitions["add"]["description"] = "x" * MAX_COMPUTER_LISTING_BYTES
    mesh.start_agent(server.url)
    await wait_until_async(lambda: server.requests)
    computer = mesh.invoker.snapshot.upstreams["gpu"]

    await wait_until_async(lambda: "limit" in (computer.discovery_error or ""))

    assert f"{MAX_COMPUTER_TOOLS:,}" in await get_diagnostics(mesh)
    assert mesh.get_tool_names("admin") == set()


async def test_retry_after_from_a_computer_does_not_throttle_an_upstream_with_the_same_name(
    mesh, server
):
    async with MockUpstream(echo) as trusted_upstream:
        config = {"name": "far", "type": "RemoteTool"}
        mesh.invoker.update_overlay(
            tools=[config | {"remote_info": {"url": trusted_upstream.url, "tool_name": "echo"}}]
        )

        @server.add_tool()
        async def throttle_call():
            raise Status(429, {"Retry-After": "3600"})

        await mesh.share(server, trusted_upstream.url)
        prefix = mesh.sharing_index.computers[trusted_upstream.url].tool_prefix
        assert (await mesh.invoke(f"{prefix}throttle_call")).reason == "rate_limited"

        await mesh.call_for_value("far")


async def test_tunnels_of_one_api_key_cannot_starve_the_event_loop(mesh):
    frame = encode_frame(Frame(FrameType.RESET, 0))
    message = frame * (MAX_TUNNEL_MESSAGE_BYTES // len(frame))
    sockets = [await mesh.enter_async_context(mesh.open_socket(instance=n)) for n in range(16)]
    start_time, start_cpu_time = time.monotonic(), time.thread_time()

    for socket in sockets:
        await socket.send(message)
        # An unknown frame type closes the tunnel after all earlier frames are handled.
        await socket.send(b"\xff")
    for socket in sockets:
        await socket.wait_closed()

    assert time.thread_time() - start_cpu_time < 0.8 * (time.monotonic() - start_time)
