"""A watcher retains its config while the database is blank or older, until an admin writes."""

import contextlib
import shutil
import sqlite3
from pathlib import Path

import pytest

from mesh_core.errors import ForbiddenError, StaleStoreError
from mesh_core.interfaces import registry_watcher
from mesh_core.interfaces.registry import Kind
from mesh_core.model.principal import Role
from registry_service import schema
from registry_service.bootstrap import ensure_keys
from registry_service.database import open_database
from registry_service.service import RegistryService
from registry_service.store import Writer
from tests.support.change_recorder import ChangeRecorder
from tests.support.grpc_servers import GrpcMesh
from tests.support.records import (
    build_key_record,
    build_lease_record,
    build_manifest_record,
    build_tool_record,
    build_upstream_record,
    get_token,
)
from tests.support.waiting import wait_until_async


@pytest.fixture(autouse=True)
def short_retry_delay(monkeypatch):
    monkeypatch.setattr(registry_watcher, "_RETRY_DELAY_SECONDS", 0.02)


def open_sqlite(path):
    return RegistryService(f"sqlite:///{path}")


def get_position(registry):
    return registry.get_changes_since().position


@pytest.mark.parametrize("action", ["write", "accept"])
async def test_dropped_tables_change_no_watcher_until_an_admin_writes_or_accepts(
    registry, database, action
):
    admin_token, _ = await ensure_keys(registry)
    await registry.apply([build_tool_record("old"), build_key_record("agent")])
    async with ChangeRecorder(registry) as recorder:
        with open_database(database).begin_transaction(write=True) as connection:
            schema.metadata.drop_all(connection)
        await wait_until_async(lambda: "tu accept database" in recorder.watcher.alert)
        # New tables would make a restore fail.
        with pytest.raises(StaleStoreError):
            await registry.apply([build_upstream_record("pc", owner="lab")])
        assert recorder.tools.keys() == {"old"} and recorder.key_store.authenticate(
            get_token("agent")
        )

        await (
            registry.apply([build_tool_record("new")]) if action == "write" else registry.accept()
        )

        await wait_until_async(lambda: not recorder.watcher.alert)
        assert recorder.tools.keys() == ({"new"} if action == "write" else set())
        assert recorder.key_store.authenticate(admin_token).role is Role.ADMIN
        assert recorder.key_store.requires_key and not recorder.key_store.has_token(
            get_token("agent")
        )


async def test_partly_restored_database_rejects_watches_and_writes(registry, database):
    await registry.apply([build_tool_record("kept")])
    tables = [schema.metadata.tables[name] for name in ("registry_objects", schema.VERSION_TABLE)]
    async with ChangeRecorder(registry) as recorder:
        with open_database(database).begin_transaction(write=True) as connection:
            rows = {table: connection.execute(table.select()).mappings().all() for table in tables}
            for table in tables:
                connection.execute(table.delete())
        await wait_until_async(lambda: "partly restored" in recorder.watcher.alert)
        with pytest.raises(StaleStoreError):
            await registry.bind_writer(Writer.SERVICE).apply(
                [build_key_record("service", "service")]
            )

        with open_database(database).begin_transaction(write=True) as connection:
            for table in tables:
                connection.execute(table.insert(), [dict(row) for row in rows[table]])
        await wait_until_async(lambda: not recorder.watcher.alert)
        assert recorder.tools.keys() == {"kept"}


async def test_schema_0001_backup_restored_while_the_registry_runs_can_be_accepted(
    registry, database
):
    for name in ("kept", "lost"):
        await registry.apply([build_tool_record(name)])
    # That backup has no `registry_config_writes`, so the newer rows remain.
    with open_database(database).begin_transaction(write=True) as connection:
        connection.execute(schema.objects.delete().where(schema.objects.c.name == "lost"))
        connection.execute(schema.head.update().values(revision=1))
        connection.exec_driver_sql(f"UPDATE {schema.VERSION_TABLE} SET version_num = '0001'")

    await registry.accept()

    assert [record.name for record in registry.get_changes_since().puts] == ["kept"]


async def test_service_and_startup_writes_do_not_count_as_admin_writes(tmp_path):
    original_registry, blank_registry = (
        open_sqlite(tmp_path / "a.db"),
        open_sqlite(tmp_path / "b.db"),
    )
    await original_registry.apply([build_key_record("agent")])

    await ensure_keys(blank_registry)
    await blank_registry.apply(
        [
            build_upstream_record("pc", owner="lab"),
            build_manifest_record("pc", 1),
            build_lease_record("l", "pc"),
        ]
    )
    await blank_registry.bind_writer(Writer.STARTUP).apply([build_tool_record("from_file")])
    await blank_registry.apply()

    with pytest.raises(StaleStoreError):
        blank_registry.get_changes_since(*get_position(original_registry))


