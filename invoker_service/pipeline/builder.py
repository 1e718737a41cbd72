"""Builds a tool's policy chain. The order, outermost first:

    authorize, validate   First, so that a forbidden or invalid call consumes no resources.
    quota                 Charged once per call, regardless of the number of attempts.
    stale fallback        Outside the deadline, so that an expired cache entry replaces a timeout.
    deadline              Outside every policy that waits, so it covers all queues and attempts.
    shared state id       Before anything is sent, since the caller's state may have been lost.
    idempotency           Outside the cache: a duplicate gets the first outcome, cached or not.
    input rounds          Inside idempotency, since a call that waits for input has started. Outside
                          the cache and all permits, which the wait must not hold.
    cache                 Outside retries: a hit needs no upstream.
    retry                 Outside the load balancer, so another attempt can use another endpoint.
    recovery wait         Inside retries, so that waiting consumes none and repeats nothing.
    hedge                 Inside the recovery wait, so that a call waits only once.
    load balancer         Skips open breakers, so that no call queues only to be rejected.
    concurrency           Before the rate limit, or calls that queue here would be sent in a burst.
    rate limit            The last wait, so that requests are sent at the configured interval.
    circuit breakers      Checked again, since the wait may have been long.
    attempt               The backend.

`executor` runs the first step, and `route_builder` builds those below the load balancer.
A chain is built on a tool's first call and cached until it changes.
"""

import math

from invoker_service.catalog.tool import Tool
from invoker_service.pipeline.route_builder import RouteBuilder
from invoker_service.pipeline.shared_resources import PipelineResources
from invoker_service.policies.cache import Cache, StaleFallback
from invoker_service.policies.deadline import DeadlinePolicy
from invoker_service.policies.hedge import Hedge
from invoker_service.policies.idempotency import Idempotency
from invoker_service.policies.input_rounds import InputRounds
from invoker_service.policies.load_balancer import LoadBalancer
from invoker_service.policies.outage_retry import OutageRetry
from invoker_service.policies.quota import Quota
from invoker_service.policies.recovery_wait import RecoveryWait
from invoker_service.policies.retry import Retry
from invoker_service.policies.shared_state_id import SharedStateId
from invoker_service.stage import Stage
from mesh_core.encoding.jsonio import JsonObject, encode_sorted
from mesh_core.model import policy as defaults
from mesh_core.model.policy import CachePolicy, apply_default
from mesh_core.settings import Setting


