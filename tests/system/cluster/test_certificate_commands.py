"""The documented commands that create a CA, and the documented behaviour of `--tls-ca`."""

import re
import ssl
import subprocess

import pytest

from mesh_core.auth.bootstrap_keys import ADMIN_KEY
from mesh_core.errors import UnavailableError
from mesh_core.interfaces.registry import Kind
from mesh_core.rpc.registry_client import RegistryClient
from mesh_core.rpc.tls import TlsConfig
from tests.support.mesh import start_registry, start_tu_up
from tests.support.postgres import Postgres
from tests.support.processes import ROOT, find_free_port
from tests.support.redis import RedisServer
from tests.support.sdk import build_call, write_file
from tests.support.traffic import call_tool
from tests.support.upstream import MockUpstream, echo
from tooluniverse import ToolUniverse

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pki")
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/operating.md").read_text(), re.DOTALL)
    [commands] = [block for block in blocks if "ca.key" in block]
    script = f"kubectl() {{ :; }}\n{commands}\nissue_certificate local IP:127.0.0.1"
    subprocess.run(["sh", "-ec", script], cwd=directory, check=True, capture_output=True)
    return directory


def get_tls_flags(pki, name):
    paths = {"cert": f"{name}.crt", "key": f"{name}.key", "ca": "ca.crt"}
    return [f"--tls-{flag}={pki / path}" for flag, path in paths.items()]


def test_documented_certificates_work_for_every_connection(pki, processes, tmp_path, monkeypatch):
    ca, certificate, key = pki / "ca.crt", pki / "local.crt", pki / "local.key"
    server_context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    server_context.load_cert_chain(certificate, key)
    redis_port = find_free_port()
    redis_files = ["--tls-cert-file", certificate, "--tls-key-file", key, "--tls-ca-cert-file", ca]
    redis = RedisServer(processes, "--tls-port", redis_port, *redis_files)
    redis_query = f"ssl_ca_certs={ca}&ssl_certfile={certificate}&ssl_keyfile={key}"

    with Postgres() as postgres, MockUpstream(echo, ssl=server_context) as upstream:
        postgres.enable_tls(certificate, key)
        spec = {"name": "up", "url": upstream.url, "ca_file": str(ca)}
        mesh = start_tu_up(
            processes,
            write_file(tmp_path / "mesh.yaml", {"upstreams": [spec]}),
            f"--database={postgres.create_database()}?sslmode=verify-full&sslrootcert={ca}",
            f"--redis=rediss://127.0.0.1:{redis_port}?{redis_query}",
            *get_tls_flags(pki, "local"),
            "--mutual-tls",
        )

        url, context = mesh.mcp_url.replace("http", "https"), ssl.create_default_context(cafile=ca)
        assert call_tool(url, "", "up_echo", {}, ssl=context, idempotencyKey="1").outcome == "ok"
        for name, path in {"CA": ca, "CERT": pki / "tls.crt", "KEY": pki / "tls.key"}.items():
            monkeypatch.setenv(f"TOOLUNIVERSE_TLS_{name}", str(path))
        with ToolUniverse(mesh=mesh.address) as universe:
            assert universe.run_one_function(build_call("up_echo", n=1), idempotency_key="2") == {
                "n": 1
            }

    assert len(redis.execute("KEYS", "toolmesh:key:*")) == 2


@pytest.mark.parametrize("is_mutual", [False, True])
async def test_only_mutual_tls_requires_a_client_certificate(pki, processes, is_mutual):
    flags = get_tls_flags(pki, "tls") + ["--mutual-tls"] * is_mutual
    registry = start_registry(processes, *flags)
    tls = TlsConfig(ca=str(pki / "ca.crt"), server_name="toolmesh-registry")
    client = RegistryClient(registry.address, ADMIN_KEY.read_token(), tls)

    if is_mutual:
        with pytest.raises(UnavailableError):
            await client.list(Kind.KEY)
    else:
        assert await client.list(Kind.KEY)
    await client.close()
