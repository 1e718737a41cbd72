"""Selects an endpoint by the power of two choices, with latency times load as the cost."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from random import Random

from invoker_service.context import CallContext, Clock
from invoker_service.policies.breaker import Breaker
from invoker_service.policies.ejection.outlier_detector import OutlierDetector
from invoker_service.policies.ejection.outlier_ejection import OutlierEjection, is_handshake_denied
from invoker_service.policies.route import Route
from invoker_service.stage import Stage
from mesh_core.model.call import Call
from mesh_core.model.outcome import Failure, Fault, Outcome, Reason, Success

# Keeps the cost proportional to load while latency is still unknown.
_MIN_LATENCY_SECONDS = 1e-6
# How often a route whose latest call failed wins on cost. Enough to eject it or to see it succeed.
_FAILING_ROUTE_PROBABILITY = 0.4


@dataclass(slots=True)
class LoadBalancer(Stage):
    upstream: str
    # Called on each attempt, so that a retry can use a newly added endpoint.
    get_routes: Callable[[], Sequence[Route]]
    stateful: bool
    ejects_outliers: bool
    clock: Clock
    random: Random
    # Shared by the upstream's tools.
    upstream_detector: OutlierDetector
    # Pays for repeating a call that an ejected replica failed. Returns False to forbid it.
    try_withdraw_retry: Callable[[], bool]
    _ejection: OutlierEjection | None = field(default=None, init=False)

    async def __call__(self, context: CallContext) -> Outcome:
        routes = self.get_routes()
        ejection = self._get_ejection(routes) if len(routes) > 1 or self._ejection else None
        if context.continuation:
            routes, ejection = self._list_eligible_routes(context), None
        if not (routes := [route for route in routes if route.find_open_breaker(context) is None]):
            return self._build_rejection(context)
        if ejection and not context.stats.tried_addresses:
            ejection.record_call()
            routes = _select_trial(context, routes, ejection) or routes
        can_repeat = context.repeatable
        while True:
            route = routes[0] if len(routes) == 1 else self._select_route(context, routes)
            context.stats.tried_addresses += (route.address,)
            started_at, outcome = route.record_start(), None
            try:
                outcome = await route.stage(context)
            finally:
                route.record_end(context, started_at, outcome)
                if ejection:
                    ejection.record_outcome(context, route, started_at, outcome)
            if isinstance(outcome, Success):
                return outcome
            if can_repeat and outcome.fault is Fault.ANSWERED:
                can_repeat, routes = False, self._list_repeat_routes(context, route)
            else:
                routes = self._list_failover_routes(context, route, outcome)
            if not routes:
                return outcome

    def can_run_inline(self, call: Call) -> bool:
        routes = self.get_routes()
        return len(routes) == 1 and routes[0].stage.can_run_inline(call)

    def run_inline(self, context: CallContext) -> Outcome:
        [route] = self.get_routes()
        started_at, outcome = route.record_start(), None
        try:
            return (outcome := route.stage.run_inline(context))
        finally:
            route.record_end(context, started_at, outcome)

    def has_untried_endpoint(self, context: CallContext) -> bool:
        addresses = {route.address for route in self._list_available_routes(context)}
        return not (self.stateful or addresses.issubset(context.stats.tried_addresses))

    def _list_available_routes(self, context: CallContext) -> list[Route]:
        routes = self._list_eligible_routes(context)
        return [route for route in routes if route.find_open_breaker(context) is None]

    def _list_eligible_routes(self, context: CallContext) -> Sequence[Route]:
        """Only the endpoint that received a request can continue it."""
        routes, continuation = self.get_routes(), context.continuation
        return [r for r in routes if r.address == continuation.address] if continuation else routes

    def _get_ejection(self, routes: Sequence[Route]) -> OutlierEjection | None:
        """A stateful upstream has none: its replicas serve different callers, and hold state."""
        if self.stateful or not self.ejects_outliers:
            return None
        if self._ejection is None:
            self._ejection = OutlierEjection(self.upstream_detector, self.clock)
        self._ejection.set_routes(routes)
        return self._ejection

    def _list_failover_routes(
        self, context: CallContext, route: Route, failure: Failure
    ) -> list[Route]:
        """Returns the routes that may take a call that `route` rejected without sending it."""
        if failure.reason is Reason.CIRCUIT_OPEN:
            # A breaker opened while the call was queued.
            routes = self._list_available_routes(context)
            return [] if route in routes else routes
        if failure.reason is Reason.RATE_LIMITED and failure.fault is Fault.REFUSED:
            # The replica may have asked for a pause while the call was queued.
            can_move = route.get_pause_seconds() and not self.stateful
            routes = self._list_available_routes(context) if can_move else []
            routes = [r for r in routes if not r.get_pause_seconds()]
        elif is_handshake_denied(failure):
            # Skips replicas whose probes fail, or an expired credential would be sent to every one.
            routes = self._list_available_routes(context)
            routes = [r for r in routes if not (r.probe and r.probe.failure)]
        else:
            return []
        return [r for r in routes if r.address not in context.stats.tried_addresses]

    def _list_repeat_routes(self, context: CallContext, route: Route) -> list[Route]:
        """An error response is final unless `route` is ejected, which makes it the likely cause."""
        if not self._ejection or route not in (ejected := self._ejection.list_ejected_routes()):
            return []
        context.stats.ejected = tuple(each.label for each in ejected)
        routes = self._list_available_routes(context)
        routes = [r for r in routes if r not in ejected and not r.refuses_connections]
        return routes if routes and self.try_withdraw_retry() else []

    def _select_route(self, context: CallContext, routes: Sequence[Route]) -> Route:
        if self.stateful:
            # Rendezvous hashing: a caller is reassigned only if its endpoint is unavailable.
            caller = context.call.principal.id
            routes = [route for route in routes if not route.refuses_connections] or routes
            return max(routes, key=lambda r: hashlib.sha256((caller + r.address).encode()).digest())
        ejection = self._ejection
        ejected = ejection.list_ejected_routes() if ejection else ()
        first, second = self._sample_pair(routes)
        # The other routes are ranked only if one of these two has a penalty.
        if any(_get_penalties(context, first, ejected) + _get_penalties(context, second, ejected)):
            penalties = [_get_penalties(context, route, ejected) for route in routes]
            lowest = min(penalties)
            routes = [r for r, each in zip(routes, penalties, strict=True) if each == lowest]
            if len(routes) == 1:
                return routes[0]
            first, second = self._sample_pair(routes)
        if first.is_saturated and second.is_saturated:
            # Each endpoint has its own queue, so a third one may be idle.
            first = min(routes, key=_compute_cost)
        if _compute_cost(second) < _compute_cost(first):
            first, second = second, first
        if ejection and ejection.is_cost_misleading(first, second):
            return first if self.random.random() < _FAILING_ROUTE_PROBABILITY else second
        return first

    def _sample_pair(self, routes: Sequence[Route]) -> tuple[Route, Route]:
        count = len(routes)
        offset, index = divmod(int(self.random.random() * count * (count - 1)), count)
        return routes[index], routes[index - offset - 1]

    def _build_rejection(self, context: CallContext) -> Failure:
        if breakers := [b for r in self.get_routes() if (b := r.find_open_breaker(context))]:
            breaker = min(breakers, key=Breaker.get_retry_after)
            return breaker.build_rejection(self.upstream, context.call.principal)
        message = f"Upstream {self.upstream!r} is offline: it has no endpoint."
        next_steps = ("If the upstream is a shared computer, restart sharing.",)
        return Failure(Reason.UNAVAILABLE, message, Fault.UNREACHABLE, next_steps)


def _select_trial(
    context: CallContext, routes: Sequence[Route], ejection: OutlierEjection
) -> list[Route]:
    """Reports the ejected routes, and returns the one whose trial this call is, if any."""
    if ejected := ejection.list_ejected_routes():
        context.stats.ejected = tuple(route.label for route in ejected)
    for route in ejected:
        is_usable = route in routes and not (route.refuses_connections or route.get_pause_seconds())
        if is_usable and ejection.try_start_trial(context, route):
            return [route]
    return []


def _get_penalties(
    context: CallContext, route: Route, ejected: Sequence[Route]
) -> tuple[float, ...]:
    """Returns the reasons to avoid `route`, most important first. All are 0 if there is none."""
    return (
        route.refuses_connections,
        route.get_pause_seconds(),
        route.address in context.stats.tried_addresses,
        route in ejected,
        any(breaker.has_recent_failure for breaker in route.breakers),
    )


def _compute_cost(route: Route) -> float:
    return max(route.latency.estimate, _MIN_LATENCY_SECONDS) * (route.load.calls + 1)
