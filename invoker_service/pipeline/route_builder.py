"""Builds the policies between the load balancer and each endpoint. `builder` lists the order."""

from collections.abc import Callable, Sequence

from invoker_service.catalog.manifest_reader import DefinitionCheck, can_run_tool
from invoker_service.catalog.tool import Tool
from invoker_service.catalog.upstream import Endpoint
from invoker_service.pipeline.shared_resources import PipelineResources
from invoker_service.policies.adaptive.controller import LoadSampler
from invoker_service.policies.attempt import Attempt, AttemptTimeout
from invoker_service.policies.breaker import Breaker
from invoker_service.policies.circuit_breaker import CircuitBreakerPolicy
from invoker_service.policies.concurrency import ConcurrencyLimit
from invoker_service.policies.fair_semaphore import FairSemaphore
from invoker_service.policies.latency import PeakEwma, Quantiles
from invoker_service.policies.route import Route
from invoker_service.stage import Stage
from mesh_core.model import policy as defaults
from mesh_core.model.outcome import ENDPOINT_FAULTS, Fault
from mesh_core.model.policy import BreakerPolicy, apply_default

_ALL_FAULTS = ENDPOINT_FAULTS | {Fault.TOOL_FAILED, Fault.STILL_RUNNING}


class RouteBuilder:
    """Keeps one tool's routes in step with its upstream's endpoints."""

    def __init__(self, tool: Tool, shared: PipelineResources) -> None:
        self._tool, self._shared, self._upstream = tool, shared, tool.spec.upstream
        self._latency = Quantiles()
        self._endpoints: tuple[Endpoint, ...] = ()
        self._routes: dict[Endpoint, Route] = {}
        self._route_list: Sequence[Route] = ()

    def get_routes(self) -> Sequence[Route]:
        endpoints = self._tool.upstream.endpoints
        if endpoints is not self._endpoints:
            self._routes = {e: self._routes.get(e) or self._build_route(e) for e in endpoints}
            self._endpoints, self._route_list = endpoints, list(self._routes.values())
        return self._route_list

    def get_verified_routes(self) -> Sequence[Route]:
        """Falls back to all routes if no replica matches, since definitions may be outdated."""
        routes, spec = self.get_routes(), self._tool.spec
        matches = [r for endpoint, r in self._routes.items() if can_run_tool(endpoint, spec)]
        return matches or routes

    def _build_route(self, endpoint: Endpoint) -> Route:
        tool, policy, name = self._tool, self._tool.policy, self._upstream
        observer, clock = self._shared.observer, self._shared.clock
        backend = endpoint.backend.bind(tool.spec)
        if tool.is_published:
            backend = DefinitionCheck(backend, endpoint, tool.spec, tool.upstream)
        controller = None if policy.max_concurrency else endpoint.concurrency
        if controller:
            backend = LoadSampler(backend, tool.spec.upstream_name, controller)
            max_wait = apply_default(policy.max_wait, defaults.DEFAULT_MAX_WAIT)
            # Calls must reach so slow a rate limit at once, to be rejected at once for `max_wait`.
            limit = policy.rate_limit
            if limit and limit.per_second * max_wait < defaults.DEFAULT_MAX_CONCURRENCY:
                controller.skip_slow_start()
        if policy.attempt_timeout:
            backend = AttemptTimeout(backend, name, policy.attempt_timeout, tool.blocking)
        stage: Stage = Attempt(backend, tool.spec, endpoint.label, self._latency, observer, clock)
        stage, breakers = self._add_breakers(stage, endpoint)
        get_pause_seconds: Callable[[], float] = float
        if policy.rate_limit or not tool.local:
            stage = rate_limit = self._shared.rate_limits.build(stage, tool, endpoint)
            get_pause_seconds = rate_limit.get_pause_seconds
        semaphore, is_configured = self._get_semaphore(endpoint), bool(policy.max_concurrency)
        stage = ConcurrencyLimit(
            stage,
            name,
            tool.spec.upstream_name,
            semaphore,
            controller,
            self._latency,
            clock,
            is_configured,
        )
        route = Route(
            tool.spec.upstream_name,
            endpoint.address,
            endpoint.label,
            stage,
            breakers,
            endpoint.load,
            semaphore,
            PeakEwma(clock),
            probe=None if tool.local else endpoint.probe,
            sends_probes=policy.health_probes is not False,
            get_pause_seconds=get_pause_seconds,
        )
        endpoint.routes.add(route)
        return route

    def _add_breakers(self, stage: Stage, endpoint: Endpoint) -> tuple[Stage, list[Breaker]]:
        tool, name, breaker = self._tool, self._upstream, self._get_tool_breaker(endpoint)
        isolates = tool.policy.caller_isolation is not False
        # A tool with its own breaker policy does not use the endpoint's breaker.
        if tool.own_policy.breaker or tool.local:
            return CircuitBreakerPolicy(stage, name, breaker, _ALL_FAULTS, isolates), [breaker]
        # A resource, prompt or completion that fails must not block the endpoint's tools.
        faults = ENDPOINT_FAULTS if tool.is_tool_call else frozenset({Fault.UNREACHABLE})
        stage = CircuitBreakerPolicy(stage, name, breaker, _ALL_FAULTS - faults, isolates)
        stage = CircuitBreakerPolicy(stage, name, endpoint.breaker, faults, isolates)
        return stage, [breaker, endpoint.breaker]

    def _get_tool_breaker(self, endpoint: Endpoint) -> Breaker:
        tool = self._tool
        name = (not tool.own_policy.breaker and tool.breaker_group) or tool.spec.upstream_name
        policy = tool.policy.breaker or BreakerPolicy()
        breaker = endpoint.tool_breakers.setdefault(name, Breaker(policy, self._shared.clock))
        breaker.policy = policy
        return breaker

    def _get_semaphore(self, endpoint: Endpoint) -> FairSemaphore:
        if (size := self._tool.own_policy.max_concurrency) is None:
            return endpoint.semaphore
        name = self._tool.spec.upstream_name
        semaphore = endpoint.tool_semaphores.setdefault(name, FairSemaphore(size))
        semaphore.size = size
        return semaphore
