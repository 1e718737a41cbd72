"""Keeps a task's record current with its running call, and writes ahead of each send."""

import asyncio
from collections.abc import Callable

from msgspec.structs import replace

from invoker_service.detached.call import DetachedCall
from invoker_service.detached.stored_task import StoredTask
from invoker_service.detached.task_input import TaskInput
from invoker_service.detached.task_limits import SEND_LIMITS
from invoker_service.detached.task_record import TaskRecord
from invoker_service.state.tasks import TaskLimitError
from invoker_service.suspension import CallHooks, InputRound
from mesh_core.errors import UnavailableError
from mesh_core.model.call import Notice
from mesh_core.runtime.asyncio_tasks import wait_for_event

# Bounds the rate of writes for progress messages, and of retries while the store is down.
_WRITE_INTERVAL_SECONDS = 1.0
_MAX_MESSAGE_LENGTH = 500


class TaskHooks(CallHooks):
    is_task = True

    def __init__(self, stored: StoredTask, check_access: Callable[[], object]) -> None:
        """`check_access` raises `MeshError` if the principal may no longer call the tool."""
        record = stored.record
        self.owns_idempotency_key = record.owns_idempotency_key
        self.upstream_task = record.upstream_task
        # Whether another runner, or an earlier run here, may have sent the call.
        self.has_earlier_send = False
        # This run's attempts that may have run the tool.
        self.possible_executions = 0
        # Whether `before_send` has refused an attempt of this run.
        self.has_refused_send = False
        # Set if it did so because the store has no room for the result.
        self.limit_error: TaskLimitError | None = None
        # A call that shares this one's execution may outlive it, and must not be fenced.
        self.has_call_ended = False
        self._stored, self._check_access = stored, check_access
        self._message = record.message
        self._input = TaskInput(is_first_run=not record.generation)
        self._needs_write = False
        self._urgent_event = asyncio.Event()
        self._writer: asyncio.Task[None] | None = None

    @property
    def may_have_run(self) -> bool:
        return bool(self.has_earlier_send or self.possible_executions or self.upstream_task)

    @property
    def is_waiting_for_input(self) -> bool:
        return self._input.is_round_open

    def attach_call(self, detached: DetachedCall) -> None:
        """Receives the hooks of a running call from now on."""
        detached.delegate, detached.listener = self, self.on_notice
        self.possible_executions = detached.possible_executions
        self.owns_idempotency_key = detached.owns_idempotency_key
        self.upstream_task = detached.upstream_task
        if input_round := detached.open_round:
            self.on_input_round(input_round)

    def reset_run(self, *, is_store_up: bool) -> None:
        """Prepares for another run of the call, after a failure."""
        # The failed run has released its claim, unless the store failed or the tool is running.
        if is_store_up and not (self.has_refused_send or self.upstream_task):
            self.owns_idempotency_key = False
        self.has_earlier_send = self.may_have_run
        self.possible_executions, self.has_refused_send = 0, False
        self.request_write(is_urgent=False)

    async def before_send(self) -> None:
        if self.has_call_ended and not self.is_handed_over:
            return
        is_new_send = not (self.possible_executions or self.upstream_task)
        self.possible_executions += 1
        try:
            if is_new_send:
                self._check_access()
            if is_new_send or not self._stored.is_ownership_certain:
                # The record of a first send increases the usage, so `limits` apply to it.
                limits = SEND_LIMITS if is_new_send and not self.has_earlier_send else None
                # Waiting here for the store would hold a permit that other calls need.
                await self._stored.update(self.apply_state, limits=limits)
            is_duplicate = is_new_send and self.has_earlier_send
            if is_duplicate and not self._stored.record.repeatable:
                raise UnavailableError("Another invoker may have sent it.")
            if self.is_handed_over or not self._stored.is_owned:
                raise UnavailableError("Its task was cancelled, or moved to another invoker.")
        except BaseException as error:
            self.has_refused_send = True
            self.limit_error = error if isinstance(error, TaskLimitError) else None
            self.on_attempt_not_run()
            raise

    def on_attempt_not_run(self) -> None:
        self.possible_executions = max(0, self.possible_executions - 1)
        if not self.may_have_run:
            self.request_write()

    def on_attempt_resumed(self) -> None:
        self.possible_executions += 1

    async def on_key_claimed(self) -> None:
        self.owns_idempotency_key = True
        await self.try_write()

    async def on_upstream_task(self, address: str, task_id: str) -> None:
        self.upstream_task = address, task_id
        await self.try_write()

    def on_input_round(self, input_round: InputRound) -> None:
        self._input.open_round(input_round)
        input_round.completion.add_done_callback(lambda _: self.request_write())
        self.request_write()

    def on_notice(self, notice: Notice) -> None:
        message = notice.params.get("message") if notice.kind == "progress" else None
        if isinstance(message, str) and message[:_MAX_MESSAGE_LENGTH] != self._message:
            self._message = message[:_MAX_MESSAGE_LENGTH].encode(errors="replace").decode()
            self.request_write(is_urgent=False)

    def deliver_responses(self) -> None:
        self._input.deliver_responses(self._stored.record)

    def apply_state(self, record: TaskRecord) -> TaskRecord:
        return replace(
            self._input.publish_requests(record),
            message=self._message,
            may_have_run=self.may_have_run,
            is_running=self.possible_executions > 0,
            owns_idempotency_key=self.owns_idempotency_key,
            upstream_task=self.upstream_task,
        )

    async def try_write(self) -> None:
        """Retries in the background if the write fails."""
        try:
            await self._stored.update(self.apply_state)
        except UnavailableError:
            self.request_write(is_urgent=False)

    def request_write(self, *, is_urgent: bool = True) -> None:
        self._needs_write = True
        if is_urgent:
            self._urgent_event.set()
        if not (self._writer or self.has_call_ended):
            self._writer = asyncio.create_task(self._run_writer())

    async def close(self) -> None:
        self.has_call_ended = True
        if self._writer:
            self._urgent_event.set()
            await asyncio.wait([self._writer])

    async def _run_writer(self) -> None:
        while self._needs_write and not self.has_call_ended:
            self._needs_write = False
            self._urgent_event.clear()
            await self.try_write()
            await wait_for_event(self._urgent_event, _WRITE_INTERVAL_SECONDS)
        self._writer = None
