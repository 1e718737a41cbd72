"""Builds the rate limit stage of each route, from limits that outlive the policy chains."""

from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

from cachetools import LRUCache

from invoker_service.catalog.snapshot import ConfigSnapshot
from invoker_service.catalog.tool import Tool
from invoker_service.catalog.upstream import Endpoint
from invoker_service.context import Clock
from invoker_service.observer import Observer
from invoker_service.policies.pacing.learned_rate_limit import LearnedRateLimitPolicy
from invoker_service.policies.pacing.route_limiter import EndpointTraffic, RouteLimiter
from invoker_service.policies.pacing.route_pauses import RoutePauses
from invoker_service.policies.pacing.throttle_scope import PauseGroup
from invoker_service.policies.rate_limit import RateLimitPolicy, RateLimitQueue
from invoker_service.stage import Stage
from invoker_service.state import CacheStore, PolicyStores
from mesh_core.limits import MAX_TOOLS
from mesh_core.model.policy import (
    DEFAULT_MAX_WAIT,
    DEFAULT_RECOVERY_TIMEOUT,
    RateLimit,
    apply_default,
)


class LearnedLimit(NamedTuple):
    # The upstream's name for the tool.
    tool: str
    # In calls per second. 0 if calls are not paced.
    rate: float
    pause_seconds: float


@dataclass
class _EndpointState:
    traffic: EndpointTraffic = field(default_factory=EndpointTraffic)
    limiters: LRUCache[str, RouteLimiter] = field(default_factory=lambda: LRUCache(MAX_TOOLS))


@dataclass
class RateLimitBuilder:
    stores: PolicyStores[CacheStore]
    snapshot: ConfigSnapshot
    observer: Observer
    clock: Clock

    def __post_init__(self) -> None:
        self._queues = LRUCache[str, RateLimitQueue](MAX_TOOLS)
        self._endpoints = WeakKeyDictionary[Endpoint, _EndpointState]()
        self._pause_groups = WeakValueDictionary[str, PauseGroup]()

    def build(self, inner: Stage, tool: Tool, endpoint: Endpoint) -> RateLimitPolicy:
        upstream = tool.spec.upstream
        # A tunnel agent chooses its name, which may equal the URL that names another upstream.
        kind = "computer" if tool.upstream.spec.owner else "upstream"
        scopes = [f"{kind}:{upstream}"]
        queue = None
        if limit := tool.policy.rate_limit:
            if limit.group:
                scopes.append(f"group:{limit.group}")
            is_per_tool = tool.own_policy.rate_limit and not limit.group
            name = f"tool:{upstream}:{tool.spec.upstream_name}" if is_per_tool else scopes[-1]
            queue = self._get_queue(name, limit)
        store = self.stores.retry_after_store
        max_wait = apply_default(tool.policy.max_wait, DEFAULT_MAX_WAIT)
        on_wait = partial(self.observer.on_limiter_wait, tool.spec)
        clock = self.clock
        if tool.local or tool.policy.learn_rate_limits is False:
            if state := self._endpoints.get(endpoint):
                state.limiters.pop(tool.spec.upstream_name, None)
            return RateLimitPolicy(inner, upstream, queue, store, scopes, max_wait, on_wait, clock)
        limiter = self._get_limiter(tool.spec.upstream_name, endpoint, scopes[0])
        limiter.pauses.group_scopes = scopes[1:]
        timeout = apply_default(tool.policy.recovery_timeout, DEFAULT_RECOVERY_TIMEOUT)
        # `limiter` applies the pauses, so the stage itself has no scopes.
        return LearnedRateLimitPolicy(
            inner,
            upstream,
            queue,
            store,
            (),
            max_wait,
            on_wait,
            clock,
            limiter,
            timeout,
            uses_caller_deadline=tool.policy.max_wait is None and queue is None,
        )

    def list_learned_limits(self, endpoint: Endpoint) -> list[LearnedLimit]:
        """Returns the tools whose calls to `endpoint` are paced or paused."""
        state, now = self._endpoints.get(endpoint), self.clock()
        limits = [
            LearnedLimit(tool, limiter.throttle.get_rate(now), limiter.get_pause_seconds())
            for tool, limiter in (list(state.limiters.items()) if state else ())
        ]
        return sorted(limit for limit in limits if limit.rate or limit.pause_seconds)

    def update_group_limits(self) -> None:
        for queue in list(self._queues.values()):
            if group := queue.limit.group:
                queue.set_limit(self.snapshot.tool_index.group_limits.get(group, queue.limit))

    def _get_limiter(self, tool: str, endpoint: Endpoint, upstream_scope: str) -> RouteLimiter:
        state = self._endpoints.setdefault(endpoint, _EndpointState())
        if tool not in state.limiters:
            # Scopes are stored in Redis, and `label` has no credentials.
            endpoint_scope = f"{upstream_scope} endpoint:{endpoint.label}"
            scopes = endpoint_scope, f"{upstream_scope} tool:{tool}"
            groups = [self._pause_groups.setdefault(each, PauseGroup(each)) for each in scopes]
            store, route_scope = self.stores.retry_after_store, f"{endpoint_scope} tool:{tool}"
            pauses = RoutePauses(store, route_scope, groups, upstream_scope)
            state.limiters[tool] = RouteLimiter(pauses, state.traffic, self.clock)
        return state.limiters[tool]

    def _get_queue(self, name: str, limit: RateLimit) -> RateLimitQueue:
        if limit.group:
            limit = self.snapshot.tool_index.group_limits.get(limit.group, limit)
        create_limiter = partial(self.stores.create_limiter, name)
        queue = self._queues.setdefault(name, RateLimitQueue(limit, create_limiter))
        queue.set_limit(limit)
        return queue
