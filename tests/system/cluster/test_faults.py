"""Processes and stores fail under steady load, and recover automatically."""

import asyncio
import contextlib
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from mesh_core.model.call import Call
from mesh_core.model.principal import LOCAL
from mesh_core.rpc.invoker_client import InvokerClient
from tests.support.cluster import ReplicatedCluster
from tests.support.invoker_client import decode_result
from tests.support.processes import is_listening
from tests.support.telemetry import Scrape
from tests.support.traffic import LoadGenerator, call_tool, generate_call_id
from tests.support.waiting import wait_until, wait_until_async

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    env = {"TOOLUNIVERSE_SHUTDOWN_DELAY": "1", "TOOLUNIVERSE_DRAIN_TIMEOUT": "120"}
    with ReplicatedCluster(tmp_path_factory.mktemp("cluster"), env) as cluster:
        yield cluster


def read_metric(service, name, **labels):
    return Scrape.from_port(service.ops_port).get_total(name, **labels)


@contextlib.contextmanager
def block_calls(cluster, tool):
    """Yields calls through each bridge and invoker, blocked in the upstream until exit."""
    upstream, calls = cluster.upstream, {}

    def submit_and_check_invokers():
        for bridge in (0, 1):
            call_id = generate_call_id()
            calls[call_id] = pool.submit(
                cluster.call, tool, {"call_id": call_id, "should_block": True}, bridge
            )
            wait_until(lambda call_id=call_id: upstream.run_counts[call_id])
        return len(calls) >= 12 and all(
            read_metric(replica, "in_flight") for replica in cluster.invokers
        )

    upstream.released.clear()
    with ThreadPoolExecutor(64) as pool:
        try:
            wait_until(submit_and_check_invokers)
            yield calls
        finally:
            upstream.released.set()


def wait_until_serving(invoker, load):
    wait_until(lambda: read_metric(invoker, "calls_total", outcome="ok"))
    load.wait_for_calls()


def test_promise_8_a_rolling_restart_loses_no_accepted_call(cluster):
    with LoadGenerator(cluster) as load:
        for service in cluster.services:
            with block_calls(cluster, "write") as blocked_calls:
                service.process.terminate()
                wait_until(lambda service=service: not service.is_ready())
                wait_until(lambda s=service: not is_listening(s.port or s.grpc_port))
                load.wait_for_calls(20)
            assert service.process.wait(60) == 0, service.output[-2000:]
            for call_id, call in blocked_calls.items():
                assert (call.result(), cluster.upstream.run_counts[call_id]) == (("ok", call_id), 1)
            service.start()
            load.wait_for_calls(20)
            if service in cluster.invokers:
                wait_until_serving(service, load)
    assert (load.failures, load.repeated_writes) == ([], [])


def test_documented_service_key_rotation_loses_no_call(cluster):
    new_key = cluster.run_tu("key", "create", "next-service", "--role", "service").stdout.strip()
    with LoadGenerator(cluster) as load:
        # One replica of each service at a time, as in three concurrent rollouts.
        for batch in zip(cluster.registries, cluster.invokers, cluster.bridges, strict=True):
            for service in batch:
                service.env["TOOLUNIVERSE_MESH_KEY"] = new_key
                service.process.terminate()
            for service in batch:
                service.process.wait(60)
                service.start(wait=False)
            for service in batch:
                service.wait_ready()
            load.wait_for_calls()
        assert cluster.run_tu("key", "revoke", "service").returncode == 0
        assert_write_reaches_every_bridge(cluster)
    assert (load.failures, load.repeated_writes) == ([], [])


def test_killed_invoker_fails_no_idempotent_call_and_repeats_no_other(cluster):
    killed_invoker, runs = cluster.invokers[0], cluster.upstream.run_counts
    with LoadGenerator(cluster) as load:
        with block_calls(cluster, "read") as reads, block_calls(cluster, "write") as writes:
            killed_invoker.stop(signal.SIGKILL)
            load.wait_for_calls()
        wait_until_serving(killed_invoker.start(), load)

    assert [call.result() for call in reads.values()] == [("ok", call_id) for call_id in reads]
    assert {runs[call_id] for call_id in reads} == {1, 2}
    assert {call.result().outcome for call in writes.values()} == {"ok", "outcome_unknown"}
    assert {runs[call_id] for call_id in writes} == {1}
    assert {(s.tool, s.result.outcome) for s in load.failures} <= {("write", "outcome_unknown")}
    assert load.repeated_writes == []


def test_bridge_without_an_invoker_reports_unavailable_and_recovers(cluster):
    for invoker in cluster.invokers:
        invoker.stop(signal.SIGKILL)
    try:
        cluster.wait_for_dependency("invoker", cluster.bridges, up=False)
        result = cluster.call("echo", {})
        assert result.outcome == "unavailable" and "invoker" in result.text
    finally:
        for invoker in cluster.invokers:
            invoker.start()
    cluster.wait_for_dependency("invoker", cluster.bridges, up=True)
    assert [cluster.call("echo", {}, bridge).outcome for bridge in (0, 1)] == ["ok", "ok"]


def assert_write_fails_with_cause(cluster, cause):
    result = cluster.run_tu("key", "create", "too-early", "--role", "caller")
    assert (result.returncode != 0, result.stdout) == (True, "")
    assert cause in result.stderr.lower()
    assert "Traceback" not in result.stderr and len(result.stderr) < 500


