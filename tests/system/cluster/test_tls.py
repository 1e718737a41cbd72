"""Every hop encrypted: HTTPS to the bridge, mutual TLS for gRPC, and a private CA upstream."""

import ssl
from types import SimpleNamespace

import aiohttp
import pytest
import trustme
import yaml

from mesh_core.auth.bootstrap_keys import generate_token
from tests.support.certificates import write_identity
from tests.support.mesh import start_cluster
from tests.support.processes import Processes, run_tu
from tests.support.traffic import call_tool
from tests.support.upstream import MockUpstream, echo
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

API_KEY = generate_token()


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    directory, mesh_ca, upstream_ca = tmp_path_factory.mktemp("tls"), trustme.CA(), trustme.CA()
    upstream_ca.cert_pem.write_to_path(directory / "private.crt")
    server_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    upstream_ca.issue_cert("127.0.0.1").configure_cert(server_context)
    keys = {"TOOLUNIVERSE_ADMIN_KEY": API_KEY, "TOOLUNIVERSE_API_TOKEN": API_KEY}
    env = write_identity(directory / "mesh", mesh_ca, "127.0.0.1") | keys
    with Processes(directory) as processes, MockUpstream(echo, ssl=server_context) as upstream:
        mutual_tls_env = {"TOOLUNIVERSE_MUTUAL_TLS": "true"}
        cluster = start_cluster(processes, home=directory / "home", env=env | mutual_tls_env)
        upstreams = [
            {"name": "trusted", "url": upstream.url, "ca_file": str(directory / "private.crt")},
            {"name": "untrusted", "url": upstream.url},
        ]
        (directory / "mesh.yaml").write_text(yaml.safe_dump({"upstreams": upstreams}))
        apply_result = cluster.run_tu("apply", directory / "mesh.yaml")
        assert apply_result.returncode == 0, apply_result.stderr
        client_context = ssl.create_default_context(cafile=env["TOOLUNIVERSE_TLS_CA"])
        url = cluster.mcp_url.replace("http:", "https:")

        def call_over_tls(tool):
            return call_tool(url, API_KEY, tool, {"a": 1}, ssl=client_context)

        wait_until(lambda: call_over_tls("trusted_echo").outcome != "unknown_tool")
        addresses = {
            name: cluster.env[name] for name in ("TOOLUNIVERSE_MESH", "TOOLUNIVERSE_REGISTRY")
        }
        yield SimpleNamespace(call=call_over_tls, url=url, ca=mesh_ca, env=keys | addresses)


def test_call_uses_tls_on_every_hop(mesh):
    assert mesh.call("trusted_echo") == ("ok", '{"a":1}')


def test_an_upstreams_private_ca_is_trusted_only_where_it_is_configured(mesh):
    wait_until(lambda: "certificate is not trusted" in mesh.call("untrusted_echo").text)


def test_bridge_rejects_plain_http_and_presents_its_own_certificate(mesh):
    with pytest.raises(aiohttp.ClientConnectorCertificateError):
        call_tool(mesh.url, API_KEY, "trusted_echo", {})
    with pytest.raises(aiohttp.ClientError):
        call_tool(mesh.url.replace("https:", "http:"), API_KEY, "trusted_echo", {})


@pytest.mark.parametrize("command", [("run", "trusted_echo", "{}"), ("connections",)])
@pytest.mark.parametrize("client", ["certified", "no certificate", "another CA's", "no TLS"])
def test_grpc_accepts_only_client_certificates_signed_by_the_ca(mesh, tmp_path, client, command):
    tls = write_identity(tmp_path / "ours", mesh.ca, "client")
    ca_env = {"TOOLUNIVERSE_TLS_CA": tls["TOOLUNIVERSE_TLS_CA"]}
    env = {
        "certified": tls,
        "no certificate": ca_env,
        "another CA's": write_identity(tmp_path / "theirs", trustme.CA(), "client") | ca_env,
        "no TLS": {},
    }[client]
    result = run_tu(*command, env=mesh.env | env)
    assert (result.returncode == 0) == (client == "certified"), result.stdout + result.stderr
    assert client == "certified" or "Cannot reach the" in result.stdout + result.stderr
