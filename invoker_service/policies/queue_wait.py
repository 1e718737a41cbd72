"""Queues a call on a `FairSemaphore`, according to `CallContext.waits_until_deadline`.

A batch submits calls early, so their time behind other calls says nothing about the upstream. That
time does not count against the tool's `timeout`, up to the queue's latest progress. So a call in a
stalled queue still times out, and the caller's own deadline always applies.
"""

import asyncio

from invoker_service.context import CallContext, Clock
from invoker_service.policies.fair_semaphore import FairSemaphore

_MIN_UPDATE_SECONDS = 0.01
_MAX_UPDATE_SECONDS = 3600.0


def get_queue_key(context: CallContext) -> str:
    """A caller's batches get a separate turn, so that its other calls do not wait behind them."""
    caller = context.call.principal.id
    return f"{caller}\0batch" if context.waits_until_deadline else caller


async def wait_in_queue(
    semaphore: FairSemaphore, context: CallContext, clock: Clock, key: str, tool: str = ""
) -> bool:
    """Acquires a permit for `key`. Returns False if the queue is full."""
    if not context.waits_until_deadline:
        return await semaphore.acquire(key, tool)
    extension = _TimeoutExtension(semaphore, context, clock)
    try:
        has_permit = await semaphore.acquire(key, tool, is_batch=True)
    finally:
        extension.timer.cancel()
    extension.apply_progress()
    return has_permit


class _TimeoutExtension:
    def __init__(self, semaphore: FairSemaphore, context: CallContext, clock: Clock) -> None:
        self._semaphore, self._context, self._clock = semaphore, context, clock
        self._applied_until = clock()
        self._schedule_update()

    def apply_progress(self) -> None:
        if (seconds := self._semaphore.progressed_at - self._applied_until) > 0:
            self._applied_until += seconds
            self._context.extend_timeout(seconds)

    def _schedule_update(self) -> None:
        remaining_seconds = self._context.deadline.get_expiry() - self._clock()
        delay = max(min(remaining_seconds / 2, _MAX_UPDATE_SECONDS), _MIN_UPDATE_SECONDS)
        self.timer = asyncio.get_running_loop().call_later(delay, self._update)

    def _update(self) -> None:
        self.apply_progress()
        self._schedule_update()
