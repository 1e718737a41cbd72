"""Redis servers that reject writes or fail over, behind one address, Sentinels or a Cluster."""

import asyncio
import contextlib
import itertools
import shutil

import pytest

from invoker_service.detached.task_limits import SUBMISSION_LIMITS
from invoker_service.state.redis import create_redis_stores
from invoker_service.state.tasks import TaskWrite
from mesh_core.errors import ConfigError, UnavailableError
from mesh_core.model.policy import RateLimit
from tests.support.processes import find_free_port, run_tu
from tests.support.redis import RedisServer
from tests.support.tcp_proxy import TcpProxy
from tests.support.waiting import wait_until, wait_until_async

_key_counter = itertools.count()


@contextlib.asynccontextmanager
async def open_stores(url):
    stores = create_redis_stores(url)
    await stores.connection.check_topology()
    stores.start()
    try:
        yield stores
    finally:
        await stores.close()


async def wait_for_claim(stores, key=None):
    async def try_claim():
        with contextlib.suppress(UnavailableError):
            return [await stores.idempotency.claim(key or f"new-{next(_key_counter)}", "arguments")]

    return (await wait_until_async(try_claim))[0]


async def check_shared_stores(first_stores, second_stores):
    for index in range(20):
        assert await first_stores.idempotency.claim(f"k{index}", "arguments") is None
        await first_stores.idempotency.finish(f"k{index}", b"outcome")
        assert (
            await second_stores.idempotency.claim(f"k{index}", "arguments")
        ).outcome == b"outcome"
        await first_stores.cache.put(f"k{index}", b"data", None)
        assert await second_stores.cache.get(f"k{index}") == b"data"
    limiters = [
        stores.create_limiter("name", RateLimit(0.01)) for stores in (first_stores, second_stores)
    ]
    assert [await limiter.try_acquire() for limiter in limiters] == [True, False]
    first_stores.retry_after_store.extend(["scope"], 600)
    await wait_until_async(lambda: second_stores.retry_after_store.get_remaining_seconds(["scope"]))
    await check_shared_tasks(
        *(s.open_task_store(lambda: None) for s in (first_stores, second_stores))
    )


async def check_shared_tasks(first_store, second_store):
    payload = bytes(range(256)) * 5000
    write = TaskWrite("id", "ann", b"", b"record", "runner", 0, payload, SUBMISSION_LIMITS)
    await first_store.renew_lease("runner", 0)
    assert await first_store.write(write, "") == b"record"
    assert await second_store.collect_orphans("other", is_expiry_trusted=True) == {"id": "runner"}
    assert await second_store.list_records("ann") == [b"record"]
    assert await second_store.read_payload("id") == payload
    assert (await second_store.read_changes(0)).task_ids == ["id"]
    await first_store.write(write._replace(expected=b"record", record=b"end", expires_at=1), "")
    assert await second_store.collect_orphans("other", is_expiry_trusted=True) == {}
    assert await second_store.read_payload("id") == b""


def start_replica(processes, primary):
    primary.execute("CONFIG", "SET", "repl-diskless-sync-delay", 0)
    replica = RedisServer(processes, "--replicaof", "127.0.0.1", primary.port)
    wait_for_replication(primary, replica)
    return replica


def wait_for_replication(primary, replica):
    offset = primary.execute("ROLE")[1]
    wait_until(lambda: (role := replica.execute("ROLE"))[3] == "connected" and role[4] >= offset)


async def test_client_reconnects_to_the_new_primary_when_the_old_becomes_read_only(processes):
    old_primary = RedisServer(processes)
    new_primary = start_replica(processes, old_primary)
    async with (
        TcpProxy(old_primary.port) as proxy,
        open_stores(f"redis://{proxy.address}") as stores,
    ):
        await asyncio.gather(*(stores.idempotency.claim(f"k{n}", "arguments") for n in range(10)))
        wait_for_replication(old_primary, new_primary)
        new_primary.execute("REPLICAOF", "NO", "ONE")
        old_primary.execute("REPLICAOF", "127.0.0.1", new_primary.port)
        await wait_until_async(lambda: not stores.connection.is_up)

        proxy.target_port = new_primary.port

        assert await wait_for_claim(stores, "k0")
        claims = [stores.idempotency.claim(f"after-{n}", "arguments") for n in range(10)]
        assert await asyncio.gather(*claims) == [None] * 10


def fail_snapshot(redis):
    redis.execute("CONFIG", "SET", "save", "3600 1")
    shutil.rmtree(redis.directory)
    redis.execute("BGSAVE")


@pytest.mark.parametrize(
    ("cause", "fault", "repair"),
    [
        ("maxmemory", "CONFIG SET maxmemory 1", "CONFIG SET maxmemory 0"),
        (
            "NOREPLICAS",
            "CONFIG SET min-replicas-to-write 1",
            "CONFIG SET min-replicas-to-write 0",
        ),
        ("permissions", "ACL SETUSER default -eval", "ACL SETUSER default +eval"),
        ("MISCONF", fail_snapshot, "CONFIG SET stop-writes-on-bgsave-error no"),
    ],
)
async def test_redis_is_marked_down_while_it_rejects_writes(
    processes, caplog, cause, fault, repair
):
    redis = RedisServer(processes)
    async with open_stores(redis.url) as stores:
        fault(redis) if callable(fault) else redis.execute(*fault.split())
        await wait_until_async(lambda: not stores.connection.is_up)
        assert cause in caplog.text

        redis.execute(*repair.split())
        assert await wait_for_claim(stores) is None
        assert stores.connection.is_up
    # On SIGTERM it would try to save a snapshot.
    redis.stop()


