"""The differences between SQLite and PostgreSQL: connections, locking and error messages."""

import contextlib
import os
import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import sqlalchemy as sa

from mesh_core.errors import ConfigError, StaleStoreError, UnavailableError
from mesh_core.runtime.data_directory import create_private_file
from mesh_core.runtime.sqlite import connect_sqlite
from registry_service.default_path import get_default_path
from registry_service.postgres_url import INVALID_URL_MESSAGE, parse_postgres_url

# Seconds that a transaction waits for another one's lock.
LOCK_TIMEOUT_SECONDS = 30

RESTORE_HINT = "Restore it from a backup, or rename it to start with an empty database."


class Database(ABC):
    # For error messages. Contains no password.
    label: str
    engine: sa.Engine
    # As of the last `check_writable`.
    is_read_only = False
    # The statements that begin each kind of transaction.
    _BEGIN_READ: tuple[str, ...]
    _BEGIN_WRITE: tuple[str, ...]

    @contextlib.contextmanager
    def begin_transaction(self, *, write: bool = False) -> Iterator[sa.Connection]:
        """Readers get snapshot isolation. Writers are serialized across all processes."""
        try:
            with self.engine.begin() as connection:
                for statement in self._BEGIN_WRITE if write else self._BEGIN_READ:
                    connection.exec_driver_sql(statement)
                yield connection
        except sa.exc.SQLAlchemyError as error:
            # SQLAlchemy's own message includes the statement and its parameters.
            cause = error.orig if isinstance(error, sa.exc.StatementError) else None
            if cause and self._is_missing_tables(cause):
                raise self.build_stale_error("is blank, or no longer exists") from None
            raise self.build_unavailable_error(self._describe_error(cause or error)) from None

    def build_stale_error(self, condition: str) -> StaleStoreError:
        return StaleStoreError(
            f"The registry's database {self.label} {condition}, so running services keep their "
            "last config. Restore it, or run `tu accept database` to use its current contents."
        )

    def build_unavailable_error(self, cause: str) -> UnavailableError:
        return UnavailableError(f"The registry's database {self.label} cannot be used: {cause}")

    def create(self) -> None:  # noqa: B027
        """Creates the database if it is missing. Only SQLite implements this."""

    def check_writable(self) -> None:  # noqa: B027
        """Updates `is_read_only`, where a failover can change it."""

    @abstractmethod
    def _is_missing_tables(self, error: BaseException) -> bool:
        """Whether `error` means that the tables or the database itself do not exist."""

    @abstractmethod
    def _describe_error(self, error: BaseException) -> str:
        """Returns the cause of `error` and the next step."""


class Sqlite(Database):
    """Uses the rollback journal, which unlike WAL is readable in a read-only or network directory.

    Each transaction has its own connection, so none is shared across threads or forks.
    """

    _BEGIN_READ, _BEGIN_WRITE = ("BEGIN",), ("BEGIN IMMEDIATE",)
    _NEXT_STEPS = {
        sqlite3.SQLITE_FULL: "Free space on its disk.",
        sqlite3.SQLITE_IOERR: "Check its disk for I/O errors and free space.",
        sqlite3.SQLITE_READONLY: "Make it and its directory writable, or set TOOLUNIVERSE_HOME.",
        sqlite3.SQLITE_CANTOPEN: "Check that it exists, and it and its directory are writable.",
        sqlite3.SQLITE_BUSY: "Timed out waiting for another process's lock. Stop that process.",
    }

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        self.label = str(self._path)
        connect = partial(connect_sqlite, self._path, LOCK_TIMEOUT_SECONDS)
        self.engine = sa.create_engine("sqlite://", creator=connect, poolclass=sa.NullPool)

    def create(self) -> None:
        try:
            create_private_file(self._path)
        except OSError as error:
            cause = f"{error.strerror}. Make its directory writable, or set TOOLUNIVERSE_HOME."
            raise self.build_unavailable_error(cause) from None

    def _is_missing_tables(self, error: BaseException) -> bool:
        # A missing table has no error code of its own.
        return str(error).startswith("no such table") or not os.path.lexists(self._path)

    def _describe_error(self, error: BaseException) -> str:
        primary_code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        return f"{error}. {self._NEXT_STEPS.get(primary_code, f'It is corrupt. {RESTORE_HINT}')}"


class Postgres(Database):
    """Keeps no session state: each lock and setting ends with its transaction."""

    _DRIVER_URL = "postgresql+psycopg://"
    _UNDEFINED_TABLE = "42P01"
    # An arbitrary advisory lock id, which must be the same on every replica.
    _WRITE_LOCK_ID = int.from_bytes(b"toolmesh")
    _BEGIN_READ = ("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ",)
    _BEGIN_WRITE = (
        # Statements after the lock must read the previous holder's commit.
        "SET TRANSACTION ISOLATION LEVEL READ COMMITTED",
        f"SET LOCAL lock_timeout = '{LOCK_TIMEOUT_SECONDS}s'",
        # Releases the lock if the replica that holds it becomes unresponsive.
        f"SET LOCAL idle_in_transaction_session_timeout = '{LOCK_TIMEOUT_SECONDS - 5}s'",
        f"SELECT pg_advisory_xact_lock({_WRITE_LOCK_ID})",
    )
    _CONNECTION_DEFAULTS = {
        "application_name": "tooluniverse-mesh",
        "connect_timeout": "5",
        "keepalives_idle": "10",
        "keepalives_interval": "5",
        "keepalives_count": "2",
        "tcp_user_timeout": "20000",
    }

    def __init__(self, url: str) -> None:
        parameters = self._CONNECTION_DEFAULTS | parse_postgres_url(url)
        if "," in parameters.get("host", ""):
            # libpq would otherwise use the first host that responds, even a standby.
            parameters.setdefault("target_session_attrs", "read-write")
        label_keys = [name for name in ("host", "port", "dbname") if name in parameters]
        self.label = f"({' '.join(f'{name}={parameters[name]}' for name in label_keys)})"
        # A prepared statement is session state, which a transaction pooler does not keep.
        args = parameters | {"prepare_threshold": None}
        self.engine = sa.create_engine(self._DRIVER_URL, connect_args=args, pool_pre_ping=True)

    def check_writable(self) -> None:
        with self.begin_transaction() as connection:
            self.is_read_only = connection.scalar(sa.text("SHOW transaction_read_only")) == "on"
        if self.is_read_only:
            # After a failover, only new connections reach the new primary.
            self.engine.dispose()

    def _is_missing_tables(self, error: BaseException) -> bool:
        return getattr(error, "sqlstate", None) == self._UNDEFINED_TABLE

    def _describe_error(self, error: BaseException) -> str:
        cause = str(error).partition("\n")[0].rstrip(".")
        return f"{cause}. Check PostgreSQL and the database URL."


def open_database(url: str | None) -> Database:
    """Does no I/O. Raises `ConfigError`, whose message never includes `url`."""
    if not url:
        return Sqlite(get_default_path())
    if url.startswith("postgres"):
        return Postgres(url)
    with contextlib.suppress(sa.exc.ArgumentError, ValueError):
        sa_url = sa.make_url(url)
        if sa_url.get_backend_name() == "sqlite" and sa_url.database not in (None, "", ":memory:"):
            return Sqlite(Path(sa_url.database).expanduser())
    raise ConfigError(INVALID_URL_MESSAGE)