class PolicyChain:
    """One tool's policies, built innermost first, down to the load balancer."""

    def __init__(self, tool: Tool, shared: PipelineResources) -> None:
        self._tool, self._shared, self._upstream = tool, shared, tool.spec.upstream
        self._routes = RouteBuilder(tool, shared)

    def build(self) -> Stage:
        """Returns the outermost stage. Raises `ConfigError` for an invalid config."""
        tool, shared, policy = self._tool, self._shared, self._tool.policy
        upstream, name, clock = tool.upstream, self._upstream, shared.clock
        self._routes.get_routes()
        stage = self._build_retry_policy()
        if policy.cache is not False and tool.spec.config.get("cacheable") is not False:
            stage = self._build_cache_policy(stage)
        if upstream.spec.is_mcp:
            input_timeout = policy.input_timeout or defaults.DEFAULT_INPUT_TIMEOUT
            stage = InputRounds(stage, name, input_timeout, clock)
        store = shared.stores.idempotency
        stage = Idempotency(stage, tool.spec.name, store, shared.single_flight, shared.wall_clock)
        if tool.is_tool_call and upstream.spec.is_mcp:
            tracker, cache = upstream.caller_state, shared.stores.cache
            stage = SharedStateId(stage, name, tracker, upstream.requires_affinity, cache)
        timeout = policy.timeout or (math.inf if tool.local else defaults.DEFAULT_TIMEOUT)
        stage = DeadlinePolicy(stage, name, timeout, policy.timeout is None, clock)
        if isinstance(policy.cache, CachePolicy) and policy.cache.stale_if_error:
            stage = StaleFallback(stage)
        return Quota(stage, shared.get_quota_queue, timeout, clock)

    def _build_retry_policy(self) -> Stage:
        tool, shared, policy = self._tool, self._shared, self._tool.policy
        routes = self._routes
        get_routes = routes.get_verified_routes if tool.is_published else routes.get_routes
        name, upstream, clock = self._upstream, tool.upstream, shared.clock
        balancer = LoadBalancer(
            name,
            get_routes,
            tool.stateful,
            # A resource may exist on only one replica, so errors on the others are normal.
            ejects_outliers=tool.is_tool_call and policy.outlier_ejection is not False,
            clock=clock,
            random=shared.random,
            upstream_detector=upstream.outlier_detector,
            try_withdraw_retry=lambda: policy.retries != 0 and upstream.budget.try_withdraw(),
        )
        stage: Stage = balancer
        if policy.hedge and tool.repeatable and not (tool.stateful or tool.blocking):
            delay = None if policy.hedge is True else policy.hedge
            stage = Hedge(stage, delay, upstream.budget, clock)
        timeout = apply_default(policy.recovery_timeout, defaults.DEFAULT_RECOVERY_TIMEOUT)
        timeout = 0 if tool.local else timeout
        # A Python tool has no default timeout, which would end a batch's wait.
        batch_timeout = defaults.DEFAULT_TIMEOUT if tool.local and not policy.timeout else math.inf
        was_reached = self._was_local_tool_reached if tool.local else upstream.was_reached
        stage = RecoveryWait(
            stage,
            name,
            timeout,
            batch_timeout,
            upstream.recovery_queue,
            get_routes,
            get_offline_since=lambda: upstream.offline_since,
            was_reached=was_reached,
            clock=clock,
        )
        return Retry(
            stage,
            retries=policy.retries,
            repeatable=tool.repeatable,
            tries_every_endpoint=not tool.is_tool_call,
            has_read_only_hint=tool.has_hint("readOnlyHint") and policy.repeatable is None,
            budget=tool.upstream.budget,
            recovery_timeout=timeout,
            get_routes=get_routes,
            was_reached=was_reached,
            deposit_per_call=apply_default(policy.retry_budget, defaults.DEFAULT_RETRY_BUDGET),
            outage_retry=OutageRetry(
                upstream.budget, get_routes, batch_timeout, clock, shared.random
            ),
            has_untried_endpoint=balancer.has_untried_endpoint,
            clock=shared.clock,
            random=shared.random,
        )

    def _was_local_tool_reached(self) -> bool:
        """A Python tool has no probe to record its responses."""
        has_succeeded = any(route.succeeded_at > -math.inf for route in self._routes.get_routes())
        return has_succeeded or self._tool.upstream.was_reached()

    def _build_cache_policy(self, inner: Stage) -> Stage:
        tool, shared = self._tool, self._shared
        policy, get_ttl = tool.policy.cache, None
        if not isinstance(policy, CachePolicy):
            get_ttl = tool.local.cache_ttl if tool.local else None
            default = CachePolicy().ttl if policy else apply_default(shared.default_ttl, math.inf)
            policy = CachePolicy(float(apply_default(tool.spec.config.get("cache_ttl"), default)))
        merges_calls = Setting.CACHE_SINGLEFLIGHT.read_boolean(default=True)
        return Cache(
            inner,
            tool.spec.name,
            is_always_enabled=bool(tool.policy.cache),
            policy=policy,
            build_identity=self._build_cache_identity,
            store=shared.stores.cache,
            single_flight=shared.single_flight if merges_calls else None,
            wall_clock=shared.wall_clock,
            get_ttl=get_ttl,
        )

    def _build_cache_identity(self, arguments: JsonObject) -> bytes:
        tool = self._tool
        if tool.local is None:
            # Results may differ by credentials but not by replica, so only the first URL is used.
            spec = tool.upstream.spec
            source = [spec.urls[:1], spec.command, spec.cwd, spec.env, spec.headers, spec.auth_env]
            return tool.digest + encode_sorted([source, arguments])
        key = tool.local.cache_key(arguments) if tool.local.cache_key else arguments
        return tool.digest + encode_sorted([tool.local.version(), key])