def assert_rejected_at_start(url, scheme):
    ports = [f"--{name}={find_free_port()}" for name in ("port", "grpc-port", "ops-port")]
    result = run_tu("up", "--redis", url, *ports)
    [line] = result.stderr.strip().splitlines()
    assert result.returncode == 2 and scheme in line


@pytest.mark.slow
async def test_sentinel_client_resolves_the_primary_across_a_failover(processes, tmp_path):
    old_primary = RedisServer(processes)
    new_primary = start_replica(processes, old_primary)
    config_path = tmp_path / "sentinel.conf"
    config_path.write_text(f"sentinel monitor main 127.0.0.1 {old_primary.port} 1\n")
    sentinel = RedisServer(processes, "--sentinel", config_path=config_path)
    assert_rejected_at_start(sentinel.url, "redis+sentinel://")
    url = f"redis+sentinel://127.0.0.1:{find_free_port()},127.0.0.1:{sentinel.port}/main/2"

    async with open_stores(url) as first_stores, open_stores(url) as second_stores:
        await check_shared_stores(first_stores, second_stores)
        wait_for_replication(old_primary, new_primary)
        sentinel.execute("SENTINEL", "FAILOVER", "main")

        # The old primary still accepts writes, but the client must not send it any.
        async def is_written_to_new_primary():
            await wait_for_claim(first_stores)
            return new_primary.execute("ROLE")[0] == "master" and "db2" in new_primary.execute(
                "INFO", "keyspace"
            )

        await wait_until_async(is_written_to_new_primary)
        await wait_until_async(
            lambda: any(c["cmd"] == "eval" for c in new_primary.execute("CLIENT LIST"))
        )
        assert (await wait_for_claim(second_stores, "k0")).outcome == b"outcome"


def start_cluster(processes, shard_count, replica_count=0):
    """Assigns the replicas to the first shard, which has the slot of the mesh's Redis keys."""

    def start_node():
        flags = ["--cluster-enabled", "yes", "--cluster-port", bus_port := find_free_port()]
        flags += ["--cluster-node-timeout", 1000, "--repl-diskless-sync-delay", 0]
        return RedisServer(processes, *flags), bus_port

    nodes, bus_ports = zip(*(start_node() for _ in range(shard_count + replica_count)), strict=True)
    slot = int(nodes[0].execute("CLUSTER", "KEYSLOT", "toolmesh"))
    slots = [(slot + index) % 16384 for index in range(16384)]
    size = 16384 // shard_count
    for index, node in enumerate(nodes):
        node.execute("CLUSTER", "SET-CONFIG-EPOCH", index + 1)
        if own_slots := slots[index * size : (index + 1) * size]:
            node.execute("CLUSTER", "ADDSLOTS", *own_slots)
    for node, bus_port in zip(nodes, bus_ports, strict=True):
        for peer in nodes:
            peer.execute("CLUSTER", "MEET", "127.0.0.1", node.port, bus_port)
    wait_until(lambda: all(n.execute("CLUSTER INFO")["cluster_state"] == "ok" for n in nodes))
    for replica in nodes[shard_count:]:
        replica.execute("CLUSTER", "REPLICATE", nodes[0].execute("CLUSTER", "MYID"))
    return nodes


@pytest.mark.slow
async def test_cluster_of_two_shards_retains_records_across_a_failover(processes):
    primary, other_primary, replica = start_cluster(processes, shard_count=2, replica_count=1)
    for node in (primary, other_primary):
        assert_rejected_at_start(node.url, "redis+cluster://")
    url = f"redis+cluster://127.0.0.1:{find_free_port()},127.0.0.1:{other_primary.port}"

    async with open_stores(url) as first_stores, open_stores(url) as second_stores:
        await check_shared_stores(first_stores, second_stores)
        wait_for_replication(primary, replica)
        primary.stop()
        await wait_until_async(lambda: not first_stores.connection.is_up)
        replica.execute("CLUSTER", "FAILOVER", "TAKEOVER")

        for stores in (first_stores, second_stores):
            assert (await wait_for_claim(stores, "k0")).outcome == b"outcome"
            assert await wait_for_claim(stores) is None


@pytest.mark.slow
async def test_cluster_of_one_shard_accepts_a_single_server_url(processes):
    [node] = start_cluster(processes, shard_count=1)
    async with open_stores(node.url) as first_stores, open_stores(node.url) as second_stores:
        await check_shared_stores(first_stores, second_stores)


@pytest.mark.parametrize(
    "url",
    [
        "redis://:hunter2@127.0.0.1?no_such_option=1",
        "redis://:hunter2@127.0.0.1:1,127.0.0.1:2",
        "redis+sentinel://:hunter2@127.0.0.1",
        "redis+sentinel://:hunter2@127.0.0.1/main?no_such_option=1",
        "redis+cluster://:hunter2@127.0.0.1/3",
        "redis+cluster://user:hunter2,127.0.0.1",
    ],
)
def test_invalid_url_is_rejected_and_omitted_from_the_error(url):
    with pytest.raises(ConfigError, match="not valid") as exc_info:
        create_redis_stores(url)
    assert "hunter2" not in str(exc_info.value)
