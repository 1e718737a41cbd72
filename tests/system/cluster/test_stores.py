"""Services whose stores differ or are replaced, run as real processes."""

import signal

import pytest

from mesh_core.auth.bootstrap_keys import generate_token
from tests.support.cluster import CountingUpstream, ReplicatedCluster
from tests.support.mesh import start_bridge, start_invoker, start_registry, start_tu_up
from tests.support.postgres import Postgres
from tests.support.sdk import build_call, get_error_reason, write_file
from tests.support.telemetry import Scrape
from tests.support.traffic import LoadGenerator, call_tool
from tests.support.waiting import wait_until
from tooluniverse import ToolUniverse

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]


@pytest.fixture
def keys():
    return {"TOOLUNIVERSE_ADMIN_KEY": generate_token(), "TOOLUNIVERSE_MESH_KEY": generate_token()}


@pytest.fixture
def upstream():
    with CountingUpstream() as upstream:
        yield upstream


@pytest.fixture
def config_path(tmp_path, upstream):
    spec = {"name": "ledger", "url": upstream.url, "prefix": ""}
    return write_file(tmp_path / "mesh.yaml", {"upstreams": [spec]})


def read_metric(service, name):
    return Scrape.from_port(service.ops_port).get_total(name)


def test_two_invokers_without_redis_run_an_idempotency_key_once(
    processes, tmp_path, keys, upstream, config_path
):
    registry = start_registry(processes, env=keys)
    assert registry.run_tu("apply", config_path).returncode == 0
    first_invoker, second_invoker = (
        start_invoker(processes, registry, home=tmp_path / n, env=keys) for n in "ab"
    )

    def send_order(invoker, key):
        with ToolUniverse(mesh=invoker.address) as universe:
            return universe.run_one_function(build_call("write", call_id=key), idempotency_key=key)

    assert send_order(first_invoker, "one") == "one"
    rejected_result = send_order(second_invoker, "one")
    assert upstream.run_counts == {"one": 1}
    assert (
        get_error_reason(rejected_result) == "unavailable" and "--redis" in rejected_result["error"]
    )
    assert [
        read_metric(replica, "idempotency_unavailable")
        for replica in (first_invoker, second_invoker)
    ] == [
        0,
        1,
    ]
    assert (
        "a/idempotency.db"
        in second_invoker.run_tu("status", "--mesh", second_invoker.address).stdout
    )

    first_invoker.stop(signal.SIGKILL)
    accept_result = registry.run_tu(
        "accept", "idempotency-store", env={"TOOLUNIVERSE_MESH": registry.address}
    )
    assert accept_result.returncode == 0
    wait_until(lambda: not read_metric(second_invoker, "idempotency_unavailable"))
    assert send_order(second_invoker, "two") == "two"


def test_two_nodes_on_one_database_run_an_idempotency_key_once(
    processes, tmp_path, keys, upstream, config_path
):
    with Postgres() as postgres:
        flags = [config_path, "--database", postgres.create_database()]
        nodes = [start_tu_up(processes, *flags, home=tmp_path / name, env=keys) for name in "ab"]

        results = [
            call_tool(node.mcp_url, "", "write", {"call_id": "one"}, idempotencyKey="one")
            for node in nodes
        ]

    assert upstream.run_counts == {"one": 1}
    assert [result.outcome for result in results] == ["ok", "unavailable"]
    assert "--redis" in results[1].text


def test_empty_database_changes_nothing_until_it_is_accepted(tmp_path):
    with ReplicatedCluster(tmp_path) as cluster:
        watchers, empty_database = (
            [*cluster.invokers, *cluster.bridges],
            cluster.postgres.create_database(),
        )
        with LoadGenerator(cluster) as load:
            for registry in cluster.registries:
                registry.stop()
                registry.env["TOOLUNIVERSE_DATABASE"] = empty_database
                registry.start()
                load.wait_for_calls(20)
            assert load.failures == []
            wait_until(lambda: all(read_metric(replica, "config_held") for replica in watchers))
            load.wait_for_calls()
        assert load.failures == []
        assert cluster.call("write", {"call_id": "one"}, idempotencyKey="one").outcome == "ok"
        assert all("tu accept database" in replica.output for replica in watchers)
        assert "tu accept database" in cluster.run_tu("status").stdout
        env = {"TOOLUNIVERSE_MESH_KEY": cluster.service_key}
        new_bridge = start_bridge(
            cluster.processes, cluster.invokers, cluster.registries, env=env, wait=False
        )
        new_bridge.process.wait_for(lambda: "tu accept database" in new_bridge.output)
        assert not new_bridge.is_ready()

        assert cluster.run_tu("accept", "database").returncode == 0

        wait_until(lambda: not any(read_metric(replica, "config_held") for replica in watchers))
        assert [read_metric(invoker, "tools") for invoker in cluster.invokers] == [0, 0]
        for token in (cluster.caller_key, ""):
            assert call_tool(cluster.bridges[0].mcp_url, token, "echo", {}).outcome == "HTTP 401"
        new_bridge.wait_ready()


def test_the_old_service_key_is_revoked_once_the_last_service_has_the_new_one(processes, keys):
    registry = start_registry(processes, env=dict(keys))
    invoker = start_invoker(processes, registry, env=dict(keys))
    new_key = registry.run_tu("key", "create", "next", "--role", "service").stdout.strip()
    registry.stop()
    registry.env["TOOLUNIVERSE_MESH_KEY"] = new_key
    revision = read_metric(registry.start(), "config_revision")

    # Each heartbeat for the invoker's service key increments the revision.
    wait_until(lambda: read_metric(invoker, "config_revision") > revision + 3)
    invoker.stop()

    wait_until(lambda: "Revoked the replaced service key" in registry.output)
    assert "service\tservice\trevoked" in registry.run_tu("key", "list").stdout
