"""Runs one task on this invoker, from its submission or takeover to its outcome or handover."""

import asyncio
import dataclasses
import itertools
import logging
import random
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from invoker_service.catalog.tool import Tool
from invoker_service.detached.call import DetachedCall
from invoker_service.detached.stored_task import StoredTask
from invoker_service.detached.task_hooks import TaskHooks
from invoker_service.detached.task_lease import TaskLease
from invoker_service.detached.task_limits import build_refusal
from invoker_service.detached.task_record import TaskRecord
from invoker_service.state.serialization import serialize_outcome
from invoker_service.state.tasks import NO_RUNNER
from invoker_service.suspension import CallHooks, Continuation
from mesh_core.errors import MeshError, UnavailableError
from mesh_core.model.call import Call
from mesh_core.model.outcome import Failure, Fault, Outcome, Reason, Report, Success
from mesh_core.model.principal import Principal
from mesh_core.model.task import TaskMode, TaskState
from mesh_core.runtime.backoff import compute_backoff

log = logging.getLogger(__name__)

# Bounds a repeatable task that crashes its invoker.
MAX_INTERRUPTIONS = 3
# How long a recovered task waits for an upstream that this process has not reached yet, or for a
# tool that a tunnel agent has yet to publish again.
_STARTUP_SECONDS_BY_REASON = {
    Reason.UNAVAILABLE: 3600.0,
    Reason.CIRCUIT_OPEN: 3600.0,
    Reason.UNKNOWN_TOOL: 60.0,
}
_INITIAL_BACKOFF_SECONDS = 0.1
_MAX_BACKOFF_SECONDS = 5.0


@dataclass(frozen=True, slots=True)
class TaskEnvironment:
    lease: TaskLease
    run_call: Callable[[Call, CallHooks, Continuation | None], Coroutine[Any, Any, Outcome]]
    # Returns the task's principal with its current rights. Raises `MeshError` if they are lost.
    authorize_task: Callable[[TaskRecord], Principal]
    find_tool: Callable[[str], Tool | None]


