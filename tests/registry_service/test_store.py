"""The registry's behaviour, on both SQLite and PostgreSQL."""

import asyncio
import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from sqlalchemy.schema import CreateIndex, CreateTable

from mesh_core.errors import (
    ConfigError,
    ConflictError,
    NotFoundError,
    TooLargeError,
    UnavailableError,
)
from mesh_core.interfaces.registry import Kind, Record, Ref
from mesh_core.limits import MAX_TOOLS
from registry_service import schema
from registry_service.database import open_database
from registry_service.store import MAX_TOMBSTONES
from tests.support.records import (
    build_key_record,
    build_lease_record,
    build_manifest_record,
    build_record,
    build_ref,
    build_tool_record,
    build_upstream_record,
)


def get_names(records):
    return [record.name for record in records]


def build_publication(name, upstream):
    fields = dict.fromkeys(("title", "owner", "operation", "source", "digest"), "x")
    return build_record(
        Kind.PUBLICATION, name, id=name, upstream=upstream, definition={}, published_at=1, **fields
    )


def run_concurrently(count, function):
    barrier = threading.Barrier(count)

    def run_after_barrier(number):
        barrier.wait()
        return function(number)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run_after_barrier, range(count)))


async def test_objects_round_trip_byte_for_byte_and_are_sorted_by_name(registry):
    spec = '{"name": "é", "n": [1, 1.0, 9007199254740993, 1180591620717411303424]}'.encode()
    await registry.apply(
        [Record(Kind.TOOL, "é", spec), *map(build_tool_record, ["b", "a_b", "Z", "a b"])]
    )

    assert await registry.get(Kind.TOOL, "é") == Record(Kind.TOOL, "é", spec, 1)
    assert get_names(await registry.list(Kind.TOOL)) == ["Z", "a b", "a_b", "b", "é"]
    for missing_name in ("B", "", "a\0", "\ud800", "%"):
        assert await registry.get(Kind.TOOL, missing_name) is None
    assert await registry.list(Kind.UPSTREAM) == []


async def test_no_op_write_creates_no_revision(registry):
    first_write = await registry.apply([build_tool_record("a"), build_tool_record("b")])
    repeated_write = await registry.apply(
        [build_tool_record("a"), build_tool_record("b")], [Ref(Kind.TOOL, "never\0was")]
    )
    update = await registry.apply(
        [build_tool_record("a"), build_tool_record("b", description="new")]
    )
    deletion = await registry.apply(deletes=[build_ref(build_tool_record("a"))])
    repeated_deletion = await registry.apply(deletes=[build_ref(build_tool_record("a"))])
    reinsertion = await registry.apply([build_tool_record("a")])

    writes = (first_write, repeated_write, update, deletion, repeated_deletion, reinsertion)
    assert [(w.revision, get_names(w.changed)) for w in writes] == [
        (1, ["a", "b"]),
        (1, []),
        (2, ["b"]),
        (3, ["a"]),
        (3, []),
        (4, ["a"]),
    ]


async def test_a_write_from_an_old_revision_conflicts(registry):
    await registry.apply([build_tool_record("a")], if_revision=0)
    with pytest.raises(ConflictError):
        await registry.apply([build_tool_record("b")], if_revision=0)
    assert (await registry.apply([build_tool_record("b")], if_revision=1)).revision == 2


INVALID_RECORDS = [
    (Record(Kind.TOOL, "x", b"{"), ConfigError, "tool 'x' is not valid"),
    (Record(Kind.TOOL, "x", b"[]"), ConfigError, "JSON object"),
    (Record(Kind.TOOL, "x", b'{"name":"x","a":"\xff"}'), ConfigError, "not valid"),
    (Record(Kind.TOOL, "x", b"[" * 200 + b"]" * 200), TooLargeError, "128 levels"),
    (build_record(Kind.TOOL, "x", name="y"), ConfigError, "`name`"),
    (build_tool_record("a\nb"), ConfigError, "printable"),
    (build_tool_record("x" * 513), ConfigError, "512"),
    (build_tool_record("fine"), ConfigError, "twice"),
    (build_upstream_record("x", urls=["ftp://x"]), ConfigError, "http"),
    (build_upstream_record("x", urls=["http://x"], polcy={}), ConfigError, "polcy"),
    (build_upstream_record("My GPU", urls=["http://x"], prefix=""), ConfigError, "collide"),
    (build_upstream_record("my gpu 2"), ConfigError, "overlap"),
    (build_upstream_record("my"), ConfigError, "overlap"),
    (build_upstream_record("x", urls=["http://x"], prefix="my_gpu_"), ConfigError, "overlap"),
    (build_key_record("local"), ConfigError, "reserved"),
    (build_key_record("anonymous"), ConfigError, "reserved"),
    (build_key_record("x", role="root"), ConfigError, "role"),
    (build_key_record("x", digest="anonymous"), ConfigError, "digest"),
    (
        build_key_record("x", digest=json.loads(build_key_record("ann").spec)["digest"]),
        ConfigError,
        "the same",
    ),
    (build_record(Kind.MANIFEST, "my-gpu", tools=[1]), ConfigError, "tools"),
    (build_manifest_record("x"), NotFoundError, "no upstream 'x'"),
    (build_lease_record("l", "x"), NotFoundError, "no upstream 'x'"),
    (build_publication("p", "x"), NotFoundError, "no upstream 'x'"),
    (build_record(Kind.PUBLICATION, "p"), ConfigError, "not valid"),
]


