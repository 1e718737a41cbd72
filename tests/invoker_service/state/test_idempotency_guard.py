"""Invokers of one mesh whose idempotency stores differ, or lose records."""

import asyncio
import contextlib
import dataclasses
import shutil
import sqlite3
import time
from collections import Counter

import pytest

from invoker_service.state import KEY_TTL_SECONDS, claim_journal, idempotency_guard
from invoker_service.state.idempotency_guard import IdempotencyGuard
from invoker_service.state.local import create_local_stores
from invoker_service.state.redis import create_redis_stores
from mesh_core.errors import UnavailableError
from mesh_core.interfaces.registry import Kind
from mesh_core.interfaces.registry_watcher import RegistryWatcher
from mesh_core.model.outcome import Success
from mesh_core.runtime.asyncio_tasks import cancel_tasks
from registry_service.service import RegistryService
from tests.support.invoker_client import InvokerHarness
from tests.support.records import build_ref
from tests.support.redis import RedisServer
from tests.support.upstream import MockUpstream, echo
from tests.support.waiting import wait_until_async


class RegistryConnection:
    """One invoker's connection to the registry, which a test can break."""

    def __init__(self, registry):
        self._registry, self.is_broken = registry, False

    async def apply(self, *args):
        if self.is_broken:
            raise UnavailableError("Cannot reach the registry.")
        return await self._registry.apply(*args)


class Invoker(InvokerHarness):
    def __init__(self, mesh, state, wall_clock):
        self._mesh, self.connection = mesh, RegistryConnection(mesh.registry)
        self.guard = IdempotencyGuard(state.idempotency, self.connection, wall_clock)
        super().__init__(stores=dataclasses.replace(state, idempotency=self.guard))

    async def start(self):
        watcher = RegistryWatcher(self._mesh.registry, self.guard.apply)
        self._watch_task = asyncio.create_task(watcher.run())
        await watcher.ready.wait()
        self.service.start()
        await self.add_upstream(self._mesh.upstream.url)
        await self.guard.start()
        return self

    async def stop(self):
        await cancel_tasks([self._watch_task])
        await self.service.close()

    async def simulate_crash(self):
        self.connection.is_broken = True
        await self.stop()

    async def send_keyed_call(self, key):
        outcome = await self.call("echo", {"key": key}, idempotency_key=key)
        return "ok" if isinstance(outcome, Success) else outcome.reason

    async def wait_until_accepted(self, key):
        """Returns the first outcome that is not a rejection."""

        async def get_outcome():
            return (outcome := await self.send_keyed_call(key)) != "unavailable" and outcome

        return await wait_until_async(get_outcome)

    async def wait_for_conflict(self):
        await wait_until_async(lambda: "tu accept idempotency-store" in self.guard.get_alert())


class Mesh(contextlib.AsyncExitStack):
    def __init__(self, directory, monkeypatch):
        super().__init__()
        self._directory, self._monkeypatch = directory, monkeypatch
        self.registry, self.upstream = RegistryService(), MockUpstream(echo)
        self.push_async_callback(self.registry.close)

    async def start_invoker(self, store, wall_clock=time.time):
        """`store` is a `RedisServer`, or the name of a data directory."""
        if isinstance(store, str):
            self._monkeypatch.setenv("TOOLUNIVERSE_HOME", str(self._directory / store))
        state = create_local_stores() if isinstance(store, str) else create_redis_stores(store.url)
        invoker = await Invoker(self, state, wall_clock).start()
        self.push_async_callback(invoker.stop)
        return invoker

    async def wait_for_used_lease(self):
        await wait_until_async(
            lambda: any(
                b'"has_records":true' in r.spec for r in self.registry.get_changes_since().puts
            )
        )

    async def accept_store(self):
        await self.registry.apply(deletes=[*map(build_ref, await self.registry.list(Kind.LEASE))])


