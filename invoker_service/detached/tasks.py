"""Serves a mesh's tasks to their principals, whichever invoker runs them."""

import asyncio
import re
import secrets
import time
from collections.abc import Callable, Sequence

from invoker_service.catalog.tool import Tool
from invoker_service.detached.call import DetachedCall
from invoker_service.detached.task_input import add_responses
from invoker_service.detached.task_limits import SEND_LIMITS, build_refusal
from invoker_service.detached.task_record import TaskRecord, decode_record, encode_call
from invoker_service.detached.task_runner import TaskRunner
from invoker_service.observer import Observer
from invoker_service.schemas.arguments import parse_arguments
from invoker_service.state.serialization import deserialize_outcome
from invoker_service.state.tasks import TaskLimitError, TaskStore
from mesh_core.errors import NotFoundError, TooLargeError, UnavailableError
from mesh_core.limits import TASK_RETENTION_SECONDS
from mesh_core.model.call import Call
from mesh_core.model.input_requests import InputResponses
from mesh_core.model.outcome import Failure, Outcome, Reason, Report
from mesh_core.model.principal import Principal
from mesh_core.model.task import TaskCreated, TaskInfo, TaskState
from mesh_core.runtime.asyncio_tasks import wait_for_event

_ID_BYTES = 16
_ID_PATTERN = re.compile(f"[0-9a-f]{{{2 * _ID_BYTES}}}")
_MAX_WAIT_SECONDS = 60.0
# The same for every id, so that it reveals nothing about another principal's task.
_NOT_FOUND_MESSAGE = (
    "The task was not found. Check its id, and use the API key that submitted it. A task expires "
    f"{TASK_RETENTION_SECONDS // 3600} hours after it ends."
)


class TaskService:
    def __init__(
        self,
        store: TaskStore,
        runner: TaskRunner,
        find_tool: Callable[[str], Tool | None],
        check_store: Callable[[], None],
        observer: Observer,
    ) -> None:
        """`check_store` raises `UnavailableError` unless `store` is the one that the mesh uses."""
        self.runner = runner
        self._store, self._find_tool = store, find_tool
        self._check_store, self._observer = check_store, observer

    async def submit_call(self, call: Call, tool: Tool) -> Outcome:
        """`call` must be authorized and valid."""
        try:
            return TaskCreated(task=await self._create_task(call, tool, None))
        except TaskLimitError as error:
            failure = build_refusal(error)
        except UnavailableError as error:
            message = f"The task cannot be stored, so the call was not sent. {error}"
            next_steps = ("Try again later, or run the call without a task.",)
            failure = Failure(Reason.UNAVAILABLE, message, next_steps=next_steps, report=Report())
        self._observer.on_task_event("refused")
        return failure

    async def adopt_call(self, detached: DetachedCall) -> TaskInfo | None:
        """Implements `AdoptCall`."""
        tool = self._find_tool(detached.call.tool)
        if tool is None or self.runner.is_draining:
            return None
        try:
            return await self._create_task(detached.call, tool, detached)
        except TaskLimitError, UnavailableError:
            self._observer.on_task_event("refused")
            return None

    async def _create_task(self, call: Call, tool: Tool, detached: DetachedCall | None) -> TaskInfo:
        self._check_store()
        principal, now = call.principal, time.time()
        record = TaskRecord(
            secrets.token_hex(_ID_BYTES),
            tool.spec.name,
            principal.id,
            principal.name,
            now,
            now,
            repeatable=tool.repeatable,
            upstream_task=detached.upstream_task if detached else None,
        )
        return (await self.runner.create_task(record, encode_call(call), call, detached)).to_info()

    async def get_task(self, task_id: str, principal: Principal, *, wait: float = 0) -> TaskInfo:
        clock = asyncio.get_running_loop().time
        expiry = clock() + (min(wait, _MAX_WAIT_SECONDS) if wait > 0 else 0)
        with self.runner.watch_task(task_id) as change_event:
            while True:
                change_event.clear()
                record, _ = await self._read_record(task_id, principal)
                is_working = record.state is TaskState.WORKING
                if not is_working or clock() >= expiry or self.runner.is_draining:
                    break
                await wait_for_event(change_event, expiry - clock())
        if record.state not in (TaskState.SUCCEEDED, TaskState.FAILED):
            return record.to_info()
        stored = deserialize_outcome(await self._store.read_payload(task_id), native=False)
        if stored is None:
            raise NotFoundError(_NOT_FOUND_MESSAGE)
        return record.to_info(stored.outcome)

    async def list_tasks(self, principal: Principal) -> Sequence[TaskInfo]:
        self._check_store()
        records = map(decode_record, await self._store.list_records(principal.id))
        tasks = [record.to_info() for record in records if not record.is_expired]
        return sorted(tasks, key=lambda task: task.created_at, reverse=True)

    async def update_task(
        self, task_id: str, responses: InputResponses, principal: Principal
    ) -> None:
        try:
            await self._change_record(task_id, principal, lambda r: add_responses(r, responses))
        except TaskLimitError:
            message = "The responses exceed the space left for tasks. Send smaller responses."
            raise TooLargeError(message) from None

    async def cancel_task(self, task_id: str, principal: Principal) -> None:
        if await self._change_record(task_id, principal, lambda r: r.to_ended(TaskState.CANCELLED)):
            self._observer.on_task_event(TaskState.CANCELLED.value)

    async def _change_record(
        self, task_id: str, principal: Principal, change: Callable[[TaskRecord], TaskRecord]
    ) -> bool:
        """Returns whether the task changed. Its runner reads the change from the store."""
        while True:
            record, data = await self._read_record(task_id, principal)
            if record.state.is_final or (changed := change(record)) == record:
                return False
            if changed.state.is_final:
                write = changed.build_write(data, b"")
            else:
                write = changed.build_write(data, limits=SEND_LIMITS)
            if await self._store.write(write, "") == write.record:
                self.runner.request_poll()
                return True

    async def _read_record(self, task_id: str, principal: Principal) -> tuple[TaskRecord, bytes]:
        self._check_store()
        if _ID_PATTERN.fullmatch(task_id) and (data := await self._store.read_record(task_id)):
            record = decode_record(data)
            if record.principal_id == principal.id and not record.is_expired:
                return record, data
        raise NotFoundError(_NOT_FOUND_MESSAGE)


async def is_valid_submission(call: Call, tool: Tool) -> bool:
    def validate_arguments() -> bool:
        arguments = parse_arguments(tool.spec.name, call.arguments, as_json=True)
        if call.validate and not isinstance(arguments, Failure):
            arguments = tool.argument_validator(arguments)
        return not isinstance(arguments, Failure)

    return await asyncio.to_thread(validate_arguments)