def assert_write_reaches_every_bridge(cluster):
    name = f"late-{generate_call_id()}"
    key = wait_until(
        lambda: cluster.run_tu("key", "create", name, "--role", "caller").stdout.strip()
    )
    for bridge in cluster.bridges:
        wait_until(lambda b=bridge: call_tool(b.mcp_url, key, "echo", {}).outcome == "ok")


def test_calls_succeed_while_postgresql_is_stopped(cluster):
    with LoadGenerator(cluster) as load:
        cluster.postgres.stop()
        try:
            cluster.wait_for_dependency("database", cluster.registries, up=False)
            assert_write_fails_with_cause(cluster, "database")
            load.wait_for_calls()
            assert all(service.is_ready() for service in [*cluster.invokers, *cluster.bridges])
        finally:
            cluster.postgres.start()
        cluster.wait_for_dependency("database", cluster.registries, up=True)
        assert_write_reaches_every_bridge(cluster)
    assert (load.failures, load.repeated_writes) == ([], [])


def test_calls_succeed_while_both_registries_are_stopped(cluster):
    watchers = [*cluster.invokers, *cluster.bridges]
    with LoadGenerator(cluster) as load:
        for registry in cluster.registries:
            registry.stop(signal.SIGKILL)
        try:
            cluster.wait_for_dependency("registry", watchers, up=False)
            assert_write_fails_with_cause(cluster, "cannot reach the registry")
            load.wait_for_calls()
            assert all(service.is_ready() for service in watchers)
        finally:
            for registry in cluster.registries:
                registry.start()
        cluster.wait_for_dependency("registry", watchers, up=True)
        assert_write_reaches_every_bridge(cluster)
    assert (load.failures, load.repeated_writes) == ([], [])


@pytest.mark.parametrize(("fault", "recovery"), [("stop", "start"), ("suspend", "resume")])
def test_promise_9_without_redis_only_calls_with_an_idempotency_key_fail(cluster, fault, recovery):
    call_id, upstream = generate_call_id(), cluster.upstream
    with LoadGenerator(cluster, ("read", "write", "cached", "paced")) as load:
        getattr(cluster.redis, fault)()
        try:
            cluster.wait_for_dependency("redis", cluster.invokers, up=False)
            rejected_result = cluster.call("write", {"call_id": call_id}, idempotencyKey=call_id)
            assert (rejected_result.outcome, upstream.run_counts[call_id]) == ("unavailable", 0)
            assert "idempotency" in rejected_result.text
            load.wait_for_calls()
            assert measure_rate_under_load(cluster, seconds=2) < 2 * 50 * 1.05
        finally:
            getattr(cluster.redis, recovery)()
        cluster.wait_for_dependency("redis", cluster.invokers, up=True)
        for bridge in (0, 1):
            retry_result = cluster.call(
                "write", {"call_id": call_id}, bridge, idempotencyKey=call_id
            )
            assert (retry_result, upstream.run_counts[call_id]) == (("ok", call_id), 1)
    assert (load.failures, load.repeated_writes) == ([], [])


def measure_rate_under_load(cluster, seconds):
    """Returns the calls per second that reach the upstream when callers attempt 480."""
    with LoadGenerator(cluster, ("paced",), callers=24) as load:
        rate = measure_upstream_rate(cluster, seconds)
    assert load.failures == []
    return rate


def measure_upstream_rate(cluster, seconds):
    start = time.monotonic()
    time.sleep(seconds)
    return (
        sum(start <= timestamp < start + seconds for timestamp in cluster.upstream.call_times)
        / seconds
    )


def test_rate_limit_of_50_per_second_is_enforced_across_invokers(cluster):
    initial_counts = [
        read_metric(replica, "calls_total", tool="paced") for replica in cluster.invokers
    ]
    with LoadGenerator(cluster, ("paced",), callers=24) as load:
        # A loaded machine can lower the measured rate temporarily, but never raise it.
        rates = [measure_upstream_rate(cluster, 5)]
        while rates[-1] < 47.5 and len(rates) < 8:
            rates.append(measure_upstream_rate(cluster, 5))
    assert 47.5 <= max(rates) <= 52.5, rates
    assert load.failures == []
    for invoker, initial_count in zip(cluster.invokers, initial_counts, strict=True):
        assert read_metric(invoker, "calls_total", tool="paced") - initial_count > 25


async def test_one_idempotency_key_sent_to_two_invokers_runs_once(cluster):
    call_id, upstream = generate_call_id(), cluster.upstream

    async def send_call(client):
        call = Call(
            "write", {"call_id": call_id, "should_block": True}, LOCAL, idempotency_key=call_id
        )
        return decode_result(await client.invoke(call))["content"][0]["text"]

    clients = [InvokerClient(replica.address, cluster.caller_key) for replica in cluster.invokers]
    upstream.released.clear()
    with LoadGenerator(cluster) as load:
        calls = [asyncio.create_task(send_call(client)) for client in clients * 4]
        try:
            await wait_until_async(lambda: upstream.run_counts[call_id])
            await asyncio.to_thread(load.wait_for_calls)
            assert not any(call.done() for call in calls)
        finally:
            upstream.released.set()
        results = await asyncio.gather(*calls)
    for client in clients:
        await client.close()
    assert (set(results), upstream.run_counts[call_id], load.failures) == ({call_id}, 1, [])
