"""A server without API keys serves only direct requests from the OS user who started it."""

import json
import re
import sys
from pathlib import Path

import grpc
import pytest

from tests.support.bridge_client import PROTOCOLS, RawClient
from tests.support.mesh import start_cluster, start_tu_up
from tests.support.other_user import OTHER_UID, start_proxy_as_other_user
from tests.support.processes import ROOT, TU, Processes, find_free_port, run_tu
from tests.support.waiting import wait_until
from toolmesh.v1 import invoker_pb2
from tooluniverse import ToolUniverse

EXAMPLES = ROOT / "examples/tools.py"
TOOL, ARGUMENTS = "analyse_dna", {"sequence": "GGCA"}
FORWARDING_HEADERS = [
    *("Forwarded", "X-Forwarded-For", "X-Forwarded-Proto", "X-Forwarded-Host", "X-Real-IP"),
    *("Via", "CF-Connecting-IP"),
]
SMCP_PROGRAM = """
import sys, fastapi, uvicorn
from tooluniverse import SMCP, register_mcp_tool, start_mcp_server
port, mcp, app = int(sys.argv[1]), SMCP(), fastapi.FastAPI()
app.mount("/mcp", mcp.app)
register_mcp_tool("a", mcp_config={"port": port})(type("A", (), {"run": lambda self, _: 1}))
"""


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    directory = tmp_path_factory.mktemp("keyless")
    with Processes(directory) as processes:
        yield start_tu_up(processes, EXAMPLES, home=directory / "home")


async def check_http_access(http, port, proxy_port, expected_hint):
    owner = RawClient(http, f"http://127.0.0.1:{port}/mcp")
    assert (await owner.request("tools/list")).status == 200
    for name in FORWARDING_HEADERS:
        response = await owner.request("tools/list", headers={name: "10.0.0.7"})
        assert (response.status, expected_hint in response.error["message"]) == (401, True), name
    for path in ("/mcp", "/mcp/compact"):
        for protocol in PROTOCOLS:
            other_user = RawClient(http, f"http://127.0.0.1:{proxy_port}{path}", protocol)
            response = await other_user.call(TOOL, ARGUMENTS)
            assert response.status == 401
            assert f"uid {OTHER_UID}" in response.error["message"]
            assert expected_hint in response.error["message"]


def get_rpc_statuses(address, metadata=()):
    """Returns each invoker RPC's status code, and whether its message suggests `tu key create`."""
    statuses = set()
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        service = invoker_pb2.DESCRIPTOR.services_by_name["Invoker"]
        for method in service.methods:
            rpc = channel.stream_stream(f"/{service.full_name}/{method.name}")
            with pytest.raises(grpc.RpcError) as exc_info:
                next(rpc(iter([b""]), metadata=metadata, timeout=30))
            statuses.add((exc_info.value.code(), "tu key create" in exc_info.value.details()))
    return statuses


async def test_up_rejects_other_users_and_proxies_over_http(node, processes, http):
    proxy_port = start_proxy_as_other_user(processes, node.port)
    await check_http_access(http, node.port, proxy_port, "tu key create")

    admin_key = Path(node.env["TOOLUNIVERSE_HOME"], "admin.key").read_text().strip()
    authenticated_client = RawClient(http, f"http://127.0.0.1:{proxy_port}/mcp", token=admin_key)
    response = await authenticated_client.call(
        TOOL, ARGUMENTS, headers={"X-Forwarded-For": "10.0.0.7"}
    )
    assert response.value["reverse_complement"] == "TGCC"


async def test_a_logged_sign_in_link_works_only_for_the_servers_user(node, processes, http):
    code = wait_until(lambda: re.search(r"#/sign-in/(\S+)", node.output))[1]

    async def sign_in(port):
        url = f"http://127.0.0.1:{port}/console/api/sign-in"
        async with http.post(url, json={"code": code}) as response:
            return response.status

    assert await sign_in(start_proxy_as_other_user(processes, node.port)) == 401
    assert await sign_in(node.port) == 200


def test_up_rejects_other_users_and_proxies_over_grpc(node, processes):
    proxy_address = f"127.0.0.1:{start_proxy_as_other_user(processes, node.grpc_port)}"
    expected = {(grpc.StatusCode.UNAUTHENTICATED, True)}

    assert get_rpc_statuses(proxy_address) == expected
    assert get_rpc_statuses(node.address, [("x-forwarded-for", "10.0.0.7")]) == expected
    call = {"name": TOOL, "arguments": ARGUMENTS}
    with ToolUniverse(mesh=node.address) as owner, ToolUniverse(mesh=proxy_address) as other_user:
        assert owner.run(call)["reverse_complement"] == "TGCC"
        assert "tu key create" in other_user.run(call)["error"]


@pytest.mark.slow
def test_up_identifies_ipv6_peers(processes):
    node = start_tu_up(processes, EXAMPLES, "--host", "::1", wait=False)
    node.process.wait_for(lambda: "is up" in node.output)
    proxy_port = start_proxy_as_other_user(processes, node.grpc_port, "::1")

    command = ("run", TOOL, json.dumps(ARGUMENTS), "--mesh")
    assert "TGCC" in run_tu(*command, f"[::1]:{node.grpc_port}").stdout
    assert f"uid {OTHER_UID}" in run_tu(*command, f"127.0.0.1:{proxy_port}").stderr


@pytest.mark.slow
async def test_a_cluster_on_loopback_rejects_other_users(processes, http):
    cluster = start_cluster(processes)
    bridge_proxy_port = start_proxy_as_other_user(processes, cluster.bridge.port)
    invoker_proxy_port = start_proxy_as_other_user(processes, cluster.invoker.grpc_port)

    await check_http_access(http, cluster.bridge.port, bridge_proxy_port, "tu key create")
    statuses = get_rpc_statuses(f"127.0.0.1:{invoker_proxy_port}")
    assert statuses == {(grpc.StatusCode.UNAUTHENTICATED, True)}


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        (TU, "serve", EXAMPLES, "--port"),
        (TU, "serve", EXAMPLES, "--host", "0.0.0.0", "--port"),
        (sys.executable, "-c", SMCP_PROGRAM + "start_mcp_server()"),
        (sys.executable, "-c", SMCP_PROGRAM + "uvicorn.run(app, port=port)"),
    ],
    ids=["serve", "serve on a LAN", "start_mcp_server", "mounted SMCP"],
)
async def test_a_tool_server_rejects_other_users(processes, http, command):
    port = find_free_port()
    processes.start(*command, port).wait_for_port(port)
    proxy_port = start_proxy_as_other_user(processes, port)

    await check_http_access(http, port, proxy_port, "export TOOLUNIVERSE_API_TOKEN=")
    for method, path in [("GET", "/mcp/tools"), ("POST", f"/mcp/tools/{TOOL}")]:
        async with http.request(method, f"http://127.0.0.1:{proxy_port}{path}") as response:
            assert response.status == 401


@pytest.mark.slow
async def test_the_http_launcher_rejects_other_users(processes, http):
    port = find_free_port()
    processes.start(Path(TU).with_name("tooluniverse-smcp"), "--port", port).wait_for_port(port)

    await check_http_access(http, port, start_proxy_as_other_user(processes, port), "tu key create")
