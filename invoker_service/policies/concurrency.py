"""Limits in-flight calls per endpoint, and sheds queued calls that would miss their deadline."""

from dataclasses import dataclass

from invoker_service.context import CallContext, Clock
from invoker_service.policies.adaptive.controller import ConcurrencyController
from invoker_service.policies.fair_semaphore import FairSemaphore
from invoker_service.policies.latency import Quantiles
from invoker_service.policies.queue_wait import get_queue_key, wait_in_queue
from invoker_service.stage import Wrapper
from mesh_core.model.call import Call
from mesh_core.model.outcome import Failure, Outcome, Reason, has_response

# Time reserved for returning the response to the caller.
_RESPONSE_MARGIN_SECONDS = 0.01


@dataclass(slots=True)
class ConcurrencyLimit(Wrapper):
    upstream: str
    tool: str
    semaphore: FairSemaphore
    # None for a fixed limit.
    controller: ConcurrencyController | None
    # The latency of this tool's successful attempts.
    latency: Quantiles
    clock: Clock
    # Whether `max_concurrency` is set. The default limit protects threads that inline calls skip.
    is_configured: bool
    # The deadline of the call that was queued last.
    _latest_expiry: float = 0.0

    def is_synchronous(self, call: Call) -> bool:
        return not self.is_configured

    async def __call__(self, context: CallContext) -> Outcome:
        semaphore, caller = self.semaphore, get_queue_key(context)
        if not semaphore.try_acquire(caller, self.tool):
            return await self._run_after_wait(context, caller)
        outcome = None
        try:
            return (outcome := await self.inner(context))
        finally:
            self._release_permit(caller, outcome)

    def _release_permit(self, caller: str, outcome: Outcome | None) -> None:
        if self.semaphore.batch_count and has_response(outcome):
            self.semaphore.progressed_at = self.clock()
        if self.controller:
            self.controller.release_permit(caller, self.tool, outcome)
        else:
            self.semaphore.release(caller, self.tool)

    async def _run_after_wait(self, context: CallContext, caller: str) -> Outcome:
        has_permit = False
        outcome: Outcome | None = None
        try:
            if not (has_permit := await self._wait_for_permit(context, caller)):
                cause = f"{self.semaphore.queued_count:,} calls are already queued"
                return (outcome := build_overloaded_failure(self.upstream, cause))
            if self._would_miss_deadline(context):
                cause = "the call queued too long to meet its deadline"
                return build_overloaded_failure(self.upstream, cause)
            return (outcome := await self.inner(context))
        finally:
            if outcome is None:
                self.semaphore.prefer_newest(caller)
            if has_permit:
                self._release_permit(caller, outcome)

    async def _wait_for_permit(self, context: CallContext, caller: str) -> bool:
        started_at, self._latest_expiry = self.clock(), context.deadline.get_expiry()
        if self.controller:
            self.controller.record_queued(self.latency.get_quantile(0.1))
        try:
            return await wait_in_queue(self.semaphore, context, self.clock, caller, self.tool)
        finally:
            stats, wait_seconds = context.stats, self.clock() - started_at
            stats.wait_seconds += wait_seconds
            stats.queued_seconds += wait_seconds
            stats.concurrency_limit = self.semaphore.size

    def _would_miss_deadline(self, context: CallContext) -> bool:
        get_quantile, now = self.latency.get_quantile, self.clock()
        # More than the median, which half of calls exceed.
        required_seconds = min(1.25 * get_quantile(0.95), 2 * get_quantile(0.5))
        required_seconds += _RESPONSE_MARGIN_SECONDS
        if not self.semaphore.queued_count or self._latest_expiry - now <= required_seconds:
            # No queued call has a better chance, and the latencies may date from an overload.
            required_seconds = get_quantile(0.1)
        return context.deadline.get_expiry() - now <= required_seconds


def build_overloaded_failure(upstream: str, cause: str) -> Failure:
    message = f"Upstream {upstream!r} is overloaded: {cause}. This call was not sent."
    next_steps = ("Try again later, or send fewer concurrent calls.",)
    return Failure(Reason.OVERLOADED, message, next_steps=next_steps)
