"""Converts the pipeline's events to metrics, spans and audit lines."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from datetime import UTC, datetime
from functools import partial
from typing import get_args

import msgspec

from invoker_service.context import CallContext
from invoker_service.health.causes import classify_call
from invoker_service.observer import NO_SCOPE, Observer
from mesh_core.encoding import jsonio
from mesh_core.encoding.jsonio import JsonObject
from mesh_core.errors import TooLargeError
from mesh_core.model.call import Call
from mesh_core.model.outcome import Failure, Outcome
from mesh_core.model.principal import LOCAL
from mesh_core.model.result_values import summarize_value
from mesh_core.model.status import LATENCY_BOUNDS, BreakerState, Health, UpstreamStatus
from mesh_core.model.task import TaskState
from mesh_core.model.tool import ToolSpec
from mesh_core.secrets.redaction import strip_url_credentials
from mesh_core.telemetry import logs, metrics, tracing
from mesh_core.telemetry.metrics import OTHER, BoundedLabel, Counter, Gauge, GaugeSample, Histogram
lazy from invoker_service.service import InvokerService

MAX_UPSTREAM_LABELS = 200
MAX_TOOL_LABELS = 500
# Truncates caller-supplied strings in audit lines.
_MAX_LOGGED_LENGTH = 256
_UNKNOWN = "unknown"
_TASK_EVENT_NAMES = ("created", "refused", "recovered", "succeeded", "failed", "cancelled")

_upstream_label = BoundedLabel(MAX_UPSTREAM_LABELS)
_tool_label = BoundedLabel(MAX_TOOL_LABELS)

_BY_UPSTREAM = ("upstream",)
_CALLS = Counter("calls", "Completed calls.", ("upstream", "tool", "outcome"))
_ATTEMPTS = Counter("attempts", "Attempts, retries and hedges included.", ("upstream", "result"))
_FAILURES = Counter("upstream_failures", "Failed calls, except callers' own errors.", _BY_UPSTREAM)
_CACHE = Counter("cache_results", "Calls to which a cache applied.", ("upstream", "result"))
_TASK_EVENTS = Counter("task_events", "Tasks created, refused, recovered or ended.", ("event",))
_create_histogram = partial(Histogram, labels=_BY_UPSTREAM, bounds=LATENCY_BOUNDS)
_DURATION = _create_histogram("call_duration_seconds", "Call duration, including waits.")
_LIMITER_WAIT = _create_histogram("limiter_wait_seconds", "Rate limit wait time.")
_RECOVERY_WAIT = _create_histogram("recovery_wait_seconds", "Time that calls waited for recovery.")

_TASKS = Gauge("tasks", "Unfinished tasks that this invoker runs.", ("state",))
_TOOLS = Gauge("tools", "Available tools.")
_CONFIG_ERRORS = Gauge("config_problems", "Failed discoveries and excluded tools.")
_UPSTREAMS = Gauge("upstreams", "Upstreams by health.", ("health",))
_ENDPOINTS = Gauge("endpoints", "Endpoints by the state of their breaker.", ("upstream", "breaker"))
_OPEN_TOOLS = Gauge("open_tool_breakers", "Open per-tool circuit breakers.", _BY_UPSTREAM)
_IN_FLIGHT = Gauge("in_flight", "Calls that hold a concurrency permit.", _BY_UPSTREAM)
_QUEUED = Gauge("queued", "Calls queued for a concurrency permit.", _BY_UPSTREAM)
_BUDGET = Gauge("retry_budget", "Retries available in the budget.", _BY_UPSTREAM)
_HEALTH = Gauge("upstream_health", "1 for the current health.", ("upstream", "health", "cause"))
_WAITING = Gauge("waiting_for_recovery", "Calls that are waiting for recovery.", _BY_UPSTREAM)
_EJECTED = Gauge("ejected_tools", "Tools that are ejected, summed over endpoints.", _BY_UPSTREAM)
# `endpoint` is an index, since metrics need no API key and a URL's path may contain a secret.
_BY_ENDPOINT = ("upstream", "endpoint")
_LIMIT = Gauge("concurrency_limit", "The concurrency limit.", (*_BY_ENDPOINT, "mode"))
_LEARNED_RATE = Gauge("learned_rate", "The lowest learned rate limit, in calls/s.", _BY_ENDPOINT)
_PAUSE = Gauge("pause_seconds", "The longest remaining rate limit pause.", _BY_ENDPOINT)


class _CallEntry(msgspec.Struct, omit_defaults=True, gc=False):
    time: datetime
    audit: str
    principal: str
    tool: str
    upstream: str
    outcome: str
    seconds: float
    attempts: int
    cache: str = "off"
    call_id: str = ""
    trace_id: str = ""
    arguments: msgspec.Raw | str | None = None


class Telemetry(Observer):
    """Records codes and names only: a failure's message can quote the call's arguments."""

    def register_gauges(self, service: InvokerService) -> None:
        """Registers the gauges, which are read from the service's status at each scrape."""
        metrics.register_source("invoker", partial(_collect_samples, service))

    def open_call_scope(self, call: Call) -> AbstractContextManager[object]:
        if not tracing.is_enabled():
            return NO_SCOPE
        caller = call.principal.name
        return tracing.start_span("invoke", call.trace, "server", tool=call.tool, principal=caller)

    def on_call_end(
        self, context: CallContext, tool: ToolSpec | None, outcome: Outcome | None, seconds: float
    ) -> None:
        stats, label = context.stats, metrics.get_outcome_label(outcome)
        if tool is None:
            upstream = name = _UNKNOWN
        else:
            upstream = _upstream_label[tool.upstream]
            # Metrics need no API key, so the names of a tunnel agent's private tools are omitted.
            name = OTHER if tool.private_prefix else _tool_label[tool.name]
        _CALLS.values[upstream, name, label] += 1
        _DURATION.observe(seconds, upstream)
        if label != "ok" and tool and classify_call(outcome, stats, seconds):
            _FAILURES.add(upstream)
        if stats.recovery_seconds:
            _RECOVERY_WAIT.observe(stats.recovery_seconds, upstream)
        if stats.cache != "off":
            _CACHE.values[upstream, stats.cache] += 1
        if tracing.is_enabled():
            error = label if isinstance(outcome, Failure) else ""
            tracing.annotate_span(error, outcome=label, attempts=stats.attempts, cache=stats.cache)
        if logs.audit_mode != "off":
            logs.write_audit_entry(_build_audit_entry(context, tool, label, seconds))

    def open_attempt_scope(self, tool: ToolSpec, endpoint: str) -> AbstractContextManager[object]:
        if not tracing.is_enabled():
            return NO_SCOPE
        url = strip_url_credentials(endpoint)
        return tracing.start_span("attempt", kind="client", upstream=tool.upstream, endpoint=url)

    def on_attempt_end(self, tool: ToolSpec, outcome: Outcome | None) -> None:
        if isinstance(outcome, Failure):
            result = outcome.fault.value
            tracing.annotate_span(result)
        else:
            result = metrics.get_outcome_label(outcome)
        _ATTEMPTS.values[_upstream_label[tool.upstream], result] += 1

    def on_limiter_wait(self, tool: ToolSpec, seconds: float) -> None:
        _LIMITER_WAIT.observe(seconds, _upstream_label[tool.upstream])

    def on_task_event(self, event: str) -> None:
        _TASK_EVENTS.add(event)