async def test_file_only_config_is_retained_when_store_is_empty(tmp_path):
    original_registry, blank_registry = (
        open_sqlite(tmp_path / "a.db"),
        open_sqlite(tmp_path / "b.db"),
    )
    await original_registry.bind_writer(Writer.STARTUP).apply([build_tool_record("from_file")])
    with pytest.raises(StaleStoreError):
        blank_registry.get_changes_since(*get_position(original_registry))


async def test_older_backup_is_rejected_even_after_it_exceeds_the_watchers_revision(tmp_path):
    original_registry, restored_registry = (
        open_sqlite(tmp_path / "a.db"),
        open_sqlite(tmp_path / "b.db"),
    )
    await original_registry.apply(
        [build_key_record("agent"), build_upstream_record("up"), build_tool_record("kept")]
    )
    shutil.copy(tmp_path / "a.db", tmp_path / "b.db")
    await original_registry.apply(
        [build_key_record("agent", revoked=True), build_tool_record("lost")]
    )
    position = get_position(original_registry)

    for tool_count in range(4):
        with pytest.raises(StaleStoreError):
            restored_registry.get_changes_since(*position)
        await restored_registry.apply([build_manifest_record("up", tool_count)])
    await restored_registry.apply([build_tool_record("new")])

    changes = restored_registry.get_changes_since(*position)
    assert changes.reset
    assert [record.name for record in changes.puts if record.kind is Kind.TOOL] == ["kept", "new"]


async def test_a_backup_that_lacks_only_a_services_writes_is_adopted(tmp_path):
    original_registry, restored_registry = (
        open_sqlite(tmp_path / "a.db"),
        open_sqlite(tmp_path / "b.db"),
    )
    await original_registry.apply([build_upstream_record("up")])
    shutil.copy(tmp_path / "a.db", tmp_path / "b.db")
    await original_registry.apply([build_manifest_record("up")])
    assert restored_registry.get_changes_since(*get_position(original_registry)).reset


async def test_a_config_from_schema_0001_is_newer_than_a_blank_store_and_older_than_a_write(
    tmp_path,
):
    dump = Path(__file__).parents[1] / "compatibility/releases/0.1.0/single_node/home"
    for name in ("a.db", "b.db"):
        with contextlib.closing(sqlite3.connect(tmp_path / name)) as connection:
            connection.executescript((dump / "registry.db.sql").read_text())
    upgraded_registry, backup_registry, blank_registry = (
        open_sqlite(tmp_path / name) for name in ("a.db", "b.db", "c.db")
    )

    with pytest.raises(StaleStoreError):
        blank_registry.get_changes_since(*get_position(upgraded_registry))
    await upgraded_registry.apply([build_tool_record("new")])
    with pytest.raises(StaleStoreError):
        backup_registry.get_changes_since(*get_position(upgraded_registry))


async def test_watcher_of_two_stores_uses_the_most_recently_written(tmp_path):
    async with (
        GrpcMesh(f"sqlite:///{tmp_path}/a.db") as stale_mesh,
        GrpcMesh(f"sqlite:///{tmp_path}/b.db") as current_mesh,
    ):
        nodes = [await mesh.start_node(expose_tools=False) for mesh in (stale_mesh, current_mesh)]
        await stale_mesh.apply(build_tool_record("stale"))
        await current_mesh.apply(build_tool_record("current"))
        address = ",".join(node.address for node in nodes)
        position = get_position(current_mesh.registry)

        # Each client prefers a random replica.
        for _ in range(12):
            watch = current_mesh.create_registry_client("service", address).watch(*position)
            async with contextlib.aclosing(watch):
                changes = await anext(watch)
            assert (changes.store_id, changes.reset) == (position[1], False)


async def test_service_cannot_start_or_accept_while_a_watcher_has_a_newer_config():
    async with GrpcMesh() as mesh:
        await mesh.start_node(expose_tools=False)
        service, admin = mesh.create_registry_client("service"), mesh.create_registry_client()
        # As if the lost database's clock had been an hour ahead.
        newer_position = (7, "lost", get_position(mesh.registry)[2] + 3600 * 10**6)

        for position in (newer_position, (0, "", 0)):
            with pytest.raises(StaleStoreError, match="tu accept database"):
                await anext(service.watch(*position))
        with pytest.raises(ForbiddenError):
            await service.accept()
        await admin.accept()

        for position in (newer_position, (0, "", 0)):
            async with contextlib.aclosing(service.watch(*position)) as watch:
                assert (await anext(watch)).reset
