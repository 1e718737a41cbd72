"""One route's learned rate limit: applies its `Throttle` to the calls within its scope."""

import asyncio
import math
from dataclasses import dataclass, field

from invoker_service.context import CallContext, Clock
from invoker_service.policies.fair_semaphore import FairSemaphore
from invoker_service.policies.pacing.request_history import SentRequest
from invoker_service.policies.pacing.route_pauses import MAX_PAUSE_SECONDS, RoutePauses
from invoker_service.policies.pacing.shared_throttle import SharedThrottle
from invoker_service.policies.pacing.throttle import SHORT_PAUSE_SECONDS, Throttle
from invoker_service.policies.pacing.throttle_scope import SourceScope
from invoker_service.policies.rate_limit import MIN_RETRY_AFTER_SECONDS
from invoker_service.quota_status import QuotaStatus
from mesh_core.model.outcome import Failure, Fault, Outcome, Success

# A pause in the store that ends this much later than this route's own came from elsewhere.
_SYNC_TOLERANCE_SECONDS = 0.05
# Stands for the caller whose call another invoker saw rejected.
_REMOTE_CALLER = ""
# Exceeding a capacity again would cost another pause, so it is enforced for this many pauses.
_CAPACITY_PAUSES = 10
_ACCEPTED_FAULTS = frozenset({Fault.ANSWERED, Fault.TOOL_FAILED})


@dataclass(slots=True)
class EndpointTraffic:
    """The state that all tools of an endpoint share."""

    in_flight: int = 0
    # Set whenever a response may have shortened a delay.
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    shared: SharedThrottle = field(default_factory=SharedThrottle)


@dataclass(slots=True)
class Permit:
    limiter: RouteLimiter
    throttle: Throttle
    context: CallContext
    request: SentRequest
    is_in_scope: bool = True
    # Sent although the headers allow no more, to verify them.
    is_over_budget: bool = False
    quota: QuotaStatus | None = None

    def record_quota(self, status: QuotaStatus) -> None:
        self.quota = status
        self.limiter.record_quota(self, status)


