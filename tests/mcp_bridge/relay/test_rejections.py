"""Requests that the relay rejects from computer keys, tunnel agents and callers."""

import asyncio
import json

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus

from mcp_bridge.relay.name_reservations import MAX_NAMES_PER_KEY
from mesh_core.errors import ConfigError
from mesh_core.interfaces.registry import Kind, Ref
from mesh_core.model.outcome import Reason
from mesh_core.sharing.tunnel import MAX_TUNNEL_MESSAGE_BYTES, PREFLIGHT_PATH, UNDELIVERED_HEADER
from mesh_core.sharing.tunnel.frames import Frame, FrameType, decode_frames, encode_frame
from tests.support.records import build_key_record, build_upstream_record
from tests.support.sharing import build_auth_header
from tests.support.upstream import Status
from tests.support.waiting import wait_until_async

LIST_REQUEST = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}


async def test_only_a_computer_key_opens_a_tunnel(mesh):
    expected_statuses = {None: 401, "unknown": 401, "anyone": 403, "admin": 403, "service": 403}
    for name, status in expected_statuses.items():
        with pytest.raises(InvalidStatus, match=str(status)):
            await mesh.open_socket(key=name)
        assert (await mesh.request("POST", PREFLIGHT_PATH, name, json={}))[0] == status
    assert await mesh.registry.list(Kind.UPSTREAM) == []


async def test_a_computer_key_cannot_list_or_call_even_its_own_tools(mesh, server):
    await mesh.share(server)
    publication = await mesh.publish("echo", {})
    server.requests.clear()

    for path, body in {"/mcp": LIST_REQUEST, "/tools/call": {"tool": publication.id}}.items():
        assert (await mesh.request("POST", path, "lab", json=body))[0] == 403
    assert (await mesh.invoke("published_echo", key="lab")).reason is Reason.FORBIDDEN
    assert mesh.get_tool_names("lab") == set()
    assert not server.calls


async def test_only_a_service_key_can_access_a_tunnel_endpoint(mesh, server):
    await mesh.share(server)
    (url,) = mesh.get_endpoints()

    assert (await mesh.request("POST", url, json=LIST_REQUEST))[0] == 401
    for name in ("admin", "lab", "colleague", "customer"):
        assert (await mesh.request("POST", url, name, json=LIST_REQUEST))[0] == 403


async def test_shared_tools_are_visible_only_to_admins_and_api_keys_that_allow_the_computer(
    mesh, server
):
    await mesh.share(server)

    assert "gpu_add" in mesh.get_tool_names("admin") & mesh.get_tool_names("colleague")
    assert await mesh.call_for_value("gpu_add", {"a": 1, "b": 2}, key="colleague") == 3
    for name in ("anyone", "customer"):
        assert mesh.get_tool_names(name) == set()
        assert (await mesh.invoke("gpu_echo", key=name)).reason is Reason.UNKNOWN_TOOL


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gpu", "already in use"),
        ("GPU", "collide"),
        ("gpu two", "overlap"),
        ("pubmed", "already in use"),
        ("Published", "reserved"),
        ("published echo", "reserved"),
        ("x" * 65, "1 to 64"),
        ("a\nb", "printable"),
    ],
)
async def test_invalid_or_reserved_name_stops_the_tunnel_agent(mesh, server, name, message):
    await mesh.apply([build_upstream_record("pubmed"), build_upstream_record("gpu", owner="lab")])
    upstreams_before = await mesh.registry.list(Kind.UPSTREAM)

    with pytest.raises(ConfigError, match=message):
        await mesh.start_agent(server.url, name, key="rival").task

    assert await mesh.registry.list(Kind.UPSTREAM) == upstreams_before
    assert await mesh.registry.list(Kind.LEASE) == []


async def test_name_count_per_api_key_is_limited(mesh, server):
    await mesh.apply(
        [build_upstream_record(f"n{n}", owner="lab") for n in range(MAX_NAMES_PER_KEY)]
    )

    with pytest.raises(ConfigError, match="limit"):
        await mesh.start_agent(server.url, "another").task
    await mesh.share(server, "n1")