@pytest.fixture
async def mesh(tmp_path, monkeypatch, processes):
    monkeypatch.setattr("invoker_service.state.OWNER_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(idempotency_guard, "_POLL_SECONDS", 0.02)
    monkeypatch.setattr(idempotency_guard, "RESTORE_SECONDS", 0.3)
    monkeypatch.setattr(idempotency_guard, "_RESTORE_TIMEOUT_SECONDS", 0.5)
    async with Mesh(tmp_path, monkeypatch) as mesh:
        await mesh.enter_async_context(mesh.upstream)
        yield mesh
        run_counts = Counter(str(call.arguments) for call in mesh.upstream.calls)
        assert set(run_counts.values()) == {1}


@pytest.mark.parametrize("stores", ["a b", "a redis", "redis a", "redis redis"])
async def test_an_invoker_with_another_store_rejects_keyed_calls_only(mesh, processes, stores):
    first_invoker, second_invoker = [
        await mesh.start_invoker(RedisServer(processes) if store == "redis" else store)
        for store in stores.split()
    ]
    assert await first_invoker.send_keyed_call("k") == "ok"

    rejection = await second_invoker.call("echo", {"key": "k"}, idempotency_key="k")

    assert rejection.reason == "unavailable" and "same --redis URL" in rejection.text
    assert await second_invoker.call_for_value("echo", {"n": 1}) == {"n": 1}
    assert first_invoker.guard.get_alert() == ""


async def test_only_one_of_concurrently_started_invokers_with_separate_stores_accepts_keys(mesh):
    invokers = await asyncio.gather(*map(mesh.start_invoker, "abcd"))
    outcomes = await asyncio.gather(*(invoker.send_keyed_call("k") for invoker in invokers))
    assert Counter(outcomes) == {"ok": 1, "unavailable": 3}


async def test_invokers_share_a_data_directory_even_while_the_registry_is_down(mesh):
    invokers = [await mesh.start_invoker("a") for _ in range(2)]
    for invoker in invokers:
        invoker.connection.is_broken = True
    assert [await invoker.send_keyed_call("k") for invoker in invokers] == ["ok", "ok"]

    await invokers[0].simulate_crash()
    assert await (await mesh.start_invoker("a")).send_keyed_call("k") == "ok"


async def test_a_copied_data_directory_is_another_store_while_the_original_is_in_use(
    mesh, tmp_path
):
    original_invoker = await mesh.start_invoker("a")
    await original_invoker.send_keyed_call("before")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    copy_invoker = await mesh.start_invoker("b")
    assert await copy_invoker.send_keyed_call("k") == "unavailable"

    await original_invoker.stop()
    assert await copy_invoker.wait_until_accepted("before") == "ok"


async def test_a_data_directory_can_be_moved_despite_an_earlier_crash(mesh, tmp_path):
    crashed_invoker = await mesh.start_invoker("a")
    await crashed_invoker.send_keyed_call("before")
    await crashed_invoker.simulate_crash()
    await (await mesh.start_invoker("a")).stop()
    shutil.copytree(tmp_path / "a", tmp_path / "b")

    moved_invoker = await mesh.start_invoker("b")
    assert [await moved_invoker.send_keyed_call(key) for key in ("before", "new")] == ["ok", "ok"]


async def test_a_copy_is_rejected_while_any_invoker_uses_the_original(mesh, tmp_path):
    running_invoker = await mesh.start_invoker("a")
    await (await mesh.start_invoker("a")).stop()
    await wait_until_async(
        lambda: any(b'"file_id":""' not in r.spec for r in mesh.registry.get_changes_since().puts)
    )
    shutil.copytree(tmp_path / "a", tmp_path / "b")

    copy_invoker = await mesh.start_invoker("b")
    assert [await invoker.send_keyed_call("k") for invoker in (running_invoker, copy_invoker)] == [
        "ok",
        "unavailable",
    ]
    assert "is a copy" in copy_invoker.guard.get_alert()


def overwrite_database(source, target):
    """Preserves the inode. Unlike a file copy, it is atomic for an invoker that polls `target`."""
    with (
        contextlib.closing(sqlite3.connect(source)) as reader,
        contextlib.closing(sqlite3.connect(target)) as writer,
    ):
        reader.backup(writer)


@pytest.mark.parametrize("restore_file", [overwrite_database, shutil.move])
async def test_running_invoker_restores_keys_missing_from_an_older_file(
    mesh, tmp_path, restore_file
):
    invoker, path = await mesh.start_invoker("a"), tmp_path / "a/idempotency.db"
    await invoker.send_keyed_call("old")
    shutil.copyfile(path, tmp_path / "backup")
    await invoker.send_keyed_call("lost")
    restore_file(tmp_path / "backup", path)

    outcomes = [await invoker.wait_until_accepted(key) for key in ("lost", "old", "new")]
    assert outcomes == ["outcome_unknown", "ok", "ok"]


@pytest.mark.parametrize("kind", ["file", "redis"])
async def test_store_rolled_back_while_no_invoker_ran_requires_admin_acceptance(
    mesh, processes, tmp_path, kind
):
    store, path = RedisServer(processes) if kind == "redis" else "a", tmp_path / "a/idempotency.db"
    stopped_invoker = await mesh.start_invoker(store)
    await stopped_invoker.send_keyed_call("old")
    store.execute("SAVE") if kind == "redis" else shutil.copyfile(path, tmp_path / "backup")
    await stopped_invoker.send_keyed_call("lost")
    await stopped_invoker.stop()
    if kind == "redis":
        store.stop()
        store.start()
    else:
        shutil.copyfile(tmp_path / "backup", path)

    invoker = await mesh.start_invoker(store)
    assert await invoker.send_keyed_call("lost") == "unavailable"

    await mesh.accept_store()
    assert [await invoker.wait_until_accepted(key) for key in ("old", "new")] == ["ok", "ok"]


async def test_a_copy_that_lacks_records_stays_rejected_after_the_original_stops(mesh, tmp_path):
    original_invoker = await mesh.start_invoker("a")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    copy_invoker = await mesh.start_invoker("b")
    await original_invoker.send_keyed_call("k")
    await original_invoker.stop()

    await wait_until_async(lambda: "is a copy" not in copy_invoker.guard.get_alert())
    await copy_invoker.wait_for_conflict()
    assert await copy_invoker.send_keyed_call("k") == "unavailable"


async def test_calls_time_out_while_a_restore_fails_repeatedly(mesh, tmp_path):
    invoker = await mesh.start_invoker("a")
    await invoker.send_keyed_call("k")
    with contextlib.closing(sqlite3.connect(tmp_path / "a/idempotency.db")) as db:
        db.executescript("BEGIN IMMEDIATE; DROP TABLE claims; DROP TABLE store; COMMIT")

    outcome = await invoker.call("echo", {"key": "k"}, idempotency_key="k", timeout=10)
    assert outcome.reason == "unavailable"


async def test_file_whose_inode_changes_stays_in_use(mesh, tmp_path):
    invoker, path = await mesh.start_invoker("a"), tmp_path / "a/idempotency.db"
    await invoker.send_keyed_call("k")
    shutil.move(shutil.copyfile(path, tmp_path / "copy"), path)

    file_id = b'"file_id":"%d"' % path.stat().st_ino
    await wait_until_async(
        lambda: any(file_id in r.spec for r in mesh.registry.get_changes_since().puts)
    )
    assert [await invoker.wait_until_accepted(key) for key in ("k", "new")] == ["ok", "ok"]


@pytest.mark.parametrize("stop_method", ["stop", "simulate_crash"])
async def test_replacement_invoker_with_an_empty_disk_requires_admin_acceptance(mesh, stop_method):
    original_invoker = await mesh.start_invoker("a")
    await original_invoker.send_keyed_call("k")
    await getattr(original_invoker, stop_method)()

    replacement = await mesh.start_invoker("b")
    assert await replacement.send_keyed_call("k") == "unavailable"
    assert "a/idempotency.db" in replacement.guard.get_alert()

    await mesh.accept_store()
    assert await replacement.wait_until_accepted("new") == "ok"


async def test_a_store_without_live_records_is_replaced_without_an_admin(mesh):
    await (await mesh.start_invoker("unused")).stop()
    used_invoker = await mesh.start_invoker("a", lambda: time.time() - KEY_TTL_SECONDS - 1)
    assert await used_invoker.send_keyed_call("k") == "ok"
    await used_invoker.stop()

    assert await (await mesh.start_invoker("b")).send_keyed_call("new") == "ok"


async def test_a_running_invoker_renews_its_lease(mesh):
    age = [2 * KEY_TTL_SECONDS]
    running_invoker = await mesh.start_invoker("a", lambda: time.time() - age[0])
    revision, age[0] = await mesh.registry.get_revision(), 0
    await wait_until_async(lambda: mesh.registry.get_changes_since(revision).puts)

    assert await (await mesh.start_invoker("b")).send_keyed_call("k") == "unavailable"
    assert await running_invoker.send_keyed_call("k") == "ok"


async def test_deleting_the_file_does_not_rerun_an_idempotency_key(mesh, tmp_path):
    first_invoker, second_invoker = [await mesh.start_invoker("a") for _ in range(2)]
    await first_invoker.send_keyed_call("k")
    (tmp_path / "a/idempotency.db").unlink()

    assert await second_invoker.wait_until_accepted("k") == "outcome_unknown"
    assert await first_invoker.wait_until_accepted("new") == "ok"


@pytest.mark.parametrize("loss", ["flush", "restart", "rollback"])
async def test_running_invokers_restore_the_keys_that_redis_lost(mesh, processes, loss):
    redis = RedisServer(processes)
    first_invoker, second_invoker = [await mesh.start_invoker(redis) for _ in range(2)]
    if loss == "rollback":
        redis.execute("SAVE")
    await first_invoker.send_keyed_call("k")

    if loss == "flush":
        redis.execute("FLUSHALL")
    else:
        await mesh.wait_for_used_lease()
        redis.stop()
        redis.start()
        await wait_until_async(
            lambda: first_invoker.guard.get_alert() or redis.execute("KEYS", "*:key:*")
        )

    assert await second_invoker.wait_until_accepted("k") == "outcome_unknown"
    assert [
        await invoker.wait_until_accepted("new") for invoker in (first_invoker, second_invoker)
    ] == ["ok", "ok"]


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["stop", "simulate_crash", "overflow"])
async def test_unrestorable_keys_require_admin_acceptance(mesh, processes, monkeypatch, cause):
    monkeypatch.setattr(claim_journal, "MAX_ENTRIES", 1)
    redis = RedisServer(processes)
    first_invoker, second_invoker = [await mesh.start_invoker(redis) for _ in range(2)]
    await first_invoker.send_keyed_call("k")
    await mesh.wait_for_used_lease()
    await (
        first_invoker.send_keyed_call("other")
        if cause == "overflow"
        else getattr(first_invoker, cause)()
    )

    redis.execute("FLUSHALL")
    await second_invoker.wait_for_conflict()
    await asyncio.sleep(idempotency_guard.RESTORE_SECONDS + 0.1)
    assert await second_invoker.send_keyed_call("k") == "unavailable"

    await mesh.accept_store()
    assert await second_invoker.wait_until_accepted("new") == "ok"