class OwnedTask:
    def __init__(self, environment: TaskEnvironment, stored: StoredTask, call: Call) -> None:
        self.stored, self.hooks = stored, TaskHooks(stored, self._check_access)
        self._environment, self._call = environment, call
        self._detached: DetachedCall | None = None
        self._execution: asyncio.Task[Outcome] | None = None
        self._interruption: Failure | None = None
        record = stored.record
        self._inherited_upstream_task = record.upstream_task if record.generation else None
        self._started_at = time.monotonic()

    @property
    def can_hand_over(self) -> bool:
        """Whether another invoker can continue the task with no work lost."""
        is_running = self._execution and not self._execution.done()
        if not is_running or (self._detached and self._detached.task.done() and self._was_sent):
            return False
        if not self.hooks.upstream_task:
            return not self._was_sent
        # A subprocess or a session ends with this process, and may take its tasks with it.
        tool = self._environment.find_tool((record := self.stored.record).tool)
        return not (
            self._was_sent and tool and tool.upstream.requires_affinity(record.principal_id)
        )

    @property
    def _was_sent(self) -> bool:
        return self.hooks.possible_executions > 0

    def start(self, detached: DetachedCall | None = None) -> None:
        """Starts the call, or continues `detached`. Await `run_to_end` next."""
        if detached:
            self.hooks.attach_call(detached)
        self._detached = detached
        self._execution = asyncio.create_task(self._execute(), eager_start=True)

    def hand_over(self) -> None:
        """Stops the call. The next runner decides from the record whether to run it again."""
        if self._execution and not (self._execution.done() or self._execution.cancelling()):
            self.hooks.is_handed_over = True
            self._execution.cancel()

    def interrupt(self, failure: Failure) -> None:
        """Hands over a repeatable task, and ends any other with `failure`."""
        if self.stored.record.repeatable:
            self.hand_over()
        elif self._execution and not self._interruption:
            self._interruption = failure
            self._execution.cancel()

    def apply_stored_record(self) -> None:
        if self.stored.is_owned:
            self.hooks.deliver_responses()
        elif self.stored.record.state is not TaskState.CANCELLED:
            self.hand_over()
        elif self._execution and not self._execution.cancelling():
            self._execution.cancel()

    async def run_to_end(self) -> TaskState | None:
        """Returns the state in which this runner ended the task with an outcome, if it did."""
        outcome: Outcome | None = None
        if execution := self._execution:
            await asyncio.wait([execution])
            outcome = self._interruption if execution.cancelled() else execution.result()
        self._detached = None
        await self.hooks.close()
        if outcome and not self.hooks.is_handed_over:
            generation = self.stored.record.generation
            state = TaskState.SUCCEEDED if isinstance(outcome, Success) else TaskState.FAILED
            await self._store_end(state, serialize_outcome(outcome, time.time()))
            record = self.stored.record
            has_outcome = record.state.is_final and record.state is not TaskState.CANCELLED
            return record.state if has_outcome and record.generation == generation else None
        if self._execution and not self.hooks.is_handed_over:
            await self._store_end(TaskState.CANCELLED, b"")
        else:
            # If this fails, the lease's expiry has the same effect.
            with suppress(UnavailableError):
                await self.stored.update(self._release_record)
        return None

    def _release_record(self, record: TaskRecord) -> TaskRecord:
        return replace(self.hooks.apply_state(record), runner=NO_RUNNER)

    async def _execute(self) -> Outcome:
        retry_index = 0
        while True:
            if not self._detached or retry_index:
                if isinstance(call := self._prepare_call(), Failure):
                    return self._mark_earlier_send(call)
                self._detached = self._start_call(call)
            outcome = await self._detached.task
            if isinstance(outcome, Success):
                return outcome
            if self.hooks.limit_error and not self.hooks.may_have_run:
                return build_refusal(self.hooks.limit_error)
            delay = compute_backoff(retry_index, _INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS)
            has_time = self._call.deadline is None or time.monotonic() + delay < self._call.deadline
            is_lost = self._is_upstream_task_lost(outcome)
            if not (has_time and (is_lost or self._should_run_again(outcome))):
                return self._mark_earlier_send(outcome)
            self.hooks.reset_run(is_store_up=self._environment.lease.is_store_up)
            if is_lost:
                self.hooks.upstream_task = self._inherited_upstream_task = None
            await asyncio.sleep(delay * random.uniform(0.5, 1))
            retry_index += 1

    def _prepare_call(self) -> Call | Failure:
        record, hooks = self.stored.record, self.hooks
        is_resend = hooks.has_earlier_send and not hooks.upstream_task
        if is_resend and not (record.repeatable or self._call.idempotency_key):
            return _build_interruption("its tool is not repeatable")
        if is_resend and record.interruption_count >= MAX_INTERRUPTIONS:
            return _build_interruption(f"it was interrupted {record.interruption_count} times")
        if is_resend:
            # The claim is the only record of the earlier send for other calls with this key.
            hooks.owns_idempotency_key = False
        try:
            principal = self._check_access()
        except MeshError as error:
            message = f"The task's caller may no longer use {record.tool!r}. {error}"
            return Failure(Reason.FORBIDDEN, message, report=Report())
        return dataclasses.replace(
            self._call,
            tool=record.tool,
            principal=principal,
            listener=hooks.on_notice,
            log_level="",
            native=False,
            waits_until_deadline=True,
            may_have_run=self._call.may_have_run or is_resend,
            task_mode=TaskMode.NEVER,
        )

    def _start_call(self, call: Call) -> DetachedCall:
        upstream_task = self.hooks.upstream_task
        continuation = Continuation(*upstream_task) if upstream_task else None
        run_call = self._environment.run_call
        return DetachedCall(call, lambda c, hooks: run_call(c, hooks, continuation), self.hooks)

    def _check_access(self) -> Principal:
        return self._environment.authorize_task(self.stored.record)

    def _is_upstream_task_lost(self, failure: Failure) -> bool:
        """Whether a repeatable call's upstream task ended with the invoker that had started it."""
        upstream_task = self.hooks.upstream_task
        is_inherited = upstream_task and upstream_task == self._inherited_upstream_task
        is_unknown = failure.reason is Reason.OUTCOME_UNKNOWN
        return bool(is_inherited and is_unknown and self.stored.record.repeatable)

    def _should_run_again(self, failure: Failure) -> bool:
        """Whether `failure` is a rejection for a cause that a task waits out."""
        hooks, record = self.hooks, self.stored.record
        is_safe = record.repeatable or hooks.upstream_task or not self._was_sent
        if not (is_safe and failure.never_ran) or failure.retriable is False:
            return False
        if hooks.has_refused_send or failure.reason in (Reason.OVERLOADED, Reason.RATE_LIMITED):
            return True
        if failure.reason is Reason.UNAVAILABLE and not self._environment.lease.is_store_up:
            return True
        startup_seconds = _STARTUP_SECONDS_BY_REASON.get(failure.reason, 0)
        return record.generation > 0 and time.monotonic() - self._started_at < startup_seconds

    def _mark_earlier_send(self, failure: Failure) -> Failure:
        """A rejection of the last run must not imply that the tool never ran."""
        is_final = failure.reason is Reason.OUTCOME_UNKNOWN or not failure.never_ran
        has_earlier_send = self.hooks.has_earlier_send or self.hooks.upstream_task
        if is_final or self.stored.record.repeatable or not has_earlier_send:
            return failure
        message = f"The task was interrupted, and could not continue. {failure.message}"
        return replace(_build_interruption(""), message=f"{message} The tool may have run.")

    async def _store_end(self, state: TaskState, payload: bytes) -> None:
        """Retries until the store is usable, since the outcome exists only in this process."""

        def end_record(record: TaskRecord) -> TaskRecord:
            return self.hooks.apply_state(record).to_ended(state)

        for retry_index in itertools.count():
            try:
                await self.stored.update(end_record, payload)
                return
            except UnavailableError as error:
                if not retry_index and self._environment.lease.is_store_up:
                    log.warning("A task's outcome is not stored yet. %s", error)
            await asyncio.sleep(compute_backoff(retry_index, _INITIAL_BACKOFF_SECONDS, 1.0))


def _build_interruption(cause: str) -> Failure:
    return Failure(
        Reason.OUTCOME_UNKNOWN,
        "The task's invoker stopped, or lost contact with the task store, and the tool may have "
        f"run. The task was not run again, since {cause}.",
        Fault.ENDPOINT_FAILED,
        ("Check its effect before calling it again.",),
        report=Report(1),
    )
