"""Decides which calls a rate limit applies to: it narrows or widens only on evidence."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field

from invoker_service.context import CallContext
from invoker_service.policies.failure_scope import get_call_source

# With this many distinct callers, arguments, tools or replicas, a limit applies to all of them.
_MIN_DISTINCT_VALUES = 3
_RETENTION_SECONDS = 60.0
# Other arguments are tried once a pause has lasted this long.
_ARGUMENTS_PROBE_SECONDS = 10.0
_MAX_MEMBERS = 16
# A member whose pause ended this long ago is idle, and is no longer evidence.
_MEMBER_RETENTION_SECONDS = 10.0
_PROBE_STAGGER_SECONDS = 0.003


class _RecentValues:
    def __init__(self) -> None:
        self.expiries: dict[Hashable, float] = {}

    def add(self, value: Hashable, expires_at: float) -> None:
        self.expiries[value] = max(expires_at, self.expiries.pop(value, expires_at))
        if len(self.expiries) > _MIN_DISTINCT_VALUES:
            del self.expiries[next(iter(self.expiries))]

    def list_values(self, now: float) -> list[Hashable]:
        return [value for value, expires_at in self.expiries.items() if expires_at > now]

    def covers(self, value: Hashable, now: float) -> bool:
        """None stands for every value. With no values, there is no evidence for a narrow scope."""
        values = self.list_values(now)
        return value in values or None in values or len(values) in (0, _MIN_DISTINCT_VALUES)


class SourceScope:
    """The callers and arguments that were throttled, since a quota may be specific to either."""

    def __init__(self) -> None:
        self._callers, self._arguments = _RecentValues(), _RecentValues()
        # From this time, calls with other arguments are outside the scope.
        self._arguments_apply_at = math.inf
        # Whether a call outside the scope has succeeded since the scope last grew.
        self.is_confirmed = False

    def add_rejection(self, context: CallContext, now: float, pause: float) -> None:
        source, expires_at = get_call_source(context), now + pause + _RETENTION_SECONDS
        self.is_confirmed &= self.covers(context, now)
        is_repeated = self._arguments.expiries.get(source.arguments_hash, 0) > now
        if not self._arguments.list_values(now):
            self._arguments_apply_at = now + _ARGUMENTS_PROBE_SECONDS
        elif is_repeated:
            self._arguments_apply_at = now
        self._callers.add(source.caller, expires_at)
        self._arguments.add(source.arguments_hash, expires_at)

    def add_caller(self, caller: str, now: float, pause: float) -> None:
        """Covers the calls of `caller`, whatever their arguments."""
        self.is_confirmed &= self._callers.covers(caller, now)
        self._callers.add(caller, expires_at := now + pause + _RETENTION_SECONDS)
        self._arguments.add(None, expires_at)

    def has_caller(self, caller: str, now: float) -> bool:
        return caller in self._callers.list_values(now)

    def covers(self, context: CallContext, now: float) -> bool:
        if not self._callers.covers(context.call.principal.id, now):
            return False
        if now < self._arguments_apply_at:
            return True
        return self._arguments.covers(get_call_source(context).arguments_hash, now)


@dataclass(slots=True, weakref_slot=True)
class PauseGroup:
    """Routes that may share a limit: the tools of an endpoint, or the replicas of a tool."""

    # The `RetryAfterStore` scope that pauses every route of the group.
    scope: str
    # The latest pause and its end by route scope, for the routes paused since the last success.
    members: dict[str, tuple[float, float]] = field(default_factory=dict)
    # While one member's probe is in flight, the others send none.
    probe_until: float = -math.inf

    def record_pause(self, route_scope: str, seconds: float, now: float) -> dict[str, float]:
        """Returns the pauses in seconds, by scope, that follow from this one."""
        members = {
            scope: (pause, end)
            for scope, (pause, end) in list(self.members.items())[-_MAX_MEMBERS:]
            if scope != route_scope and now < end + _MEMBER_RETENTION_SECONDS
        }
        # Pauses of very different lengths come from different limits.
        pauses = {s: min(p, seconds) for s, (p, _) in members.items() if 0.5 <= p / seconds <= 2}
        self.members = members | {route_scope: (seconds, now + seconds)}
        if len(pauses) + 1 >= _MIN_DISTINCT_VALUES:
            pauses[self.scope] = min(pauses.values())
        return pauses

    def get_probe_offset(self, route_scope: str) -> float:
        """Returns a delay that gives the next probe to the route rejected least recently."""
        if len(self.members) < 2 or route_scope not in self.members:
            return 0
        return _PROBE_STAGGER_SECONDS * (1 + list(self.members).index(route_scope))