async def test_an_invoker_that_crashed_without_records_does_not_block_an_empty_redis(
    mesh, processes, monkeypatch
):
    redis = RedisServer(processes)
    first_invoker, second_invoker = [await mesh.start_invoker(redis) for _ in range(2)]
    await first_invoker.simulate_crash()
    monkeypatch.setattr(idempotency_guard, "_RESTORE_TIMEOUT_SECONDS", 60)
    redis.execute("FLUSHALL")

    outcome = await second_invoker.call("echo", {"key": "k"}, idempotency_key="k", timeout=0.05)
    assert outcome.reason == "deadline_exceeded"
    assert await second_invoker.send_keyed_call("k") == "ok"


@pytest.mark.slow
async def test_rollback_preserves_the_keys_of_a_previously_stopped_invoker(mesh, processes):
    redis = RedisServer(processes)
    stopped_invoker = await mesh.start_invoker(redis, lambda: time.time() - 60)
    await stopped_invoker.send_keyed_call("old")
    await stopped_invoker.stop()
    running_invoker = await mesh.start_invoker(redis)
    redis.execute("SAVE")
    await running_invoker.send_keyed_call("lost")
    redis.stop()
    redis.start()

    outcomes = [await running_invoker.wait_until_accepted(key) for key in ("old", "lost")]
    assert outcomes == ["ok", "outcome_unknown"]


