"""Addresses, ports, proxies, TLS, and the standard services that other clients rely on."""

import asyncio
import base64
import datetime
import json
import socket
import subprocess

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from hypothesis import given
from hypothesis import strategies as st

from mesh_core.errors import ConfigError, UnavailableError
from mesh_core.interfaces.registry import Kind
from mesh_core.model.call import Call
from mesh_core.model.outcome import Success
from mesh_core.model.principal import LOCAL
from mesh_core.rpc.registry_client import RegistryClient
from mesh_core.rpc.replica_set import join_address, split_addresses
from mesh_core.rpc.server import RpcServer
from mesh_core.rpc.tls import TlsConfig
from tests.support.processes import find_free_port, find_program
from tests.support.records import get_token

HOSTS = st.ip_addresses().map(str) | st.from_regex(r"[a-z][a-z0-9.-]{0,20}", fullmatch=True)


@given(st.lists(st.tuples(HOSTS, st.integers(1, 65535)), min_size=1))
def test_addresses_round_trip(targets):
    assert split_addresses(", ".join(join_address(*target) for target in targets)) == targets


@given(st.text("a1:[],./@ ") | st.text())
def test_invalid_address_raises_config_error(text):
    try:
        targets = split_addresses(text)
    except ConfigError as error:
        assert "host:port" in str(error)
    else:
        assert all(host and 0 < port < 65536 for host, port in targets)


def test_api_key_invalid_in_a_header_is_rejected_and_omitted_from_the_error():
    with pytest.raises(ConfigError) as exc_info:
        RegistryClient("127.0.0.1:1", "marker\nsecret")
    assert "marker" not in str(exc_info.value)


async def test_unresolvable_host_is_named_in_the_error(mesh):
    async def resolve_host(_host):
        raise socket.gaierror

    with pytest.raises(UnavailableError, match=r"DNS has no address for nowhere\.test"):
        await mesh.create_registry_client(address="nowhere.test:1", resolver=resolve_host).list(
            Kind.KEY
        )


async def test_a_second_server_does_not_share_the_port(mesh, capfd):
    port = mesh.nodes[0].server.port

    for host in ("127.0.0.1", "localhost"):
        with pytest.raises(ConfigError, match=f"Port {port} is already in use"):
            await RpcServer(host, port).start()
    assert capfd.readouterr().err == ""


async def test_proxy_environment_variables_are_ignored(mesh, monkeypatch):
    for name in ("no_proxy", "no_grpc_proxy"):
        monkeypatch.delenv(name, raising=False)
    for name in ("http_proxy", "https_proxy", "grpc_proxy"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{find_free_port()}")

    assert await mesh.create_registry_client().list(Kind.KEY)


def issue_certificate(directory, name, issuer=None):
    """Writes a certificate and its private key. Without `issuer`, it is a self-signed CA."""
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    issuer_name, issuer_key = issuer or (subject, key)
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(issuer_name, subject, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.BasicConstraints(issuer is None, None), critical=True)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), critical=False)
        .sign(issuer_key, hashes.SHA256())
    )
    pem, no_encryption = serialization.Encoding.PEM, serialization.NoEncryption()
    (directory / f"{name}.crt").write_bytes(certificate.public_bytes(pem))
    (directory / f"{name}.key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, no_encryption)
    )
    return subject, key


