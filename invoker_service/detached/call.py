"""A call that runs in its own asyncio task, so that a request can end while the call continues."""

import asyncio
import dataclasses
from collections.abc import Callable, Coroutine
from typing import Any

from invoker_service.suspension import CallHooks, InputRound
from mesh_core.model.call import Call, Notice
from mesh_core.model.outcome import Outcome

type RunCall = Callable[[Call, CallHooks], Coroutine[Any, Any, Outcome]]


class DetachedCall(CallHooks):
    """Starts on construction. Set `delegate` to receive its hooks from then on."""

    def __init__(self, call: Call, run: RunCall, delegate: CallHooks | None = None) -> None:
        self.call = call
        # Receives the notifications. None while no request is attached.
        self.listener = call.listener
        self.delegate = delegate
        # The latest round, which may have ended.
        self.input_round: InputRound | None = None
        # As in `CallStats`.
        self.possible_executions = 0
        self.owns_idempotency_key = bool(delegate and delegate.owns_idempotency_key)
        # The endpoint's address and the id of the upstream's task, if it has created one.
        self.upstream_task: tuple[str, str] | None = None
        self._waiter: asyncio.Future[None] | None = None
        own_call = dataclasses.replace(call, listener=self._forward_notice)
        self.task = asyncio.create_task(run(own_call, self), eager_start=True)
        self.task.add_done_callback(self.wake_waiter)

    @property
    def is_task(self) -> bool:  # type: ignore[override]
        return bool(self.delegate and self.delegate.is_task)

    @property
    def is_handed_over(self) -> bool:  # type: ignore[override]
        return bool(self.delegate and self.delegate.is_handed_over)

    @property
    def open_round(self) -> InputRound | None:
        input_round = self.input_round
        return input_round if input_round and not input_round.completion.done() else None

    def on_input_round(self, input_round: InputRound) -> None:
        self.input_round = input_round
        self.wake_waiter()
        if self.delegate:
            self.delegate.on_input_round(input_round)

    async def before_send(self) -> None:
        if self.delegate:
            await self.delegate.before_send()
        self.possible_executions += 1

    def on_attempt_not_run(self) -> None:
        self.possible_executions -= 1
        if self.delegate:
            self.delegate.on_attempt_not_run()

    def on_attempt_resumed(self) -> None:
        self.possible_executions += 1
        if self.delegate:
            self.delegate.on_attempt_resumed()

    async def on_key_claimed(self) -> None:
        self.owns_idempotency_key = True
        if self.delegate:
            await self.delegate.on_key_claimed()

    async def on_upstream_task(self, address: str, task_id: str) -> None:
        self.upstream_task = address, task_id
        self.wake_waiter()
        if self.delegate:
            await self.delegate.on_upstream_task(address, task_id)

    def wait_for_change(self) -> asyncio.Future[None]:
        """Supports one waiter, which is woken by a round, an upstream task or the call's end."""
        self._waiter = self.task.get_loop().create_future()
        return self._waiter

    def wake_waiter(self, *_: object) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _forward_notice(self, notice: Notice) -> None:
        if self.listener:
            self.listener(notice)
