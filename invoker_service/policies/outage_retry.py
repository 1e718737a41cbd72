"""Retries a call with `waits_until_deadline` for as long as an outage or a rate limit lasts.

`Retry` counts attempts, which bounds the cost of a call whose own arguments fail. In an outage the
failures say nothing about the call, so they are bounded by time and by a shared rate instead.
"""

import asyncio
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random

from invoker_service.context import DEADLINE_MARGIN_SECONDS, CallContext, Clock
from invoker_service.policies.retry_budget import RetryBudget
from invoker_service.policies.route import Route
from mesh_core.model.outcome import Failure, Fault, Reason
from mesh_core.runtime.backoff import compute_backoff

# This many failed calls in an unusually long run suggest an outage, which quick retries cannot fix.
MIN_OUTAGE_CALLS = 3
_POLL_SECONDS = 0.5
# Each failed trial may cause a health probe, and together they must not exceed one a second.
_OUTAGE_TRIAL_SECONDS = 2.5
_THROTTLED_TRIAL_SECONDS = 10.0
# A 429 without `Retry-After` is resent this often at the budget's cost, and then as a trial.
_MAX_QUICK_RESENDS = 10
_MAX_RESEND_DELAY_SECONDS = 2.0


@dataclass(slots=True)
class OutageRetry:
    budget: RetryBudget
    get_routes: Callable[[], Sequence[Route]]
    # As in `RecoveryWait`.
    batch_timeout: float
    clock: Clock
    random: Random

    def is_outage(self, context: CallContext, failure: Failure, *, is_exhausted: bool) -> bool:
        """With `is_exhausted`, the call would otherwise fail, so weaker evidence is enough."""
        routes = self.get_routes()
        return all(_is_route_down(route, context, failure, is_exhausted) for route in routes)

    async def wait_for_trial(self, context: CallContext, failure: Failure) -> bool:
        """Waits until the call may be sent again. Returns False if its time runs out first."""
        failing_since = max((route.failing_since for route in self.get_routes()), default=math.inf)
        if self.clock() - failing_since >= self.batch_timeout:
            return False

        def is_ready() -> bool:
            # With open breakers, `RecoveryWait` holds the call and they limit the trials.
            is_open = all(route.find_open_breaker(context) for route in self.get_routes())
            return is_open or not self.is_outage(context, failure, is_exhausted=True)

        return await self._wait_for_turn(context, is_ready, _POLL_SECONDS, _OUTAGE_TRIAL_SECONDS)

    async def wait_after_throttling(self, context: CallContext, index: int) -> bool:
        """As `wait_for_trial`, after the call's rejection `index`. Leaves tokens for errors."""
        extended_until = self.clock()

        def is_ready() -> bool:
            nonlocal extended_until
            if index >= _MAX_QUICK_RESENDS:
                return False
            # As in `queue_wait`, the time behind calls that succeed is not part of the timeout.
            if (seconds := self._get_success_time() - extended_until) > 0:
                extended_until += seconds
                context.extend_timeout(seconds)
            return self.budget.try_withdraw_surplus()

        max_delay = compute_backoff(index, 2 * _POLL_SECONDS, _MAX_RESEND_DELAY_SECONDS)
        return await self._wait_for_turn(context, is_ready, max_delay, _THROTTLED_TRIAL_SECONDS)

    def _get_success_time(self) -> float:
        return max((route.succeeded_at for route in self.get_routes()), default=-math.inf)

    async def _wait_for_turn(
        self,
        context: CallContext,
        is_ready: Callable[[], bool],
        max_delay: float,
        trial_interval: float,
    ) -> bool:
        while True:
            delay = max_delay * self.random.uniform(0.5, 1)
            if self.clock() + delay + DEADLINE_MARGIN_SECONDS >= context.deadline.get_expiry():
                return False
            await asyncio.sleep(delay)
            context.stats.wait_seconds += delay
            now, succeeded_at = self.clock(), self._get_success_time()
            if is_ready() or self.budget.try_start_trial(now, trial_interval, succeeded_at):
                return True


def _is_route_down(
    route: Route, context: CallContext, failure: Failure, is_exhausted: bool
) -> bool:
    if route.get_outage_start(context) is not None:
        return True
    # Arguments often cause a 500, so only an open breaker makes it an outage.
    if failure.fault is Fault.TOOL_FAILED and failure.reason is not Reason.DEADLINE_EXCEEDED:
        return False
    call_count = route.outage_call_count
    if call_count >= MIN_OUTAGE_CALLS:
        return True
    # A batch with one or two workers has no other calls to confirm a 502 to 504.
    is_unavailable = failure.fault is Fault.ENDPOINT_FAILED and not is_disconnect(failure)
    is_alone = call_count == 1 and route.succeeded_at < context.started_at
    return is_exhausted and is_unavailable and (call_count > 1 or is_alone)


def is_disconnect(failure: Failure) -> bool:
    return failure.fault is Fault.ENDPOINT_FAILED and "status_code" not in (failure.details or ())
