import asyncio
import sqlite3
import sys
import time

import pytest

from invoker_service.state import KEY_TTL_SECONDS, local_cache
from invoker_service.state.local_cache import LocalCache
from invoker_service.state.local_idempotency import LocalIdempotencyStore
from mesh_core.errors import UnavailableError
from tests.support.invoker_client import InvokerHarness
from tests.support.processes import ROOT
from tests.support.upstream import MockUpstream, sleep
from tests.support.waiting import wait_until_async

SCRIPT = """
import asyncio, sys
from tests.support.invoker_client import InvokerHarness

async def main():
    invoker = InvokerHarness()
    await invoker.add_upstream(sys.argv[1])
    await invoker.call("sleep", {"seconds": 100}, idempotency_key="k")

asyncio.run(main())
"""


async def test_a_key_whose_owner_was_killed_is_never_run_again(processes):
    async with MockUpstream(sleep) as upstream:
        script = processes.start(sys.executable, "-c", SCRIPT, upstream.url, cwd=ROOT)
        await wait_until_async(lambda: upstream.running)
        script.kill()
        invoker = InvokerHarness()
        await invoker.add_upstream(upstream.url)
        outcome = await invoker.call("sleep", {"seconds": 100}, idempotency_key="k")
        await invoker.service.close()
    assert (outcome.reason, len(upstream.calls)) == ("outcome_unknown", 1)


async def test_idempotency_record_expires_after_its_ttl(tmp_path, monkeypatch):
    store, now = LocalIdempotencyStore(tmp_path / "keys.db"), time.time()
    await store.claim("k", "arguments")
    await store.finish("k", b"outcome")
    monkeypatch.setattr(time, "time", lambda: now + KEY_TTL_SECONDS - 60)
    assert (await store.claim("k", "arguments")).outcome == b"outcome"
    monkeypatch.setattr(time, "time", lambda: now + KEY_TTL_SECONDS + 600)
    assert await store.claim("k", "arguments") is None
    store.database.close()


async def test_idempotency_store_of_a_newer_version_is_rejected_and_unmodified(tmp_path):
    path = tmp_path / "keys.db"
    sqlite3.connect(path).execute("PRAGMA user_version = 99").connection.close()
    original_bytes = path.read_bytes()
    with pytest.raises(UnavailableError, match="newer version"):
        await LocalIdempotencyStore(path).claim("k", "arguments")
    assert path.read_bytes() == original_bytes


async def test_the_cache_is_bounded_in_bytes_in_memory_and_on_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(local_cache, "MAX_MEMORY_BYTES", 250_000)
    monkeypatch.setattr(local_cache, "MAX_DISK_BYTES", 550_000)
    cache = LocalCache(tmp_path / "cache.db")
    for n in range(20):
        await cache.put(str(n), bytes(100_000), None)
    stats = cache.get_stats()
    assert (stats["memory"]["current_size"], stats["persistent"]["entries"]) == (2, 5)
    assert [bool(await cache.get(key)) for key in ("14", "15", "19")] == [False, True, True]
    cache.database.close()


async def test_corrupt_cache_file_disables_only_the_disk_tier(tmp_path):
    path = tmp_path / "cache.db"
    path.write_text("This is not a database. " * 100)
    cache = LocalCache(path)
    await cache.put("key", b"data", None)
    assert [await cache.get("key"), await cache.get("other")] == [b"data", None]


async def test_a_burst_of_idempotency_writes_leaves_the_thread_pool_free(tmp_path):
    store, keys = LocalIdempotencyStore(tmp_path / "idempotency.db"), list(map(str, range(40)))
    with store.database.begin_transaction():  # blocks each write
        claims = asyncio.gather(*(store.claim(key, "digest") for key in keys))
        await asyncio.sleep(0)
        await asyncio.wait_for(asyncio.to_thread(int), 20)
    await claims
    statements = []
    with store.database.begin_transaction() as db:
        db.execute("UPDATE claims SET seen_at = 0")
        db.commit()
        db.set_trace_callback(statements.append)
    await asyncio.gather(*map(store.renew, keys))
    assert statements.count("COMMIT") <= 2
    assert store.database.execute_statement("SELECT key FROM claims WHERE seen_at = 0") == []
    await store.close()
