"""Takes over the tasks that were handed over, or whose runner's lease has expired."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import msgspec

from invoker_service.detached.task_lease import TaskLease
from invoker_service.detached.task_record import TaskRecord, decode_call, decode_record
from invoker_service.detached.task_runner import TaskRunner
from invoker_service.state.serialization import serialize_outcome
from invoker_service.state.tasks import TaskStore
from mesh_core.errors import UnavailableError
from mesh_core.model.outcome import Failure, Fault, Reason, Report
from mesh_core.model.principal import ANONYMOUS
from mesh_core.model.task import TaskState

log = logging.getLogger(__name__)

_BATCH_SIZE = 32
# A write that timed out may commit at any later time, so the runner's own tasks are listed again.
_OWN_LISTING_INTERVAL_SECONDS = 60.0
_LOST_ARGUMENTS_FAILURE = Failure(
    Reason.OUTCOME_UNKNOWN,
    "The task's invoker stopped, and the task store has lost its arguments. The tool may have run.",
    Fault.ENDPOINT_FAILED,
    ("Check its effect before calling it again.",),
    report=Report(),
)


@dataclass
class TaskRecovery:
    store: TaskStore
    lease: TaskLease
    runner: TaskRunner
    # Raises `UnavailableError` unless `store` is the one that the mesh uses.
    check_store: Callable[[], None]
    _listed_own_at: float = 0.0

    async def run(self) -> None:
        while not self.runner.is_draining:
            recovered_count = 0
            try:
                self.check_store()
                orphans = await self._find_orphans() if self.lease.is_store_up else {}
                for batch in itertools.batched(orphans.items(), _BATCH_SIZE, strict=False):
                    recovered_count += sum(await asyncio.gather(*map(self._recover_task, batch)))
            except UnavailableError:
                self.runner.may_have_unknown_tasks = True
            if recovered_count:
                log.info("Took over %d tasks from a stopped invoker.", recovered_count)
            else:
                await asyncio.sleep(self.lease.renewal_seconds / 2)

    async def _find_orphans(self) -> Mapping[str, str]:
        """Returns each task's runner, by the task's id."""
        runner, own_name, is_trusted = self.runner, self.lease.runner, self.lease.is_expiry_trusted
        orphans = await self.store.collect_orphans(own_name, is_expiry_trusted=is_trusted)
        is_due = time.monotonic() > self._listed_own_at + _OWN_LISTING_INTERVAL_SECONDS
        if not (runner.may_have_unknown_tasks or is_due):
            return orphans
        runner.may_have_unknown_tasks, self._listed_own_at = False, time.monotonic()
        refused_ids = set(runner.refused_ids)
        own_ids = await self.store.list_unfinished(own_name)
        runner.refused_ids -= refused_ids.difference(own_ids)
        return {**orphans, **dict.fromkeys(own_ids, own_name)}

    async def _recover_task(self, orphan: tuple[str, str]) -> bool:
        task_id, last_runner = orphan
        if task_id in self.runner.tasks:
            return False
        try:
            record = decode_record(data := await self.store.read_record(task_id))
        except msgspec.DecodeError:
            return False  # One lost record must not stop the recovery of the others.
        if record.state.is_final or record.runner != last_runner:
            return False
        if task_id in self.runner.refused_ids:
            await self._end_task(record.to_ended(TaskState.CANCELLED), data, b"")
            return False
        payload = await self.store.read_payload(task_id)
        try:
            # `OwnedTask` resolves the principal.
            call = decode_call(payload, record.tool, ANONYMOUS)
        except msgspec.DecodeError:
            payload = serialize_outcome(_LOST_ARGUMENTS_FAILURE, time.time())
            await self._end_task(record.to_ended(TaskState.FAILED), data, payload)
            return False
        return await self.runner.take_over(record, data, payload, call)

    async def _end_task(self, record: TaskRecord, expected: bytes, payload: bytes) -> None:
        await self.store.write(record.build_write(expected, payload), self.lease.epoch)