def _build_audit_entry(
    context: CallContext, tool: ToolSpec | None, label: str, seconds: float
) -> _CallEntry:
    call = context.call
    return _CallEntry(
        datetime.now(UTC),
        "call",
        call.principal.name,
        tool.name if tool else call.tool[:_MAX_LOGGED_LENGTH],
        tool.upstream if tool else "",
        label,
        int(seconds * 1e6) / 1e6,
        context.stats.attempts,
        context.stats.cache,
        call.id[:_MAX_LOGGED_LENGTH],
        tracing.get_trace_id(call.trace),
        _encode_arguments(context.arguments) if logs.audit_mode == "arguments" else None,
    )


def _encode_arguments(arguments: JsonObject) -> msgspec.Raw | str:
    """Falls back to a summary, since an in-process tool may receive any Python object."""
    try:
        return msgspec.Raw(jsonio.encode_value(arguments)[0])
    except TypeError, ValueError, TooLargeError:
        return summarize_value(arguments)


def _collect_samples(service: InvokerService) -> Iterator[GaugeSample]:
    status = service.get_status_snapshot(LOCAL)
    yield _TOOLS, (), status.total_tools
    yield _CONFIG_ERRORS, (), len(status.problems)
    if service.tasks:
        task_counts = service.tasks.runner.count_states()
        for state in (TaskState.WORKING, TaskState.INPUT_REQUIRED):
            yield _TASKS, (state.value,), task_counts[state]
        # `rate()` misses the increments before a series' first sample, so each starts at 0.
        for event in _TASK_EVENT_NAMES:
            _TASK_EVENTS.values.setdefault((event,), 0)
    for health in get_args(Health):
        yield _UPSTREAMS, (health,), 0
    for upstream in status.upstreams:
        yield _UPSTREAMS, (upstream.health,), 1
        yield _CONFIG_ERRORS, (), len(upstream.problems)
        # Thousands of idle upstreams must not exhaust the label values that active ones need.
        if upstream.health != "idle":
            yield from _collect_upstream_samples(upstream)


def _collect_upstream_samples(upstream: UpstreamStatus) -> Iterator[GaugeSample]:
    label = _upstream_label[upstream.name]
    # `rate()` misses the increments before a series' first sample, so it starts at 0.
    _FAILURES.values.setdefault((label,), 0)
    yield _HEALTH, (label, upstream.health, upstream.cause), 1
    yield _WAITING, (label,), upstream.waiting_calls
    for state in get_args(BreakerState):
        yield _ENDPOINTS, (label, state), sum(e.breaker == state for e in upstream.endpoints)
    for endpoint in upstream.endpoints:
        yield _OPEN_TOOLS, (label,), len(endpoint.open_tools)
        yield _EJECTED, (label,), len(endpoint.ejected_tools)
        yield _IN_FLIGHT, (label,), endpoint.in_flight
        yield _QUEUED, (label,), endpoint.queued
    # Budgets and limits cannot be summed under the overflow label.
    if label == upstream.name:
        yield _BUDGET, (label,), upstream.retry_budget
        yield from _collect_limit_samples(upstream)


def _collect_limit_samples(upstream: UpstreamStatus) -> Iterator[GaugeSample]:
    for index, endpoint in enumerate(upstream.endpoints):
        labels, limits = (upstream.name, str(index)), endpoint.learned_rate_limits
        yield _LIMIT, (*labels, endpoint.concurrency_mode), endpoint.concurrency_limit
        if rates := [limit.rate for limit in limits if limit.rate]:
            yield _LEARNED_RATE, labels, min(rates)
        if limits:
            yield _PAUSE, labels, max(limit.pause_seconds for limit in limits)
