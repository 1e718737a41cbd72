"""Enforces one deadline over queueing and all attempts of a call."""

import asyncio
import math
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from invoker_service.context import CallContext, Clock, Deadline
from invoker_service.stage import Wrapper
from invoker_service.suspension import CallHooks, InputRound
from mesh_core.model.call import Call
from mesh_core.model.outcome import Failure, Outcome, Reason
from mesh_core.runtime.cancel_scope import CancelScope

# Stands for no timeout, since a timer needs a finite delay.
_TASK_TIMEOUT_SECONDS = 1e9


@dataclass(slots=True)
class DeadlinePolicy(Wrapper):
    upstream: str
    # In seconds. Infinite for no timeout.
    timeout: float
    # True for the default timeout, which detects an unresponsive upstream, not a slow one.
    resets_on_progress: bool
    clock: Clock

    def is_synchronous(self, call: Call) -> bool:
        return self.timeout == math.inf and call.deadline is None

    async def __call__(self, context: CallContext) -> Outcome:
        caller_deadline = math.inf if context.call.deadline is None else context.call.deadline
        if self.timeout == caller_deadline == math.inf:
            return await self.inner(context)
        with CancelScope() as scope:
            deadline = _TimerDeadline(self, caller_deadline, scope, context.hooks)
            try:
                if (allowed_seconds := deadline.start_timer()) > 0:
                    return await self.inner(replace(context, deadline=deadline))
            finally:
                deadline.timer.cancel()
        limit = f"its timeout of {self.timeout:g} s"
        limit = limit if deadline.is_timeout else "the caller's deadline"
        return self._build_failure(context, limit, allowed_seconds)

    def _build_failure(self, context: CallContext, limit: str, allowed_seconds: float) -> Failure:
        if not context.stats.possible_executions:
            message = f"The call to upstream {self.upstream!r} was still queued at {limit}."
            return Failure(Reason.DEADLINE_EXCEEDED, message, next_steps=("Try again later.",))
        next_step = "Try again, or increase the timeout."
        if not context.repeatable:
            next_step = "The tool may have run: check its effect before calling it again."
        return Failure(
            Reason.DEADLINE_EXCEEDED,
            f"Upstream {self.upstream!r} timed out: no response within {limit}.",
            next_steps=(next_step,),
            retriable=context.repeatable,
            details={"timeout": round(allowed_seconds, 3)},
        )


class _TimerDeadline(Deadline):
    """The earlier of the policy's timeout and the caller's deadline."""

    __slots__ = ("_caller_deadline", "_expiry", "_hooks", "_policy", "_scope", "timer")

    def __init__(
        self,
        policy: DeadlinePolicy,
        caller_deadline: float,
        scope: CancelScope,
        hooks: CallHooks | None,
    ) -> None:
        self._policy, self._caller_deadline = policy, caller_deadline
        self._scope, self._hooks = scope, hooks

    def start_timer(self) -> float:
        """Returns the seconds until expiry."""
        now = self._policy.clock()
        timeout = _TASK_TIMEOUT_SECONDS if self._is_task_default else self._policy.timeout
        return self._schedule_expiry(min(now + timeout, self._caller_deadline), now)

    def _schedule_expiry(self, expiry: float, now: float) -> float:
        self._expiry = expiry
        callback = self._on_timer if self._hooks else self._scope
        self.timer = asyncio.get_running_loop().call_later(expiry - now, callback)
        return expiry - now

    def _on_timer(self) -> None:
        # The call may have become a task since the timer was started.
        if self.is_timeout and self._is_task_default:
            self.start_timer()
        else:
            self._scope()

    @property
    def _is_task_default(self) -> bool:
        return self._hooks is not None and self._hooks.is_task and self._policy.resets_on_progress

    @property
    def is_timeout(self) -> bool:
        return self._expiry < self._caller_deadline

    def get_expiry(self) -> float:
        if self._hooks and self._is_task_default:
            return min(self._expiry + _TASK_TIMEOUT_SECONDS, self._caller_deadline)
        return self._expiry

    def is_expired(self) -> bool:
        return self._scope.cancel_called

    def has_timed_out(self) -> bool:
        return self.is_timeout and self.is_expired()

    def on_progress(self) -> None:
        # A cancelled timer means that the deadline is paused, or that the call has ended.
        if self._policy.resets_on_progress and not (self.timer.cancelled() or self.is_expired()):
            self.timer.cancel()
            self.start_timer()

    def extend(self, seconds: float) -> None:
        if self.is_timeout and not (self.timer.cancelled() or self.is_expired()):
            self.timer.cancel()
            expiry = min(self._expiry + seconds, self._caller_deadline)
            self._schedule_expiry(expiry, self._policy.clock())

    def pause(self, input_round: InputRound) -> None:
        self.timer.cancel()
        input_round.completion.add_done_callback(partial(self._resume, self._policy.clock()))

    def _resume(self, paused_at: float, _: object) -> None:
        if self._scope.task and not self.is_expired():
            paused_seconds = (now := self._policy.clock()) - paused_at
            self._caller_deadline += paused_seconds
            self._schedule_expiry(self._expiry + paused_seconds, now)
