import asyncio

import aiohttp
import pytest
from starlette.responses import PlainTextResponse
from starlette.routing import Route, WebSocketRoute

from invoker_service.service import InvokerService
from mcp_bridge.bridge import Bridge, BridgeOptions
from mcp_bridge.http.asgi import get_credentials
from mcp_bridge.http.host_validation import HostValidator, MisdirectedError
from mesh_core.auth.authenticator import CALLER_ROLES, Credentials
from mesh_core.errors import ForbiddenError, UnauthenticatedError
from mesh_core.limits import MAX_MESSAGE_BYTES
from mesh_core.model.principal import ANONYMOUS, Role
from mesh_core.runtime.peer_identity import Peer
from tests.support.bridge_client import DEFAULT_HEADERS, RawClient
from tests.support.upstream import STANDARD_TOOLS, MockUpstream

PATHS = ["/mcp", "/mcp/compact", "/mcp/tools", "/mcp/tools/echo"]


async def start_with_custom_routes(mesh):
    frontend = await mesh.start_bridge(rest_routes=True)

    async def get_body_size(request):
        return PlainTextResponse(str(len(await request.body())))

    async def get_principal_name(request):
        credentials = get_credentials(request.scope, dict(request.scope["headers"]))
        principal = await frontend.bridge.authenticator.authenticate(credentials)
        return PlainTextResponse(principal.name)

    async def accept_websocket(websocket):
        await websocket.accept()
        await websocket.close()

    frontend.bridge.mount(
        [
            Route("/size", get_body_size, methods=["POST"]),
            Route("/who", get_principal_name),
            WebSocketRoute("/ws", accept_websocket),
        ]
    )
    return frontend


