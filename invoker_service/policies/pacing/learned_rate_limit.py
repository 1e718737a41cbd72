"""Delays attempts by the rate limit that a route has learned from its upstream's responses."""

import asyncio
import math
from contextlib import suppress
from dataclasses import dataclass

from msgspec.structs import replace

from invoker_service.context import DEADLINE_MARGIN_SECONDS, CallContext
from invoker_service.policies.concurrency import build_overloaded_failure
from invoker_service.policies.pacing.route_limiter import RouteLimiter, get_requested_pause
from invoker_service.policies.queue_wait import get_queue_key, wait_in_queue
from invoker_service.policies.rate_limit import RateLimitPolicy
from invoker_service.quota_status import quota_listener
from mesh_core.model.outcome import Failure, Fault, Outcome, Reason, Success, has_response
from mesh_core.runtime.asyncio_tasks import wait_for_event

# A learned rate may still rise, so a call is rejected early only if this multiple is too slow.
_RATE_HEADROOM = 2.0


@dataclass(slots=True)
class LearnedRateLimitPolicy(RateLimitPolicy):
    limiter: RouteLimiter
    # After 503 responses alone for this many seconds, calls no longer wait.
    recovery_timeout: float
    # Whether a caller's own deadline replaces `max_wait`, which is then only the default.
    uses_caller_deadline: bool

    async def __call__(self, context: CallContext) -> Outcome:
        limiter = self.limiter
        # `limiter.is_active` comes first, since it also discards an expired rate.
        is_active = limiter.is_active() or self.queue is not None
        must_wait = is_active and (
            self.queue or limiter.semaphore.acquired_count or limiter.get_delay(context)
        )
        if must_wait and (rejection := await self._wait_until_allowed(context)):
            return rejection
        permit, outcome = limiter.acquire_permit(context, is_active=is_active), None
        try:
            with quota_listener.set(permit.record_quota):
                outcome = await self.inner(context)
        finally:
            own_delay = limiter.release_permit(permit, outcome)
        if is_active and has_response(outcome):
            limiter.semaphore.progressed_at = now = self.clock()
            if self.queue:
                self.queue.semaphore.progressed_at = now
        if isinstance(outcome, Success) or outcome.fault is not Fault.THROTTLED:
            return outcome
        if not outcome.retry_after and (pause := get_requested_pause(outcome, permit.quota)):
            outcome = replace(outcome, retry_after=pause, may_have_run=not outcome.never_ran)
        if own_delay and (context.repeatable or outcome.never_ran):
            return await self._delay_retry(context, own_delay) or outcome
        return outcome

    def get_pause_seconds(self) -> float:
        return self.limiter.get_pause_seconds()

    async def _delay_retry(self, context: CallContext, seconds: float) -> Failure | None:
        """Applies the `Retry-After` of a random rejection to its own call only."""
        with self._measure_wait(context) as deadline:
            if self._is_too_late(context, seconds, deadline):
                return self._build_rejection(seconds, "it sent Retry-After")
            await asyncio.sleep(seconds)
        return None

    async def _acquire(self, context: CallContext, deadline: float) -> Failure | None:
        while not (rejection := await self._wait_for_limiter(context, deadline)) and self.queue:
            rejection = await self._acquire_token(self.queue, context, deadline)
            # A token acquired before a pause is discarded, to preserve request spacing.
            if rejection or not self._get_delay(context, deadline):
                break
        return rejection

    async def _wait_for_limiter(self, context: CallContext, deadline: float) -> Failure | None:
        limiter, caller = self.limiter, get_queue_key(context)
        while not limiter.is_in_scope(context):
            if not (delay := limiter.get_delay(context)):
                return None
            if self._is_too_late(context, delay, deadline):
                return self._build_learned_rejection(delay)
            await asyncio.sleep(delay)
        semaphore = limiter.semaphore
        if not (semaphore.acquired_count or self._get_delay(context, deadline)):
            return None
        # A call that is sent too late to meet its deadline would waste the quota.
        expiry, now = context.deadline.get_expiry(), self.clock()
        margin = min(1.5 * limiter.latency, (expiry - context.started_at) / 2)
        max_wait_end, deadline = deadline, expiry - margin - DEADLINE_MARGIN_SECONDS
        if max_wait_end == math.inf:
            deadline = math.inf
        elif not (self.uses_caller_deadline and context.call.deadline):
            deadline = min(deadline, max_wait_end)
        rate = limiter.throttle.get_max_rate(now)
        queue_seconds = semaphore.count_waiters_ahead(caller) / rate if rate else 0
        delay = max(self._get_delay(context, deadline), queue_seconds / _RATE_HEADROOM)
        try:
            if deadline == math.inf:
                return await self._wait_in_learned_queue(context, deadline, max_wait_end)
            if self._can_wait(context, delay, deadline, max_wait_end):
                with suppress(TimeoutError):
                    async with asyncio.timeout(max(0, deadline - now)):
                        return await self._wait_in_learned_queue(context, deadline, max_wait_end)
            return self._build_learned_rejection(max(limiter.get_delay(context), queue_seconds))
        finally:
            context.stats.learned_rate = limiter.throttle.get_rate(self.clock()) or rate

    async def _wait_in_learned_queue(
        self, context: CallContext, deadline: float, max_wait_end: float
    ) -> Failure | None:
        limiter = self.limiter
        if not await wait_in_queue(limiter.semaphore, context, self.clock, get_queue_key(context)):
            return build_overloaded_failure(self.upstream, "its rate limit queue is full")
        try:
            while delay := self._get_delay(context, deadline):
                if not self._can_wait(context, delay, deadline, max_wait_end):
                    return self._build_learned_rejection(delay)
                limiter.changed.clear()
                await wait_for_event(limiter.changed, delay)
            self._record_admission(limiter.semaphore, context)
            return None
        finally:
            limiter.semaphore.release()

    def _get_delay(self, context: CallContext, deadline: float) -> float:
        """A call is not failed on the evidence of a header alone: it is sent to verify it."""
        delay = self.limiter.get_delay(context)
        if self._is_too_late(context, delay, deadline) and self.limiter.is_budget_unverified():
            return self.limiter.get_probe_delay()
        return delay

    def _can_wait(
        self, context: CallContext, delay: float, deadline: float, max_wait_end: float
    ) -> bool:
        if self.clock() < self.limiter.strict_pause_end:
            deadline = min(deadline, max_wait_end)
        is_down = self.limiter.unavailable_seconds > self.recovery_timeout
        if is_down and not context.waits_until_deadline:
            return not delay
        return not (delay and self._is_too_late(context, delay, deadline))

    def _build_learned_rejection(self, wait_seconds: float) -> Failure:
        throttle, now = self.limiter.throttle, self.clock()
        if (seconds := self.limiter.unavailable_seconds) > self.recovery_timeout:
            message = f"Upstream {self.upstream!r} has returned only HTTP 503 for {seconds:.0f} s."
            message += " This call was not sent."
            steps = ("Try again later, or see `tu status`.",)
            return Failure(Reason.UNAVAILABLE, message, Fault.REFUSED, steps, wait_seconds)
        if now < throttle.paused_until:
            return self._build_rejection(throttle.announced_until - now, "it asked for a pause")
        if rate := throttle.get_rate(now):
            cause = f"it accepts about {rate:.3g} calls per second"
            return self._build_rejection(max(wait_seconds, 1 / rate), cause)
        return self._build_rejection(max(wait_seconds, 1), "it is rejecting requests")