class RouteLimiter:
    def __init__(self, pauses: RoutePauses, traffic: EndpointTraffic, clock: Clock) -> None:
        self.pauses, self.changed = pauses, traffic.changed
        # Only the call that holds it waits for `get_delay`.
        self.semaphore = FairSemaphore(1)
        # A high estimate of the tool's latency, in seconds.
        self.latency = 0.0
        # For how long every probe has received a 503 with `Retry-After`.
        self.unavailable_seconds = 0.0
        # The end of a pause to which `max_wait` always applies: a 429's `Retry-After`, a pause of
        # the maximum length, or one from elsewhere, whose cause is unknown.
        self.strict_pause_end = -math.inf
        self._traffic, self._own_throttle, self._clock = traffic, Throttle(), clock
        self._scope = SourceScope()
        # Until the first rejection, quota header or pause, calls are only counted.
        self._has_evidence = False
        self._next_probe_at = -math.inf
        # The end of a short `Retry-After` on a 429, before which no call of any caller is sent.
        self._blocked_until = -math.inf
        # The requests in flight at such a 429, if the concurrency limit attributed it to them.
        self._capacity, self._capacity_expires_at = 0, -math.inf

    @property
    def throttle(self) -> Throttle:
        return self._traffic.shared.select_throttle(self._own_throttle, self._clock)

    def is_active(self) -> bool:
        is_active = self._has_evidence and self.throttle.is_active(self._clock())
        return is_active or not self.pauses.store.is_empty()

    def get_pause_seconds(self) -> float:
        if self.pauses.store.is_empty():
            return 0
        return max(self.pauses.get_route_seconds(), self.pauses.get_wider_seconds(self._clock()))

    def is_in_scope(self, context: CallContext) -> bool:
        """Also adopts the pauses that other routes and invokers have published."""
        now, pauses, caller = self._clock(), self.pauses, context.call.principal.id
        wider_seconds = pauses.get_wider_seconds(now)
        seconds = max(wider_seconds, pauses.get_route_seconds())
        if seconds > max(0, self.throttle.paused_until - now) + _SYNC_TOLERANCE_SECONDS:
            self._traffic.shared.remove_member(self._own_throttle)
            self._has_evidence = True
            self.throttle.pause(seconds, now)
            self.strict_pause_end = now + seconds
            self._block_route(seconds, now)
            self._scope.add_caller(caller if wider_seconds else _REMOTE_CALLER, now, seconds)
        if (seconds := pauses.get_route_seconds(caller)) and not self._scope.has_caller(
            caller, now
        ):
            self._scope.add_caller(caller, now, seconds)
        if wider_seconds or self._scope.covers(context, now):
            return True
        # A call that is not repeatable could be lost as a probe.
        is_short = 0 < self.throttle.paused_until - now < SHORT_PAUSE_SECONDS
        return is_short and not (context.repeatable or self._scope.is_confirmed)

    def _block_route(self, pause: float, now: float) -> None:
        if pause <= SHORT_PAUSE_SECONDS:
            self._blocked_until = max(self._blocked_until, now + pause)

    def get_delay(self, context: CallContext) -> float:
        is_in_scope, now, throttle = self.is_in_scope(context), self._clock(), self.throttle
        if now < self._blocked_until:
            return self._blocked_until - now
        if now < self._capacity_expires_at and 0 < self._capacity <= self._traffic.in_flight:
            return MIN_RETRY_AFTER_SECONDS
        if not is_in_scope:
            return 0 if self._scope.is_confirmed else self.get_probe_delay()
        delay = throttle.get_delay(now, self._traffic.in_flight)
        if throttle.stall and throttle.stall.pause_seconds and now >= throttle.paused_until:
            delay = max(delay, self.pauses.get_probe_time(throttle.paused_until) - now)
        return max(0, delay)

    def is_budget_unverified(self) -> bool:
        """Whether calls are delayed only by a header, which no rejection has confirmed."""
        return not self.throttle.stall and self.throttle.budget.get_remaining(self._clock()) == 0

    def get_probe_delay(self) -> float:
        return max(0, self._next_probe_at - self._clock())

    def acquire_permit(self, context: CallContext, *, is_active: bool) -> Permit:
        now, in_flight = self._clock(), self._traffic.in_flight
        self._traffic.in_flight += 1
        if not (is_active or self._has_evidence):
            throttle = self._own_throttle
            throttle.budget.pending.add(request := throttle.history.record_send(now))
            return Permit(self, throttle, context, request)
        throttle = self.throttle
        if not is_active:
            return Permit(self, throttle, context, throttle.record_send(now, in_flight))
        if not self.is_in_scope(context):
            self._next_probe_at = now + throttle.admission_seconds
            return Permit(self, throttle, context, SentRequest(now), is_in_scope=False)
        if throttle.stall:
            self.pauses.record_probe(now + throttle.admission_seconds)
        if is_over_budget := self.is_budget_unverified():
            self._next_probe_at = now + throttle.admission_seconds
        request = throttle.record_send(now, in_flight)
        return Permit(self, throttle, context, request, is_over_budget=is_over_budget)

    def record_quota(self, permit: Permit, status: QuotaStatus) -> None:
        now, self._has_evidence = self._clock(), True
        if not status.remaining:
            self._scope.add_caller(permit.context.call.principal.id, now, 0)
        if permit.is_in_scope:
            permit.throttle.budget.record_status(permit.request, status, now)
        self.changed.set()

    def release_permit(self, permit: Permit, outcome: Outcome | None) -> float:
        """Returns the seconds for which this call alone must wait, if other calls need not."""
        self._traffic.in_flight -= 1
        permit.throttle.budget.pending.discard(permit.request)
        self.changed.set()
        if isinstance(outcome, Success) or (outcome and outcome.fault in _ACCEPTED_FAULTS):
            self._record_acceptance(permit)
        elif outcome and outcome.fault is Fault.THROTTLED:
            return self._record_rejection(permit, outcome)
        return 0

    def _record_acceptance(self, permit: Permit) -> None:
        now = self._clock()
        seconds = now - permit.request.sent_at
        self.latency += (seconds - self.latency) * (0.3 if seconds > self.latency else 0.03)
        self.pauses.record_success()
        if not self._has_evidence:
            return
        self.unavailable_seconds = 0
        self._traffic.shared.record_acceptance(self._own_throttle)
        if not permit.is_in_scope:
            self._scope.is_confirmed = True
            return
        if permit.is_over_budget and not (permit.quota and permit.quota.remaining):
            permit.throttle.budget.distrust(now)
        permit.throttle.record_acceptance(permit.request, now)

    def _record_rejection(self, permit: Permit, failure: Failure) -> float:
        now, context, self._has_evidence = self._clock(), permit.context, True
        if pause := get_requested_pause(failure, permit.quota):
            self._traffic.shared.remove_member(self._own_throttle)
        elif context.stats.exceeded_capacity:
            # The concurrency limit has explained this rejection, and is already lower.
            permit.throttle.history.record_rejection(permit.request)
            return 0
        else:
            self._traffic.shared.record_rejection(self._own_throttle, now)
        throttle = self.throttle
        if permit.quota and not permit.quota.remaining:
            throttle.budget.confirm()
        is_strict = bool(failure.retry_after) and failure.never_ran
        in_flight = self._traffic.in_flight
        if not throttle.record_rejection(
            permit.request, pause, now, in_flight, is_strict=is_strict
        ):
            return pause
        pause = min(pause, MAX_PAUSE_SECONDS)
        self._scope.add_rejection(context, now, pause)
        if is_strict:
            self._block_route(pause, now)
            if context.stats.exceeded_capacity and pause <= SHORT_PAUSE_SECONDS:
                self._capacity = in_flight
                self._capacity_expires_at = now + _CAPACITY_PAUSES * pause
        if is_strict or pause == MAX_PAUSE_SECONDS:
            self.strict_pause_end = max(self.strict_pause_end, now + pause)
        if pause:
            self.pauses.publish(context.call.principal.id, pause, now)
        is_unavailable = (failure.details or {}).get("status_code") == 503
        if (stall := throttle.stall) and stall.rejection_count > 2:
            self.unavailable_seconds = now - stall.started_at if is_unavailable else 0
        # Its retry would otherwise be sent during the pause, as a replacement.
        return pause if throttle.allows_replacements(pause) and not is_strict else 0


def get_requested_pause(failure: Failure, quota: QuotaStatus | None) -> float:
    """Returns 0 if the upstream asked for no pause. `Retry-After` overrides the quota's reset."""
    seconds = failure.retry_after or (quota and not quota.remaining and quota.reset_seconds)
    return max(seconds, MIN_RETRY_AFTER_SECONDS) if seconds else 0
