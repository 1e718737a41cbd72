"""Lets identical calls share one execution, which is cancelled when its last waiter exits."""

import asyncio
import copy
import dataclasses
import pickle
import threading
from contextlib import suppress
from weakref import WeakValueDictionary

from msgspec.structs import replace

from invoker_service.context import CallContext, CallStats, Deadline, Handler
from invoker_service.suspension import InputRound
from mesh_core.model.call import Notice
from mesh_core.model.outcome import NativeResult, Outcome


class _SharedExecution(Deadline):
    """Has its own listener and deadline, independent of those of the first caller."""

    def __init__(self, first: CallContext, run: Handler) -> None:
        # Never empty: the last waiter is retained, since its deadline is the cancellation's cause.
        self.waiters = {id(first): first}
        self.is_awaited = True
        self.stats = CallStats(stale_outcome=first.stats.stale_outcome)
        # The execution that `run` is waiting for, whose statistics are not yet in `stats`.
        self.inner: _SharedExecution | None = None
        self.input_round: InputRound | None = None
        call = dataclasses.replace(first.call, listener=self._broadcast)
        context = replace(first, call=call, deadline=self, stats=self.stats)
        self.task = asyncio.ensure_future(run(context))

    def _broadcast(self, notification: Notice) -> None:
        if self.is_awaited:
            for waiter in list(self.waiters.values()):
                waiter.notify(notification)

    def get_expiry(self) -> float:
        return max(waiter.deadline.get_expiry() for waiter in self.waiters.values())

    def is_expired(self) -> bool:
        return all(waiter.deadline.is_expired() for waiter in self.waiters.values())

    def has_timed_out(self) -> bool:
        return all(waiter.deadline.has_timed_out() for waiter in self.waiters.values())

    def extend(self, seconds: float) -> None:
        for waiter in self.waiters.values():
            waiter.extend_timeout(seconds)

    def pause(self, input_round: InputRound) -> None:
        """Asks every waiter. Only calls with one idempotency key share an execution that asks."""
        self.input_round = input_round
        for waiter in list(self.waiters.values()):
            waiter.publish_input_round(input_round)

    def remove_waiter(self, waiter: CallContext) -> None:
        waiter.stats.merge(self.stats)
        if self.inner:
            waiter.stats.merge(self.inner.stats)
        if isinstance(waiter.deadline, _SharedExecution):
            waiter.deadline.inner = None
        if len(self.waiters) > 1:
            del self.waiters[id(waiter)]
        else:
            self.is_awaited = False
            self.task.cancel()


class SingleFlight:
    def __init__(self) -> None:
        self._executions: dict[str, _SharedExecution] = {}
        self._tasks: set[asyncio.Future[Outcome]] = set()
        self._locks: WeakValueDictionary[str, threading.RLock] = WeakValueDictionary()
        self._locks_guard = threading.Lock()

    async def join(self, key: str, context: CallContext, run: Handler, joined_as: str) -> Outcome:
        """Runs `run`, or joins the execution for `key` and reports the cache as `joined_as`."""
        execution = self._executions.get(key)
        is_first = execution is None or execution.task.done()
        if execution is None or is_first:
            execution = self._executions[key] = _SharedExecution(context, run)
            self._tasks.add(execution.task)
            execution.task.add_done_callback(self._tasks.discard)
        execution.waiters[id(context)] = context
        if execution.input_round and not execution.input_round.completion.done():
            context.publish_input_round(execution.input_round)
        if isinstance(context.deadline, _SharedExecution):
            context.deadline.inner = execution
        try:
            outcome = await asyncio.shield(execution.task)
        finally:
            execution.remove_waiter(context)
            if not is_first:
                context.stats.cache = joined_as
            # New callers must not join an execution that has already exceeded a deadline.
            is_closed = context.deadline.is_expired() or not execution.is_awaited
            if is_closed and self._executions.get(key) is execution:
                del self._executions[key]
        # The last waiter needs no copy, since no other waiter reads the outcome afterwards.
        return _copy_outcome(outcome) if execution.is_awaited else outcome

    def get_lock(self, key: str) -> threading.RLock:
        """Returns the lock that serializes inline calls for `key`, which have no event loop."""
        with self._locks_guard:
            return self._locks.setdefault(key, threading.RLock())

    async def drain(self) -> None:
        """Waits for cancelled executions to finish their cleanup."""
        await asyncio.gather(*self._tasks, return_exceptions=True)


def _copy_outcome(outcome: Outcome) -> Outcome:
    """Deep-copies a native result, so that one caller's mutation does not affect another."""
    if isinstance(outcome.result, NativeResult):
        with suppress(TypeError, RecursionError, pickle.PickleError):
            return copy.deepcopy(outcome)
    return outcome
