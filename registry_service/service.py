"""The in-process registry. It does no authorization; the `rpc` module does."""

import asyncio
import copy
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial

from mesh_core.errors import MeshError
from mesh_core.interfaces.registry import ApplyResult, ChangeSet, Kind, Record, Ref, WatchPosition
from mesh_core.runtime.asyncio_tasks import wait_for_event
from mesh_core.runtime.thread_pool import run_on_thread
from registry_service.database import LOCK_TIMEOUT_SECONDS, Sqlite, open_database
from registry_service.store import Store, WriteAuthorizer, Writer
from registry_service.validation import validate_write

# The interval between checks for other processes' writes. Polling one row works on both databases
# and through connection poolers, and unlike a notification cannot miss a write.
_POLL_INTERVAL_SECONDS = 0.2
# Exceeds the time that a reader may wait for a writer's lock.
_READ_TIMEOUT_SECONDS = LOCK_TIMEOUT_SECONDS + 5


class RegistryService:
    """Implements `Registry`. The database is opened, and migrated, on first use.

    `database` is a `postgresql://` or `sqlite:///` URL, by default SQLite in the data directory.
    """

    def __init__(self, database: str | None = None) -> None:
        self._store = Store(open_database(database))
        self._writer = Writer.ADMIN
        self._write_event = asyncio.Event()
        self._poll_task: asyncio.Task[WatchPosition] | None = None
        # The results of the latest poll. They are updated only while a watch is running.
        self.last_revision = 0
        self.is_healthy = False
        # Called after each accepted write, with its puts.
        self.on_applied: Callable[[ApplyResult, Sequence[Record]], None] = lambda *_: None
        # Awaited before a resumed watch is reset, to add the records that services depend on.
        self.on_database_replaced: Callable[[], Awaitable[None]] | None = None

    def bind_writer(self, writer: Writer) -> RegistryService:
        """Returns a view of this registry whose writes are attributed to `writer`."""
        registry = copy.copy(self)
        registry._writer = writer
        return registry

    @property
    def created_database(self) -> bool:
        """Whether this instance created the database. True for exactly one of any that race."""
        self._store.open()
        return self._store.created_database

    @property
    def is_local(self) -> bool:
        """Whether the database is a file on this machine."""
        return isinstance(self._store.database, Sqlite)

    def apply_sync(
        self,
        puts: Sequence[Record] = (),
        deletes: Sequence[Ref] = (),
        *,
        if_revision: int | None = None,
        authorizer: WriteAuthorizer = None,
    ) -> ApplyResult:
        writer = Writer.SERVICE if authorizer else self._writer
        result = self._store.apply(validate_write(puts, deletes), if_revision, authorizer, writer)
        self.on_applied(result, puts)
        return result

    def get_changes_since(
        self, revision: int = 0, store_id: str = "", config_timestamp: int | None = None
    ) -> ChangeSet:
        """Returns the first change set that `watch` would yield for the same arguments."""
        return self._store.get_changes_since(revision, store_id, config_timestamp)

    async def apply(
        self,
        puts: Sequence[Record] = (),
        deletes: Sequence[Ref] = (),
        *,
        if_revision: int | None = None,
        authorizer: WriteAuthorizer = None,
    ) -> ApplyResult:
        apply = partial(self.apply_sync, if_revision=if_revision, authorizer=authorizer)
        result = await _run_on_new_thread(partial(apply, puts, deletes))
        self._write_event.set()
        return result

    async def accept(self, min_timestamp: int = 0) -> ApplyResult:
        result = await _run_on_new_thread(partial(self._store.accept, min_timestamp))
        self._write_event.set()
        return result

    async def get_revision(self) -> int:
        return (await self._run_query(self._store.get_position)).revision

    async def get(self, kind: Kind, name: str) -> Record | None:
        return await self._run_query(partial(self._store.get, kind, name))

    async def list(self, kind: Kind, after: str = "", limit: int | None = None) -> Sequence[Record]:
        return await self._run_query(partial(self._store.list, kind, after, limit))

    async def watch(
        self, revision: int = 0, store_id: str = "", config_timestamp: int | None = None
    ) -> AsyncIterator[ChangeSet]:
        changes, position = await self._read_changes(revision, store_id, config_timestamp), None
        while True:
            if changes.position != position:
                yield changes
            position = changes.position
            # Otherwise a full snapshot would stay in memory until the next write.
            del changes
            while await self._wait_for_poll() == position:
                pass
            changes = await self._read_changes(*position)

    async def close(self) -> None:
        if self._poll_task:
            self._poll_task.cancel()
        self._store.database.engine.dispose()

    async def _read_changes(self, revision: int, store_id: str, timestamp: int | None) -> ChangeSet:
        query = partial(self.get_changes_since, revision, store_id, timestamp)
        changes = await self._run_query(query)
        if changes.reset and store_id and self.on_database_replaced:
            await self.on_database_replaced()
            return await self._run_query(query)
        return changes

    async def _run_query[Result](self, query: Callable[[], Result]) -> Result:
        try:
            async with asyncio.timeout(_READ_TIMEOUT_SECONDS):
                return await _run_on_new_thread(query)
        except TimeoutError:
            cause = f"a query timed out after {_READ_TIMEOUT_SECONDS} s. Check its health."
            raise self._store.database.build_unavailable_error(cause) from None

    async def _wait_for_poll(self) -> WatchPosition:
        """Waits for the next poll, which all watches share."""
        if self._poll_task is None or self._poll_task.done():
            self._poll_task = asyncio.create_task(self._poll_database())
            # Retrieve the exception, since no watch may remain to await the task.
            self._poll_task.add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(self._poll_task)

    async def _poll_database(self) -> WatchPosition:
        try:
            await wait_for_event(self._write_event, _POLL_INTERVAL_SECONDS)
        finally:
            # Replace the event instead of clearing it: it is bound to the first loop that waits.
            self._write_event = asyncio.Event()
        try:
            position = await self._run_query(self._check_database)
        except MeshError:
            self.is_healthy = False
            raise
        self.last_revision = position.revision
        self.is_healthy = not self._store.database.is_read_only
        return position

    def _check_database(self) -> WatchPosition:
        self._store.database.check_writable()
        return self._store.get_position()


async def _run_on_new_thread[Result](function: Callable[[], Result]) -> Result:
    """Avoids `to_thread`: hung queries would exhaust the default executor, and block exit."""
    return await asyncio.wrap_future(run_on_thread(function))
