"""A result cache with a memory tier and an optional disk tier, each bounded in bytes."""

import logging
import threading
from pathlib import Path
from typing import Any

from cachetools import LRUCache

from invoker_service.state.sqlite_file import SqliteFile
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import UnavailableError

log = logging.getLogger(__name__)

MAX_MEMORY_BYTES = 128 << 20
MAX_DISK_BYTES = 1 << 30
# The memory used by an entry in addition to its data.
_ENTRY_OVERHEAD_BYTES = 400

_SCHEMA = "CREATE TABLE IF NOT EXISTS entries (key TEXT UNIQUE NOT NULL, data BLOB NOT NULL)"
_DISK_USAGE_QUERY = """
SELECT (page_count - freelist_count) * page_size
FROM pragma_page_count, pragma_freelist_count, pragma_page_size
"""


class LocalCache:
    """Thread-safe. Inline calls use `read` and `write`."""

    def __init__(self, path: Path | None = None, max_entries: int | None = None) -> None:
        self._max_entries = max_entries or MAX_MEMORY_BYTES // _ENTRY_OVERHEAD_BYTES
        self._memory: LRUCache[str, bytes] = LRUCache(MAX_MEMORY_BYTES, _get_entry_size)
        self._lock = threading.Lock()
        self._hit_count = self._miss_count = 0
        self.database = SqliteFile(path, _SCHEMA, durable=False) if path else None

    async def get(self, key: str) -> bytes | None:
        return self.read(key)

    async def put(self, key: str, data: bytes, retention_seconds: float | None) -> None:
        self.write(key, data)

    def read(self, key: str) -> bytes | None:
        with self._lock:
            data = self._memory.get(key)
        if data is None:
            self._miss_count += 1
            for (data,) in self._fetch_rows("SELECT data FROM entries WHERE key = ?", key):
                self._put_in_memory(key, data)
        else:
            self._hit_count += 1
        return data

    def write(self, key: str, data: bytes) -> None:
        self._put_in_memory(key, data)
        if self.database is None:
            return
        try:
            with self.database.begin_transaction() as db:
                db.execute("INSERT OR REPLACE INTO entries VALUES (?, ?)", (key, data))
                while db.execute(_DISK_USAGE_QUERY).fetchone()[0] > MAX_DISK_BYTES:
                    db.execute("DELETE FROM entries WHERE rowid = (SELECT min(rowid) FROM entries)")
        except UnavailableError as error:
            log.info("A result was cached in memory only. %s", error)

    def _put_in_memory(self, key: str, data: bytes) -> None:
        if _get_entry_size(data) <= MAX_MEMORY_BYTES:
            with self._lock:
                self._memory[key] = data
                if len(self._memory) > self._max_entries:
                    self._memory.popitem()

    def _fetch_rows(self, statement: str, *values: object) -> list[Any]:
        if self.database and self.database.path.exists():
            try:
                return self.database.execute_statement(statement, *values)
            except UnavailableError as error:
                log.info("Cannot read the disk cache. %s", error)
        return []

    def clear(self) -> None:
        """Raises `UnavailableError` if the disk tier cannot be cleared."""
        with self._lock:
            self._memory.clear()
        if self.database and self.database.path.exists():
            self.database.execute_statement("DELETE FROM entries")

    def get_entries(self) -> dict[str, bytes]:
        """Returns the entries by `tool::digest`. Decode each with `deserialize_outcome`."""
        disk_entries = dict(self._fetch_rows("SELECT key, data FROM entries"))
        with self._lock:
            return disk_entries | dict(self._memory)

    def get_stats(self) -> JsonObject:
        rows = self._fetch_rows("SELECT count(*), total(length(data)) FROM entries")
        entry_count, size = rows[0] if rows else (0, 0)
        return {
            "memory": {
                "max_size": self._max_entries,
                "current_size": len(self._memory),
                "hits": self._hit_count,
                "misses": self._miss_count,
            },
            "persistent": {
                "enabled": self.database is not None,
                "entries": entry_count,
                "approx_bytes": int(size),
                "path": self.database and str(self.database.path),
            },
        }


def _get_entry_size(data: bytes) -> int:
    return len(data) + _ENTRY_OVERHEAD_BYTES
