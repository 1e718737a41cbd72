"""Keeps attempts within an upstream's rate limit, and delays them during a `Retry-After`.

`RateLimitPolicy` itself learns nothing. `LearnedRateLimitPolicy`, the default, extends it.
"""

import asyncio
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from invoker_service.context import CallContext, Clock
from invoker_service.policies.concurrency import build_overloaded_failure
from invoker_service.policies.fair_semaphore import FairSemaphore
from invoker_service.policies.queue_wait import get_queue_key, wait_in_queue
from invoker_service.quota_status import quota_listener
from invoker_service.stage import Wrapper
from invoker_service.state import Limiter, RetryAfterStore
from mesh_core.model.outcome import Failure, Fault, Outcome, Reason, Success, has_response
from mesh_core.model.policy import RateLimit

# A `Retry-After` consumes no retries, so a very short one must not cause a busy loop.
MIN_RETRY_AFTER_SECONDS = 0.1


class RateLimitQueue:
    """The queue for one rate limit. Only the call at its head acquires from `limiter`."""

    def __init__(self, limit: RateLimit, create_limiter: Callable[[RateLimit], Limiter]) -> None:
        self.limit, self.limiter = limit, create_limiter(limit)
        self.semaphore = FairSemaphore(1)
        self._create_limiter = create_limiter

    def set_limit(self, limit: RateLimit) -> None:
        if limit != self.limit:
            self.limit, self.limiter = limit, self._create_limiter(limit)

    def estimate_wait(self, caller: str) -> float:
        calls_ahead = self.semaphore.acquired_count + self.semaphore.count_waiters_ahead(caller)
        return max(0, calls_ahead + 1 - self.limit.burst) / self.limit.per_second


@dataclass(slots=True)
class RateLimitPolicy(Wrapper):
    upstream: str
    queue: RateLimitQueue | None
    retry_after_store: RetryAfterStore
    # The scopes that a `Retry-After` applies to: the upstream, and its rate limit group, if any.
    scopes: Sequence[str]
    max_wait: float
    on_wait: Callable[[float], None]
    clock: Clock

    async def __call__(self, context: CallContext) -> Outcome:
        must_wait = self.queue or self.retry_after_store.get_remaining_seconds(self.scopes)
        if must_wait and (rejection := await self._wait_until_allowed(context)):
            return rejection
        with quota_listener.set(None):
            outcome = await self.inner(context)
        if self.queue and has_response(outcome):
            self.queue.semaphore.progressed_at = self.clock()
        if isinstance(outcome, Success) or outcome.fault is not Fault.THROTTLED:
            return outcome
        if delay := outcome.retry_after:
            self.retry_after_store.extend(self.scopes, max(delay, MIN_RETRY_AFTER_SECONDS))
        return outcome

    def get_pause_seconds(self) -> float:
        return self.retry_after_store.get_remaining_seconds(self.scopes)

    async def _wait_until_allowed(self, context: CallContext) -> Failure | None:
        with self._measure_wait(context) as deadline:
            return await self._acquire(context, deadline)

    async def _acquire(self, context: CallContext, deadline: float) -> Failure | None:
        if self.queue:
            return await self._acquire_token(self.queue, context, deadline)
        return await self._wait_for_retry_after(context, deadline)

    @contextmanager
    def _measure_wait(self, context: CallContext) -> Iterator[float]:
        """Yields the time by which the wait must end. Infinite if only the expiry applies."""
        started_at = self.clock()
        max_wait = self.max_wait - context.stats.throttled_seconds
        try:
            deadline = min(started_at + max_wait, context.deadline.get_expiry())
            yield math.inf if context.waits_until_deadline else deadline
        finally:
            wait_seconds = self.clock() - started_at
            context.stats.wait_seconds += wait_seconds
            context.stats.throttled_seconds += wait_seconds
            self.on_wait(wait_seconds)

    def _is_too_late(self, context: CallContext, delay: float, deadline: float) -> bool:
        """Reads the expiry again, since a queue may have extended it."""
        return self.clock() + delay > min(deadline, context.deadline.get_expiry())

    def _record_admission(self, semaphore: FairSemaphore, context: CallContext) -> None:
        """A resend is not progress, or a queue of rejected calls would never expire."""
        if not context.stats.attempts:
            semaphore.progressed_at = self.clock()

    async def _wait_for_retry_after(self, context: CallContext, deadline: float) -> Failure | None:
        while delay := self.retry_after_store.get_remaining_seconds(self.scopes):
            if self._is_too_late(context, delay, deadline):
                return self._build_rejection(delay, "it sent Retry-After")
            await asyncio.sleep(delay)
        return None

    async def _acquire_token(
        self, queue: RateLimitQueue, context: CallContext, deadline: float
    ) -> Failure | None:
        if rejection := await self._wait_for_retry_after(context, deadline):
            return rejection
        caller = get_queue_key(context)
        if not queue.semaphore.acquired_count and await queue.limiter.try_acquire():
            return None
        if queue.estimate_wait(caller) <= (max_wait := deadline - self.clock()):
            with suppress(TimeoutError):
                async with asyncio.timeout(max_wait if max_wait < math.inf else None):
                    return await self._wait_in_queue(queue, context, deadline)
        expected_wait = max(queue.estimate_wait(caller), 1 / queue.limit.per_second)
        cause = f"its limit is {queue.limit.per_second:g} calls per second"
        return self._build_rejection(expected_wait, cause)

    async def _wait_in_queue(
        self, queue: RateLimitQueue, context: CallContext, deadline: float
    ) -> Failure | None:
        if not await wait_in_queue(queue.semaphore, context, self.clock, get_queue_key(context)):
            return build_overloaded_failure(self.upstream, "its rate limit queue is full")
        try:
            while not (rejection := await self._wait_for_retry_after(context, deadline)):
                await queue.limiter.acquire()
                # A token acquired before a `Retry-After` is discarded, to preserve request spacing.
                if not self.retry_after_store.get_remaining_seconds(self.scopes):
                    self._record_admission(queue.semaphore, context)
                    break
            return rejection
        finally:
            queue.semaphore.release()

    def _build_rejection(self, wait_seconds: float, cause: str) -> Failure:
        message = f"Upstream {self.upstream!r} is rate limited ({cause}). The required wait of"
        message += f" {wait_seconds:.1f} s exceeds `max_wait` or the call's deadline."
        next_steps = (f"Try again in {math.ceil(wait_seconds)} s.",)
        return Failure(Reason.RATE_LIMITED, message, Fault.REFUSED, next_steps, wait_seconds)
