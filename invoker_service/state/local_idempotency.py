"""Idempotency records in SQLite, so that they persist across runs of a script."""

import asyncio
import socket
import sqlite3
import time
import uuid
from collections import Counter
from pathlib import Path

from invoker_service.state import KEY_TTL_SECONDS, IdempotencyRecord, RestoringError, StoreIdentity
from invoker_service.state.sqlite_file import SqliteFile

_SCHEMA = """
CREATE TABLE IF NOT EXISTS claims (
    key TEXT PRIMARY KEY, arguments TEXT NOT NULL, seen_at REAL NOT NULL, outcome BLOB
);
CREATE INDEX IF NOT EXISTS claims_by_age ON claims (seen_at)
"""


class LocalIdempotencyStore:
    def __init__(self, path: Path) -> None:
        self.database = SqliteFile(path, _SCHEMA, durable=True)
        self.claim_counts = Counter[str]()
        # Each commit waits for the disk, so a burst would otherwise fill the shared thread pool.
        self._write_lock = asyncio.Lock()
        self._renewal_lock = asyncio.Lock()
        self._unrenewed_keys: set[str] = set()

    async def read_identity(self) -> StoreIdentity:
        return await asyncio.to_thread(self._read_identity)

    def _read_identity(self) -> StoreIdentity:
        with self.database.begin_transaction() as db:
            location = f"{socket.gethostname()}:{self.database.path.absolute()}"
            return StoreIdentity(self._check_store(db), location, str(self.database.inode))

    def _check_store(self, db: sqlite3.Connection) -> str:
        """Returns the store's id, which is new if the file is empty or was rolled back."""
        # Outside the versioned schema, so that an earlier release can share the file.
        db.execute("CREATE TABLE IF NOT EXISTS store (id TEXT NOT NULL, claim_count INT NOT NULL)")
        # Copy first, since the event loop may increase a count after another process's claim.
        known_counts = self.claim_counts.copy()
        store_id, claim_count = _read_store_row(db)
        if store_id and claim_count >= known_counts[store_id]:
            return store_id
        db.execute("DELETE FROM store WHERE id = ?", (store_id,))
        insert = "INSERT INTO store SELECT ?, 0 WHERE NOT EXISTS (SELECT * FROM store)"
        db.execute(insert, (uuid.uuid4().hex,))
        return _read_store_row(db)[0]

    async def claim(self, key: str, arguments: str, store_id: str = "") -> IdempotencyRecord | None:
        async with self._write_lock:
            return await asyncio.to_thread(self._claim_sync, key, arguments, store_id)

    def _claim_sync(self, key: str, arguments: str, store_id: str) -> IdempotencyRecord | None:
        with self.database.begin_transaction() as db:
            if store_id and store_id != self._check_store(db):
                raise RestoringError
            now = time.time()
            db.execute("DELETE FROM claims WHERE seen_at < ?", (now - KEY_TTL_SECONDS,))
            insert = "INSERT OR IGNORE INTO claims VALUES (?, ?, ?, NULL)"
            if not db.execute(insert, (key, arguments, now)).rowcount:
                select = "SELECT arguments, outcome, seen_at FROM claims WHERE key = ?"
                digest, outcome, seen_at = db.execute(select, (key,)).fetchone()
                return IdempotencyRecord(digest, outcome, now - seen_at)
            if store_id:
                db.execute("UPDATE store SET claim_count = claim_count + 1")
                _, claim_count = _read_store_row(db)
                db.commit()
                self.claim_counts[store_id] = claim_count
            return None

    async def renew(self, key: str) -> None:
        """Concurrent renewals share one commit."""
        self._unrenewed_keys.add(key)
        async with self._renewal_lock:
            if key in self._unrenewed_keys:
                keys = list(self._unrenewed_keys)
                await asyncio.to_thread(self._renew_sync, keys)
                self._unrenewed_keys.difference_update(keys)

    def _renew_sync(self, keys: list[str]) -> None:
        with self.database.begin_transaction() as db:
            rows = [(time.time(), key) for key in keys]
            db.executemany("UPDATE claims SET seen_at = ? WHERE key = ?", rows)

    async def finish(self, key: str, outcome: bytes) -> None:
        update = "UPDATE claims SET seen_at = ?, outcome = ? WHERE key = ?"
        await self._execute_write(update, time.time(), outcome, key)

    async def release(self, key: str) -> None:
        await self._execute_write("DELETE FROM claims WHERE key = ?", key)

    async def close(self) -> None:
        self.database.close()

    async def _execute_write(self, statement: str, *values: object) -> None:
        async with self._write_lock:
            await asyncio.to_thread(self.database.execute_statement, statement, *values)


def _read_store_row(db: sqlite3.Connection) -> tuple[str, int]:
    return db.execute("SELECT id, claim_count FROM store").fetchone() or ("", 0)
