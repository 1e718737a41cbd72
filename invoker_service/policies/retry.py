"""Retries a failed call if that is safe, and otherwise reports an unknown outcome."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random

from msgspec.structs import replace

from invoker_service.context import CallContext, Clock
from invoker_service.policies.outage_retry import MIN_OUTAGE_CALLS, OutageRetry, is_disconnect
from invoker_service.policies.retry_budget import RetryBudget
from invoker_service.policies.route import Route
from invoker_service.stage import Wrapper
from mesh_core.model.call import Call
from mesh_core.model.outcome import Failure, Fault, Outcome, Reason, Success
from mesh_core.model.policy import DEFAULT_RETRIES, apply_default
from mesh_core.runtime.backoff import compute_backoff

_INITIAL_BACKOFF_SECONDS = 0.05
_MAX_BACKOFF_SECONDS = 2.0
# Bounds the handshakes with a server that expires every session immediately.
_MAX_HANDSHAKES = 2
# Among thousands of calls, some would exhaust `DEFAULT_RETRIES` by chance.
_DEFAULT_BATCH_RETRIES = 10
# For an upstream that has never responded, so that a mistyped URL behind a proxy fails quickly.
_MAX_UNREACHED_RETRIES = 3

# A retry would reproduce `REFUSED` and `ANSWERED`, or overlap a `STILL_RUNNING` attempt.
_FINAL_FAULTS = frozenset({Fault.REFUSED, Fault.ANSWERED, Fault.STILL_RUNNING})


@dataclass(slots=True)
class _RetryState:
    # Excludes the retries that an outage caused.
    retry_count: int = 0
    handshake_count: int = 0
    throttled_count: int = 0
    was_in_outage: bool = False


@dataclass(slots=True)
class Retry(Wrapper):
    # None for the default, which also stops early in an outage that the call cannot wait out.
    retries: int | None
    repeatable: bool
    # A resource may exist on only one replica, so an error response is not final.
    tries_every_endpoint: bool
    # The tool sets `readOnlyHint`, which is not trusted by default.
    has_read_only_hint: bool
    budget: RetryBudget
    deposit_per_call: float
    recovery_timeout: float
    get_routes: Callable[[], Sequence[Route]]
    was_reached: Callable[[], bool]
    outage_retry: OutageRetry
    has_untried_endpoint: Callable[[CallContext], bool]
    clock: Clock
    random: Random

    async def __call__(self, context: CallContext) -> Outcome:
        self.budget.record_call_start(self.deposit_per_call)
        try:
            outcome = await self.inner(context)
            if isinstance(outcome, Failure):
                outcome = await self._retry_call(context, outcome)
        finally:
            self.budget.record_call_end()
        if self.repeatable or isinstance(outcome, Success):
            return outcome
        return self._mark_outcome_unknown(outcome)

    def is_synchronous(self, call: Call) -> bool:
        """A Python tool that is not repeatable is never retried, and its outcome is known."""
        return not self.repeatable

    async def _retry_call(self, context: CallContext, outcome: Outcome) -> Outcome:
        state = _RetryState()
        while isinstance(outcome, Failure) and await self._wait_for_retry(context, outcome, state):
            outcome = await self.inner(context)
        return outcome

    async def _wait_for_retry(
        self, context: CallContext, failure: Failure, state: _RetryState
    ) -> bool:
        """Returns False if `failure` is final."""
        is_safe = self.repeatable or failure.never_ran
        if failure.fault is Fault.THROTTLED and failure.retry_after and is_safe:
            return True  # `RateLimitPolicy` delays the next attempt by `retry_after`.
        if failure.fault is Fault.SESSION_EXPIRED and state.handshake_count < _MAX_HANDSHAKES:
            state.handshake_count += 1
            return True
        if self._should_try_next_endpoint(context, failure):
            return True
        if not is_safe or failure.fault in _FINAL_FAULTS:
            return False
        if not (outage_retry := self._get_outage_retry(context)):
            return await self._back_off(context, failure, state)
        if failure.fault is Fault.THROTTLED:
            state.throttled_count += 1
            return await outage_retry.wait_after_throttling(context, state.throttled_count - 1)
        # `RecoveryWait` has already waited for an unreachable upstream, if that was possible.
        if failure.fault is Fault.UNREACHABLE or not self.was_reached():
            return await self._back_off(context, failure, state)
        if not outage_retry.is_outage(context, failure, is_exhausted=state.was_in_outage):
            if await self._back_off(context, failure, state):
                return True
            if not outage_retry.is_outage(context, failure, is_exhausted=True):
                return await self._wait_without_budget(context, state)
        self.budget.refund_retries(state.retry_count)
        state.retry_count, state.was_in_outage = 0, True
        return await outage_retry.wait_for_trial(context, failure)

    async def _wait_without_budget(self, context: CallContext, state: _RetryState) -> bool:
        """Resends after 429s can spend the budget, so a throttled call retries at their pace."""
        if not state.throttled_count or state.retry_count >= _DEFAULT_BATCH_RETRIES:
            return False
        state.retry_count += 1
        return await self.outage_retry.wait_after_throttling(context, state.throttled_count - 1)

    async def _back_off(self, context: CallContext, failure: Failure, state: _RetryState) -> bool:
        if (delay := self._compute_delay(context, failure, state.retry_count)) is None:
            return False
        state.retry_count += 1
        context.stats.wait_seconds += delay
        await asyncio.sleep(delay)
        return True

    def _get_outage_retry(self, context: CallContext) -> OutageRetry | None:
        """Returns None unless the call waits out outages. A configured `retries` is exact."""
        should_wait = context.waits_until_deadline and not context.stats.stale_outcome
        return self.outage_retry if should_wait and self.retries is None else None

    def _waits_out_outages(self, context: CallContext) -> bool:
        """False for an upstream that has never responded, so that a mistyped URL fails quickly."""
        return self._get_outage_retry(context) is not None and self.was_reached()

    def _should_try_next_endpoint(self, context: CallContext, failure: Failure) -> bool:
        is_applicable = self.tries_every_endpoint and failure.fault is not Fault.REFUSED
        return is_applicable and self.has_untried_endpoint(context)

    def _compute_delay(self, context: CallContext, failure: Failure, index: int) -> float | None:
        """Returns the back-off in seconds before retry `index`, or None for no retry."""
        default = _DEFAULT_BATCH_RETRIES if self._waits_out_outages(context) else DEFAULT_RETRIES
        if index >= apply_default(self.retries, default):
            return None
        is_failover = failure.fault is not Fault.THROTTLED and self.has_untried_endpoint(context)
        delay = 0 if is_failover else self._compute_backoff(context, failure, index)
        if delay is None or self.clock() + delay >= context.deadline.get_expiry():
            return None
        # Failover from an unreachable endpoint adds no load, so it consumes no budget.
        if is_failover and failure.fault is Fault.UNREACHABLE:
            return delay
        is_prepaid = index + 1 <= self.deposit_per_call
        return delay if self.budget.try_withdraw(is_prepaid=is_prepaid) else None

    def _compute_backoff(self, context: CallContext, failure: Failure, index: int) -> float | None:
        routes, stats, now = self.get_routes(), context.stats, self.clock()
        outage_calls = min((route.outage_call_count for route in routes), default=1)
        waits_until_deadline = self._waits_out_outages(context)
        is_wait_over = all(self._is_wait_over(context, route) for route in routes)
        if self.retries is None and is_wait_over and not waits_until_deadline:
            return None
        if failure.fault is Fault.UNREACHABLE:
            # `RecoveryWait` has declined to wait, or has waited in vain.
            if self.retries is None and (outage_calls or stats.recovery_seconds):
                return None
        elif failure.fault is Fault.ENDPOINT_FAILED and self._is_misconfigured(routes):
            if self.retries is None and index >= _MAX_UNREACHED_RETRIES:
                return None
        # A crash fails every call in flight at once, and its replacement may be ready already.
        elif outage_calls >= MIN_OUTAGE_CALLS and (index or not is_disconnect(failure)):
            wait_until = max(route.failing_since for route in routes) + self.recovery_timeout
            if waits_until_deadline:
                wait_until = context.deadline.get_expiry()
            if now < wait_until and not stats.stale_outcome:
                # Keeps retries for after the outage, and lets the breaker open before they run out.
                max_delay = (min(wait_until, context.deadline.get_expiry()) - now) / 2
                return min(_MAX_BACKOFF_SECONDS, max_delay) * self.random.uniform(0.5, 1)
            if self.retries is None:
                return None
        backoff = compute_backoff(index, _INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS)
        return self.random.uniform(0, backoff)

    def _is_wait_over(self, context: CallContext, route: Route) -> bool:
        """Whether an open breaker would reject a retry at once, and so hide the actual error."""
        breaker = route.find_open_breaker(context)
        return bool(breaker and self.clock() - breaker.failing_since >= self.recovery_timeout)

    def _is_misconfigured(self, routes: Sequence[Route]) -> bool:
        """Whether the URL may be wrong. Calls in flight suggest an overloaded upstream instead."""
        return not (self.was_reached() or any(route.load.calls for route in routes))

    def _mark_outcome_unknown(self, failure: Failure) -> Failure:
        """Converts `failure` to `outcome_unknown` if the tool may have run."""
        is_known = failure.never_ran or failure.fault is Fault.ANSWERED
        if is_known or failure.reason is Reason.TOOL_ERROR:
            return failure
        hint = "If it is safe to retry, set `repeatable: true` in its policy."
        if self.has_read_only_hint:
            hint = (
                "It declares `readOnlyHint`, so it would have been retried with"
                " `trust_read_only: true` (`tu connect --trust-read-only`)."
            )
        message = f"{failure.message} The outcome is unknown: the tool may have run."
        reason, steps = Reason.OUTCOME_UNKNOWN, ("Check its effect before calling it again.", hint)
        return replace(failure, reason=reason, message=message, next_steps=steps, result=None)
