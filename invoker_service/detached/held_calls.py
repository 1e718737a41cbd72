"""Holds a call between the request that returns its input requests and the one that answers."""

import asyncio
import secrets
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from invoker_service.detached.call import DetachedCall, RunCall
from invoker_service.schemas.arguments import parse_arguments
from invoker_service.suspension import InputRound
from mesh_core.errors import NotFoundError
from mesh_core.limits import MAX_QUEUED_CALLS
from mesh_core.model.call import Call
from mesh_core.model.input_requests import (
    UNKNOWN_STATE_FAILURE,
    CallerInput,
    InputRequired,
    InputResponses,
)
from mesh_core.model.outcome import Failure, Fault, Outcome, Reason, Report
from mesh_core.model.principal import Principal
from mesh_core.model.task import TaskCreated, TaskInfo, TaskMode
from mesh_core.runtime.asyncio_tasks import cancel_tasks

# A faster call is not worth a task's writes and its caller's polling interval.
TASK_THRESHOLD_SECONDS = 2.0
# After `input_timeout`, a late response gets the call's own failure for this long.
_LINGER_SECONDS = 60.0

_OVERLOADED_FAILURE = Failure(
    Reason.OUTCOME_UNKNOWN,
    f"The tool requested input, but {MAX_QUEUED_CALLS:,} calls of this caller are already waiting "
    "for input. The call was cancelled, and the tool ran up to its request.",
    Fault.ENDPOINT_FAILED,
    ("Respond to the other calls, or wait until they expire.",),
    report=Report(1),
)
STOPPED_FAILURE = Failure(
    Reason.OUTCOME_UNKNOWN,
    "The mesh stopped while the tool was waiting for input. The tool ran up to its request.",
    Fault.ENDPOINT_FAILED,
    ("Check its effect, and call it again once the mesh has restarted.",),
    report=Report(1),
)

# Stores a running call as a task. Returns None if that is not possible.
type AdoptCall = Callable[[DetachedCall], Awaitable[TaskInfo | None]]


@dataclass(slots=True)
class _HeldCall:
    detached: DetachedCall
    input_round: InputRound
    expiry_timer: asyncio.TimerHandle
    is_attached: bool = False


