"""Resolution of a command's address, API key and TLS settings, without any connection."""

import logging
import os

import pytest

from mesh_core.rpc.tls import TlsConfig
from tests.support.processes import run_tu
from tooluniverse.cli.mesh_target import MeshTarget, resolve_mesh
from tooluniverse.cli.sdk_factory import open_universe
from tooluniverse.runtime.node_info import NodeInfo, publish_node_info

NODE = NodeInfo("127.0.0.1:9", TlsConfig(ca="node.crt", server_name="node"))


@pytest.fixture(autouse=True)
def running_node(home):
    home.mkdir()
    (home / "admin.key").write_text("file-key")
    with publish_node_info(NODE):
        yield


@pytest.mark.parametrize(
    ("address", "purpose", "expected"),
    [
        ("", "call", MeshTarget()),
        ("", "admin", MeshTarget()),
        ("", "status", MeshTarget(NODE.address, "file-key", NODE.tls)),
        (NODE.address, "call", MeshTarget(NODE.address, "file-key", NODE.tls)),
        (NODE.address, "admin", MeshTarget(NODE.address, "file-key", NODE.tls)),
        ("localhost:9", "call", MeshTarget(NODE.address, "file-key", NODE.tls)),
        ("127.0.0.1:8", "call", MeshTarget("127.0.0.1:8")),
        ("127.0.0.1:8,[::1]:8", "admin", MeshTarget("127.0.0.1:8,[::1]:8", "file-key")),
    ],
)
def test_local_meshes_get_the_data_directorys_credentials(address, purpose, expected):
    assert resolve_mesh(address, purpose) == expected


@pytest.mark.parametrize("purpose", ["call", "status", "admin"])
@pytest.mark.parametrize("address", ["mesh.invalid:8", "127.0.0.1:8,mesh.invalid:8"])
def test_a_remote_mesh_gets_an_admin_key_only_from_the_environment(address, purpose, monkeypatch):
    assert resolve_mesh(address, purpose).token == ""
    monkeypatch.setenv("TOOLUNIVERSE_ADMIN_KEY", "env-key")
    assert resolve_mesh(address, purpose).token == ("" if purpose == "call" else "env-key")


def test_the_environment_overrides_each_setting_of_the_node(monkeypatch):
    monkeypatch.setenv("TOOLUNIVERSE_API_TOKEN", "caller-key")
    monkeypatch.setenv("TOOLUNIVERSE_TLS_CA", "own.crt")
    tls = TlsConfig(ca="own.crt", server_name="node")

    assert resolve_mesh(NODE.address, "call") == MeshTarget(NODE.address, "caller-key", tls)
    assert resolve_mesh(NODE.address, "admin").token == "file-key"


def test_opening_the_sdk_sets_no_environment_variable_and_adds_one_log_handler(monkeypatch):
    monkeypatch.setattr(logging.getLogger(), "handlers", [])
    environment = dict(os.environ)

    for _ in range(2):
        open_universe(NODE.address, log_level="").close()

    assert dict(os.environ) == environment
    assert len(logging.getLogger().handlers) == 1


def test_tls_settings_of_the_environment_and_of_dotenv_are_combined(home, tmp_path):
    home.mkdir(exist_ok=True)
    (home / ".env").write_text(f"TOOLUNIVERSE_TLS_CA={tmp_path / 'missing.crt'}\n")
    env = {"TOOLUNIVERSE_TLS_SERVER_NAME": "mesh.example.org"}
    process = run_tu("list", "--mesh", "127.0.0.1:1", env=env)
    assert "missing.crt" in process.stdout + process.stderr