async def test_invalid_object_rolls_back_the_entire_write(registry):
    await registry.apply(
        [build_upstream_record("my-gpu"), build_key_record("ann"), build_tool_record("old")]
    )
    initial_state = registry.get_changes_since()

    for invalid_record, error, expected_message in INVALID_RECORDS:
        with pytest.raises(error, match=expected_message):
            await registry.apply(
                [build_tool_record("fine"), invalid_record], [build_ref(build_tool_record("old"))]
            )
        assert registry.get_changes_since() == initial_state


async def test_empty_prefixes_never_overlap_and_one_write_can_rename(registry):
    no_prefix_fields = {"urls": ["http://x"], "prefix": ""}
    await registry.apply(
        [
            build_upstream_record("a", **no_prefix_fields),
            build_upstream_record("a b", **no_prefix_fields),
            build_upstream_record("gpu"),
        ]
    )
    await registry.apply([build_upstream_record("GPU")], [build_ref(build_upstream_record("gpu"))])

    assert get_names(await registry.list(Kind.UPSTREAM)) == ["GPU", "a", "a b"]


async def test_dependents_are_deleted_with_their_upstream_or_on_an_owner_change(registry):
    def build_dependents(name):
        return [
            build_manifest_record(name),
            build_lease_record(f"lease-{name}", name),
            build_publication(f"id-{name}", name),
        ]

    for name in "abc":
        await registry.apply([build_upstream_record(name, owner="ann"), *build_dependents(name)])

    deletion = await registry.apply(deletes=[build_ref(build_upstream_record("a"))])
    owner_change = await registry.apply([build_upstream_record("b", owner="bob")])
    update = await registry.apply([build_upstream_record("c", owner="ann", shared=True)])

    assert set(deletion.changed) == set(
        map(build_ref, [build_upstream_record("a"), *build_dependents("a")])
    )
    assert set(owner_change.changed) == set(
        map(build_ref, [build_upstream_record("b"), *build_dependents("b")])
    )
    assert get_names(update.changed) == get_names(await registry.list(Kind.MANIFEST)) == ["c"]
    with pytest.raises(NotFoundError):
        await registry.apply([build_manifest_record("c")], [build_ref(build_upstream_record("c"))])


async def test_configs_and_discovered_tools_share_the_tool_limit(registry):
    await registry.apply(
        [
            build_upstream_record("big"),
            build_manifest_record("big", MAX_TOOLS - 1),
            build_tool_record("last"),
        ]
    )

    with pytest.raises(TooLargeError, match="100,001 tools"):
        await registry.apply([build_tool_record("more")])
    await registry.apply([build_tool_record("instead")], [build_ref(build_tool_record("last"))])
    await registry.apply([build_tool_record("more")], [build_ref(build_upstream_record("big"))])


async def test_change_set_is_the_net_change_or_a_reset(registry):
    await registry.apply([build_tool_record("a"), build_tool_record("b")])
    await registry.apply([build_tool_record("c")], [build_ref(build_tool_record("a"))])
    await registry.apply([build_tool_record("c", description="new")])
    store_id = registry.get_changes_since().store_id

    def summarize_changes(*position):
        changes = registry.get_changes_since(*position)
        assert (changes.revision, changes.store_id) == (3, store_id)
        return changes.reset, get_names(changes.puts), get_names(changes.deletes)

    assert summarize_changes(1, store_id) == summarize_changes(1) == (False, ["c"], ["a"])
    assert summarize_changes(3, store_id) == (False, [], [])
    assert (
        summarize_changes()
        == summarize_changes(1, "another")
        == summarize_changes(4, store_id)
        == (True, ["b", "c"], [])
    )