async def test_a_slow_lease_write_does_not_commit_after_the_release(mesh):
    invoker = await mesh.start_invoker("a", lambda: time.time() - KEY_TTL_SECONDS - 1)
    write_tasks = []

    async def apply_after_delay(*args):
        await asyncio.sleep(0.1)
        return await mesh.registry.apply(*args)

    async def apply_uncancellably(*args):
        invoker.connection.apply = mesh.registry.apply
        write_tasks.append(asyncio.create_task(apply_after_delay(*args)))
        return await asyncio.shield(write_tasks[0])

    invoker.connection.apply = apply_uncancellably
    assert await invoker.send_keyed_call("k") == "ok"
    await wait_until_async(lambda: write_tasks)
    await invoker.stop()
    await write_tasks[0]

    assert await (await mesh.start_invoker("b")).send_keyed_call("new") == "ok"


async def test_a_lease_does_not_contain_a_password_from_the_query(mesh, processes):
    redis = RedisServer(processes, "--requirepass", "first@second")
    redis.url += "?password=first@second"
    assert await (await mesh.start_invoker(redis)).send_keyed_call("k") == "ok"

    (lease,) = await mesh.registry.list(Kind.LEASE)
    assert b'"url":"redis://127.0.0.1:%d/0"' % redis.port in lease.spec


async def test_a_redis_that_evicts_rejects_keys_until_its_policy_is_fixed(mesh, processes):
    redis = RedisServer(processes, "--maxmemory-policy", "volatile-lru")
    invoker = await mesh.start_invoker(redis)
    assert await invoker.send_keyed_call("k") == "ok"
    redis.execute("CONFIG", "SET", "maxmemory", 1)
    await wait_until_async(lambda: not redis.execute("KEYS", "*:key:*"))
    redis.execute("CONFIG", "SET", "maxmemory", 0)

    await wait_until_async(lambda: "noeviction" in invoker.guard.get_alert())
    assert await invoker.send_keyed_call("k") == "unavailable"

    redis.execute("CONFIG", "SET", "maxmemory-policy", "noeviction")
    assert await invoker.wait_until_accepted("k") == "outcome_unknown"
