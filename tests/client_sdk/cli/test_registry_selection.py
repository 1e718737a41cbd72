"""Admin commands print which registry they use, and validate tool names against it."""

import json

import pytest

from tests.support.mesh import start_registry, start_tu_up
from tests.support.processes import find_free_port, run_tu
from tests.support.upstream import MockUpstream
from tests.support.waiting import wait_until


def write_config(directory, url, **fields):
    path = directory / "mesh.json"
    path.write_text(json.dumps({"upstreams": [{"name": "shop", "url": url, **fields}]}))
    return path


def test_admin_key_without_a_registry_address_prints_a_warning(tmp_path, home):
    config = write_config(tmp_path, "http://127.0.0.1:9/mcp")
    result = run_tu("apply", config, env={"TOOLUNIVERSE_ADMIN_KEY": "the-key-of-a-cluster"})
    assert f"Registry: the local database {home / 'registry.db'}" in result.stderr
    assert (
        "TOOLUNIVERSE_ADMIN_KEY is set" in result.stderr
        and "set TOOLUNIVERSE_REGISTRY" in result.stderr
    )
    export_result = run_tu("export")
    assert export_result.stdout.startswith("upstreams:") and "registry.db" in export_result.stderr


def test_database_url_without_a_registry_address_changes_nothing(home):
    database = "postgresql://user:password@127.0.0.1:9/mesh"
    result = run_tu("key", "create", "agent", env={"TOOLUNIVERSE_DATABASE": database})
    assert (result.returncode, result.stdout, home.exists()) == (2, "", False)
    assert "Set TOOLUNIVERSE_REGISTRY" in result.stderr and "password" not in result.stderr


@pytest.mark.slow
def test_remote_registry_address_is_printed(processes):
    registry = start_registry(processes)
    env = {"TOOLUNIVERSE_REGISTRY": registry.address}
    result = run_tu("key", "create", "agent", env=env)
    assert result.stderr.startswith(f"Registry: {registry.address}\n")
    assert len(result.stdout.splitlines()) == 1
    assert "this is the local configuration" in run_tu("status", env=env).stderr


@pytest.mark.slow
def test_apply_writes_to_the_database_of_the_running_node(processes, tmp_path, home):
    node = start_tu_up(processes, "--database", f"sqlite:///{tmp_path / 'other.db'}")
    wait_until((home / "node.json").exists)
    result = run_tu("apply", write_config(tmp_path, "http://127.0.0.1:9/mcp"))
    assert f"Registry: {node.address}" in result.stderr
    wait_until(lambda: "shop" in run_tu("status").stdout)
    assert not (home / "registry.db").exists()


@pytest.mark.slow
def test_misspelled_tool_name_is_reported_after_discovery(processes, tmp_path):
    async def create_order():
        return "ordered"

    port = find_free_port()
    fields = {"policy": {"cache": True}, "tools": {"create_ordr": {"cache": False}}}
    config = write_config(tmp_path, f"http://127.0.0.1:{port}/mcp", **fields)
    assert "were not checked" in run_tu("apply", config).stderr
    with MockUpstream(create_order, port=port) as shop:
        node = start_tu_up(processes, config)
        for _ in range(3):
            assert run_tu("run", "shop_create_order", "--mesh", node.address).returncode == 0
        assert len(shop.calls) == 3
        assert "Did you mean 'create_order'?" in run_tu("status").stdout
        doctor_result = run_tu("doctor")
        assert (
            doctor_result.returncode,
            "Did you mean 'create_order'?" in doctor_result.stdout,
        ) == (1, True)
        assert run_tu("apply", config).returncode == 2
        create_result = run_tu("key", "create", "agent", "--deny", "shop_create_ordr")
        assert "Did you mean 'shop_create_order'?" in create_result.stderr
        assert run_tu("apply", config, "--allow-unknown-tools").returncode == 0

        config.write_text(config.read_text().replace("ordr", "order"))
        assert run_tu("apply", config).returncode == 0
        wait_until(lambda: run_tu("doctor").returncode == 0)
