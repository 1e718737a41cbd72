"""Enforces each API key's quota. Only a batch, or a call that competes with one, waits for it."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from invoker_service.context import DEADLINE_MARGIN_SECONDS, CallContext, Clock
from invoker_service.policies.fair_semaphore import FairSemaphore
from invoker_service.policies.queue_wait import get_queue_key
from invoker_service.stage import Wrapper
from invoker_service.state import Limiter
from mesh_core.model.call import Call
from mesh_core.model.outcome import Failure, Fault, Outcome, Reason
from mesh_core.model.policy import DEFAULT_MAX_WAIT, RateLimit


@dataclass(slots=True)
class QuotaQueue:
    """One API key's quota. Only the call that holds `semaphore` waits for `limiter`."""

    limiter: Limiter
    semaphore: FairSemaphore = field(default_factory=lambda: FairSemaphore(1))
    # Until then, a batch may be the reason why no token is left.
    batch_active_until: float = -math.inf


@dataclass(slots=True)
class Quota(Wrapper):
    get_queue: Callable[[str, RateLimit], QuotaQueue]
    # The tool's. It starts after this stage, and bounds the wait for one token.
    timeout: float
    clock: Clock

    def is_synchronous(self, call: Call) -> bool:
        return call.principal.quota is None

    def __call__(self, context: CallContext) -> Awaitable[Outcome]:
        quota = context.call.principal.quota
        return self.inner(context) if quota is None else self._enforce_quota(context, quota)

    async def _enforce_quota(self, context: CallContext, quota: RateLimit) -> Outcome:
        principal = context.call.principal
        queue = self.get_queue(principal.id, quota)
        has_token = not queue.semaphore.acquired_count and await queue.limiter.try_acquire()
        if has_token or await self._wait_for_token(context, queue, quota):
            if context.waits_until_deadline:
                queue.batch_active_until = self.clock() + quota.burst / quota.per_second
            return await self.inner(context)
        message = f"API key {principal.name!r} exceeded its quota of {quota.per_second:g} calls/s."
        steps = ("Reduce the call rate, or request a larger quota from an admin.",)
        delay, details = 1 / quota.per_second, {"quota": quota.per_second}
        return Failure(Reason.RATE_LIMITED, message, Fault.REFUSED, steps, delay, details=details)

    async def _wait_for_token(
        self, context: CallContext, queue: QuotaQueue, quota: RateLimit
    ) -> bool:
        semaphore, key, started_at = queue.semaphore, get_queue_key(context), self.clock()
        if not self._can_wait(context, queue, quota):
            return False
        deadline = context.call.deadline
        timeout = None if deadline is None else deadline - started_at - DEADLINE_MARGIN_SECONDS
        try:
            async with asyncio.timeout(timeout):
                if not await semaphore.acquire(key, is_batch=context.waits_until_deadline):
                    return False
                try:
                    await queue.limiter.acquire()
                finally:
                    semaphore.release()
        except TimeoutError:
            return False
        context.stats.wait_seconds += self.clock() - started_at
        return True

    def _can_wait(self, context: CallContext, queue: QuotaQueue, quota: RateLimit) -> bool:
        interval = 1 / quota.per_second
        if context.waits_until_deadline:
            return interval < self.timeout
        semaphore = queue.semaphore
        has_batch = semaphore.batch_count or self.clock() < queue.batch_active_until + interval
        # As many calls may wait as the quota would have accepted at once without the batch.
        is_in_burst = semaphore.count_waiters(get_queue_key(context)) < quota.burst
        return bool(has_batch) and is_in_burst and interval < min(self.timeout, DEFAULT_MAX_WAIT)
