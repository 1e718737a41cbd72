"""An owner-only SQLite file that several processes and threads may use concurrently."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mesh_core.errors import UnavailableError
from mesh_core.runtime.data_directory import create_private_file
from mesh_core.runtime.sqlite import connect_sqlite

_SCHEMA_VERSION = 1


class SqliteFile:
    """Creates the file on first use."""

    def __init__(self, path: Path, schema: str, *, durable: bool) -> None:
        self.path, self._schema, self._durable = path, schema, durable
        self._connection: sqlite3.Connection | None = None
        self._lock = threading.Lock()
        # The inode of the open file.
        self.inode = 0

    @contextmanager
    def begin_transaction(self) -> Iterator[sqlite3.Connection]:
        """Raises `UnavailableError` if the file cannot be used."""
        try:
            with self._lock, self._connect() as connection:
                yield connection
        except (sqlite3.Error, OSError) as error:
            raise UnavailableError(f"{self.path} cannot be used: {error}.") from None

    def execute_statement(self, statement: str, *values: object) -> list[Any]:
        """Runs `statement` in its own transaction, and returns its rows."""
        with self.begin_transaction() as db:
            return db.execute(statement, values).fetchall()

    def _connect(self) -> sqlite3.Connection:
        if self._connection and self.inode != self._read_inode():
            # The file was deleted or replaced, and other processes will open the new one.
            self._connection.close()
            self._connection = None
        if self._connection is None:
            create_private_file(self.path.resolve())
            # A long lock wait would cost more than a cache miss.
            timeout = 10 if self._durable else 0.25
            self.inode = self._read_inode()
            connection = connect_sqlite(self.path, timeout, durable=self._durable)
            try:
                self._ensure_schema(connection)
            except sqlite3.Error:
                connection.close()
                raise
            self._connection = connection
        return self._connection

    def _read_inode(self) -> int:
        try:
            return self.path.stat().st_ino
        except FileNotFoundError:
            return -1

    def _ensure_schema(self, connection: sqlite3.Connection) -> None:
        (stored_version,) = connection.execute("PRAGMA user_version").fetchone()
        if stored_version > _SCHEMA_VERSION:
            raise sqlite3.DatabaseError("a newer version of tooluniverse-mesh wrote it")
        if stored_version < _SCHEMA_VERSION:
            set_version = f"PRAGMA user_version = {_SCHEMA_VERSION}"
            connection.executescript(f"BEGIN IMMEDIATE; {self._schema}; {set_version}; COMMIT")

    def close(self) -> None:
        with self._lock:
            if self._connection:
                self._connection.close()
                self._connection = None
