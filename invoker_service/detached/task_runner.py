"""Runs this invoker's tasks, and follows the changes that other invokers make to them."""

import asyncio
import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

import msgspec
from msgspec.structs import replace

from invoker_service.detached.call import DetachedCall
from invoker_service.detached.owned_task import OwnedTask, TaskEnvironment
from invoker_service.detached.stored_task import StoredTask
from invoker_service.detached.task_limits import ADOPTION_LIMITS, SUBMISSION_LIMITS
from invoker_service.detached.task_record import TaskRecord
from invoker_service.observer import Observer
from invoker_service.state.tasks import TaskLimitError, TaskStore
from mesh_core.errors import UnavailableError
from mesh_core.model.call import Call
from mesh_core.model.task import TaskState
from mesh_core.runtime.asyncio_tasks import TaskBody, cancel_tasks, spawn_task, wait_for_event

log = logging.getLogger(__name__)

# While a task runs here, or a request waits for one.
_POLL_SECONDS = 0.1
_BATCH_SIZE = 32


class TaskRunner:
    def __init__(self, store: TaskStore, environment: TaskEnvironment, observer: Observer) -> None:
        self.tasks: dict[str, OwnedTask] = {}
        self.is_draining = False
        self._store, self._environment, self._lease = store, environment, environment.lease
        self._observer = observer
        self._sequence: int | None = None
        self._polled_term: int | None = None
        self._store_error = ""
        self._unread_ids: set[str] = set()
        # After a failed write or a rollback, the store may name this runner for an unknown task.
        self.may_have_unknown_tasks = False
        # The tasks whose creation failed, which must not run if their write was committed.
        self.refused_ids: set[str] = set()
        self._watchers: dict[str, set[asyncio.Event]] = {}
        self._poll_event = asyncio.Event()
        self._loops: list[asyncio.Task[None]] = []
        self._lifecycles: set[asyncio.Task[None]] = set()

    async def start(self, run_recovery: Callable[[], TaskBody]) -> None:
        await self._poll_store()
        loops = self._run_poll_loop(), self._run_renewal_loop(), run_recovery()
        self._loops = [asyncio.create_task(loop) for loop in loops]

    def stop_accepting(self) -> None:
        self.is_draining = True
        self._wake_watchers(self._watchers)

    async def close(self) -> None:
        for task in (tasks := list(self.tasks.values())):
            task.hand_over()
        await cancel_tasks([*self._loops, *self._lifecycles])
        await asyncio.gather(*(task.hooks.close() for task in tasks))
        await self._store.close()

    def count_states(self) -> Counter[TaskState]:
        return Counter(task.stored.record.state for task in self.tasks.values())

    @contextmanager
    def watch_task(self, task_id: str) -> Iterator[asyncio.Event]:
        """The event is set when the task may have changed, and when the drain starts."""
        if not (self._watchers or self.tasks):
            self._poll_event.set()
        events = self._watchers.setdefault(task_id, set())
        events.add(event := asyncio.Event())
        try:
            yield event
        finally:
            events.remove(event)
            if not events:
                del self._watchers[task_id]

    def request_poll(self) -> None:
        self._poll_event.set()

    async def create_task(
        self, record: TaskRecord, payload: bytes, call: Call, detached: DetachedCall | None
    ) -> TaskRecord:
        """Returns once the task is durable. Raises `UnavailableError` or `TaskLimitError`."""
        if not self._lease.is_store_up:
            raise UnavailableError(self._store_error)
        # A write that fails may still commit. Its caller is told that the call was not sent, so
        # the record forbids a recovery from sending it until the first write is confirmed.
        runner, epoch = self._lease.runner, self._lease.epoch
        record = replace(record, runner=runner, may_have_run=True, is_running=True, epoch=epoch)
        task = self._register_task(record, payload, call)
        try:
            await self._start_task(task, b"", detached)
        except UnavailableError:
            self.refused_ids.add(record.id)
            raise
        return task.stored.record

    async def take_over(self, record: TaskRecord, data: bytes, payload: bytes, call: Call) -> bool:
        """`data` is the stored form of `record`. Returns False if it has changed."""
        if self.is_draining or record.id in self.tasks:
            return False
        record = record.to_recovered(self._lease.runner, self._lease.epoch)
        task = self._register_task(record, payload, call)
        task.hooks.has_earlier_send = record.may_have_run
        return await self._start_task(task, data, None)

    def _register_task(self, record: TaskRecord, payload: bytes, call: Call) -> OwnedTask:
        if not self.tasks:
            self._poll_event.set()
        stored = StoredTask(self._store, self._lease, record, payload)
        task = self.tasks[record.id] = OwnedTask(self._environment, stored, call)

        def on_change() -> None:
            task.apply_stored_record()
            self._wake_watchers([record.id])

        stored.on_change = on_change
        return task

    def _start_task(
        self, task: OwnedTask, expected: bytes, detached: DetachedCall | None
    ) -> asyncio.Future[bool]:
        """Cancelling the result affects no write, and so leaves no record without its runner."""
        started: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        spawn_task(self._run_task(task, expected, detached, started), self._lifecycles)
        return started

    async def _run_task(
        self,
        task: OwnedTask,
        expected: bytes,
        detached: DetachedCall | None,
        started: asyncio.Future[bool],
    ) -> None:
        try:
            limits = ADOPTION_LIMITS if detached else SUBMISSION_LIMITS
            is_acquired = await task.stored.acquire(expected, None if expected else limits)
            if is_acquired:
                self._observer.on_task_event("recovered" if expected else "created")
                if detached or not self.is_draining:
                    task.start(detached)
                await task.hooks.try_write()
            if not started.done():
                started.set_result(is_acquired)
            if is_acquired and (state := await task.run_to_end()):
                self._observer.on_task_event(state.value)
        except Exception as error:  # error boundary: `TaskRecovery` finds any remaining record
            self.may_have_unknown_tasks |= not isinstance(error, TaskLimitError)
            if started.done():
                log.exception("A task stopped with an error.")
            else:
                started.set_exception(error)
        finally:
            del self.tasks[task.stored.record.id]
            task.stored.on_change = lambda: None

    def _wake_watchers(self, task_ids: Iterable[str]) -> None:
        for task_id in task_ids:
            for event in self._watchers.get(task_id, ()):
                event.set()

    async def _run_poll_loop(self) -> None:
        while True:
            is_idle = self._lease.is_store_up and not (self.tasks or self._watchers)
            seconds = self._lease.renewal_seconds
            await wait_for_event(self._poll_event, seconds if is_idle else _POLL_SECONDS)
            self._poll_event.clear()
            await self._poll_store()

    async def _poll_store(self) -> None:
        try:
            await self._read_changes()
            for batch in itertools.batched(list(self._unread_ids), _BATCH_SIZE, strict=False):
                tasks = [task for task_id in batch if (task := self.tasks.get(task_id))]
                await asyncio.gather(*(task.stored.refresh() for task in tasks))
                self._unread_ids.difference_update(batch)
        except (UnavailableError, msgspec.DecodeError) as error:
            if not self._store_error:
                log.warning("The task store cannot be used, so no task can start or end. %s", error)
            self._lease.is_store_up, self._store_error = False, str(error)
        else:
            if self._store_error:
                log.warning("The task store is usable again.")
            self._store_error = ""

    async def _read_changes(self) -> None:
        epoch, self._sequence, task_ids = await self._store.read_changes(self._sequence)
        if epoch != self._lease.epoch:
            self.may_have_unknown_tasks = True
            task_ids = [*self.tasks, *self._watchers]
            for task in self.tasks.values():
                # The lost writes may include another invoker's takeover and send.
                task.hooks.has_earlier_send |= task.stored.may_have_other_runner
                task.hooks.request_write()
        self._lease.record_poll(epoch)
        if (term := self._lease.get_term()) != self._polled_term:
            self._polled_term, task_ids = term, [*task_ids, *self.tasks]
        self._unread_ids.update(self.tasks.keys() & task_ids)
        self._wake_watchers(task_ids)

    async def _run_renewal_loop(self) -> None:
        while True:
            await asyncio.sleep(self._lease.renewal_seconds / 4)
            if self.tasks:
                with suppress(UnavailableError):
                    await self._lease.renew()
