"""Every release's stored data is readable. Fix a failure with a migration, not a new dump."""

import asyncio
import hashlib
import json
import os
import time
from pathlib import Path

import pytest
import yaml

from invoker_service.service import InvokerService
from mesh_config.export import export_yaml
from mesh_core.interfaces.registry import Kind, Ref
from mesh_core.model.principal import LOCAL
from mesh_core.rpc.registry_client import RegistryClient
from mesh_core.sharing.index import SharingIndex
from registry_service.service import RegistryService
from tests.compatibility import dumps, scenario
from tests.support.mesh import start_tu_up
from tests.support.postgres import Postgres
from tests.support.redis import RedisServer
from tests.support.telemetry import run_python
from tests.support.traffic import call_tool

RELEASES = sorted(Path(__file__).with_name("releases").iterdir())
SECRET_DIGEST = hashlib.sha256(b"fixture-secret-0123456789").hexdigest()

pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


@pytest.fixture(autouse=True)
def environment(tmp_path, monkeypatch):
    for name, value in scenario.build_environment(tmp_path).items():
        monkeypatch.setenv(name, value)


def get_shift_seconds(expected):
    """Makes the records 60 s old, so that a pending record's owner has timed out."""
    return int(time.time() - 60 - expected["written_at"])


def load_fixture(directory, home):
    expected = json.loads((directory / "expected.json").read_text())
    dumps.load_data_directory(directory / "home", home, get_shift_seconds(expected))
    return expected


async def check_config(database, expected):
    """Checks the config, then deletes the records whose addresses an invoker would connect to."""
    registry, invoker, sharing_index = RegistryService(database), InvokerService(), SharingIndex()
    changes = registry.get_changes_since()
    invoker.apply(changes)
    sharing_index.apply(changes)

    expected_kinds = {"upstream", "tool", "key", "manifest", "lease", "publication"}
    assert {record.kind for record in changes.puts} >= expected_kinds
    assert yaml.safe_load(export_yaml(changes.puts)) == yaml.safe_load(expected["export"])
    assert {tool["name"] for tool in invoker.get_tool_list(LOCAL).tools} == set(expected["tools"])
    assert set(invoker.snapshot.upstreams) == {"shop", "offline", "gpu"}
    assert invoker.get_status_snapshot(LOCAL).problems == []
    assert len(sharing_index.get_leases("gpu")) == len(sharing_index.get_publications("gpu")) == 1

    leases = [
        Ref(Kind.LEASE, name) for name, lease in sharing_index.leases.items() if lease.upstream
    ]
    await registry.apply(deletes=[Ref(Kind.UPSTREAM, "offline"), *leases])
    await invoker.close()
    await registry.close()


async def check_admin_keys(mesh, tokens):
    for token in tokens:
        client = RegistryClient(mesh.address, token)
        assert await client.get(Kind.TOOL, "gene")
        await client.close()


def check_calls(mesh, expected):
    tokens = expected["tokens"]
    for tool, result in expected["mcp_results"].items():
        meta = scenario.MCP_CALLS[tool]
        assert scenario.call_over_mcp(mesh, tokens["agent"], tool, **meta) == result
    arguments = {"item": "pipette"}
    pending_response = call_tool(
        mesh.mcp_url, tokens["agent"], "shop_hang", arguments, idempotencyKey="1"
    )
    assert pending_response.outcome == "outcome_unknown"
    assert not Path(os.environ["FIXTURE_MARKER_FILE"]).exists()

    outcome, text = call_tool(mesh.mcp_url, tokens["agent"], "shop_order", {}, idempotencyKey="2")
    assert (outcome, json.loads(text)["token_digest"]) == ("ok", SECRET_DIGEST)
    assert text != expected["mcp_results"]["shop_order"][1]

    assert call_tool(mesh.mcp_url, tokens["limited"], "shop_search", {}).outcome == "ok"
    assert call_tool(mesh.mcp_url, tokens["limited"], "shop_order", {}).outcome == "forbidden"
    for token in (tokens["retired"], ""):
        assert call_tool(mesh.mcp_url, token, "shop_search", {}).outcome == "HTTP 401"


def check_mesh(mesh, directory, expected):
    stored_tokens = [path.read_text().strip() for path in directory.glob("home/*.key")]
    assert len(stored_tokens) == 2
    asyncio.run(check_admin_keys(mesh, [*stored_tokens, expected["tokens"]["operator"]]))
    check_calls(mesh, expected)


def test_data_directory_of_a_release_loads_without_data_loss(release, processes, home):
    directory = release / "single_node"
    expected = load_fixture(directory, home)
    # `tu up` caches in memory, so only the embedded SDK reads cache.db.
    del expected["mcp_results"]["shop_search"]

    asyncio.run(check_config(None, expected))
    check_mesh(start_tu_up(processes), directory, expected)

    results = json.loads(run_python(scenario.EMBEDDED_PROGRAM).stdout)
    assert results == expected["embedded_results"]


@pytest.mark.slow
def test_postgres_and_redis_data_of_a_release_load_without_data_loss(release, processes, home):
    directory = release / "cluster"
    expected = load_fixture(directory, home)
    with Postgres() as postgres:
        database, redis = postgres.create_database(), RedisServer(processes)
        dumps.load_postgres(directory / "postgres.sql", database)
        dumps.load_redis(directory / "redis.jsonl", redis.url, get_shift_seconds(expected))

        asyncio.run(check_config(database, expected))
        mesh = start_tu_up(processes, "--database", database, "--redis", redis.url)
        check_mesh(mesh, directory, expected)
