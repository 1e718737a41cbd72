"""Rate limits and `Retry-After` delays within one process."""

from collections.abc import Sequence

from aiolimiter import AsyncLimiter

from invoker_service.context import Clock
from mesh_core.model.policy import RateLimit

# Network jitter compresses evenly spaced requests, and the upstream measures with its own clock.
_RATE_SAFETY_FACTOR = 0.97
# Timers fire late. Without this extra capacity, each delay would permanently reduce throughput.
TIMER_SLACK_SECONDS = 0.006
_PRUNE_INTERVAL_SECONDS = 1.0


class LocalLimiter:
    """A leaky bucket, which drains at `rate` per second."""

    def __init__(self, limit: RateLimit) -> None:
        self.rate = limit.per_second * _RATE_SAFETY_FACTOR
        self.capacity = limit.burst + self.rate * TIMER_SLACK_SECONDS
        self._limiter = AsyncLimiter(self.capacity, self.capacity / self.rate)

    async def try_acquire(self) -> bool:
        if has_capacity := self._limiter.has_capacity():
            await self._limiter.acquire()
        return has_capacity

    async def acquire(self) -> None:
        await self._limiter.acquire()


class LocalRetryAfterStore:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._deadlines: dict[str, float] = {}
        self._prune_at = 0.0

    def is_empty(self) -> bool:
        if self._deadlines and (now := self._clock()) >= self._prune_at:
            self._deadlines = {s: end for s, end in self._deadlines.items() if end > now}
            self._prune_at = now + _PRUNE_INTERVAL_SECONDS
        return not self._deadlines

    def get_remaining_seconds(self, scopes: Sequence[str]) -> float:
        if self.is_empty():
            return 0
        deadline = max((self._deadlines.get(scope, 0) for scope in scopes), default=0)
        return max(0, deadline - self._clock())

    def extend(self, scopes: Sequence[str], seconds: float) -> None:
        deadline = self._clock() + seconds
        for scope in scopes:
            self._deadlines[scope] = max(deadline, self._deadlines.get(scope, deadline))
