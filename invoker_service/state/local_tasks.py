"""Tasks in SQLite. They have their own file, so that a large result delays no idempotency claim."""

import asyncio
import sqlite3
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from invoker_service.state.sqlite_file import SqliteFile
from invoker_service.state.tasks import (
    COLLECTION_BATCH_SIZE,
    NO_RUNNER,
    EpochChangedError,
    TaskChanges,
    TaskLimitError,
    TaskWrite,
)
from mesh_core.errors import MeshError
from mesh_core.runtime.asyncio_tasks import spawn_task

# Payloads have their own table, since SQLite rewrites a whole row on each update.
_SCHEMA = """
CREATE TABLE IF NOT EXISTS tasks (
    id TEXT PRIMARY KEY, principal TEXT NOT NULL, runner TEXT NOT NULL, expires_at REAL NOT NULL,
    sequence INT NOT NULL, size INT NOT NULL, record BLOB NOT NULL
);
CREATE INDEX IF NOT EXISTS tasks_by_principal ON tasks (principal);
CREATE INDEX IF NOT EXISTS tasks_by_expiry ON tasks (expires_at, runner, id);
CREATE INDEX IF NOT EXISTS tasks_by_sequence ON tasks (sequence);
CREATE TABLE IF NOT EXISTS payloads (id TEXT PRIMARY KEY, data BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS leases (runner TEXT PRIMARY KEY, expires_at REAL NOT NULL);
CREATE TABLE IF NOT EXISTS usage (
    principal TEXT PRIMARY KEY, unfinished_count INT, task_count INT, byte_count INT
);
CREATE TABLE IF NOT EXISTS store (id TEXT NOT NULL, sequence INT NOT NULL, written_at REAL);
INSERT INTO store SELECT hex(randomblob(8)), 0, NULL WHERE NOT EXISTS (SELECT * FROM store)
"""
_ADD_USAGE = """
INSERT INTO usage VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE SET
    unfinished_count = unfinished_count + excluded.unfinished_count,
    task_count = task_count + excluded.task_count, byte_count = byte_count + excluded.byte_count
"""
_SUM_USAGE = "SELECT total(unfinished_count), total(task_count), total(byte_count) FROM usage"
_SELECT_ORPHANS = """
SELECT id, runner FROM tasks WHERE expires_at = 0 AND runner != :runner AND (
    runner = :no_runner OR
    :is_expiry_trusted AND runner NOT IN (SELECT runner FROM leases WHERE expires_at > :now)
) LIMIT :limit
"""
# The longest expected time from a transaction's last statement to its last write to the file.
_MAX_COMMIT_SECONDS = 3.0

type _Operation[T] = Callable[[sqlite3.Connection], T]


