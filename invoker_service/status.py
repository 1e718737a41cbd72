"""Builds the invoker's status, filtered by a principal's permissions."""

import os
import socket
from collections import Counter
from collections.abc import Iterable

from invoker_service.catalog.configured_names import describe_config_error
from invoker_service.catalog.snapshot import ConfigSnapshot
from invoker_service.catalog.upstream import Endpoint, Upstream
from invoker_service.health.monitor import HealthMonitor
from invoker_service.pipeline.rate_limit_builder import RateLimitBuilder
from mesh_core import __version__
from mesh_core.model.principal import Principal, Role
from mesh_core.model.status import (
    EndpointStatus,
    FailedCall,
    LearnedRateLimit,
    Status,
    UpstreamStatus,
)
from mesh_core.telemetry import alerts


def build_status(
    snapshot: ConfigSnapshot,
    failures: Iterable[tuple[str, FailedCall]],
    monitor: HealthMonitor,
    rate_limits: RateLimitBuilder,
    principal: Principal,
) -> Status:
    """`failures` pairs each with its caller's id, since a message may contain caller data."""
    index = snapshot.tool_index
    is_admin = principal.role is Role.ADMIN
    tools = index.list_allowed_tools(principal)
    tool_counts = Counter(tool.upstream for tool in tools)
    upstreams = [
        _build_upstream_status(upstream, monitor, rate_limits, tool_counts[upstream], is_admin)
        for upstream in snapshot.list_upstreams()
        # Each Python tool has its own upstream, which is listed only after its first call.
        if (is_admin or tool_counts[upstream])
        and (upstream.call_count or upstream.spec.kind != "python")
    ]
    return Status(
        version=__version__,
        invoker=f"{socket.gethostname()}:{os.getpid()}",
        revision=snapshot.revision,
        total_tools=len(tools),
        categories=dict(sorted(Counter(tool.spec.category for tool in tools).items())),
        gated_tools_count=sum(principal.can_use(tool.spec) for tool in index.gated_tools.values()),
        upstreams=sorted(upstreams, key=lambda upstream: upstream.name),
        problems=[*alerts.get_messages(), *index.errors] if is_admin else [],
        recent_failures=[f for caller, f in failures if is_admin or caller == principal.id],
    )


def _build_upstream_status(
    upstream: Upstream,
    monitor: HealthMonitor,
    rate_limits: RateLimitBuilder,
    tool_count: int,
    is_admin: bool,
) -> UpstreamStatus:
    endpoints = [_build_endpoint_status(each, rate_limits) for each in upstream.endpoints]
    errors = [upstream.discovery_error] if upstream.discovery_error else []
    errors += upstream.manifest.problems if upstream.manifest else []
    if config_error := describe_config_error(upstream.spec, upstream.manifest):
        errors.append(config_error)
    health, cause, detail = monitor.assess_health(upstream, config_error)
    return UpstreamStatus(
        name=upstream.spec.name,
        transport=upstream.spec.kind,
        health=health,
        tools=tool_count,
        endpoints=endpoints if is_admin else [],
        problems=errors if is_admin else [],
        retry_budget=upstream.budget.available,
        calls=upstream.call_count if is_admin else 0,
        failures=upstream.failure_count if is_admin else 0,
        latency_counts=list(upstream.latency_counts) if is_admin else [],
        cause=cause.value if cause else "",
        cause_detail=detail if is_admin else "",
        waiting_calls=upstream.recovery_queue.waiting_count if is_admin else 0,
    )


def _build_endpoint_status(endpoint: Endpoint, rate_limits: RateLimitBuilder) -> EndpointStatus:
    semaphores = (endpoint.semaphore, *endpoint.tool_semaphores.values())
    queued_count = sum(semaphore.queued_count for semaphore in semaphores)
    open_breakers = {n: b for n, b in endpoint.tool_breakers.items() if b.state != "closed"}
    errors = [breaker.last_error for breaker in (endpoint.breaker, *open_breakers.values())]
    learned_limits = rate_limits.list_learned_limits(endpoint)
    return EndpointStatus(
        address=endpoint.label,
        breaker=endpoint.breaker.state,
        in_flight=endpoint.load.calls - queued_count,
        queued=queued_count,
        latency=max((route.latency.estimate for route in endpoint.routes), default=0.0),
        open_tools=sorted(open_breakers),
        last_error=next(filter(None, errors), ""),
        stderr=endpoint.opened_backend.stderr if endpoint.opened_backend else "",
        concurrency_limit=endpoint.semaphore.size,
        concurrency_mode=_get_concurrency_mode(endpoint),
        ejected_tools=sorted({route.tool for route in endpoint.routes if route.is_ejected}),
        learned_rate_limits=[LearnedRateLimit(*each) for each in learned_limits],
    )


def _get_concurrency_mode(endpoint: Endpoint) -> str:
    if endpoint.concurrency is None:
        return "fixed"
    return "learned" if endpoint.concurrency.has_overloaded else "adaptive"