@pytest.fixture
def certificates(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ca, other_ca = issue_certificate(tmp_path, "ca"), issue_certificate(tmp_path, "other-ca")
    for name, issuer in [("localhost", ca), ("client", ca), ("untrusted", other_ca)]:
        issue_certificate(tmp_path, name, issuer)


async def test_tls_verifies_the_server_name_and_mutual_tls_verifies_the_client(mesh, certificates):
    tls_node = await mesh.start_node(tls=TlsConfig("localhost.crt", "localhost.key"))
    mtls_node = await mesh.start_node(tls=TlsConfig("localhost.crt", "localhost.key", "ca.crt"))

    async def can_connect(node, tls, host="localhost"):
        client = mesh.create_invoker_client(address=f"{host}:{node.server.port}", tls=tls)
        outcome = await client.invoke(Call("echo", {}, LOCAL))
        assert isinstance(outcome, Success) or "TLS" in outcome.message
        return isinstance(outcome, Success)

    assert await can_connect(tls_node, TlsConfig(ca="ca.crt"))
    assert await can_connect(mtls_node, TlsConfig("client.crt", "client.key", "ca.crt"))
    results = await asyncio.gather(
        can_connect(tls_node, None),
        can_connect(tls_node, TlsConfig()),
        can_connect(tls_node, TlsConfig(ca="other-ca.crt")),
        can_connect(tls_node, TlsConfig(ca="ca.crt"), host="127.0.0.1"),
        can_connect(mtls_node, TlsConfig(ca="ca.crt")),
        can_connect(mtls_node, TlsConfig("untrusted.crt", "untrusted.key", "ca.crt")),
    )
    assert not any(results)


@pytest.mark.parametrize(
    ("tls", "expected_message"),
    [
        (TlsConfig(ca="ca.crt"), "requires a certificate"),
        (TlsConfig("localhost.crt"), "Set both"),
        (TlsConfig("missing.crt", "localhost.key"), "Cannot read missing.crt"),
        (TlsConfig("localhost.crt", "client.key"), "localhost.crt and client.key"),
        (TlsConfig("localhost.crt", "localhost.key", "ca.key"), "ca.key must contain"),
    ],
)
def test_invalid_tls_files_are_named_in_the_error(certificates, tls, expected_message):
    with pytest.raises(ConfigError, match=expected_message):
        RpcServer("127.0.0.1", 0, tls)


def test_client_reads_tls_settings_from_the_environment(monkeypatch):
    assert TlsConfig.from_env() is None
    monkeypatch.setenv("TOOLUNIVERSE_TLS", "1")
    assert TlsConfig.from_env() == TlsConfig()
    monkeypatch.setenv("TOOLUNIVERSE_TLS_CA", "ca.crt")
    assert TlsConfig.from_env() == TlsConfig(ca="ca.crt")


async def test_grpcurl_finds_the_services_checks_health_and_makes_requests(mesh):
    node, executable = mesh.nodes[0], find_program("grpcurl")

    async def run_grpcurl(target, request=None):
        flags = ["-plaintext", "-H", f"authorization: Bearer {get_token('admin')}"]
        flags += [] if request is None else ["-d", json.dumps(request)]
        command = [executable, *flags, node.address, target]
        output = await asyncio.to_thread(subprocess.check_output, command, text=True)
        return output if request is None else json.loads(output)

    def encode_json_base64(value):
        return base64.b64encode(json.dumps(value).encode()).decode()

    assert {"toolmesh.v1.Registry", "toolmesh.v1.Invoker"} < set(
        (await run_grpcurl("list")).split()
    )
    health_check_method = "grpc.health.v1.Health/Check"
    assert await run_grpcurl(health_check_method, {"service": "toolmesh.v1.Invoker"}) == {
        "status": "SERVING"
    }
    node.server.set_serving(False)
    assert await run_grpcurl(health_check_method, {}) == {"status": "NOT_SERVING"}

    request = {"tool": "echo", "arguments": encode_json_base64({"n": 1})}
    outcome = await run_grpcurl("toolmesh.v1.Invoker/Invoke", request)
    assert json.loads(base64.b64decode(outcome["mcp_result"]))["structuredContent"] == {"n": 1}
    put = {"kind": "KIND_TOOL", "name": "t", "spec": encode_json_base64({"name": "t"})}
    assert (await run_grpcurl("toolmesh.v1.Registry/Apply", {"puts": [put]}))["changed"]
    page = await run_grpcurl("toolmesh.v1.Registry/List", {"kind": "KIND_KEY", "page_size": 1})
    assert ([record["name"] for record in page["records"]], page["next_page_token"]) == (
        ["admin"],
        "admin",
    )
