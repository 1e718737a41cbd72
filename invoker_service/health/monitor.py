"""Combines an upstream's call outcomes, probes, breakers and discovery into its health."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary, ref

from invoker_service.catalog.upstream import Endpoint, Upstream
from invoker_service.context import CallContext, Clock
from invoker_service.health.call_window import Assessment, CallWindow
from invoker_service.health.causes import Cause, classify_call, classify_failure
from mesh_core.model.outcome import Failure, Fault, Outcome, Success
from mesh_core.model.status import Health

_MAX_MESSAGE_LENGTH = 500
_SKIP_SECONDS = 0.01
_SEVERITIES = {"idle": 0, "up": 1, "degraded": 2, "down": 3}
# These calls sent no request of their own.
_IGNORED_CACHE_STATES = frozenset({"hit", "merged", "replayed"})


@dataclass(slots=True)
class _History:
    # The history is discarded when these change, as with a corrected URL or credential.
    # An endpoint references its upstream, so strong references would retain the weak key.
    endpoint_refs: list[ref[Endpoint]]
    window: CallWindow = field(default_factory=CallWindow)
    # The upstream's `discovery_error` at the latest successful call.
    tolerated_discovery_error: str | None = None

    def is_outdated(self, upstream: Upstream) -> bool:
        return self.endpoint_refs != [*map(ref, upstream.endpoints)]


class HealthMonitor:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._histories: WeakKeyDictionary[Upstream, _History] = WeakKeyDictionary()
        # Until then, a success of this upstream and caller adds nothing to a window of successes.
        self._skip_until, self._skip_caller = -math.inf, ""
        self._skip_upstream: Upstream | None = None

    def record_call(
        self, upstream: Upstream, context: CallContext, outcome: Outcome | None, now: float
    ) -> None:
        """`outcome` is None for a cancelled call."""
        stats, caller = context.stats, context.call.principal.id
        is_success = type(outcome) is Success and stats.cache != "stale"
        is_skipped = now < self._skip_until and upstream is self._skip_upstream
        if is_success and is_skipped and caller == self._skip_caller:
            return
        if stats.cache in _IGNORED_CACHE_STATES:
            return
        history = self._histories.get(upstream)
        if history is None or history.is_outdated(upstream):
            history = self._histories[upstream] = _History([*map(ref, upstream.endpoints)])
        if not is_success:
            self._skip_upstream = None
            _record_failure(history.window, upstream, context, outcome, now)
            return
        history.window.record_success(now, caller)
        history.tolerated_discovery_error = upstream.discovery_error
        if history.window.has_only_successes:
            self._skip_until, self._skip_caller = now + _SKIP_SECONDS, caller
            self._skip_upstream = upstream

    def assess_health(self, upstream: Upstream, config_error: str | None) -> Assessment:
        """Returns the most severe assessment. Among equals, the first has the best cause."""
        assessments = self._list_assessments(upstream, config_error)
        return max(assessments, key=lambda assessment: _SEVERITIES[assessment.health])

    def _list_assessments(
        self, upstream: Upstream, config_error: str | None
    ) -> Iterator[Assessment]:
        now, history = self._clock(), self._histories.get(upstream)
        if history and history.is_outdated(upstream):
            history = None
        is_serving = history is not None and history.window.is_serving_calls(now)
        if not upstream.endpoints:
            yield Assessment("down", Cause.OFFLINE, "No endpoint is connected.")
        yield from _assess_probes(upstream, is_serving)
        if history:
            yield history.window.assess_health(now, _get_recovery_time(upstream))
        yield from _assess_breakers(upstream, is_serving)
        if error := upstream.discovery_error:
            is_tolerated = history and history.tolerated_discovery_error == error
            yield Assessment("degraded" if is_tolerated else "down", Cause.DISCOVERY_FAILED, error)
        if config_error:
            yield Assessment("degraded", Cause.CONFIG_ERROR, config_error)
        was_contacted = upstream.call_count or upstream.discovery_error is not None
        yield Assessment("up" if was_contacted else "idle")


def _record_failure(
    window: CallWindow,
    upstream: Upstream,
    context: CallContext,
    outcome: Outcome | None,
    now: float,
) -> None:
    seconds = now - context.started_at
    cause = classify_call(outcome, context.stats, seconds)
    if isinstance(outcome, Failure):
        message = outcome.message[:_MAX_MESSAGE_LENGTH]
    elif outcome is None:
        message = f"The caller cancelled after {seconds:.1f} s without a response."
    else:
        cause, message = Cause.STALE_CACHE, "The caller received an expired cache entry."
    if cause:
        caller = context.call.principal.id
        window.record_failure(now, caller, cause, message, _get_recovery_time(upstream))


def _get_recovery_time(upstream: Upstream) -> float:
    return max((each.probe.recovered_at for each in upstream.endpoints), default=-math.inf)


def _assess_probes(upstream: Upstream, is_serving: bool) -> Iterator[Assessment]:
    if not (failures := [each.probe.failure for each in upstream.endpoints if each.probe.failure]):
        return
    failure, endpoint_count = failures[0], len(upstream.endpoints)
    cause = classify_failure(failure)
    # A probe uses one caller's session or subprocess, which may be the only one that fails.
    is_session_error = failure.fault is Fault.UNREACHABLE and not failure.is_connect_error
    if len(failures) < endpoint_count:
        detail = f"{len(failures)} of {endpoint_count} endpoints fail their health probes."
        yield Assessment("degraded", cause, f"{detail} {failure.message}")
    else:
        health: Health = "degraded" if is_session_error and is_serving else "down"
        yield Assessment(health, cause, f"Health probes fail. {failure.message}")


def _assess_breakers(upstream: Upstream, is_serving: bool) -> Iterator[Assessment]:
    """An open breaker may cover only some calls. Calls that wait behind it have no outcome yet."""
    is_waiting = upstream.recovery_queue.waiting_count > 0
    for endpoint in upstream.endpoints:
        for breaker in (endpoint.breaker, *endpoint.tool_breakers.values()):
            if breaker.get_retry_after() or (is_waiting and breaker.state != "closed"):
                detail = f"A circuit breaker is open. {breaker.last_error[:_MAX_MESSAGE_LENGTH]}"
                health: Health = "down" if is_waiting and not is_serving else "degraded"
                yield Assessment(health, Cause.CIRCUIT_OPEN, detail)
