"""One tool on one endpoint: its attempt stages, and the state that routing decisions read."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from invoker_service.context import CallContext
from invoker_service.policies.breaker import Breaker
from invoker_service.policies.fair_semaphore import FairSemaphore
from invoker_service.policies.health_probe import HealthProbe
from invoker_service.policies.latency import PeakEwma
from invoker_service.stage import Stage
from mesh_core.model.outcome import Failure, Fault, Outcome, Success


@dataclass(slots=True)
class InFlightCounter:
    """The number of calls on an endpoint, across all tools, including queued calls."""

    calls: int = 0


@dataclass(slots=True, weakref_slot=True, eq=False)
class Route:
    tool: str
    address: str
    # `address` without credentials.
    label: str
    stage: Stage
    breakers: Sequence[Breaker]
    load: InFlightCounter
    semaphore: FairSemaphore
    latency: PeakEwma
    # None for an in-process tool.
    probe: HealthProbe | None
    sends_probes: bool
    # Returns the seconds for which the upstream has asked not to be called on this route.
    get_pause_seconds: Callable[[], float]
    # Set by the load balancer, and read by the status.
    is_ejected: bool = False
    # When the latest successful attempt was routed here.
    succeeded_at: float = -math.inf

    @property
    def is_saturated(self) -> bool:
        return self.semaphore.queued_count > 0

    @property
    def refuses_connections(self) -> bool:
        return bool(self.probe and self.probe.failure and self.probe.failure.is_connect_error)

    @property
    def outage_call_count(self) -> int:
        return max(breaker.outage_call_count for breaker in self.breakers)

    @property
    def failing_since(self) -> float:
        return max(self.breakers, key=lambda breaker: breaker.outage_call_count).failing_since

    def get_min_wait(self, context: CallContext) -> float:
        """Returns the seconds before which this route cannot take the call."""
        if self.probe and self.probe.is_running:
            return 0
        breakers = (breaker for breaker in self.breakers if breaker.state == "open")
        return max((breaker.get_retry_after(context) for breaker in breakers), default=0)

    def find_open_breaker(self, context: CallContext) -> Breaker | None:
        for breaker in self.breakers:
            if breaker.get_retry_after(context):
                return breaker
        return None

    def get_outage_start(self, context: CallContext) -> float | None:
        """Returns since when this route cannot take the call, or None if it can."""
        times = [each.failing_since for each in self.breakers if each.get_retry_after(context)]
        if self.probe and self.probe.down_since is not None:
            times.append(self.probe.down_since)
        return min(times, default=None)

    def is_ready(self, context: CallContext) -> bool:
        """Whether a waiting call should be sent. A repeatable one checks an inconclusive probe."""
        if context.repeatable and self.probe and self.probe.needs_trial_call:
            return self.find_open_breaker(context) is None
        return self.get_outage_start(context) is None

    def record_start(self) -> float:
        self.load.calls += 1
        return self.latency.record_start()

    def record_end(self, context: CallContext, started_at: float, outcome: Outcome | None) -> None:
        self.load.calls -= 1
        self.latency.record_end(started_at, succeeded=isinstance(outcome, Success))
        if isinstance(outcome, Success) and started_at > self.succeeded_at:
            self.succeeded_at = started_at
        if not (outcome and (probe := self.probe)):
            return
        if isinstance(outcome, Success):
            probe.record_response(started_at, is_success=True)
            return
        if outcome.fault is Fault.ANSWERED:
            probe.record_response(started_at, is_success=False)
        else:
            probe.record_call_failure(outcome.fault)
        if self._should_probe(outcome):
            probe.start(context.tenant, is_enabled=self.sends_probes)

    def _should_probe(self, failure: Failure) -> bool:
        if failure.fault is Fault.UNREACHABLE or failure.error_type == "ToolAuthError":
            return True
        # Once a breaker is open, its trial calls use up the allowance of requests.
        is_closed = all(breaker.state == "closed" for breaker in self.breakers)
        return failure.fault is Fault.ENDPOINT_FAILED and is_closed and self.outage_call_count > 0