@pytest.mark.parametrize(
    ("write", "message"),
    [
        ({"puts": [build_key_record("lab", "computer", revoked=True)]}, "revoked"),
        ({"deletes": [Ref(Kind.UPSTREAM, "gpu")]}, "removed"),
    ],
)
async def test_revoking_the_api_key_or_removing_the_computer_stops_the_agent(
    mesh, server, write, message
):
    agent = await mesh.share(server)

    await mesh.apply(**write)

    with pytest.raises(ConfigError, match=message):
        await agent.task
    await wait_until_async(lambda: not mesh.get_endpoints())


async def test_tunnel_proxies_one_url_and_forwards_no_credentials(mesh, server):
    @server.add_tool
    async def redirect():
        raise Status(307, {"Location": server.url, "Set-Cookie": "a=b", UNDELIVERED_HEADER: "no"})

    await mesh.share(server, token="local-token")
    (url,) = mesh.get_endpoints()
    call = {**LIST_REQUEST, "method": "tools/call", "params": {"name": "redirect"}}
    headers = build_auth_header("service") | {"Mcp-Method": "tools/call", "Mcp-Name": "redirect"}
    headers |= {"MCP-Protocol-Version": "2026-07-28", "Cookie": "c=d", "X-Forwarded-Host": "h"}

    async with mesh.http.post(url, json=call, headers=headers) as response:
        assert response.status == 307
        assert not {"Location", "Set-Cookie", UNDELIVERED_HEADER} & set(
            map(str.title, response.headers)
        )

    (received_call,) = server.calls
    assert received_call.headers["Authorization"] == "Bearer local-token"
    assert "Cookie" not in received_call.headers and "X-Forwarded-Host" not in received_call.headers
    assert (await mesh.request("GET", f"{url}/stats", "service"))[0] == 404
    assert (await mesh.request("PUT", url, "service"))[0] == 405


async def test_forwarded_server_token_is_not_sent_over_plaintext_http(mesh):
    with pytest.raises(ConfigError, match="--allow-http"):
        await mesh.start_agent("http://server.invalid/mcp", token="local-token").task
    assert await mesh.registry.list(Kind.UPSTREAM) == []


async def test_frames_do_not_contain_the_service_key(mesh):
    async with mesh.open_socket() as socket:
        head = next(decode_frames(message := await socket.recv()))

    assert set(json.loads(head.payload)) == {"method", "headers"}
    assert b"marker-token" not in message


def encode_frames(*frame_fields):
    return b"".join(encode_frame(Frame(*fields)) for fields in frame_fields)


INVALID_MESSAGES = {
    "text": "hello",
    "truncated": b"\x01\x00",
    "oversized": bytes(MAX_TUNNEL_MESSAGE_BYTES + 1),
    "opens a stream": encode_frames((FrameType.HEAD, 99, b'{"method":"GET","headers":{}}')),
    "data before the head frame": encode_frames((FrameType.DATA, 1, b"x")),
    "credit overflow": encode_frames((FrameType.CREDIT, 1, b"\xff\xff\xff\xff")),
    "malformed head": encode_frames((FrameType.HEAD, 1, b'{"status":101,"headers":{}}')),
}


async def test_protocol_error_closes_only_that_agents_tunnel(mesh, server):
    await mesh.share(server)

    async def send_invalid_message(name, message):
        async with mesh.open_socket(name, "rival") as socket:
            await socket.recv()
            await socket.send(message)
            with pytest.raises(ConnectionClosed):
                while True:
                    await socket.recv()
        assert socket.close_code in (1002, 1009, 1006), message[:20]

    await asyncio.gather(
        *(send_invalid_message(f"bad{n}", m) for n, m in enumerate(INVALID_MESSAGES.values()))
    )

    await wait_until_async(lambda: len(mesh.sharing_index.leases) == 1)
    assert await mesh.call_for_value("gpu_add", {"a": 1, "b": 2}) == 3
