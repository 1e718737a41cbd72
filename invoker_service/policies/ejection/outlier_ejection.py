"""Applies outlier detection to one tool's routes.

A tool has its own detector, since a replica may be broken for that tool alone. A tool that is
called too rarely for its own statistics follows the detector that the upstream's tools share.
"""

import math
from collections.abc import Sequence

from invoker_service.context import CallContext, Clock
from invoker_service.policies.ejection.outlier_detector import OutlierDetector
from invoker_service.policies.route import Route
from mesh_core.model.outcome import Failure, Fault, Outcome, Success

# A route that is this many times slower than usual may hang, which is worse than a fast error.
_MAX_LATENCY_RATIO = 4.0
_LATENCY_WEIGHT = 0.1
# A tool that is not repeatable skips a trial for this long after a sibling's has failed.
_DEFERRAL_SECONDS = 10.0
# Bounds the skipping, since the replica may be broken for that sibling alone.
_MAX_DEFERRED_CALLS = 100


class OutlierEjection:
    def __init__(self, upstream_detector: OutlierDetector, clock: Clock) -> None:
        self._tool, self._upstream, self._clock = OutlierDetector(clock), upstream_detector, clock
        self._routes: Sequence[Route] = ()
        # A moving average over successful attempts on all routes. 0 before the first.
        self._usual_seconds = 0.0
        # The tool's `call_count` at its latest trial.
        self._trial_call_count = 0

    def set_routes(self, routes: Sequence[Route]) -> None:
        if routes is self._routes or routes == self._routes:
            return
        self._routes, addresses = routes, {route.address for route in routes}
        self._tool.retain_replicas(addresses)
        self._upstream.retain_replicas(addresses)
        for route in routes:
            route.is_ejected = route.address in self._tool.ejections

    def list_ejected_routes(self) -> Sequence[Route]:
        if not (self._tool.ejections or self._upstream.ejections):
            return ()
        routes = [r for r in self._routes if r.is_ejected or self._follows_upstream(r.address)]
        return routes if len(routes) < len(self._routes) else [r for r in routes if r.is_ejected]

    def record_call(self) -> None:
        self._tool.call_count += 1
        self._upstream.call_count += 1

    def try_start_trial(self, context: CallContext, route: Route) -> bool:
        """Whether this call is the next trial of the ejected `route`."""
        if not (context.repeatable or route.is_ejected) and self._should_defer_trial(route.address):
            return False
        recovered_at = max(
            route.probe.recovered_at if route.probe else -math.inf,
            self._upstream.records[route.address].reinstated_at,
        )
        detector = self._tool if route.is_ejected else self._upstream
        if not detector.try_start_trial(route.address, recovered_at, repeatable=context.repeatable):
            return False
        self._trial_call_count = self._tool.call_count
        return True

    def record_outcome(
        self, context: CallContext, route: Route, sent_at: float, outcome: Outcome | None
    ) -> None:
        """`outcome` is None for a cancelled attempt, which counts only if the tool timed out."""
        if isinstance(outcome, Success):
            weight = _LATENCY_WEIGHT if self._usual_seconds else 1
            self._usual_seconds += weight * (self._clock() - sent_at - self._usual_seconds)
        elif not (_is_replica_error(outcome) if outcome else context.deadline.has_timed_out()):
            return
        # The endpoint may have been removed during the attempt.
        if route in self._routes:
            failed = not isinstance(outcome, Success)
            self._tool.record_outcome(route.address, sent_at, failed=failed)
            self._upstream.record_outcome(route.address, sent_at, failed=failed)
            route.is_ejected = route.address in self._tool.ejections

    def is_cost_misleading(self, route: Route, alternative: Route) -> bool:
        """Whether `route` may be cheaper than `alternative` only because its errors are fast."""
        records = self._tool.records
        failure_count = records[route.address].consecutive_failures
        if failure_count <= records[alternative.address].consecutive_failures:
            return False
        return alternative.latency.estimate <= _MAX_LATENCY_RATIO * (
            self._usual_seconds or math.inf
        )

    def _should_defer_trial(self, address: str) -> bool:
        record = self._upstream.records[address]
        return (
            record.consecutive_failures > 0
            and self._clock() - record.failed_at < _DEFERRAL_SECONDS
            and self._tool.call_count - self._trial_call_count < _MAX_DEFERRED_CALLS
        )

    def _follows_upstream(self, address: str) -> bool:
        """A tool that has succeeded on the replica since its failures began keeps using it."""
        if not (ejection := self._upstream.ejections.get(address)):
            return False
        record = self._tool.records[address]
        return (
            bool(record.consecutive_failures) or record.succeeded_at < ejection.episode.started_at
        )


def is_handshake_denied(failure: Failure) -> bool:
    return failure.fault is Fault.REFUSED and failure.error_type == "ToolAuthError"


def _is_replica_error(failure: Failure) -> bool:
    """Other attempts that did not run are left to health probes, pauses and retries."""
    return not failure.never_ran or is_handshake_denied(failure)
