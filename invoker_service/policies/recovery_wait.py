"""Delays a call that no endpoint can take until one recovers, so that a restart fails no call."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from invoker_service.context import DEADLINE_MARGIN_SECONDS, CallContext, Clock, KeepAliveNotice
from invoker_service.policies.queue_wait import get_queue_key
from invoker_service.policies.recovery_queue import RecoveryQueue
from invoker_service.policies.route import Route
from invoker_service.stage import Wrapper
from mesh_core.model.call import Call, Notice
from mesh_core.model.outcome import Failure, Fault, Outcome, Reason

_PROGRESS_INTERVAL_SECONDS = 2.0
# MCP requires progress to increase. Small steps leave room for the tool's own values.
_PROGRESS_STEP = 1e-6


@dataclass(slots=True)
class RecoveryWait(Wrapper):
    """Resends only attempts that were not sent. `Retry` decides about those that may have run."""

    upstream: str
    # In seconds from the start of the outage.
    timeout: float
    # Replaces `timeout` for a call with `waits_until_deadline`.
    batch_timeout: float
    queue: RecoveryQueue
    get_routes: Callable[[], Sequence[Route]]
    # Returns when the upstream lost its last endpoint, or None if it has never had one.
    get_offline_since: Callable[[], float | None]
    was_reached: Callable[[], bool]
    clock: Clock

    async def __call__(self, context: CallContext) -> Outcome:
        outcome = await self.inner(context)
        while isinstance(outcome, Failure) and _is_unavailable(outcome):
            if not (self._should_wait(context, outcome) and await self._wait_for_recovery(context)):
                return _add_wait_time(outcome, context.stats.recovery_seconds)
            outcome = await self.inner(context)
        return outcome

    def is_synchronous(self, call: Call) -> bool:
        """Only a Python tool runs inline. Its `timeout` is 0, and it waits only for a breaker."""
        if not call.waits_until_deadline:
            return True
        breakers = (breaker for route in self.get_routes() for breaker in route.breakers)
        return all(breaker.state == "closed" for breaker in breakers) or not self.was_reached()

    def _should_wait(self, context: CallContext, failure: Failure) -> bool:
        is_full = self.queue.is_full(get_queue_key(context), is_batch=context.waits_until_deadline)
        if context.stats.stale_outcome or is_full:
            return False
        # Another route is for `Retry` to fail over to. A breaker's rejection is never retried.
        has_route = failure.fault is Fault.UNREACHABLE and self._get_outage_start(context) is None
        if has_route or self.queue.is_closed or not self.was_reached():
            return False
        min_wait = min((route.get_min_wait(context) for route in self.get_routes()), default=0)
        return min_wait < self._get_remaining_seconds(context)

    def _get_outage_start(self, context: CallContext) -> float | None:
        """Returns when the last route became unavailable, or None if one is available."""
        times = [route.get_outage_start(context) for route in self.get_routes()]
        if None in times:
            return None
        return max((time for time in times if time is not None), default=self.get_offline_since())

    def _get_remaining_seconds(self, context: CallContext) -> float:
        now = self.clock()
        seconds_to_deadline = context.deadline.get_expiry() - now - DEADLINE_MARGIN_SECONDS
        timeout = self.batch_timeout if context.waits_until_deadline else self.timeout
        outage_start = self._get_outage_start(context)
        outage_seconds = 0 if outage_start is None else now - outage_start
        # The call's own waits count too, or a flapping upstream would extend them indefinitely.
        remaining_seconds = timeout - max(outage_seconds, context.stats.recovery_seconds)
        return min(remaining_seconds, seconds_to_deadline)

    async def _wait_for_recovery(self, context: CallContext) -> bool:
        """Returns False if the time ran out or the upstream was closed."""
        stats, key, is_ready = context.stats, get_queue_key(context), partial(self._poll, context)
        with self.queue.enqueue(key, is_ready, is_batch=context.waits_until_deadline) as waiter:
            while not waiter.done() and (seconds := self._get_remaining_seconds(context)) > 0:
                self._notify_progress(context)
                started_at = self.clock()
                try:
                    await asyncio.wait([waiter], timeout=min(seconds, _PROGRESS_INTERVAL_SECONDS))
                finally:
                    stats.recovery_seconds += (elapsed_seconds := self.clock() - started_at)
                    stats.wait_seconds += elapsed_seconds
            return waiter.done() and not self.queue.is_closed

    def _poll(self, context: CallContext) -> bool:
        routes = self.get_routes()
        for route in routes:
            # With no failing probe to detect the recovery, trial calls must stay frequent.
            if not (route.probe and route.probe.failure):
                for breaker in route.breakers:
                    breaker.reset_backoff()
        return self.queue.is_closed or any(route.is_ready(context) for route in routes)

    def _notify_progress(self, context: CallContext) -> None:
        progress = max(context.stats.progress, 0) + _PROGRESS_STEP
        message = f"Waiting for upstream {self.upstream!r} to recover."
        # Without `timeout` as a bound, restarting the default timeout would make the wait endless.
        notice_type = KeepAliveNotice if context.waits_until_deadline else Notice
        context.notify(notice_type("progress", {"progress": progress, "message": message}))


def _is_unavailable(failure: Failure) -> bool:
    return failure.fault is Fault.UNREACHABLE or failure.reason is Reason.CIRCUIT_OPEN


def _add_wait_time(failure: Failure, seconds: float) -> Failure:
    if not seconds:
        return failure
    return replace(failure, message=f"{failure.message} It did not recover within {seconds:.1f} s.")