async def fetch_statuses(frontend, paths, headers):
    status_codes = set()
    for path in paths:
        method = "GET" if path in ("/mcp/tools", "/who") else "POST"
        async with frontend.http.request(
            method, frontend.origin + path, headers=headers
        ) as response:
            status_codes.add(response.status)
    return status_codes


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "evil.example"}, 421),
        ({"Host": "localhost.evil.example:80"}, 421),
        ({"Origin": "http://evil.example"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
async def test_foreign_host_or_origin_is_rejected_on_every_route(mesh, headers, status):
    frontend = await start_with_custom_routes(mesh)

    assert await fetch_statuses(frontend, [*PATHS, "/size", "/nowhere"], headers) == {status}
    with pytest.raises(aiohttp.WSServerHandshakeError):
        await frontend.http.ws_connect(f"{frontend.origin}/ws", headers=headers)
    await (await frontend.http.ws_connect(f"{frontend.origin}/ws", origin=frontend.origin)).close()


async def test_sent_api_key_is_verified_even_if_none_is_required(mesh):
    frontend = await start_with_custom_routes(mesh)

    assert await fetch_statuses(frontend, ["/who", "/mcp/tools"], {}) == {200}
    for authorization in ("Bearer wrong", "Basic d3Jvbmc="):
        assert await fetch_statuses(
            frontend, [*PATHS, "/who"], {"Authorization": authorization}
        ) == {401}


async def test_only_callers_and_admins_can_use_tools_once_an_api_key_exists(mesh):
    frontend = await start_with_custom_routes(mesh)
    keys = {role: {"Authorization": f"Bearer {mesh.create_key(role.value, role)}"} for role in Role}

    assert await fetch_statuses(frontend, [*PATHS, "/who"], {}) == {401}
    for role in (Role.COMPUTER, Role.SERVICE):
        assert await fetch_statuses(frontend, PATHS, keys[role]) == {403}
        assert await fetch_statuses(frontend, ["/who"], keys[role]) == {200}
    for role in (Role.CALLER, Role.ADMIN):
        assert await fetch_statuses(frontend, ["/mcp/tools"], keys[role]) == {200}


async def test_revoking_an_api_key_closes_its_notification_stream(mesh, protocol):
    client = await (await mesh.start_bridge()).open_client(protocol, mesh.create_key("alice"))
    stream = await client.listen()

    mesh.create_key("alice", revoked=True)

    while message := await stream.read_message():
        assert "result" in message
    response = await client.request("tools/list")
    assert (response.status, response.headers["WWW-Authenticate"]) == (401, "Bearer")


async def test_public_url_is_an_allowed_host_and_requires_an_api_key(mesh):
    frontend = await mesh.start_bridge(public_url="https://Mesh.example:443/")
    headers = {"Host": "mesh.example", "Origin": "https://mesh.example"}

    assert (
        await (await frontend.open_client()).request("tools/list", headers=headers)
    ).status == 401
    client = await frontend.open_client(token=mesh.create_key("root", Role.ADMIN))
    assert (await client.request("tools/list", headers=headers)).status == 200


async def test_static_token_is_the_only_accepted_credential(mesh):
    frontend = await mesh.start_bridge(token="sesame")

    for token, status in [(None, 401), ("other", 401), ("sesame", 200)]:
        assert (
            await (await frontend.open_client(token=token)).request("tools/list")
        ).status == status


async def test_static_token_that_is_an_api_key_retains_its_limits(mesh):
    token = mesh.create_key("agent", allow=["pubmed_*"])
    authenticator = (await mesh.start_bridge(token=token)).bridge.authenticator

    principal = await authenticator.authenticate(Credentials(token), CALLER_ROLES)
    assert principal.allow == ("pubmed_*",)

    mesh.create_key("agent", revoked=True)
    with pytest.raises(UnauthenticatedError, match="revoked"):
        await authenticator.authenticate(Credentials(token), CALLER_ROLES)


@pytest.mark.parametrize(
    ("options", "peer", "is_allowed"),
    [
        ({}, "127.0.0.1", True),
        ({}, "::ffff:127.0.0.1", True),
        ({}, "192.168.1.5", False),
        ({"host": "0.0.0.0"}, "127.0.0.1", False),
        ({"host": "0.0.0.0", "private_callers": True}, "192.168.1.5", True),
        ({"host": "::", "private_callers": True}, "fd00::5", True),
        ({"host": "::", "private_callers": True}, "::ffff:8.8.8.8", False),
        ({"host": "0.0.0.0", "private_callers": True, "token": "t"}, "192.168.1.5", False),
    ],
)
async def test_anonymous_access_depends_on_options_and_peer_address(options, peer, is_allowed):
    authenticator = Bridge(InvokerService(), None, BridgeOptions(**options)).authenticator
    # An in-process request, which has no socket to look up.
    credentials = Credentials("", Peer((peer, 40000), None))

    if is_allowed:
        assert await authenticator.authenticate(credentials, CALLER_ROLES) is ANONYMOUS
    else:
        with pytest.raises(UnauthenticatedError):
            await authenticator.authenticate(credentials, CALLER_ROLES)


def test_unauthenticated_lan_server_accepts_only_hosts_safe_from_dns_rebinding():
    validator = HostValidator(BridgeOptions(host="0.0.0.0", private_callers=True))

    for host in (b"gpu-box:8080", b"gpu-box.local", b"192.168.1.5:8080", b"[fd00::5]:8080"):
        validator.check_host_and_origin({b"host": host})
    with pytest.raises(MisdirectedError):
        validator.check_host_and_origin({b"host": b"gpu-box.evil.example:8080"})


def test_server_that_requires_api_keys_accepts_any_host_but_no_foreign_origin():
    validator = HostValidator(BridgeOptions(host="0.0.0.0"))

    validator.check_host_and_origin({b"host": b"bridge.mesh.svc:8080"})
    with pytest.raises(ForbiddenError):
        validator.check_host_and_origin(
            {b"host": b"bridge.mesh.svc:8080", b"origin": b"http://evil.example"}
        )


@pytest.mark.parametrize("path", ["/mcp", "/size"])
async def test_oversized_body_is_rejected_with_or_without_content_length(mesh, path):
    frontend = await start_with_custom_routes(mesh)

    async def generate_large_body():
        for _ in range(100):
            yield b" " * (1 << 20)
            await asyncio.sleep(0)

    reader, writer = await asyncio.open_connection("127.0.0.1", frontend.server.port)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {MAX_MESSAGE_BYTES + 1}"
    writer.write(head.encode() + b"\r\n\r\n")
    assert b" 413 " in await reader.readline()
    writer.close()

    async with frontend.http.post(
        frontend.origin + path, data=generate_large_body(), headers=DEFAULT_HEADERS
    ) as response:
        assert response.status == 413
        assert "The request is larger than the limit of 64 MiB." in await response.text()


async def test_deep_nesting_is_rejected_and_the_next_call_succeeds(mesh):
    await mesh.start_upstream(MockUpstream(*STANDARD_TOOLS))
    frontend = await mesh.start_bridge()
    client = RawClient(frontend.http, frontend.url, "legacy")

    response = await client.send(b"[" * 100_000, client.headers)

    assert response.status == 413
    assert response.error["message"] == "The request is nested deeper than the limit of 128 levels."
    assert (await client.call("echo", {"a": [[1]]})).value == {"a": [[1]]}
