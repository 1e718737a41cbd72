"""Every HTTP route of a running mesh, with a missing, invalid or revoked key, and each role."""

import re

import aiohttp
import pytest
from starlette.routing import Route, WebSocketRoute

from invoker_service.service import InvokerService
from mcp_bridge.app import FrontendOptions, HttpFrontend
from mesh_core.model.principal import Role
from mesh_core.rpc.registry_client import RegistryClient
from mesh_core.service_host import ServiceHost
from registry_service.service import RegistryService
from tests.support.bridge_client import RawClient
from tests.support.cluster import ReplicatedCluster
from tests.support.mesh import start_tu_up
from tests.support.processes import Processes
from tests.support.records import build_key_record, get_token
from tests.support.waiting import wait_until_async

PUBLIC = None
TOOL_ROLES = {Role.CALLER, Role.ADMIN}
# A route that is not listed here fails the tests.
ALLOWED_ROLES = {
    "/mcp": TOOL_ROLES,
    "/mcp/compact": TOOL_ROLES,
    "/tools/call": TOOL_ROLES,
    "/expert-sessions/public/{uuid}": PUBLIC,
    "/relay/tunnel": {Role.COMPUTER},
    "/remote-servers/preflight": {Role.COMPUTER},
    "/relay/endpoints/{tunnel}": {Role.SERVICE},
    "/": PUBLIC,
    "/console": PUBLIC,
    "/console/": PUBLIC,
    "/console/{file}": PUBLIC,
    "/discover/{uuid}": PUBLIC,
    "/console/api/sign-in": TOOL_ROLES,
    "/console/api/sign-out": TOOL_ROLES,
    "/console/api/me": TOOL_ROLES,
    "/console/api/status": TOOL_ROLES,
    "/console/api/tools": TOOL_ROLES,
    "/console/api/tool": TOOL_ROLES,
    "/console/api/call": TOOL_ROLES,
    "/console/api/published": TOOL_ROLES,
    "/console/api/computers": {Role.ADMIN},
    "/console/api/publish": {Role.ADMIN},
    "/console/api/unpublish": {Role.ADMIN},
}
KEYS = [
    *(build_key_record(f"valid-{role}", role) for role in Role),
    *(build_key_record(f"revoked-{role}", role, revoked=True) for role in Role),
]


def iter_routes():
    frontend = HttpFrontend(ServiceHost(), RegistryService(), InvokerService(), FrontendOptions())
    for route in frontend.bridge.routes:
        assert isinstance(route, Route | WebSocketRoute), f"unsupported route type: {route}"
        if isinstance(route, WebSocketRoute):
            yield "WEBSOCKET", route.path
        else:
            for method in sorted(route.methods or ("GET", "POST", "DELETE")):
                yield method, route.path


@pytest.fixture(
    scope="module", params=["one node", pytest.param("cluster", marks=pytest.mark.slow)]
)
def mesh(request, tmp_path_factory):
    """Yields the bridge's URL, the registry's address and the admin key."""
    directory = tmp_path_factory.mktemp("routes")
    if request.param == "cluster":
        with ReplicatedCluster(directory) as cluster:
            yield cluster.bridges[0].url, cluster.registries[0].address, cluster.admin_key
        return
    with Processes(directory) as processes:
        admin_key = get_token("first-admin")
        node = start_tu_up(
            processes, home=directory / "home", env={"TOOLUNIVERSE_ADMIN_KEY": admin_key}
        )
        yield node.url, node.address, admin_key


@pytest.fixture
async def fetch_status(mesh):
    origin, *registry_access = mesh

    async def fetch_status(method, path, token, **headers):
        url = origin + re.sub(r"\{.*?\}", "0", path)
        message, mcp_headers = RawClient(http, url, token=token).build_request("tools/list", {})
        if method == "WEBSOCKET":
            try:
                await (await http.ws_connect(url, headers=mcp_headers | headers)).close()
            except aiohttp.WSServerHandshakeError as error:
                return error.status
            return 101
        options = {"json": message if method == "POST" else None, "allow_redirects": False}
        async with http.request(method, url, headers=mcp_headers | headers, **options) as response:
            return response.status

    registry = RegistryClient(*registry_access)
    await registry.apply(KEYS)
    await registry.close()
    async with aiohttp.ClientSession() as http:

        async def are_keys_loaded():
            return await fetch_status("POST", "/mcp", get_token("valid-caller")) == 200

        await wait_until_async(are_keys_loaded)
        yield fetch_status


def test_the_table_lists_exactly_the_routes_that_are_served():
    assert {path for _, path in iter_routes()} == set(ALLOWED_ROLES)


@pytest.mark.parametrize(("method", "path"), list(iter_routes()))
async def test_route_authorizes_only_its_roles(fetch_status, method, path):
    invalid_tokens = [None, get_token("nobody"), *(get_token(f"revoked-{role}") for role in Role)]
    if ALLOWED_ROLES[path] is PUBLIC:
        # A public route responds the same with and without an API key.
        admin_status = await fetch_status(method, path, get_token("valid-admin"))
        assert await fetch_status(method, path, None) == admin_status < 500
        return
    for token in invalid_tokens:
        assert await fetch_status(method, path, token) == 401, token
    for role in Role:
        status = await fetch_status(method, path, get_token(f"valid-{role}"))
        assert status != 401 and status != 500, role
        assert (status != 403) == (role in ALLOWED_ROLES[path]), (role, status)


@pytest.mark.parametrize(("method", "path"), list(iter_routes()))
async def test_foreign_host_or_origin_is_rejected_despite_a_valid_api_key(
    fetch_status, method, path
):
    token = get_token(f"valid-{min(ALLOWED_ROLES[path] or Role)}")
    assert await fetch_status(method, path, token, Origin="http://elsewhere.example") == 403
    expected_status = 403 if method == "WEBSOCKET" else 421
    assert await fetch_status(method, path, token, Host="elsewhere.example") == expected_status