class LocalTaskStore:
    def __init__(self, path: Path, on_write: Callable[[], None] = lambda: None) -> None:
        self._database = SqliteFile(path, _SCHEMA, durable=True)
        self._on_write = on_write
        self._last_position = "", 0
        # Read before the file is opened, which may roll back an interrupted commit.
        self._changed_at = _read_change_time(path)
        self._queue: list[tuple[_Operation[Any], bool, asyncio.Future[Any]]] = []
        self._batch_tasks: set[asyncio.Task[None]] = set()
        self._batch_lock = asyncio.Lock()

    async def write(self, write: TaskWrite, epoch: str) -> bytes:
        self._on_write()
        return await self._run(partial(self._write_sync, write, epoch), is_write=True)

    def _write_sync(self, write: TaskWrite, epoch: str, db: sqlite3.Connection) -> bytes:
        if epoch not in ("", self._read_position(db)[0]):
            raise EpochChangedError
        select = "SELECT record, size, expires_at = 0 FROM tasks WHERE id = ?"
        row: tuple[bytes, int, int] = db.execute(select, (write.task_id,)).fetchone() or (b"", 0, 0)
        record, old_size, was_unfinished = row
        if record != write.expected:
            return record
        payload_size = old_size - len(record) if write.payload is None else len(write.payload)
        size = len(write.record) + payload_size
        deltas = ((not write.expires_at) - was_unfinished, not record, size - old_size)
        _check_limits(db, write, deltas)
        db.execute(_ADD_USAGE, (write.principal_id, *deltas))
        db.execute("UPDATE store SET sequence = sequence + 1")
        values = (write.task_id, write.principal_id, write.runner, write.expires_at, size)
        insert = "REPLACE INTO tasks VALUES (?, ?, ?, ?, (SELECT sequence FROM store), ?, ?)"
        db.execute(insert, (*values, write.record))
        if write.payload is not None:
            db.execute("REPLACE INTO payloads VALUES (?, ?)", (write.task_id, write.payload))
        return write.record

    async def read_record(self, task_id: str) -> bytes:
        return b"".join(await self._select("SELECT record FROM tasks WHERE id = ?", task_id))

    async def read_payload(self, task_id: str) -> bytes:
        return b"".join(await self._select("SELECT data FROM payloads WHERE id = ?", task_id))

    async def list_records(self, principal_id: str) -> Sequence[bytes]:
        return await self._select("SELECT record FROM tasks WHERE principal = ?", principal_id)

    async def list_unfinished(self, runner: str) -> Sequence[str]:
        select = "SELECT id FROM tasks WHERE expires_at = 0 AND runner = ?"
        return await self._select(select, runner)

    async def read_changes(self, since: int | None) -> TaskChanges:
        def read_sync(db: sqlite3.Connection) -> TaskChanges:
            epoch, sequence = self._read_position(db)
            rows = db.execute("SELECT id FROM tasks WHERE sequence > ?", (since,))
            return TaskChanges(epoch, sequence, [task_id for (task_id,) in rows])

        return await self._run(read_sync)

    def _read_position(self, db: sqlite3.Connection) -> tuple[str, int]:
        """The epoch includes the inode, since a copy of the file may be older than the original."""
        store_id, sequence = db.execute("SELECT id, sequence FROM store").fetchone()
        return f"{store_id}-{self._database.inode}", sequence

    async def renew_lease(self, runner: str, seconds: float) -> None:
        def renew_sync(db: sqlite3.Connection) -> None:
            db.execute("DELETE FROM leases WHERE expires_at < ?", (now := time.time(),))
            db.execute("REPLACE INTO leases VALUES (?, ?)", (runner, now + seconds))

        self._on_write()
        await self._run(renew_sync, is_write=True)

    async def collect_orphans(self, runner: str, *, is_expiry_trusted: bool) -> Mapping[str, str]:
        values = {"runner": runner, "no_runner": NO_RUNNER, "is_expiry_trusted": is_expiry_trusted}

        def collect_sync(db: sqlite3.Connection) -> dict[str, str]:
            _delete_expired_tasks(db, now := time.time())
            parameters = values | {"now": now, "limit": COLLECTION_BATCH_SIZE}
            return dict(db.execute(_SELECT_ORPHANS, parameters))

        return await self._run(collect_sync, is_write=True)

    async def close(self) -> None:
        await asyncio.gather(*self._batch_tasks)
        self._database.close()

    async def _select(self, statement: str, value: str) -> list[Any]:
        return await self._run(lambda db: [row[0] for row in db.execute(statement, (value,))])

    async def _run[T](self, operation: _Operation[T], *, is_write: bool = False) -> T:
        """Concurrent operations share one transaction, since a commit waits for the disk."""
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._queue.append((operation, is_write, future))
        if len(self._queue) == 1:
            spawn_task(self._run_batch(), self._batch_tasks)
        return await future

    async def _run_batch(self) -> None:
        async with self._batch_lock:
            operations, write_flags, futures = zip(*self._queue, strict=True)
            self._queue = []
            try:
                results = await asyncio.to_thread(self._commit, operations, any(write_flags))
            except Exception as error:  # noqa: BLE001 - re-raised by each future
                results = [error] * len(futures)
        for future, result in zip(futures, results, strict=True):
            if not future.done():
                (future.set_exception if isinstance(result, Exception) else future.set_result)(
                    result
                )

    def _commit(self, operations: Sequence[_Operation[Any]], has_write: bool) -> list[Any]:
        results = []
        with self._database.begin_transaction() as db:
            # A deferred transaction that has read cannot wait for another process's write lock.
            db.execute("BEGIN IMMEDIATE" if has_write else "BEGIN")
            change_count = db.total_changes
            if self._was_overwritten(db):
                db.execute("UPDATE store SET id = hex(randomblob(8))")
            for operation in operations:
                try:
                    results.append(operation(db))
                except MeshError as error:  # raised only before an operation's first write
                    results.append(error)
            if db.total_changes > change_count:
                db.execute("UPDATE store SET written_at = ?", (time.time(),))
            position = self._read_position(db)
        self._last_position, self._changed_at = position, 0.0
        return results

    def _was_overwritten(self, db: sqlite3.Connection) -> bool:
        """Detects an older copy with the same inode, whether or not an invoker was running."""
        if self._changed_at:
            (written_at,) = db.execute("SELECT written_at FROM store").fetchone()
            return bool(written_at and self._changed_at > written_at + _MAX_COMMIT_SECONDS)
        epoch, sequence = self._read_position(db)
        return epoch == self._last_position[0] and sequence < self._last_position[1]


def _read_change_time(path: Path) -> float:
    """A copy can preserve `st_mtime`, but not `st_ctime`, which on Windows is the creation time."""
    try:
        status = path.stat()
    except OSError:
        return 0.0
    return max(status.st_mtime, status.st_ctime)


def _check_limits(db: sqlite3.Connection, write: TaskWrite, deltas: tuple[int, int, int]) -> None:
    if write.limits:
        own = db.execute(f"{_SUM_USAGE} WHERE principal = ?", (write.principal_id,)).fetchone()
        usage = (*own, *db.execute(_SUM_USAGE).fetchone())
        rows = zip(usage, deltas * 2, chain(*write.limits), strict=True)
        for index, (used, delta, limit) in enumerate(rows):
            if delta > 0 and used + delta > limit:
                raise TaskLimitError(index)


def _delete_expired_tasks(db: sqlite3.Connection, now: float) -> None:
    select = "SELECT id, principal, size FROM tasks WHERE expires_at > 0 AND expires_at < ? LIMIT ?"
    for task_id, principal_id, size in db.execute(select, (now, COLLECTION_BATCH_SIZE)).fetchall():
        db.execute("DELETE FROM tasks WHERE id = ?", (task_id,))
        db.execute("DELETE FROM payloads WHERE id = ?", (task_id,))
        db.execute(_ADD_USAGE, (principal_id, 0, -1, -size))
        db.execute("DELETE FROM usage WHERE principal = ? AND task_count = 0", (principal_id,))