class HeldCalls:
    def __init__(self, invoker_id: str) -> None:
        self._invoker_id = invoker_id
        # None without a task store.
        self.adopt_call: AdoptCall | None = None
        # By `InputRequired.state`.
        self._calls: dict[str, _HeldCall] = {}
        self._counts_by_caller = Counter[str]()
        self._is_draining = False

    async def run(self, call: Call, run: RunCall) -> Outcome:
        """Starts or continues `call`. Returns its outcome, `InputRequired` or `TaskCreated`."""
        if not (call.input and call.input.state):
            return await self._attach(DetachedCall(call, run), call, None)
        state, responses = call.input.state, call.input.responses
        held = self._find_call(state, call.principal)
        if held is None or held.is_attached or not _is_same_request(held.detached.call, call):
            if not call.idempotency_key:
                return UNKNOWN_STATE_FAILURE
            # The response to an earlier continuation was lost, and the key collects the outcome.
            call.input = CallerInput(call.input.capabilities)
            return await self.run(call, run)
        held.input_round.add_responses(responses or {})
        held.is_attached = True
        held.expiry_timer.cancel()
        try:
            known_round = held.input_round if responses is None else None
            if known_round:
                known_round.completion.add_done_callback(held.detached.wake_waiter)
            return await self._attach(held.detached, call, known_round)
        finally:
            self._remove_call(state)

    def answer_input(self, state: str, responses: InputResponses, principal: Principal) -> None:
        if (held := self._find_call(state, principal)) is None:
            raise NotFoundError(UNKNOWN_STATE_FAILURE.message)
        held.input_round.add_responses(responses)

    def is_waiting_for_input(self) -> bool:
        return any(held.detached.open_round for held in self._calls.values())

    async def drain(self) -> None:
        """Ends each call that waits for input from now on, since no response can arrive."""
        self._is_draining = True
        for held in self._calls.values():
            if held.is_attached:
                held.detached.wake_waiter()
            elif held.detached.open_round:
                held.detached.task.cancel()

    def abort(self) -> None:
        """Does nothing, since each server aborts the requests that it has attached."""

    async def close(self) -> None:
        for held in self._calls.values():
            held.expiry_timer.cancel()
        await cancel_tasks([held.detached.task for held in self._calls.values()])

    def _find_call(self, state: str, principal: Principal) -> _HeldCall | None:
        held = self._calls.get(state)
        return held if held and held.detached.call.principal.id == principal.id else None

    async def _attach(
        self, detached: DetachedCall, call: Call, known_round: InputRound | None
    ) -> Outcome:
        """Cancelling this coroutine cancels the call."""
        detached.listener = call.listener
        adopt_call = self.adopt_call if call.task_mode is TaskMode.IF_SLOW else None
        try:
            if adopt_call:
                outcome = await self._wait_briefly(detached, known_round)
                if outcome:
                    return outcome
                detached.listener = None
                if task := await adopt_call(detached):
                    return TaskCreated(task=task)
                detached.listener = call.listener
            while not (outcome := self._poll_outcome(detached, known_round)):
                await detached.wait_for_change()
            return outcome
        except asyncio.CancelledError:
            await cancel_tasks([detached.task])
            raise

    async def _wait_briefly(
        self, detached: DetachedCall, known_round: InputRound | None
    ) -> Outcome | None:
        """Returns None once the call should become a task."""
        threshold = asyncio.get_running_loop().create_future()
        threshold.add_done_callback(detached.wake_waiter)
        timer = threshold.get_loop().call_later(TASK_THRESHOLD_SECONDS, threshold.cancel)
        try:
            while not detached.upstream_task or detached.task.done():
                if (outcome := self._poll_outcome(detached, known_round)) or threshold.done():
                    return outcome
                await detached.wait_for_change()
            return None
        finally:
            timer.cancel()

    def _poll_outcome(
        self, detached: DetachedCall, known_round: InputRound | None
    ) -> Outcome | None:
        if detached.task.done():
            return UNKNOWN_STATE_FAILURE if detached.task.cancelled() else detached.task.result()
        if (input_round := detached.open_round) and self._is_draining:
            detached.task.cancel()
            return STOPPED_FAILURE
        if input_round and input_round is not known_round:
            return self._hold_call(detached, input_round)
        if known_round and known_round.completion.done() and known_round.unanswered:
            # An empty round tells the caller that its requests were withdrawn.
            return self._hold_call(detached, InputRound({}, known_round.timeout))
        return None

    def _hold_call(self, detached: DetachedCall, input_round: InputRound) -> Outcome:
        caller = detached.call.principal.id
        if self._counts_by_caller[caller] >= MAX_QUEUED_CALLS:
            detached.task.cancel()
            return _OVERLOADED_FAILURE
        detached.listener = None
        state = f"{self._invoker_id}.{secrets.token_urlsafe(18)}"
        delay = input_round.timeout + _LINGER_SECONDS
        timer = asyncio.get_running_loop().call_later(delay, self._expire_call, state)
        self._calls[state] = _HeldCall(detached, input_round, timer)
        self._counts_by_caller[caller] += 1
        return InputRequired(requests=dict(input_round.unanswered), state=state)

    def _expire_call(self, state: str) -> None:
        self._remove_call(state).detached.task.cancel()

    def _remove_call(self, state: str) -> _HeldCall:
        held = self._calls.pop(state)
        self._counts_by_caller -= Counter([held.detached.call.principal.id])
        return held


def _is_same_request(first: Call, second: Call) -> bool:
    """A response applies only to the arguments for which it was requested."""
    first_arguments, second_arguments = (
        parse_arguments(call.tool, call.arguments, as_json=True) for call in (first, second)
    )
    return first.tool == second.tool and first_arguments == second_arguments
