"""Publishes one route's pauses to other routes and invokers, and reads theirs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from invoker_service.policies.pacing.throttle_scope import PauseGroup
from invoker_service.state import RetryAfterStore

MAX_PAUSE_SECONDS = 300.0


@dataclass(slots=True)
class RoutePauses:
    store: RetryAfterStore
    route_scope: str
    groups: Sequence[PauseGroup]
    # Pauses the whole upstream. Only invokers and tools that do not learn rate limits set it.
    upstream_scope: str
    # The configured `rate_limit` group, if any.
    group_scopes: Sequence[str] = ()
    # By scope: the end of a pause above `MAX_PAUSE_SECONDS`, and when this route stops applying it.
    _long_pauses: dict[str, tuple[float, float]] = field(default_factory=dict)

    def publish(self, caller: str, seconds: float, now: float) -> None:
        scopes = [self.route_scope, f"{self.route_scope} {caller}", *self.group_scopes]
        self.store.extend(scopes, seconds)
        for group in self.groups:
            for scope, pause in group.record_pause(self.route_scope, seconds, now).items():
                self.store.extend([scope], pause)
                if scope != group.scope:
                    self.store.extend([f"{scope} {caller}"], pause)

    def record_success(self) -> None:
        for group in self.groups:
            if group.members:
                group.members, group.probe_until = {}, -math.inf

    def get_route_seconds(self, caller: str | None = None) -> float:
        """Returns the pause of this route, or with `caller`, the one that this caller received."""
        scope = self.route_scope if caller is None else f"{self.route_scope} {caller}"
        return self.store.get_remaining_seconds([scope])

    def get_wider_seconds(self, now: float) -> float:
        """Returns the longest pause that covers more than this route, and so every caller."""
        scopes = (self.upstream_scope, *self.group_scopes, *(each.scope for each in self.groups))
        return max(self._get_capped_seconds(scope, now) for scope in scopes)

    def get_probe_time(self, pause_end: float) -> float:
        offset = sum(group.get_probe_offset(self.route_scope) for group in self.groups)
        return max(pause_end + offset, *(group.probe_until for group in self.groups))

    def record_probe(self, until: float) -> None:
        for group in self.groups:
            if len(group.members) > 1:
                group.probe_until = until

    def _get_capped_seconds(self, scope: str, now: float) -> float:
        seconds = self.store.get_remaining_seconds([scope])
        end, capped_end = self._long_pauses.get(scope, (-math.inf, 0))
        # A round trip through Redis shifts the end of the same pause slightly.
        if abs(now + seconds - end) > 5:
            if seconds <= MAX_PAUSE_SECONDS:
                return seconds
            _, capped_end = self._long_pauses[scope] = now + seconds, now + MAX_PAUSE_SECONDS
        return max(0, capped_end - now)