async def test_tombstones_are_bounded_and_an_older_watch_is_reset(registry, database):
    tools = [build_tool_record(f"t{n}") for n in range(MAX_TOMBSTONES + 2)]
    await registry.apply(tools)
    await registry.apply(deletes=[build_ref(t) for t in tools[2:]])
    assert len(registry.get_changes_since(1).deletes) == MAX_TOMBSTONES

    await registry.apply(deletes=[build_ref(tools[1])])

    outdated_changes, recent_changes = registry.get_changes_since(1), registry.get_changes_since(2)
    assert (outdated_changes.reset, get_names(outdated_changes.puts)) == (True, ["t0"])
    assert (recent_changes.reset, get_names(recent_changes.deletes)) == (False, ["t1"])
    with open_database(database).begin_transaction() as connection:
        assert connection.scalar(sa.select(sa.func.count()).select_from(schema.objects)) == 2


async def test_watch_receives_every_replicas_writes_in_order(open_replica):
    watched_replica, *writers = (open_replica() for _ in range(4))
    watch = watched_replica.watch()
    assert (await anext(watch)).reset

    async def write_randomly(number, writer):
        rng = random.Random(number)
        for step in range(15):
            item = build_tool_record(rng.choice("abcde"), by=number, step=step)
            await writer.apply(*([[item]] if rng.random() < 0.7 else [[], [build_ref(item)]]))

    async def collect_changes():
        records, revision = {}, 0
        while "end" not in records:
            changes = await anext(watch)
            assert not changes.reset and changes.revision > revision
            assert all(revision < put.revision <= changes.revision for put in changes.puts)
            records = {n: r for n, r in records.items() if n not in get_names(changes.deletes)}
            records |= {put.name: put for put in changes.puts}
            revision = changes.revision
        return records

    watch_task = asyncio.create_task(collect_changes())
    await asyncio.gather(*(write_randomly(*pair) for pair in enumerate(writers)))
    await writers[0].apply([build_tool_record("end")])

    assert await watch_task == {r.name: r for r in await watched_replica.list(Kind.TOOL)}


def test_twenty_concurrent_writers_all_commit_and_one_creates_the_database(open_replica):
    replicas = [open_replica() for _ in range(20)]

    results = run_concurrently(
        20, lambda n: replicas[n].apply_sync([build_upstream_record(f"u{n}")])
    )

    assert sorted(write.revision for write in results) == list(range(1, 21))
    assert len(replicas[0].get_changes_since().puts) == 20
    assert sum(replica.created_database for replica in replicas) == 1


def test_only_one_of_concurrent_writers_of_a_prefix_succeeds(open_replica):
    replicas = [open_replica() for _ in range(6)]

    def claim_prefix(number):
        try:
            return replicas[number].apply_sync(
                [build_upstream_record(f"u{number}", owner="x", prefix="p_")]
            )
        except ConfigError:
            return None

    assert len([result for result in run_concurrently(6, claim_prefix) if result]) == 1


def test_the_migrations_build_the_same_tables_as_a_first_start(database):
    def build_and_describe_schema(build):
        with store.begin_transaction(write=True) as connection:
            schema.metadata.drop_all(connection)
            build(connection)
            tables = sa.MetaData()
            tables.reflect(connection)
            indexes = [index for table in tables.sorted_tables for index in table.indexes]
            statements = [*map(CreateTable, tables.sorted_tables), *map(CreateIndex, indexes)]
            head = connection.execute(sa.select(*schema.head.c["revision", "horizon"])).all()
            sql = {str(statement.compile(connection)) for statement in statements}
            return sql, head, schema.read_stored_version(connection)

    store = open_database(database)
    store.create()
    migrated_schema = build_and_describe_schema(schema.upgrade_schema)
    assert len(migrated_schema[0]) == 6
    assert build_and_describe_schema(schema.create_tables) == migrated_schema


async def test_database_created_by_the_migrations_is_usable(open_replica, database):
    store = open_database(database)
    store.create()
    with store.begin_transaction(write=True) as connection:
        schema.upgrade_schema(connection)

    await open_replica().apply([build_tool_record("a")])

    reopened_replica = open_replica()
    assert get_names(await reopened_replica.list(Kind.TOOL)) == ["a"]
    assert not reopened_replica.created_database


async def test_database_from_a_newer_release_is_rejected_and_unmodified(open_replica, database):
    def set_version(version):
        with open_database(database).begin_transaction(write=True) as connection:
            connection.exec_driver_sql(f"UPDATE registry_version SET version_num = '{version}'")

    running_replica = open_replica()
    await running_replica.apply([build_tool_record("a")])
    set_version("0999")

    for attempt in (
        open_replica().list(Kind.TOOL),
        running_replica.apply([build_tool_record("b")]),
    ):
        with pytest.raises(UnavailableError, match=r"newer release.*Upgrade"):
            await attempt
    set_version(schema.VERSION)
    assert get_names(await running_replica.list(Kind.TOOL)) == ["a"]
