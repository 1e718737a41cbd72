"""Per-caller and per-tunnel state is consistent across replicas."""

import asyncio
import signal

import pytest

from tests.support.cluster import ReplicatedCluster
from tests.support.processes import TU, find_free_port
from tests.support.tcp_proxy import build_forwarder
from tests.support.telemetry import Scrape
from tests.support.traffic import call_tool, generate_call_id
from tests.support.upstream import MockUpstream, echo
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with ReplicatedCluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


def create_key(cluster, name, *flags):
    result = cluster.run_tu("key", "create", name, *flags)
    assert result.returncode == 0, result.stderr
    cluster.wait_for_config()
    return result.stdout.strip()


def count_calls_by_invoker(cluster, **labels):
    return [
        Scrape.from_port(invoker.ops_port).get_total("calls_total", **labels)
        for invoker in cluster.invokers
    ]


def test_stateful_upstream_pins_a_caller_to_one_invoker_and_endpoint(cluster):
    with (
        MockUpstream(echo, protocol="legacy") as first_upstream,
        MockUpstream(echo, protocol="legacy") as second_upstream,
    ):
        cluster.apply(
            upstreams=[
                {
                    "name": "pinned",
                    "urls": [first_upstream.url, second_upstream.url],
                    "stateful": True,
                }
            ]
        )

        def count_calls():
            return [
                len(first_upstream.calls),
                len(second_upstream.calls),
                *count_calls_by_invoker(cluster, upstream="pinned"),
            ]

        for name in ("ada", "bob"):
            key, initial_counts = create_key(cluster, name), count_calls()
            for bridge in cluster.bridges * 6:
                assert call_tool(bridge.mcp_url, key, "pinned_echo", {}).outcome == "ok"
            deltas = [
                current - previous
                for current, previous in zip(count_calls(), initial_counts, strict=True)
            ]
            assert sorted(deltas[:2]) == sorted(deltas[2:]) == [0, 12]
        cluster.run_tu("disconnect", "pinned")


def test_api_key_quota_is_shared_by_the_invokers(cluster):
    key = create_key(cluster, "metered", "--quota", "0.001", "--burst", "5")

    outcomes = [
        call_tool(bridge.mcp_url, key, "write", {"call_id": generate_call_id()}).outcome
        for bridge in cluster.bridges * 20
    ]

    assert outcomes == ["ok"] * 5 + ["rate_limited"] * 35
    assert all(count_calls_by_invoker(cluster, outcome="rate_limited"))


def test_tunnel_agent_survives_a_bridge_failure_and_reconnects_without_a_registry(cluster):
    env = {"TOOLUNIVERSE_SERVICE_KEY": create_key(cluster, "lab", "--role", "computer")}
    key, port = create_key(cluster, "colleague", "--allow", "gpu_*"), find_free_port()
    first_bridge, second_bridge = cluster.bridges
    backends, connections = [first_bridge], []

    async def connect_to_backend():
        connections.append(
            connection := await asyncio.open_connection("127.0.0.1", backends[0].port)
        )
        return connection

    async def abort_connection():
        connections[-1][1].transport.abort()

    def is_callable():
        return call_tool(second_bridge.mcp_url, key, "gpu_echo", {}).outcome == "ok"

    def get_endpoint_counts():
        return {
            Scrape.from_port(i.ops_port).get_total("endpoints", upstream="gpu")
            for i in cluster.invokers
        }

    with MockUpstream(echo) as server:
        balancer = server.run(
            asyncio.start_server(build_forwarder(connect_to_backend), "127.0.0.1", port)
        )
        flags = ["--name", "gpu", "--service", f"http://127.0.0.1:{port}"]
        agent = cluster.processes.start(TU, "serve", "--forward", server.url, *flags, env=env)
        wait_until(is_callable)

        backends[0] = second_bridge
        first_bridge.stop(signal.SIGKILL)
        wait_until(lambda: get_endpoint_counts() == {2})
        assert all(is_callable() for _ in range(20))
        wait_until(lambda: get_endpoint_counts() == {1}, timeout=120)

        for registry in cluster.registries:
            registry.stop(signal.SIGKILL)
        server.run(abort_connection())
        agent.wait_for(lambda: agent.output.count("Sharing 'gpu'") == 3)
        wait_until(is_callable)
        agent.stop()
        balancer.get_loop().call_soon_threadsafe(balancer.close)
