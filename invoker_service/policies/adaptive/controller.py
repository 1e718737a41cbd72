"""Feeds attempts to an endpoint's `AdaptiveLimit`, and applies it to the endpoint's semaphore."""

import asyncio
from dataclasses import dataclass

from invoker_service.context import CallContext, Clock, Handler
from invoker_service.policies.adaptive.cooldown import PermitCooldown
from invoker_service.policies.adaptive.limit import AdaptiveLimit
from invoker_service.policies.adaptive.samples import Sample, SampleState
from invoker_service.policies.fair_semaphore import FairSemaphore
from mesh_core.model.outcome import Failure, Fault, Outcome, Success
from mesh_core.model.policy import DEFAULT_MAX_CONCURRENCY, RESERVED_PERMITS

_OVERLOAD_FAULTS = frozenset({Fault.THROTTLED, Fault.ENDPOINT_FAILED, Fault.TOOL_FAILED})
# Between the doublings that end a slow start, so that rejections can stop them.
_RAMP_INTERVAL_SECONDS = 0.08
_CHECK_INTERVAL_SECONDS = 1.0
# The permits in cooldown that stop them. The last doubling added half of the permits.
_MIN_RAMP_REJECTIONS, _MIN_RAMP_REJECTED_FRACTION = 2, 0.3


class ConcurrencyController:
    def __init__(self, semaphore: FairSemaphore, clock: Clock) -> None:
        self._semaphore, self._cooldown = semaphore, PermitCooldown(semaphore)
        self.limit = AdaptiveLimit(DEFAULT_MAX_CONCURRENCY - RESERVED_PERMITS, clock)
        self._search = self.limit.search
        self._timer: asyncio.TimerHandle | None = None
        self._is_attached = True
        self._resize_semaphore()

    @property
    def has_overloaded(self) -> bool:
        return self._search.has_overloaded

    def detach(self) -> None:
        """Stops resizing the semaphore. Calls in flight still report their ends."""
        self._is_attached = False
        if reserve := self._semaphore.reserve:
            reserve.is_enabled = False

    def skip_slow_start(self) -> None:
        if self._search.is_slow_start:
            self._search.restart_at(self._search.maximum)
            self._resize_semaphore()

    def record_queued(self, expected_seconds: float) -> None:
        """Call before a call joins the queue. `expected_seconds` is its tool's usual latency."""
        if not (self._timer and self._semaphore.queued_count):
            self._start_timer(self.limit.get_max_wait(expected_seconds))

    def record_end(self, sample: Sample, context: CallContext, outcome: Outcome | None) -> None:
        if isinstance(outcome, Failure) and outcome.fault is Fault.THROTTLED:
            # Telling a quota from a capacity takes more rejections, which must not lose calls.
            sample.is_throttled = context.repeatable or outcome.never_ran
        has_waiters = self._semaphore.queued_count > 0
        self.limit.record_end(sample, _classify_outcome(outcome), context, has_waiters=has_waiters)
        self._resize_semaphore()

    def release_permit(self, caller: str, tool: str, outcome: Outcome | None) -> None:
        is_rejected = _classify_outcome(outcome) == "rejected"
        self._cooldown.release_permit(caller, tool, is_rejected=is_rejected)

    def _start_timer(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(seconds, self._on_timer)

    def _on_timer(self) -> None:
        self._timer, semaphore, search = None, self._semaphore, self._search
        if not (semaphore.queued_count and self._is_attached):
            return
        max_rejections = max(_MIN_RAMP_REJECTIONS, _MIN_RAMP_REJECTED_FRACTION * search.limit)
        if len(self._cooldown.permits) < max_rejections:
            self.limit.record_long_wait(semaphore.acquired_count + semaphore.queued_count)
            self._resize_semaphore()
            semaphore.wake_waiters()
        is_ramping = search.is_slow_start and search.limit < search.maximum
        self._start_timer(_RAMP_INTERVAL_SECONDS if is_ramping else _CHECK_INTERVAL_SECONDS)

    def _resize_semaphore(self) -> None:
        if self._is_attached:
            self._semaphore.size = self.limit.permit_count
            if reserve := self._semaphore.reserve:
                # An endpoint that rejects excess calls would reject those with a reserved permit.
                reserve.is_enabled = not self._search.rejects_excess


@dataclass(slots=True)
class LoadSampler:
    """Wraps the backend, so that a sample's latency includes no wait in the invoker."""

    inner: Handler
    tool: str
    controller: ConcurrencyController

    async def __call__(self, context: CallContext) -> Outcome:
        context.stats.exceeded_capacity = False
        sample, outcome = self.controller.limit.record_start(self.tool), None
        try:
            return (outcome := await self.inner(context))
        finally:
            self.controller.record_end(sample, context, outcome)


def _classify_outcome(outcome: Outcome | None) -> SampleState:
    if outcome is None:
        return "abandoned"
    if isinstance(outcome, Success):
        return "succeeded"
    return "rejected" if outcome.fault in _OVERLOAD_FAULTS else "ignored"
