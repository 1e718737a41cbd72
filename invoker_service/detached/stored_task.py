"""A task's record as its runner reads and writes it. Each write is fenced by compare-and-swap."""

import asyncio
from collections.abc import Callable

from msgspec.structs import replace

from invoker_service.detached.task_lease import TaskLease
from invoker_service.detached.task_record import TaskRecord, decode_record
from invoker_service.state.tasks import TaskLimits, TaskStore


class StoredTask:
    def __init__(
        self, store: TaskStore, lease: TaskLease, record: TaskRecord, call_payload: bytes
    ) -> None:
        self.record = record
        # False once the task has ended, or has another runner.
        self.is_owned = True
        # Called after each read or write of `record`.
        self.on_change: Callable[[], None] = lambda: None
        self._store, self._lease = store, lease
        # Retained to store the task again if the store loses it.
        self._call_payload = call_payload
        self._is_acquired = False
        self._stored_data = b""
        # True while the store may hold something other than `record`.
        self._is_stale = True
        # The lease's term in which the store last confirmed the ownership.
        self._confirmed_term: int | None = None
        self._lock = asyncio.Lock()

    @property
    def is_ownership_certain(self) -> bool:
        term = self._lease.get_term()
        return self.is_owned and term is not None and term == self._confirmed_term

    @property
    def may_have_other_runner(self) -> bool:
        """Whether the lease has lapsed since the store last confirmed the ownership."""
        return self._is_acquired and not self.is_ownership_certain

    async def acquire(self, expected: bytes, limits: TaskLimits | None = None) -> bool:
        """Stores `record` for the first time. Returns False if the store holds no `expected`."""
        async with self._lock:
            await self._lease.renew()
            self._stored_data = expected
            self._is_acquired = await self._write_record(self.record, None, limits)
            return self._is_acquired

    async def update(
        self,
        change: Callable[[TaskRecord], TaskRecord],
        payload: bytes | None = None,
        limits: TaskLimits | None = None,
    ) -> None:
        """Applies `change` to the current record, unless `is_owned` becomes false."""
        async with self._lock:
            while self._is_acquired and self.is_owned:
                record = replace(change(self.record), epoch=self._lease.epoch)
                if record == self.record and self.is_ownership_certain and not self._is_stale:
                    return
                if await self._write_record(record, payload, limits):
                    return

    async def refresh(self) -> None:
        async with self._lock:
            if self._is_acquired and self.is_owned:
                term = self._lease.get_term()
                self._accept_data(await self._store.read_record(self.record.id), term)

    async def _write_record(
        self, record: TaskRecord, payload: bytes | None, limits: TaskLimits | None
    ) -> bool:
        if payload is None and not self._stored_data:
            payload = self._call_payload
        write = record.build_write(self._stored_data, payload, limits)
        # A write that raises may have been committed, or may be committed later.
        self._is_stale, term = True, self._lease.get_term()
        data = await self._store.write(write, self._lease.epoch)
        self._is_stale = data != write.record
        self._accept_data(data, term)
        return data == write.record

    def _accept_data(self, data: bytes, term: int | None) -> None:
        self._stored_data = data
        record = decode_record(data) if data else None
        if record and (record.state.is_final or record.generation >= self.record.generation):
            self.record, self.is_owned = record, record.runner == self._lease.runner
            self._confirmed_term = term
        else:
            # The store lost the task, or this runner's takeover.
            self._is_stale = True
        self.on_change()
